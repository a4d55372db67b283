"""Ops that move elements without changing them, so any partial value passes through."""

from collections.abc import Sequence
from math import gcd, prod
from typing import Any

from spmd_rules.errors import ShardingError
from spmd_rules.layout import PARTIAL_OPS
from spmd_rules.notation import Shape, axes_of, axis_of, declare, dim_labels, rule_of, written
from spmd_rules.rule import Rule


def _moves(inputs: Sequence[Sequence[str]], outputs: Sequence[Sequence[str]], shapes: list[Shape], **more: Any) -> Rule:
    notation = f"{written(*inputs)} -> {written(*outputs)}"
    return declare(notation, shapes, linear=(tuple(range(len(inputs))),), commutes=PARTIAL_OPS, **more)


@rule_of("transpose")
def transpose(shapes: list[Shape], perm: Sequence[int] | None = None) -> Rule:
    labels = dim_labels(len(shapes[0]))
    order = axes_of(perm, len(labels)) if perm is not None else range(len(labels))[::-1]
    if len(order) != len(labels):
        raise ShardingError(f"{perm} is not an order of {len(labels)} dimensions")
    return _moves([labels], [[labels[i] for i in order]], shapes)


@rule_of("reshape")
def reshape(shapes: list[Shape], shape: Sequence[int]) -> Rule:
    """Both shapes are split into their common factors; what has none in common stays whole."""
    elements = prod(shapes[0])
    target = [elements // max(-prod(shape), 1) if size == -1 else size for size in shape]
    if prod(target) != elements or min(target, default=1) < 1 or list(shape).count(-1) > 1:
        raise ShardingError(f"cannot give {shapes[0]} the shape {tuple(shape)}")
    left = [list(shapes[0]), target]
    dims: list[list[list[str]]] = [[[] for _ in side] for side in left]
    sizes: dict[str, int] = {}
    tangled: list[str] = []
    done = [1, 1]

    def take(sides: Sequence[int], size: int) -> str:
        sizes[label := f"f{len(sizes)}"] = size
        for side in sides:
            at = next(i for i, rest in enumerate(left[side]) if rest > 1)
            dims[side][at].append(label)
            left[side][at] //= size
            done[side] *= size
        return label

    while min(done) < elements:
        heads = [next((rest for rest in side if rest > 1), 1) for side in left]
        if done[0] == done[1] and gcd(*heads) > 1:
            take((0, 1), gcd(*heads))
        else:
            behind = done.index(min(done))
            # Take no more than is needed to draw level, so that what follows can be shared again.
            needed = done[1 - behind] // gcd(*done)
            tangled.append(take((behind,), needed if needed > 1 and heads[behind] % needed == 0 else heads[behind]))
    before, after = ([f"({' '.join(dim)})" for dim in side] for side in dims)
    return _moves([before], [after], shapes, whole=tangled, fixed=tangled, sizes=sizes)


@rule_of("squeeze")
def squeeze(shapes: list[Shape], axes: int | Sequence[int] | None = None) -> Rule:
    shape, labels = shapes[0], dim_labels(len(shapes[0]))
    gone = [i for i, size in enumerate(shape) if size == 1] if axes is None else axes_of(axes, len(shape))
    if any(shape[i] != 1 for i in gone):
        raise ShardingError(f"the axes {axes} of {shape} are not all of size 1")
    return _moves([labels], [[label for i, label in enumerate(labels) if i not in gone]], shapes)


@rule_of("unsqueeze")
def unsqueeze(shapes: list[Shape], axes: int | Sequence[int]) -> Rule:
    labels = dim_labels(len(shapes[0]))
    result = list(labels)
    for axis in sorted(axes_of(axes, len(labels) + (1 if isinstance(axes, int) else len(axes)))):
        result.insert(axis, "()")
    return _moves([labels], [result], shapes)


@rule_of("expand")
def expand(shapes: list[Shape], shape: Sequence[int]) -> Rule:
    labels = dim_labels(len(shape))
    given = [label if size > 1 else "()" for label, size in zip(labels[len(shape) - len(shapes[0]) :], shapes[0])]
    return _moves([given], [labels], shapes, sizes=dict(zip(labels, shape)))


def _sections(
    rank: int, axis: int, sections: Sequence[int], unit: int
) -> tuple[list[str], list[list[str]], dict[str, Any]]:
    """Label a joined tensor and its parts. Their common factor `unit` can be cut, as the heads of a fused QKV are."""
    labels, at = dim_labels(rank), axis_of(axis, rank)
    counts = {"n": sum(sections) // unit} | {f"n{i}": size // unit for i, size in enumerate(sections)}
    joined, *parts = ([*labels[:at], f"({count} unit)", *labels[at + 1 :]] for count in counts)
    return joined, parts, {"whole": counts, "fixed": counts, "sizes": counts | {"unit": unit}}


@rule_of("concat")
def concat(shapes: list[Shape], axis: int = 0) -> Rule:
    at = axis_of(axis, len(shapes[0]))
    sizes = [shape[at] for shape in shapes]
    joined, parts, traits = _sections(len(shapes[0]), at, sizes, gcd(*sizes))
    return _moves(parts, [joined], shapes, **traits)


@rule_of("split")
def split(shapes: list[Shape], sections: int | Sequence[int], axis: int = 0, apart: bool = False) -> Rule:
    """`sections` is the parts' sizes, or the number of equal parts.

    Parts that are `apart` share no factor, so each can be cut in its own way afterwards, but the whole cannot be.
    They can also be resized, by whoever makes the whole their sum again.
    """
    size = shapes[0][axis_of(axis, len(shapes[0]))]
    sizes = [size // max(sections, 1)] * sections if isinstance(sections, int) else list(sections)
    if sum(sizes) != size or min(sizes) < 1:
        raise ShardingError(f"cannot split {size} into {sections}")
    joined, parts, traits = _sections(len(shapes[0]), axis, sizes, 1 if apart else gcd(*sizes))
    return _moves([joined], parts, shapes, **traits | ({"fixed": ()} if apart else {}))


@rule_of("slice")
def slice_(
    shapes: list[Shape],
    axes: Sequence[int],
    starts: Sequence[int],
    ends: Sequence[int],
    steps: Sequence[int] | None = None,
) -> Rule:
    shape, labels = shapes[0], dim_labels(len(shapes[0]))
    if not len(axes) == len(starts) == len(ends) == len(steps or axes) or 0 in (steps or ()):
        raise ShardingError("axes, starts, ends and steps must have one length, and no step may be 0")
    result = list(labels)
    sizes: dict[str, int] = {}
    for axis, start, end, step in zip(axes_of(axes, len(shape)), starts, ends, steps or [1] * len(axes)):
        taken = range(shape[axis])[start:end:step]
        if not taken:
            raise ShardingError(f"{start}:{end} of {shape[axis]} is empty")
        if taken != range(shape[axis]):
            result[axis] = f"part{axis}"
            sizes |= {labels[axis]: shape[axis], result[axis]: len(taken)}
    return _moves([labels], [result], shapes, whole=sizes, fixed=sizes, sizes=sizes)
