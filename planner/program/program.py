"""A lowered plan. It is never unrolled: a run of equal layers is one block program and a count."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from costmodel.pipeline import Table
from planner.graph.ir import Graph, Layer
from planner.ops.local_op import ShapeEnv
from planner.program.placement import StagePlacement
from planner.program.schedules import SCHEDULES
from planner.program.tasks import BlockProgram, Phase, Task, Value
from planner.sharding.sharding import Sharding


class Segment(NamedTuple):
    program: BlockProgram
    start: int
    repeats: int


class Crossing(NamedTuple):
    """A tensor that a chunk receives, as the chunk before it holds it. Its gradient goes back the same way."""

    name: str
    value: Value
    gradient: Value | None


class Visit(NamedTuple):
    """A block program on one layer, with the names of the tensors that its inputs and outputs are there."""

    program: BlockProgram
    layer: Layer | None
    reads: tuple[str, ...]
    writes: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class ChunkProgram:
    """`arrival` brings what is received into this chunk's own layouts, where they differ."""

    graph: Graph
    sharding: Sharding
    segments: tuple[Segment, ...]
    received: tuple[Crossing, ...] = ()
    arrival: Visit | None = None

    @cached_property
    def visits(self) -> tuple[Visit, ...]:
        def visit(program: BlockProgram, layer: Layer) -> Visit:
            reads, writes = (
                tuple(self.graph.resolve(v.tensor, layer) for v in values)
                for values in (program.inputs, program.outputs)
            )
            return Visit(program, layer, reads, writes)

        layers = [
            visit(program, layer)
            for program, start, count in self.segments
            for layer in self.graph.layers[start : start + count]
        ]
        return (self.arrival, *layers) if self.arrival else tuple(layers)

    @cached_property
    def kind(self) -> object:
        """Equal for chunks that do the same, though to other layers."""
        return tuple(self.counted()), tuple((c.value.tensor, c.value.layout) for c in self.received)

    def counted(self) -> list[tuple[BlockProgram, int]]:
        """Each block program, and how many times in a row it runs."""
        arrival = [(self.arrival.program, 1)] if self.arrival else []
        return arrival + [(segment.program, segment.repeats) for segment in self.segments]


@dataclass(frozen=True, eq=False)
class Program:
    graph: Graph
    shape_env: ShapeEnv
    chunks: tuple[ChunkProgram, ...]
    placement: StagePlacement
    schedule: str
    micro_batches: int
    passes: frozenset[str]
    clips: bool

    @property
    def stages(self) -> int:
        return self.placement.stages

    @property
    def table(self) -> Table:
        return SCHEDULES[self.schedule].table(self.stages, len(self.chunks) // self.stages, self.micro_batches)

    @property
    def loss_weight(self) -> float:
        """Of each micro-batch's loss in the step's."""
        return 1.0 if self.graph.loss_name == "mse_sum" else 1 / self.micro_batches

    @cached_property
    def finished_names(self) -> list[list[list[str]]]:
        """For each visit of each chunk, the tensors that no later visit reads and that are not sent on."""
        finished = []
        for index, chunk in enumerate(self.chunks):
            last = {name: at for at, visit in enumerate(chunk.visits) for name in visit.reads + visit.writes}
            sent = {crossing.name for crossing in self.sent(index)}
            finished.append(
                [[n for n in {*v.reads, *v.writes} - sent if last[n] == at] for at, v in enumerate(chunk.visits)]
            )
        return finished

    def stage_chunks(self, stage: int) -> tuple[ChunkProgram, ...]:
        return tuple(self.chunks[index] for index in self.placement.chunks_of[stage])

    def stage_blocks(self, stage: int) -> list[tuple[BlockProgram, int]]:
        """List the blocks of a stage, each with the number of times that it runs in a row."""
        return [counted for chunk in self.stage_chunks(stage) for counted in chunk.counted()]

    def sent(self, chunk: int) -> tuple[Crossing, ...]:
        return self.chunks[chunk + 1].received if chunk + 1 < len(self.chunks) else ()

    def block_programs(self) -> list[BlockProgram]:
        return list(dict.fromkeys(program for chunk in self.chunks for program, _ in chunk.counted()))

    def tasks(self, phase: Phase) -> Iterator[Task]:
        """Of each distinct block."""
        return (task for program in self.block_programs() for task in program.tasks(phase))

    @cached_property
    def holders(self) -> dict[str, list[int]]:
        """For each parameter that is tied across stages, those stages."""
        holders: dict[str, list[int]] = {}
        for index, chunk in enumerate(self.chunks):
            for program, start, _ in chunk.segments:
                for task in program.tasks(Phase.TIE):
                    name = self.graph.resolve(task.inputs[0].tensor, self.graph.layers[start])
                    holders.setdefault(name, []).append(self.placement.stage_of[index])
        return holders
