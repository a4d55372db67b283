"""Reading torchtitan's job files of any release, its recipes, and the flags that override them."""

import re
import tomllib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from math import ceil, prod
from pathlib import Path
from typing import Any

from planner.program.decisions import Decisions
from planner.trainers.flag_table import Flags, FlagTable
from planner.trainers.reading.documents import Document, flattened
from planner.trainers.reading.launchers import read_devices
from planner.trainers.reading.reading import DEVICES, Reader, Reading, Sizes, Speller, names_in
from planner.trainers.torchtitan import job_file, recipe
from planner.trainers.torchtitan.flags import FLAGS, TOML_FLAGS
from planner.trainers.torchtitan.layout import DEFERRED_REDUCTION
from planner.trainers.torchtitan.read_log import scan_log
from planner.trainers.torchtitan.read_model import read_model
from planner.trainers.torchtitan.read_recipe import IS_WHOLE, recipe_document
from planner.trainers.torchtitan.setting_names import (
    AC_OPTION,
    ASYNC_TP,
    CONVERTERS,
    LOCAL_BATCH,
    MODE,
    PARTS,
    REPLICAS,
    SHARDS,
    TOKENS,
)

_SECTIONS = ("training.", "parallelism.", "activation_checkpoint.", "model.flavor", "job.config_file")
_NAMES = {
    "training.batch_size": LOCAL_BATCH,
    "training.compile": "compile.enable",
    "training.sequence_parallel_degree": "parallelism.tensor_parallel_degree",
    **{f"training.{name}_linear": "float8.enable_float8_linear" for name in ("fp8", "enable_fp8", "enable_float8")},
    "compile.enable_async_tensor_parallel": ASYNC_TP,
    "parallelism.data_parallel_degree": SHARDS,
    "parallelism.pipeline_parallel_module_fqns_per_model_part": PARTS,
    "parallelism.pipeline_parallel_microbatches": "parallelism.num_pp_microbatches",
}
_ASSIGNABLE = re.compile(r"training\.|parallelism\.(?!enable_sequence|context_parallel_load)|activation_remat$")
_MOVED = re.compile(r"^(?:training|experimental)\.(?=(data|tensor|pipeline|context)_parallel|enable_async|fsdp_)")
_COMMON_DEFAULTS = {
    "training.mixed_precision_param": "bfloat16",
    "training.mixed_precision_reduce": "float32",
    "training.dtype": "float32",
    "optimizer.name": "AdamW",
    "parallelism.pipeline_parallel_schedule": "1F1B",
}
_TOML_DEFAULTS = _COMMON_DEFAULTS | {
    "training.seq_len": 2048,
    "activation_checkpoint.mode": "selective",
    "parallelism.expert_parallel_comm_backend": "standard",
    "parallelism.pipeline_parallel_expert_parallel_overlap": True,
    "quantize.linear.float8.recipe_name": "tensorwise",
}
_RECIPE_DEFAULTS = _COMMON_DEFAULTS | {
    "activation_remat": "DefaultActivationRematConfig()",
    "model.local_compile_regions": "default",
}
_INCIDENTAL = ("quantize.linear.float8.filter_fqns", AC_OPTION)
_COSTLY = (
    r"^(training\.enable_cpu_offload|optimizer\.early_step_in_backward|debug\.deterministic|training\.deterministic"
    r"|parallelism\.(disable_loss_parallel|pipeline_parallel_(schedule_csv|split_points)|fsdp_defer_gradient_reduction)"
    r"|fault_tolerance\.enable|unread\..*)$"
)


def _recognises(document: Document) -> bool:
    if document.form in ("log", "python"):
        return document.trainer == "torchtitan" or "torchtitan" in document.text
    is_launch = document.form == "command" and str(document.values.get("m")).startswith("torchtitan")
    is_settings = document.form in ("toml", "command") and document.has_any(*_SECTIONS)
    return is_launch or is_settings or document.starts(r"run_(llama_)?train\.sh")


def _rename(name: str) -> str:
    name = _MOVED.sub("parallelism.", name)
    return _NAMES.get(name) or re.sub(
        r"^(quantize\.dense\.)?float8\.(?!enable_float8_linear)", "quantize.linear.float8.", name
    )


