"""Ops that move elements without changing them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from planner.models.capture import Value
from planner.models.capture.matching import swapped
from planner.models.capture.no_rule import require
from planner.models.pytorch.aten.table import ATEN, Call, row

# Every result is cast to the dtype that PyTorch gives it, so conversions need nothing more.
row("alias clone contiguous lift_fresh_copy to _to_copy type_as")(lambda t, x, *_, **__: x)
row("view view_as _unsafe_view reshape reshape_as flatten unflatten squeeze unsqueeze")(lambda t, x, *_: t.reshape(x))
row("expand expand_as broadcast_to")(lambda t, x, *_, **__: t.expand(x))
row("t numpy_T")(lambda t, x: t.op("transpose", x))
row("transpose swapaxes swapdims")(lambda t, x, a, b: swapped(t.capture, x, a, b))
ATEN.update(
    copy=lambda t, target, source, *_: t.expand(source),
    mT=lambda t, x: swapped(t.capture, x, -2, -1),
    permute=lambda t, x, order: t.op("transpose", x, perm=list(order)),
    narrow=lambda t, x, dim, start, length: t.slice(x, dim, start % x.shape[dim], start % x.shape[dim] + length),
    select=lambda t, x, dim, index: t.reshape(t.slice(x, dim, index % x.shape[dim], index % x.shape[dim] + 1)),
)


@row("slice")
def _slice(t: Call, x: Value, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Value:
    return t.slice(x, dim, *slice(start, end, step).indices(x.shape[dim]))


@row("split split_with_sizes")
def _split(t: Call, x: Value, sizes: int | Sequence[int], dim: int = 0) -> tuple[Value, ...]:
    if isinstance(sizes, int):
        sizes = [min(sizes, x.shape[dim] - start) for start in range(0, x.shape[dim], sizes)]
    return t.capture.ops("split", x, sections=list(sizes), axis=dim) if len(sizes) > 1 else (x,)


@row("tensor_split")
def _tensor_split(t: Call, x: Value, places: int | Sequence[int], dim: int = 0) -> tuple[Value, ...]:
    """Empty parts are left off the end."""
    require(not isinstance(places, Value))
    sizes = [len(part) for part in np.array_split(range(x.shape[dim]), places)]
    return tuple(_split(t, x, np.trim_zeros(sizes, "b"), dim))


ATEN.update(
    chunk=lambda t, x, chunks, dim=0: _split(t, x, t.shape[dim], dim),
    unbind=lambda t, x, dim=0: tuple(t.reshape(part) for part in _split(t, x, 1, dim)),
)


@row("cat concat concatenate")
def _cat(t: Call, parts: Sequence[Value], dim: int = 0) -> Value:
    return t.op("concat", *(t.cast(part) for part in parts if 0 not in part.shape), axis=dim)


@row("stack")
def _stack(t: Call, parts: Sequence[Value], dim: int = 0) -> Any:
    return _cat(t, [t.op("unsqueeze", part, axes=[dim]) for part in parts], dim)


def _repeated(t: Call, x: Value, counts: Sequence[int], copies_first: bool) -> Value:
    """Each dimension that is repeated gets a new one beside it, which is expanded and merged with it."""
    single, many = [], []
    for size, count in zip((1,) * (len(counts) - len(x.shape)) + x.shape, counts):
        way = -1 if copies_first else 1
        single += [size, 1][::way] if count > 1 and size > 1 else [size]
        many += [size, count][::way] if count > 1 and size > 1 else [size * count]
    return t.reshape(t.expand(t.reshape(x, single), many))


ATEN["repeat"] = lambda t, x, counts: _repeated(t, x, counts, copies_first=True)


@row("repeat_interleave")
def _repeat_interleave(t: Call, x: Value, repeats: Any, dim: int, output_size: int | None = None) -> Value:
    require(isinstance(repeats, int) and dim is not None)
    return _repeated(t, x, [new // old for new, old in zip(t.shape, x.shape)], copies_first=False)


@row("upsample_nearest1d upsample_nearest2d upsample_nearest3d")
def _upsample_nearest(t: Call, x: Value, *_: Any) -> Value:
    require(not any(new % old for new, old in zip(t.shape, x.shape)))
    return _repeated(t, x, [new // old for new, old in zip(t.shape, x.shape)], copies_first=False)


@row("constant_pad_nd")
def _constant_pad(t: Call, x: Value, pads: Sequence[int], value: float | None = 0) -> Value:
    for axis, before, after in zip(reversed(range(len(x.shape))), pads[::2], pads[1::2]):
        x = t.slice(x, axis, max(0, -before), x.shape[axis] + min(0, after))
        edges = [
            [t.expand(t.cast(value or 0), (*x.shape[:axis], width, *x.shape[axis + 1 :]))] if width > 0 else []
            for width in (before, after)
        ]
        x = _cat(t, [*edges[0], x, *edges[1]], axis)
    return x


@row("pad")
def _pad(t: Call, x: Value, pads: Sequence[int], mode: str = "constant", value: float | None = None) -> Any:
    require(mode == "constant")
    return _constant_pad(t, x, pads, value)


@row("slice_scatter")
def _slice_scatter(
    t: Call, x: Value, new: Value, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Any:
    start, end, _ = slice(start, end).indices(x.shape[dim])
    if step > 1:  # every so many, as the even features are, are one column once the dimension is folded
        dim %= len(x.shape)
        require(new.shape[dim] * step == x.shape[dim] and start < step)
        folded = t.reshape(x, (*new.shape[: dim + 1], step, *x.shape[dim + 1 :]))
        return t.reshape(_select_scatter(t, folded, new, dim + 1, start), x.shape)
    before, after = ([t.slice(x, dim, a, b)] if a < b else [] for a, b in ((0, start), (end, x.shape[dim])))
    return _cat(t, [*before, new, *after], dim)


@row("select_scatter")
def _select_scatter(t: Call, x: Value, new: Value, dim: int, index: int) -> Any:
    index %= x.shape[dim]
    return _slice_scatter(t, x, t.op("unsqueeze", new, axes=[dim]), dim, index, index + 1)


def _triangle(t: Call, x: Value, kept: Any) -> Value:
    return t.op("where", kept, x, t.cast(0))


ATEN.update(
    tril=lambda t, x, diagonal=0: _triangle(t, x, np.tri(x.shape[-2], x.shape[-1], diagonal, dtype=bool)),
    triu=lambda t, x, diagonal=0: _triangle(t, x, ~np.tri(x.shape[-2], x.shape[-1], diagonal - 1, dtype=bool)),
)
