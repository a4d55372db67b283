"""Reading the settings of the Trainer, TRL, accelerate, peft, axolotl and LLaMA-Factory, and the Trainer's log."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod
from typing import Any

from planner.program.decisions import Decisions
from planner.trainers.flag_table import Flags, FlagTable
from planner.trainers.launch import recompute_of
from planner.trainers.reading.documents import Document, Logged, Step, folded
from planner.trainers.reading.launchers import read_devices
from planner.trainers.reading.logs import NUMBER, number
from planner.trainers.reading.reading import DEVICES, MODEL, Reader, Reading, Speller, names_in
from planner.trainers.transformers import read_training
from planner.trainers.transformers.dialects import (
    AXOLOTL,
    DIALECTS,
    LLAMA_FACTORY,
    LLAMA_FACTORY_V1,
    NAMES,
    TRAINER,
    TRL,
    Dialect,
)
from planner.trainers.transformers.flags import FLAGS
from planner.trainers.transformers.limits import uses_liger
from planner.trainers.transformers.read_script import CHECKPOINTING, script_document

_REFERENCES = ("config_file", "config", "fsdp_config", "recipe", "dist_config.config_file")

_PROGRAMS = {
    r"trl|trl\.scripts\.\w+|[A-Z]\w+Config": TRL,
    r"(Seq2Seq)?TrainingArguments": TRAINER,
    r"llamafactory-cli|lmf": LLAMA_FACTORY,
    r"axolotl(\.cli\.train)?": AXOLOTL,
}
_OTHER_FILES = ("distributed_type", "compute_environment", "peft_type", "fsdp_config.")
_DEGREES = ("dp_replicate", "dp_shard", "tp", "cp", "sp")
# The rows of the export's table that are read here in their several spellings. Any other row is read from the table.
_READ_BY_HAND = ("precision", "optimizer", "quantization", "master_weights", "zero", "offload", "flash_attention")
_COSTLY = (
    r"^(use_(dora|galore|badam|apollo|unsloth(_gc)?|adam_mini|muon|llama_pro|vllm)|peft_use_dora|lora_modules_to_save"
    r"|lora_(dropout|target_parameters|\w+_kernel)|unfrozen_parameters|tiled_mlp|layer_offloading|fp8|qat\..*|relora"
    r"|auto_find_batch_size|precompute_ref_log_probs|selective_checkpointing.*|shift_attn|deepcompile|peft_layers_to_\w+"
    r"|(activation|gradient)_checkpointing_kwargs\.every_n_layers|expert_parallel_size|megatron_lm_config\..*"
    r"|\w+_model_parallel_size|use_kt|mixture_of_depths|q_lora|dist_config\.ep_size|optim_config\.name"
    r"|use_(scattermoe|sonicmoe|kernels|v1_kernels)|experts_implementation|quantize_moe_experts|lisa_n_layers"
    r"|(process_)?reward_model|model_quantization_config|flash_attn_(fuse_\w+|rms_norm)|fused_attn_kernel)$"
)
# Older files of accelerate number FSDP's strategies.
_NUMBERED_STRATEGIES = dict(
    zip("12345", ("full_shard", "shard_grad_op", "no_shard", "hybrid_shard", "hybrid_shard_zero2"))
)
_BAR = re.compile(
    r"%\|[^|\n]{0,400}\| *[0-9]+/(?P<total>[0-9]{1,12}) "
    rf"\[(?P<elapsed>[0-9:]{{1,12}})<[^,\n]{{1,20}}, +(?P<rate>{NUMBER})(?P<unit>s/it|it/s)"
)
_PRINTED = {
    "per_device_train_batch_size": "Instantaneous batch size per device",
    "total_train_batch_size": r"Total train batch size \(w\. parallel, distributed & accumulation\)",
    "gradient_accumulation_steps": "Gradient Accumulation steps",
    "total_steps": "Total optimization steps",
}


def _dialect_of(document: Document) -> Dialect | None:
    started = next((dialect for program, dialect in _PROGRAMS.items() if document.starts(program)), None)
    return started or next((dialect for dialect in DIALECTS if document.has_any(*dialect.marks)), None)


def recognises(document: Document) -> bool:
    if document.form in ("log", "python", "toml"):
        return document.trainer == "transformers"
    is_part = document.has_any(*_OTHER_FILES) or document.role == "fsdp_config" or document.starts("accelerate")
    return is_part or _dialect_of(document) is not None


def _renamer(dialect: Dialect) -> Callable[[str], str]:
    def rename(name: str) -> str:
        """accelerate repeats a section's name in its keys, and its flags have only that repetition."""
        name = re.sub(r"^(fsdp_config\.)?fsdp_(?!config|version)", "fsdp_config.", name)
        name = re.sub(r"^(parallelism_config\.)?parallelism_config_", "parallelism_config.", name)
        name = name.removeprefix("quantization_config.")
        return dialect.names.get(name) or NAMES.get(name, name)

    return rename


