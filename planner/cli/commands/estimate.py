from typing import Any

from planner.cli.options import JOB, LAYOUT, Cluster, Json, Model, PlanOutput, with_options
from planner.cli.output import answer, working, wrote


@with_options(JOB | LAYOUT)
def estimate(
    model: Model, cluster: Cluster, options: dict[str, Any], output: PlanOutput = None, as_json: Json = False
) -> None:
    """Predict the time and memory of one standard layout, without searching.

    Left out, dp takes the remaining devices, etp is tp, the schedule is 1F1B, and the rest is 1 or off.

    \b
    Example:
      plan-model estimate llama-3-70b --cluster 8x8xH100 --tp 4 --pp 4 --zero 1
    """
    import planner
    from planner.report.figures import Report
    from planner.report.terminal import plan_screen

    with working("Estimating"):
        report = Report(planner.estimate(model, cluster, **options))
        data = report.to_dict()
        if output:
            report.plan.save(output)
            wrote(output)
    answer(as_json, data, plan_screen(report))
