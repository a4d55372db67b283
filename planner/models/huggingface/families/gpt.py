"""The families that are built as GPT is, with layer norms and an MLP that has no gate."""

from planner.models.decoder.kinds import GPT2_TRAITS
from planner.models.decoder.spec import Names
from planner.models.huggingface import traits
from planner.models.huggingface.families.keys import (
    ROPE,
    size_keys,
)
from planner.models.huggingface.family import Family

FAMILIES = {
    "gpt2": Family(
        {"n_layer": 12, "n_embd": 768, "n_inner": None, "n_head": 12, "vocab_size": 50257, "n_positions": 1024}
        | {"tie_word_embeddings": True, "activation_function": "gelu_new", "layer_norm_epsilon": 1e-5}
        | {"embd_pdrop": 0.1, "attn_pdrop": 0.1, "resid_pdrop": 0.1}
        | {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False},
        lambda _: GPT2_TRAITS,
        only={"add_cross_attention": False},
    ),
    "gpt_neox": Family(
        size_keys(layers=44, hidden=6144, heads=64, vocab=50432)
        | {"intermediate_size": 24576, "max_position_embeddings": 2048, "hidden_act": "gelu"}
        | {"rotary_emb_base": 1e4, "rotary_pct": 0.25, "rope_parameters": None, "rope_scaling": None}
        | {"layer_norm_eps": 1e-5, "use_parallel_residual": True, "attention_bias": True}
        | {"attention_dropout": 0.0, "hidden_dropout": 0.0},
        traits.gpt_neox,
    ),
    "opt": Family(
        size_keys(layers=12, hidden=768, heads=12, vocab=50272, tied=True)
        | {"ffn_dim": 3072, "max_position_embeddings": 2048, "word_embed_proj_dim": None}
        | {"activation_function": "relu", "enable_bias": True, "pad_token_id": 1}
        | {"dropout": 0.1, "attention_dropout": 0.0},
        traits.opt,
        only={
            "do_layer_norm_before": True,
            "_remove_final_layer_norm": False,
            "layer_norm_elementwise_affine": True,
            "layerdrop": 0,
        },
    ),
    "bloom": Family(
        {"n_layer": 2, "hidden_size": 64, "n_head": 8, "vocab_size": 250880, "tie_word_embeddings": True}
        | {"layer_norm_epsilon": 1e-5, "attention_dropout": 0.0, "hidden_dropout": 0.0},
        traits.bloom,
        only={"apply_residual_connection_post_layernorm": False},
    ),
    "falcon": Family(
        size_keys(layers=32, hidden=4544, heads=71, vocab=65024, tied=True)
        | {"ffn_hidden_size": None, "max_position_embeddings": 2048}
        | ROPE
        | {"activation": "gelu", "layer_norm_epsilon": 1e-5, "bias": False, "parallel_attn": True}
        | {
            "num_kv_heads": None,
            "multi_query": True,
            "new_decoder_architecture": False,
            "num_ln_in_parallel_attn": None,
        }
        | {"attention_dropout": 0.0, "hidden_dropout": 0.0},
        traits.falcon,
        only={"alibi": False},
    ),
    "nemotron": Family(
        size_keys(layers=32, hidden=6144, heads=48, vocab=256000)
        | {"intermediate_size": 24576, "num_key_value_heads": None, "head_dim": None}
        | ROPE
        | {"max_position_embeddings": 4096, "partial_rotary_factor": 0.5, "hidden_act": "relu2", "norm_eps": 1e-5}
        | {"attention_bias": False, "mlp_bias": False, "attention_dropout": None, "pad_token_id": None},
        lambda _: traits.GPT | {"names": Names(mlp_in=("mlp.up_proj",)), "norm_offset": 1.0},
    ),
}
