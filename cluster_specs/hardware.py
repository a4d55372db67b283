"""Hardware as frozen values. Ranks are numbered node by node, through the node groups in order."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from math import inf, isclose
from typing import Any, Literal

from cluster_specs.inputs.errors import InputError
from cluster_specs.inputs.units import parse_count

MAX_DEVICES = 2**20
# How Amazon and Google name their instance types. SageMaker puts "ml." before EC2's name.
INSTANCE_NAME = r"(?:ml\.)?[a-z][a-z0-9-]*\.\d*xlarge|[a-z]\d[a-z]?-[a-z]+gpu-\d+g"

NvidiaArchitecture = Literal["volta", "turing", "ampere", "ada", "hopper", "blackwell"]
Architecture = Literal[NvidiaArchitecture, "cdna", "tpu", "trainium", "gaudi", "other"]
LinkKind = Literal["switch", "mesh", "pcie", "network"]

_BLOCK_SCALED = {"mxfp8": "fp8", "nvfp4": "fp4"}


@dataclass(frozen=True)
class Device:
    """One rank's accelerator. The two scales multiply the throughput that the cost model would otherwise predict."""

    name: str
    memory_bytes: int
    memory_bytes_per_s: float
    flops_per_s: tuple[tuple[str, float], ...]
    architecture: Architecture = "other"
    compute_scale: float = 1.0
    memory_scale: float = 1.0

    @cached_property
    def vector_flops_per_s(self) -> float:
        """The rate of elementwise arithmetic: fp32 where it is known."""
        peaks = dict(self.flops_per_s)
        return peaks.get("fp32", min(peaks.values()))

    def supports(self, dtype: str) -> bool:
        """Tell whether matmuls can run in this dtype: a V100 has no bf16, and an A100 no fp8."""
        return dtype in dict(self.flops_per_s) or self._block_scaled_rate(dtype) is not None

    def _block_scaled_rate(self, dtype: str) -> float | None:
        """Tensor cores that scale blocks came with fp4. They run MXFP8 at the rate of fp8, and NVFP4 at that of fp4."""
        peaks = dict(self.flops_per_s)
        return peaks.get(_BLOCK_SCALED.get(dtype, "")) if "fp4" in peaks else None

    @property
    def has_flash_attention(self) -> bool:
        """Whether it has a flash kernel for 16-bit attention. NVIDIA's GPUs have one from Ampere on."""
        return self.architecture not in ("volta", "turing")

    @cached_property
    def has_halved_tensor_rate(self) -> bool:
        """Whether its tensor cores are held to twice its fp32 rate, as a GeForce's are. Kernels come close to that."""
        peaks = dict(self.flops_per_s)
        if self.architecture not in ("ampere", "ada", "blackwell") or not {"bf16", "fp32"} <= peaks.keys():
            return False
        return isclose(peaks["bf16"], 2 * peaks["fp32"], rel_tol=0.05)

    @cached_property
    def is_blackwell_ultra(self) -> bool:
        """Whether it is a B300 or a GB300. Only their fp4 is more than twice as fast as their fp8."""
        peaks = dict(self.flops_per_s)
        return self.architecture == "blackwell" and peaks.get("fp4", 0) > 2.5 * peaks.get("fp8", inf)

    @property
    def runs_cuda(self) -> bool:
        """Whether PyTorch can drive it as `cuda`, as it does AMD's GPUs too. An unknown kind is taken to."""
        return self.architecture not in ("tpu", "trainium", "gaudi")

    def peak_flops(self, dtype: str) -> float:
        """Return the dense FLOP/s. The rate of fp32 is without tensor cores; ask for tf32 to get theirs."""
        for known, peak in self.flops_per_s:
            if known == dtype:
                return peak
        if block_scaled := self._block_scaled_rate(dtype):
            return block_scaled
        if dtype in _BLOCK_SCALED:
            raise InputError(
                f"{self.name} cannot run {dtype}, which needs tensor cores that scale blocks, as Blackwell's do. "
                "Use another precision, or give device.flops.fp8 and fp4 in the cluster file."
            )
        raise InputError(
            f"{self.name} has no peak rate for {dtype}. Use one of {', '.join(dict(self.flops_per_s))}, "
            f"or give device.flops.{dtype} in the cluster file."
        )


