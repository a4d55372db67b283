"""A micro-batch's loss: the module's own, or the plan's for a module that has none."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate
from torch.utils._pytree import tree_leaves

from cluster_specs.inputs.errors import InputError
from planner.native.batches import next_tokens
from planner.native.model import takes_argument
from planner.native.patching import Forward, replaced
from planner.native.regions import from_piece
from planner.plans.plan import Plan
from planner.program.chunked_loss import CHUNKS
from planner.runtime.kernels.plain import IGNORED
from planner.trainers.native_modules import Cut

_PLANNED: dict[str, Callable[[torch.Tensor, Any], torch.Tensor]] = {
    "cross_entropy": lambda y, labels: F.cross_entropy(y.flatten(0, -2), labels.flatten()),
    "soft_cross_entropy": lambda y, labels: F.cross_entropy(y.flatten(0, -2), labels.flatten(0, -2)),
    "mse": F.mse_loss,
    "mse_sum": partial(F.mse_loss, reduction="sum"),
    "identity": lambda y, _: y.mean(),
}


def loss_runner(root: nn.Module, plan: Plan, mesh: DeviceMesh | None) -> Forward:
    """Return the function of a module's `forward` and its arguments that gives the loss."""
    if (kernel := plan.job.value("loss_kernel")) != "plain":
        return _LossInChunks(root, plan, mesh, chunked=kernel == "chunked")
    takes_labels = takes_argument(root, "labels")
    return partial(_plain_loss, plan.graph.loss_name, plan.graph.label is not None, takes_labels)


def _plain_loss(
    name: str, needs_labels: bool, takes_labels: bool, forward: Forward, /, *args: Any, **kwargs: Any
) -> Any:
    labels = kwargs.get("labels") if takes_labels else kwargs.pop("labels", None)
    output = forward(*args, **kwargs)
    own = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    tensors = [x for x in tree_leaves(output) if isinstance(x, torch.Tensor)]
    if own is None and (takes_labels or labels is None):
        own = next((x for x in tensors if x.ndim == 0), None)
    if own is not None:
        return own
    if labels is None and needs_labels:
        raise InputError(f"the module returned no loss, and the batch has no labels for the plan's {name}.")
    return _PLANNED[name](tensors[0].float(), labels)


class _LossInChunks:
    """Takes a decoder's loss a few tokens at a time. If it is `chunked`, it computes the logits in that way too."""

    def __init__(self, root: Any, plan: Plan, mesh: DeviceMesh | None, chunked: bool) -> None:
        self._head = root.get_output_embeddings()
        self._root, self._mesh, self._chunked, self._own_loss = root, mesh, chunked, root.loss_function
        spec = plan.graph.origin["decoder"]
        self._gain, self._cap, self._is_checked = spec.get("logit_gain", 1), spec.get("logit_softcap"), False

    def __call__(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if "labels" not in kwargs:
            raise InputError("the batch has no labels.")
        targets = next_tokens(kwargs)
        if not self._chunked:
            with replaced(vars(self._root), "_loss_function", partial(self._of_logits, targets)):
                return forward(*args, **kwargs).loss
        found: list[torch.Tensor] = []
        with replaced(vars(self._head), "forward", partial(self._instead_of_head, targets, found)):
            logits = forward(*args, **kwargs | {"labels": None}).logits
        loss, probe = found
        if not self._is_checked and not torch.allclose(
            logits.float(), self._scaled_and_capped(probe).float(), rtol=0.02
        ):
            raise InputError("the module scales or caps its logits unlike the plan. Plan with --loss-kernel plain.")
        self._is_checked = True
        return loss

    def _of_logits(self, targets: torch.Tensor, logits: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        piece = logits.to_local() if isinstance(logits, DTensor) else logits
        return self._summed(lambda x: x, targets, logits.shape[-1], piece)

    def _instead_of_head(self, targets: torch.Tensor, found: list[torch.Tensor], x: torch.Tensor) -> torch.Tensor:
        """Find the loss, and return a few made-up logits, to see what the module would have done with them."""
        weights = [weight for weight in (self._head.weight, self._head.bias) if weight is not None]
        classes = len(weights[0])
        if isinstance(x, DTensor):
            x = x.redistribute(placements=[Replicate()]).to_local(grad_placements=[Partial()])
            weights = [weight.to_local() for weight in weights]
        found.append(
            self._summed(lambda *given: self._scaled_and_capped(F.linear(*given)), targets, classes, x, *weights)
        )
        found.append(x.new_tensor([[[-3.0, 0.5, 40.0]]]))
        return found[-1].clone()

    def _scaled_and_capped(self, logits: torch.Tensor) -> torch.Tensor:
        logits = logits if self._gain == 1 else logits * self._gain
        return torch.tanh(logits / self._cap) * self._cap if self._cap else logits

    def _summed(self, logits_of: Forward, targets: torch.Tensor, classes: int, *operands: torch.Tensor) -> torch.Tensor:
        count = (targets != IGNORED).sum()

        def term(tokens: slice, *given: torch.Tensor) -> torch.Tensor:
            logits, labels = logits_of(*given).contiguous(), targets[:, tokens].contiguous()
            if self._mesh:
                logits = from_piece(logits, self._mesh, Cut(-1), classes)
            loss = self._own_loss(logits, labels, vocab_size=classes, num_items_in_batch=count, shift_labels=labels)
            return loss.to_local() if isinstance(loss, DTensor) else loss

        total = _SumOverChunks.apply(term, torch.is_grad_enabled(), *operands)  # type: ignore[no-untyped-call]
        return cast(torch.Tensor, total)


class _SumOverChunks(torch.autograd.Function):
    """Differentiates each term at once, so that what it saved is freed before the next."""

    @staticmethod
    def forward(ctx: Any, term: Forward, differentiates: bool, x: torch.Tensor, *weights: torch.Tensor) -> torch.Tensor:
        needed = [differentiates and need for need in ctx.needs_input_grad[2:]]
        ctx.gradients = [torch.zeros_like(each) if need else None for each, need in zip((x, *weights), needed)]
        total, length = x.new_zeros((), dtype=torch.float32), -(-x.shape[1] // CHUNKS)
        for tokens in (slice(start, start + length) for start in range(0, x.shape[1], length)):
            given = [each.detach().requires_grad_(need) for each, need in zip((x[:, tokens], *weights), needed)]
            with torch.set_grad_enabled(any(needed)):
                loss = term(tokens, *given)
            if any(needed):
                # Backward adds into `grad`, so the weights' gradients need no second buffer.
                for weight, gradient in zip(given[1:], ctx.gradients[1:]):
                    weight.grad = gradient
                loss.backward()
                if needed[0]:
                    ctx.gradients[0][:, tokens] = given[0].grad
            total += loss.detach()
        return total

    @staticmethod
    def backward(ctx: Any, scale: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, None, *(None if gradient is None else gradient * scale for gradient in ctx.gradients)
