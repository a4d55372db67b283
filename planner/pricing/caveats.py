"""How far an estimate can be trusted: its error range, and the ways in which the job is unlike the measured runs."""

from collections.abc import Iterator
from typing import NamedTuple

from planner.program.decisions import Decisions
from planner.program.lowering import group_of
from planner.program.parallelism import spreads_experts
from planner.sharding.standard import expert_factors

_MEASURED_DEVICES = (
    "A100-SXM-40GB",
    "A100-SXM-80GB",
    "H100-SXM-80GB",
    "B200",
    "B300",
    "GB200",
    "GB300",
    "MI300X",
    "RTX-3090",
    "RTX-4090",
)
_MOST_MEASURED_DEVICES = 2304
_LONGEST_MEASURED_SEQUENCE = 131_072
_LONG_SEQUENCE = 32_768  # from here on, attention is half of the work or more
_MEASURED_SCHEDULES = ("1f1b", "interleaved")


class Spread(NamedTuple):
    """The 10th and 90th percentiles of measured over predicted step time, as benchmarks/fit_engines.py prints them."""

    low: float
    high: float
    basis: str


_LEFT_OUT = "each predicted with its model left out of the fit"

CHECKED = {
    "dense": Spread(0.91, 1.13, f"published runs of dense pre-training, {_LEFT_OUT}"),
    "experts, one domain": Spread(0.86, 1.07, f"published runs with experts in one NVLink domain, {_LEFT_OUT}"),
    "experts, across nodes": Spread(0.87, 1.43, f"published runs with experts across nodes, {_LEFT_OUT}"),
    "fine-tuning": Spread(0.89, 1.21, f"published runs of fine-tuning, {_LEFT_OUT}"),
}
UNCHECKED = Spread(0.61, 1.27, "published runs that also lie outside what was fitted")
LONG_HIGH = 1.46  # the upper factor of those among them that have long sequences


def kind_of(plan: Decisions) -> str:
    """Name the kind of measured runs that a plan is most like."""
    if plan.job.value("lora_rank") or plan.engine.fine_tunes:
        return "fine-tuning"
    if not expert_factors(plan.graph):
        return "dense"
    nodes = plan.cluster.node_groups[0]
    is_local = group_of(plan.mesh, plan.mesh.axes("ep")).reach < nodes.devices_per_domain
    return "experts, one domain" if is_local else "experts, across nodes"


def has_long_sequences(plan: Decisions) -> bool:
    """On Hopper and Blackwell, the speed of attention depends much on the release of its kernel."""
    architectures = {device.architecture for device in plan.cluster.device_kinds(0, plan.cluster.devices)}
    return (plan.job.seq_len or 0) >= _LONG_SEQUENCE and not architectures.isdisjoint({"hopper", "blackwell"})


def trust_in(plan: Decisions, step_time_s: float) -> tuple[tuple[float, float], tuple[str, ...]]:
    """The error range in seconds, and the caveats, of which the last says what that range rests on."""
    caveats = tuple(_unchecked(plan))
    own = CHECKED[kind_of(plan)]
    spread = UNCHECKED._replace(high=max(UNCHECKED.high, own.high)) if caveats else own
    basis = f"The error range holds 80% of {spread.basis}."
    if has_long_sequences(plan):
        spread = spread._replace(high=max(spread.high, LONG_HIGH))
        basis += " It is widened to hold those with long sequences."
    return (spread.low * step_time_s, spread.high * step_time_s), (*caveats, basis)


def _unchecked(plan: Decisions) -> Iterator[str]:
    engine, job, cluster = plan.engine, plan.job, plan.cluster
    ops = {node.op for node in plan.graph.nodes}
    devices = cluster.device_kinds(0, cluster.devices)
    if not engine.measured:
        yield f"The engine {engine.name} is unchecked: no run of it was fitted, so its constants are borrowed."
    if new := [device.name for device in devices if device.name not in _MEASURED_DEVICES]:
        yield f"No fitted run used {' or '.join(new)}. Calibrate the cluster on a run of your own."
    if any(group.intra_node.kind == "pcie" and group.devices_per_node > 1 for group in cluster.node_groups):
        yield "Hosts with only PCIe between their devices differ by over ten times. Calibrate on nccl-tests."
    if len(devices) > 1:
        yield "No fitted run mixed kinds of device."
    if cluster.devices > _MOST_MEASURED_DEVICES:
        yield f"The largest fitted run had {_MOST_MEASURED_DEVICES:,} devices."
    if (job.seq_len or 0) > _LONGEST_MEASURED_SEQUENCE:
        yield f"The longest sequence of a fitted run had {_LONGEST_MEASURED_SEQUENCE:,} tokens."
    if has_long_sequences(plan):
        yield "At this length, attention sets the pace. Kernels from before mid-2024 take up to 1.5 times as long."
    if "dispatch" in ops and not engine.dispatch_s:
        load = f"the busiest device is taken to get {engine.expert_imbalance:g} times the mean load"
        assumed = f", and {load}" if spreads_experts(plan) else ""
        yield f"No fitted run of {engine.name} had a mixture of experts (MoE){assumed}."
    if not any(node.op == "attention" and node.attrs.get("causal") for node in plan.graph.nodes):
        yield "All fitted runs were of GPT- or Llama-like decoders."
    if ops & {"state_space_scan", "gated_delta_rule"}:
        yield "No fitted run had Mamba or delta-rule layers, which are estimated from the work of their fused kernels."
    if job.value("image_tokens"):
        yield "No fitted run had a vision tower."
    if any(chunk.sharding.searched for chunk in plan.chunks):
        yield "The layout was searched op by op, and all fitted runs had standard layouts."
    if plan.degree("pp") > 1 and plan.schedule not in _MEASURED_SCHEDULES:
        yield f"No fitted run used the {plan.schedule} schedule."
    if plan.degree("pp") > 1 and any(chunk.zero > 1 for chunk in plan.chunks):
        yield "No fitted run had a pipeline with ZeRO-2 or ZeRO-3."
    if job.value("objective") == "dpo":
        yield "No fitted run used DPO."
    if job.value("quantization") == "int8":
        yield "No fitted run had int8 weights, which are taken to unpack as slowly as int4 ones."
    if "optimizer" in job.value("offload") and not job.value("lora_rank"):
        yield "No fitted run updated a whole model on the host, so the host's speed is assumed."
    if job.precision == "fp32":
        yield "No fitted run was in fp32."
    if job.optimizer == "muon":
        yield "No fitted run used Muon. Its products are counted, but not the gathering of its matrices."
    on_hopper = any(device.architecture == "hopper" for device in devices)
    if job.value("dispatcher") == "hybridep" and on_hopper and kind_of(plan) == "experts, across nodes":
        yield "Across Hopper nodes, one published layout was 1.3 to 1.5 times as fast with deepep. Try that too."
    if engine.has("dispatcher") and job.value("offload"):
        yield "No fitted run of pre-training kept anything on the host."
