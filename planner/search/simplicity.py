"""How simple a plan is. Among plans whose times lie within the error of the prediction, the simplest wins."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from planner.graph.caching import cached_on_owner
from planner.plans.exporting import export_options, usable_export
from planner.plans.plan import Plan
from planner.program.job import Job
from planner.program.parallelism import departures_from_flags, recomputed_layers
from planner.trainers import python_lines

_COUNTED_FLAGS = ("zero", "recompute", "schedule")


class Complexity(NamedTuple):
    """The fields are in the order of their weight. Replicas do not count as a kind of parallelism."""

    needs_own_runtime: bool
    has_pipeline: bool
    kinds_of_parallelism: int
    switches: int


def least_complexity(flags: Mapping[str, Any], job: Job) -> Complexity:
    """Return the complexity of the standard plan with these flags, if some trainer can run it."""
    kinds = [key for key in ("tp", "pp", "cp", "ep") if flags[key] > 1]
    if flags["etp"] > flags["tp"]:
        kinds.append("etp")
    switches = [key for key in _COUNTED_FLAGS if flags[key] != job.trainer.default(key)]
    if flags["cp"] > 1 and flags["context_style"] not in job.trainer.context_styles[:1]:
        switches.append("context_style")
    if flags["zero_group"]:
        switches.append("zero_group")
    return Complexity(False, flags["pp"] > 1, len(kinds), len(switches) + _changed_switches(job))


def _changed_switches(job: Job) -> int:
    """Each thing that is offloaded counts by itself."""
    return len(job.changed_switches()) + max(0, len(job.value("offload")) - 1)


@cached_on_owner
def has_trainer(plan: Plan) -> bool:
    """Tell, without pricing the plan, whether some trainer has all that it needs."""
    return bool(python_lines(plan)) or any(option.command for option in export_options(plan))


def unpriced_complexity(plan: Plan) -> Complexity:
    """Return the complexity that the plan has if it is safe on the trainers that take it."""
    counts = recomputed_layers(plan)
    recomputed, layers = sum(again for again, _ in counts), sum(count for _, count in counts)
    modes = [chunk.recompute for chunk in plan.chunks if chunk.recompute != "none"]
    flags = {"recompute": modes[0] if recomputed else "none", "context_style": plan.chunks[0].sharding.context_style}
    least = least_complexity(plan.layout.to_dict() | flags, plan.job)
    switches = least.switches + len(departures_from_flags(plan)) + (1 if 0 < recomputed < layers else 0)
    return least._replace(needs_own_runtime=not has_trainer(plan), switches=switches)


@cached_on_owner
def complexity(plan: Plan) -> Complexity:
    return unpriced_complexity(plan)._replace(needs_own_runtime=not (python_lines(plan) or usable_export(plan)))
