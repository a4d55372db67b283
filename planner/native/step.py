"""One batch through the sharded module, in micro-batches, with or without a pipeline."""

from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import loss_parallel

from cluster_specs.inputs.errors import InputError, warn
from planner.native.batches import MicroBatch, MicroBatcher, read_batch
from planner.native.context_parallel import ContextParallel
from planner.native.data_parallel import DataParallel
from planner.native.experts import BalancingLoss, router_classes, with_auxiliary_loss
from planner.native.losses import loss_runner
from planner.native.meshes import Meshes
from planner.native.model import is_from_transformers, takes_argument
from planner.native.patching import Forward, wrap_forward
from planner.native.pipeline import Pipeline
from planner.native.stages import EndOfChunk, Stage
from planner.plans.plan import Plan
from planner.trainers.native_modules import is_decoder


class StepRunner:
    """Runs a batch's micro-batches, and takes each loss inside the module's call, where FSDP sees it.

    It must be made before the module is sharded.
    """

    def __init__(self, root: nn.Module, plan: Plan, meshes: Meshes, data: DataParallel, stage: Stage | None) -> None:
        self._root, self._meshes, self._data, self._stage = root, meshes, data, stage
        self._has_labels, self._loss = plan.graph.label is not None, loss_runner(root, plan, meshes.tensor)
        self._batcher = MicroBatcher(plan, meshes, _predicts_next_tokens(root))
        self._cuts_logits = meshes.tensor is not None and is_decoder(plan.graph)
        self._has_cache = takes_argument(root, "use_cache")
        self._recomputes = any(chunk.recompute == "full" for chunk in plan.chunks)
        style = plan.chunks[0].sharding.context_style
        self._context = ContextParallel(root, meshes.context, style) if meshes.context else None
        self._pipeline = Pipeline(root, plan, meshes, stage, self._forward, self._before_backward) if stage else None
        balances = hasattr(root, "router_aux_loss_coef") and hasattr(root, "num_experts") and router_classes(root)
        self._balancing = BalancingLoss(root, meshes) if balances else None
        self._adds_balancing_loss = self._has_checked_balancing = self._has_frozen_chunk = False
        self._micro_batches: Sequence[MicroBatch] = ()
        self._current: MicroBatch | None = None
        self._chunk: tuple[int, torch.Tensor | None] | None = None  # while the module is called from here
        self._total = torch.zeros(())
        wrap_forward(root, self._within_call)

    def is_dummy(self) -> bool:
        return bool(self._current and self._current.is_dummy)

    def after_call(self) -> None:
        """Free the weights after a user's call that no backward pass follows, or they would hide the sharded ones."""
        if not (self._chunk or torch.is_grad_enabled()):
            self._data.free_weights()

    @torch.inference_mode(False)  # FSDP keeps the buffers that it makes, and a later step could not train with them
    def run(self, batch: Any, differentiates: bool) -> torch.Tensor:
        whole = self._with_options(read_batch(batch, self._has_labels))
        micro_batches = self._batcher.split(whole)
        micro_batches = [each.mapped(lambda x: x.to(self._meshes.device, non_blocking=True)) for each in micro_batches]
        self._micro_batches = (
            [self._context.own_part(each) for each in micro_batches] if self._context else micro_batches
        )
        try:
            with ExitStack() as stack:
                stack.enter_context(self._context.attention() if self._context else nullcontext())
                stack.enter_context(loss_parallel() if self._cuts_logits else nullcontext())
                stack.enter_context(self._data.step(len(micro_batches)))
                self._count_routed_tokens()
                self._pass(differentiates)
        finally:
            self._micro_batches, self._current = (), None
        dist.all_reduce(self._total)
        return self._total / self._meshes.tp

    def _with_options(self, whole: MicroBatch) -> MicroBatch:
        kwargs = {key: x for key, x in whole.kwargs.items() if key != "num_items_in_batch"}
        if self._has_cache:
            kwargs["use_cache"] = False
        asked = getattr(getattr(self._root, "config", None), "output_router_logits", False)
        self._adds_balancing_loss = bool(self._balancing and kwargs.get("output_router_logits", asked))
        if self._adds_balancing_loss:
            kwargs["output_router_logits"] = False
        return whole._replace(kwargs=kwargs)

    @property
    def _is_one_pass(self) -> bool:
        return len(self._micro_batches) == 1 and not self._pipeline

    def _count_routed_tokens(self) -> None:
        if not (self._balancing and self._adds_balancing_loss):
            return
        if not self._has_checked_balancing:
            self._balancing.check_formula()
        self._balancing.reset()
        if not self._is_one_pass:
            if not self._has_checked_balancing:
                warn("the balancing loss needs the whole batch's routing, so each step has one more forward pass.")
            self._pass(differentiates=False)
            self._balancing.finish_counting()
        self._has_checked_balancing = True

    def _pass(self, differentiates: bool) -> None:
        self._total = torch.zeros((), device=self._meshes.device)
        with torch.set_grad_enabled(differentiates):
            if self._pipeline:
                self._pipeline.run(self._micro_batches, differentiates)
                # FSDP finishes a step at the end of the last backward pass, unless that is split or has nothing to do.
                if differentiates and (self._pipeline.splits_backward or self._has_frozen_chunk):
                    self._data.reduce_now()
                return
            for number in range(len(self._micro_batches)):
                loss = self._forward(0, number, None)
                if differentiates:
                    self._before_backward(0, number)
                    loss.backward()

    def _forward(self, chunk: int, number: int, received: torch.Tensor | None) -> torch.Tensor:
        self._current = current = self._micro_batches[number]
        self._chunk = chunk, received
        try:
            # FSDP casts the floats that it is given, and labels must keep their precision.
            result: torch.Tensor = self._root(
                *current.args, **{k: x for k, x in current.kwargs.items() if k != "labels"}
            )
        finally:
            self._chunk = None
        self._has_frozen_chunk |= torch.is_grad_enabled() and not result.requires_grad
        return result

    def _before_backward(self, chunk: int, number: int) -> None:
        self._current = self._micro_batches[number]
        if not (self._pipeline and self._pipeline.splits_backward):
            self._data.before_backward(chunk)

    def _within_call(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if not (self._chunk and self._current):
            return self._direct_call(forward, *args, **kwargs)
        (chunk, received), current, balancing = (
            self._chunk,
            self._current,
            self._balancing if self._adds_balancing_loss else None,
        )
        if "labels" in current.kwargs:
            kwargs["labels"] = current.kwargs["labels"]
        if balancing:
            balancing.start_recording()
        sent, loss = None, torch.zeros_like(self._total)
        try:
            with self._stage.only(chunk, received) if self._stage else nullcontext():
                loss = self._loss(forward, *args, **kwargs)
            loss = (loss.full_tensor() if isinstance(loss, DTensor) else loss).float() * current.weight
        except EndOfChunk as end:
            assert self._pipeline
            sent = self._pipeline.links[chunk + 1].sent(end.activation, current)
        if balancing:
            real = current.kwargs.get("attention_mask", torch.ones_like(current.first))
            loss = loss + balancing.term(torch.zeros_like(real) if current.is_dummy else real, self._is_one_pass)
        self._total += loss.detach()
        loss = loss * self._meshes.gradient_ranks  # FSDP takes the mean over them
        if sent is None:
            return loss
        return with_auxiliary_loss(sent, loss) if loss.requires_grad else sent

    def _direct_call(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if self._pipeline:
            raise InputError(
                "each rank has only a stage of this module, so it cannot be called. Use sharded.forward_backward or "
                "sharded.evaluate. To generate, load what sharded.save_pretrained writes."
            )
        trains = torch.is_grad_enabled() and (self._root.training or self._recomputes)
        if self._has_cache and trains and kwargs.get("use_cache") is None:
            kwargs["use_cache"] = False  # a layer that is recomputed would add to it twice
        return forward(*args, **kwargs)


def _predicts_next_tokens(root: Any) -> bool:
    """Tell whether the module's loss shifts the labels, so that the first of each sequence does not count."""
    models = [part for part in root.modules() if is_from_transformers(part)]
    is_causal = bool(models) and models[0].can_generate() and not models[0].config.is_encoder_decoder
    return is_causal and (models[0] is root or takes_argument(root, "labels"))
