"""The partition problem of one mesh: what each chunk may choose from, and the solver's answer as chunks."""

from collections.abc import Sequence
from functools import cache, cached_property

import numpy as np

from costmodel.collectives import collective_seconds
from costmodel.columns import Number
from costmodel.memory import usable_nbytes
from costmodel.records import Collective
from planner.graph.ir import Array
from planner.plans.plan import Plan
from planner.pricing.simulation import stage_pricers, stage_stride
from planner.pricing.stage_cost import link_into
from planner.pricing.work import nbytes_of
from planner.program.decisions import Chunk
from planner.program.differentiation import held_value
from planner.program.lowering import crossing_tensors, settings_of
from planner.program.schedules import SCHEDULES, InFlight
from planner.search.balancing import bubble_share
from planner.search.cp_sat import Budget
from planner.search.partition.chunk_choices import Choices, ChunkPricer, undominated
from planner.search.partition.layer_costs import Option
from planner.search.partition.ranges import Ranges, fixed_ranges, free_ranges, reachable
from planner.search.partition.solver import ChunkChoices, Interval, MemoryLimit, PartitionProblem, solve_partition
from planner.search.space import Space
from planner.search.table.cost_table import map_seconds

_LONGEST_OVER_BALANCED = 1.5  # how much of the work one chunk may be given, besides two more layers
_ANY_COUNT = 2**20