@dataclass(frozen=True)
class Link:
    """One level of the interconnect, in one direction. The cost model has defaults, by kind, for what is None."""

    kind: LinkKind
    bytes_per_s: float
    latency_s: float | None = None
    efficiency: float | None = None
    in_switch_reduction: bool = False


@dataclass(frozen=True)
class Island:
    """Each run of `devices` consecutive devices in a node has a faster link of its own, as an NVLink pair does."""

    devices: int
    link: Link


@dataclass(frozen=True)
class Host:
    """A node's main memory, and the links to it. Each run of `devices_per_link` devices shares one link."""

    memory_bytes: int
    link_bytes_per_s: float  # nominal, in one direction
    devices_per_link: int = 1


# What is assumed for each device that has no preset: a PCIe 4 slot of its own.
UNKNOWN_HOST = Host(128 * 2**30, 32e9)


@dataclass(frozen=True)
class NodeGroup:
    """Identical nodes. `intra_node` is the rate of one device, and `inter_node` that of one NIC."""

    nodes: int
    devices_per_node: int
    device: Device
    intra_node: Link
    inter_node: Link
    nics_per_node: int
    islands: tuple[Island, ...] = ()
    domain_devices: int | None = None  # how many devices `intra_node` joins, where it reaches beyond the node
    block_devices: int | None = None  # how many of each domain's devices a job is given, if the cluster says
    host: Host = UNKNOWN_HOST

    def __post_init__(self) -> None:
        if self.domain_devices:  # a domain holds whole nodes, as a cluster file must state it
            whole = self.nodes_in_full_domain * self.devices_per_node
            object.__setattr__(self, "domain_devices", whole)
            object.__setattr__(self, "block_devices", self.block_devices and min(self.block_devices, whole))

    @property
    def devices(self) -> int:
        return self.nodes * self.devices_per_node

    @property
    def nodes_in_full_domain(self) -> int:
        return max(1, (self.domain_devices or 0) // self.devices_per_node)

    @property
    def devices_per_domain(self) -> int:
        return self.nodes_per_domain * self.devices_per_node

    @cached_property
    def nodes_per_domain(self) -> int:
        """How many nodes the job has in each scale-up domain.

        A job that spans domains without filling them is allotted blocks of a power of two, such as 16 of an NVL72's
        18 nodes, so that its groups do not straddle two domains.
        """
        if self.block_devices:
            return max(1, self.block_devices // self.devices_per_node)
        full = self.nodes_in_full_domain
        if self.nodes <= full or self.nodes % full == 0:
            return full
        return 1 << (full.bit_length() - 1)

    @property
    def host_bytes_per_s(self) -> float:
        """The nominal rate between one device and the host, while all the node's devices copy at once."""
        return self.host.link_bytes_per_s / min(self.host.devices_per_link, self.devices_per_node)

    @property
    def network_bytes_per_s(self) -> float:
        """The rate of one node, over all its NICs."""
        return self.nics_per_node * self.inter_node.bytes_per_s


@dataclass(frozen=True)
class Rack:
    """Each run of `nodes` consecutive nodes shares an uplink: a stated one, or their NICs over `oversubscription`."""

    nodes: int
    oversubscription: float = 1.0
    uplink_bytes_per_s: float | None = None
    latency_s: float | None = None


@dataclass(frozen=True)
class Latencies:
    """Latencies by algorithm, as Paddle's `alpha_latency` has them. A link's own latency takes precedence."""

    base_ring_s: float | None = None
    base_tree_s: float | None = None
    intra_ring_s: float | None = None
    intra_tree_s: float | None = None
    inter_ring_s: float | None = None
    inter_tree_s: float | None = None
    switch_s: float | None = None


@dataclass(frozen=True)
class Cluster:
    name: str
    node_groups: tuple[NodeGroup, ...]
    racks: tuple[Rack, ...] = ()  # smallest first
    latencies: Latencies = field(default_factory=Latencies)

    def __post_init__(self) -> None:
        if self.devices > MAX_DEVICES:
            raise InputError(f"{self.devices:,} devices are above the limit of {MAX_DEVICES:,}. Use fewer nodes.")

    @cached_property
    def _hash(self) -> int:
        return hash(self._values())

    def _values(self) -> tuple[Any, ...]:
        return tuple(getattr(self, each.name) for each in fields(self))

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        # Strings hash differently in each process, so the cached hash must not travel.
        return Cluster, self._values()

    @cached_property
    def devices(self) -> int:
        return sum(group.devices for group in self.node_groups)

    @property
    def nodes(self) -> int:
        return sum(group.nodes for group in self.node_groups)

    @property
    def devices_per_node(self) -> int:
        """The devices in each node of the first node group."""
        return self.node_groups[0].devices_per_node

    def spans(self) -> Iterator[tuple[NodeGroup, int, int]]:
        """Yield each node group, with its first rank and its first node."""
        first_rank = first_node = 0
        for group in self.node_groups:
            yield group, first_rank, first_node
            first_rank += group.devices
            first_node += group.nodes

    @cached_property
    def occupied_racks(self) -> tuple[Rack, ...]:
        """The racks, each counted in the job's own nodes: one that holds two domains holds two of the job's blocks."""
        group, *others = self.node_groups
        if others:
            return self.racks
        return tuple(
            replace(rack, nodes=max(1, rack.nodes // group.nodes_in_full_domain) * group.nodes_per_domain)
            for rack in self.racks
        )

    def device_at(self, rank: int) -> Device:
        return self.device_kinds(rank, rank + 1)[0]

    def device_kinds(self, first: int, stop: int) -> tuple[Device, ...]:
        """Return the distinct devices among the ranks from `first` up to, but not including, `stop`."""
        if not 0 <= first < stop <= self.devices:
            raise InputError(f"Ranks {first} to {stop - 1} are not within this cluster's 0 to {self.devices - 1}.")
        kinds: list[Device] = []
        for group, start, _ in self.spans():
            if start < stop and first < start + group.devices and group.device not in kinds:
                kinds.append(group.device)
        return tuple(kinds)

    def with_nodes(self, nodes: int) -> "Cluster":
        """Return the same hardware at another size. A mixed cluster can only shrink, and keeps its first nodes."""
        nodes = parse_count(nodes)
        if len(self.node_groups) == 1:
            groups = [replace(self.node_groups[0], nodes=nodes)]
        elif nodes > self.nodes:
            raise InputError(
                f"A mixed cluster of {self.nodes} nodes cannot grow to {nodes}: which kind would be added? "
                "List the nodes under node_groups."
            )
        else:
            groups = [replace(g, nodes=min(g.nodes, nodes - first)) for g, _, first in self.spans() if first < nodes]
        # A name in the short form states the size.
        states_size = re.match(rf"{self.nodes}x({self.devices_per_node}x|({INSTANCE_NAME})$)", self.name)
        name = self.name.replace(str(self.nodes), str(nodes), 1) if states_size else self.name
        return replace(self, name=name, node_groups=tuple(groups))

    def summary(self) -> dict[str, Any]:
        """Return the headline figures. Where node groups differ, each is the lowest among them."""
        groups = self.node_groups
        return {
            "name": self.name,
            "nodes": self.nodes,
            "devices": self.devices,
            "devices_per_node": self.devices_per_node,
            "device": " + ".join(device.name for device in self.device_kinds(0, self.devices)),
            "memory_gib": round(min(group.device.memory_bytes for group in groups) / 2**30, 6),
            "intra_node_bytes_per_s": min(group.intra_node.bytes_per_s for group in groups),
            "inter_node_bytes_per_s": min(group.network_bytes_per_s for group in groups),
            "host_memory_gib": round(min(group.host.memory_bytes for group in groups) / 2**30, 6),
            "host_bytes_per_s": min(group.host_bytes_per_s for group in groups),
        }

    def to_dict(self) -> dict[str, Any]:
        """Return plain data that `load_cluster` turns back into an equal cluster, without consulting any preset."""
        from cluster_specs.writing import cluster_data

        return cluster_data(self)

    def to_yaml(self) -> str:
        from cluster_specs.writing import cluster_yaml

        return cluster_yaml(self)
