"""The profiles of one space, each made when it is first asked for."""

from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from math import gcd

import numpy as np

from cluster_specs.errors import InputError
from planner.graph.ir import BATCH, SEQ, Array
from planner.search import shardings
from planner.search.arithmetic import Arithmetic
from planner.search.op_choices import Terms
from planner.search.profiles import (
    ADDING,
    BACKWARD,
    DEVICE,
    LAUNCHING,
    Profile,
    Profiler,
    Stored,
    Survey,
    Weights,
    sketch,
)
from planner.search.space import Family, Frame, Pipeline, Space, Storage
from planner.sharding.sharding import Sharding
from spmd_rules import Mesh

# A larger micro-batch never takes longer for each sample, so one that holds the whole batch bounds all of a family's.
# It is rounded up to a multiple of this, which every cut divides.
_LARGE_MICRO_BATCH = 1024


class Catalogue:
    """Shared by the searches of one space. `faults` keeps the reasons why families were impossible."""

    def __init__(self, space: Space) -> None:
        self.space, self.arithmetic = space, Arithmetic(space)
        self.faults: list[str] = []
        self._profiler = Profiler(self.arithmetic.pricers)
        self._surveys: dict[tuple[Family, int], Survey | None] = {}
        self._shardings: dict[tuple[Sharding, int], Sharding | None] = {}
        self._routed_s: dict[tuple[Family, int], Array | None] = {}
        batch = space.job.global_batch
        self.large = batch if BATCH in space.graph.fixed else batch + -batch % _LARGE_MICRO_BATCH

    @lru_cache(maxsize=1 << 15)  # noqa: B019  (it lives as long as its search)
    def rough(self, family: Family, micro_batch: int, surveyed_at: int, in_parts: bool = True) -> Profile | None:
        """No slower and no larger than the family at this micro-batch, going by a survey at that one."""
        if not (survey := (self._assembled if in_parts else self._survey)(family, surveyed_at)):
            return None
        if (ratio := micro_batch / self.samples(family, surveyed_at)) != 1:
            survey = survey.scaled(ratio)
        device_s, launching_s = survey.times_s[:, DEVICE], survey.times_s[:, LAUNCHING]
        # While the device waits for the host, it can do for nothing what the bounds will add to these times.
        launching_s = launching_s - self.arithmetic.most_interference_s(survey.weights)
        launching_s[:, BACKWARD] += survey.times_s[:, LAUNCHING, ADDING] - device_s[:, ADDING]
        passes_s = np.maximum(device_s, launching_s)
        passes_s[:, ADDING] = device_s[:, ADDING]
        return Profile(self.arithmetic.repeats, passes_s, *survey[2:])

    def _survey(self, family: Family, micro_batch: int) -> Survey | None:
        if (key := (family, micro_batch)) not in self._surveys:
            self._surveys[key] = None
            try:
                if sharding := self._sharding(family, micro_batch):
                    plan = sketch(self.space, self.space.smallest_mesh(family), micro_batch, sharding)
                    same_program = micro_batch != self.large and family.sharding != "searched"
                    large = self._survey(family, self.large) if same_program else None
                    ratio = self.samples(family, micro_batch) / self.samples(family, self.large)
                    self._surveys[key] = self._profiler.survey(plan, family.recompute, large and (large, ratio))
            except InputError as error:
                self.faults.append(str(error))
        return self._surveys[key]

    @lru_cache(maxsize=1 << 15)  # noqa: B019
    def _assembled(self, family: Family, micro_batch: int) -> Survey | None:
        """A mixture of experts has too many families to survey each, so its surveys are put together from parts.

        Outside the experts, time does not depend on ep and etp; inside, it depends only on those and the tokens.
        """
        base = self._survey(dense := self._stand_in(family), micro_batch)
        if dense == family or not base:
            return base
        alone, devices = _experts_alone(family)
        parts, sharing = family.ep * family.etp, 1 if micro_batch == self.large else devices
        tokens = -(-micro_batch * (self.space.job.seq_len or 1) // sharing)
        if (routed_s := self._experts_s(alone, tokens)) is None:
            return self._survey(family, micro_batch)
        routed_s = routed_s.copy()
        routed_s[:, DEVICE] *= sharing / devices
        routed_s[:, DEVICE, ADDING] = base.routed_s[:, DEVICE, ADDING] / parts
        times_s = base.times_s - base.routed_s + routed_s
        kept, passing = (_least_share(family) * nbytes for nbytes in (base.kept_nbytes, base.passing_nbytes))
        return Survey(times_s, routed_s, kept, passing, base.entering_nbytes, _with_experts_split(base.weights, parts))

    def is_assembled(self, family: Family) -> bool:
        return self._stand_in(family) != family

    def _stand_in(self, family: Family) -> Family:
        """The family with its experts left whole, if its profile can be put together from that one's."""
        space = self.space
        separable = space.expert_degrees and space.job.seq_len and not space.graph.fixed & {BATCH, SEQ}
        standard = family.sharding != "searched" and not space.given.pins
        return family._replace(ep=1, etp=1) if separable and standard else family

    def _experts_s(self, family: Family, tokens: int) -> Array | None:
        """With this many tokens on each device."""
        if (key := (family, tokens)) not in self._routed_s:
            self._routed_s[key] = None
            with suppress(InputError):
                mesh = self.space.smallest_mesh(family)
                # A reshard may cut the batch by tp on its way, and must not pay for padding it.
                plan = sketch(self.space, mesh, family.tp, shardings.standard(self.space, family, mesh))
                seq_len = tokens if family.sharding == "sequence" else max(1, tokens // family.tp)
                plan = replace(plan, job=replace(plan.job, seq_len=seq_len))
                self._routed_s[key] = self._profiler.routed_s(plan, family.recompute)
        return self._routed_s[key]

    def saves_memory(self, family: Family) -> bool:
        """Whether its kind of recompute is of any use. Beside flash attention, selective is not."""
        fastest = family._replace(recompute=self.space.recompute_modes[0])
        own, other = (self._assembled(one, self.large) for one in (family, fastest))
        return family == fastest or bool(own and other and (own.kept_nbytes < other.kept_nbytes).any())

    def exact(self, frame: Frame, pipeline: Pipeline, storage: Storage) -> tuple[Profile, Stored] | None:
        mesh = self.space.mesh(frame.family, frame.dp, frame.pp, storage.zero_group)
        sharding = self._sharding(frame.family, frame.micro_batch, mesh)
        at = frame.micro_batch if frame.family.sharding == "searched" else self.large
        rough = self._survey(frame.family, at)
        if not (sharding and rough):
            return None
        plan = sketch(self.space, mesh, frame.micro_batch, sharding, pipeline.schedule)
        ratio = frame.micro_batch / self.samples(frame.family, at)
        return self._profiler.exact(plan, frame.family.recompute, storage, rough.scaled(ratio))

    def lagging_nbytes(self, frame: Frame) -> Array:
        family = self._stand_in(frame.family)
        share = 1.0 if family == frame.family else _least_share(frame.family)
        return share * frame.micro_batch / self.samples(family, self.large) * self._lagging_nbytes(family)

    @lru_cache(maxsize=4096)  # noqa: B019
    def _lagging_nbytes(self, family: Family) -> Array:
        sharding = self._sharding(family, self.large)
        assert sharding
        plan = sketch(self.space, self.space.smallest_mesh(family), self.large, sharding, "zero-bubble")
        return self._profiler.lagging_nbytes(plan, family.recompute)

    def samples(self, family: Family, micro_batch: int) -> int:
        """Those that a profile is for. A graph whose batch is fixed has it all on the smallest mesh."""
        if BATCH not in self.space.graph.fixed:
            return micro_batch
        mesh = self.space.smallest_mesh(family)
        return self.large // mesh.size(mesh.axes("dp"))

    def _sharding(self, family: Family, micro_batch: int, mesh: Mesh | None = None) -> Sharding | None:
        space, mesh = self.space, mesh or self.space.smallest_mesh(family)
        base = shardings.standard(space, family, mesh)
        if family.sharding != "searched":
            return base if shardings.obeys_pins(space, base) else None
        if BATCH not in space.graph.fixed and not space.given.micro_batch:
            # This sharding only ranks the mesh, so similar micro-batches share one. The solvers then find their own.
            micro_batch = rounded_up(micro_batch)
        if (key := (base, micro_batch)) not in self._shardings:
            steps = max(1, space.job.global_batch * family.tp * family.cp // (space.cluster.devices * micro_batch))
            found = shardings.searched(space, base, mesh, micro_batch, self.arithmetic.device, Terms(steps))
            self._shardings[key] = found[0][0] if found else None
        return self._shardings[key]


def rounded_up(micro_batch: int) -> int:
    return next(size for size in (1, 4, 16, 64, micro_batch) if size >= micro_batch)


def _experts_alone(family: Family) -> tuple[Family, int]:
    """A small family whose experts are no slower, and among how many devices this one's tokens are divided."""
    tp, cp, ep, etp, sharding, _, recompute = family
    if sharding == "plain" and tp % etp == 0:
        return Family(gcd(tp, ep * etp), 1, ep, etp, "plain", "all-gather", recompute), cp
    # Tokens that tp already replicates need not be gathered for etp.
    etp //= gcd(etp, tp) if sharding == "plain" else 1
    # Tokens travel least where ep and etp come from different dimensions: the batch and the sequence.
    return Family(etp, 1, ep, etp, "sequence", "all-gather", recompute), tp * cp


def _least_share(family: Family) -> float:
    """Of a stand-in's activations. Without sequence parallelism, tp holds copies of what the experts then split."""
    return 1 / gcd(family.tp, family.ep * family.etp) if family.sharding == "plain" else 1.0


@lru_cache(maxsize=4096)
def _with_experts_split(weights: Weights, parts: int) -> Weights:
    return tuple((dense, tuple(nbytes / parts for nbytes in experts)) for dense, experts in weights)
