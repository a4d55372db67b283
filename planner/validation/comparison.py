"""Training a program beside the unsharded model, and measuring how far they differ."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from math import inf
from typing import NamedTuple

import numpy as np

from planner.executor.data import random_batch
from planner.executor.machine import Machine
from planner.executor.optimizers import Optimizer
from planner.executor.shards import Pieces, gather_copies
from planner.executor.stage import VirtualStage
from planner.graph.ir import BATCH, Array, Graph, Tensor
from planner.program.program import Program
from planner.program.tasks import Kind, Value
from planner.validation.reference.finite_differences import Mismatch, wrong_gradient
from planner.validation.reference.model import UnshardedModel
from planner.validation.reference.training import Hyperparameters, ReferenceTrainer

TOLERANCE = 1e-9
_FLOOR = 1e-3  # of the largest tensor of a kind: a gradient that is zero in theory is all rounding error
_MASKED = 1e30  # additive masks are huge, and must not raise the floor

Copies = Mapping[str, Sequence[Array]]


class Difference(NamedTuple):
    """A tensor that is `missing` from the sharded run has an infinite error, as has one with a NaN."""

    error: float
    where: str
    missing: bool = False


@dataclass(frozen=True)
class Comparison:
    """`machine` has run the program, and `first` is its first tensor that differs by more than the tolerance.

    If none does, `wrong_gradient` may name a gradient that both runs have, but a finite difference contradicts.
    """

    max_relative_error: float
    first: Difference | None
    wrong_gradient: Mismatch | None
    machine: Machine


def reference_trainer(program: Program, optimizer: Optimizer, seed: int = 0, dropout: bool = True) -> ReferenceTrainer:
    """Make the reference, which is told the program's model and sizes and the optimizer's settings, and no more."""
    model = UnshardedModel(program.graph, program.shape_env, seed, dropout)
    settings = Hyperparameters(type(optimizer).__name__, **asdict(optimizer))
    return ReferenceTrainer(model, program.micro_batches, settings)


@np.errstate(all="ignore")
def compare(
    program: Program, optimizer: Optimizer, weights: Mapping[str, Array], steps: Sequence[int], seed: int = 0
) -> Comparison:
    """Compare loss, gradients and updated weights at every step. If they differ, run again and watch every op.

    `steps` says how many of the program's micro-batches each step runs.
    """
    machine, differences = _train_both(program, optimizer, weights, steps, seed, trace=False)
    worst = max(difference.error for difference in differences)
    if worst > TOLERANCE:
        _, traced = _train_both(program, optimizer, weights, steps, seed, trace=True)
        return Comparison(worst, next(d for d in traced + differences if d.error > TOLERANCE), None, machine)
    model = UnshardedModel(program.graph, program.shape_env, seed)
    return Comparison(worst, None, wrong_gradient(model, weights, _batch(program, seed), seed), machine)


def _batch(program: Program, seed: int) -> dict[Tensor, Array]:
    sizes = program.shape_env.sizes
    return random_batch(program.graph, {**sizes, BATCH: sizes[BATCH] * program.micro_batches}, seed)


def _train_both(
    program: Program, optimizer: Optimizer, weights: Mapping[str, Array], steps: Sequence[int], seed: int, trace: bool
) -> tuple[Machine, list[Difference]]:
    """List the differences of each step in the order in which a fault spreads, up to the first step that fails."""
    machine, reference = Machine(program, optimizer, weights, seed), reference_trainer(program, optimizer, seed)
    differences: list[Difference] = []
    for step, micro_batches in enumerate(steps):
        ours, theirs = _Trace(program.graph), _Trace(program.graph)
        if trace:
            ours.watch_machine(machine)
            theirs.watch_reference(reference)
        batch = _batch(program, seed + step)
        machine.begin(batch)
        machine.run(replace(program, micro_batches=micro_batches).table)
        machine.reduce()
        gradients = machine.copies(Kind.GRADIENT)
        machine.update()
        updated = machine.copies(Kind.PARAMETER)
        expected = reference.step(weights, batch, only=micro_batches)
        found = [
            *ours.differences_from(theirs, Kind.VALUE, "the value"),
            *differences_between("the", {"loss": [np.array(machine.loss())]}, {"loss": np.array(expected.loss)}),
            *ours.differences_from(theirs, Kind.GRADIENT, "the gradient of"),
            *differences_between("the gradient of", gradients, expected.gradients),
            *differences_between("the updated weight", updated, expected.weights),
        ]
        differences += [one._replace(where=f"{one.where} in step {step + 1}") for one in found]
        if any(difference.error > TOLERANCE for difference in found):
            break
        # Training magnifies rounding errors, so that after a hundred steps a correct plan would fail.
        weights = {name: copies[0] for name, copies in updated.items()}
    return machine, differences


class _Trace:
    """What each op and each gradient kernel computed in one step, made whole."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._seen: dict[Kind, dict[str, list[Array]]] = {Kind.VALUE: {}, Kind.GRADIENT: {}}
        self._counts = Counter[tuple[Kind, str]]()

    def watch_machine(self, machine: Machine) -> None:
        def observe(stage: VirtualStage, value: Value, pieces: Pieces) -> None:
            copies = gather_copies(pieces, value.tensor, value.layout, stage.shape_env)
            self._record(value.kind, value.tensor, stage.name(value), stage.rng_context.first_sample, copies)

        for stage in machine.stages:
            stage.observe = partial(observe, stage)

    def watch_reference(self, reference: ReferenceTrainer) -> None:
        def observe(kind: Kind, tensor: Tensor, name: str, array: Array) -> None:
            self._record(kind, tensor, name, reference.model.rng_context.first_sample, [array])

        reference.on_value, reference.on_gradient = partial(observe, Kind.VALUE), partial(observe, Kind.GRADIENT)

    def differences_from(self, reference: "_Trace", kind: Kind, words: str) -> Iterator[Difference]:
        """Compare the tensors that both runs computed exactly once."""
        expected = {
            name: copies[0]
            for name, copies in reference._seen[kind].items()
            if self._counts[kind, name] == reference._counts[kind, name] == 1
        }
        return differences_between(words, self._seen[kind], expected)

    def _record(self, kind: Kind, tensor: Tensor, name: str, first_sample: int, copies: list[Array]) -> None:
        # A tensor with several readers gets their gradients in an order that depends on the schedule.
        if kind is Kind.VALUE or len(self._graph.readers[tensor]) == 1:
            name = f"{name} (samples from {first_sample})"
            self._counts[kind, name] += 1
            self._seen[kind][name] = copies


def differences_between(kind: str, ours: Copies, theirs: Mapping[str, Array]) -> Iterator[Difference]:
    """An error is max|a - b| over the larger of max|b| and a thousandth of the largest among tensors of the kind."""
    peaks = {name: _largest(expected) for name, expected in theirs.items()}
    floor = _FLOOR * max((peak for peak in peaks.values() if peak < _MASKED), default=0.0)
    for name, expected in theirs.items():
        distance = max((_largest(copy.astype(float) - expected) for copy in ours.get(name, ())), default=inf)
        error = distance / (max(peaks[name], floor) or 1.0)
        yield Difference(inf if np.isnan(error) else error, f"{kind} {name}", missing=name not in ours)


def _largest(array: Array) -> float:
    largest = float(np.abs(array.astype(float)).max())
    return inf if np.isnan(largest) else largest
