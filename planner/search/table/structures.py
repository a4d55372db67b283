"""Grouping layouts that are sharded alike, so that one program, priced over columns of sizes, serves each group."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from cluster_specs.inputs.errors import InputError
from costmodel.columns import Number
from costmodel.records import Group, Groups
from planner.graph.caching import cached_on_owner
from planner.graph.ir import BATCH, Array, Graph
from planner.ops.analysis import heads_and_routers
from planner.ops.local_op import ShapeEnv
from planner.pricing.work import Place
from planner.program.job import Job
from planner.search.table.candidates import Candidates, distinct, grouped, value_of
from planner.sharding.meshes import build_mesh, role_spans
from planner.sharding.sharding import Sharding
from planner.sharding.standard import head_breaks, size_dependent_choices, standard_sharding
from spmd_rules import Mesh
from spmd_rules.mesh import Axes


class MeshColumns(Mesh):
    """The axes of a mesh, each with a column of sizes."""

    def __init__(self, mesh: Mesh, sizes: Mapping[str, Number]) -> None:
        super().__init__(mesh.shape, mesh.names, mesh.groups)
        self.sizes, self.shape = dict(sizes), tuple(sizes[axis] for axis in mesh.names)


@dataclass(frozen=True, eq=False)
class ShapeEnvColumns(ShapeEnv):
    """Sizes are floats, which cannot overflow. Unless they are `padded`, uneven pieces have their mean size."""

    padded: bool = True

    @cached_on_owner
    def local_size(self, factor: str, axes: Axes) -> Number:
        if not axes:
            return self.sizes[factor]
        share = self.sizes[factor] / self.mesh.size(axes)
        return np.ceil(share) if self.padded else share


@dataclass(frozen=True, eq=False)
class PlaceColumns(Place):
    first_ranks: Array = field(kw_only=True)

    @cached_on_owner
    def group(self, axes: Axes) -> Groups:
        sizes, strides = [self.mesh.sizes[axis] for axis in axes], [self.mesh.stride(axis) for axis in axes]
        columns = np.array(np.broadcast_arrays(self.first_ranks, *sizes, *strides), np.int64)
        first, index = distinct(list(columns))
        groups = [Group(tuple(zip(rest, rest[len(axes) :])), rank) for rank, *rest in columns[:, first].T.tolist()]
        return Groups(groups, index)


class Structure(NamedTuple):
    """The rows at `positions` are all sharded as `sharding` is, which has the sizes of one of them."""

    positions: Array
    sharding: Sharding
    mesh: MeshColumns

    def place(self, job: Job, rows: Candidates, first_ranks: Array, padded: bool) -> PlaceColumns:
        graph, own = self.sharding.graph, rows[self.positions]
        sizes: dict[str, Number] = job.sizes(graph, 1)
        if BATCH not in graph.fixed:
            sizes[BATCH] = own["dp"] * own["micro_batch"].astype(float)
        zigzag = bool(self.mesh.axes("cp")) and self.sharding.context_style != "all-to-all"
        shape_env = ShapeEnvColumns(
            sizes, self.mesh, job.precision, zigzag, kept_in_bf16=heads_and_routers(graph), padded=padded
        )
        return PlaceColumns(shape_env, self.mesh, first_ranks=first_ranks[self.positions])


def stage_mesh(graph: Graph, row: np.void) -> Mesh:
    dp, tp, cp, ep, etp, group = (int(row[key]) for key in ("dp", "tp", "cp", "ep", "etp", "zero_group"))
    return build_mesh(dp, tp, 1, cp, ep, etp, group or None, head_breaks(graph, tp, cp, value_of(row, "context_style")))


def is_regroupable(graph: Graph, rows: Candidates) -> Array:
    """Tell which rows have a mesh: of any two of their group sizes, one must divide the other."""
    marks = np.sort(_marks(graph, rows), axis=0)
    nested = (marks[1:] % marks[:-1] == 0).all(axis=0)
    return np.asarray(nested & (marks[-1] == rows["dp"] * rows["cp"] * rows["tp"]))


def structure_kinds(graph: Graph, rows: Candidates, devices: Array) -> Array:
    """Number the rows, so that those with the same axes, degrees of the weights and device have the same number."""
    return distinct([*_same_axes(graph, rows), devices, rows["tp"], rows["etp"]]).number


def structures(graph: Graph, job: Job, rows: Candidates, positions: Array, devices: Array) -> Iterator[Structure]:
    """Group the rows at these positions, apart from those that cannot be sharded. Each group has one device."""
    for same_axes in grouped([*_same_axes(graph, rows[positions]), devices[positions]]):
        own = positions[same_axes]
        mesh, style = stage_mesh(graph, rows[own[0]]), value_of(rows[own[0]], "context_style")
        marks = _marks(graph, rows[own])
        marks = marks[np.unique(marks[:, 0], return_index=True)[1]]
        sizes = dict(zip(reversed(mesh.names), marks[1:] // marks[:-1]))
        deciding = [*mesh.axes("tp"), *mesh.axes("etp"), *(mesh.axes("cp") if style == "all-to-all" else ())]
        inner_tp, _ = head_breaks(graph, int(rows["tp"][own[0]]), 1, "all-gather") or (1, 1)
        alike: dict[object, list[Array]] = {}
        for same_sizes in grouped([devices[own], *(sizes[axis] for axis in deciding)]):
            sized = Mesh([int(sizes[axis][same_sizes[0]]) for axis in mesh.names], mesh.names, mesh.groups)
            # Where heads are cut by two axes, the shortest way between two layouts depends on the sizes of both.
            heads = tuple(sized.sizes[axis] for axis in mesh.axes("tp")) if inner_tp > 1 else ()
            with suppress(InputError):
                alike.setdefault((size_dependent_choices(graph, sized, style), heads), []).append(same_sizes)
        for members in map(np.concatenate, alike.values()):
            example = rows[own[members[0]]]
            sequence = value_of(example, "sequence_parallel")
            sharding = standard_sharding(graph, stage_mesh(graph, example), job.seq_len, sequence, style)
            columns = MeshColumns(mesh, {axis: column[members].astype(float) for axis, column in sizes.items()})
            yield Structure(own[members], sharding, columns)


def _same_axes(graph: Graph, rows: Candidates) -> list[Array]:
    """Each distinct mark ends an axis, so rows whose marks are in the same order have the same axes and roles."""
    marks = _marks(graph, rows)
    ordered = np.sort(marks, axis=0)
    rises = ordered[1:] > ordered[:-1]
    ranks = [(rises & (ordered[1:] <= mark)).sum(axis=0) for mark in marks]
    return [*ranks, rows["sequence_parallel"], rows["context_style"]]


def _marks(graph: Graph, rows: Candidates) -> Array:
    """List, for each row, the counts of a stage's devices at which one axis of its mesh ends and the next begins."""
    zero_group = np.where(rows["zero_group"], rows["zero_group"], rows["dp"] * rows["cp"])
    spans = role_spans(rows["dp"], rows["tp"], rows["cp"], rows["ep"], rows["etp"], zero_group)
    first, index = distinct([rows["tp"], rows["cp"], rows["context_style"]])
    breaks = [
        head_breaks(graph, int(r["tp"]), int(r["cp"]), value_of(r, "context_style")) or (1, 1) for r in rows[first]
    ]
    ends = [end for _, end in spans.values()]
    return np.array([np.ones(len(rows), np.int64), *ends, *np.array(breaks, np.int64).reshape(-1, 2)[index].T])
