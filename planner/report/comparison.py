"""Two plans side by side."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from planner.plans.plan import Plan
from planner.printable import printable
from planner.report import sections, wording
from planner.report.budget import read_budget
from planner.report.figures import Report
from planner.report.tables import Table, as_text
from planner.report.why import main_difference


@dataclass(frozen=True, repr=False)
class Comparison:
    first: Report
    second: Report
    names: tuple[str, str]

    def to_dict(self) -> dict[str, Any]:
        return _figures(self.first, self.second)

    def __rich__(self) -> Group:
        return _screen(self.first, self.second, self.names)

    def __repr__(self) -> str:
        return as_text(self)


def compare(
    first: Plan,
    second: Plan,
    *,
    names: tuple[str, str] = ("first", "second"),
    tokens: float | str | None = None,
    price: float | str | None = None,
) -> Comparison:
    """Set two plans side by side, cause by cause."""
    budget = read_budget(tokens, price)
    return Comparison(Report(first, budget=budget), Report(second, budget=budget), names)


def _subtracted(first: Mapping[str, float], second: Mapping[str, float]) -> dict[str, float]:
    return {key: second[key] - first[key] for key in first}


def _figures(first: Report, second: Report) -> dict[str, Any]:
    """Differences are the second plan's figure minus the first's."""
    a, b = first.plan.estimate, second.plan.estimate
    return {
        "plans": [first.to_dict(), second.to_dict()],
        "throughput_ratio": b.tokens_per_s / a.tokens_per_s,
        "difference": {
            "step_time_s": b.step_time_s - a.step_time_s,
            "peak_memory_gib": b.peak_memory_gib - a.peak_memory_gib,
            "time_by_cause_s": _subtracted(a.time_by_cause_s, b.time_by_cause_s),
            "memory_by_kind_gib": _subtracted(a.memory_by_kind_gib, b.memory_by_kind_gib),
        },
    }


def _screen(first: Report, second: Report, names: tuple[str, str]) -> Group:
    plans = first.plan, second.plan
    a, b = (plan.estimate for plan in plans)
    unit = " or ".join(dict.fromkeys(map(sections.unit, plans)))
    lines: dict[str, Callable[[Plan], str]] = {
        "Model and cluster": sections.title,
        "Job": sections.job_line,
        "Layout": lambda plan: str(plan.layout),
        "Memory": sections.memory_line,
        "Error range": lambda plan: f"{sections.error_range(plan, plan.estimate.step_time_s, wording.seconds)} a step",
    }
    described = [(label, *map(line, plans)) for label, line in lines.items()]
    described += [tuple(row) for row in sections.differences(*plans, names).rows]
    times = {f"  {wording.CAUSES[c]}": (a.time_by_cause_s[c], b.time_by_cause_s[c]) for c in a.time_by_cause_s}
    sizes = {f"  {wording.KINDS[k]}": (a.memory_by_kind_gib[k], b.memory_by_kind_gib[k]) for k in a.memory_by_kind_gib}
    rows = [
        *_rows({"Step": (a.step_time_s, b.step_time_s)} | times, wording.seconds),
        *_rows({"Memory of a device": (a.peak_memory_gib, b.peak_memory_gib)} | sizes, wording.gib),
        *_rows({f"{wording.capitalized(unit)}/s": (a.tokens_per_s, b.tokens_per_s)}, wording.amount),
        *((*row[:3], row[3].replace("%", " points")) for row in _rows({"MFU": (a.mfu, b.mfu)}, wording.share)),
    ]
    if (x := first.training) and (y := second.training):
        rows += _rows({"Training": (x.days or 0, y.days or 0)}, wording.days)
        costs = {
            "Cost": (x.cost or 0, y.cost or 0),
            f"Cost of 1B {unit}": (x.cost_per_billion_tokens or 0, y.cost_per_billion_tokens or 0),
        }
        rows += _rows(costs, first.budget.money)
    parts: list[RenderableType] = [Table(("", *names), described), "", Table(("Predicted", *names, "Difference"), rows)]
    return Group(*parts, "", Text(printable(_conclusion(*plans, names)), "bold"))


def _rows(pairs: Mapping[str, tuple[float, float]], show: Callable[[float], str]) -> list[tuple[str, ...]]:
    """A row is left out if it is zero in both plans."""
    floor = 1e-9 * max(max(pair) for pair in pairs.values())
    return [
        (label, show(a * (a > floor)), show(b * (b > floor)), wording.signed(b - a, show) if abs(b - a) > floor else "")
        for label, (a, b) in pairs.items()
        if max(a, b) > floor
    ]


def _conclusion(first: Plan, second: Plan, names: tuple[str, str]) -> str:
    ranked = sorted(zip((first, second), names), key=lambda pair: pair[0].estimate.tokens_per_s)
    (slow, _), (fast, name) = ranked
    gain = fast.estimate.tokens_per_s / slow.estimate.tokens_per_s - 1
    text = f"{name} is {wording.share(gain)} faster" if gain < 1 else f"{name} is {gain + 1:.1f} times as fast"
    if sections.unit(first) != sections.unit(second) or first.graph.parameter_count() != second.graph.parameter_count():
        text = "The two plans are of different models, so their speeds do not rank them"
    elif gain < 0.0005:
        text = "The two are equally fast"
    elif (fast.job.global_batch, fast.job.seq_len) == (slow.job.global_batch, slow.job.seq_len):
        cause, saved_s = main_difference(fast, slow)
        text += f", mainly since it spends {wording.seconds(saved_s)} less on {wording.CAUSES[cause]}"
    return f"{text}." + "".join(f" {name} does not fit." for plan, name in ranked if not plan.estimate.fits)
