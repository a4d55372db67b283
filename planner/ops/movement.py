"""Ops that move elements without changing them. Sizes come from the local op, never from the attributes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from planner.graph.ir import Array, Node
from planner.ops.elementwise import sum_to
from planner.ops.local_op import LocalOp
from planner.ops.op import Gradient, define
from spmd_rules.notation import Shape, axes_of, declare, dim_labels, rule_of, written
from spmd_rules.rule import Rule

for _name in ("identity", "reshape", "squeeze", "unsqueeze"):
    define(
        _name,
        lambda local_op, x: x.reshape(local_op.output_shapes[0]),
        [Gradient((0,), lambda local_op, dy: dy.reshape(local_op.input_shapes[0]), view=True)],
        view=True,
        rearranges=True,
    )


def permutation(local_op: LocalOp) -> list[int]:
    rank = len(local_op.input_shapes[0])
    return list(range(rank))[::-1] if local_op.attrs.get("perm") is None else axes_of(local_op.attrs["perm"], rank)


define(
    "transpose",
    lambda local_op, x: x.transpose(permutation(local_op)),
    [Gradient((0,), lambda local_op, dy: dy.transpose(np.argsort(permutation(local_op)).tolist()), view=True)],
    view=True,
    rearranges=True,
)
define(
    "expand",
    lambda local_op, x: np.broadcast_to(x, local_op.output_shapes[0]),
    [Gradient((0,), lambda local_op, dy: sum_to(dy, local_op.input_shapes[0]))],
    view=True,
    rearranges=True,
)


def _join(local_op: LocalOp, *parts: Array) -> Array:
    return np.concatenate(parts, local_op.attrs.get("axis", 0))


def _part(local_op: LocalOp, whole: Array, shapes: Sequence[tuple[int, ...]]) -> tuple[Array, ...]:
    axis = local_op.attrs.get("axis", 0)
    return tuple(np.split(whole, np.cumsum([shape[axis] for shape in shapes])[:-1], axis))


def _concat_gradients(node: Node) -> list[Gradient]:
    return [
        Gradient(
            tuple(range(len(node.inputs))), lambda local_op, dy: _part(local_op, dy, local_op.input_shapes), view=True
        )
    ]


define("concat", _join, _concat_gradients)
define(
    "split",
    lambda local_op, x: _part(local_op, x, local_op.output_shapes),
    [Gradient((0,), _join)],
    view=True,
    rearranges=True,
)


def _drop_whole_axes(shapes: Sequence[tuple[int, ...]], attrs: dict[str, Any]) -> dict[str, Any]:
    """An axis that is taken whole may be cut or resized, and its bounds would then be wrong."""
    axes, starts, ends = (attrs.get(key) or [] for key in ("axes", "starts", "ends"))
    steps = attrs.get("steps") or [1] * len(axes)
    if not len(axes) == len(starts) == len(ends) == len(steps) or 0 in steps:
        return attrs  # for the rule to refuse
    indices = [range(shapes[0][axis]) for axis in axes_of(axes, len(shapes[0]))]
    sliced = [at for at, full in enumerate(indices) if full[starts[at] : ends[at] : steps[at]] != full]
    bounds = {"axes": axes, "starts": starts, "ends": ends, "steps": steps}
    return {key: [values[at] for at in sliced] for key, values in bounds.items()}


def slice_window(local_op: LocalOp) -> tuple[slice, ...]:
    window = [slice(None)] * len(local_op.input_shapes[0])
    for axis, *bounds in zip(*(local_op.attrs[key] for key in ("axes", "starts", "ends", "steps"))):
        window[axis] = slice(*bounds)
    return tuple(window)


def _slice_gradient(local_op: LocalOp, dy: Array) -> Array:
    dx = np.zeros(local_op.input_shapes[0])
    dx[slice_window(local_op)] = dy
    return dx


define(
    "slice",
    lambda local_op, x: x[slice_window(local_op)],
    [Gradient((0,), _slice_gradient)],
    prepare=_drop_whole_axes,
    view=True,
    rearranges=True,
)


@rule_of("relabel")
def _relabel_rule(shapes: list[Shape], axis: int) -> Rule:
    """The result has the same elements, with other factors along `axis`. A device writes zeros for those it lacks."""
    old = dim_labels(len(shapes[0]))
    new = [*old[:axis], "new", *old[axis + 1 :]]
    old[axis] = "old"
    notation = f"{written(old)} -> {written(new)}"
    return declare(notation, shapes, fixed="old new", sizes={"new": shapes[0][axis]}, linear=((0,),))


def shared_places(local_op: LocalOp) -> tuple[Array, Array]:
    """Return where the elements that this device has on both sides lie in the input, and where in the result."""
    old, new = (local_op.index(local_op.node.labels(label)) for label in ("old", "new"))
    return np.intersect1d(old, new, assume_unique=True, return_indices=True)[1:]


def _placed(local_op: LocalOp, x: Array, sources: Array, targets: Array, shape: tuple[int, ...]) -> Array:
    y, axis = np.zeros(shape, x.dtype), local_op.attrs["axis"]
    y.swapaxes(0, axis)[targets] = x.swapaxes(0, axis)[sources]
    return y


def _relabel_gradient(local_op: LocalOp, dy: Array) -> Array:
    old, new = shared_places(local_op)
    return _placed(local_op, dy, new, old, local_op.input_shapes[0])


define(
    "relabel",
    lambda local_op, x: _placed(local_op, x, *shared_places(local_op), local_op.output_shapes[0]),
    [Gradient((0,), _relabel_gradient)],
    knows_positions=True,
)
