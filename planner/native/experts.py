"""Mixtures of experts: transformers' expert parallelism, and a balancing loss that is the whole batch's."""

import sys
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor

from cluster_specs.inputs.errors import InputError
from planner.native.meshes import Meshes
from planner.native.patching import Forward, wrap_forward
from planner.native.regions import placement_of
from planner.trainers.native_modules import Cut


def distribute_experts(experts: Any, cuts: dict[str, Cut | None], meshes: Meshes) -> None:
    """Keep this rank's experts, and send the tokens to theirs. `cuts` says how etp cuts each weight."""
    from transformers.distributed.expert_parallel import EpDispatchExpertsParallel

    mesh = meshes.experts
    assert mesh and meshes.single
    for name, weight in list(experts.named_parameters()):
        placements = [Shard(0), placement_of(cuts[name])][: mesh.ndim]
        piece = distribute_tensor(weight.detach(), mesh, placements, src_data_rank=None)
        setattr(experts, name, nn.Parameter(piece, weight.requires_grad))
    experts.num_experts //= mesh.size(0)
    style: Any = EpDispatchExpertsParallel()
    style.install_forward(experts, mesh["ep"], tp_mesh=meshes.single, ep_implementation="all_to_all")
    if meshes.tensor and mesh.ndim == 1:
        wrap_forward(experts, partial(_own_tokens, meshes.tensor.get_local_rank(), meshes.tp))


def _own_tokens(rank: int, ranks: int, forward: Forward, x: torch.Tensor, *routing: torch.Tensor) -> torch.Tensor:
    """Ranks that have the same tokens each send a part of them. Their results are added up later."""
    start, stop = (len(x) * at // ranks for at in (rank, rank + 1))
    return F.pad(forward(*(each[start:stop] for each in (x, *routing))), (0, 0, start, len(x) - stop))


def router_classes(root: nn.Module) -> dict[type, int]:
    """Find the kinds of module whose logits transformers records, and where those are among their results."""
    found: dict[type, int] = {}
    for part in root.modules():
        recorders = (getattr(type(part), "_can_record_outputs", None) or {}).get("router_logits", [])
        for recorder in recorders if isinstance(recorders, list) else [recorders]:
            if isinstance(kind := getattr(recorder, "target_class", recorder), type):
                found[kind] = getattr(recorder, "index", 1)
    return found


def scale_router_gradient(router: nn.Module, index: int, factor: float) -> None:
    """Under tp, the router's gradients are added over the ranks, but each has all of the balancing loss's."""

    def scaled(_: nn.Module, __: Any, results: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        logits = _WithGradient.apply(results[index], factor, None)  # type: ignore[no-untyped-call]
        return (*results[:index], logits, *results[index + 1 :])

    router.register_forward_hook(scaled, prepend=True)


class _WithGradient(torch.autograd.Function):
    """Passes a tensor on. Its gradient is scaled, and a `loss` is differentiated along with it."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, factor: float, loss: torch.Tensor | None) -> torch.Tensor:
        ctx.factor, ctx.one = factor, None if loss is None else torch.ones_like(loss)
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, torch.Tensor | None]:
        return gradient * ctx.factor, None, ctx.one


def with_auxiliary_loss(x: torch.Tensor, loss: torch.Tensor) -> torch.Tensor:
    """Make a stage's own term of the loss part of the backward pass that starts from its result."""
    carrier: torch.Tensor = _WithGradient.apply(x, 1.0, loss)  # type: ignore[no-untyped-call]
    return carrier


class BalancingLoss:
    """transformers' loss is the product of each expert's share of the tokens and its mean probability.

    So it is not the mean of the micro-batches' losses. But once the shares are known, it is a sum over tokens.
    """

    def __init__(self, root: Any, meshes: Meshes) -> None:
        self._weight, self._chosen = root.router_aux_loss_coef, root.num_experts_per_tok
        self._experts, self._meshes, self._model = root.num_experts, meshes, type(root).forward.__module__
        self._logits: list[torch.Tensor] | None = None
        self.reset()
        routers = router_classes(root)
        for part in root.modules():
            if type(part) in routers:
                part.register_forward_hook(partial(self._record, routers[type(part)]))

    def reset(self) -> None:
        self._counts = torch.zeros(self._experts + 1, device=self._meshes.device)  # the last is of all tokens
        self._is_counted = False

    def check_formula(self) -> None:
        """Refuse a model whose own function is not the one that is taken apart here."""
        logits = torch.linspace(0, 50, 7 * self._experts, device=self._meshes.device).sin().view(7, -1)
        own = getattr(sys.modules[self._model], "load_balancing_loss_func", None)
        counts, probabilities = self._sums(logits, torch.ones(7, device=logits.device))
        ours = self._experts * (counts @ probabilities) / 7**2
        if not own or not torch.isclose(own((logits,), self._experts, self._chosen), ours, rtol=1e-4):
            raise InputError(
                "this model's balancing loss cannot be split over ranks. Set output_router_logits=False, or call "
                "sharded.module(**batch), which takes it for each replica."
            )

    def start_recording(self) -> None:
        self._logits = []

    def finish_counting(self) -> None:
        dist.all_reduce(self._counts)
        self._counts /= self._meshes.tp
        self._is_counted = True

    def term(self, real: torch.Tensor, is_only_pass: bool) -> torch.Tensor:
        """Return the loss of the routers that have run since `start_recording`. `real` is 0 for padding."""
        recorded, self._logits = self._logits or [], None
        real, probabilities = real.flatten().float(), torch.zeros_like(self._counts[:-1])
        for logits in recorded:
            counts, more = self._sums(logits, real)
            probabilities = probabilities + more
            if not self._is_counted:
                self._counts += torch.cat([counts, real.sum()[None]])
        if is_only_pass:
            self.finish_counting()
        shares = self._counts[:-1] / self._counts[-1].clamp(min=1) ** 2
        loss: torch.Tensor = self._weight * self._experts * (shares @ probabilities)
        return loss

    def _sums(self, logits: torch.Tensor, real: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        probabilities = logits.flatten(0, -2).softmax(-1)
        chosen = probabilities.topk(self._chosen).indices.flatten()
        counts = real.new_zeros(self._experts).scatter_add_(0, chosen, real.repeat_interleave(self._chosen))
        return counts, real @ probabilities.float()

    def _record(self, index: int, _: nn.Module, __: Any, results: Any) -> None:
        if self._logits is not None:
            self._logits.append(results[index] if isinstance(results, tuple) else results)
