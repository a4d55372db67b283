"""The families in which some layers have Mamba or the gated delta rule in place of attention."""

from functools import partial
from math import inf
from typing import Any

from planner.models.huggingface import patterns, traits
from planner.models.huggingface.families.keys import (
    NO_BALANCING_LOSS,
    QWEN_SPARSE_LAYERS,
    balancing_keys,
    llama_keys,
    size_keys,
)
from planner.models.huggingface.family import Family

_QWEN_HYBRID: dict[str, Any] = (
    {"head_dim": 256, "partial_rotary_factor": 0.25, "attention_bias": False}
    | {"layer_types": None, "full_attention_interval": 4, "linear_conv_kernel_dim": 4}
    | {
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    }
)
_QWEN_NARROW_EXPERTS = {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
_LINEAR_OR_FULL = ("linear_attention", "full_attention")
_SILU = {"hidden_act": "silu"}

FAMILIES = {
    "qwen3_next": Family(
        llama_keys(layers=48, hidden=2048, ffn=5632, heads=16, kv_heads=2, vocab=151936, positions=32768)
        | _QWEN_HYBRID
        | QWEN_SPARSE_LAYERS
        | _QWEN_NARROW_EXPERTS
        | balancing_keys(0.001)
        | {"num_local_experts": 512, "num_experts_per_tok": 10, "norm_topk_prob": True},
        partial(traits.qwen_hybrid, True),
        traced_unless=_SILU,
        layer_types=_LINEAR_OR_FULL,
    ),
    "qwen3_5_text": Family(
        llama_keys(layers=32, hidden=4096, ffn=12288, heads=16, kv_heads=4, vocab=248320, positions=32768)
        | _QWEN_HYBRID,
        partial(traits.qwen_hybrid, False),
        traced_unless=_SILU,
        layer_types=_LINEAR_OR_FULL,
    ),
    "qwen3_5_moe_text": Family(
        llama_keys(layers=40, hidden=2048, ffn=512, heads=16, kv_heads=2, vocab=248320, positions=32768)
        | _QWEN_HYBRID
        | _QWEN_NARROW_EXPERTS
        | {"num_local_experts": 256, "num_experts_per_tok": 8},
        partial(traits.qwen_hybrid, False),
        traced_unless=NO_BALANCING_LOSS | _SILU,
        layer_types=_LINEAR_OR_FULL,
    ),
    "nemotron_h": Family(
        size_keys(layers=4, hidden=4096, heads=32, vocab=131072)
        | {"intermediate_size": 21504, "num_key_value_heads": 8, "head_dim": 128, "mlp_bias": False}
        | {"max_position_embeddings": 4096, "mlp_hidden_act": "relu2", "layer_norm_epsilon": 1e-5}
        | {"layers_block_type": None, "hybrid_override_pattern": "ME*-", "mtp_hybrid_override_pattern": None}
        | {"mamba_num_heads": 128, "mamba_head_dim": 64, "n_groups": 8, "ssm_state_size": 128, "chunk_size": 128}
        | {"conv_kernel": 4, "use_conv_bias": True, "use_bias": False, "attention_dropout": None}
        | {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 7688, "moe_latent_size": None}
        | {"moe_shared_expert_intermediate_size": 7688, "n_group": 1, "topk_group": 1}
        | {"norm_topk_prob": True, "routed_scaling_factor": 1.0},
        traits.nemotron_h,
        traits.balanced,
        traced_unless=NO_BALANCING_LOSS
        | {"mamba_hidden_act": "silu"}
        | {"time_step_limit": [0, inf], "mamba_dt_limit": [0, inf]},
        layer_types=(*_LINEAR_OR_FULL, "mlp", "moe"),
        settled=patterns.with_layers_of_the_pattern,
    ),
}
