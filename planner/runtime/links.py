"""Sending activations to the next stage, and their gradients back."""

from collections import deque
from typing import Any

import torch
import torch.distributed as dist

from costmodel.pipeline import BACKWARD, FORWARD
from planner.program.program import Program
from planner.runtime.ranks import Rank


class Links:
    """Each link has a process group for each direction, so that like the program's streams, none holds up another."""

    def __init__(self, program: Program, rank: Rank) -> None:
        self._sending: dict[int, tuple[int, dist.ProcessGroup]] = {}
        self._receiving: dict[int, tuple[int, dist.ProcessGroup]] = {}
        self._under_way: deque[tuple[Any, torch.Tensor]] = deque()
        for first in range(min(program.stages, len(program.chunks) - 1)):
            second = (first + 1) % program.stages
            for phase, source, target in ((FORWARD, first, second), (BACKWARD, second, first)):
                group = rank.group_of_stages((source, target))
                # NCCL connects on first use and blocks until the peer does too, which a schedule does not allow for.
                if rank.stage == source:
                    self._sending[phase] = rank.rank_at({"pp": target}), group
                    dist.send(torch.zeros(1, device=rank.device), *self._sending[phase])
                elif rank.stage == target:
                    self._receiving[phase] = rank.rank_at({"pp": source}), group
                    dist.recv(torch.zeros(1, device=rank.device), *self._receiving[phase])

    def send(self, phase: int, x: torch.Tensor) -> None:
        while self._under_way and self._under_way[0][0].is_completed():
            self._under_way.popleft()[0].wait()
        message = x.contiguous()
        self._under_way.append((dist.isend(message, *self._sending[phase]), message))

    def receive(self, phase: int, buffer: torch.Tensor) -> torch.Tensor:
        dist.recv(buffer, *self._receiving[phase])
        return buffer

    def finish(self) -> None:
        while self._under_way:
            self._under_way.popleft()[0].wait()
