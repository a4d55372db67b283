"""`parallelize`, and the module that it returns."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.modules.batchnorm import _BatchNorm

from cluster_specs.inputs.errors import InputError
from planner.graph.ir import Graph
from planner.models.finetuning.adapters import is_adapter
from planner.plans.plan import Plan
from planner.runtime import checkpoints
from planner.runtime.batches import Batch, checked_batch, first_disagreement
from planner.runtime.kernels.table import DTYPES
from planner.runtime.parameters import Storage, checksum, local_of
from planner.runtime.ranks import Rank, join
from planner.runtime.same_model import check_same_model, named_tensors, planned_weight, unplanned_parameters
from planner.runtime.stage import StageRunner
from planner.runtime.statistics import RunningStatistics, norm_of
from planner.runtime.support import check_supported
from planner.trainers.native_modules import plain_name

_FLOAT64 = DTYPES | {"bf16": torch.float64, "fp32": torch.float64}


def parallelize(module: nn.Module | None, plan: Plan, *, seed: int = 0) -> "ParallelModule":
    """Return this rank's part of `module` under `plan`. Every rank of the job calls it, with the same arguments.

    `module` supplies the weights, by their `state_dict` names, and is left as it is. `seed` gives the dropout masks,
    and the weights that are on the meta device. Without a module, the weights are the plan's own, if it has any.
    """
    if not isinstance(module, nn.Module | None) or not isinstance(plan, Plan):
        raise InputError(
            f"parallelize takes a torch module and a Plan, not {type(module).__name__} and {type(plan).__name__}."
        )
    for warning in check_supported(plan):
        warnings.warn(warning, stacklevel=2)
    weights = _stored_weights(plan.graph) if module is None else _weights_of(module, plan)
    for warning in check_same_model(module, plan.graph) if module is not None else ():
        warnings.warn(warning, stacklevel=2)
    parallel = ParallelModule(plan, weights, seed, norms=_batch_norms(module, plan.graph) if module is not None else {})
    _check_ranks_agree(weights, seed, parallel._stage.rank.device)
    parallel._compares_batches = True
    frozen = {name for name, weight in weights.items() if isinstance(weight, nn.Parameter) and not weight.requires_grad}
    for name in frozen & parallel._storages.keys():
        parallel.get_parameter(name).requires_grad_(False)
    return parallel


def _stored_weights(graph: Graph) -> dict[str, torch.Tensor]:
    stored, names = graph.weights or {}, [name for tensor in graph.parameters for name in graph.names_of(tensor)]
    return {name: torch.tensor(stored[name]) for name in names if name in stored}


def _weights_of(module: nn.Module, plan: Plan) -> dict[str, torch.Tensor]:
    graph, given, weights = plan.graph, named_tensors(module), {}
    keys = {graph.aliases.get(key, key): key for key in given} | {plain_name(key): key for key in given}
    keys |= {key: key for key in given}
    for tensor in graph.parameters:
        for name in graph.names_of(tensor):
            if name not in keys and is_adapter(tensor):
                continue  # it is drawn from the seed
            weights[name] = planned_weight(given, keys.get(name, name), tensor.shape(plan.sizes))
    if warning := unplanned_parameters(module, weights.values()):
        warnings.warn(warning, stacklevel=3)
    return weights


def _batch_norms(module: nn.Module, graph: Graph) -> dict[str, Any]:
    """Find those whose running statistics the graph does not read, since it takes the batch's own."""
    read = {name for tensor in graph.parameters for name in graph.names_of(tensor)}
    norms = {name: x for name, x in module.named_modules() if isinstance(x, _BatchNorm) and x.running_mean is not None}
    norms = {name: norm for name, norm in norms.items() if f"{name}.running_mean" not in read}
    found = {norm_of(graph, node, x) for x in graph.layers for node in x.block.nodes if node.op == "batch_mean"}
    if lost := sorted(norms.keys() - found):
        warnings.warn(
            f"the plan has no batch norm {lost[0]}, so its running statistics stay as they are.", stacklevel=3
        )
    return norms


