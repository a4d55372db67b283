"""Patterns for norms and activations that were written in plain ops, and run as one kernel."""

import numpy as np

from planner.graph.ir import Array
from planner.models.capture.evaluation import evaluate
from planner.models.capture.flat import Capture, Value
from planner.models.capture.matching import either_way, is_last_axis
from spmd_rules.notation import axes_of

_SMOOTH = ("add", "mul", "scale", "shift", "square", "power", "erf", "tanh", "sigmoid")
_LONGEST_FORMULA = 10
_PROBE = np.concatenate([np.linspace(-6, 6, 49), [-100, -20, 20, 100]])


def _is_row_mean(value: Value) -> bool:
    if value.op != "mean" or not value.attrs.get("keepdims"):
        return False
    return axes_of(value.attrs.get("axes"), len(value.shape)) == [len(value.shape) - 1]


def rms_norm(c: Capture, y: Value) -> Value | None:
    for x, gain in either_way(y, "mul"):
        if gain.op == "rsqrt" and (padded := gain.inputs[0]).op == "shift" and _is_row_mean(mean := padded.inputs[0]):
            if mean.inputs[0].op != "square":
                continue
            squared = mean.inputs[0].inputs[0]
            centred = _uncentred(x)
            if centred and centred is _uncentred(squared):
                return c.op("layer_norm", centred, eps=padded.attrs["by"])
            if squared is x:
                return c.op("rms_norm", x, eps=padded.attrs["by"])
    return None


def _uncentred(value: Value) -> Value | None:
    """If the value is x less its mean, return x."""
    if value.op == "sub" and _is_row_mean(value.inputs[1]) and value.inputs[1].inputs[0] is value.inputs[0]:
        return value.inputs[0]
    return None


def norm_weight(c: Capture, y: Value) -> Value | None:
    """Merge the scale that follows a norm into it, and then the bias."""
    for norm, weight in either_way(y, str(y.op)):
        offset = {}
        if y.op == "mul" and weight.op == "shift":
            weight, offset = weight.inputs[0], {"offset": weight.attrs["by"]}
        if (
            norm.op in (("layer_norm", "rms_norm") if y.op == "mul" else ("layer_norm",))
            and len(norm.inputs) == (1 if y.op == "mul" else 2)
            and is_last_axis(norm, norm.attrs.get("axis", -1))
            and (weight.kind, weight.shape) == ("parameter", norm.shape[-1:])
        ):
            return c.op(str(norm.op), *norm.inputs, weight, **norm.attrs, **offset)
    return None


def activation(c: Capture, y: Value) -> Value | None:
    """Recognise GELU and SiLU by their values on test points, since they have many spellings."""
    formula, leaves = [y], set(y.inputs)
    while len(formula) <= _LONGEST_FORMULA:
        if len(leaves) == 1 and any(value.op in ("erf", "tanh", "sigmoid") for value in formula):
            (x,) = leaves
            found = _values(y, x)
            for op in ("gelu", "gelu_tanh", "silu"):
                if np.allclose(found, evaluate(op, [_PROBE], {})[0], rtol=1e-6, atol=1e-6):
                    return c.op(op, x)
        latest = max(leaves, key=lambda value: value.depth)
        if latest.op not in _SMOOTH:
            break
        formula.append(latest)
        leaves = leaves - {latest} | set(latest.inputs)
    return None


def _values(y: Value, x: Value) -> Array:
    return _PROBE if y is x else evaluate(str(y.op), [_values(operand, x) for operand in y.inputs], y.attrs)[0]
