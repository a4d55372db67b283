"""From one replica's share of a batch to its micro-batches, each with its weight in the loss of the whole."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F

from cluster_specs.inputs.errors import InputError
from planner.native.meshes import Meshes
from planner.plans.plan import Plan
from planner.runtime.kernels.plain import IGNORED
from planner.trainers.native_limits import scheduled_micro_batches


class MicroBatch(NamedTuple):
    """`weight` is its share of the batch's counted labels. A dummy only keeps this rank in step with the others."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    weight: float = 0.0
    is_dummy: bool = False

    @property
    def first(self) -> torch.Tensor:
        """The input whose first dimension is the batch."""
        given = (self.kwargs.get("input_ids"), *self.args, *self.kwargs.values())
        return next(x for x in given if isinstance(x, torch.Tensor) and x.ndim)

    def mapped(self, change: Callable[..., torch.Tensor]) -> "MicroBatch":
        def changed(x: Any) -> Any:
            return change(x) if isinstance(x, torch.Tensor) else x

        return self._replace(
            args=tuple(map(changed, self.args)), kwargs={k: changed(x) for k, x in self.kwargs.items()}
        )


def read_batch(batch: Any, has_labels: bool) -> MicroBatch:
    """Take a dict of the module's arguments and `labels`, or a tuple of its arguments that ends with the labels."""
    if isinstance(batch, Mapping):
        whole = MicroBatch((), {key: x for key, x in batch.items() if x is not None})
    elif isinstance(batch, Sequence) and len(batch) > (1 if has_labels else 0) and not isinstance(batch, str):
        whole = MicroBatch(tuple(batch[:-1]), {"labels": batch[-1]}) if has_labels else MicroBatch(tuple(batch), {})
    else:
        raise InputError(f"a batch is a dict of tensors, or a tuple of inputs and labels, not {type(batch).__name__}.")
    if not any(isinstance(x, torch.Tensor) and x.ndim for x in (*whole.args, *whole.kwargs.values())):
        raise InputError('the batch holds no tensors. Have the tokenizer or collator use return_tensors="pt".')
    return whole


def next_tokens(kwargs: Mapping[str, Any]) -> torch.Tensor:
    """Return the label that each token of a causal model is to predict."""
    if (shifted := kwargs.get("shift_labels")) is not None:
        return shifted  # type: ignore[no-any-return]
    return F.pad(kwargs["labels"], (0, 1), value=IGNORED)[..., 1:]


class MicroBatcher:
    """Cuts batches into micro-batches. `shifts` says that the module predicts each label from the tokens before it."""

    def __init__(self, plan: Plan, meshes: Meshes, shifts: bool) -> None:
        self._plan, self._meshes, self._shifts = plan, meshes, shifts
        self._size, self._loss_is_sum = plan.micro_batch, plan.graph.loss_name == "mse_sum"

    def split(self, whole: MicroBatch) -> list[MicroBatch]:
        """Give all ranks the same number of micro-batches, by adding dummies where a replica has fewer rows."""
        rows, counts = len(whole.first), self._label_counts(whole)
        total, most_rows = self._totals(sum(counts), rows, _checksum(whole))
        number = scheduled_micro_batches(self._plan, max(1, -(-most_rows // self._size)))
        micro_batches = []
        for start in range(0, number * self._size, self._size):
            own = slice(start, start + self._size)
            if start >= rows:
                part = whole.mapped(lambda x: _first_row(x) if x.shape[:1] == (rows,) else x)._replace(is_dummy=True)
            else:
                part = whole.mapped(lambda x, own=own: x[own] if x.shape[:1] == (rows,) else x)
            count = sum(counts[own])
            if count:
                micro_batches.append(part._replace(weight=1.0 if self._loss_is_sum else count / total))
            else:
                micro_batches.append(_with_any_labels(part))
        return micro_batches

    def _label_counts(self, whole: MicroBatch) -> list[int]:
        labels, rows = whole.kwargs.get("labels"), len(whole.first)
        if not isinstance(labels, torch.Tensor) or labels.is_floating_point() or not rows:
            return [1] * rows
        if labels.shape[:1] != (rows,):
            raise InputError(f"labels has the shape {tuple(labels.shape)}, but the batch has {rows} samples.")
        counted = (next_tokens(whole.kwargs) if self._shifts else labels) != IGNORED
        return counted.reshape(rows, -1).sum(1).tolist()

    def _totals(self, count: int, rows: int, checksum: int) -> tuple[int, int]:
        """Return the labels of all replicas, and the rows of the fullest. Ranks of one replica must agree."""
        own = torch.tensor([self._meshes.data_rank, count, rows, checksum], device=self._meshes.device)
        everyone = own.repeat(dist.get_world_size())
        dist.all_gather_single(everyone, own)
        shares = {tuple(row) for row in everyone.view(-1, len(own)).tolist()}
        if len(shares) > len({replica for replica, *_ in shares}):
            raise InputError(
                "ranks of one replica were given different batches. Split the data by sharded.data_rank and "
                "sharded.data_ranks, and seed whatever is random in it by data_rank."
            )
        return sum(count for _, count, _, _ in shares), max(rows for _, _, rows, _ in shares)


def _checksum(whole: MicroBatch) -> int:
    given = [whole.first, whole.kwargs.get("labels")]
    sums = [(tuple(x.shape), x.sum().item()) for x in given if isinstance(x, torch.Tensor)]
    return zlib.crc32(repr(sums).encode())


def _first_row(x: torch.Tensor) -> torch.Tensor:
    return x[:1] if len(x) else x.new_ones(1, *x.shape[1:])


def _with_any_labels(part: MicroBatch) -> MicroBatch:
    """Make up labels for a micro-batch whose weight is zero, since a mean over none would be NaN."""
    labels = {key: torch.zeros_like(x) for key, x in part.kwargs.items() if key in ("labels", "shift_labels")}
    return part._replace(kwargs=part.kwargs | labels)
