"""The time of one kernel on one device."""

from math import hypot

from cluster_specs import Device
from costmodel.records import Kernel


def kernel_seconds(device: Device, kernel: Kernel) -> float:
    memory_s = kernel.nbytes / (0.85 * device.memory_bytes_per_s * device.memory_scale)
    if kernel.kind == "memory":
        return 3e-6 + memory_s
    efficiency = {"matmul": 0.78, "attention": 0.62, "attention_backward": 0.52}[kernel.kind]
    return 3e-6 + hypot(memory_s, kernel.flops / (device.peak_flops(kernel.dtype) * efficiency * device.compute_scale))
