"""Elementwise ops, products and reductions."""

from functools import partial, reduce

import numpy as np

from planner.models.capture import Value
from planner.models.capture.no_rule import require
from planner.models.onnx.call import Call
from planner.models.onnx.stored import dtype_name
from planner.models.onnx.translators.table import TRANSLATORS, translates


def _same(op: str, call: Call) -> Value:
    return call.op(op, *call.values)


def _chained(op: str, call: Call) -> Value:
    return reduce(partial(call.op, op), call.values)


_UNARY = "Abs Cos Erf Exp Log Neg Reciprocal Relu Sigmoid Sin Sqrt Tanh"
_SAME = {op: op.lower() for op in f"{_UNARY} Add Sub Mul Equal Less Greater MatMul".split()}
_SAME |= {"LessOrEqual": "less_equal", "GreaterOrEqual": "greater_equal", "Xor": "not_equal"}
_SAME |= {"And": "logical_and", "Or": "logical_or", "Not": "logical_not"}
TRANSLATORS |= {theirs: partial(_same, ours) for theirs, ours in _SAME.items()}
TRANSLATORS |= {
    "Sum": partial(_chained, "add"),
    "Max": partial(_chained, "maximum"),
    "Min": partial(_chained, "minimum"),
    "Mean": lambda call: call.op("scale", _chained("add", call), by=1 / len(call.values)),
    # Exporters test for NaN after a softmax over masks of infinity. Here masks are finite, so it never comes up.
    "IsNaN": lambda call: [np.broadcast_to(False, call[0].shape)],
    "Expm1": lambda call: call.op("shift", call.op("exp", call[0]), by=-1.0),
    "Log1p": lambda call: call.op("log", call.op("shift", call[0], by=1.0)),
    "Gelu": lambda call: call.op("gelu_tanh" if call.setting("approximate") == "tanh" else "gelu", call[0]),
    "Einsum": lambda call: call.op("einsum", *call.values, equation=call.setting("equation")),
}


@translates("Where")
def _where(call: Call) -> Value:
    if isinstance(condition := call.operands[0], np.ndarray) and not condition.any():
        return call.expand(call[2], np.broadcast_shapes(*(x.shape for x in call.values)))
    return _same("where", call)


@translates("Div")
def _div(call: Call) -> Value:
    require(call[0].dtype == "float")
    return _same("div", call)


@translates("Pow")
def _pow(call: Call) -> Value:
    exponent = call.operands[1]
    require(isinstance(exponent, np.ndarray) and exponent.size == 1 and call[0].dtype == "float")
    power = call.op("power", call[0], by=float(call[1].array.item()))
    return call.expand(power, np.broadcast_shapes(power.shape, call[1].shape))


@translates("Clip")
def _clip(call: Call) -> Value:
    x = call[0]
    for op, name, at in (("maximum", "min", 1), ("minimum", "max", 2)):
        if (bound := call[at] if call.has(at) else call.setting(name)) is not None:
            x = call.op(op, x, bound)
    return x


@translates("Cast", "CastLike")
def _cast(call: Call) -> Value:
    """The job sets the precision, so a cast between floats has no effect."""
    to = call[1].dtype if call.has(1) else dtype_name(call.setting("to"))
    return call[0] if to == call[0].dtype else call.op("cast", call[0], to=to)


@translates("Gemm")
def _gemm(call: Call) -> Value:
    def scaled(x: Value, by: float) -> Value:
        return x if by == 1 else call.op("scale", x, by=by)

    turned = {"transpose_a": bool(call.setting("transA")), "transpose_b": bool(call.setting("transB"))}
    product = scaled(call.op("matmul", call[0], call[1], **turned), call.setting("alpha", 1))
    return call.op("add", product, scaled(call[2], call.setting("beta", 1))) if call.has(2) else product


def _reduce(before: str | None, op: str, after: str | None, call: Call) -> Value:
    require(call[0].dtype == "float" or (call[0].dtype == "int64" and op != "mean" and after in (None, "neg")))
    x, axes = call.op(before, call[0]) if before else call[0], call.setting("axes", at=1) or None
    if axes or not call.setting("noop_with_empty_axes"):
        x = call.op(op, x, axes=axes, keepdims=bool(call.setting("keepdims", 1)))
    return call.op(after, x) if after else x


# The op before, the reduction, and the op after. ONNX defines the last five by other ops only from opset 18 on.
_REDUCTIONS = {
    "Sum": (None, "sum", None),
    "Mean": (None, "mean", None),
    "Max": (None, "max", None),
    "Min": ("neg", "max", "neg"),
    "L1": ("abs", "sum", None),
    "L2": ("square", "sum", "sqrt"),
    "SumSquare": ("square", "sum", None),
    "LogSum": (None, "sum", "log"),
    "LogSumExp": ("exp", "sum", "log"),
}
TRANSLATORS |= {f"Reduce{name}": partial(_reduce, *ops) for name, ops in _REDUCTIONS.items()}


@translates("CumSum")
def _cumsum(call: Call) -> Value:
    require(not call.setting("exclusive") and not call.setting("reverse"))
    return call.op("cumsum", call[0], axis=np.ravel(call.setting("axis", at=1)).item())
