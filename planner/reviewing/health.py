"""What a log measured, and what would explain it if that is far from the prediction."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from math import inf
from statistics import median
from typing import Any, NamedTuple

from cluster_specs.hardware import Link, NodeGroup
from planner.plans.plan import Plan
from planner.report import wording
from planner.trainers.reading.documents import Step
from planner.trainers.reading.logs import OutOfMemory
from planner.trainers.reading.reading import DEVICES, Reading

_FAR = 1.2  # how far beyond the error range a step must be for the job to be called unhealthy
_CLOSE_ENOUGH, _MOST_TRIES = 0.02, 6
_NOTICEABLE = 0.05  # as a share of a device's memory


@dataclass(frozen=True)
class Measured:
    """`status` is `ok`, `oom`, or `unknown` if a log has neither a step nor that failure.

    `step_time_s` is the median of the steps that were logged, without the first. `memory_gib` is the most of any rank.
    """

    status: str
    step_time_s: float | None = None
    memory_gib: float | None = None
    memory_kind: str = "allocated"
    steps: int = 0


def measured_in(reading: Reading, failure: OutOfMemory | None) -> Measured | None:
    logs = [document.logged for document in reading.documents if document.logged]
    if not (logs or failure):
        return None
    steps = max((log.steps for log in logs), key=len, default=())
    keys = reading.assumed | reading.stated | reading.keys_for(reading.stated.get(DEVICES), {})
    times = [_time_s(step, keys) for step in steps]
    known = [time_s for time_s in (times[1:] or times) if time_s]
    fullest = max((log for log in logs if log.memory_gib), key=lambda log: log.memory_gib or 0, default=None)
    measured = Measured("ok" if steps else "unknown", median(known) if known else None, steps=len(known))
    if fullest:
        measured = replace(measured, memory_gib=fullest.memory_gib, memory_kind=fullest.memory_kind)
    if failure and failure.allocated_gib:
        measured = replace(measured, memory_gib=failure.allocated_gib, memory_kind="allocated")
    return replace(measured, status="oom") if failure else measured


def _time_s(step: Step, keys: Mapping[str, Any]) -> float | None:
    """A rate is turned into a time where the job's sizes are known."""
    batch, seq_len, devices = (keys.get(key) for key in ("global_batch", "seq_len", DEVICES))
    if step.tokens_per_device_s and batch and seq_len and devices:
        return float(batch * seq_len / devices / step.tokens_per_device_s)
    return float(batch / step.samples_per_s) if step.samples_per_s and batch else step.time_s


class _Cause(NamedTuple):
    """A part of the cluster that may be slow, with what to `check` then.

    `slowed` gives the nodes with this part at a share of its rate. A share below `least` is not plausible.
    """

    what: str
    slowed: Callable[[NodeGroup, float], NodeGroup]
    least: float
    check: str


def _slower(link: Link, share: float) -> Link:
    return replace(link, bytes_per_s=link.bytes_per_s * share)


def _slower_devices(nodes: NodeGroup, share: float) -> NodeGroup:
    device = nodes.device
    scales = {"compute_scale": device.compute_scale * share, "memory_scale": device.memory_scale * share}
    return replace(nodes, device=replace(device, **scales))  # type: ignore[arg-type]


# The commonest faults come first.
_CAUSES = (
    _Cause(
        "the network between nodes",
        lambda nodes, share: replace(nodes, inter_node=_slower(nodes.inter_node, share)),
        1 / 200,
        "NCCL may have fallen back to TCP, or use only one NIC: look for NET/Socket with NCCL_DEBUG=INFO, and run "
        "nccl-tests",
    ),
    _Cause(
        "the link to the host",
        lambda nodes, share: replace(
            nodes, host=replace(nodes.host, link_bytes_per_s=nodes.host.link_bytes_per_s * share)
        ),
        1 / 10,
        "Check that the memory is pinned, and that each process has cores near its GPU",
    ),
    _Cause(
        "the links inside a node",
        lambda nodes, share: replace(nodes, intra_node=_slower(nodes.intra_node, share)),
        1 / 40,
        "Traffic may be going over PCIe and not NVLink: look at nvidia-smi topo -m and at NCCL_P2P_DISABLE",
    ),
    _Cause(
        "the slowest GPU",
        _slower_devices,
        1 / 10,
        "Look for a GPU that is throttled or shared with another process, in nvidia-smi -q -d PERFORMANCE",
    ),
)


def is_far_too_slow(plan: Plan, step_time_s: float) -> bool:
    return step_time_s > plan.estimate.error_range[1] * _FAR


