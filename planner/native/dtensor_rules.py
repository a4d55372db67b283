"""What DTensor lacks or gets wrong, among the ops that models call under tp."""

from functools import cache, partial
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding

from planner.native.regions import as_dtensor, from_piece
from planner.trainers.native_modules import Cut

_HEADS = 1
_aten = torch.ops.aten


@cache
def register_rules() -> None:
    # DTensor can cut attention by heads on a GPU, but has no such rule for the CPU's kernel.
    handlers = DTensor._op_dispatcher._custom_op_handlers
    handlers[_aten._scaled_dot_product_flash_attention_for_cpu.default] = partial(_attention_by_heads, 3)
    handlers[_aten._scaled_dot_product_flash_attention_for_cpu_backward.default] = partial(_attention_by_heads, 6)
    # For the gradient of these losses, it divides by the size of a piece, and not of the whole.
    for loss in ("mse_loss", "smooth_l1_loss", "huber_loss", "soft_margin_loss", "binary_cross_entropy"):
        register_sharding(getattr(_aten, f"{loss}_backward").default)(_on_whole_tensors)


def _attention_by_heads(tensors: int, kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run the kernel on this rank's heads. Its first `tensors` arguments have heads, and its mask may have.

    A sharding rule would not do: DTensor moves no keyword argument, and takes the results' strides for the whole's.
    """
    mask = kwargs.get("attn_mask")
    mesh = next(x.device_mesh for x in (*args, mask) if isinstance(x, DTensor))
    divides = all(x.shape[_HEADS] % mesh.size() == 0 for x in args[:tensors])

    def local(x: torch.Tensor) -> torch.Tensor:
        is_cut = divides and x.ndim > 2 and x.shape[_HEADS] > 1
        return (
            as_dtensor(x.detach(), mesh).redistribute(placements=[Shard(_HEADS) if is_cut else Replicate()]).to_local()
        )

    kwargs = kwargs if mask is None else kwargs | {"attn_mask": local(mask)}
    results = kernel(*map(local, args[:tensors]), *args[tensors:], **kwargs)
    if not divides:
        return tuple(as_dtensor(y, mesh) for y in results)
    return tuple(from_piece(y, mesh, Cut(_HEADS), y.shape[_HEADS] * mesh.size()) for y in results)


def _on_whole_tensors(*args: Any) -> list[Any]:
    return [([Replicate()], [Replicate() if hasattr(arg, "placements") else None for arg in args])]
