"""Attention.

Its attributes are `causal`, `window` (how far back a query sees), `scale`, `softcap`, `alibi`, `dropout`,
`layout`, `flash` (false for a kernel that keeps the probabilities) and `sinks` (the fourth input is no mask, but each
head's score for attending to nothing). If `chunked`, the sequence is divided into windows, and a query sees only its
own. If `sparse`, the fourth input lists the keys that each query sees.

The kernels accept any subset of the keys, and return each row's log-sum-exp, so that ring attention can merge their
results.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from costmodel.columns import Number
from costmodel.records import DTYPE_BYTES, Kernel
from planner.graph.caching import cached_on_owner
from planner.graph.ir import FLOAT, Array, Node, Tensor
from planner.ops.elementwise import sum_to
from planner.ops.local_op import LocalOp
from planner.ops.op import Attrs, Gradient, Unfused, Work, define
from planner.ops.random_numbers import dropout_gain, keep_mask
from spmd_rules.rule import Dims, Rule

_HIDDEN = -1e300  # a masked score; finite, so that a row with no visible key stays a number


def _heads_first(local_op: LocalOp, x: Array) -> Array:
    """Convert from the op's layout to [batch, heads, seq, features], or back."""
    return x.swapaxes(1, 2) if local_op.attrs.get("layout", "bshd") == "bshd" else x


def _per_query_head(local_op: LocalOp, x: Array) -> Array:
    return np.repeat(_heads_first(local_op, x), local_op.size("g"), axis=1)


def score_scale(local_op: LocalOp) -> float:
    return float(local_op.attr("scale") or local_op.size("d") ** -0.5)


def _scores(local_op: LocalOp, q: Array, k: Array, mask: Sequence[Array]) -> tuple[Array, Any]:
    """Return the masked scores, and their derivative with respect to q . k."""
    scores = _heads_first(local_op, q) @ _per_query_head(local_op, k).swapaxes(2, 3) * score_scale(local_op)
    slope = score_scale(local_op)
    if cap := local_op.attrs.get("softcap"):
        scores = cap * np.tanh(scores / cap)
        slope = slope * (1 - (scores / cap) ** 2)
    queries, keys = local_op.index(local_op.node.labels("s"))[:, None], local_op.index(local_op.node.labels("t"))
    if local_op.attrs.get("sparse"):
        scores = np.where((mask[0][:, None, ..., None] == keys).any(-2), scores, _HIDDEN)
    elif mask and not local_op.attrs.get("sinks"):
        scores = scores + mask[0]
    distance = queries - keys
    if local_op.attrs.get("alibi"):
        scores = scores - alibi_slopes(local_op)[:, None, None] * distance
    if local_op.attrs.get("causal"):
        scores = np.where(distance >= 0, scores, _HIDDEN)
    if window := local_op.attr("window"):
        near = queries // window == keys // window if local_op.attrs.get("chunked") else np.abs(distance) < window
        scores = np.where(near, scores, _HIDDEN)
    return scores, slope


def alibi_slopes(local_op: LocalOp) -> Any:
    """The slopes are a geometric series over a power of two of the heads. Further heads take slopes between those."""
    labels = local_op.node.labels("kv") + local_op.node.labels("g")
    heads, series = local_op.index(labels), 1 << local_op.full_count(labels).bit_length() - 1
    return 2.0 ** (-8 / series * np.where(heads < series, heads + 1, heads - series + 0.5))


def _sink_scores(local_op: LocalOp, fourth: Sequence[Array]) -> Any:
    """A sink goes with the first key, so that it counts once however the keys are divided."""
    return fourth[0] if local_op.attrs.get("sinks") and 0 in local_op.index(local_op.node.labels("t")) else -np.inf


def _kept(local_op: LocalOp, shape: tuple[int, ...]) -> Any:
    if not (rate := local_op.attrs.get("dropout")):
        return 1.0
    labels = sum((local_op.node.labels(label) for label in ("b", "kv", "g", "s", "t")), ())
    return keep_mask(local_op, labels, rate).reshape(shape) * dropout_gain(local_op, rate)


