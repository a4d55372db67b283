"""Running one op on known arrays, with the kernel that the executor uses."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from planner.graph.ir import Array, Node, Tensor
from planner.ops import OPS
from planner.ops.local_op import LocalOp, ShapeEnv
from spmd_rules import Mesh
from spmd_rules.notation import rule_for


def _unbroadcast(array: Array) -> Array:
    return np.asarray(array[tuple(slice(None) if stride else slice(1) for stride in array.strides)])


def compact(array: Array) -> Array:
    """Return the array with a size of 1 for each dimension along which nothing changes."""
    array = _unbroadcast(array)
    for axis, size in enumerate(array.shape):
        if size > 1:
            first = array.take([0], axis)
            if (first == array.take([size - 1], axis)).all() and (first == array).all():
                array = first
    return array


def evaluate(op: str, arrays: Sequence[Array], attrs: Mapping[str, Any]) -> tuple[Array, ...]:
    """Run an op. The result of an elementwise one may still have to be broadcast."""
    if OPS[op].elementwise:
        arrays = [_unbroadcast(array) for array in arrays]
    rule = rule_for(op, [array.shape for array in arrays], **attrs)
    inputs, outputs = (tuple(Tensor("", dims) for dims in side) for side in (rule.inputs, rule.outputs))
    local_op = LocalOp(Node(op, inputs, outputs, rule, attrs), (), ShapeEnv(rule.sizes, Mesh(())))
    with np.errstate(all="ignore"):
        results = OPS[op].kernel(local_op, *arrays)
    return tuple(map(np.asarray, results if isinstance(results, tuple) else [results]))
