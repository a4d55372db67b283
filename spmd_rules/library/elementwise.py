"""Ops that treat each element by itself, with numpy's broadcasting."""

from typing import Any

from spmd_rules.notation import Shape, declare, rule_of
from spmd_rules.rule import Rule

_NONLINEAR = "abs cast cos erf exp gelu gelu_tanh log logical_not reciprocal rsqrt sigmoid silu sin sqrt square tanh"
_COMPARISONS = "equal not_equal less less_equal greater greater_equal logical_and logical_or"

# op: (number of inputs, traits of its rule)
_OPS: dict[str, tuple[int, dict[str, Any]]] = {
    **{op: (1, {}) for op in [*_NONLINEAR.split(), "softplus", "shift", "power", "dropout"]},
    **{op: (2, {"no_gradient": (0, 1)}) for op in _COMPARISONS.split()},
    "identity": (1, {"linear": ((0,),), "commutes": ("sum", "mean", "max")}),
    "neg": (1, {"linear": ((0,),)}),
    "scale": (1, {"linear": ((0,),)}),
    "relu": (1, {"linear": ((0,),), "commutes": ("max",)}),
    "add": (2, {"linear": ((0, 1),)}),
    "sub": (2, {"linear": ((0, 1),)}),
    "mul": (2, {"linear": ((0,), (1,))}),
    "div": (2, {"linear": ((0,),)}),
    "maximum": (2, {"linear": ((0, 1),), "commutes": ("max",)}),
    "minimum": (2, {}),
    "where": (3, {"linear": ((1, 2),), "commutes": ("sum", "mean", "max"), "no_gradient": (0,)}),
}


def _register(op: str, inputs: int, traits: dict[str, Any]) -> None:
    @rule_of(op)
    def rule(shapes: list[Shape], **_: Any) -> Rule:
        return declare(f"{', '.join(['...'] * inputs)} -> ...", shapes, **traits)


for _op, (_inputs, _traits) in _OPS.items():
    _register(_op, _inputs, _traits)
