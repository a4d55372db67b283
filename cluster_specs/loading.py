"""From a file, the short form or a mapping to a Cluster: presets filled in, and the values checked together."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar

from cluster_specs.hardware import (
    INSTANCE_NAME,
    UNKNOWN_HOST,
    Cluster,
    Device,
    Host,
    Island,
    Latencies,
    Link,
    NodeGroup,
    Rack,
)
from cluster_specs.inputs.checking import Schema, check
from cluster_specs.inputs.errors import InputError, quoted, warn
from cluster_specs.inputs.files import PathLike
from cluster_specs.inputs.units import parse_count
from cluster_specs.instances import instance_name, instances
from cluster_specs.plausibility import doubts
from cluster_specs.presets import Preset, find_preset
from cluster_specs.schema import VERSION, ClusterFile, DeviceSpec, HostSpec, LinkSpec, NodeGroupSpec, RackSpec

# For one node of a device without a preset, whose network is never used unless the cluster is resized.
FALLBACK_NIC_BYTES_PER_S = 100e9 / 8
# A workstation with one card has more memory than a device's share of a server.
LEAST_ASSUMED_HOST_BYTES = 128 * 2**30

_TIMES = r"\s*[x*\u00d7]\s*"
_SHORT_FORM = re.compile(rf"(?:(-?\d+){_TIMES})?(-?\d+){_TIMES}([a-z0-9][\w -]*)", re.IGNORECASE)
_INSTANCE_FORM = re.compile(rf"(?:(-?\d+){_TIMES})?({INSTANCE_NAME})", re.IGNORECASE)
_Spec = TypeVar("_Spec", bound=Schema)


def load_cluster(cluster: Cluster | PathLike | Mapping[str, Any]) -> Cluster:
    """Read a cluster from a YAML file, a mapping, or a short form.

    The short forms are `4x8xH100` (nodes x devices x preset) and `4xp5.48xlarge` (nodes x a cloud's instance type).
    """
    if isinstance(cluster, Cluster):
        return cluster
    if isinstance(cluster, Mapping):
        return cluster_from_data(cluster, "cluster")
    if not isinstance(cluster, str | os.PathLike):
        raise InputError(f"A cluster is a YAML file, a mapping or a short form like 4x8xH100, not {quoted(cluster)}.")
    text = os.fspath(cluster)
    if not os.path.isfile(text) and (data := _short_form_data(text.strip())):
        return cluster_from_data(data, f"cluster {quoted(text)}")
    if not os.path.exists(text) and not re.search(r"[./\\]", text):
        raise InputError(
            f"cluster {quoted(text)}: no such file, and not a short form. "
            "Give a YAML file, nodes x devices a node x preset, like 4x8xH100, or instances, like 4xp5.48xlarge."
        )

    from cluster_specs.inputs.yaml_files import read_yaml

    return cluster_from_data(read_yaml(text), text, default_name=Path(text).stem)


def _short_form_data(text: str) -> dict[str, str] | None:
    if match := _INSTANCE_FORM.fullmatch(text):
        nodes, instance = match.groups("1")
        return {"nodes": nodes, "instance": instance}
    if match := _SHORT_FORM.fullmatch(text):
        nodes, devices_per_node, device = match.groups("1")
        return {"nodes": nodes, "devices_per_node": devices_per_node, "device": device}
    return None


def cluster_from_data(data: Mapping[str, Any], source: str, default_name: str | None = None) -> Cluster:
    # A newer file may have keys that are unknown here, so its version is looked at before them.
    if (version := _version(data)) > VERSION:
        raise InputError(
            f"{source}: version: the file is of version {version}, and this plan-model reads up to {VERSION}. "
            "Upgrade plan-model."
        )
    spec = check(ClusterFile, data, source)
    try:
        cluster = _cluster(spec, default_name)
    except InputError as error:
        raise InputError(f"{source}: {error}") from None
    for doubt in dict.fromkeys(doubts(cluster)):
        warn(f"{source}: {doubt}")
    return cluster


def _version(data: Mapping[str, Any]) -> int:
    try:
        return max((parse_count(data[key]) for key in data if str(key).lower() == "version"), default=VERSION)
    except InputError:
        return VERSION  # the schema reports it


def _cluster(spec: ClusterFile, default_name: str | None) -> Cluster:
    shared = _with_instance(spec)
    if spec.node_groups is None:
        groups = [_node_group(shared, networked=(spec.nodes or 1) > 1)]
    else:
        groups = []
        for index, group in enumerate(spec.node_groups):
            try:
                networked = len(spec.node_groups) > 1 or (group.nodes or 1) > 1
                groups.append(_node_group(_with_defaults(_with_instance(group), shared), networked))
            except InputError as error:
                raise InputError(f"node_groups[{index}].{error}") from None
        if spec.nodes not in (None, total := sum(group.nodes for group in groups)):
            raise InputError(f"nodes: {spec.nodes}, but node_groups hold {total}. Leave nodes out.")
    if spec.version == 1:
        # Version 1 knew no blocks: its jobs fill each domain before the next, and its plans were chosen so.
        groups = [replace(group, block_devices=group.block_devices or group.domain_devices) for group in groups]
    given = spec.latency
    latencies = Latencies(
        given.base.ring, given.base.tree, given.intra.ring, given.intra.tree, given.inter.ring, given.inter.tree,
        given.switch,
    )  # fmt: skip
    name = spec.name or default_name or _short_name(spec, groups)
    return Cluster(name, tuple(groups), _racks(spec.racks, groups), latencies)


def _short_name(spec: ClusterFile, groups: list[NodeGroup]) -> str:
    if spec.instance and spec.node_groups is None:
        return f"{spec.nodes}x{instance_name(spec.instance)}"
    return "+".join(f"{group.nodes}x{group.devices_per_node}x{group.device.name}" for group in groups)


def _with_instance(spec: NodeGroupSpec) -> NodeGroupSpec:
    if spec.instance is None:
        return spec
    instance = instances()[instance_name(spec.instance)]
    if spec.device and instance.device:
        spec = spec.model_copy(update={"device": _inherit(spec.device, instance.device)})
    return _with_defaults(spec, instance)


def _with_defaults(spec: NodeGroupSpec, defaults: NodeGroupSpec) -> NodeGroupSpec:
    """Fill in what a group leaves out. The device is taken whole, and the links and the host key by key."""
    parts = {key: _inherit(getattr(spec, key), getattr(defaults, key)) for key in ("intra_node", "inter_node", "host")}
    return _inherit(spec, defaults, "devices_per_node", "device").model_copy(update=parts)


def _inherit(spec: _Spec, defaults: Schema, *keys: str) -> _Spec:
    left_out = set(keys or defaults.model_fields_set) - spec.model_fields_set
    return spec.model_copy(update={key: getattr(defaults, key) for key in left_out})


def _missing(field: str, example: str) -> InputError:
    return InputError(f"{field}: is missing. Add it, like '{field.rpartition('.')[2]}: {example}'.")


def _node_group(spec: NodeGroupSpec, networked: bool) -> NodeGroup:
    if spec.nodes is None:
        raise _missing("nodes", "1")
    if spec.devices_per_node is None:
        raise _missing("devices_per_node", "8")
    if spec.device is None:
        raise _missing("device", "H100")
    try:
        preset = None if spec.device.preset is None else find_preset(spec.device.preset)
    except InputError as error:
        raise InputError(f"device: {error}") from None
    device, per_node = _device(spec.device, preset), spec.devices_per_node
    inside, between = spec.intra_node, spec.inter_node
    if not preset and inside.bandwidth is None and per_node > 1:
        raise _missing("intra_node.bandwidth", "450 GB/s")
    if not preset and between.bandwidth is None and networked:
        raise _missing("inter_node.bandwidth", "400 Gb/s")
    if inside.domain_devices and inside.domain_devices % per_node:
        raise InputError(f"intra_node.domain_devices: must be a multiple of devices_per_node, which is {per_node}.")

    domain_devices = inside.domain_devices or (preset.domain_devices if preset else None)
    if inside.block_devices and not per_node <= inside.block_devices <= (domain_devices or 0):
        raise InputError(
            f"intra_node.block_devices: must be from devices_per_node, {per_node}, up to domain_devices, "
            f"{domain_devices or 'which is not given'}. It is the part of a scale-up domain that a job is given."
        )

    intra_node = preset.intra_node if preset else Link("switch", device.memory_bytes_per_s)
    if inside.kind not in (None, intra_node.kind):
        intra_node = Link(inside.kind, intra_node.bytes_per_s)
    nic = Link("network", preset.network_bytes_per_s if preset else FALLBACK_NIC_BYTES_PER_S)
    return NodeGroup(
        nodes=spec.nodes,
        devices_per_node=per_node,
        device=device,
        intra_node=_link(inside, intra_node),
        inter_node=_link(between, nic),
        nics_per_node=between.nics_per_node or per_node,
        islands=_islands(spec, per_node),
        domain_devices=domain_devices,
        block_devices=inside.block_devices,
        host=_host(spec.host, preset.host if preset else UNKNOWN_HOST, per_node),
    )


def _host(spec: HostSpec, of_one_device: Host, devices_per_node: int) -> Host:
    return Host(
        memory_bytes=spec.memory or max(devices_per_node * of_one_device.memory_bytes, LEAST_ASSUMED_HOST_BYTES),
        link_bytes_per_s=spec.bandwidth or of_one_device.link_bytes_per_s,
        devices_per_link=spec.devices_per_link or of_one_device.devices_per_link,
    )


def _overridden(**values: Any) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _device(spec: DeviceSpec, preset: Preset | None) -> Device:
    flops = (dict(preset.device.flops_per_s) if preset else {}) | _overridden(**dict(spec.flops))
    if preset:
        base = preset.device
    elif spec.memory and spec.memory_bandwidth and flops:
        base = Device("custom", spec.memory, spec.memory_bandwidth, ())
    else:
        needed = {"memory": spec.memory, "memory_bandwidth": spec.memory_bandwidth, "flops": flops}
        absent = [key for key, value in needed.items() if not value]
        raise InputError(f"device: {' and '.join(absent)} missing. Add them, or start from one like 'preset: H100'.")
    return replace(
        base,
        flops_per_s=tuple((dtype, flops[dtype]) for dtype, _ in spec.flops if dtype in flops),
        **_overridden(
            name=spec.name or None,
            memory_bytes=spec.memory,
            memory_bytes_per_s=spec.memory_bandwidth,
            architecture=spec.architecture,
            compute_scale=spec.compute_scale,
            memory_scale=spec.memory_scale,
        ),
    )


def _link(spec: LinkSpec, base: Link) -> Link:
    return replace(
        base,
        **_overridden(
            bytes_per_s=spec.bandwidth,
            latency_s=spec.latency,
            efficiency=spec.efficiency,
            in_switch_reduction=spec.in_switch_reduction,
        ),
    )


def _islands(spec: NodeGroupSpec, devices_per_node: int) -> tuple[Island, ...]:
    given = sorted(spec.intra_node.islands, key=lambda island: island.devices)
    sizes = [1, *(island.devices for island in given), devices_per_node]
    if given and not _nested(sizes):
        raise InputError(
            f"intra_node.islands: islands of {sizes[1:-1]} devices do not nest in a node of {devices_per_node}. "
            "Each size must be above 1, below the next and divide it."
        )
    return tuple(Island(each.devices, _link(each, Link(each.kind or "switch", each.bandwidth))) for each in given)


def _racks(specs: list[RackSpec], groups: list[NodeGroup]) -> tuple[Rack, ...]:
    given = sorted(specs, key=lambda rack: rack.nodes)
    if not _nested(sizes := [rack.nodes for rack in given]):
        raise InputError(f"racks: levels of {sizes} nodes do not nest. Each size must be below the next and divide it.")
    for rack in given:
        if rack.bandwidth and rack.oversubscription:
            raise InputError("racks: bandwidth and oversubscription both state the uplink. Keep one.")
        if (rack.oversubscription or 1) < 1:
            raise InputError("racks: oversubscription is below 1. Write 2 for an uplink of half the NICs' rate.")
        for group in groups:
            if rack.nodes % group.nodes_in_full_domain:
                raise InputError(
                    f"racks: {rack.nodes} nodes would cut a scale-up domain of {group.nodes_in_full_domain} nodes. "
                    "Use a multiple of that, or change intra_node.domain_devices."
                )
    return tuple(Rack(rack.nodes, rack.oversubscription or 1.0, rack.bandwidth, rack.latency) for rack in given)


def _nested(sizes: list[int]) -> bool:
    return all(inner < outer and outer % inner == 0 for inner, outer in pairwise(sizes))
