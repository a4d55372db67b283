"""Arithmetic on profiles: bounds that the simulator cannot beat, and a guess at what the solvers could reach."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import pairwise
from math import inf
from typing import NamedTuple

import numpy as np

from costmodel.collectives import collective_seconds
from costmodel.memory import usable_nbytes
from costmodel.records import Collective, Group
from costmodel.timeline import Pricer, Work
from planner.decisions import even_bounds
from planner.graph.ir import INDEX, Array, Graph
from planner.program.passes import enabled_passes
from planner.program.schedules import SCHEDULES
from planner.search.flight import bubble_share, in_flight
from planner.search.profiles import Profile, Stored, Weights
from planner.search.space import Frame, Pipeline, Space, Storage


class Outlook(NamedTuple):
    """`excess_nbytes` is the memory needed beyond what there is."""

    time_s: float
    excess_nbytes: float
    pipeline: Pipeline
    storage: Storage


class Arithmetic:
    """Profiles are priced on the fastest device, and memory is held against the largest."""

    def __init__(self, space: Space) -> None:
        self.space, cluster, precision = space, space.cluster, space.job.precision
        devices = cluster.device_kinds(0, cluster.devices)
        self.device = best = max(devices, key=lambda device: (device.peak_flops(precision), device.memory_bytes_per_s))
        # Waiting for the host is left to the exact bounds: it does not add up with the device's time.
        self.device_pricer = Pricer(cluster, best, replace(space.engine, launch_s=0.0))
        self.limit_nbytes = usable_nbytes(max(device.memory_bytes for device in devices), space.engine)
        self.repeats = np.array([len(labels) for _, labels in space.graph.blocks])
        self.main = int(self.repeats.argmax())
        passes = enabled_passes(space.engine.passes, dict(space.job.passes), precision)
        self.overlap = space.engine.data_overlap if "overlap" in passes else 0.0
        self.blocking = 1 - space.engine.pipeline_overlap
        speeds = [
            (group.devices, group.device.peak_flops(precision), group.device.memory_bytes_per_s)
            for group in cluster.node_groups
        ]
        worth = sum(
            n * max(flops / best.peak_flops(precision), rate / best.memory_bytes_per_s) for n, flops, rate in speeds
        )
        self.slowdown = cluster.devices / worth
        self._stored: dict[object, tuple[Stored, list[list[float]]]] = {}

    def exposed_s(self, stored: Stored, layers: Array, compute_s: Array) -> Array:
        """What the traffic of these layers adds to the compute that it runs beside."""
        return np.asarray(np.maximum(stored.traffic_s @ layers - self.overlap * compute_s, stored.unhidden_s @ layers))

    def stored(self, frame: Frame, weights: Weights) -> tuple[Stored, list[list[float]]]:
        """Under every storage, by formula; and its `means`."""
        # With one micro-batch, an engine may not hold the gradients until the activations are gone.
        accumulates = self.space.micro_batches(frame) > 1
        if (key := (frame.family[:4], frame.pp, weights, accumulates)) not in self._stored:
            storages = self.space.storages(frame)
            rows = [self._store(frame, weights, storage, accumulates) for storage in storages]
            table = np.array(rows).reshape(len(storages), len(weights), 5).swapaxes(1, 2)
            repeats = np.array([[zero == 3, zero >= 2] for zero, _ in storages], bool).reshape(-1, 2)
            stored = Stored(storages, table[:, 0], table[:, 1:3], table[:, 3:], repeats, 0 * table[:, 0])
            self._stored[key] = stored, self.means(stored, frame.pp)
        return self._stored[key]

    def means(self, stored: Stored, stages: int) -> list[list[float]]:
        """For each storage, in plain numbers: a mean stage's state, one layer's, and the rest for each pass."""
        share = self.repeats / stages
        columns = stored.nbytes @ share, stored.nbytes[:, self.main], stored.traffic_s @ share
        return list(np.column_stack([*columns, stored.unhidden_s @ share, stored.repeats]).tolist())

    def _store(self, frame: Frame, weights: Weights, storage: Storage, accumulates: bool) -> list[list[float]]:
        space, family, zero = self.space, frame.family, storage.zero
        span, experts = family.tp * (storage.zero_group or frame.dp * family.cp), max(family.tp, family.ep * family.etp)
        groups = [Group(((span // family.tp, family.tp),)), Group(((max(1, span // experts), experts),))]
        wider = 2 if space.engine.fp32_reduction and space.job.precision != "fp32" else 1
        rows = []
        for block, sides in enumerate(weights):
            nbytes, seconds = 0.0, np.zeros((2, 2))
            for (optimizer, gradient, working), group in zip(sides, groups):
                size = group.axes[0][0]
                nbytes += optimizer / (size if zero else 1) + accumulates * gradient / (size if zero >= 2 else 1)
                # Under ZeRO 3, the weights outside the repeated layers stay gathered.
                nbytes += working * (zero < 3 or (size > 1 and INDEX not in space.graph.blocks[block][0].name))
                if gradient and size > 1:
                    gathering = self._traffic_s(Collective("all_gather", working, group)) * (zero > 0)
                    reducing = self._traffic_s(
                        Collective("reduce_scatter" if zero else "all_reduce", wider * working, group)
                    )
                    seconds += np.transpose([gathering, reducing + gathering * (zero == 3 and block > 0)])
            rows.append([nbytes, *seconds.ravel()])
        return rows

    @lru_cache(maxsize=1 << 14)  # noqa: B019  (it lives as long as its search)
    def _traffic_s(self, collective: Collective) -> Array:
        """Traffic slows the compute beside it, which then has that much more room to hide it in."""
        seconds = self.device_pricer.seconds({Work("compute", (), (collective,), "data"): 1})
        return np.array([seconds["data"] + (1 - self.overlap) * seconds["compute"], seconds["compute"]])


class Reckoning:
    """One frame, from a quick bound on all its layouts down to a bound on each.

    `scale` takes the profiles' micro-batch to the frame's. If `lean` is not `fast`, some layers may be recomputed,
    and what comes out is no bound but a promise: what balanced stages would take that recompute just enough to fit.
    """

    def __init__(
        self,
        arithmetic: Arithmetic,
        frame: Frame,
        fast: Profile,
        lean: Profile,
        scale: float = 1.0,
        stored: Stored | None = None,
    ) -> None:
        self.arithmetic, self.frame, self.fast, self.lean = arithmetic, frame, fast, lean
        self.count = count = arithmetic.space.micro_batches(frame)
        pp, main = frame.pp, arithmetic.main
        self.stored, means = (
            (stored, arithmetic.means(stored, pp)) if stored else arithmetic.stored(frame, fast.weights)
        )
        forward_s, backward_s, _, kept = (scale * total / pp for total in fast.totals)
        self.stage_s, self.extra_s = forward_s + backward_s, scale * lean.totals.backward_s / pp - backward_s
        # The first stage has at least its share of the most repeated block, for each micro-batch in flight.
        layers, ahead = int(arithmetic.repeats[main]), min(pp, count)
        first = min(layers // pp, 0.9 * layers / pp) if pp > 1 else 0
        most, least = (first * ahead * scale * float(profile.kept_nbytes[main]) for profile in (fast, lean))
        passing = scale * float(lean.passing_nbytes[-1]) / pp
        self.excess_nbytes, self.floor_s = inf, inf
        for (
            state,
            layer_state,
            gather_s,
            reduce_s,
            gather_floor_s,
            reduce_floor_s,
            gathers_often,
            reduces_often,
        ) in means:
            needed = max(state + kept + passing, first * layer_state + most)
            needed_lean = max(state + scale * lean.totals.kept_nbytes / pp + passing, first * layer_state + least)
            self.excess_nbytes = min(self.excess_nbytes, needed_lean - arithmetic.limit_nbytes)
            if needed_lean <= arithmetic.limit_nbytes:
                again = max(0.0, needed - arithmetic.limit_nbytes) / max(needed - needed_lean, 1.0)
                time_s = count * (self.stage_s + again * self.extra_s)
                time_s += count * (not reduces_often) * fast.totals.adding_s / pp
                time_s += max(gather_floor_s, gather_s - arithmetic.overlap * forward_s) * (
                    count if gathers_often else 1
                )
                time_s += max(reduce_floor_s, reduce_s - arithmetic.overlap * backward_s) * (
                    count if reduces_often else 1
                )
                self.floor_s = min(self.floor_s, time_s)
        self.layer_s = scale * float(fast.forward_s[main] + fast.backward_s[main])
        self.floor_s *= arithmetic.slowdown

    def least_s(self, pipeline: Pipeline | None = None) -> float:
        """Under this schedule, or under any."""
        arithmetic, pp = self.arithmetic, self.frame.pp
        if pp == 1:
            return self.floor_s
        pipelines = [pipeline] if pipeline else _least_bubbly(tuple(arithmetic.space.pipelines(pp, self.count)))
        layers = int(arithmetic.repeats[arithmetic.main])
        filling = min(bubble_share(one) * (layers // (pp * one.virtual_stages)) for one in pipelines)
        time_s = self.floor_s + 0.8 * (pp - 1) * filling * self.layer_s
        if pipeline:
            rounding_s = max(0.0, -(-layers // pp) * self.layer_s - self.stage_s) * (arithmetic.slowdown == 1)
            sending_s = arithmetic.blocking * self.link_s[arithmetic.main] * (2 * pipeline.virtual_stages - 1)
            time_s = max(time_s, self.count * (self.stage_s + rounding_s)) + self.count * float(sending_s) * (
                layers >= pp
            )
        return time_s

    def least_promise_s(self, pipeline: Pipeline) -> float:
        """The solver takes every chunk to be as slow as the slowest."""
        chunks, layers = self.frame.pp * pipeline.virtual_stages, int(self.arithmetic.repeats[self.arithmetic.main])
        rounding_s = pipeline.virtual_stages * -(-layers // chunks) * self.layer_s - self.stage_s
        return max(self.least_s(pipeline), self.floor_s + self.count * rounding_s * (self.arithmetic.slowdown == 1))

    @cached_property
    def link_s(self) -> Array:
        """By block, the transfer into a stage that begins with it."""
        cluster, sizes = self.arithmetic.space.cluster, self.fast.entering_nbytes.tolist()
        link = Group(((2, cluster.devices // self.frame.pp),))
        return np.array(
            [self.frame.pp > 1 and collective_seconds(cluster, Collective("send_recv", n, link)) for n in sizes], float
        )

    def standard_bounds(self, pipeline: Pipeline, lagging_nbytes: Array) -> Iterator[Outlook]:
        """No stage starts before its first micro-batch has come, and the last gradient must go all the way back."""
        arithmetic, profile, stored, pp, count = self.arithmetic, self.fast, self.stored, self.frame.pp, self.count
        space, flying = arithmetic.space, in_flight(pipeline, pp, count)
        cut = _cut(space.graph, space.bounds or even_bounds(space.graph, pp * pipeline.virtual_stages))
        layers = cut.counts.reshape(-1, pp, len(arithmetic.repeats)).sum(0)
        entering_s = np.append(0, self.link_s[cut.first[1:]])
        passes_s = np.array([cut.counts @ profile.forward_s, cut.counts @ profile.backward_s])
        # A chunk's first block has nothing to hide its traffic behind.
        exposed_s = np.maximum(arithmetic.exposed_s(stored, cut.counts.T, passes_s), stored.traffic_s[:, :, cut.first])
        chunk_s = passes_s.sum(0) + arithmetic.blocking * (entering_s + np.append(entering_s[1:], 0))
        chunk_s = (
            chunk_s
            + ~stored.repeats[:, 1:] * (cut.counts @ profile.adding_s)
            + (stored.repeats[:, :, None] * exposed_s).sum(1)
        )
        busy_s = count * chunk_s.reshape(len(chunk_s), -1, pp).sum(1)
        there_s, back_s = (np.append(0, (part[: pp - 1] + entering_s[1:pp]).cumsum()) for part in passes_s)
        if SCHEDULES[pipeline.schedule].splits_backward and profile.deferred_s is None:
            back_s = 0 * back_s
        elif SCHEDULES[pipeline.schedule].splits_backward:
            deferred_s = cut.counts @ profile.deferred_s
            lag_s = np.minimum(np.arange(1, pp + 1), count) * (deferred_s + exposed_s[:, 1] * stored.repeats[:, 1:])
            back_s = np.maximum(back_s - np.append(0, deferred_s[:-1].cumsum()) - lag_s, 0)
        # What a later stage does once a step happens while the gradient is still on its way back.
        behind_s = np.array([layers[0] @ profile.forward_s, layers[0] @ (profile.backward_s + profile.adding_s)])
        once_s = np.maximum(arithmetic.exposed_s(stored, layers[0], behind_s), stored.traffic_s[:, :, 0])
        once_s = (~stored.repeats * once_s).sum(1) + stored.update_s @ layers[0]
        time_s = (busy_s + there_s + back_s).max(1) + once_s * (
            not SCHEDULES[pipeline.schedule].splits_backward or pp == 1
        )
        held = flying.ahead * (cut.counts @ profile.kept_nbytes) + flying.lagging * (cut.counts @ lagging_nbytes)
        nbytes = stored.nbytes @ layers.T + held.reshape(-1, pp).sum(0) + profile.passing_nbytes[cut.last[-pp:]]
        return self._outlooks(pipeline, time_s, nbytes.max(1) - arithmetic.limit_nbytes)

    def promises(self, pipeline: Pipeline, lagging_nbytes: Array) -> Iterator[Outlook]:
        arithmetic, fast, lean, stored, pp = self.arithmetic, self.fast, self.lean, self.stored, self.frame.pp
        virtual, flying = pipeline.virtual_stages, in_flight(pipeline, pp, self.count)
        # Every stage may have as many layers as the slowest chunk has room for.
        chunk_s, share = self._slowest_s(pp * virtual), arithmetic.repeats / pp
        if pp > 1 and share[arithmetic.main] * self.layer_s > self.stage_s / 2:
            share[arithmetic.main] = virtual * -(-arithmetic.repeats[arithmetic.main] // (pp * virtual))
        ahead = flying.ahead.reshape(-1, pp).mean(0)
        passing = np.append(np.full(pp - 1, lean.passing_nbytes[arithmetic.main]), lean.passing_nbytes.max())
        held = ahead * (share @ fast.kept_nbytes) + flying.lagging[:pp] * (share @ lagging_nbytes) + passing
        short = (stored.nbytes @ share)[:, None] + held - arithmetic.limit_nbytes
        spared = ahead * (share @ (fast.kept_nbytes - lean.kept_nbytes))
        again = np.clip(short / np.maximum(spared, 1), 0, 1)
        again_s = (again.mean(1) + again.max(1)) / 2 * self.extra_s
        exposed_s = arithmetic.exposed_s(stored, share, np.array(fast.totals[:2]) / pp)
        exposed_s = np.maximum(
            exposed_s, stored.traffic_s[:, :, arithmetic.main] * np.where(stored.repeats, virtual, 1)
        )
        link_s, adding_s = 2 * self.link_s[arithmetic.main], ~stored.repeats[:, 1] * fast.totals.adding_s / pp
        stage_s = (
            virtual * (chunk_s + link_s * arithmetic.blocking)
            + again_s
            + adding_s
            + (stored.repeats * exposed_s).sum(1)
        )
        bubble_s = (pp - 1) * (bubble_share(pipeline) * stage_s / virtual + link_s)
        time_s = arithmetic.slowdown * (self.count * stage_s + bubble_s) + (~stored.repeats * exposed_s).sum(1)
        time_s += stored.update_s @ share
        return self._outlooks(pipeline, time_s, (short - spared).mean(1))

    def _outlooks(self, pipeline: Pipeline, time_s: Array, excess: Array) -> Iterator[Outlook]:
        return (
            Outlook(*row[:2], pipeline, row[2]) for row in zip(time_s.tolist(), excess.tolist(), self.stored.storages)
        )

    def _slowest_s(self, parts: int) -> float:
        """Of the best cut into parts, counting whole layers of the most repeated block."""
        repeats, main, total_s = self.arithmetic.repeats, self.arithmetic.main, self.stage_s * self.frame.pp
        if parts == 1 or repeats[main] < parts or not self.layer_s or self.arithmetic.slowdown > 1:
            return total_s / parts
        before = float(repeats[:main] @ (self.fast.forward_s + self.fast.backward_s)[:main]) / self.layer_s
        ends = [before, total_s / self.layer_s - before - repeats[main]]
        loads = sorted(int(total_s / self.layer_s / parts) + step + end % 1 for step in range(3) for end in (0, *ends))
        holding = (
            x for x in loads if (parts - 2) * int(x) + sum((x - end + 1e-9) // 1 for end in ends) >= repeats[main]
        )
        return float(self.layer_s * next(holding, loads[-1]))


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


@lru_cache(maxsize=1024)
def _least_bubbly(pipelines: tuple[Pipeline, ...]) -> list[Pipeline]:
    """Of each schedule, the one with the most virtual stages."""
    return list({pipeline.schedule: pipeline for pipeline in pipelines}.values())
