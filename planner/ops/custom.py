"""Ops that users add."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np

from cluster_specs.inputs.errors import InputError
from costmodel.columns import Number, row_by_row
from costmodel.records import Kernel
from planner.graph.ir import Array, Node
from planner.ops.local_op import LocalOp
from planner.ops.op import Gradient, Work, define
from spmd_rules.notation import is_taken, register_rule

_BACKWARD_OVER_FORWARD = 2
_registered: set[str] = set()


def register_op(
    name: str,
    rule: str,
    kernel: Callable[..., Any],
    gradient: Callable[..., Any],
    *,
    whole: str = "",
    flops: Callable[..., float] | None = None,
    exact_gradient: bool = True,
) -> None:
    """Add an op, which `GraphBuilder` then has as a method. Registering it again replaces it.

    `rule` is written like "b s h, h -> b s h". Any label may be cut but those in `whole`, and one that the outputs
    lack is summed over. `kernel(*inputs, **attrs)` works on one device's numpy pieces. `gradient(*output gradients,
    *inputs, **attrs)` returns a gradient for each input, and None for integers. `flops(*input shapes, **attrs)`
    counts the forward pass's matrix arithmetic; without it, the op is priced as one pass over memory. Validation
    checks the gradient against a finite difference, unless `exact_gradient` is false, as for a straight-through one.
    """
    if is_taken(name) and name not in _registered:
        raise InputError(f"register_op: {name!r} is built in. Choose another name.")
    if not (isinstance(name, str) and name.isidentifier() and callable(kernel) and callable(gradient)):
        raise InputError("register_op takes a name such as 'my_op', a rule, and functions for kernel and gradient.")
    register_rule(name, rule, whole=whole, replace=name in _registered)
    _registered.add(name)

    def checked(what: str, results: Sequence[Any], shapes: Sequence[tuple[int, ...]]) -> tuple[Array, ...]:
        if (found := [np.shape(result) for result in results]) != list(shapes):
            raise InputError(f"the {what} of {name} returned the shapes {found}, but its rule gives {list(shapes)}.")
        return tuple(map(np.asarray, results))

    def forward(local_op: LocalOp, *inputs: Array) -> tuple[Array, ...]:
        return checked("kernel", _several(kernel(*inputs, **local_op.attrs)), local_op.output_shapes)

    def backward(local_op: LocalOp, *operands: Array) -> tuple[Array, ...]:
        results, floats = _several(gradient(*operands, **local_op.attrs)), _float_inputs(local_op.node)
        if len(results) != len(local_op.node.inputs):
            raise InputError(f"the gradient of {name} must return one value for each of its inputs.")
        return checked("gradient", [results[at] for at in floats], [local_op.input_shapes[at] for at in floats])

    def forward_flops(local_op: LocalOp) -> Number:
        if flops is None:
            return 0.0

        # The user's function takes plain numbers, so columns of sizes go through it row by row.
        def of_one_layout(*sizes: Number) -> float:
            local = dict(zip(local_op.local, map(int, sizes)))
            shapes = [tuple(prod(local[label] for label in dim) for dim in dims) for dims in local_op.node.rule.inputs]
            return float(flops(*shapes, **local_op.attrs))

        return row_by_row(of_one_layout, *local_op.local.values())

    def work(multiple: int) -> Work:
        return lambda local_op, nbytes: [
            Kernel("matmul" if flops else "memory", multiple * forward_flops(local_op), nbytes, local_op.dtype)
        ]

    def gradients(node: Node) -> list[Gradient]:
        reads = tuple(range(len(node.inputs)))
        return [Gradient(_float_inputs(node), backward, reads, work=work(_BACKWARD_OVER_FORWARD))]

    define(
        name,
        forward,
        gradients,
        work=work(1),
        flops=forward_flops,
        heavy=flops is not None,
        exact_gradient=exact_gradient,
    )


def is_custom(op: str) -> bool:
    return op in _registered


def _several(results: Any) -> Sequence[Any]:
    return results if isinstance(results, tuple | list) else (results,)


def _float_inputs(node: Node) -> tuple[int, ...]:
    return tuple(at for at, tensor in enumerate(node.inputs) if tensor.is_float)
