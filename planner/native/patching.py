"""Changing what a module does, while its class and the names of its weights stay as they are."""

from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

Forward = Callable[..., Any]
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def wrap_forward(module: nn.Module, around: Forward) -> None:
    """From now on the module calls `around(forward, *args, **kwargs)`. Its hooks, FSDP's too, stay outside that."""
    forward = module.forward

    @wraps(forward)  # transformers reads the signature
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return around(forward, *args, **kwargs)

    module.forward = wrapped


@contextmanager
def replaced(holder: MutableMapping[str, Any], key: str, value: Any) -> Iterator[None]:
    """Replace an entry for a while, of a module's attributes, parameters or children."""
    had, before = key in holder, holder.get(key)
    holder[key] = value
    try:
        yield
    finally:
        if had:
            holder[key] = before
        else:
            del holder[key]


class CallingInstead(TorchFunctionMode):
    """Within this, a call of one of PyTorch's functions goes to a replacement, which may call the function itself."""

    def __init__(self, function: Forward, replacement: Forward) -> None:
        super().__init__()
        self._function, self._replacement = function, replacement

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._replacement if function is self._function else function)(*args, **kwargs or {})


def with_activation(change: Callable[[torch.Tensor], Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    """Apply a change to a layer's input, which is the first of its arguments that holds floats."""
    given: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
    for key, x in given:
        if isinstance(x, torch.Tensor) and x.is_floating_point():
            if isinstance(key, str):
                return args, {**kwargs, key: change(x)}
            return (*args[:key], change(x), *args[key + 1 :]), kwargs
    return args, kwargs


def with_result(change: Callable[[Any], Any], output: Any) -> Any:
    """Apply a change to a layer's result, which it returns alone or as the first of a tuple."""
    return (change(output[0]), *output[1:]) if isinstance(output, tuple) else change(output)
