"""The weights that the optimizer keeps, as DTensors."""

import zlib
from itertools import product
from math import prod
from typing import cast

import numpy as np
import torch
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from planner.graph.ir import SEQ, Array, Sizes, Tensor
from planner.program.tasks import Value
from planner.runtime.pieces import cut_out, folded
from planner.runtime.ranks import Rank

Box = tuple[tuple[int, ...], tuple[slice, ...]]
"""A block of the whole weight: where it starts there, and where it lies in the local tensor."""


def local_of(x: torch.Tensor) -> torch.Tensor:
    """Return this rank's part of a DTensor, padding included. It shares the memory."""
    return cast(DTensor, x.detach()).to_local()


def checksum(x: torch.Tensor) -> int:
    """Hash all of a tensor's bytes. Ranks may differ in a few rows only, as after `resize_token_embeddings`."""
    return 0 if x.is_meta else zlib.crc32(x.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)


class Storage:
    """How one weight lies on this rank.

    A DTensor cannot describe an uneven cut of one factor of a dimension. So short pieces are padded with zeros, and
    the DTensor is that of a weight with a few more rows, which get no gradient.
    """

    def __init__(self, value: Value, rank: Rank) -> None:
        self.tensor, self.cuts, self._rank = value.tensor, value.layout.cuts, rank
        shape_env, factors = rank.shape_env, value.tensor.factors
        self.shape = value.tensor.shape(shape_env.sizes)
        self._indices = [shape_env.indices(factor, axes, rank.place) for factor, axes in zip(factors, self.cuts)]
        self._lengths = [len(indices) for indices in self._indices]
        self._room = value.layout.local_sizes([shape_env.sizes[factor] for factor in factors], shape_env.mesh)
        self._padded_shape = folded([n * shape_env.mesh.size(a) for n, a in zip(self._room, self.cuts)], self.tensor)
        slots = iter(range(len(factors)))
        self._slots = [[next(slots) for _ in dim] for dim in value.tensor.dims]

    def cut_from(self, whole: torch.Tensor) -> torch.Tensor:
        return cut_out(whole.detach(), self.tensor, self.cuts, self._rank.shape_env, self._rank.place)

    def seeded(self, name: str, seed: int) -> torch.Tensor:
        piece = seeded_weight(self.tensor, self._rank.shape_env.sizes, name, seed, self._rank.device, self._indices)
        return piece.reshape(folded(self._lengths, self.tensor))

    def distributed(self, piece: torch.Tensor) -> DTensor:
        local = piece.contiguous()
        if self._lengths != self._room:
            local = piece.new_zeros(self._room)
            local[tuple(map(slice, self._lengths))] = piece.reshape(self._lengths)
        mesh, whole = self._rank.stage_mesh, torch.empty(self._padded_shape, device="meta")
        placements = [self._placement(axis) for axis in mesh.mesh_dim_names or ()]
        local = local.view(folded(self._room, self.tensor))
        return DTensor.from_local(local, mesh, placements, shape=whole.shape, stride=whole.stride())

    def piece(self, weight: torch.Tensor) -> torch.Tensor:
        unpadded = local_of(weight).view(self._room)[tuple(map(slice, self._lengths))]
        return unpadded.reshape(folded(self._lengths, self.tensor))

    @property
    def is_first_copy(self) -> bool:
        return not any(
            self._rank.place[axis] for axis in self._rank.shape_env.mesh.names if axis not in sum(self.cuts, ())
        )

    @property
    def is_one_box(self) -> bool:
        """Whether every rank holds one block without padding, which is what a checkpoint assumes of a DTensor."""
        for slots in self._slots:
            last = max((slot for slot in slots if self.cuts[slot]), default=0)
            if any(self._room[slot] > 1 for slot in slots if slot < last):
                return False
        return self.is_as_described

    @property
    def is_as_described(self) -> bool:
        """Whether gathering the DTensor gives the weight itself, without padding and in its own order."""
        reordered = self._rank.shape_env.zigzag and SEQ in self.tensor.factors
        return tuple(self._padded_shape) == self.shape and not reordered

    def boxes(self) -> list[Box]:
        return [
            (tuple(start for start, _ in runs), tuple(part for _, part in runs))
            for runs in product(*map(self._runs, self._slots))
        ]

    def _runs(self, slots: list[int]) -> list[tuple[int, slice]]:
        """Find the stretches of one dimension that are consecutive both here and in the whole."""
        here = there = np.zeros(1, dtype=np.int64)
        for slot in slots:
            size = self._rank.shape_env.sizes[self.tensor.factors[slot]]
            here = (here[:, None] * self._room[slot] + np.arange(self._lengths[slot])).ravel()
            there = (there[:, None] * size + self._indices[slot]).ravel()
        breaks = np.flatnonzero((np.diff(here) != 1) | (np.diff(there) != 1)) + 1
        runs = (run for run in np.split(np.arange(len(here)), breaks) if len(run))
        return [(int(there[run[0]]), slice(int(here[run[0]]), int(here[run[-1]]) + 1)) for run in runs]

    def _placement(self, axis: str) -> Placement:
        """DTensor applies the mesh's axes in order. What is left of the dimension outside this cut is its stride."""
        mesh, order = self._rank.shape_env.mesh, list(self._rank.stage_mesh.mesh_dim_names or ())
        for dim, slots in enumerate(self._slots):
            outside = 1
            for slot in slots:
                for other in self.cuts[slot]:
                    if other == axis:
                        return _StridedShard(dim, split_factor=outside) if outside > 1 else Shard(dim)
                    outside *= mesh.sizes[other] if order.index(other) > order.index(axis) else 1
                outside *= self._room[slot]
        return Replicate()


def seeded_weight(
    tensor: Tensor, sizes: Sizes, name: str, seed: int, device: torch.device, indices: list[Array] | None = None
) -> torch.Tensor:
    """Make the elements at these indices of each factor, or all. Each is a hash of its index, whatever the plan."""
    indices = [np.arange(sizes[factor]) for factor in tensor.factors] if indices is None else indices
    if tensor.init != "normal" or ".lora_B." in name:  # an adapter starts by changing nothing
        return torch.full(list(map(len, indices)), 1.0 if tensor.init == "ones" else 0.0, device=device)
    bits = torch.zeros((), dtype=torch.int64, device=device)
    for factor, index in zip(tensor.factors, indices):
        bits = bits[..., None] * sizes[factor] + torch.tensor(index, device=device)
    bits += zlib.crc32(f"{seed} {name}".encode()) << 31
    for multiplier in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB):  # SplitMix64's
        bits *= multiplier - 2**64
        bits ^= (bits >> 32) & (2**32 - 1)
    uniform = (bits >> 40).float() / 2**23
    return uniform.mul_(prod(tensor.shape(sizes)[1:]) ** -0.5)
