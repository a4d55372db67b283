"""Reading DeepSpeed's JSON and its log, together with the Trainer's settings that fill in each `auto`."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from planner.program.decisions import Decisions
from planner.trainers.deepspeed.export import EXPORTER
from planner.trainers.deepspeed.flags import FLAGS
from planner.trainers.flag_table import Flags
from planner.trainers.launch import recompute_of
from planner.trainers.reading.documents import Document, Logged, Step, flattened
from planner.trainers.reading.logs import NUMBER, TIME, number, timed_steps
from planner.trainers.reading.reading import DEVICES, Reader, Reading, Speller
from planner.trainers.transformers import reader as trainer
from planner.trainers.transformers.read_script import CHECKPOINTING

_OWN = ("zero_optimization.", "train_micro_batch_size_per_gpu", "train_batch_size", "bf16.", "fp16.")
_REFERENCES = ("deepspeed", "deepspeed_config", "deepspeed_config_file", "deepspeed_config.deepspeed_config_file")
# What accelerate's section and flags, and DeepSpeed-Chat's flags, call the settings of the JSON.
_OTHER_NAMES = {
    "zero_stage": "zero_optimization.stage",
    "offload_optimizer_device": "zero_optimization.offload_optimizer.device",
    "offload_param_device": "zero_optimization.offload_param.device",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "bfloat16.enabled": "bf16.enabled",
}
_OFFLOADS = {
    "optimizer": "zero_optimization.offload_optimizer.device",
    "parameters": "zero_optimization.offload_param.device",
}
_INCIDENTAL = ("optimizer.params.momentum", "communication_data_type", "bf16.bf16_optimizer_states")
# These sizes of buffers are priced at DeepSpeed's defaults.
_BUFFERS = {"reduce_bucket_size": 5e8, "allgather_bucket_size": 5e8, "sub_group_size": 1e9}
_BATCH = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
_COSTLY = (
    r"^(zero_optimization\.(zero_quantized_\w+|offload_optimizer\.ratio|mics_shard_size)|compile\.deepcompile"
    r"|activation_checkpointing\.(partition_activations|cpu_checkpointing)|torch_autocast\.enabled|amp\.enabled"
    r"|hybrid_engine\.enabled|sequence_parallel_size)$"
)
# Without the Trainer, recompute is set in the user's own code. This stands for that code, so that it can be edited.
_CODE = Document.of("your training script", "python", {}, trainer="deepspeed")
_TIMER = re.compile(rf"\[({TIME})\].{{0,120}}?(?:global_step=|\] [0-9]+/)([0-9]{{1,12}}),\s+RunningAvgSamplesPerSec")
_PRINTED = {
    **{name: name for name in ("train_batch_size", *_BATCH, "world_size")},
    "zero_optimization_stage": "zero_optimization.stage",
    "bfloat16_enabled": "bf16.enabled",
    "fp16_enabled": "fp16.enabled",
}


def _is_config(document: Document) -> bool:
    return document.form == "json" and document.has_any(*_OWN)


def _recognises(document: Document) -> bool:
    names = [name for name, value in document.values.items() if value not in (None, False)]
    return (
        document.trainer == "deepspeed"
        or _is_config(document)
        or any(
            str(document.values.get(name)).lower() == "deepspeed" for name in ("distributed_type", "dist_config.name")
        )
        or any(name in (*_REFERENCES, "use_deepspeed", "zero_stage") or name.startswith("deepspeed.") for name in names)
    )


def _with_own_names(document: Document) -> Document:
    """Leave out each `auto`, and give the JSON's names to what other files say in its place."""
    names = {}
    for name, value in document.values.items():
        short = name.removeprefix("deepspeed_config.").removeprefix("deepspeed.")  # the Trainer also takes it inline
        if value != "auto" or name == "bf16":
            names[name] = _OTHER_NAMES.get(short, short)
    values = {new: document.values[old] for old, new in names.items()}
    return replace(document, values=values, written={new: document.written[old] for old, new in names.items()})


def _read(documents: Sequence[Document]) -> Reading:
    own = [
        _with_own_names(each)
        for each in documents
        if _recognises(each) or trainer.recognises(each) or each.form == "command"
    ]
    reading, dialect = trainer.read_trainer("deepspeed", own)
    config = next((each for each in own if _is_config(each)), None)
    in_code = {key: reading.stated.pop(key) for key in ("precision", "offload") if key in reading.stated}
    reading.take(FLAGS, incidental=_INCIDENTAL)
    # A JSON with neither format switched on may still leave the choice to the Trainer.
    if "precision" in in_code and not any(reading.given(f"{name}.enabled") for name in ("bf16", "fp16")):
        reading.state("precision", in_code["precision"], "bf16", "fp16", "mixed_precision", "dtype", "pure_bf16")
    _read_zero(reading, in_code.get("offload", ()))
    _read_optimizer(reading)
    _read_batch(reading)
    written = [each for each in documents if _is_config(each)]
    if reading.value("precision") is None and written and not any(each.has_any("bf16.", "fp16.") for each in written):
        reading.assume("precision", "fp32", "neither bf16 nor fp16 is enabled")
    if reading.value("recompute") is None:
        reading.assume("recompute", "none", "it is set in code, which is not read")
    if not dialect:
        reading.spellers[:] = [Speller(_CODE, _spell_code)]
    reading.list_the_rest(_COSTLY)
    trainer.finish(reading)
    stage = reading.settings.get("zero_optimization.stage")
    if target := config or (stage and stage.document):
        reading.spellers.append(Speller(target, lambda plan: _spell(reading, plan, has_batch=not dialect)))
    return reading


