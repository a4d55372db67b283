"""What the bounds need to know of the cluster, and the weights' bytes and traffic under each ZeRO stage, by formula."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from costmodel.memory import usable_nbytes
from costmodel.records import Collective, Group
from costmodel.timeline import Pricer, Work
from planner.graph.ir import INDEX, Array
from planner.program.passes import enabled_passes
from planner.search.profiles import Stored, Weights, repeats_of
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
    unhidden_gather_s: float
    unhidden_reduce_s: float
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

    @lru_cache(maxsize=4096)  # noqa: B019  (it lives as long as its search)
    def stages(self, paces: tuple[float, ...], count: int) -> Stages:
        kind, limit_nbytes = self._hardware(count)
        pace = np.array(paces)[kind]
        return Stages(kind, pace, limit_nbytes, float(count / (1 / pace).sum()))

    @lru_cache(maxsize=256)  # noqa: B019
    def _hardware(self, stages: int) -> tuple[Array, Array]:
        cluster = self.space.cluster
        size = cluster.devices // stages
        kinds = [cluster.device_kinds(stage * size, (stage + 1) * size) for stage in range(stages)]
        limits = [usable_nbytes(min(device.memory_bytes for device in own), self.space.engine) for own in kinds]
        return np.array([max(map(self.devices.index, own)) for own in kinds]), np.array(limits)

    @lru_cache(maxsize=4096)  # noqa: B019
    def most_interference_s(self, weights: Weights) -> Array:
        """By block, of one pass: its weights are gathered, and their gradients reduced at twice the width."""
        return np.array([self.pricers[0].interference_s(3 * (dense[2] + experts[2])) for dense, experts in weights])

    def least_slowdown(self, paces: tuple[float, ...]) -> float:
        """With every device kept busy."""
        cluster = self.space.cluster
        worth = sum(group.devices / paces[self.devices.index(group.device)] for group in cluster.node_groups)
        return cluster.devices / worth

    def exposed_s(self, stored: Stored, layers: Array, compute_s: Array) -> Array:
        """What the traffic of these layers adds to the compute that it runs beside."""
        return np.asarray(np.maximum(stored.traffic_s @ layers - self.overlap * compute_s, stored.unhidden_s @ layers))

    def stored(self, frame: Frame, weights: Weights) -> tuple[Stored, list[Mean]]:
        """Under every storage, by formula; and its `means`."""
        # With one micro-batch, an engine may not hold the gradients until the activations are gone.
        accumulates = self.space.micro_batches(frame) > 1
        if (key := (frame.family[:4], frame.pp, weights, accumulates)) not in self._stored:
            storages = self.space.storages(frame)
            rows = [self._store(frame, weights, storage, accumulates) for storage in storages]
            table = np.array(rows).reshape(len(storages), len(weights), 6).swapaxes(1, 2)
            repeats = np.array([[zero == 3, zero >= 2] for zero, _ in storages], bool).reshape(-1, 2)
            stored = Stored(storages, table[:, 0], table[:, 1:3], table[:, 3:5], repeats, table[:, 5])
            self._stored[key] = stored, self.means(stored, frame.pp)
        return self._stored[key]

    def means(self, stored: Stored, stages: int) -> list[Mean]:
        share = self.repeats / stages
        columns = stored.nbytes @ share, stored.nbytes[:, self.main], stored.update_s @ share
        traffic_s = stored.traffic_s @ share, stored.unhidden_s @ share
        return list(map(Mean._make, np.column_stack([*columns, *traffic_s, stored.repeats]).tolist()))

    def _store(self, frame: Frame, weights: Weights, storage: Storage, accumulates: bool) -> list[list[float]]:
        space, family, zero = self.space, frame.family, storage.zero
        span, experts = family.tp * (storage.zero_group or frame.dp * family.cp), max(family.tp, family.ep * family.etp)
        groups = [Group(((span // family.tp, family.tp),)), Group(((max(1, span // experts), experts),))]
        wider = 2 if space.engine.fp32_reduction and space.job.precision != "fp32" else 1
        rows = []
        for block, sides in enumerate(weights):
            nbytes, updated_nbytes, seconds = 0.0, 0.0, np.zeros((2, 2))
            for (optimizer, gradient, working), group in zip(sides, groups):
                size = group.axes[0][0]
                updated_nbytes += optimizer / (size if zero else 1)
                nbytes += accumulates * gradient / (size if zero >= 2 else 1)
                # Under ZeRO 3, the weights outside the repeated layers stay gathered.
                nbytes += working * (zero < 3 or (size > 1 and INDEX not in space.graph.blocks[block][0].name))
                if gradient and size > 1:
                    gathering = self._traffic_s(Collective("all_gather", working, group)) * (zero > 0)
                    reducing = self._traffic_s(
                        Collective("reduce_scatter" if zero else "all_reduce", wider * working, group)
                    )
                    seconds += np.transpose([gathering, reducing + gathering * (zero == 3 and block > 0)])
            update_s = 2 * updated_nbytes / self.device.memory_bytes_per_s  # read once, and written once
            rows.append([nbytes + updated_nbytes, *seconds.ravel(), update_s])
        return rows

    @lru_cache(maxsize=1 << 14)  # noqa: B019
    def _traffic_s(self, collective: Collective) -> Array:
        """Traffic slows the compute beside it, which then has that much more room to hide it in."""
        seconds = self.pricers[0].device_seconds({Work("compute", (), (collective,), "data"): 1})
        return np.array([seconds["data"] + (1 - self.overlap) * seconds["compute"], seconds["compute"]])