def _in_its_section(document: Document) -> Document:
    if document.role != "fsdp_config" or document.has_any("distributed_type"):
        return document
    values = {f"fsdp_config.{name}": value for name, value in document.values.items()}
    return replace(document, values=values, written={f"fsdp_config.{a}": b for a, b in document.written.items()})


def read_trainer(engine: str, documents: Sequence[Document]) -> tuple[Reading, Dialect | None]:
    """Read all settings but FSDP's and DeepSpeed's. The dialect is None if no document has the Trainer's arguments."""
    found = {each: dialect for each in documents if each.form != "log" and (dialect := _dialect_of(each))}
    dialect = next((each for each in DIALECTS if each in found.values()), None)
    names = dialect or TRAINER
    reading = Reading(engine, [_in_its_section(each) for each in documents], rename := _renamer(names))
    reading.restate_negations(rename)
    reading.take(_exported_flags(rename))
    reading.take(names.flags, incidental=names.incidental)
    if model := reading.get("model_name_or_path", MODEL):
        reading.model, reading.sources[MODEL] = str(model), reading.source_of("model_name_or_path")
    reading.state("recompute_layers", reading.count("recompute_layers", "recompute_layers"), "recompute_layers")
    if reading.is_on(CHECKPOINTING, "recompute"):
        reading.state("recompute", "full", CHECKPOINTING)
    read_training.read(reading, names)
    _read_batch(reading, dialect)
    for key in ("seq_len", "micro_batch", "recompute", "precision") if dialect else ():
        if key in names.defaults and reading.value(key) is None:
            reading.assume(key, names.defaults[key], f"the default of {names.name}")
    if targets := [each for each in reading.documents if each in found and each.values] or reading.documents[-1:]:
        target = max(targets, key=lambda each: len(each.values))
        reading.spellers.append(Speller(target, lambda plan: _spell(reading, names, target, plan)))
    return reading, dialect


def _exported_flags(rename: Callable[[str], str]) -> FlagTable:
    """Give the export's table of flags, without the name of the file that starts each path."""

    def own(path: str) -> str:
        return rename(folded(path.partition(".")[2]))

    rows: dict[str, Any] = {}
    for key, row in FLAGS.rows.items():
        if isinstance(row, str):
            rows[key] = own(row)
        elif row and key not in _READ_BY_HAND:
            rows[key] = {value: {own(path): each for path, each in flags.items()} for value, flags in row.items()}
    return FlagTable(rows)


