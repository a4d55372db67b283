"""Standard layouts as the rows of a table, whose columns are named as the flags are."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from costmodel.columns import Number
from planner.graph.ir import Array
from planner.program.switches import SWITCHES

_COUNTS = ("dp", "tp", "pp", "cp", "ep", "etp", "micro_batch", "virtual_stages", "zero_group")
_LISTED = ("sequence_parallel", "context_style", "recompute", "zero", "schedule")
# `job` counts the job's variants. `host` numbers the kinds of stage hardware, in the rows that the cost table prices.
_ROW = np.dtype(
    [*((key, np.int64) for key in _COUNTS), *((key, np.int8) for key in _LISTED), ("job", np.int16), ("host", np.int32)]
)

SPLIT = ("tp", "cp", "ep", "etp", "sequence_parallel", "context_style")
"""The columns that say how a layer is split. Most of the work of a cost table is done once for each split."""

Candidates = Array
"""A structured array. A switch whose values are listed has the position of its value in that list."""


def code(key: str, value: Any) -> int:
    """Return the number that stands for a switch's value in the table."""
    return int(_listed(key).index(value) if key in _LISTED else value)


def value_of(row: np.void, key: str) -> Any:
    return _listed(key)[row[key]] if key in _LISTED else int(row[key])


def flags_of(row: np.void) -> dict[str, Any]:
    """Return the options that make `estimate` price this layout."""
    flags = {key: value_of(row, key) for key in (*_COUNTS, *_LISTED)}
    return flags | {"zero_group": flags["zero_group"] or None}


def table_of(keys: Sequence[str], layouts: Sequence[Sequence[int]]) -> Candidates:
    rows = np.zeros(len(layouts), _ROW)
    return with_columns(rows, **dict(zip(keys, np.array(layouts).T))) if layouts else rows


def with_columns(rows: Candidates, **columns: Number) -> Candidates:
    changed = rows.take(np.arange(len(rows)))  # `copy` goes field by field, and is several times slower
    for key, column in columns.items():
        changed[key] = column
    return changed


def with_splits_of(rows: Candidates, others: Candidates) -> Candidates:
    """Keep the rows that split a layer as one of the others does, or that split no more than its experts."""
    keys, whole = list(SPLIT), rows["tp"] * rows["cp"] * rows["etp"] == 1
    kept = np.zeros(len(rows), bool)
    for other in others:
        kept |= (rows[keys] == other[keys]) | (whole & (rows["ep"] == other["ep"]))
    return rows.compress(kept)


class Distinct(NamedTuple):
    first: Array  # for each combination of values, the first row that has it
    number: Array  # for each row, which of the combinations it has


def distinct(columns: Sequence[Array]) -> Distinct:
    """Find the combinations of values that occur in these columns of counts."""
    key, limit = np.zeros(len(columns[0]), np.int64), 1
    for column in columns:
        size = int(column.max(initial=0)) + 1
        if limit * size >= 2**62:
            key, limit = np.unique(key, return_inverse=True)[1], len(key)
        if size > 1:
            key, limit = key * size + column, limit * size
    _, first, inverse = np.unique(key, return_index=True, return_inverse=True)
    return Distinct(first, inverse)


def grouped(columns: Sequence[Array]) -> Iterator[Array]:
    """Yield the positions of the rows that have each combination of these counts."""
    _, inverse = distinct(columns)
    if len(inverse):
        yield from np.split(np.argsort(inverse, kind="stable"), np.cumsum(np.bincount(inverse))[:-1])


def _listed(key: str) -> tuple[Any, ...]:
    values = SWITCHES[key].values
    assert isinstance(values, tuple)
    return values
