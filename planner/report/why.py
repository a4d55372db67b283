"""A few sentences on what holds a plan back, and on why the obvious alternatives lose."""

from collections.abc import Sequence

from planner.plans.alternatives import Alternative
from planner.plans.plan import Plan
from planner.plans.trade_offs import trade_offs, typed
from planner.pricing.estimates import Estimate
from planner.report import wording
from planner.report.placement import ACROSS_NODES, ROLES, reach

_ALTERNATIVES_NAMED = 4
_NOTICEABLE = 0.005  # as a share of the step
_MINOR = 0.1  # the other causes of a difference, as a share of the main one
_TRAFFIC = {"tensor": "tp", "context": "cp", "expert": "ep", "data": "dp", "pipeline": "pp"}


def why(plan: Plan, alternatives: Sequence[Alternative]) -> list[str]:
    sentences = [] if plan.estimate.fits else [_shortfall(plan)]
    sentences.append(bottleneck(plan))
    named = sorted(alternatives, key=lambda each: _rank(plan, each))[:_ALTERNATIVES_NAMED]
    sentences += [f"{wording.capitalized(each.change)} {_verdict(plan, each)}." for each in named]
    sentences += not_chosen(plan) if alternatives else []
    if plan.search and any(_is_much_faster(plan, each) and each.plan.estimate.safe for each in named):
        sentences.append("That faster plan was outside the search, for example because an option was fixed.")
    return sentences


def not_chosen(plan: Plan) -> list[str]:
    """Say what a searched plan would gain by the switches that no search chooses."""
    ours_s = plan.estimate.step_time_s
    gains = [
        f"{typed(options)} ({wording.change(other.estimate.step_time_s, ours_s)})"
        for options, other in (trade_offs(plan) if plan.search else [])
        if other.estimate.step_time_s * (1 + plan.job.tolerance + _NOTICEABLE) < ours_s
    ]
    return [f"Faster, but never chosen for you, since it changes what is learned: {'; '.join(gains)}."] if gains else []


def _is_faster(plan: Plan, alternative: Alternative) -> bool:
    return alternative.plan.estimate.step_time_s < plan.estimate.step_time_s * (1 - _NOTICEABLE)


def _is_much_faster(plan: Plan, alternative: Alternative) -> bool:
    return alternative.plan.estimate.step_time_s * (1 + plan.job.tolerance + _NOTICEABLE) < plan.estimate.step_time_s


def _rank(plan: Plan, alternative: Alternative) -> tuple[int, float]:
    """Order the alternatives by what an engineer would ask about first."""
    ours, theirs = plan.estimate, alternative.plan.estimate
    if not ours.safe:
        return (0, theirs.step_time_s) if theirs.safe else (1, theirs.peak_memory_gib)
    faster = _is_faster(plan, alternative)
    interests = [faster and theirs.safe, alternative.setting == "tp", faster, alternative.setting in ROLES, True]
    return interests.index(True), theirs.step_time_s


def _shortfall(plan: Plan) -> str:
    estimate = plan.estimate
    if estimate.peak_memory_gib <= estimate.memory_limit_gib:
        return f"It is {wording.gib(estimate.host_memory_gib - estimate.host_memory_limit_gib)} over the host's memory."
    kind, size_gib = max(estimate.memory_by_kind_gib.items(), key=lambda item: item[1])
    excess = wording.gib(estimate.peak_memory_gib - estimate.memory_limit_gib)
    return f"It is {excess} over a device's memory. The largest part is {wording.KINDS[kind]}: {wording.gib(size_gib)}."


def bottleneck(plan: Plan) -> str:
    estimate = plan.estimate
    shares = {cause: time_s / estimate.step_time_s for cause, time_s in estimate.time_by_cause_s.items()}
    compute = shares.pop("compute")
    cause = max(shares, key=lambda cause: shares[cause])
    loss = f"{wording.CAUSES[cause]} ({wording.share(shares[cause])})"
    if cause in _TRAFFIC and plan.degree(_TRAFFIC[cause]) > 1:
        loss += f", which runs {reach(plan, _TRAFFIC[cause])}"
    elif cause == "bubble":
        loss += f", with {wording.counted(plan.micro_batches, 'micro-batch')} for {plan.layout.pp} stages"
    if shares[cause] > compute:
        return f"The bottleneck is {loss}. Compute is only {wording.share(compute)} of the step."
    largest = f" The largest loss is {loss}." if shares[cause] >= _NOTICEABLE else ""
    return f"Compute is {wording.share(compute)} of the step.{largest}"


def _verdict(plan: Plan, alternative: Alternative) -> str:
    """Give the rest of a sentence that starts with the change."""
    ours, theirs = plan.estimate, alternative.plan.estimate
    ratio = theirs.step_time_s / ours.step_time_s
    change, memory = wording.change(theirs.step_time_s, ours.step_time_s), wording.gib(theirs.peak_memory_gib)
    if not ours.fits and not theirs.fits:
        return f"still needs {_need(theirs)}"
    if not ours.safe and theirs.fits:
        return f"{'is safe' if theirs.safe else 'is tight'}, in {memory}: {change} a step"
    if not theirs.fits:
        verdict = f"would be faster ({change}), but" if ratio < 1 - _NOTICEABLE else "does not fit: it"
        return f"{verdict} needs {_need(theirs)}"
    if not theirs.safe and ratio < 1 + _NOTICEABLE:
        verdict = f"would be faster ({change})" if ratio < 1 - _NOTICEABLE else "is about as fast"
        return f"{verdict}, but is tight, in {memory}"
    if abs(ratio - 1) < _NOTICEABLE:
        return f"is about as fast, in {memory}"
    if ratio < 1:
        return f"is faster, and fits in {memory}: {change} a step"
    cause, added_s = main_difference(plan, alternative.plan)
    role = alternative.setting
    crosses = _TRAFFIC.get(cause) == role and reach(alternative.plan, role) == ACROSS_NODES != reach(plan, role)
    added = f"adds {wording.seconds(added_s)} of {wording.CAUSES[cause]}"
    rest_s = theirs.step_time_s - ours.step_time_s - added_s
    if abs(rest_s) > _MINOR * added_s:  # left unsaid, the seconds would not agree with the percentage
        added += f", and {'saves ' if rest_s < 0 else ''}{wording.seconds(abs(rest_s))} elsewhere"
    return f"{'crosses nodes and ' if crosses else ''}{added}: {change} a step"


def _need(estimate: Estimate) -> str:
    """Say how much a plan that does not fit needs. If rounded, a small excess would read as the limit itself."""
    memory = wording.gib(estimate.peak_memory_gib)
    if memory != wording.gib(estimate.memory_limit_gib):
        return memory
    return f"{wording.gib(estimate.peak_memory_gib - estimate.memory_limit_gib)} more than a device has"


def main_difference(plan: Plan, other: Plan) -> tuple[str, float]:
    """Find the cause that does most to make `other` slower or faster, and the time that it adds."""
    ours, theirs = plan.estimate, other.estimate
    added = [(cause, time_s - ours.time_by_cause_s[cause]) for cause, time_s in theirs.time_by_cause_s.items()]
    return (max if theirs.step_time_s >= ours.step_time_s else min)(added, key=lambda pair: pair[1])
