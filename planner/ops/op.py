"""The record that joins an op's kernel, gradients and work. Its sharding rule has the same name in `spmd_rules`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from costmodel.records import Kernel
from planner.graph.caching import forget_cached
from planner.graph.ir import FLOAT, Node, Tensor
from planner.ops.local_op import LocalOp
from spmd_rules.rule import Dims, Rule

Attrs = Mapping[str, Any]
Work = Callable[[LocalOp, float], Sequence[Kernel]]
"""The kernels launched, given the bytes of everything read and written. The op's sizes may be columns."""


def streaming(passes: float = 1.0) -> Work:
    """Describe one kernel that is bound by memory, and goes over its operands this many times."""
    return lambda local_op, nbytes: [Kernel("memory", 0.0, passes * nbytes, local_op.dtype)]


_ONE_PASS = streaming()


class Gradient(NamedTuple):
    """`kernel(local_op, *result gradients, *inputs read, *outputs read)` gives the gradients `of` these inputs.

    What it reads is what the op saves for backward. A `view` only rearranges the incoming gradient.
    """

    of: tuple[int, ...]
    kernel: Callable[..., Any]
    reads_inputs: tuple[int, ...] = ()
    reads_outputs: tuple[int, ...] = ()
    work: Work = _ONE_PASS
    view: bool = False


class Lookup(NamedTuple):
    """Which input holds indices, and the labels of the dimension that they index."""

    indices: int
    rows: Callable[[Node], tuple[str, ...]]


class Unfused(NamedTuple):
    """What an op costs when PyTorch's primitives make it up, counted from the usual formula on 16-bit tensors.

    `passes` multiplies the fused kernel's memory traffic. Bytes are for each element of the op's first input.
    """

    launches: int
    passes: float
    saved_nbytes: float = 0.0
    backward_nbytes: float = 0.0


def _promoted(dtypes: Sequence[str], attrs: Attrs) -> str:
    return next((dtype for dtype in ("fp32", FLOAT, "int64", "bool") if dtype in dtypes), FLOAT)


@dataclass(frozen=True)
class Op:
    """`kernel(local_op, *inputs)` works on one device's pieces, and returns the results and then the residuals.

    - `flops`: those of its matrix products, without discounts. `unmasked`: the share of those that no mask hides.
    - `residuals`: (dims, dtype) of extra outputs that only the gradients read.
    - `prepare`: rewrites attributes so that they hold for any sizes.
    - `view`: shares its input's memory. `rearranges`: yields only elements of its first input.
    - `elementwise`: can be fused with its neighbours. `heavy`: a layer of its own, if it has a weight.
    - `selective`: is what selective recompute runs again.
    - `rotates`: the label along which its other operands can be passed round a ring.
    - `knows_positions`: it mixes tokens, but takes them in any order, so the context can be cut around it.
    - `exact_gradient`: its gradients are the slope of its kernel, so validation holds them to a finite difference.
    - `unfused`: its cost without a kernel of its own.
    """

    name: str
    kernel: Callable[..., Any]
    gradients: Callable[[Node], Sequence[Gradient]]
    work: Work = _ONE_PASS
    flops: Callable[[LocalOp], float] = lambda local_op: 0.0
    unmasked: Callable[[LocalOp], float] = lambda local_op: 1.0
    dtype: Callable[[Sequence[str], Attrs], str] = _promoted
    residuals: Callable[[Rule, Attrs], Sequence[tuple[Dims, str]]] = lambda rule, attrs: ()
    density: Callable[[Sequence[float], Rule, Attrs], float] = lambda given, rule, attrs: min(given, default=1.0)
    prepare: Callable[[Sequence[tuple[int, ...]], dict[str, Any]], dict[str, Any]] = lambda shapes, attrs: attrs
    lookup: Lookup | None = None
    view: bool = False
    rearranges: bool = False
    elementwise: bool = False
    heavy: bool = False
    selective: bool = False
    rotates: str | None = None
    knows_positions: bool = False
    exact_gradient: bool = True
    unfused: Unfused | None = None

    def results(self, node: Node) -> tuple[Tensor, ...]:
        """Return the node's outputs without its residuals."""
        return node.outputs[: len(node.outputs) - len(self.residuals(node.rule, node.attrs))]

    def forward_kernels(self, local_op: LocalOp) -> Sequence[Kernel]:
        return () if self.view else self.work(local_op, sum(local_op.input_nbytes) + sum(local_op.output_nbytes))

    def backward_kernels(self, local_op: LocalOp, gradient: Gradient) -> Sequence[Kernel]:
        if gradient.view:
            return ()
        inputs = sum(local_op.input_nbytes[at] for at in gradient.of + gradient.reads_inputs)
        outputs = sum(
            local_op.output_nbytes[at] for at in (*range(len(self.results(local_op.node))), *gradient.reads_outputs)
        )
        return gradient.work(local_op, inputs + outputs)


OPS: dict[str, Op] = {}


def define(name: str, kernel: Callable[..., Any], gradients: Any, **traits: Any) -> None:
    """Enter an op in the table. `gradients` is a list, or a function of the node that returns one."""
    if name in OPS:
        forget_cached()
    OPS[name] = Op(name, kernel, gradients if callable(gradients) else lambda node: gradients, **traits)