def speed_findings(plan: Plan, step_time_s: float) -> list[str]:
    predicted_s, (low_s, high_s) = plan.estimate.step_time_s, plan.estimate.error_range
    if step_time_s < low_s:
        return [
            "That is faster than the error range allows. The samples may be shorter than the length that is priced, "
            "or the cluster or the model may not be the one that ran."
        ]
    if not is_far_too_slow(plan, step_time_s):
        place = "within" if step_time_s <= high_s else "a little beyond"
        return [f"That is {place} the error range, so the job looks healthy."]
    lines = [f"That is {step_time_s / predicted_s:.1f} times the prediction, so the job is probably unhealthy."]
    found = [(cause, share) for cause in _CAUSES if (share := _share_that_explains(plan, cause, step_time_s))]
    phrases = [f"{cause.what} at {_fraction(share)}" for cause, share in found]
    if found:
        lines.append(f"One cause would account for it: {phrases[0]}. {found[0][0].check}.")
    waiting = f"a wait of {wording.seconds(step_time_s - predicted_s)} in each step, as for the data loader"
    lead = "It could also be" if found else "No slow link or GPU would account for it alone. Look for"
    others = ", or ".join([*phrases[1:], waiting])
    return [*lines, f"{lead} {others}. Also check that --cluster describes the hardware that ran the job."]


def _fraction(share: float) -> str:
    return f"{share:.0%} of its rate" if share >= 0.3 else f"1/{1 / share:.0f} of its rate"


def _share_that_explains(plan: Plan, cause: _Cause, step_time_s: float) -> float | None:
    """The step grows about linearly with a part's slowness, so a few secants from the slow end find the share."""

    def time_s(slowness: float) -> float:
        groups = tuple(cause.slowed(nodes, 1 / slowness) for nodes in plan.cluster.node_groups)
        return replace(plan, cluster=replace(plan.cluster, node_groups=groups)).estimate.step_time_s

    far = 1 / cause.least
    near = far / 2
    if (far_s := time_s(far)) < step_time_s:
        return None
    for _ in range(_MOST_TRIES):
        near_s = time_s(near)
        if abs(near_s / step_time_s - 1) < _CLOSE_ENOUGH or near_s == far_s:
            break
        guess = near + (step_time_s - near_s) * (far - near) / (far_s - near_s)
        far, far_s, near = near, near_s, min(max(guess, 1.0), 1 / cause.least)
    return 1 / near


def memory_findings(failure: OutOfMemory, plan: Plan | None) -> list[str]:
    """Say what filled the device, from the message's own figures and from the prediction."""
    lines, gib, capacity = [], wording.gib, failure.capacity_gib
    if failure.tried_gib and failure.allocated_gib and capacity:
        lines.append(
            f"PyTorch held {gib(failure.allocated_gib)} of tensors on a device of {gib(capacity)}, and asked for "
            f"{gib(failure.tried_gib)} more."
        )
    others = (capacity or 0) - (failure.free_gib or 0) - (failure.process_gib or inf)
    if capacity and others > _NOTICEABLE * capacity:
        lines.append(f"Other processes held {gib(others)} of it. End them before you change the job.")
    if capacity and (idle := failure.unallocated_gib or 0) > max(_NOTICEABLE * capacity, failure.tried_gib or 0):
        lines.append(
            f"{gib(idle)} was reserved but held no tensor, which is fragmentation. "
            "Try PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True first."
        )
    if not plan:
        return lines
    estimate = plan.estimate
    if capacity and abs(capacity / estimate.memory_limit_gib - 1) > 2 * _NOTICEABLE:
        lines.append(f"The cluster's devices have {gib(estimate.memory_limit_gib)}. Is it the one that ran?")
    parts = sorted(estimate.memory_by_kind_gib.items(), key=lambda part: -part[1])
    listed = ", ".join(f"{gib(size)} of {wording.KINDS[kind]}" for kind, size in parts if size > 0.01 * parts[0][1])
    lines.append(f"At its peak it is predicted to need {gib(estimate.peak_memory_gib)}: {listed}.")
    if estimate.fits:
        lines.append(
            f"That would have fitted. So if the message is of this job, the prediction is too low by at least "
            f"{gib(estimate.memory_limit_gib - estimate.peak_memory_gib)}. The changes below allow for that much, "
            "and those that need the least memory are the surest."
        )
    return lines


def host_findings(plan: Plan | None) -> list[str]:
    lines = ["A process was killed, as happens when the memory of the host runs out, rather than that of a GPU."]
    if plan and (needed := plan.estimate.host_memory_gib):
        limit = wording.gib(plan.estimate.host_memory_limit_gib)
        lines.append(f"Offload is predicted to need {wording.gib(needed)} of a node's {limit}.")
    return [*lines, "Check the job's limit on memory, the data loader's workers, and how each rank loads the model."]


def headroom_after(failure: OutOfMemory | None, plan: Plan) -> float:
    """Return the predicted headroom that a change must leave to be safe.

    A job that ran out of memory needs at least the whole device. If less was predicted, the headroom makes up for that.
    """
    wanted, left = plan.job.headroom, plan.estimate.headroom
    return 1 - (1 - left) * (1 - wanted) if failure and left > 0 else wanted
