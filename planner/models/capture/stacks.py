"""Stacks of layers of which only the first of each kind was captured. A mark stands before every layer.

A mark is the op `opaque`, with the `stack`'s path and the number of the layer that it is `like`, or -1 after the last.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby, islice
from typing import NamedTuple

from cluster_specs.inputs.errors import InputError
from planner.models.build.names import block_names
from planner.models.capture.flat import Capture, Step, Value
from planner.models.capture.flow import Flow
from planner.models.capture.repeats import Fold, Stretch
from planner.models.capture.rewriting import Rewriter


class UnevenStackError(InputError):
    """The layers that were not captured cannot be told from those that were."""


class CapturedLayer(NamedTuple):
    """A captured layer, from the value that it takes to the one that it gives, and the layers that it stands for."""

    steps: list[Step]
    taken: Value
    given: Value
    numbers: list[int]


class Stack(NamedTuple):
    """Its folds all start from the same value if they are `interleaved`, and otherwise each from the one before."""

    folds: list[Fold]
    interleaved: bool
    last: Fold

    @property
    def start(self) -> int:
        return self.folds[0].start

    @property
    def stop(self) -> int:
        return self.folds[-1].stop


def _is_mark(step: Step) -> bool:
    return step.op == "opaque" and "stack" in step.attrs


class Unmarker(Rewriter):
    """It replays a capture without its marks, and notes the `spans` between them, for each stack."""

    def __init__(self) -> None:
        super().__init__()
        self.spans: dict[str, dict[int, CapturedLayer]] = defaultdict(dict)
        self._counts: dict[str, int] = defaultdict(int)
        self._open: tuple[int, int, Value] | None = None

    def unmarked(self, capture: Capture, outputs: Sequence[Value]) -> list[Value]:
        _check_enclosed(capture.needed(outputs), outputs)
        return self.replay(capture, outputs)

    def copy_step(self, step: Step) -> Sequence[Value]:
        if not _is_mark(step):
            return super().copy_step(step)
        path, like, value = step.attrs["stack"], step.attrs["like"], self.copy(step.inputs[0])
        if self._open:
            number, first_step, taken = self._open
            steps = [step for step in self.steps[first_step:] if not step.outputs[0].static]
            self.spans[path][number], self._open = CapturedLayer(steps, taken, value, [number]), None
        if like == self._counts[path]:
            self._open = like, len(self.steps), value
        elif like >= 0:
            self.spans[path][like].numbers.append(self._counts[path])
        self._counts[path] += 1
        return [value]


def _check_enclosed(steps: Sequence[Step], outputs: Sequence[Value]) -> None:
    """Nothing that a layer makes or takes may be read beyond the next mark, since each repeat would have its own."""
    enclosed: dict[Value, Step] = {}
    inside: Step | None = None
    for step in steps:
        crosses = any(enclosed.get(value, inside) is not inside for value in step.inputs)
        if crosses or (_is_mark(step) and inside and inside.attrs["stack"] != step.attrs["stack"]):
            raise UnevenStackError("a layer's tensor is read outside of it")
        if _is_mark(step):
            inside = step if step.attrs["like"] >= 0 else None
        if inside:
            enclosed |= {value: inside for value in step.outputs if not value.static}
    if inside or any(value in enclosed for value in outputs):
        raise UnevenStackError("a layer's tensor is read outside of it")


def stacks_between(flow: Flow, spans: dict[str, dict[int, CapturedLayer]]) -> list[Stack]:
    stacks: list[Stack] = []
    for path, own in spans.items():
        stacks.append(_stack(flow, path, own, {fold.name for stack in stacks for fold in stack.folds}))
    return stacks


def _stack(flow: Flow, path: str, spans: dict[int, CapturedLayer], taken: set[str]) -> Stack:
    names = list(islice(block_names(f"{path}.", taken), len(spans)))[::-1]
    folds = [_fold(flow, path, span, *name) for span, name in zip(spans.values(), names)]
    own = {value for fold in folds for value in fold.parameters}
    if any(value.kind == "parameter" and value.name.startswith(f"{path}.") for value in flow.span.keys() - own):
        raise UnevenStackError(f"a weight of {path} is read outside of its layer")
    order = [at for _, at in sorted((number, at) for at, span in enumerate(spans.values()) for number in span.numbers)]
    return Stack(folds, len(list(groupby(order))) > len(folds), folds[order[-1]])


def _fold(flow: Flow, path: str, span: CapturedLayer, name: str, stem: str) -> Fold:
    if span.given not in flow.made_at or span.taken not in flow.made_at or span.given is span.taken:
        raise UnevenStackError(f"a layer of {path} does nothing to the samples")
    places = [flow.made_at[step.outputs[0]] for step in span.steps if step.outputs[0] in flow.made_at]
    start, stop = places[0], places[-1] + 1
    made = {value for step in span.steps for value in step.outputs}
    reads = list(dict.fromkeys(value for step in span.steps for value in step.inputs if value not in made))
    first = f"{path}.{span.numbers[0]}."
    parameters = {
        value: f"{name}.{value.name.removeprefix(first)}"
        for value in reads
        if value.kind == "parameter" and value.name.startswith(first)
        if flow.is_needed_only_within(value, start, stop)
    }
    labels = [f"{stem}{number}" for number in span.numbers]
    return Fold(start, stop, name, labels, [Stretch(span.steps, reads, [])], parameters, {span.taken: span.given})
