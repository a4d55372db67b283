"""DeepSeek's indexer, which chooses the keys that each query of sparse attention sees."""

from math import prod

import numpy as np

from costmodel.records import DTYPE_BYTES, Kernel
from planner.graph.ir import Array
from planner.ops.local_op import LocalOp
from planner.ops.op import define
from spmd_rules.notation import Shape, declare, rule_of
from spmd_rules.rule import Rule


@rule_of("top_keys")
def _top_keys_rule(shapes: list[Shape], k: int) -> Rule:
    """The inputs are the queries, the keys that all heads share, and each query head's weight.

    It yields, for each query, the k keys up to its own with the highest sum of weight x relu(query . key), and then -1.
    """
    return declare("b s h d, b t d, b s h -> b s n", shapes, whole="t h d n", sizes={"n": k}, no_gradient=(0, 1, 2))


def _top_keys(local_op: LocalOp, q: Array, k: Array, weights: Array) -> Array:
    queries, keys = local_op.index(local_op.node.labels("s"))[:, None], local_op.index(local_op.node.labels("t"))
    scores = np.einsum("bsht,bsh->bst", np.maximum(np.einsum("bshd,btd->bsht", q, k), 0), weights)
    scores = np.where(keys <= queries, scores, -np.inf)[..., np.argsort(keys)]  # so that ties go the same way anywhere
    best = np.argsort(-scores, axis=-1, kind="stable")[..., : local_op.size("n")]
    padding = [(0, 0), (0, 0), (0, local_op.size("n") - best.shape[-1])]
    return np.pad(np.where(best <= queries, best, -1), padding, constant_values=-1)


def _top_keys_flops(local_op: LocalOp) -> float:
    return 2.0 * prod([local_op.size(label) for label in "bshtd"])


def _top_keys_work(local_op: LocalOp, nbytes: float) -> list[Kernel]:
    """One kernel sums the heads' causal scores, and another reads them to pick the best."""
    batch, heads, s, t, d = (local_op.size(label) for label in "bhstd")
    scores_nbytes = batch * s * t / 2 * DTYPE_BYTES["fp32"]
    dtype = local_op.shape_env.dtype(local_op.node.inputs[0])
    return [
        Kernel("matmul", _top_keys_flops(local_op) / 2, nbytes + scores_nbytes, dtype, (batch, s * heads, t, d)),
        Kernel("memory", 0.0, scores_nbytes + local_op.output_nbytes[0], dtype),
    ]


define(
    "top_keys",
    _top_keys,
    [],
    work=_top_keys_work,
    flops=_top_keys_flops,
    unmasked=lambda local_op: 0.5,
    dtype=lambda *_: "int64",
    knows_positions=True,
)
