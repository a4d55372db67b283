"""What `calibrate` shows."""

from collections.abc import Sequence
from statistics import mean
from typing import Any

from rich.console import Group

from planner.accuracy.calibration import Calibration
from planner.report.tables import Table, facts


def calibration_figures(steps: Sequence[Calibration]) -> dict[str, Any]:
    device = steps[-1].cluster.device_at(0)
    return {
        "error_before": mean(step.error_before for step in steps),
        "error_after": mean(step.error_after for step in steps),
        "compute_scale": device.compute_scale,
        "memory_scale": device.memory_scale,
        "steps": [{name: value for name, value in step._asdict().items() if name != "cluster"} for step in steps],
    }


def calibration_screen(steps: Sequence[Calibration]) -> Group:
    device = steps[-1].cluster.device_at(0)
    rows = [(step.evidence, str(step.points), f"{step.error_before:.1%}", f"{step.error_after:.1%}") for step in steps]
    scales = f"compute_scale {device.compute_scale:g}, memory_scale {device.memory_scale:g}"
    return Group(Table(("Evidence", "Points", "Error before", "Error after"), rows), "", facts({"Device": scales}))
