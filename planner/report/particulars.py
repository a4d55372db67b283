"""What a layout's name leaves out: the choices that can differ by stage, by layer and by op."""

from collections.abc import Iterable
from itertools import groupby

from cluster_specs.errors import InputError
from planner.decisions import Chunk
from planner.graph.ir import Node
from planner.plans.plan import Plan
from planner.plans.standard import checked_sharding
from planner.report import wording
from planner.report.placement import ROLES
from planner.sharding.parallel_graph import notation
from planner.sharding.sharding import Sharding

_OPS_NAMED = 3


def stage_chunks(plan: Plan) -> list[tuple[Chunk, ...]]:
    return [plan.chunks[stage :: plan.layout.pp] for stage in range(plan.layout.pp)]


def layer_count(plan: Plan, chunks: Iterable[Chunk]) -> int:
    """Embeddings and heads apart."""
    return sum(layer.block.role == "layer" for c in chunks for layer in plan.graph.layers[c.start : c.stop])


def recomputed_count(plan: Plan, chunks: Iterable[Chunk], modes: tuple[str, ...] = ("selective", "full")) -> int:
    return sum(mode in modes for chunk in chunks for mode in chunk.recompute_modes(plan.graph))


def particulars(plan: Plan) -> dict[str, str]:
    """Lists run over the stages."""
    stages, layout, mesh = stage_chunks(plan), plan.layout, plan.mesh
    recomputed = [
        f"{_runs(counts)} ({mode})"
        for mode in ("selective", "full")
        if any(counts := [recomputed_count(plan, chunks, (mode,)) for chunks in stages])
    ]
    zero = _runs("/".join(sorted({str(chunk.zero) for chunk in chunks})) for chunks in stages)
    role_of = {axis: role for role in ROLES if role != "ep" for axis in mesh.axes(role)}
    found = {
        "Layers a stage": _runs(layer_count(plan, chunks) for chunks in stages),
        "Recomputed layers": "; ".join(recomputed) or "none",
        "ZeRO stage": zero + f" in groups of {plan.degree('zero')}" * (plan.degree("zero") < layout.dp * layout.cp),
        "Rank order, fastest first": " ".join(dict.fromkeys(role_of[axis] for axis in reversed(mesh.names))),
        "Context style": plan.chunks[0].sharding.context_style * (layout.cp > 1),
        "Op layouts": _op_layouts(plan),
    }
    return {label: text for label, text in found.items() if text}


def _runs(values: Iterable[object]) -> str:
    """7, 8 x14, 7; or just 8, if all are alike."""
    runs = [(value, len(list(run))) for value, run in groupby(values)]
    if len(runs) == 1:
        return str(runs[0][0])
    return ", ".join(f"{value} x{count}" if count > 3 else ", ".join([str(value)] * count) for value, count in runs)


def _op_layouts(plan: Plan) -> str:
    searched = [chunk for chunk in plan.chunks if chunk.sharding.searched]
    if not searched:
        return "standard"
    style = searched[0].sharding.context_style
    try:
        standard = checked_sharding(plan.graph, plan.job, plan.mesh, plan.layout.sequence_parallel, style)
    except InputError:
        return "searched; this mesh has no standard ones"
    unusual = {
        node: chunk.sharding
        for chunk in searched
        for block in dict.fromkeys(layer.block for layer in plan.graph.layers[chunk.start : chunk.stop])
        for node in block.nodes
        if chunk.sharding.strategies[node] != standard.strategies[node]
    }
    if not unusual:
        return "standard"
    # Ops with weights first: practitioners know a layout by how it cuts those.
    named = sorted(unusual, key=lambda node: -max(t.elements(plan.sizes) * t.trainable for t in node.inputs))
    examples = "; ".join(_contrast(node, unusual[node], standard) for node in named[:_OPS_NAMED])
    return f"{len(unusual)} of {len(plan.graph.nodes)} not standard: {examples}" + "; ..." * (len(named) > _OPS_NAMED)


def _contrast(node: Node, own: Sharding, standard: Sharding) -> str:
    ours, theirs = (sharding.layouts(node) for sharding in (own, standard))
    ends = zip(node.inputs + node.outputs, ours.inputs + ours.outputs, theirs.inputs + theirs.outputs)
    differing = sorted((end for end in ends if end[1] != end[2]), key=lambda end: end[0] is not node.outputs[0])
    if not differing:
        return wording.pattern(node.name)
    tensor, layout, usual = max(differing, key=lambda end: end[0].kind == "parameter")
    return f"{wording.pattern(tensor.name)} is {notation(tensor, layout)}, not {notation(tensor, usual)}"
