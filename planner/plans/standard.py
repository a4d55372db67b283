"""The plan for a layout that is given in full."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from cluster_specs import Cluster
from cluster_specs.inputs.errors import InputError
from planner.graph.cuts import cut_graph
from planner.graph.ir import BATCH, SEQ, Graph
from planner.ops import OPS
from planner.ops.analysis import can_cut_context, has_sequence, mixes_samples
from planner.plans.checks import check_positions, why_job_unsupported, why_split_unsupported
from planner.plans.plan import Plan
from planner.program.decisions import Chunk, even_bounds, split_bounds
from planner.program.job import Job
from planner.program.limits import Split
from planner.program.passes import enabled_passes
from planner.program.request import Request
from planner.program.schedules import SCHEDULES, schedule_fault
from planner.sharding.meshes import build_mesh, without_stages
from planner.sharding.sharding import Sharding
from planner.sharding.standard import expert_factors, head_breaks, large_weights, standard_sharding
from planner.trainers import all_engines
from spmd_rules import Mesh


def standard_plan(graph: Graph, cluster: Cluster, job: Job, given: Request, bounds: Sequence[int] = ()) -> Plan:
    """Make the plan. What is left out is the trainer's default, and dp takes the remaining devices.

    `bounds` are those of the chunks, if the user has cut the model by hand.
    """

    def setting(key: str) -> Any:
        value = getattr(given, key)
        return job.trainer.default(key) if value is None else value

    check_job(graph, job)
    pp = given.pp or (max(1, (len(bounds) - 1) // (given.virtual_stages or 1)) if bounds else 1)
    tp, cp = given.tp or 1, given.cp or 1
    virtual = given.virtual_stages or (
        (len(bounds) - 1) // pp if bounds else 2 if SCHEDULES[setting("schedule")].has_virtual_stages else 1
    )
    dp = given.dp or max(1, cluster.devices // (tp * pp * cp))
    if dp * tp * pp * cp != cluster.devices:
        raise InputError(
            f"dp x tp x pp x cp = {dp} x {tp} x {pp} x {cp} must equal the cluster's {cluster.devices} devices."
            if given.dp
            else f"tp x pp x cp = {tp} x {pp} x {cp} must divide the cluster's {cluster.devices} devices."
        )
    micro_batch = given.micro_batch or (
        max(1, job.global_batch // dp) if mixes_samples(graph) else setting("micro_batch")
    )
    if reason := why_batch_unsupported(graph, job, dp, micro_batch):
        raise InputError(reason)
    schedule = given.schedule or ("interleaved" if virtual > 1 else setting("schedule"))
    if reason := schedule_fault(schedule, pp, virtual, job.global_batch // (dp * micro_batch)):
        raise InputError(reason)
    if bounds and len(bounds) - 1 != pp * virtual:
        stated = "layer_split: it has" if given.layer_split else f"cuts: {len(bounds) - 2} cuts make"
        raise InputError(f"{stated} {len(bounds) - 1} chunks, not pp x virtual_stages = {pp * virtual}.")
    if given.recompute_layers and setting("recompute") == "none":
        raise InputError("recompute_layers needs recompute: selective or full.")
    split = Split(tp, cp, given.ep or 1, given.etp or tp, tp > 1 and setting("sequence_parallel"), "all-gather")
    style = given.context_style or _first_context_style(graph, job, split)
    mesh = build_mesh(dp, tp, pp, cp, given.ep or 1, given.etp, given.zero_group, head_breaks(graph, tp, cp, style))
    sharding = checked_sharding(graph, job, mesh, setting("sequence_parallel"), style)
    chunks = tuple(
        Chunk(start, stop, sharding, setting("zero"), setting("recompute"), given.recompute_layers)
        for start, stop in pairwise(bounds or even_bounds(graph, pp * virtual))
    )
    return Plan(graph, cluster, job, mesh, micro_batch, schedule, chunks)


def cut_as_stated(graph: Graph, given: Request) -> tuple[Graph, tuple[int, ...]]:
    """Return the graph with the bounds of its chunks, or with none if the request leaves them open."""
    if given.cuts and given.layer_split:
        raise InputError("cuts and layer_split both say where the stages end. Give only one of them.")
    if given.layer_split:
        return graph, split_bounds(graph, given.layer_split)
    return cut_graph(graph, given.cuts) if given.cuts else (graph, ())


def check_job(graph: Graph, job: Job) -> None:
    enabled_passes(job.configured_engine.passes, dict(job.passes), job.precision)
    check_positions(graph, job.sizes(graph, job.global_batch))


def check_engine(graph: Graph, job: Job) -> None:
    """If the job's engine cannot run it, name those that can."""
    if not (reason := why_job_unsupported(graph, job)):
        return
    chosen = {key: value for key, value in job.switches if value != job.trainer.default(key)}
    jobs = [Job.of(engine, job.global_batch, job.seq_len, dict(job.passes), **chosen) for engine in all_engines()]
    able = [other.engine for other in jobs if not why_job_unsupported(graph, other)]
    raise InputError(
        f"{reason}. These engines can: {', '.join(able)}." if able else f"{reason}, and no other engine can."
    )


