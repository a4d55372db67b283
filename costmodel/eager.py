"""What an op costs beyond the program's one kernel, when PyTorch's primitives make it up.

The figures are counted from the usual formulas on 16-bit tensors; none is fitted.
"""

from typing import NamedTuple


class Composite(NamedTuple):
    """`passes` multiplies the fused kernel's memory traffic. Bytes are for each element of the op's first input."""

    launches: int
    passes: float
    saved_nbytes: float = 0.0
    backward_nbytes: float = 0.0


# The pass `fuse_norms` makes each of these one kernel.
COMPOSITES = {
    # To fp32, square, mean, scale, back to 16 bits, weight. The fp32 input and the normed tensor are saved.
    "rms_norm": Composite(launches=8, passes=9, saved_nbytes=4, backward_nbytes=12),
    # Negate a half, join the halves, two products and their sum.
    "rotary": Composite(launches=5, passes=5),
    # Between the two products of attention without a flash kernel: scale, mask and softmax.
    "attention": Composite(launches=3, passes=2.5),
}
