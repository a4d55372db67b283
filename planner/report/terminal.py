"""A report as one screen."""

from collections.abc import Mapping

from rich import table
from rich.columns import Columns
from rich.console import Group, RenderableType
from rich.text import Text

from planner.printable import printable
from planner.report import sections, wording
from planner.report.figures import Report
from planner.report.tables import facts

_BAR_WIDTH = 12
_SAFETY_STYLES = {"safe": "green", "tight": "bold yellow", "too large": "bold red"}


def _line(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def plan_screen(report: Report) -> Group:
    plan, estimate = report.plan, report.plan.estimate
    answer = table.Table.grid(padding=(0, 0, 0, 2), pad_edge=True)
    answer.add_row(_line(str(plan.layout), "bold cyan"))
    answer.add_row(Text.assemble("Predicted: ", (sections.speed_line(plan), "bold")))
    answer.add_row(_line(wording.capitalized(sections.memory_line(plan)), _SAFETY_STYLES[sections.safety(plan)]))
    if report.advice:
        answer.add_row(_line(report.advice))
    if training := sections.training_line(report):
        answer.add_row(_line(training))
    where = f" (stage {report.fullest_stage.stage})" if plan.layout.pp > 1 else ""
    time = {wording.CAUSES[cause]: (wording.seconds(s), s) for cause, s in sections.causes(plan).items()}
    memory = {wording.KINDS[kind]: (wording.gib(size), size) for kind, size in estimate.memory_by_kind_gib.items()}
    bars = _bars("Time of a step", time, "cyan"), _bars(f"Memory of a device{where}", memory, "magenta")
    job = sections.job_line(plan), sections.defaults_line(plan)
    paragraphs: list[list[RenderableType]] = [
        [_line(sections.title(plan), "bold"), *(_line(text) for text in job if text)],
        [answer],
        [Columns(bars, padding=(0, 4))],
        [Text("Why", "bold"), *(_line(sentence) for sentence in report.why)],
    ]
    if fastest := sections.fastest_line(report):
        paragraphs.insert(2, [_line(fastest)])
    if gain := sections.gain_line(report):
        differences = sections.standard_table(report)
        paragraphs.append([_line(gain), differences] if differences.rows else [_line(gain)])
    if plan.runners_up:
        paragraphs.append([sections.runners_up_table(plan)])
    paragraphs.append([facts(sections.evidence(report))])
    # A line that is to be pasted must not be wrapped.
    lines = [Text(f"  {printable(line)}", "bold", no_wrap=True, overflow="ignore") for line in report.launch.lines]
    paragraphs.append([Text("Launch", "bold"), _line(report.launch.sentence), *lines])
    return Group(*[part for paragraph in paragraphs for part in ("", *paragraph)][1:])


def _bars(title: str, parts: Mapping[str, tuple[str, float]], colour: str) -> table.Table:
    """Draw a bar for each label of `parts`, which has each figure as text and as a number."""
    grid = table.Table("", "", "", "", box=None, show_header=False, pad_edge=False, padding=(0, 0, 0, 1))
    grid.title, grid.title_justify = Text(title, "bold"), "left"
    grid.columns[1].justify = grid.columns[2].justify = "right"
    whole = sum(value for _, value in parts.values())
    for label, (text, value) in parts.items():
        bar = "■" * round(_BAR_WIDTH * value / whole)
        grid.add_row(label, text, f"{value / whole:.0%}", Text(bar, colour))
    return grid