def _read(documents: Sequence[Document]) -> Reading:
    commands = [each for each in documents if each.form == "command"]
    sources = [each for each in documents if each.form == "python" and _recognises(each)]
    files = [each for each in documents if each.form in ("toml", "log") and _recognises(each)]
    function = _recipe_named(commands)
    recipes = [found for each in sources if (found := recipe_document(each, function))]
    reading = Reading("torchtitan", [*files, *recipes, *commands], _rename)
    is_job_file = not recipes and any(each.form == "toml" or each.has_any("training.seq_len") for each in files)
    is_whole = is_job_file or reading.is_on(IS_WHOLE, "engine")
    is_newest = bool(recipes) and not any(each.has_any("model_spec") for each in recipes)
    _restate_spellings(reading)
    if is_newest:
        reading.take(FLAGS, _RECIPE_DEFAULTS if is_whole else None, _INCIDENTAL)
    else:
        reading.take(TOML_FLAGS, _TOML_DEFAULTS if is_whole else None, _INCIDENTAL)
        reading.take(FlagTable({key: FLAGS.rows[key] for key in ("seq_len", "loss_kernel", "gradient_dtype")}))
        _read_older_releases(reading, is_whole)
    if function and not (recipes or is_job_file):
        reading.unread.append(f"The recipe {function} is not among the files. Give its Python file too")
    read_model(reading, sources, function)
    if is_whole:
        reading.state_absent_degrees()
    _read_data_parallelism(reading, is_whole)
    _read_batch(reading, is_job_file)
    _read_stages(reading)
    _read_what_follows(reading)
    read_devices(reading, ("NGPU",))
    reading.list_the_rest(_COSTLY)
    for target in (recipes or [each for each in files if each.form == "toml"] or reading.documents)[-1:]:
        exported = partial(_spell_recipe, reading, is_newest) if recipes else _spell_job_file
        reading.spellers.append(Speller(target, partial(_spell, reading, exported)))
    return reading


def _recipe_named(commands: Sequence[Document]) -> str | None:
    """The launch line has its name as --config, and run_train.sh takes it as $CONFIG."""
    names = (each.values.get("config", each.variables.get("CONFIG")) for each in commands)
    return next((name for name in names if isinstance(name, str) and name.isidentifier()), None)


def _restate_spellings(reading: Reading) -> None:
    reading.restate_negations(_rename)
    if kind := re.fullmatch(r"(Full|Selective|Default)(AC|Activation\w+)", str(reading.given(MODE))):
        reading.restate(MODE, "full" if kind[1] == "Full" else "selective", MODE)  # a log prints the class's name
    elif reading.given(MODE) is None:  # the word `none`
        reading.restate(MODE, False, MODE)
    converters = names_in(reading.get(CONVERTERS, "precision"))
    if {"float8", "quantize.linear.float8", "quantize.dense.float8"} & {*converters}:
        reading.restate(CONVERTERS, ["quantize.linear.float8"], CONVERTERS)
    elif reading.given("float8.enable_float8_linear"):
        reading.restate(CONVERTERS, ["quantize.linear.float8"], "float8.enable_float8_linear")
    elif {"mx", "quantize.linear.mx"} & {*converters}:
        reading.state("precision", "mxfp8", CONVERTERS)
    elif converters:
        reading.not_modelled(CONVERTERS)
    if "rowwise" in str(reading.given(name := "quantize.linear.float8.recipe_name")):
        reading.restate(name, "rowwise", name)


def _read_older_releases(reading: Reading, is_whole: bool) -> None:
    """Read what differs before release 0.4."""
    components = "compile.components"
    has_toml = any(each.form == "toml" for each in reading.documents)
    if reading.value("recompute") == "selective" and reading.text(AC_OPTION, "recompute", "2") != "op" and has_toml:
        said = reading.source_of(AC_OPTION) or "selective_ac_option is left at 2, and so"
        reading.unread.append(f'{said} recomputes whole layers at that interval, which is priced as "op" is')
    if is_whole and MODE not in reading.settings and not (has_toml or reading.given(IS_WHOLE)):
        reading.assume("recompute", "none", "the log does not announce any")
    if is_whole and "loss" not in reading.settings:
        reading.drop("loss_kernel")
        reading.assume("loss_kernel", "plain", "the only one of this release")
        reading.fixed |= {"loss_kernel": "plain", "cuda_graphs": "none"}
    if family := reading.get("converters", "precision"):
        reading.state("precision", str(family).lower(), "converters")
    if reading.value("compile") and "model" not in reading.text(components, "compile", "model"):
        reading.state("compile", False, components)
    if reading.text("optimizer.implementation", "passes", "fused") != "fused":
        reading.state("passes", {"fuse_optimizer": False}, "optimizer.implementation")


