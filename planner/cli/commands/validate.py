from typing import Annotated

import typer

from planner.cli.options import Json, PlanPath
from planner.cli.output import Status, answer, working


def validate(
    plan: PlanPath,
    steps: Annotated[int, typer.Option(min=1, metavar="N", help="Optimizer steps to train.")] = 2,
    full_size: Annotated[bool, typer.Option("--full-size", help="Train the real model, not a miniature.")] = False,
    as_json: Json = False,
) -> None:
    """Prove that a saved plan trains as the unsharded model does.

    The full-size program is verified, and a miniature of it is trained on virtual devices.

    \b
    Example:
      plan-model validate plan.json --steps 3
    """
    import planner
    from planner.report.validation_summary import validation_screen

    with working("Validating"):
        validation = planner.validate(planner.Plan.load(plan), steps, full_size)
    answer(as_json, validation.to_dict(), validation_screen(validation))
    if not validation.passed:
        raise typer.Exit(Status.FAILED)
