"""Reading Megatron-LM's launch scripts, the arguments that it prints, and its log."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from planner.program.decisions import Decisions
from planner.trainers.flag_table import Flags
from planner.trainers.megatron.export import EXPORTER
from planner.trainers.megatron.flags import FLAGS
from planner.trainers.megatron.read_model import read_model
from planner.trainers.megatron.read_stages import read_stages
from planner.trainers.reading.arithmetic import NotConstantError, evaluate
from planner.trainers.reading.commands import commands_of
from planner.trainers.reading.documents import Document, Logged, Step, folded, is_same
from planner.trainers.reading.launchers import read_devices
from planner.trainers.reading.logs import NUMBER, number
from planner.trainers.reading.reading import DEVICES, Reader, Reading, Speller, names_in

_OWN_FLAGS = (
    *("tensor_model_parallel_size", "pipeline_model_parallel_size", "expert_model_parallel_size"),
    *("num_attention_heads", "use_distributed_optimizer", "train_iters"),
)
# Older flags, and the names under which arguments are printed.
_NAMES = {
    "model_parallel_size": "tensor_model_parallel_size",
    "moe_expert_parallel_size": "expert_model_parallel_size",
    "fp8": "fp8_format",
    "fp4": "fp4_format",
    "fp4_param_gather": "fp8_param_gather",
    "use_custom_fsdp": "use_megatron_fsdp",
    "cuda_graph_scope": "cuda_graph_modules",
    "virtual_pipeline_model_parallel_size": "num_virtual_stages_per_pipeline_rank",
    "layernorm_epsilon": "norm_epsilon",
    "layernorm_zero_centered_gamma": "apply_layernorm_1p",
}
_DEFAULTS = {
    "optimizer": "adam",
    "weight_decay": 0.01,
    "fp8_recipe": "delayed",
    "cp_comm_type": "p2p",
    "attention_backend": "auto",
    "data_parallel_sharding_strategy": "optim_grads_params",
    "moe_token_dispatcher_type": "allgather",
    "moe_flex_dispatcher_backend": "deepep",
    "exp_avg_dtype": "fp32",
    "exp_avg_sq_dtype": "fp32",
    "cuda_graph_impl": "none",
}
# These flags belong to Megatron-DeepSpeed, or to Megatron-LM before Transformer Engine became its default.
_OLD_FLAGS = ("deepspeed", "ddp_impl", "data_impl", "checkpoint_activations", "activations_checkpoint_method")
_FLASH_FLAGS = tuple(f"use_flash_attn{kind}" for kind in ("", "_v1", "_v2", "_triton", "_builder"))
_ZERO_STAGE, _ZERO_OFFLOAD = "zero_optimization.stage", "zero_optimization.offload_optimizer.device"
_CONNECTIONS = "CUDA_DEVICE_MAX_CONNECTIONS"
_VARIABLES = (_CONNECTIONS, "NVTE_CPU_OFFLOAD_V1", "NCCL_GRAPH_REGISTER")  # some flags need these
_INCIDENTAL = ("offload_modules", "use_precision_aware_optimizer")
# These bear on the cost wherever they are on, and are off by default.
_COSTLY = (
    r"^(rampup_batch_size|step_batch_size_schedule|cpu_offloading(_num_layers)?|distribute_saved_activations"
    r"|fp32_residual_connection|deterministic_mode|moe_expert_capacity_factor|moe_shared_expert_overlap"
    r"|fp8_dot_product_attention|first_last_layers_bf16|hierarchical_context_parallel_sizes|use_torch_fsdp2"
    r"|defer_embedding_wgrad_compute|reset_attention_mask|fp16_lm_cross_entropy|yaml_cfg|cpu_optimizer"
    r"|use_precision_aware_optimizer|use_nccl_ub|use_tp_pp_dp_mapping|enable_cuda_graph|external_cuda_graph"
    r"|no_(\w+_fusion|overlap_p2p_communication)|empty_unused_memory_level|\w*partition_activations"
    r"|checkpoint_in_cpu|ds_sequence_parallel_fpdt|enable_zbh1_pipeline|curriculum_learning\.enabled)$"
)
_ARGUMENT = re.compile(r"(?m)(?:^|\s)([A-Za-z]\w{1,80}) \.{3,} (\S.*)$")
_ITERATION = re.compile(rf"elapsed time per iteration \((m?s)\): +({NUMBER})")
_SIZES = re.compile(r"using world size: (?P<world_size>[0-9]+),.*")


def _recognises(document: Document) -> bool:
    if document.form == "log":
        return document.trainer == "megatron"
    return document.form == "command" and (document.has_any(*_OWN_FLAGS) or document.starts(r"pretrain_\w+\.py"))


def _read(documents: Sequence[Document]) -> Reading:
    own = [_with_variables(document) for document in documents if _recognises(document)]
    is_whole = any(map(_has_all_flags, own))
    if any(document.values.get("deepspeed") for document in own):
        own += [each for each in documents if each.form == "json" and each.has_any("zero_optimization.", "fp16.")]
    reading = Reading("megatron", own, lambda name: _NAMES.get(name, name))
    _restate_spellings(reading)
    reading.take(FLAGS, _DEFAULTS if is_whole else None, _INCIDENTAL)
    if is_whole:
        _read_what_the_table_leaves(reading)
        _read_optimizer(reading)
        _read_graphs(reading)
        _read_old_releases(reading)
    read_model(reading)
    read_stages(reading)
    reading.state(DEVICES, reading.count("world_size", DEVICES), "world_size")
    read_devices(reading)
    reading.mark_used("weight_decay", "attention_backend")  # their other values cost the same
    reading.list_the_rest(_COSTLY)
    reading.spellers.append(Speller(reading.documents[-1], lambda plan: _spell(reading, plan)))
    return reading


def _has_all_flags(document: Document) -> bool:
    """A flag that is missing is off only if we see all flags. Megatron-LM cannot start without the micro-batch."""
    if document.form == "command":
        return document.has_any("micro_batch_size") or not document.doubts
    return document.has_any("use_distributed_optimizer", "fp16")


def _with_variables(document: Document) -> Document:
    """Count the variables that some flags need among the settings, so that an edit can set or remove them."""
    names = {folded(f"${name}"): name for name in _VARIABLES if name in document.variables}
    values = {key: document.variables[name] for key, name in names.items()}
    written = {key: f"${name}" for key, name in names.items()}
    return replace(document, values={**values, **document.values}, written={**written, **document.written})


def _restate_spellings(reading: Reading) -> None:
    """Give the table's own flags the values that other flags for the same thing mean."""
    given = reading.given
    for name, setting in list(reading.settings.items()):
        # A flag that takes no value is on, whatever follows it.
        if name in ("bf16", "fp16", "sequence_parallel") and isinstance(setting.value, list):
            reading.settings[name] = setting._replace(value=True)
    if given("recompute_activations"):
        reading.restate("recompute_granularity", "selective", "recompute_activations")
    for name in ("checkpoint_activations", "activations_checkpoint_method"):
        if given(name):
            reading.restate("recompute_granularity", "full", name)
    if given("language_model_type") and given("decoder_seq_length"):  # --seq-length is then that of an image
        reading.restate("seq_length", given("decoder_seq_length"), "decoder_seq_length")
    if given("moe_layer_recompute"):
        reading.restate("recompute_granularity", "selective", "moe_layer_recompute")
        reading.restate("recompute_modules", [*names_in(given("recompute_modules")), "moe"], "moe_layer_recompute")
    for name in ("fp8_format", "fp8_hybrid", "fp8_e4m3"):
        if given(name):  # both formats cost the same
            reading.restate("fp8_format", "e4m3" if given("fp8_recipe") == "mxfp8" else "hybrid", name)
    if given("use_megatron_fsdp"):
        reading.restate("use_distributed_optimizer", True, "use_megatron_fsdp")
    if given("moe_enable_deepep"):
        reading.restate("moe_flex_dispatcher_backend", "deepep", "moe_enable_deepep")
    if given("attention_backend") == "local":
        reading.restate("attention_backend", "unfused", "attention_backend")


