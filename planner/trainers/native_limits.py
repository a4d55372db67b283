"""What `apply_plan` can take. The search and the reports ask this too, so it needs no torch."""

from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any, NamedTuple

from planner.graph.caching import cached_on_owner
from planner.graph.ir import Graph
from planner.ops.analysis import can_cut_context
from planner.program.decisions import Decisions
from planner.program.engine import FSDP_OFFLOADS, VISION_SWITCHES
from planner.program.job import Job
from planner.program.parallelism import recomputed_layers
from planner.program.switches import SWITCHES
from planner.sharding.sharding import Sharding
from planner.sharding.standard import expert_weights
from planner.trainers.decoder_traits import decoder_of
from planner.trainers.native_modules import handed_over, has_module, is_decoder, weight_places

ANY_VALUE = None

Honoured = Mapping[str, tuple[Any, ...] | None]
"""The values that a runtime takes of each switch. It refuses any other switch that is not at the table's default."""

PLAIN: Honoured = {
    "precision": ("bf16", "fp32"),
    "optimizer": ("adamw", "adam", "sgd"),  # the user makes the optimizer, and these work on any piece of a weight
    **dict.fromkeys(("fused_optimizer", "flash_attention", "loss_kernel"), ANY_VALUE),
    "expert_imbalance": ANY_VALUE,  # it is an assumption about the data
}
_ON_BOTH: Honoured = {
    **PLAIN,
    "gradient_dtype": (None, "fp32", "bf16"),
    **dict.fromkeys(("lora_rank", "lora_targets", "master_weights"), ANY_VALUE),
}
NATIVE: Honoured = {**_ON_BOTH, "compile": ANY_VALUE, "offload": FSDP_OFFLOADS}
INTERPRETED: Honoured = {**_ON_BOTH, **dict.fromkeys(("sync_each_batch", *VISION_SWITCHES), ANY_VALUE)}

SCHEDULES = ("gpipe", "1f1b", "interleaved", "zero-bubble")
_SWITCHABLE_PASSES = ("fuse_optimizer", "refetch_weights", "mixed_precision")
_NOT_ON_DTENSORS = ("causal_conv", "top_keys")  # of linear attention and Mamba, and of sparse attention
_OWN_ATTENTION = ("bloom", "falcon", "nemotron")  # these do not hand their arguments to transformers' attention
_POSITIONS_FROM_MASK = ("opt",)  # these leave the padding out when they number the tokens


class Obstacle(NamedTuple):
    """`what` ends the sentence "apply_plan cannot run", and `flags` find a plan without it."""

    what: str
    flags: str


def obstacle_to(plan: Decisions) -> Obstacle | None:
    """Name the first thing that native PyTorch cannot express of a plan."""
    parts = (_layout_obstacles, _context_obstacles, _pipeline_obstacles)
    return job_obstacle(plan.graph, plan.job) or next((found for part in parts for found in part(plan)), None)


def departures_from(plan: Decisions) -> list[str]:
    """Say what `apply_plan` does in another way than was priced. The results are the same."""
    found = []
    if plan.degree("pp") > 1 and plan.schedule == "zero-bubble" and not splits_backward(plan):
        found.append(
            "PyTorch cannot split the backward pass under ZeRO-2 or 3, recompute, offload or compile, so 1F1B runs"
        )
    elif (number := scheduled_micro_batches(plan, plan.micro_batches)) > plan.micro_batches:
        found.append(
            f"PyTorch's {plan.schedule} schedule runs {number} micro-batches for the plan's {plan.micro_batches}"
        )
    copies = plan.degree("dp") * plan.degree("cp") > plan.degree("zero") or any(c.zero < 2 for c in plan.chunks)
    if "parameters" in plan.job.value("offload") and copies and plan.degree("dp") > 1 and plan.micro_batches > 1:
        found.append("gradients that go to the host are reduced for each micro-batch")
    if plan.degree("tp") > 1 and _cuts_batch_norm(plan.graph):
        found.append("under tp, each batch norm gathers its channels")
    return found


