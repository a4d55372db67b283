"""One test's table of results, in whichever form it was read, and what it tells of the collective and its ranks."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from cluster_specs.inputs.errors import InputError

ELEMENT_BYTES = {
    **dict.fromkeys(("int8", "uint8", "char", "f8e4m3", "f8e5m2"), 1),
    **dict.fromkeys(("half", "bfloat16"), 2),
    **dict.fromkeys(("int32", "uint32", "int", "float"), 4),
    **dict.fromkeys(("int64", "uint64", "double"), 8),
}
# By the name of the program, without underscores. alltoallv sends unequal parts, so it is not one of these.
_KINDS = {
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "reducescatter": "reduce_scatter",
    "alltoall": "all_to_all",
    "broadcast": "broadcast",
    "sendrecv": "send_recv",
}
_UNEVEN = "alltoallv"


class NcclRun(NamedTuple):
    """One table of results. `points` are (bytes of the whole buffer, seconds out of place)."""

    kind: str
    ranks: int
    ranks_per_host: tuple[int, ...]  # empty if the log does not list them all
    device: str | None
    points: tuple[tuple[int, float], ...]
    failed: bool  # the test found wrong values in its own results


class Rank(NamedTuple):
    group: int
    host: str
    device: str


class Row(NamedTuple):
    """The time and the rates are those out of place."""

    nbytes: int
    elements: int
    dtype: str
    op: str | None  # old versions print only the columns that the collective has
    root: int | None
    time_us: float
    algbw: float
    busbw: float
    wrong: tuple[float | None, ...]  # out of place, and in place if that was read; None where it was not checked


@dataclass
class Table:
    program: str | None = None
    ranks: dict[int, Rank] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)
    unread_rows: int = 0
    failed: bool = False
    stopped: bool = False
    has_cpu_times: bool = False

    def add(self, row: Row) -> None:
        """Add a row, unless its size was too small to deal out among the ranks, and so moved nothing."""
        if not (row.nbytes and row.elements):
            return
        if row.time_us > 0:
            self.rows.append(row)
        else:
            self.unread_rows += 1


def run_of(table: Table, file_name: str) -> NcclRun:
    if table.has_cpu_times:
        raise InputError("its times are those that the CPU took to launch each collective. Run it without -C 1.")
    if not table.rows:
        raise InputError("no table of nccl-tests results. Give the output of a test like all_reduce_perf.")
    if len({rank.group for rank in table.ranks.values()}) > 1:
        raise InputError("its ranks ran in several groups at once. Run it without NCCL_TESTS_SPLIT.")
    fastest = max(table.rows, key=lambda row: row.algbw)
    # Collectives that deal out the buffer print the count of one rank's share.
    shares = round(fastest.nbytes / (fastest.elements * ELEMENT_BYTES[fastest.dtype]))
    kind = _kind(table.program, fastest, shares, file_name)
    ranks = shares if shares > 1 else _ranks(kind, fastest, len(table.ranks))
    if ranks < 2:
        raise InputError("the test ran on one rank, so it measured no link. Run it on two or more.")
    hosts = Counter(rank.host for _, rank in sorted(table.ranks.items()))
    # Old versions print the largest rounding error in the column where new ones count wrong values.
    has_wrong_values = any(wrong >= 1 for row in table.rows for wrong in row.wrong if wrong is not None)
    return NcclRun(
        kind=kind,
        ranks=ranks,
        ranks_per_host=tuple(hosts.values()) if len(table.ranks) == ranks else (),
        device=next((rank.device for rank in table.ranks.values()), None),
        points=tuple((row.nbytes, row.time_us / 1e6) for row in table.rows),
        failed=table.failed or has_wrong_values,
    )


def _named_kind(name: str) -> str | None:
    if _UNEVEN in re.sub("[-_](?=to|all)", "", name.lower()):
        return _UNEVEN
    return next((kind for word, kind in _KINDS.items() if word in re.sub("[-_]", "", name.lower())), None)


def _kind(program: str | None, row: Row, shares: int, file_name: str) -> str:
    kind = _named_kind(program) if program else _kind_by_columns(row, shares, _named_kind(file_name))
    if kind is None or kind == _UNEVEN:
        raise InputError(f"this collective is not modelled. Give a log of one of {', '.join(_KINDS.values())}.")
    return kind


def _kind_by_columns(row: Row, shares: int, named: str | None) -> str | None:
    """Most versions do not name the collective, but its columns give it away. Failing that, the file's name may."""
    reduces = row.op not in (None, "none")
    if named == _UNEVEN or (row.op is None and row.root == -1):  # only hypercube leaves its op blank
        return None
    if row.root not in (None, -1):
        return None if reduces or shares > 1 else "broadcast"
    if reduces and shares > 1:
        return "reduce_scatter"
    if reduces and row.busbw > 1.1 * row.algbw:
        return "all_reduce"
    # all_to_all and send_recv cannot work in place, so that result alone goes unchecked.
    in_place, other = ("all_gather", "all_to_all") if shares > 1 else ("all_reduce", "send_recv")
    match row.wrong:
        case (float(), float()):
            return in_place
        case (float(), None):
            return other
    if named not in (in_place, other):
        raise InputError(f"the table could be of {in_place} or of {other}. Put which in the file's name.")
    return named


def _ranks(kind: str, row: Row, listed: int) -> int:
    # For all_reduce, busbw is algbw x 2(n - 1)/n, as far as the five digits that are printed tell.
    rounding = 0.02 + 2e-4 * row.busbw
    if listed and (kind != "all_reduce" or abs(row.busbw - row.algbw * 2 * (listed - 1) / listed) <= rounding):
        return listed
    if kind == "all_reduce" and 2 * row.algbw - row.busbw > 0.1:
        return round(2 * row.algbw / (2 * row.algbw - row.busbw))
    raise InputError("the number of ranks cannot be told. Keep all the '# Rank' lines of the log.")