def _check_ranks_agree(weights: Mapping[str, torch.Tensor], seed: int, device: torch.device) -> None:
    """Each rank cuts its pieces from its own module, so modules that differ would make replicas that differ."""
    marks = {name: checksum(x) for name, x in weights.items()}
    if differing := first_disagreement({"the seed": seed} | marks, device):
        raise InputError(
            f"{differing} differs between the ranks. Give all the same seed, and call torch.manual_seed before "
            "building the module, or build it on the meta device."
        )


class ParallelModule(nn.Module):
    """Its parameters are those of this rank's stage, under their own names, as DTensors.

    Each method is collective. All ranks pass the same global batch, and each reads only its part.
    """

    def __init__(
        self,
        plan: Plan,
        weights: Mapping[str, torch.Tensor],
        seed: int = 0,
        float64: bool = False,
        norms: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        rank, dtypes = Rank(plan.mesh, plan.program, join(plan.mesh)), _FLOAT64 if float64 else DTYPES
        self._graph, self._sizes = plan.graph, plan.job.sizes(plan.graph, plan.job.global_batch)
        self._stage = StageRunner(plan.program, rank, dtypes)
        self._stage.interpreter.rng_context.seed = seed
        self._storages: dict[str, Storage] = {}
        trained = {name for name, _ in self._stage.slots("accumulator")}
        for name, value in self._stage.slots("stored"):
            storage = self._storages[name] = Storage(value, rank)
            whole = weights.get(name)
            piece = storage.seeded(name, seed) if whole is None or whole.is_meta else storage.cut_from(whole)
            weight = storage.distributed(piece.to(rank.device, dtypes[value.dtype], copy=True))
            self._register(name, nn.Parameter(weight, requires_grad=name in trained))
        for alias, name in plan.graph.aliases.items():
            if name in self._storages:
                self._register(alias, self.get_parameter(name))
        kept = {name: self._keep_statistics(name, norm, dtypes["fp32"]) for name, norm in (norms or {}).items()}
        self._stage.interpreter.statistics = RunningStatistics(plan.graph, kept, rank)
        self._compares_batches = False
        self.register_state_dict_post_hook(_describe_for_checkpoint)  # type: ignore[no-untyped-call]
        self.register_load_state_dict_pre_hook(_restore_from_checkpoint)  # type: ignore[no-untyped-call]

    def forward_backward(self, inputs: Sequence[torch.Tensor], labels: torch.Tensor | None = None) -> torch.Tensor:
        """Run one global batch in the plan's schedule, add its gradients to `.grad`, and return its loss."""
        loss, gradients = self._run(inputs, labels, differentiates=True)
        self._stage.interpreter.rng_context.step += 1
        while gradients:
            name, piece = gradients.popitem()
            if (weight := self.get_parameter(name)).requires_grad:
                gradient = self._storages[name].distributed(piece.to(weight.dtype))
                weight.grad = gradient if weight.grad is None else weight.grad.add_(gradient)
        return loss

    def forward(self, inputs: Sequence[torch.Tensor], labels: torch.Tensor | None = None) -> torch.Tensor:
        """Return the loss of one global batch, without gradients."""
        return self._run(inputs, labels, differentiates=False)[0]

    @torch.no_grad()
    def clip_grad_norm_(self, max_norm: float) -> torch.Tensor:
        """Clip as `torch.nn.utils.clip_grad_norm_` does, but over all stages, and return the norm before clipping."""
        stage, pieces = self._stage, {}
        for name in self._storages:
            if (gradient := self.get_parameter(name).grad) is not None:
                pieces[name] = local_of(gradient)
        squares = torch.zeros((), dtype=stage.interpreter.dtypes["fp32"], device=stage.rank.device)
        for name, piece in pieces.items():
            first_stage = min(stage.program.holders.get(name, [stage.rank.stage]))
            if self._storages[name].is_first_copy and stage.rank.stage == first_stage:
                squares += torch.linalg.vector_norm(piece, dtype=squares.dtype).square()
        dist.all_reduce(squares)
        scale = (max_norm / (squares.sqrt() + 1e-6)).clamp(max=1.0)
        for piece in pieces.values():
            piece.mul_(scale)
        return squares.sqrt()

    def training_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        """Return the weights and the optimizer's tensors, for `torch.distributed.checkpoint` to save or load into."""
        checkpoints.complete_state(optimizer)
        state = {
            name: {
                key: checkpoints.entry(x, storage) if isinstance(x, DTensor) else x
                for key, x in optimizer.state.get(self.get_parameter(name), {}).items()
            }
            for name, storage in self._storages.items()
        }
        return {"model": self.state_dict(), "optimizer": state}

    def _register(self, name: str, weight: nn.Parameter) -> None:
        path, _, leaf = name.rpartition(".")
        self._submodule_at(path).register_parameter(leaf, weight)

    def _submodule_at(self, path: str) -> nn.Module:
        owner: nn.Module = self
        for step in path.split(".") if path else ():
            if step not in dict(owner.named_children()):
                owner.add_module(step, nn.Module())
            owner = owner.get_submodule(step)
        return owner

    def _keep_statistics(self, path: str, norm: Any, dtype: torch.dtype) -> nn.Module:
        owner = self._submodule_at(path)
        owner.momentum = norm.momentum
        for name, start in {"running_mean": 0, "running_var": 1, "num_batches_tracked": 0}.items():
            x = getattr(norm, name)
            x = torch.full_like(x, start, device="cpu") if x.is_meta else x
            owner.register_buffer(
                name, x.to(self._stage.rank.device, dtype if x.is_floating_point() else x.dtype, copy=True)
            )
        return owner

    def _named_storages(self) -> dict[str, Storage]:
        aliases = self._graph.aliases.items()
        return self._storages | {alias: self._storages[name] for alias, name in aliases if name in self._storages}

    def _run(
        self, inputs: Sequence[torch.Tensor], labels: torch.Tensor | None, differentiates: bool
    ) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        batch, interpreter = checked_batch(self._graph, self._sizes, inputs, labels), self._stage.interpreter
        if self._compares_batches:
            self._compare_batches(batch)
        weights = {name: it.piece(self.get_parameter(name)) for name, it in self._storages.items()}
        interpreter.rng_context.dropout = self.training
        if statistics := interpreter.statistics:
            statistics.training = self.training
            if differentiates and not self.training:
                raise InputError("the plan's batch norms learn from the batch's statistics. Call model.train() first.")
        results = self._stage.run(weights, batch, differentiates)
        if statistics and self.training:
            statistics.update(self._stage.program.micro_batches)
        return results

    def _compare_batches(self, batch: Batch) -> None:
        """Compare only the first batch, since a loader that splits the data over the ranks differs from the start."""
        marks = {tensor.name: float(x.double().sum()) for tensor, x in batch.data.items()}
        if differing := first_disagreement(marks, self._stage.rank.device):
            raise InputError(
                f"{differing} differs between the ranks, but each must be given the whole global batch. "
                "To give each replica its own share, use apply_plan."
            )
        self._compares_batches = False


def _describe_for_checkpoint(module: ParallelModule, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for name, storage in module._named_storages().items():
        state[prefix + name] = checkpoints.entry(state[prefix + name], storage)


def _restore_from_checkpoint(module: ParallelModule, state: dict[str, Any], prefix: str, *_: Any) -> None:
    storages, graph = module._named_storages(), module._graph
    for name in [*graph.aliases, *(name for tensor in graph.parameters for name in graph.names_of(tensor))]:
        if name not in storages:
            state.pop(prefix + name, None)  # another stage's
        elif prefix + name in state:
            weight = module.get_parameter(name)
            state[prefix + name] = checkpoints.restored(state[prefix + name], weight, storages[name])