def _attention(local_op: LocalOp, q: Array, k: Array, v: Array, *mask: Array) -> tuple[Array, ...]:
    scores, _ = _scores(local_op, q, k, mask)
    sinks = _sink_scores(local_op, mask)
    largest = np.maximum(scores.max(-1, keepdims=True), sinks)
    weights = np.exp(scores - largest)
    total = weights.sum(-1, keepdims=True) + np.exp(sinks - largest)
    weights /= total
    kept = _kept(local_op, scores.shape)
    result = _heads_first(local_op, (weights * kept) @ _per_query_head(local_op, v))
    log_total = (largest + np.log(total))[..., 0]
    if local_op.attrs.get("flash", True):
        return result, log_total
    return result, log_total, weights, *((kept > 0, weights * kept) if local_op.attrs.get("dropout") else ())


def _attention_gradient(local_op: LocalOp, dy: Array, q: Array, k: Array, v: Array, *saved: Array) -> tuple[Array, ...]:
    masks = len(local_op.node.inputs) - 3
    y, log_total = saved[masks : masks + 2]
    scores, slope = _scores(local_op, q, k, saved[:masks])
    weights, kept, dy = np.exp(scores - log_total[..., None]), _kept(local_op, scores.shape), _heads_first(local_op, dy)
    d_weights = dy @ _per_query_head(local_op, v).swapaxes(2, 3) * kept
    expected = (dy * _heads_first(local_op, y)).sum(-1, keepdims=True)
    d_fourth = d_scores = weights * (d_weights - expected)
    if local_op.attrs.get("sinks"):
        d_fourth = -np.exp(_sink_scores(local_op, saved) - log_total[..., None]) * expected

    def per_key_head(x: Array) -> Array:
        return _heads_first(local_op, x.reshape(x.shape[0], -1, local_op.size("g"), *x.shape[2:]).sum(2))

    dq = _heads_first(local_op, (d_scores * slope) @ _per_query_head(local_op, k))
    dk = per_key_head((d_scores * slope).swapaxes(2, 3) @ _heads_first(local_op, q))
    dv = per_key_head((weights * kept).swapaxes(2, 3) @ dy)
    if local_op.attrs.get("sparse"):
        return dq, dk, dv
    return dq, dk, dv, *(sum_to(d_fourth, shape) for shape in local_op.input_shapes[3:])


def merge_attention(local_op: LocalOp, a: Sequence[Array], b: Sequence[Array]) -> tuple[Array, Array]:
    """Combine the result and the log-sum-exp over one set of keys with those over another."""
    (result_a, log_a), (result_b, log_b) = a, b
    log_total = np.logaddexp(log_a, log_b)
    share_a, share_b = (_heads_first(local_op, np.exp(log - log_total)[..., None]) for log in (log_a, log_b))
    return result_a * share_a + result_b * share_b, log_total


def _residuals(rule: Rule, attrs: Attrs) -> list[tuple[Dims, str]]:
    seq = 1 if attrs.get("layout", "bshd") == "bshd" else 2
    q, k = rule.inputs[:2]
    rows = (q[0], q[3 - seq], q[seq])
    if attrs.get("flash", True):
        return [(rows, "fp32")]
    kept = [FLOAT, "bool", FLOAT] if attrs.get("dropout") else [FLOAT]
    return [(rows, "fp32"), *(((*rows, k[seq]), dtype) for dtype in kept)]


@cached_on_owner
def without_flash(node: Node) -> Node:
    """Return the same attention as a kernel computes it that keeps the probabilities. Only its residuals are new."""
    attrs = {**node.attrs, "flash": False}
    kept = _residuals(node.rule, attrs)[1:]
    tensors = [
        Tensor(f"{node.name}.saved{at}", tuple(tuple(map(node.factor_of.__getitem__, dim)) for dim in dims), dtype)
        for at, (dims, dtype) in enumerate(kept, start=1)
    ]
    rule = replace(node.rule, outputs=(*node.rule.outputs, *(dims for dims, _ in kept)))
    return replace(node, outputs=(*node.outputs, *tensors), rule=rule, attrs=attrs)


