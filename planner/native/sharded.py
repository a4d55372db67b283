"""What `apply_plan` returns."""

from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from cluster_specs.inputs.errors import InputError
from cluster_specs.inputs.files import PathLike
from planner.native.meshes import Meshes
from planner.native.model import unwrapped
from planner.native.saving import checkpoint_entry, whole_state, write_pretrained
from planner.native.step import StepRunner
from planner.runtime.checkpoints import complete_state
from planner.runtime.parameters import local_of


class Tie(NamedTuple):
    """A weight of which several stages hold a copy, with their group."""

    weight: nn.Parameter
    group: dist.ProcessGroup


class ShardedModel:
    """`module` is the user's own, with this rank's pieces of the weights. All ranks call each method together.

    This rank takes share `data_rank` of the data, of `data_ranks` shares. Ranks that split one model take the same.
    """

    def __init__(
        self,
        module: nn.Module,
        skeleton: nn.Module,
        meshes: Meshes,
        runner: StepRunner,
        tied_names: list[list[str]],
        ties: list[Tie],
    ) -> None:
        self.module, self._device = module, meshes.device
        self.data_rank, self.data_ranks = meshes.data_rank, meshes.data_ranks
        self._skeleton, self._meshes, self._runner = skeleton, meshes, runner
        self._tied_names, self._ties = tied_names, ties
        self._weights = dict(unwrapped(module).named_parameters())  # while FSDP has gathered one, the module hides it

    def forward_backward(self, batch: Any) -> torch.Tensor:
        """Add the gradients of this replica's share of a batch to `.grad`, and return the loss of the whole batch."""
        with self._adding_tied_gradients():
            return self._runner.run(batch, differentiates=True)

    def evaluate(self, batch: Any) -> torch.Tensor:
        """Return the same loss, without gradients. `module.eval()` turns dropout off."""
        return self._runner.run(batch, differentiates=False)

    @torch.no_grad()
    def clip_grad_norm_(self, max_norm: float) -> torch.Tensor:
        """Clip as `torch.nn.utils.clip_grad_norm_` does, but over all stages, and return the norm before clipping."""
        holders = {id(tie.weight): tie.group.size() for tie in self._ties}
        weights = [weight for weight in self._weights.values() if weight.grad is not None]
        pieces = [local_of(weight.grad) for weight in weights if weight.grad is not None]
        squares = torch.zeros((), device=self._device)
        if pieces:
            norms = torch.stack(torch._foreach_norm(pieces, dtype=torch.float32))
            copies = norms.new_tensor([_copies(weight) * holders.get(id(weight), 1) for weight in weights])
            squares += (norms.square() / copies).sum().to(self._device)
        dist.all_reduce(squares)
        norm = squares.sqrt()
        if pieces:
            torch._foreach_mul_(pieces, (max_norm / (norm + 1e-6)).clamp(max=1.0).to(pieces[0].device))
        return norm

    def training_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        """Return the weights and the optimizer's tensors, for `torch.distributed.checkpoint` to save or load into."""
        complete_state(optimizer)
        first_names = {name: names[0] for names in self._tied_names for name in names}
        states = {first_names.get(name, name): optimizer.state.get(x, {}) for name, x in self._weights.items()}
        return {
            "model": {name: checkpoint_entry(x) for name, x in unwrapped(self.module).state_dict().items()},
            "optimizer": {name: {key: checkpoint_entry(x) for key, x in own.items()} for name, own in states.items()},
        }

    def save_pretrained(self, folder: PathLike) -> None:
        """Write the whole model from rank 0, as its own `save_pretrained` would, or a peft model's adapter."""
        is_adapted = unwrapped(self.module) is not self.module
        state, failure = whole_state(self.module, self._meshes, only_adapters=is_adapted), [""]
        if dist.get_rank() == 0:
            if "generation_config" in vars(self.module):  # the user may have replaced it since the copy was made
                self._skeleton.generation_config = self.module.generation_config
            try:
                write_pretrained(self._skeleton, state, Path(folder).expanduser(), self._tied_names)
            except OSError as error:
                failure = [f"{folder}: cannot be written: {error.strerror or error}."]
        dist.broadcast_object_list(failure, 0)
        if failure[0]:
            raise InputError(failure[0])

    @contextmanager
    def _adding_tied_gradients(self) -> Iterator[None]:
        """Add up the stages' gradients of tied weights. Those of earlier batches, sums already, are set aside."""
        ties = [tie for tie in self._ties if tie.weight.requires_grad]
        earlier = [tie.weight.grad for tie in ties]
        for tie in ties:
            tie.weight.grad = None
        try:
            yield
            for tie in ties:
                assert tie.weight.grad is not None
                piece = local_of(tie.weight.grad)
                dist.all_reduce(total := piece.to(self._device), group=tie.group)
                piece.copy_(total)
        finally:
            for tie, gradient in zip(ties, earlier):
                if gradient is not None:
                    tie.weight.grad = gradient if tie.weight.grad is None else gradient.add_(tie.weight.grad)


def _copies(weight: torch.Tensor) -> int:
    """Count the ranks of a stage that hold the same piece of a weight."""
    assert isinstance(weight, DTensor)
    return prod(weight.device_mesh.size(axis) for axis, each in enumerate(weight.placements) if each.is_replicate())
