"""Ops that move elements without changing them. Sizes come from the site, never from the attributes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from planner.graph.ir import Array, Node
from planner.ops.elementwise import sum_to
from planner.ops.op import Gradient, define
from planner.ops.site import Site
from spmd_rules.notation import axes_of

for _name in ("identity", "reshape", "squeeze", "unsqueeze"):
    define(
        _name,
        lambda site, x: x.reshape(site.output_shapes[0]),
        [Gradient((0,), lambda site, dy: dy.reshape(site.input_shapes[0]), view=True)],
        view=True,
        rearranges=True,
    )


def permutation(site: Site) -> list[int]:
    rank = len(site.input_shapes[0])
    return list(range(rank))[::-1] if site.attrs.get("perm") is None else axes_of(site.attrs["perm"], rank)


define(
    "transpose",
    lambda site, x: x.transpose(permutation(site)),
    [Gradient((0,), lambda site, dy: dy.transpose(np.argsort(permutation(site)).tolist()), view=True)],
    view=True,
    rearranges=True,
)
define(
    "expand",
    lambda site, x: np.broadcast_to(x, site.output_shapes[0]),
    [Gradient((0,), lambda site, dy: sum_to(dy, site.input_shapes[0]))],
    view=True,
    rearranges=True,
)


def _join(site: Site, *parts: Array) -> Array:
    return np.concatenate(parts, site.attrs.get("axis", 0))


def _part(site: Site, whole: Array, shapes: Sequence[tuple[int, ...]]) -> tuple[Array, ...]:
    axis = site.attrs.get("axis", 0)
    return tuple(np.split(whole, np.cumsum([shape[axis] for shape in shapes])[:-1], axis))


def _concat_gradients(node: Node) -> list[Gradient]:
    return [Gradient(tuple(range(len(node.inputs))), lambda site, dy: _part(site, dy, site.input_shapes), view=True)]


define("concat", _join, _concat_gradients)
define("split", lambda s, x: _part(s, x, s.output_shapes), [Gradient((0,), _join)], view=True, rearranges=True)


def _drop_whole_axes(shapes: Sequence[tuple[int, ...]], attrs: dict[str, Any]) -> dict[str, Any]:
    """An axis that is taken whole may be cut or resized, and its bounds would then be wrong."""
    columns = [attrs.get(key) or [] for key in ("axes", "starts", "ends")]
    columns.append(attrs.get("steps") or [1] * len(columns[0]))
    if len(set(map(len, columns))) > 1 or 0 in columns[3]:
        return attrs  # for the rule to refuse
    indices = [range(shapes[0][axis]) for axis in axes_of(columns[0], len(shapes[0]))]
    rows = [row for row, full in zip(zip(*columns), indices) if full[slice(*row[1:])] != full]
    return {key: [row[i] for row in rows] for i, key in enumerate(("axes", "starts", "ends", "steps"))}


def slice_window(site: Site) -> tuple[slice, ...]:
    window = [slice(None)] * len(site.input_shapes[0])
    for axis, *bounds in zip(*(site.attrs[key] for key in ("axes", "starts", "ends", "steps"))):
        window[axis] = slice(*bounds)
    return tuple(window)


def _slice_gradient(site: Site, dy: Array) -> Array:
    dx = np.zeros(site.input_shapes[0])
    dx[slice_window(site)] = dy
    return dx


define(
    "slice",
    lambda site, x: x[slice_window(site)],
    [Gradient((0,), _slice_gradient)],
    prepare=_drop_whole_axes,
    view=True,
    rearranges=True,
)
