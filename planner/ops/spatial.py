"""Convolution and pooling, a tap of the window at a time."""

from collections.abc import Iterator
from itertools import product
from math import prod
from typing import Any

import numpy as np

from costmodel.records import Kernel
from planner.graph.ir import Array
from planner.ops.contraction import matmul_kernel
from planner.ops.op import Gradient, Work, define
from planner.ops.site import Site
from spmd_rules.library.spatial import Window, windows


def window_ways(site: Site) -> list[Window]:
    attrs, rank = site.attrs, len(site.input_shapes[0]) - 2
    if site.node.op in ("conv", "conv_transpose"):
        spacing = (attrs.get("stride", 1), attrs.get("padding", 0), attrs.get("dilation", 1))
        return windows(rank, site.input_shapes[1][2:], *spacing)
    return windows(rank, attrs["kernel"], attrs.get("stride") or attrs["kernel"], attrs.get("padding", 0))


def _sides(site: Site) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shape that the window moves over, and the one with an element for each of its steps.

    A transposed convolution is the input gradient of a plain one, so it has them the other way round.
    """
    given, result = site.input_shapes[0], site.output_shapes[0]
    return (result, given) if site.node.op == "conv_transpose" else (given, result)


def _padded(site: Site, x: Array, value: float = 0.0) -> Array:
    return np.pad(x, [(0, 0), (0, 0), *((way.before, way.after) for way in window_ways(site))], constant_values=value)


def _unpadded(site: Site, x: Array) -> Array:
    inside = [slice(way.before, way.before + size) for way, size in zip(window_ways(site), _sides(site)[0][2:])]
    return x[slice(None), slice(None), *inside]


def _taps(site: Site) -> Iterator[tuple[tuple[Any, ...], tuple[Any, ...]]]:
    """For each place in the window: its index in the weight, and the elements of the padded input that it meets."""
    ways, steps = window_ways(site), _sides(site)[1][2:]
    for tap in product(*(range(way.size) for way in ways)):
        starts = [at * way.dilation for at, way in zip(tap, ways)]
        met = [slice(start, start + way.stride * (n - 1) + 1, way.stride) for start, way, n in zip(starts, ways, steps)]
        yield (..., *tap), (..., *met)


def _by_group(site: Site, x: Array) -> Array:
    """[batch, groups, channels of a group, places]"""
    return x.reshape(x.shape[0], site.size("g"), x.shape[1] // site.size("g"), -1)


def _tap_matrices(site: Site, weight: Array) -> Array:
    return weight.reshape(site.size("g"), -1, weight.shape[1])


def _conv(site: Site, x: Array, weight: Array) -> Any:
    padded = _padded(site, x)
    terms = (_tap_matrices(site, weight[tap]) @ _by_group(site, padded[met]) for tap, met in _taps(site))
    return np.reshape(sum(terms), _sides(site)[1])


def _conv_input_gradient(site: Site, dy: Array, weight: Array) -> Array:
    dx = _padded(site, np.zeros(_sides(site)[0]))
    for tap, met in _taps(site):
        dx[met] += (_tap_matrices(site, weight[tap]).swapaxes(1, 2) @ _by_group(site, dy)).reshape(dx[met].shape)
    return _unpadded(site, dx)


def _conv_weight_gradient(site: Site, dy: Array, x: Array) -> Array:
    padded, dw = _padded(site, x), np.zeros(site.input_shapes[1])
    for tap, met in _taps(site):
        dw[tap] = (_by_group(site, dy) @ _by_group(site, padded[met]).swapaxes(2, 3)).sum(0).reshape(dw.shape[:2])
    return dw


def _as_matmul(site: Site) -> dict[str, int]:
    (batch, _, *space), (channels, *window) = _sides(site)[1], site.input_shapes[1]
    return {"places": batch * prod(space), "out": channels // site.size("g"), "window": prod(window)}


def _conv_flops(site: Site) -> float:
    return 2.0 * site.size("g") * prod(_as_matmul(site).values())


def _conv_work(m: str, n: str, k: str) -> Work:
    def work(site: Site, nbytes: float) -> list[Kernel]:
        sizes = _as_matmul(site)
        return [matmul_kernel(site, site.size("g"), sizes[m], sizes[n], sizes[k], nbytes)]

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
            lambda site, dy, x: _conv_weight_gradient(site, x, dy),
            (0,),
            work=_conv_work("out", "window", "places"),
        ),
    ],
    work=_conv_work("places", "window", "out"),
    flops=_conv_flops,
    heavy=True,
)


def _max_pool(site: Site, x: Array) -> Any:
    padded = _padded(site, x, -np.inf)
    return np.max([padded[met] for _, met in _taps(site)], axis=0)


def _max_pool_gradient(site: Site, dy: Array, x: Array, y: Array) -> Array:
    """As in PyTorch, the first of several equal maxima gets the gradient."""
    padded = _padded(site, x, -np.inf)
    dx, unclaimed = np.zeros_like(padded), np.ones(y.shape, dtype=bool)
    for _, met in _taps(site):
        wins = unclaimed & (padded[met] == y)
        dx[met] += dy * wins
        unclaimed &= ~wins
    return _unpadded(site, dx)


def _window_counts(site: Site) -> Any:
    ones = _padded(site, np.ones((1, 1, *site.input_shapes[0][2:])), float(site.attrs.get("count_padding", True)))
    return sum(ones[met] for _, met in _taps(site))


def _avg_pool(site: Site, x: Array) -> Any:
    padded = _padded(site, x)
    return sum(padded[met] for _, met in _taps(site)) / _window_counts(site)


def _avg_pool_gradient(site: Site, dy: Array) -> Array:
    dx, share = _padded(site, np.zeros(site.input_shapes[0])), dy / _window_counts(site)
    for _, met in _taps(site):
        dx[met] += share
    return _unpadded(site, dx)


define("max_pool", _max_pool, [Gradient((0,), _max_pool_gradient, (0,), (0,))])
define("avg_pool", _avg_pool, [Gradient((0,), _avg_pool_gradient)])
