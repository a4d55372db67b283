"""Exporting only the first of each kind of layer, so that a model's depth costs nothing.

Two layers of a list are of one kind if their modules agree in all but their weights and their number, and they are
called with the very same other arguments. A later one is not run. It leaves a mark, from which `capture.stacks` makes
it a further repeat of the first. Whatever does not fit that picture raises, and the model is then exported whole.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FunctionType
from typing import Any, NoReturn
from unittest.mock import patch

import torch
from torch import nn
from torch.utils._pytree import tree_flatten, tree_map_only

from planner.models.capture.stacks import UnevenStackError

_FEWEST_LAYERS = 4
_NUMBERS = ("layer_idx", "layer_id", "layer_index", "layer_number", "layer_num")
_OF_EVERY_MODULE = frozenset(vars(nn.Module())) - {"training"}
_WRAPPERS = {"_kernel_funcs"}  # transformers gives each layer its own wrappers of the same functions
_PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device)

torch.library.define("plan_model::layer_mark", "(Tensor x, str stack, int like) -> Tensor")
torch.library.register_fake("plan_model::layer_mark", lambda x, *_: torch.empty_like(x))


class _UnusedNumber:
    """It stands for a layer's number, which may be passed around, as it is for a cache, but must decide nothing."""

    def _used(self, *_: object) -> NoReturn:
        raise UnevenStackError("a layer computes with its own number")

    __index__ = __bool__ = __eq__ = __hash__ = __str__ = _used


def _fingerprint(value: Any) -> tuple[Any, ...]:
    leaves, structure = tree_flatten(value)
    return str(structure), tuple((type(leaf), _identity(leaf)) for leaf in leaves)


def _identity(leaf: Any) -> Any:
    """Plain values and functions are compared, and any other object must be the very same."""
    if isinstance(leaf, partial):
        return _fingerprint((leaf.func, leaf.args, leaf.keywords))
    if isinstance(leaf, FunctionType) and not leaf.__closure__:
        return id(leaf.__code__), _fingerprint((leaf.__defaults__, leaf.__kwdefaults__))
    return leaf if isinstance(leaf, _PLAIN) else id(leaf)


def _constant(tensor: torch.Tensor, saved: bool) -> Hashable:
    """Summarise a buffer. Saved vectors may differ from layer to layer, but any other buffer must be equal."""
    own = tensor.is_meta or (saved and tensor.ndim < 2 and tensor.is_floating_point())
    values = b"" if own else tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
    return tensor.shape, tensor.dtype, tensor.is_meta, hash(values)


def _structure(layer: nn.Module) -> Hashable:
    def own(part: nn.Module) -> Iterator[tuple[Any, ...]]:
        yield type(part), len(part._forward_hooks), len(part._forward_pre_hooks)
        for name, weight in part.named_parameters(recurse=False):
            yield name, weight.shape, weight.dtype, weight.requires_grad
        for name, buffer in part.named_buffers(recurse=False):
            yield name, _constant(buffer, name not in part._non_persistent_buffers_set)
        for name, value in vars(part).items():
            if isinstance(value, torch.Tensor):
                yield name, _constant(value, False)
            elif name not in _OF_EVERY_MODULE | _WRAPPERS and not (name in _NUMBERS and type(value) is int):
                yield name, _fingerprint(value)

    return tuple((name, *own(part)) for name, part in layer.named_modules())


def stacks_of(module: nn.Module) -> dict[str, list[Hashable]]:
    """Find the outermost lists in which most layers repeat an earlier one, with the structure of each layer."""
    holders = Counter(id(weight) for _, weight in module.named_parameters(remove_duplicate=False))
    found: dict[str, list[Hashable]] = {}
    for path, part in module.named_modules():
        if not isinstance(part, nn.ModuleList | nn.Sequential) or len(part) < _FEWEST_LAYERS or not path:
            continue
        numbered = list(part._modules) == list(map(str, range(len(part))))
        untied = all({holders[id(weight)] for weight in layer.parameters()} == {1} for layer in part)
        if numbered and untied and not any(path.startswith(f"{outer}.") for outer in found):
            structures = list(map(_structure, part))
            if 2 * len(set(structures)) <= len(structures):
                found[path] = structures
    return found


class _Stack:
    """It marks the input of each layer with the number of the first of its kind, and the last result with -1."""

    def __init__(self, path: str, structures: list[Hashable]) -> None:
        self._path, self._structures = path, structures
        self._firsts: dict[Hashable, tuple[int, Any]] = {}
        self._arguments: list[Any] = []  # kept, so that no other object is given the id of one
        self._carried: torch.Tensor | None = None

    def run(self, number: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else kwargs.get("hidden_states")
        chained = number == len(self._arguments) and (number == 0 or x is self._carried)
        if not isinstance(x, torch.Tensor) or not chained:
            raise UnevenStackError(f"{self._path} is not run as a chain")
        others = args[1:], kwargs if args else {key: value for key, value in kwargs.items() if value is not x}
        self._arguments.append(others)
        kind = self._structures[number], _fingerprint(others)
        like, result = self._firsts.get(kind, (number, None))
        y = marked = torch.ops.plan_model.layer_mark(x, self._path, like)
        if like == number:
            result = forward(marked, *args[1:], **kwargs) if args else forward(**others[1], hidden_states=marked)
            self._firsts[kind] = number, result
            y = tree_flatten(result)[0][0]
            if not isinstance(y, torch.Tensor) or (y.shape, y.dtype) != (x.shape, x.dtype):
                raise UnevenStackError(f"a layer of {self._path} changes the shape")
        if number == len(self._structures) - 1:
            y = torch.ops.plan_model.layer_mark(y, self._path, -1)
        self._carried, first = y, tree_flatten(result)[0][0]
        return tree_map_only(torch.Tensor, lambda tensor: y if tensor is first else tensor, result)


@contextmanager
def first_of_each_kind(module: nn.Module, stacks: dict[str, list[Hashable]]) -> Iterator[None]:
    with ExitStack() as patches:
        for path, structures in stacks.items():
            stack = _Stack(path, structures)
            for number, layer in enumerate(module.get_submodule(path).children()):
                patches.enter_context(patch.object(layer, "forward", partial(stack.run, number, layer.forward)))
                for part in layer.modules():
                    for name in (name for name in _NUMBERS if type(vars(part).get(name)) is int):
                        patches.enter_context(patch.object(part, name, _UnusedNumber()))
        yield
