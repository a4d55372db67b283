"""Lookups by integer indices, and the positions of tokens."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cluster_specs.inputs.errors import InputError
from costmodel.records import Kernel
from planner.graph.ir import Array, Node
from planner.ops.local_op import LocalOp
from planner.ops.op import Gradient, Lookup, define
from spmd_rules.notation import Shape, declare, rule_of
from spmd_rules.rule import Rule


def _local_rows(local_op: LocalOp, ids: Array) -> tuple[Array, Array]:
    """Return each id's row in this device's shard of the table, and whether the shard has it at all."""
    held = local_op.index(local_op.node.labels("v"))
    rows = np.minimum(np.searchsorted(held, ids), len(held) - 1)
    return rows, held[rows] == ids


def _embedding(local_op: LocalOp, ids: Array, table: Array) -> Any:
    limit = local_op.full_count(local_op.node.labels("v"))
    if strays := ids[(ids < 0) | (ids >= limit)].tolist():
        raise InputError(f"{local_op.node.name} looks up the id {strays[0]}, but ids must be from 0 to {limit - 1}.")
    rows, present = _local_rows(local_op, ids)
    return table[rows] * present[..., None]


def _embedding_gradient(local_op: LocalOp, dy: Array, ids: Array) -> Array:
    """As in PyTorch, the padding row is looked up like any other, but gets no gradient."""
    rows, present = _local_rows(local_op, ids)
    if local_op.attrs.get("padding_idx") is not None:
        present = present & (ids != local_op.attrs["padding_idx"])
    gradient = np.zeros(local_op.input_shapes[1])
    np.add.at(gradient, rows[present], dy[present])
    return gradient


def _count_padding_from_start(shapes: Sequence[Shape], attrs: dict[str, Any]) -> dict[str, Any]:
    index = attrs.get("padding_idx") if len(shapes) > 1 else None  # or else for the rule to refuse
    return attrs | {"padding_idx": index + shapes[1][0]} if index is not None and -shapes[1][0] <= index < 0 else attrs


def _reads_only_rows(local_op: LocalOp, nbytes: float) -> list[Kernel]:
    return [Kernel("memory", 0.0, 2 * local_op.output_nbytes[0], local_op.dtype)]


define(
    "embedding",
    _embedding,
    [Gradient((1,), _embedding_gradient, (0,))],
    work=_reads_only_rows,
    prepare=_count_padding_from_start,
    lookup=Lookup(0, lambda node: node.labels("v")),
    heavy=True,
)


def _indexed_dimension(node: Node) -> tuple[str, ...]:
    return node.rule.inputs[0][node.attrs.get("axis", 0)]


def _gathered(local_op: LocalOp, indices: Array) -> tuple[Any, ...]:
    return (*[slice(None)] * (local_op.attrs.get("axis", 0) % len(local_op.input_shapes[0])), indices)


def _taken_along(local_op: LocalOp, indices: Array) -> tuple[Any, ...]:
    grid: list[Array] = list(np.indices(indices.shape, sparse=True))
    grid[local_op.attrs["axis"]] = indices
    return tuple(grid)


def _define_lookup(name: str, places: Any) -> None:
    def gradient(local_op: LocalOp, dy: Array, indices: Array) -> Array:
        dx = np.zeros(local_op.input_shapes[0])
        np.add.at(dx, places(local_op, indices), dy)
        return dx

    define(
        name,
        lambda local_op, x, indices: x[places(local_op, indices)],
        [Gradient((0,), gradient, (1,))],
        work=_reads_only_rows,
        dtype=lambda dtypes, attrs: dtypes[0],
        lookup=Lookup(1, _indexed_dimension),
    )


_define_lookup("gather", _gathered)
_define_lookup("take_along_axis", _taken_along)


@rule_of("positions")
def _positions_rule(shapes: list[Shape], shape: Sequence[int]) -> Rule:
    """The result is 0, 1, 2, ... in the one-dimensional `shape`."""
    return declare("-> s", shapes, sizes={"s": shape[0]})


define("positions", lambda local_op: local_op.index(local_op.node.labels("s")).copy(), [], dtype=lambda *_: "int64")


@rule_of("overlay")
def _overlay_rule(shapes: list[Shape], add: bool = False) -> Rule:
    """The second input replaces the first tokens, or is added to them. That is how images enter a decoder."""
    return declare("b s h, b i h -> b s h", shapes, whole="i", linear=((0, 1),))


def overlaid_tokens(local_op: LocalOp) -> tuple[Array, Array]:
    """Return which of this device's tokens are overlaid, and by which of the others."""
    tokens = local_op.index(local_op.node.labels("s"))
    covered = np.flatnonzero(tokens < local_op.size("i"))
    return covered, tokens[covered]


def _uncovered(local_op: LocalOp, x: Array) -> Array:
    rest = x.copy()
    if not local_op.attrs.get("add"):
        rest[:, overlaid_tokens(local_op)[0]] = 0
    return rest


def _overlay(local_op: LocalOp, x: Array, others: Array) -> Array:
    y, (covered, sources) = _uncovered(local_op, x), overlaid_tokens(local_op)
    y[:, covered] += others[:, sources]
    return y


def _overlay_gradient(local_op: LocalOp, dy: Array) -> Array:
    gradient, (covered, sources) = np.zeros(local_op.input_shapes[1]), overlaid_tokens(local_op)
    gradient[:, sources] = dy[:, covered]
    return gradient


define("overlay", _overlay, [Gradient((0,), _uncovered), Gradient((1,), _overlay_gradient)])
