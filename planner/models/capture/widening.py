"""Finding the batch in a model that was captured with a single sample, where it is one of many dimensions of size 1."""

from collections.abc import Sequence
from math import prod

from cluster_specs.errors import InputError
from planner.models.capture.flat import Step, Value
from planner.models.capture.rewriting import Rewriter
from planner.models.capture.tidying import RESHAPES

SAMPLES = 1009
"""A prime, so that the batch shares a factor with nothing."""

_ALIKE = {"concat": None, "attention": 3, "take_along_axis": None}  # how many operands cannot broadcast the batch


class Widener(Rewriter):
    """Replays a capture with many samples. The guess is right if the samples then stay apart, which callers check."""

    def copy_input(self, value: Value) -> Value:
        return self.input(
            value.name, (SAMPLES, *value.shape[1:]) if value.shape[:1] == (1,) else value.shape, value.dtype
        )

    def copy_step(self, step: Step) -> Sequence[Value]:
        inputs, attrs, names = list(map(self.copy, step.inputs)), step.attrs, [value.name for value in step.outputs]
        axes = [_batch_axis(old, new) for old, new in zip(step.inputs, inputs)]
        axis = next((axis for axis in axes if axis is not None), None)
        if axis is None:
            return super().copy_step(step)
        before, after = step.inputs[0].shape, step.outputs[0].shape
        if step.op in RESHAPES:
            if before[:axis] == (1,) * axis and not after:
                return self.record("reshape", inputs, {"shape": [SAMPLES]}, names)
            places = [at for at in range(len(after)) if prod(after[:at]) == prod(before[:axis])]
            if not places:
                raise InputError(f"{names[0]} loses the batch")
            return self.record("reshape", inputs, {"shape": _widened(after, places[0])}, names)
        if step.op == "expand":
            attrs = {"shape": _widened(after, axis + len(after) - len(before))}
        elif step.op == "opaque" and attrs.get("rowwise"):
            results = [_widened(shape, 0) for shape in attrs["results"]]
            attrs = attrs | {"results": results, "flops": attrs.get("flops", 0) * SAMPLES}
        elif step.op in _ALIKE:
            for at, value in enumerate(inputs[: _ALIKE[step.op]]):
                if axes[at] is None:
                    inputs[at] = self.op("expand", value, shape=_widened(value.shape, axis))
        return self.record(step.op, inputs, attrs, names)


def _batch_axis(old: Value, new: Value) -> int | None:
    return next((axis for axis, size in enumerate(new.shape) if (size,) != old.shape[axis : axis + 1]), None)


def _widened(shape: Sequence[int], axis: int) -> list[int]:
    return [size * SAMPLES if at == axis else size for at, size in enumerate(shape)]
