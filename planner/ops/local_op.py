"""Where an op runs: the shapes, bytes and global indices of its piece on one device."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from costmodel.columns import Number
from costmodel.records import DTYPE_BYTES, LOW_PRECISION_BYTES
from planner.graph.ir import BATCH, FLOAT, SEQ, Array, Node, Sizes, Tensor
from spmd_rules.layout import Layout
from spmd_rules.mesh import Axes, Coordinates, Mesh
from spmd_rules.rule import Dims, Strategy


@dataclass(frozen=True, eq=False)
class ShapeEnv:
    """The sizes of one micro-batch, over all data replicas, and the mesh that they are cut over.

    With `zigzag`, each device of the context axes holds an early and a late stretch of the sequence, which evens
    out causal attention. A miniature gives its nodes other `attributes`, which suit its sizes. In an fp8 job, the
    products that are `kept_in_bf16` are not quantised.
    """

    sizes: Sizes
    mesh: Mesh
    precision: str = "fp32"
    zigzag: bool = False
    attributes: Mapping[Node, Mapping[str, Any]] = field(default_factory=dict)
    kept_in_bf16: frozenset[Node] = frozenset()
    _elements: dict[object, Number] = field(default_factory=dict, init=False, repr=False)

    def dtype(self, tensor: Tensor) -> str:
        """Only matrix products run in fp8; the tensors around them are bf16."""
        if tensor.dtype != FLOAT:
            return tensor.dtype
        return "bf16" if self.precision in LOW_PRECISION_BYTES else self.precision

    def local_size(self, factor: str, axes: Axes) -> Number:
        """Return a factor's size in the largest of the pieces that these axes cut it into."""
        return -(-self.sizes[factor] // self.mesh.size(axes)) if axes else self.sizes[factor]

    def elements(self, tensor: Tensor, layout: Layout) -> Number:
        """Count the elements of the largest piece."""
        key = tensor.factors, layout.cuts, tensor.density
        if (count := self._elements.get(key)) is None:
            count = self._elements[key] = prod(map(self.local_size, tensor.factors, layout.cuts), start=tensor.density)
        return count

    def indices(self, factor: str, axes: Axes, device: Coordinates) -> Array:
        piece = self.mesh.piece(self.sizes[factor], axes, device)
        order = self._token_order if self.zigzag and factor == SEQ else np.arange(self.sizes[factor])
        return order[piece.start : piece.stop]

    @cached_property
    def _token_order(self) -> Array:
        stretches = np.array_split(np.arange(self.sizes[SEQ]), 2 * self.mesh.size(self.mesh.axes("cp")))
        return np.concatenate([x for i in range(len(stretches) // 2) for x in (stretches[i], stretches[-1 - i])])


@dataclass
class RngContext:
    """What a random op's draw depends on, besides the op and the element."""

    seed: int = 0
    step: int = 0
    layer: str = ""
    repeat: int = 0
    first_sample: int = 0
    dropout: bool = True


class LocalOp:
    """A node under a strategy. Without a `device`, it describes the largest piece, which is what gets priced."""

    def __init__(
        self,
        node: Node,
        strategy: Strategy,
        shape_env: ShapeEnv,
        device: Coordinates | None = None,
        rng_context: RngContext | None = None,
    ) -> None:
        self.node, self.shape_env, self.device, self.rng_context = node, shape_env, device, rng_context or RngContext()
        self.attrs = shape_env.attributes.get(node, node.attrs)
        self.cuts: dict[str, Axes] = {}
        for axis, label in strategy:
            self.cuts[label] = (*self.cuts.get(label, ()), axis)
        self.local = {label: shape_env.sizes[factor] for label, factor in node.factor_of.items()}
        for label, axes in self.cuts.items():
            if label in self.local and device is None:
                self.local[label] = shape_env.local_size(node.factor_of[label], axes)
            elif label in self.local and device is not None:
                self.local[label] = len(shape_env.mesh.piece(self.local[label], axes, device))
        self._indices: dict[tuple[str, ...], Array] = {}

    def attr(self, name: str, default: Any = None) -> Any:
        """Read an attribute. One that differs between a block's repeats is written `{"by_repeat": [...]}`."""
        value = self.attrs.get(name, default)
        return value["by_repeat"][self.rng_context.repeat] if isinstance(value, dict) else value

    def count(self, labels: Any) -> int:
        return prod([self.local[label] for label in labels])

    def size(self, declared: str) -> int:
        """Return the local size of a label of the op's declaration."""
        return self.count(self.node.labels(declared))

    def full_count(self, labels: Any) -> int:
        return prod([self.shape_env.sizes[self.node.factor_of[label]] for label in labels])

    def shape(self, dims: Dims) -> tuple[int, ...]:
        return tuple([self.count(dim) for dim in dims])

    @cached_property
    def input_shapes(self) -> list[tuple[int, ...]]:
        return [self.shape(dims) for dims in self.node.rule.inputs]

    @cached_property
    def output_shapes(self) -> list[tuple[int, ...]]:
        return [self.shape(dims) for dims in self.node.rule.outputs]

    @cached_property
    def input_nbytes(self) -> list[float]:
        return [self._nbytes(*pair) for pair in zip(self.node.inputs, self.node.rule.input_labels)]

    @cached_property
    def output_nbytes(self) -> list[float]:
        return [self._nbytes(*pair) for pair in zip(self.node.outputs, self.node.rule.output_labels)]

    @property
    def dtype(self) -> str:
        return self.shape_env.dtype(self.node.outputs[0])

    def index(self, labels: tuple[str, ...]) -> Array:
        """Return the global index of each local position along the dimension made of these labels."""
        if labels not in self._indices:
            index = np.zeros(1, dtype=np.int64)
            for label in labels:
                index = (index[:, None] * self.full_count([label]) + self._piece(label)).ravel()
            self._indices[labels] = index
        return self._indices[labels]

    def element_index(self, labels: tuple[str, ...]) -> Array:
        """Give each local element a flat index that is the same under every layout and micro-batch size."""
        samples = [label for label in labels if self.node.factor_of[label] == BATCH][:1]
        index, stride = np.zeros((1,) * len(labels), dtype=np.int64), 1
        for label in [*(label for label in reversed(labels) if label not in samples), *samples]:
            piece = self._piece(label) + (self.rng_context.first_sample if label in samples else 0)
            index = index + stride * piece.reshape([-1 if other == label else 1 for other in labels])
            stride *= self.full_count([label])
        return index.ravel()

    def _piece(self, label: str) -> Array:
        return self.shape_env.indices(self.node.factor_of[label], self.cuts.get(label, ()), self.device or {})

    def _nbytes(self, tensor: Tensor, labels: tuple[str, ...]) -> float:
        return self.count(labels) * tensor.density * DTYPE_BYTES[self.shape_env.dtype(tensor)]
