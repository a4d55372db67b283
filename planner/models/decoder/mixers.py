"""The layers that hybrids have in place of attention."""

from collections.abc import Sequence

from planner.models.build.tracer import Ref
from planner.models.decoder.parts import DecoderBuilder
from planner.models.decoder.spec import DeltaNet, Mamba


def mamba(b: DecoderBuilder, x: Ref, sizes: Mamba) -> Ref:
    inner, shared = sizes.heads * sizes.head_size, sizes.groups * sizes.state_size
    widths = [inner, inner, shared, shared, sizes.heads]
    gate, *rest, step = b.split_apart(b.project(x, sum(widths), "mixer.in_proj", sizes.bias), widths, axis=-1)
    values, write, read = _convolved(b, rest, "mixer.conv1d", sizes.conv_size, sizes.conv_bias)
    y = b.state_space_scan(
        b.per_token(values, sizes.heads, -1),
        b.softplus(step + b.parameter("mixer.dt_bias", (sizes.heads,), "ones")),
        -b.exp(b.parameter("mixer.A_log", (sizes.heads,), "zeros")),
        b.per_token(write, sizes.groups, -1),
        b.per_token(read, sizes.groups, -1),
        b.parameter("mixer.D", (sizes.heads,), "ones"),
        chunk=sizes.chunk,
    )
    scale = b.reshape(b.parameter("mixer.norm.weight", (inner,), "ones"), shape=(sizes.groups, -1))
    y, gate = (b.per_token(t, sizes.groups, -1) for t in (y, gate))
    y = b.gated_rms_norm(y, gate, scale, eps=b.spec.norm_eps, gate_first=True)
    return b.project(b.per_token(y, -1), b.spec.hidden, "mixer.out_proj", sizes.bias)


def delta_net(b: DecoderBuilder, x: Ref, sizes: DeltaNet) -> Ref:
    *qkv, gate, beta, step = _delta_projections(b, x, sizes)
    q, k, v = _convolved(b, qkv, "linear_attn.conv1d", sizes.conv_size, bias=False)
    step = b.softplus(step + b.parameter("linear_attn.dt_bias", (sizes.value_heads,), "ones"))
    log_decay = step * -b.exp(b.parameter("linear_attn.A_log", (sizes.value_heads,), "zeros"))
    q, k = (b.per_token(t, sizes.key_heads, -1) for t in (q, k))
    v, gate = (b.per_token(t, sizes.value_heads, -1) for t in (v, gate))
    y = b.gated_delta_rule(q, k, v, log_decay, b.sigmoid(beta))
    scale = b.parameter("linear_attn.norm.weight", (sizes.value_size,), "ones")
    y = b.gated_rms_norm(y, gate, scale, eps=b.spec.norm_eps)
    return b.project(b.per_token(y, -1), b.spec.hidden, "linear_attn.out_proj")


def _delta_projections(b: DecoderBuilder, x: Ref, sizes: DeltaNet) -> list[Ref]:
    """Project the queries, keys, values, the gate, beta and the time step."""
    keys, values, heads = sizes.key_heads * sizes.key_size, sizes.value_heads * sizes.value_size, sizes.value_heads

    def by_head(widths: list[int], name: str) -> list[Ref]:
        fused = b.per_token(b.project(x, sum(widths), name), sizes.key_heads, -1)
        parts = b.split_apart(fused, [width // sizes.key_heads for width in widths], axis=-1)
        return [b.per_token(part, -1) for part in parts]

    if sizes.by_head:
        qkvz = by_head([keys, keys, values, values], "linear_attn.in_proj_qkvz")
        return qkvz + by_head([heads, heads], "linear_attn.in_proj_ba")
    qkv = b.split_apart(b.project(x, 2 * keys + values, "linear_attn.in_proj_qkv"), [keys, keys, values], -1)
    return [*qkv, *b.project_each(x, [values, heads, heads], [f"linear_attn.in_proj_{name}" for name in "zba"], False)]


def _convolved(b: DecoderBuilder, parts: Sequence[Ref], name: str, size: int, bias: bool) -> list[Ref]:
    """Convolve each part by itself, with its rows of the one weight, so that its heads can be sharded."""
    widths = [part.shape[-1] for part in parts]
    weights = [b.parameter(f"{name}.weight", (sum(widths), 1, size))]
    weights += [b.parameter(f"{name}.bias", (sum(widths),), "zeros")] if bias else []
    return [b.causal_conv(*own, silu=True) for own in zip(parts, *(b.split_apart(w, widths) for w in weights))]
