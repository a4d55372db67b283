"""What a validation ran and found."""

from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from planner.report import wording
from planner.report.tables import Table, facts
from planner.validation.validator import Validation

VERDICTS = {True: "passed", False: "FAILED", None: "could not run"}
_LAYER_TIMES = "Kernel time in numpy on this computer, beside the sum of its ops timed one by one"


def validation_line(validation: Validation) -> str:
    if not validation.passed:
        verified = " The full-size program was verified." * validation.verified
        return f"{VERDICTS[validation.passed]}: {(validation.reason or '').rstrip('.')}.{verified}"
    return (
        f"passed. Verified the full-size program, and trained {_trained(validation)}: it equals the unsharded model "
        f"to {validation.max_relative_error:.0e}, and moved exactly the bytes that were priced."
    )


def _trained(validation: Validation) -> str:
    return (
        f"{'a miniature' if validation.scaled_down else 'the whole model'} for "
        f"{wording.counted(validation.steps, 'step')} on {wording.counted(validation.devices, 'virtual device')}"
    )


def validation_screen(validation: Validation) -> Group:
    lines = {"Validation": ": ".join(filter(None, (VERDICTS[validation.passed], validation.reason)))}
    if validation.verified:
        lines["Verified"] = "the full-size program: shapes, layouts, order of collectives, sends and receives"
    if validation.max_relative_error is not None:
        lines["Trained"] = (
            f"{_trained(validation)} ({wording.counted(validation.stages, 'stage')}, "
            f"{wording.counted(validation.layers, 'block')}, {wording.amount(validation.parameters)} parameters)"
        )
        lines["Largest error"] = f"{validation.max_relative_error:.1e}, relative to the unsharded model"
        lines["Bytes moved"] = f"{validation.bytes_moved:,} measured, {validation.bytes_predicted:,} priced"
    parts: list[RenderableType] = [facts(lines)]
    tables = {
        "Peak live bytes of a device, in the program that ran": _peaks(validation),
        _LAYER_TIMES: _layer_times(validation.layer_times),
    }
    for caption, table in tables.items():
        parts += ["", Text(caption, "bold"), table] if table.rows else []
    return Group(*parts)


def _peaks(validation: Validation) -> Table:
    pairs = zip(map(max, validation.peak_bytes), validation.peak_bytes_predicted)
    return Table(
        ("Stage", "Measured", "Predicted", "Difference"),
        [(str(stage), f"{a:,}", f"{b:,}", wording.change(b, a)) for stage, (a, b) in enumerate(pairs)],
    )


def _layer_times(rows: list[dict[str, Any]]) -> Table:
    keys = ("forward_s", "predicted_forward_s", "backward_s", "predicted_backward_s")
    return Table(
        ("Layer", "Forward", "Predicted", "Backward", "Predicted"),
        [(row["layer"], *(wording.seconds(row[key]) for key in keys)) for row in rows],
    )
