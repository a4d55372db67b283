from typing import Annotated, Any

import typer

from planner.cli import options as shared
from planner.cli.output import Status, working, wrote


@shared.with_options(shared.JOB | shared.LAYOUT | shared.SEARCH)
def plan(
    model: shared.Model,
    cluster: shared.Cluster,
    options: dict[str, Any],
    no_validate: Annotated[bool, typer.Option("--no-validate", help="Skip the plan's validation.")] = False,
    output: shared.PlanOutput = None,
    reports: shared.Reports = None,
    tokens: shared.Tokens = None,
    price: shared.Price = None,
    as_json: shared.Json = False,
) -> None:
    """Find and validate the plan to launch (the default).

    It is the simplest safe plan that is nearly the fastest. Options that you give stay fixed, and the rest is searched.

    \b
    Examples:
      plan-model llama-3-8b --cluster 1x8xH100 --global-batch 128 --seq-len 8k
      plan-model config.json --cluster cluster.yaml --tp 8 -o plan.json
      plan-model llama-3-70b --cluster 32x8xH100 --tokens 1T --price 2.50 --report plan.html
    """
    import planner
    from planner.cli.reporting import check_files, check_plan_file, deliver
    from planner.report.budget import read_budget
    from planner.report.figures import Report

    budget = read_budget(tokens, price)
    check_files(reports or (), model, cluster, options.get("job"), output)
    check_plan_file(output)
    with working("Searching") as progress:
        best = planner.plan(model, cluster, progress=progress, **options)
        if output:
            best.save(output)
            wrote(output)
        progress("Validating")
        validation = None if no_validate else planner.validate(best)
    deliver(Report(best, validation, budget, output), reports or (), as_json)
    if validation and validation.passed is False:
        raise typer.Exit(Status.FAILED)
