"""The matrix that `nvidia-smi topo -m` prints for one node, with whatever other output of that tool surrounds it."""

import re
from itertools import permutations, takewhile
from typing import Any, get_args

from cluster_specs.hardware import NvidiaArchitecture
from cluster_specs.importers.levels import PairLink, check_node_size, intra_node_data
from cluster_specs.inputs.errors import InputError, quoted, warn
from cluster_specs.inputs.files import plain_lines
from cluster_specs.inputs.units import format_bytes_per_s
from cluster_specs.presets import Preset, find_preset, is_same_device, presets

# The share of a slot's rate that each kind of PCIe path keeps. SYS (SOC in old drivers) crosses between the sockets.
_PCIE_SHARES = {"PIX": 1, "PXB": 1, "PHB": 1, "NODE": 1, "SYS": 0.7, "SOC": 0.7}
_UNDER_ONE_SWITCH = ("PIX", "PXB")
# What `nvidia-smi topo -p2p` says of two GPUs. All but the first mean that they cannot reach each other directly.
_PEER_STATUSES = ("OK", "CNS", "GNS", "TNS", "NS", "DR", "U")
# Between GPUs, even a superchip has only PCIe 5 besides NVLink: its faster link leads to its own CPU.
_FASTEST_PCIE_BYTES_PER_S = 64e9
_SLOWEST_NIC_BYTES_PER_S = 100e9 / 8
_GPU = re.compile(r"GPU\d+")
_NVLINK = re.compile(r"NV([1-9][0-9]?)")
# The product, in a line of `nvidia-smi -L` or in a row of the plain command's table.
_PRODUCT = re.compile(r"GPU \d+: (.{1,80}?) \(UUID|\| \d+ ((?:NVIDIA|Tesla|GeForce|Quadro) [^|]{1,80}?) O(?:n|ff) \|")

_Paths = dict[tuple[int, int], str]
_Table = tuple[list[str], list[list[str]]]


def cluster_data(text: str, preset: Preset | None) -> dict[str, Any]:
    lines = [line.split() for line in plain_lines(text)]
    gpus, nics, cells = _matrix(lines)
    paths = {(a, b): cells[gpus[a]][gpus[b]] for a, b in permutations(range(len(gpus)), 2)}
    preset = _named_device(lines, preset) or _guess_device(set(paths.values()))
    if preset.device.architecture not in get_args(NvidiaArchitecture):
        raise InputError(f"nvidia-smi describes NVIDIA GPUs, and {preset.device.name} is not one. Check the device.")
    return {
        "nodes": 1,
        "devices_per_node": len(gpus),
        "device": preset.device.name,
        "intra_node": _intra_node(len(gpus), paths, preset),
        "inter_node": _inter_node(gpus, nics, cells, preset),
        "host": _host(len(gpus), paths),
    }


def _intra_node(devices: int, paths: _Paths, preset: Preset) -> dict[str, Any]:
    name, pcie_bytes_per_s = preset.device.name, min(preset.host.link_bytes_per_s, _FASTEST_PCIE_BYTES_PER_S)
    all_links_bytes_per_s = preset.nvlinks * preset.nvlink_bytes_per_s

    def link(path: str) -> PairLink:
        if match := _NVLINK.fullmatch(path):
            if int(match[1]) > preset.nvlinks:
                raise InputError(f"the matrix shows {path}, but {name} has {preset.nvlinks} NVLinks. Check the device.")
            return PairLink(int(match[1]) * preset.nvlink_bytes_per_s, True)
        if path not in _PCIE_SHARES:
            raise InputError(f"{quoted(path)} is not a kind of link. Give the matrix as nvidia-smi printed it.")
        return PairLink(round(_PCIE_SHARES[path] * pcie_bytes_per_s), False)

    def is_mesh(each: PairLink, members: int) -> bool:
        # Behind a switch, every peer is shown with all of a device's links.
        return each.bytes_per_s * (members - 1) <= all_links_bytes_per_s

    links = {pair: link(path) for pair, path in paths.items()}
    slowest = min(links.values(), default=None)
    if slowest and preset.intra_node.kind == "switch":
        is_wired_in_full = slowest.bytes_per_s == all_links_bytes_per_s or is_mesh(slowest, devices)
        if not (slowest.is_nvlink and is_wired_in_full):
            warn(f"{name} has {preset.nvlinks} NVLinks to every peer, and the matrix shows fewer. Is it another part?")
    return intra_node_data(devices, links, is_mesh)


