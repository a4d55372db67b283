"""Dropout, softmax, norms, attention, convolutions and pools."""

from collections.abc import Sequence
from math import prod

from planner.models.capture import Value
from planner.models.capture.flat import HUGE
from planner.models.capture.no_rule import require
from planner.models.onnx.call import Call
from planner.models.onnx.translators.table import TRANSLATORS, translates


def _space(x: Value) -> list[int]:
    return list(range(2, len(x.shape)))


TRANSLATORS |= {
    "GlobalAveragePool": lambda call: call.op("mean", call[0], axes=_space(call[0]), keepdims=True),
    "GlobalMaxPool": lambda call: call.op("max", call[0], axes=_space(call[0]), keepdims=True),
}


@translates("Dropout")
def _dropout(call: Call) -> Value:
    training, rate = call.setting("training_mode", False, at=2), call.setting("ratio", 0.5, at=1)
    return call.op("dropout", call[0], rate=rate) if training and rate else call[0]


@translates("Softmax", "LogSoftmax")
def _softmax(call: Call) -> Value:
    """Before opset 13, a softmax runs over all dimensions from `axis` on."""
    op, x = "softmax" if call.op_type == "Softmax" else "log_softmax", call[0]
    if call.opset >= 13:
        return call.op(op, x, axis=call.setting("axis", -1))
    axis = call.setting("axis", 1)
    return call.reshape(call.op(op, call.reshape(x, [*x.shape[:axis], prod(x.shape[axis:])]), axis=-1), x.shape)


@translates("LayerNormalization", "RMSNormalization")
def _trailing_norm(call: Call) -> Value:
    axis, op = call.setting("axis", -1), "layer_norm" if call.op_type == "LayerNormalization" else "rms_norm"
    require(all(weight.shape == call[0].shape[axis:] for weight in call.values[1:]))
    return call.op(op, *call.values, axis=axis, eps=call.setting("epsilon", 1e-5))


@translates("InstanceNormalization", "GroupNormalization")
def _group_norm(call: Call) -> Value:
    require(call[1].shape == call[0].shape[1:2])
    groups = call.setting("num_groups", call[0].shape[1])
    return call.op("group_norm", *call.values, groups=groups, eps=call.setting("epsilon", 1e-5))


@translates("BatchNormalization")
def _batch_norm(call: Call) -> Value:
    for statistic in call.values[3:]:
        if statistic.kind == "parameter":
            statistic.traits["buffer"] = True
    call[4].traits["init"] = "ones"
    training = bool(call.setting("training_mode")) or len(call.node.output) > 1
    return call.op("batch_norm", *call.values, training=training, eps=call.setting("epsilon", 1e-5))


@translates("Attention")
def _attention(call: Call) -> Value:
    """Caches, windows and the other extras are left to the standard's own definition."""
    q, k, v = call.values[:3]
    causal, flat = bool(call.setting("is_causal")), len(q.shape) == 3
    plain = {"is_causal", "scale", "softcap", "q_num_heads", "kv_num_heads", "softmax_precision"}
    require(
        len(call.values) == (4 if call.has(3) else 3) and {attribute.name for attribute in call.node.attribute} <= plain
    )
    require(not call.has(3) or (call[3].shape[-1] == k.shape[-2] and not causal))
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


@translates("LRN")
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
    """Return the strides, the dilations, and the padding, which lists every start and then every end."""
    lengths, mode = call[0].shape[2:], call.setting("auto_pad", "NOTSET")
    strides, dilations = (call.setting(name) or [1] * len(lengths) for name in ("strides", "dilations"))
    if not mode.startswith("SAME"):
        return strides, dilations, (mode != "VALID" and call.setting("pads")) or [0] * 2 * len(lengths)
    totals = [max(0, (n - 1) // s * s + (k - 1) * d + 1 - n) for n, k, s, d in zip(lengths, kernel, strides, dilations)]
    starts = [total - total // 2 if mode == "SAME_LOWER" else total // 2 for total in totals]
    return strides, dilations, starts + [total - start for total, start in zip(totals, starts)]


@translates("Conv")
def _conv(call: Call) -> Value:
    stride, dilation, padding = _spacing(call, call[1].shape[2:])
    y = call.op(
        "conv", call[0], call[1], stride=stride, padding=padding, dilation=dilation, groups=call.setting("group", 1)
    )
    return call.op("add", y, call.per_channel(call[2], y)) if call.has(2) else y


@translates("ConvTranspose")
def _conv_transpose(call: Call) -> Value:
    require(not call.setting("output_shape") and not call.setting("auto_pad", "").startswith("SAME"))
    spacing = dict(zip(("stride", "dilation", "padding"), _spacing(call, call[1].shape[2:])))
    extra, groups = call.setting("output_padding", 0), call.setting("group", 1)
    y = call.op("conv_transpose", call[0], call[1], output_padding=extra, groups=groups, **spacing)
    return call.op("add", y, call.per_channel(call[2], y)) if call.has(2) else y


@translates("MaxPool", "AveragePool")
def _pool(call: Call) -> Value:
    kernel, counted = call.setting("kernel_shape"), bool(call.setting("count_include_pad"))
    stride, dilation, padding = _spacing(call, kernel)
    require(set(dilation) == {1} and call[0].dtype == "float")
    for axis, length in enumerate(call[0].shape[2:] if call.setting("ceil_mode") else ()):
        # One more window, if it overhangs the end but starts before the padding there.
        span = length + padding[axis] + padding[len(kernel) + axis] - kernel[axis]
        if (overhang := -span % stride[axis]) and span + overhang < length + padding[axis]:
            require(not counted)
            padding[len(kernel) + axis] += overhang
    if call.op_type == "MaxPool":
        return call.op("max_pool", call[0], kernel=kernel, stride=stride, padding=padding)
    return call.op("avg_pool", call[0], kernel=kernel, stride=stride, padding=padding, count_padding=counted)
