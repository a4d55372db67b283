"""The memory of chunks and stages, from that of their blocks and of what passes between them."""

from collections.abc import Iterable
from itertools import accumulate

from costmodel.columns import Number
from costmodel.memory import MemoryUse, in_sequence
from costmodel.pipeline import BACKWARD, FORWARD
from planner.ops.local_op import ShapeEnv
from planner.pricing.buffers import block_held, known_block_memory
from planner.pricing.stage_cost import Held, held_together
from planner.pricing.work import nbytes_of
from planner.program.engine import Engine
from planner.program.program import Program
from planner.program.tasks import MICRO_BATCH_PHASES, STEP_PHASES, BlockProgram, Phase, Value
from planner.program.walk import ChunkWalk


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
