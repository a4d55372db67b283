"""What `score` shows on a terminal."""

from collections.abc import Sequence

from rich.console import Group, RenderableType

from planner.accuracy.scoring import Errors, Scored
from planner.report.tables import Table, facts
from planner.report.wording import counted, gib, seconds

_MOST_ROWS = 40  # of a table with measurements; one without them is shown whole


def score_screen(rows: Sequence[Scored], errors: Errors) -> Group:
    priced = [row for row in rows if row.prediction]
    parts: list[RenderableType] = []
    if priced and (len(priced) <= _MOST_ROWS or not errors.sources):
        parts += [_predictions(priced), ""]
    if errors.sources:
        parts += [_sources(errors), ""]
    figures = {
        "Time error": (errors.time_error, "mean within each source, then over sources"),
        "Memory error": (errors.memory_error, "of allocated memory, likewise"),
        "Regret": (errors.regret, "how much slower a sweep's predicted best was than its true best"),
        "False fits": (errors.false_fits, "of the runs that ran out of memory"),
        "False OOMs": (errors.false_ooms, "of the runs that finished"),
    }
    lines = {"Priced": f"{len(priced):,} of {counted(len(rows), 'run')}"}
    lines |= {name: f"{value:.1%} ({meaning})" for name, (value, meaning) in figures.items() if value is not None}
    if errors.oom_picks is not None:
        lines["OOM picks"] = f"{errors.oom_picks} (sweeps whose predicted best ran out of memory)"
    return Group(*parts, facts(lines))


def _predictions(rows: Sequence[Scored]) -> Table:
    cells = [
        (
            name,
            seconds(found.step_time_s),
            _percent(found.time_error, "+"),
            gib(found.allocated_gib),
            _percent(found.memory_error, "+"),
            gib(found.peak_memory_gib),
            "yes" if found.fits else "no",
        )
        for name, found, _ in rows
        if found
    ]
    return Table(("Run", "Step", "Error", "Allocated", "Error", "Needed", "Fits"), cells)


def _sources(errors: Errors) -> Table:
    cells = [
        (name or "(none)", str(runs), _percent(time), _percent(bias, "+"), _percent(memory))
        for name, (runs, time, bias, memory) in errors.sources.items()
    ]
    return Table(("Source", "Timed runs", "Time error", "Bias", "Memory error"), cells)


def _percent(fraction: float | None, sign: str = "") -> str:
    return "" if fraction is None else f"{fraction:{sign}.1%}"
