"""A report as one screen."""

from rich.console import Group

from planner.report import wording
from planner.report.cluster_summary import cluster_line
from planner.report.figures import Report
from planner.report.tables import facts
from planner.validation.validator import Validation


def plan_screen(report: Report) -> Group:
    plan, estimate = report.plan, report.plan.estimate
    lines = {
        "Model": f"{plan.graph.name} on {cluster_line(plan.cluster)}",
        "Job": wording.batch(plan.job.global_batch, plan.job.seq_len),
        "Defaults": ", ".join(f"{key} {getattr(plan.job, key)}" for key in plan.job.defaulted),
        "Layout": str(plan.layout),
        "Predicted": f"{wording.seconds(estimate.step_time_s)} a step, {wording.number(estimate.tokens_per_s)} "
        f"tokens/s, {wording.share(estimate.mfu)} MFU",
        "Memory": f"{wording.gib(estimate.peak_memory_gib)} of {wording.gib(estimate.memory_limit_gib)}"
        + ": does not fit" * (not estimate.fits),
    }
    return Group(facts(lines), *([validation_screen(report.validation)] if report.validation else []))


def validation_screen(validation: Validation) -> Group:
    verdict = {True: "passed", False: "FAILED", None: "could not run"}[validation.passed]
    return Group(facts({"Validation": f"{verdict}: {validation.reason}" if validation.reason else verdict}))
