"""What the search needs to know of a schedule, read off its table."""

from functools import lru_cache
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from costmodel.pipeline import BACKWARD, FORWARD, WEIGHT
from planner.graph.ir import Array
from planner.program.schedules import SCHEDULES
from planner.search.space import Pipeline

_FORWARD_SHARE = 1 / 3  # of a micro-batch's time: all that is left of the bubble once weight gradients fill it


class InFlight(NamedTuple):
    """By chunk, the micro-batches that await their backward pass at the peak, and those that await weight gradients."""

    ahead: Array
    lagging: Array


@lru_cache(maxsize=4096)
def in_flight(pipeline: Pipeline, stages: int, micro_batches: int) -> InFlight:
    short = min(micro_batches, 2 * stages)
    ahead, lagging = _in_flight(pipeline, stages, short)
    return InFlight(np.where(ahead == short, micro_batches, ahead), lagging)


@lru_cache(maxsize=1024)
def _in_flight(pipeline: Pipeline, stages: int, micro_batches: int) -> InFlight:
    kind = SCHEDULES[pipeline.schedule]
    counts = InFlight(*np.zeros((2, stages * pipeline.virtual_stages), dtype=int))
    for stage, row in enumerate(kind.table(stages, pipeline.virtual_stages, micro_batches)):
        leading = [action.chunk for action in takewhile(lambda action: action.phase == FORWARD, row)]
        counts.ahead[:] += np.bincount(leading, minlength=len(counts.ahead))
        if kind.splits_backward:
            last = max(at for at, action in enumerate(row) if action.phase == FORWARD)
            counts.lagging[stage] = sum((a.phase == BACKWARD) - (a.phase == WEIGHT) for a in row[:last])
    return counts


def bubble_share(pipeline: Pipeline) -> float:
    """The bubble, in units of (stages - 1) times a chunk's time for one micro-batch."""
    return _FORWARD_SHARE if SCHEDULES[pipeline.schedule].splits_backward else 1.0
