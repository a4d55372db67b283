"""Elementwise ops, reductions and new tensors."""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

from planner.graph.ir import FLOAT
from planner.models.capture import Value
from planner.models.capture.matching import either_way, number
from planner.models.capture.no_rule import NoRuleError, require
from planner.models.pytorch.aten.table import ATEN, Call, row

_SAME_NAME = "abs cos erf exp log neg reciprocal relu rsqrt sigmoid silu sin sqrt square tanh maximum minimum"
_COMPARISONS = {
    "eq": "equal",
    "ne": "not_equal",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
}
_LOGIC = {
    "logical_and": "logical_and bitwise_and __and__",
    "logical_or": "logical_or bitwise_or __or__",
    "logical_not": "logical_not bitwise_not __invert__",
}


def _promoting(op: str, t: Call, *operands: Any) -> Value:
    require(t.dtype != "bool")
    return t.op(op, *map(t.cast, operands))


def _comparison(op: str, t: Call, a: Any, b: Any) -> Value:
    return t.op(op, a, b)


def _logic(op: str, t: Call, *operands: Any) -> Value:
    require(t.dtype == "bool")
    return t.op(op, *map(t.cast, operands))


def _sum_of_two(op: str, t: Call, a: Any, b: Any, alpha: float = 1) -> Value:
    if t.dtype == "bool":
        return _logic("logical_or", t, a, b)
    return _promoting(op, t, a, b if alpha == 1 else _promoting("mul", t, b, alpha))


ATEN.update({name: partial(_promoting, name) for name in _SAME_NAME.split()})
ATEN.update({name: partial(_comparison, op) for name, op in _COMPARISONS.items()})
ATEN.update({name: partial(_logic, op) for op, names in _LOGIC.items() for name in names.split()})
ATEN.update(
    add=partial(_sum_of_two, "add"),
    sub=partial(_sum_of_two, "sub"),
    rsub=lambda t, a, b, alpha=1: _sum_of_two("sub", t, b, a, alpha),
    mul=lambda t, a, b: _logic("logical_and", t, a, b) if t.dtype == "bool" else _promoting("mul", t, a, b),
    log1p=lambda t, x: t.op("log", _promoting("add", t, x, 1)),
    expm1=lambda t, x: t.op("sub", _promoting("exp", t, x), 1.0),
    softplus=lambda t, x, beta=1, threshold=20: t.op("div", t.op("softplus", t.op("mul", x, beta)), beta),
    gelu=lambda t, x, approximate="none": t.op("gelu_tanh" if approximate == "tanh" else "gelu", x),
    where=lambda t, condition, a, b: t.op("where", condition, t.cast(a), t.cast(b)),
    masked_fill=lambda t, x, mask, value: t.op("where", mask, t.cast(value), x),
    clamp_max=lambda t, x, high: _promoting("minimum", t, x, high),
    cumsum=lambda t, x, dim: t.op("cumsum", t.cast(x), axis=dim),
)


@row("div true_divide")
def _div(t: Call, a: Any, b: Any, rounding_mode: str | None = None) -> Value:
    require(rounding_mode is None)
    return _promoting("div", t, a, b)


@row("pow")
def _pow(t: Call, x: Any, exponent: Any) -> Value:
    require(not isinstance(exponent, Value))
    return t.op("power", t.cast(x), by=exponent)


@row("clamp clip clamp_min")
def _clamp(t: Call, x: Value, low: Any = None, high: Any = None) -> Value:
    x = x if low is None else _promoting("maximum", t, x, low)
    return x if high is None else _promoting("minimum", t, x, high)


ATEN["hardtanh"] = lambda t, x, low=-1, high=1: _clamp(t, x, low, high)


@row("dropout native_dropout")
def _dropout(t: Call, x: Value, rate: float, train: bool | None) -> Value:
    return x if train is False else t.op("dropout", x, rate=rate)


@row("feature_dropout")
def _feature_dropout(t: Call, x: Value, rate: float, train: bool) -> Value:
    channels = (*x.shape[:2], *[1] * (len(x.shape) - 2))
    return t.op("mul", x, t.op("dropout", t.expand(1.0, channels), rate=rate)) if train else x


@row("bernoulli")
def _bernoulli(t: Call, like: Value, chance: Any = None) -> Value:
    """Stochastic depth draws its mask with this op. It is written as dropout, so that it can be switched off."""
    if not isinstance(chance, float):
        return t.op("less", _random(t), chance or like)
    return t.op("scale", t.op("dropout", t.expand(1.0), rate=1 - chance), by=chance)


