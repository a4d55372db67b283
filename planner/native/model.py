"""The user's module, seen through the plan's names: its layers, and which stage holds each."""

import inspect
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from planner.plans.plan import Plan
from planner.trainers.native_modules import is_within, layer_modules, plain_name, weight_places


def is_from_transformers(module: nn.Module) -> bool:
    return hasattr(module, "main_input_name") and hasattr(module, "config")


def unwrapped(module: nn.Module) -> nn.Module:
    """Return the model inside a `PeftModel`, which has the adapters in its own layers."""
    inner: Any = module
    return inner.get_base_model() if hasattr(module, "get_base_model") else module


def tied_names(tensors: Iterable[tuple[str, torch.Tensor]]) -> list[list[str]]:
    """List the names of each tensor that has several."""
    names: dict[int, list[str]] = defaultdict(list)
    for name, x in tensors:
        names[id(x)].append(name)
    return [group for group in names.values() if len(group) > 1]


def takes_argument(module: nn.Module, name: str) -> bool:
    return name in inspect.signature(module.forward).parameters


class Unit(NamedTuple):
    """A submodule that is sharded, recomputed and placed as one. `position` is its layer's in the plan's graph."""

    path: str
    position: int
    chunk: int
    recompute: str


class ModuleMap:
    """Where the plan puts each part of a module. Make it before the module is changed."""

    def __init__(self, root: nn.Module, plan: Plan) -> None:
        graph, self._stage_of = plan.graph, plan.placement.stage_of
        layers = [(index, mode) for index, chunk in enumerate(plan.chunks) for mode in chunk.recompute_modes(graph)]
        self.units = [
            Unit(path, position, *layers[position])
            for position, paths in enumerate(layer_modules(graph))
            for outer in paths
            for path in _called_modules(root, plain_name(outer))
        ]
        places = {plain_name(name): positions for name, positions in weight_places(graph).items()}
        self.chunks_of: dict[str, list[int]] = {}
        """The chunks that read each parameter, by its name in the module. One that no chunk reads is on the last."""
        for name, _ in root.named_parameters(remove_duplicate=False):
            positions = places.get(plain_name(name)) or [
                unit.position for unit in self.units if is_within(name, unit.path)
            ]
            self.chunks_of[name] = [layers[position][0] for position in positions or [-1]]
        self.ties = tied_names(root.named_parameters(remove_duplicate=False))

    def stages_of(self, *names: str) -> tuple[int, ...]:
        return tuple(sorted({self._stage_of[chunk] for name in names for chunk in self.chunks_of[name]}))

    def units_on(self, stage: int) -> list[Unit]:
        return [unit for unit in self.units if self._stage_of[unit.chunk] == stage]


def _called_modules(root: nn.Module, path: str) -> Iterator[str]:
    """Yield this path, or those of its children if it is a container, which is never called."""
    try:
        module = root.get_submodule(path)
    except AttributeError:  # the name of a weight may have a dot in it that is no submodule's
        return
    if type(module).forward is not nn.Module.forward and not isinstance(module, nn.ParameterList | nn.ParameterDict):
        yield path
        return
    for name, child in module.named_children():
        if next(child.parameters(), None) is not None:
            yield from _called_modules(root, f"{path}.{name}")
