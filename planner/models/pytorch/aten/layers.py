"""Matrix products, convolutions, pooling, norms and attention."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from planner.models.capture import Value
from planner.models.capture.flat import HUGE
from planner.models.capture.no_rule import require
from planner.models.pytorch.aten.table import ATEN, Call, row
from spmd_rules.library.spatial import windows

Sizes = Sequence[int]


def _plus(t: Call, x: Value, bias: Value | None) -> Value:
    return t.op("add", x, bias) if bias else x


row("matmul mm bmm mv dot")(lambda t, a, b: t.op("matmul", a, b))
row("softmax _softmax _safe_softmax")(lambda t, x, dim, *_: t.op("softmax", x, axis=dim))
row("log_softmax _log_softmax")(lambda t, x, dim, *_: t.op("log_softmax", x, axis=dim))
ATEN.update(
    linear=lambda t, x, weight, bias=None: _plus(t, t.op("matmul", x, weight, transpose_b=True), bias),
    einsum=lambda t, equation, operands, path=None: t.op("einsum", *operands, equation=equation),
    dispatch=lambda t, tokens, mask, k: t.op("dispatch", tokens, mask, k=k),
    layer_mark=lambda t, x, stack, like: t.capture.opaque("mark", [x], [(x.shape, x.dtype)], stack=stack, like=like),
    causal_conv=lambda t, x, weight, bias, silu, dilation: t.op(
        "causal_conv", x, weight, bias, silu=silu, dilation=dilation
    ),
    state_space_scan=lambda t, *arguments: t.op("state_space_scan", *arguments[:-1], chunk=arguments[-1]),
    gated_delta_rule=lambda t, v, q, k, log_decay, beta: t.op("gated_delta_rule", q, k, v, log_decay, beta),
    combine=lambda t, results, gates: t.op("combine", results, gates),
)


@row("bilinear")
def _bilinear(t: Call, a: Value, b: Value, weight: Value, bias: Value | None = None) -> Value:
    """Write it as two products, which is how PyTorch computes it."""
    halfway = t.op("einsum", t.reshape(a, (-1, a.shape[-1])), weight, equation="ni,oij->noj")
    y = t.op("einsum", halfway, t.reshape(b, (-1, b.shape[-1])), equation="noj,nj->no")
    return _plus(t, t.reshape(y), bias)


@row("addmm baddbmm")
def _addmm(t: Call, x: Value, a: Value, b: Value, beta: float = 1, alpha: float = 1) -> Value:
    return _plus(t, t.op("mul", t.op("matmul", a, b), alpha), t.op("mul", x, beta) if beta else None)


def _each(sizes: Sizes, rank: int) -> list[int]:
    return list(sizes) * (rank // len(sizes))


@row("conv1d conv2d conv3d")
def _conv(
    t: Call,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Sizes = (1,),
    padding: Sizes | str = (0,),
    dilation: Sizes = (1,),
    groups: int = 1,
) -> Value:
    rank = len(weight.shape) - 2
    if isinstance(padding, str):
        spans = [gap * (size - 1) for gap, size in zip(_each(dilation, rank), weight.shape[2:])]
        totals = spans if padding == "same" else [0] * rank
        pads = [*(total // 2 for total in totals), *(total - total // 2 for total in totals)]
    else:
        pads = _each(padding, rank)
    y = t.op("conv", x, weight, stride=_each(stride, rank), padding=pads, dilation=_each(dilation, rank), groups=groups)
    return _plus(t, y, bias and t.reshape(bias, (-1, *[1] * rank)))


@row("conv_transpose1d conv_transpose2d conv_transpose3d")
def _conv_transpose(
    t: Call,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Sizes = (1,),
    padding: Sizes = (0,),
    output_padding: Sizes = (0,),
    groups: int = 1,
    dilation: Sizes = (1,),
) -> Value:
    rank = len(weight.shape) - 2
    spacing = {"stride": stride, "padding": padding, "output_padding": output_padding, "dilation": dilation}
    y = t.op("conv_transpose", x, weight, groups=groups, **{key: _each(sizes, rank) for key, sizes in spacing.items()})
    return _plus(t, y, bias and t.reshape(bias, (-1, *[1] * rank)))


@row("convolution")
def _convolution(t: Call, x: Value, weight: Value, *settings: Any) -> Any:
    bias, stride, padding, dilation, transposed, output_padding, groups = settings
    if transposed:
        return _conv_transpose(t, x, weight, bias, stride, padding, output_padding, groups, dilation)
    return _conv(t, x, weight, bias, stride, padding, dilation, groups)


def _window(rank: int, kernel: Sizes, stride: Sizes, padding: Sizes) -> dict[str, Any]:
    return {"kernel": _each(kernel, rank), "stride": _each(stride or kernel, rank), "padding": _each(padding, rank)}


def _max_pool(
    rank: int,
    t: Call,
    x: Value,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil_mode: bool = False,
) -> Value:
    require(set(dilation) == {1} and len(x.shape) == rank + 2)
    window = _window(rank, kernel, stride, padding)
    if ceil_mode:
        ways = zip(windows(rank, **window), x.shape[2:], t.shape[2:])
        window["padding"] += [max(0, (steps - 1) * w.stride + w.size - w.before - size) for w, size, steps in ways]
    return t.op("max_pool", x, **window)


def _avg_pool(
    rank: int,
    t: Call,
    x: Value,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    ceil_mode: bool = False,
    count_padding: bool = True,
) -> Value:
    require(len(x.shape) == rank + 2)
    return t.op("avg_pool", x, count_padding=count_padding, **_window(rank, kernel, stride, padding))


def _adaptive_pool(how: str, t: Call, x: Value, sizes: Sizes) -> Value:
    if set(sizes) == {1}:
        return t.op("mean" if how == "avg" else "max", x, axes=list(range(-len(sizes), 0)), keepdims=True)
    require(not any(old % new for old, new in zip(x.shape, t.shape)) and len(x.shape) == len(sizes) + 2)
    return t.op(f"{how}_pool", x, kernel=[old // new for old, new in zip(x.shape[2:], sizes)])


for _rank in (1, 2, 3):
    row(f"max_pool{_rank}d max_pool{_rank}d_with_indices")(partial(_max_pool, _rank))
    row(f"avg_pool{_rank}d")(partial(_avg_pool, _rank))
    row(f"adaptive_avg_pool{_rank}d _adaptive_avg_pool{_rank}d")(partial(_adaptive_pool, "avg"))
    row(f"adaptive_max_pool{_rank}d")(partial(_adaptive_pool, "max"))


def _affine(t: Call, weight: Value | None, bias: Value | None) -> tuple[Value | None, Value | None]:
    """Return a norm's scale and bias. The bias is the second operand, so a missing scale is filled with ones."""
    return weight or (bias and t.expand(1.0, bias.shape)), bias


