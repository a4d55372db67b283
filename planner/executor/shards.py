"""Tensors as virtual devices hold them: one numpy array a device, and nothing else."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby
from math import prod

import numpy as np

from planner.graph.ir import Array, Tensor
from planner.ops.site import Geometry
from spmd_rules import Mesh
from spmd_rules.layout import Layout
from spmd_rules.mesh import Axes, Coordinates

Pieces = list[Array]
"""In the order of ranks."""

REDUCTIONS = {"sum": np.sum, "mean": np.mean, "max": np.max}


class Meter:
    """The bytes that are live on each device of a stage, and the most there have been."""

    def __init__(self, devices: int) -> None:
        self.live_nbytes, self.peak_nbytes = np.zeros(devices), np.zeros(devices)


class Allocation:
    """Counts for as long as anything refers to it, as memory does in a real framework."""

    def __init__(self, meter: Meter, nbytes: Array) -> None:
        self.meter, self.nbytes = meter, nbytes
        meter.live_nbytes += nbytes
        np.maximum(meter.peak_nbytes, meter.live_nbytes, out=meter.peak_nbytes)

    def __del__(self) -> None:
        self.meter.live_nbytes -= self.nbytes


class Shards:
    def __init__(self, pieces: Pieces, allocation: Allocation | None) -> None:
        self.pieces, self.allocation = pieces, allocation


@lru_cache(maxsize=256)
def devices_of(mesh: Mesh) -> list[dict[str, int]]:
    return list(mesh.devices())


@lru_cache(maxsize=1024)
def groups_of(mesh: Mesh, axes: Axes) -> list[list[int]]:
    """The ranks that differ only along these axes, each group in the axes' order."""
    others, devices = [axis for axis in mesh.names if axis not in axes], devices_of(mesh)
    ranks = sorted(range(len(devices)), key=lambda rank: mesh.index([*others, *axes], devices[rank]))
    return [list(group) for _, group in groupby(ranks, lambda rank: mesh.index(others, devices[rank]))]


def local_ranges(tensor: Tensor, layout: Layout, geometry: Geometry, device: Coordinates) -> list[range]:
    return [geometry.mesh.piece(geometry.sizes[f], axes, device) for f, axes in zip(tensor.factors, layout.cuts)]


def fold(array: Array, tensor: Tensor) -> Array:
    """From one numpy dimension a factor to one a dimension."""
    sizes = iter(array.shape)
    return array.reshape([prod([next(sizes) for _ in dim]) for dim in tensor.dims])


def _region(tensor: Tensor, layout: Layout, geometry: Geometry, device: Coordinates) -> tuple[Array, ...]:
    return np.ix_(*(geometry.indices(factor, axes, device) for factor, axes in zip(tensor.factors, layout.cuts)))


def scatter(whole: Array, tensor: Tensor, layout: Layout, geometry: Geometry) -> Pieces:
    factored = whole.reshape([geometry.sizes[factor] for factor in tensor.factors])
    return [fold(np.array(factored[_region(tensor, layout, geometry, d)]), tensor) for d in devices_of(geometry.mesh)]


def zeros(tensor: Tensor, layout: Layout, geometry: Geometry) -> Pieces:
    shapes = (list(map(len, local_ranges(tensor, layout, geometry, device))) for device in devices_of(geometry.mesh))
    return [fold(np.zeros(shape), tensor) for shape in shapes]


def gather_copies(pieces: Sequence[Array], tensor: Tensor, layout: Layout, geometry: Geometry) -> list[Array]:
    """The whole tensor, once for each copy that the mesh holds of it, so that copies that disagree are seen."""
    mesh, copies = geometry.mesh, []
    devices, shape = devices_of(mesh), [geometry.sizes[factor] for factor in tensor.factors]
    terms = mesh.size(layout.partial)
    for group in groups_of(mesh, layout.cut_axes + layout.partial):
        whole = np.zeros(shape, dtype=pieces[0].dtype)
        for start in range(0, len(group), terms):
            region = _region(tensor, layout, geometry, devices[group[start]])
            piece = REDUCTIONS[layout.partial_op]([pieces[rank] for rank in group[start : start + terms]], axis=0)  # type: ignore[operator]
            whole[region] = piece.reshape([index.size for index in region])
        copies.append(fold(whole, tensor))
    return copies
