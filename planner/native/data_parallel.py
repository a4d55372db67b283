"""Every ZeRO stage as settings of FSDP2. They differ in the mesh, and in when weights are freed and gradients sent."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard

from planner.native.meshes import Meshes
from planner.plans.plan import Plan
from planner.runtime.kernels.table import DTYPES

_TOLERATED_PADDING = 0.02


def compute_dtype(plan: Plan) -> torch.dtype:
    return DTYPES[plan.job.precision]


class _Group(NamedTuple):
    """Weights that are gathered together. The root's, which any chunk may read, have no `chunk`."""

    module: Any
    zero: int
    chunk: int | None


class DataParallel:
    def __init__(self, root: nn.Module, plan: Plan, meshes: Meshes) -> None:
        self._root: Any = root
        self._plan, self._meshes, self._groups = plan, meshes, list[_Group]()
        self._dtype, engine = compute_dtype(plan), plan.engine
        has_master_weights = "mixed_precision" in engine.passes
        self._stored_dtype = torch.float32 if has_master_weights else self._dtype
        self._reduce_dtype = torch.float32 if has_master_weights and engine.fp32_reduction else self._dtype
        self._accumulation_dtype = (
            torch.float32 if has_master_weights and engine.fp32_accumulation else self._reduce_dtype
        )
        if asked := plan.job.value("gradient_dtype"):
            self._reduce_dtype = self._accumulation_dtype = DTYPES[asked]
        self._chunks = len(plan.placement.chunks_of[meshes.stage])
        self._backwards_left = Counter[int | None]()
        self._offloads = "parameters" in plan.job.value("offload")

    def cast(self, module: nn.Module) -> None:
        """Keep weights that train in the optimizer's dtype, and frozen ones in the dtype that they compute in."""
        for weight in module.parameters():
            if weight.is_floating_point() and not isinstance(weight, DTensor):
                weight.data = weight.data.to(self._stored_dtype if weight.requires_grad else self._dtype).contiguous()

    def shard(self, module: nn.Module, zero: int, chunk: int | None, experts: bool = False, casts: bool = True) -> None:
        """With `casts`, the module's float arguments are cast to the dtype that it computes in."""
        mesh, is_root = self._meshes.fsdp(zero, experts), module is self._root
        zero = 3 if self._offloads else zero  # nothing stays on the device, however it is sharded
        dtype = self._accumulation_dtype if zero < 2 else self._reduce_dtype
        on_gpu, is_table = self._meshes.device.type == "cuda", type(module) is nn.Embedding
        fully_shard(
            module,
            mesh=mesh,
            reshard_after_forward=zero == 3 and not is_root,
            shard_placement_fn=partial(_least_padded, mesh.size(mesh.ndim - 1)),
            mp_policy=MixedPrecisionPolicy(self._dtype, dtype, cast_forward_inputs=casts),
            offload_policy=CPUOffloadPolicy(pin_memory=on_gpu) if self._offloads else OffloadPolicy(),
        )
        self._groups.append(group := _Group(module, zero, chunk))
        if is_table:
            group.module.set_unshard_in_backward(False)  # its gradient needs only the ids
        if experts:
            # An expert has the tokens of several ranks, so the mean over its own copies is too large.
            group.module.set_all_reduce_hook(lambda gradient: gradient.mul_(mesh.size() / self._meshes.gradient_ranks))

    @contextmanager
    def step(self, micro_batches: int) -> Iterator[None]:
        """Accumulate over micro-batches, each of which calls `before_backward`. Outside this, each pass reduces."""
        chunks = self._plan.placement.chunks_of[self._meshes.stage]
        self._backwards_left = Counter({None: micro_batches * len(chunks)} | dict.fromkeys(chunks, micro_batches))
        self.free_weights()  # a call of the module that no backward pass followed has left old weights gathered
        for group in self._groups:
            self._configure(group, is_last=False)
        try:
            yield
        except BaseException:
            if self._root._get_fsdp_state()._is_root:  # FSDP has no state to reset before its first call
                self._root.reset_iter_state()
            raise
        finally:
            for group in self._groups:
                self._configure(group, is_last=True)
            self.free_weights()

    def before_backward(self, chunk: int) -> None:
        self._backwards_left.subtract([chunk, None])
        for group in self._groups:
            if group.chunk in (chunk, None) and not self._backwards_left[group.chunk]:
                self._configure(group, is_last=True)

    def reduce_now(self) -> None:
        """Reduce the gradients that remain and wait for all reductions, as FSDP does after a last backward pass."""
        for group in self._groups:
            self._configure(group, is_last=True)
        self._root._get_fsdp_state()._root_post_backward_final_callback()

    def free_weights(self) -> None:
        for group in self._groups:
            group.module.reshard()

    def _configure(self, group: _Group, is_last: bool) -> None:
        module, engine = group.module, self._plan.engine
        stages = engine.zero_stages_of_passes.get("refetch_weights", (group.zero,))
        refetches = "refetch_weights" in engine.passes and group.zero in stages and not self._meshes.pipeline
        module.set_reshard_after_backward(is_last or group.zero == 3 or refetches, recurse=False)
        module.set_requires_gradient_sync(is_last or group.zero >= 2, recurse=False)
        # With several chunks, the root has gradients of other weights each time, which cannot be added up unsent.
        sends_each = self._offloads or (group.chunk is None and self._chunks > 1)
        module.set_requires_all_reduce(is_last or sends_each, recurse=False)
        if group.chunk is None:
            module.set_is_last_backward(is_last)
        for weights in module._get_fsdp_state()._fsdp_param_groups if is_last else ():
            # FSDP's policy has one dtype both for adding micro-batches up and for sending their sum.
            weights._reduce_dtype = self._reduce_dtype


def _least_padded(shards: int, weight: nn.Parameter) -> Shard:
    """Choose the dimension to shard. FSDP pads the first, which on 256 ranks would turn 8 experts into 256."""
    shape = weight.to_local().shape if isinstance(weight, DTensor) else weight.shape
    placements: Any = weight.placements if isinstance(weight, DTensor) else ()
    cut = {each.dim for each in placements if hasattr(each, "dim")}
    in_groups = {each.dim for each in placements if hasattr(each, "split_factor")}
    # Ranks may differ in the size of a cut dimension, and must all choose alike.
    rows = -(-weight.shape[0] // _pieces(weight, 0))
    if 0 not in in_groups and -rows % shards <= _TOLERATED_PADDING * rows:
        return Shard(0)
    return Shard(next((dim for dim in range(1, len(shape)) if dim not in cut and shape[dim] % shards == 0), 0))


def _pieces(weight: torch.Tensor, dim: int) -> int:
    return int(weight._spec.num_shards_map[dim]) if isinstance(weight, DTensor) else 1
