"""The groups of config keys that several families read, with their defaults."""

from typing import Any

ROPE: dict[str, Any] = {"rope_theta": 1e4, "rope_parameters": None, "rope_scaling": None}
NO_ROPE_LAYERS: dict[str, Any] = {"no_rope_layers": None, "no_rope_layer_interval": 4, "layer_types": None}
NO_BALANCING_LOSS = {"output_router_logits": False}
QWEN_WINDOW: dict[str, Any] = {"use_sliding_window": False, "sliding_window": 4096}
QWEN_SPARSE_LAYERS: dict[str, Any] = {"decoder_sparse_step": 1, "mlp_only_layers": None}


def size_keys(*, layers: int, hidden: int, heads: int, vocab: int, tied: bool = False) -> dict[str, Any]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "vocab_size": vocab,
        "tie_word_embeddings": tied,
    }


def llama_keys(
    *, layers: int, hidden: int, ffn: int, heads: int, kv_heads: int | None, vocab: int, positions: int
) -> dict[str, Any]:
    return (
        size_keys(layers=layers, hidden=hidden, heads=heads, vocab=vocab)
        | {"intermediate_size": ffn, "num_key_value_heads": kv_heads, "max_position_embeddings": positions}
        | {
            "head_dim": None,
            "hidden_act": "silu",
            "rms_norm_eps": 1e-6,
            "attention_dropout": None,
            "pad_token_id": None,
        }
        | ROPE
    )


def balancing_keys(coefficient: float) -> dict[str, Any]:
    return {"output_router_logits": False, "router_aux_loss_coef": coefficient}
