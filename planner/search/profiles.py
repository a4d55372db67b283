"""What a layer of each block costs under a family, from the block's real program on the smallest mesh that has it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from costmodel.timeline import Pricer
from planner.decisions import Chunk, Decisions
from planner.graph.ir import INDEX, Array, Block, Graph, Tensor
from planner.ops.site import Geometry
from planner.pricing.buffers import BlockMemory, block_memory
from planner.pricing.extras import prefetched_nbytes
from planner.pricing.simulation import block_seconds
from planner.pricing.work import Place, nbytes_of, task_work
from planner.program.lowering import lower_block, settings_of, shared_uses
from planner.program.passes.settings import SharedUse
from planner.program.tasks import STEP_PHASES, BlockProgram, Kind, Phase, Task
from planner.search.space import Space, Storage
from planner.sharding.sharding import Sharding
from planner.sharding.standard import expert_weights
from spmd_rules import Mesh

Weights = tuple[tuple[tuple[float, ...], ...], ...]
"""By block, for the weights that all replicas have and for the experts': the bytes that ZeRO 1, 2 and 3 each shard."""


class Totals(NamedTuple):
    forward_s: float
    backward_s: float
    adding_s: float
    kept_nbytes: float


class Profile(NamedTuple):
    """By block, for one micro-batch, without any traffic of parameters or their gradients.

    Adding whole gradients into their accumulators is timed apart, since from ZeRO 2 on only shards are added.
    `routed_s` is the experts' share of those three times, and `deferred_s` the part of the backward pass that a
    schedule may put off, if that is known. Times are on the fastest device; `paces` has each kind's relative to it.
    """

    forward_s: Array
    backward_s: Array
    adding_s: Array
    kept_nbytes: Array
    passing_nbytes: Array
    entering_nbytes: Array
    weights: Weights
    totals: Totals
    routed_s: Array
    paces: tuple[float, ...]
    deferred_s: Array | None = None


class Stored(NamedTuple):
    """The weights under each of several storages, by block.

    `traffic_s` is for the forward and for the backward pass, and is paid for each micro-batch where `repeats` says
    so, and else once a step. `unhidden_s` is the part of it that no compute can hide. `update_s` is paid once a step.
    """

    storages: list[Storage]
    nbytes: Array
    traffic_s: Array
    unhidden_s: Array
    repeats: Array
    update_s: Array


class Footprint(NamedTuple):
    kept_nbytes: float
    lagging_nbytes: float
    passing_nbytes: float


def footprint(memory: BlockMemory) -> Footprint:
    """A layer is charged for the inputs that it saves, and not for its outputs, which are the next one's inputs."""

    def nbytes(buffers: list[int | None]) -> float:
        return sum(memory.buffer_nbytes[buffer] for buffer in set(buffers) if buffer is not None)

    forward, backward = memory.uses[Phase.FORWARD], memory.uses[Phase.BACKWARD]
    inputs, outputs = (
        memory.taken[Phase.FORWARD],
        [b for b in memory.given[Phase.FORWARD] if b not in memory.taken[Phase.FORWARD]],
    )
    kept = forward.net_nbytes - nbytes(outputs) + nbytes([b for b in inputs if b not in memory.done[Phase.FORWARD]])
    lagging = -memory.uses[Phase.WEIGHT].net_nbytes + nbytes([*memory.done[Phase.WEIGHT]])
    passing = max(
        nbytes(inputs) + forward.peak_nbytes - kept, nbytes(memory.taken[Phase.BACKWARD]) + backward.peak_nbytes
    )
    return Footprint(kept, lagging, passing)


def sketch(space: Space, mesh: Mesh, micro_batch: int, sharding: Sharding, schedule: str = "1f1b") -> Decisions:
    """Decisions that have just enough for lowering and pricing single blocks."""
    chunks = (Chunk(0, len(space.graph.layers), sharding),)
    return Decisions(space.graph, space.cluster, space.job, mesh, micro_batch, schedule, chunks)


