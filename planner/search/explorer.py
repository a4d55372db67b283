"""Best-first search over the outer choices. A choice is looked at more closely only while its bound is the lowest."""

import heapq
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from math import inf
from typing import NamedTuple

import numpy as np

from planner.program.schedules import SCHEDULES
from planner.search.bounds import Outlook, Reckoning
from planner.search.catalogue import Catalogue, rounded_up
from planner.search.space import Family, Frame, Pipeline, Storage

_SAFETY = 0.998  # for what the profiles round
_HASTE = 0.93  # while in a hurry, each closer look at a choice makes its bound count as this much lower


class Lead(NamedTuple):
    frame: Frame
    outlook: Outlook


class _Entry(NamedTuple):
    priority: float
    tie: int
    bound_s: float
    looks: int
    content: Lead | Callable[[], None]


class Explorer:
    """Yields leads, best first. With `relaxed` they are promises for the solvers, and otherwise standard layouts.

    `closest` has by how much each frame missed the memory limit.
    """

    def __init__(self, profiles: Catalogue, families: Iterable[Family], relaxed: bool = False) -> None:
        self.profiles, self.space, self.arithmetic, self.relaxed = (
            profiles,
            profiles.space,
            profiles.arithmetic,
            relaxed,
        )
        self.closest: dict[Frame, float] = {}
        self._busy_s: dict[tuple[object, ...], dict[tuple[int, int], float]] = {}
        self._haste, self._looks = 1.0, 0
        self._exact: dict[tuple[Frame, Storage, bool], Reckoning | None] = {}
        self._checked_s: dict[tuple[Frame, Pipeline, Storage], float] = {}
        self._ties = count()
        self._heap: list[_Entry] = []
        for family in sorted(families, key=lambda f: (f.recompute != "none", f.tp * f.cp)):
            self._push(0.0, partial(self._open_family, family, 0.0))

    @property
    def bound_s(self) -> float:
        """Of everything not yet yielded, except in a hurry."""
        return self._heap[0].bound_s if self._heap else inf

    @contextmanager
    def in_a_hurry(self) -> Iterator[None]:
        """Leads come sooner, and are good rather than best."""
        self._reorder(_HASTE)
        try:
            yield
        finally:
            self._reorder(1.0)

    def leads(self, below_s: Callable[[], float]) -> Iterator[Lead | None]:
        """None is yielded between leads, so that the caller can watch the clock."""
        while self.bound_s < below_s():
            *_, self._looks, content = heapq.heappop(self._heap)
            yield content if isinstance(content, Lead) else content()

    def _reorder(self, haste: float) -> None:
        self._haste = haste
        self._heap = sorted(entry._replace(priority=entry.bound_s * haste**entry.looks) for entry in self._heap)

    def _push(self, bound_s: float, content: Lead | Callable[[], None], closer: bool = True) -> None:
        looks = self._looks + closer
        heapq.heappush(self._heap, _Entry(bound_s * self._haste**looks, next(self._ties), bound_s, looks, content))

    def _inherited_s(self, family: Family) -> float:
        """Splitting a layer further, or recomputing it, never takes less device time."""
        bound_s = 0.0
        for sharding, style, mode in {
            (s, c, m)
            for s in (family.sharding, "")
            for c in (family.context_style, "")
            for m in (family.recompute, "none")
        }:
            for (tp, cp), busy_s in self._busy_s.get((sharding, style, mode), {}).items():
                if busy_s > bound_s and family.tp % tp == family.cp % cp == 0:
                    bound_s = busy_s
        return bound_s

    def _open_family(self, dense: Family, known_s: float) -> None:
        if (inherited_s := self._inherited_s(dense)) > known_s:
            self._push(inherited_s, partial(self._open_family, dense, inherited_s), closer=False)
            return
        profiles, bounds_s = self.profiles, []
        samples_a_device = self.space.job.global_batch * dense.tp * dense.cp / self.space.cluster.devices
        for family in self.space.with_experts(dense):
            samples = profiles.samples(family, profiles.large)
            if (profile := profiles.rough(family, samples, profiles.large)) and profiles.saves_memory(family):
                sample_s = sum(profile.totals[:2]) / samples
                bounds_s.append(_SAFETY * sample_s * samples_a_device * self.arithmetic.least_slowdown(profile.paces))
                self._push(max(bounds_s[-1], known_s), partial(self._list_frames, family))
        if bounds_s:
            kind = dense.sharding * (dense.tp > 1), dense.context_style * (dense.cp > 1), dense.recompute
            self._busy_s.setdefault(kind, {})[dense.tp, dense.cp] = min(bounds_s)

    def _reckon(self, frame: Frame, surveyed_at: int, in_parts: bool = True) -> Reckoning | None:
        families = frame.family, self._leanest(frame.family)
        fast, lean = (self.profiles.rough(family, frame.micro_batch, surveyed_at, in_parts) for family in families)
        return Reckoning(self.arithmetic, frame, fast, lean) if fast and lean else None

    def _list_frames(self, family: Family) -> None:
        full: set[int] = set()
        for frame in self.space.frames(family):
            # Micro-batches come in rising order, and a larger one needs more memory, unless it is the only one.
            if frame.pp in full and self.space.micro_batches(frame) > 1:
                continue
            if not (reckoning := self._reckon(frame, self.profiles.large)):
                return
            if reckoning.excess_nbytes <= 0:
                self._push(_SAFETY * reckoning.least_s(), partial(self._open_frame, frame))
            else:
                self.closest[frame] = reckoning.excess_nbytes
                full.add(frame.pp)

    def _open_frame(self, frame: Frame) -> None:
        # Where a closer survey will follow, similar micro-batches share this one.
        shared = self.profiles.is_assembled(frame.family) or frame.family.sharding == "searched"
        size = rounded_up(frame.micro_batch) if shared else frame.micro_batch
        if reckoning := self._reckon(frame, size):
            self._push(_SAFETY * reckoning.least_s(), partial(self._list_pipelines, reckoning))

    def _list_pipelines(self, reckoning: Reckoning) -> None:
        for pipeline in self.space.pipelines(reckoning.frame.pp, reckoning.count):
            least_s = reckoning.least_promise_s(pipeline) if self.relaxed else reckoning.least_s(pipeline)
            self._push(_SAFETY * least_s, partial(self._list_leads, reckoning, pipeline))

    def _list_leads(self, reckoning: Reckoning, pipeline: Pipeline) -> None:
        frame = reckoning.frame
        outlooks = list(self._outlooks(reckoning, pipeline))
        if outlooks and self.profiles.is_assembled(frame.family):
            least_s = min(outlook.time_s for outlook in outlooks)
            self._push(_SAFETY * least_s, partial(self._list_surveyed_leads, frame, pipeline))
        else:
            self._push_leads(frame, outlooks)

    def _list_surveyed_leads(self, frame: Frame, pipeline: Pipeline) -> None:
        """Once more, from the family's own survey rather than one put together from parts."""
        if reckoning := self._reckon(frame, frame.micro_batch, in_parts=False):
            self._push_leads(frame, self._outlooks(reckoning, pipeline))

    def _push_leads(self, frame: Frame, outlooks: Iterable[Outlook]) -> None:
        for outlook in outlooks:
            self._push(_SAFETY * outlook.time_s, partial(self._check, Lead(frame, outlook)))

    def _check(self, lead: Lead) -> None:
        """Bound it again, now from the blocks' real programs, which all its schedules share."""
        frame, (time_s, excess_nbytes, pipeline, storage) = lead
        layout = frame._replace(family=frame.family._replace(recompute="none")), pipeline, storage
        # Recompute never makes a layout faster.
        if (plain_s := self._checked_s.get(layout, 0.0)) > time_s:
            raised = Lead(frame, Outlook(plain_s, excess_nbytes, pipeline, storage))
            self._push(_SAFETY * plain_s, partial(self._check, raised))
            return
        if (key := (frame, storage, SCHEDULES[pipeline.schedule].splits_backward)) not in self._exact:
            families = dict.fromkeys((frame.family, self._leanest(frame.family)))
            found = [self.profiles.exact(frame._replace(family=family), pipeline, storage) for family in families]
            fast, lean = found[0], found[-1]
            self._exact[key] = fast and lean and Reckoning(self.arithmetic, frame, fast[0], lean[0], stored=fast[1])
        if reckoning := self._exact[key]:
            for outlook in self._outlooks(reckoning, pipeline):
                self._checked_s[frame, pipeline, storage] = outlook.time_s
                self._push(_SAFETY * max(time_s, outlook.time_s), Lead(frame, outlook))

    def _outlooks(self, reckoning: Reckoning, pipeline: Pipeline) -> Iterator[Outlook]:
        """Those that may fit."""
        frame, outlooks = reckoning.frame, reckoning.promises if self.relaxed else reckoning.standard_bounds
        lags = SCHEDULES[pipeline.schedule].splits_backward
        lagging = self.profiles.lagging_nbytes(frame) if lags else np.zeros(len(self.space.graph.blocks))
        for outlook in outlooks(pipeline, lagging):
            self.closest[frame] = min(self.closest.get(frame, inf), outlook.excess_nbytes)
            if outlook.excess_nbytes <= 0:
                yield outlook

    def _leanest(self, family: Family) -> Family:
        return family._replace(recompute=self.space.recompute_modes[-1]) if self.relaxed else family
