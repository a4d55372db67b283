"""Where a plan's groups of devices lie on the cluster."""

from typing import NamedTuple

from cluster_specs import Cluster
from planner.program.decisions import Decisions

ROLES = {"tp": "Tensor", "cp": "Context", "ep": "Expert", "dp": "Data", "pp": "Pipeline"}
ACROSS_NODES = "across nodes"


class DeviceGroup(NamedTuple):
    """The devices that share a role with rank 0. `reach` is that of the worst placed group of this role."""

    role: str
    ranks: list[int]
    reach: str


def device_groups(plan: Decisions) -> list[DeviceGroup]:
    groups = []
    for role in ROLES:
        ranks = [0]
        for axis in plan.mesh.axes(role):
            ranks = [rank + i * plan.mesh.stride(axis) for rank in ranks for i in range(plan.mesh.sizes[axis])]
        if len(ranks) > 1:
            groups.append(DeviceGroup(role, sorted(ranks), reach(plan, role)))
    return groups


def reach(plan: Decisions, role: str) -> str:
    """Find the smallest part of the cluster that holds each group of this role."""
    mesh, cluster = plan.mesh, plan.cluster
    run = max((mesh.stride(axis) * mesh.sizes[axis] for axis in mesh.axes(role)), default=1)
    if all(group.devices_per_node % run == 0 for group in cluster.node_groups):
        return "inside a node"
    domains = [(group.devices, group.devices_per_domain) for group in cluster.node_groups]
    if all(devices % run == 0 and (devices <= domain or domain % run == 0) for devices, domain in domains):
        return "inside a scale-up domain"
    return ACROSS_NODES


def node_of(cluster: Cluster, rank: int) -> tuple[int, range]:
    """Give the number of the node that holds a rank, and all of that node's ranks."""
    group, first_rank, first_node = next(span for span in cluster.spans() if rank < span[1] + span[0].devices)
    index = (rank - first_rank) // group.devices_per_node
    start = first_rank + index * group.devices_per_node
    return first_node + index, range(start, start + group.devices_per_node)
