"""A decoder's self-attention."""

from collections.abc import Sequence
from dataclasses import fields
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from planner.models.build.tracer import Ref
from planner.models.decoder.parts import DecoderBuilder
from planner.models.decoder.spec import Decoder, Indexer, Latent, Rope

_LATENT_NORM_EPS = 1e-6  # whatever the config says of the other norms


class _Heads(NamedTuple):
    """`listed` are the keys that each query sees, if attention is sparse."""

    q: Ref
    k: Ref
    v: Ref
    gate: Ref | None = None
    listed: Ref | None = None


def attention(b: DecoderBuilder, x: Ref, layers: Sequence[int], rotated: bool = True, grid: Ref | None = None) -> Ref:
    """Write a self-attention. Tokens that are patches of an image have their positions in a `grid`."""
    spec, names = b.spec, b.spec.names
    rotary = _rotary_attrs(spec, layers) if rotated else {}
    q, k, v, gate, listed = _latent_heads(b, x, spec.latent, rotary) if spec.latent else _heads(b, x, rotary, grid)
    if spec.temperature and not rotated:
        q *= _temperatures(b, *spec.temperature)
    traits = {
        "window": _by_repeat([spec.windows[at] for at in layers if spec.windows]),
        "scale": _by_repeat([spec.attention_scales[at] for at in layers if spec.attention_scales]),
        "chunked": spec.chunked,
        "softcap": spec.attention_softcap,
        "alibi": spec.alibi,
        "sinks": bool(names.sinks),
        "sparse": bool(listed),
    }
    fourth = [b.unsqueeze(b.parameter(names.sinks, (spec.heads,)), axes=[1, 2])] if names.sinks else []
    attrs = {"causal": spec.causal, "dropout": spec.attention_dropout, "flash": spec.flash_attention}
    attrs |= {key: value for key, value in traits.items() if value}
    mixed = b.attention(q, k, v, *([listed] if listed else fourth), **attrs)
    if gate:
        mixed *= b.sigmoid(gate)
    return b.project(b.per_token(mixed, -1), spec.hidden, names.attention_out, spec.attention_out_bias)


def _temperatures(b: DecoderBuilder, tokens: int, slope: float) -> Ref:
    counted = b.cast(b.positions(shape=["seq"]) + 1, to="fp32")
    passed = b.cast(b.cast(counted / b.constant(float(tokens)), to="int64"), to="fp32")
    return b.unsqueeze(b.cast(b.log(passed + 1.0) * slope + 1.0, to="float"), axes=[1, 2])


