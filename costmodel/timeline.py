"""From the kernels and collectives of tasks to their time, by cause, for one layout or for columns of them."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from cluster_specs import Cluster, Device
from costmodel.collectives import collective_seconds
from costmodel.columns import Number, larger, log2, where
from costmodel.dispatch import sorts_arrivals
from costmodel.engines import EngineProfile
from costmodel.host import copy_seconds, host_streaming_seconds
from costmodel.kernels import kernel_seconds, streaming_seconds
from costmodel.records import DTYPE_BYTES, Collective, Kernel

_TRAFFIC = ("tensor", "context", "expert", "data", "pipeline")
CAUSES = ("compute", "recompute", *_TRAFFIC, "bubble", "optimizer", "host", "launch")
"""Of these, `host` is offloading, and `launch` is the time for which the device waits for its next kernel."""

ON_DEVICE = ("compute", "recompute", "optimizer", "launch")

OVERLAPPED = "overlapped"
"""The cause of data traffic that runs beside compute, until `Pricer.hidden` has found how much of it shows."""

COPYING = "copying"
"""The cause of copies to and from the host that run beside their block's compute. What shows of them is `host`."""

EXCHANGING = "exchanging"
"""The cause of tokens that travel beside another micro-batch's compute. What shows of them is `expert`."""

# Of a cast from 16 bits, in bytes for each element. It reads them to find the largest, unless that is known from the
# step before or found block by block. It reads them again, and writes a copy for each orientation of a product.
_QUANTIZING_NBYTES = {"delayed": 4, "tensorwise": 5, "rowwise": 10, "blockwise": 4, "mxfp8": 4, "nvfp4": 7}

Seconds = dict[str, Number]
"""Time by cause. `tensor`, `context`, `expert`, `data` and `pipeline` are the kinds of communication."""


class Work(NamedTuple):
    """One task. If it has both kernels and collectives, as ring attention has, they run side by side.

    - `streams` says what its memory-bound kernels go over, since trainers add passes of their own to some kinds.
    - `unfused_passes` and `extra_launches` are for an op that runs as a chain of primitives.
    - `routed` kernels work on the tokens that the device's own experts receive, of which some devices get more.
    - `groups` is the number of experts, if a product is a kernel for each of them.
    - `routing` work chooses experts, or dispatches or combines tokens. `graphed` work is replayed without the host.
    - `context_parallel` work is of a plan that cuts the sequence, for which a trainer may need other attention kernels.
    - `copied_nbytes` cross the link to the host, and the host itself goes over `host_nbytes`. Such work has no kernels.
    """

    kernels: tuple[Kernel, ...] = ()
    collectives: tuple[Collective, ...] = ()
    traffic_cause: str = "tensor"
    streams: Literal["activations", "scores", "logits", "state", "nf4", "packed", "quantizing"] = "activations"
    unfused_passes: float | None = None
    extra_launches: int = 0
    routed: bool = False
    groups: Number = 0
    routing: Literal["", "choice", "permutation", "local permutation"] = ""
    graphed: bool = False
    context_parallel: bool = False
    copied_nbytes: Number = None
    host_nbytes: Number = None


class TaskCost(NamedTuple):
    """`traffic_s` is what the task's own kernels do not hide. `waiting_s` is spent on the hosts of other devices."""

    kernels_s: Number
    traffic_s: Number
    traffic_cause: str
    launching_s: Number
    waiting_s: Number


class Load(NamedTuple):
    """What some tasks ask of the device, and of its host. Unlike their time, this adds up."""

    seconds: Seconds
    launching_s: Number = 0.0
    waiting_s: Number = 0.0

    @classmethod
    def of(cls, tasks: Iterable[tuple[str, TaskCost]]) -> "Load":
        """Add up tasks, each with the cause of its kernels."""
        seconds: Seconds = {}
        launching_s = waiting_s = 0.0
        for cause, task in tasks:
            launching_s = launching_s + task.launching_s
            seconds[cause] = seconds.get(cause, 0.0) + task.kernels_s
            if task.traffic_cause:
                seconds[task.traffic_cause] = seconds.get(task.traffic_cause, 0.0) + task.traffic_s
                waiting_s = waiting_s + task.waiting_s
        return cls(seconds, launching_s, waiting_s)

    def plus(self, other: "Load") -> "Load":
        seconds = total([(self.seconds, 1), (other.seconds, 1)])
        return Load(seconds, self.launching_s + other.launching_s, self.waiting_s + other.waiting_s)

    def elapsed(self, idle_cause: str) -> Seconds:
        """The host runs ahead of the device, so launching shows, as `idle_cause`, only where it is the slower."""
        seconds = {cause: time_s for cause, time_s in self.seconds.items() if cause not in (COPYING, EXCHANGING)}
        busy_s = sum([time_s for cause, time_s in seconds.items() if cause not in ("data", OVERLAPPED)])
        idle = {idle_cause: larger(0.0, self.launching_s - busy_s), "tensor": self.waiting_s}
        if COPYING in self.seconds:
            idle["host"] = larger(0.0, self.seconds[COPYING] - larger(busy_s, self.launching_s))
        if EXCHANGING in self.seconds:
            idle["expert"] = larger(0.0, self.seconds[EXCHANGING] - larger(busy_s, self.launching_s))
        return total([(seconds, 1), (idle, 1)])


