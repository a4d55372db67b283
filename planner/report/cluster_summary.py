"""What `cluster show` and `cluster list` print."""

from typing import Any

from rich.console import Group

from cluster_specs import Cluster
from cluster_specs.hardware import Link, NodeGroup
from cluster_specs.presets import presets
from planner.report import wording
from planner.report.tables import Table, facts


def cluster_line(cluster: Cluster) -> str:
    return " + ".join(
        f"{group.devices:,} x {group.device.name}" + f" in {group.nodes:,} nodes" * (group.nodes > 1)
        for group in cluster.node_groups
    )


def hardware_facts(group: NodeGroup) -> dict[str, str]:
    device = group.device
    inside = [_link(group.intra_node)] + [f"{_link(each.link)} in runs of {each.devices}" for each in group.islands]
    inside += [f"joins {group.domain_devices} devices"] * bool(group.domain_devices)
    return {
        "Hardware": f"{wording.counted(group.nodes, 'node')} of {group.devices_per_node} x {device.name}",
        "Memory": f"{wording.size(device.memory_bytes)} at {device.memory_bytes_per_s / 1e9:,.0f} GB/s",
        "Peak TFLOP/s": ", ".join(f"{dtype} {peak / 1e12:,.4g}" for dtype, peak in device.flops_per_s),
        "In a node": "; ".join(inside),
        "Between nodes": f"{wording.counted(group.nics_per_node, 'NIC')} of {group.inter_node.bytes_per_s * 8e-9:g} "
        f"Gb/s: {group.network_bytes_per_s / 1e9:g} GB/s a node",
    }


def _link(link: Link) -> str:
    return f"{link.bytes_per_s / 1e9:g} GB/s a device ({link.kind})"


def cluster_screen(cluster: Cluster) -> Group:
    lines = {"Cluster": f"{cluster.name}: {wording.counted(cluster.devices, 'device')}"}
    for rack in cluster.racks:
        uplink = rack.uplink_bytes_per_s
        lines[f"Racks of {rack.nodes}"] = (
            f"uplink of {uplink / 1e9:g} GB/s" if uplink else f"oversubscribed {rack.oversubscription:g}:1"
        )
    first, *others = map(hardware_facts, cluster.node_groups)
    return Group(facts(lines | first), *(part for other in others for part in ("", facts(other))))


def preset_figures() -> list[dict[str, Any]]:
    return [
        {
            "name": preset.device.name,
            "aliases": list(preset.aliases),
            "memory_gib": round(preset.device.memory_bytes / 2**30, 6),
            "flops_per_s": dict(preset.device.flops_per_s),
            "intra_node_bytes_per_s": preset.intra_node.bytes_per_s,
        }
        for preset in presets()
    ]


def presets_screen(figures: list[dict[str, Any]]) -> Table:
    return Table(
        ("Preset", "Also", "Memory", "16-bit TFLOP/s", "Link in a node"),
        [
            (
                preset["name"],
                ", ".join(preset["aliases"]),
                wording.gib(preset["memory_gib"]),
                f"{max(preset['flops_per_s'].get(dtype, 0) for dtype in ('bf16', 'fp16')) / 1e12:,.0f}",
                f"{preset['intra_node_bytes_per_s'] / 1e9:g} GB/s",
            )
            for preset in figures
        ],
    )
