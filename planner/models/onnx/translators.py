"""ONNX ops in terms of the planner's. An op that ONNX itself defines by other ops needs no entry."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from math import prod
from typing import Any

import numpy as np

from planner.graph.ir import Array
from planner.models.capture import Value
from planner.models.capture.evaluation import compact
from planner.models.capture.flat import HUGE
from planner.models.onnx.call import Call, NoRuleError, Operand
from planner.models.onnx.stored import dtype_name

Translator = Callable[[Call], Value | Sequence[Operand]]
TRANSLATORS: dict[str, Translator] = {}


def _translates(*op_types: str) -> Callable[[Translator], Translator]:
    def enter(translator: Translator) -> Translator:
        TRANSLATORS.update(dict.fromkeys(op_types, translator))
        return translator

    return enter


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
    "Identity": lambda call: call[0],
    # Exporters test for NaN after a softmax over masks of infinity. Here masks are finite, so it never comes up.
    "IsNaN": lambda call: [np.broadcast_to(False, call[0].shape)],
    "Expm1": lambda call: call.op("shift", call.op("exp", call[0]), by=-1.0),
    "Log1p": lambda call: call.op("log", call.op("shift", call[0], by=1.0)),
    "Gelu": lambda call: call.op("gelu_tanh" if call.setting("approximate") == "tanh" else "gelu", call[0]),
    "Einsum": lambda call: call.op("einsum", *call.values, equation=call.setting("equation")),
    "Transpose": lambda call: call.op("transpose", call[0], perm=call.setting("perm")),
    "Squeeze": lambda call: call.op("squeeze", call[0], axes=call.setting("axes", at=1)),
    "Unsqueeze": lambda call: call.op("unsqueeze", call[0], axes=call.setting("axes", at=1)),
    "Expand": lambda call: call.expand(call[0], np.broadcast_shapes(call[0].shape, call.setting("shape", at=1))),
    "GlobalAveragePool": lambda call: call.op("mean", call[0], axes=_space(call[0]), keepdims=True),
    "GlobalMaxPool": lambda call: call.op("max", call[0], axes=_space(call[0]), keepdims=True),
}


def _space(x: Value) -> list[int]:
    return list(range(2, len(x.shape)))


def _need(condition: object) -> None:
    if not condition:
        raise NoRuleError


@_translates("Where")
def _where(call: Call) -> Value:
    if isinstance(condition := call.operands[0], np.ndarray) and not condition.any():
        return call.expand(call[2], np.broadcast_shapes(*(x.shape for x in call.values)))
    return _same("where", call)


@_translates("Div")
def _div(call: Call) -> Value:
    _need(call[0].dtype == "float")
    return _same("div", call)


@_translates("Pow")
def _pow(call: Call) -> Value:
    exponent = call.operands[1]
    _need(isinstance(exponent, np.ndarray) and exponent.size == 1 and call[0].dtype == "float")
    power = call.op("power", call[0], by=float(call[1].array.item()))
    return call.expand(power, np.broadcast_shapes(power.shape, call[1].shape))


@_translates("Clip")
def _clip(call: Call) -> Value:
    x = call[0]
    for op, name, at in (("maximum", "min", 1), ("minimum", "max", 2)):
        if (bound := call[at] if call.has(at) else call.setting(name)) is not None:
            x = call.op(op, x, bound)
    return x


@_translates("Cast", "CastLike")
def _cast(call: Call) -> Value:
    """Precision is the job's, so a cast between floats is nothing."""
    to = call[1].dtype if call.has(1) else dtype_name(call.setting("to"))
    return call[0] if to == call[0].dtype else call.op("cast", call[0], to=to)


@_translates("Dropout")
def _dropout(call: Call) -> Value:
    training, rate = call.setting("training_mode", False, at=2), call.setting("ratio", 0.5, at=1)
    return call.op("dropout", call[0], rate=rate) if training and rate else call[0]


@_translates("Gemm")
def _gemm(call: Call) -> Value:
    def scaled(x: Value, by: float) -> Value:
        return x if by == 1 else call.op("scale", x, by=by)

    turned = {"transpose_a": bool(call.setting("transA")), "transpose_b": bool(call.setting("transB"))}
    product = scaled(call.op("matmul", call[0], call[1], **turned), call.setting("alpha", 1))
    return call.op("add", product, scaled(call[2], call.setting("beta", 1))) if call.has(2) else product


