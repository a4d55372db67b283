"""Lower bounds on the step time and the memory of standard layouts, from the costs of their blocks."""

from collections.abc import Hashable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from costmodel.collectives import collective_seconds
from costmodel.columns import Number
from costmodel.records import Collective, Group
from costmodel.timeline import Pricer
from planner.graph.caching import cached_on_owner
from planner.graph.ir import Array, Graph
from planner.pricing.block_cost import BlockSeconds
from planner.pricing.stage_cost import MID_CHUNK, Held, link_into, once_a_step, passes_of_chunk, stage_memory, time_s
from planner.program.decisions import even_bounds
from planner.program.schedules import SCHEDULES
from planner.program.tasks import MICRO_BATCH_PHASES, Phase
from planner.search.space import Space
from planner.search.table.candidates import Distinct
from planner.search.table.cost_table import BlockCost, map_seconds

_LAST_BLOCKS = 4  # of a chunk, in which the peak of its memory is looked for


class _Stages(NamedTuple):
    """A standard pipeline, as matrices that add up the rows of a `BlockCost`.

    Equal chunks are one kind, and of equal stages only the first and the last are watched.
    """

    plain: Array  # for each kind of chunk, how many times it runs each block as it is
    recomputed: Array  # and with the candidate's recompute
    first_block: Array  # for each kind of chunk, the row of its first block
    kind: Array  # of each chunk
    watched: Array
    chunks: Array  # for each watched stage, its chunks
    own: Array  # and how many chunks of each kind it has
    earlier: Array  # and how many come before its first


@cached_on_owner
def block_spans(graph: Graph) -> tuple[Array, Array, Array]:
    """Return each block's first layer, the layer after its last, and whether it can be recomputed."""
    stops = np.cumsum([len(labels) for _, labels in graph.blocks])
    return np.append(0, stops[:-1]), stops, np.array([block.role == "layer" for block, _ in graph.blocks])


def pass_s(seconds: BlockSeconds, pricer: Pricer) -> Array:
    """Return the least time of a forward and a backward pass, whatever runs before or after."""
    passes = passes_of_chunk(seconds, MID_CHUNK, pricer)
    return np.asarray(time_s(passes, MICRO_BATCH_PHASES))


def pricer_of(space: Space) -> Pricer:
    """What is hidden behind compute does not depend on the device."""
    return Pricer(space.cluster, space.cluster.device_at(0), space.engine)


def balanced_bound_s(space: Space, pp: int, cost: BlockCost) -> Array:
    """Bound the slowest stage's time for a micro-batch, wherever the model is cut. Any mean of the stages will do."""
    starts, stops, _ = block_spans(space.graph)
    hosts = space.hosts(pp)
    block_s = pass_s(cost.seconds, pricer_of(space)).reshape(len(starts), len(hosts), -1)
    block_s = block_s * (stops - starts)[:, None, None]
    speeds = 1 / np.maximum(block_s.sum(axis=0), 1e-30)
    stages = np.array([space.hardware(pp).count(host) for host in hosts])
    return np.asarray((block_s * speeds).min(axis=1).sum(axis=0) / (stages @ speeds))


