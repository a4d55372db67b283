"""The devices that are known by name, from the table in devices.csv."""

import csv
import re
from functools import cache, lru_cache
from importlib.resources import files
from typing import NamedTuple, cast

from cluster_specs.hardware import Architecture, Device, Host, Link, LinkKind
from cluster_specs.inputs.errors import InputError, did_you_mean, quoted
from cluster_specs.inputs.units import parse_bytes, parse_bytes_per_s, parse_flops_per_s
from cluster_specs.schema import FlopsSpec

# Words that drivers and vendors add to a name, and that never tell two products apart.
_FILLER = frozenset(
    {"nvidia", "tesla", "geforce", "amd", "instinct", "google", "aws", "intel"}
    | {"gpu", "generation", "edition", "oam", "vf", "graphics", "device"}
)
# The runtime reports somewhat less than the nominal size, and tools differ in whether they count GB or GiB.
_MEMORY_TOLERANCE = 0.1


class Preset(NamedTuple):
    """A device with the server that it is usually found in."""

    device: Device
    aliases: tuple[str, ...]
    intra_node: Link
    domain_devices: int | None
    nvlinks: int  # of one device, with those that a bridge would use
    nvlink_bytes_per_s: float  # of one link
    network_bytes_per_s: float  # for each device, where the cluster does not say
    host: Host  # of a node with one device
    unconfirmed: tuple[str, ...]  # the table's columns that no source gave for this device

    @property
    def names(self) -> tuple[str, ...]:
        return self.device.name, *self.aliases

    def has_memory_near(self, memory_gb: float) -> bool:
        return abs(memory_gb * 2**30 / self.device.memory_bytes - 1) < _MEMORY_TOLERANCE


def packaged_rows(file_name: str) -> list[dict[str, str]]:
    lines = files("cluster_specs").joinpath(file_name).read_text(encoding="utf-8").splitlines()
    return list(csv.DictReader(line for line in lines if not line.startswith("#")))


@cache
def presets() -> tuple[Preset, ...]:
    return tuple(map(_preset, packaged_rows("devices.csv")))


def _preset(row: dict[str, str]) -> Preset:
    device = Device(
        name=row["name"],
        memory_bytes=parse_bytes(f"{row['memory_gib']} GiB"),
        memory_bytes_per_s=parse_bytes_per_s(f"{row['memory_GBps']} GB/s"),
        flops_per_s=tuple((d, parse_flops_per_s(f"{row[d]} TFLOP/s")) for d in FlopsSpec.model_fields if row[d]),
        architecture=cast(Architecture, row["architecture"]),
    )
    return Preset(
        device=device,
        aliases=tuple(row["aliases"].split()),
        intra_node=Link(
            kind=cast(LinkKind, row["link"]),
            bytes_per_s=parse_bytes_per_s(f"{row['link_GBps']} GB/s"),
            in_switch_reduction=bool(row["in_switch_reduction"]),
        ),
        domain_devices=int(row["domain_devices"]) if row["domain_devices"] else None,
        nvlinks=int(row["nvlinks"] or 0),
        nvlink_bytes_per_s=float(row["nvlink_GBps"] or 0) * 1e9,
        network_bytes_per_s=parse_bytes_per_s(f"{row['network_gbps']} Gb/s"),
        host=Host(
            memory_bytes=parse_bytes(f"{row['host_gib']} GiB"),
            link_bytes_per_s=parse_bytes_per_s(f"{row['host_GBps']} GB/s"),
            devices_per_link=int(row["devices_per_host_link"]),
        ),
        unconfirmed=tuple(row["unconfirmed"].split()),
    )


def find_preset(name: str) -> Preset:
    """Return the preset that `recognise` finds. The error for any other name suggests no different product."""
    if preset := recognise(name):
        return preset
    known = [each for preset in presets() for each in preset.names]
    if mistyped := [each for each in known if _without_slips(each) == _without_slips(name)]:
        hint = did_you_mean(name, mistyped)
    elif variants := [preset.device.name for preset in presets() if _model(preset) in _words(name)]:
        hint = f" It is not taken for {' or '.join(variants)}."
    else:
        hint = ""
    raise InputError(
        f"unknown device {quoted(name)}.{hint} 'plan-model cluster list' shows the presets. "
        "For any other device, give its memory, memory_bandwidth and flops under device in a cluster file."
    )


def recognise(product: str, memory_gb: float = 0) -> Preset | None:
    """Find the preset that a name stands for, as a user types it or a driver reports it: 'Tesla V100-SXM2-16GB'.

    Every word must belong to the preset, so 'H100 NVL' is no 'H100', and 'RTX 3090 Ti' is nothing that is known.
    `memory_gb` chooses among the sizes of a product whose name does not give one.
    """
    words = _words(product)
    for preset in presets():
        if memory_gb and not preset.has_memory_near(memory_gb):
            continue
        spellings = [_words(name) for name in preset.names]
        own = frozenset().union(*spellings)
        implied = {word for word in own if memory_gb and word.endswith("gb")}
        is_spelt_out = words <= own and any(spelling <= words | implied for spelling in spellings)
        if is_spelt_out or _joined(product) in map(_joined, preset.names):
            return preset
    return None


def is_same_device(first: str, second: str) -> bool:
    """Tell whether two names stand for one product, which need not have a preset."""
    preset = recognise(first)
    return preset == recognise(second) if preset else _joined(first) == _joined(second)


def names_a_product(name: str) -> bool:
    """Drivers call a part that they do not know something like 'NVIDIA Graphics Device'."""
    return bool(_words(name))


@lru_cache(maxsize=1024)
def _words(name: str) -> frozenset[str]:
    text = re.sub(r"\b(\d+) ?gi?b?\b", r"\1gb", name.lower().replace("_", " "))
    text = re.sub(r"\bsxm\d\b", "sxm", text).replace("pci-e", "pcie")
    return frozenset(re.findall(r"[^\s-]+", text)) - _FILLER


@lru_cache(maxsize=1024)
def _joined(name: str) -> str:
    """Return the name without separators and filler, for those who type 'rtx4090'."""
    filler = "|".join(_FILLER)
    return re.sub(rf"^({filler})+|({filler})+$", "", re.sub(r"[\s_-]", "", name.lower()))


def _without_slips(name: str) -> str:
    """Reduce a name so that a key struck twice, or an O for a zero, makes no difference."""
    return re.sub(r"(.)\1+", r"\1", _joined(name).replace("o", "0"))


def _model(preset: Preset) -> str:
    """Return the word that all the variants of a product share, such as 'h100'."""
    return next(word for word in preset.device.name.lower().split("-") if re.search(r"\d", word))
