"""One step as spans of time on each stage, for the page and the trace."""

from typing import NamedTuple

from costmodel.pipeline import events, simulate
from planner.plans.plan import Plan
from planner.program.schedules import SCHEDULES

PHASES = ("forward", "backward", "weight gradient")
CLOSING = "reduce and update"


class Span(NamedTuple):
    stage: int
    phase: str
    start_s: float
    end_s: float
    chunk: int | None = None
    micro_batch: int | None = None


class Timeline(NamedTuple):
    """`micro_batches` is fewer than the plan's if the steady middle of the step was left out."""

    spans: list[Span]
    micro_batches: int
    end_s: float


def timeline(plan: Plan, spans_a_stage: int) -> Timeline:
    """Lay out a step in at most about this many spans a stage, but enough for the pipeline to fill."""
    stages, costs = plan.layout.pp, plan.estimate.simulation.chunks
    overlap = plan.engine.transfer_overlap(plan.schedule)
    schedule = SCHEDULES[plan.schedule].table
    count = min(plan.micro_batches, stages * max(2, spans_a_stage // (2 * len(costs))))
    spans = [
        Span(
            plan.placement.stage_of[action.chunk],
            PHASES[action.phase],
            start_s,
            end_s,
            action.chunk,
            action.micro_batch,
        )
        for action, start_s, end_s in events(schedule, stages, count, costs, overlap)
    ]
    # What the step takes beyond its last backward pass.
    outcomes = simulate(schedule, stages, plan.micro_batches, costs, overlap)
    closing_s = max(0.0, plan.estimate.step_time_s - max(outcome.finish_s for outcome in outcomes))
    last_s = max(span.end_s for span in spans)
    spans += [Span(stage, CLOSING, last_s, last_s + closing_s) for stage in range(stages)]
    return Timeline(spans, count, last_s + closing_s)