class StandardBounds:
    """Bounds candidates that have the same number of stages. `plain` is their cost if no layer is recomputed."""

    def __init__(self, space: Space, pp: int, micro_batches: Array, plain: BlockCost, recomputed: BlockCost) -> None:
        self.space, self.pp, self.micro_batches, self.plain, self.recomputed = (
            space,
            pp,
            micro_batches,
            plain,
            recomputed,
        )
        self._transfers_s: dict[object, Array] = {}

    def _of_chunks(self, stages: _Stages, plain: Array, recomputed: Array) -> Array:
        if self.space.given.recompute_layers:
            return np.asarray(stages.plain @ plain + stages.recomputed @ recomputed)
        return np.asarray((stages.plain + stages.recomputed) @ recomputed)

    def time_s(self, schedule: str, virtual: int) -> Array:
        """A stage waits for the first micro-batch, does all its work, and its last gradient then has to go back."""
        stages = _stages(self.space, self.pp, schedule, virtual)
        pricer, count, lag = pricer_of(self.space), self.micro_batches, SCHEDULES[schedule].weight_lag
        chunk = {
            phase: {cause: self._of_chunks(stages, self.plain.seconds[phase][cause], x) for cause, x in own.items()}
            for phase, own in self.recomputed.seconds.items()
        }
        first = map_seconds(self.recomputed.seconds, lambda column: column[stages.first_block])
        passes = passes_of_chunk(chunk, first, pricer)
        forward_s, backward_s, weight_s = (time_s(passes, [phase]) for phase in MICRO_BATCH_PHASES)
        travel_s, blocked_s = self._transfer_s(stages, schedule, virtual)

        busy_s = count * (stages.own @ (forward_s + backward_s + weight_s) + blocked_s)
        finish_s = stages.earlier @ forward_s + travel_s + busy_s
        late_s = np.minimum(count, lag(stages.watched)[:, None] + 1) * (stages.own @ weight_s) if lag else 0.0
        drain_s = stages.earlier @ backward_s + self.space.engine.transfer_overlap(schedule) * travel_s
        returned_s = (finish_s - late_s + drain_s).max(axis=0) + (weight_s[stages.kind[0]] if lag else 0.0)

        first_chunks, last_pass = stages.kind[stages.chunks[:, 0]], Phase.WEIGHT if lag else Phase.BACKWARD
        stage = map_seconds(chunk | passes, lambda column: stages.own @ column)
        once = once_a_step(stage, map_seconds(first, lambda column: column[first_chunks]), last_pass, pricer)
        reducing_s = time_s(once, [Phase.REDUCE, Phase.NORM])
        reduced_s = np.maximum((finish_s + reducing_s).max(axis=0), returned_s + reducing_s[0])
        return np.asarray(reduced_s + time_s(once, [Phase.UPDATE, Phase.REFRESH]).max(axis=0))

    def _transfer_s(self, stages: _Stages, schedule: str, virtual: int) -> tuple[Number, Number]:
        """For each watched stage, find how long its first input travels, and how long sending blocks it."""
        if self.pp == 1:
            return 0.0, 0.0
        keys, on_the_way, sent = _transfers(self.space, self.pp, schedule, virtual)
        for row, link in set(keys).difference(self._transfers_s):
            transfer = Collective("send_recv", self.recomputed.input_nbytes[row], link)
            time_s = collective_seconds(self.space.cluster, transfer)
            self._transfers_s[row, link] = np.where(transfer.nbytes > 0, time_s, 0.0)
        transfers_s = np.array([self._transfers_s[key] for key in keys])
        return on_the_way @ transfers_s, (1 - self.space.engine.transfer_overlap(schedule)) * (sent @ transfers_s)

    def excess_nbytes(self, schedule: str, virtual: int) -> Array:
        """Bound by how much some device lacks memory, which is negative if all may have enough."""
        stages = _stages(self.space, self.pp, schedule, virtual)
        space, count, kind = self.space, self.micro_batches, SCHEDULES[schedule]
        counts, index = np.unique(count, return_inverse=True)
        flying = kind.at_peaks(self.pp, virtual, counts, every_lap=False)
        of_kind = np.eye(len(stages.plain))[stages.kind[stages.chunks]]

        def in_flight(micro_batches: Array, plain: Array, recomputed: Array) -> Array:
            by_kind = np.einsum("slk,slm->skm", of_kind, micro_batches[stages.chunks])
            return np.asarray((by_kind[..., index] * self._of_chunks(stages, plain, recomputed)).sum(axis=1))

        plain, recomputed = self.plain.footprint, self.recomputed.footprint
        activations = in_flight(flying.forwarded, plain.kept, recomputed.kept)
        if kind.weight_lag:
            activations += in_flight(flying.lagging, plain.lagging, recomputed.lagging)
        last_kinds = stages.kind[stages.chunks[:, -1]].tolist()
        passing = {last: self._passing_nbytes(stages, last) for last in set(last_kinds)}
        activations += [passing[last] for last in last_kinds]

        blocks = stages.own @ (stages.plain + stages.recomputed)
        held = Held(*[blocks @ column for column in self.recomputed.held])
        held = held._replace(prefetched=np.array([self.recomputed.held.prefetched[own > 0].max(0) for own in blocks]))
        held = held._replace(gradients=held.gradients + np.where(count > 1, held.accumulating, 0.0))
        together = None
        if space.engine.frees_gradients and virtual == 1:
            together = np.where(count == 1, held.gradients, np.inf)
        limits = np.array([space.hardware(self.pp)[stage].memory_nbytes for stage in stages.watched])[:, None]
        memory = stage_memory(held, activations, space.engine, limits, together)
        return np.asarray((memory.required_nbytes - limits).max(axis=0))

    def _passing_nbytes(self, stages: _Stages, kind: int) -> Number:
        """Find the peak of a chunk's backward pass, by when each block has run, the later ones have freed theirs."""
        peak = freed = 0.0
        for row in np.flatnonzero(stages.plain[kind] + stages.recomputed[kind])[: -_LAST_BLOCKS - 1 : -1]:
            for counts, cost in ((stages.plain, self.plain), (stages.recomputed, self.recomputed)):
                if counts[kind, row]:
                    peak = np.maximum(peak, cost.footprint.passing[row] - freed)
                    freed = freed + counts[kind, row] * cost.footprint.kept[row]
        return peak