def _read_batch(reading: Reading, dialect: Dialect | None) -> None:
    reading.accumulation = reading.count("gradient_accumulation_steps", "global_batch") or (1 if dialect else None)
    if dialect is AXOLOTL and (batch := reading.count("batch_size", "global_batch")):  # which is that of one replica
        reading.accumulation = max(1, batch // reading.value("micro_batch", 1))
    names = {degree: f"parallelism_config.{degree}_size" for degree in _DEGREES}
    sizes = {
        degree: reading.count(name, degree if degree in ("tp", "cp") else DEVICES) for degree, name in names.items()
    }
    reading.state("tp", sizes["tp"], names["tp"])
    if sizes["cp"] or sizes["sp"]:
        reading.state("cp", (sizes["cp"] or 1) * (sizes["sp"] or 1), names["cp"], names["sp"])
    if (replicas := sizes["dp_replicate"] or 1) > 1 and sizes["dp_shard"]:
        reading.later.append(lambda given: {"zero_group": given.dp * given.cp // replicas})
    total, micro_batch = reading.count("total_train_batch_size", "global_batch"), reading.value("micro_batch")
    reading.state("global_batch", total, "total_train_batch_size")
    if total and micro_batch and reading.accumulation and total % (micro_batch * reading.accumulation) == 0:
        replicas_in_all = total // (micro_batch * reading.accumulation)
        reading.state(
            DEVICES, replicas_in_all * reading.value("tp", 1) * reading.value("cp", 1), "total_train_batch_size"
        )
    read_devices(reading, ("NNODES", "NPROC_PER_NODE"))
    if DEVICES not in reading.stated and sizes["dp_shard"]:
        reading.state(DEVICES, prod(size or 1 for size in sizes.values()), *names.values())


def _read(documents: Sequence[Document]) -> Reading:
    reading, dialect = read_trainer(
        "transformers", [each for each in documents if recognises(each) or each.form == "command"]
    )
    _read_fsdp(reading, dialect)
    read_training.read_weights(reading, dialect)
    finish(reading)
    return reading


def finish(reading: Reading) -> None:
    """List what is left unread, once the sharding has been read."""
    if reading.value("seq_len") and not any(reading.given(name) for name in ("packing", "neat_packing")):
        reading.unread.append("The length of the samples is not known, so each is taken to have the greatest length")
    reading.list_the_rest(_COSTLY)


def _read_fsdp(reading: Reading, dialect: Dialect | None) -> None:
    kind, options = reading.text("distributed_type", "zero"), reading.text("fsdp", "zero")
    has_section = dialect is AXOLOTL and any(name.startswith("fsdp_config.") for name in reading.settings)
    switches = [name for name in ("fsdp", "use_fsdp") if reading.is_on(name, "zero")]
    switches += ["dist_config.name"] if reading.text("dist_config.name", "zero").startswith("fsdp") else []
    if not (kind == "fsdp" or switches or has_section):
        if kind not in ("", "false") and not kind.startswith("multi_"):  # its `NO` reads as false
            reading.not_modelled("distributed_type", "it is priced as DDP")
        elif dialect or "distributed_type" in reading.settings:
            reading.state("zero", 0, "distributed_type", "fsdp")
        return
    reshards, strategy = "fsdp_config.reshard_after_forward", "fsdp_config.sharding_strategy"
    texts = [reading.text(name, "zero") for name in (strategy, reshards)]
    words = " ".join([options, *(_NUMBERED_STRATEGIES.get(text, text) for text in texts)])
    zero = 0 if "no_shard" in words else 2 if re.search("shard_grad_op|zero2|false", words) else 3
    sections = [name for name in reading.settings if name.startswith("fsdp_config.")]
    names = [name for name in (strategy, reshards, *switches) if name in reading.settings]
    reading.state("zero", zero, *(names or ["distributed_type", *sections[:1]]))
    if "hybrid" in words:
        reading.later.append(lambda sizes: {"zero_group": sizes.devices_per_node} if sizes.devices_per_node else {})
    if reading.is_on("fsdp_config.offload_params", "offload") or "offload" in options:
        offload = ("optimizer", "parameters", *reading.value("offload", ()))
        reading.state("offload", offload, "fsdp_config.offload_params", "fsdp")
    if reading.is_on("fsdp_config.activation_checkpointing", "recompute"):
        reading.state("recompute", "full", "fsdp_config.activation_checkpointing")
    if reading.text("fsdp_config.auto_wrap_policy", "zero") in ("no_wrap", "size_based_wrap"):
        reading.not_modelled("fsdp_config.auto_wrap_policy", "each layer is taken to be a unit of its own")


def _spell(reading: Reading, dialect: Dialect, target: Document, plan: Decisions) -> Flags:
    """Write a plan as the dialect's settings, with FSDP's in whichever spelling the files use."""
    job, zero = plan.job, plan.chunks[0].zero
    values = {key: value for key, value in job.switches if key in dialect.flags.rows}
    if "fused_kernels" in values and "loss_kernel" not in values:  # one setting turns on Liger's layers and its loss
        values["fused_kernels"] = uses_liger(job)
    flags = dialect.flags.spell(micro_batch=plan.micro_batch, recompute=recompute_of(plan)[0], **values)
    flags["gradient_accumulation_steps"] = plan.micro_batches
    if plugins := [*names_in(reading.given("plugins")), *flags.get("plugins", ())]:
        flags["plugins"] = list(dict.fromkeys(plugins))
    if reading.given("fsdp_config.activation_checkpointing"):
        flags["fsdp_config.activation_checkpointing"] = flags.pop("gradient_checkpointing", True)
    if reading.engine != "transformers" or not reading.value("zero"):
        return flags
    strategy, reshards = "FULL_SHARD" if zero == 3 else "SHARD_GRAD_OP", "fsdp_config.reshard_after_forward"
    if zero and isinstance(reading.given(reshards), bool):
        flags[reshards] = zero == 3
    elif zero:
        flags |= {name: strategy for name in (reshards, "fsdp_config.sharding_strategy") if reading.given(name)}
        if isinstance(options := reading.given("fsdp"), str | list):
            kept = [word for word in reading.text("fsdp", "zero").split() if "shard" not in word]
            flags["fsdp"] = (
                [strategy.lower(), *kept] if isinstance(options, list) else " ".join([strategy.lower(), *kept])
            )
    if reading.given("fsdp_config.offload_params") is not None:
        flags["fsdp_config.offload_params"] = "parameters" in job.value("offload")
    if dialect is not LLAMA_FACTORY_V1 and target.form in ("yaml", "json"):  # no flag can reach into that section
        flags["accelerator_config.gradient_accumulation_kwargs.sync_each_batch"] = job.value("sync_each_batch")
    return flags


def _scan(text: str) -> Logged:
    values = {
        name: found[-1].replace(",", "")
        for name, label in _PRINTED.items()
        if (found := re.findall(rf"{label} = ({NUMBER})", text))
    }
    total = values.pop("total_steps", None)
    if arguments := re.search(r"(?s)Training/evaluation parameters \w+\(\n(.{0,20000}?)\n[^\n=]{0,20}\)", text):
        values = dict(re.findall(r"(?m)(\w{1,60})=([\w./-]+),$", arguments[1])) | values
    if half := re.search(r"compute dtype: torch\.(bfloat16|float16)", text):  # which LLaMA-Factory prints
        values["bf16" if half[1] == "bfloat16" else "fp16"] = True
    if share := re.search(rf"trainable params: [^\n]{{0,80}}trainable%: ({NUMBER})", text):
        values["trainable%"] = share[1]
    bars: dict[str, list[tuple[int, Step]]] = {}
    for match in _BAR.finditer(text):
        # A bar with a title is that of a download or of the data, unless the title says otherwise.
        before = text[max(0, match.start() - 20) : match.start()]
        has_title = re.search(r"[A-Za-z)]{3}: +[0-9]+$", before)
        if (not has_title or re.search(r"(Train|Training|Steps): +[0-9]+$", before)) and (
            rate := number(match["rate"])
        ):
            step = Step(match.start(), rate if match["unit"] == "s/it" else 1 / rate)
            bars.setdefault(match["total"], []).append((int("0" + match["elapsed"].replace(":", "")), step))
    # Evaluation has bars too, which do not last as long.
    training = bars.get(total or "") or max(bars.values(), key=lambda bar: max(bar)[0], default=[])
    steps = [step for _, step in training]
    for match in () if steps else re.finditer(rf"train_steps_per_second['\"]? *[:=] *'?({NUMBER})", text):
        steps += [Step(match.start(), 1 / number(match[1]))] if number(match[1]) else []
    peaks = re.findall(rf"(?i)'memory/max_(?:mem_)?allocated ?\(GiB\)': '?({NUMBER})", text)  # which axolotl prints
    return Logged(values, steps, max(map(number, peaks), default=None))


READER = Reader(recognises, _read, _scan, _REFERENCES, script_document)
