"""A trial run: training from the plan alone, on seeded weights and synthetic data."""

import resource
import sys
import time
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from planner.executor.data import random_batch
from planner.executor.optimizers import SGD, AdamW, Optimizer
from planner.graph.ir import Array
from planner.plans.plan import Plan
from planner.pricing.estimates import GIB
from planner.runtime.module import ParallelModule
from planner.runtime.parameters import local_of, seeded_weight
from planner.validation.comparison import TOLERANCE, Difference, differences_between, reference_trainer
from planner.validation.validator import OPTIMIZERS

_TIMED_LR, _TIMED_MAX_NORM = 3e-4, 1.0


@dataclass(frozen=True)
class Trial:
    """`step_time_s` is the median over all steps but the first, each as long as on its slowest rank.

    `memory_gib` is the largest rank's peak: of live tensors on a GPU, and of the whole process on a CPU.
    """

    world_size: int
    device: str
    losses: list[float]
    step_time_s: float
    memory_gib: float
    worst: Difference | None = None

    @property
    def on_gpus(self) -> bool:
        return self.device != "cpu"

    @property
    def passed(self) -> bool | None:
        return self.worst and self.worst.error <= TOLERANCE


def run_trial(path: str, steps: int, check: bool) -> Trial | None:
    """Every rank calls this, and the first returns the result."""
    plan = Plan.load(path)
    trial = _timed(plan, steps)
    trial = replace(trial, worst=worst_difference(plan, steps)) if check else trial
    return trial if dist.get_rank() == 0 else None


def torch_optimizer(model: ParallelModule, settings: Optimizer, fused: bool = False) -> torch.optim.Optimizer:
    groups = [{"params": [weight for weight in model.parameters() if weight.requires_grad]}]  # a stage may have none
    options = {name: value for name, value in vars(settings).items() if name != "max_grad_norm"}
    if isinstance(settings, SGD):
        return torch.optim.SGD(groups, **options)
    return (torch.optim.AdamW if isinstance(settings, AdamW) else torch.optim.Adam)(groups, **options, fused=fused)


def synthetic_batch(plan: Plan, seed: int) -> tuple[list[torch.Tensor], torch.Tensor | None]:
    graph = plan.graph
    batch = random_batch(graph, plan.job.sizes(graph, plan.job.global_batch), seed)
    return [torch.tensor(batch[x]) for x in graph.inputs], torch.tensor(batch[graph.label]) if graph.label else None


def _step(model: ParallelModule, optimizer: torch.optim.Optimizer, batch: Any, max_norm: float | None) -> float:
    loss = model.forward_backward(*batch)
    if max_norm:
        model.clip_grad_norm_(max_norm)
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def _timed(plan: Plan, steps: int) -> Trial:
    """Every step takes the same batch, so the loss should fall."""
    model, batch = ParallelModule(plan, {}), synthetic_batch(plan, seed=0)
    settings = replace(OPTIMIZERS[plan.job.optimizer], lr=_TIMED_LR)
    optimizer = torch_optimizer(model, settings, fused="fuse_optimizer" in plan.program.passes)
    device, losses, times_s = model._stage.rank.device, [], []
    for _ in range(steps):
        started_s = time.perf_counter()
        losses.append(_step(model, optimizer, batch, _TIMED_MAX_NORM))
        times_s.append(time.perf_counter() - started_s)  # reading the loss has waited for the GPU
    figures = torch.tensor([_peak_nbytes(device), *times_s], dtype=torch.float64, device=device)
    dist.all_reduce(figures, dist.ReduceOp.MAX)
    nbytes, *times_s = figures.tolist()
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
    return Trial(dist.get_world_size(), name, losses, median(times_s[1:] or times_s), nbytes / GIB)


def _peak_nbytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def worst_difference(plan: Plan, steps: int) -> Difference | None:
    """Train in float64 without dropout. The first rank compares the losses, and every rank's weights, with numpy's."""
    settings, model = OPTIMIZERS[plan.job.optimizer], ParallelModule(plan, {}, float64=True).eval()
    optimizer = torch_optimizer(model, settings)
    losses = [_step(model, optimizer, synthetic_batch(plan, step), settings.max_grad_norm) for step in range(steps)]
    held = [
        (name, start, local_of(model.get_parameter(name))[window].cpu().numpy())
        for name, storage in model._storages.items()
        for start, window in storage.boxes()
    ]
    gathered: list[Any] | None = [None] * dist.get_world_size() if dist.get_rank() == 0 else None
    dist.gather_object(held, gathered)
    if gathered is None:
        return None
    expected_losses, expected = _trained_alone(plan, steps)
    differences = [
        *differences_between("the", {"loss": [np.array(losses)]}, {"loss": np.array(expected_losses)}),
        *differences_between("the weight", _farthest([box for boxes in gathered for box in boxes], expected), expected),
    ]
    return max(differences, key=lambda difference: difference.error)


def _trained_alone(plan: Plan, steps: int) -> tuple[list[float], dict[str, Array]]:
    graph, sizes, cpu = plan.graph, plan.job.sizes(plan.graph, plan.job.global_batch), torch.device("cpu")
    weights = {
        name: seeded_weight(tensor, sizes, name, 0, cpu).reshape(tensor.shape(sizes)).numpy()
        for tensor in graph.parameters
        for name in graph.names_of(tensor)
    }
    weights = {name: weight.astype(np.float64) for name, weight in weights.items()}
    reference, losses = reference_trainer(plan.program, OPTIMIZERS[plan.job.optimizer], dropout=False), []
    for step in range(steps):
        loss, _, weights = reference.step(weights, random_batch(graph, sizes, step))
        losses.append(loss)
    return losses, weights


def _farthest(boxes: list[tuple[str, tuple[int, ...], Array]], expected: dict[str, Array]) -> dict[str, list[Array]]:
    """Make each weight whole, from whichever copy of an element is farthest off. What no rank holds is NaN."""
    wholes = {name: np.full_like(weight, np.nan) for name, weight in expected.items()}
    for name, start, block in boxes:
        window: Any = (*(slice(first, first + size) for first, size in zip(start, block.shape)), ...)
        so_far, right = wholes[name][window], expected[name][window]
        block = np.where(np.isnan(block), np.inf, block)
        wholes[name][window] = np.where(abs(so_far - right) > abs(block - right), so_far, block)
    return {name: [whole] for name, whole in wholes.items()}
