"""One rank's share of a step: its stage's row of the schedule, and what happens once a step."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
import torch.distributed as dist

from costmodel.pipeline import BACKWARD, FORWARD, WEIGHT, Action
from planner.graph.ir import BATCH, Array, Tensor
from planner.program.program import Crossing, Program, Visit
from planner.program.schedules import SCHEDULES
from planner.program.tasks import MICRO_BATCH_PHASES, Phase, Value
from planner.runtime.interpreter import Frame, Interpreter
from planner.runtime.kernels.table import Dtypes
from planner.runtime.links import Links
from planner.runtime.pending import Pending, ready
from planner.runtime.pieces import Routing, ranges_of
from planner.runtime.ranks import Rank


@dataclass
class _Flight:
    """A micro-batch's passage through one chunk. `named` has what is between its layers just now."""

    frames: list[Frame]
    named: dict[str, torch.Tensor] = field(default_factory=dict)


class Stage:
    def __init__(self, program: Program, rank: Rank, dtypes: Dtypes) -> None:
        self.program, self.rank = program, rank
        self.interpreter = Interpreter(program, rank, dtypes)
        self._links = Links(program, rank)
        self._ties = {
            stages: rank.group_of_stages(stages) for stages in sorted({*map(tuple, program.holders.values())})
        }
        constants = ((program.graph.tensors[name], x) for name, x in program.graph.constants.items())
        self._constants = {
            tensor: _constant(x, dtypes[program.geometry.dtype(tensor)]).to(rank.device) for tensor, x in constants
        }
        self._last_phase = WEIGHT if SCHEDULES[program.schedule].splits_backward else BACKWARD
        self._flights: dict[tuple[int, int], _Flight] = {}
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
        self, weights: Mapping[str, torch.Tensor], data: Mapping[Tensor, torch.Tensor], differentiates: bool
    ) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        """The loss of a global batch, and this rank's pieces of the gradients, which lie as the weights do."""
        interpreter, rank = self.interpreter, self.rank
        interpreter.differentiates = differentiates
        interpreter.state = {(name, "stored"): weight for name, weight in weights.items()}
        self._loss = torch.zeros((), dtype=interpreter.dtypes["fp32"], device=rank.device)
        try:
            for visit in self.visits():
                interpreter.run(Frame(visit), Phase.REFRESH)
            for action in self.program.table[rank.stage]:
                if differentiates or action.phase == FORWARD:
                    self._feed(data, action.micro_batch)
                    self._run_action(action)
            self._links.finish()
            gradients = self._gradients() if differentiates else {}
        finally:
            interpreter.state, interpreter.feed, self._flights, self._reducing = {}, {}, {}, []
        dist.all_reduce(self._loss)
        return self._loss, gradients

    def _feed(self, data: Mapping[Tensor, torch.Tensor], micro_batch: int) -> None:
        sizes, feed = self.program.geometry.sizes, dict(self._constants)
        self.interpreter.moment.first_sample = first = micro_batch * sizes[BATCH]
        own = slice(first, first + sizes[BATCH])
        for tensor, x in data.items():
            # The batch may share a dimension, as in the labels of logits that were flattened.
            factored = x.reshape([-1 if factor == BATCH else sizes[factor] for factor in tensor.factors])
            feed[tensor] = factored[tuple(own if factor == BATCH else slice(None) for factor in tensor.factors)]
        self.interpreter.feed = feed

    def _run_action(self, action: Action) -> None:
        chunk, key = self.program.chunks[action.chunk], action[1:]
        if action.phase == FORWARD:
            routings: dict[object, Routing] = {}
            self._flights[key] = _Flight([Frame(visit, routings=routings) for visit in chunk.visits])
        flight, before, after = self._flights[key], chunk.received, self.program.sent(action.chunk)
        if action.phase == FORWARD:
            self._receive(FORWARD, before, flight)
            self._forward(action, flight)
            self._send(FORWARD, after, flight)
        elif action.phase == BACKWARD:
            self._receive(BACKWARD, after, flight)
            self._backward(action, flight)
            self._send(BACKWARD, before, flight)
        else:
            self._backward(action, flight)
        if action.phase == self._last_phase or not self.interpreter.differentiates:
            del self._flights[key]

    def _receive(self, phase: int, crossings: Sequence[Crossing], flight: _Flight) -> None:
        frame, rank = flight.frames[0], self.rank
        for name, value in _carried(phase, crossings):
            if phase == FORWARD and (key := self.interpreter.routing_key(value.tensor, value.layout, frame)):
                shape = list(map(len, ranges_of(value.tensor, value.layout.cuts, rank.geometry, rank.place)))
                mask = torch.empty(shape[: len(key[1])], dtype=torch.bool, device=rank.device)
                frame.routings[key] = Routing(self._links.receive(phase, mask))
            flight.named[name] = self._links.receive(phase, self.interpreter.zeros(value, frame))

    def _send(self, phase: int, crossings: Sequence[Crossing], flight: _Flight) -> None:
        frame = flight.frames[0]
        for name, value in _carried(phase, crossings):
            if phase == FORWARD and (key := self.interpreter.routing_key(value.tensor, value.layout, frame)):
                self._links.send(phase, frame.routings[key].mask)
            self._links.send(
                phase, flight.named[name] if name in flight.named else self.interpreter.zeros(value, frame)
            )
        flight.named.clear()

    def _forward(self, action: Action, flight: _Flight) -> None:
        following = [*flight.frames[1:], None]
        for frame, ahead, finished in zip(flight.frames, following, self.program.finished_names[action.chunk]):
            visit = frame.visit
            frame.values.update(zip(visit.program.inputs, (flight.named[name] for name in visit.reads)))
            flight.named.update(zip(visit.writes, self._run_block(frame, Phase.FORWARD, ahead)))
            for value, name in zip(visit.program.outputs, visit.writes):
                if visit.layer and value.tensor is self.program.graph.loss:
                    self._add_loss(value, flight.named[name])
            for name in finished:
                del flight.named[name]
            if not self.interpreter.differentiates:
                frame.values.clear()

    def _add_loss(self, value: Value, piece: torch.Tensor) -> None:
        """Weighted so that the sum over all ranks is the loss, whether they hold terms, means or copies."""
        mesh, layout = self.rank.geometry.mesh, value.layout
        averaged = [axis for axis in mesh.names if axis not in layout.partial or layout.partial_op == "mean"]
        self._loss += piece * (self.program.loss_weight / mesh.size(averaged))

    def _backward(self, action: Action, flight: _Flight) -> None:
        phase, named, frames = MICRO_BATCH_PHASES[action.phase], flight.named, flight.frames[::-1]
        for frame, ahead in zip(frames, [*frames[1:], None]):
            visit, block = frame.visit, frame.visit.program
            for value, name in zip(block.outputs, visit.writes) if phase is Phase.BACKWARD else ():
                if gradient := block.gradients.get(value):
                    frame.values[gradient] = (
                        named.pop(name) if name in named else self.interpreter.zeros(gradient, frame)
                    )
            names = [name for value, name in zip(block.inputs, visit.reads) if value in block.gradients]
            for name, dx in zip(names, self._run_block(frame, phase, ahead)):
                named[name] = named[name] + dx if name in named else dx
            if (action.phase, action.micro_batch) == (self._last_phase, self.program.micro_batches - 1):
                self.interpreter.run(frame, Phase.REDUCE)
            self._settle()

    def _run_block(self, frame: Frame, phase: Phase, ahead: Frame | None) -> list[torch.Tensor]:
        block = frame.visit.program
        if ahead:
            if not frame.early:  # this block's weights must not queue behind the next one's
                self.interpreter.prefetch(frame, phase)
            self.interpreter.prefetch(ahead, phase)
        self.interpreter.run(frame, phase)
        results = [ready(frame.values[value]) for value in block.results(phase)]
        frame.values = {value: x for value, x in frame.values.items() if value in block.liveness.live_after[phase]}
        return results

    def _settle(self) -> None:
        """A block's gradients are reduced while the next block computes, and no longer."""
        for reduction in self._reducing:
            reduction.result()
        self._reducing = self.interpreter.unsettled()

    def _gradients(self) -> dict[str, torch.Tensor]:
        state = self.interpreter.state
        reduced = {name: ready(x) for (name, slot), x in state.items() if slot in ("accumulator", "gradient")}
        for name, stages in self.program.holders.items():
            if self.rank.stage in stages:
                reduced[name] = reduced[name].contiguous()
                dist.all_reduce(reduced[name], group=self._ties[tuple(stages)])
        return reduced


def _carried(phase: int, crossings: Sequence[Crossing]) -> list[tuple[str, Value]]:
    return [(c.name, value) for c in crossings if (value := c.value if phase == FORWARD else c.gradient)]


def _constant(array: Array, dtype: torch.dtype) -> torch.Tensor:
    """A mask's least float stays finite in a narrower dtype, or multiplying it by zero would give NaN."""
    x = torch.tensor(array)
    if dtype.is_floating_point:
        x = x.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).where(x.isfinite(), x)
    return x.to(dtype)