def _heads(b: DecoderBuilder, x: Ref, rotary: dict[str, Any], grid: Ref | None) -> _Heads:
    spec, size, gate = b.spec, b.spec.head_size, None
    widths = [heads * size for heads in (spec.heads, spec.kv_heads, spec.kv_heads)]
    if spec.attention_gate:
        q, k, v = b.project_each(x, [2 * widths[0], *widths[1:]], spec.names.qkv, spec.qkv_bias)
        q, gate = b.split(b.per_token(q, spec.heads, -1), 2, axis=-1)
    elif spec.qkv_by_head and spec.kv_heads > 1:
        fused = b.per_token(b.project(x, sum(widths), spec.names.qkv[0], spec.qkv_bias), spec.kv_heads, -1, size)
        q, k, v = b.split(fused, [spec.heads // spec.kv_heads, 1, 1], axis=3)
    elif len(spec.names.qkv) == 1 and spec.kv_heads < spec.heads:
        # No cut of this weight keeps queries with their keys. Slices, unlike a split, let the heads be cut anew.
        fused = b.project(x, sum(widths), spec.names.qkv[0], spec.qkv_bias)
        ends = pairwise(accumulate(widths, initial=0))
        q, k, v = (b.slice(fused, axes=[-1], starts=[start], ends=[end]) for start, end in ends)
    else:
        q, k, v = b.project_each(x, widths, spec.names.qkv, spec.qkv_bias)
    if spec.qk_norm == "all":
        q, k = _norm_across_heads(b, q, "self_attn.q_norm"), _norm_across_heads(b, k, "self_attn.k_norm")
    q, k, v = (b.per_token(t, -1, size, name=name) for t, name in zip((q, k, v), "qkv"))
    if spec.qk_norm == "head":
        q, k = b.normed(q, "self_attn.q_norm"), b.normed(k, "self_attn.k_norm")
    if rotary:
        q, k = (b.rotary(t, *([grid] if grid else []), **rotary) for t in (q, k))
        if spec.qk_norm == "rotated":
            q, k = (b.rms_norm(t, eps=spec.norm_eps) for t in (q, k))
    return _Heads(q, k, v, gate)


def _norm_across_heads(b: DecoderBuilder, x: Ref, name: str) -> Ref:
    """Write an RMS norm in plain ops, so that the heads can be sharded. That reduces one number for each token."""
    gain = b.rsqrt(b.mean(b.square(x), axes=[-1], keepdims=True) + b.spec.norm_eps)
    return b.mul(x * gain, b.parameter(f"{name}.weight", x.shape[-1:], "ones"), name=name)


def _latent_heads(b: DecoderBuilder, x: Ref, latent: Latent, rotary: dict[str, Any]) -> _Heads:
    spec, listed = b.spec, None
    plain_size = spec.head_size - latent.rotary_size
    if latent.query_rank:
        low = b.project(x, latent.query_rank, "self_attn.q_a_proj", spec.qkv_bias)
        low = b.normed(low, "self_attn.q_a_layernorm", _LATENT_NORM_EPS)
        q = b.project(low, spec.heads * spec.head_size, "self_attn.q_b_proj")
        if latent.indexer:
            listed = _listed_keys(b, x, low, latent.indexer, rotary | {"interleaved": latent.indexer.interleaved})
    else:
        q = b.project(x, spec.heads * spec.head_size, "self_attn.q_proj")
    q = b.rotary(b.per_token(q, spec.heads, -1), start=plain_size, name="q", **rotary)

    widths = [latent.key_value_rank, latent.rotary_size]
    low, shared_key = b.project_each(x, widths, ["self_attn.kv_a_proj_with_mqa"], spec.qkv_bias)
    low = b.normed(low, "self_attn.kv_a_layernorm", _LATENT_NORM_EPS)
    both = b.project(low, spec.heads * (plain_size + latent.value_size), "self_attn.kv_b_proj")
    own_key, v = b.split(b.per_token(both, spec.heads, -1), [plain_size, latent.value_size], axis=-1)
    shared_key = b.rotary(b.per_token(shared_key, 1, -1), **rotary)
    shared_key = b.expand(shared_key, shape=("batch", "seq", spec.heads, latent.rotary_size))
    return _Heads(q, b.concat(own_key, shared_key, axis=-1, name="k"), v, listed=listed)


def _listed_keys(b: DecoderBuilder, x: Ref, low_query: Ref, indexer: Indexer, rotary: dict[str, Any]) -> Ref:
    """Write the indexer. Its constant scales are left out, since they change no ranking."""
    with b.part(frozen=True):
        q = b.project(low_query, indexer.heads * indexer.head_size, "self_attn.indexer.wq_b")
        k = b.project(x, indexer.head_size, "self_attn.indexer.wk")
        k = b.norm(k, "layer", "self_attn.indexer.k_norm", eps=_LATENT_NORM_EPS)
        weights = b.project(x, indexer.heads, "self_attn.indexer.weights_proj")
    q, k = (b.rotary(b.per_token(t, -1, indexer.head_size), **rotary) for t in (q, k))
    return b.top_keys(q, b.per_token(k, -1), weights, k=indexer.keys)


def _rotary_attrs(spec: Decoder, layers: Sequence[int]) -> dict[str, Any]:
    if not spec.rope:
        return {}
    ropes = [spec.local_rope if spec.local_rope and spec.windows[i] else spec.rope for i in layers]
    attrs = {field: _by_repeat([getattr(rope, field.name) for rope in ropes]) for field in fields(Rope)}
    return {field.name: value for field, value in attrs.items() if value != field.default}


def _by_repeat(values: Sequence[Any]) -> Any:
    """Make an attribute from its value in each layer."""
    return {"by_repeat": list(values)} if len(set(values)) > 1 else next(iter(values), None)