@lru_cache(maxsize=16)
def repeats_of(graph: Graph) -> Array:
    return np.array([len(labels) for _, labels in graph.blocks])


@lru_cache(maxsize=16)
def sharing_on_one_stage(graph: Graph) -> Mapping[Block, tuple[SharedUse, ...]]:
    uses = shared_uses(graph, [(0, 0)] * len(graph.layers))
    return {layer.block: uses.get(position, ()) for position, layer in enumerate(graph.layers)}


class Profiler:
    """Block programs are symbolic, so shardings that differ only in the sizes of their axes are lowered once."""

    def __init__(self, device_pricers: Sequence[Pricer]) -> None:
        """There is one for each kind of device, the fastest first."""
        self.device_pricer, self._slower = device_pricers[0], device_pricers[1:]
        self._lowered: dict[object, Sharding] = {}

    def profile(self, plan: Decisions, recompute: str, like: tuple[Profile, float] | None = None) -> Profile:
        """`like` is the profile of the same program at another micro-batch, and the ratio: bytes just scale."""
        geometry, programs, repeats = plan.geometry, self._programs(plan, recompute), repeats_of(plan.graph)
        passes_s, *slower_s = (self._passes_s(programs, plan, pricer) for pricer in (self.device_pricer, *self._slower))
        routed_s = self._passes_s(programs, plan, self.device_pricer, sides=[True])
        paces = tuple(float((one[:2] @ repeats).sum() / (passes_s[:2] @ repeats).sum()) for one in slower_s)
        if like:
            kept, passing, entering = (like[1] * nbytes for nbytes in like[0][3:6])
            weights = like[0].weights
        else:
            kept, _, passing = np.array([footprint(block_memory(p, geometry, plan.engine)) for p in programs]).T
            entering = np.array([sum(nbytes_of(value, geometry) for value in program.inputs) for program in programs])
            weights = tuple(_weights(program, geometry, expert_weights(plan.graph)) for program in programs)
        totals = Totals(*(np.vstack([passes_s, kept]) @ repeats).tolist())
        return Profile(
            passes_s[0], passes_s[1], passes_s[2], kept, passing, entering, weights, totals, routed_s, (1.0, *paces)
        )

    def routed_s(self, plan: Decisions, recompute: str) -> Array:
        return self._passes_s(self._programs(plan, recompute), plan, self.device_pricer, sides=[True])

    def _passes_s(
        self, programs: list[BlockProgram], plan: Decisions, pricer: Pricer, sides: Sequence[bool] = (False, True)
    ) -> Array:
        """By pass and by block: of the tasks outside the experts (False) and inside them (True)."""
        place, experts = Place(plan.geometry, plan.mesh), expert_weights(plan.graph)
        rows = [[_side_s(_tasks(program, experts, side), place, pricer) for side in sides] for program in programs]
        return np.asarray(np.sum(rows, axis=1).T)

    def exact(self, plan: Decisions, recompute: str, storage: Storage, rough: Profile) -> tuple[Profile, Stored]:
        """From the very programs that the plan would run, on its real mesh."""
        graph, geometry, settings = plan.graph, plan.geometry, settings_of(plan)._replace(zero=storage.zero)
        place, pricer = Place(geometry, plan.mesh), self.device_pricer._replace(engine=plan.engine)
        repeats = np.array([[storage.zero == 3, storage.zero >= 2]])
        passes = [Phase.FORWARD], [Phase.BACKWARD, Phase.WEIGHT]
        traffic = passes[0] if repeats[0, 0] else [Phase.REFRESH], passes[1] if repeats[0, 1] else [Phase.REDUCE]
        rows = []
        for block, shared in sharing_on_one_stage(graph).items():
            mode = recompute if block.role == "layer" else "none"
            own = settings._replace(recompute=mode, shared=tuple(use._replace(zero=storage.zero) for use in shared))
            program = lower_block(block, plan.chunks[0].sharding, own)
            seconds, memory = block_seconds(program, place, pricer), block_memory(program, geometry, plan.engine)
            busy_s = {phase: sum(by_cause.values()) - by_cause["data"] for phase, by_cause in seconds.items()}
            lazy = memory.state_nbytes[Kind.GRADIENT] * (plan.micro_batches == 1)
            gathered = prefetched_nbytes([(program, 1)], geometry)
            rows.append(
                [
                    *(sum(busy_s[phase] for phase in phases) for phases in (*passes, [Phase.WEIGHT], STEP_PHASES)),
                    *(sum(seconds[phase]["data"] for phase in phases) for phases in traffic),
                    sum(memory.state_nbytes.values()) - lazy + gathered * (INDEX not in block.name),
                    footprint(memory).passing_nbytes + gathered * (INDEX in block.name),
                ]
            )
        forward_s, backward_s, deferred_s, update_s, *traffic_s, state, passing = np.array(rows).T
        counts = repeats_of(graph)
        totals = Totals(float(counts @ forward_s), float(counts @ backward_s), 0.0, rough.totals.kept_nbytes)
        profile = rough._replace(
            forward_s=forward_s,
            backward_s=backward_s,
            adding_s=0 * forward_s,
            passing_nbytes=passing,
            totals=totals,
            deferred_s=deferred_s,
        )
        return profile, Stored(
            [storage], state[None], np.array([traffic_s]), 0 * np.array([traffic_s]), repeats, update_s[None]
        )

    def lagging_nbytes(self, plan: Decisions, recompute: str) -> Array:
        """By block, what a micro-batch holds while it waits for its weight gradients."""
        memories = (block_memory(program, plan.geometry, plan.engine) for program in self._programs(plan, recompute))
        return np.array([footprint(memory).lagging_nbytes for memory in memories])

    def _programs(self, plan: Decisions, recompute: str) -> list[BlockProgram]:
        graph, own = plan.graph, plan.chunks[0].sharding
        if own not in self._lowered:
            key = (*own.mesh.groups.values(), own.context_style, *own.strategies.values(), *own.placements.values())
            self._lowered[own] = self._lowered.setdefault(key, own)
        settings = settings_of(plan)._replace(bucket_nbytes=0)
        return [
            lower_block(block, self._lowered[own], settings._replace(recompute=mode, shared=shared))
            for block, shared in sharing_on_one_stage(graph).items()
            for mode in [recompute if block.role == "layer" else "none"]
        ]


