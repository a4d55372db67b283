"""The layouts that the model, the cluster and the engine allow, as far as the user has left them open."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import product
from math import ceil, gcd, isqrt
from typing import Any, NamedTuple, TypeVar

import numpy as np

from cluster_specs import Cluster
from cluster_specs.inputs.errors import InputError
from planner.graph.caching import cached_on_owner
from planner.graph.ir import BATCH, Array, Graph
from planner.ops.analysis import can_cut_context, has_sequence
from planner.plans.checks import (
    why_pipeline_unsupported,
    why_recompute_unsupported,
    why_split_unsupported,
    why_unsupported,
)
from planner.plans.plan import Plan
from planner.plans.standard import context_styles, standard_plan, why_batch_unsupported
from planner.pricing.stage_cost import StageHardware, stage_hardware
from planner.program.decisions import most_chunks
from planner.program.engine import Engine
from planner.program.job import Job
from planner.program.limits import Split
from planner.program.request import Request
from planner.program.schedules import SCHEDULES, schedule_fault
from planner.search.held import DEGREES, needed_degrees
from planner.search.table.candidates import Candidates, code, flags_of, table_of, with_columns
from planner.search.table.structures import is_regroupable
from planner.sharding.standard import expert_factors, fewest_heads

_T = TypeVar("_T")
_MOST_VIRTUAL_STAGES = 64
_MANY_BLOCKS, _MOST_VIRTUAL_STAGES_OF_MANY_BLOCKS = 64, 4  # where layers differ, no two chunks share their price


class Storage(NamedTuple):
    """A ZeRO stage, and whether it shards within each node rather than over all replicas."""

    zero: int
    within_node: bool


@lru_cache(maxsize=4096)
def divisors(n: int) -> list[int]:
    small = [d for d in range(1, isqrt(n) + 1) if n % d == 0]
    return sorted({*small, *(n // d for d in small)})


def _shortens_chunks(parts: int, pp: int, virtual: int) -> bool:
    """Tell whether the longest chunk has fewer of the model's parts than with one virtual stage less."""
    return virtual == 1 or ceil(parts / (pp * virtual)) < ceil(parts / (pp * (virtual - 1)))


