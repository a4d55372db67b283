"""Replaying a capture, and replacing each result that a pattern recognises."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from planner.models.capture.flat import Capture, Step, Value

Pattern = Callable[[Capture, Value], Value | None]
"""Given a new result, it records and returns a better way to compute it, if there is one."""


class Rewriter(Capture):
    """`patterns` has those to try on each op. What a pattern records is rewritten in turn."""

    def __init__(self, patterns: Mapping[str, Sequence[Pattern]] | None = None) -> None:
        super().__init__()
        self._patterns = patterns or {}
        self._copies: dict[Value, Value] = {}

    def record(
        self, op: str, inputs: Sequence[Value], attrs: dict[str, Any], names: Sequence[str] = ()
    ) -> tuple[Value, ...]:
        results = super().record(op, inputs, attrs, names)
        count = len(self.steps)
        for pattern in () if results[0].static else self._patterns.get(op, ()):
            if better := pattern(self, results[0]):
                if better.step in self.steps[count:]:
                    better.name = results[0].name
                return (better,)
        return results

    def replay(self, capture: Capture, outputs: Sequence[Value]) -> list[Value]:
        """Record what the outputs depend on, and return their copies."""
        self._copies |= {value: self.copy_input(value) for value in capture.inputs}
        for step in capture.needed(outputs):
            self.scope = step.outputs[0].name.rpartition(".")[0]
            self._copies.update(zip(step.outputs, self.copy_step(step)))
        return [self.copy(value) for value in outputs]

    def copy(self, value: Value) -> Value:
        return self._copies.get(value, value)

    def copy_input(self, value: Value) -> Value:
        return self.input(value.name, value.shape, value.dtype)

    def copy_step(self, step: Step) -> Sequence[Value]:
        return self.record(step.op, list(map(self.copy, step.inputs)), step.attrs, [v.name for v in step.outputs])
