"""One rank's share of a step: its stage's row of the schedule, and what happens once a step."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import torch
import torch.distributed as dist

from costmodel.pipeline import Action
from planner.graph.ir import BATCH, Array, Tensor
from planner.program.program import Program, Visit
from planner.program.schedules import SCHEDULES
from planner.program.tasks import MICRO_BATCH_PHASES, BlockProgram, Phase, Value
from planner.runtime.batches import Batch
from planner.runtime.chunk_run import ChunkRun
from planner.runtime.interpreter import Frame, Interpreter
from planner.runtime.kernels.table import Dtypes
from planner.runtime.links import Links, rounds_of
from planner.runtime.pending import Pending, ready
from planner.runtime.ranks import Rank


class StageRunner:
    def __init__(self, program: Program, rank: Rank, dtypes: Dtypes) -> None:
        self.program, self.rank = program, rank
        self.interpreter = Interpreter(program, rank, dtypes)
        self._links = Links(program.placement, rank)
        self._ties = {
            stages: rank.group_of_stages(stages) for stages in sorted({*map(tuple, program.holders.values())})
        }
        constants = ((program.graph.tensors[name], x) for name, x in program.graph.constants.items())
        self._constants = {
            tensor: _constant(x, dtypes[program.shape_env.dtype(tensor)]).to(rank.device) for tensor, x in constants
        }
        self._last_phase = Phase.WEIGHT if SCHEDULES[program.schedule].splits_backward else Phase.BACKWARD
        self._runs: dict[tuple[int, int], ChunkRun] = {}  # by chunk and micro-batch
        self._reducing: list[Pending] = []
        self._loss = torch.zeros(())

    def visits(self) -> Iterator[Visit]:
        return (visit for chunk in self.program.stage_chunks(self.rank.stage) for visit in chunk.visits)

    def slots(self, slot: str) -> Iterator[tuple[str, Value]]:
        for visit in self.visits():
            values = (value for value in visit.program.state if value.slot == slot)
            yield from ((self.interpreter.name(value, visit.layer), value) for value in values)

    @torch.no_grad()
    def run(
        self, weights: Mapping[str, torch.Tensor], batch: Batch, differentiates: bool
    ) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        """Return the loss of a global batch, and this rank's pieces of the gradients, which lie as the weights do."""
        interpreter, rank = self.interpreter, self.rank
        interpreter.differentiates = differentiates
        interpreter.loss_weight = self.program.loss_weight * batch.loss_scale
        interpreter.state = {(name, "stored"): weight for name, weight in weights.items()}
        self._loss = torch.zeros((), dtype=interpreter.dtypes["fp32"], device=rank.device)
        try:
            for visit in self.visits():
                interpreter.run(Frame(visit), Phase.REFRESH)
            stage_of = tuple(self.program.placement.stage_of)
            for action, fed in rounds_of(self.program.table, stage_of, rank.stage, differentiates):
                if action:
                    self._feed(batch.data, action.micro_batch)
                    self._run_action(action)
                self._exchange(fed)
            self._links.finish()
            gradients = self._gradients() if differentiates else {}
        finally:
            interpreter.state, interpreter.feed, self._runs, self._reducing = {}, {}, {}, []
        dist.all_reduce(self._loss)
        return self._loss, gradients

    def _feed(self, data: Mapping[Tensor, torch.Tensor], micro_batch: int) -> None:
        sizes, feed = self.program.shape_env.sizes, dict(self._constants)
        whole = {**sizes, BATCH: sizes[BATCH] * self.program.micro_batches}
        self.interpreter.rng_context.first_sample = first = micro_batch * sizes[BATCH]
        own = slice(first, first + sizes[BATCH])
        for tensor, x in data.items():
            # The batch may share a dimension, as in the labels of logits that were flattened.
            factored = x.reshape([whole[factor] for factor in tensor.factors])
            feed[tensor] = factored[tuple(own if factor == BATCH else slice(None) for factor in tensor.factors)]
        self.interpreter.feed = feed

    def _exchange(self, fed: Sequence[Action]) -> None:
        expecting = [(self._run_of(action), MICRO_BATCH_PHASES[action.phase]) for action in fed]
        for run, phase in expecting:
            run.expect_masks(self._links, phase)
        self._links.exchange_masks()
        for run, phase in expecting:
            run.expect(self._links, phase)
        self._links.exchange()

    def _run_of(self, action: Action) -> ChunkRun:
        if (key := (action.chunk, action.micro_batch)) not in self._runs:
            is_last = action.micro_batch == self.program.micro_batches - 1
            self._runs[key] = ChunkRun(self.interpreter, action.chunk, partial(self._after_block, is_last))
        return self._runs[key]

    def _run_action(self, action: Action) -> None:
        run, phase = self._run_of(action), MICRO_BATCH_PHASES[action.phase]
        run.receive(self._links, phase)
        run.run(phase)
        run.send(self._links, phase)
        if phase is self._last_phase or not self.interpreter.differentiates:
            del self._runs[action.chunk, action.micro_batch]

    def _after_block(self, is_last_micro_batch: bool, frame: Frame, phase: Phase, results: list[torch.Tensor]) -> None:
        block = frame.visit.program
        if phase is Phase.FORWARD:
            for value, result in zip(block.outputs, results):
                if frame.visit.layer and value.tensor is self.program.graph.loss:
                    self._add_loss(value, result)
            return
        if is_last_micro_batch and phase is self._last_phase and _reduces_beside_compute(block):
            self.interpreter.run(frame, Phase.REDUCE)
        self._wait_for_earlier_reductions()

    def _add_loss(self, value: Value, piece: torch.Tensor) -> None:
        """Weight a piece so that the sum over all ranks is the loss, whether they hold terms, means or copies."""
        mesh, layout = self.rank.shape_env.mesh, value.layout
        averaged = [axis for axis in mesh.names if axis not in layout.partial or layout.partial_op == "mean"]
        self._loss += piece * (self.interpreter.loss_weight / mesh.size(averaged))

    def _wait_for_earlier_reductions(self) -> None:
        """A block's gradients are reduced while the next block computes, and no longer."""
        for reduction in self._reducing:
            reduction.result()
        self._reducing = self.interpreter.take_reductions()

    def _gradients(self) -> dict[str, torch.Tensor]:
        for visit in self.visits():
            if not _reduces_beside_compute(visit.program):
                self.interpreter.run(Frame(visit), Phase.REDUCE)
        state = self.interpreter.state
        reduced = {name: ready(x) for (name, slot), x in state.items() if slot in ("accumulator", "gradient")}
        for name, stages in self.program.holders.items():
            if self.rank.stage in stages:
                reduced[name] = reduced[name].contiguous()
                dist.all_reduce(reduced[name], group=self._ties[tuple(stages)])
        return reduced


def _reduces_beside_compute(block: BlockProgram) -> bool:
    """Tell whether its gradients are reduced as soon as they are complete, rather than after the whole schedule."""
    return any(task.overlapped for task in block.tasks(Phase.REDUCE))


def _constant(array: Array, dtype: torch.dtype) -> torch.Tensor:
    """A mask's least float stays finite in a narrower dtype, or multiplying it by zero would give NaN."""
    x = torch.tensor(array)
    if dtype.is_floating_point:
        x = x.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).where(x.isfinite(), x)
    return x.to(dtype)
