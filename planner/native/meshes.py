"""The plan's mesh as PyTorch's `DeviceMesh`es: one for each way in which the same ranks are grouped."""

from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from planner.plans.plan import Plan
from planner.runtime.ranks import group_along
from spmd_rules.mesh import Axes


class Meshes:
    """All ranks make this together. `tensor`, `context`, `pipeline` and `experts` are None where the degree is 1."""

    def __init__(self, plan: Plan, device: torch.device) -> None:
        self.device, self._mesh = device, plan.mesh
        pp, dp, cp, tp, ep, etp, zero = map(self._axes, ("pp", "dp", "cp", "tp", "ep", "etp", "zero"))
        place = list(plan.mesh.devices())[dist.get_rank()]
        self.stage = place.get("pp", 0)
        self.data_rank, self.data_ranks = plan.mesh.index(dp, place), plan.mesh.size(dp)
        self.tp, self.gradient_ranks = plan.mesh.size(tp), plan.mesh.size(dp + cp)
        """`gradient_ranks` counts the ranks of a stage that hold different tokens, over which FSDP takes the mean."""

        self._dense, self._routed = {}, {}
        for shards in sorted({chunk.zero > 0 for chunk in plan.chunks}):
            self._dense[shards] = self._for_fsdp(zero, shards, {"pp": pp}, {"tp": tp})
            if ep:
                single = {"pp": pp, "single": ()}
                self._routed[shards] = self._for_fsdp(zero, shards, single, {"ep": ep, "etp": etp})
        dense, routed = self._dense[shards], self._routed.get(shards)
        self.tensor = dense["tp"] if tp else None
        self.pipeline = dense["pp"] if pp else None
        self.experts = routed[("ep", "etp") if etp else "ep"] if routed else None
        self.single = routed["single"] if routed else None  # this rank alone, for transformers' experts without tp
        self.context = self._grouped({"others": pp + dp + tp, "cp": cp})["cp"] if cp else None
        self.data = self._grouped({"others": pp + tp, "data": self._in_order(dp + cp)})["data"]
        self._groups_of_stages: dict[tuple[int, ...], dist.ProcessGroup] = {}

    def fsdp(self, zero: int, experts: bool = False) -> DeviceMesh:
        """Return the ranks that hold the same piece of a weight. Without ZeRO, each shards over itself alone."""
        root = (self._routed if experts else self._dense)[zero > 0]
        return root[("replicate", "shard") if "replicate" in (root.mesh_dim_names or ()) else "shard"]

    def group_of_stages(self, stages: tuple[int, ...]) -> dist.ProcessGroup:
        """Return the ranks that have this one's place in the given stages. All ranks must ask for it."""
        if stages not in self._groups_of_stages:
            self._groups_of_stages[stages] = group_along(self._mesh, ("pp",), stages)
        return self._groups_of_stages[stages]

    def _axes(self, role: str) -> Axes:
        return self._in_order(self._mesh.axes(role))

    def _in_order(self, axes: Axes) -> Axes:
        """A process group sorts its ranks, so a mesh must list them in that order."""
        return tuple(axis for axis in self._mesh.names if axis in axes)

    def _for_fsdp(self, zero: Axes, shards: bool, outer: Mapping[str, Axes], inner: Mapping[str, Axes]) -> DeviceMesh:
        taken = {axis for axes in (*outer.values(), *inner.values()) for axis in axes}
        free = [axis for axis in self._mesh.names if axis not in taken]
        copies, sharing = (tuple(axis for axis in free if (axis in zero) == wanted) for wanted in (False, True))
        data = {"replicate": copies, "shard": sharing} if shards else {"replicate": copies + sharing, "shard": ()}
        return self._grouped({**outer, **data, **inner})

    def _grouped(self, dims: Mapping[str, Axes]) -> DeviceMesh:
        kept = {name: axes for name, axes in dims.items() if axes or name in ("shard", "single", "data")}
        return DeviceMesh(self.device.type, self._ranks(list(kept.values())), mesh_dim_names=tuple(kept))

    def _ranks(self, dims: list[Axes]) -> torch.Tensor:
        mesh = self._mesh
        with torch.device("cpu"):
            ranks = torch.arange(mesh.size(mesh.names)).reshape(mesh.shape)
        order = [mesh.names.index(axis) for axes in dims for axis in axes]
        return ranks.permute(order).reshape([mesh.size(axes) for axes in dims])
