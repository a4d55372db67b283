"""Pipeline schedules, as tables of what each stage does in turn."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from costmodel.pipeline import BACKWARD, FORWARD, WEIGHT, Action, Table


def _alternating(stages: int, virtual: int, micro_batches: int, warm_up: Callable[[int], int]) -> Table:
    """Each stage starts with `warm_up` forwards, and then does one forward for each backward.

    With virtual stages, micro-batches go through the chunks in groups as large as the pipeline is deep.
    """
    groups = [range(start, min(start + stages, micro_batches)) for start in range(0, micro_batches, stages)]
    visits = [(lap, micro_batch) for group in groups for lap in range(virtual) for micro_batch in group]
    table = []
    for stage in range(stages):
        forward = [Action(FORWARD, lap * stages + stage, micro_batch) for lap, micro_batch in visits]
        backward = [Action(BACKWARD, (virtual - 1 - lap) * stages + stage, micro_batch) for lap, micro_batch in visits]
        ahead = min(warm_up(stage), len(visits))
        steady = [action for pair in zip(forward[ahead:], backward) for action in pair]
        table.append((*forward[:ahead], *steady, *backward[len(visits) - ahead :]))
    return tuple(table)


@lru_cache(maxsize=64)
def gpipe(stages: int, virtual: int, micro_batches: int) -> Table:
    return _alternating(stages, virtual, micro_batches, lambda stage: virtual * micro_batches)


@lru_cache(maxsize=64)
def one_f_one_b(stages: int, virtual: int, micro_batches: int) -> Table:
    return _alternating(stages, virtual, micro_batches, lambda stage: stages - stage - 1)


@lru_cache(maxsize=64)
def interleaved(stages: int, virtual: int, micro_batches: int) -> Table:
    return _alternating(stages, virtual, micro_batches, lambda stage: 2 * (stages - stage - 1) + (virtual - 1) * stages)


@lru_cache(maxsize=64)
def zero_bubble(stages: int, virtual: int, micro_batches: int) -> Table:
    """ZB-H1 of Qi et al. (2023): 1F1B, in which stage s lets its weight gradients lag s micro-batches behind."""
    table = []
    for stage, row in enumerate(one_f_one_b(stages, virtual, micro_batches)):
        actions = []
        for action in row:
            actions.append(action)
            if action.phase == BACKWARD and action.micro_batch >= stage:
                actions.append(Action(WEIGHT, stage, action.micro_batch - stage))
        table.append(
            (*actions, *(Action(WEIGHT, stage, i) for i in range(max(0, micro_batches - stage), micro_batches)))
        )
    return tuple(table)


class ScheduleKind(NamedTuple):
    table: Callable[[int, int, int], Table]
    has_virtual_stages: bool = False
    splits_backward: bool = False


SCHEDULES = {
    "gpipe": ScheduleKind(gpipe),
    "1f1b": ScheduleKind(one_f_one_b),
    "interleaved": ScheduleKind(interleaved, has_virtual_stages=True),
    "zero-bubble": ScheduleKind(zero_bubble, splits_backward=True),
}


def schedule_fault(name: str, stages: int, virtual: int, micro_batches: int) -> str | None:
    """Why a schedule cannot be made, if it cannot."""
    if virtual > 1 and stages == 1:
        return "virtual_stages needs a pipeline. Give pp above 1."
    if (virtual > 1) != SCHEDULES[name].has_virtual_stages:
        return f"the {name} schedule cannot have {virtual} virtual stages: interleaved takes 2 or more, the others 1."
    if virtual > 1 and micro_batches % stages:
        return f"the {name} schedule needs micro-batches ({micro_batches}) that divide by pp ({stages})."
    return None
