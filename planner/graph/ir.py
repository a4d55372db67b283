"""The forward graph: blocks of ops, each with a repeat count, over tensors whose shapes are products of factors."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from math import prod
from typing import Any, Literal, NamedTuple

from numpy.typing import NDArray

from spmd_rules.rule import Dims, Rule

Array = NDArray[Any]
Sizes = Mapping[str, int]

BATCH, SEQ = "batch", "seq"
"""The two factors that a job binds."""

INDEX = "{i}"
"""In a repeated block, the part of a name that tells the repeats apart."""

FLOAT = "float"
"""The dtype that stands for the job's precision."""


@dataclass(frozen=True, eq=False)
class Tensor:
    """A parameter's name and shape are those of the checkpoint.

    `density` is the share of elements that exist: a token is present only in the experts it is routed to.
    A `buffer` is in the checkpoint but does not count as a parameter, as running statistics do not.
    """

    name: str
    dims: Dims
    dtype: str = FLOAT
    kind: Literal["input", "label", "parameter", "constant", "activation"] = "activation"
    trainable: bool = False
    init: Literal["normal", "ones", "zeros"] = "normal"
    density: float = 1.0
    buffer: bool = False

    @cached_property
    def factors(self) -> tuple[str, ...]:
        return sum(self.dims, ())

    @property
    def is_float(self) -> bool:
        return self.dtype not in ("int64", "bool")

    def shape(self, sizes: Sizes) -> tuple[int, ...]:
        return tuple(prod(sizes[factor] for factor in dim) for dim in self.dims)

    def elements(self, sizes: Sizes) -> int:
        return prod(sizes[factor] for factor in self.factors)


@dataclass(frozen=True, eq=False)
class Node:
    """One op. Its rule has one label for each factor of each of its tensors."""

    op: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    rule: Rule
    attrs: Mapping[str, Any]

    @property
    def name(self) -> str:
        return self.outputs[0].name

    @cached_property
    def factor_of(self) -> dict[str, str]:
        labels = self.rule.input_labels + self.rule.output_labels
        return {
            label: factor
            for tensor, names in zip(self.inputs + self.outputs, labels)
            for label, factor in zip(names, tensor.factors)
        }

    def labels(self, declared: str) -> tuple[str, ...]:
        """Return the labels that a label of the op's declaration became, when other ops split it into factors."""
        return self._refinements.get(declared, ())

    @cached_property
    def _refinements(self) -> dict[str, tuple[str, ...]]:
        found = defaultdict(list)
        for label in self.factor_of:
            found[label.partition("__")[0]].append(label)
        return {declared: tuple(labels) for declared, labels in found.items()}


class Carry(NamedTuple):
    """What one repeat of a block hands to the next. The first repeat starts from `initial`."""

    initial: Tensor
    inner: Tensor
    result: Tensor


@dataclass(frozen=True, eq=False)
class Block:
    """The unit of pipeline stages, recompute and ZeRO. Embeddings and heads are `edge`s: they are not recomputed."""

    name: str
    nodes: tuple[Node, ...]
    role: Literal["layer", "edge", "loss"] = "layer"
    carries: tuple[Carry, ...] = ()

    @property
    def repeated(self) -> bool:
        """Whether it stands for a run of equal layers."""
        return INDEX in self.name

    @cached_property
    def produced(self) -> frozenset[Tensor]:
        return frozenset(tensor for node in self.nodes for tensor in node.outputs)

    @cached_property
    def reads(self) -> tuple[Tensor, ...]:
        """What comes from outside the block, parameters included."""
        return tuple(dict.fromkeys(t for node in self.nodes for t in node.inputs if t not in self.produced))

    @cached_property
    def parameters(self) -> tuple[Tensor, ...]:
        return tuple(tensor for tensor in self.reads if tensor.kind == "parameter")


class Layer(NamedTuple):
    """One repeat of a block. `label` replaces `{i}` in its names."""

    block: Block
    repeat: int
    label: str

    @property
    def name(self) -> str:
        return self.block.name.replace(INDEX, self.label)

    @property
    def number(self) -> int:
        """The number that its label ends in."""
        return int(re.split(r"\D", self.label)[-1] or 0)


