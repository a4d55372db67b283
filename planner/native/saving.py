"""A sharded module's weights on disk: as a checkpoint that resumes under any plan, or as transformers saves them."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from planner.native.meshes import Meshes
from planner.runtime.checkpoints import in_blocks
from planner.runtime.parameters import Box


def checkpoint_entry(x: Any) -> Any:
    """Describe a tensor so that `torch.distributed.checkpoint` finds its true place, even if it is cut in groups."""
    if not isinstance(x, DTensor):
        return x
    ranges = _held_ranges(x)
    if all(len(own) <= 1 for own in ranges) and not any(hasattr(each, "split_factor") for each in x.placements):
        return x.detach()
    return in_blocks(x, _boxes(ranges))


def _held_ranges(x: DTensor) -> list[list[range]]:
    """For each dimension, list the indices that this rank holds. FSDP shards last, though its axes come first."""
    indices = [torch.arange(size, device="cpu") for size in x.shape]
    mesh = x.device_mesh
    for axis, name in reversed(list(enumerate(mesh.mesh_dim_names or ()))):
        placement: Any = x.placements[axis]
        if hasattr(placement, "dim"):
            groups = 1 if name == "shard" else getattr(placement, "split_factor", 1)
            own = indices[placement.dim].view(groups, -1) if len(indices[placement.dim]) else None
            if own is not None:
                size = -(-own.shape[1] // mesh.size(axis))
                indices[placement.dim] = own[:, size * mesh.get_local_rank(axis) :][:, :size].flatten()
    runs = [own.tensor_split((own.diff() != 1).nonzero().flatten() + 1) for own in indices]
    return [[range(int(run[0]), int(run[-1]) + 1) for run in own if len(run)] for own in runs]


def _boxes(ranges: list[list[range]]) -> Iterator[Box]:
    """Yield each block's start in the whole, and its window in the piece."""
    if not ranges:
        yield (), ()
        return
    offset = 0
    for part in ranges[0]:
        for start, window in _boxes(ranges[1:]):
            yield (part.start, *start), (slice(offset, offset + len(part)), *window)
        offset += len(part)


def whole_state(module: nn.Module, meshes: Meshes, only_adapters: bool) -> dict[str, torch.Tensor]:
    """Gather the state dict into the host memory of rank 0, a tensor at a time. The other ranks get an empty one."""
    weights = module.named_parameters(remove_duplicate=False) if only_adapters else ()
    left_out = {name for name, weight in weights if not weight.requires_grad and ".lora_" not in name}
    stage_ranks = dist.get_process_group_ranks(meshes.pipeline.get_group()) if meshes.pipeline else [dist.get_rank()]
    state = {}
    for name, x in module.state_dict().items():
        if name not in left_out:
            whole = _gathered(x.to(meshes.device))
            if stage_ranks[0] == 0:
                state[name] = whole.to("cpu", copy=True)
    for sender in stage_ranks[1:] if stage_ranks[0] == 0 else ():
        if dist.get_rank() == sender:
            dist.send_object_list([{name: (x.shape, x.dtype) for name, x in state.items()}], 0)
            for name in list(state):
                dist.send(state.pop(name).to(meshes.device).contiguous(), 0)
        elif dist.get_rank() == 0:
            listed: list[Any] = [None]
            dist.recv_object_list(listed, sender)
            for name, (shape, dtype) in listed[0].items():
                dist.recv(x := torch.empty(shape, dtype=dtype, device=meshes.device), sender)
                state[name] = x.cpu()
    return state


def _gathered(x: torch.Tensor) -> torch.Tensor:
    log = logging.getLogger("torch.distributed.tensor._redistribute")
    was_disabled, log.disabled = log.disabled, True  # it warns of each weight that takes two collectives
    try:
        return x.full_tensor() if isinstance(x, DTensor) else x
    finally:
        log.disabled = was_disabled


def write_pretrained(skeleton: Any, state: dict[str, torch.Tensor], folder: Path, ties: list[list[str]]) -> None:
    """`skeleton` is the module as it was before it was sharded."""
    folder.mkdir(parents=True, exist_ok=True)
    if not hasattr(skeleton, "save_pretrained"):
        from safetensors.torch import save_file

        save_file({name: x.contiguous() for name, x in state.items()}, folder / "model.safetensors")
        return
    for first, *others in ties:
        state |= {name: state[first] for name in others if first in state}
    skeleton.save_pretrained(str(folder), state_dict=state)
