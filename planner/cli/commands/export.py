from pathlib import Path
from typing import Annotated

import typer

from planner.cli.options import Json, PlanPath
from planner.cli.output import answer, complain, working, wrote
from planner.trainers import EXPORTS

_TARGETS = "; ".join(f"{name}, for {what}" for name, what in EXPORTS.items()) + "; or onnx, for a model of each stage."


def export(
    plan: PlanPath,
    target: Annotated[str, typer.Option("--to", metavar="TARGET", help=_TARGETS)],
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="PATH", help="A file, or for transformers and onnx a folder.")
    ],
    as_json: Json = False,
    release: Annotated[
        str | None,
        typer.Option(metavar="VERSION", help="An older release of the trainer, such as 0.2.2 of torchtitan."),
    ] = None,
    slurm: Annotated[bool, typer.Option("--slurm", help="Also write a Slurm batch script beside PATH.")] = False,
) -> None:
    """Write a saved plan as a trainer's settings, with its launch line.

    \b
    Example:
      plan-model llama-3-70b --cluster 8x8xH100 --engine megatron -o plan.json
      plan-model export plan.json --to megatron -o train.sh --slurm
    """
    import planner
    from planner.cli.reporting import check_files
    from planner.printable import printable
    from planner.trainers.slurm import script_path

    check_files((), plan, output, str(script_path(Path(output))) if slurm else None)
    with working("Exporting"):
        result = planner.export(planner.Plan.load(plan), target, output, release=release, slurm=slurm)
    for file in result.files:
        wrote(file)
    for note in result.notes:
        complain("note", note)
    if as_json:
        answer(True, {**result._asdict(), "files": [str(file) for file in result.files]}, "")
    elif result.launch:
        print(printable(result.launch))  # on one line however long, so that it can be pasted
