"""A review as one screen."""

from collections.abc import Iterable, Mapping
from typing import Any

from rich import table
from rich.console import Group, RenderableType
from rich.text import Text

from planner.plans.plan import Plan
from planner.printable import printable
from planner.program.switches import SWITCHES, spelt
from planner.report import sections, wording
from planner.report.why import bottleneck
from planner.reviewing.review import Review
from planner.trainers import engine_named

_NOTICEABLE = 0.01
_LONGEST_EDIT = 600  # beyond it, an export is less work


def _line(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def _indented(rows: Iterable[Iterable[str]], styles: tuple[str, ...] = ()) -> table.Table:
    grid = table.Table.grid(padding=(0, 0, 0, 2), pad_edge=True)
    for row in rows:
        cells = [_line(cell, style) for cell, style in zip(row, (*styles, "", "", ""))]
        while len(grid.columns) < len(cells):
            grid.add_column(overflow="fold")
        grid.add_row(*cells)
    return grid


def _section(heading: str, lines: Iterable[str]) -> list[RenderableType]:
    rows = [[line] for line in lines if line]
    return [_line(heading, "bold"), _indented(rows)] if rows else []


def review_screen(review: Review) -> Group:
    asked = " ".join(review.missing)  # a cause that a question gives is not listed again
    unread = [["-", f"{text}."] for text in review.unread if text.partition(": ")[2] not in asked or ": " not in text]
    paragraphs: list[list[RenderableType]] = [
        *_keys(review),
        [_line("Not known, or not modelled", "bold"), _indented(unread)] if unread else [],
        _section(f"Predicted for {sections.title(review.plan)}", _prediction(review.plan)) if review.plan else [],
        _section("Measured", _measured(review)),
        _section("For a prediction", review.missing),
    ]
    if review.plan:
        paragraphs += [_changes(review, review.plan), _best(review, review.plan)]
    parts: list[RenderableType] = [part for paragraph in paragraphs if paragraph for part in ("", *paragraph)]
    return Group(*parts[1:])


def _keys(review: Review) -> list[list[RenderableType]]:
    """Switches that are simply off are left out, so that what matters can be seen."""
    account = review.account

    def rows(keys: Mapping[str, Any]) -> list[tuple[str, str, str]]:
        return [
            (key, _value(value), account.sources.get(key, ""))
            for key, value in keys.items()
            if key != "engine" and (key not in SWITCHES or _is_telling(key, value, account.read["engine"]))
        ]

    read, assumed = rows(account.read), rows(account.assumed)
    read[:0] = [("model", account.model, account.sources.get("model", ""))] if account.model else []
    heading = f"Read from {', '.join(account.paths)}, as a job of {account.read['engine']}"
    return [
        [_line(title, "bold"), _indented(own, ("", "cyan", "dim"))]
        for title, own in ((heading, read), ("Assumed", assumed))
        if own
    ]


def _is_telling(key: str, value: Any, engine: str) -> bool:
    is_usual = (value or None) == (SWITCHES[key].default or None) == (engine_named(engine).default(key) or None)
    return key in ("precision", "micro_batch", "zero", "recompute") or not is_usual


def _value(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name} {spelt(on)}" for name, on in value.items())
    return ",".join(map(str, value)) or "none" if isinstance(value, tuple) else spelt(value)


def _prediction(plan: Plan) -> list[str]:
    step_range = sections.error_range(plan, plan.estimate.step_time_s, wording.seconds)
    return [
        str(plan.layout),
        f"{sections.speed_line(plan)}. {bottleneck(plan)}",
        f"{wording.capitalized(sections.memory_line(plan))}.",
        " ".join([f"The error range is {step_range} a step.", *plan.estimate.caveats]),
    ]


def _measured(review: Review) -> list[str]:
    measured, plan = review.measured, review.plan
    if not measured:
        return review.findings
    lines = ["It ran out of memory."] if measured.status == "oom" else []
    if measured.step_time_s:
        against = f", against a predicted {wording.seconds(plan.estimate.step_time_s)}" if plan else ""
        basis = f" (the median of {measured.steps:,} readings)" if measured.steps > 1 else ""
        lines.append(f"A step took {wording.seconds(measured.step_time_s)}{basis}{against}.")

    lines += review.findings
    if measured.memory_gib and measured.status != "oom":
        own = plan and (
            plan.estimate.allocated_gib if measured.memory_kind == "allocated" else plan.estimate.peak_memory_gib
        )
        against = f", against a predicted {wording.gib(own)}" if own else ""
        lines.append(f"At most {wording.gib(measured.memory_gib)} was {measured.memory_kind}{against}.")
    return lines


def _effect(other: Plan, plan: Plan) -> str:
    ratio = plan.estimate.step_time_s / other.estimate.step_time_s
    factor, (more, times) = max(ratio, 1 / ratio), ("faster", "as fast") if ratio > 1 else ("slower", "as slow")
    speed = f"{factor:.1f} times {times}" if factor >= 2 else f"{factor - 1:.0%} {more}"
    speed = speed if factor - 1 >= _NOTICEABLE else "as fast"
    step, memory = wording.seconds(other.estimate.step_time_s), wording.gib(other.estimate.peak_memory_gib)
    return f"{speed}, at {step} a step and {memory}"


def _changes(review: Review, plan: Plan) -> list[RenderableType]:
    heading = "Changes that gain most" if review.is_safe else "Changes that make it safe, the cheapest first"
    if not review.changes:
        none = "No single edit gains as much as 1%." if review.is_safe else "No edits were found that make it safe."
        return _section(heading.partition(",")[0], [none if plan.job.engine == review.read["engine"] else ""])
    rows = [
        (f"{number}.", f"{wording.capitalized(change.edit)}: {_effect(change.plan, plan)}.")
        for number, change in enumerate(review.changes, 1)
    ]
    note = [("", "Each is priced by itself, so their effects do not add up.")] if len(rows) > 1 else []
    return [_line(heading, "bold"), _indented([*rows, *note])]


def _best(review: Review, plan: Plan) -> list[RenderableType]:
    heading = f"The best plan for {review.read['engine']} on {wording.counted(plan.cluster.devices, 'GPU')}"
    if not (best := review.best):
        return _section(heading, review.why_no_best.splitlines())
    gain = plan.estimate.step_time_s / best.estimate.step_time_s - 1
    if review.is_safe and gain <= max(plan.job.tolerance, _NOTICEABLE):
        return _section(heading, ["The search found none that is noticeably faster than yours."])
    stopped = "The search stopped early, so a faster plan may exist." if best.search and best.search.was_stopped else ""
    lines = [str(best.layout), f"It is {_effect(best, plan)}.", stopped]
    lines += [] if best.estimate.safe else [f"{wording.capitalized(sections.memory_line(best))}."]
    export = f"add --best best.json, and run: plan-model export best.json --to {best.job.engine} -o PATH"
    edits = review.towards_best
    if not edits or len(edits.edit) > _LONGEST_EDIT:
        return _section(heading, [*lines, f"For its settings, {export}"])
    if _effect(edits.plan, plan) == _effect(best, plan):
        return _section(heading, [*lines, f"To get there, {edits.edit}."])
    return _section(heading, [*lines, f"To come close, {edits.edit}. That is {_effect(edits.plan, plan)}."])