def _read_graphs(reading: Reading) -> None:
    """Any choice of a layer's parts counts as the partial graphs that the table spells in one way."""
    parts = set(names_in(reading.get("cuda_graph_modules", "cuda_graphs"))) - {"full"}
    if kind := reading.get("cuda_graph_impl", "cuda_graphs"):
        scope = (
            "full" if "full_iteration" in (*parts, kind) else "partial" if parts and "moe" not in parts else "layers"
        )
        reading.state("cuda_graphs", scope, "cuda_graph_impl", "cuda_graph_modules")


def _read_what_the_table_leaves(reading: Reading) -> None:
    given, precision = reading.given, reading.value("precision")
    if given("fp8_format") and given("fp16"):
        reading.state("precision", "fp8", "fp8_format")
    if precision != "fp8":
        reading.drop("fp8_recipe")
    if precision == "fp16" and reading.value("gradient_dtype") is None:
        reading.assume("gradient_dtype", "fp16", "no flag asks for fp32")
    reading.state_absent_degrees()
    if given("num_experts") in (None, 0, 1, [1]):
        reading.drop("dispatcher")
    elif given("moe_router_force_load_balancing"):
        reading.state("expert_imbalance", 1.0, "moe_router_force_load_balancing")
    if reading.value("cp", 1) == 1:
        reading.drop("context_style")
    if reading.value("recompute") != "selective" or reading.value("recompute_modules") == ("attention",):
        reading.drop("recompute_modules")
    # Under the method `uniform`, the count is that of the layers between two checkpoints.
    if reading.value("recompute") != "full" or reading.text("recompute_method", "recompute_layers") != "block":
        if reading.value("recompute") == "full" and reading.value("recompute_layers", 1) > 1:
            reading.not_modelled("recompute_num_layers", "each layer's input is taken to be kept")
        reading.drop("recompute_layers")
    if given("transformer_impl") == "local" and not any(map(given, _FLASH_FLAGS)):
        reading.state("flash_attention", False, "transformer_impl")
    if "global_batch_size" not in reading.settings:
        reading.accumulation = 1


