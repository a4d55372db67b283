"""Sums, means and maxima over dimensions."""

from typing import Any

import numpy as np

from planner.graph.ir import Array
from planner.ops.local_op import LocalOp
from planner.ops.op import Gradient, define
from spmd_rules.notation import RULES, axes_of, register_rule
from spmd_rules.rule import PARTIAL


def reduced_axes(local_op: LocalOp) -> tuple[int, ...]:
    return tuple(axes_of(local_op.attrs.get("axes"), len(local_op.input_shapes[0])))


def _spread(local_op: LocalOp, result: Array) -> Array:
    """Repeat a result, or its gradient, over the input's shape."""
    shape, axes = local_op.input_shapes[0], reduced_axes(local_op)
    return np.broadcast_to(result.reshape([1 if i in axes else size for i, size in enumerate(shape)]), shape)


def averaged_labels(local_op: LocalOp) -> list[str]:
    return [label for axis in reduced_axes(local_op) for label in local_op.node.rule.inputs[0][axis]]


def _sum(local_op: LocalOp, x: Array) -> Any:
    return np.reshape(x.sum(reduced_axes(local_op)), local_op.output_shapes[0])


def _mean(local_op: LocalOp, x: Array) -> Any:
    # Not the local mean: weighted so, the mean over devices is right even if their pieces differ in size.
    # The mean of a partial sum stays a sum, over all its axes.
    labels, summed = averaged_labels(local_op), f"{PARTIAL}0" in local_op.cuts
    devices = (
        1 if summed else local_op.shape_env.mesh.size(axis for label in labels for axis in local_op.cuts.get(label, ()))
    )
    return _sum(local_op, x) * devices / local_op.full_count(labels)


def _max(local_op: LocalOp, x: Array) -> Any:
    return np.reshape(x.max(reduced_axes(local_op)), local_op.output_shapes[0])


def _max_gradient(local_op: LocalOp, dy: Array, x: Array, y: Array) -> Any:
    """As in `torch.amax`, elements that tie share the gradient."""
    wins = x == _spread(local_op, y)
    return _spread(local_op, dy) * wins / wins.sum(reduced_axes(local_op), keepdims=True)


_MEAN_GRADIENT = Gradient(
    (0,), lambda local_op, dy: _spread(local_op, dy) / local_op.full_count(averaged_labels(local_op))
)

define("sum", _sum, [Gradient((0,), _spread)])
define("mean", _mean, [_MEAN_GRADIENT])
# Counting the ties across devices would need another collective.
define("max", _max, [Gradient((0,), _max_gradient, (0,), (0,))], prepare=lambda shapes, attrs: attrs | {"local": True})

# Batch norm's statistics: the one mean over samples that may be taken a micro-batch at a time.
register_rule("batch_mean", RULES["mean"])
define("batch_mean", _mean, [_MEAN_GRADIENT])

# The shift that keeps a softmax finite. The result does not depend on it, so it has no gradient.
register_rule("detached_max", RULES["max"])
define("detached_max", _max, [])
