"""Choosing the switches of the whole job, such as its kernels, one at a time."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from math import inf
from typing import Any

from planner.graph.caching import cached_on_owner
from planner.plans.checks import why_job_unsupported, why_unsupported
from planner.plans.plan import Plan
from planner.program.job import Job, job_variants
from planner.program.switches import SWITCHES
from planner.search.findings import host_room, room
from planner.search.guesses import sample_plan, usual_plans
from planner.search.space import Space

_NOTICEABLY_FASTER, _NOTICEABLY_LEANER = 0.001, 0.01  # as shares of the step, and of a device's memory

Tick = Callable[[], None]
_Change = frozenset[tuple[str, Any]]
"""The values in which two jobs differ. A change and its undoing are the same, so that neither is tried twice."""


def starting_spaces(space: Space, tick: Tick) -> list[Space]:
    """List the jobs under which all meshes are searched. The last has the fastest switches for a usual layout.

    If the trainer's users also turn on switches that rule some layouts out, the job with those comes before it.
    """
    limits = space.job.trainer.limits(space.graph, space.job)
    restricting = limits.restricting_switches()
    fast = fastest_job(_with_open_switches(space, limits.usual_switches()), tick)
    free = _with_open_switches(space.with_job(fast), dict.fromkeys(restricting, False))
    restricted = _with_open_switches(free, dict.fromkeys(restricting, True))
    return [restricted, free] if restricted.job != free.job and len(restricted.meshes()) else [free]


def _with_open_switches(space: Space, values: Mapping[str, Any]) -> Space:
    """Set those of these switches that the user has left open, and that the trainer can run with the others."""
    for key, value in values.items():
        job = space.job.with_values(**{key: value})
        if getattr(space.given, key) is None and not why_job_unsupported(space.graph, job):
            space = space.with_job(job)
    return space


def without_idle_switches(space: Space, plan: Plan) -> Plan:
    """Take back each switch that the search has set, if the plan's layout gives it nothing to do."""
    job, layout = plan.job, plan.layout.to_dict()
    if any("selective" in chunk.recompute_modes(plan.graph) for chunk in plan.chunks):
        layout["recompute"] = "selective"
    chosen = [key for key, _ in job.switches if SWITCHES[key].searchable and getattr(space.given, key) is None]
    idle = [key for key in chosen if SWITCHES[key].is_idle(layout.__getitem__)]
    return under(plan, job.with_values(**{key: job.trainer.default(key) for key in idle}))


def fastest_job(space: Space, tick: Tick) -> Job:
    """Choose the switches that make a usual layout fastest, whether or not it fits.

    Of equals, the one that saves a device's memory wins, but not by offloading: that is free only in some layouts.
    """
    if len(job_variants(space.job, space.given)) == 1 or not (sample := sample_plan(space)):
        return space.job
    plans = [sample]

    def fastest() -> Plan:
        return min(plans, key=lambda plan: (_time_s(plan), len(plan.job.value("offload")), _allocated_gib(plan)))

    for other in one_switch_at_a_time(space, fastest, tick):
        plans.append(other)
    return fastest().job


def ever_leaner_plans(space: Space, tick: Tick) -> Iterator[Plan]:
    """Yield the usual plans. Then give the leanest of them each switch that saves memory, the cheapest first."""
    plans = []
    for plan in usual_plans(space):
        tick()
        yield plan
        plans.append(plan)
    if plans:
        for other in one_switch_at_a_time(space, lambda: max(plans, key=_room), tick):
            yield other
            plans.append(other)


def one_switch_at_a_time(space: Space, incumbent: Callable[[], Plan], tick: Tick) -> Iterator[Plan]:
    """Yield the incumbent's layout with each change of one switch, in the order of their speed.

    The caller may take what is yielded as its new incumbent. Each change is simulated at most twice.
    """
    slowdowns: dict[_Change, float] = {}
    tried: set[_Change] = set()
    while True:
        plan = incumbent()
        if not (untried := {change: other for change, other in _changes(plan, space).items() if change not in tried}):
            return
        for change, other in untried.items():
            if change not in slowdowns:
                tick()
                slowdowns[change] = _time_s(other) / _time_s(plan)
        tried.add(change := min(untried, key=slowdowns.__getitem__))
        tick()
        yield untried[change]


def with_other_switches(space: Space, plan: Plan) -> list[Plan]:
    """List the same layout with each change of one switch. The engine may refuse some."""
    return list(_changes(plan, space).values())


def may_gain(other: Plan, plan: Plan) -> bool:
    """Tell whether the job of `other` is better in time or in memory, or else needs another layout to tell."""
    if inf in (_time_s(other), _time_s(plan)) or _time_s(other) < _time_s(plan) * (1 - _NOTICEABLY_FASTER):
        return True
    return other.estimate.headroom > plan.estimate.headroom + _NOTICEABLY_LEANER and host_room(other) > 0


@cached_on_owner
def under(plan: Plan, job: Job) -> Plan:
    return plan if job == plan.job else replace(plan, job=job)


@cached_on_owner
def _changes(plan: Plan, space: Space) -> dict[_Change, Plan]:
    jobs = [job for job in job_variants(plan.job, space.given)[1:] if not why_job_unsupported(space.graph, job)]
    return {_values(job) ^ _values(plan.job): under(plan, job) for job in jobs}


def _values(job: Job) -> _Change:
    members = {key: value if isinstance(value, tuple) else (value,) for key, value in job.switches}
    return frozenset((key, member) for key, own in members.items() for member in own)


@cached_on_owner
def _time_s(plan: Plan) -> float:
    return inf if why_unsupported(plan) else plan.estimate.step_time_s


def _allocated_gib(plan: Plan) -> float:
    return sum(plan.estimate.stage_allocated_gib) if _time_s(plan) < inf else inf


def _room(plan: Plan) -> float:
    return room(plan) if _time_s(plan) < inf else -inf
