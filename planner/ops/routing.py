"""Routing tokens to experts.

A routed tensor is [experts, *tokens, features], with zeros where a token does not visit an expert; its `density`
says how much of it exists. The experts are then ordinary einsums, and expert parallelism is an ordinary reshard: an
all-to-all from a cut of the tokens to a cut of the experts.
"""

from typing import Any

import numpy as np

from planner.graph.ir import Array
from planner.ops.local_op import LocalOp
from planner.ops.op import Gradient, define
from spmd_rules.notation import Shape, declare, rule_of
from spmd_rules.rule import Rule


@rule_of("top_k_mask")
def _top_k_rule(shapes: list[Shape], k: int, groups: int = 1, top_groups: int = 1, ranked_by: int = 2) -> Rule:
    """It marks the k largest of the last dimension, in the `top_groups` whose `ranked_by` largest add up highest."""
    return declare("... e -> ... e", shapes, whole="e", fixed="e")


def _largest(scores: Array, k: int) -> Any:
    return np.argsort(np.argsort(-scores, axis=-1, kind="stable"), axis=-1) < k


def _top_k_mask(local_op: LocalOp, scores: Array) -> Any:
    groups = local_op.attrs.get("groups", 1)
    grouped = scores.reshape(*scores.shape[:-1], groups, scores.shape[-1] // groups)
    best = np.sort(grouped)[..., -local_op.attrs.get("ranked_by", 2) :]
    eligible = _largest(best.sum(-1), local_op.attrs.get("top_groups", 1))
    return _largest(np.where(eligible[..., None], grouped, -np.inf).reshape(scores.shape), local_op.attrs["k"])


define("top_k_mask", _top_k_mask, [], dtype=lambda *_: "bool")


@rule_of("dispatch")
def _dispatch_rule(shapes: list[Shape], k: int) -> Rule:
    """The inputs are the tokens, and a mask with k experts for each."""
    return declare("... h, ... e -> e ... h", shapes, whole="e h", no_gradient=(1,))


def _by_expert(per_token: Array) -> Array:
    return np.moveaxis(per_token, -1, 0)[..., None]


define(
    "dispatch",
    lambda local_op, x, mask: x * _by_expert(mask),
    [Gradient((0,), lambda local_op, dy, mask: (dy * _by_expert(mask)).sum(0), (1,))],
    density=lambda given, rule, attrs: attrs["k"] / rule.sizes["e"],
)


@rule_of("combine")
def _combine_rule(shapes: list[Shape]) -> Rule:
    """The inputs are the experts' results and each token's gates, which are zero for experts that it did not visit."""
    return declare("e ... h, ... e -> ... h", shapes, whole="e h")


def _combine_gradient(local_op: LocalOp, dy: Array, results: Array, gates: Array) -> tuple[Array, Array]:
    return dy * _by_expert(gates), np.moveaxis((dy * results).sum(-1), 0, -1) * (gates != 0)


define(
    "combine",
    lambda local_op, results, gates: (results * _by_expert(gates)).sum(0),
    [Gradient((0, 1), _combine_gradient, (0, 1))],
    density=lambda given, rule, attrs: 1.0,
)