def _read_optimizer(reading: Reading) -> None:
    given = reading.given
    if given("use_torch_fsdp2"):
        reading.state("zero", 2 if given("torch_fsdp2_no_reshard_after_forward") else 3, "use_torch_fsdp2")
    is_offloaded = "optimizer" in reading.value("offload", ())
    if is_offloaded and given("optimizer_offload_fraction") not in (None, 1):
        reading.not_modelled("optimizer_offload_fraction", "all of the optimizer is taken to be on the host")
    if is_offloaded or reading.value("moment_dtype") == "bf16":
        reading.mark_used("use_precision_aware_optimizer")
    if reading.value("zero") == 1 and given("overlap_grad_reduce") and not given("overlap_param_gather"):
        reading.unread.append("--overlap-grad-reduce is priced as if --overlap-param-gather were given too. Add it")
    if given("no_gradient_accumulation_fusion") or given("gradient_accumulation_fusion") is False:
        names = "no_gradient_accumulation_fusion", "gradient_accumulation_fusion"
        reading.state("passes", {"fuse_accumulation": False}, *names)
    if (replicas := reading.count("num_distributed_optimizer_instances", "zero_group") or 1) > 1:
        reading.later.append(lambda sizes: {"zero_group": sizes.dp * sizes.cp // replicas})


def _read_old_releases(reading: Reading) -> None:
    """Read what differs in Megatron-DeepSpeed, and in releases of Megatron-LM from before 2024."""
    given = reading.given
    if not (marks := [name for name in _OLD_FLAGS if given(name)]):
        return
    if not any(map(given, _FLASH_FLAGS)) and given("transformer_impl") is None:
        reading.drop("flash_attention")
        reading.assume("flash_attention", False, "such a release needs --use-flash-attn for it")
    for name in ("zero_stage", _ZERO_STAGE) if given("deepspeed") else ():  # the JSON has the last word
        if reading.get(name, "zero") in (0, 1, 2, 3):
            reading.state("zero", int(given(name)), name)
    if reading.text(_ZERO_OFFLOAD, "offload") in ("cpu", "nvme"):
        reading.state("offload", ("optimizer",), _ZERO_OFFLOAD)
    if (reading.count("ds_sequence_parallel_size", "cp") or 1) > 1:
        reading.state("cp", reading.count("ds_sequence_parallel_size", "cp"), "ds_sequence_parallel_size")
        reading.state("context_style", "all-to-all", "ds_sequence_parallel_size")
    kind = "Megatron-DeepSpeed" if given("deepspeed") else "an old release"
    reading.unread.append(
        f"{reading.source_of(marks[0])} is a flag of {kind}. The job is priced for today's Megatron-LM, "
        "and edits use only the flags that the files show"
    )


def _spell(reading: Reading, plan: Decisions) -> Flags:
    """Give the flags and variables that an export of the plan would have, without those that say a default."""
    path = Path("train.sh")
    script = EXPORTER.set_up(plan, path).files[path]
    (command,) = map(_with_variables, commands_of(path.name, script, {"1": "--mock-data"}).documents)
    flags = {
        command.written[name]: value
        for name, value in command.values.items()
        if name in reading.settings or name not in _DEFAULTS or not is_same(value, _DEFAULTS[name])
    }
    # The user's limit on connections does no harm, except that Megatron-LM refuses it beside its FSDP.
    if (connections := reading.given(folded(f"${_CONNECTIONS}"))) and (plan.chunks[0].zero < 2 or connections != 1):
        flags.setdefault(f"${_CONNECTIONS}", connections)
    if any(map(reading.given, _OLD_FLAGS)):
        flags["train_micro_batch_size_per_gpu"] = plan.micro_batch  # DeepSpeed's JSON must agree with the flag
        return {name: value for name, value in flags.items() if folded(name) in reading.settings}
    if reading.given("num_virtual_stages_per_pipeline_rank") and flags.get("num-layers-per-virtual-pipeline-stage"):
        flags["num-virtual-stages-per-pipeline-rank"] = len(plan.chunks) // plan.degree("pp")
        if not reading.given("num_layers_per_virtual_pipeline_stage"):
            del flags["num-layers-per-virtual-pipeline-stage"]
    return {name: value for name, value in flags.items() if name != "padded-vocab-size"}


def _scan(text: str) -> Logged:
    values: dict[str, Any] = {}
    if sizes := _SIZES.search(text):
        values["world_size"] = sizes["world_size"]
        for kind, size in re.findall(r"(tensor|pipeline|context)[-\w]*[- ]parallel[- ]size: ([0-9]+)", sizes[0]):
            values[f"{kind}{'' if kind == 'context' else '_model'}_parallel_size"] = size
    block = text.rpartition("-- arguments --")[2].partition("-- end of arguments --")[0]
    if "_model_parallel_size ..." in block:
        values |= {name: _printed(value) for name, value in _ARGUMENT.findall(block)}
    steps = [
        Step(each.start(), number(each[2]) / (1000 if each[1] == "ms" else 1)) for each in _ITERATION.finditer(text)
    ]
    if not (values or steps):
        return Logged({})
    if vocabulary := re.search(r"padded vocab \(size: ([0-9]+)\)", text):
        values["vocab_size"] = vocabulary[1]
    for size in re.findall(r"\| global batch size: +([0-9]+)", text)[-1:]:
        values.setdefault("global_batch_size", size)
    allocated_mib = re.findall(rf"memory \(MB\) \|.{{0,80}}?max allocated: ({NUMBER})", text)
    return Logged(values, steps, max((number(mib) / 2**10 for mib in allocated_mib), default=None))


def _printed(text: str) -> Any:
    """Read a value as Python prints it: a list, an enum's member or a dtype."""
    if text.startswith(("[", "(")):
        with suppress(NotConstantError):
            return evaluate(re.sub(r"<\w+\.(\w+): \w+>", r"'\1'", text), {})
    dtypes = {"torch.float32": "fp32", "torch.bfloat16": "bf16", "torch.float16": "fp16"}
    return dtypes.get(text.strip(), text.removeprefix("AttnBackend."))


READER = Reader(_recognises, _read, _scan)
