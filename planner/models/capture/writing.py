"""Writing a capture's blocks into a graph."""

from collections.abc import Sequence
from itertools import chain, count
from typing import Any

from planner.models.build.builder import GraphBuilder
from planner.models.build.tracer import Ref
from planner.models.capture.blocks import Single
from planner.models.capture.flat import Step, Value
from planner.models.capture.repeats import VARYING, Fold
from planner.models.capture.rewriting import Rewriter
from planner.models.capture.stacks import Stack


class Writer(GraphBuilder):
    """The sequence is the second dimension of the first input, unless it is to be found `by_attention`."""

    def __init__(self, name: str, capture: Rewriter, by_attention: bool = False) -> None:
        super().__init__(name)
        inputs, self._capture, self._by_attention = capture.inputs, capture, by_attention
        self._refs: dict[Value, Ref] = {}
        for value in inputs:
            batched = value.shape[:1] == inputs[0].shape[:1]
            self._refs[value] = (
                self.input(value.name, value.shape, value.dtype)
                if batched
                else self._source(value.name, value.shape, value.dtype, "input")
            )
        sequences = [value for value in inputs if len(value.shape) > 1 and value.shape[0] == inputs[0].shape[0]]
        self._draft.sequence = self._draft.tensors[sequences[0].name].dims[1] if sequences else ()
        # An encoder's and a decoder's tokens are one sequence to the job, if they are equally long.
        for value in sequences:
            if value.shape == sequences[0].shape and value.dtype == sequences[0].dtype == "int64":
                self._draft.table.unify(self._draft.sequence, self._draft.tensors[value.name].dims[1])

    def ref(self, value: Value) -> Ref:
        if value not in self._refs:
            is_constant = value.kind == "constant"
            self._refs[value] = (
                self.constant(value.array) if is_constant else self.parameter(value.name, value.shape, **value.traits)
            )
        return self._refs[value]

    def tensor_of(self, original: Value) -> str | None:
        """Name the tensor that was written for a value of the capture that was replayed."""
        ref = self._refs.get(self._capture.copy(original))
        return ref.name if ref else None

    def write(self, block: Single | Fold | Stack) -> None:
        if isinstance(block, Stack):
            self._write_stack(block)
        elif isinstance(block, Fold):
            self._write_fold(block)
        else:
            self._write_single(block)

    def _write_single(self, block: Single) -> None:
        taken = {"loss", *(other.name for other in self._draft.blocks)}
        numbered = (f"{block.name}_{number}" for number in count(1))
        name = next(name for name in chain([block.name], numbered) if name not in taken)
        with self.block(name, block.role):
            for step in block.steps:
                self._write_step(step, step.attrs, [value.name for value in step.outputs])

    def _write_stack(self, stack: Stack) -> None:
        """In the capture, the kinds of layer follow one another in the order in which they first occur."""
        (taken,) = stack.folds[0].carries
        (given,) = stack.folds[-1].carries.values()
        (last,) = stack.last.carries.values()
        initial = self.ref(taken)
        if self._draft.tensors[initial.name].kind != "activation" and stack.interleaved:
            initial = self.op("identity", initial)
        results: dict[Value, Ref] = {}
        for fold in stack.folds:
            if stack.interleaved:
                self._refs.update(dict.fromkeys(fold.carries, initial))
            self._write_fold(fold)
            results |= {value: self._refs[value] for value in fold.carries.values()}
        self._refs[given] = results[last]

    def _write_fold(self, fold: Fold) -> None:
        first, last = fold.stretches[0], fold.stretches[-1]
        for value in first.reads:
            if value not in fold.parameters:
                self.ref(value)
        initial = [self._refs[value] for value in fold.carries]

        def body(*carried: Ref) -> list[Ref]:
            self._refs.update(zip(fold.carries, carried))
            for value, name in fold.parameters.items():
                self._refs[value] = self.parameter(name, value.shape, **value.traits)
            for steps in zip(*(stretch.steps for stretch in fold.stretches)):
                names = [fold.template([v.name for v in column]) for column in zip(*(s.outputs for s in steps))]
                fresh = all(name and name not in self._draft.tensors for name in names)
                self._write_step(steps[0], _attrs_by_repeat(steps), [name for name in names if name and fresh])
            return [self._refs[value] for value in fold.carries.values()]

        self.repeat(fold.name, fold.labels, body, *initial)
        self._refs.update(zip(fold.carries, initial))
        self._refs.update((end, self._refs[start]) for start, end in zip(first.made, last.made))

    def _write_step(self, step: Step, attrs: dict[str, Any], names: Sequence[str]) -> None:
        inputs = [self.ref(value) for value in step.inputs]
        if step.op == "attention" and self._by_attention:
            self._draft.sequence, self._by_attention = self._draft.tensors[inputs[0].name].dims[1], False
            self._draft.joint = not attrs.get("causal")
        if step.op == "batch_norm":
            self._refs[step.outputs[0]] = self.batch_norm(*inputs, name=names[0] if names else None, **attrs)
        else:
            self._refs.update(zip(step.outputs, self._record(step.op, inputs, names or None, dict(attrs))))


def _attrs_by_repeat(steps: Sequence[Step]) -> dict[str, Any]:
    columns = {key: [step.attrs.get(key) for step in steps] for key in VARYING.get(steps[0].op, ())}
    varying = {key: {"by_repeat": values} for key, values in columns.items() if values.count(values[0]) < len(values)}
    return steps[0].attrs | varying