@dataclass(frozen=True, eq=False)
class Graph:
    """A model with its loss. Trying another batch, or a miniature, only needs another table of sizes.

    `fixed` factors cannot be resized. `ranges` gives, for each integer input, the dimensions that it indexes.
    `bounds` pairs a dimension with one that it must not exceed, such as the sequence with a table of positions.
    `aliases` are further checkpoint names of tied parameters. `at_length` imports the model anew for another
    sequence length, where its code may depend on that, and `at_batch` for another batch, where that is fixed.

    `interleaved` names the blocks whose repeats take turns, as the kinds of layer in a hybrid do. Those that start from
    the same tensors form one stack, whose layers run in the order of their numbers and hand on their carries.
    """

    name: str
    blocks: tuple[tuple[Block, tuple[str, ...]], ...]
    sizes: Sizes
    inputs: tuple[Tensor, ...]
    label: Tensor | None
    outputs: tuple[Tensor, ...]
    loss: Tensor
    loss_name: str
    example_batch: int | None = None
    fixed: frozenset[str] = frozenset()
    ranges: Mapping[str, Dims] = field(default_factory=dict)
    bounds: tuple[tuple[tuple[str, ...], tuple[str, ...]], ...] = ()
    aliases: Mapping[str, str] = field(default_factory=dict)
    constants: Mapping[str, Array] = field(default_factory=dict)
    weights: Mapping[str, Array] | None = None
    origin: Mapping[str, Any] = field(default_factory=dict)
    at_length: Callable[[int], "Graph"] | None = None
    at_batch: Callable[[int], "Graph"] | None = None
    interleaved: frozenset[str] = frozenset()

    def __repr__(self) -> str:
        return f"<model {self.name}: {self.parameter_count():,} parameters>"

    @property
    def model_type(self) -> str | None:
        """The `model_type` of the config that a decoder was built from, if it was built from one."""
        config = self.origin.get("config")
        return str(config.get("model_type")) if isinstance(config, dict) else None

    @cached_property
    def layers(self) -> tuple[Layer, ...]:
        """The layers, in the order in which they run."""
        return tuple(layer for stack in self.stacks for layer in stack)

    @cached_property
    def stacks(self) -> tuple[tuple[Layer, ...], ...]:
        """The layers that hand their carries on: the repeats of one block, or of several that are interleaved."""
        found: dict[object, list[Layer]] = defaultdict(list)
        for block, labels in self.blocks:
            key = tuple(carry.initial for carry in block.carries) if block.name in self.interleaved else block
            found[key] += [Layer(block, *repeat) for repeat in enumerate(labels)]
        return tuple(
            tuple(layers if isinstance(key, Block) else sorted(layers, key=lambda layer: layer.number))
            for key, layers in found.items()
        )

    @cached_property
    def block_indices(self) -> list[int]:
        """For each layer, where its block stands in `blocks`."""
        index = {block: at for at, (block, _) in enumerate(self.blocks)}
        return [index[layer.block] for layer in self.layers]

    @cached_property
    def handovers(self) -> tuple[tuple[Tensor, Tensor], ...]:
        """Pair each tensor that a carry can come from with the `inner` that it becomes."""
        pairs = [(carry.initial, carry.inner) for block, _ in self.blocks for carry in block.carries]
        for stack in self.stacks:
            blocks = dict.fromkeys(layer.block for layer in stack)
            pairs += [(a.result, b.inner) for x in blocks for y in blocks for a, b in zip(x.carries, y.carries)]
        return tuple(pairs)

    @cached_property
    def _previous_in_stack(self) -> dict[Layer, Layer]:
        return {layer: previous for stack in self.stacks for previous, layer in pairwise(stack)}

    @cached_property
    def _stack_results(self) -> dict[Tensor, str]:
        """For the result of each carry, the name of what the last layer of its stack leaves in that place."""
        return {
            own.result: last.result.name.replace(INDEX, stack[-1].label)
            for stack in self.stacks
            for block in {layer.block for layer in stack}
            for own, last in zip(block.carries, stack[-1].block.carries)
        }

    @cached_property
    def labels(self) -> dict[Block, tuple[str, ...]]:
        return dict(self.blocks)

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        return tuple(node for block, _ in self.blocks for node in block.nodes)

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        initial = [carry.initial for block, _ in self.blocks for carry in block.carries]
        used = [tensor for node in self.nodes for tensor in node.inputs + node.outputs]
        return {tensor.name: tensor for tensor in (*self.inputs, *initial, *used)}

    @cached_property
    def home(self) -> dict[Tensor, Block]:
        """The block that makes a tensor, or else the first that reads it."""
        first_reader = {tensor: block for block, _ in reversed(self.blocks) for tensor in block.reads}
        return first_reader | {tensor: block for block, _ in self.blocks for tensor in block.produced}

    @cached_property
    def producer(self) -> dict[Tensor, tuple[Node, int]]:
        return {tensor: (node, at) for node in self.nodes for at, tensor in enumerate(node.outputs)}

    @cached_property
    def readers(self) -> dict[Tensor, list[tuple[Node, int]]]:
        readers: dict[Tensor, list[tuple[Node, int]]] = {tensor: [] for tensor in self.tensors.values()}
        for node in self.nodes:
            for at, tensor in enumerate(node.inputs):
                readers[tensor].append((node, at))
        return readers

    @cached_property
    def parameters(self) -> tuple[Tensor, ...]:
        return tuple(dict.fromkeys(tensor for block, _ in self.blocks for tensor in block.parameters))

    @cached_property
    def shared_parameters(self) -> frozenset[Tensor]:
        """The parameters that more than one layer reads."""
        uses = Counter[Tensor]()
        for block, labels in self.blocks:
            uses.update({tensor: 1 if INDEX in tensor.name else len(labels) for tensor in block.parameters})
        return frozenset(tensor for tensor, count in uses.items() if count > 1)

    @cached_property
    def exported(self) -> frozenset[Tensor]:
        """The activations that outlive the layer that makes them."""
        crossing = [tensor for block, _ in self.blocks for tensor in block.reads]
        carried = [t for block, _ in self.blocks for carry in block.carries for t in (carry.initial, carry.result)]
        return frozenset(t for t in (*crossing, *carried, *self.outputs, self.loss) if t in self.producer)

    @cached_property
    def anchor(self) -> dict[Tensor, Tensor]:
        """For each tensor that has a layout of its own between the ops, the tensor whose layout that is.

        These are the sources, whatever leaves a block or has several readers, and the three ends of a carry,
        which share one.
        """
        anchor = {
            tensor: tensor
            for tensor, readers in self.readers.items()
            if tensor not in self.producer or tensor in self.exported or len(readers) > 1
        }
        for block, _ in self.blocks:
            for carry in block.carries:
                joined = {anchor.get(tensor, tensor) for tensor in carry}
                anchor |= {tensor: carry.result for tensor in (*anchor, *carry) if anchor.get(tensor, tensor) in joined}
        return anchor

    def names_of(self, tensor: Tensor) -> list[str]:
        """List a tensor's name in each repeat of its block."""
        if INDEX not in tensor.name:
            return [tensor.name]
        return [tensor.name.replace(INDEX, label) for label in self.labels[self.home[tensor]]]

    def resolve(self, tensor: Tensor, layer: Layer) -> str:
        """Name the one tensor that a layer means by `tensor`."""
        for at, carry in enumerate(layer.block.carries):
            if tensor is carry.inner:
                if previous := self._previous_in_stack.get(layer):
                    return previous.block.carries[at].result.name.replace(INDEX, previous.label)
                return self.resolve(carry.initial, layer)
        if INDEX not in tensor.name:
            return tensor.name
        home = self.home[tensor]
        if home is layer.block:
            return tensor.name.replace(INDEX, layer.label)
        return self._stack_results.get(tensor) or tensor.name.replace(INDEX, self.labels[home][-1])

    def parameter_count(self, sizes: Sizes | None = None) -> int:
        """Count the parameters, including frozen ones but not buffers."""
        counted = (tensor for tensor in self.parameters if not tensor.buffer)
        return sum(tensor.elements(sizes or self.sizes) * len(self.names_of(tensor)) for tensor in counted)
