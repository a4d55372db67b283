"""Where a group of ranks lies in a cluster: the levels of the interconnect that it crosses, and its share of each."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import ceil, lcm
from typing import NamedTuple

from cluster_specs.hardware import Cluster, Device, Island, Link, NodeGroup
from cluster_specs.inputs.errors import InputError
from costmodel.records import Group


class Tier(NamedTuple):
    """One level that a group crosses. The level joins units: devices, islands, scale-up domains or racks."""

    depth: int  # negative inside a scale-up domain, 0 between domains, and above that between racks
    link: Link
    hops: int  # steps of a ring through the group that cross this level and no higher one
    fanout: int  # the most units with members that one switch of this level joins
    peers: int  # the most members that one member reaches by this level and no lower one
    bytes_per_s: float  # the least that a unit can send on the group's behalf, nominally
    exchange_s_per_byte: float  # the nominal time of the busiest unit, when each member sends a byte to every other


class Placement(NamedTuple):
    size: int
    tiers: tuple[Tier, ...]
    devices: tuple[Device, ...]


class _Unit(NamedTuple):
    """A scale-up domain or a rack that holds members of the group."""

    first_node: int
    members: int
    bytes_per_s: float


def ranks_of(group: Group) -> list[int]:
    ranks = [group.first]
    for size, stride in group.axes:
        ranks = [rank + index * stride for index in range(size) for rank in ranks]
    return sorted(ranks)


def sibling_firsts(cluster: Cluster, group: Group, *, repeats: bool) -> set[int]:
    """The first ranks of the few groups in a mesh that can lie worst: one may straddle nodes where another does not.

    The group and those interleaved with it fill a tile of consecutive ranks. If the tile `repeats`, its copies
    follow it for as long as the kind of node stays the same.
    """
    reach = group.reach
    if group.first < 0 or group.first + reach >= cluster.devices or any(min(axis) < 1 for axis in group.axes):
        raise InputError(f"{group} does not lie within the {cluster.devices} devices of the cluster.")
    tile = max((size * stride for size, stride in group.axes), default=1)
    nodes, start, _ = next(span for span in cluster.spans() if group.first < span[1] + span[0].devices)
    domain = nodes.devices_per_domain
    stop = min(group.first + lcm(tile, domain), start + nodes.devices - tile + 1) if repeats else 0
    tiles = range(group.first, max(stop, group.first + 1), tile)
    firsts = {first for at in tiles for first in (at, max(at, min(at + tile, cluster.devices) - 1 - reach))}
    if len(cluster.node_groups) > 1:
        return firsts
    # Moving a group by whole racks changes nothing, and lets pipeline stages share their placements.
    period = nodes.devices_per_node * lcm(nodes.nodes_per_domain, *(rack.nodes for rack in cluster.occupied_racks))
    return {first % period for first in firsts}


def place(cluster: Cluster, ranks: Sequence[int], *, shared: bool) -> Placement:
    """Place sorted, distinct ranks. If `shared`, all other ranks use the network too, and each gets an equal share."""
    tiers: list[Tier] = []
    domains: list[_Unit] = []
    used: list[NodeGroup] = []
    for group, first_rank, first_node in cluster.spans():
        inside = ranks[bisect_left(ranks, first_rank) : bisect_left(ranks, first_rank + group.devices)]
        if local := [rank - first_rank for rank in inside]:
            used.append(group)
            tiers += _scale_up_tiers(group, local)
            domains += _domains(group, local, first_node, shared)
    if len(domains) > 1:
        tiers += _network_tiers(cluster, _slowest([group.inter_node for group in used]), domains, shared)
    return Placement(len(ranks), tuple(tiers), tuple(group.device for group in used))


def _scale_up_tiers(group: NodeGroup, ranks: list[int]) -> Iterator[Tier]:
    levels = (*group.islands, Island(group.devices_per_domain, group.intra_node))
    units, unit_devices = dict.fromkeys(ranks, 1), 1
    for depth, level in enumerate(levels, -len(levels)):
        ratio = level.devices // unit_devices
        members = Counter([rank // level.devices for rank in ranks])
        if len(members) < len(units):
            fanouts = [count for count in Counter(unit // ratio for unit in units).values() if count > 1]
            rate = level.link.bytes_per_s
            if level.link.kind == "mesh":  # only the wires that lead to other members are of use
                rate *= (min(fanouts) - 1) / (ratio - 1)
            peers = max(members[unit // ratio] - count for unit, count in units.items())
            yield Tier(depth, level.link, len(units) - len(members), max(fanouts), peers, rate, peers / rate)
        units, unit_devices = members, level.devices


def _domains(group: NodeGroup, ranks: list[int], first_node: int, shared: bool) -> list[_Unit]:
    # Even alone on the network, a device only uses the NICs nearest to it.
    nics_per_device = group.nics_per_node / group.devices_per_node
    nics_per_member = nics_per_device if shared else ceil(nics_per_device)
    members: Counter[int] = Counter()
    nics: dict[int, float] = {}
    for node, count in Counter([rank // group.devices_per_node for rank in ranks]).items():
        start = first_node + node - node % group.nodes_per_domain
        members[start] += count
        nics[start] = nics.get(start, 0) + min(group.nics_per_node, count * nics_per_member)
    return [_Unit(start, count, nics[start] * group.inter_node.bytes_per_s) for start, count in members.items()]


def _slowest(links: list[Link]) -> Link:
    """The kind of NIC that sets the pace where several meet."""
    return min(links, key=lambda link: (link.in_switch_reduction, link.bytes_per_s * (link.efficiency or 1)))


def _network_tiers(cluster: Cluster, link: Link, units: list[_Unit], shared: bool) -> Iterator[Tier]:
    size = sum(unit.members for unit in units)
    for depth, rack in enumerate((*cluster.occupied_racks, None)):
        by_rack: dict[int, list[_Unit]] = {}
        for unit in units:
            by_rack.setdefault(unit.first_node - unit.first_node % rack.nodes if rack else 0, []).append(unit)
        members = {start: sum(unit.members for unit in inside) for start, inside in by_rack.items()}
        # All that leaves a unit passes its own link, however far it then goes, so this level counts even without hops.
        yield Tier(
            depth=depth,
            link=link,
            hops=len(units) - len(by_rack),
            fanout=max(map(len, by_rack.values())),
            peers=max(members[start] - unit.members for start, inside in by_rack.items() for unit in inside),
            bytes_per_s=min(unit.bytes_per_s for unit in units),
            exchange_s_per_byte=max(unit.members * (size - unit.members) / unit.bytes_per_s for unit in units),
        )
        if rack is None or len(by_rack) == 1:
            return
        units = []
        for start, inside in by_rack.items():
            devices, nic_bytes_per_s = _capacity(cluster, start, rack.nodes)
            uplink = rack.uplink_bytes_per_s or nic_bytes_per_s / rack.oversubscription
            share = uplink * members[start] / devices if shared else uplink
            units.append(_Unit(start, members[start], min(share, sum(unit.bytes_per_s for unit in inside))))
        if rack.latency_s is not None:
            link = replace(link, latency_s=rack.latency_s)


def _capacity(cluster: Cluster, first_node: int, nodes: int) -> tuple[int, float]:
    """The devices in a rack, and the rate of all its NICs. A rack that is not full keeps the uplink of a full one."""
    held = [
        (group, max(0, min(first_node + nodes, start + group.nodes) - max(first_node, start)))
        for group, _, start in cluster.spans()
    ]
    rate = sum(count * group.network_bytes_per_s for group, count in held)
    return sum(count * group.devices_per_node for group, count in held), rate * nodes / sum(c for _, c in held)
