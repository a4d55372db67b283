"""What the search knows of a family's blocks: their times, their activations and their weights."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from planner.graph.ir import Array
from planner.search.space import Storage

Weights = tuple[tuple[tuple[float, ...], ...], ...]
"""By block, for the weights that all replicas have and for the experts': the bytes that ZeRO 1, 2 and 3 each shard."""


FORWARD, BACKWARD, ADDING = range(3)
DEVICE, LAUNCHING = range(2)
HIDDEN_BEHIND = [FORWARD, BACKWARD, BACKWARD]  # for each kind of the weights' traffic


class Survey(NamedTuple):
    """By block, for one micro-batch, without any traffic of parameters or their gradients.

    `times_s` is by kind of device (the fastest first), by device's time and host's, and by pass. Adding whole
    gradients into their accumulators is a pass of its own, since from ZeRO 2 on only shards are added. `routed_s` is
    the experts' part of those times.
    """

    times_s: Array
    routed_s: Array
    kept_nbytes: Array
    passing_nbytes: Array
    entering_nbytes: Array
    weights: Weights

    def scaled(self, ratio: float) -> "Survey":
        """For a smaller micro-batch, which takes no less than its share of the device's time, and as many launches."""
        share = np.ones((2, 3, 1))
        share[DEVICE, :ADDING] = ratio
        kept, passing, entering = (ratio * nbytes for nbytes in self[2:5])
        return Survey(share * self.times_s, share * self.routed_s, kept, passing, entering, self.weights)


class Totals(NamedTuple):
    forward_s: float
    backward_s: float
    adding_s: float
    kept_nbytes: float


@dataclass(frozen=True, eq=False)
class Profile:
    """What the bounds take a micro-batch to cost. `passes_s` is by kind of device, pass and block.

    `deferred_s` is the most of the backward pass that a schedule may put off, if that is known.
    """

    repeats: Array
    passes_s: Array
    kept_nbytes: Array
    passing_nbytes: Array
    entering_nbytes: Array
    weights: Weights
    deferred_s: Array | None = None

    @cached_property
    def totals(self) -> Totals:
        """Of the whole model, on the fastest device."""
        return Totals(*(np.vstack([self.passes_s[0], self.kept_nbytes]) @ self.repeats).tolist())

    @cached_property
    def layer_s(self) -> Array:
        return np.asarray(self.passes_s[0, FORWARD] + self.passes_s[0, BACKWARD])

    @cached_property
    def paces(self) -> tuple[float, ...]:
        """The time on each kind of device, over that on the fastest."""
        times_s = (self.passes_s[:, :ADDING] @ self.repeats).sum(1)
        return tuple((times_s / times_s[0]).tolist())


class Stored(NamedTuple):
    """The weights under each of several storages, by block.

    `traffic_s` is for gathering weights, for reducing gradients, and for adding shards up across ZeRO's groups. Each
    is paid for each micro-batch where `repeats` says so, and else once a step. `unhidden_s` is the part of it that no
    compute can hide. `update_s` is paid once a step.
    """

    storages: list[Storage]
    nbytes: Array
    traffic_s: Array
    unhidden_s: Array
    repeats: Array
    update_s: Array


def repeats_traffic(storage: Storage) -> list[bool]:
    return [storage.zero == 3, storage.zero >= 2, False]
