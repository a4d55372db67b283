"""The plan's schedule on `torch.distributed.pipelining`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed import pipelining
from torch.distributed.tensor import DTensor

from cluster_specs.inputs.errors import InputError
from planner.graph.ir import BATCH, SEQ
from planner.native.batches import MicroBatch
from planner.native.data_parallel import compute_dtype
from planner.native.meshes import Meshes
from planner.native.regions import as_dtensor, from_piece, own_indices, placement_of
from planner.native.stages import Stage
from planner.native.tensor_parallel import stream_of
from planner.plans.plan import Plan
from planner.runtime.ranks import connect
from planner.trainers.native_limits import splits_backward
from planner.trainers.native_modules import handed_over

# With one chunk on each rank, PyTorch's interleaved zero-bubble schedule is ZB-H1.
_SCHEDULES: dict[str, Any] = {
    "gpipe": pipelining.ScheduleGPipe,
    "1f1b": pipelining.Schedule1F1B,
    "interleaved": pipelining.ScheduleInterleaved1F1B,
    "zero-bubble": pipelining.ScheduleInterleavedZeroBubble,
}

RunChunk = Callable[[int, int, torch.Tensor | None], torch.Tensor]
"""Is called with a chunk, a micro-batch and what the chunk receives. It returns what that sends, or the loss."""


class Link:
    """The tensor that enters a chunk. Under tp, each rank sends its own piece."""

    def __init__(self, plan: Plan, chunk: int, meshes: Meshes, stage: Stage) -> None:
        tensor = handed_over(plan.graph, plan.chunks[chunk].start)
        assert tensor
        self._plan, self._chunk, self._stage, self._tensor = plan, chunk, stage, tensor
        self._mesh, self.dtype = meshes.tensor, compute_dtype(plan)
        self._cut = stream_of(plan.chunks[chunk].sharding, tensor).cut
        self._shapes: dict[tuple[torch.Size, ...], tuple[int, ...]] = {}

    def shape(self, micro_batch: MicroBatch) -> tuple[int, ...]:
        """Take the shape from the plan if only the batch and the sequence differ from it, or else from the module."""
        given, (planned, *others) = tuple(micro_batch.first.shape), self._plan.graph.inputs
        sizes = {**self._plan.sizes, **{dim[0]: n for dim, n in zip(planned.dims, given) if dim in ((BATCH,), (SEQ,))}}
        if planned.shape(sizes) == given and all(other.dims == planned.dims for other in others):
            return self._tensor.shape(sizes)
        inputs = micro_batch._replace(kwargs={key: x for key, x in micro_batch.kwargs.items() if key != "labels"})
        inputs = inputs.mapped(
            lambda x: torch.empty_like(x, device="meta", dtype=self.dtype if x.is_floating_point() else None)
        )
        key = tuple(x.shape for x in (*inputs.args, *inputs.kwargs.values()) if isinstance(x, torch.Tensor))
        if key not in self._shapes:
            self._shapes[key] = self._stage.input_shape(self._chunk, inputs.args, inputs.kwargs)
        return self._shapes[key]

    def piece_shape(self, micro_batch: MicroBatch) -> list[int]:
        shape = list(self.shape(micro_batch))
        if self._mesh and self._cut:
            shape[self._cut.dim] = len(own_indices(shape[self._cut.dim], self._mesh))
        return shape

    def sent(self, x: torch.Tensor, micro_batch: MicroBatch) -> torch.Tensor:
        if tuple(x.shape) != self.shape(micro_batch):
            raise InputError(
                f"a stage hands on a tensor of the shape {tuple(x.shape)}, and the plan has {self.shape(micro_batch)}. "
                "Plan for this module, with inputs like these."
            )
        if self._mesh:
            x = as_dtensor(x, self._mesh).redistribute(placements=[placement_of(self._cut)]).to_local()
        return x.to(self.dtype).clone(memory_format=torch.contiguous_format)  # a split backward pass takes no view

    def received(self, piece: torch.Tensor, micro_batch: MicroBatch) -> torch.Tensor | DTensor:
        if self._mesh and self._cut:
            return from_piece(piece, self._mesh, self._cut, self.shape(micro_batch)[self._cut.dim])
        return as_dtensor(piece, self._mesh) if self._mesh else piece


class Pipeline:
    def __init__(
        self,
        root: nn.Module,
        plan: Plan,
        meshes: Meshes,
        stage: Stage,
        run: RunChunk,
        before_backward: Callable[[int, int], None],
    ) -> None:
        self.root, self.run_chunk, self.before_backward = root, run, before_backward
        self._plan, self._meshes = plan, meshes
        assert meshes.pipeline
        connect(meshes.pipeline.get_group(), meshes.device)  # PyTorch does not, for stages whose shapes are declared
        self.links = {chunk: Link(plan, chunk, meshes, stage) for chunk in range(1, len(plan.chunks))}
        self.splits_backward = splits_backward(plan)
        self.micro_batches: Sequence[MicroBatch] = ()
        self._schedules: dict[tuple[int, bool], Any] = {}

    def run(self, micro_batches: Sequence[MicroBatch], differentiates: bool) -> None:
        key = len(micro_batches), differentiates
        if key not in self._schedules:
            self._schedules[key] = self._schedule(*key)
        # The schedule is given only their numbers, since the micro-batches may differ in size.
        self.micro_batches, numbers = micro_batches, torch.arange(len(micro_batches), device="cpu")
        try:
            step = self._schedules[key].step if differentiates else self._schedules[key].eval
            step(target=numbers, number=numbers, return_outputs=False)
        except RuntimeError as error:
            raise error.__cause__ if isinstance(error.__cause__, InputError) else error from None
        finally:
            self.micro_batches = ()

    def _schedule(self, micro_batches: int, differentiates: bool) -> Any:
        plan, name = self._plan, self._plan.schedule
        if name == "zero-bubble" and not (self.splits_backward and differentiates):
            name = "1f1b"
        if name == "1f1b" and (micro_batches < plan.degree("pp") or not differentiates):
            name = "gpipe"  # the order is then the same, and PyTorch's 1F1B needs a micro-batch for each stage
        stages = [_Stage(self, chunk, self._meshes) for chunk in plan.placement.chunks_of[self._meshes.stage]]
        takes_several = issubclass(_SCHEDULES[name], pipelining.schedules.PipelineScheduleMulti)
        return _SCHEDULES[name](stages if takes_several else stages[0], micro_batches, _own_result, scale_grads=False)


def _own_result(loss: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
    return loss


class _Chunk(nn.Module):
    def __init__(self, pipeline: Pipeline, chunk: int) -> None:
        super().__init__()
        self.root, self._pipeline, self._chunk = pipeline.root, pipeline, chunk

    def forward(self, piece: torch.Tensor | None = None, *, number: torch.Tensor) -> torch.Tensor:
        pipeline, chunk, micro_batch = self._pipeline, self._chunk, self._pipeline.micro_batches[int(number)]
        received = None if piece is None else pipeline.links[chunk].received(piece, micro_batch)
        return pipeline.run_chunk(chunk, int(number), received)


class _Stage(pipelining.PipelineStage):
    """PyTorch's stage fixes its shapes at its first step, and keeps a buffer for every micro-batch.

    This one is declared with tensors of one element, and has each buffer only while its micro-batch needs it.
    Its module is no FSDP module, so PyTorch leaves the ZeRO stage as the plan has it.
    """

    def __init__(self, pipeline: Pipeline, chunk: int, meshes: Meshes) -> None:
        assert meshes.pipeline
        self._pipeline, links = pipeline, pipeline.links
        token = torch.zeros(1, dtype=links[1].dtype, device=meshes.device, requires_grad=True)
        taken, group = (token,) if chunk else (), meshes.pipeline.get_group()
        super().__init__(_Chunk(pipeline, chunk), chunk, len(links) + 1, meshes.device, taken, token, group=group)

    def get_fwd_recv_ops(self, fwd_chunk_id: int) -> Any:
        if not self.is_first:
            self.args_recv_info[fwd_chunk_id][0].buffer = self._buffer(self.stage_index, fwd_chunk_id)
        return super().get_fwd_recv_ops(fwd_chunk_id)

    def get_bwd_recv_ops(self, bwd_chunk_id: int) -> Any:
        if self.has_backward and not self.is_last:
            self.grad_recv_info[bwd_chunk_id][0].buffer = self._buffer(self.stage_index + 1, bwd_chunk_id)
        return super().get_bwd_recv_ops(bwd_chunk_id)

    def forward_one_chunk(self, fwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        result = super().forward_one_chunk(fwd_chunk_id, *args, **kwargs)
        for info in self.args_recv_info[fwd_chunk_id]:
            info.buffer = None
        return result

    def backward_one_chunk(self, bwd_chunk_id: int, *args: Any, **kwargs: Any) -> None:
        if self.has_backward:
            self._pipeline.before_backward(self.stage_index, bwd_chunk_id)
        super().backward_one_chunk(bwd_chunk_id, *args, **kwargs)
        for info in self.grad_recv_info.get(bwd_chunk_id, ()):
            info.buffer = None

    def _post_metadata_inference_cleanup(self) -> None:
        """Nothing was run to infer shapes, and PyTorch's cleanup would drop the gradients of earlier batches."""

    def _buffer(self, chunk: int, number: int) -> torch.Tensor:
        link = self._pipeline.links[chunk]
        return torch.empty(link.piece_shape(self._pipeline.micro_batches[number]), dtype=link.dtype, device=self.device)
