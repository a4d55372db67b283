"""Optimizer settings. They follow PyTorch's formulas, and hold no state: that lives on the devices."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from cluster_specs.errors import InputError
from planner.graph.ir import Array


@dataclass(frozen=True, kw_only=True)
class _Common:
    max_grad_norm: float | None = None

    def _require(self, **ranges: tuple[float, float]) -> None:
        for name, (low, high) in {"max_grad_norm": (1e-300, math.inf), **ranges}.items():
            values = np.ravel(getattr(self, name) if getattr(self, name) is not None else [])
            if not all(low <= value < high for value in values):
                raise InputError(
                    f"{type(self).__name__}: {name} must be from {low:g} to below {high:g}, not {getattr(self, name)}"
                )


@dataclass(frozen=True)
class SGD(_Common):
    lr: float
    momentum: float = 0.0
    nesterov: bool = False
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        self._require(lr=(0, math.inf), momentum=(0, math.inf), weight_decay=(0, math.inf))
        if self.nesterov and not self.momentum:
            raise InputError("SGD: nesterov needs a momentum above 0")

    @property
    def buffers(self) -> int:
        return int(self.momentum > 0)

    def apply(self, step: int, gradient: Array, weight: Array, *buffers: Array) -> None:
        gradient = gradient + self.weight_decay * weight
        for velocity in buffers:
            velocity[...] = self.momentum * velocity + gradient
            gradient = gradient + self.momentum * velocity if self.nesterov else velocity
        weight -= self.lr * gradient


@dataclass(frozen=True)
class Adam(_Common):
    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0

    buffers: ClassVar[int] = 2
    _decouples_decay: ClassVar[bool] = False

    def __post_init__(self) -> None:
        self._require(lr=(0, math.inf), betas=(0, 1), eps=(0, math.inf), weight_decay=(0, math.inf))

    def apply(self, step: int, gradient: Array, weight: Array, *buffers: Array) -> None:
        if self._decouples_decay:
            weight *= 1 - self.lr * self.weight_decay
        else:
            gradient = gradient + self.weight_decay * weight
        for buffer, beta, sample in zip(buffers, self.betas, (gradient, gradient * gradient)):
            buffer[...] = beta * buffer + (1 - beta) * sample
        mean, square = (buffer / (1 - beta**step) for buffer, beta in zip(buffers, self.betas))
        weight -= self.lr * mean / (np.sqrt(square) + self.eps)


@dataclass(frozen=True)
class AdamW(Adam):
    weight_decay: float = 0.01

    _decouples_decay: ClassVar[bool] = True


Optimizer = SGD | Adam
