"""Ops that rearrange, repeat, cut or join elements."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from planner.models.capture import Value
from planner.models.capture.no_rule import require
from planner.models.onnx.call import Call, Operand
from planner.models.onnx.translators.table import TRANSLATORS, translates

TRANSLATORS |= {
    "Identity": lambda call: call[0],
    "Transpose": lambda call: call.op("transpose", call[0], perm=call.setting("perm")),
    "Squeeze": lambda call: call.op("squeeze", call[0], axes=call.setting("axes", at=1)),
    "Unsqueeze": lambda call: call.op("unsqueeze", call[0], axes=call.setting("axes", at=1)),
    "Expand": lambda call: call.expand(call[0], np.broadcast_shapes(call[0].shape, call.setting("shape", at=1))),
}


@translates("Reshape")
def _reshape(call: Call) -> Value:
    x, copies = call[0], not call.setting("allowzero")
    shape = [x.shape[at] if size == 0 and copies else size for at, size in enumerate(call.setting("shape", at=1))]
    return call.reshape(x, shape)


@translates("Flatten")
def _flatten(call: Call) -> Value:
    shape, axis = call[0].shape, call.setting("axis", 1)
    return call.reshape(call[0], [prod(shape[:axis]), prod(shape[axis:])])


@translates("Split")
def _split(call: Call) -> Sequence[Operand]:
    axis, count = call.setting("axis", 0), len(call.node.output)
    length = call[0].shape[axis]
    part = -(-length // count)
    sections = call.setting("split", at=1) or [part] * (count - 1) + [length - part * (count - 1)]
    filled = [size for size in sections if size]
    parts = iter(call.capture.ops("split", call[0], sections=filled, axis=axis) if len(filled) > 1 else [call[0]])
    empty = np.zeros([0 if at == axis % len(call[0].shape) else n for at, n in enumerate(call[0].shape)], "float32")
    return [next(parts) if size else empty for size in sections]


@translates("Concat")
def _concat(call: Call) -> Value:
    parts = [call[at] for at, x in enumerate(call.operands) if x is not None and 0 not in x.shape]
    return call.op("concat", *parts, axis=call.setting("axis")) if len(parts) > 1 else parts[0]


@translates("Slice")
def _slice(call: Call) -> Value:
    starts, ends = call.setting("starts", at=1), call.setting("ends", at=2)
    axes, steps = call.setting("axes", list(range(len(starts))), at=3), call.setting("steps", at=4)
    return call.op("slice", call[0], axes=axes, starts=starts, ends=ends, steps=steps)


def _repeated(call: Call, repeats: Sequence[int], order: int) -> Value:
    """Repeat each dimension as a whole if `order` is 1, or each of its elements if `order` is -1."""
    shape = call[0].shape
    spaced = call.reshape(call[0], [size for length in shape for size in (1, length)[::order]])
    tiled = call.expand(spaced, [size for pair in zip(repeats, shape) for size in pair[::order]])
    return call.reshape(tiled, [times * length for times, length in zip(repeats, shape)])


TRANSLATORS["Tile"] = lambda call: _repeated(call, call.setting("repeats", at=1), 1)


@translates("Resize", "Upsample")
def _resize(call: Call) -> Value:
    """Only nearest-neighbour enlargement by whole factors has a rule."""
    require(call.setting("mode", "nearest") == "nearest" and not call.setting("axes"))
    require(call.setting("keep_aspect_ratio_policy", "stretch") == "stretch")
    if call.opset > 10:
        places = call.setting("coordinate_transformation_mode", "half_pixel")
        rounding = call.setting("nearest_mode", "round_prefer_floor")
        require(places == "asymmetric" if rounding == "floor" else places == "half_pixel" and rounding != "ceil")
    sizes = call.setting("sizes", at=3)
    scales = (
        [a / b for a, b in zip(sizes, call[0].shape)]
        if sizes
        else call.setting("scales", at=2 if call.opset > 10 else 1)
    )
    require(all(scale >= 1 and scale % 1 == 0 for scale in scales))
    return _repeated(call, list(map(int, scales)), -1)


@translates("Pad")
def _pad(call: Call) -> Value:
    x, pads = call[0], call.setting("pads", at=1)
    require(call.setting("mode", "constant") == "constant" and min(pads) >= 0)
    filling = np.array(call.setting("value", 0, at=2), "float64" if x.dtype == "float" else x.dtype).reshape(())
    for axis, *ends in zip(call.setting("axes", range(len(x.shape)), at=3), pads, pads[len(pads) // 2 :]):
        at = axis % len(x.shape)
        before, after = (np.broadcast_to(filling, (*x.shape[:at], n, *x.shape[at + 1 :])) for n in ends)
        parts: list[Any] = [part for part in (before, x, after) if part.shape[at]]
        x = call.op("concat", *parts, axis=at) if any(ends) else x
    return x
