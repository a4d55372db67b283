"""The one builder of decoder-only transformers. A family is a `Decoder` with other values."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from planner.graph.builder import GraphBuilder
from planner.graph.ir import Graph
from planner.graph.tracer import Ref


@dataclass(frozen=True)
class Names:
    """Where the checkpoint keeps things. One name for `qkv` or `mlp_in` means a fused weight."""

    embedding: str = "model.embed_tokens"
    positions: str = ""
    layers: str = "model.layers"
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    attention_out: str = "self_attn.o_proj"
    mlp_norm: str = "post_attention_layernorm"
    mlp_in: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    mlp_out: str = "mlp.down_proj"
    final_norm: str = "model.norm"
    head: str = "lm_head"


@dataclass(frozen=True)
class Decoder:
    """Positions are learned if there are no rotary `frequencies`."""

    layers: int
    hidden: int
    ffn_hidden: int
    heads: int
    kv_heads: int
    head_size: int
    vocab: int
    max_positions: int
    tied_embeddings: bool = False
    norm: str = "rms"
    norm_eps: float = 1e-5
    activation: str = "silu"
    gated: bool = True
    attention_bias: bool = False
    mlp_bias: bool = False
    frequencies: tuple[float, ...] = ()
    padding_idx: int | None = None
    embedding_dropout: float = 0.0
    attention_dropout: float = 0.0
    residual_dropout: float = 0.0
    flash_attention: bool = True
    transposed_weights: bool = False
    names: Names = Names()


_DEFAULT_SEQ_LEN = 4096


@lru_cache(maxsize=128)
def build_decoder(name: str, spec: Decoder) -> Graph:
    b, names = GraphBuilder(name, {"seq": min(spec.max_positions, _DEFAULT_SEQ_LEN)}), spec.names

    def linear(x: Ref, features: int, name: str, bias: bool) -> Ref:
        return b.linear(x, features, name, bias, spec.transposed_weights)

    def projections(x: Ref, widths: list[int], names: tuple[str, ...], bias: bool) -> tuple[Ref, ...]:
        if len(names) == len(widths):
            return tuple(linear(x, width, name, bias) for width, name in zip(widths, names))
        return b.split(linear(x, sum(widths), names[0], bias), widths, axis=-1)

    def norm(x: Ref, name: str) -> Ref:
        return b.norm(x, spec.norm, name, eps=spec.norm_eps)

    def dropout(x: Ref, rate: float) -> Ref:
        return b.dropout(x, rate=rate) if rate else x

    def attention(x: Ref) -> Ref:
        widths = [heads * spec.head_size for heads in (spec.heads, spec.kv_heads, spec.kv_heads)]
        flat = projections(x, widths, names.qkv, spec.attention_bias)
        q, k, v = (b.reshape(t, shape=("batch", "seq", -1, spec.head_size), name=n) for t, n in zip(flat, "qkv"))
        if spec.frequencies:
            q, k = (b.rotary(t, frequencies=spec.frequencies) for t in (q, k))
        mixed = b.attention(q, k, v, causal=True, dropout=spec.attention_dropout, flash=spec.flash_attention)
        return linear(
            b.reshape(mixed, shape=("batch", "seq", -1)), spec.hidden, names.attention_out, spec.attention_bias
        )

    def mlp(x: Ref) -> Ref:
        inner = projections(x, [spec.ffn_hidden] * (1 + spec.gated), names.mlp_in, spec.mlp_bias)
        active = b.op(spec.activation, inner[0])
        return linear(active * inner[1] if spec.gated else active, spec.hidden, names.mlp_out, spec.mlp_bias)

    def layer(x: Ref) -> Ref:
        x = b.add(x, dropout(attention(norm(x, names.attention_norm)), spec.residual_dropout), name="middle")
        return b.add(x, dropout(mlp(norm(x, names.mlp_norm)), spec.residual_dropout), name="output")

    ids = b.input("input_ids", ("batch", "seq"), "int")
    table = b.parameter(f"{names.embedding}.weight", (spec.vocab, spec.hidden))
    with b.block("embedding", "edge"):
        x = b.embedding(ids, table, padding_idx=spec.padding_idx, name=names.embedding)
        if not spec.frequencies:
            x = x + b.lookup(b.positions(shape=["seq"]), spec.max_positions, spec.hidden, names.positions)
        x = dropout(x, spec.embedding_dropout)
    x = b.repeat(names.layers, spec.layers, layer, x)
    with b.block("head", "edge"):
        head = table if spec.tied_embeddings else b.parameter(f"{names.head}.weight", (spec.vocab, spec.hidden))
        logits = b.matmul(norm(x, names.final_norm), head, transpose_b=True, name="logits")
    aliases = {f"{names.head}.weight": table.name} if spec.tied_embeddings else {}
    return b.build(logits, "cross_entropy", aliases=aliases)


def rotary_frequencies(head_size: int, theta: float = 10000.0) -> tuple[float, ...]:
    return tuple(theta ** (-i / head_size) for i in range(0, head_size, 2))


GPT2_NAMES = Names(
    "transformer.wte",
    "transformer.wpe",
    "transformer.h",
    "ln_1",
    ("attn.c_attn",),
    "attn.c_proj",
    "ln_2",
    ("mlp.c_fc",),
    "mlp.c_proj",
    "transformer.ln_f",
)


def llama_like(
    layers: int, hidden: int, ffn_hidden: int, heads: int, kv_heads: int, vocab: int, max_positions: int, **more: Any
) -> Decoder:
    size = hidden // heads
    return Decoder(
        layers,
        hidden,
        ffn_hidden,
        heads,
        kv_heads,
        size,
        vocab,
        max_positions,
        frequencies=rotary_frequencies(size),
        **more,
    )


def gpt_like(
    layers: int, hidden: int, ffn_hidden: int, heads: int, kv_heads: int, vocab: int, max_positions: int, **more: Any
) -> Decoder:
    traits: dict[str, Any] = {
        "norm": "layer",
        "activation": "gelu_tanh",
        "gated": False,
        "attention_bias": True,
        "mlp_bias": True,
        "transposed_weights": True,
        "names": GPT2_NAMES,
        "tied_embeddings": True,
    }
    return Decoder(layers, hidden, ffn_hidden, heads, kv_heads, hidden // heads, vocab, max_positions, **traits | more)
