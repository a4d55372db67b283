"""A loss that the model computes itself: finding it, and writing it as a mean, which micro-batches can share."""

from collections.abc import Sequence
from math import isclose, prod

from planner.graph.ir import FLOAT
from planner.models.capture.flat import Capture, Value


def own_loss(capture: Capture, outputs: Sequence[Value], named: Sequence[Value] = ()) -> Value | None:
    """Find the single number that is the loss, which may be `named` so.

    Otherwise it comes first, is a cross-entropy, or reads an input, such as the labels, which the first does not.
    """

    def inputs_of(value: Value) -> set[Value]:
        return {x for step in capture.needed([value]) for x in step.inputs if x.kind == "input"}

    def is_loss(value: Value) -> bool:
        scores_labels = any(step.op == "softmax_terms" for step in capture.needed([value]))
        return value in named or value is outputs[0] or scores_labels or bool(inputs_of(value) - inputs_of(outputs[0]))

    numbers = (value for value in (*named, *outputs) if value.shape == () and value.dtype == FLOAT and not value.static)
    return next((value for value in numbers if value.op != "detached_max" and is_loss(value)), None)


def _summed(value: Value) -> Value | None:
    return value.inputs[0] if value.op == "sum" and value.shape == () else None


def sum_over_count(c: Capture, y: Value) -> Value | None:
    """Rewrite `sum(x) / x.numel()` as a mean."""
    total, weight = y.inputs[0], 1.0
    if total.op == "scale":  # the term's weight came first
        total, weight = total.inputs[0], total.attrs["by"]
    x = _summed(total)
    if not x or x.dtype == "int64" or not isclose(y.attrs["by"] * prod(x.shape), 1):
        return None
    return c.op("scale", c.op("mean", x), by=weight)


def ratio_of_sums(c: Capture, y: Value) -> Value | None:
    """Rewrite `sum(loss * mask) / sum(mask)` with means. The divisor may be guarded against zero."""
    total, count = _summed(y.inputs[0]), y.inputs[1]
    while _only_guards(count):
        count = count.inputs[0]
    mask = _summed(count)
    if not total or not mask or mask.shape != total.shape:
        return None
    share = c.op("mean", c.op("cast", mask, to=total.dtype))
    return c.op("div", c.op("mean", total), share if count is y.inputs[1] else c.op("shift", share, by=1e-30))


def _only_guards(count: Value) -> bool:
    """Tell whether this op changes no count but zero."""
    if count.op == "maximum":
        whole = (mask := _summed(count.inputs[0])) is not None and _is_whole(mask)
        least = count.inputs[1]
        return whole and least.static and least.shape == () and bool(0 < least.array <= 1)
    return count.op == "cast" and count.dtype == FLOAT


def _is_whole(mask: Value) -> bool:
    return mask.dtype in ("int64", "bool") or (mask.op == "cast" and _is_whole(mask.inputs[0]))
