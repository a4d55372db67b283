"""What the bounds need to know of the cluster, and the weights' bytes and traffic under each ZeRO stage, by formula."""

from typing import NamedTuple

import numpy as np

from costmodel.collectives import collective_seconds
from costmodel.memory import usable_nbytes
from costmodel.records import Collective, Group
from costmodel.timeline import Pricer, Work
from planner.graph.ir import INDEX, Array
from planner.program.passes import enabled_passes
from planner.search.caching import cached_method
from planner.search.profiler import best_firsts, repeats_of
from planner.search.profiles import HIDDEN_BEHIND, Stored, Weights, repeats_traffic
from planner.search.space import Frame, Space, Storage


class Stages(NamedTuple):
    """By stage: its slowest kind of device, that one's pace, and its memory. `slowdown` is that of a balanced cut."""

    kind: Array
    pace: Array
    limit_nbytes: Array
    slowdown: float


class Mean(NamedTuple):
    """A mean stage under one storage, in plain numbers. Traffic is paid once a step, or `often`: each micro-batch."""

    stage_nbytes: float
    layer_nbytes: float
    update_s: float
    gather_s: float
    reduce_s: float
    across_s: float
    unhidden_gather_s: float
    unhidden_reduce_s: float
    unhidden_across_s: float
    gathers_often: float
    reduces_often: float


