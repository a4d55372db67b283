"""The table of decoder families: the keys that each reads, their defaults, and its traits."""

from planner.models.huggingface.families import dense, experts, gpt, hybrids

FAMILIES = dense.FAMILIES | experts.FAMILIES | hybrids.FAMILIES | gpt.FAMILIES

# Model types that are a family under another name.
ALIASES = {"kimi_k2": "deepseek_v3"}

# Other spellings that transformers takes for a family's own, and prefers to it.
SYNONYMS = {
    "n_layer": "num_hidden_layers",
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_positions": "max_position_embeddings",
    "hidden_size": "n_embed",
    "num_local_experts": "num_experts",
    "n_routed_experts": "num_local_experts",
    "layers_block_type": "layer_types",
    "n_groups": "mamba_n_groups",
    "conv_kernel": "mamba_d_conv",
    "chunk_size": "mamba_chunk_size",
    "use_conv_bias": "mamba_conv_bias",
}
