"""Patterns that remove what does nothing, and give each computation one spelling."""

from itertools import accumulate

from planner.graph.ir import FLOAT
from planner.models.capture.flat import Capture, Value
from planner.models.capture.matching import number, unexpanded
from spmd_rules.notation import axes_of

RESHAPES = ("identity", "reshape", "squeeze", "unsqueeze")
_NEUTRAL = {"scale": ("by", 1), "shift": ("by", 0), "power": ("by", 1), "dropout": ("rate", 0)}
_WITH_NUMBER = {"add": "shift", "sub": "shift", "mul": "scale", "div": "scale"}


def without_effect(c: Capture, y: Value) -> Value | None:
    x = y.inputs[0]
    if y.op in _NEUTRAL:
        attribute, neutral = _NEUTRAL[y.op]
        idle = y.attrs[attribute] == neutral
    else:
        idle = len(y.inputs) == 1 and not y.attrs.get("axes" if y.op == "slice" else "")
    return x if idle and (x.shape, x.dtype) == (y.shape, y.dtype) else None


def merged_reshapes(c: Capture, y: Value) -> Value | None:
    x = y.inputs[0]
    return c.op("reshape", x.inputs[0], shape=y.shape) if x.op in RESHAPES else None


def part_of_concat(c: Capture, y: Value) -> Value | None:
    """Replace a slice of a concatenation by the part that it takes."""
    joined, rank = y.inputs[0], len(y.shape)
    if joined.op != "concat" or y.attrs["steps"] != [1]:
        return None
    (axis,) = axes_of(y.attrs["axes"], rank)
    if [axis] != axes_of(joined.attrs.get("axis", 0), rank):
        return None
    starts = accumulate((part.shape[axis] for part in joined.inputs), initial=0)
    part = dict(zip(starts, joined.inputs)).get(y.attrs["starts"][0])
    return part if part and (part.shape, part.dtype) == (y.shape, y.dtype) else None


def _order(y: Value) -> list[int]:
    rank = len(y.shape)
    return list(range(rank))[::-1] if y.attrs.get("perm") is None else axes_of(y.attrs["perm"], rank)


def merged_transposes(c: Capture, y: Value) -> Value | None:
    x, order = y.inputs[0], _order(y)
    if order == sorted(order):
        return x
    return c.op("transpose", x.inputs[0], perm=[_order(x)[at] for at in order]) if x.op == "transpose" else None


def transposed_weight(c: Capture, y: Value) -> Value | None:
    x, weight = y.inputs
    if weight.op == "transpose" and weight.inputs[0].kind == "parameter" and len(weight.shape) == 2:
        return c.record("matmul", [x, *weight.inputs], y.attrs | {"transpose_b": not y.attrs.get("transpose_b")})[0]
    return None


def with_number(c: Capture, y: Value) -> Value | None:
    """Turn a constant operand that is a single number into an attribute."""
    a, b = y.inputs
    x, by = (b, number(a)) if a.static else (a, number(b))
    if by is None or x.dtype == "bool" or (y.op == "div" and by == 0):
        return None
    by = float(by) if y.dtype == FLOAT else by
    if y.op == "sub":
        x, by = (c.op("neg", x), by) if a.static else (x, -by)
    elif y.op == "div":
        x, by = (c.op("reciprocal", x), by) if a.static else (x, 1 / by)
    return c.op("expand", c.op(_WITH_NUMBER[str(y.op)], x, by=by), shape=y.shape)


def named_power(c: Capture, y: Value) -> Value | None:
    op = {2: "square", 0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}.get(y.attrs["by"])
    return c.op(op, *y.inputs) if op and y.dtype == FLOAT else None


def self_product(c: Capture, y: Value) -> Value | None:
    return c.op("square", y.inputs[0]) if y.inputs[0] is y.inputs[1] and y.dtype == FLOAT else None


def inverse_root(c: Capture, y: Value) -> Value | None:
    divisor = y.inputs[-1]
    if divisor.op != "sqrt":
        return None
    gain = c.op("rsqrt", *divisor.inputs)
    return c.op("mul", y.inputs[0], gain) if y.op == "div" else gain


def unshifted_softmax(c: Capture, y: Value) -> Value | None:
    """Drop a shift of the whole row, such as by its maximum, since that does not change its softmax."""
    shifted = y.inputs[0]
    if shifted.op != "sub" or shifted.inputs[0].shape != y.shape or len(shifted.inputs[1].shape) != len(y.shape):
        return None
    by = shifted.inputs[1]
    made_of_the_row = by.shape[y.attrs.get("axis", -1)] == 1 and by.depth > shifted.inputs[0].depth
    return c.op("softmax", shifted.inputs[0], **y.attrs) if made_of_the_row else None


def late_expansion(c: Capture, y: Value) -> Value | None:
    """Move an expansion after an elementwise op, which broadcasts by itself."""
    if all(x.op != "expand" for x in y.inputs):
        return None
    return c.op("expand", c.op(str(y.op), *map(unexpanded, y.inputs), **y.attrs), shape=y.shape)
