"""Ops that treat each element by itself."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from cluster_specs.inputs.errors import InputError
from planner.graph.ir import FLOAT, Array, Node
from planner.ops.local_op import LocalOp
from planner.ops.op import Gradient, define

_erf = np.vectorize(math.erf, otypes=[float])
_GELU_GAIN, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


def sigmoid(x: Array) -> Any:
    return 0.5 + 0.5 * np.tanh(0.5 * x)


def _gelu_inner(x: Array) -> Any:
    return np.tanh(_GELU_GAIN * x * (1 + _GELU_CUBIC * x * x))


def _gelu_tanh_slope(x: Array) -> Any:
    inner = _gelu_inner(x)
    return 0.5 * (1 + inner) + 0.5 * x * (1 - inner**2) * _GELU_GAIN * (1 + 3 * _GELU_CUBIC * x * x)


def _normal_cdf(x: Array) -> Any:
    return 0.5 * (1 + _erf(x / math.sqrt(2)))


# Models take the log of zero and cast it in a branch that `where` then drops, as T5 does for its position buckets.
@np.errstate(divide="ignore")
def _log(x: Array) -> Any:
    return np.log(x)


@np.errstate(invalid="ignore")
def _cast(local_op: LocalOp, x: Array) -> Array:
    """Arithmetic is float64 throughout, so a cast between floats changes only the dtype that is declared and priced."""
    return x.astype(local_op.attrs["to"] if local_op.attrs["to"] in ("int64", "bool") else "float64")


# op: (function, its slope, whether the slope is written in terms of the "x" or of the result "y")
_UNARY: dict[str, tuple[Callable[[Array], Any], Callable[[Array], Any], str]] = {
    "abs": (np.abs, np.sign, "x"),
    "cos": (np.cos, lambda x: -np.sin(x), "x"),
    "erf": (_erf, lambda x: 2 / math.sqrt(math.pi) * np.exp(-x * x), "x"),
    "exp": (np.exp, lambda y: y, "y"),
    "gelu": (lambda x: x * _normal_cdf(x), lambda x: _normal_cdf(x) + x * np.exp(-x * x / 2) / math.tau**0.5, "x"),
    "gelu_tanh": (lambda x: 0.5 * x * (1 + _gelu_inner(x)), _gelu_tanh_slope, "x"),
    "log": (_log, lambda x: 1 / x, "x"),
    "reciprocal": (lambda x: 1 / x, lambda y: -y * y, "y"),
    "relu": (lambda x: np.maximum(x, 0), lambda y: y > 0, "y"),
    "rsqrt": (lambda x: x**-0.5, lambda y: -0.5 * y**3, "y"),
    "sigmoid": (sigmoid, lambda y: y * (1 - y), "y"),
    "silu": (lambda x: x * sigmoid(x), lambda x: sigmoid(x) * (1 + x * sigmoid(-x)), "x"),
    "sin": (np.sin, np.cos, "x"),
    "softplus": (lambda x: np.logaddexp(0, x), sigmoid, "x"),
    "sqrt": (np.sqrt, lambda y: 0.5 / y, "y"),
    "square": (np.square, lambda x: 2 * x, "x"),
    "tanh": (np.tanh, lambda y: 1 - y * y, "y"),
}


def _define_unary(name: str, function: Callable[[Array], Any], slope: Callable[[Array], Any], saves: str) -> None:
    reads: dict[str, Any] = {"reads_inputs" if saves == "x" else "reads_outputs": (0,)}
    gradient = Gradient((0,), lambda local_op, dy, saved: dy * slope(saved), **reads)
    define(name, lambda local_op, x: function(x), [gradient], elementwise=True)


def sum_to(gradient: Array, shape: tuple[int, ...]) -> Array:
    """Undo broadcasting."""
    if gradient.shape == shape:
        return gradient
    extra = gradient.ndim - len(shape)
    axes = (*range(extra), *(extra + i for i, size in enumerate(shape) if size == 1))
    return np.asarray(gradient.sum(axes)).reshape(shape)


def _wins(a: Array, b: Array) -> Any:
    return np.select([a > b, a == b], [1.0, 0.5])


# op: (function, and for each input the inputs that its gradient reads and that gradient; None passes it on as it is)
_Slope = tuple[tuple[int, ...], Callable[..., Any] | None]
_BROADCASTING: dict[str, tuple[Callable[..., Any], dict[int, _Slope]]] = {
    "add": (np.add, {0: ((), None), 1: ((), None)}),
    "sub": (np.subtract, {0: ((), None), 1: ((), np.negative)}),
    "neg": (np.negative, {0: ((), np.negative)}),
    "mul": (np.multiply, {0: ((1,), np.multiply), 1: ((0,), np.multiply)}),
    "div": (np.divide, {0: ((1,), np.divide), 1: ((0, 1), lambda dy, a, b: -dy * a / (b * b))}),
    "maximum": (
        np.maximum,
        {0: ((0, 1), lambda dy, a, b: dy * _wins(a, b)), 1: ((1, 0), lambda dy, a, b: dy * _wins(a, b))},
    ),
    "minimum": (
        np.minimum,
        {0: ((1, 0), lambda dy, a, b: dy * _wins(a, b)), 1: ((0, 1), lambda dy, a, b: dy * _wins(a, b))},
    ),
    "where": (np.where, {1: ((0,), lambda dy, c: np.where(c, dy, 0.0)), 2: ((0,), lambda dy, c: np.where(c, 0.0, dy))}),
}


def _define_broadcasting(name: str, function: Callable[..., Any], slopes: dict[int, _Slope]) -> None:
    def gradient(node: Node, at: int, reads: tuple[int, ...], slope: Callable[..., Any] | None) -> Gradient:
        def kernel(local_op: LocalOp, dy: Array, *saved: Array) -> Array:
            return sum_to(np.asarray(slope(dy, *saved)) if slope else dy, local_op.input_shapes[at])

        same = node.rule.inputs[at] == node.rule.outputs[0] and node.inputs[at].dtype == node.outputs[0].dtype
        return Gradient((at,), kernel, reads, view=same and slope is None)

    def gradients(node: Node) -> list[Gradient]:
        return [gradient(node, at, *slope) for at, slope in slopes.items()]

    define(name, lambda local_op, *inputs: function(*inputs), gradients, elementwise=True)


def _define_predicate(name: str) -> None:
    define(name, lambda local_op, *inputs: getattr(np, name)(*inputs), [], dtype=lambda *_: "bool", elementwise=True)


for _name, _unary in _UNARY.items():
    _define_unary(_name, *_unary)
for _name, _broadcasting in _BROADCASTING.items():
    _define_broadcasting(_name, *_broadcasting)
for _name in ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"):
    _define_predicate(_name)
for _name in ("logical_and", "logical_or", "logical_not"):
    _define_predicate(_name)


def requires_attribute(attribute: str, valid: Callable[[Any], bool], what: str) -> Callable[..., dict[str, Any]]:
    def check(shapes: Any, attrs: dict[str, Any]) -> dict[str, Any]:
        if attribute not in attrs or not valid(attrs[attribute]):
            raise InputError(f"the attribute {attribute!r} must be {what}, not {attrs.get(attribute)!r}")
        return attrs

    return check


def _define_with_number(name: str, kernel: Callable[[Array, float], Any], gradient: Gradient) -> None:
    def dtype(dtypes: Any, attrs: Any) -> str:
        return str(dtypes[0] if dtypes[0] != "int64" or isinstance(attrs["by"], int) else FLOAT)

    prepare = requires_attribute("by", lambda by: isinstance(by, int | float | dict), "a number")
    define(name, lambda s, x: kernel(x, s.attr("by")), [gradient], dtype=dtype, prepare=prepare, elementwise=True)


_define_with_number("scale", np.multiply, Gradient((0,), lambda local_op, dy: dy * local_op.attr("by")))
_define_with_number("shift", np.add, Gradient((0,), lambda local_op, dy: dy, view=True))
_define_with_number(
    "power",
    np.power,
    Gradient((0,), lambda local_op, dy, x: dy * local_op.attr("by") * x ** (local_op.attr("by") - 1), (0,)),
)

define(
    "cast",
    _cast,
    [Gradient((0,), lambda local_op, dy: dy.copy())],
    dtype=lambda dtypes, attrs: attrs["to"],
    prepare=requires_attribute("to", lambda to: to in (FLOAT, "fp32", "int64", "bool"), "float, fp32, int64 or bool"),
    elementwise=True,
)
