"""Lookups by index."""

from collections.abc import Callable
from functools import partial
from math import prod

import numpy as np

from planner.graph.ir import Array
from planner.models.capture import Value
from planner.models.capture.evaluation import compact
from planner.models.capture.no_rule import NoRuleError, require
from planner.models.onnx.call import Call
from planner.models.onnx.translators.table import translates


def _spread(call: Call, pick: Callable[[Array, Array], Array]) -> Value | None:
    """A lookup that takes every element in order, as exporters index a mask, is only a broadcast."""
    x, indices = call[0], call.operands[1]
    if not isinstance(indices, np.ndarray) or x.kind == "parameter":
        return None
    places = np.arange(prod(x.shape))
    picked = pick(places.reshape(x.shape), indices)
    if not np.array_equal((small := compact(picked)).ravel(), places):
        return None
    while x.op == "reshape":
        x = x.inputs[0]
    return call.expand(call.reshape(x, small.shape), picked.shape)


def _indices(call: Call, length: int) -> Value:
    """Return the indices. Negative ones that are known at import are counted from the start instead."""
    given = call.operands[1]
    return (
        call.capture.constant(np.where(given < 0, given + length, given)) if isinstance(given, np.ndarray) else call[1]
    )


@translates("Gather")
def _gather(call: Call) -> Value:
    x, axis, given = call[0], call.setting("axis", 0), call.operands[1]
    if isinstance(given, np.ndarray) and given.ndim == 0:
        start = range(x.shape[axis])[given.item()]
        return call.op("squeeze", call.op("slice", x, axes=[axis], starts=[start], ends=[start + 1]), axes=[axis])
    indices = _indices(call, x.shape[axis])
    if x.kind == "parameter" and len(x.shape) == 2 and axis in (0, -2):
        return call.op("embedding", indices, x)
    return _spread(call, partial(np.take, axis=axis)) or call.op("gather", x, indices, axis=axis)


@translates("GatherElements")
def _gather_elements(call: Call) -> Value:
    axis = call.setting("axis", 0)
    return call.op("take_along_axis", call[0], _indices(call, call[0].shape[axis]), axis=axis)


@translates("GatherND")
def _gather_nd(call: Call) -> Value:
    require(not call.setting("batch_dims"))
    if spread := _spread(call, lambda data, indices: np.asarray(data[tuple(np.moveaxis(indices, -1, 0))])):
        return spread
    raise NoRuleError
