"""Dropout and random tensors. Each element is drawn from its global index, so it is the same under every layout."""

import zlib
from collections.abc import Sequence
from math import tau

import numpy as np

from planner.graph.ir import FLOAT, INDEX, Array
from planner.ops.elementwise import requires_attribute
from planner.ops.local_op import LocalOp
from planner.ops.op import Gradient, define
from spmd_rules.notation import Shape, declare, dim_labels, rule_of, written
from spmd_rules.rule import Rule


def uniform_draws(local_op: LocalOp, labels: tuple[str, ...], stream: str = "") -> Array:
    """Draw from 0 to below 1, by hashing the seed, step, op, layer and global index with SplitMix64's finaliser."""
    rng_context = local_op.rng_context
    name = local_op.node.name.replace(INDEX, rng_context.layer)
    key = zlib.crc32(f"{rng_context.seed} {rng_context.step} {name}{stream}".encode())
    bits = (local_op.element_index(labels).astype(np.uint64) + np.uint64(key << 32)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(multiplier)
    return np.asarray((bits >> np.uint64(40)) / 2**24)


def keep_mask(local_op: LocalOp, labels: tuple[str, ...], rate: float) -> Array:
    """Return which elements dropout keeps."""
    if not local_op.rng_context.dropout:
        return np.ones(local_op.count(labels), dtype=bool)
    return uniform_draws(local_op, labels) >= rate


def dropout_gain(local_op: LocalOp, rate: float) -> float:
    return 1 / (1 - rate) if local_op.rng_context.dropout else 1.0


def _dropout(local_op: LocalOp, x: Array) -> tuple[Array, Array]:
    mask = keep_mask(local_op, local_op.node.rule.input_labels[0], local_op.attrs["rate"]).reshape(x.shape)
    return x * mask * dropout_gain(local_op, local_op.attrs["rate"]), mask


define(
    "dropout",
    _dropout,
    [
        Gradient(
            (0,),
            lambda local_op, dy, mask: dy * mask * dropout_gain(local_op, local_op.attrs["rate"]),
            reads_outputs=(1,),
        )
    ],
    residuals=lambda rule, attrs: [(rule.outputs[0], "bool")],
    prepare=requires_attribute(
        "rate", lambda rate: isinstance(rate, int | float) and 0 <= rate < 1, "from 0 to below 1"
    ),
    elementwise=True,
)


@rule_of("random")
def _random_rule(shapes: list[Shape], shape: Sequence[int], normal: bool = False, below: int | None = None) -> Rule:
    """The draws are uniform from 0 to below 1, or standard `normal`, or whole numbers from 0 to `below`."""
    labels = dim_labels(len(shape))
    return declare(f"-> {written(labels)}", shapes, sizes=dict(zip(labels, shape)))


def random_array(local_op: LocalOp) -> Array:
    labels = local_op.node.rule.output_labels[0]
    draws = uniform_draws(local_op, labels)
    if local_op.attrs.get("normal"):  # by the Box-Muller transform
        draws = np.sqrt(-2 * np.log1p(-draws)) * np.cos(tau * uniform_draws(local_op, labels, " angle"))
    elif below := local_op.attrs.get("below"):
        draws = (draws * below).astype("int64")
    return draws.reshape(local_op.output_shapes[0])


define("random", random_array, [], dtype=lambda _, attrs: "int64" if attrs.get("below") else FLOAT)
