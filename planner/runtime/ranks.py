"""This process's place in a plan: its device, its stage, and the process groups that the program needs."""

import atexit
import os
import time
from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from cluster_specs.inputs.errors import InputError
from planner.program.program import Program
from planner.program.tasks import Phase
from spmd_rules import Mesh
from spmd_rules.mesh import Axes, Coordinates

_GLOO_GRACE_S = 0.2


class Peers(NamedTuple):
    """A process group, and the coordinates of its members in the order of their ranks."""

    group: dist.ProcessGroup
    places: list[dict[str, int]]


def check_world_size(mesh: Mesh, world_size: int) -> None:
    if world_size != (devices := prod(mesh.shape)):
        raise InputError(
            f"the plan is for {devices} devices, but the world size is {world_size}. Start {devices} ranks in all "
            "(torchrun's --nnodes x --nproc-per-node), or plan for the cluster that you have."
        )


def join(mesh: Mesh) -> torch.device:
    """Join the job that torchrun started, unless the caller has: NCCL on GPUs, and gloo otherwise."""
    if not dist.is_initialized() and "WORLD_SIZE" not in os.environ:
        raise InputError(f"this process is not a rank of a job. Start it with torchrun, on {prod(mesh.shape)} ranks.")
    check_world_size(mesh, dist.get_world_size() if dist.is_initialized() else int(os.environ["WORLD_SIZE"]))
    on_gpu = torch.cuda.is_available() and not (dist.is_initialized() and dist.get_backend() == "gloo")
    if on_gpu and dist.is_initialized() and (bound := dist.group.WORLD and dist.group.WORLD.bound_device_id):
        torch.cuda.set_device(bound)  # `init_process_group(device_id=...)` does not make it the current device
    elif on_gpu and "LOCAL_RANK" in os.environ and not _has_chosen_a_gpu():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    if not dist.is_initialized():
        dist.init_process_group("nccl" if on_gpu else "gloo")
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    if not on_gpu:
        atexit.unregister(_wait_for_gloo)  # once, however often a process joins
        atexit.register(_wait_for_gloo)
    return torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")


def _has_chosen_a_gpu() -> bool:
    return torch.cuda.is_initialized() and (dist.is_initialized() or torch.cuda.current_device() != 0)


def _wait_for_gloo() -> None:
    """Gloo's threads need the GIL to free their last tensors, and abort the process if Python has shut down by then.

    Destroying the groups does not wait for them while a mesh or a model still refers to one.
    """
    time.sleep(_GLOO_GRACE_S)


class Rank:
    """Rank r is device r of the plan's mesh. All ranks make this together, since making a group is collective."""

    def __init__(self, mesh: Mesh, program: Program, device: torch.device) -> None:
        self.device, self.shape_env, self._mesh = device, program.shape_env, mesh
        self._places = list(mesh.devices())
        self.place = self._places[dist.get_rank()]
        self.stage = self.place.get("pp", 0)
        # A DeviceMesh needs an axis, even for a stage of one device.
        sizes = mesh.sizes | ({} if self.shape_env.mesh.names else {"device": 1})
        world = init_device_mesh(device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        self.stage_mesh = world[tuple(axis for axis in sizes if axis != "pp")]
        self._peers = {}
        for axes in sorted(set(_axes_in_use(program))):
            group = world.get_group(axes[0]) if len(axes) == 1 else group_along(mesh, axes)
            self._peers[axes] = Peers(group, [self._places[rank] for rank in dist.get_process_group_ranks(group)])

    def peers(self, axes: Axes) -> Peers:
        """Return the ranks that differ from this one only along `axes`."""
        return self._peers[tuple(sorted(axes))]

    def rank_at(self, changed: Coordinates) -> int:
        return self._mesh.index(self._mesh.names, {**self.place, **changed})

    def group_of_stages(self, stages: Sequence[int]) -> dist.ProcessGroup:
        """Make a group of the ranks that have the same place in these stages. All ranks must ask for it."""
        return group_along(self._mesh, ("pp",), stages)


def group_along(mesh: Mesh, axes: Axes, stages: Sequence[int] | None = None) -> dist.ProcessGroup:
    """Group the ranks that differ only along `axes`, within these stages or all. All ranks must call it."""
    others = [axis for axis in mesh.names if axis not in axes]
    members: dict[int, list[int]] = {}
    for rank, place in enumerate(mesh.devices()):
        if stages is None or place["pp"] in stages:
            members.setdefault(mesh.index(others, place), []).append(rank)
    group: dist.ProcessGroup = dist.new_subgroups_by_enumeration(list(members.values()))[0]
    return group


def connect(group: dist.ProcessGroup, device: torch.device) -> None:
    """NCCL connects a group at its first call, so all its ranks must take part in that, and not just two stages."""
    dist.all_reduce(torch.zeros(1, device=device), group=group)


def _axes_in_use(program: Program) -> Iterator[Axes]:
    for task in (leaf for phase in Phase for whole in program.tasks(phase) for leaf in whole.leaves()):
        if task.step and (task.is_collective or task.inputs[0].tensor.density < 1):
            yield tuple(sorted(task.step.axes))
        if task.call and task.call.ring:
            yield tuple(sorted(task.call.ring))
