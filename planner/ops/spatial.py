"""Convolution and pooling, a tap of the window at a time."""

from collections.abc import Iterator
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np

from costmodel.records import Kernel
from planner.graph.ir import Array
from planner.ops.contraction import matmul_kernel
from planner.ops.local_op import LocalOp
from planner.ops.op import Gradient, Work, define
from spmd_rules.library.spatial import Window, windows


def window_ways(local_op: LocalOp) -> list[Window]:
    attrs, rank = local_op.attrs, len(local_op.input_shapes[0]) - 2
    if local_op.node.op in ("conv", "conv_transpose"):
        spacing = (attrs.get("stride", 1), attrs.get("padding", 0), attrs.get("dilation", 1))
        return windows(rank, local_op.input_shapes[1][2:], *spacing)
    return windows(rank, attrs["kernel"], attrs.get("stride") or attrs["kernel"], attrs.get("padding", 0))


class _Sides(NamedTuple):
    """The window moves over the shape `covered`, and the shape `steps` has an element for each of its steps."""

    covered: tuple[int, ...]
    steps: tuple[int, ...]


def _sides(local_op: LocalOp) -> _Sides:
    """A transposed convolution is the input gradient of a plain one, so it has its sides the other way round."""
    given, result = local_op.input_shapes[0], local_op.output_shapes[0]
    return _Sides(result, given) if local_op.node.op == "conv_transpose" else _Sides(given, result)


def _padded(local_op: LocalOp, x: Array, value: float = 0.0) -> Array:
    return np.pad(
        x, [(0, 0), (0, 0), *((way.before, way.after) for way in window_ways(local_op))], constant_values=value
    )


def _unpadded(local_op: LocalOp, x: Array) -> Array:
    _, _, *space = _sides(local_op).covered
    inside = [slice(way.before, way.before + size) for way, size in zip(window_ways(local_op), space)]
    return x[slice(None), slice(None), *inside]


def _taps(local_op: LocalOp) -> Iterator[tuple[tuple[Any, ...], tuple[Any, ...]]]:
    """Yield, for each place in the window, its index in the weight and the elements of the padded input it meets."""
    ways, steps = window_ways(local_op), _sides(local_op).steps[2:]
    for tap in product(*(range(way.size) for way in ways)):
        starts = [at * way.dilation for at, way in zip(tap, ways)]
        met = [slice(start, start + way.stride * (n - 1) + 1, way.stride) for start, way, n in zip(starts, ways, steps)]
        yield (..., *tap), (..., *met)


def _by_group(local_op: LocalOp, x: Array) -> Array:
    """Reshape to [batch, groups, channels of a group, places]."""
    return x.reshape(x.shape[0], local_op.size("g"), x.shape[1] // local_op.size("g"), -1)


def _tap_matrices(local_op: LocalOp, weight: Array) -> Array:
    return weight.reshape(local_op.size("g"), -1, weight.shape[1])


def _conv(local_op: LocalOp, x: Array, weight: Array) -> Any:
    padded = _padded(local_op, x)
    terms = (_tap_matrices(local_op, weight[tap]) @ _by_group(local_op, padded[met]) for tap, met in _taps(local_op))
    return np.reshape(sum(terms), _sides(local_op).steps)


def _conv_input_gradient(local_op: LocalOp, dy: Array, weight: Array) -> Array:
    dx = _padded(local_op, np.zeros(_sides(local_op).covered))
    for tap, met in _taps(local_op):
        dx[met] += (_tap_matrices(local_op, weight[tap]).swapaxes(1, 2) @ _by_group(local_op, dy)).reshape(
            dx[met].shape
        )
    return _unpadded(local_op, dx)


def _conv_weight_gradient(local_op: LocalOp, dy: Array, x: Array) -> Array:
    padded, dw = _padded(local_op, x), np.zeros(local_op.input_shapes[1])
    for tap, met in _taps(local_op):
        dw[tap] = (
            (_by_group(local_op, dy) @ _by_group(local_op, padded[met]).swapaxes(2, 3)).sum(0).reshape(dw.shape[:2])
        )
    return dw


def _as_matmul(local_op: LocalOp) -> dict[str, int]:
    (batch, _, *space), (channels, *window) = _sides(local_op).steps, local_op.input_shapes[1]
    return {"places": batch * prod(space), "out": channels // local_op.size("g"), "window": prod(window)}


def _conv_flops(local_op: LocalOp) -> float:
    return 2.0 * local_op.size("g") * prod(_as_matmul(local_op).values())


def _conv_work(m: str, n: str, k: str) -> Work:
    def work(local_op: LocalOp, nbytes: float) -> list[Kernel]:
        sizes = _as_matmul(local_op)
        return [matmul_kernel(local_op, local_op.size("g"), sizes[m], sizes[n], sizes[k], nbytes)]

    return work


define(
    "conv",
    _conv,
    [
        Gradient((0,), _conv_input_gradient, (1,), work=_conv_work("places", "window", "out")),
        Gradient((1,), _conv_weight_gradient, (0,), work=_conv_work("out", "window", "places")),
    ],
    work=_conv_work("places", "out", "window"),
    flops=_conv_flops,
    heavy=True,
)
define(
    "conv_transpose",
    _conv_input_gradient,
    [
        Gradient((0,), _conv, (1,), work=_conv_work("places", "out", "window")),
        Gradient(
            (1,),
            lambda local_op, dy, x: _conv_weight_gradient(local_op, x, dy),
            (0,),
            work=_conv_work("out", "window", "places"),
        ),
    ],
    work=_conv_work("places", "window", "out"),
    flops=_conv_flops,
    heavy=True,
)


def _max_pool(local_op: LocalOp, x: Array) -> Any:
    padded = _padded(local_op, x, -np.inf)
    return np.max([padded[met] for _, met in _taps(local_op)], axis=0)


def _max_pool_gradient(local_op: LocalOp, dy: Array, x: Array, y: Array) -> Array:
    """As in PyTorch, the first of several equal maxima gets the gradient."""
    padded = _padded(local_op, x, -np.inf)
    dx, unclaimed = np.zeros_like(padded), np.ones(y.shape, dtype=bool)
    for _, met in _taps(local_op):
        wins = unclaimed & (padded[met] == y)
        dx[met] += dy * wins
        unclaimed &= ~wins
    return _unpadded(local_op, dx)


def _window_counts(local_op: LocalOp) -> Any:
    padding = 1.0 if local_op.attrs.get("count_padding", True) else 0.0
    ones = _padded(local_op, np.ones((1, 1, *local_op.input_shapes[0][2:])), padding)
    return sum(ones[met] for _, met in _taps(local_op))


def _avg_pool(local_op: LocalOp, x: Array) -> Any:
    padded = _padded(local_op, x)
    return sum(padded[met] for _, met in _taps(local_op)) / _window_counts(local_op)


def _avg_pool_gradient(local_op: LocalOp, dy: Array) -> Array:
    dx, share = _padded(local_op, np.zeros(local_op.input_shapes[0])), dy / _window_counts(local_op)
    for _, met in _taps(local_op):
        dx[met] += share
    return _unpadded(local_op, dx)


define("max_pool", _max_pool, [Gradient((0,), _max_pool_gradient, (0,), (0,))])
define("avg_pool", _avg_pool, [Gradient((0,), _avg_pool_gradient)])
