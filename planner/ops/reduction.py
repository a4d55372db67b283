"""Sums, means and maxima over dimensions."""

from typing import Any

import numpy as np

from planner.graph.ir import Array
from planner.ops.op import Gradient, define
from planner.ops.site import Site
from spmd_rules.notation import RULES, axes_of, register_rule
from spmd_rules.rule import PARTIAL


def reduced_axes(site: Site) -> tuple[int, ...]:
    return tuple(axes_of(site.attrs.get("axes"), len(site.input_shapes[0])))


def _spread(site: Site, result: Array) -> Array:
    """A result, or its gradient, repeated over the input's shape."""
    shape, axes = site.input_shapes[0], reduced_axes(site)
    return np.broadcast_to(result.reshape([1 if i in axes else size for i, size in enumerate(shape)]), shape)


def averaged_labels(site: Site) -> list[str]:
    return [label for axis in reduced_axes(site) for label in site.node.rule.inputs[0][axis]]


def _sum(site: Site, x: Array) -> Any:
    return np.reshape(x.sum(reduced_axes(site)), site.output_shapes[0])


def _mean(site: Site, x: Array) -> Any:
    # Not the local mean: weighted so, the mean over devices is right even if their pieces differ in size.
    # The mean of a partial sum stays a sum, over all its axes.
    labels, summed = averaged_labels(site), f"{PARTIAL}0" in site.cuts
    devices = 1 if summed else site.geometry.mesh.size(axis for label in labels for axis in site.cuts.get(label, ()))
    return _sum(site, x) * devices / site.full_count(labels)


def _max(site: Site, x: Array) -> Any:
    return np.reshape(x.max(reduced_axes(site)), site.output_shapes[0])


def _max_gradient(site: Site, dy: Array, x: Array, y: Array) -> Any:
    """As in `torch.amax`, elements that tie share the gradient."""
    wins = x == _spread(site, y)
    return _spread(site, dy) * wins / wins.sum(reduced_axes(site), keepdims=True)


_MEAN_GRADIENT = Gradient((0,), lambda site, dy: _spread(site, dy) / site.full_count(averaged_labels(site)))

define("sum", _sum, [Gradient((0,), _spread)])
define("mean", _mean, [_MEAN_GRADIENT])
# Counting the ties across devices would need another collective.
define("max", _max, [Gradient((0,), _max_gradient, (0,), (0,))], prepare=lambda shapes, attrs: attrs | {"local": True})

# Batch norm's statistics: the one mean over samples that may be taken a micro-batch at a time.
register_rule("batch_mean", RULES["mean"])
define("batch_mean", _mean, [_MEAN_GRADIENT])

# The shift that keeps a softmax finite. The result does not depend on it, so it has no gradient.
register_rule("detached_max", RULES["max"])
define("detached_max", _max, [])
