"""The families with attention in every layer, and routed experts in some or all."""

from dataclasses import replace
from functools import partial
from typing import Any

from planner.models.decoder.spec import Names
from planner.models.huggingface import traits
from planner.models.huggingface.families.keys import (
    NO_BALANCING_LOSS,
    NO_ROPE_LAYERS,
    QWEN_SPARSE_LAYERS,
    QWEN_WINDOW,
    balancing_keys,
    llama_keys,
)
from planner.models.huggingface.family import Family

_LATENT = {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
_DEEPSEEK_V3: dict[str, Any] = (
    llama_keys(layers=61, hidden=7168, ffn=18432, heads=128, kv_heads=None, vocab=129280, positions=4096)
    | {"attention_bias": False}
    | _LATENT
    | {"n_routed_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 2048, "n_shared_experts": 1}
    | {"first_k_dense_replace": 3, "n_group": 8, "topk_group": 4}
    | {"norm_topk_prob": True, "routed_scaling_factor": 2.5}
)
_DEEPSEEK_V3_ROUTING = NO_BALANCING_LOSS | {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
_DEEPSEEK_V32 = Family(
    _DEEPSEEK_V3
    | {"max_position_embeddings": 163840, "mlp_bias": False, "mlp_layer_types": None, "layer_types": None}
    | {"index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048},
    traits.deepseek_sparse,
    traits.balanced,
    only=_DEEPSEEK_V3_ROUTING,
    layer_types=("indexed_attention",),
    settled=traits.interleaved_rope,
)

FAMILIES = {
    "mixtral": Family(
        llama_keys(layers=32, hidden=4096, ffn=14336, heads=32, kv_heads=8, vocab=32000, positions=131072)
        | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": None}
        | balancing_keys(0.001)
        | {"num_local_experts": 8, "num_experts_per_tok": 2},
        only={"router_jitter_noise": 0},
    ),
    "qwen3_moe": Family(
        llama_keys(layers=24, hidden=2048, ffn=6144, heads=32, kv_heads=4, vocab=151936, positions=32768)
        | {"attention_bias": False}
        | QWEN_WINDOW
        | balancing_keys(0.001)
        | {"num_local_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": False}
        | QWEN_SPARSE_LAYERS,
        lambda _: {"qk_norm": "head"},
    ),
    "qwen2_moe": Family(
        llama_keys(layers=24, hidden=2048, ffn=5632, heads=16, kv_heads=16, vocab=151936, positions=32768)
        | {"qkv_bias": True, "layer_types": None}
        | QWEN_SPARSE_LAYERS
        | balancing_keys(0.001)
        | {"num_local_experts": 60, "num_experts_per_tok": 4, "moe_intermediate_size": 1408, "norm_topk_prob": False}
        | {"shared_expert_intermediate_size": 5632},
        lambda config: {"qkv_bias": config.qkv_bias, "names": traits.QWEN_SHARED_EXPERT},
        traced_unless={"use_sliding_window": False},
        layer_types=("full_attention",),
    ),
    "olmoe": Family(
        llama_keys(layers=16, hidden=2048, ffn=2048, heads=16, kv_heads=None, vocab=50304, positions=4096)
        | {"rms_norm_eps": 1e-5, "pad_token_id": 1, "attention_bias": False}
        | balancing_keys(0.01)
        | {"num_local_experts": 64, "num_experts_per_tok": 8, "norm_topk_prob": False},
        lambda _: {"qk_norm": "all"},
        traced_unless={"clip_qkv": None},
    ),
    "glm4_moe": Family(
        llama_keys(layers=46, hidden=4096, ffn=10944, heads=96, kv_heads=8, vocab=151552, positions=131072)
        | {"rms_norm_eps": 1e-5, "attention_bias": False, "use_qk_norm": False}
        | {"n_routed_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1408, "n_shared_experts": 1}
        | {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1, "partial_rotary_factor": 0.5}
        | {"norm_topk_prob": True, "routed_scaling_factor": 1.0},
        traits.glm,
        traits.balanced,
        traced_unless=NO_BALANCING_LOSS,
    ),
    "llama4_text": Family(
        llama_keys(layers=48, hidden=5120, ffn=8192, heads=40, kv_heads=8, vocab=202048, positions=131072)
        | {"head_dim": 128, "rms_norm_eps": 1e-5}
        | NO_ROPE_LAYERS
        | {"rope_theta": 5e5, "attention_bias": False, "use_qk_norm": True, "attention_chunk_size": 8192}
        | {"attn_temperature_tuning": True, "floor_scale": 8192, "attn_scale": 0.1}
        | {"num_local_experts": 16, "intermediate_size_mlp": 16384, "moe_layers": None, "interleave_moe_layer_step": 1},
        traits.llama4,
        traits.llama4_routing,
        traced_unless=NO_BALANCING_LOSS | {"num_experts_per_tok": 1},
        layer_types=("chunked_attention", "full_attention"),
        settled=traits.interleaved_rope,
    ),
    "deepseek_v2": Family(
        llama_keys(layers=32, hidden=4096, ffn=11008, heads=32, kv_heads=None, vocab=102400, positions=2048)
        | {"attention_bias": False, "mlp_bias": False}
        | _LATENT
        | {"n_routed_experts": 64, "num_experts_per_tok": None, "moe_intermediate_size": 1407, "n_shared_experts": 2}
        | {"first_k_dense_replace": 0, "topk_method": "greedy", "n_group": None, "topk_group": None}
        | {"routed_scaling_factor": 1.0},
        traits.deepseek,
        traits.deepseek_v2_routing,
        only=NO_BALANCING_LOSS | {"scoring_func": "softmax", "moe_layer_freq": 1},
        settled=traits.interleaved_rope,
    ),
    "deepseek_v3": Family(
        _DEEPSEEK_V3 | {"rope_interleave": True}, traits.deepseek, traits.balanced, only=_DEEPSEEK_V3_ROUTING
    ),
    "deepseek_v32": _DEEPSEEK_V32,
    "glm_moe_dsa": replace(
        _DEEPSEEK_V32,
        defaults=dict(_DEEPSEEK_V32.defaults)
        | llama_keys(layers=78, hidden=6144, ffn=12288, heads=64, kv_heads=None, vocab=154880, positions=202752)
        | {"rms_norm_eps": 1e-5, "n_group": 1, "topk_group": 1}
        | {"q_lora_rank": 2048, "qk_nope_head_dim": 192, "v_head_dim": 256, "index_n_heads": 32},
        traits=partial(traits.deepseek_sparse, interleaved=True),
        traced_unless={"indexer_types": "full", "index_topk_freq": 1, "index_topk_pattern": None},
    ),
    "gpt_oss": Family(
        llama_keys(layers=36, hidden=2880, ffn=2880, heads=64, kv_heads=8, vocab=201088, positions=131072)
        | {"head_dim": 64, "rms_norm_eps": 1e-5, "attention_bias": True}
        | {"sliding_window": 128, "sliding_window_pattern": 2, "layer_types": None, "rope_theta": 1.5e5}
        | {
            "rope_parameters": {
                "type": "yarn",
                "factor": 32,
                "truncate": False,
                "original_max_position_embeddings": 4096,
            }
        }
        | balancing_keys(0.001)
        | {"num_local_experts": 128, "num_experts_per_tok": 4, "swiglu_limit": 7.0, "swiglu_alpha": 1.702},
        lambda _: {"names": Names(sinks="self_attn.sinks", router="mlp.router")},
        lambda config: {"bias": True, "clamp": (config.swiglu_limit, config.swiglu_alpha)},
    ),
}

FAMILIES["qwen3_vl_moe_text"] = replace(
    FAMILIES["qwen3_moe"],
    defaults=llama_keys(layers=24, hidden=2048, ffn=5632, heads=16, kv_heads=16, vocab=151936, positions=128000)
    | {"attention_bias": False, "rope_theta": 5e5}
    | {"num_local_experts": 60, "num_experts_per_tok": 4, "moe_intermediate_size": 1408, **QWEN_SPARSE_LAYERS}
    | {"tie_word_embeddings": True},
)
