"""A report as one HTML page, with no script and nothing to fetch."""

from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined

from planner.report import sections, sweep_summary, wording
from planner.report.figures import Report
from planner.report.page import charts
from planner.report.particulars import particulars
from planner.report.sweep import Sweep
from planner.report.validation_summary import VERDICTS


@cache
def _templates() -> Environment:
    environment = Environment(
        loader=PackageLoader(__name__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {
        "sections": sections,
        "wording": wording,
        "charts": charts,
        "particulars": particulars,
        "verdicts": VERDICTS,
    }
    return environment


def page(report: Report) -> str:
    return _templates().get_template("page.html").render(report=report, plan=report.plan)


def sweep_page(sweep: Sweep) -> str:
    return _templates().get_template("sweep.html").render(sweep=sweep, summary=sweep_summary)


def notebook_card(report: Report) -> str:
    """Show the answer, the time and the memory, as HTML whose styles touch nothing around it."""
    return _templates().get_template("card.html").render(report=report, plan=report.plan)