def _inter_node(gpus: list[str], nics: list[str], cells: dict[str, dict[str, str]], preset: Preset) -> dict[str, Any]:
    # NICs under a GPU's own PCIe switch carry the collectives. The others serve storage and the host.
    near = [nic for nic in nics if any(cells[gpu][nic] in _UNDER_ONE_SWITCH for gpu in gpus)]
    nic_bytes_per_s = max(preset.network_bytes_per_s, _SLOWEST_NIC_BYTES_PER_S) if nics else preset.network_bytes_per_s
    bandwidth, count = format_bytes_per_s(nic_bytes_per_s, bits=True), len(near or nics or gpus)
    warn(
        f"The matrix {'does not give the rate of its' if nics else 'lists no'} NICs, so {count} of {bandwidth} "
        "are assumed for a node. Correct inter_node before planning across nodes."
    )
    return {"bandwidth": bandwidth, "nics_per_node": count}


def _host(devices: int, paths: _Paths) -> dict[str, int]:
    """GPUs under one PCIe switch share its link to the host. An NVLink hides the PCIe path between its ends."""
    if any(_NVLINK.fullmatch(path) for path in paths.values()):
        return {}
    neighbours = [[b for b in range(devices) if paths.get((a, b)) in _UNDER_ONE_SWITCH] for a in range(devices)]
    return {"devices_per_link": 1 + max(map(len, neighbours))}


def _tables(lines: list[list[str]]) -> list[_Table]:
    """Find each header of GPUs, with the rows of GPUs below it."""
    tables: list[_Table] = []
    for words in lines:
        if words[:1] == ["GPU0"] and words[1:2] != ["X"]:
            tables.append((list(takewhile(lambda word: word not in ("CPU", "NUMA", "GPU"), words)), []))
        elif tables and words and _GPU.fullmatch(words[0]):
            tables[-1][1].append(words)
    return tables


def _matrix(lines: list[list[str]]) -> tuple[list[str], list[str], dict[str, dict[str, str]]]:
    """Return the GPUs, the NICs, and each GPU's path to each of them."""
    matrices = []
    for columns, rows in _tables(lines):
        statuses = {word for row in rows for word in row if word in _PEER_STATUSES}
        if not statuses:
            matrices.append((columns, rows))
        elif "OK" not in statuses:
            warn(
                "A table of 'topo -p2p' shows no peer access. If it is that for reads or writes, traffic passes "
                "through the host and is slower than assumed: calibrate the cluster with an nccl-tests log."
            )
    if not matrices:
        raise InputError("neither the matrix of 'nvidia-smi topo -m' nor Paddle's cluster JSON. Give one of those.")
    columns = matrices[0][0]
    gpus = [column for column in columns if _GPU.fullmatch(column)]
    check_node_size(len(gpus))
    cells: dict[str, dict[str, str]] = {}
    for own_columns, rows in matrices:
        for gpu, *paths in rows:
            row = dict(zip(own_columns, paths))
            if cells.setdefault(gpu, row) != row:
                raise InputError(f"{gpu} has two different rows. Give the matrix of one node.")
    for gpu in gpus:
        if any(column not in cells.get(gpu, ()) for column in columns) or cells[gpu][gpu] != "X":
            raise InputError(f"the row of {gpu} is missing or cut short. Give the whole matrix.")
    return gpus, [column for column in columns if column not in gpus], cells


def _named_device(lines: list[list[str]], chosen: Preset | None) -> Preset | None:
    """Return the preset that the user chose, or else the one that the text names."""
    matches = filter(None, (_PRODUCT.search(" ".join(words)) for words in lines))
    # The plain table cuts long names short, and what it drops may be what tells two parts apart.
    products = sorted({name for match in matches if not (name := match[1] or match[2]).endswith("...")})
    if chosen:
        if others := [product for product in products if not is_same_device(chosen.device.name, product)]:
            warn(f"The file names {quoted(others[0])}, but {chosen.device.name} is used, as --device says.")
        return chosen
    if len(products) > 1:
        raise InputError(f"the node holds {' and '.join(map(quoted, products))}. Choose one with --device.")
    return find_preset(products[0]) if products else None


def _guess_device(paths: set[str]) -> Preset:
    if paths == {"NV18"}:
        name = "H100-SXM-80GB"
    elif "NV12" in paths:
        name = "A100-SXM-80GB" if len(paths) == 1 else "A100-PCIe-80GB"
    elif {"NV1", "NV2"} <= paths:
        name = "V100-SXM-32GB"
    else:
        raise InputError(
            "the matrix does not name the GPU, and its links do not tell. "
            "Name it, like --device L40S, or add the output of 'nvidia-smi -L' to the file."
        )
    guess = find_preset(name)
    alike = [
        preset.device.name
        for preset in presets()
        if preset != guess and (preset.nvlinks, preset.intra_node.kind) == (guess.nvlinks, guess.intra_node.kind)
    ]
    warn(
        f"The matrix does not name the GPU. {name} is assumed from its links, which are also those of "
        f"{', '.join(alike)}. Give --device, or add the output of 'nvidia-smi -L' to the file."
    )
    return guess
