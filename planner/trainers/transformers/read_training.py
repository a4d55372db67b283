"""What the Trainer's settings say of precision, the optimizer, the kernels, adapters and the objective."""

import re

from planner.trainers.reading.reading import Reading, names_in
from planner.trainers.transformers.dialects import AXOLOTL, LLAMA_FACTORY, TRAINER, TRL, Dialect
from planner.trainers.transformers.read_script import KBIT_TRAINING

_HALVES = {"bfloat16": "bf16", "bf16": "bf16", "float16": "fp16", "fp16": "fp16"}
_DPO = r"(\w*[._])*dpo(_\w+)?(\.py)?|DPOConfig"
_OTHER_OBJECTIVES = r"(\w*[._])*(grpo|ppo|kto|orpo|rloo|reward)(_\w+)?(\.py)?|(ORPO|KTO|GRPO|RLOO|Reward)Config"
_ADAMS = ("adamw_torch", "adamw_torch_fused", "adamw_hf", "adamw_apex_fused", "paged_adamw_32bit")
_ADAMS_IN_8_BITS = ("adamw_bnb_8bit", "adamw_8bit", "paged_adamw_8bit", "adamw_torch_8bit")
# A log prints the names of an enum's members, of which these differ from their values.
_PRINTED_OPTIMIZERS = {"adamw_bnb": "adamw_bnb_8bit", "paged_adamw": "paged_adamw_32bit"}


def read(reading: Reading, dialect: Dialect) -> None:
    _read_precision(reading)
    _read_optimizer(reading, "optimizer" if dialect is AXOLOTL else "optim")
    _read_objective(reading)
    _read_kernels(reading, dialect)
    _read_adapters(reading, dialect)
    _read_quantization(reading, dialect)


def _read_precision(reading: Reading) -> None:
    """axolotl's `bf16: auto` is bf16 wherever the device has it."""
    said = [(name, name[-4:]) for name in ("bf16", "pure_bf16", "fp16") if reading.is_on(name, "precision")]
    said += [(name, _HALVES.get(reading.text(name, "precision"), "")) for name in ("mixed_precision", "dtype")]
    if reading.given("fp16") and reading.given("bf16") == "auto":
        del said[0]
    if found := next(((name, precision) for name, precision in said if precision), None):
        reading.state("precision", found[1], found[0])
    elif any(reading.given(name) is False for name in ("bf16", "mixed_precision")):
        reading.state("precision", "fp32", "bf16", "fp16", "mixed_precision")
    if reading.given("mixed_precision") == "fp8":
        reading.not_modelled("mixed_precision")


def _read_optimizer(reading: Reading, name: str) -> None:
    kind = reading.text(name, "optimizer").removeprefix("optimizernames.")
    kind = _PRINTED_OPTIMIZERS.get(kind, kind)
    if kind in (*_ADAMS, *_ADAMS_IN_8_BITS):
        reading.state("optimizer", "adamw", name)
        reading.state("fused_optimizer", "fused" in kind or "paged_adamw_32bit" in kind, name)
        if kind in _ADAMS_IN_8_BITS:
            reading.state("moment_dtype", "int8", name)
    elif kind == "sgd":
        reading.state("optimizer", "sgd", name)
    elif kind:
        reading.not_modelled(name, "it is priced as AdamW")
    elif reading.engine == "transformers":
        reading.assume("fused_optimizer", True, "the default, adamw_torch_fused")


