"""An op that an importer has no rule for. It is never cut, unless its rows are known to be independent.

Its attributes: `name`, `results` (their shapes) and `dtypes`, `flops` at those shapes, `rowwise` (the inputs whose
rows it keeps, treating each by itself), `row_axes` (for each input and result, if its rows are not its first dimension)
and `call` (how PyTorch runs it, if it can: see `torch_calls`).
"""

from collections import Counter
from collections.abc import Sequence
from math import prod
from typing import Any

from costmodel.columns import Number, cbrt, larger, rounded
from costmodel.records import Kernel
from planner.graph.ir import BATCH, Array, Graph, Node
from planner.ops.local_op import LocalOp, ShapeEnv
from planner.ops.op import Gradient, Work, define
from planner.ops.torch_calls import call_in_torch
from spmd_rules import Mesh
from spmd_rules.notation import Shape, declare, dim_labels, rule_of, written
from spmd_rules.rule import Rule


@rule_of("opaque")
def _rule(
    given: list[Shape],
    results: Sequence[Shape],
    rowwise: Sequence[int] = (),
    batched: Sequence[int] = (),
    row_axes: Sequence[int] = (),
    **_: Any,
) -> Rule:
    """Results that begin like the first input share that dimension even if it stays whole, so the batch goes on."""
    tensors = [*given, *results]
    labels = [dim_labels(len(shape), f"t{at}d") for at, shape in enumerate(tensors)]
    sharing = rowwise or batched or range(len(given))[:1]
    axes = row_axes or [0] * len(tensors)
    rows = [tuple(shape[axis : axis + 1]) for shape, axis in zip(tensors, axes)]
    for at in (*sharing, *range(len(given), len(tensors))) if sharing else ():
        if rows[at] and rows[at] == rows[sharing[0]]:
            labels[at][axes[at]] = "rows"
    sizes = {label: size for names, shape in zip(labels, tensors) for label, size in zip(names, shape)}
    rigid = set(sizes) - ({"rows"} if rowwise else set())
    fixed = rigid - ({"rows"} if batched else set())  # `batched` inputs may have any number of rows
    return declare(f"{written(*labels[: len(given)])} -> {written(*labels[len(given) :])}", given, rigid, fixed, sizes)


def _flops(local_op: LocalOp) -> Number:
    return local_op.attrs.get("flops", 0) / prod(local_op.attrs["results"][0]) * prod(local_op.output_shapes[0])


def _work(products: int) -> Work:
    def work(local_op: LocalOp, nbytes: float) -> list[Kernel]:
        flops = products * _flops(local_op)
        side = larger(1, rounded(cbrt(flops / 2)))
        if local_op.attrs.get("flops"):
            return [Kernel("matmul", flops, nbytes, local_op.dtype, (1, side, side, side))]
        return [Kernel("memory", 0.0, nbytes, local_op.dtype)]

    return work


def opaque_warning(graph: Graph) -> str | None:
    """Write one message that names every op without a rule, and says what it costs."""
    shape_env, calls, nbytes, flops, whole = ShapeEnv(graph.sizes, Mesh(()), "bf16"), Counter[str](), 0.0, 0.0, False
    for block, labels in graph.blocks:
        for local_op in (LocalOp(node, (), shape_env) for node in block.nodes if node.op == "opaque"):
            calls[local_op.attrs["name"]] += len(labels)
            nbytes += len(labels) * (sum(local_op.input_nbytes) + sum(local_op.output_nbytes))
            flops += len(labels) * _flops(local_op)
            whole |= any(local_op.node.factor_of[label] == BATCH for label in local_op.node.rule.whole)
    if not calls:
        return None
    samples = graph.inputs[0].shape(graph.sizes)[0]
    work = f"{nbytes / samples:,.0f} bytes of memory traffic" + (f" and {flops / samples:.3g} FLOPs" if flops else "")
    where = (
        "It may mix samples, so every device repeats it for the whole batch, and there are no micro-batches"
        if whole
        else "Every device of a tensor-parallel group gathers its inputs and repeats it"
    )
    names = ", ".join(name if count == 1 else f"{name} ({count} times)" for name, count in calls.items())
    return f"{graph.name}: no sharding rule for {names}. {where}. It is priced as {work} a sample, going forward."


def _tensors(arrays: Sequence[Array]) -> list[Any]:
    try:
        import torch
    except ImportError:
        return []
    return [torch.tensor(array.copy()) for array in arrays]


def _forward(local_op: LocalOp, *inputs: Array) -> tuple[Array, ...]:
    results = call_in_torch(local_op.attrs, *_tensors(inputs))
    return tuple(
        result.numpy().astype("float64" if tensor.is_float else tensor.dtype)
        for result, tensor in zip(results, local_op.node.outputs)
    )


def _gradients(node: Node) -> list[Gradient]:
    floats = tuple(at for at, tensor in enumerate(node.inputs) if tensor.is_float)

    def kernel(local_op: LocalOp, *operands: Array) -> tuple[Array, ...]:
        import torch

        incoming, inputs = operands[: len(node.outputs)], _tensors(operands[len(node.outputs) :])
        varied = [inputs[at].requires_grad_() for at in floats]
        results = call_in_torch(local_op.attrs, *inputs)
        total = sum((y * torch.tensor(dy.copy())).sum() for y, dy in zip(results, incoming) if y.requires_grad)
        try:
            found = torch.autograd.grad(total, varied, materialize_grads=True)  # type: ignore[arg-type]
        except (RuntimeError, TypeError):
            raise NotImplementedError(
                f"the op {local_op.attrs['name']} has no rule, and no gradient in PyTorch"
            ) from None
        return tuple(gradient.numpy() for gradient in found)

    return [Gradient(floats, kernel, tuple(range(len(node.inputs))), work=_work(2))] if floats else []


define(
    "opaque",
    _forward,
    _gradients,
    work=_work(1),
    flops=_flops,
    dtype=lambda _, attrs: attrs["dtypes"][0],
    exact_gradient=False,  # it is PyTorch's, which passes straight through some ops
)
