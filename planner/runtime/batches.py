"""Checking a global batch against the plan, and filling up one that is short."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from cluster_specs.inputs.errors import InputError
from planner.graph.ir import BATCH, SEQ, Graph, Sizes, Tensor
from planner.ops.analysis import check_ids, mixes_samples
from planner.runtime.kernels.plain import IGNORED
from planner.runtime.pieces import padded_to
from planner.trainers.native_modules import is_decoder


class Batch(NamedTuple):
    """The program's loss is a mean over all labels. Times `loss_scale`, it is the mean over those that count."""

    data: dict[Tensor, torch.Tensor]
    loss_scale: float = 1.0


def checked_batch(graph: Graph, sizes: Sizes, inputs: Sequence[Any], labels: Any) -> Batch:
    if not isinstance(inputs, list | tuple) or len(inputs) != len(graph.inputs):
        names = ", ".join(tensor.name for tensor in graph.inputs)
        raise InputError(f"the inputs are a list with one tensor for each of: {names}.")
    if graph.label and labels is None:
        raise InputError(f"the loss {graph.loss_name} needs labels.")
    given = [*zip(graph.inputs, inputs), *([(graph.label, labels)] if graph.label else [])]
    data = {tensor: torch.as_tensor(x).detach() for tensor, x in given}
    own_sizes = {**sizes, **_shorter_sizes(graph, sizes, data)}
    ignoring = graph.label if graph.loss_name == "cross_entropy" else None
    for tensor, x in data.items():
        if tuple(x.shape) != tensor.shape(own_sizes):
            shape = tensor.shape(sizes)
            raise InputError(f"{tensor.name} has the shape {tuple(x.shape)}, but the plan's global batch has {shape}.")
        if x.is_floating_point() != tensor.is_float:
            kind = "floats" if tensor.is_float else "integers"
            raise InputError(f"{tensor.name} has the dtype {x.dtype}, but must hold {kind}.")
        if tensor.name in graph.ranges:
            ids = x.masked_fill(x == IGNORED, 0) if tensor is ignoring else x
            check_ids(graph, tensor, ids.cpu().numpy(), own_sizes, tensor.name)
    if not ignoring:
        return Batch(data)
    if not (counted := data[ignoring] != IGNORED).any():
        raise InputError(f"{ignoring.name} holds the id {IGNORED} everywhere, so there is no loss.")
    if is_decoder(graph) and torch.equal(data[graph.inputs[0]][counted].cpu(), data[ignoring][counted].cpu()):
        warnings.warn(
            "the labels are the inputs, and parallelize does not shift them, so the model learns to copy. "
            "Pass tokens[:, :-1] and tokens[:, 1:].",
            stacklevel=4,
        )
    filled = {
        tensor: padded_to(x, tensor.shape(sizes), IGNORED if tensor is ignoring else 0) for tensor, x in data.items()
    }
    return Batch(filled, ignoring.elements(sizes) / int(counted.sum()))


def _shorter_sizes(graph: Graph, sizes: Sizes, data: dict[Tensor, torch.Tensor]) -> dict[str, int]:
    """Find the batch and the sequence of the labels, where padding them with ignored ones would change nothing."""
    if graph.loss_name != "cross_entropy" or not graph.label:
        return {}
    free: set[str] = set()
    is_causal = is_decoder(graph) and graph.origin["decoder"].get("causal", True)
    if is_causal and not any(node.attrs.get("stretch") or node.attrs.get("long_frequencies") for node in graph.nodes):
        free.add(SEQ)
    if not mixes_samples(graph) and not any(node.op == "batch_mean" for node in graph.nodes):
        free.add(BATCH)
    free -= {factor for tensor in data for dim in tensor.dims if len(dim) > 1 for factor in dim}
    found = {dim[0]: size for dim, size in zip(graph.label.dims, data[graph.label].shape) if dim and dim[0] in free}
    return {factor: size for factor, size in found.items() if 0 < size < sizes[factor]}


def first_disagreement(marks: Mapping[str, float], device: torch.device) -> str | None:
    """Name a number in which the ranks differ."""
    own = torch.tensor(list(marks.values()), dtype=torch.float64, device=device)
    extremes = torch.stack([own, -own])
    dist.all_reduce(extremes, dist.ReduceOp.MAX)
    return next((name for name, gap in zip(marks, extremes.sum(0).tolist()) if gap > 0), None)