class Arithmetic:
    """`device` is the fastest kind, and `limit_nbytes` the memory of the largest."""

    def __init__(self, space: Space) -> None:
        self.space, cluster, precision = space, space.cluster, space.job.precision
        self.devices = sorted(cluster.device_kinds(0, cluster.devices), key=lambda one: -one.peak_flops(precision))
        self.device = self.devices[0]
        self.pricers = [Pricer(cluster, device, space.engine) for device in self.devices]
        self.limit_nbytes = usable_nbytes(max(device.memory_bytes for device in self.devices), space.engine)
        self.repeats = repeats_of(space.graph)
        self.main = int(self.repeats.argmax())
        passes = enabled_passes(space.engine.passes, dict(space.job.passes), precision)
        self.overlap = space.engine.data_overlap if "overlap" in passes else 0.0
        self.blocking = 1 - space.engine.pipeline_overlap
        self._stored: dict[object, tuple[Stored, list[Mean]]] = {}

    @cached_method
    def stages(self, paces: tuple[float, ...], count: int) -> Stages:
        kind, limit_nbytes = self._hardware(count)
        pace = np.array(paces)[kind]
        return Stages(kind, pace, limit_nbytes, float(count / (1 / pace).sum()))

    @cached_method
    def _hardware(self, stages: int) -> tuple[Array, Array]:
        cluster = self.space.cluster
        size = cluster.devices // stages
        kinds = [cluster.device_kinds(stage * size, (stage + 1) * size) for stage in range(stages)]
        limits = [usable_nbytes(min(device.memory_bytes for device in own), self.space.engine) for own in kinds]
        return np.array([max(map(self.devices.index, own)) for own in kinds]), np.array(limits)

    @cached_method
    def most_interference_s(self, weights: Weights) -> Array:
        """By block, of one pass: its weights are gathered, and their gradients reduced at twice the width."""
        return np.array([self.pricers[0].interference_s(3 * (dense[2] + experts[2])) for dense, experts in weights])

    def least_slowdown(self, paces: tuple[float, ...]) -> float:
        """With every device kept busy."""
        cluster = self.space.cluster
        worth = sum(group.devices / paces[self.devices.index(group.device)] for group in cluster.node_groups)
        return cluster.devices / worth

    def exposed_s(self, stored: Stored, layers: Array, compute_s: Array) -> Array:
        """What the traffic of these layers adds to the forward and backward compute that it runs beside."""
        room_s = self.overlap * compute_s[HIDDEN_BEHIND]
        return np.asarray(np.maximum(stored.traffic_s @ layers - room_s, stored.unhidden_s @ layers))

    @cached_method
    def transfer_s(self, stages: int, nbytes: float) -> Array:
        """Into each stage from the one before it, and into the first from the last."""
        links, which = self._links(stages)
        cluster = self.space.cluster
        return np.array([collective_seconds(cluster, Collective("send_recv", nbytes, link)) for link in links])[which]

    @cached_method
    def _links(self, stages: int) -> tuple[list[Group], list[int]]:
        """The few that differ, and which of them each stage has."""
        cluster = self.space.cluster
        size = cluster.devices // stages
        links = [Group(((2, (stages - 1) * size),)), *(Group(((2, size),), at * size) for at in range(stages - 1))]
        speeds = [tuple(collective_seconds(cluster, Collective("send_recv", n, x)) for n in (0, 1e9)) for x in links]
        distinct = dict(zip(speeds, links))
        return list(distinct.values()), [[*distinct].index(speed) for speed in speeds]

    def stored(self, frame: Frame, weights: Weights) -> tuple[Stored, list[Mean]]:
        """Under every storage, by formula; and its `means`."""
        # With one micro-batch, an engine may not hold the gradients until the activations are gone.
        accumulates = self.space.micro_batches(frame) > 1
        if (key := (frame.family[:4], frame.family.context_style, frame.pp, weights, accumulates)) not in self._stored:
            storages = self.space.storages(frame)
            rows = [self._store(frame, weights, storage, accumulates) for storage in storages]
            table: Array = np.array(rows).reshape(len(storages), len(weights), 8).swapaxes(1, 2)
            repeats = np.array([*map(repeats_traffic, storages)], bool).reshape(-1, 3)
            stored = Stored(storages, table[:, 0], table[:, 1:4], table[:, 4:7], repeats, table[:, 7])
            self._stored[key] = stored, self.means(stored, frame.pp)
        return self._stored[key]

    def means(self, stored: Stored, stages: int) -> list[Mean]:
        share = self.repeats / stages
        columns = stored.nbytes @ share, stored.nbytes[:, self.main], stored.update_s @ share
        traffic_s = stored.traffic_s @ share, stored.unhidden_s @ share
        return list(map(Mean._make, np.column_stack([*columns, *traffic_s, stored.repeats[:, :2]]).tolist()))

    def _store(self, frame: Frame, weights: Weights, storage: Storage, accumulates: bool) -> list[Array]:
        family = frame.family
        devices = frame.dp * family.cp * family.tp
        shared = storage, family.tp, devices, accumulates
        return [
            self._store_side(block, dense, family.tp, *shared)
            + self._store_side(block, experts, family.ep * family.etp, *shared)
            for block, (dense, experts) in enumerate(weights)
        ]

    @cached_method
    def _store_side(
        self,
        block: int,
        sizes: tuple[float, ...],
        parts: int,
        storage: Storage,
        tp: int,
        devices: int,
        accumulates: bool,
    ) -> Array:
        """A block's dense weights, or its experts', which are already cut into `parts`. Many families share each."""
        space, zero, (optimizer, gradient, working) = self.space, storage.zero, sizes
        span, stride = tp * storage.zero_group if storage.zero_group else devices, max(parts, tp)
        size, groups = max(1, span // stride), devices // max(span, stride)
        inside, across = (size, stride), (groups, size * stride)
        updated_nbytes = optimizer / (size if zero else 1)
        nbytes = updated_nbytes + accumulates * gradient / (size if zero >= 2 else 1)
        # Under ZeRO 3, the weights outside the repeated layers stay gathered.
        nbytes += working * (zero < 3 or (size > 1 and INDEX not in space.graph.blocks[block][0].name))
        wider = 2 if space.engine.fp32_reduction and space.job.precision != "fp32" else 1
        # Copies within tp may add their gradients up first, which leaves each a piece to send on.
        reduced, seconds = wider * working * parts / stride, np.zeros((3, 2))
        if gradient and size > 1:
            gathering = self._traffic_s("all_gather", working, inside, devices) * (zero > 0)
            reducing = self._traffic_s("reduce_scatter" if zero else "all_reduce", reduced, inside, devices)
            seconds[:2] = gathering, reducing + gathering * (zero == 3 and block > 0)
        if gradient and groups > 1:
            seconds[2] = self._traffic_s("all_reduce", reduced / size, across, devices)
        update_s = 2 * updated_nbytes / self.device.memory_bytes_per_s  # read once, and written once
        return np.array([nbytes, *seconds.T.ravel(), update_s])

    @cached_method
    def _traffic_s(self, kind: str, nbytes: float, axis: tuple[int, int], stage_devices: int) -> Array:
        """Traffic slows the compute beside it, which then has that much more room to hide it in."""
        cluster = self.space.cluster
        placed = [Collective(kind, nbytes, Group((axis,), first)) for first in best_firsts(cluster, stage_devices)]
        cheapest = min(placed, key=lambda collective: collective_seconds(cluster, collective))
        seconds = self.pricers[0].device_seconds({Work("compute", (), (cheapest,), "data"): 1})
        return np.array([seconds["data"] + (1 - self.overlap) * seconds["compute"], seconds["compute"]])