def _random(t: Call, **attrs: Any) -> Value:
    return t.op("random", shape=list(t.shape), **attrs)


def _spread(t: Call, draws: Value, offset: Any, width: Any) -> Value:
    return t.op("add", t.op("mul", draws, width), offset)


@row("randint randint_like")
def _randint(t: Call, *arguments: Any) -> Value:
    *low, high = (bound for bound in arguments if isinstance(bound, int))
    return t.op("shift", _random(t, below=high - sum(low)), by=sum(low))


row("rand rand_like")(lambda t, *_: _random(t))
row("randn randn_like")(lambda t, *_: _random(t, normal=True))
ATEN.update(
    uniform=lambda t, x, low=0.0, high=1.0: _spread(t, _random(t), low, high - low),
    normal=lambda t, mean, std=1.0, size=None: _spread(t, _random(t, normal=True), mean, std),
    normal_functional=lambda t, x, mean=0.0, std=1.0: _spread(t, _random(t, normal=True), mean, std),
)


@row("floor")
def _floor(t: Call, x: Value) -> Any:
    """Only `floor(rand + chance)` has a rule, since that is another way to draw a Bernoulli mask."""
    for draw, chance in either_way(x, "add"):
        if draw.op == "random" and len(draw.attrs) == 1 and isinstance(share := number(chance), float):
            return _bernoulli(t, x, share)
    raise NoRuleError


@row("detach")
def _detach(t: Call, x: Value) -> Value:
    """Write it as the maximum of one element, by the op that passes no gradient back."""
    return x if x.static or x.dtype != FLOAT else t.op("detached_max", t.reshape(x, (*x.shape, 1)), axes=[-1])


def _axes(x: Value, dim: int | Sequence[int] | None) -> list[int]:
    return [dim] if isinstance(dim, int) else list(dim or range(len(x.shape)))


def _reduce(op: str, t: Call, x: Value, dim: int | Sequence[int] | None = None, keepdim: bool = False) -> Value:
    return t.op(op, t.cast(x), axes=_axes(x, dim), keepdims=keepdim)


ATEN.update(sum=partial(_reduce, "sum"), mean=partial(_reduce, "mean"))


@row("max amax")
def _max(t: Call, x: Value, dim: Any = None, keepdim: bool = False) -> Value:
    return _promoting("maximum", t, x, dim) if isinstance(dim, Value) else _reduce("max", t, x, dim, keepdim)


@row("min amin")
def _min(t: Call, x: Value, dim: Any = None, keepdim: bool = False) -> Value:
    if isinstance(dim, Value):
        return _promoting("minimum", t, x, dim)
    return t.op("neg", _reduce("max", t, _promoting("neg", t, x), dim, keepdim))


@row("var")
def _var(
    t: Call, x: Value, dim: Any = None, unbiased: bool = True, keepdim: bool = False, correction: Any = None
) -> Value:
    require(not isinstance(dim, bool))
    count, usual = prod(x.shape[axis] for axis in _axes(x, dim)), 1 if unbiased else 0
    lost = usual if correction is None else correction
    # A correction depends on the count, which for samples is not settled yet.
    require(count > lost and (not lost or all(axis % len(x.shape) for axis in _axes(x, dim))))
    deviation = t.op("sub", x, _reduce("mean", t, x, dim, True))
    return t.op("mul", _reduce("mean", t, t.op("square", deviation), dim, keepdim), count / (count - lost))


ATEN["std"] = lambda t, *arguments, **options: t.op("sqrt", _var(t, *arguments, **options))


@row("linalg_vector_norm norm")
def _norm(t: Call, x: Value, order: float = 2, dim: Any = None, keepdim: bool = False) -> Value:
    require(order == 2)
    # The floor keeps the gradient of a zero vector's length at zero, as PyTorch has it.
    return t.op("sqrt", t.op("maximum", _reduce("sum", t, t.op("square", x), dim, keepdim), 1e-30))


@row("arange")
def _arange(t: Call, *bounds: Any) -> Value:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    result = t.cast(t.op("positions", shape=list(t.shape)))
    result = result if step == 1 else t.op("scale", result, by=step)
    return t.op("shift", result, by=start) if start else result


row("zero zeros zeros_like new_zeros empty empty_like new_empty")(lambda t, *_: t.expand(t.cast(0)))
row("ones ones_like new_ones")(lambda t, *_: t.expand(t.cast(1)))
row("full full_like new_full fill scalar_tensor")(lambda t, *arguments: t.expand(t.cast(arguments[-1])))
