"""Arithmetic on profiles: bounds that the simulator cannot beat, and a guess at what the solvers could reach."""

from collections.abc import Iterator
from functools import cached_property, lru_cache
from itertools import pairwise, takewhile
from math import inf
from typing import NamedTuple

import numpy as np

from costmodel.collectives import collective_seconds
from costmodel.memory import usable_nbytes
from costmodel.pipeline import BACKWARD, FORWARD, WEIGHT
from costmodel.records import Collective, Group
from planner.decisions import even_bounds
from planner.graph.ir import Array, Graph
from planner.program.passes import enabled_passes
from planner.program.schedules import SCHEDULES
from planner.search.profiles import Profile
from planner.search.space import Frame, Pipeline, Space, Storage

_FORWARD_SHARE = 1 / 3  # of a micro-batch's time: all that is left of the bubble once weight gradients fill it


class InFlight(NamedTuple):
    """By chunk, the micro-batches that await their backward pass at the peak, and those that await weight gradients."""

    ahead: Array
    lagging: Array


def in_flight(pipeline: Pipeline, stages: int, micro_batches: int) -> InFlight:
    short = min(micro_batches, 3 * stages)
    ahead, lagging = _in_flight(pipeline, stages, short)
    return InFlight(np.where(ahead == short, micro_batches, ahead), lagging)


@lru_cache(maxsize=1024)
def _in_flight(pipeline: Pipeline, stages: int, micro_batches: int) -> InFlight:
    kind = SCHEDULES[pipeline.schedule]
    counts = InFlight(*np.zeros((2, stages * pipeline.virtual_stages), dtype=int))
    for stage, row in enumerate(kind.table(stages, pipeline.virtual_stages, micro_batches)):
        leading = [action.chunk for action in takewhile(lambda action: action.phase == FORWARD, row)]
        counts.ahead[:] += np.bincount(leading, minlength=len(counts.ahead))
        if kind.splits_backward:
            last = max(at for at, action in enumerate(row) if action.phase == FORWARD)
            counts.lagging[stage] = sum((a.phase == BACKWARD) - (a.phase == WEIGHT) for a in row[:last])
    return counts


def bubble_share(pipeline: Pipeline) -> float:
    """The bubble, in units of (stages - 1) times a chunk's time for one micro-batch."""
    return _FORWARD_SHARE if SCHEDULES[pipeline.schedule].splits_backward else 1.0


class _Cut(NamedTuple):
    """By chunk: its layers of each block, and the blocks with which it begins and ends."""

    counts: Array
    first: Array
    last: Array


@lru_cache(maxsize=1024)
def _cut(graph: Graph, bounds: tuple[int, ...]) -> _Cut:
    owner = np.repeat(np.arange(len(graph.blocks)), [len(labels) for _, labels in graph.blocks])
    counts = np.array([np.bincount(owner[a:b], minlength=len(graph.blocks)) for a, b in pairwise(bounds)])
    return _Cut(counts, owner[list(bounds[:-1])], owner[np.array(bounds[1:]) - 1])


class Outlook(NamedTuple):
    """`excess_nbytes` is the memory needed beyond what there is."""

    time_s: float
    excess_nbytes: float
    pipeline: Pipeline
    storage: Storage


