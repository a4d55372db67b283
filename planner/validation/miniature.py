"""Shrinking a program until a laptop can run it. Its block programs stay as they are: only sizes and counts change."""

from collections import defaultdict
from dataclasses import replace
from math import lcm, prod

from planner.graph.analysis import mixes_samples
from planner.graph.ir import BATCH, SEQ, Block, Tensor
from planner.ops.site import Geometry
from planner.program.lowering import link
from planner.program.program import ChunkProgram, Program, Segment
from planner.program.tasks import Phase
from spmd_rules import Mesh

_UNCUT_SIZES = (3, 5, 4)  # they differ, so that a transposed tensor is noticed


def miniature(program: Program) -> Program:
    """Every axis shrinks to 2, uneven cuts stay uneven, and each distinct kind of stage and of block remains."""
    graph, large = program.graph, program.geometry
    mesh = Mesh([2] * len(large.mesh.names), large.mesh.names, large.mesh.groups)
    rows = [program.chunks[at : at + program.stages] for at in range(0, len(program.chunks), program.stages)]
    laps = _distinct([tuple(map(_signature, row)) for row in rows])
    stages = _distinct([tuple(_signature(rows[lap][stage]) for lap in laps) for stage in range(program.stages)])

    labels: dict[Block, list[str]] = defaultdict(list)
    chunks, position, seen = [], 0, set()
    for chunk in (rows[lap][stage] for lap in laps for stage in stages):
        segments = []
        for block_program, start, repeats in chunk.segments:
            # Two repeats show the carry between layers at work; once is enough for that.
            block = graph.layers[start].block
            count = min(repeats, 1 if block in seen else 2)
            seen.add(block)
            labels[block] += [layer.label for layer in graph.layers[start : start + count]]
            segments.append(Segment(block_program, position, count))
            position += count
        chunks.append((chunk.sharding, tuple(segments)))

    micro_batches = 1 if mixes_samples(graph) else min(program.micro_batches, max(2, len(stages)))
    small = replace(graph, blocks=tuple((block, tuple(labels[block])) for block, _ in graph.blocks), weights=None)
    linked = tuple(link(small, chunks, large.dtype(Tensor("", ()))))
    geometry = Geometry(_small_sizes(program, linked, mesh), mesh, large.precision, large.zigzag)
    return replace(
        program, graph=small, geometry=geometry, chunks=linked, stages=len(stages), micro_batches=micro_batches
    )


def _signature(chunk: ChunkProgram) -> object:
    return tuple(segment.program for segment in chunk.segments)


def _distinct(kinds: list[tuple[object, ...]]) -> list[int]:
    """The first of each kind, and the last of all. A middle one stays too, since it both receives and sends."""
    kept = {kinds.index(kind) for kind in kinds} | {len(kinds) - 1}
    return sorted(kept | {1} if len(kept) == 2 < len(kinds) else kept)


def _small_sizes(program: Program, chunks: tuple[ChunkProgram, ...], mesh: Mesh) -> dict[str, int]:
    graph, large = program.graph, program.geometry
    parts, uneven = dict.fromkeys(large.sizes, 1), set()
    blocks = {block for chunk in chunks for block, _ in chunk.counted()}
    tasks = (leaf for block in blocks for phase in Phase for task in block.tasks(phase) for leaf in task.leaves())
    for factor, axes in {x for t in tasks for v in t.inputs + t.outputs for x in zip(v.tensor.factors, v.layout.cuts)}:
        parts[factor] = lcm(parts[factor], mesh.size(axes))
        if large.sizes[factor] % large.mesh.size(axes):
            uneven.add(factor)

    sizes = {}
    for index, (factor, size) in enumerate(large.sizes.items()):
        count = parts[factor]
        wanted = (
            _UNCUT_SIZES[index % len(_UNCUT_SIZES)] if count == 1 else count * (2 if count == 2 or factor == SEQ else 1)
        )
        sizes[factor] = size if factor in graph.fixed else min(size, wanted + (factor in uneven))
    sizes[BATCH] = sizes[BATCH] if BATCH in graph.fixed else max(sizes[BATCH], min(large.sizes[BATCH], parts[BATCH]))
    for dim, table in graph.bounds:
        length, rows = (prod(sizes[factor] for factor in factors) for factors in (dim, table))
        if table and table[0] not in graph.fixed:
            sizes[table[0]] *= -(-length // rows)
    return sizes
