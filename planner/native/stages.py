"""Running one chunk of a module by its own `forward`. The other chunks' submodules are replaced by stand-ins."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from cluster_specs.inputs.errors import InputError
from planner.native.model import ModuleMap, Unit
from planner.native.patching import Arguments, replaced, with_activation, with_result
from planner.plans.plan import Plan
from planner.trainers.native_modules import parent_of


class EndOfChunk(BaseException):
    """Ends a forward pass where the next chunk begins. The module's code might catch an `Exception`."""

    def __init__(self, activation: torch.Tensor) -> None:
        self.activation = activation


class StandIn(nn.Module):
    """Replaces another chunk's submodule. A repeated layer returns its input, and any other NaNs of the right shape.

    The code around it may still read the attributes of the submodule that it replaces, such as a weight's dtype.
    """

    def __init__(self, skeleton: nn.Module, device: torch.device, keeps_shape: bool, results: dict[Any, Any]) -> None:
        super().__init__()
        vars(self)["_skeleton"] = skeleton  # not as a child, whose weights would count
        self._device, self._keeps_shape, self._results = device, keeps_shape, results

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._skeleton, name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        given = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor)]
        key = () if self._keeps_shape else (id(self), *(x.shape for x in given))
        if key not in self._results:
            self._results[key] = self._result(args, kwargs)
        if self._keeps_shape:
            return with_result(lambda _: given[0], self._results[key])
        return tree_map_only(torch.Tensor, self._nans_like, self._results[key])

    def _result(self, args: Any, kwargs: Any) -> Any:
        args, kwargs = _on_meta((args, kwargs))
        try:
            with torch.no_grad(), ExitStack() as stack:
                # Experts need real data to route, and return the shape that they are given.
                for name, part in self._skeleton.named_modules():
                    if name.endswith(".experts"):
                        stack.enter_context(replaced(vars(part), "forward", lambda x, *_, **__: x))
                return self._skeleton(*args, **kwargs)
        except Exception:  # some kernels need real data; a repeated layer then counts as returning one tensor
            if self._keeps_shape:
                return None
            raise

    def _nans_like(self, x: torch.Tensor) -> torch.Tensor:
        return torch.full_like(x, torch.nan if x.is_floating_point() else 0, device=self._device)


class Stage:
    """The part of a module that one rank keeps. Making it drops the rest."""

    def __init__(
        self, root: nn.Module, skeleton: nn.Module, module_map: ModuleMap, plan: Plan, stage: int, device: torch.device
    ) -> None:
        self._root, self._skeleton, self._own = root, skeleton, module_map.units_on(stage)
        self._first = {unit.chunk: unit for unit in reversed(module_map.units)}
        results: dict[Any, dict[Any, Any]] = {}
        self._stand_ins = {}
        for unit in module_map.units:
            layer = plan.graph.layers[unit.position]
            is_whole_layer = (
                layer.block.repeated and sum(each.position == unit.position for each in module_map.units) == 1
            )
            shared = results.setdefault(layer.block, {})
            self._stand_ins[unit] = StandIn(skeleton.get_submodule(unit.path), device, is_whole_layer, shared)
            if unit not in self._own:
                root.set_submodule(unit.path, self._stand_ins[unit])
        for name, weight in list(root.named_parameters(remove_duplicate=False)):
            if stage not in module_map.stages_of(name):
                owner, key = root.get_submodule(parent_of(name)), name.rpartition(".")[2]
                dtype = skeleton.get_parameter(name).dtype
                del owner._parameters[key]
                setattr(owner, key, torch.full((), torch.nan, dtype=dtype, device=device).expand(weight.shape))

    @contextmanager
    def only(self, chunk: int, received: torch.Tensor | None) -> Iterator[None]:
        """Within this, the module's `forward` runs one chunk. All but the last end by raising `EndOfChunk`."""

        def take(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
            return with_activation(lambda _: received, args, kwargs)

        with ExitStack() as stack:
            for unit in self._own:
                if unit.chunk != chunk:
                    stack.enter_context(self._standing_in(unit))
            if received is not None:
                first = self._root.get_submodule(self._first[chunk].path)
                stack.enter_context(first.register_forward_pre_hook(take, prepend=True, with_kwargs=True))
            if following := self._first.get(chunk + 1):
                stack.enter_context(replaced(vars(self._stand_ins[following]), "forward", _end_chunk))
            yield
        if following:
            raise InputError(f"the module never called {following.path}, where the plan's next stage begins.")

    def input_shape(self, chunk: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[int, ...]:
        """Find the shape of what a chunk receives, by running the whole module on the meta device."""
        args, kwargs = _on_meta((args, kwargs))
        try:
            with replaced(vars(self._skeleton.get_submodule(self._first[chunk].path)), "forward", _end_chunk):
                self._skeleton(*args, **kwargs)
        except EndOfChunk as end:
            return tuple(end.activation.shape)
        raise InputError(f"the module never called {self._first[chunk].path}, where a stage of the plan begins.")

    def _standing_in(self, unit: Unit) -> Any:
        parent = self._root.get_submodule(parent_of(unit.path))
        return replaced(parent._modules, unit.path.rpartition(".")[2], self._stand_ins[unit])


def _on_meta(given: Arguments) -> Any:
    return tree_map_only(torch.Tensor, lambda x: torch.empty(x.shape, dtype=x.dtype, device="meta"), given)


def _end_chunk(*args: Any, **kwargs: Any) -> NoReturn:
    def stop(x: torch.Tensor) -> NoReturn:
        raise EndOfChunk(x)

    with_activation(stop, args, kwargs)
    raise InputError("a stage begins with a submodule that takes no floats. Plan with --pp 1.")