def _read_zero(reading: Reading, others: tuple[str, ...]) -> None:
    if reading.given("zero_optimization.stage") is None:
        if any(map(_is_config, reading.documents)):
            reading.assume("zero", 0, "DeepSpeed's default")
        else:
            reading.unknown["zero"] = "it is in DeepSpeed's JSON, which is not among the files"
    devices = {what: reading.text(name, "offload") for what, name in _OFFLOADS.items()}
    if reading.is_on("zero_optimization.cpu_offload", "offload"):
        devices["optimizer"] = "cpu"
    if reading.value("zero") != 3:
        devices["parameters"] = ""  # which DeepSpeed then ignores
    reading.mark_used(*(name.replace("device", "pin_memory") for name in _OFFLOADS.values()))
    reading.drop("offload")
    if offloaded := tuple(what for what, device in devices.items() if device in ("cpu", "nvme")):
        reading.state("offload", (*offloaded, *others), *_OFFLOADS.values(), "zero_optimization.cpu_offload")
    for what, device in devices.items():
        if device == "nvme":
            reading.not_modelled(_OFFLOADS[what], "it is priced as the host's memory")
    zero = reading.value("zero")
    if zero and (overlaps := reading.is_on("zero_optimization.overlap_comm", "passes", zero == 3)) != (zero == 3):
        reading.state("passes", {"overlap": bool(overlaps)}, "zero_optimization.overlap_comm")
    if (reading.count("zero_optimization.zero_hpz_partition_size", "zero_group") or 1) > 1:
        reading.not_modelled("zero_optimization.zero_hpz_partition_size")
    for name, default in _BUFFERS.items():
        if zero and reading.given(f"zero_optimization.{name}") not in (None, default):
            reading.not_modelled(f"zero_optimization.{name}", f"it is priced at the default of {default:,.0f}")


def _read_optimizer(reading: Reading) -> None:
    kind = reading.text("optimizer.type", "optimizer")
    reading.drop("fused_optimizer")  # DeepSpeed's own Adam is fused
    if kind == "adam" and reading.value("optimizer") != "adam":  # which is AdamW, unless it is told otherwise
        reading.state("optimizer", "adamw", "optimizer.type")
    elif kind not in ("", "adam", "adamw", "sgd"):
        reading.not_modelled("optimizer.type", "it is priced as AdamW")
    if reading.is_on("optimizer.params.torch_adam", "passes"):
        passes = reading.value("passes", {}) | {"fuse_optimizer": False}
        reading.state("passes", passes, "optimizer.params.torch_adam", "zero_optimization.overlap_comm")


def _read_batch(reading: Reading) -> None:
    """Any two of the three batch sizes give the third, and all three give the number of replicas."""
    total, micro_batch, steps = reading.value("global_batch"), reading.stated.get("micro_batch"), reading.accumulation
    reading.state(DEVICES, reading.count("world_size", DEVICES), "world_size")
    if total and micro_batch and steps and total % (micro_batch * steps) == 0 and DEVICES not in reading.stated:
        replica = reading.value("tp", 1) * reading.value("pp", 1)
        reading.state(DEVICES, total // (micro_batch * steps) * replica, "train_batch_size", *_BATCH)
    elif total and not micro_batch:
        reading.drop("micro_batch")
        reading.later.append(lambda sizes: {"micro_batch": max(1, total // (sizes.dp * (steps or 1)))})
    elif reading.given(_BATCH[0]) and not steps:
        reading.accumulation = 1


def _spell(reading: Reading, plan: Decisions, has_batch: bool) -> Flags:
    """Give what an export of the plan would write. The Trainer's arguments hold the batch, unless the JSON does too."""
    path = Path("ds_config.json")
    flags = flattened(json.loads(EXPORTER.set_up(plan, path).files[path]))
    if plan.degree("pp") * plan.degree("tp") > reading.value("pp", 1) * reading.value("tp", 1):
        return {}  # this takes more than a setting
    if not any(map(_is_config, reading.documents)):  # accelerate's section has only a few of the settings
        return {name: value for name, value in flags.items() if name in reading.settings}
    return {name: value for name, value in flags.items() if has_batch or name not in _BATCH or reading.given(name)}


def _spell_code(plan: Decisions) -> Flags:
    return {CHECKPOINTING: plan.degree("pp") == 1 and recompute_of(plan)[0] == "full"}


def _scan(text: str) -> Logged:
    if "[config.py:" not in text and "SamplesPerSec" not in text and "DeepSpeed info" not in text:
        return Logged({})
    values: dict[str, Any] = {}
    if printed := re.search(r"print_user_config\] +json = (?=\{)", text):
        with suppress(ValueError, RecursionError):
            values = flattened(json.JSONDecoder().raw_decode(text[printed.end() : printed.end() + 100_000])[0])
    found = re.findall(rf"\] +({'|'.join(_PRINTED)}) \.* +(\w+)", text)
    values |= {_PRINTED[name]: value for name, value in found}
    if "Attempted loss scale" in text:  # only fp16 scales its loss
        values.setdefault("fp16.enabled", True)
    steps = list(timed_steps((match.start(), match[1], match[2]) for match in _TIMER.finditer(text)))
    for match in () if steps else re.finditer(rf"CurrSamplesPerSec=({NUMBER})", text):
        steps.append(Step(match.start(), samples_per_s=number(match[1])))
    peaks = re.findall(rf"MaxMemAllocated=({NUMBER})GB", text)
    return Logged(values, steps, max(map(number, peaks), default=None))


READER = Reader(_recognises, _read, _scan, _REFERENCES)
