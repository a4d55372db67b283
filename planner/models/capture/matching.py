"""Small questions that patterns ask of a value."""

from collections.abc import Iterator

from planner.models.capture.flat import Capture, Value


def number(value: Value) -> float | None:
    """If a static value holds the same number throughout, return that number."""
    if value.static and not any(stride for stride, size in zip(value.array.strides, value.shape) if size > 1):
        return value.array.flat[0].item()  # type: ignore[no-any-return]
    return None


def either_way(value: Value, op: str) -> Iterator[tuple[Value, Value]]:
    """Yield the operands in both orders, if this op made the value."""
    if value.op == op:
        yield value.inputs[0], value.inputs[1]
        yield value.inputs[1], value.inputs[0]


def unexpanded(value: Value) -> Value:
    while value.op == "expand":
        value = value.inputs[0]
    return value


def swapped(c: Capture, value: Value, a: int, b: int) -> Value:
    order = list(range(len(value.shape)))
    order[a], order[b] = order[b], order[a]
    return c.op("transpose", value, perm=order)


def is_last_axis(value: Value, axis: int) -> bool:
    return axis in (-1, len(value.shape) - 1)
