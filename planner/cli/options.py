"""The arguments and options that commands share.

Values stay text here: the readers of job files parse them, so a flag takes whatever its key takes, such as `8k`.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping
from functools import wraps
from typing import Annotated, Any

from typer import Argument, Option

from planner.program.switches import ON_OFF, SWITCHES, Kind, Scope, Switch, switches_in
from planner.trainers import TRAINERS

Model = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help="A preset such as llama-3-8b; a Hugging Face config.json, its folder or a hub id; "
        "an .onnx or .pt2 file; or file.py:function.",
    ),
]
PlanPath = Annotated[str, Argument(metavar="PLAN", help="A plan file, written with -o.")]
CLUSTER_HELP = "A YAML file; nodes x devices a node x preset, as in 4x8xH100; or instances, as in 4xp5.48xlarge."
Cluster = Annotated[str, Option("--cluster", metavar="CLUSTER", help=CLUSTER_HELP)]
Json = Annotated[bool, Option("--json", help="Print one JSON object and nothing else.")]
Output = Annotated[str, Option("--output", "-o", metavar="FILE", help="Where to write it.")]
PlanOutput = Annotated[str | None, Option("--output", "-o", metavar="FILE", help="Save the plan as JSON.")]
_FORMATS = "by its ending: .html, .md, .csv, .trace.json or .json. May be repeated."
Reports = Annotated[list[str] | None, Option("--report", metavar="FILE", help=f"Write a report, {_FORMATS}")]
ReportOutputs = Annotated[list[str] | None, Option("--output", "-o", metavar="FILE", help=f"Write it, {_FORMATS}")]
Tokens = Annotated[str | None, Option("--tokens", metavar="N", help="The tokens of the whole run, such as 300B.")]
Price = Annotated[str | None, Option("--price", metavar="P", help="The price of one GPU for one hour, such as 2.50.")]


# Switches of the kinds that are not here can be given only in a job file or in Python.
_METAVARS = {
    Kind.COUNT: "N",
    Kind.COUNTS: "N,...",
    Kind.COUNT_OR_ZERO: "N",
    Kind.RATIO: "RATIO",
    Kind.NAME: "NAME",
    Kind.NAMES: "NAME,...",
    Kind.SECONDS: "SECONDS",
    Kind.SHARE: "SHARE",
    Kind.PINS: "NAME=LAYOUT",
}


def _flag(switch: Switch) -> Any:
    text = switch.describe().replace("`", "")
    if switch.key == "engine":
        text += f". One of {', '.join(TRAINERS)}"
    if switch.values is ON_OFF:
        return Annotated[bool | None, Option(f"{switch.flag}/{switch.negated_flag}", help=f"{text}.")]
    if switch.values is Kind.PINS:
        return Annotated[
            list[str] | None, Option("--pin", metavar=_METAVARS[Kind.PINS], help=f"{text}. May be repeated.")
        ]
    metavar = (
        _METAVARS[switch.values] if isinstance(switch.values, Kind) else "VALUE,..." if switch.members else "VALUE"
    )
    return Annotated[str | None, Option(switch.flag, metavar=metavar, help=f"{text}.")]


def _flags(switches: Iterable[Switch]) -> dict[str, Any]:
    return {row.key: _flag(row) for row in switches if not isinstance(row.values, Kind) or row.values in _METAVARS}


_JOB_FILE_HELP = "A YAML file with these options as keys. Flags override it."

INSPECTED = _flags(
    SWITCHES[key] for key in ("global_batch", "seq_len", "image_tokens", "freeze", "lora_rank", "lora_targets")
)
JOB = _flags(switches_in(Scope.JOB, Scope.TRAINER)) | {
    "job": Annotated[str | None, Option("--job", metavar="FILE", help=_JOB_FILE_HELP)]
}
LAYOUT = _flags(switches_in(Scope.LAYOUT))
TIME_LIMIT = _flags([SWITCHES["time_limit"]])
SEARCH = _flags(switches_in(Scope.SEARCH))


def with_options(flags: Mapping[str, Any]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Add `flags` to a command. It receives those that were given, as keywords of `plan`, in its `options`."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @wraps(command)
        def run(**values: Any) -> None:
            given = {name: value for name in flags if (value := values.pop(name)) is not None}
            if "pins" in given:
                given["pins"] = _pins(given["pins"])
            command(**values, options=given)

        own = [parameter for name, parameter in inspect.signature(command).parameters.items() if name != "options"]
        added = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in flags]
        run.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in own} | dict(flags)
        return run

    return decorate


def _pins(texts: list[str]) -> dict[str, str]:
    from cluster_specs.inputs.errors import InputError, quoted

    pins: dict[str, str] = {}
    for text in texts:
        name, _, layout = map(str.strip, text.partition("="))
        if not (name and layout):
            raise InputError(f"--pin: {quoted(text)} is not NAME=LAYOUT. Write it like '*.q_proj.weight=[tp, -]'.")
        if pins.setdefault(name, layout) != layout:
            raise InputError(f"--pin: {quoted(name)} is given two layouts. Keep one.")
    return pins
