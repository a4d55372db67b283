"""The order of a capture's steps, and where each value is needed."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from planner.models.capture.flat import Step, Value
from planner.ops import OPS


class Span(NamedTuple):
    """The first and the last place among the main steps that need something."""

    first: int
    last: int


class Flow:
    """`main` has the steps that depend on an input. The others, such as a weight's transpose, go with their readers.

    `span` says where each value is needed. `live` counts, for each place, the main values that a cut just before it
    would have to carry.
    """

    def __init__(self, steps: Sequence[Step], inputs: Sequence[Value], outputs: Sequence[Value]) -> None:
        self.main: list[Step] = []
        self.made_at: dict[Value, int] = dict.fromkeys(inputs, -1)
        for step in steps:
            if any(value in self.made_at for value in step.inputs) or any(value in outputs for value in step.outputs):
                self.made_at |= dict.fromkeys(step.outputs, len(self.main))
                self.main.append(step)

        self.span: dict[Value, Span] = dict.fromkeys(outputs, Span(len(self.main), len(self.main)))
        self._step_span: dict[Step, Span] = {}
        self._at: list[list[Step]] = [[] for _ in self.main]
        for step in reversed(steps):
            own = self.made_at.get(step.outputs[0])
            places = [own] if own is not None else [at for value in step.outputs for at in self.span.get(value, ())]
            first, last = self._step_span[step] = Span(min(places), max(places))
            self._at[first].insert(0, step)
            for value in step.inputs:
                known = self.span.get(value, Span(first, last))
                self.span[value] = Span(min(first, known.first), max(last, known.last))

        self.live = np.zeros(len(self.main) + 1, dtype=int)
        for value, at in self.made_at.items():
            if at >= 0 and value in self.span:
                self.live[at + 1 : self.span[value].last + 1] += 1

    def steps(self, start: int, stop: int) -> list[Step]:
        """List the main steps in a range, each after the other steps that it is the first to need."""
        return [step for group in self._at[start:stop] for step in group]

    def own_steps(self, start: int, stop: int) -> list[Step]:
        """List the steps in a range, without those that later steps need too."""
        return [step for step in self.steps(start, stop) if self._step_span[step].last < stop]

    def last_use(self, value: Value) -> int:
        return self.span[value].last if value in self.span else 0

    def is_needed_only_within(self, value: Value, start: int, stop: int) -> bool:
        return start <= self.span[value].first <= self.span[value].last < stop

    def is_heavy(self, step: Step) -> bool:
        """Tell whether a step is a matrix product, a convolution or a lookup with a weight."""
        weighted = any(value not in self.made_at and not value.static for value in step.inputs)
        return weighted and (step.op == "opaque" or (step.op in OPS and OPS[step.op].heavy))
