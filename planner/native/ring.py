"""PyTorch's ring attention, on plain tensors. Its own entry point patches attention for the whole process."""

from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from planner.runtime.kernels.attention import FLASH

_TOKENS = 2


def flash_takes(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> bool:
    """Tell whether the device's flash kernel takes these. On a GPU it has no fp32, for example."""
    return k.shape == v.shape and FLASH[q.device.type].takes(q)


def ring_attention(mesh: DeviceMesh, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float | None) -> Any:
    """Causal attention, where each rank holds an early and a late stretch of the tokens."""
    return _Ring.apply(mesh, scale, q, k, v)  # type: ignore[no-untyped-call]


class _Ring(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, mesh: DeviceMesh, scale: float | None, *operands: torch.Tensor) -> torch.Tensor:
        from torch.distributed.tensor.experimental._context_parallel import _attention as ring

        ring.set_rotate_method("alltoall")  # from neighbour to neighbour; its default gathers all keys
        kernel = FLASH[operands[0].device.type].forward
        q, k, v = operands
        mixed, logsumexp, *_ = ring._templated_ring_attention(
            mesh.get_group(), _TOKENS, kernel, q, k, v, True, scale=scale
        )
        ctx.save_for_backward(q, k, v, mixed, logsumexp)
        ctx.mesh, ctx.scale = mesh, scale
        return mixed

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        from torch.distributed.tensor.experimental._context_parallel import _attention as ring

        q, k, v, mixed, logsumexp = ctx.saved_tensors
        group, options = ctx.mesh.get_group(), {"dropout_p": 0.0, "scale": ctx.scale}
        found = ring._templated_ring_attention_backward(
            group, _TOKENS, _backward_kernel, gradient, "grad_out", q, k, v, mixed, logsumexp, True, **options
        )
        return None, None, *found[:3]


def _backward_kernel(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **given: Any) -> Any:
    """The ring passes everything by the names that PyTorch's kernels have for it."""
    rest = (given[name] for name in ("out", "logsumexp", "dropout_p", "is_causal"))
    return FLASH[query.device.type].backward(given["grad_out"], query, key, value, *rest, scale=given["scale"])
