"""Results of collectives that may still be under way. Whatever needs one waits for it; other work goes on."""

from collections.abc import Callable
from typing import Any

import torch


class Pending:
    def __init__(self, finish: Callable[[], Any]) -> None:
        self._finish: Callable[[], Any] | None = finish
        self._result: Any = None

    def result(self) -> Any:
        if self._finish:
            self._result, self._finish = self._finish(), None
        return self._result


Local = torch.Tensor | Pending


def ready(local: Local) -> torch.Tensor:
    return local.result() if isinstance(local, Pending) else local


def once_ready(function: Callable[..., torch.Tensor], *operands: Local) -> Local:
    """Apply a function now, or when its result is needed if that would mean waiting."""
    if any(isinstance(operand, Pending) for operand in operands):
        return Pending(lambda: function(*map(ready, operands)))
    return function(*operands)
