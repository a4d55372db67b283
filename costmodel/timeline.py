"""From the kernels and collectives of a list of tasks to its time, by cause."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from cluster_specs import Cluster, Device
from costmodel.collectives import collective_seconds
from costmodel.engines import Engine
from costmodel.kernels import kernel_seconds
from costmodel.records import Collective, Kernel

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
        return sum([kernel_seconds(self.device, kernel) for kernel in kernels]) / self.engine.sustained_speed

    def collective_s(self, collective: Collective, cause: str) -> float:
        hidden = self.engine.tensor_overlap if cause == "tensor" else 0.0
        return collective_seconds(self.cluster, collective) * (1 - hidden)

    def seconds(self, works: Iterable[Work]) -> Seconds:
        """The time of a list of tasks, with `data` traffic in full: `overlapped` hides what it can of that."""
        seconds: Seconds = dict.fromkeys(CAUSES, 0.0)
        launches, last_cause = 0, "compute"
        for work, count in Counter(works).items():
            busy_s = self.kernels_s(work.kernels) if work.kernels else 0.0
            seconds[work.cause] += count * busy_s
            if work.collectives:
                traffic_s = sum([self.collective_s(collective, work.traffic_cause) for collective in work.collectives])
                seconds[work.traffic_cause] += count * max(0.0, traffic_s - busy_s)
            launches += count * (len(work.kernels) + len(work.collectives))
            last_cause = work.cause
        # The host runs ahead of the device, so launching shows only where it is the slower of the two.
        seconds[last_cause] += max(0.0, launches * self.engine.launch_s - sum(seconds.values()) + seconds["data"])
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
