"""Refusing a plan that native PyTorch cannot express, and a module that is not the plan's model."""

from typing import Any

from torch import nn
from torch.distributed.tensor import DTensor

from cluster_specs.inputs.errors import InputError, warn
from cluster_specs.inputs.files import PathLike
from planner.models.finetuning.adapters import is_adapter
from planner.native.adapters import has_adapters
from planner.native.model import is_from_transformers, unwrapped
from planner.plans.plan import Plan
from planner.runtime.same_model import (
    DROPOUT_TRAITS,
    HARMLESS_TRAITS,
    differing_trait,
    named_tensors,
    planned_weight,
    unplanned_parameters,
)
from planner.trainers.native_limits import NATIVE, departures_from, idle_switches, obstacle_to
from planner.trainers.native_modules import plain_name

_PRICED_AS_NATIVE = ("torch", "fsdp")
# The module's own code runs, and these change neither its weights nor its cost by much.
_IGNORED_TRAITS = (*HARMLESS_TRAITS, *DROPOUT_TRAITS, "padding_idx", "balancing_loss")
_IGNORED_KEYS = {"output_router_logits": False, "router_jitter_noise": 0}


def check_plan(plan: Plan) -> None:
    if obstacle := obstacle_to(plan):
        raise InputError(
            f"apply_plan cannot run {obstacle.what}. For a plan that it can run, plan with {obstacle.flags}."
        )
    for departure in departures_from(plan):
        warn(f"{departure}. It will be slower than predicted.")
    if idle := idle_switches(plan.job, NATIVE):
        warn(f"apply_plan runs without these defaults of {plan.job.engine}: {', '.join(idle)}.")
    if plan.job.engine not in _PRICED_AS_NATIVE:
        warn(f"the plan's time and memory are those of {plan.job.engine}. For apply_plan's, use the engine torch.")


def check_module(module: nn.Module, plan: Plan, weights: PathLike | None) -> None:
    root, graph = unwrapped(module), plan.graph
    if any(isinstance(weight, DTensor) for weight in module.parameters()):
        raise InputError("the module is sharded already. Give apply_plan a plain one.")
    if any(getattr(config, "is_prompt_learning", False) for config in getattr(module, "peft_config", {}).values()):
        raise InputError("apply_plan takes peft's adapters in the model's own layers, but not learned prompts.")
    if getattr(root, "is_quantized", False):
        raise InputError("the module's weights are quantised, which apply_plan cannot shard. Load them unquantised.")
    if weights is not None and not any(weight.is_meta for weight in module.parameters()):
        raise InputError('weights= fills a module that was built under torch.device("meta"), and this one was not.')
    given = {plain_name(name): x for name, x in named_tensors(root).items()}
    planned = {plain_name(name): x for x in graph.parameters for name in graph.names_of(x)}
    if not has_adapters(module):  # it is about to get the plan's
        planned = {name: x for name, x in planned.items() if not is_adapter(x)}
    found = [planned_weight(given, name, tensor.shape(plan.sizes)) for name, tensor in planned.items()]
    for alias, name in graph.aliases.items():
        if plain_name(name) in planned and given.get(plain_name(alias)) is not given[plain_name(name)]:
            raise InputError(f"the plan ties {alias} to {name}, and the module does not. Plan for its configuration.")
    model: Any = root
    config = model.config.get_text_config().to_dict() | _IGNORED_KEYS if is_from_transformers(root) else {}
    if trait := differing_trait(config, graph, _IGNORED_TRAITS):
        raise InputError(f"the module is not the plan's model: {trait}. Plan for this module's configuration.")
    if is_from_transformers(root):
        _warn_of_own_settings(root, plan)
    _check_loss_kernel(root, plan.job.value("loss_kernel"))
    if any(chunk.recompute == "selective" for chunk in plan.chunks) and _has_other_attention(root):
        warn(
            "selective recompute repeats the module's own calls of scaled_dot_product_attention, and this one attends "
            "in another way. It will hold more memory than predicted."
        )
    if warning := unplanned_parameters(root, found):
        warn(warning)


def _has_other_attention(root: Any) -> bool:
    if is_from_transformers(root):
        return bool(root.config._attn_implementation == "eager")
    return any(isinstance(part, nn.MultiheadAttention) for part in root.modules())


def _warn_of_own_settings(root: Any, plan: Plan) -> None:
    attends = any(node.op == "attention" for node in plan.graph.nodes)
    if attends and plan.job.value("flash_attention") and root.config._attn_implementation == "eager":
        warn('the module stores its attention scores, and the plan does not. Try attn_implementation="sdpa".')
    if any(getattr(part, "gradient_checkpointing", False) for part in root.modules()):
        warn("the module recomputes its layers itself, whatever the plan says. It will be slower than predicted.")


def _check_loss_kernel(root: Any, kernel: str) -> None:
    is_stock = type(root).forward.__module__.startswith("transformers.")
    if kernel != "plain" and not (is_stock and (kernel == "fused" or type(root.get_output_embeddings()) is nn.Linear)):
        raise InputError(
            f"a {kernel} loss needs the forward and the head that transformers defines, and this "
            f"{type(root).__name__} has its own. Plan with --loss-kernel plain."
        )
