"""`apply_plan`: the order in which a module is cut into stages, split, recomputed and sharded."""

import torch.distributed as dist
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from cluster_specs.inputs.errors import InputError
from cluster_specs.inputs.files import PathLike
from planner.native.adapters import with_adapters
from planner.native.checks import check_module, check_plan
from planner.native.data_parallel import DataParallel, compute_dtype
from planner.native.experts import distribute_experts
from planner.native.layers import compile_layer, recompute, share_statistics
from planner.native.meshes import Meshes
from planner.native.model import ModuleMap, Unit, is_from_transformers, unwrapped
from planner.native.sharded import ShardedModel, Tie
from planner.native.stages import Stage
from planner.native.step import StepRunner
from planner.native.tensor_parallel import TensorParallel, planned_weights
from planner.native.weights import Materializer, Stored, agree_on_weights, skeleton_of, stored_weights
from planner.plans.plan import Plan
from planner.runtime.parameters import local_of
from planner.runtime.ranks import join
from planner.trainers.native_modules import is_within, parent_of, plain_name

_SMALL_ELEMENTS = 1 << 16  # outside the layers, weights as small as a norm's need no collective of their own


def apply_plan(module: nn.Module, plan: Plan, *, weights: PathLike | None = None) -> ShardedModel:
    """Shard `module` in place as `plan` says. Every rank of the job calls it, with the same arguments.

    Whatever is on the meta device is read from `weights`, a folder or a hub id, or else from the folder that the
    plan was made from, if that has a checkpoint. Without either, the module initialises it.
    """
    if not isinstance(module, nn.Module) or not isinstance(plan, Plan):
        raise InputError(
            f"apply_plan takes a torch module and a Plan, not {type(module).__name__} and {type(plan).__name__}."
        )
    check_plan(plan)
    check_module(module, plan, weights)
    stored = stored_weights(module, plan.graph, weights) if any(x.is_meta for x in module.parameters()) else {}
    meshes = Meshes(plan, join(plan.mesh))
    return _Sharding(with_adapters(module, plan.graph), plan, meshes).sharded(stored)


class _Sharding:
    """A submodule is filled, cut and sharded before the next, so a rank never holds more than one of them whole."""

    def __init__(self, module: nn.Module, plan: Plan, meshes: Meshes) -> None:
        self.module, self.root, self.plan, self.meshes = module, unwrapped(module), plan, meshes
        self.seed = agree_on_weights(self.root, meshes.device)
        self.module_map = ModuleMap(self.root, plan)
        self.tied = {name for names in self.module_map.ties for name in names}
        self.data = DataParallel(self.root, plan, meshes)

    def sharded(self, stored: Stored) -> ShardedModel:
        root, plan, meshes, module_map = self.root, self.plan, self.meshes, self.module_map
        skeleton, materializer, stage = skeleton_of(self.module), Materializer(root, stored, self.seed), None
        self.data.cast(skeleton)
        if meshes.pipeline:
            stand_ins = skeleton_of(root).to(compute_dtype(plan))
            stage = Stage(root, stand_ins, module_map, plan, meshes.stage, meshes.device)
        runner = StepRunner(root, plan, meshes, self.data, stage)
        for norm in (part for part in root.modules() if isinstance(part, _BatchNorm)):
            share_statistics(norm, meshes.data, runner.is_dummy)
        tensor = TensorParallel(root, plan, meshes.tensor, self.tied, self.seed) if meshes.tensor else None
        planned = planned_weights(plan) if meshes.experts else {}
        routed = {name: each.cut for name, each in planned.items() if each.is_routed}

        for unit in module_map.units_on(meshes.stage):
            part = root.get_submodule(unit.path)
            materializer.fill(unit.path)
            self.data.cast(part)
            experts = sorted({parent_of(name) for name in routed if is_within(name, unit.path)})
            for path in experts:
                names = [name for name, _ in root.get_submodule(path).named_parameters()]
                cuts = {name: routed[plain_name(f"{path}.{name}")] for name in names}
                distribute_experts(root.get_submodule(path), cuts, meshes)
            if tensor:
                tensor.apply(unit.path)
            if plan.job.value("compile") and self._is_layer(unit):
                compile_layer(part, has_dtensors=tensor is not None)
            recompute(part, unit.recompute, offloads="activations" in plan.job.value("offload"))
            for path in experts:
                self.data.shard(
                    root.get_submodule(path), plan.chunks[unit.chunk].zero, unit.chunk, experts=True, casts=False
                )
            if self._has_own_group(unit, part):
                # transformers casts the arguments of its repeated layers itself, and means some of them to be fp32.
                casts = not (is_from_transformers(root) and plan.graph.layers[unit.position].block.repeated)
                self.data.shard(part, plan.chunks[unit.chunk].zero, unit.chunk, casts=casts)

        materializer.fill("")
        materializer.warn_of_missing()
        self.data.cast(root)
        if tensor:
            tensor.apply("")
        self.data.shard(root, self._zero_of_the_root(), None)
        root.register_forward_hook(lambda *_: runner.after_call())  # it must follow FSDP's own hook
        return ShardedModel(self.module, skeleton, meshes, runner, module_map.ties, self._ties())

    def _is_layer(self, unit: Unit) -> bool:
        return self.plan.graph.layers[unit.position].block.role == "layer"

    def _has_own_group(self, unit: Unit, part: nn.Module) -> bool:
        """A tied weight is in the root's group, which is gathered for the whole of a pass."""
        if any(is_within(name, unit.path) for name in self.tied):
            return False
        return self._is_layer(unit) or any(x.ndim > 1 or x.numel() > _SMALL_ELEMENTS for x in part.parameters())

    def _zero_of_the_root(self) -> int:
        """Copies of a tied weight must be sharded alike, so they follow its first reader."""
        own = self.plan.placement.chunks_of[self.meshes.stage]
        tied = [names for names in self.module_map.ties if self.meshes.stage in self.module_map.stages_of(*names)]
        return self.plan.chunks[self.module_map.chunks_of[tied[0][0]][0] if tied else own[-1]].zero

    def _ties(self) -> list[Tie]:
        ties, held = [], dict(self.root.named_parameters(remove_duplicate=False))
        for names in self.module_map.ties:
            if len(stages := self.module_map.stages_of(*names)) > 1:
                group = self.meshes.group_of_stages(stages)
                if self.meshes.stage in stages:
                    ties.append(Tie(next(held[name] for name in names if name in held), group))
                    piece = local_of(ties[-1].weight)  # each stage may have drawn its own
                    dist.broadcast(first := piece.to(self.meshes.device), group=group, group_src=0)
                    piece.copy_(first)
        return ties
