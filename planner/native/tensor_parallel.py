"""Tensor and sequence parallelism, from the layouts of the plan's weights.

Every weight becomes a DTensor, and a submodule with a cut weight becomes a region that computes on its piece. The
module's own code between them sees DTensors of the whole shape, so it may name any size. Where transformers says that
a block takes any number of heads, the whole block is one region, which saves DTensor's time on the host.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from random import Random
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, _random, distribute_tensor
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.conv import _ConvNd
from torch.utils._pytree import tree_map_only

from planner.graph.ir import Graph, Tensor
from planner.native.dtensor_rules import register_rules
from planner.native.experts import router_classes, scale_router_gradient
from planner.native.patching import Forward, with_result, wrap_forward
from planner.native.regions import (
    LocalWeight,
    Region,
    Stream,
    as_dtensor,
    from_piece,
    look_up_own_rows,
    own_indices,
    placement_of,
)
from planner.plans.plan import Plan
from planner.sharding.sharding import Sharding
from planner.sharding.standard import expert_weights
from planner.trainers.native_modules import Cut, cut_of, is_decoder, parent_of, plain_name, weight_places

_LOCAL_STYLES = {"colwise", "rowwise", "packed_colwise", "unit_colwise", "unit_rowwise"}
# Blocks for which transformers has no tp plan, with their attributes that count features.
_LOCAL_BLOCKS = {"GPT2Attention": ("split_size",), "GPT2MLP": ()}


class PlannedWeight(NamedTuple):
    """A weight `is_summed` if the product that reads it adds over the cut. `input_maker` names the submodule whose
    result it multiplies, if other products read that too.
    """

    cut: Cut | None
    is_summed: bool
    is_routed: bool
    stream: Stream
    input_maker: str | None


def planned_weights(plan: Plan) -> dict[str, PlannedWeight]:
    graph, found = plan.graph, dict[str, PlannedWeight]()
    places = weight_places(graph)
    for chunk in plan.chunks:
        for position, layer in enumerate(graph.layers[chunk.start : chunk.stop], chunk.start):
            made = [x for node in layer.block.nodes for x in node.outputs if x in graph.exported]
            stream = stream_of(chunk.sharding, made[-1]) if made else Stream()
            for weight in layer.block.parameters:
                routed = weight in expert_weights(graph)
                axes = plan.mesh.axes("etp" if routed else "tp")
                node, at = next((node, at) for node, at in graph.readers[weight] if node in layer.block.nodes)
                labels = zip(node.rule.input_labels[at], chunk.sharding.layout(weight).cuts)
                summed = any(label in node.rule.reduced and set(cut) & set(axes) for label, cut in labels)
                maker = _shared_input_weight(graph, node.inputs[0])
                path = plain_name(parent_of(graph.resolve(maker, layer))) if maker else None
                name = graph.resolve(weight, layer)
                planned = PlannedWeight(cut_of(chunk.sharding, weight, axes), summed, routed, stream, path)
                for own in (name, *(alias for alias, first in graph.aliases.items() if first == name)):
                    if position in places[own]:
                        found.setdefault(plain_name(own), planned)
    return found


def stream_of(sharding: Sharding, tensor: Tensor) -> Stream:
    cut = cut_of(sharding, tensor, sharding.mesh.axes("tp"))
    return Stream(len(tensor.dims), cut if cut and cut.groups == 1 else None)


def _shared_input_weight(graph: Graph, tensor: Tensor) -> Tensor | None:
    """If a norm makes a tensor that several ops read, return the norm's scale."""
    if tensor not in graph.producer or len(graph.readers[tensor]) < 2:
        return None
    node, _ = graph.producer[tensor]
    return next((x for x in node.inputs if x.kind == "parameter"), None) if node.op.endswith("_norm") else None


class DropoutSeeds:
    """Seeds that the ranks of a tp mesh share, and that differ from those of other replicas and stages."""

    def __init__(self, mesh: DeviceMesh, seed: int) -> None:
        self._on_gpu, self._seeds = mesh.device_type == "cuda", Random(f"{seed} {int(mesh.mesh[0])}")
        if self._on_gpu and not _random._rng_tracker:
            # DTensor would make this at its first dropout, with a broadcast to all ranks, which hangs a pipeline.
            _random._rng_tracker = _random.OffsetBasedRNGTracker(mesh, run_state_sync=False)

    @contextmanager
    def next(self) -> Iterator[None]:
        """Draw random numbers from the next seed, and leave the user's generator as it was."""
        with torch.random.fork_rng(devices=[torch.cuda.current_device()] if self._on_gpu else []):
            seed_with = torch.cuda.manual_seed if self._on_gpu else torch.default_generator.manual_seed
            seed_with(self._seeds.getrandbits(63))
            yield


