"""From the links between each two devices of a node to nested levels, each as slow as its slowest link."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from cluster_specs.inputs.errors import InputError, warn
from cluster_specs.inputs.units import format_bytes_per_s

MAX_DEVICES_PER_NODE = 128


class PairLink(NamedTuple):
    bytes_per_s: float
    is_nvlink: bool


def check_node_size(devices: int) -> None:
    if devices > MAX_DEVICES_PER_NODE:
        raise InputError(f"a node of {devices} devices is above the limit of {MAX_DEVICES_PER_NODE}.")


def intra_node_data(
    devices: int, links: Mapping[tuple[int, int], PairLink], is_mesh: Callable[[PairLink, int], bool]
) -> dict[str, Any]:
    """Make a cluster file's `intra_node`. `is_mesh` tells whether so many devices with such links have no switch."""
    slowest: dict[int, PairLink] = {}  # by the size of the level, largest first
    for size in range(devices, 1, -1):
        outer = min(slowest, default=devices)
        if outer % size == 0:
            link = min(link for (a, b), link in links.items() if a // size == b // size)
            if not slowest or link.bytes_per_s > slowest[outer].bytes_per_s:
                slowest[size] = link
    if not slowest:
        return {}
    if any(link > slowest[min(s for s in slowest if a // s == b // s)] for (a, b), link in links.items()):
        warn(
            "The links of a level differ, and its slowest was taken. Collectives may be faster than predicted: "
            "calibrate the cluster with an nccl-tests log."
        )

    def level(size: int, link: PairLink) -> dict[str, Any]:
        if link.is_nvlink and is_mesh(link, size):
            return {"kind": "mesh", "bandwidth": format_bytes_per_s(link.bytes_per_s * (size - 1))}
        return {"kind": "switch" if link.is_nvlink else "pcie", "bandwidth": format_bytes_per_s(link.bytes_per_s)}

    islands = [{"devices": size, **level(size, link)} for size, link in slowest.items() if size < devices]
    return {**level(devices, slowest[devices]), "islands": islands}
