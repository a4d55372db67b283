"""Softmax, norms and the terms of cross-entropy."""

from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import numpy as np

from planner.graph.ir import Array, Node
from planner.ops.elementwise import sigmoid, sum_to
from planner.ops.local_op import LocalOp
from planner.ops.op import Gradient, Lookup, Unfused, define, streaming
from spmd_rules.notation import Shape, axis_of, declare, dim_labels, rule_of, written
from spmd_rules.rule import Rule


def _axis(local_op: LocalOp) -> int:
    return int(local_op.attrs.get("axis", -1))


def _log_softmax(local_op: LocalOp, x: Array) -> Any:
    shifted = x - x.max(_axis(local_op), keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(_axis(local_op), keepdims=True))


def _softmax_gradient(local_op: LocalOp, dy: Array, y: Array) -> Any:
    return y * (dy - (dy * y).sum(_axis(local_op), keepdims=True))


def _log_softmax_gradient(local_op: LocalOp, dy: Array, y: Array) -> Any:
    return dy - np.exp(y) * dy.sum(_axis(local_op), keepdims=True)


define("softmax", lambda local_op, x: np.exp(_log_softmax(local_op, x)), [Gradient((0,), _softmax_gradient, (), (0,))])
define("log_softmax", _log_softmax, [Gradient((0,), _log_softmax_gradient, (), (0,))])
define(
    "cumsum",
    lambda local_op, x: x.cumsum(_axis(local_op)),
    [
        Gradient(
            (0,), lambda local_op, dy: np.flip(np.flip(dy, _axis(local_op)).cumsum(_axis(local_op)), _axis(local_op))
        )
    ],
)


class _Rows(NamedTuple):
    """A norm standardises rows of this length, and its weights meet the input in this shape."""

    length: int
    weight_shape: tuple[int, ...]


def _trailing(local_op: LocalOp) -> _Rows:
    normed = local_op.input_shapes[0][_axis(local_op) :]
    return _Rows(prod(normed), normed)


