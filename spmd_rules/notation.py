"""Writing rules down, and the table of them.

In the notation `... (kv g) d, kv d -> ...`, commas part tensors, brackets hold the factors of one dimension,
`...` stands for leading dimensions that broadcast as in numpy, `()` for a dimension of size 1, and `.` for a scalar.
"""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from math import prod
from typing import Any

from spmd_rules.errors import ShardingError, suggest
from spmd_rules.rule import Dims, Rule

Shape = tuple[int, ...]
RuleFunction = Callable[..., Rule]

RULES: dict[str, RuleFunction] = {}

# Release 0.1 had no such ops, so a program may have its own of these names, which then replaces the built-in one.
_replaceable = {
    *("causal_conv", "gated_delta_rule", "gated_rms_norm", "overlay", "random", "relabel"),
    *("softplus", "state_space_scan", "top_keys"),
}
_LATER_OPS = frozenset(_replaceable)


def is_taken(op: str) -> bool:
    """Tell whether a user may not give this name to a new op."""
    return op in RULES and op not in _replaceable


def parse_notation(notation: str) -> tuple[tuple[Dims, ...], tuple[Dims, ...]]:
    if notation.count("->") != 1 or not re.fullmatch(r"[\w\s.,()]*->[\w\s.,()]*", notation):
        raise ShardingError(f"cannot read the rule {notation!r}; write it like 'm k, k n -> m n'")

    def tensors(side: str) -> tuple[Dims, ...]:
        texts = side.split(",") if side.strip() else []
        return tuple(
            tuple(tuple(dim.strip("()").split()) for dim in re.findall(r"\([^)]*\)|\.\.\.|\w+", text)) for text in texts
        )

    inputs, outputs = notation.split("->")
    return tensors(inputs), tensors(outputs)


def declare(
    notation: str,
    shapes: Sequence[Shape],
    whole: str | Iterable[str] = (),
    fixed: str | Iterable[str] = (),
    sizes: Mapping[str, int] | None = None,
    **traits: Any,
) -> Rule:
    """Make the rule for inputs of these shapes. `sizes` gives those that the shapes do not determine."""
    inputs, outputs = parse_notation(notation)
    if len(inputs) != len(shapes):
        raise ShardingError(f"takes {len(inputs)} inputs, not {len(shapes)}")
    known = dict(sizes or {})
    mismatch = ShardingError(f"the shapes {', '.join(map(str, shapes))} do not fit {notation!r}")

    spread: list[Dims] = []
    batch_rank = 0
    for dims, shape in zip(inputs, shapes):
        if ("...",) in dims:
            at, count = dims.index(("...",)), len(shape) - len(dims) + 1
            if count < 0:
                raise mismatch
            batch = tuple((f"_{count - i}",) if shape[at + i] > 1 else () for i in range(count))
            dims, batch_rank = dims[:at] + batch + dims[at + 1 :], max(batch_rank, count)
        if len(dims) != len(shape):
            raise mismatch
        spread.append(dims)

    # Dimensions of few factors first: they give the sizes that the others need.
    for dim, size in sorted((pair for t in zip(spread, shapes) for pair in zip(*t)), key=lambda pair: len(pair[0])):
        unknown = [label for label in dim if label not in known]
        if len(unknown) == 1:
            known[unknown[0]] = size // prod(known[label] for label in dim if label in known)
        if prod(known.get(label, 0) for label in dim) != size:
            raise mismatch

    batch = tuple((f"_{i}",) if f"_{i}" in known else () for i in range(batch_rank, 0, -1))
    results = [sum((batch if dim == ("...",) else (dim,) for dim in dims), ()) for dims in outputs]
    if missing := {label for dims in results for dim in dims for label in dim} - set(known):
        raise ShardingError(f"{notation!r} does not say how large {', '.join(sorted(missing))} is")

    def labels(given: str | Iterable[str]) -> frozenset[str]:
        names = set(given.split() if isinstance(given, str) else given)
        if "..." in names:
            names |= {label for dim in batch for label in dim}
        return frozenset(name for name in names if known.get(name, 1) > 1)

    def without_ones(tensors: Sequence[Dims]) -> tuple[Dims, ...]:
        return tuple(tuple(tuple(label for label in dim if known[label] > 1) for dim in dims) for dims in tensors)

    tensors = [sum(dims, ()) for dims in (*spread, *results)]
    # A label on a diagonal, or in only some of the outputs, cannot be cut.
    awkward = {label for flat in tensors for label in flat if flat.count(label) > 1}
    awkward |= {label for a in tensors[len(spread) :] for b in tensors[len(spread) :] for label in set(a) - set(b)}
    rigid = labels(whole) | labels(awkward)
    return Rule(without_ones(spread), without_ones(results), rigid, labels(fixed), sizes=known, **traits)


def register_rule(op: str, rule: str | RuleFunction, *, whole: str = "", replace: bool = False) -> None:
    """Add an op's rule: a notation with the labels that must stay `whole`, or a function of (shapes, **attrs)."""
    if is_taken(op) and not replace:
        raise ShardingError(f"{op} already has a rule; choose another name")
    if isinstance(rule, str):
        notation = rule
        if unknown := set(whole.split()) - {label for t in parse_notation(rule)[0] for dim in t for label in dim}:
            raise ShardingError(f"{op}: whole names {', '.join(sorted(unknown))}, which {rule!r} lacks")
        RULES[op] = lambda shapes, **_: declare(notation, shapes, whole)
    else:
        RULES[op] = rule
    _replaceable.discard(op)


def rule_of(*ops: str) -> Callable[[RuleFunction], RuleFunction]:
    """Make a decorator that enters a function as the rule of these built-in ops."""

    def register(function: RuleFunction) -> RuleFunction:
        for op in ops:
            if op in _LATER_OPS:
                RULES.setdefault(op, function)  # a user's rule may be there before the planner is imported
            else:
                register_rule(op, function)
        return function

    return register


def rule_for(op: str, shapes: Sequence[Sequence[int]], **attrs: Any) -> Rule:
    if op not in RULES:
        raise ShardingError(f"no rule for the op {op!r}; {suggest(op, RULES)}")
    try:
        return RULES[op]([tuple(shape) for shape in shapes], **attrs)
    except ShardingError as error:
        raise ShardingError(f"{op}: {error}") from None
    except (TypeError, IndexError, ZeroDivisionError) as error:
        takes = ", ".join(list(inspect.signature(RULES[op]).parameters)[1:]) or "none"
        raise ShardingError(f"{op}: bad inputs or attributes {attrs} ({error}); its attributes are: {takes}") from None


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ShardingError(f"axis {axis} is out of range for {rank} dimensions")
    return axis % rank


def axes_of(axes: int | Sequence[int] | None, rank: int) -> list[int]:
    """Return the axes as non-negative numbers, in the order given. None means all of them."""
    given = range(rank) if axes is None else [axes] if isinstance(axes, int) else axes
    result = [axis_of(axis, rank) for axis in given]
    if len(set(result)) != len(result):
        raise ShardingError(f"the axes {axes} name one dimension twice")
    return result


def dim_labels(rank: int, prefix: str = "d") -> list[str]:
    return [f"{prefix}{i}" for i in range(rank)]


def written(*tensors: Iterable[str]) -> str:
    """Write one side of a notation, from each tensor's dimensions."""
    return ", ".join(" ".join(dims) or "." for dims in tensors)