class Pricer(NamedTuple):
    cluster: Cluster
    device: Device
    engine: EngineProfile

    def cost(self, work: Work) -> TaskCost:
        if work.copied_nbytes is not None:
            copying_s = copy_seconds(self.cluster, work.copied_nbytes)
            return TaskCost(0.0, copying_s, work.traffic_cause, self.engine.launch_s, 0.0)
        if work.host_nbytes is not None:
            return TaskCost(0.0, host_streaming_seconds(self.cluster, work.host_nbytes), "host", 0.0, 0.0)
        cost = self._launched_cost(work)
        return cost._replace(launching_s=0.0, waiting_s=0.0) if work.graphed else cost

    def _launched_cost(self, work: Work) -> TaskCost:
        engine, kernels_s = self.engine, self.kernels_s(work)
        launches = work.extra_launches + sum([one.times for one in work.kernels])
        if work.routing == "choice" and engine.router_s:
            return TaskCost(kernels_s, 0.0, "", engine.launch_s + engine.router_s, 0.0)
        if work.routing.endswith("permutation") and engine.dispatch_s and not work.graphed:
            share = (
                1.0
                if work.routing == "local permutation" or sorts_arrivals(engine.dispatcher)
                else engine.run.fused_dispatch_share
            )
            return TaskCost(
                kernels_s, engine.dispatch_stall_s, "expert", engine.launch_s + share * engine.dispatch_s, 0.0
            )
        if not work.collectives:
            return TaskCost(kernels_s, 0.0, "", launches * engine.launch_s, 0.0)
        launches = launches + sum([one.times for one in work.collectives])
        if work.collectives[0].exchange:
            return self._exchange_cost(work, launches * engine.launch_s)
        traffic_s, waiting_s = larger(0.0, self.traffic_s(work) - kernels_s), 0.0
        if work.traffic_cause == OVERLAPPED or work.kernels:
            # The buffer is copied between the parameters and their bucket.
            nbytes = sum([one.times * one.nbytes for one in work.collectives])
            kernels_s = kernels_s + streaming_seconds(self.device, engine.run.overlap_passes * nbytes)
        elif work.traffic_cause == "tensor":
            # A tensor-parallel collective starts only when the last host of its group has launched it.
            doublings = sum([log2(one.group.size) for one in work.collectives])
            waiting_s = doublings * (engine.run.collective_wait * engine.launch_s * (1 - engine.tensor_overlap))
        return TaskCost(kernels_s, traffic_s, work.traffic_cause, launches * engine.launch_s, waiting_s)

    def _exchange_cost(self, work: Work, launching_s: Number) -> TaskCost:
        engine, collective, traffic_s = self.engine, work.collectives[0], self.traffic_s(work)
        sorted_nbytes = 2 * engine.expert_imbalance * collective.nbytes if sorts_arrivals(engine.dispatcher) else 0.0
        kernels_s = streaming_seconds(self.device, sorted_nbytes)
        if work.traffic_cause == EXCHANGING:
            kernels_s = kernels_s + engine.run.exchange_slowdown * traffic_s
        return TaskCost(kernels_s, traffic_s, work.traffic_cause, launching_s, 0.0)

    def kernels_s(self, work: Work) -> Number:
        """Return the time on the slowest of the cluster's devices, since each collective waits for that one."""
        device, engine, run = self.device, self.engine, self.engine.run
        time_s = 0.0
        for kernel in work.kernels:
            if kernel.kind == "memory":
                own_s = kernel_seconds(device, kernel, 1.0, self._passes(work))
            else:
                own_s = kernel_seconds(device, kernel, self._speed(kernel, work))
                # In a graph, block-scaled experts are one kernel, which reads their counts of tokens on the device.
                is_one_kernel = work.graphed and kernel.dtype in ("mxfp8", "nvfp4")
                own_s = own_s if is_one_kernel else own_s + work.groups * run.group_s
            time_s = time_s + kernel.times * own_s
        imbalance = engine.expert_imbalance if work.routed else 1.0
        return time_s * (imbalance * (1 + run.straggling * log2(self.cluster.devices)))

    def traffic_s(self, work: Work) -> Number:
        return sum([one.times * self._collective_s(one, work) for one in work.collectives])

    def hidden(self, seconds: Seconds, behind: Seconds, unhidden_s: Number = 0.0) -> Seconds:
        """Hide overlapped traffic behind the compute of `behind`, but for the part that has nothing to hide behind."""
        if OVERLAPPED not in seconds:
            return seconds
        room_s = self.engine.data_overlap * sum([behind.get(cause, 0.0) for cause in ON_DEVICE])
        rest = {cause: time_s for cause, time_s in seconds.items() if cause != OVERLAPPED}
        exposed_s = larger(seconds[OVERLAPPED] - room_s, unhidden_s)
        # A collective's kernel takes cores and bandwidth from the compute beside it, for as long as it runs.
        slowed_s = self.engine.run.overlap_slowdown * (seconds[OVERLAPPED] - exposed_s)
        return total([(rest, 1), ({"data": exposed_s, "compute": slowed_s}, 1)])

    def _speed(self, kernel: Kernel, work: Work) -> float:
        engine, architecture = self.engine, self.device.architecture
        speed = engine.run.sustained_speed(self.device, kernel.dtype)
        if kernel.kind == "matmul":
            return speed * self._format_speed(kernel.dtype)
        portable = engine.portable_attention or (engine.portable_context_attention and work.context_parallel)
        outdated = {"hopper": engine.run.portable_attention_speed, "blackwell": engine.run.blackwell_portable_speed}
        outdated["cdna"] = outdated["blackwell"]
        return speed * engine.attention_speed * (outdated.get(architecture, 1.0) if portable else 1.0)

    def _format_speed(self, dtype: str) -> float:
        if dtype == "nvfp4":
            return self.engine.run.fp4_speed
        finely_scaled = dtype == "mxfp8" or (dtype == "fp8" and self.engine.fp8_recipe in ("rowwise", "blockwise"))
        return self.engine.run.fine_scaling_speed if finely_scaled else 1.0

    def _passes(self, work: Work) -> float:
        if work.streams == "state":
            return 1.0
        engine = self.engine
        if work.streams == "quantizing":
            dtype = work.kernels[0].dtype
            needed_nbytes = _QUANTIZING_NBYTES[engine.fp8_recipe if dtype == "fp8" else dtype]
            return engine.run.quantizing_passes * needed_nbytes / (DTYPE_BYTES["bf16"] + DTYPE_BYTES[dtype])
        if work.streams in ("nf4", "packed"):
            return engine.run.nf4_passes if work.streams == "nf4" else engine.run.unpacking_passes
        passes = work.unfused_passes or engine.streaming_passes
        if work.streams == "logits":
            return passes * engine.plain_loss_passes
        if work.streams == "scores":
            return passes * engine.run.score_passes * (2 if engine.keeps_fp32 else 1)
        return passes

    def _collective_s(self, collective: Collective, work: Work) -> Number:
        time_s, engine = collective_seconds(self.cluster, collective), self.engine
        if work.traffic_cause == "tensor" and engine.tensor_overlap and not work.routed:
            # Traffic that takes the network is too slow for the product beside it to hide.
            nodes = self.cluster.node_groups[0]
            within_domain = collective.group.reach < nodes.devices_per_domain
            return where(within_domain, time_s * (1 - engine.tensor_overlap), time_s)
        return time_s * engine.expert_imbalance if work.traffic_cause in ("expert", EXCHANGING) else time_s


def total(parts: Iterable[tuple[Seconds, Number]]) -> Seconds:
    """Add up times, each taken a number of times."""
    result: Seconds = {}
    for seconds, count in parts:
        for cause, time_s in seconds.items():
            result[cause] = result.get(cause, 0.0) + count * time_s
    return result