@row("layer_norm native_layer_norm")
def _layer_norm(
    t: Call, x: Value, shape: Sizes, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Value:
    return t.op("layer_norm", x, *_affine(t, weight, bias), axis=-len(shape), eps=eps)


@row("rms_norm _fused_rms_norm")
def _rms_norm(t: Call, x: Value, shape: Sizes, weight: Any = None, eps: float | None = None) -> Value:
    return t.op("rms_norm", x, weight, axis=-len(shape), eps=t.epsilon if eps is None else eps)


@row("group_norm")
def _group_norm(
    t: Call, x: Value, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Value:
    return t.op("group_norm", x, *_affine(t, weight, bias), groups=groups, eps=eps)


@row("batch_norm native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_functional")
def _batch_norm(t: Call, x: Value, *settings: Any) -> Value:
    require(len(settings) > 6)
    weight, bias, mean, variance, training, _, eps = settings[:7]
    if training:
        return t.op("batch_norm", x, *_affine(t, weight, bias), training=True, eps=eps)
    weight, bias = weight or t.expand(1.0, mean.shape), bias or t.expand(0.0, mean.shape)
    return t.op("batch_norm", x, weight, bias, mean, variance, training=False, eps=eps)


ATEN.update(
    native_group_norm=lambda t, x, weight, bias, n, c, places, groups, eps: _group_norm(
        t, x, groups, weight, bias, eps
    ),
    _native_batch_norm_legit_no_training=lambda t, x, *rest: _batch_norm(t, x, *rest[:4], False, *rest[4:]),
    instance_norm=lambda t, x, weight, bias, mean, variance, own_statistics, momentum, eps, *_: (
        _group_norm(t, x, x.shape[1], weight, bias, eps)
        if own_statistics
        else _batch_norm(t, x, weight, bias, mean, variance, False, momentum, eps)
    ),
)


@row("scaled_dot_product_attention")
def _attention(
    t: Call,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value:
    if mask and mask.dtype == "bool":
        mask = t.op("where", mask, 0.0, -HUGE)
    operands = [x for x in (q, k, v, mask) if x]
    if len(q.shape) == 3:
        operands = [t.op("unsqueeze", x, axes=[1]) if len(x.shape) == 3 else x for x in operands]
    return t.reshape(t.op("attention", *operands, layout="bhsd", causal=causal, dropout=dropout, scale=scale))