class TensorParallel:
    def __init__(self, root: nn.Module, plan: Plan, mesh: DeviceMesh, tied: set[str], seed: int) -> None:
        self._root, self._mesh, self._planned, self._tied = root, mesh, planned_weights(plan), tied
        self._has_blocks = is_decoder(plan.graph)
        self._shards, self._compiles = plan.degree("zero"), plan.job.value("compile")
        self._seeds = DropoutSeeds(mesh, seed)
        self._distributed: dict[int, tuple[nn.Parameter, nn.Parameter]] = {}  # tied weights, with what they replace
        self._gathering: set[str] = set()
        register_rules()
        wrap_forward(root, self._whole_results)

    def apply(self, path: str) -> None:
        """Cut the weights of a submodule, except those that are cut already."""
        self._visit(path, self._root.get_submodule(path))

    def _whole_results(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        """Run the module with the same dropout on all ranks, and hand back plain tensors."""
        # Masks and tables of positions are plain tensors. This must last into the backward pass, so it is no `with`.
        DTensor._op_dispatcher._allow_implicit_replication = True
        with self._seeds.next(), _without_fast_path():
            return tree_map_only(DTensor, DTensor.full_tensor, forward(*args, **kwargs))

    def _visit(self, path: str, module: nn.Module) -> None:
        if getattr(module, "_is_cut", False):
            return
        vars(module)["_is_cut"] = True
        if region := self._block(path, module) or self._layer(path, module):
            wrap_forward(module, region.run)
            return
        for name, _ in list(module.named_parameters(recurse=False)):
            planned = self._plan_of(_joined(path, name))
            cut = planned.cut if planned and getattr(module, name).ndim > 1 else None
            self._distribute(module, name, _joined(path, name), cut if cut and cut.groups == 1 else None)
        for name, child in module.named_children():
            self._visit(_joined(path, name), child)

    def _block(self, path: str, module: nn.Module) -> Region | None:
        """Make one region of a decoder's attention, MLP or mixture of experts, if its code allows."""
        planned = {name: self._plan_of(f"{path}.{name}") for name, _ in module.named_parameters()}
        cut = {name: each for name, each in planned.items() if each and (each.cut or each.is_routed)}
        if not (self._has_blocks and cut and re.search(r"\.\d+\.\w+$", path)):
            return None
        routed = any(each.is_routed for each in cut.values())
        styles = getattr(self._root, "tp_plan", None) or {}
        declared = {
            styles.get(re.sub(r"\.\d+\.", ".*.", parent_of(plain_name(f"{path}.{name}"))))
            for name in cut
            if plain_name(name).endswith(".weight") and "lora_" not in name
        }
        counts = _LOCAL_BLOCKS.get(type(module).__name__)
        if not (routed or counts is not None or (declared and declared <= _LOCAL_STYLES)):
            return None
        for name, each in cut.items() if routed else ():
            # A matrix that is in no MLP, such as a small model's router, has no partner, and must be whole.
            if not each.is_routed and parent_of(parent_of(key := plain_name(f"{path}.{name}"))) == path:
                self._planned[key] = each._replace(cut=None, is_summed=False)
        for attribute in counts or ():
            setattr(module, attribute, getattr(module, attribute) // self._mesh.size())
        for part in module.modules() if routed else ():
            if (index := router_classes(self._root).get(type(part))) is not None:
                scale_router_gradient(part, index, 1 / self._mesh.size())
        gives = partial(next(iter(cut.values())).stream.summed, mesh=self._mesh)
        spread = [part for part in module.modules() if any(isinstance(x, DTensor) for x in part.parameters(False))]
        weights = self._cut_weights(path, module)
        for experts in spread:  # FSDP gathers their weights only when they are called
            own = [weight for weight in weights if weight.owner is experts]
            wrap_forward(experts, Region(self._mesh, own, gives).with_local_weights)
        return Region(self._mesh, [weight for weight in weights if weight.owner not in spread], gives)

    def _layer(self, path: str, module: Any) -> Region | None:
        """Make a region of a linear layer, a convolution or an embedding, with its adapters."""
        mesh, planned, base = self._mesh, self._plan_of(f"{path}.weight"), getattr(module, "base_layer", module)
        is_linear = isinstance(base, nn.Linear) or type(base).__name__ == "Conv1D"
        is_convolution = isinstance(base, _ConvNd) and base.groups == 1
        if not (planned and planned.cut and (is_linear or is_convolution or isinstance(module, nn.Embedding))):
            if not isinstance(base, _ConvNd | _BatchNorm):
                return None
            weights = self._cut_weights(path, module, whole=True)  # DTensor has no rules for these
            return Region(mesh, weights, partial(as_dtensor, mesh=mesh), is_whole=True)
        size, features = base.weight.shape[planned.cut.dim], planned.cut._replace(dim=1 if is_convolution else -1)
        weights = self._cut_weights(path, module)
        if isinstance(module, nn.Embedding) and planned.cut.dim == 0:
            rows, padding = own_indices(size, mesh), module.padding_idx
            module.padding_idx = padding - rows.start if padding is not None and padding in rows else None
            wrap_forward(module, partial(look_up_own_rows, rows))
            return Region(mesh, weights, partial(planned.stream.summed, mesh=mesh))
        if planned.is_summed:
            return Region(mesh, weights, partial(planned.stream.summed, mesh=mesh), takes=features)
        gives: Forward = partial(from_piece, mesh=mesh, cut=features, size=size)
        if self._compiles and features.groups > 1:  # the compiler fails on views of a fused QKV that is cut by heads
            gives = torch.compiler.disable(lambda y: self._gathered(from_piece(y, mesh, features, size)))
        return Region(mesh, weights, gives, shares_input=self._gather_once(planned.input_maker))

    def _gather_once(self, path: str | None) -> bool:
        """Gather a norm's result for all the products that read it, so that their gradients are added up once too."""
        if path and path not in self._gathering:
            self._gathering.add(path)
            self._root.get_submodule(path).register_forward_hook(lambda _, __, y: with_result(self._gathered, y))
        return bool(path)

    def _gathered(self, x: torch.Tensor) -> DTensor:
        return as_dtensor(x, self._mesh).redistribute(placements=[Replicate()])

    def _cut_weights(self, path: str, module: nn.Module, whole: bool = False) -> list[LocalWeight]:
        weights = []
        for inner, _ in list(module.named_parameters(remove_duplicate=False)):
            name, owner, key = f"{path}.{inner}", module.get_submodule(parent_of(inner)), inner.rpartition(".")[2]
            cut, shared = (None, False) if whole else self._use_of(name)
            # FSDP cannot shard a dimension further that is cut in groups, so the weight needs another.
            others = [size for dim, size in enumerate(getattr(owner, key).shape) if cut and dim != cut.dim]
            sliced = cut and cut.groups > 1 and cut.dim == 0 and all(size % self._shards for size in others)
            self._distribute(owner, key, name, None if sliced else cut)
            is_whole = getattr(owner, key).placements == (Replicate(),)  # also if it is tied to one that is whole
            weights.append(LocalWeight(owner, key, cut if is_whole else None, shared))
            if type(owner).__name__ == "Conv1D" and key == "weight" and cut and cut.dim == 1:
                vars(owner)["nf"] //= self._mesh.size()  # it views its result by this
        return weights

    def _use_of(self, name: str) -> tuple[Cut | None, bool]:
        """Give a weight's cut, and tell whether it is the bias of a sum. Biases and adapters follow their matrix."""
        name = plain_name(name)
        if adapter := re.fullmatch(r"(.*)\.lora_([AB])\.weight", name):
            base = self._plan_of(f"{adapter[1]}.weight")
            if not (base and base.cut and base.is_summed == (adapter[2] == "A")):
                return None, False
            return base.cut._replace(dim=1 if base.is_summed else 0), False
        matrix = self._plan_of(re.sub(r"_bias$", "", re.sub(r"\.bias$", ".weight", name)))
        if name.endswith("bias") and matrix and matrix.cut and not matrix.is_routed:
            return (None, True) if matrix.is_summed else (matrix.cut._replace(dim=0), False)
        planned = self._plan_of(name)
        return planned.cut if planned else None, name.endswith("bias") and bool(matrix and matrix.is_summed)

    def _plan_of(self, name: str) -> PlannedWeight | None:
        return self._planned.get(plain_name(name))

    def _distribute(self, owner: nn.Module, key: str, name: str, cut: Cut | None) -> None:
        weight = getattr(owner, key)
        if isinstance(weight, DTensor):
            return
        if id(weight) in self._distributed:
            setattr(owner, key, self._distributed[id(weight)][1])
            return
        piece = distribute_tensor(weight.detach(), self._mesh, [placement_of(cut)], src_data_rank=None)
        setattr(owner, key, nn.Parameter(piece, weight.requires_grad))
        if name in self._tied:
            self._distributed[id(weight)] = weight, getattr(owner, key)


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


@contextmanager
def _without_fast_path() -> Iterator[None]:
    """In evaluation, `nn.MultiheadAttention` would call a fused kernel for which DTensor has no rule."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)
