"""Live bytes: of a block's task lists, and of a chunk, whose blocks hand buffers to each other."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

from costmodel.columns import Number, larger
from costmodel.memory import MemoryUse, in_sequence
from costmodel.pipeline import BACKWARD, FORWARD
from planner.graph.caching import cached_on_owner
from planner.graph.ir import Block, Graph, Tensor
from planner.ops.local_op import ShapeEnv
from planner.pricing.stage_cost import Held, held_together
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
from planner.program.program import Program
from planner.program.tasks import MICRO_BATCH_PHASES, STEP_PHASES, BlockProgram, Kind, Phase, Value
from planner.program.walk import ChunkWalk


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


class _Ledger:
    """Counts references to the buffers between blocks, and the bytes of those that have any."""

    def __init__(self) -> None:
        self.live = self.peak = 0.0
        self.nbytes: list[float] = []
        self.references: list[int] = []

    def add(self, use: MemoryUse) -> None:
        self.peak = max(self.peak, self.live + use.peak_nbytes)
        self.live += use.net_nbytes

    def adopt(self, nbytes: float) -> int:
        self.nbytes.append(nbytes)
        self.references.append(1)
        return len(self.nbytes) - 1

    def allocate(self, nbytes: float) -> int:
        self.add(MemoryUse(nbytes, nbytes))
        return self.adopt(nbytes)

    def hold(self, token: int) -> int:
        self.references[token] += 1
        return token

    def release(self, token: int) -> None:
        self.references[token] -= 1
        if not self.references[token]:
            self.live -= self.nbytes[token]


class _MemoryWalk(ChunkWalk[int]):
    """The walk of a chunk in which a tensor is a token of the ledger."""

    def __init__(self, program: Program, chunk: int, engine: Engine | None, with_gradients: bool) -> None:
        super().__init__(program, chunk)
        self.ledger, self._engine, self._with_gradients = _Ledger(), engine, with_gradients
        blocks = program.chunks[chunk].counted()
        self._memories = {block: known_block_memory(program.shape_env, block, engine) for block, _ in blocks}
        self._tokens: list[dict[int, int]] = [{} for _ in self.visits]  # of each block's buffers

    def run_block(self, position: int, phase: Phase, taken: dict[Value, int]) -> list[int]:
        ledger, block, tokens = self.ledger, self.visits[position].program, self._tokens[position]
        memory = self._memories[block]
        for buffer, token in zip([x for x in memory.taken[phase] if x is not None], taken.values()):
            tokens[buffer] = ledger.hold(token) if phase is Phase.FORWARD else token
        if self._with_gradients and phase is Phase.BACKWARD:
            ledger.allocate(block_held(self.program.shape_env, block, self._engine).gradients)
        ledger.add(memory.uses[phase])
        results = []
        for buffer in [x for x in memory.given[phase] if x is not None]:
            if buffer not in tokens:
                tokens[buffer] = ledger.adopt(memory.buffer_nbytes[buffer])
            results.append(ledger.hold(tokens[buffer]))
        for buffer in memory.done[phase]:
            ledger.release(tokens.pop(buffer))
        return results

    def zeros(self, gradient: Value) -> int:
        return self.ledger.allocate(nbytes_of(gradient, self.program.shape_env))

    def add(self, earlier: int, later: int) -> int:
        self.ledger.release(later)
        return earlier

    def drop(self, name: str) -> None:
        self.ledger.release(self.named.pop(name))


def chunk_memory(
    program: Program, index: int, engine: Engine | None = None, with_gradients: bool = False
) -> tuple[MemoryUse, ...]:
    """Follow one micro-batch's forward, backward and weight phases. `with_gradients`, backward allocates those too."""
    walk, uses = _MemoryWalk(program, index, engine, with_gradients), []
    for phase in MICRO_BATCH_PHASES:
        walk.ledger.live = walk.ledger.peak = 0.0
        walk.named = {name: walk.zeros(value) for name, value in walk.received(phase)}
        walk.run(phase)
        walk.clear()
        uses.append(MemoryUse(walk.ledger.peak, walk.ledger.live))
    return tuple(uses)


def stage_held(program: Program, stage: int, engine: Engine | None = None) -> Held:
    return held_together((block_held(program.shape_env, b, engine), count) for b, count in program.stage_blocks(stage))


def update_nbytes(program: Program, stage: int, engine: Engine | None = None) -> float:
    """Return the most that a stage needs in passing for what it does once a step."""
    blocks = program.stage_blocks(stage)
    uses = {block: known_block_memory(program.shape_env, block, engine).uses for block, _ in blocks}
    nbytes = max(own[phase].peak_nbytes for own in uses.values() for phase in STEP_PHASES)
    if engine and engine.updates_at_once:
        copied_nbytes = sum(count * uses[block][Phase.UPDATE].peak_nbytes for block, count in blocks)
        if any(flow.transient for block in uses for flow in block.flows):
            copied_nbytes = min(copied_nbytes, engine.update_group_bytes)
        nbytes = max(nbytes, copied_nbytes)
    if engine and engine.updates_by_list and "fuse_optimizer" not in program.passes:
        nbytes += sum(count * _last_moments_nbytes(block, program.shape_env) for block, count in blocks)
    return float(nbytes)


def _last_moments_nbytes(block: BlockProgram, shape_env: ShapeEnv) -> Number:
    """Adam takes the root of all its second moments at once, into a temporary of their size."""
    moments = [value for value in block.state if value.slot == "buffer1" and not value.on_host]
    return sum([nbytes_of(value, shape_env) for value in moments])


def host_nbytes(program: Program, stage: int) -> float:
    """Return the most that one device of a stage keeps in its host's memory."""
    shape_env, blocks = program.shape_env, program.stage_blocks(stage)

    def on_host(values: Iterable[Value]) -> float:
        return float(sum(nbytes_of(value, shape_env) for value in values if value.on_host))

    def saved(chunk: int) -> float:
        live = ((block.liveness.live_after[Phase.FORWARD], count) for block, count in program.chunks[chunk].counted())
        return sum(count * on_host(value for value in values if not value.slot) for values, count in live)

    state_nbytes = sum(count * on_host(block.state) for block, count in blocks)
    if not any(task.kind == "copy" for block, _ in blocks for task in block.tasks(Phase.FORWARD)):
        return state_nbytes
    kept = {chunk: saved(chunk) for chunk in program.placement.chunks_of[stage]}
    signs = {FORWARD: 1, BACKWARD: -1}
    changes = (signs.get(action.phase, 0) * kept[action.chunk] for action in program.table[stage])
    return state_nbytes + max(accumulate(changes))


def live_nbytes(program: Program) -> list[float]:
    """Find the peak of each stage, for a program that is short enough to be followed from end to end."""
    uses = [chunk_memory(program, index) for index in range(len(program.chunks))]
    peaks = [in_sequence(uses[chunk][phase] for phase, chunk, _ in row).peak_nbytes for row in program.table]
    return [sum(stage_held(program, s)) + max(peak, update_nbytes(program, s)) for s, peak in enumerate(peaks)]