def _read_objective(reading: Reading) -> None:
    for name in ("stage", "rl"):
        kind = reading.text(name, "objective")
        if kind == "dpo":
            reading.state("objective", "dpo", name)
            if reading.text("pref_loss", "objective") in ("orpo", "simpo"):
                reading.not_modelled("pref_loss", "it has no reference model, and is priced as DPO, which has one")
        elif kind not in ("", "pt", "sft", "false"):
            reading.not_modelled(name, "it is priced as supervised fine-tuning")
    is_other = reading.given("num_generations") or any(each.starts(_OTHER_OBJECTIVES) for each in reading.documents)
    if is_other:
        reading.unread.append("Objectives other than DPO are not modelled: it is priced as supervised fine-tuning")
    elif any(each.starts(_DPO) for each in reading.documents):
        reading.stated["objective"], reading.sources["objective"] = "dpo", "the name of the program or of its config"
    elif reading.given("beta") is not None:  # TRL's recipes do not name their trainer, but SFT has no such setting
        reading.assume("objective", "dpo", f"{reading.source_of('beta')} is a setting of DPO")


def _read_kernels(reading: Reading, dialect: Dialect) -> None:
    if attention := reading.text("attn_implementation", "flash_attention"):
        reading.state("flash_attention", attention not in ("eager", "disabled"), "attn_implementation")
    if reading.is_on("activation_offloading", "offload"):
        reading.state("offload", ("activations",), "activation_offloading")
    if reading.text("gradient_checkpointing", "recompute") in ("offload", "unsloth", "offload_disk"):
        reading.state("recompute", "full", "gradient_checkpointing")
        reading.state("offload", ("activations",), "gradient_checkpointing")
    # One switch turns on all of Liger's kernels, unless a section of their own says otherwise.
    for name in ("use_liger_kernel", "enable_liger_kernel"):
        if reading.given(name) is True:
            own = {
                key: reading.given(f"liger_kernel_config.{key}") for key in ("rms_norm", "fused_linear_cross_entropy")
            }
            needs_logits = dialect is LLAMA_FACTORY and reading.value("objective") == "dpo"
            reading.state("fused_kernels", own["rms_norm"] is not False, name)
            if own["fused_linear_cross_entropy"] is not False:
                reading.state("loss_kernel", "fused" if needs_logits else "chunked", name)
    if any(reading.is_on(name, "fused_kernels") for name in ("liger_rms_norm", "liger_glu_activation", "liger_swiglu")):
        reading.state("fused_kernels", True, "liger_rms_norm", "liger_glu_activation", "liger_swiglu", "liger_rope")
    if "cutcrossentropy" in reading.text("plugins", "loss_kernel") and reading.given("cut_cross_entropy") is not False:
        reading.state("loss_kernel", "chunked", "plugins")
    if reading.is_on("chunked_cross_entropy", "loss_kernel"):
        reading.state("loss_kernel", "fused", "chunked_cross_entropy")  # it builds the logits, and casts them in chunks
    if dialect is LLAMA_FACTORY and reading.value("objective") == "dpo":
        reading.unread.append(
            "LLaMA-Factory's DPO builds all logits in fp32, and TRL's, which is priced, does not. It needs more memory"
        )
    elif dialect is TRL and reading.value("objective") != "dpo" and reading.value("loss_kernel", "plain") == "plain":
        reading.unread.append("Recent releases of TRL never build the whole logits, and so need less than is predicted")


