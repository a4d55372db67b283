"""Finding the batch in a model that was captured with a single sample, where it is one of many dimensions of size 1."""

from collections.abc import Sequence
from math import prod

from planner.models.capture.flat import Step, Value
from planner.models.capture.rewriting import Rewriter
from planner.models.capture.tidying import RESHAPES

SAMPLES = 1009
"""A prime, so that the batch shares a factor with nothing."""

_ALIKE = {"concat": None, "attention": 3, "take_along_axis": None}  # how many operands cannot broadcast the batch


class Widener(Rewriter):
    """Replays a capture with many samples. The guess is right if the samples then stay apart, which callers check."""

    def __init__(self) -> None:
        super().__init__()
        self._slower: dict[Value, int] = {}  # where the batch shares a dimension: the size of what comes before it

    def copy_input(self, value: Value) -> Value:
        return self.input(
            value.name, (SAMPLES, *value.shape[1:]) if value.shape[:1] == (1,) else value.shape, value.dtype
        )

    def copy_step(self, step: Step) -> Sequence[Value]:
        inputs, attrs, names = list(map(self.copy, step.inputs)), step.attrs, [value.name for value in step.outputs]
        axes = [_batch_axis(old, new) for old, new in zip(step.inputs, inputs)]
        batched = [(value, axis) for value, axis in zip(step.inputs, axes) if axis is not None]
        if not batched:
            return super().copy_step(step)
        (first, axis), after = batched[0], step.outputs[0].shape
        self._slower.update(dict.fromkeys(step.outputs, self._slower.get(first, 1)))
        if step.op in RESHAPES:
            return self.record("reshape", inputs, {"shape": self._reshaped(first, axis, step.outputs[0])}, names)
        if step.op == "expand":
            attrs = {"shape": _widened(after, axis + len(after) - len(first.shape))}
        elif step.op == "opaque" and attrs.get("rowwise"):
            results = [_widened(shape, 0) for shape in attrs["results"]]
            attrs = attrs | {"results": results, "flops": attrs.get("flops", 0) * SAMPLES}
        elif step.op in _ALIKE:
            for at, value in enumerate(inputs[: _ALIKE[step.op]]):
                if axes[at] is None:
                    inputs[at] = self.op("expand", value, shape=_widened(value.shape, axis))
        return self.record(step.op, inputs, attrs, names)

    def _reshaped(self, x: Value, axis: int, y: Value) -> list[int]:
        """Return the widened shape. A batch between two dimensions joins the second, if the reshape splits that one."""
        shape, slower = y.shape or (1,), prod(x.shape[:axis]) * self._slower.get(x, 1)
        at = next(
            (
                at
                for at in range(len(shape))
                if prod(shape[: at + 1]) > slower or (prod(shape[:at]), shape[at]) == (slower, 1)
            ),
            len(shape) - 1,
        )
        if at and shape[at] > 1 and x.shape[axis] == 1 and len(shape[at:]) <= len(x.shape[axis + 1 :]):
            at -= 1
        self._slower[y] = slower // prod(shape[:at])
        return _widened(shape, at)


def _batch_axis(old: Value, new: Value) -> int | None:
    return next((axis for axis, size in enumerate(new.shape) if (size,) != old.shape[axis : axis + 1]), None)


def _widened(shape: Sequence[int], axis: int) -> list[int]:
    return [size * SAMPLES if at == axis else size for at, size in enumerate(shape)]
