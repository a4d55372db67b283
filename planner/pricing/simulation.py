"""Pricing a program: each chunk is reduced once to its time and bytes, and the pipeline is simulated on those."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from cluster_specs import Cluster
from costmodel.collectives import collective_seconds
from costmodel.memory import MemoryUse, in_sequence
from costmodel.pipeline import ChunkCost, StageOutcome, blocked_s, simulate
from costmodel.records import DTYPE_BYTES, Collective, Group
from costmodel.timeline import CAUSES, Pricer, Seconds, total
from planner.graph.caching import cached_on_owner
from planner.ops.local_op import ShapeEnv
from planner.pricing.block_cost import BlockPricer, BlockSeconds
from planner.pricing.reserves import required_with_reserves
from planner.pricing.stage_buffers import chunk_memory, host_nbytes, stage_held, update_nbytes
from planner.pricing.stage_cost import (
    StageHardware,
    StageMemory,
    link_into,
    once_a_step,
    passes_of_chunk,
    stage_hardware,
    stage_memory,
    summed,
    time_s,
)
from planner.pricing.work import Place, collective_nbytes, nbytes_of
from planner.program.engine import Engine
from planner.program.lowering import group_of
from planner.program.program import Program
from planner.program.schedules import SCHEDULES
from planner.program.tasks import MICRO_BATCH_PHASES, Phase
from spmd_rules import Mesh


@dataclass(frozen=True)
class Simulation:
    """`seconds` is by cause, on the busiest stage, and adds up to the step time."""

    seconds: Seconds
    stages: tuple[StageMemory, ...]
    chunks: tuple[ChunkCost, ...]
    host_nbytes: float  # of the device that keeps the most there


def stage_stride(mesh: Mesh) -> int:
    """Return the distance in ranks from one stage to the next."""
    return mesh.stride("pp") if mesh.axes("pp") else 0


def stage_pricers(
    shape_env: ShapeEnv, mesh: Mesh, cluster: Cluster, engine: Engine
) -> list[tuple[StageHardware, BlockPricer]]:
    stages = stage_hardware(cluster, shape_env.precision, mesh.size(mesh.axes("pp")), stage_stride(mesh))
    pricers = {
        own: _block_pricer(_place(shape_env, mesh, own.first_rank), Pricer(cluster, own.device, engine))
        for own in dict.fromkeys(stages)
    }
    return [(own, pricers[own]) for own in stages]


@cached_on_owner
def _place(shape_env: ShapeEnv, mesh: Mesh, first_rank: int) -> Place:
    return Place(shape_env, mesh, first_rank)


@cached_on_owner
def _block_pricer(place: Place, pricer: Pricer) -> BlockPricer:
    return BlockPricer(place, pricer)


def simulate_program(program: Program, mesh: Mesh, cluster: Cluster, engine: Engine) -> Simulation:
    stages = stage_pricers(program.shape_env, mesh, cluster, engine)
    seconds, outcomes, costs = _step(
        program, engine, [own for _, own in stages], lambda i: chunk_memory(program, i, engine)
    )
    memories = [
        _stage_memory(program, stage, hardware, pricer, outcome, engine)
        for stage, ((hardware, pricer), outcome) in enumerate(zip(stages, outcomes))
    ]
    most_host_nbytes = max(host_nbytes(program, stage) for stage in range(program.stages))
    return Simulation(seconds, tuple(memories), tuple(costs), most_host_nbytes)


def step_seconds(program: Program, mesh: Mesh, cluster: Cluster, engine: Engine) -> float:
    """Return the step time alone, for fitting, which prices one program many times."""
    pricers = [own for _, own in stage_pricers(program.shape_env, mesh, cluster, engine)]
    seconds, _, _ = _step(program, engine, pricers, lambda index: (MemoryUse(),) * len(MICRO_BATCH_PHASES))
    return float(sum(seconds.values()))


def _step(
    program: Program, engine: Engine, pricers: list[BlockPricer], memory_of: Callable[[int], tuple[MemoryUse, ...]]
) -> tuple[Seconds, list[StageOutcome], list[ChunkCost]]:
    mesh, cluster = pricers[0].place.mesh, pricers[0].pricer.cluster
    known: dict[object, tuple[BlockSeconds, ChunkCost]] = {}
    times, costs = [], []
    for index, chunk in enumerate(program.chunks):
        pricer = pricers[program.placement.stage_of[index]]
        key = (pricer, chunk.kind, len(program.sent(index)))
        if key not in known:
            blocks = [(pricer.seconds(block), count) for block, count in chunk.counted()]
            by_phase = summed(blocks)
            by_phase |= passes_of_chunk(by_phase, blocks[0][0], pricer.pricer)
            forward_s, backward_s, weight_s = (time_s(by_phase, [phase]) for phase in MICRO_BATCH_PHASES)
            known[key] = by_phase, ChunkCost((forward_s, backward_s, weight_s), memory_of(index))
        by_phase, cost = known[key]
        transfer_s = sum(collective_seconds(cluster, transfer) for transfer in transfers(program, index, mesh))
        times.append(by_phase)
        costs.append(cost._replace(transfer_s=transfer_s))

    schedule, count = SCHEDULES[program.schedule], program.micro_batches
    overlap = engine.transfer_overlap(program.schedule)
    last_pass = Phase.WEIGHT if schedule.splits_backward else Phase.BACKWARD
    outcomes = simulate(schedule.table, program.stages, count, costs, overlap)
    budgets, reduced_s, updated_s = [], [], []
    for own, pricer, outcome in zip(program.placement.chunks_of, pricers, outcomes):
        stage = summed([(times[index], 1) for index in own])
        once = once_a_step(stage, pricer.seconds(program.chunks[own[0]].segments[0].program), last_pass, pricer.pricer)
        sending = {"pipeline": sum(sum(blocked_s(costs, index, overlap)) for index in own)}
        repeated = [(seconds, count) for seconds in (sending, *(stage[phase] for phase in MICRO_BATCH_PHASES))]
        budgets.append(total([*repeated, *((seconds, 1) for seconds in once.values())]))
        reduced_s.append(outcome.finish_s + time_s(once, [Phase.REDUCE, Phase.NORM]))
        updated_s.append(time_s(once, [Phase.UPDATE, Phase.REFRESH]))
    # Tied gradients and the gradients' norm join all stages between their reductions and their updates.
    joint_s = sum(collective_seconds(cluster, collective) for collective, _ in joint_collectives(program, mesh))
    seconds = dict.fromkeys(CAUSES, 0.0) | max(budgets, key=lambda budget: sum(budget.values()))
    seconds["data"] += joint_s
    seconds["bubble"] = max(0.0, max(reduced_s) + joint_s + max(updated_s) - sum(seconds.values()))
    seconds["expert"] += _unpaired_s(program, pricers[0])
    return seconds, outcomes, costs


def _unpaired_s(program: Program, pricer: BlockPricer) -> float:
    """The first stage's first forward passes and its last backward passes have no partner to hide their tokens."""
    chunks, count = program.stage_chunks(0), program.micro_batches
    saving_s = sum(repeats * pricer.paired_saving_s(block) for chunk in chunks for block, repeats in chunk.counted())
    ahead = SCHEDULES[program.schedule].warm_up(0, program.stages, len(chunks), count) + 1
    return float(saving_s * min(count, ahead / len(chunks)))


