"""Whether a set of decisions makes sense, and whether an engine can run it."""

from math import prod

from cluster_specs.errors import InputError
from costmodel.engines import engine_named
from planner.decisions import Decisions
from planner.graph.ir import Graph, Sizes
from planner.ops import OPS
from planner.program.passes import enabled_passes
from planner.program.schedules import schedule_fault
from planner.sharding.sharding import Sharding


def check_decisions(plan: Decisions) -> None:
    """What a plan from a file must satisfy before it is lowered."""
    graph, stages = plan.graph, plan.degree("pp")
    enabled_passes(engine_named(plan.job.engine).passes, dict(plan.job.passes), plan.job.precision)
    roles = [axis for role in ("pp", "dp", "cp", "tp") for axis in plan.mesh.axes(role)]
    if sorted(roles) != sorted(plan.mesh.names) or prod(plan.mesh.shape) != plan.cluster.devices:
        raise InputError(f"the mesh does not cover the cluster's {plan.cluster.devices} devices")
    if plan.job.global_batch % (plan.degree("dp") * plan.micro_batch):
        raise InputError("the micro-batches do not add up to the global batch")
    starts, stops = [chunk.start for chunk in plan.chunks], [chunk.stop for chunk in plan.chunks]
    if (
        [*starts, len(graph.layers)] != [0, *stops]
        or len(set(starts)) < len(starts)
        or starts != sorted(starts)
        or len(starts) % stages
    ):
        raise InputError("the stages do not cover the layers")
    if fault := schedule_fault(plan.schedule, stages, len(starts) // stages, plan.micro_batches):
        raise InputError(fault)
    for sharding in {chunk.sharding for chunk in plan.chunks}:
        for node, strategy in sharding.strategies.items():
            axes, choices = sorted(axis for axis, _ in strategy), {choice for _, choice in strategy}
            if axes != sorted(sharding.mesh.names) or not choices <= set(node.rule.choices()):
                raise InputError(f"the rule of {node.name} does not allow its strategy")
        for tensor in {*graph.anchor.values(), *sharding.placements}:
            if any(len(layout.cuts) != len(tensor.factors) for layout in sharding.placements[tensor]):
                raise InputError(f"the layout of {tensor.name} does not fit it")
    for tensor in graph.tensors.values():
        tensor.shape(plan.sizes)


def check_positions(graph: Graph, sizes: Sizes) -> None:
    for dim, table in graph.bounds:
        length, rows = (prod(sizes[factor] for factor in factors) for factors in (dim, table))
        if length > rows:
            raise InputError(f"seq_len: {graph.name} has learned only {rows} positions, so it cannot take {length}.")


def uneven_weight(sharding: Sharding) -> str | None:
    """A weight whose pieces differ in size. Trainers pad a vocabulary, so that does not count."""
    graph = sharding.graph
    lookups = [(node, lookup) for node in graph.nodes if (lookup := OPS[node.op].lookup)]
    padded = {node.factor_of[label] for node, lookup in lookups for label in lookup.rows(node)}
    for tensor in graph.parameters:
        for factor, axes in zip(tensor.factors, sharding.layout(tensor).cuts):
            if graph.sizes[factor] % sharding.mesh.size(axes) and factor not in padded:
                return tensor.name
    return None


def engine_fault(plan: Decisions) -> str | None:
    """What the plan's engine cannot do of it, if anything."""
    engine, pipelined, chunks = plan.engine, plan.degree("pp") > 1, plan.chunks
    shardings = {chunk.sharding for chunk in chunks}
    layer_counts = {sum(layer.block.role == "layer" for layer in plan.graph.layers[c.start : c.stop]) for c in chunks}
    zero_stages = set(engine.zero_stages) & set(engine.pipelined_zero_stages if pipelined else engine.zero_stages)
    faults = {
        "layouts chosen op by op": not engine.per_op_layouts and any(sharding.searched for sharding in shardings),
        f"the {plan.schedule} schedule": pipelined and plan.schedule not in engine.schedules,
        "expert parallelism": plan.degree("ep") > 1 and not engine.expert_parallel,
        "context parallelism of this style": plan.degree("cp") > 1
        and chunks[0].sharding.context_style not in engine.context_styles,
        "stages with different numbers of layers": not engine.uneven_stages and len(layer_counts) > 1,
        "recompute of only some layers": not engine.partial_recompute and any(c.recompute_layers for c in chunks),
        "heads or widths that do not divide by tp": not engine.uneven_pieces and any(map(uneven_weight, shardings)),
        **{f"ZeRO-{c.zero}{' with a pipeline' * pipelined}": c.zero not in zero_stages for c in chunks},
        **{f"{c.recompute} recompute": c.recompute not in engine.recompute_modes for c in chunks},
    }
    return next((f"{engine.name} cannot run {what}" for what, applies in faults.items() if applies), None)
