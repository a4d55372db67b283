"""From a space to the user's answer: a safe plan, or else a tight one, or else an error that says what would fit."""

from collections.abc import Callable
from dataclasses import replace

from planner.plans.plan import Plan
from planner.plans.standard import check_engine, check_job
from planner.plans.trade_offs import Options
from planner.search.collector import seldom_collecting
from planner.search.driver import Search
from planner.search.errors import NoPlanFitsError
from planner.search.findings import room
from planner.search.held import warn_of_idle_options
from planner.search.remedies import Remedies
from planner.search.shortfall import explain_haste, explain_shortfall
from planner.search.space import Space

_NEARLY_THE_MOST_ROOM = 0.01  # how much headroom a tight plan may give up for speed


@seldom_collecting()
def search(
    space: Space,
    progress: Callable[[str], None] | None = None,
    with_options: Callable[[Options], Space] | None = None,
) -> Plan:
    """Find the plan. If none leaves the job's headroom, find one that leaves about as much as any does.

    If none fits, the error names the changes that would. Those that need another graph or engine use `with_options`.
    """
    check_job(space.graph, space.job)
    check_engine(space.graph, space.job)
    warn_of_idle_options(space.given, space.cluster.devices)
    attempt = Search(space, progress)
    if plan := attempt.run():
        return plan
    leanest, headroom = attempt.find_leanest(), space.job.headroom
    if headroom and leanest and not leanest.estimate.safe and (leanest.estimate.fits or not attempt.stopped):
        tight = space.with_headroom(max(0.0, room(leanest) - _NEARLY_THE_MOST_ROOM))
        known = _with_headroom(leanest, tight.job.headroom) if leanest.estimate.fits else None
        if plan := Search(tight, progress, attempt.started_s).run(known):
            return _with_headroom(plan, headroom)

    def fits(other: Space) -> bool:
        return Search(other, started_s=attempt.started_s).any_layout_fits()

    def fastest(other: Space) -> Plan | None:
        # The time is that of the plan which the user would then get, so it leaves the headroom if it can.
        searches = (Search(other.with_headroom(share), started_s=attempt.started_s) for share in (headroom, 0.0))
        return next(filter(None, map(Search.fastest_standard_plan, searches)), None)

    if attempt.stopped:
        raise NoPlanFitsError(explain_haste(space, leanest))
    bare = space.with_headroom(0.0)
    shortfall = explain_shortfall(bare, leanest, attempt.findings.refusals)
    raise NoPlanFitsError(f"{shortfall}\n{Remedies(bare, fits, fastest, with_options).advice()}")


def _with_headroom(plan: Plan, headroom: float) -> Plan:
    others = tuple(_with_headroom(other, headroom) for other in plan.runners_up)
    return replace(plan, job=replace(plan.job, headroom=headroom), runners_up=others)
