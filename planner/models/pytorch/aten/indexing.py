"""Lookups by integer indices."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from planner.models.capture import Value
from planner.models.capture.no_rule import require
from planner.models.pytorch.aten.table import ATEN, Call, row

_BAG_MODES = ("sum", "mean", "max")


@row("embedding")
def _embedding(t: Call, table: Value, ids: Value, padding_idx: int = -1, by_frequency: bool = False, *_: Any) -> Value:
    """A sparse gradient is planned as a dense one."""
    require(not by_frequency)
    return t.op("embedding", ids, table, padding_idx=padding_idx if padding_idx >= 0 else None)


@row("embedding_bag _embedding_bag")
def _embedding_bag(
    t: Call,
    table: Value,
    ids: Value,
    offsets: Value,
    by_frequency: bool = False,
    mode: int = 0,
    sparse: bool = False,
    weights: Value | None = None,
    last_offset: bool = False,
    padding_idx: int | None = None,
) -> Value:
    """Only bags of one size have a rule. Two-dimensional ids give such bags."""
    bags, size = t.shape[0], ids.shape[0] // t.shape[0]
    require(offsets.static and np.array_equal(offsets.array, np.arange(0, ids.shape[0], size or 1)))
    ids = t.reshape(ids, (bags, size))
    rows = _embedding(t, table, ids, -1, by_frequency)
    if weights:
        rows = t.op("mul", rows, t.reshape(weights, (bags, size, 1)))
    if padding_idx is None or padding_idx < 0:
        return t.op(_BAG_MODES[mode], rows, axes=[1])
    require(_BAG_MODES[mode] != "max")
    present = t.cast(t.op("not_equal", t.reshape(ids, (bags, size, 1)), padding_idx))
    total = t.op("sum", t.op("mul", rows, present), axes=[1])
    return t.op("div", total, t.op("maximum", t.op("sum", present, axes=[1]), 1.0)) if mode else total


ATEN.update(
    index_select=lambda t, x, dim, index: t.reshape(t.op("gather", x, index, axis=dim)),
    gather=lambda t, x, dim, index, sparse_grad=False: t.op("take_along_axis", x, index, axis=dim),
)


@row("index_put")
def _index_put(t: Call, x: Value, given: Sequence[Value | None], new: Value, accumulate: bool = False) -> Value:
    """Only `x[mask] = new` has a rule, where all the chosen places get the same value."""
    mask = given[0]
    require(len(given) == 1 and mask and mask.dtype == "bool" and not accumulate)
    assert mask
    rest = len(x.shape) - len(mask.shape)
    require(len(new.shape) <= rest)
    return t.op("where", t.reshape(mask, (*mask.shape, *[1] * rest)), t.cast(new), x)


def _counts_along(index: Value, size: int, rank: int) -> int | None:
    """Find the axis, of `rank` axes, along which an index is 0, 1, 2, ... over a whole dimension."""
    if index.static and size in index.shape and np.array_equal(index.array.ravel(), np.arange(size)):
        return index.shape.index(size) + rank - len(index.shape)
    return None


@row("index")
def _index(t: Call, x: Value, given: Sequence[Value | None]) -> Value:
    indices = [index for index in given if index]
    first = given.index(indices[0])
    last = first + len(indices)
    require(all(given[first:last]) and all(index.dtype == "int64" for index in indices))
    shape, sizes = np.broadcast_shapes(*(index.shape for index in indices)), x.shape[first:last]
    axes = [_counts_along(index, size, len(shape)) for index, size in zip(indices, sizes)]
    if axes == sorted({axis for axis in axes if axis is not None}):
        return t.reshape(x)
    if first == axes[0] == 0 and len(indices) == 2:  # x[arange(batch), places]
        rest = x.shape[2:]
        places = t.reshape(t.expand(indices[1], shape), (shape[0], -1, *[1] * len(rest)))
        return t.reshape(t.op("take_along_axis", x, t.expand(places, (*places.shape[:2], *rest)), axis=1))
    if len(indices) == 1:
        return t.op("gather", x, indices[0], axis=first)
    require(all(index.static for index in indices))
    flat = np.ravel_multi_index([index.array for index in indices], sizes, mode="wrap")
    return t.op("gather", t.reshape(x, (*x.shape[:first], -1, *x.shape[last:])), flat, axis=first)