def _reduce(before: str | None, op: str, after: str | None, call: Call) -> Value:
    _need(call[0].dtype == "float" or (call[0].dtype == "int64" and op != "mean" and after in (None, "neg")))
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


@_translates("CumSum")
def _cumsum(call: Call) -> Value:
    _need(not call.setting("exclusive") and not call.setting("reverse"))
    return call.op("cumsum", call[0], axis=np.ravel(call.setting("axis", at=1)).item())


@_translates("Softmax", "LogSoftmax")
def _softmax(call: Call) -> Value:
    """Before opset 13, it runs over all dimensions from `axis` on."""
    op, x = "softmax" if call.op_type == "Softmax" else "log_softmax", call[0]
    if call.opset >= 13:
        return call.op(op, x, axis=call.setting("axis", -1))
    axis = call.setting("axis", 1)
    return call.reshape(call.op(op, call.reshape(x, [*x.shape[:axis], prod(x.shape[axis:])]), axis=-1), x.shape)


@_translates("LayerNormalization", "RMSNormalization")
def _trailing_norm(call: Call) -> Value:
    axis, op = call.setting("axis", -1), "layer_norm" if call.op_type == "LayerNormalization" else "rms_norm"
    _need(all(weight.shape == call[0].shape[axis:] for weight in call.values[1:]))
    return call.op(op, *call.values, axis=axis, eps=call.setting("epsilon", 1e-5))


@_translates("InstanceNormalization", "GroupNormalization")
def _group_norm(call: Call) -> Value:
    _need(call[1].shape == call[0].shape[1:2])
    groups = call.setting("num_groups", call[0].shape[1])
    return call.op("group_norm", *call.values, groups=groups, eps=call.setting("epsilon", 1e-5))


@_translates("BatchNormalization")
def _batch_norm(call: Call) -> Value:
    for statistic in call.values[3:]:
        if statistic.kind == "parameter":
            statistic.traits["buffer"] = True
    call[4].traits["init"] = "ones"
    training = bool(call.setting("training_mode")) or len(call.node.output) > 1
    return call.op("batch_norm", *call.values, training=training, eps=call.setting("epsilon", 1e-5))


@_translates("Attention")
def _attention(call: Call) -> Value:
    """Caches, windows and the other extras are left to the standard's own definition."""
    q, k, v = call.values[:3]
    causal, flat = bool(call.setting("is_causal")), len(q.shape) == 3
    plain = {"is_causal", "scale", "softcap", "q_num_heads", "kv_num_heads", "softmax_precision"}
    _need(len(call.values) == 3 + call.has(3) and {attribute.name for attribute in call.node.attribute} <= plain)
    _need(not call.has(3) or (call[3].shape[-1] == k.shape[-2] and not causal))
    if flat:
        heads = [call.setting(f"{kind}_num_heads") for kind in ("q", "kv", "kv")]
        q, k, v = (call.reshape(x, [*x.shape[:2], count, -1]) for x, count in zip((q, k, v), heads))
    masks = [call.op("where", mask, 0.0, -HUGE) if mask.dtype == "bool" else mask for mask in call.values[3:]]
    attrs = {"scale": call.setting("scale"), "softcap": call.setting("softcap"), "layout": "bshd" if flat else "bhsd"}
    y = call.op("attention", q, k, v, *masks, causal=causal, **attrs)
    for mask in masks:  # a query that may see no key gives zeros
        sees = call.op("greater", call.op("max", mask, axes=[-1], keepdims=True), -HUGE)
        sees = call.reshape(sees, (1, 1, 1, *sees.shape)[-4:])
        y = call.op("mul", y, call.op("transpose", sees, perm=[0, 2, 1, 3]) if flat else sees)
    return call.reshape(y, [*y.shape[:2], -1]) if flat else y


