"""What a layer of each block costs under a family, from the block's real program on the smallest mesh that has it."""

from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from cluster_specs import Device
from costmodel.timeline import Pricer
from planner.decisions import Chunk, Decisions
from planner.graph.ir import Array, Block, Graph
from planner.pricing.buffers import BlockMemory, block_memory
from planner.pricing.simulation import block_seconds
from planner.pricing.work import Place, nbytes_of
from planner.program.lowering import lower_block, settings_of, shared_uses
from planner.program.passes.settings import SharedUse
from planner.program.tasks import BlockProgram, Phase
from planner.search.space import Space
from planner.sharding.sharding import Sharding
from spmd_rules import Mesh


class Profile(NamedTuple):
    """By block, for one micro-batch, without any traffic of parameters or their gradients.

    The last three are by block, and then for the weights that all replicas have and for those of experts: the bytes
    that ZeRO stages 1, 2 and 3 begin to shard.
    """

    forward_s: Array
    backward_s: Array
    kept_nbytes: Array
    passing_nbytes: Array
    entering_nbytes: Array
    optimizer_nbytes: Array
    gradient_nbytes: Array
    weight_nbytes: Array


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
def sharing_on_one_stage(graph: Graph) -> Mapping[Block, tuple[SharedUse, ...]]:
    uses = shared_uses(graph, [(0, 0)] * len(graph.layers))
    return {layer.block: uses.get(position, ()) for position, layer in enumerate(graph.layers)}


def profile_of(plan: Decisions, recompute: str, device: Device) -> Profile:
    graph, geometry, sharding = plan.graph, plan.geometry, plan.chunks[0].sharding
    place, pricer, settings = Place(geometry, plan.mesh), Pricer(plan.cluster, device, plan.engine), settings_of(plan)
    experts = set(plan.mesh.axes("ep") + plan.mesh.axes("etp")) - set(plan.mesh.axes("tp"))

    def state(program: BlockProgram, *slots: str) -> list[float]:
        values = [value for value in program.state if value.slot.rstrip("0123456789") in slots]
        routed = [bool(experts.intersection(value.layout.cut_axes)) for value in values]
        return [sum(nbytes_of(v, geometry) for v, r in zip(values, routed) if r == side) for side in (False, True)]

    rows = []
    for block, _ in graph.blocks:
        mode = recompute if block.role == "layer" else "none"
        program = lower_block(
            block, sharding, settings._replace(recompute=mode, shared=sharing_on_one_stage(graph)[block])
        )
        seconds, memory = block_seconds(program, place, pricer), footprint(block_memory(program, geometry))
        times = [sum(seconds[phase].values()) - seconds[phase]["data"] for phase in (Phase.FORWARD, Phase.BACKWARD)]
        entering = sum(nbytes_of(value, geometry) for value in program.inputs)
        kinds = state(program, "stored", "buffer"), state(program, "accumulator"), state(program, "working")
        rows.append((*times, memory.kept_nbytes, memory.passing_nbytes, entering, *kinds))
    return Profile(*map(np.array, zip(*rows)))
