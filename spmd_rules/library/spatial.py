"""Convolution and pooling over [batch, channels, ...]. Space stays whole: cutting it would need halos."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from spmd_rules.errors import ShardingError
from spmd_rules.notation import Shape, declare, dim_labels, rule_of, written
from spmd_rules.rule import Rule

PerDim = int | Sequence[int]


class Window(NamedTuple):
    """A window's way along one dimension."""

    size: int
    stride: int
    dilation: int
    before: int
    after: int

    def steps(self, length: int) -> int:
        return (length + self.before + self.after - self.dilation * (self.size - 1) - 1) // self.stride + 1

    def length(self, steps: int) -> int:
        """Return the shortest length over which the window takes so many steps."""
        return (steps - 1) * self.stride + self.dilation * (self.size - 1) + 1 - self.before - self.after


def windows(rank: int, kernel: PerDim, stride: PerDim = 1, padding: PerDim = 0, dilation: PerDim = 1) -> list[Window]:
    """Describe a window along each dimension. `padding` is for both ends, or lists every start and then every end."""
    size, step, gap, pads = ([x] * rank if isinstance(x, int) else list(x) for x in (kernel, stride, dilation, padding))
    if not len(size) == len(step) == len(gap) == rank or len(pads) not in (rank, 2 * rank):
        raise ShardingError(f"kernel, stride, padding and dilation must describe {rank} dimensions")
    if rank < 1 or min(*size, *step, *gap) < 1 or min(pads) < 0:
        raise ShardingError("needs a spatial dimension, positive kernel, stride and dilation, and padding of 0 or more")
    return [Window(*values) for values in zip(size, step, gap, pads[:rank], pads[-rank:])]


def _space(shape: Shape, ways: list[Window]) -> tuple[list[str], list[str], dict[str, int]]:
    before, after = dim_labels(len(ways), "x"), dim_labels(len(ways), "y")
    sizes = {label: way.steps(length) for label, way, length in zip(after, ways, shape[2:])}
    if min(sizes.values()) < 1:
        raise ShardingError(f"the window is larger than the input {shape}")
    return before, after, sizes


@rule_of("conv")
def conv(shapes: list[Shape], stride: PerDim = 1, padding: PerDim = 0, dilation: PerDim = 1, groups: int = 1) -> Rule:
    """The inputs are x and a weight of [out channels, in channels / groups, ...]."""
    ways = windows(len(shapes[0]) - 2, shapes[1][2:], stride, padding, dilation)
    before, after, sizes = _space(shapes[0], ways)
    taps = dim_labels(len(ways), "k")
    notation = f"{written(['n', '(g i)', *before], ['(g o)', 'i', *taps])} -> {written(['n', '(g o)', *after])}"
    space = [*before, *after, *taps]
    return declare(notation, shapes, space, space, sizes | {"g": groups}, linear=((0,), (1,)))


@rule_of("conv_transpose")
def conv_transpose(
    shapes: list[Shape],
    stride: PerDim = 1,
    padding: PerDim = 0,
    dilation: PerDim = 1,
    groups: int = 1,
    output_padding: PerDim = 0,
) -> Rule:
    """The inputs are x and a weight of [in channels, out channels / groups, ...]."""
    ways = windows(len(shapes[0]) - 2, shapes[1][2:], stride, padding, dilation)
    extras = [output_padding] * len(ways) if isinstance(output_padding, int) else output_padding
    lengths = [way.length(steps) + extra for way, steps, extra in zip(ways, shapes[0][2:], extras)]
    if len(extras) != len(ways) or min(extras) < 0 or min(lengths) < 1:
        raise ShardingError(f"the padding {padding} and output_padding {output_padding} do not suit {shapes[0]}")
    before, after, taps = (dim_labels(len(ways), letter) for letter in "xyk")
    notation = f"{written(['n', '(g i)', *before], ['(g i)', 'o', *taps])} -> {written(['n', '(g o)', *after])}"
    space = [*before, *after, *taps]
    return declare(notation, shapes, space, space, dict(zip(after, lengths)) | {"g": groups}, linear=((0,), (1,)))


@rule_of("max_pool", "avg_pool")
def pool(shapes: list[Shape], kernel: PerDim, stride: PerDim | None = None, padding: PerDim = 0, **_: Any) -> Rule:
    before, after, sizes = _space(shapes[0], windows(len(shapes[0]) - 2, kernel, stride or kernel, padding))
    notation = f"{written(['n', 'c', *before])} -> {written(['n', 'c', *after])}"
    return declare(notation, shapes, before + after, before + after, sizes)
