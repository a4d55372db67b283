"""A graph while it is being written, and turning it into the finished one."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from cluster_specs.inputs.errors import InputError
from planner.graph.factors import Dim, FactorTable
from planner.graph.ir import BATCH, SEQ, Array, Block, Carry, Graph, Node, Tensor
from planner.ops import OPS
from planner.ops.analysis import sums_of_parts
from spmd_rules.rule import Dims, Rule


@dataclass
class DraftNode:
    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    rule: Rule
    factors: dict[str, Dim]
    attrs: Mapping[str, Any]


@dataclass
class DraftBlock:
    name: str
    role: Literal["layer", "edge", "loss"] = "layer"
    labels: tuple[str, ...] = ("",)
    nodes: list[DraftNode] = field(default_factory=list)
    carries: list[tuple[str, str, str]] = field(default_factory=list)


@dataclass
class Draft:
    """`symbols` holds the named dimensions, each with its factor and its size until a job says otherwise.

    `sequence` is a dimension of a concrete size that is named "seq" if it turns out to be one. If it is `joint`,
    as the tokens of an image and a text are together, its last factor is.
    """

    table: FactorTable = field(default_factory=FactorTable)
    tensors: dict[str, Tensor] = field(default_factory=dict)
    blocks: list[DraftBlock] = field(default_factory=list)
    symbols: dict[str, tuple[Dim, int]] = field(default_factory=dict)
    constants: dict[str, Array] = field(default_factory=dict)
    sequence: Dim = ()
    joint: bool = False

    def finish(self, name: str, outputs: Sequence[str], loss: str, loss_name: str, **more: Any) -> Graph:
        blocks = self._needed_blocks({*outputs, loss})
        for block in blocks:
            block.nodes = [new for node in block.nodes for new in self._with_regroupings(node)]
        rules = {
            node.outputs[0]: self.table.refine(node.rule, node.factors, [self.tensors[t].dims for t in node.inputs])
            for block in blocks
            for node in block.nodes
        }
        names = self._factor_names()

        def named(dim: Dim) -> Dim:
            return tuple(names.setdefault(factor, f"f{len(names)}") for factor in self.table.leaves(dim))

        tensors = {key: replace(t, dims=tuple(map(named, t.dims))) for key, t in self.tensors.items()}

        def finished(block: DraftBlock) -> Block:
            nodes = tuple(
                Node(n.op, pick(n.inputs), pick(n.outputs), rules[n.outputs[0]], n.attrs) for n in block.nodes
            )
            return Block(block.name, nodes, block.role, tuple(Carry(*pick(carry)) for carry in block.carries))

        def pick(keys: Sequence[str]) -> tuple[Tensor, ...]:
            return tuple(tensors[key] for key in keys)

        inputs = tuple(tensor for tensor in tensors.values() if tensor.kind == "input")
        graph = Graph(
            name=name,
            blocks=tuple((finished(block), block.labels) for block in blocks),
            sizes={new: self.table.sizes[old] for old, new in names.items()},
            inputs=inputs,
            label=next((tensor for tensor in tensors.values() if tensor.kind == "label"), None),
            outputs=pick(outputs),
            loss=tensors[loss],
            loss_name=loss_name,
            **more,
        )
        constants = {key: array for key, array in self.constants.items() if key in graph.tensors}
        ranges, bounds, fixed = _index_ranges(graph)
        fixed |= {names[factor] for factor in self.table.leaves(self.table.fixed) if factor in names}
        fixed |= {factor for key in constants for factor in tensors[key].factors}
        if len(inputs[0].dims[0]) > 1 or any(BATCH in tensor.factors for tensor in graph.parameters):
            fixed |= set(inputs[0].dims[0])
        if self.joint and SEQ in graph.sizes:
            fixed.add(SEQ)
        fixed |= _unresizable_sums(graph, fixed)
        if stuck := sorted(fixed & set(self.symbols)):
            raise InputError(
                f"{name}: the dimension {stuck[0]!r} is sliced, regrouped or tied to a constant, so it cannot vary; "
                "give the input a number in its place"
            )
        return replace(
            graph,
            sizes={**graph.sizes, **{symbol: size for symbol, (_, size) in self.symbols.items()}},
            example_batch=None if BATCH in self.symbols else inputs[0].shape(graph.sizes)[0],
            fixed=frozenset(fixed),
            ranges=ranges,
            bounds=bounds,
            constants=constants,
        )

    def _needed_blocks(self, needed: set[str]) -> list[DraftBlock]:
        """Return the blocks without the ops that nothing depends on."""
        blocks: list[DraftBlock] = []
        for block in reversed(self.blocks):
            needed.update(name for carry in block.carries for name in carry)
            nodes = []
            for node in reversed(block.nodes):
                if needed.intersection(node.outputs):
                    needed.update(node.inputs)
                    nodes.append(node)
            if nodes:
                blocks.insert(0, replace(block, nodes=nodes[::-1]))
        return blocks

    def _with_regroupings(self, node: DraftNode) -> Iterator[DraftNode]:
        """Yield a view for each input whose factors differ from those that the node expects, and then the node."""
        leaves, inputs = self.table.leaves, list(node.inputs)
        for at, (key, declared) in enumerate(zip(node.inputs, node.rule.inputs)):
            dims = tuple(sum((node.factors[label] for label in dim), ()) for dim in declared)
            if list(map(leaves, dims)) != list(map(leaves, self.tensors[key].dims)):
                inputs[at] = name = f"{node.outputs[0]}.regrouped{at}"
                self.tensors[name] = replace(
                    self.tensors[key], name=name, dims=dims, kind="activation", trainable=False
                )
                rule = Rule((declared,), (declared,), linear=((0,),))
                yield DraftNode("identity", (key,), (name,), rule, node.factors, {})
        yield replace(node, inputs=tuple(inputs))

    def _factor_names(self) -> dict[str, str]:
        first_input = next(tensor for tensor in self.tensors.values() if tensor.kind == "input")
        symbols = {self.table.leaves(dim)[0]: symbol for symbol, (dim, _) in self.symbols.items()}
        batch = self.table.leaves(first_input.dims[0])
        return {batch[0]: BATCH} | {factor: SEQ for factor in self._tokens() if factor not in batch} | symbols

    def _tokens(self) -> Dim:
        """Find the sequence's factor, if any. A dimension that a weight has, or that is only sliced, does not count."""
        leaves = self.table.leaves
        found = leaves(self.sequence)[-1:] if self.joint else leaves(self.sequence)
        weights = leaves(factor for t in self.tensors.values() if t.kind == "parameter" for factor in t.factors)
        if len(found) != 1 or found[0] in weights:
            return ()
        keys = [node.factors["t"] for block in self.blocks for node in block.nodes if node.op == "attention"]
        attended = self.joint or found in map(leaves, keys)
        return found if attended or found[0] not in leaves(self.table.fixed) else ()


