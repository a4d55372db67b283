"""Refit the constants of costmodel/kernels.py to measured kernels, and print the errors.

    python benchmarks/fit_kernels.py FOLDER

FOLDER holds matmuls.csv (gpu, dtype, m, n, k, time_us) and attention.csv (source, gpu, dtype, batch, seq, heads,
kv_heads, head_dim, causal, direction, time_us).
"""

import argparse
import csv
from collections.abc import Iterator
from math import log
from pathlib import Path
from statistics import geometric_mean, mean, median
from typing import NamedTuple

from cluster_specs import Device
from cluster_specs.presets import find_preset
from costmodel.kernels import (
    BY_ARCHITECTURE,
    SHARED,
    UNMEASURED,
    ArchitectureConstants,
    SharedConstants,
    roofline_seconds,
)
from costmodel.least_squares import fit_positive
from costmodel.records import DTYPE_BYTES, Kernel

LARGE_FLOPS = 1e10
# PyTorch's own flash kernel is not tuned for B200, and PyTorch's wrapper around cuDNN adds host time.
LEFT_OUT_SOURCES = ("cudnn-frontend/pyt_flash_attention", "cudnn-frontend/pyt_cudnn")


class Measured(NamedTuple):
    device: Device
    kernels: tuple[Kernel, ...]  # the one of interest comes first
    time_s: float

    @property
    def label(self) -> str:
        return f"{self.kernels[0].kind} {self.kernels[0].dtype}"


class Model(NamedTuple):
    by_architecture: dict[str, ArchitectureConstants]
    unmeasured: ArchitectureConstants
    shared: SharedConstants

    def ratio(self, point: Measured) -> float:
        own = self.by_architecture.get(point.device.architecture, self.unmeasured)
        return sum(roofline_seconds(point.device, kernel, own, self.shared) for kernel in point.kernels) / point.time_s


def read(folder: Path) -> Iterator[Measured]:
    for name, kernels_of in (("matmuls.csv", matmul_kernels), ("attention.csv", attention_kernels)):
        with (folder / name).open(newline="") as file:
            for row in csv.DictReader(file):
                if row["source"] not in LEFT_OUT_SOURCES:
                    yield Measured(find_preset(row["gpu"]).device, kernels_of(row), float(row["time_us"]) / 1e6)


def matmul_kernels(row: dict[str, str]) -> tuple[Kernel, ...]:
    m, n, k, dtype = int(row["m"]), int(row["n"]), int(row["k"]), row["dtype"]
    matmul = Kernel("matmul", 2 * m * n * k, (m + n) * k * DTYPE_BYTES[dtype] + 2 * m * n, dtype, (1, m, n, k))
    if dtype != "fp8":
        return (matmul,)
    # The measured time includes quantising the activations: one pass to find the scale, and one to cast.
    return matmul, Kernel("memory", 0, 2 * m * k, "bf16"), Kernel("memory", 0, 3 * m * k, "bf16")


def attention_kernels(row: dict[str, str]) -> tuple[Kernel, ...]:
    batch, seq, heads, kv_heads, size = (int(row[key]) for key in ("batch", "seq", "heads", "kv_heads", "head_dim"))
    flops = 4 * batch * heads * seq * seq * size / (2 if row["causal"] == "1" else 1)
    nbytes = 2 * batch * seq * size * (2 * heads + 2 * kv_heads)
    shape = (batch * heads, seq, seq, size)
    if row["direction"] == "bwd":
        return (Kernel("attention_backward", 2.5 * flops, 2 * nbytes, row["dtype"], shape),)
    attention = Kernel("attention", flops, nbytes, row["dtype"], shape)
    if not row["source"].startswith("aiconfigurator"):
        return (attention,)
    # These were measured through a serving layer, which also copies the keys and values into its cache.
    return attention, Kernel("memory", 0, 8 * batch * seq * size * kv_heads, row["dtype"])


def fit(data: list[Measured]) -> Model:
    names = sorted({point.device.architecture for point in data})
    width = len(ArchitectureConstants._fields)

    def model_of(values: list[float]) -> Model:
        rows = [ArchitectureConstants(*values[index * width : (index + 1) * width]) for index in range(len(names))]
        typical = ArchitectureConstants(*map(geometric_mean, zip(*rows)))
        return Model(dict(zip(names, rows)), typical, SharedConstants(*values[len(names) * width :]))

    def residuals(values: list[float]) -> list[float]:
        model = model_of(values)
        return [log(model.ratio(point)) for point in data]

    return model_of(fit_positive(residuals, [*(value for name in names for value in BY_ARCHITECTURE[name]), *SHARED]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--quick", action="store_true", help="skip the fits that leave one GPU out")
    arguments = parser.parse_args()
    data = list(read(arguments.folder))
    in_use, refitted = Model(dict(BY_ARCHITECTURE), UNMEASURED, SHARED), fit(data)
    for name, constants in {**refitted.by_architecture, "unmeasured": refitted.unmeasured}.items():
        print(f"{name:12}", ", ".join(f"{value:.3g}" for value in constants))
    print(", ".join(f"{name} = {value:.3g}" for name, value in refitted.shared._asdict().items()))

    print(f"\nMean error; large kernels are those above {LARGE_FLOPS / 1e9:.0f} GFLOP")
    print(f"{'':40}{'points':>7}{'in use':>9}{'refitted':>9}{'large':>9}{'bias':>9}{'large, GPU left out':>21}")
    for device in dict.fromkeys(point.device for point in data):
        without = None if arguments.quick else fit([point for point in data if point.device != device])
        for label in dict.fromkeys(point.label for point in data if point.device == device):
            points = [point for point in data if (point.device, point.label) == (device, label)]
            large = [point for point in points if point.kernels[0].flops > LARGE_FLOPS]
            bias = median(map(refitted.ratio, large)) - 1
            print(
                f"{device.name:16}{label:24}{len(points):7}{error(in_use, points):9.1%}{error(refitted, points):9.1%}"
                f"{error(refitted, large):9.1%}{bias:+9.1%}{f'{error(without, large):21.1%}' if without else ''}"
            )


def error(model: Model, points: list[Measured]) -> float:
    return mean(abs(model.ratio(point) - 1) for point in points)


if __name__ == "__main__":
    main()
