"""What tasks carry for the cost model to price: kernels and collectives."""

from math import prod
from typing import Literal, NamedTuple

DTYPE_BYTES = {"fp64": 8, "fp32": 4, "bf16": 2, "fp16": 2, "fp8": 1, "int64": 8, "int32": 4, "bool": 1}

# In place of an op's name: work on the tokens that a device's own experts receive, and on parameters or their state.
ROUTED, STATE = "routed", "state"

KernelKind = Literal["matmul", "attention", "attention_backward", "memory"]


class Kernel(NamedTuple):
    """One launch on one device.

    `shape` is (batch, m, n, k) for a matmul, and (batch * heads, queries, keys, head size) for attention.
    `flops` counts the work really done, so a causal mask halves it. `nbytes` is the traffic to device memory.
    `op` names what it is a part of, for costs that depend on how a trainer implements that.
    """

    kind: KernelKind
    flops: float
    nbytes: float
    dtype: str
    shape: tuple[int, ...] = ()
    op: str = ""


class Group(NamedTuple):
    """The ranks `first + sum(i * stride)` for each `i < size`, over the (size, stride) pairs in `axes`.

    A group is one of the many that tile a mesh and communicate at the same time, so it shares NICs with the others.
    """

    axes: tuple[tuple[int, int], ...]
    first: int = 0

    @property
    def size(self) -> int:
        return prod(size for size, _ in self.axes)

    @property
    def reach(self) -> int:
        """From its first rank to its last."""
        return sum([(size - 1) * stride for size, stride in self.axes])


class Collective(NamedTuple):
    """`nbytes` is the whole buffer: what all-gather yields, reduce-scatter takes, or one rank sends to all."""

    kind: str
    nbytes: float
    group: Group
