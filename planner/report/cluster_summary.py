"""What `cluster show` and `cluster list` print."""

import re
from typing import Any

from rich.console import Group

from cluster_specs import Cluster, Device, load_cluster
from cluster_specs.hardware import Link, NodeGroup
from cluster_specs.instances import instances
from cluster_specs.presets import presets
from planner.report import wording
from planner.report.tables import Table, facts


def with_name(cluster: Cluster, hardware: str) -> str:
    """Put the cluster's name before a description of its `hardware`, unless the name only repeats that."""
    short_form = r"\+".join(rf"\d+x\d+x{re.escape(group.device.name)}" for group in cluster.node_groups)
    return hardware if re.fullmatch(short_form, cluster.name) else f"{cluster.name} ({hardware})"


def cluster_line(cluster: Cluster) -> str:
    return " + ".join(map(_group_line, cluster.node_groups))


def _group_line(group: NodeGroup) -> str:
    devices = f"{group.devices:,} x {group.device.name}"
    return f"{devices} in {group.nodes:,} nodes" if group.nodes > 1 else devices


def hardware_facts(group: NodeGroup) -> dict[str, str]:
    device, lacking = group.device, _lacks(group.device)
    inside = [_link(group.intra_node)] + [f"{_link(each.link)} in runs of {each.devices}" for each in group.islands]
    if group.domain_devices:
        inside.append(_domain(group))
    return {
        "Hardware": f"{wording.counted(group.nodes, 'node')} of {group.devices_per_node} x {device.name}",
        "Memory": f"{wording.size(device.memory_bytes)} at {device.memory_bytes_per_s / 1e9:,.0f} GB/s",
        "Peak TFLOP/s": ", ".join(f"{dtype} {peak / 1e12:,.5g}" for dtype, peak in device.flops_per_s),
        "In a node": "; ".join(inside),
        "Between nodes": f"{wording.counted(group.nics_per_node, 'NIC')} of {group.inter_node.bytes_per_s * 8e-9:g} "
        f"Gb/s: {group.network_bytes_per_s / 1e9:g} GB/s a node",
        "Host": f"{wording.size(group.host.memory_bytes)} a node, at {group.host_bytes_per_s / 1e9:g} GB/s a device",
        **({"Lacks": ", ".join(lacking)} if lacking else {}),
    }


def _lacks(device: Device) -> list[str]:
    dtypes = [dtype for dtype in ("bf16", "fp8") if not device.supports(dtype)]
    return dtypes if device.has_flash_attention else [*dtypes, "flash attention"]


def _domain(group: NodeGroup) -> str:
    joins = f"joins {group.domain_devices} devices"
    if group.nodes_per_domain == group.nodes_in_full_domain:
        return joins
    return f"{joins}, of which a job is given {group.devices_per_domain}"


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
            "lacks": _lacks(preset.device),
            "unconfirmed": list(preset.unconfirmed),
        }
        for preset in presets()
    ]


def instance_figures() -> list[dict[str, Any]]:
    return [load_cluster({"nodes": 1, "instance": name}).summary() | {"name": name} for name in instances()]


def catalogue_screen(preset_rows: list[dict[str, Any]], instance_rows: list[dict[str, Any]]) -> Group:
    return Group(_presets_table(preset_rows), "", _instances_table(instance_rows))


def _instances_table(figures: list[dict[str, Any]]) -> Table:
    return Table(
        ("Instance type", "Devices", "Network", "Host memory"),
        [
            (
                instance["name"],
                f"{instance['devices']} x {instance['device']}",
                f"{instance['inter_node_bytes_per_s'] * 8e-9:,.0f} Gb/s",
                wording.gib(instance["host_memory_gib"]),
            )
            for instance in figures
        ],
    )


def _presets_table(figures: list[dict[str, Any]]) -> Table:
    return Table(
        ("Preset", "Also", "Memory", "16-bit TFLOP/s", "Link in a node", "Lacks"),
        [
            (
                preset["name"],
                next((alias for alias in preset["aliases"] if len(alias) < len(preset["name"])), ""),
                wording.gib(preset["memory_gib"]),
                f"{max(preset['flops_per_s'].get(dtype, 0) for dtype in ('bf16', 'fp16')) / 1e12:,.0f}",
                f"{preset['intra_node_bytes_per_s'] / 1e9:g} GB/s",
                ", ".join(preset["lacks"]),
            )
            for preset in figures
        ],
    )