class Arithmetic:
    """Profiles are priced on the fastest device, and memory is held against the largest."""

    def __init__(self, space: Space) -> None:
        self.space, cluster = space, space.cluster
        devices = cluster.device_kinds(0, cluster.devices)
        self.device = max(
            devices, key=lambda device: (device.peak_flops(space.job.precision), device.memory_bytes_per_s)
        )
        self.limit_nbytes = usable_nbytes(max(device.memory_bytes for device in devices), space.engine)
        self.repeats = np.array([len(labels) for _, labels in space.graph.blocks])
        passes = enabled_passes(space.engine.passes, dict(space.job.passes), space.job.precision)
        self.overlap = space.engine.data_overlap if "overlap" in passes else 0.0

    @cached_property
    def devices(self) -> float:
        """How many of the fastest device the cluster is worth, at most."""
        precision, fastest = self.space.job.precision, self.device
        return sum(
            group.devices
            * max(
                group.device.peak_flops(precision) / fastest.peak_flops(precision),
                group.device.memory_bytes_per_s / fastest.memory_bytes_per_s,
            )
            for group in self.space.cluster.node_groups
        )

    def busy_s(self, profile: Profile, model_devices: int, micro_batch: int) -> float:
        """The step time if no device ever waited."""
        sample_s = float(self.repeats @ (profile.forward_s + profile.backward_s)) / micro_batch
        return sample_s * model_devices * self.space.job.global_batch / self.devices

    def least_bubble(self, frame: Frame) -> float:
        """As a share of the busy time, and halved, since the first stages may be the lightest."""
        count = self.space.micro_batches(frame)
        return 0.5 * (frame.pp - 1) / count * _least_share(tuple(self.space.pipelines(frame.pp, count)))

    def least_excess_nbytes(self, frame: Frame, profile: Profile, scale: float) -> float:
        """Of the mean stage, with the leanest storage. `scale` takes the profile's micro-batch to the frame's."""
        storages = self.space.storages(frame)
        if not storages:
            return inf
        ahead = max(1, min(frame.pp, self.space.micro_batches(frame)) / 2)
        held = self.repeats @ (self._state_nbytes(frame, profile, storages[-1]) + scale * ahead * profile.kept_nbytes)
        return float(max(held, scale * profile.passing_nbytes[-1]) / frame.pp - self.limit_nbytes)

    def standard_bounds(self, frame: Frame, profile: Profile) -> Iterator[Outlook]:
        """No stage starts before its first micro-batch has come, and the last gradient has yet to go all the way back."""
        space, pp, count = self.space, frame.pp, self.space.micro_batches(frame)
        storages = space.storages(frame)
        state = np.array([self._state_nbytes(frame, profile, storage) for storage in storages])
        traffic = np.array([self._traffic_s(frame, profile, storage) for storage in storages])
        repeated = np.array([[count if zero == 3 else 1, count if zero >= 2 else 1] for zero, _ in storages])
        link_s, blocking = self._link_s(frame, profile), 1 - space.engine.pipeline_overlap
        for pipeline in space.pipelines(pp, count):
            cut = _cut(space.graph, space.bounds or even_bounds(space.graph, pp * pipeline.virtual_stages))
            layers = cut.counts.reshape(-1, pp, len(self.repeats)).sum(0)
            passes_s = np.array([layers @ profile.forward_s, layers @ profile.backward_s])
            exposed_s = np.maximum(traffic @ layers.T - self.overlap * passes_s, 0)
            entering_s = link_s[cut.first]
            entering_s[0] = 0
            sending_s = blocking * (entering_s + np.append(entering_s[1:], 0)).reshape(-1, pp).sum(0)
            way_s = cut.counts[: pp - 1] @ profile.forward_s + entering_s[1:pp]
            if not SCHEDULES[pipeline.schedule].splits_backward:
                way_s = way_s + cut.counts[: pp - 1] @ profile.backward_s + entering_s[1:pp]
            busy_s = count * (passes_s.sum(0) + sending_s) + np.append(0, way_s.cumsum())
            # What a stage sends once a step may go out while the gradient is still on its way back.
            per_micro_batch_s = np.einsum("zp,zps->zs", repeated * (repeated > 1), exposed_s)
            once_s = np.einsum("zp,zp->z", repeated == 1, exposed_s[:, :, 0])
            time_s = (busy_s + per_micro_batch_s).max(1) + once_s * (count > 1 or pp == 1)
            kept = (in_flight(pipeline, pp, count).ahead * (cut.counts @ profile.kept_nbytes)).reshape(-1, pp).sum(0)
            nbytes = (state @ layers.T + kept + profile.passing_nbytes[cut.last[-pp:]]).max(1)
            for storage, bound_s, excess in zip(storages, time_s.tolist(), (nbytes - self.limit_nbytes).tolist()):
                yield Outlook(bound_s, excess, pipeline, storage)

    def promises(self, frame: Frame, fast: Profile, lean: Profile) -> Iterator[Outlook]:
        """Not bounds: what balanced stages would take, if each recomputed just enough of its layers to fit."""
        space, pp, count = self.space, frame.pp, self.space.micro_batches(frame)
        share, slowdown = self.repeats / pp, space.cluster.devices / self.devices
        layer_s = fast.forward_s + fast.backward_s
        extra_s, passes_s = (
            share @ (lean.backward_s - fast.backward_s),
            np.array([share @ fast.forward_s, share @ fast.backward_s]),
        )
        link_s = float(np.median(self._link_s(frame, fast)))
        stage_s, storages = self._slowest_s(layer_s, pp), space.storages(frame)
        room = np.array([self.limit_nbytes - share @ self._state_nbytes(frame, fast, storage) for storage in storages])
        exposed_s = [
            np.maximum(self._traffic_s(frame, fast, storage) @ share - self.overlap * passes_s, 0)
            for storage in storages
        ]
        data_s = np.array(
            [x @ [count if zero == 3 else 1, count if zero >= 2 else 1] for x, (zero, _) in zip(exposed_s, storages)]
        )
        passing = np.append(np.full(pp - 1, np.median(lean.passing_nbytes)), lean.passing_nbytes.max())
        for pipeline in space.pipelines(pp, count):
            virtual, flying = pipeline.virtual_stages, in_flight(pipeline, pp, count)
            ahead = (flying.ahead + flying.lagging / 2).reshape(-1, pp).mean(0)
            needed, spared = (
                ahead * (share @ fast.kept_nbytes) + passing,
                ahead * (share @ (fast.kept_nbytes - lean.kept_nbytes)),
            )
            short = needed - room[:, None]
            again = np.clip(short / np.maximum(spared, 1), 0, 1).mean(1)
            sending_s = 2 * link_s * (1 - space.engine.pipeline_overlap)
            bubble_s = (pp - 1) * (
                bubble_share(pipeline) * (self._slowest_s(layer_s, pp * virtual) + again * extra_s / virtual)
                + 2 * link_s
            )
            time_s = slowdown * (count * (stage_s + again * extra_s + virtual * sending_s) + bubble_s) + data_s
            for storage, guess_s, excess in zip(storages, time_s.tolist(), (short - spared).mean(1).tolist()):
                yield Outlook(guess_s, excess, pipeline, storage)

    def _slowest_s(self, layer_s: Array, parts: int) -> float:
        """Of the best cut into parts, counting whole layers of the most repeated block."""
        main, total_s = int(self.repeats.argmax()), float(self.repeats @ layer_s)
        unit_s, layers = layer_s[main], self.repeats[main]
        if parts == 1 or layers < parts or not unit_s:
            return total_s / parts
        ends = [float(self.repeats[side] @ layer_s[side]) / unit_s for side in (slice(main), slice(main + 1, None))]
        loads = sorted(int(total_s / unit_s / parts) + step + end % 1 for step in range(3) for end in (0, *ends))
        holds = (
            load for load in loads if (parts - 2) * int(load) + sum((load - end + 1e-9) // 1 for end in ends) >= layers
        )
        return float(unit_s * next(holds, loads[-1]))

    def _groups(self, frame: Frame, storage: Storage) -> list[tuple[int, int]]:
        """The size and stride of the group that shards the weights that all replicas have, and the experts'."""
        family = frame.family
        span = family.tp * (storage.zero_group or frame.dp * family.cp)
        experts = max(family.tp, family.ep * family.etp)
        return [(span // family.tp, family.tp), (max(1, span // experts), experts)]

    def _state_nbytes(self, frame: Frame, profile: Profile, storage: Storage) -> Array:
        whole, shard = np.ones(2), 1 / np.array([size for size, _ in self._groups(frame, storage)])
        # With one micro-batch, an engine may not hold the gradients until the activations are gone.
        gradients = (
            profile.gradient_nbytes @ (shard if storage.zero >= 2 else whole) * (self.space.micro_batches(frame) > 1)
        )
        weights = profile.weight_nbytes @ whole * (storage.zero < 3)
        return np.asarray(profile.optimizer_nbytes @ (shard if storage.zero else whole) + gradients + weights)

    def _traffic_s(self, frame: Frame, profile: Profile, storage: Storage) -> Array:
        """By block, one gathering of the weights, and one reduction of the gradients with what goes with it."""
        cluster, zero = self.space.cluster, storage.zero
        wider = 2 if self.space.engine.fp32_reduction and self.space.job.precision != "fp32" else 1
        seconds = np.zeros((2, len(self.repeats)))
        for side, (size, stride) in enumerate(self._groups(frame, storage)):
            group = Group(((size, stride),))
            for block in np.flatnonzero(profile.gradient_nbytes[:, side]) if size > 1 else ():
                nbytes = float(profile.weight_nbytes[block, side])
                gather_s = collective_seconds(cluster, Collective("all_gather", nbytes, group)) if zero else 0.0
                reduce_s = collective_seconds(
                    cluster, Collective("reduce_scatter" if zero else "all_reduce", wider * nbytes, group)
                )
                seconds[:, block] += gather_s, reduce_s + gather_s * (zero == 3 and block > 0)
        return seconds

    def _link_s(self, frame: Frame, profile: Profile) -> Array:
        """By block, the transfer into a stage that begins with it."""
        if frame.pp == 1:
            return np.zeros(len(self.repeats))
        cluster = self.space.cluster
        link = Group(((2, cluster.devices // frame.pp),))
        return np.array(
            [collective_seconds(cluster, Collective("send_recv", n, link)) for n in profile.entering_nbytes.tolist()]
        )


@lru_cache(maxsize=1024)
def _least_share(pipelines: tuple[Pipeline, ...]) -> float:
    return min(bubble_share(pipeline) / pipeline.virtual_stages for pipeline in pipelines)
