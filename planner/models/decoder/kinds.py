"""The two commonest kinds of decoder, from their sizes alone."""

from typing import Any

from planner.models.decoder.spec import Decoder, Names, Rope

GPT2_TRAITS: dict[str, Any] = {
    "norm": "layer",
    "gated": False,
    "qkv_bias": True,
    "attention_out_bias": True,
    "mlp_bias": True,
    "transposed_weights": True,
    "names": Names(
        embedding="transformer.wte",
        positions="transformer.wpe",
        layers="transformer.h",
        attention_norm="ln_1",
        qkv=("attn.c_attn",),
        attention_out="attn.c_proj",
        mlp_norm="ln_2",
        mlp_in=("mlp.c_fc",),
        mlp_out="mlp.c_proj",
        final_norm="transformer.ln_f",
    ),
}


def rotary_frequencies(size: int, theta: float = 10000.0) -> tuple[float, ...]:
    return tuple(theta ** (-i / size) for i in range(0, size, 2))


def llama_like(
    layers: int, hidden: int, ffn_hidden: int, heads: int, kv_heads: int, vocab: int, max_positions: int, **more: Any
) -> Decoder:
    """Describe a decoder like Llama. `more` are other fields of `Decoder`."""
    size = more.get("head_size", hidden // heads)
    traits: dict[str, Any] = {"head_size": size, "rope": Rope(rotary_frequencies(size))} | more
    return Decoder(layers, hidden, ffn_hidden, heads, kv_heads, vocab=vocab, max_positions=max_positions, **traits)


def gpt_like(
    layers: int, hidden: int, ffn_hidden: int, heads: int, kv_heads: int, vocab: int, max_positions: int, **more: Any
) -> Decoder:
    traits: dict[str, Any] = {"head_size": hidden // heads, "activation": "gelu_tanh", "tied_embeddings": True}
    traits |= {**GPT2_TRAITS, "qkv_by_head": kv_heads != heads, **more}
    return Decoder(layers, hidden, ffn_hidden, heads, kv_heads, vocab=vocab, max_positions=max_positions, **traits)