def _unresizable_sums(graph: Graph, fixed: set[str]) -> set[str]:
    """Parts can be resized only if their sum is one factor that nothing else determines, and no job sets them."""
    sums = sums_of_parts(graph)
    wholes = [factor for whole, _ in sums for factor in whole]
    factors = {factor for whole, parts in sums for dim in (whole, *parts) for factor in dim}
    is_free = len(sums) == len(wholes) == len(set(wholes) - fixed) and factors.isdisjoint((BATCH, SEQ))
    return set() if is_free else factors


def _index_ranges(graph: Graph) -> tuple[dict[str, Dims], tuple[tuple[Dim, Dim], ...], set[str]]:
    """Follow each lookup's indices to their source. A table can shrink only if its indices can shrink with it."""
    ranges: dict[str, Dims] = {}
    bounds, fixed = [], set[str]()
    for node in graph.nodes:
        if lookup := OPS[node.op].lookup:
            source = node.inputs[lookup.indices]
            table = tuple(node.factor_of[label] for label in lookup.rows(node))
            while source in graph.producer and OPS[graph.producer[source][0].op].rearranges:
                source = graph.producer[source][0].inputs[0]
            if source.kind in ("input", "label"):
                ranges[source.name] = (*ranges.get(source.name, ()), table)
            elif source in graph.producer and graph.producer[source][0].op == "positions":
                bounds.append((source.factors, table))
            else:
                fixed.update(table)
    return ranges, tuple(bounds), fixed
