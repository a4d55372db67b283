"""The attributes of a miniature's ops. At their real values, a window or a padding id would never come into play."""

from collections.abc import Callable, Mapping
from math import prod
from typing import Any, NamedTuple

from planner.graph.ir import Block, Graph, Node, Sizes
from planner.ops.attention import without_flash


def _length(length: int, large: int, small: int) -> int:
    """A length that is shorter than its dimension stays shorter."""
    return length if length >= large else min(length, max(small // 2, min(2, small - 1)))


def _index(index: int, large: int, small: int) -> int:
    """Move an index to the last row, which the first device of a sharded table does not hold."""
    return small - 1


class _Scaling(NamedTuple):
    """An attribute is measured along a label of its op's rule. `shrink` takes it with that label's two sizes."""

    attribute: str
    label: str
    shrink: Callable[[int, int, int], int]


_SCALINGS = {
    "attention": _Scaling("window", "t", _length),
    "rotary": _Scaling("short_length", "s", _length),
    "embedding": _Scaling("padding_idx", "v", _index),
}


def small_attributes(graph: Graph, large: Sizes, small: Sizes) -> dict[Node, Mapping[str, Any]]:
    """Shrink the attributes that measure a dimension, and let a block's first repeats be those that differ."""
    attributes: dict[Node, Mapping[str, Any]] = {}
    for block, _ in graph.blocks:
        order = _distinct_repeats_first(block)
        for node in block.nodes:
            attributes[node] = {
                name: {"by_repeat": [_shrunk(node, name, value["by_repeat"][at], large, small) for at in order]}
                if _differs_by_repeat(value)
                else _shrunk(node, name, value, large, small)
                for name, value in node.attrs.items()
            }
            if node.op == "attention" and node.attrs.get("flash", True):
                attributes[without_flash(node)] = {**attributes[node], "flash": False}
    return attributes


def _differs_by_repeat(value: Any) -> bool:
    return isinstance(value, dict) and "by_repeat" in value


def _distinct_repeats_first(block: Block) -> list[int]:
    columns = [value["by_repeat"] for node in block.nodes for value in node.attrs.values() if _differs_by_repeat(value)]
    repeats = list(zip(*columns))
    return sorted(range(len(repeats)), key=lambda at: repeats[:at].count(repeats[at]))


def _shrunk(node: Node, name: str, value: Any, large: Sizes, small: Sizes) -> Any:
    scaling = _SCALINGS.get(node.op)
    if not scaling or scaling.attribute != name or value is None:
        return value
    factors = [node.factor_of[label] for label in node.labels(scaling.label)]
    before, after = prod(large[factor] for factor in factors), prod(small[factor] for factor in factors)
    return value if before == after else scaling.shrink(value, before, after)