def _groups(local_op: LocalOp) -> _Rows:
    _, channels, *space = local_op.input_shapes[0]
    return _Rows(channels // local_op.size("g") * prod(space), (channels, *[1] * len(space)))


def _row_means(x: Array) -> Any:
    """On a miniature's small arrays, this is three times as fast as `mean`."""
    return x.sum(1, keepdims=True) / x.shape[1]


def _define_norm(name: str, rows: Callable[[LocalOp], _Rows], centred: bool, unfused: Unfused | None = None) -> None:
    """The attribute `offset` is added to the scale, for models that store it less one."""

    def standardise(local_op: LocalOp, x: Array) -> tuple[Array, Array]:
        flat = x.reshape(-1, rows(local_op).length)
        if centred:
            flat = flat - _row_means(flat)
        gain = (_row_means(flat * flat) + local_op.attrs.get("eps", 1e-5)) ** -0.5
        return flat * gain, gain

    def scaled(local_op: LocalOp, x: Array, weights: tuple[Array, ...]) -> Any:
        return (
            x * (weights[0].reshape(rows(local_op).weight_shape) + local_op.attrs.get("offset", 0.0)) if weights else x
        )

    def forward(local_op: LocalOp, x: Array, *weights: Array) -> Any:
        y = scaled(local_op, standardise(local_op, x)[0].reshape(x.shape), weights)
        return y + weights[1].reshape(rows(local_op).weight_shape) if len(weights) > 1 else y

    def backward(local_op: LocalOp, dy: Array, x: Array, *scale: Array) -> tuple[Array, ...]:
        unit, gain = standardise(local_op, x)
        du = scaled(local_op, dy, scale).reshape(unit.shape)
        dx = gain * (du - unit * _row_means(du * unit) - (_row_means(du) if centred else 0))
        terms = zip((dy * unit.reshape(x.shape), dy), local_op.input_shapes[1:])
        return dx.reshape(x.shape), *(sum_to(term, rows(local_op).weight_shape).reshape(shape) for term, shape in terms)

    def gradients(node: Node) -> list[Gradient]:
        inputs = tuple(range(len(node.inputs)))
        # The weights' gradients take a second pass over x and dy.
        return [Gradient(inputs, backward, inputs[:2], work=streaming(5 / 3))]

    define(name, forward, gradients, unfused=unfused)


_define_norm("layer_norm", _trailing, centred=True)
# To fp32, square, mean, scale, back to 16 bits, weight. The fp32 input and the normed tensor are saved.
_define_norm("rms_norm", _trailing, centred=False, unfused=Unfused(8, passes=9, saved_nbytes=4, backward_nbytes=12))
_define_norm("group_norm", _groups, centred=True)


@rule_of("gated_rms_norm")
def _gated_rms_norm_rule(shapes: list[Shape], eps: float = 1e-5, gate_first: bool = False) -> Rule:
    """The inputs are x, a gate and a scale. silu(gate) multiplies the result, or x before the norm if `gate_first`."""
    return declare("... n, ... n, ... n -> ... n", shapes, whole="n")


def _unit_rows(local_op: LocalOp, x: Array) -> tuple[Array, Array]:
    gain = ((x * x).mean(-1, keepdims=True) + local_op.attrs.get("eps", 1e-5)) ** -0.5
    return x * gain, gain


def _gated_rms_norm(local_op: LocalOp, x: Array, gate: Array, scale: Array) -> Any:
    opening = gate * sigmoid(gate)
    if local_op.attrs.get("gate_first"):
        return _unit_rows(local_op, x * opening)[0] * scale
    return _unit_rows(local_op, x)[0] * scale * opening


def _gated_rms_norm_gradient(local_op: LocalOp, dy: Array, x: Array, gate: Array, scale: Array) -> tuple[Array, ...]:
    opening, slope = gate * sigmoid(gate), sigmoid(gate) * (1 + gate * sigmoid(-gate))
    gate_first = local_op.attrs.get("gate_first")
    before, after = (opening, 1.0) if gate_first else (1.0, opening)
    unit, gain = _unit_rows(local_op, x * before)
    d_unit = dy * scale * after
    d_normed = gain * (d_unit - unit * (d_unit * unit).mean(-1, keepdims=True))
    d_opening = d_normed * x if gate_first else dy * scale * unit
    gradients = d_normed * before, d_opening * slope, dy * unit * after
    return tuple(map(sum_to, gradients, local_op.input_shapes))


define("gated_rms_norm", _gated_rms_norm, [Gradient((0, 1, 2), _gated_rms_norm_gradient, (0, 1, 2))])


@rule_of("softmax_terms")
def _softmax_terms_rule(shapes: list[Shape], axis: int = -1, ignore_index: int | None = None) -> Rule:
    """Logits, labels and a shift give the sum of exponentials and the label's logit: both are sums over classes.

    A label of `ignore_index` need not be a class.
    """
    logits = dim_labels(len(shapes[0]))
    logits[axis_of(axis, len(logits))] = "v"
    rest = [label for label in logits if label != "v"]
    return declare(f"{written(logits, rest, rest)} -> {written(rest, rest)}", shapes, no_gradient=(1, 2))


def _shifted_and_hit(local_op: LocalOp, logits: Array, labels: Array, shift: Array) -> tuple[Array, Array]:
    classes = local_op.index(local_op.node.labels("v"))
    return np.moveaxis(logits, _axis(local_op), -1) - shift[..., None], labels[..., None] == classes


def _softmax_terms(local_op: LocalOp, *inputs: Array) -> tuple[Array, Array]:
    shifted, hit = _shifted_and_hit(local_op, *inputs)
    return np.exp(shifted).sum(-1), np.where(hit, shifted, 0.0).sum(-1)


def _softmax_terms_gradient(local_op: LocalOp, d_total: Array, d_picked: Array, *inputs: Array) -> Any:
    shifted, hit = _shifted_and_hit(local_op, *inputs)
    return np.moveaxis(np.exp(shifted) * d_total[..., None] + hit * d_picked[..., None], -1, _axis(local_op))


define(
    "softmax_terms",
    _softmax_terms,
    [Gradient((0,), _softmax_terms_gradient, (0, 1, 2))],
    lookup=Lookup(1, lambda node: node.labels("v")),
)
