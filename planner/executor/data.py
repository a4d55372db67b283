"""Weights and batches: seeded random ones, and checks of those that the user gives."""

import zlib
from collections.abc import Mapping
from math import prod
from typing import Any

import numpy as np

from cluster_specs.inputs.errors import InputError, did_you_mean
from planner.graph.ir import Array, Graph, Sizes, Tensor
from planner.models.finetuning.adapters import is_adapter
from planner.models.finetuning.preferences import REFERENCE
from planner.ops.analysis import check_ids


def _generator(seed: int, name: str) -> np.random.Generator:
    return np.random.default_rng([seed, zlib.crc32(name.encode())])


def random_weights(graph: Graph, sizes: Sizes, seed: int = 0, jitter: float = 0.0) -> dict[str, Array]:
    """Draw weights. `jitter` moves them off exact ones and zeros, which would hide a misplaced shard."""
    return {name: _drawn(t, name, sizes, seed, jitter) for t in graph.parameters for name in graph.names_of(t)}


def _drawn(tensor: Tensor, name: str, sizes: Sizes, seed: int, jitter: float) -> Array:
    """Draw one weight. A reference model's starts as the model's own does."""
    shape = tensor.shape(sizes)
    spread = prod(shape[1:]) ** -0.5 if tensor.init == "normal" else jitter
    centre = 1.0 if tensor.init == "ones" else 0.0
    return np.asarray(centre + spread * _generator(seed, name.removeprefix(REFERENCE)).uniform(-1, 1, shape))


def _index_limit(graph: Graph, tensor: Tensor, sizes: Sizes) -> int | None:
    return min((prod(sizes[factor] for factor in dim) for dim in graph.ranges.get(tensor.name, ())), default=None)


def random_batch(graph: Graph, sizes: Sizes, seed: int = 0) -> dict[Tensor, Array]:
    """Draw inputs and labels. Integers that index nothing, such as attention masks, are all ones."""
    batch: dict[Tensor, Array] = {}
    for tensor in (*graph.inputs, *filter(None, [graph.label])):
        generator, shape, limit = _generator(seed, tensor.name), tensor.shape(sizes), _index_limit(graph, tensor, sizes)
        if tensor.is_float:
            batch[tensor] = generator.standard_normal(shape)
        else:
            batch[tensor] = generator.integers(0, limit, shape) if limit else np.ones(shape, dtype=tensor.dtype)
    if graph.label and graph.loss_name == "soft_cross_entropy":
        batch[graph.label] = np.exp(batch[graph.label]) / np.exp(batch[graph.label]).sum(-1, keepdims=True)
    return batch


def checked_array(graph: Graph, tensor: Tensor, given: Any, sizes: Sizes, name: str) -> Array:
    try:
        if hasattr(given, "detach"):  # a torch tensor, maybe of a dtype that numpy lacks
            given = given.detach().cpu()
            given = given.double() if given.is_floating_point() else given
        array = np.asarray(given)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} is not an array: {error}") from None
    if array.shape != tensor.shape(sizes):
        raise InputError(f"{name} has the shape {array.shape}, but the plan is for {tensor.shape(sizes)}.")
    if array.dtype.kind not in ("f" if tensor.is_float else "iub"):
        raise InputError(
            f"{name} has the dtype {array.dtype}, but must hold {'floats' if tensor.is_float else 'integers'}."
        )
    if not np.isfinite(array).all():
        raise InputError(f"{name} holds NaN or infinity.")
    if tensor.name in graph.ranges:
        check_ids(graph, tensor, array, sizes, name)
    return array.astype(np.float64 if tensor.is_float else tensor.dtype)


def checked_weights(graph: Graph, given: Mapping[str, Any], sizes: Sizes, jitter: float = 0.0) -> dict[str, Array]:
    """A tied weight may stand under any of its names. Entries that are no parameters, such as buffers, are not read.

    Unless they are given, adapters start afresh, and a reference model has the model's own weights.
    """
    keys = {graph.aliases.get(key, key): key for key in given} | {key: key for key in given}
    weights = {}
    for tensor in graph.parameters:
        for name in graph.names_of(tensor):
            if key := keys.get(name) or keys.get(name.removeprefix(REFERENCE)):
                weights[name] = checked_array(graph, tensor, given[key], sizes, f"the weight {name}")
            elif is_adapter(tensor):
                weights[name] = _drawn(tensor, name, sizes, 0, jitter)
            else:
                raise InputError(f"weights: {name} is missing.{did_you_mean(name, given)}")
    return weights