def _read_data_parallelism(reading: Reading, is_whole: bool) -> None:
    """A degree of -1 takes the devices that are left. FSDP shards over cp too."""
    replicas, shards = reading.count(REPLICAS, "zero") or 1, reading.count(SHARDS, "zero")
    cp, policy = reading.value("cp", 1), "parallelism.fsdp_reshard_after_forward"
    if not (is_whole or SHARDS in reading.settings):
        return
    zero = 0 if shards == cp == 1 else 2 if reading.text(policy, "zero") == "never" else 3
    if zero == 2 and reading.is_on(DEFERRED_REDUCTION, "zero"):
        reading.state("zero", 1, SHARDS, policy, DEFERRED_REDUCTION)
    else:
        reading.state("zero", zero, *((SHARDS, policy) if zero == 2 else (SHARDS,)))
    if zero and replicas > 1:
        reading.later.append(lambda sizes: {"zero_group": sizes.dp // replicas * sizes.cp})
    if shards and not reading.unknown.keys() & {"tp", "pp", "cp", "zero"}:
        degrees = [replicas, shards, *(reading.value(key, 1) for key in ("tp", "pp", "cp"))]
        reading.state(DEVICES, prod(degrees), REPLICAS, SHARDS)


def _read_batch(reading: Reading, is_job_file: bool) -> None:
    """A pipeline cuts the local batch into micro-batches. Release 0.4 counts tokens."""
    size, count = "parallelism.pipeline_parallel_microbatch_size", "parallelism.num_pp_microbatches"
    local = reading.count(LOCAL_BATCH, "micro_batch") or (8 if is_job_file else None)
    pieces, is_pipelined = reading.count(count, "micro_batch"), reading.value("pp", 1) > 1
    if TOKENS["micro_batch"] not in reading.settings and (
        printed := reading.count("tokens_per_dp_rank", "micro_batch")
    ):
        reading.restate(TOKENS["micro_batch"], printed // (pieces or 1), "tokens_per_dp_rank")
    if local and is_pipelined:
        micro_batch = reading.count(size, "micro_batch") or max(1, local // (pieces or local))
        reading.state("micro_batch", micro_batch, size, count)
        reading.accumulation = max(1, local // micro_batch)
    elif local:
        reading.state("micro_batch", local, LOCAL_BATCH)
        reading.accumulation = 1
    elif TOKENS["micro_batch"] in reading.settings:
        reading.accumulation = (pieces or 1) if is_pipelined else 1
    for key, name in TOKENS.items():
        if (total := reading.count(name, key)) and (seq_len := reading.value("seq_len")):
            reading.state(key, max(1, total // seq_len), name)


def _read_stages(reading: Reading) -> None:
    pp, schedule = reading.value("pp", 1), reading.value("schedule")
    if pp == 1:
        reading.drop("schedule")
        reading.mark_used("parallelism.pipeline_parallel_schedule")
        return
    parts = reading.get(PARTS, "layer_split")
    if isinstance(parts, list) and parts and all(isinstance(part, list) for part in parts):
        split = tuple(sum(str(name).startswith("layers.") for name in part) for part in parts)
        reading.state("virtual_stages", max(1, len(split) // pp), PARTS)
        reading.state("layer_split", split if len(set(split)) > 1 else None, PARTS)
        return
    names = [f"parallelism.pipeline_parallel_{end}_stage_less_layers" for end in ("first", "last")]
    first, last = (1 if reading.given(name) is None else reading.count(name, "layer_split") or 0 for name in names)
    per_chunk = reading.count("parallelism.pipeline_parallel_layers_per_stage", "layer_split")

    def stages(sizes: Sizes) -> dict[str, Any]:
        """The embedding and the head count as layers, and the first chunks take what does not divide."""
        if not sizes.layers:
            return {}
        places = sizes.layers + first + last
        chunks = ceil(places / per_chunk) if per_chunk else pp * (1 if schedule in ("1f1b", "gpipe") else 2)
        each, extra = divmod(places, chunks)
        split = [each + 1 if at < extra else each for at in range(min(chunks, sizes.layers + 2))]
        split[0] -= first
        split[-1] -= last
        return {"virtual_stages": max(1, chunks // pp), "layer_split": tuple(split)}

    reading.later.append(stages)


def _read_what_follows(reading: Reading) -> None:
    """Some settings have nothing to act on, and some follow from others."""
    if reading.value("tp", 1) > 1:
        name = "parallelism.enable_sequence_parallel"
        reading.state("sequence_parallel", reading.is_on(name, "sequence_parallel", True), name)
    if reading.value("precision") != "fp8":
        reading.drop("fp8_recipe")
        reading.drop("low_precision_weights")
    if reading.value("schedule") != "dualpipe-v" or reading.value("ep", 1) == 1:
        reading.drop("ep_overlap")
    if reading.value("ep", 1) == 1:
        reading.drop("etp")  # the experts are then cut by tp
    elif reading.value("etp") is None:
        reading.assume("etp", 1, "the trainer's default")
    if reading.is_on("debug.moe_force_load_balance", "expert_imbalance"):
        reading.state("expert_imbalance", 1.0, "debug.moe_force_load_balance")
    if reading.is_on("training.enable_cpu_offload", "offload"):
        reading.state("offload", ("optimizer", "parameters"), "training.enable_cpu_offload")
    if reading.given("optimizer.fused") is False:
        reading.state("passes", {"fuse_optimizer": False}, "optimizer.fused")


def _spell(reading: Reading, exported: Callable[[Decisions], Flags], plan: Decisions) -> Flags:
    """Give an export's settings, but leave to torchtitan what the user leaves to it: the shards and the stages."""
    flags = exported(plan)
    if flags and plan.chunks[0].zero and not reading.count(SHARDS, "zero"):
        flags[SHARDS] = -1
    if flags.get(ASYNC_TP):
        flags["compile.enable"] = True  # it refuses async TP without
    if flags.get("compile.enable") and "model" not in reading.text("compile.components", "compile", "model"):
        flags["compile.components"] = [*names_in(reading.given("compile.components")), "model"]
    if flags and (option := reading.given(AC_OPTION)):
        flags.setdefault(AC_OPTION, option)  # it does no harm beside another mode
    if any(_MOVED.match(setting.name) for setting in reading.settings.values()):
        flags = {name: value for name, value in flags.items() if name in reading.settings}  # its sections differ
    if not reading.given(PARTS):
        flags = {name: value for name, value in flags.items() if _rename(name) != PARTS}
    return flags


def _spell_job_file(plan: Decisions) -> Flags:
    path = Path("job.toml")
    if any(job_file.obstacles(plan).values()) or TOML_FLAGS.unspellable(plan.job):
        return {}
    return flattened(tomllib.loads(job_file.set_up(plan, path).files[path]))


def _spell_recipe(reading: Reading, is_newest: bool, plan: Decisions) -> Flags:
    """Give the settings that one assignment changes. An earlier release may lack those that the recipe does not set."""
    path = Path("recipe.py")
    if any(recipe.obstacles(plan).values()) or FLAGS.unspellable(plan.job):
        return {}
    source = replace(Document.of(path.name, "python", {}), text=recipe.set_up(plan, path).files[path])
    document = recipe_document(source, None)
    flags = {name: value for name, value in (document.values if document else {}).items() if _ASSIGNABLE.match(name)}
    if is_newest:
        return {name: None if value is False and name == "activation_remat" else value for name, value in flags.items()}
    known = {*reading.settings, *(TOKENS.values() if TOKENS["micro_batch"] in reading.settings else ())}
    flags = {name: value for name, value in flags.items() if name in known or name.endswith("_degree")}
    return flags and flags | TOML_FLAGS.spell(compile=plan.job.value("compile"))


READER = Reader(_recognises, _read, scan_log, ("job.config_file", "$CONFIG_FILE", "experimental.custom_import.py"))
