"""Telling whether a module is the model that a plan was made for."""

import inspect
import json
import warnings
from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd

from cluster_specs.inputs.errors import InputError, did_you_mean
from planner.graph.ir import Graph
from planner.models.huggingface.families import FAMILIES
from planner.models.huggingface.reading import read_decoder
from planner.models.pytorch.modules import graph_of_module

DROPOUT_TRAITS = ("embedding_dropout", "attention_dropout", "residual_dropout")
HARMLESS_TRAITS = ("max_positions", "flash_attention")
# A module has more or fewer of these ops in evaluation, or with adapters.
_VARYING_OPS = {"dropout", "batch_mean", "square", "scale", "add", "matmul", "reshape", "identity", "cast"}


def named_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    """List the parameters and buffers, and tied ones under each of their names."""
    return dict(module.named_parameters(remove_duplicate=False)) | dict(module.named_buffers(remove_duplicate=False))


def planned_weight(given: Mapping[str, torch.Tensor], name: str, shape: tuple[int, ...]) -> torch.Tensor:
    """Return the module's weight of this name, and refuse the module if it has none of the plan's shape."""
    if name not in given:
        raise InputError(f"the module has no weight {name}, which the plan needs.{did_you_mean(name, given)}")
    if tuple(given[name].shape) != shape:
        raise InputError(
            f"the module's {name} has the shape {tuple(given[name].shape)}, but the plan is for {shape}. "
            "Plan for this module's configuration."
        )
    return given[name]


def unplanned_parameters(module: nn.Module, planned: Iterable[torch.Tensor]) -> str | None:
    """Return a warning if the module has other parameters than these."""
    known = set(map(id, planned))
    others = [name for name, weight in module.named_parameters() if id(weight) not in known]
    return f"the plan leaves out {len(others)} of the module's parameters, such as {others[0]}." if others else None


def check_same_model(module: Any, graph: Graph) -> list[str]:
    """For the interpreter, which runs the graph: refuse a module that computes something else, and return warnings."""
    if hasattr(module, "config") and "decoder" in graph.origin:
        config = module.config.get_text_config().to_dict()
        difference = differing_trait(config, graph, (*HARMLESS_TRAITS, *DROPOUT_TRAITS, "padding_idx"))
        if config.get("output_router_logits"):
            difference = "it has a balancing loss, which only apply_plan computes"
        lost = differing_trait(config, graph, HARMLESS_TRAITS)
    else:
        difference, lost = _differing_op(module, graph), _lost_in_evaluation(module, graph)
    if difference:
        raise InputError(f"the module is not the plan's model: {difference}. Plan for this module.")
    return [f"the module will not train as it would by itself: {lost}."] if lost else []


def _differing_op(module: Any, graph: Graph) -> str | None:
    """Export the module again, with inputs like the plan's. One that only holds weights has nothing to compare."""
    if graph.origin.get("kind") not in ("module", "transformers") or type(module).forward is nn.Module.forward:
        return None
    dtypes = {"int64": torch.int64, "bool": torch.bool}
    floats = next((weight.dtype for weight in module.parameters() if weight.is_floating_point()), torch.float32)
    example = {
        x.name: torch.empty(x.shape(graph.sizes), dtype=dtypes.get(x.dtype, floats), device="meta")
        for x in graph.inputs
    }
    if not example.keys() <= inspect.signature(module.forward).parameters.keys():
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            own = graph_of_module(module, example, graph.name, "identity", len(graph.outputs))
    except InputError:  # it may have been exported with further arguments
        return None
    found, planned = (
        {
            str(node.attrs.get("name", node.op))
            for block, _ in each.blocks
            if block.role != "loss"
            for node in block.nodes
        }
        for each in (own, graph)
    )
    more, fewer = (sorted(ops - _VARYING_OPS) for ops in (found - planned, planned - found))
    return f"it computes {more[0]}, and the plan does not" if more else f"it has no {fewer[0]}" if fewer else None


def _lost_in_evaluation(module: Any, graph: Graph) -> str | None:
    remedy = "Call module.train() before planning"
    drops = any(node.op == "dropout" or node.attrs.get("dropout") for node in graph.nodes)
    if not drops and any(isinstance(part, _DropoutNd) and part.p for part in module.modules()):
        return f"it has dropout, and the plan has none. {remedy}"
    learning = any(isinstance(part, _BatchNorm) and part.training for part in module.modules())
    if learning and not any(node.op == "batch_mean" for node in graph.nodes):
        return f"the plan's batch norms keep their running statistics. {remedy}"
    return None


def differing_trait(config: Mapping[str, Any], graph: Graph, ignored: Collection[str]) -> str | None:
    """Say in what the config of a transformers decoder differs from the plan's, if the plan is for such a config."""
    if "decoder" not in graph.origin or config.get("model_type") not in FAMILIES:
        return None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # they are about planning
            own = asdict(read_decoder(config, "its config"))
    except InputError as error:
        return str(error).rstrip(".")
    # A plan file has lists for tuples, and lacks the traits that are newer than it.
    found, planned = json.loads(json.dumps([own, graph.origin["decoder"]]))
    for key in planned:
        if key not in ignored and not _agree(found.get(key), planned[key]):
            shown = all(isinstance(each, str | int | float) for each in (found.get(key), planned[key]))
            return f"its {key} is {found[key]}, and the plan's {planned[key]}" if shown else f"its {key} differs"
    return None


def _agree(found: Any, planned: Any) -> bool:
    if isinstance(found, dict) and isinstance(planned, dict):
        return all(_agree(found.get(key), value) for key, value in planned.items())
    return bool(found == planned)
