"""Fitting a few positive constants to measurements that have outliers."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

TYPICAL_ERROR = 0.05  # residuals above this count by their size, not its square
MAX_STEPS = 60


def fit_positive(residuals: Callable[[list[float]], ArrayLike], start: Sequence[float]) -> list[float]:
    """Minimise the soft absolute value of `residuals` by Levenberg-Marquardt steps on the constants' logarithms."""

    def at(logs: np.ndarray) -> np.ndarray:
        return np.asarray(residuals(np.exp(logs).tolist()), dtype=float)

    def loss(errors: np.ndarray) -> float:
        return float(np.hypot(errors, TYPICAL_ERROR).sum() - TYPICAL_ERROR * errors.size)

    logs, damping, nudge = np.log(start), 1.0, 1e-5
    errors, identity = at(logs), np.eye(len(start))
    for _ in range(MAX_STEPS):
        jacobian = np.stack([(at(logs + nudge * axis) - errors) / nudge for axis in identity], axis=1)
        weighted = jacobian.T / np.hypot(errors, TYPICAL_ERROR)
        while damping < 1e9:
            step = np.linalg.solve(weighted @ jacobian + damping * identity, -weighted @ errors).clip(-1, 1)
            if loss(trial := at(logs + step)) < loss(errors):
                break
            damping *= 10
        else:
            break
        converged = loss(trial) > loss(errors) * (1 - 1e-6)
        logs, errors, damping = logs + step, trial, damping / 10
        if converged:
            break
    return [float(value) for value in np.exp(logs)]