def transfers(program: Program, index: int, mesh: Mesh) -> list[Collective]:
    """List what a chunk receives for each micro-batch."""
    if index == 0:
        return []
    link = link_into(index, program.placement, stage_stride(mesh))
    return [
        Collective("send_recv", nbytes_of(c.value, program.shape_env), link) for c in program.chunks[index].received
    ]


def joint_collectives(program: Program, mesh: Mesh) -> list[tuple[Collective, int]]:
    """List the once-a-step collectives that span stages, each with the number of stages that it is counted for."""
    joint = []
    gradients = {task.inputs[0].tensor.name: task.inputs[0] for task in program.tasks(Phase.TIE)}
    for name, stages in program.holders.items():
        distance = mesh.stride("pp") * max(1, (max(stages) - min(stages)) // (len(stages) - 1))
        group = Group(((len(stages), distance),), min(stages) * mesh.stride("pp"))
        joint.append((Collective("all_reduce", nbytes_of(gradients[name], program.shape_env), group), len(stages)))
    if program.clips and mesh.size(mesh.names) > 1:
        joint.append((Collective("all_reduce", DTYPE_BYTES["fp32"], group_of(mesh, mesh.names)), 1))
    return joint


def priced_nbytes(program: Program) -> float:
    """Add up, over the stages, the buffers of all the collectives and transfers in one step."""
    shape_env, count = program.shape_env, program.micro_batches
    mesh = Mesh((program.stages, *shape_env.mesh.shape), ("pp", *shape_env.mesh.names))
    place = Place(shape_env, mesh)
    nbytes = sum(collective.nbytes * stages for collective, stages in joint_collectives(program, mesh))
    for index, chunk in enumerate(program.chunks):
        for transfer, crossing in zip(transfers(program, index, mesh), chunk.received):
            nbytes += count * transfer.nbytes * (2 if crossing.gradient else 1)
        for block, repeats in chunk.counted():
            for phase, tasks in block.phases.items():
                runs = repeats * (count if phase in MICRO_BATCH_PHASES else 1)
                nbytes += runs * sum(collective_nbytes(task, place) for task in tasks)
    return float(nbytes)


def _stage_memory(
    program: Program, stage: int, hardware: StageHardware, pricer: BlockPricer, outcome: StageOutcome, engine: Engine
) -> StageMemory:
    held, updating_nbytes = stage_held(program, stage, engine), update_nbytes(program, stage, engine)
    activation_nbytes, with_gradients_nbytes = max(outcome.peak_nbytes, updating_nbytes), None
    if program.micro_batches > 1:
        held = held._replace(gradients=held.gradients + held.accumulating)
    elif engine.frees_gradients and len(program.chunks) == program.stages:
        passes = in_sequence(chunk_memory(program, stage, engine, with_gradients=True))
        with_gradients_nbytes = max(passes.peak_nbytes, held.gradients + updating_nbytes)
    memory = stage_memory(held, activation_nbytes, engine, hardware.memory_nbytes, with_gradients_nbytes)
    return replace(memory, required_nbytes=required_with_reserves(program, stage, memory, held, pricer, engine))
