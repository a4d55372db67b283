"""The stacks that are built on the Trainer. Each has names of its own for the same few things."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from planner.trainers.flag_table import FlagTable

_LIGER_LAYERS = ("liger_rope", "liger_rms_norm", "liger_glu_activation")
_LIGER_PLUGIN = "axolotl.integrations.liger.LigerPlugin"


class Dialect(NamedTuple):
    """One stack. `marks` are settings that only it has, and `names` maps its settings to the Trainer's or TRL's.

    `flags` spells the keys that users may be advised to change. `defaults` has the keys that a file need not state.
    """

    name: str
    marks: tuple[str, ...]
    flags: FlagTable
    defaults: Mapping[str, Any]
    names: Mapping[str, str]
    incidental: tuple[str, ...] = ()  # the flags that an edit writes, but that are not needed to read a value


def _on_off(name: str) -> dict[bool, dict[str, Any]]:
    return {False: {name: False}, True: {name: True}}


def _recompute(name: str) -> dict[str, dict[str, Any]]:
    return {"none": {name: False}, "full": {name: True}}


_COMMON: dict[str, Any] = {
    "micro_batch": "per_device_train_batch_size",
    "recompute": _recompute("gradient_checkpointing"),
    "compile": "torch_compile",
    "fused_optimizer": {False: {}, True: {"optim": "adamw_torch_fused"}},
}

TRAINER = Dialect(
    "Trainer",
    (
        *("per_device_train_batch_size", "model_name_or_path", "num_train_epochs", "gradient_checkpointing"),
        *("use_peft", "use_liger_kernel", "max_seq_length"),
    ),
    FlagTable({**_COMMON, "fused_kernels": _on_off("use_liger_kernel")}),
    {"micro_batch": 8, "recompute": "none", "lora_rank": 16},
    {},
)

TRL = TRAINER._replace(
    name="TRL", marks=(), defaults={**TRAINER.defaults, "recompute": "full", "precision": "bf16", "seq_len": 1024}
)

LLAMA_FACTORY = Dialect(
    "LLaMA-Factory",
    ("finetuning_type", "cutoff_len", "lora_target", "template", "quantization_bit"),
    FlagTable(
        {
            **_COMMON,
            "recompute": {
                "none": {"disable_gradient_checkpointing": True, "gradient_checkpointing": False},
                "full": {"disable_gradient_checkpointing": False},
            },
            "fused_kernels": _on_off("enable_liger_kernel"),
        }
    ),
    {"micro_batch": 8, "recompute": "full", "seq_len": 2048, "lora_rank": 8, "double_quant": True},
    {
        "cutoff_len": "max_length",
        "lora_target": "lora_target_modules",
        "flash_attn": "attn_implementation",
        "double_quantization": "bnb_4bit_use_double_quant",
        "additional_target": "lora_modules_to_save",
    },
    incidental=("gradient_checkpointing",),
)

LLAMA_FACTORY_V1 = Dialect(
    "LLaMA-Factory v1",
    ("model_class", "dist_config.", "kernel_config.", "peft_config.name"),
    FlagTable({"micro_batch": "micro_batch_size", "recompute": _recompute("enable_activation_checkpointing")}),
    {"micro_batch": 1, "recompute": "full", "seq_len": 2048, "precision": "bf16"},
    {
        "cutoff_len": "max_length",
        "global_batch_size": "total_train_batch_size",
        "cp_size": "parallelism_config.cp_size",
        "peft_config.name": "finetuning_type",
        "peft_config.r": "lora_r",
        "peft_config.target_modules": "lora_target_modules",
        "quant_config.quantization_bit": "quantization_bit",
    },
)

AXOLOTL = Dialect(
    "axolotl",
    ("base_model", "sequence_len", "sample_packing", "micro_batch_size"),
    FlagTable(
        {
            **_COMMON,
            "micro_batch": "micro_batch_size",
            "fused_optimizer": {False: {}, True: {"optimizer": "adamw_torch_fused"}},
            "fused_kernels": {False: {}, True: dict.fromkeys(_LIGER_LAYERS, True) | {"plugins": [_LIGER_PLUGIN]}},
            "loss_kernel": {
                "plain": {},
                "fused": {"liger_cross_entropy": True, "plugins": [_LIGER_PLUGIN]},
                "chunked": {"liger_fused_linear_cross_entropy": True, "plugins": [_LIGER_PLUGIN]},
            },
        }
    ),
    {"micro_batch": 1, "recompute": "none", "seq_len": 512, "precision": "bf16", "double_quant": True},
    {
        "base_model": "model_name_or_path",
        "sequence_len": "max_length",
        "sample_packing": "packing",
        "bfloat16": "bf16",
        "float16": "fp16",
        "tensor_parallel_size": "parallelism_config.tp_size",
        "context_parallel_size": "parallelism_config.cp_size",
        "sequence_parallel_degree": "parallelism_config.cp_size",
        "dp_shard_size": "parallelism_config.dp_shard_size",
        "dp_replicate_size": "parallelism_config.dp_replicate_size",
        "bnb_config_kwargs.bnb_4bit_use_double_quant": "bnb_4bit_use_double_quant",
    },
    incidental=("plugins",),
)

DIALECTS = (LLAMA_FACTORY_V1, LLAMA_FACTORY, AXOLOTL, TRL, TRAINER)
"""A document is of the first of these whose marks it has, and a job is of the first that any of its documents is of."""

NAMES = {
    "activation_checkpointing": "gradient_checkpointing",
    "max_seq_length": "max_length",
    "max_seq_len": "max_length",
    "model_max_length": "max_length",
    "block_size": "max_length",
    "model": "model_name_or_path",
    "model_name": "model_name_or_path",
    "base_model_name_or_path": "model_name_or_path",
    "torch_dtype": "dtype",
    "model_init_kwargs.dtype": "dtype",
    "model_init_kwargs.torch_dtype": "dtype",
    "model_init_kwargs.attn_implementation": "attn_implementation",
    "use_lora": "use_peft",
    "lora_enable": "use_peft",
    "train_type": "finetuning_type",
    "tuner_type": "finetuning_type",
    "bits": "quantization_bit",
    "quant_bits": "quantization_bit",
    "use_peft_lora": "use_peft",
    "use_liger": "use_liger_kernel",
    "r": "lora_r",
    "lora_rank": "lora_r",
    "lora_dim": "lora_r",
    "target_modules": "lora_target_modules",
    "modules_to_save": "lora_modules_to_save",
    "use_bnb_nested_quant": "bnb_4bit_use_double_quant",
    "use_nested_quant": "bnb_4bit_use_double_quant",
    "use_4bit_quantization": "load_in_4bit",
    "use_8bit_quantization": "load_in_8bit",
    "fsdp_config.cpu_offload": "fsdp_config.offload_params",
    "activation_checkpointing_kwargs.offload": "activation_offloading",
    "gradient_checkpointing_kwargs.offload": "activation_offloading",
}
"""The older names, and those of well-known scripts, for what the Trainer, TRL and peft call otherwise."""
