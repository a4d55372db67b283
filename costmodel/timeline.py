"""From the kernels and collectives of a list of tasks to its time, by cause."""

from collections.abc import Iterable, Mapping
from math import log2
from typing import NamedTuple

from cluster_specs import Cluster, Device
from costmodel.collectives import collective_seconds
from costmodel.eager import COMPOSITES, Composite
from costmodel.engines import Engine
from costmodel.kernels import kernel_seconds, streaming_seconds
from costmodel.records import ROUTED, STATE, Collective, Group, Kernel

CAUSES = ("compute", "recompute", "tensor", "context", "expert", "data", "pipeline", "bubble", "optimizer")
_ON_DEVICE = ("compute", "recompute", "optimizer")

Seconds = dict[str, float]
"""Time by cause. `tensor`, `context`, `expert`, `data` and `pipeline` are the kinds of communication."""


class Work(NamedTuple):
    """One task. If it has both kernels and collectives, as ring attention has, they run side by side."""

    cause: str
    kernels: tuple[Kernel, ...] = ()
    collectives: tuple[Collective, ...] = ()
    traffic_cause: str = "tensor"


class Pricer(NamedTuple):
    cluster: Cluster
    device: Device
    engine: Engine

    def kernels_s(self, kernels: Iterable[Kernel]) -> float:
        """On the slowest of the cluster's devices, since each collective waits for that one."""
        device, engine, run = self.device, self.engine, self.engine.run
        time_s = 0.0
        for kernel in kernels:
            if kernel.kind == "memory":
                own_s = kernel_seconds(device, kernel, 1.0, self._passes(kernel))
            else:
                own_s = kernel_seconds(device, kernel, self._speed(kernel))
            if kernel.dtype == "fp8":
                own_s += streaming_seconds(device, run.fp8_cast_passes * engine.streaming_passes * kernel.nbytes)
            time_s += own_s * engine.expert_imbalance if kernel.op == ROUTED else own_s
        return time_s * (1 + run.straggling * log2(self.cluster.devices))

    def _speed(self, kernel: Kernel) -> float:
        engine, architecture = self.engine, self.device.architecture
        speed = engine.run.sustained_speed(architecture)
        if kernel.kind == "matmul":
            return speed
        outdated = engine.portable_attention and architecture in ("hopper", "blackwell")
        return speed * engine.attention_speed * (engine.run.portable_attention_speed if outdated else 1.0)

    def _passes(self, kernel: Kernel) -> float:
        if kernel.op == STATE:
            return 1.0
        composite, engine = self._composite(kernel), self.engine
        passes = composite.passes if composite else engine.streaming_passes
        return passes * engine.run.score_passes * (1 + engine.keeps_fp32) if kernel.op == "attention" else passes

    def _composite(self, kernel: Kernel) -> Composite | None:
        return None if "fuse_norms" in self.engine.passes or kernel.kind != "memory" else COMPOSITES.get(kernel.op)

    def collective_s(self, collective: Collective, cause: str) -> float:
        time_s, engine = collective_seconds(self.cluster, collective), self.engine
        if cause == "tensor" and engine.tensor_overlap and self._within_domain(collective.group):
            return time_s * (1 - engine.tensor_overlap)
        return time_s * engine.expert_imbalance if cause == "expert" else time_s

    def _within_domain(self, group: Group) -> bool:
        """Traffic that takes the network is too slow for the product beside it to hide."""
        nodes = self.cluster.node_groups[0]
        return (
            sum([(size - 1) * stride for size, stride in group.axes]) < nodes.devices_per_node * nodes.nodes_per_domain
        )

    def seconds(self, works: Mapping[Work, int]) -> Seconds:
        """The time of tasks, given how often each occurs. `data` traffic is in full: `overlapped` hides some."""
        seconds: Seconds = dict.fromkeys(CAUSES, 0.0)
        engine, launches, doublings, last_cause = self.engine, 0, 0.0, "compute"
        for work, count in works.items():
            busy_s, last_cause = 0.0, work.cause
            launches += count * (len(work.kernels) + len(work.collectives))
            if work.kernels:
                busy_s = self.kernels_s(work.kernels)
                seconds[work.cause] += count * busy_s
                if composite := self._composite(work.kernels[-1]):
                    launches += count * (composite.launches - 1)
            for collective in work.collectives:
                if work.traffic_cause == "tensor":
                    doublings += count * log2(collective.group.size)
                elif work.traffic_cause == "data" and "overlap" in engine.passes:
                    lost_nbytes = engine.run.overlap_passes * collective.nbytes
                    seconds[work.cause] += count * streaming_seconds(self.device, lost_nbytes)
            if work.collectives:
                traffic_s = sum([self.collective_s(collective, work.traffic_cause) for collective in work.collectives])
                seconds[work.traffic_cause] += count * max(0.0, traffic_s - busy_s)
        # The host runs ahead of the device, so launching shows only where it is the slower of the two.
        seconds[last_cause] += max(0.0, launches * engine.launch_s - sum(seconds.values()) + seconds["data"])
        seconds["tensor"] += doublings * engine.run.collective_wait * engine.launch_s * (1 - engine.tensor_overlap)
        return seconds

    def overlapped(self, seconds: Seconds, behind: Seconds, unhidden_s: float = 0.0) -> Seconds:
        """Hide `data` traffic behind the compute of `behind`, but for the part that has nothing left to hide behind."""
        room_s = self.engine.data_overlap * sum([behind[cause] for cause in _ON_DEVICE])
        return seconds | {"data": max(seconds["data"] - room_s, unhidden_s)}


def total(parts: Iterable[tuple[Seconds, float]]) -> Seconds:
    """The sum of times, each taken a number of times."""
    result: Seconds = dict.fromkeys(CAUSES, 0.0)
    for seconds, count in parts:
        for cause, time_s in seconds.items():
            result[cause] += count * time_s
    return result