def scheduled_micro_batches(plan: Decisions, least: int) -> int:
    """PyTorch's interleaved and zero-bubble schedules deal the micro-batches into rounds of equal length."""
    stages = plan.degree("pp")
    if stages == 1 or not (plan.schedule == "interleaved" or splits_backward(plan)):
        return least
    return next(number for number in count(least) if number % max(1, number // stages) == 0)


def splits_backward(plan: Decisions) -> bool:
    plain = all(chunk.zero < 2 and chunk.recompute == "none" for chunk in plan.chunks)
    return plan.schedule == "zero-bubble" and plain and not plan.job.value("compile") and not plan.job.value("offload")


@cached_on_owner
def runs_natively(plan: Decisions) -> bool:
    """Tell whether the user has a module that `apply_plan` would train just as the plan says."""
    return has_module(plan.graph) and not obstacle_to(plan) and not departures_from(plan)


@cached_on_owner
def _unhonoured(job: Job, *honoured: tuple[str, tuple[Any, ...] | None]) -> dict[str, Obstacle]:
    found = {}
    for key, value in job.switches:
        row = SWITCHES[key]
        allowed = dict(honoured).get(key, (row.default,))
        if allowed is not ANY_VALUE and value not in allowed:
            # A switch that is merely left out could be chosen by the search again.
            is_left_out = allowed[0] in (None, ()) and not row.searchable
            flags = f"no {row.flag}" if is_left_out else " ".join(row.flag_words(allowed[0]))
            found[key] = Obstacle(row.refusal_of(value), flags)
    return found


def unhonoured_switch(job: Job, honoured: Honoured) -> Obstacle | None:
    """Name a switch that a runtime must refuse."""
    unhonoured = _unhonoured(job, *honoured.items())
    return next((obstacle for key, obstacle in unhonoured.items() if not _is_idle(job, key)), None)


def idle_switches(job: Job, honoured: Honoured) -> list[str]:
    """Name the switches that a runtime leaves out, with a warning."""
    return [SWITCHES[key].label_of(job.value(key)) for key in _unhonoured(job, *honoured.items()) if _is_idle(job, key)]


def _is_idle(job: Job, key: str) -> bool:
    """Another trainer's plan still runs if the switch is only that trainer's own default, and changes no result."""
    return SWITCHES[key].searchable and job.value(key) == job.trainer.default(key)


@cached_on_owner
def job_obstacle(graph: Graph, job: Job) -> Obstacle | None:
    for name, on in job.passes:
        if name not in _SWITCHABLE_PASSES and on != (name in job.trainer.passes):
            return Obstacle(f"{'with' if on else 'without'} the pass {name}", "no --pass")
    if job.value("loss_kernel") != "plain" and not (is_decoder(graph) and graph.loss_name == "cross_entropy"):
        return Obstacle(f"a {job.value('loss_kernel')} loss for {graph.name}", "--loss-kernel plain")
    return unhonoured_switch(job, NATIVE)


def _layout_obstacles(plan: Decisions) -> Iterator[Obstacle]:
    graph, tp, ep, etp = plan.graph, plan.degree("tp"), plan.degree("ep"), plan.degree("etp")
    shardings = {chunk.sharding for chunk in plan.chunks}
    if any(sharding.searched for sharding in shardings):
        yield Obstacle("layouts chosen op by op", "--tp 1, or estimate with the same degrees")
    if any(map(_cuts_unevenly, shardings)):
        yield Obstacle(f"heads or widths that do not divide by tp {tp}", "a smaller --tp")
    if tp > 1 and (op := _op_without_dtensor_rule(graph)):
        yield Obstacle(f"tp over the op {op}, which DTensor cannot follow", "--tp 1")
    if expert_weights(graph) and tp * ep > 1 and not is_decoder(graph):
        yield Obstacle(f"the experts of {graph.name} under tp or ep", "--tp 1 --ep 1")
    if etp != tp and (etp > 1 or ep == 1):
        yield Obstacle(f"etp {etp} with tp {tp} and ep {ep}", f"--etp {tp}")
    if etp > 1 and (spec := decoder_of(graph)) and spec.experts and spec.experts.bias:
        yield Obstacle("experts that have biases with etp above 1", f"--ep {tp * ep} --etp 1")
    if "activations" in plan.job.value("offload"):
        full = [
            again == layers for c, (again, layers) in zip(plan.chunks, recomputed_layers(plan)) if c.recompute == "full"
        ]
        if not full or (plan.job.configured_engine.overlaps_activation_offload and full != [True] * len(plan.chunks)):
            yield Obstacle("offload of activations that are not recomputed", "--recompute full")
    if any(chunk.recompute == "selective" for chunk in plan.chunks):
        if plan.job.configured_engine.selective_policy != "attention core":
            yield Obstacle(f"the selective recompute of {plan.job.engine}", "--recompute full or none")
        if tp > 1 and plan.job.value("compile"):
            yield Obstacle("selective recompute under tp, which torch.compile fails on", "--recompute full or none")


@cached_on_owner
def _cuts_unevenly(sharding: Sharding) -> bool:
    """Tell whether tp cuts a layer's weight into unequal pieces, or not in one place by all of its axes."""
    graph, mesh = sharding.graph, sharding.mesh
    for weight in graph.parameters:
        whole = [set(mesh.axes(role)) for role in (("etp", "ep") if weight in expert_weights(graph) else ("tp",))]
        for factor, axes in zip(weight.factors, sharding.layout(weight).cuts):
            uneven = graph.home[weight].repeated and graph.sizes[factor] % mesh.size(axes)
            if axes and (uneven or set(axes) not in whole):
                return True
    return False


@cached_on_owner
def _op_without_dtensor_rule(graph: Graph) -> str | None:
    return next((node.op for node in graph.nodes if node.op in _NOT_ON_DTENSORS), None)


@cached_on_owner
def _cuts_batch_norm(graph: Graph) -> bool:
    return any(node.op == "batch_mean" for node in graph.nodes)


def _context_obstacles(plan: Decisions) -> Iterator[Obstacle]:
    if plan.degree("cp") > 1 and not _shares_attention(plan.graph):
        yield Obstacle(f"context parallelism for {plan.graph.name}", "--cp 1")


@cached_on_owner
def _shares_attention(graph: Graph) -> bool:
    """Tell whether attention is plain enough to be replaced, and no position depends on the longest."""
    if not is_decoder(graph) or graph.model_type in (*_OWN_ATTENTION, *_POSITIONS_FROM_MASK):
        return False
    spec = graph.origin["decoder"]
    if not spec.get("causal", True) or spec.get("temperature") or not can_cut_context(graph):
        return False
    special = ("softcap", "alibi", "sinks", "chunked", "sparse", "stretch", "long_frequencies")
    nodes = [node for node in graph.nodes if node.op in ("attention", "rotary")]
    return graph.loss_name == "cross_entropy" and not any(node.attrs.get(key) for node in nodes for key in special)


def _pipeline_obstacles(plan: Decisions) -> Iterator[Obstacle]:
    graph = plan.graph
    if plan.degree("pp") == 1:
        return
    if len(plan.chunks) > plan.degree("pp") and plan.micro_batches % plan.degree("pp"):
        yield Obstacle("virtual stages with micro-batches that do not divide by pp", "--virtual-stages 1")
    if plan.schedule not in SCHEDULES:
        yield Obstacle(f"the {plan.schedule} schedule", "--schedule 1f1b")
    if not is_decoder(graph) and (shared := _shared_module(graph)):
        yield Obstacle(f"a pipeline, since several layers call the module that holds {shared}", "--pp 1")
    for chunk in plan.chunks[1:]:
        layer = graph.layers[chunk.start]
        whole_layer = is_decoder(graph) and (layer.block.repeated or layer.name == "head")
        if not whole_layer and (is_decoder(graph) or not handed_over(graph, chunk.start)):
            yield Obstacle(f"a stage that starts at {layer.name}, where no one tensor enters a submodule", "--pp 1")


@cached_on_owner
def _shared_module(graph: Graph) -> str | None:
    return next((name for name, positions in weight_places(graph).items() if len(positions) > 1), None)
