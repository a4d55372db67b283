"""The ops as torch kernels. Importing a module enters its kernels."""

from planner.runtime.kernels import attention, plain
from planner.runtime.kernels.table import KERNELS, run_kernel

__all__ = ["KERNELS", "attention", "plain", "run_kernel"]