def _flops(local_op: LocalOp) -> float:
    per_feature = prod(map(local_op.size, ("b", "kv", "g", "s", "t")), start=2.0)
    return per_feature * (local_op.size("d") + local_op.size("e"))


def _reaches(local_op: LocalOp) -> list[float]:
    """Return the window as a share of the keys, for each repeat of the block if they differ."""
    window, keys = local_op.attrs.get("window"), local_op.full_count(local_op.node.labels("t"))
    if local_op.attrs.get("sparse"):
        return [min(1.0, local_op.size("n") / keys)]
    return [min(1.0, (w or np.inf) / keys) for w in (window["by_repeat"] if isinstance(window, dict) else [window])]


def _unmasked_share(local_op: LocalOp) -> float:
    """Return the share of the scores that no mask hides. Unless it is causal, a query sees keys on both sides."""
    sides, reaches = 1 if local_op.attrs.get("causal") else 2, _reaches(local_op)
    return sides * sum(_seen_before(local_op, reach, 1) for reach in reaches) / len(reaches)


def _seen_before(local_op: LocalOp, reach: float, parts: Number) -> Number:
    """Return the mean share of the keys that a causal query sees, in the last of so many parts of the sequence."""
    if local_op.attrs.get("chunked") and reach < 1:
        return reach / 2
    return reach - reach**2 / (2 * parts)


def _visible_share(local_op: LocalOp) -> Number:
    """Return the share of the scores that a flash kernel computes, on the device that has the most."""
    if not local_op.attrs.get("causal"):
        return _unmasked_share(local_op) if local_op.attrs.get("chunked") else 1.0
    mesh, reaches = local_op.shape_env.mesh, _reaches(local_op)
    even = mesh.groups.get("cp", ()) if local_op.shape_env.zigzag else ()
    parts = mesh.size(a for label in local_op.node.labels("s") for a in local_op.cuts.get(label, ()) if a not in even)
    return sum(_seen_before(local_op, reach, parts) for reach in reaches) / len(reaches)


def _work(backward: bool) -> Work:
    def work(local_op: LocalOp, nbytes: float) -> list[Kernel]:
        heads = local_op.size("b") * local_op.size("kv") * local_op.size("g")
        s, t, d = local_op.size("s"), local_op.size("t"), local_op.size("d")
        if local_op.attrs.get("flash", True):
            # Backward computes the scores again, and then four products where forward has two.
            flops = _flops(local_op) * _visible_share(local_op) * (2.5 if backward else 1)
            return [
                Kernel(
                    "attention_backward" if backward else "attention", flops, nbytes, local_op.dtype, (heads, s, t, d)
                )
            ]
        scores = heads * s * t * DTYPE_BYTES[local_op.dtype]
        traffic = scores + local_op.input_nbytes[0] + local_op.input_nbytes[1]
        products = [
            Kernel("matmul", _flops(local_op) / 2, traffic, local_op.dtype, (heads, s, n, k))
            for n, k in ((t, d), (d, t))
        ]
        passes = [3.0 if backward else 2.0, *([2.5] if local_op.attrs.get("dropout") else [])]
        return products * (2 if backward else 1) + [Kernel("memory", 0.0, n * scores, local_op.dtype) for n in passes]

    return work


def _gradients(node: Node) -> list[Gradient]:
    inputs = tuple(range(len(node.inputs)))
    floats = inputs[:3] if node.attrs.get("sparse") else inputs
    return [Gradient(floats, _attention_gradient, inputs, tuple(range(len(node.outputs))), _work(backward=True))]


define(
    "attention",
    _attention,
    _gradients,
    work=_work(backward=False),
    flops=_flops,
    unmasked=_unmasked_share,
    residuals=_residuals,
    prepare=lambda shapes, attrs: attrs | {"knows_positions": True},
    selective=True,
    rotates="t",
    knows_positions=True,
    # Without a flash kernel, there are a scale, a mask and a softmax between the two products.
    unfused=Unfused(launches=3, passes=2.5),
)
