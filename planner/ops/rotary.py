"""Rotary positions, which turn each pair of a head's features by an angle that grows with the token's position."""

from typing import Any

import numpy as np

from planner.graph.ir import Array
from planner.ops.local_op import LocalOp
from planner.ops.op import Gradient, Unfused, define
from spmd_rules import ShardingError
from spmd_rules.notation import Shape, declare, rule_of
from spmd_rules.rule import Rule


@rule_of("rotary")
def _rotary_rule(
    shapes: list[Shape],
    frequencies: Any,
    gain: Any = 1.0,
    interleaved: bool = False,
    start: int = 0,
    short_length: Any = None,
    long_frequencies: Any = None,
    stretch: Any = None,
) -> Rule:
    """x is [batch, seq, heads, d]. From `start`, 2 * len(frequencies) features turn, in halves or `interleaved` pairs.

    A sequence longer than `short_length` takes the `long_frequencies`, or has them slowed by dynamic NTK's `stretch`.
    A second input, [seq, axes], gives each token's place in a grid, whose axes share out the frequencies.
    """
    lists = frequencies["by_repeat"] if isinstance(frequencies, dict) else [frequencies]
    if any(start + 2 * len(one) > shapes[0][-1] for one in lists):
        raise ShardingError(f"a head of {shapes[0][-1]} features has room for half as many frequencies")
    notation, grid = ("b s h d, s a -> b s h d", (1,)) if len(shapes) > 1 else ("b s h d -> b s h d", ())
    return declare(notation, shapes, whole="d a", fixed="a", linear=((0,),), no_gradient=grid)


def rotary_rates(local_op: LocalOp) -> Any:
    short, length = local_op.attr("short_length"), local_op.full_count(local_op.node.labels("s"))
    if not short or length <= short:
        return np.array(local_op.attr("frequencies"))
    frequencies = np.array(local_op.attr("long_frequencies") or local_op.attr("frequencies"))
    slowing = 1 + (local_op.attr("stretch") or 0) * (length / short - 1)
    return frequencies / slowing ** np.linspace(0, 1, len(frequencies))


def axis_of_each(frequencies: int, axes: int) -> Array:
    return np.arange(frequencies) * axes // frequencies


def _turn(local_op: LocalOp, x: Array, direction: int, *grid: Array) -> Array:
    # A miniature's head is narrower than the attributes expect: as many pairs turn as it has room for.
    start = min(local_op.attrs.get("start", 0), x.shape[-1] - 2)
    frequencies = rotary_rates(local_op)[: (x.shape[-1] - start) // 2]
    places = grid[0] if grid else local_op.index(local_op.node.labels("s"))[:, None]
    angles = direction * places[:, None, axis_of_each(len(frequencies), places.shape[1])] * frequencies
    gain, n = local_op.attr("gain", 1.0), len(frequencies)
    cos, sin = np.cos(angles) * gain, np.sin(angles) * gain
    if local_op.attrs.get("interleaved"):
        first, second = slice(0, 2 * n, 2), slice(1, 2 * n, 2)
    else:
        first, second = slice(n), slice(n, 2 * n)
    y = x.copy()
    turning = y[..., start:]
    a, b = turning[..., first], turning[..., second]
    turning[..., first], turning[..., second] = a * cos - b * sin, b * cos + a * sin
    return y


def _turn_back(local_op: LocalOp, dy: Array, *grid: Array) -> Array:
    return _turn(local_op, dy, -1, *grid)


define(
    "rotary",
    lambda local_op, x, *grid: _turn(local_op, x, 1, *grid),
    lambda node: [Gradient((0,), _turn_back, tuple(range(1, len(node.inputs))))],
    # Negate a half, join the halves, and add two products.
    unfused=Unfused(launches=5, passes=5),
)
