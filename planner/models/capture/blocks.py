"""Dividing a model into blocks: the units of pipeline stages, recompute and ZeRO."""

from collections.abc import Iterator, Sequence
from itertools import pairwise, takewhile
from typing import Literal, NamedTuple

from planner.models.capture.flat import Step
from planner.models.capture.flow import Flow
from planner.models.capture.repeats import Fold
from planner.models.capture.stacks import Stack

_MOST_HEAVY_STEPS = 6  # after so many, a block ends however many values cross
_HEAVY_STEPS_OF_AN_EDGE = 4
_MIXERS = ("attention", "state_space_scan", "gated_delta_rule")


class Single(NamedTuple):
    """A block that does not repeat."""

    name: str
    role: Literal["layer", "edge"]
    steps: list[Step]


def divide(flow: Flow, folds: Sequence[Fold | Stack]) -> Iterator[Single | Fold | Stack]:
    transformer = any(step.op in _MIXERS for step in flow.main)
    position = 0
    for fold in (*folds, None):
        stop = fold.start if fold else len(flow.main)
        parts = list(pairwise(_cuts(flow, position, stop)))
        edges = [transformer and _is_edge(flow, a, b, folds) for a, b in parts]
        if all(edges) and sum(map(flow.is_heavy, flow.main[position:stop])) <= _HEAVY_STEPS_OF_AN_EDGE:
            parts = [(position, stop)]
        groups = [flow.steps(a, b) for a, b in parts]
        if fold:
            each = fold.folds if isinstance(fold, Stack) else [fold]
            folded = {step for one in each for stretch in one.stretches for step in stretch.steps}
            groups[-1] += [step for step in flow.steps(fold.start, fold.stop) if step not in folded]
        for steps, edge in zip(groups, edges):
            if steps:
                yield Single(
                    _name(flow, steps), "edge" if edge or not any(map(flow.is_heavy, steps)) else "layer", steps
                )
        if fold:
            yield fold
            position = fold.stop


def _is_edge(flow: Flow, start: int, stop: int, folds: Sequence[Fold | Stack]) -> bool:
    """Tell whether this part of a transformer is an embedding or a head."""
    attention = [at for at, step in enumerate(flow.main) if step.op in _MIXERS]
    if any(start <= at < stop for at in attention):
        return False
    if not _products(flow, start, stop) or stop == len(flow.main):
        return True
    # A deep network before or after the transformer, such as a convolutional backbone, is made of layers too.
    if stop <= attention[0]:
        first = next((fold.start for fold in folds if fold.start <= attention[0] < fold.stop), attention[0])
        return _products(flow, 0, first) <= _MOST_HEAVY_STEPS
    last = next((fold.stop for fold in folds if fold.start <= attention[-1] < fold.stop), attention[-1])
    return bool(folds) and start > attention[-1] and _products(flow, last, len(flow.main)) <= _MOST_HEAVY_STEPS


def _products(flow: Flow, start: int, stop: int) -> int:
    """Count the heavy steps that are not lookups."""
    return sum(flow.is_heavy(step) and step.op != "embedding" for step in flow.main[start:stop])


def _cuts(flow: Flow, start: int, stop: int) -> list[int]:
    """Choose where blocks end: between two heavy steps, where the fewest values cross, if only one is handed on."""
    heavy = [at for at in range(start, stop) if flow.is_heavy(flow.main[at])]
    cuts = [start]
    for before, after in pairwise(heavy):
        at = min(range(after, before, -1), key=lambda place: flow.live[place])
        steps = flow.main[cuts[-1] : at]
        entering = [value for value in steps[0].inputs if flow.made_at.get(value, -1) >= 0][:1]
        values = (*entering, *(value for step in steps for value in step.outputs))
        crossing = sum(flow.last_use(value) >= at for value in values)
        if crossing <= 1 or sum(map(flow.is_heavy, steps)) >= _MOST_HEAVY_STEPS:
            cuts.append(at)
    return [*cuts, stop]


def _name(flow: Flow, steps: Sequence[Step]) -> str:
    """Name a block after the module that holds the weights of its heavy steps."""
    weights = [v.name for step in steps if flow.is_heavy(step) for v in step.inputs if v.kind == "parameter"]
    paths = [name.split(".")[:-1] for name in weights] or [[]]
    shared = [parts[0] for parts in takewhile(lambda parts: len(set(parts)) == 1, zip(*paths))]
    return ".".join(shared or paths[0]) or steps[-1].outputs[0].name
