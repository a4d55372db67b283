"""A predicted step in the Trace Event Format, which ui.perfetto.dev and chrome://tracing open."""

import json
from typing import Any

from planner.report import sections
from planner.report.figures import Report
from planner.report.timeline import Span, timeline

MAX_SPANS = 200_000


def trace(report: Report) -> str:
    plan, stages = report.plan, report.plan.layout.pp
    step = timeline(plan, MAX_SPANS // stages)
    name = f"Predicted: {sections.title(plan)}, {plan.layout}"
    if step.micro_batches < plan.micro_batches:
        name += f" ({step.micro_batches} of {plan.micro_batches} micro-batches)"
    names = [("process_name", 0, name), *(("thread_name", stage, f"stage {stage}") for stage in range(stages))]
    events = [{"ph": "M", "pid": 1, "tid": at + 1, "name": kind, "args": {"name": text}} for kind, at, text in names]
    return json.dumps({"displayTimeUnit": "ms", "traceEvents": [*events, *map(_event, step.spans)]}) + "\n"


def _event(span: Span) -> dict[str, Any]:
    # Both ends are rounded to nanoseconds, as the viewers do: they drop a span that overlaps its neighbour.
    start_ns, end_ns = round(span.start_s * 1e9), round(span.end_s * 1e9)
    return {
        "ph": "X",
        "pid": 1,
        "tid": span.stage + 1,
        "name": span.phase,
        "ts": start_ns / 1000,
        "dur": max(0, end_ns - start_ns - 1) / 1000,
        "args": {} if span.chunk is None else {"chunk": span.chunk, "micro_batch": span.micro_batch},
    }
