"""Setting the tokens of a model apart from what it makes them of, so that its context can be cut.

The tokens of a diffusion transformer are the rows times the columns of an image, and a table of positions has as many
rows. A language model that computes its own loss shifts its tokens. Such ops need the tokens whole and in order. They
lie before the first attention or after the last, so a `relabel` on each side gives the rest a dimension of its own.

Joint attention runs over the tokens of an image and of a text together. Both are then a number of stretches of one
common length, and it is the stretch that is cut, so that each device has its share of both.
"""

from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

from planner.graph.factors import Dim
from planner.graph.ir import BATCH, SEQ, Graph, Node, Tensor
from planner.models.capture.flat import Step, Value
from planner.models.capture.rewriting import Rewriter
from planner.ops import OPS

_FEWEST_PARTS = 4  # two devices, each with an early and a late stretch
_SCANS = ("state_space_scan", "gated_delta_rule", "causal_conv")


class _Tokens(NamedTuple):
    """The factors and the length of a stretch, and the `total` that attention runs over."""

    factors: Dim
    stretch: int
    total: int

    def end(self, dim: Dim) -> bool:
        return dim[-len(self.factors) :] == self.factors and BATCH not in dim

    def are_needed_whole(self, node: Node) -> bool:
        whole = any(node.factor_of[label] in self.factors for label in node.rule.whole)
        dims = (set(dim) for tensor in node.inputs + node.outputs for dim in tensor.dims)
        regrouped = any(0 < len(dim.intersection(self.factors)) < len(self.factors) for dim in dims)
        return regrouped or (whole and not OPS[node.op].knows_positions)

    def sections(self, op: str, attrs: Mapping[str, Any], shape: Sequence[int]) -> tuple[int, int, int] | None:
        """If this op slices whole stretches out of the total, count the tokens before, in and after the slice."""
        if op != "slice" or attrs["steps"] != [1] or shape[attrs["axes"][0]] != self.total:
            return None
        taken = range(self.total)[attrs["starts"][0] : attrs["ends"][0]]
        sections = taken.start, len(taken), self.total - taken.stop
        return None if any(size % self.stretch for size in sections) else sections


class _Relabeler(Rewriter):
    def __init__(self, graph: Graph, tokens: _Tokens, tensor_of: Callable[[Value], str | None]) -> None:
        super().__init__()
        self._graph, self._tokens, self._tensor_of = graph, tokens, tensor_of

    def _tensor(self, value: Value) -> Tensor | None:
        return self._graph.tensors.get(self._tensor_of(value) or "")

    def _relabeled(self, original: Value, value: Value) -> Value:
        """Relabel the value's tokens. A boolean tensor is left as it is, since its shards could not be added up."""
        tensor = self._tensor(original) if value.dtype != "bool" else None
        for axis, dim in enumerate(tensor.dims if tensor else ()):
            value = self.op("relabel", value, axis=axis) if self._tokens.end(dim) else value
        return value

    def copy_step(self, step: Step) -> Sequence[Value]:
        if step.inputs and (sections := self._tokens.sections(step.op, step.attrs, step.inputs[0].shape)):
            # Unlike a slice, a split keeps the factor that its parts have in common.
            sizes, axis = [size for size in sections if size], step.attrs["axes"][0]
            return [self.ops("split", self.copy(step.inputs[0]), sections=sizes, axis=axis)[1 if sections[0] else 0]]
        made = self._graph.producer.get(self._tensor(step.outputs[0]))  # type: ignore[arg-type]
        apart = bool(made and made[0].op == step.op and self._tokens.are_needed_whole(made[0]))
        inputs = [
            self._relabeled(x, self.copy(x)) if apart or x.kind == "parameter" else self.copy(x) for x in step.inputs
        ]
        results = self.record(step.op, inputs, step.attrs, [value.name for value in step.outputs])
        return [self._relabeled(old, new) for old, new in zip(step.outputs, results)] if apart else results


def _tokens_of(graph: Graph, attention: Node) -> _Tokens:
    joins = [node for node in graph.nodes if node.op == "concat" and not attention.attrs.get("causal")]
    counts = {node.factor_of[label] for node in joins for label in node.rule.whole}
    queries = attention.inputs[0]
    factors = tuple(factor for factor in queries.dims[1] if factor not in counts)
    return _Tokens(factors, prod(graph.sizes[factor] for factor in factors), queries.shape(graph.sizes)[1])


def token_relabeler(graph: Graph, tensor_of: Callable[[Value], str | None]) -> Rewriter | None:
    """Return what replays the capture of this graph with its tokens set apart, if only attention mixes them.

    A sequence that a job can resize is left as it is, since a relabelled one has a fixed length.
    """
    places = [at for at, node in enumerate(graph.nodes) if node.op == "attention"]
    if not places or (SEQ in graph.sizes and SEQ not in graph.fixed) or any(node.op in _SCANS for node in graph.nodes):
        return None
    tokens = _tokens_of(graph, graph.nodes[places[0]])
    repeated = (node for block, _ in graph.blocks if block.repeated for node in block.nodes)
    mixing = filter(tokens.are_needed_whole, [*graph.nodes[places[0] : places[-1]], *repeated])
    if tokens.stretch % _FEWEST_PARTS or not all(
        node.inputs and tokens.sections(node.op, node.attrs, node.inputs[0].shape(graph.sizes)) for node in mixing
    ):
        return None
    return _Relabeler(graph, tokens, tensor_of)
