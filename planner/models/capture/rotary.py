"""Patterns for rotary positions, whose tables of sines and cosines become a list of frequencies."""

from collections.abc import Iterator
from itertools import product

import numpy as np

from planner.models.capture.evaluation import compact
from planner.models.capture.flat import Capture, Value
from planner.models.capture.matching import either_way, is_last_axis, swapped
from planner.models.capture.tidying import RESHAPES

_TABLE_TOLERANCE = 2e-3  # float32 angles, thousands of turns on


def rotary_as_sum(c: Capture, y: Value) -> Value | None:
    """Recognise `x * cos + rotated(x) * sin`."""
    for straight, crossed in either_way(y, "add"):
        for (x, cos), (rotated, sin) in product(either_way(straight, "mul"), either_way(crossed, "mul")):
            interleaved = rotated.op in RESHAPES
            joined = rotated.inputs[0] if interleaved else rotated
            if _is_pair(joined) and x.shape == y.shape == rotated.shape:
                second, first = (
                    part.inputs[0] if interleaved and part.op in RESHAPES else part for part in joined.inputs
                )
                paired = not interleaved or joined.shape[-1] == 2
                if paired and second.op == "neg" and _halved(first, second.inputs[0], interleaved) is x:
                    return _rotary(c, x, cos, sin, interleaved)
    return None


def rotary_as_halves(c: Capture, y: Value) -> Value | None:
    """Recognise the concatenation of `a * cos - b * sin` and `b * cos + a * sin`."""
    for a, b, cos, sin in _turned(*y.inputs) if _is_pair(y) else ():
        if (x := _halved(a, b, interleaved=False)) and x.shape == y.shape:
            return _rotary(c, x, c.op("concat", cos, cos, axis=-1), c.op("concat", sin, sin, axis=-1), False)
    return None


def rotary_as_pairs(c: Capture, y: Value) -> Value | None:
    """Recognise `a * cos - b * sin` stacked in pairs with `b * cos + a * sin`, as a complex product gives them."""
    if not _is_pair(y) or y.shape[-1] != 2 or any(part.op not in RESHAPES for part in y.inputs):
        return None
    shape = (*y.shape[:-2], 2 * y.shape[-2])
    for a, b, cos, sin in _turned(*(part.inputs[0] for part in y.inputs)):
        picked = a.op in RESHAPES and b.op in RESHAPES
        x = _halved(a.inputs[0], b.inputs[0], interleaved=False) if picked else _halved(a, b, interleaved=True)
        if x and x.shape == (y.shape if picked else shape) and a.shape == y.shape[:-1] and cos.static and sin.static:
            cos, sin = (c.constant(np.repeat(compact(table.array), 2, -1)) for table in (cos, sin))
            turned = cos.shape[-1] == shape[-1] and _rotary(c, c.op("reshape", x, shape=shape), cos, sin, True)
            return c.op("reshape", turned, shape=y.shape) if turned else None
    return None


def _turned(first: Value, second: Value) -> Iterator[tuple[Value, Value, Value, Value]]:
    """Yield each way to read these two as a * cos - b * sin and b * cos + a * sin."""
    if (first.op, second.op) == ("sub", "add"):
        terms = {frozenset(term.inputs) for term in second.inputs if term.op == "mul"}
        for (a, cos), (b, sin) in product(*(either_way(term, "mul") for term in first.inputs)):
            if terms == {frozenset((b, cos)), frozenset((a, sin))}:
                yield a, b, cos, sin


def _is_pair(value: Value) -> bool:
    return value.op == "concat" and len(value.inputs) == 2 and is_last_axis(value, value.attrs.get("axis", 0))


def _halves(size: int, interleaved: bool) -> list[range]:
    return [range(0, size, 2), range(1, size, 2)] if interleaved else [range(size // 2), range(size // 2, size)]


def _halved(first: Value, second: Value, interleaved: bool) -> Value | None:
    """Find the tensor whose features are these two halves."""
    if first.op not in ("slice", "split") or first.inputs != second.inputs or first.shape != second.shape:
        return None
    x = first.inputs[0]
    return x if [_features(first), _features(second)] == _halves(x.shape[-1], interleaved) else None


def _features(part: Value) -> range | None:
    features, attrs = range(part.inputs[0].shape[-1]), part.attrs
    if part.op == "slice" and len(attrs["axes"]) == 1 and is_last_axis(part, attrs["axes"][0]):
        return features[attrs["starts"][0] : attrs["ends"][0] : attrs["steps"][0]]
    if part.step and part.op == "split" and is_last_axis(part, attrs.get("axis", 0)):
        start = sum(value.shape[-1] for value in part.step.outputs[: part.step.outputs.index(part)])
        return features[start : start + part.shape[-1]]
    return None


def _rotary(c: Capture, x: Value, cos: Value, sin: Value, interleaved: bool) -> Value | None:
    if len(x.shape) != 4 or not (cos.static and sin.static):
        return None
    table = compact(np.broadcast_to(compact(cos.array) + 1j * compact(sin.array), x.shape))
    varying = [axis for axis in range(3) if table.shape[axis] > 1]
    if varying not in ([1], [2]):
        return None
    turns = np.broadcast_to(table.reshape(x.shape[varying[0]], -1), (x.shape[varying[0]], x.shape[-1]))
    first, second = (turns[:, half] for half in _halves(x.shape[-1], interleaved))
    gain, frequencies = float(abs(first[0, 0])), np.angle(first[1])
    expected = gain * np.exp(1j * np.arange(len(turns))[:, None] * frequencies)
    if max(np.abs(half - expected).max() for half in (first, second)) > _TABLE_TOLERANCE:
        return None
    attrs = {"frequencies": frequencies.tolist(), "gain": gain, "interleaved": interleaved}
    return swapped(c, c.record("rotary", [swapped(c, x, 1, varying[0])], attrs)[0], 1, varying[0])
