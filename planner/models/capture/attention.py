"""Patterns for attention: written in plain ops, or given dense masks and repeated key heads."""

from functools import reduce
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from planner.models.capture.evaluation import compact
from planner.models.capture.flat import HUGE, Capture, Value
from planner.models.capture.matching import either_way, is_last_axis, number, swapped, unexpanded
from planner.models.capture.tidying import RESHAPES

_HIDING = -1e4  # added to a score, this or less hides the key


class _Scores(NamedTuple):
    product: Value
    scale: float
    masks: tuple[Value, ...] = ()
    softcap: float | None = None


def plain_attention(c: Capture, y: Value) -> Value | None:
    """Recognise softmax(q k' + mask) v, also with a sink among each head's scores."""
    weights, v = y.inputs
    attrs: dict[str, Any] = {"layout": "bhsd"}
    if weights.op == "dropout":
        weights, attrs["dropout"] = weights.inputs[0], weights.attrs["rate"]
    if any(y.attrs.values()):
        return None
    logits, sinks = _logits_and_sinks(weights)
    scores = logits and _scores(c, logits, 1.0)
    if not scores or scores.product.shape != weights.shape or len(y.shape) not in (3, 4):
        return None
    q, k = scores.product.inputs
    if not q.shape[:-2] == k.shape[:-2] == v.shape[:-2] or scores.product.attrs.get("transpose_a"):
        return None
    operands = [q, k if scores.product.attrs.get("transpose_b") else swapped(c, k, -2, -1), v]
    if scores.masks:
        operands.append(reduce(lambda a, b: c.op("add", a, b), scores.masks))
    if len(y.shape) == 3:
        operands = [c.op("unsqueeze", x, axes=[1]) if len(x.shape) == 3 else x for x in operands]
    attrs |= {"scale": scores.scale} | ({"softcap": scores.softcap} if scores.softcap else {})
    mixed = c.op("attention", *operands, **attrs)
    return _with_sinks(c, mixed, sinks) if sinks else c.op("reshape", mixed, shape=y.shape)


def _softmax_of(weights: Value) -> Value | None:
    along_rows = weights.op == "softmax" and is_last_axis(weights, weights.attrs.get("axis", -1))
    return weights.inputs[0] if along_rows else None


def _logits_and_sinks(weights: Value) -> tuple[Value | None, Value | None]:
    """Find the softmax's logits, and its sinks. A sink is one more column, which is dropped after the softmax."""
    if weights.op != "slice" or len(weights.shape) != 4:
        return _softmax_of(weights), None
    joined = _softmax_of(weights.inputs[0])
    if joined and joined.op == "concat" and len(joined.inputs) == 2 and weights.attrs["starts"] == [0]:
        logits, sinks = joined.inputs[0], unexpanded(joined.inputs[1])
        whole_logits = logits.shape == weights.shape and weights.attrs["steps"] == [1]
        if whole_logits and joined.shape[-1] == logits.shape[-1] + 1 and sinks.shape == (1, logits.shape[1], 1, 1):
            return logits, sinks
    return None, None


def _with_sinks(c: Capture, mixed: Value, sinks: Value) -> Value | None:
    """Give the attention its sinks. They take the mask's place, so `lean_attention` must have left no mask."""
    lean = mixed.inputs[0]
    if lean.op != "attention" or len(lean.inputs) > 3:
        return None
    return swapped(c, c.op("attention", *lean.inputs, sinks, **lean.attrs, sinks=True), 1, 2)


def _hides(value: Value) -> bool:
    return (number(value) or 0) <= _HIDING


def _hidden_unless(c: Capture, visible: Value) -> Value:
    return c.op("where", visible, c.constant(0.0), c.constant(-HUGE))


def _masked(c: Capture, value: Value) -> tuple[Value, Value] | None:
    """If the value is masked, return what is masked and where it is visible."""
    if value.op == "where" and _hides(value.inputs[2]):
        return value.inputs[1], value.inputs[0]
    if value.op == "where" and _hides(value.inputs[1]):
        return value.inputs[2], c.op("logical_not", value.inputs[0])
    return None


def _scores(c: Capture, value: Value, scale: float) -> _Scores | None:
    """Take `scale * value` apart."""
    if value.op == "matmul":
        return _Scores(value, scale)
    if value.op == "scale" and value.attrs["by"] > 0:
        return _scores(c, value.inputs[0], scale * value.attrs["by"])
    if value.op == "tanh" and (inner := _scores(c, value.inputs[0], scale)):
        return None if inner.masks or inner.softcap else inner._replace(softcap=scale)
    if (masked := _masked(c, value)) and (inner := _scores(c, masked[0], scale)):
        return inner._replace(masks=(*inner.masks, _hidden_unless(c, masked[1])))
    for rest, mask in either_way(value, "add"):
        if inner := _scores(c, rest, scale):
            return inner._replace(masks=(*inner.masks, mask if scale == 1 else c.op("scale", mask, by=scale)))
    return None