@cached_on_owner
def _stages(space: Space, pp: int, schedule: str, virtual: int) -> _Stages:
    placement, hosts = SCHEDULES[schedule].placement(pp, virtual), space.hosts(pp)
    _, stops, recomputable = block_spans(space.graph)
    bounds = space.bounds or even_bounds(space.graph, pp * virtual)
    counts = np.array([np.bincount(space.graph.block_indices[a:b], minlength=len(stops)) for a, b in pairwise(bounds)])
    layers = np.where(recomputable, counts, 0)
    recomputed = np.diff(np.minimum(layers.cumsum(axis=1), space.given.recompute_layers or stops[-1]), prepend=0)

    stage_host = [hosts.index(own) for own in space.hardware(pp)]
    host = np.array(stage_host)[list(placement.stage_of)]
    examples, kind = _numbered([(own, row.tobytes()) for own, row in zip(host.tolist(), counts)])
    on_host = np.eye(len(hosts))[host[examples]]

    def by_row(by_block: Array) -> Array:
        return np.asarray(by_block[examples, :, None] * on_host[:, None]).reshape(len(examples), -1)

    chunks = np.array(placement.chunks_of)
    stage_kinds = [own.tobytes() for own in kind[chunks]]
    watched = np.union1d(_numbered(stage_kinds).first, pp - 1 - _numbered(stage_kinds[::-1]).first)
    is_kind = np.eye(len(examples))[kind]
    earlier = (is_kind.cumsum(axis=0) - is_kind)[chunks[watched, 0]]
    first_block = (by_row(counts) > 0).argmax(axis=1)
    own = is_kind[chunks[watched]].sum(axis=1)
    return _Stages(
        by_row(counts - recomputed), by_row(recomputed), first_block, kind, watched, chunks[watched], own, earlier
    )


@cached_on_owner
def _transfers(space: Space, pp: int, schedule: str, virtual: int) -> tuple[list[tuple[int, Group]], Array, Array]:
    """List the distinct transfers, and count for each watched stage those before its first chunk and those it sends."""
    stages = _stages(space, pp, schedule, virtual)
    keys = list(zip(stages.first_block[stages.kind[1:]].tolist(), link_kinds(space, pp, schedule, virtual)))
    examples, kind = _numbered(keys)
    entering = np.pad(np.eye(len(examples))[kind], ((1, 1), (0, 0)))
    sent = (entering[stages.chunks] + entering[stages.chunks + 1]).sum(axis=1)
    return [keys[at] for at in examples], entering.cumsum(axis=0)[stages.chunks[:, 0]], sent


@cached_on_owner
def link_kinds(space: Space, pp: int, schedule: str, virtual: int) -> list[Group]:
    """List the link into each chunk but the first. Links that take the same times are given as one and the same."""
    placement, stride = SCHEDULES[schedule].placement(pp, virtual), space.cluster.devices // pp
    links = [link_into(chunk, placement, stride) for chunk in range(1, pp * virtual)]
    first_alike: dict[tuple[float, ...], Group] = {}
    alike = {link: first_alike.setdefault(_link_times_s(space, link), link) for link in dict.fromkeys(links)}
    return [alike[link] for link in links]


@cached_on_owner
def _link_times_s(space: Space, link: Group) -> tuple[float, ...]:
    return tuple(collective_seconds(space.cluster, Collective("send_recv", nbytes, link)) for nbytes in (0.0, 2.0**30))


def _numbered(keys: Sequence[Hashable]) -> Distinct:
    """Number the distinct keys, and find where each first occurs."""
    first: dict[Hashable, int] = {}
    positions = [first.setdefault(key, at) for at, key in enumerate(keys)]
    return Distinct(*np.unique(positions, return_inverse=True))
