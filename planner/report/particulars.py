"""What a layout's name leaves out: the choices that can differ by stage, by layer and by op."""

from collections.abc import Iterable
from itertools import groupby

from cluster_specs.inputs.errors import InputError
from planner.graph.ir import Node
from planner.plans.plan import Plan
from planner.plans.standard import checked_sharding
from planner.program.decisions import Chunk
from planner.report import wording
from planner.sharding.meshes import DEFAULT_ORDER
from planner.sharding.parallel_graph import notation
from planner.sharding.sharding import Sharding

_OPS_NAMED = 3


def stage_chunks(plan: Plan) -> list[tuple[Chunk, ...]]:
    return [tuple(plan.chunks[index] for index in own) for own in plan.placement.chunks_of]


def layer_count(plan: Plan, chunks: Iterable[Chunk]) -> int:
    """Count the layers, without embeddings and heads."""
    return sum(layer.block.role == "layer" for c in chunks for layer in plan.graph.layers[c.start : c.stop])


def recomputed_count(plan: Plan, chunks: Iterable[Chunk], modes: tuple[str, ...] = ("selective", "full")) -> int:
    return sum(mode in modes for chunk in chunks for mode in chunk.recompute_modes(plan.graph))


def particulars(plan: Plan) -> dict[str, str]:
    """Describe in words what the plan's label leaves out. Each list has an item for each stage."""
    stages, layout, mesh = stage_chunks(plan), plan.layout, plan.mesh
    recomputed = [
        f"{_runs(counts)} ({mode})"
        for mode in ("selective", "full")
        if any(counts := [recomputed_count(plan, chunks, (mode,)) for chunks in stages])
    ]
    zero = _runs("/".join(sorted({str(chunk.zero) for chunk in chunks})) for chunks in stages)
    order = sorted(filter(mesh.axes, DEFAULT_ORDER), key=lambda role: -mesh.stride(mesh.axes(role)[0]))
    found = {
        "Devices of a stage": _devices(plan),
        "Layers a stage": _runs(layer_count(plan, chunks) for chunks in stages),
        "Recomputed layers": "; ".join(recomputed) or "none",
        "ZeRO stage": zero,
        "Rank order": "usual"
        if order == [*filter(mesh.axes, DEFAULT_ORDER)]
        else f"{', '.join(order)} (innermost last)",
        "Context style": plan.chunks[0].sharding.context_style * (layout.cp > 1),
    }
    return {label: text for label, text in found.items() if text} | _op_layouts(plan)


def _devices(plan: Plan) -> str:
    """Name each stage's devices. On a mixed cluster, they are the reason for uneven stages."""
    cluster, stages = plan.cluster, plan.layout.pp
    if stages == 1 or len(cluster.device_kinds(0, cluster.devices)) == 1:
        return ""
    stride = plan.mesh.stride(plan.mesh.axes("pp")[0])
    span = cluster.devices - (stages - 1) * stride
    kinds = (cluster.device_kinds(stage * stride, stage * stride + span) for stage in range(stages))
    return _runs(" + ".join(device.name for device in devices) for devices in kinds)


def _runs(values: Iterable[object]) -> str:
    """Shorten a list by its repeats, as in `7, 8 x14, 7`. If all items are alike, give just one."""
    runs = [(value, len(list(run))) for value, run in groupby(values)]
    if len(runs) == 1:
        return str(runs[0][0])
    return ", ".join(f"{value} x{count}" if count > 3 else ", ".join([str(value)] * count) for value, count in runs)


def _op_layouts(plan: Plan) -> dict[str, str]:
    """Count the ops that differ from the standard layout on the same mesh, and describe the largest."""
    searched = [chunk for chunk in plan.chunks if chunk.sharding.searched]
    if not searched:
        return {"Op layouts": "standard"}
    style = searched[0].sharding.context_style
    try:
        standard = checked_sharding(plan.graph, plan.job, plan.mesh, plan.layout.sequence_parallel, style)
    except InputError:
        return {"Op layouts": "searched"}
    unusual = {
        node: chunk.sharding
        for chunk in searched
        for block in dict.fromkeys(layer.block for layer in plan.graph.layers[chunk.start : chunk.stop])
        for node in block.nodes
        if chunk.sharding.strategies[node] != standard.strategies[node]
    }
    if not unusual:
        return {"Op layouts": "standard"}
    # Ops with weights first: practitioners know a layout by how it cuts those.
    named = sorted(unusual, key=lambda node: -max(t.elements(plan.sizes) * t.trainable for t in node.inputs))
    examples = dict(_contrast(node, unusual[node], standard) for node in named[:_OPS_NAMED])
    return {"Op layouts": f"{len(unusual)} of {len(plan.graph.nodes)} are not standard"} | examples


def _contrast(node: Node, own: Sharding, standard: Sharding) -> tuple[str, str]:
    ours, theirs = (sharding.layouts(node) for sharding in (own, standard))
    ends = zip(node.outputs + node.inputs, ours.outputs + ours.inputs, theirs.outputs + theirs.inputs)
    tensor, layout, usual = max(ends, key=lambda end: (end[1] != end[2], end[0].kind == "parameter"))
    return f"  {wording.pattern(tensor.name)}", f"{notation(tensor, layout)} instead of {notation(tensor, usual)}"
