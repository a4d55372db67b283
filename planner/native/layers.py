"""What a plan changes within a layer: recompute, compilation, and batch norm over all replicas."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.graph import save_on_cpu
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.checkpoint import checkpoint

from planner.native.patching import CallingInstead, Forward, replaced, with_activation, wrap_forward


def recompute(layer: nn.Module, mode: str, offloads: bool) -> None:
    """If it `offloads`, the input of a layer that is recomputed in full waits in the host's memory."""
    if mode == "selective":
        wrap_forward(layer, _with_attention_recomputed)
    elif mode == "full":
        wrap_forward(layer, _recomputed_from_host if offloads else _recomputed)


def _recomputed_from_host(forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """Only the layer's input is saved by autograd. Masks and positions, which all layers share, stay where they are."""
    taken: list[torch.Tensor] = []

    def take(x: torch.Tensor) -> torch.Tensor:
        taken.append(x)
        return torch.empty(0)

    args, kwargs = with_activation(take, args, kwargs)

    def run(x: torch.Tensor) -> Any:
        own_args, own_kwargs = with_activation(lambda _: x, args, kwargs)
        return forward(*own_args, **own_kwargs)

    with save_on_cpu(pin_memory=taken[0].is_cuda and not isinstance(taken[0], DTensor)):
        return checkpoint(run, taken.pop(), use_reentrant=False)


def _recomputed(forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    # PyTorch replays the dropout only of the GPUs that it finds among the positional arguments, so these have them all.
    return checkpoint(lambda named, *given: forward(*given, **named), kwargs, *args, use_reentrant=False)


def _with_attention_recomputed(forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    with CallingInstead(F.scaled_dot_product_attention, partial(_recomputed, F.scaled_dot_product_attention)):
        return forward(*args, **kwargs)


def compile_layer(layer: nn.Module, has_dtensors: bool) -> None:
    """The compiler fails on a DTensor of a symbolic length, so under tp each length is compiled by itself."""
    layer.forward = torch.compile(layer.forward, dynamic=False if has_dtensors else None)


def share_statistics(norm: nn.Module, mesh: DeviceMesh, is_dummy: Callable[[], bool]) -> None:
    """Make a batch norm take its statistics over the ranks of a mesh. PyTorch's `SyncBatchNorm` needs a GPU."""
    if type(norm) is nn.SyncBatchNorm:  # it would take them over all ranks, whatever their stage
        vars(norm)["forward"] = partial(_BatchNorm.forward, norm)
    wrap_forward(norm, partial(_with_shared_statistics, norm, mesh, is_dummy))


def _with_shared_statistics(
    norm: Any, mesh: DeviceMesh, is_dummy: Callable[[], bool], forward: Forward, /, *args: Any, **kwargs: Any
) -> Any:
    """Replace only the normalisation, since a subclass may add to it, and keep `forward` from counting the batch."""
    normalised = partial(_batch_norm, norm, norm.num_batches_tracked, mesh, is_dummy())
    with (
        replaced(norm._buffers, "num_batches_tracked", None),
        CallingInstead(F.batch_norm, lambda x, *_, **__: normalised(x)),
    ):
        return forward(*args, **kwargs)


def _batch_norm(norm: Any, batches: torch.Tensor, mesh: DeviceMesh, is_dummy: bool, x: torch.Tensor) -> Any:
    per_channel = (-1, *[1] * (x.ndim - 2))
    mean, variance = norm.running_mean, norm.running_var
    if norm.training or mean is None:
        mean, variance, count = _statistics(x, mesh, is_dummy)
        is_recomputed = torch._C._current_graph_task_id() != -1
        if norm.training and norm.running_mean is not None and not is_recomputed:
            _track(norm, batches, mean.detach(), variance.detach() * count / (count - 1).clamp(min=1), count > 0)
    scale = torch.rsqrt(variance + norm.eps)
    if norm.weight is not None:
        scale = scale * norm.weight
    shift = -mean * scale if norm.bias is None else norm.bias - mean * scale
    return torch.addcmul(shift.view(per_channel), x, scale.view(per_channel)).to(x.dtype)


def _statistics(x: torch.Tensor, mesh: DeviceMesh, is_dummy: bool) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return the mean, the variance and the count of each channel. The sums are in float64, for precision."""
    variance, mean = torch.var_mean(x.float(), [0, *range(2, x.ndim)], correction=0)
    mean, count = mean.double(), 0 if is_dummy else x.numel() // x.shape[1]
    terms = count * torch.stack([mean, variance + mean.square(), torch.ones_like(mean)])
    total = DTensor.from_local(terms, mesh, [Partial()], run_check=False)
    sums, squares, counts = total.full_tensor(grad_placements=[Partial()])
    counts = counts.detach()
    mean = sums / counts.clamp(min=1)
    return mean.float(), (squares / counts.clamp(min=1) - mean.square()).float(), counts[0].float()


def _track(
    norm: Any, batches: torch.Tensor, mean: torch.Tensor, variance: torch.Tensor, has_samples: torch.Tensor
) -> None:
    batches += has_samples
    momentum = 1 / batches.clamp(min=1) if norm.momentum is None else norm.momentum
    for running, seen in ((norm.running_mean, mean), (norm.running_var, variance)):
        running += (momentum * has_samples * (seen - running)).to(running.dtype)