@dataclass(frozen=True, eq=False)
class Space:
    """`bounds` are those of the chunks, if the user has cut the model by hand."""

    graph: Graph
    cluster: Cluster
    job: Job
    given: Request
    bounds: tuple[int, ...] = ()

    @cached_property
    def engine(self) -> Engine:
        return self.job.configured_engine

    @cached_property
    def layers(self) -> int:
        return max(1, sum(len(labels) for block, labels in self.graph.blocks if block.role == "layer"))

    @cached_property
    def needed_degrees(self) -> set[str]:
        return needed_degrees(self.given, self.cluster.devices)

    @cached_property
    def recompute_modes(self) -> list[str]:
        """The kinds of recompute, from the fastest to the leanest."""
        modes = [mode for mode in self.engine.recompute_modes if mode != "none" or not self.given.recompute_layers]
        possible = [mode for mode in modes if not why_recompute_unsupported(self.graph, self.job, mode)]
        return self._open("recompute", possible or modes)

    @cached_property
    def storages(self) -> list[Storage]:
        """The ways to store the weights, from the roomiest to the leanest."""
        hybrid = self.engine.hybrid_zero and not self.given.zero_group
        stages = self._open("zero", list(self.engine.zero_stages))
        return [
            Storage(zero, local) for zero in stages for local in ([True, False] if hybrid and zero > 1 else [False])
        ]

    def with_headroom(self, headroom: float) -> "Space":
        return self.with_job(replace(self.job, headroom=headroom))

    def with_job(self, job: Job) -> "Space":
        return self if job == self.job else replace(self, job=job)

    @cached_on_owner
    def meshes(self) -> Candidates:
        """List every mesh with every micro-batch."""
        rows = np.concatenate([table_of((), []), *map(self._meshes, self._splits())])
        return rows.compress(is_regroupable(self.graph, rows))

    def node_groups_of(self, rows: Candidates) -> Array:
        """Return the size of a ZeRO group within a node, for each row that can have one, and else its own."""
        replicas, local = rows["dp"] * rows["cp"], np.maximum(1, self.cluster.devices_per_node // rows["tp"])
        possible = (local > 1) & (local < replicas) & (replicas % local == 0)
        # The group must also nest with those of the context and the experts.
        for size in (rows["tp"] * rows["cp"], rows["etp"], rows["etp"] * rows["ep"]):
            possible &= np.maximum(size, local * rows["tp"]) % np.minimum(size, local * rows["tp"]) == 0
        return np.where(possible, local, rows["zero_group"])

    def with_storage(self, rows: Candidates, storage: Storage) -> tuple[Array, Candidates]:
        """Return the positions of the rows that can store their weights so, and those rows with that storage."""
        possible = (rows["dp"] * rows["cp"] > 1) | (storage.zero == self.storages[0].zero)
        if storage.zero not in self.engine.pipelined_zero_stages:
            possible &= rows["pp"] == 1
        stored = with_columns(rows, zero=code("zero", storage.zero))
        if storage.within_node:
            stored["zero_group"] = self.node_groups_of(rows)
            possible &= stored["zero_group"] > 0
        return np.flatnonzero(possible), stored.compress(possible)

    @cached_on_owner
    def virtual_stages(self, pp: int, schedule: str, micro_batches: int) -> list[int]:
        """List the numbers of chunks that a stage can have. If there are none, the schedule is of no use here."""
        if schedule not in self._open("schedule", list(SCHEDULES) if pp > 1 else ["1f1b"]):
            return []
        if why_pipeline_unsupported(self.graph, self.job, pp, schedule, micro_batches):
            return []
        return [
            virtual for virtual in self._chunk_counts(pp) if not schedule_fault(schedule, pp, virtual, micro_batches)
        ]

    @cached_on_owner
    def _chunk_counts(self, pp: int) -> list[int]:
        if self.bounds:
            chunks = len(self.bounds) - 1
            return [virtual for virtual in self._open("virtual_stages", [chunks // pp]) if pp * virtual == chunks]
        most = most_chunks(self.graph) if self.engine.uneven_stages or self.given.virtual_stages else self.layers
        limit = _MOST_VIRTUAL_STAGES_OF_MANY_BLOCKS if len(self.graph.blocks) > _MANY_BLOCKS else _MOST_VIRTUAL_STAGES
        # The longest chunk sets the pace, whether the embedding and the head count for a layer each or for nothing.
        counts = [
            virtual
            for virtual in range(1, min(most // pp, limit) + 1)
            if virtual == 2 or any(_shortens_chunks(parts, pp, virtual) for parts in (self.layers, most))
        ]
        return [virtual for virtual in self._open("virtual_stages", counts) if pp * virtual <= most]

    @cached_on_owner
    def hardware(self, pp: int) -> list[StageHardware]:
        """Describe each stage, with only the memory that the headroom leaves."""
        stages = stage_hardware(self.cluster, self.job.precision, pp, self.cluster.devices // pp if pp > 1 else 0)
        return [stage._replace(memory_nbytes=self.job.safe_nbytes(stage.memory_nbytes)) for stage in stages]

    @cached_on_owner
    def hosts(self, pp: int) -> list[StageHardware]:
        """List the distinct kinds of hardware among the stages."""
        return list(dict.fromkeys(self.hardware(pp)))

    def plan(self, row: np.void) -> Plan:
        """Make the standard plan of a candidate, or raise the reason why there is none."""
        plan = standard_plan(
            self.graph, self.cluster, self.job, self.given.model_copy(update=flags_of(row)), self.bounds
        )
        if reason := why_unsupported(plan):
            raise InputError(f"{reason}.")
        return plan

    def holds(self, plan: Plan) -> bool:
        """Tell whether a plan that was made by changing another still has all that the user gave."""
        given, first = self.given, plan.chunks[0]
        flags = plan.layout.to_dict() | {
            "context_style": first.sharding.context_style,
            "zero_group": plan.degree("zero"),
        }
        flags["recompute_layers"] = first.recompute_layers
        if plan.degree("cp") == 1:
            del flags["context_style"]
        bounds = (0, *(chunk.stop for chunk in plan.chunks))
        splits_experts = given.etp or plan.degree("ep") * plan.degree("etp") >= (given.tp or 1)
        agrees = all(self._open(key, [value]) == [value] for key, value in flags.items())
        return agrees and self.bounds in ((), bounds) and bool(splits_experts)

    def _open(self, key: str, options: list[_T]) -> list[_T]:
        """Return the value that the user gave, or else those of the options that the engine's users can set."""
        if (given := getattr(self.given, key)) is not None:
            return [given]
        if key in self.needed_degrees:
            return [option for option in options if option != 1]
        if key == "zero" and (self.given.zero_group or 1) > 1:
            options = [option for option in options if option != 0]
        implied = key == "pp" and (self.bounds or self.given.schedule or self.given.virtual_stages)
        must_take_devices = key in DEGREES and self.given.dp
        searched = None if implied or must_take_devices else self.engine.searched.get(key)
        return [option for option in options if searched is None or option in searched]

    def _splits(self) -> Iterator[Split]:
        """Yield the ways to split a layer, with the experts left whole."""
        graph, devices, seq_len = self.graph, self.cluster.devices, self.job.seq_len or 1
        cuts_context = can_cut_context(graph) and context_styles(graph, self.job)
        contexts = [cp for cp in divisors(devices) if cp == 1 or (cuts_context and seq_len % (2 * cp) == 0)]
        sequence = self._open("sequence_parallel", [*self.engine.sequence_parallel] if has_sequence(graph) else [False])
        styles = self._open("context_style", context_styles(graph, self.job))
        for tp, cp in product(self._open("tp", divisors(devices)), self._open("cp", contexts)):
            for shares, style in product(sequence if tp > 1 else [False], styles if cp > 1 else ["all-gather"]):
                enough_heads = style != "all-to-all" or tp * cp <= (fewest_heads(graph) or devices)
                if devices % (tp * cp) == 0 and enough_heads and (not shares or tp * cp <= seq_len):
                    yield Split(tp, cp, 1, 1, shares, style)

    def _meshes(self, split: Split) -> Candidates:
        batches = table_of(("pp", "dp", "micro_batch"), self._batches(split.tp * split.cp))
        given = self.given
        if not (given.cp or given.dp or given.micro_batch or given.pins or BATCH in self.graph.fixed):
            # Devices that share several sequences could each take whole ones: the same work, and less traffic.
            batches = batches[np.gcd(batches["micro_batch"], split.cp) == 1]
        experts = [
            (ep, etp)
            for ep, etp in (self._expert_degrees or [(given.ep or 1, given.etp or split.tp)] if len(batches) else [])
            if not self._cuts_experts_early(split.tp, ep, etp)
            and not why_split_unsupported(self.graph, self.job, split._replace(ep=ep, etp=etp))
        ]
        degrees = np.repeat(table_of(("ep", "etp"), experts), len(batches))
        columns: dict[str, Any] = {key: code(key, value) for key, value in split._asdict().items()}
        columns |= {"ep": degrees["ep"], "etp": degrees["etp"], "zero_group": given.zero_group or 0}
        return with_columns(np.tile(batches, len(experts)), **columns)

    def _cuts_experts_early(self, tp: int, ep: int, etp: int) -> bool:
        """An expert is cut more ways than tp and a node have only once the experts are spread as far as they go."""
        nodes = self.cluster.node_groups[0]
        widest = max(tp, nodes.devices_per_domain, self.given.etp or 1)
        return etp > widest and ep < self._expert_degrees[-1][0]

    @cached_property
    def _expert_degrees(self) -> list[tuple[int, int]]:
        """The pairs of ep and etp, if the experts can have a mesh of their own."""
        graph, given, devices = self.graph, self.given, self.cluster.devices
        if not (expert_factors(graph) and self.engine.expert_parallel):
            return []
        experts = gcd(devices, *(graph.sizes[factor] for factor in expert_factors(graph)))
        pairs = product(self._open("ep", divisors(experts)), self._open("etp", divisors(devices)))
        # A tp that is given splits the large weights, and the experts are those.
        fewest = 1 if given.etp else given.tp or 1
        return [(ep, etp) for ep, etp in pairs if devices % (ep * etp) == 0 and ep * etp >= fewest]

    @cached_on_owner
    def _batches(self, model_devices: int) -> list[tuple[int, int, int]]:
        """List the triples of pp, dp and micro-batch that go with so many devices for each layer."""
        given, batch, rest = self.given, self.job.global_batch, self.cluster.devices // model_devices
        return [
            (pp, rest // pp, micro_batch)
            for pp in self._open("pp", divisors(rest))
            if rest % pp == 0 and given.dp in (None, rest // pp) and batch % (rest // pp) == 0
            for micro_batch in self._open("micro_batch", divisors(batch * pp // rest))
            if not why_batch_unsupported(self.graph, self.job, rest // pp, micro_batch)
            and any(self.virtual_stages(pp, name, batch * pp // (rest * micro_batch)) for name in SCHEDULES)
        ]
