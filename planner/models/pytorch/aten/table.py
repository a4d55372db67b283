"""The table from ATen's ops to the planner's, and what its rows are written with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from planner.graph.ir import FLOAT
from planner.models.capture import Capture, Value


@dataclass(frozen=True)
class Call:
    """A row's first argument: where to record, and the shape and dtype that PyTorch gives the first result.

    `epsilon` is the precision of the floats that PyTorch would compute it in.
    """

    capture: Capture
    shape: tuple[int, ...]
    dtype: str
    epsilon: float

    def op(self, op: str, *inputs: Any, **attrs: Any) -> Value:
        """Record an op. Numbers become constants, and optional operands that are None are left out."""
        return self.capture.record(op, [self.value(x) for x in inputs if x is not None], attrs)[0]

    def value(self, x: Any) -> Value:
        return x if isinstance(x, Value) else self.capture.constant(x)

    def cast(self, x: Any, dtype: str | None = None) -> Value:
        """Cast to the result's dtype, unless another is given."""
        dtype = dtype or self.dtype
        if not isinstance(x, Value):
            return self.value({FLOAT: float, "int64": int, "bool": bool}[dtype](x))
        return x if x.dtype == dtype else self.op("cast", x, to=dtype)

    def reshape(self, x: Value, shape: Sequence[int] | None = None) -> Value:
        return self.op("reshape", x, shape=list(self.shape if shape is None else shape))

    def expand(self, x: Any, shape: Sequence[int] | None = None) -> Value:
        return self.op("expand", x, shape=list(self.shape if shape is None else shape))

    def slice(self, x: Value, axis: int, start: int, end: int, step: int = 1) -> Value:
        return self.op("slice", x, axes=[axis], starts=[start], ends=[end], steps=[step])


Row = Callable[..., Any]
ATEN: dict[str, Row] = {}
"""By the op's name without its overload. A row takes a `Call`, and then the op's own arguments."""


def row(names: str) -> Callable[[Row], Row]:
    def enter(function: Row) -> Row:
        ATEN.update(dict.fromkeys(names.split(), function))
        return function

    return enter
