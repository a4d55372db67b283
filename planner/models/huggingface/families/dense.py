"""The families that are built as Llama is, with attention and a dense MLP in every layer."""

from dataclasses import replace
from typing import Any

from planner.models.decoder.spec import Names
from planner.models.huggingface import patterns, traits
from planner.models.huggingface.families.keys import (
    NO_ROPE_LAYERS,
    QWEN_WINDOW,
    llama_keys,
)
from planner.models.huggingface.family import Family

_QWEN_LAYERS: dict[str, Any] = QWEN_WINDOW | {"max_window_layers": 28, "layer_types": None}
_GEMMA: dict[str, Any] = {
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
    "pad_token_id": 0,
    "attention_bias": False,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "layer_types": None,
}
_CAUSAL = {"use_bidirectional_attention": False}


def _gemma_keys(**sizes: int) -> dict[str, Any]:
    """Gemma reads `hidden_activation` in place of `hidden_act`."""
    return {key: value for key, value in llama_keys(**sizes).items() if key != "hidden_act"} | _GEMMA


FAMILIES = {
    "llama": Family(
        llama_keys(layers=32, hidden=4096, ffn=11008, heads=32, kv_heads=None, vocab=32000, positions=2048)
        | {"attention_bias": False, "mlp_bias": False}
    ),
    "mistral": Family(
        llama_keys(layers=32, hidden=4096, ffn=14336, heads=32, kv_heads=8, vocab=32000, positions=131072)
        | {"sliding_window": 4096, "layer_types": None}
    ),
    "qwen2": Family(
        llama_keys(layers=32, hidden=4096, ffn=22016, heads=32, kv_heads=32, vocab=151936, positions=32768)
        | _QWEN_LAYERS,
        lambda _: {"qkv_bias": True},
    ),
    "qwen3": Family(
        llama_keys(layers=32, hidden=4096, ffn=22016, heads=32, kv_heads=32, vocab=151936, positions=32768)
        | {"head_dim": 128, "attention_bias": False}
        | _QWEN_LAYERS,
        lambda _: {"qk_norm": "head"},
    ),
    "gemma2": Family(
        _gemma_keys(layers=26, hidden=2304, ffn=9216, heads=8, kv_heads=4, vocab=256000, positions=8192)
        | {"sliding_window_pattern": 2, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
        traits.gemma,
        only=_CAUSAL,
    ),
    "gemma3_text": Family(
        _gemma_keys(layers=26, hidden=2304, ffn=9216, heads=8, kv_heads=4, vocab=262208, positions=131072)
        | {
            "sliding_window_pattern": 6,
            "rope_theta": 1e6,
            "rope_local_base_freq": 1e4,
            "final_logit_softcapping": None,
        },
        lambda config: traits.gemma(config) | {"qk_norm": "head"},
        only=_CAUSAL,
    ),
    "phi3": Family(
        llama_keys(layers=32, hidden=3072, ffn=8192, heads=32, kv_heads=None, vocab=32064, positions=4096)
        | {"rms_norm_eps": 1e-5, "pad_token_id": 32000, "resid_pdrop": 0.0}
        | {"sliding_window": None, "original_max_position_embeddings": 4096, "partial_rotary_factor": 1.0},
        lambda _: {"names": Names(qkv=("self_attn.qkv_proj",), mlp_in=("mlp.gate_up_proj",))},
    ),
    "olmo2": Family(
        llama_keys(layers=32, hidden=4096, ffn=11008, heads=32, kv_heads=None, vocab=50304, positions=2048)
        | {"rms_norm_eps": 1e-5, "pad_token_id": 1, "attention_bias": False},
        lambda _: {"names": replace(traits.POST_NORMS, attention_norm="", mlp_norm=""), "qk_norm": "all"},
    ),
    "granite": Family(
        llama_keys(layers=32, hidden=4096, ffn=11008, heads=32, kv_heads=None, vocab=32000, positions=2048)
        | {"attention_bias": False, "mlp_bias": False}
        | dict.fromkeys(("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling"), 1.0),
        traits.granite,
    ),
    "smollm3": Family(
        llama_keys(layers=36, hidden=2048, ffn=11008, heads=16, kv_heads=4, vocab=128256, positions=32768)
        | {"rope_theta": 2e6, "pad_token_id": 128004}
        | NO_ROPE_LAYERS
        | {"tie_word_embeddings": True, "attention_bias": False, "mlp_bias": False},
        patterns.unrotated_layers,
        traced_unless={"use_sliding_window": False},
        layer_types=("full_attention",),
    ),
}

# The text models of vision-language models. Tokens of text have the same position on each axis of their rotary grid.
FAMILIES["qwen2_vl_text"] = FAMILIES["qwen2_5_vl_text"] = replace(
    FAMILIES["qwen2"],
    defaults=llama_keys(layers=80, hidden=8192, ffn=29568, heads=64, kv_heads=8, vocab=152064, positions=32768)
    | {"rms_norm_eps": 1e-5, "rope_theta": 1e6}
    | _QWEN_LAYERS
    | {"max_window_layers": 80},
    settled=traits.without_grid,
)
FAMILIES["qwen3_vl_text"] = replace(
    FAMILIES["qwen3"],
    defaults=llama_keys(layers=32, hidden=4096, ffn=22016, heads=32, kv_heads=32, vocab=151936, positions=128000)
    | {"head_dim": 128, "attention_bias": False, "rope_theta": 5e5},
)