def why_batch_unsupported(graph: Graph, job: Job, dp: int, micro_batch: int) -> str | None:
    if job.global_batch % (dp * micro_batch) or (BATCH in graph.fixed and graph.sizes[BATCH] % dp):
        return (
            f"global_batch: {job.global_batch} does not divide into {dp} data replicas with micro-batches of "
            f"{micro_batch}. Use a multiple of {dp * micro_batch}, or a smaller dp or micro_batch."
        )
    if (reason := mixes_samples(graph)) and dp * micro_batch < job.global_batch:
        return f"micro_batch: {graph.name} needs its whole batch at once, since {reason}. Use {job.global_batch // dp}."
    return None


def context_styles(graph: Graph, job: Job) -> list[str]:
    """List the styles that the engine has and the model allows. A ring cannot pass masks or score matrices along."""
    attention = [node for node in graph.nodes if OPS[node.op].rotates]
    masked = any(len(node.inputs) > 3 and not node.attrs.get("sinks") for node in attention)
    plain = masked or not all(node.attrs.get("flash", True) for node in attention)
    return [style for style in job.trainer.context_styles if not (style == "ring" and plain)]


def _first_context_style(graph: Graph, job: Job, split: Split) -> str:
    """Return the first style that the trainer can run. If it can run none, the first will show why."""
    styles = context_styles(graph, job) or [split.context_style]
    able = (style for style in styles if not why_split_unsupported(graph, job, split._replace(context_style=style)))
    return next(able, styles[0])


def checked_sharding(graph: Graph, job: Job, mesh: Mesh, sequence_parallel: bool, context_style: str) -> Sharding:
    tp, cp, ep, etp = (mesh.size(mesh.axes(role)) for role in ("tp", "cp", "ep", "etp"))
    if cp > 1 and not can_cut_context(graph):
        raise InputError(f"cp: {graph.name} has no sequence whose tokens only attention mixes, so it cannot be cut.")
    if cp > 1 and (job.seq_len or 1) % (2 * cp):
        raise InputError(f"cp: the sequence of {job.seq_len} must divide by 2 x cp = {2 * cp}.")
    if cp > 1 and context_style not in (styles := context_styles(graph, job)):
        if not styles:
            raise InputError(f"cp: {job.engine} has no context parallelism for {graph.name}. Use another engine.")
        raise InputError(f"context_style: for {graph.name} on {job.engine}, choose from {', '.join(styles)}.")
    if cp > 1 and SEQ in graph.fixed and (stretch := graph.sizes[SEQ]) % (2 * cp):
        raise InputError(f"cp: 2 x cp = {2 * cp} must divide each part of the sequence. They share only {stretch}.")
    experts = [graph.sizes[factor] for factor in expert_factors(graph)]
    if (ep > 1 or etp != tp) and not experts:
        raise InputError(f"ep and etp are for routed experts, and {graph.name} has none.")
    if any(count % ep for count in experts):
        raise InputError(f"ep: {ep} must divide the {experts[0]} experts.")
    if sequence_parallel and tp > 1 and (not has_sequence(graph) or (job.seq_len or 1) < tp * cp):
        raise InputError(f"sequence_parallel: {graph.name} has no sequence that {tp * cp} devices can share.")
    style = context_style if cp > 1 else "all-gather"
    sharding = standard_sharding(graph, without_stages(mesh), job.seq_len, sequence_parallel and tp > 1, style)
    # Experts may dwarf all other weights, and those are what tp is for when etp is smaller.
    weights = graph.parameters if etp < tp else large_weights(graph)
    used = {axis for weight in weights for axis in sharding.layout(weight).cut_axes}
    if not used >= set(mesh.axes("tp")):
        raise InputError(f"tp: the weights of {graph.name} cannot be split {tp} ways. Use a smaller tp.")
    return sharding