class Partitioner:
    """Cuts the model anew on the mesh and schedule of a standard plan, for a step that is to take under `below_s`."""

    def __init__(self, space: Space, plan: Plan, options: Sequence[Option], below_s: float) -> None:
        self.space, self.plan, self.options, self.placement = space, plan, options, plan.placement
        self.stages, self.virtual = self.placement.stages, len(plan.chunks) // self.placement.stages
        stages = stage_pricers(plan.shape_env, plan.mesh, plan.cluster, plan.engine)
        self.limits_nbytes = [usable_nbytes(plan.job.safe_nbytes(own.memory_nbytes), plan.engine) for own, _ in stages]
        kinds = {
            pricer: ChunkPricer(plan, space.given, options, pricer) for pricer in dict.fromkeys(p for _, p in stages)
        }
        self.pricers = [kinds[stages[stage][1]] for stage in self.placement.stage_of]
        slowest_s = below_s / (plan.micro_batches * self.virtual)
        self.ranges, usable = self._ranges(slowest_s)
        priced = {}
        for pricer in kinds.values():
            positions = np.unique(np.concatenate([own for own, other in zip(usable, self.pricers) if other is pricer]))
            choices = pricer.choices(self.ranges, positions)
            priced[pricer] = choices[choices["time_s"] <= slowest_s]
        self.choices = [
            priced[pricer][np.isin(priced[pricer]["range"], own)] for own, pricer in zip(usable, self.pricers)
        ]
        self._picked: list[Choices] = []

    def solve(self, budget: Budget) -> tuple[tuple[Chunk, ...], float] | None:
        """Return the chunks, and the gap that the solver left."""
        choices = self._worthwhile()
        problem = PartitionProblem(
            layers=len(self.plan.graph.layers),
            chunks=[self._for_solver(chunk, own) for chunk, own in enumerate(choices)],
            limits=[limit for stage in range(self.stages) for limit in self._binding_limits(stage, choices)],
            rounds=self.plan.micro_batches * self.virtual + self._filling_rounds,
        )
        if not (partition := solve_partition(problem, budget)):
            return None
        self._picked = [own[at : at + 1] for own, at in zip(choices, partition.choices)]
        picked = np.concatenate(self._picked)
        stops = np.cumsum(self.ranges.length[picked["range"]]).tolist()
        return tuple(map(self._chunk, [0, *stops], stops, picked)), partition.gap

    def correct(self, excess_nbytes: Sequence[float]) -> float:
        """Given each stage's true excess under the last answer, move its limit by as much as the sum was out.

        Return the largest share by which a limit has risen.
        """
        before = np.array(self.limits_nbytes)
        for stage, (own, excess) in enumerate(zip(self.placement.chunks_of, excess_nbytes)):
            summed_nbytes = sum(self._held_nbytes(chunk, self._picked[chunk]) for chunk in own)
            self.limits_nbytes[stage] = float(np.max(summed_nbytes)) - excess / (1 + self.plan.engine.memory_slack)
        return float(np.max(self.limits_nbytes / before)) - 1

    def _ranges(self, slowest_s: float) -> tuple[Ranges, list[Array]]:
        """List the ranges of layers, and which of them each chunk may take."""
        plan = self.plan
        if len(plan.chunks) == 1 or self.space.bounds or not plan.engine.uneven_stages:
            ranges = fixed_ranges(np.array([0, *(chunk.stop for chunk in plan.chunks)]))
            return ranges, [np.array([chunk]) for chunk in range(len(plan.chunks))]
        least_s = {pricer: pricer.least_layer_s() for pricer in dict.fromkeys(self.pricers)}
        quickest_s = np.min(list(least_s.values()), axis=0)
        balanced_s = 1 / sum(1 / (least_s[pricer].sum() or 1.0) for pricer in self.pricers)
        longest_s = min(slowest_s, _LONGEST_OVER_BALANCED * balanced_s + 2 * np.max(list(least_s.values())))
        ranges = free_ranges(plan.graph, len(plan.chunks), quickest_s, self._cargo_nbytes, longest_s)
        within = {pricer: np.flatnonzero(ranges.sums(own) <= longest_s) for pricer, own in least_s.items()}
        return ranges, reachable(ranges, [within[pricer] for pricer in self.pricers], len(plan.graph.layers))

    def _worthwhile(self) -> list[Choices]:
        """Drop the choices that cannot fit, and those that another of the same range beats in time and in memory."""
        found = [
            own[self._held_nbytes(chunk, own).max(axis=0) <= self.limits_nbytes[stage]]
            for chunk, (own, stage) in enumerate(zip(self.choices, self.placement.stage_of))
        ]
        usable = reachable(self.ranges, [np.unique(own["range"]) for own in found], len(self.plan.graph.layers))
        found = [own[np.isin(own["range"], ranges)] for own, ranges in zip(found, usable)]
        for stage, chunks in enumerate(self.placement.chunks_of):
            held = {chunk: self._held_nbytes(chunk, found[chunk]).max(axis=0) for chunk in chunks}
            spare_nbytes = self.limits_nbytes[stage] - sum(own.max(initial=0) for own in held.values())
            for chunk, own in held.items():
                # Memory is no advantage below what fits whatever the stage's other chunks take.
                nbytes = np.maximum(own, own.max(initial=0) + spare_nbytes)
                alike = [end for interval in self._settings(found[chunk]) for end in interval]
                found[chunk] = undominated(found[chunk], alike, nbytes)
        return found

    def _held_nbytes(self, chunk: int, choices: Choices) -> Array:
        """Return what a chunk holds, with a row for each moment at which its stage may peak."""
        moments = self._moments
        in_flight = np.outer(moments.forwarded[chunk], choices["kept_nbytes"])
        in_flight += np.outer(moments.lagging[chunk], choices["lagging_nbytes"])
        passing = np.where(moments.running[chunk][:, None], choices["passing_nbytes"], 0)
        return np.asarray(choices["held_nbytes"] + in_flight + passing)

    @cached_property
    def _moments(self) -> InFlight:
        return SCHEDULES[self.plan.schedule].at_peaks(self.stages, self.virtual, self.plan.micro_batches)

    def _binding_limits(self, stage: int, choices: list[Choices]) -> list[MemoryLimit]:
        held = {chunk: self._held_nbytes(chunk, choices[chunk]) for chunk in self.placement.chunks_of[stage]}
        limit_nbytes, most_nbytes = self.limits_nbytes[stage], sum(own.max(axis=1, initial=0) for own in held.values())
        moments = np.flatnonzero(most_nbytes > limit_nbytes)
        return [MemoryLimit({chunk: own[at] for chunk, own in held.items()}, limit_nbytes) for at in moments]

    def _settings(self, choices: Choices) -> list[Interval]:
        """Chunks must lay out alike what they share or pass on, and most trainers have one setting for all."""
        option, recomputed = choices["option"], choices["recomputed"]
        if len(self.plan.chunks) == 1:
            return []
        if self.plan.engine.per_stage_settings:
            return [Interval(self._border_kinds[option], self._border_kinds[option])]
        return [
            Interval(option, option),
            Interval(recomputed, np.where(recomputed == choices["layers"], _ANY_COUNT, recomputed)),
        ]

    @cached_property
    def _border_kinds(self) -> Array:
        """Options that lay out the tensors between chunks alike have the same number."""
        graph = self.plan.graph
        tensors = [
            *graph.shared_parameters,
            *{tensor for crossing in crossing_tensors(graph) for _, tensor in crossing},
        ]
        borders = [[option.sharding.placement(tensor) for tensor in tensors] for option in self.options]
        return np.array([borders.index(own) for own in borders])

    @cached_property
    def _filling_rounds(self) -> float:
        """The pipeline fills and drains at a pace halfway between its mean chunk's and its slowest one's."""
        plain = self.pricers[0].costs[self.options[0]._replace(recompute="none")]
        return float(bubble_share(map_seconds(plain.seconds, np.sum)) * (self.stages - 1) / 2)

    def _for_solver(self, chunk: int, choices: Choices) -> ChunkChoices:
        ranges, overlap = self.ranges.at(choices["range"]), self.plan.engine.transfer_overlap(self.plan.schedule)
        entering_s = self._transfer_s(chunk, ranges.first_start)
        leaving_s = self._transfer_s(chunk + 1, ranges.first_start + ranges.length)
        time_s = choices["time_s"] + (1 - overlap) * (entering_s + leaving_s)
        cost_s = time_s * self._filling_rounds / len(self.plan.chunks) + entering_s * 2 * overlap / self.virtual
        start = Interval(ranges.first_start, ranges.last_start)
        return ChunkChoices(start, ranges.length, time_s, cost_s, self._settings(choices))

    def _transfer_s(self, chunk: int, starts: Array) -> Number:
        if not 0 < chunk < len(self.plan.chunks):
            return 0.0
        link = link_into(chunk, self.placement, stage_stride(self.plan.mesh))
        return collective_seconds(self.plan.cluster, Collective("send_recv", self._cargo_nbytes[starts], link))

    @cached_property
    def _cargo_nbytes(self) -> Array:
        """For each place between layers, what would have to be sent if the model were cut there."""
        plan, dtype = self.plan, settings_of(self.plan).float_dtype
        size = cache(lambda tensor: nbytes_of(held_value(tensor, plan.chunks[0].sharding, dtype), plan.shape_env))
        return np.array([*(sum(size(tensor) for _, tensor in own) for own in crossing_tensors(plan.graph)), 0.0])

    def _chunk(self, start: int, stop: int, picked: np.void) -> Chunk:
        option, recomputed, layers = self.options[picked["option"]], int(picked["recomputed"]), int(picked["layers"])
        mode = option.recompute if recomputed or (not layers and self.space.given.recompute) else "none"
        return Chunk(start, stop, option.sharding, option.zero, mode, recomputed if 0 < recomputed < layers else None)
