"""The memory of one block: the live bytes of its task lists, and the state that it holds."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from costmodel.columns import Number, larger
from costmodel.memory import MemoryUse
from planner.graph.caching import cached_on_owner
from planner.graph.ir import Block, Graph, Tensor
from planner.ops.local_op import ShapeEnv
from planner.pricing.stage_cost import Held
from planner.pricing.trainer_habits import (
    bucket_nbytes,
    cached_copies_nbytes,
    extra_memory,
    gathered_nbytes,
    held_nbytes,
    unsharded_scales_nbytes,
)
from planner.pricing.work import nbytes_of
from planner.program.engine import Engine
from planner.program.tasks import MICRO_BATCH_PHASES, BlockProgram, Kind, Phase, Value


class BlockMemory(NamedTuple):
    """Buffers that cross the block's border are numbered, and their release is left to the chunk.

    `taken` and `given` list those that a phase gets and hands on (None where a value has no gradient), and `done`
    those that the block no longer needs after it.
    """

    uses: dict[Phase, MemoryUse]
    taken: dict[Phase, list[int | None]]
    given: dict[Phase, list[int | None]]
    done: dict[Phase, list[int]]
    buffer_nbytes: list[Number]


@cached_on_owner
def known_block_memory(shape_env: ShapeEnv, block: BlockProgram, engine: Engine | None) -> BlockMemory:
    return block_memory(block, shape_env, engine)


def block_memory(
    block: BlockProgram,
    shape_env: ShapeEnv,
    engine: Engine | None = None,
    counts: Callable[[Tensor], bool] = lambda tensor: True,
) -> BlockMemory:
    """Follow the buffers of the tensors that count. An `engine` adds what its kernels save and need as workspace."""
    extras = extra_memory(block, shape_env, engine) if engine else {}
    sizes: list[Number] = []
    buffers: dict[Value, int] = {}
    references, border = Counter[int](), set[int]()

    def size_of(value: Value) -> Number:
        lies_with_experts = value.tensor.density < 1 and value.layout.cuts[0]
        nbytes = held_nbytes(value, block, shape_env, engine)
        return nbytes * (engine.expert_imbalance if engine and lies_with_experts else 1)

    def bind(value: Value, buffer: int | None = None) -> int:
        if buffer is None:
            buffer = len(sizes)
            sizes.append(size_of(value) if counts(value.tensor) and not value.on_host else 0.0)
        buffers[value] = buffer
        references[buffer] += 1
        return buffer

    def unbind(value: Value) -> int | None:
        """Return the buffer that this frees, if any."""
        buffer = buffers.pop(value)
        references[buffer] -= 1
        return None if references[buffer] or buffer in border else buffer

    def gradients(values: Sequence[Value]) -> list[Value | None]:
        return [block.gradients.get(value) for value in values]

    incoming: dict[Phase, Sequence[Value | None]] = {
        Phase.FORWARD: block.inputs,
        Phase.BACKWARD: gradients(block.outputs),
    }
    outgoing: dict[Phase, Sequence[Value | None]] = {
        Phase.FORWARD: block.outputs,
        Phase.BACKWARD: gradients(block.inputs),
    }
    memory = BlockMemory({}, {}, {}, {}, sizes)
    held: set[int] = set()
    for phase in Phase:
        memory.taken[phase] = [bind(value) if value else None for value in incoming.get(phase, ())]
        border.update(buffer for buffer in memory.taken[phase] if buffer is not None)
        peak = live = 0.0
        for task, dead in zip(block.tasks(phase), block.liveness.dead_after[phase]):
            for position, value in enumerate(task.outputs):
                shared = task.shares if task.is_view or position == 0 else None
                if value.slot:
                    continue
                if shared and (shared.slot or shared not in buffers):
                    border.add(bind(value))  # a view of the state, which is counted apart
                    sizes[-1] = 0.0
                elif shared:
                    bind(value, buffers[shared])
                else:
                    live = live + sizes[bind(value)]
                    peak = larger(peak, live)
            if loop := task.loop:
                turn = block_memory(loop.body, loop.narrowed(shape_env, loop.length(shape_env)), engine, counts)
                forward, backward = turn.uses[Phase.FORWARD], turn.uses[Phase.BACKWARD]
                peak = larger(peak, live + larger(forward.peak_nbytes, forward.net_nbytes + backward.peak_nbytes))
            if (extra := extras.get(task)) and (not task.call or counts(task.call.node.outputs[0])):
                peak = larger(peak, live + extra.peak_nbytes)
                live = live + extra.net_nbytes
            # A program that is priced without its parameters reads values that nothing has made.
            for freed in [unbind(value) for value in dead if value in buffers]:
                if freed is not None:
                    live = live - sizes[freed]
        memory.given[phase] = [buffers[value] if value else None for value in outgoing.get(phase, ())]
        crossing = {buffer for buffer in memory.taken[phase] + memory.given[phase] if buffer is not None}
        border |= crossing
        for value in [value for value in buffers if value not in block.liveness.live_after[phase]]:
            unbind(value)
        memory.uses[phase] = MemoryUse(peak, live)
        memory.done[phase] = [buffer for buffer in held | crossing if not references[buffer]]
        held = (held | crossing).difference(memory.done[phase])
    return memory


class Footprint(NamedTuple):
    """A block's share of the activations of one micro-batch.

    It `kept` some bytes from its forward pass to its backward pass, and has some `lagging` until its weight gradients
    are made. While it runs, it needs some more in `passing`.
    """

    kept: Number = 0.0
    lagging: Number = 0.0
    passing: Number = 0.0


def shared_inputs(graph: Graph, block: Block, program: BlockProgram) -> list[int]:
    """Find the positions of the inputs that other layers read too."""
    own = {carry.inner for carry in block.carries}
    readers = _reading_layers(graph)
    return [at for at, value in enumerate(program.inputs) if value.tensor not in own and readers[value.tensor] > 1]


@cached_on_owner
def _reading_layers(graph: Graph) -> Counter[Tensor]:
    readers = Counter[Tensor]()
    for block, labels in graph.blocks:
        readers.update(dict.fromkeys(block.reads, len(labels)))
        readers.update(carry.initial for carry in block.carries)
    return readers


def footprint(memory: BlockMemory, shared_positions: Sequence[int] = ()) -> Footprint:
    """A block is charged for the inputs that it saves, unless others read them too, and not for its outputs."""
    inputs = set(memory.taken[Phase.FORWARD])
    shared = {memory.taken[Phase.FORWARD][position] for position in shared_positions}

    def nbytes(buffers: Iterable[int | None]) -> Number:
        return sum([memory.buffer_nbytes[buffer] for buffer in set(buffers) if buffer is not None])

    forward, backward, weight = (memory.uses[phase] for phase in MICRO_BATCH_PHASES)
    saved_nbytes = nbytes(inputs.difference(memory.done[Phase.FORWARD], shared))
    kept = forward.net_nbytes + saved_nbytes - nbytes(set(memory.given[Phase.FORWARD]) - inputs)
    lagging = nbytes(set(memory.done[Phase.WEIGHT]) - shared) - weight.net_nbytes
    passing = larger(
        nbytes(inputs) + forward.peak_nbytes - kept, nbytes(memory.taken[Phase.BACKWARD]) + backward.peak_nbytes
    )
    return Footprint(kept, lagging, passing)


@cached_on_owner
def block_held(shape_env: ShapeEnv, block: BlockProgram, engine: Engine | None) -> Held:
    """Add up a block's lasting state. An `engine` adds the copies that its trainer keeps."""
    state = [value for value in block.state if value.slot != "gradient" and not value.on_host]
    held = Held(
        parameters=sum([nbytes_of(value, shape_env) for value in state if value.kind is Kind.PARAMETER]),
        gradients=sum([nbytes_of(value, shape_env) for value in state if value.kind is Kind.GRADIENT]),
        optimizer=sum([nbytes_of(value, shape_env) for value in state if value.kind is Kind.OPTIMIZER_BUFFER]),
    )
    if engine is None:
        return held
    held = held._replace(parameters=held.parameters + unsharded_scales_nbytes(block, shape_env))
    if deferred := [flow for flow in block.flows if flow.deferred and flow.owner]:
        # Without accumulation, each layer's gradient is reduced at once, and only its shard stays.
        whole_nbytes = sum([nbytes_of(flow.accumulator, shape_env) for flow in deferred if flow.accumulator])
        shards_nbytes = sum([nbytes_of(flow.stored, shape_env) for flow in deferred if not flow.stored.on_host])
        gradients = held.gradients - whole_nbytes + shards_nbytes
        held = held._replace(gradients=gradients, accumulating=larger(0.0, whole_nbytes - shards_nbytes))
    if engine.caches_low_precision:
        held = held._replace(parameters=held.parameters + cached_copies_nbytes(block, shape_env))
    if engine.copies_gradients:
        held = held._replace(buckets=bucket_nbytes(block, shape_env))
    # Under ZeRO-3, the next layer's weights arrive early, and those outside the layers stay gathered throughout.
    if block.is_layer:
        return held._replace(prefetched=gathered_nbytes(block, shape_env))
    return held._replace(parameters=held.parameters + gathered_nbytes(block, shape_env))
