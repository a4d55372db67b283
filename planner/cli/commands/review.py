from typing import Annotated, Any

import typer

from planner.cli import options as shared
from planner.cli.output import answer, complain, working, wrote

_FILES_HELP = "Launch scripts, pasted commands, trainers' settings and logs, all of one job."
_MODEL_HELP = "The model, if the files do not describe it: a preset, a config.json, its folder or a hub id."
_SET_HELP = "A variable that the script is started with, or an argument: NNODES=4, 1=fp8. May be repeated."


@shared.with_options(shared.JOB | shared.LAYOUT | shared.TIME_LIMIT)
def review(
    files: Annotated[list[str], typer.Argument(metavar="FILE", help=_FILES_HELP)],
    options: dict[str, Any],
    cluster: Annotated[str | None, typer.Option("--cluster", metavar="CLUSTER", help=shared.CLUSTER_HELP)] = None,
    model: Annotated[str | None, typer.Option("--model", metavar="MODEL", help=_MODEL_HELP)] = None,
    variables: Annotated[list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help=_SET_HELP)] = None,
    output: Annotated[
        str | None, typer.Option("--output", "-o", metavar="FILE", help="Save the job that was read, as a job file.")
    ] = None,
    best: Annotated[str | None, typer.Option("--best", metavar="FILE", help="Save the best plan as JSON.")] = None,
    as_json: shared.Json = False,
) -> None:
    """Read a job that you already have, and say what to change.

    It shows what it read, the prediction beside what a log measured, and the edits that gain most or make the job fit.
    No script is run. The options of a job override what the files say.

    \b
    Examples:
      plan-model review train.sh slurm-123.out --cluster 8x8xH100
      plan-model review sft.yaml ds_config.json --cluster 8xA100 --model qwen3-8b
    """
    import planner
    from cluster_specs.inputs.errors import InputError, quoted
    from cluster_specs.inputs.files import check_writable
    from planner.cli.reporting import check_files, check_plan_file
    from planner.reviewing.screen import review_screen

    for file in files:
        check_files((), file, output, best)
    check_files((), model, cluster, options.get("job"), output, best)
    check_plan_file(best)
    if output:
        check_writable(output)
    if faulty := [text for text in variables or () if "=" not in text]:
        raise InputError(f"--set: {quoted(faulty[0])} is not NAME=VALUE. Write it like NNODES=4.")
    values = {name.lstrip("$"): value for name, _, value in (text.partition("=") for text in variables or ())}
    with working("Reading the files") as progress:
        result = planner.review(files, model, cluster, variables=values, progress=progress, **options)
    answer(as_json, result.to_dict(), review_screen(result))
    if output:
        result.save(output)
        wrote(output)
    if best and result.best:
        result.best.save(best)
        wrote(best)
    elif best:
        complain("warning", f"{best} is not written, since no plan was found.")
