"""Proving a plan: verify its program at full size, then train it, or its miniature, beside the unsharded model."""

from dataclasses import asdict, dataclass, field
from math import isclose, isfinite, prod
from typing import Any

from cluster_specs.inputs.errors import InputError
from planner.executor.data import checked_weights, random_weights
from planner.executor.limits import TooLargeError, check_fits_here
from planner.executor.measuring import MeasuringEstimator
from planner.executor.optimizers import SGD, Adam, AdamW, Muon, Optimizer
from planner.executor.trainer import check_is_plan, program_for
from planner.pricing.stage_buffers import live_nbytes
from planner.program.decisions import Decisions
from planner.program.program import Program
from planner.program.streams import ProgramError
from planner.program.verifier import verify
from planner.validation.comparison import Comparison, compare
from planner.validation.layer_times import layer_times
from planner.validation.miniature import miniature
from planner.validation.traffic import predicted_nbytes

# Adam's first steps are g / (|g| + eps). With a tiny eps that would magnify the rounding error of gradients near zero.
OPTIMIZERS: dict[str, Optimizer] = {
    "adamw": AdamW(lr=1e-2, eps=1e-4, max_grad_norm=0.1),
    "adam": Adam(lr=1e-2, eps=1e-4, weight_decay=0.01, max_grad_norm=0.1),
    "muon": Muon(lr=1e-2, eps=1e-4, max_grad_norm=0.1),
    "sgd": SGD(lr=0.1, momentum=0.9, weight_decay=0.01, max_grad_norm=0.1),
}
_JITTER = 0.2


@dataclass(frozen=True)
class Validation:
    """`passed` is None if the program could not be run; `reason` then says why, as it does for a failure.

    All figures are of the program that ran, which is a miniature if `scaled_down`. `peak_bytes` has the measured
    live bytes of each device, and `peak_bytes_predicted` the memory model's for each stage. `layer_times` has
    each layer's measured and predicted seconds in numpy, for one device and micro-batch.
    """

    passed: bool | None
    reason: str | None = None
    verified: bool = False
    scaled_down: bool = False
    max_relative_error: float | None = None
    bytes_moved: int | None = None
    bytes_predicted: int | None = None
    steps: int = 0
    devices: int = 0
    stages: int = 0
    layers: int = 0
    parameters: int = 0
    peak_bytes: list[list[int]] = field(default_factory=list)
    peak_bytes_predicted: list[int] = field(default_factory=list)
    layer_times: list[dict[str, Any]] = field(default_factory=list, compare=False)

    def to_dict(self) -> dict[str, Any]:
        finite = self.max_relative_error is None or isfinite(self.max_relative_error)
        return asdict(self) | ({} if finite else {"max_relative_error": None})


def validate(plan: Decisions, steps: int = 2, full_size: bool = False) -> Validation:
    """Check a plan against the unsharded model. With `full_size` the real model is trained, and not a miniature."""
    check_is_plan(plan)
    if not isinstance(steps, int) or steps < 1:
        raise InputError(f"steps must be a whole number of at least 1, not {steps!r}.")
    try:
        program = program_for(plan, OPTIMIZERS[plan.job.optimizer], verify=True)
        verify(program)
    except ProgramError as error:
        return Validation(False, str(error))
    try:
        return run_validation(plan, program if full_size else miniature(program), steps, scaled_down=not full_size)
    except (TooLargeError, NotImplementedError) as error:
        return Validation(None, str(error), verified=True)


def run_validation(plan: Decisions, program: Program, steps: int, scaled_down: bool = False) -> Validation:
    graph, sizes = program.graph, program.shape_env.sizes
    check_fits_here(program)
    weights = (
        random_weights(graph, sizes, jitter=_JITTER)
        if graph.weights is None
        else checked_weights(graph, graph.weights, sizes, _JITTER)
    )
    # Later steps are there for what one step leaves to the next, which a single micro-batch shows.
    micro_batches = [program.micro_batches] + [1 if scaled_down else program.micro_batches] * (steps - 1)
    comparison = compare(program, OPTIMIZERS[plan.job.optimizer], weights, micro_batches)
    machine = comparison.machine
    done = micro_batches[: machine.steps_done]
    moved, predicted = sum(stage.moved_nbytes for stage in machine.stages), predicted_nbytes(machine, done)
    reason = _failure(comparison, moved, predicted)
    return Validation(
        passed=reason is None,
        reason=reason,
        verified=True,
        scaled_down=scaled_down,
        max_relative_error=comparison.max_relative_error,
        bytes_moved=round(moved),
        bytes_predicted=round(predicted),
        steps=machine.steps_done,
        devices=program.stages * prod(program.shape_env.mesh.shape),
        stages=program.stages,
        layers=len(graph.layers),
        parameters=graph.parameter_count(sizes),
        peak_bytes=[[round(nbytes) for nbytes in stage.meter.peak_nbytes] for stage in machine.stages],
        peak_bytes_predicted=[round(nbytes) for nbytes in live_nbytes(program)],
        layer_times=layer_times(machine, done[-1], MeasuringEstimator(backend="numpy")),
    )


def _failure(comparison: Comparison, moved: float, predicted: float) -> str | None:
    if first := comparison.first:
        if first.missing:
            return f"{first.where} is never computed"
        how = f"differs from the unsharded model's by {first.error:.2g}" if isfinite(first.error) else "is not finite"
        return f"{first.where} {how}"
    if wrong := comparison.wrong_gradient:
        return f"{wrong.where} differs from a finite difference of the loss by {wrong.error:.2g}"
    if not isclose(moved, predicted, rel_tol=1e-12):
        return f"the program moved {moved:,.0f} bytes, but {predicted:,.0f} were priced"
    return None
