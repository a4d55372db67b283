"""Matrix products. The rule's labels are an einsum, and each gradient is that einsum with two tensors swapped."""

from collections.abc import Sequence
from functools import lru_cache
from string import ascii_letters
from typing import Any

import numpy as np

from cluster_specs.inputs.errors import InputError
from costmodel.columns import larger, rounded
from costmodel.records import DTYPE_BYTES, LOW_PRECISION_BYTES, Kernel
from planner.graph.ir import Array, Node
from planner.ops.local_op import LocalOp
from planner.ops.op import Gradient, Work, define

Labels = tuple[str, ...]
_WORTH_BLAS_ELEMENTS = 4096


@lru_cache(maxsize=1024)
def _equation(operands: tuple[Labels, ...], result: Labels) -> tuple[str, Labels]:
    """Write labels as an einsum. It yields only those of the result's labels that some operand has."""
    letters = dict(zip(dict.fromkeys(label for labels in operands for label in labels), ascii_letters))
    present = tuple(label for label in result if label in letters)
    *given, made = ("".join(letters[label] for label in labels) for labels in (*operands, present))
    return f"{','.join(given)}->{made}", present


def _contract(
    local_op: LocalOp, operands: Sequence[Array], labels: tuple[Labels, ...], result: Labels, shape: tuple[int, ...]
) -> Array:
    equation, present = _equation(labels, result)
    arrays = [array.reshape([local_op.local[label] for label in own]) for array, own in zip(operands, labels)]
    product = np.einsum(equation, *arrays, optimize=max([array.size for array in arrays]) > _WORTH_BLAS_ELEMENTS)
    if len(present) < len(result):
        product = product.reshape([local_op.local[label] if label in present else 1 for label in result])
        product = np.broadcast_to(product, [local_op.local[label] for label in result])
    return np.asarray(product).reshape(shape)


def _product_dtype(local_op: LocalOp) -> str:
    precision, node = local_op.shape_env.precision, local_op.node
    has_weight = any(tensor.kind == "parameter" for tensor in node.inputs)
    quantised = precision in LOW_PRECISION_BYTES and has_weight and node not in local_op.shape_env.kept_in_bf16
    return precision if quantised else local_op.dtype


def matmul_kernel(local_op: LocalOp, batch: float, m: float, n: float, k: float, nbytes: float) -> Kernel:
    dtype = _product_dtype(local_op)
    shape = tuple(larger(1, rounded(size)) for size in (batch, m, n, k))
    return Kernel("matmul", 2.0 * batch * m * n * k, nbytes, dtype, shape)


def _density(node: Node) -> float:
    return min(tensor.density for tensor in node.inputs + node.outputs)


def _work(target: int) -> Work:
    """Describe the work of computing one tensor from the others. `target` counts the inputs and then the output."""

    def work(local_op: LocalOp, nbytes: float) -> list[Kernel]:
        tensors = list(local_op.node.inputs + local_op.node.outputs)
        others = list(local_op.node.rule.input_labels + local_op.node.rule.output_labels)
        result, result_tensor = others.pop(target), tensors.pop(target)
        sizes = {"batch": 1.0, "m": 1.0, "n": 1.0, "k": 1.0}
        for label, size in local_op.local.items():
            first, rest = label in others[0], any(label in labels for labels in others[1:])
            side = "k" if label not in result else "batch" if first and rest else "m" if first else "n"
            sizes[side] = sizes[side] * size
        # Routing thins out the tokens: rows of an activation, or what a weight's gradient sums over.
        thinned = "k" if result_tensor.density == 1 else "m" if tensors[0].density < 1 else "n"
        sizes[thinned] = sizes[thinned] * _density(local_op.node)
        if (dtype := _product_dtype(local_op)) in LOW_PRECISION_BYTES:
            written_nbytes = (local_op.input_nbytes + local_op.output_nbytes)[target]
            nbytes = written_nbytes + (nbytes - written_nbytes) * (DTYPE_BYTES[dtype] / DTYPE_BYTES[local_op.dtype])
        return [matmul_kernel(local_op, nbytes=nbytes, **sizes)]

    return work


def _forward(local_op: LocalOp, *inputs: Array) -> Array:
    rule = local_op.node.rule
    return _contract(local_op, inputs, rule.input_labels, rule.output_labels[0], local_op.output_shapes[0])


def _gradients(node: Node) -> list[Gradient]:
    def gradient(at: int) -> Gradient:
        others, rule = tuple(i for i in range(len(node.inputs)) if i != at), node.rule

        def kernel(local_op: LocalOp, *operands: Array) -> Array:
            labels = (rule.output_labels[0], *[rule.input_labels[i] for i in others])
            return _contract(local_op, operands, labels, rule.input_labels[at], local_op.input_shapes[at])

        return Gradient((at,), kernel, others, work=_work(at))

    return [gradient(at) for at in range(len(node.inputs))]


def _refuse_diagonals(shapes: Any, attrs: dict[str, Any]) -> dict[str, Any]:
    operands = attrs.get("equation", "").replace(".", "").replace(" ", "").partition("->")[0].split(",")
    if any(len(set(operand)) < len(operand) for operand in operands):
        raise InputError(f"einsum {attrs['equation']!r} takes a diagonal, which cannot be planned")
    return attrs


for _name in ("matmul", "einsum"):
    define(
        _name,
        _forward,
        _gradients,
        work=_work(-1),
        flops=lambda local_op: 2.0 * local_op.count(local_op.local) * _density(local_op.node),
        prepare=_refuse_diagonals,
        heavy=True,
    )