@dataclass(frozen=True, eq=False)
class _Tasks:
    forward: list[Task]
    backward: list[Task]
    adding: list[Task]


@lru_cache(maxsize=4096)
def _tasks(program: BlockProgram, experts: frozenset[Tensor], routed: bool) -> _Tasks:
    def on_this_side(task: Task) -> bool:
        return routed == any(x.tensor.density < 1 or x.tensor in experts for x in task.inputs + task.outputs)

    forward, backward = (list(filter(on_this_side, program.tasks(phase))) for phase in (Phase.FORWARD, Phase.BACKWARD))
    adding = [task for task in backward if task.kind == "accumulate"]
    return _Tasks(forward, [task for task in backward if task.kind != "accumulate"], adding)


@lru_cache(maxsize=4096)
def _side_s(tasks: _Tasks, place: Place, pricer: Pricer) -> list[float]:
    if not tasks.forward:
        return [0.0, 0.0, 0.0]
    timed = [pricer.seconds(Counter([task_work(x, place) for x in some])) for some in (tasks.forward, tasks.backward)]
    adding = [kernel for task in tasks.adding for kernel in task_work(task, place).kernels]
    return [*(sum(seconds.values()) - seconds["data"] for seconds in timed), pricer.kernels_s(adding)]


def _weights(program: BlockProgram, geometry: Geometry, experts: frozenset[Tensor]) -> tuple[tuple[float, ...], ...]:
    sides = [[0.0] * 3, [0.0] * 3]
    for value in program.state:
        if value.slot != "gradient":
            stage = {"accumulator": 1, "working": 2}.get(value.slot, 0)
            sides[value.tensor in experts][stage] += nbytes_of(value, geometry)
    return tuple(map(tuple, sides))
