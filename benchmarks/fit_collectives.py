"""Refit the constants of costmodel/algorithms.py to measured collectives, and print the errors.

    python benchmarks/fit_collectives.py FOLDER

FOLDER holds collectives.csv, with the columns source, system, gpu, gpus_per_node, inter_node_gbps (of a node), nodes,
ranks, collective, bytes and time_us.
"""

import argparse
import csv
from collections import defaultdict
from math import log
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple

from cluster_specs import load_cluster
from cluster_specs.hardware import Latencies
from costmodel.algorithms import FITTED, NetworkConstants, Route, curves
from costmodel.least_squares import fit_positive
from costmodel.topology import Placement, place

LARGE_BYTES = 2**20
SMALL_WEIGHT = 0.25  # training spends its time in large messages
# The defaults are first of all for InfiniBand and RoCE. The Slingshot curves are erratic single runs, and EFA and TCPX
# have several times the latency; the owner of such a fabric should calibrate.
SYSTEM_WEIGHTS = {"polaris-a100": 0.15, "alps-gh200": 0.15, "aws-p4d": 0.5, "aws-p5": 0.5, "gcp-a3-mega": 0.5}

# What the table's columns do not say about a system.
PAIRS = {"islands": [{"devices": 2, "bandwidth": "300 GB/s"}]}
INTRA_NODE = {
    "pcie-a100-nvlink-pairs": PAIRS,
    "pcie-h100-nvlink-pairs": PAIRS,
    "alps-gh200": {"kind": "mesh"},
    "polaris-a100": {"kind": "mesh"},
}
NEAREST_PRESET = {"GH200": "H200", "H100-NVL": "H100-PCIe", "RTX-PRO-6000": "H100-PCIe"}
FAMILIES = {"polaris": "Slingshot", "alps": "Slingshot", "pcie": "PCIe", "gb200": "NVL72", "oci": "MI300X"}


class Measured(NamedTuple):
    family: str
    system: str
    label: str
    kind: str
    placement: Placement
    points: list[tuple[int, float]]


def read(folder: Path) -> list[Measured]:
    rows = defaultdict(list)
    with (folder / "collectives.csv").open(newline="") as file:
        for row in csv.DictReader(file):
            rows[" ".join(row[key] for key in ("source", "system", "nodes", "ranks", "collective"))].append(row)
    return [measured(label, curve) for label, curve in sorted(rows.items())]


def measured(label: str, rows: list[dict[str, str]]) -> Measured:
    row = rows[0]
    nodes, ranks, per_node, system = int(row["nodes"]), int(row["ranks"]), int(row["gpus_per_node"]), row["system"]
    family = FAMILIES.get(system.split("-")[0], "NVSwitch, one node" if nodes == 1 else "NVSwitch, several nodes")
    spec = {"nodes": nodes, "devices_per_node": per_node, "device": NEAREST_PRESET.get(row["gpu"], row["gpu"])}
    spec["intra_node"] = INTRA_NODE.get(system, {})
    if nodes > 1 and family != "NVL72":
        spec["inter_node"] = {"bandwidth": f"{float(row['inter_node_gbps']) / per_node} Gb/s"}
    members = [node * per_node + index for node in range(nodes) for index in range(ranks // nodes)]
    points = [(int(row["bytes"]), float(row["time_us"]) / 1e6) for row in rows]
    return Measured(family, system, label, row["collective"], place(load_cluster(spec), members, shared=False), points)


def ratios(curve: Measured, constants: NetworkConstants) -> list[tuple[int, float]]:
    choices = curves(curve.kind, Route(curve.placement, Latencies(), constants)).values()
    return [(nbytes, min(each.seconds(nbytes) for each in choices) / time_s) for nbytes, time_s in curve.points]


def fit(data: list[Measured]) -> NetworkConstants:
    def residuals(values: list[float]) -> list[float]:
        return [
            log(ratio) * (1 if nbytes >= LARGE_BYTES else SMALL_WEIGHT) * SYSTEM_WEIGHTS.get(curve.system, 1)
            for curve in data
            if not (curve.system == "pcie-l40s" and curve.placement.size > 2)  # that host collapses beyond a pair
            for nbytes, ratio in ratios(curve, NetworkConstants(*values))
        ]

    return NetworkConstants(*fit_positive(residuals, FITTED))


def error(curve: Measured, constants: NetworkConstants) -> float:
    return mean(abs(ratio - 1) for nbytes, ratio in ratios(curve, constants) if nbytes >= LARGE_BYTES)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--curves", action="store_true", help="print predicted over measured time for every point")
    arguments = parser.parse_args()
    data = read(arguments.folder)
    refitted = fit(data)
    print(f"{'constant':28}{'in use':>10}{'refitted':>10}")
    for name, old, new in zip(NetworkConstants._fields, FITTED, refitted):
        print(f"{name:28}{old:10.3g}{new:10.3g}")

    without = {system: fit([c for c in data if c.system != system]) for system in {curve.system for curve in data}}
    print("\nMean error of the median curve, from 1 MiB up")
    print(f"{'':28}{'curves':>8}{'in use':>10}{'refitted':>10}{'system left out':>18}{'worst curve':>14}")
    for family in sorted({curve.family for curve in data}):
        chosen = [curve for curve in data if curve.family == family]
        in_use = [error(curve, FITTED) for curve in chosen]
        anew = median(error(curve, refitted) for curve in chosen)
        left_out = median(error(curve, without[curve.system]) for curve in chosen)
        print(f"{family:28}{len(chosen):8}{median(in_use):10.1%}{anew:10.1%}{left_out:18.1%}{max(in_use):14.0%}")
    for curve in data if arguments.curves else ():
        print(f"{curve.label:60}", *(f"{log(n, 2):.0f}:{ratio:.2f}" for n, ratio in ratios(curve, refitted)))


if __name__ == "__main__":
    main()
