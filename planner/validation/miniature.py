"""Shrinking a program until a laptop can run it. Its block programs stay as they are: only sizes and counts change."""

from collections import defaultdict
from dataclasses import replace
from math import lcm, prod
from typing import NamedTuple

from planner.graph.ir import SEQ, Block, Tensor
from planner.ops.analysis import sums_of_parts
from planner.program.lowering import link
from planner.program.program import ChunkProgram, Program, Segment
from planner.program.schedules import SCHEDULES
from planner.program.tasks import BlockProgram, Phase
from planner.validation.attributes import small_attributes
from spmd_rules import Mesh

_UNCUT_SIZES = (3, 5, 4)  # they differ, so that a transposed tensor is noticed
# With two devices or micro-batches, the next is also the previous, and the first and the last are all there are.
_DEVICES_ON_AN_AXIS = 3
_MICRO_BATCHES = 3


def miniature(program: Program) -> Program:
    """Shrink long axes to 3 devices. Uneven shards stay uneven, and each distinct block program keeps its stage."""
    graph, large = program.graph, program.shape_env
    mesh = Mesh([min(size, _DEVICES_ON_AN_AXIS) for size in large.mesh.shape], large.mesh.names, large.mesh.groups)
    laps, stages = _kept_laps_and_stages(program)
    labels: dict[Block, list[str]] = defaultdict(list)
    chunks, position, seen = [], 0, set[_SegmentKind]()
    for index in sorted(program.placement.chunks_of[stage][lap] for lap in laps for stage in stages):
        chunk, kinds, segments = program.chunks[index], _kinds(program, index), []
        unseen = [chunk.segments[kinds.index(kind)] for kind in dict.fromkeys(kinds) if kind not in seen]
        for segment in unseen or chunk.segments[:1]:
            # Two repeats show the carry between layers at work; once is enough for that.
            block = graph.layers[segment.start].block
            count = min(segment.repeats, 1 if labels.get(block) else 2)
            labels[block] += [layer.label for layer in graph.layers[segment.start : segment.start + count]]
            segments.append(Segment(segment.program, position, count))
            position += count
        seen.update(kinds)
        chunks.append((chunk.sharding, tuple(segments)))

    small = replace(graph, blocks=tuple((block, tuple(labels[block])) for block, _ in graph.blocks), weights=None)
    linked = tuple(link(small, chunks, large.dtype(Tensor("", ()))))
    sizes, schedule = _small_sizes(program, linked, mesh), SCHEDULES[program.schedule]
    return replace(
        program,
        graph=small,
        shape_env=replace(large, sizes=sizes, mesh=mesh, attributes=small_attributes(graph, large.sizes, sizes)),
        chunks=linked,
        placement=schedule.placement(len(stages), len(laps)),
        micro_batches=min(program.micro_batches, max(_MICRO_BATCHES, len(linked) if schedule.actions else 0)),
    )


class _SegmentKind(NamedTuple):
    """Each stage that keeps a shared weight needs the block that owns it, so for such a block the stage counts."""

    block: BlockProgram
    owning_stage: int | None


def _kinds(program: Program, chunk: int) -> list[_SegmentKind]:
    kinds = []
    for block in (segment.program for segment in program.chunks[chunk].segments):
        owns = any(flow.owner and flow.used.tensor in program.graph.shared_parameters for flow in block.flows)
        kinds.append(_SegmentKind(block, program.placement.stage_of[chunk] if owns else None))
    return kinds


def _kept_laps_and_stages(program: Program) -> tuple[list[int], list[int]]:
    """Choose few of each, whose chunks have every kind of segment between them. Lap n is every stage's nth chunk."""
    by_stage = [[set(_kinds(program, chunk)) for chunk in chunks] for chunks in program.placement.chunks_of]
    stages = _covering([set().union(*kinds) for kinds in by_stage])
    laps = _covering([set().union(*kinds) for kinds in zip(*(by_stage[stage] for stage in stages))])
    if len(laps) * len(stages) == 2 and program.stages > 2:  # a chunk in the middle both receives and sends
        stages.insert(1, 1)
    return laps, stages


def _covering(sets: list[set[_SegmentKind]]) -> list[int]:
    """Keep the first, the last, and greedily as many others as it takes to have every member of all."""
    kept = {0, len(sets) - 1}
    while missing := set().union(*sets).difference(*(sets[at] for at in kept)):
        gains = [len(missing & members) for members in sets]
        kept.add(gains.index(max(gains)))
    return sorted(kept)


def _small_sizes(program: Program, chunks: tuple[ChunkProgram, ...], mesh: Mesh) -> dict[str, int]:
    """Give each factor a size that all its cuts divide, or one more than that if the real size is cut unevenly."""
    graph, large = program.graph, program.shape_env
    blocks = {block for chunk in chunks for block, _ in chunk.counted()}
    tasks = (leaf for block in blocks for phase in Phase for task in block.tasks(phase) for leaf in task.innermost())
    values = (value for task in tasks for value in task.inputs + task.outputs)
    parts, uneven = dict.fromkeys(large.sizes, 1), set()
    for factor, axes in {cut for value in values for cut in zip(value.tensor.factors, value.layout.cuts)}:
        parts[factor] = lcm(parts[factor], mesh.size(axes))
        if large.sizes[factor] % large.mesh.size(axes):
            uneven.add(factor)

    sizes = {}
    for index, (factor, size) in enumerate(large.sizes.items()):
        if parts[factor] == 1:
            wanted = _UNCUT_SIZES[index % len(_UNCUT_SIZES)]
        elif parts[factor] <= _DEVICES_ON_AN_AXIS or factor == SEQ:
            wanted = 2 * parts[factor]  # in a piece of one element, an offset and a rank are the same
        else:
            wanted = parts[factor]
        if factor in uneven:
            wanted += 1
        sizes[factor] = size if factor in graph.fixed else min(size, wanted)
    for whole, parts_of_it in sums_of_parts(graph):
        if whole[0] not in graph.fixed:
            sizes[whole[0]] = sum(prod(sizes[factor] for factor in part) for part in parts_of_it)
    for dim, table in graph.bounds:
        length, rows = (prod(sizes[factor] for factor in factors) for factors in (dim, table))
        if table and table[0] not in graph.fixed:
            sizes[table[0]] *= -(-length // rows)
    return sizes
