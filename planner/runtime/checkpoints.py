"""Weights as `torch.distributed.checkpoint` sees them: with the model's own shapes, whatever the plan."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate

from planner.runtime.parameters import Box, Storage, local_of

_COUNTS_AND_MOMENTS = {"step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer"}  # of Adam and SGD


class Boxes(torch.Tensor):
    """A weight of which this rank holds several blocks, such as its heads of a fused QKV. They are views.

    A checkpoint takes a DTensor's piece for one block. This has the same three methods, and lists them all.
    """

    blocks: dict[torch.Size, torch.Tensor]

    def __new__(cls, local: torch.Tensor, shape: Sequence[int], boxes: Iterable[Box]) -> "Boxes":
        self = torch.Tensor._make_wrapper_subclass(cls, tuple(shape), dtype=local.dtype, device=local.device)
        self.blocks = {torch.Size(start): local[window] for start, window in boxes}
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<{len(self.blocks)} blocks of a weight of shape {tuple(self.shape)}>"

    @classmethod
    def __torch_dispatch__(cls, function: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise TypeError(
            f"{function} is not possible on this entry of a state dict, which is only for saving and loading with "
            "torch.distributed.checkpoint. To compute with a weight, take it from named_parameters()."
        )

    def __create_chunk_list__(self) -> list[ChunkStorageMetadata]:
        return [ChunkStorageMetadata(start, block.shape) for start, block in self.blocks.items()]

    def __create_write_items__(self, name: str, _: object) -> list[WriteItem]:
        properties = TensorProperties(dtype=self.dtype)
        return [
            WriteItem(
                MetadataIndex(name, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, properties, self.shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index: MetadataIndex) -> torch.Tensor:
        assert index.offset is not None
        return self.blocks[index.offset]


def in_blocks(x: DTensor, boxes: Iterable[Box]) -> DTensor:
    """Return an alias of a DTensor that lists all its blocks. A checkpoint asks the local tensor for them."""
    described = cast(DTensor, x.detach())
    blocks = Boxes(local_of(x), x.shape, boxes)
    for method in ("__create_chunk_list__", "__create_write_items__", "__get_tensor_shard__"):
        setattr(described._local_tensor, method, getattr(blocks, method))
    return described


def entry(x: DTensor, storage: Storage) -> torch.Tensor:
    """Describe a weight, or optimizer state that lies as it does. Loading into the result changes `x`."""
    if storage.is_one_box:
        return x.detach()
    if storage.is_as_described:
        return in_blocks(x, storage.boxes())
    # No placement describes these pieces. The entry raises if it is computed with, but it can be saved and gathered.
    boxes, mesh = Boxes(local_of(x), storage.shape, storage.boxes()), x.device_mesh
    whole = DTensor.from_local(local_of(x).new_zeros(()).expand(storage.shape), mesh, [Replicate()] * mesh.ndim)
    described = DTensor(boxes, whole._spec, requires_grad=False)
    vars(described)["redistribute"] = partial(_gathered, boxes, mesh, storage.is_first_copy)
    return described


def _gathered(boxes: Boxes, mesh: DeviceMesh, is_first_copy: bool, *args: Any, **kwargs: Any) -> DTensor:
    term = torch.zeros(boxes.shape, dtype=boxes.dtype, device=boxes.device)
    for start, block in boxes.blocks.items() if is_first_copy else ():
        term[tuple(slice(at, at + size) for at, size in zip(start, block.shape))] = block
    return DTensor.from_local(term, mesh, [Partial()] * mesh.ndim).redistribute(*args, **kwargs)


def complete_state(optimizer: torch.optim.Optimizer) -> None:
    """Give each weight that trains its optimizer state, so that what is saved and what is loaded have the same keys.

    An optimizer makes a weight's state at its first update, so this takes a step of zero for those that had none.
    PyTorch's own function does so only for a fresh optimizer, and leaves that step counted.
    """
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    fresh = {weight for weight in weights if weight.requires_grad and not optimizer.state.get(weight)}
    if not fresh:
        return
    gradients, rates = [weight.grad for weight in weights], [group["lr"] for group in optimizer.param_groups]
    try:
        for weight in weights:
            weight.grad = torch.zeros_like(weight) if weight in fresh else None
        for group, rate in zip(optimizer.param_groups, rates):
            group["lr"] = torch.zeros_like(rate) if isinstance(rate, torch.Tensor) else 0.0
        optimizer.step()
    finally:
        for weight, gradient in zip(weights, gradients):
            weight.grad = gradient
        for group, rate in zip(optimizer.param_groups, rates):
            group["lr"] = rate
    for state in (optimizer.state.get(weight, {}) for weight in fresh):
        for key in state.keys() & _COUNTS_AND_MOMENTS:
            state[key] *= 0


def restored(given: torch.Tensor, weight: torch.Tensor, storage: Storage) -> torch.Tensor:
    """Turn a state dict's entry into a DTensor like `weight`. A plain tensor is the whole weight."""
    if isinstance(given, DTensor) and isinstance(given._local_tensor, Boxes):
        given = given._local_tensor
    if isinstance(given, DTensor) or tuple(given.shape) != storage.shape:
        return given
    if not isinstance(given, Boxes):
        return storage.distributed(storage.cut_from(given).to(weight.device))
    result = torch.zeros_like(weight)
    for start, block in Boxes(local_of(result), storage.shape, storage.boxes()).blocks.items():
        block.copy_(given.blocks[start])
    return result