@_translates("LRN")
def _local_response_norm(call: Call) -> Value:
    """The mean over neighbouring channels is a pool, with the channels as its first dimension of space."""
    x, size = call[0], call.setting("size")
    rest = [0] * len(_space(x))
    window = {"kernel": [size, *[1] * len(rest)], "stride": 1, "padding": [(size - 1) // 2, *rest, size // 2, *rest]}
    mean = call.op("avg_pool", call.op("unsqueeze", call.op("square", x), axes=[1]), **window)
    base = call.op("scale", call.op("squeeze", mean, axes=[1]), by=call.setting("alpha", 1e-4))
    base = call.op("shift", base, by=call.setting("bias", 1.0))
    return call.op("mul", x, call.op("power", base, by=-call.setting("beta", 0.75)))


def _spacing(call: Call, kernel: Sequence[int]) -> tuple[list[int], list[int], list[int]]:
    """Strides, dilations, and padding as every start and then every end."""
    lengths, mode = call[0].shape[2:], call.setting("auto_pad", "NOTSET")
    strides, dilations = (call.setting(name) or [1] * len(lengths) for name in ("strides", "dilations"))
    if not mode.startswith("SAME"):
        return strides, dilations, (mode != "VALID" and call.setting("pads")) or [0] * 2 * len(lengths)
    totals = [max(0, (n - 1) // s * s + (k - 1) * d + 1 - n) for n, k, s, d in zip(lengths, kernel, strides, dilations)]
    starts = [(total + (mode == "SAME_LOWER")) // 2 for total in totals]
    return strides, dilations, starts + [total - start for total, start in zip(totals, starts)]


@_translates("Conv")
def _conv(call: Call) -> Value:
    stride, dilation, padding = _spacing(call, call[1].shape[2:])
    y = call.op(
        "conv", call[0], call[1], stride=stride, padding=padding, dilation=dilation, groups=call.setting("group", 1)
    )
    return call.op("add", y, call.per_channel(call[2], y)) if call.has(2) else y


@_translates("ConvTranspose")
def _conv_transpose(call: Call) -> Value:
    _need(not call.setting("output_shape") and not call.setting("auto_pad", "").startswith("SAME"))
    spacing = dict(zip(("stride", "dilation", "padding"), _spacing(call, call[1].shape[2:])))
    extra, groups = call.setting("output_padding", 0), call.setting("group", 1)
    y = call.op("conv_transpose", call[0], call[1], output_padding=extra, groups=groups, **spacing)
    return call.op("add", y, call.per_channel(call[2], y)) if call.has(2) else y


@_translates("MaxPool", "AveragePool")
def _pool(call: Call) -> Value:
    kernel, counted = call.setting("kernel_shape"), bool(call.setting("count_include_pad"))
    stride, dilation, padding = _spacing(call, kernel)
    _need(set(dilation) == {1} and call[0].dtype == "float")
    for axis, length in enumerate(call[0].shape[2:] if call.setting("ceil_mode") else ()):
        # One more window, if it overhangs the end but starts before the padding there.
        span = length + padding[axis] + padding[len(kernel) + axis] - kernel[axis]
        if (overhang := -span % stride[axis]) and span + overhang < length + padding[axis]:
            _need(not counted)
            padding[len(kernel) + axis] += overhang
    if call.op_type == "MaxPool":
        return call.op("max_pool", call[0], kernel=kernel, stride=stride, padding=padding)
    return call.op("avg_pool", call[0], kernel=kernel, stride=stride, padding=padding, count_padding=counted)


@_translates("Reshape")
def _reshape(call: Call) -> Value:
    x, copies = call[0], not call.setting("allowzero")
    shape = [x.shape[at] if size == 0 and copies else size for at, size in enumerate(call.setting("shape", at=1))]
    return call.reshape(x, shape)


@_translates("Flatten")
def _flatten(call: Call) -> Value:
    shape, axis = call[0].shape, call.setting("axis", 1)
    return call.reshape(call[0], [prod(shape[:axis]), prod(shape[axis:])])


@_translates("Split")
def _split(call: Call) -> Sequence[Operand]:
    axis, count = call.setting("axis", 0), len(call.node.output)
    length = call[0].shape[axis]
    part = -(-length // count)
    sections = call.setting("split", at=1) or [part] * (count - 1) + [length - part * (count - 1)]
    filled = [size for size in sections if size]
    parts = iter(call.capture.ops("split", call[0], sections=filled, axis=axis) if len(filled) > 1 else [call[0]])
    empty = np.zeros([0 if at == axis % len(call[0].shape) else n for at, n in enumerate(call[0].shape)], "float32")
    return [next(parts) if size else empty for size in sections]


@_translates("Concat")
def _concat(call: Call) -> Value:
    parts = [call[at] for at, x in enumerate(call.operands) if x is not None and 0 not in x.shape]
    return call.op("concat", *parts, axis=call.setting("axis")) if len(parts) > 1 else parts[0]


@_translates("Slice")
def _slice(call: Call) -> Value:
    starts, ends = call.setting("starts", at=1), call.setting("ends", at=2)
    axes, steps = call.setting("axes", list(range(len(starts))), at=3), call.setting("steps", at=4)
    return call.op("slice", call[0], axes=axes, starts=starts, ends=ends, steps=steps)


def _repeated(call: Call, repeats: Sequence[int], order: int) -> Value:
    """Each dimension several times over (`order` 1), or each of its elements (-1)."""
    shape = call[0].shape
    spaced = call.reshape(call[0], [size for length in shape for size in (1, length)[::order]])
    tiled = call.expand(spaced, [size for pair in zip(repeats, shape) for size in pair[::order]])
    return call.reshape(tiled, [times * length for times, length in zip(repeats, shape)])


TRANSLATORS["Tile"] = lambda call: _repeated(call, call.setting("repeats", at=1), 1)


@_translates("Resize", "Upsample")
def _resize(call: Call) -> Value:
    """Only nearest-neighbour enlargement by whole factors."""
    _need(call.setting("mode", "nearest") == "nearest" and not call.setting("axes"))
    _need(call.setting("keep_aspect_ratio_policy", "stretch") == "stretch")
    if call.opset > 10:
        places = call.setting("coordinate_transformation_mode", "half_pixel")
        rounding = call.setting("nearest_mode", "round_prefer_floor")
        _need(places == "asymmetric" if rounding == "floor" else places == "half_pixel" and rounding != "ceil")
    sizes = call.setting("sizes", at=3)
    scales = (
        [a / b for a, b in zip(sizes, call[0].shape)] if sizes else call.setting("scales", at=1 + (call.opset > 10))
    )
    _need(all(scale >= 1 and scale % 1 == 0 for scale in scales))
    return _repeated(call, list(map(int, scales)), -1)


@_translates("Pad")
def _pad(call: Call) -> Value:
    x, pads = call[0], call.setting("pads", at=1)
    _need(call.setting("mode", "constant") == "constant" and min(pads) >= 0)
    filling = np.array(call.setting("value", 0, at=2), "float64" if x.dtype == "float" else x.dtype).reshape(())
    for axis, *ends in zip(call.setting("axes", range(len(x.shape)), at=3), pads, pads[len(pads) // 2 :]):
        at = axis % len(x.shape)
        before, after = (np.broadcast_to(filling, (*x.shape[:at], n, *x.shape[at + 1 :])) for n in ends)
        parts: list[Any] = [before] * bool(ends[0]) + [x] + [after] * bool(ends[1])
        x = call.op("concat", *parts, axis=at) if any(ends) else x
    return x


def _spread(call: Call, pick: Callable[[Array, Array], Array]) -> Value | None:
    """A lookup that takes every element in order, as exporters index a mask, is only a broadcast."""
    x, indices = call[0], call.operands[1]
    if not isinstance(indices, np.ndarray) or x.kind == "parameter":
        return None
    places = np.arange(prod(x.shape))
    picked = pick(places.reshape(x.shape), indices)
    if not np.array_equal((small := compact(picked)).ravel(), places):
        return None
    while x.op == "reshape":
        x = x.inputs[0]
    return call.expand(call.reshape(x, small.shape), picked.shape)


def _indices(call: Call, length: int) -> Value:
    """Those known at import are counted from the start."""
    given = call.operands[1]
    return call.capture.constant(given + length * (given < 0)) if isinstance(given, np.ndarray) else call[1]


@_translates("Gather")
def _gather(call: Call) -> Value:
    x, axis, given = call[0], call.setting("axis", 0), call.operands[1]
    if isinstance(given, np.ndarray) and given.ndim == 0:
        start = range(x.shape[axis])[given.item()]
        return call.op("squeeze", call.op("slice", x, axes=[axis], starts=[start], ends=[start + 1]), axes=[axis])
    indices = _indices(call, x.shape[axis])
    if x.kind == "parameter" and len(x.shape) == 2 and axis in (0, -2):
        return call.op("embedding", indices, x)
    return _spread(call, partial(np.take, axis=axis)) or call.op("gather", x, indices, axis=axis)


@_translates("GatherElements")
def _gather_elements(call: Call) -> Value:
    axis = call.setting("axis", 0)
    return call.op("take_along_axis", call[0], _indices(call, call[0].shape[axis]), axis=axis)


@_translates("GatherND")
def _gather_nd(call: Call) -> Value:
    _need(not call.setting("batch_dims"))
    if spread := _spread(call, lambda data, indices: np.asarray(data[tuple(np.moveaxis(indices, -1, 0))])):
        return spread
    raise NoRuleError
