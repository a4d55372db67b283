"""Best-first search over the outer choices. A choice is looked at more closely only while its bound is the lowest."""

import heapq
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import count
from math import inf
from typing import NamedTuple

from cluster_specs.errors import InputError
from planner.graph.ir import BATCH
from planner.plans.checks import uneven_weight
from planner.search import shardings
from planner.search.bounds import Arithmetic, Outlook
from planner.search.op_choices import Terms
from planner.search.profiles import Profile, profile_of, sketch
from planner.search.space import Family, Frame, Space
from planner.sharding.sharding import Sharding

# A larger micro-batch never takes longer for each sample, so a very large one bounds all of a family's.
_LARGE_MICRO_BATCH = 1024
_SAFETY = 0.998  # for what the profiles round


class Lead(NamedTuple):
    frame: Frame
    outlook: Outlook


class Profiles:
    """Shared by the searches of one space. `faults` keeps the reasons why families were impossible."""

    def __init__(self, space: Space) -> None:
        self.space, self.arithmetic = space, Arithmetic(space)
        self.faults: list[str] = []
        self._profiles: dict[tuple[Family, int], Profile | None] = {}
        self._shardings: dict[tuple[Family, int], Sharding | None] = {}
        self.large = space.job.global_batch if BATCH in space.graph.fixed else _LARGE_MICRO_BATCH

    def of(self, family: Family, micro_batch: int) -> Profile | None:
        if (key := (family, micro_batch)) not in self._profiles:
            self._profiles[key] = None
            try:
                if sharding := self._sharding(family._replace(recompute="none"), micro_batch):
                    plan = sketch(self.space, self.space.smallest_mesh(family), micro_batch, sharding)
                    self._profiles[key] = profile_of(plan, family.recompute, self.arithmetic.device)
            except InputError as error:
                self.faults.append(str(error))
        return self._profiles[key]

    def samples(self, family: Family, micro_batch: int) -> int:
        """Those that a profile is for. A graph whose batch is fixed has it all on the smallest mesh."""
        mesh = self.space.smallest_mesh(family)
        return self.large // mesh.size(mesh.axes("dp")) if BATCH in self.space.graph.fixed else micro_batch

    def _sharding(self, family: Family, micro_batch: int) -> Sharding | None:
        space, mesh = self.space, self.space.smallest_mesh(family)
        base = shardings.standard(space, family, mesh)
        if not space.engine.uneven_pieces and uneven_weight(base):
            raise InputError(f"{space.engine.name} cannot run heads or widths that do not divide by tp.")
        if family.sharding != "searched":
            return base if shardings.obeys_pins(space, base) else None
        if (key := (family, micro_batch)) not in self._shardings:
            steps = max(1, space.job.global_batch * family.tp * family.cp // (space.cluster.devices * micro_batch))
            found = shardings.searched(space, base, mesh, micro_batch, self.arithmetic.device, Terms(steps))
            self._shardings[key] = found[0][0] if found else None
        return self._shardings[key]


class Explorer:
    """Yields leads, best first. With `relaxed` they are promises for the solvers, and otherwise standard layouts.

    `closest` has the frames that missed the memory limit by least.
    """

    def __init__(self, profiles: Profiles, families: Iterable[Family], relaxed: bool = False) -> None:
        self.profiles, self.space, self.arithmetic, self.relaxed = (
            profiles,
            profiles.space,
            profiles.arithmetic,
            relaxed,
        )
        self.closest: dict[Frame, float] = {}
        self._busy_s: dict[tuple[object, ...], dict[tuple[int, ...], float]] = {}
        self._ties = count()
        self._heap: list[tuple[float, int, Lead | Callable[[], None]]] = []
        for family in sorted(families, key=lambda f: (f.recompute != "none", f.tp * f.cp * f.ep * f.etp)):
            self._push(0.0, partial(self._open_family, family, 0.0))

    @property
    def bound_s(self) -> float:
        """Of everything not yet yielded."""
        return self._heap[0][0] if self._heap else inf

    def leads(self, below_s: Callable[[], float]) -> Iterator[Lead | None]:
        """None is yielded between leads, so that the caller can watch the clock."""
        while self.bound_s < below_s():
            entry = heapq.heappop(self._heap)[2]
            yield entry if isinstance(entry, Lead) else entry()

    def dive(self) -> Lead | None:
        """The best lead that is ready, out of turn."""
        return min(((b, t, e) for b, t, e in self._heap if isinstance(e, Lead)), default=(0, 0, None))[2]

    def _push(self, bound_s: float, entry: Lead | Callable[[], None]) -> None:
        heapq.heappush(self._heap, (bound_s, next(self._ties), entry))

    def _inherited_s(self, family: Family) -> float:
        """Splitting a layer further, or recomputing it, never takes less device time."""
        bound_s = 0.0
        for sharding, style, mode in {
            (s, c, m)
            for s in (family.sharding, "")
            for c in (family.context_style, "")
            for m in (family.recompute, "none")
        }:
            for degrees, busy_s in self._busy_s.get((sharding, style, mode), {}).items():
                if busy_s > bound_s and not any(own % other for own, other in zip(family[:4], degrees)):  # type: ignore[operator]
                    bound_s = busy_s
        return bound_s

    def _open_family(self, family: Family, known_s: float) -> None:
        if (inherited_s := self._inherited_s(family)) > known_s:
            self._push(inherited_s, partial(self._open_family, family, inherited_s))
            return
        frames, large = list(self.space.frames(family)), self.profiles.large
        if not frames or not (profile := self.profiles.of(family, large)):
            return
        samples = self.profiles.samples(family, large)
        busy_s = _SAFETY * self.arithmetic.busy_s(profile, family.tp * family.cp, samples)
        kind = family.sharding if family.tp > 1 else "", family.context_style if family.cp > 1 else "", family.recompute
        self._busy_s.setdefault(kind, {})[family[:4]] = busy_s
        self._push(max(busy_s, known_s), partial(self._list_frames, frames, busy_s))

    def _list_frames(self, frames: list[Frame], busy_s: float) -> None:
        family, large = frames[0].family, self.profiles.large
        leanest = self.profiles.of(self._leanest(family), large)
        assert leanest
        for frame in frames:
            scale = frame.micro_batch / self.profiles.samples(family, large)
            if (excess := self.arithmetic.least_excess_nbytes(frame, leanest, scale)) <= 0:
                self._push(busy_s * (1 + self.arithmetic.least_bubble(frame)), partial(self._open_frame, frame))
            else:
                self.closest[frame] = excess

    def _leanest(self, family: Family) -> Family:
        return family._replace(recompute=self.space.recompute_modes[-1]) if self.relaxed else family

    def _open_frame(self, frame: Frame) -> None:
        if not (profile := self.profiles.of(frame.family, frame.micro_batch)):
            return
        if self.relaxed:
            lean = self.profiles.of(self._leanest(frame.family), frame.micro_batch)
            outlooks = list(self.arithmetic.promises(frame, profile, lean or profile))
        else:
            outlooks = list(self.arithmetic.standard_bounds(frame, profile))
        self.closest[frame] = min(outlook.excess_nbytes for outlook in outlooks)
        for outlook in outlooks:
            if outlook.excess_nbytes <= 0:
                self._push(_SAFETY * outlook.time_s, Lead(frame, outlook))
