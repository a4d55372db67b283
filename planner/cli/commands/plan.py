from typing import Annotated, Any

import typer

from planner.cli.options import JOB, LAYOUT, SEARCH, Cluster, Json, Model, PlanOutput, with_options
from planner.cli.output import Status, answer, working, wrote


@with_options(JOB | LAYOUT | SEARCH)
def plan(
    model: Model,
    cluster: Cluster,
    options: dict[str, Any],
    no_validate: Annotated[bool, typer.Option("--no-validate", help="Do not prove the plan by running it.")] = False,
    output: PlanOutput = None,
    as_json: Json = False,
) -> None:
    """Search for the fastest plan that fits, and validate it. This is the default command.

    The layout options that are given are held, and the rest is searched.

    \b
    Examples:
      plan-model llama-3-8b --cluster 1x8xH100 --global-batch 128 --seq-len 8k
      plan-model config.json --cluster cluster.yaml --tp 8 -o plan.json
    """
    import planner
    from planner.report.figures import Report
    from planner.report.terminal import plan_screen

    with working("Searching") as progress:
        best = planner.plan(model, cluster, progress=progress, **options)
        if output:
            best.save(output)
            wrote(output)
        progress("Validating")
        report = Report(best, None if no_validate else planner.validate(best))
    answer(as_json, report.to_dict(), plan_screen(report))
    if report.validation and report.validation.passed is False:
        raise typer.Exit(Status.FAILED)
