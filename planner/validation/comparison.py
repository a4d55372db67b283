"""Training a program beside the unsharded model, and measuring how far they differ."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import inf
from typing import NamedTuple

import numpy as np

from planner.executor.data import random_batch
from planner.executor.machine import Machine
from planner.executor.optimizers import Optimizer
from planner.executor.shards import Pieces, gather_copies
from planner.executor.stage import Stage
from planner.graph.ir import BATCH, Array, Tensor
from planner.ops.site import Geometry
from planner.program.lowering import link, lower_block, shared_uses
from planner.program.passes.settings import Settings
from planner.program.program import Program, Segment
from planner.program.tasks import Kind, Value
from planner.sharding.meshes import build_mesh
from planner.sharding.propagation import complete

TOLERANCE = 1e-9
_FLOOR = 1e-3  # of the largest tensor of a kind: a gradient that is zero in theory is all rounding error

Copies = Mapping[str, Sequence[Array]]


class Difference(NamedTuple):
    error: float
    where: str


@dataclass(frozen=True)
class Comparison:
    """`first` is the first tensor that differs by more than the tolerance. `machine` has run the program."""

    max_relative_error: float
    first: Difference | None
    machine: Machine


def unsharded(program: Program, optimizer: Optimizer) -> Program:
    """The same graph and micro-batches on one device, with no pass."""
    graph, mesh = program.graph, build_mesh()
    sharding = complete(graph, mesh, program.geometry.sizes, [])
    settings = Settings(frozenset(), "fp32", (), optimizer_buffers=optimizer.buffers, clips=program.clips)
    shared = shared_uses(graph, [(0, 0)] * len(graph.layers))
    segments = tuple(
        Segment(lower_block(layer.block, sharding, settings._replace(shared=shared.get(position, ()))), position, 1)
        for position, layer in enumerate(graph.layers)
    )
    chunks = tuple(link(graph, [(sharding, segments)], "fp32"))
    return replace(program, geometry=Geometry(program.geometry.sizes, mesh), chunks=chunks, stages=1, schedule="1f1b")


def compare(
    program: Program, optimizer: Optimizer, weights: Mapping[str, Array], steps: int, seed: int = 0
) -> Comparison:
    """Compare loss, gradients and updated weights at every step. If they differ, run again and watch every op."""
    with np.errstate(all="ignore"):
        machine, differences = _train_both(program, optimizer, weights, steps, seed, trace=False)
        worst = max(difference.error for difference in differences)
        if worst > TOLERANCE:
            _, differences = _train_both(program, optimizer, weights, steps, seed, trace=True)
    return Comparison(worst, next((d for d in differences if d.error > TOLERANCE), None), machine)


def _train_both(
    program: Program, optimizer: Optimizer, weights: Mapping[str, Array], steps: int, seed: int, trace: bool
) -> tuple[Machine, list[Difference]]:
    machines = [Machine(one, optimizer, weights, seed) for one in (program, unsharded(program, optimizer))]
    sizes = {**program.geometry.sizes, BATCH: program.geometry.sizes[BATCH] * program.micro_batches}
    differences: list[Difference] = []
    for step in range(steps):
        batch = random_batch(program.graph, sizes, seed + step)
        ours, theirs = (_step(machine, batch, trace) for machine in machines)
        differences += [
            d._replace(where=f"{d.where} in step {step + 1}")
            for (kind, actual), (_, expected) in zip(ours, theirs)
            for d in differences_between(kind, actual, expected)
        ]
        if any(difference.error > TOLERANCE for difference in differences):
            break
        # Training magnifies rounding errors, so that after a hundred steps a correct plan would fail.
        machines[1].set_weights({name: copies[0] for name, copies in ours[-1][1].items()})
    return machines[0], differences


def _step(machine: Machine, batch: Mapping[Tensor, Array], trace: bool) -> list[tuple[str, Copies]]:
    """What a step computes, kind by kind, in the order in which a fault spreads."""
    seen: dict[Kind, dict[str, list[Array]]] = {Kind.VALUE: {}, Kind.GRADIENT: {}}
    counts = Counter[tuple[Kind, str]]()

    def watch(stage: Stage) -> None:
        def observe(value: Value, pieces: Pieces) -> None:
            # A tensor with several readers gets their gradients in an order that depends on the schedule.
            if value.kind is Kind.VALUE or len(machine.graph.readers[value.tensor]) == 1:
                name = f"{stage.name(value)} (samples from {stage.moment.first_sample})"
                counts[value.kind, name] += 1
                seen[value.kind][name] = gather_copies(pieces, value.tensor, value.layout, stage.geometry)

        stage.observe = observe

    for stage in machine.stages if trace else ():
        watch(stage)
    machine.begin(batch)
    machine.run(machine.program.table)
    machine.reduce()
    gradients = machine.copies(Kind.GRADIENT)
    machine.update()
    once = {kind: {name: x for name, x in found.items() if counts[kind, name] == 1} for kind, found in seen.items()}
    return [
        ("the value", once[Kind.VALUE]),
        ("the", {"loss": [np.array(machine.loss())]}),
        ("the gradient of", once[Kind.GRADIENT]),
        ("the gradient of", gradients),
        ("the updated weight", machine.copies(Kind.PARAMETER)),
    ]


def differences_between(kind: str, ours: Copies, theirs: Copies) -> Iterator[Difference]:
    """max|a - b| over the larger of max|b| and a thousandth of the largest among tensors of the kind."""
    peaks = {name: _largest(copies[0]) for name, copies in theirs.items()}
    floor = _FLOOR * max((peak for peak in peaks.values() if peak < _MASKED), default=0.0)
    for name, (expected, *_) in theirs.items():
        distance = max((_largest(copy.astype(float) - expected) for copy in ours.get(name, ())), default=inf)
        error = distance / max(peaks[name], floor) if distance and max(peaks[name], floor) else distance
        yield Difference(inf if np.isnan(error) else error, f"{kind} {name}")


_MASKED = 1e30  # additive masks are huge, and must not raise the floor


def _largest(array: Array) -> float:
    largest = float(np.abs(array.astype(float)).max())
    return inf if np.isnan(largest) else largest