def _read_adapters(reading: Reading, dialect: Dialect) -> None:
    key = "lora_rank"
    if dialect is LLAMA_FACTORY or reading.given("finetuning_type"):
        kind = reading.text("finetuning_type", key, "lora")
        has_adapters = kind == "lora"
        if kind not in ("lora", "full"):
            reading.not_modelled("finetuning_type", "it is priced as if all weights were trained")
    elif dialect is AXOLOTL:
        has_adapters = reading.text("adapter", key) in ("lora", "qlora")
        if reading.given("adapter") and not has_adapters:
            reading.not_modelled("adapter", "it is priced as if all weights were trained")
    else:
        is_implied = reading.given("lora_r") and dialect is not TRL
        has_adapters = reading.is_on("use_peft", key, bool(is_implied))
    if not has_adapters:
        reading.mark_used(*(name for name in reading.settings if name.startswith("lora_")))
        if isinstance(share := reading.given("trainable%"), int | float) and share < 50:
            reading.unknown.setdefault(key, f"the log says that only {share:g}% of the parameters are trained")
        return
    if rank := reading.count("lora_r", key):
        reading.state(key, rank, "lora_r")
    elif key in dialect.defaults and (
        dialect is not TRAINER or any(each.has_any("use_peft") for each in reading.documents)
    ):
        reading.assume(key, dialect.defaults[key], f"the default of {dialect.name}")
    else:
        reading.unknown.setdefault(
            key, f"{reading.source_of('use_peft', 'adapter', 'finetuning_type')} leaves the rank to the script"
        )
    targets = names_in(reading.get("lora_target_modules", "lora_targets"))
    if reading.is_on("lora_target_linear", "lora_targets") or targets in (["all"], ["all-linear"]):
        reading.state("lora_targets", ("all-linear",), "lora_target_linear", "lora_target_modules")
    elif any(re.search(r"[|*\\]", target) for target in targets):  # peft takes one text for a regular expression
        roles = dict.fromkeys(re.findall(r"\b(q|k|v|o|gate|up|down)(?=_proj|[|)])", " ".join(targets)))
        reading.assume("lora_targets", tuple(roles) or ("all-linear",), "the layers that the regular expression names")
    elif targets:
        reading.state("lora_targets", tuple(targets), "lora_target_modules")
    elif dialect is not LLAMA_FACTORY:
        reading.assume("lora_targets", ("q", "v"), "peft's default for most models")


def _read_quantization(reading: Reading, dialect: Dialect) -> None:
    key = "quantization"
    bits = reading.count("quantization_bit", key)
    is_double = reading.is_on("bnb_4bit_use_double_quant", key, dialect.defaults.get("double_quant", False))
    if reading.is_on("gptq", key) or (bits == 4 and reading.text("quantization_method", key) in ("gptq", "awq", "hqq")):
        reading.state(key, "int4", "gptq", "quantization_bit")
    elif bits == 4 or reading.is_on("load_in_4bit", key):
        reading.state(key, "nf4-dq" if is_double else "nf4", "quantization_bit", "load_in_4bit")
    elif bits == 8 or reading.is_on("load_in_8bit", key):
        reading.state(key, "int8", "quantization_bit", "load_in_8bit")
    elif bits not in (None, 16):
        reading.not_modelled("quantization_bit")
    elif reading.value("lora_rank") and (found := re.search("gptq|awq|bnb-4bit", str(reading.model).lower())):
        reading.assume(
            key, "nf4-dq" if found[0] == "bnb-4bit" else "int4", "the model's name says that it is quantised"
        )
    if reading.value(key) and reading.is_on(KBIT_TRAINING, "upcast_frozen"):
        reading.state("upcast_frozen", True, KBIT_TRAINING)


def read_weights(reading: Reading, dialect: Dialect | None) -> None:
    """Without DeepSpeed, the optimizer updates the weights as they were loaded, unless FSDP or peft upcasts them."""
    key, precision = "master_weights", reading.value("precision")
    if precision is None and dialect:
        reading.assume("precision", precision := "fp32", "neither bf16 nor fp16 is set")
    is_mixed = any(reading.given(name) for name in ("bf16", "fp16", "mixed_precision"))
    is_upcast = reading.value("lora_rank") or dialect is LLAMA_FACTORY or (reading.value("zero") and is_mixed)
    if reading.given(key) is not None:  # as our own export has it
        reading.state(key, reading.is_on(key, key), key)
    elif reading.is_on("pure_bf16", key):
        reading.state(key, False, "pure_bf16")
    elif precision == "fp32" or is_upcast:
        return
    elif reading.text("dtype", key) in (*_HALVES, "auto"):
        reading.state(key, False, "dtype")
    elif dialect is AXOLOTL:
        reading.assume(key, False, "axolotl loads the weights in 16 bits, and only FSDP and DeepSpeed upcast them")
    elif dialect and not reading.given("dtype"):
        reading.assume(key, True, "the script is taken to load the model in fp32")
