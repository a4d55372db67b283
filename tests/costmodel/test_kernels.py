import csv
import random
from dataclasses import replace
from pathlib import Path
from statistics import mean

import pytest

from cluster_specs import InputError
from cluster_specs.presets import find_preset, presets
from costmodel.kernels import kernel_seconds
from costmodel.records import Kernel

MATMULS = Path(__file__).parents[3] / "shared/data/micro/matmuls.csv"
A100, H100, H200 = (find_preset(name).device for name in ("A100", "H100", "H200"))


def matmul(m, n, k, batch=1, dtype="bf16"):
    return Kernel("matmul", 2 * batch * m * n * k, 2 * batch * (m * k + n * k + m * n), dtype, (batch, m, n, k))


def causal_attention(heads, seq, head_size=128, backward=False, dtype="bf16"):
    kind, matmuls = ("attention_backward", 5) if backward else ("attention", 2)
    flops, nbytes = matmuls * heads * seq * seq * head_size, 4 * matmuls * heads * seq * head_size
    return Kernel(kind, flops, nbytes, dtype, (heads, seq, seq, head_size))


def share_of_peak(device, kernel):
    return kernel.flops / kernel_seconds(device, kernel) / device.peak_flops(kernel.dtype)


@pytest.mark.parametrize(
    ("device", "kernel", "time_us"),
    [
        # From NVIDIA's aiconfigurator, and for attention from NVIDIA/cudnn-frontend.
        (A100, matmul(3072, 7168, 12288), 2289),
        (H100, matmul(4352, 8192, 2560), 248),
        (H100, matmul(256, 8192, 4096), 35),
        (H200, causal_attention(64, 8192), 1708),
        (H200, causal_attention(64, 8192, backward=True), 5083),
    ],
)
def test_published_kernels(device, kernel, time_us):
    assert kernel_seconds(device, kernel) == pytest.approx(time_us / 1e6, rel=0.12)


def test_never_faster_than_the_hardware_and_never_faster_for_more_work():
    rng = random.Random(0)
    for _ in range(1000):
        device = replace(
            rng.choice(presets()).device, compute_scale=rng.choice([1, 2]), memory_scale=rng.choice([1, 2])
        )
        dtype = rng.choice(device.flops_per_s)[0]
        make, sizes = rng.choice([(matmul, 4), (causal_attention, 3)])
        shape = [int(2 ** rng.uniform(0, 16)) for _ in range(sizes)]
        kernel = make(*shape, dtype=dtype)
        time_s = kernel_seconds(device, kernel)
        assert time_s > max(kernel.flops / device.peak_flops(dtype), kernel.nbytes / device.memory_bytes_per_s)
        shape[rng.randrange(sizes)] *= 2
        assert kernel_seconds(device, make(*shape, dtype=dtype)) >= time_s * (1 - 1e-9)


def test_training_shapes_beyond_the_measurements():
    assert 0.5 < share_of_peak(H100, matmul(1024, 1024, 10**6)) < 0.8  # a weight gradient
    scores = matmul(2048, 2048, 128, batch=64)  # plain attention, bound by writing its scores
    assert 1 < kernel_seconds(A100, scores) / (scores.nbytes / A100.memory_bytes_per_s) < 2
    assert share_of_peak(H100, causal_attention(64, 8192, 64)) < share_of_peak(H100, causal_attention(64, 8192, 128))
    assert 0.5 < share_of_peak(find_preset("MI300X").device, matmul(8192, 8192, 8192)) < 0.8


def test_each_scale_moves_its_own_kind_of_kernel():
    kernels = matmul(16384, 16384, 16384), Kernel("memory", 0, 1e10, "int64")
    for change, expected in (({"compute_scale": 0.5}, [2, 1]), ({"memory_scale": 0.5}, [1, 2])):
        slowdowns = [kernel_seconds(replace(H100, **change), each) / kernel_seconds(H100, each) for each in kernels]
        assert slowdowns == pytest.approx(expected, rel=0.01)


def test_an_empty_kernel_still_takes_time():
    for kernel in (matmul(0, 8, 8), Kernel("memory", 0, 0, "bool")):
        assert 1e-6 < kernel_seconds(H100, kernel) < 1e-5


def test_a_dtype_that_the_device_lacks_is_refused():
    with pytest.raises(InputError, match="fp8"):
        kernel_seconds(A100, matmul(8, 8, 8, dtype="fp8"))


@pytest.mark.skipif(not MATMULS.exists(), reason="needs the measured matmuls")
@pytest.mark.parametrize("gpu", ["A100-SXM-80GB", "H100-SXM-80GB", "H200", "B200"])
def test_measured_matmuls(gpu):
    device = find_preset(gpu).device
    rows = [
        row for row in csv.DictReader(MATMULS.read_text().splitlines()) if (row["gpu"], row["dtype"]) == (gpu, "bf16")
    ]
    ratios = [
        kernel_seconds(device, matmul(*(int(row[d]) for d in "mnk"))) * 1e6 / float(row["time_us"]) for row in rows
    ]
    assert mean(abs(ratio - 1) for ratio in ratios) < 0.1