def lean_attention(c: Capture, y: Value) -> Value | None:
    """Rewrite attention with heads after tokens, each key head once, and attributes for a mask where they can be."""
    if y.attrs.get("layout") != "bhsd":
        return None
    q, k, v, *mask = y.inputs
    attrs = y.attrs | {"layout": "bshd", "scale": y.attrs.get("scale") or q.shape[-1] ** -0.5}
    while q.op == "scale":
        q, attrs["scale"] = q.inputs[0], attrs["scale"] * q.attrs["by"]
    if (keys := _distinct_heads(c, k)).shape[1] == (values := _distinct_heads(c, v)).shape[1]:
        k, v = keys, values
    if mask and not attrs.get("sinks"):
        left = []
        for term in (terms := _terms(c, mask[0])):
            band = _band(term) if term.static else None
            if band is None or (band and (q.shape[2] != k.shape[2] or attrs.get("window"))):
                left.append(_hidden_unless(c, term) if term.dtype == "bool" else term)
            else:
                attrs |= band
        left = left if len(left) < len(terms) else [unexpanded(mask[0])]
        mask = [reduce(lambda a, b: c.op("add", a, b), left)] if left else []
    return swapped(c, c.record("attention", [*(swapped(c, x, 1, 2) for x in (q, k, v)), *mask], attrs)[0], 1, 2)


def _distinct_heads(c: Capture, x: Value) -> Value:
    """Undo the repetition of each head for its group of query heads."""
    if x.op == "expand" and x.inputs[0].shape == (x.shape[0], 1, *x.shape[2:]):
        return x.inputs[0]
    if x.op == "transpose" and list(x.attrs.get("perm") or ()) == [0, 2, 1, 3]:
        once = _repeated_along(c, x.inputs[0], 2)
        return swapped(c, once, 1, 2) if once else x
    return _repeated_along(c, x, 1) or x


def _repeated_along(c: Capture, x: Value, axis: int) -> Value | None:
    if x.op in RESHAPES and (grouped := x.inputs[0]).op == "expand" and len(grouped.shape) == 5:
        before, heads, after = x.shape[:axis], grouped.shape[axis], x.shape[axis + 1 :]
        if grouped.inputs[0].shape == (*before, heads, 1, *after) and grouped.shape[axis + 2 :] == after:
            return c.op("reshape", grouped.inputs[0], shape=(*before, heads, *after))
    return None


def _terms(c: Capture, mask: Value) -> list[Value]:
    """Split a mask into biases that are added to the scores, and conditions that a key must meet to be seen."""
    mask = unexpanded(mask)
    if masked := _masked(c, mask):
        return [*_terms(c, masked[0]), *_terms(c, masked[1])]
    if mask.op == "logical_and" or (mask.op == "add" and mask.dtype != "bool"):
        return [mask] if mask.static and _band(mask) is not None else [t for x in mask.inputs for t in _terms(c, x)]
    return [mask]


_bands: WeakKeyDictionary[Value, dict[str, Any] | None] = WeakKeyDictionary()


def _band(mask: Value) -> dict[str, Any] | None:
    """Cache `_band_of`, since all layers share one mask, which is large."""
    if mask not in _bands:
        _bands[mask] = _band_of(mask)
    return _bands[mask]


def _band_of(mask: Value) -> dict[str, Any] | None:
    """Find the attributes that have the effect of a static mask, if there are any."""
    array = compact(mask.array)
    visible = array if mask.dtype == "bool" else array == 0
    if mask.dtype != "bool" and not (visible | (array <= _HIDING)).all():
        return None
    if visible.all():
        return {}
    length = visible.shape[-1] if visible.ndim > 1 else 0
    if visible.size != length**2 or visible.shape[-2] != length:
        return None
    visible = visible.reshape(length, length)
    window, causal = int(visible[-1].sum()), not visible[0, 1]
    if (
        visible != np.tri(length, k=0 if causal else window - 1, dtype=bool) & ~np.tri(length, k=-window, dtype=bool)
    ).any():
        return None
    return ({"causal": True} if causal else {}) | ({"window": window} if window < length else {})
