"""Sending activations to the stage of the next chunk, and their gradients back.

NCCL completes a send only when its receive has been posted, and keeps a group's calls in order. So all stages go
through the schedule in the same rounds, and after each, a stage posts that round's sends and receives as one batch.
"""

from collections import defaultdict, deque
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import torch
import torch.distributed as dist

from costmodel.pipeline import BACKWARD, FORWARD, Action, Table
from planner.program.placement import StagePlacement
from planner.program.tasks import MICRO_BATCH_PHASES, Phase
from planner.runtime.ranks import Rank, connect

_TOWARDS = {FORWARD: 1, BACKWARD: -1}


class Round(NamedTuple):
    """What a stage does in one round, if anything, and its later actions whose inputs other stages make in it."""

    action: Action | None
    fed: tuple[Action, ...]


@lru_cache(maxsize=8)
def rounds_of(table: Table, stage_of: tuple[int, ...], stage: int, differentiates: bool) -> list[Round]:
    """In each round, every stage does its next action if that has its input."""
    rows = [deque(action for action in row if differentiates or action.phase == FORWARD) for row in table]
    done, rounds = set[Action](), []

    def neighbour(action: Action, distance: int) -> Action | None:
        chunk = action.chunk + distance * _TOWARDS.get(action.phase, len(stage_of))
        return action._replace(chunk=chunk) if 0 <= chunk < len(stage_of) else None

    while any(rows):
        ready = [row for row in rows if row and ((before := neighbour(row[0], -1)) is None or before in done)]
        assert ready, "the schedule has a cycle"
        actions = {stage_of[row[0].chunk]: row.popleft() for row in ready}
        done.update(actions.values())
        following = (neighbour(action, 1) for other, action in actions.items() if other != stage)
        rounds.append(Round(actions.get(stage), tuple(x for x in following if x and stage_of[x.chunk] == stage)))
    return rounds


class _Batch(NamedTuple):
    """The messages must stay alive until the works are complete."""

    works: list[dist.Work]
    messages: list[torch.Tensor]

    def wait(self) -> None:
        while self.works:
            self.works.pop().wait()
        self.messages.clear()


class Links:
    """Neighbouring chunks on one stage hand their tensors over through the same queues, without a message."""

    def __init__(self, placement: StagePlacement, rank: Rank) -> None:
        self._stage_of, self._rank = placement.stage_of, rank
        self._posted: dict[bool, list[dist.P2POp]] = {True: [], False: []}  # by whether they are masks
        self._under_way: deque[_Batch] = deque()
        self._arriving: dict[tuple[Phase, int], deque[tuple[torch.Tensor, _Batch | None]]] = defaultdict(deque)
        self._batch = _Batch([], [])
        if placement.stages > 1:
            self._group = rank.group_of_stages(range(placement.stages))
            connect(self._group, rank.device)

    def send(self, phase: Phase, chunk: int, x: torch.Tensor, is_mask: bool = False) -> None:
        """Add a chunk's result to this round's batch, for the chunk that follows it in this phase."""
        receiver = chunk + _TOWARDS[MICRO_BATCH_PHASES.index(phase)]
        if self._stage_of[receiver] == self._rank.stage:
            self._arriving[phase, receiver].append((x, None))
        else:
            self._post(dist.isend, x.contiguous(), receiver, is_mask)

    def expect(self, phase: Phase, chunk: int, buffer: torch.Tensor, is_mask: bool = False) -> None:
        """Add to this round's batch a tensor from the chunk that precedes a chunk in this phase."""
        self._post(dist.irecv, buffer, chunk - _TOWARDS[MICRO_BATCH_PHASES.index(phase)], is_mask)
        if not is_mask:
            self._arriving[phase, chunk].append((buffer, self._batch))

    def is_local(self, phase: Phase, chunk: int) -> bool:
        return self._stage_of[chunk - _TOWARDS[MICRO_BATCH_PHASES.index(phase)]] == self._rank.stage

    def exchange_masks(self) -> None:
        """The mask of a routed tensor gives its size, so it must have arrived before the tensor is expected."""
        masks, self._posted[True] = self._posted[True], []
        for work in dist.batch_isend_irecv(masks) if masks else ():
            work.wait()

    def exchange(self) -> None:
        """Start this round's batch."""
        while self._under_way and all(work.is_completed() for work in self._under_way[0].works):
            self._under_way.popleft().wait()
        posted, self._posted[False] = self._posted[False], []
        if posted:
            self._batch.works.extend(dist.batch_isend_irecv(posted))
            self._batch.messages.extend(each.tensor for each in posted)
            self._under_way.append(self._batch)
            self._batch = _Batch([], [])

    def receive(self, phase: Phase, chunk: int) -> torch.Tensor:
        """Wait for the next tensor that a chunk was sent in this phase."""
        x, batch = self._arriving[phase, chunk].popleft()
        if batch:
            batch.wait()
        return x

    def finish(self) -> None:
        while self._under_way:
            self._under_way.popleft().wait()

    def _post(self, call: Callable[..., object], x: torch.Tensor, chunk: int, is_mask: bool) -> None:
        peer = self._rank.rank_at({"pp": self._stage_of[chunk]})
        self._posted[is_mask].append(dist.P2POp(call, x, peer, self._group))
