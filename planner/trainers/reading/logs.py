"""What the logs of all trainers have in common."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import datetime
from itertools import pairwise
from typing import NamedTuple

from planner.trainers.reading.documents import Step

NUMBER = r"[0-9][0-9,]{0,18}(?:\.[0-9]{1,20})?"
TIME = r"[0-9]{4}-[0-9]{2}-[0-9]{2} [0-9]{2}:[0-9]{2}:[0-9]{2}(?:[,.][0-9]{3,6})?"

_SIZE = rf"({NUMBER}) (bytes|[KMG]iB)"
_GIB = {"bytes": 2**-30, "KiB": 2**-20, "MiB": 2**-10, "GiB": 1.0}
_OUT_OF_MEMORY = re.compile(
    r"(?:CUDA|HIP|XPU|NPU)(?:\s+error:)?\s+out\s+of\s+memory|OutOfMemoryError|failure\s+(?:2\s+)?'out of memory'"
    r"|\[CUDA\]: out of memory|CUBLAS_STATUS_ALLOC_FAILED|Failed to CUDA c?m?alloc"
)
# These are from Slurm, torchrun, DeepSpeed's launcher and PyTorch's allocator for the host.
_KILLED = re.compile(r"oom[-_]kill|Signal 9 \(SIGKILL\)|return code = -9\b|DefaultCPUAllocator: can't allocate")
_MESSAGE_LENGTH = 900
# PyTorch's message today, and before its release 2.1.
_FIGURES = {
    "tried_gib": rf"Tried to allocate {_SIZE}",
    "capacity_gib": rf"total capaci?ty of {_SIZE}|{_SIZE} total capacity",
    "free_gib": rf"{_SIZE} (?:is )?free",
    "allocated_gib": rf"{_SIZE} (?:is allocated by PyTorch|already allocated)",
    "unallocated_gib": rf"{_SIZE} is reserved by PyTorch but unallocated",
    "process_gib": rf"this process has {_SIZE}",
}


class OutOfMemory(NamedTuple):
    """The figures of PyTorch's message, as far as it has them. `unallocated_gib` is reserved, but holds no tensor."""

    position: int
    tried_gib: float | None = None
    capacity_gib: float | None = None
    free_gib: float | None = None
    allocated_gib: float | None = None
    unallocated_gib: float | None = None
    process_gib: float | None = None


def number(text: str) -> float:
    return float(text.replace(",", ""))


def out_of_memory(text: str) -> OutOfMemory | None:
    """Find the last such failure. Its figures come from the last message that has any, which may be wrapped."""
    found = [match.start() for match in _OUT_OF_MEMORY.finditer(text)]
    for start in reversed(found[-50:]):
        message, figures = " ".join(text[start : start + _MESSAGE_LENGTH].split()), {}
        for name, pattern in _FIGURES.items():
            if match := re.search(pattern, message):
                amount, unit = filter(None, match.groups())
                figures[name] = number(amount) * _GIB[unit]
        if figures:
            return OutOfMemory(found[-1], **figures)
    return OutOfMemory(found[-1]) if found else None


def was_killed(text: str) -> bool:
    """Tell whether a process ended as it does when the host runs out of memory."""
    return _KILLED.search(text) is not None


def timed_steps(lines: Iterable[tuple[int, str, str]]) -> Iterator[Step]:
    """Work out step times from lines that each have a position, a time of day and the number of a step."""
    first_seen: dict[int, tuple[int, datetime]] = {}
    for position, time, step in lines:
        with suppress(ValueError):
            first_seen.setdefault(int(step), (position, datetime.fromisoformat(time)))
    for (earlier, (_, start)), (later, (position, end)) in pairwise(first_seen.items()):
        if later > earlier and end > start:
            yield Step(position, (end - start).total_seconds() / (later - earlier))
