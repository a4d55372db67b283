"""The plans that a search has found so far, and which of them is its answer."""

from collections import Counter
from itertools import islice
from math import inf

import numpy as np

from cluster_specs.inputs.errors import InputError
from planner.plans.checks import why_unsupported
from planner.plans.plan import Plan
from planner.program.job import Job
from planner.search.op_layouts.pins import obeys_pins
from planner.search.simplicity import Complexity, complexity, has_trainer
from planner.search.space import Space

MESH = ("dp", "pp", "tp", "cp", "ep")
_ROUNDING = 1e-9


class Findings:
    """`plans` are those that the user's request allows and that leave the headroom, the fastest first."""

    def __init__(self, space: Space) -> None:
        self.space = space
        self.plans: list[Plan] = []
        self.leanest: Plan | None = None  # of all that were simulated
        self.refusals: list[str] = []
        self.host_overflows = Counter[Job]()
        self._verdicts: dict[object, bool] = {}

    def consider(self, plan: Plan) -> bool:
        """Simulate the plan, and tell whether it can be an answer."""
        if (key := (plan.job, plan.mesh, plan.micro_batch, plan.schedule, plan.chunks)) in self._verdicts:
            return self._verdicts[key]
        try:
            if why_unsupported(plan) or not self.obeys_pins(plan):
                return False
        except InputError as error:
            self.refusals.append(str(error))
            return False
        self._verdicts[key] = plan.estimate.safe
        if not self.leanest or room(plan) > room(self.leanest):
            self.leanest = plan
        if host_room(plan) < plan.job.headroom:
            self.host_overflows[plan.job] += 1
        if plan.estimate.safe:
            self.plans = sorted([*self.plans, plan], key=time_s)
        return plan.estimate.safe

    def note_refusal(self, row: np.void) -> None:
        """Keep the reason why a candidate has no plan, unless that lies in a switch which the search itself chose."""
        try:
            self.space.plan(row)
        except InputError as error:
            self.refusals.append(str(error))

    def note_error(self, plan: Plan, error: InputError) -> None:
        """Keep the reason why a plan's pins cannot hold. If some mesh has tp, a lack of it is not that reason."""
        if plan.degree("tp") > 1 or not (self.space.meshes()["tp"] > 1).any():
            self.refusals.append(str(error))

    def obeys_pins(self, plan: Plan) -> bool:
        try:
            return all(obeys_pins(self.space, chunk.sharding) for chunk in plan.chunks)
        except InputError as error:
            self.note_error(plan, error)
            return False

    @property
    def priced(self) -> int:
        return len(self._verdicts)

    @property
    def fastest_s(self) -> float:
        return time_s(self.plans[0]) if self.plans else inf

    @property
    def tolerated_s(self) -> float:
        """The longest step that the answer may have."""
        return self.fastest_s * (1 + self.space.job.tolerance + _ROUNDING)

    def answer(self) -> Plan:
        return min((plan for plan in self.plans if time_s(plan) <= self.tolerated_s), key=complexity)

    def might_win(self, least: Complexity, least_s: float) -> bool:
        """Tell whether a plan that is at best this simple and this fast could become the answer."""
        answer = self.answer()
        return least_s <= self.tolerated_s and (least, least_s) < (complexity(answer), time_s(answer))

    def standard_times_s(self) -> dict[tuple[int, ...], float]:
        """For each mesh, return the time of its best standard plan."""
        return {mesh_of(plan): time_s(plan) for plan in reversed(self.plans) if plan.is_standard}

    def runners_up(self, count: int) -> tuple[Plan, ...]:
        """List the best plans of other meshes.

        In any case it has the fastest plan, the best standard one, and the best that a trainer can run.
        """
        answer = self.answer()
        by_mesh = {mesh_of(answer): answer}
        for plan in self.plans:
            by_mesh.setdefault(mesh_of(plan), plan)
        wanted = [plan for plan in by_mesh.values() if plan is not answer][:count]
        standard = [plan for plan in self.plans if plan.is_standard][:1] if not answer.is_standard else []
        faster = self.plans[:1] if self.fastest_s * (1 + _ROUNDING) < time_s(answer) else []
        launchable = [] if has_trainer(answer) else islice(filter(has_trainer, self.plans), 1)
        required = [plan for plan in dict.fromkeys([*faster, *standard, *launchable]) if plan not in wanted]
        return tuple(sorted([*required, *wanted], key=time_s))


def time_s(plan: Plan) -> float:
    return plan.estimate.step_time_s


def host_room(plan: Plan) -> float:
    return 1 - plan.estimate.host_memory_gib / plan.estimate.host_memory_limit_gib


def room(plan: Plan) -> float:
    """Return the share of memory that is left on the fullest device, or on the host if that has less."""
    return min(plan.estimate.headroom, host_room(plan))


def mesh_of(plan: Plan) -> tuple[int, ...]:
    return tuple(map(plan.degree, MESH))
