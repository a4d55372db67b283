"""What to say when the search finds nothing: why, and by how much it falls short."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from cluster_specs.inputs.errors import InputError
from planner.ops.analysis import has_sequence
from planner.plans.checks import why_unsupported
from planner.plans.plan import Plan
from planner.plans.standard import standard_plan
from planner.search.findings import room
from planner.search.guesses import smallest_batches
from planner.search.held import DEGREES, unassigned_devices
from planner.search.ranking import rank
from planner.search.space import Space, divisors
from planner.search.table.cost_table import CostTable

_LEANEST_TRIED, _LEANEST_LOOKED_AT = 8, 200


def explain_shortfall(space: Space, plan: Plan | None, refusals: Sequence[str]) -> str:
    """Describe how the leanest plan falls short. If memory was no obstacle, raise what is wrong with the request."""
    if plan is None or plan.estimate.fits:
        raise InputError(_why_impossible(space, refusals))
    return f"{space.graph.name} does not fit on {space.cluster.name}. {_how_far_over(plan)}"


def explain_haste(space: Space, plan: Plan | None) -> str:
    """Say what is known when the time limit comes before any plan that fits."""
    sentences = [f"The time limit came before any layout was found that fits on {space.cluster.name}."]
    if plan:
        sentences.append(_how_far_over(plan))
    return f"{' '.join(sentences)}\nRun it without --time-limit, to search the rest and for a change that would fit."


def _how_far_over(plan: Plan) -> str:
    estimate = plan.estimate
    needed, limit = estimate.peak_memory_gib, estimate.memory_limit_gib
    if needed <= limit:
        return (
            f"The leanest layout found ({plan.layout}) fits the devices, but needs {estimate.host_memory_gib:,.1f} GiB "
            f"of a node's host memory, of which there are {estimate.host_memory_limit_gib:,.1f} GiB."
        )
    kinds = sorted(estimate.memory_by_kind_gib.items(), key=lambda pair: -pair[1])
    return (
        f"The leanest layout found ({plan.layout}) needs {needed:,.1f} GiB a device, {needed - limit:,.1f} GiB "
        f"more than the {limit:,.1f} GiB there are: {', '.join(f'{kind} {gib:,.1f}' for kind, gib in kinds)}."
    )


def leanest_plan(space: Space, on_refusal: Callable[[np.void], None], tick: Callable[[], None]) -> Plan | None:
    """Find the standard plan that needs the least memory. `on_refusal` gets each candidate that has no plan."""
    lean = replace(space, given=space.given.model_copy(update={"recompute": space.recompute_modes[-1]}))
    table = CostTable(lean, smallest_batches(lean.meshes()), tick)
    ranked = rank(table, np.arange(len(table.rows)), must_fit=False)
    plans: list[Plan] = []
    for position in np.argsort(ranked.excess_nbytes, kind="stable")[:_LEANEST_LOOKED_AT]:
        tick()
        try:
            plans.append(lean.plan(ranked.rows[position]))
        except InputError:
            on_refusal(ranked.rows[position])
        if len(plans) == _LEANEST_TRIED:
            break

    def room_of(plan: Plan) -> float:
        tick()
        return room(plan)

    return max(plans, key=room_of, default=None)


def _why_impossible(space: Space, refusals: Sequence[str]) -> str:
    graph, given, devices, batch = space.graph, space.given, space.cluster.devices, space.job.global_batch
    if refusals:
        return Counter(refusals).most_common(1)[0][0]
    if given.pins and len(space.meshes()):
        pins = ", ".join(f"{name}={layout}" for name, layout in given.pins.items())
        return f"no layout that {space.engine.name} can run satisfies the pins {pins}."
    rounded = replace(space, job=replace(space.job, global_batch=-(-batch // devices) * devices))
    if not (given.dp or given.micro_batch or len(space.meshes())) and len(rounded.meshes()):
        return (
            f"global_batch: no layout of {graph.name} that {space.engine.name} can run on {devices} devices divides a "
            f"batch of {batch}. Use a multiple of {devices}, such as {rounded.job.global_batch}."
        )
    return _why_usual_layouts_fail(space) or (
        f"no layout of {devices} devices agrees with the batch and the layout flags given."
    )


def _why_usual_layouts_fail(space: Space) -> str | None:
    """What stands in the way of the usual layout with these flags is the likeliest cause."""
    given, engine, devices = space.given, space.engine, space.cluster.devices
    needed = space.needed_degrees | ({"pp"} if (given.virtual_stages or 1) > 1 else set())
    least_degree = next((n for n in divisors(unassigned_devices(given, devices) or devices) if n > 1), 1)
    usual = dict.fromkeys(needed, least_degree)
    usual |= {"sequence_parallel": engine.sequence_parallel[-1] and has_sequence(space.graph)}
    usual |= {"zero": engine.zero_stages[0]}
    given = given.model_copy(update={key: value for key, value in usual.items() if getattr(given, key) is None})

    def obstacle(**degrees: int) -> str | None:
        try:
            request = given.model_copy(update=degrees)
            reason = why_unsupported(standard_plan(space.graph, space.cluster, space.job, request, space.bounds))
        except InputError as error:
            return str(error)
        return reason and f"{reason}."

    rest, free = unassigned_devices(given, devices), [key for key in DEGREES if getattr(given, key) is None]
    if given.dp and devices % given.dp:
        return f"dp: {given.dp} must divide the cluster's {devices} devices."
    if not given.dp or rest < 2 or not free:
        return obstacle()
    reasons = [f"With {key} {rest}: {reason}" for key in free if (reason := obstacle(**{key: rest}))]
    return "\n  ".join([f"dp: {given.dp} leaves {rest} devices to {' or '.join(free)}. Use a larger dp.", *reasons])
