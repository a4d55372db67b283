"""One rank's piece of a tensor. A piece of a routed tensor has a row for each token that visits an expert."""

from collections.abc import Sequence
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
import torch

from planner.graph.ir import Array, Tensor
from planner.ops.local_op import ShapeEnv
from spmd_rules.mesh import Axes, Coordinates

Ranges = list[range]


def ranges_of(tensor: Tensor, cuts: Sequence[Axes], shape_env: ShapeEnv, place: Coordinates) -> Ranges:
    return [shape_env.mesh.piece(shape_env.sizes[factor], axes, place) for factor, axes in zip(tensor.factors, cuts)]


def on_device(array: Array, device: torch.device) -> torch.Tensor:
    """The host does not wait for the copy."""
    return torch.as_tensor(array).to(device, non_blocking=True)


def padded_to(x: torch.Tensor, shape: Sequence[int], value: int = 0) -> torch.Tensor:
    """Pad each dimension at its end."""
    ends = [end for have, want in zip(x.shape[::-1], shape[::-1]) for end in (0, want - have)]
    return torch.nn.functional.pad(x, ends, value=value) if any(ends) else x


def folded(lengths: Sequence[int], tensor: Tensor) -> list[int]:
    """Multiply the lengths of the factors into those of the dimensions."""
    sizes = iter(lengths)
    return [prod([next(sizes) for _ in dim]) for dim in tensor.dims]


def cut_out(
    whole: torch.Tensor, tensor: Tensor, cuts: Sequence[Axes], shape_env: ShapeEnv, place: Coordinates
) -> torch.Tensor:
    piece = whole.reshape([shape_env.sizes[factor] for factor in tensor.factors])
    for slot, (factor, axes) in enumerate(zip(tensor.factors, cuts)):
        indices = shape_env.indices(factor, axes, place)
        if len(indices) and (np.diff(indices) == 1).all():
            piece = piece.narrow(slot, int(indices[0]), len(indices))
        else:
            piece = piece.index_select(slot, on_device(indices, piece.device))
    return piece.reshape(folded(piece.shape, tensor))


class Routing:
    """Which tokens visit which experts, in one piece. `mask` has a dimension for each factor of [experts, *tokens].

    Rows are in the order of the mask's elements, so those of an expert lie together.
    """

    def __init__(self, mask: torch.Tensor) -> None:
        self.mask = mask
        self._indices: dict[tuple[int, ...], torch.Tensor] = {}
        self._rows: dict[tuple[tuple[range, ...], ...], tuple[torch.Tensor, list[int]]] = {}

    @cached_property
    def coordinates(self) -> Array:
        """Copy each row's indices to the host, where the sizes of messages and products follow from them."""
        return np.asarray(self.mask.nonzero().cpu().numpy())

    def __len__(self) -> int:
        return len(self.coordinates)

    def flat_index(self, slots: Sequence[int]) -> torch.Tensor:
        """Return each row's place in a flattened tensor that has only these factors."""
        if (key := tuple(slots)) not in self._indices:
            self._indices[key] = on_device(self._flat_index(slots), self.mask.device)
        return self._indices[key]

    def counts(self, factors: int) -> list[int]:
        """Count the rows for each combination of the first factors."""
        counts = np.bincount(self._flat_index(range(factors)), minlength=self.mask.shape[:factors].numel())
        return list(map(int, counts))

    def rows_within(self, windows: tuple[tuple[range, ...], ...]) -> tuple[torch.Tensor, list[int]]:
        """Return the rows that lie in each window, one window after the other, and how many each has."""
        if windows not in self._rows:
            found = [self._rows_within(window) for window in windows]
            self._rows[windows] = on_device(np.concatenate(found), self.mask.device), list(map(len, found))
        return self._rows[windows]

    def _rows_within(self, window: Sequence[range]) -> Array:
        low, high = [part.start for part in window], [part.stop for part in window]
        return np.flatnonzero(((self.coordinates >= low) & (self.coordinates < high)).all(1))

    def _flat_index(self, slots: Sequence[int]) -> Array:
        index = np.zeros(len(self), dtype=np.int64)
        for slot in slots:
            index = index * self.mask.shape[slot] + self.coordinates[:, slot]
        return index


class Piece:
    """`shape` is that of the local tensor, and `lengths` is the same with a dimension for each factor."""

    def __init__(self, tensor: Tensor, ranges: Ranges, routing: Routing | None = None) -> None:
        self.ranges, self.routing = ranges, routing
        self.lengths = [len(part) for part in ranges]
        self.shape = folded(self.lengths, tensor)
        if routing is not None:
            self.lengths = [len(routing), *self.lengths[routing.mask.ndim :]]
            self.shape = [len(routing), prod(self.lengths[1:])]

    def overlap(self, other: Ranges) -> Ranges:
        """Return what this piece has in common with another, counting from its own start."""
        return list(map(_overlap, self.ranges, other))

    def window(self, other: Ranges) -> tuple[Any, ...]:
        """Return the index of that in the local tensor."""
        common = self.overlap(other)
        index: list[Any] = [slice(part.start, part.stop) for part in common]
        if self.routing is not None:
            leading = self.routing.mask.ndim
            index[:leading] = [self.routing.rows_within((tuple(common[:leading]),))[0]]
        return tuple(index)


def _overlap(own: range, other: range) -> range:
    """Intersect two ranges, counting from the start of `own`."""
    return range(len(own))[max(other.start - own.start, 0) : max(other.stop - own.start, 0)]
