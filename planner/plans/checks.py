"""Whether a set of decisions makes sense, and whether an engine can run it."""

from dataclasses import replace
from math import prod

from cluster_specs import Cluster
from cluster_specs.inputs.errors import InputError
from planner.graph.caching import cached_on_owner
from planner.graph.ir import SEQ, Graph, Sizes
from planner.ops import OPS
from planner.program.chunked_loss import why_layout_cannot_chunk, why_model_cannot_chunk
from planner.program.decisions import Decisions
from planner.program.engine import Engine
from planner.program.job import Job
from planner.program.limits import Limits, Obstacles, Split
from planner.program.lowering import job_settings
from planner.program.parallelism import recomputed_layers
from planner.program.passes import enabled_passes
from planner.program.schedules import schedule_fault
from planner.program.switches import SWITCHES
from planner.sharding.meshes import DEFAULT_ORDER
from planner.sharding.sharding import Sharding
from planner.sharding.standard import expert_factors
from spmd_rules import Mesh


def check_decisions(plan: Decisions) -> None:
    """Check what a plan from a file must satisfy before it is lowered."""
    graph, stages = plan.graph, plan.degree("pp")
    enabled_passes(plan.job.configured_engine.passes, dict(plan.job.passes), plan.job.precision)
    roles = [axis for role in ("pp", "dp", "cp", "tp") for axis in plan.mesh.axes(role)]
    if sorted(roles) != sorted(plan.mesh.names) or prod(plan.mesh.shape) != plan.cluster.devices:
        raise InputError(f"the mesh does not cover the cluster's {plan.cluster.devices} devices")
    if plan.job.global_batch % (plan.degree("dp") * plan.micro_batch):
        raise InputError("the micro-batches do not add up to the global batch")
    starts, stops = [chunk.start for chunk in plan.chunks], [chunk.stop for chunk in plan.chunks]
    if (
        [*starts, len(graph.layers)] != [0, *stops]
        or starts[-1] >= stops[-1]
        or starts != sorted(starts)
        or len(starts) % stages
    ):
        raise InputError("the stages do not cover the layers")
    if reason := schedule_fault(plan.schedule, stages, len(starts) // stages, plan.micro_batches):
        raise InputError(reason)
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
    if reason := _first(plan.job, _loss_obstacles(graph, plan.job)) or _first(plan.job, _chunking_obstacles(plan)):
        raise InputError(reason)


def check_positions(graph: Graph, sizes: Sizes) -> None:
    for dim, table in graph.bounds:
        length, rows = (prod(sizes[factor] for factor in factors) for factors in (dim, table))
        if length > rows:
            raise InputError(f"seq_len: {graph.name} has learned only {rows} positions, so it cannot take {length}.")


@cached_on_owner
def uneven_weight(sharding: Sharding) -> str | None:
    """Name a weight whose pieces differ in size. Trainers pad a vocabulary, so that does not count."""
    graph = sharding.graph
    lookups = [(node, lookup) for node in graph.nodes if (lookup := OPS[node.op].lookup)]
    padded = {node.factor_of[label] for node, lookup in lookups for label in lookup.rows(node)}
    for tensor in graph.parameters:
        for factor, axes in zip(tensor.factors, sharding.layout(tensor).cuts):
            if graph.sizes[factor] % sharding.mesh.size(axes) and factor not in padded:
                return tensor.name
    return None


def why_unsupported(plan: Decisions) -> str | None:
    """Say what the plan's engine cannot do of it. The search can ask about each part before it has a plan."""
    graph, job, first, pp = plan.graph, plan.job, plan.chunks[0], plan.degree("pp")
    tp, cp, ep, etp = map(plan.degree, ("tp", "cp", "ep", "etp"))
    split = Split(tp, cp, ep, etp, _cuts_sequence(first.sharding), first.sharding.context_style)
    return (
        why_devices_unsupported(plan.cluster, job.trainer)
        or why_job_unsupported(graph, job)
        or _first(job, _sharding_obstacles(plan))
        or why_split_unsupported(graph, job, split)
        or why_pipeline_unsupported(graph, job, pp, plan.schedule, plan.micro_batches)
        or next(
            filter(None, (why_storage_unsupported(graph, job, plan.mesh, chunk.zero) for chunk in plan.chunks)), None
        )
        or _first(job, _stage_obstacles(plan))
        or _first(job, _chunking_obstacles(plan))
    )


def why_devices_unsupported(cluster: Cluster, trainer: Engine) -> str | None:
    for group in cluster.node_groups:
        if not group.device.runs_cuda and group.device.architecture not in trainer.beyond_cuda:
            return f"{trainer.name} cannot run on {group.device.name}, which is no CUDA or ROCm device"
    return None


def with_flash_attention(job: Job, cluster: Cluster, asked: bool | None) -> Job:
    """Settle `flash_attention`. Unless it is `asked` for one way or the other, it is on where such a kernel exists."""
    lacking = [f"on {group.device.name}" for group in cluster.node_groups if not group.device.has_flash_attention]
    if job.precision == "fp32":
        lacking.append("in fp32")
    if asked and lacking:
        raise InputError(f"flash_attention: there is no such kernel {lacking[0]}. Leave the key out.")
    return job.with_values(flash_attention=not lacking if asked is None else asked)


@cached_on_owner
def why_job_unsupported(graph: Graph, job: Job) -> str | None:
    """Say what the engine cannot do of the job, whatever the layout."""
    engine, obstacles = job.trainer, dict(_limits(graph, job).model())
    for key, value in job.switches:
        if not engine.takes(key, value):
            obstacles[SWITCHES[key].refusal_of(value)] = True
    obstacles |= _loss_obstacles(graph, job) | _idle_switches(graph, job)
    if engine.switchable_passes is not None:
        usual = replace(job, passes=()).configured_engine.passes
        for name, on in job.passes:
            if name not in engine.switchable_passes:
                obstacles[f"{_with(on)} the pass {name}"] = on != (name in usual)
    return _first(job, obstacles)


@cached_on_owner
def why_split_unsupported(graph: Graph, job: Job, split: Split) -> str | None:
    engine, sequence = job.trainer, split.sequence_parallel
    obstacles: Obstacles = {
        "expert parallelism": split.ep > 1 and not engine.expert_parallel,
        "ep_overlap without expert parallelism": job.value("ep_overlap") and split.ep == 1,
        f"an expert_imbalance above ep {split.ep}, at which one device has all tokens": 1
        < split.ep
        < (job.value("expert_imbalance") or 0),
        "context parallelism": split.cp > 1 and not engine.context_styles,
        f"context_style {split.context_style}": split.cp > 1 and split.context_style not in engine.context_styles,
        **_limits(graph, job).split(split),
        f"tp {_with(sequence)} sequence_parallel": split.tp > 1 and sequence not in engine.sequence_parallel,
    }
    return _first(job, obstacles)


@cached_on_owner
def why_pipeline_unsupported(graph: Graph, job: Job, pp: int, schedule: str, micro_batches: int) -> str | None:
    if pp == 1:
        return None
    engine, layers = job.trainer, sum(len(labels) for block, labels in graph.blocks if block.role == "layer")
    obstacles: Obstacles = {
        f"the {schedule} schedule": schedule not in engine.schedules,
        **_limits(graph, job).pipeline(pp, schedule, micro_batches),
        "stages with different numbers of layers": not engine.uneven_stages and layers % pp,
    }
    return _first(job, obstacles)


@cached_on_owner
def why_storage_unsupported(graph: Graph, job: Job, mesh: Mesh, zero: int) -> str | None:
    engine, hybrid = job.trainer, len(mesh.axes("zero")) < len(mesh.axes("dp") + mesh.axes("cp"))
    hint = ", where FSDP amounts to zero 1" if engine.pipeline_lowers_zero else ""
    obstacles: Obstacles = {
        f"ZeRO-{zero}": zero not in engine.zero_stages,
        f"ZeRO-{zero} with a pipeline{hint}": mesh.axes("pp") and zero not in engine.pipelined_zero_stages,
        f"offload of parameters under ZeRO-{zero}, since it needs ZeRO-3": "parameters" in job.value("offload")
        and zero < 3
        and mesh.axes("zero"),
        "ZeRO within a zero_group": zero and hybrid and not engine.hybrid_zero,
    }
    return _first(job, obstacles | _limits(graph, job).storage(mesh, zero))


def why_recompute_unsupported(graph: Graph, job: Job, mode: str) -> str | None:
    return _first(job, _limits(graph, job).recompute({mode}))


def _idle_switches(graph: Graph, job: Job) -> Obstacles:
    """List the switches that are set, but that the model or the precision gives nothing to do."""
    is_dense = not expert_factors(graph)
    obstacles: Obstacles = {
        f"recompute of experts, since {graph.name} has none": is_dense
        and {"activation", "moe", "shared-experts"}.intersection(job.value("recompute_modules"))
    }
    for key, value in job.switches:
        switch = SWITCHES[key]
        if switch.needs and value != job.trainer.default(key):
            if switch.needs.key == "precision":
                obstacles[f"{key} in {job.precision}"] = switch.is_idle(job.value)
            elif switch.needs.key == "ep":
                obstacles[f"{switch.label_of(value)}, since {graph.name} has no experts"] = is_dense
    return obstacles


def _loss_obstacles(graph: Graph, job: Job) -> Obstacles:
    kernel = job.value("loss_kernel")
    if kernel == "chunked":
        reason = why_model_cannot_chunk(graph)
        return {f"a chunked loss for {graph.name}: {reason}": reason}
    # A trainer whose default is fused simply has nothing to fuse in another loss.
    asked = kernel == "fused" and kernel != job.trainer.default("loss_kernel")
    return {
        f"a fused loss for {graph.name}: its loss is not cross_entropy": asked and graph.loss_name != "cross_entropy"
    }


def _chunking_obstacles(plan: Decisions) -> Obstacles:
    if plan.job.value("loss_kernel") != "chunked":
        return {}
    last, float_dtype = plan.chunks[-1], job_settings(plan.graph, plan.job).float_dtype
    reason = why_layout_cannot_chunk(last.sharding, plan.sizes, float_dtype)
    return {
        "a chunked loss on another stage than its head": plan.graph.layers[last.start].block.role == "loss",
        f"a chunked loss if {reason}": reason,
    }


def _sharding_obstacles(plan: Decisions) -> Obstacles:
    engine, mesh, shardings = plan.engine, plan.mesh, {chunk.sharding for chunk in plan.chunks}
    usual_order = tuple(axis for role in DEFAULT_ORDER for axis in mesh.axes(role))
    return {
        "layouts chosen op by op": not engine.per_op_layouts and any(sharding.searched for sharding in shardings),
        f"a mesh in any order but {', '.join(DEFAULT_ORDER)}": not engine.any_mesh_order and mesh.names != usual_order,
        "stages that are sharded differently": not engine.per_stage_settings
        and len({(_cuts_sequence(sharding), sharding.context_style) for sharding in shardings}) > 1,
        "heads or widths that do not divide by tp": not engine.uneven_pieces and any(map(uneven_weight, shardings)),
    }


def _stage_obstacles(plan: Decisions) -> Obstacles:
    engine, chunks, counts = plan.engine, plan.chunks, recomputed_layers(plan)
    modes = {chunk.recompute for chunk, (again, _) in zip(chunks, counts) if again}
    most, alike = max(again for again, _ in counts), not engine.per_stage_settings
    partly = most > 0 and any(again < layers for again, layers in counts)
    return {
        **{f"{mode} recompute": mode not in engine.recompute_modes for mode in sorted(modes)},
        **_limits(plan.graph, plan.job).recompute(modes),
        "stages with different numbers of layers": not engine.uneven_stages and len({n for _, n in counts}) > 1,
        # A trainer whose copies block moves only the inputs of the layers that it recomputes.
        "offload of activations without recompute": "activations" in plan.job.value("offload")
        and not (engine.overlaps_activation_offload or "full" in modes),
        "a stage with the loss but not the head": alike and plan.graph.layers[chunks[-1].start].block.role == "loss",
        "stages with different ZeRO stages": alike and len({chunk.zero for chunk in chunks}) > 1,
        "recompute of only some layers": partly and not engine.partial_recompute,
        "selective recompute of only some layers": partly and "selective" in modes and not engine.partial_selective,
        "stages that recompute differently": alike
        and (len(modes) > 1 or any(again != min(most, layers) for again, layers in counts)),
    }


@cached_on_owner
def _cuts_sequence(sharding: Sharding) -> bool:
    """Tell whether tp cuts the sequence between layers."""
    graph, tp = sharding.graph, set(sharding.mesh.axes("tp"))
    return any(
        factor == SEQ and tp.intersection(axes)
        for block, _ in graph.blocks
        if block.role != "loss"
        for tensor in block.produced & graph.exported
        for factor, axes in zip(tensor.factors, sharding.layout(tensor).cuts)
    )


@cached_on_owner
def _limits(graph: Graph, job: Job) -> Limits:
    return job.trainer.limits(graph, job)


def _with(present: bool) -> str:
    return "with" if present else "without"


def _first(job: Job, obstacles: Obstacles) -> str | None:
    return next((f"{job.engine} cannot run {what}" for what, applies in obstacles.items() if applies), None)
