"""Running a program: the stages follow their streams, and each sees only what it was sent."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from math import sqrt

import numpy as np

from costmodel.pipeline import BACKWARD, FORWARD, Action, Table
from costmodel.records import DTYPE_BYTES
from planner.executor.optimizers import Optimizer
from planner.executor.shards import Pieces, Shards, gather_copies, scatter
from planner.executor.stage import Frame, Stage
from planner.graph.ir import BATCH, Array, Layer, Tensor
from planner.program.program import Program, Visit
from planner.program.streams import drive, stage_streams
from planner.program.tasks import MICRO_BATCH_PHASES, Kind, Phase, Task, Value


@dataclass
class _Flight:
    """A micro-batch's passage through one chunk."""

    named: dict[str, Shards] = field(default_factory=dict)
    frames: list[Frame] = field(default_factory=list)


class Machine:
    """`data` holds the global batch by tensor. `outputs` collects the model's outputs and loss, by micro-batch.

    `layer_time_s` is the time that the ops' kernels took in the last step, over all devices and micro-batches.
    """

    def __init__(
        self, program: Program, optimizer: Optimizer, weights: Mapping[str, Array], seed: int = 0, dropout: bool = True
    ) -> None:
        self.program, self.optimizer, self.graph = program, optimizer, program.graph
        self.stages = [Stage(program) for _ in range(program.stages)]
        self.steps_done = 0
        self.data: dict[Tensor, Array] = {}
        self.outputs: dict[Tensor, dict[int, Array]] = {}
        self.layer_time_s: dict[tuple[Layer | None, Phase], float] = defaultdict(float)
        self._flights: dict[tuple[int, int], _Flight] = {}
        self._outboxes: dict[Action, dict[str, Pieces]] = {}
        self._inboxes: dict[Action, dict[str, Pieces]] = {}
        self._gradient_scale = 1.0
        for stage in self.stages:
            stage.moment.seed, stage.moment.dropout = seed, dropout
            stage.handlers["update"] = self._update
        for stage, visit in self._visits():
            for value in visit.program.state:
                pieces = stage.zeros(value)
                shards = Shards(pieces, None) if value.slot == "gradient" else stage.allocate(value, pieces)
                stage.state[stage.name(value), value.slot] = shards
        self.set_weights(weights)

    def set_weights(self, weights: Mapping[str, Array]) -> None:
        for stage, visit in self._visits():
            for value in (value for value in visit.program.state if value.slot == "stored"):
                whole = np.asarray(weights[stage.name(value)], dtype=np.float64)
                pieces = scatter(whole, value.tensor, value.layout, stage.geometry)
                stage.state[stage.name(value), value.slot].pieces = pieces

    def begin(self, data: Mapping[Tensor, Array]) -> None:
        self.data, self.outputs = dict(data), defaultdict(dict)
        self._flights.clear()
        self.layer_time_s.clear()
        for stage in self.stages:
            stage.moment.step = self.steps_done
            for (_, slot), shards in stage.state.items():
                for piece in shards.pieces if slot == "accumulator" else ():
                    piece[...] = 0
        self._once(Phase.REFRESH)

    def run(self, table: Table) -> None:
        drive(stage_streams(table, len(self.program.chunks)), self._run_action, self._deliver)

    def reduce(self) -> None:
        self._flights.clear()
        self._once(Phase.REDUCE)
        tied: dict[str, list[tuple[Stage, Value]]] = defaultdict(list)
        for stage, task in self._leaves(Phase.TIE):
            tied[stage.name(task.inputs[0])].append((stage, task.inputs[0]))
        for name, holders in tied.items():
            copies = [stage.state[name, value.slot].pieces for stage, value in holders]
            totals = [sum(pieces) for pieces in zip(*copies)]
            for (stage, value), pieces in zip(holders, copies):
                stage.count_sent(value, pieces)
                for piece, total in zip(pieces, totals):
                    piece[...] = total

    def update(self) -> None:
        self.steps_done += 1
        if self.optimizer.max_grad_norm is not None:
            self._gradient_scale = min(1.0, self.optimizer.max_grad_norm / (self._gradient_norm() + 1e-6))
        self._once(Phase.UPDATE)

    def first_nonfinite_gradient(self) -> str | None:
        for stage, task in self._leaves(Phase.UPDATE):
            name = stage.name(gradient := task.inputs[0])
            if not all(np.isfinite(piece).all() for piece in stage.state[name, gradient.slot].pieces):
                return name
        return None

    def loss(self) -> float:
        return float(sum(self.outputs[self.graph.loss].values()) * self.program.loss_weight)

    def copies(self, kind: Kind) -> dict[str, list[Array]]:
        """Every copy that the devices hold of each weight, or of each reduced gradient, made whole."""
        found: dict[str, list[Array]] = defaultdict(list)
        for stage, visit in self._visits():
            stored = [value for value in visit.program.state if value.slot == "stored"]
            updates = (leaf for task in visit.program.tasks(Phase.UPDATE) for leaf in task.leaves())
            for value in stored if kind is Kind.PARAMETER else (update.inputs[0] for update in updates):
                pieces = stage.state[stage.name(value), value.slot].pieces
                found[stage.name(value)] += gather_copies(pieces, value.tensor, value.layout, stage.geometry)
        return found

    def _visits(self) -> Iterator[tuple[Stage, Visit]]:
        for index, chunk in enumerate(self.program.chunks):
            stage = self.stages[index % len(self.stages)]
            for visit in chunk.visits:
                stage.layer = visit.layer
                yield stage, visit

    def _leaves(self, phase: Phase) -> Iterator[tuple[Stage, Task]]:
        for stage, visit in self._visits():
            yield from ((stage, leaf) for task in visit.program.tasks(phase) for leaf in task.leaves())

    def _once(self, phase: Phase) -> None:
        for stage, visit in self._visits():
            stage.run(visit.program, phase, {})

    def _update(self, task: Task, inputs: list[Pieces]) -> list[Pieces]:
        for gradient, *state in zip(*inputs):
            self.optimizer.apply(self.steps_done, gradient * self._gradient_scale, *state)
        return inputs[1:]

    def _gradient_norm(self) -> float:
        """Each device adds the pieces of which it has the first copy, and one all-reduce adds the devices."""
        squares: dict[str, float] = {}
        for stage, task in self._leaves(Phase.NORM):
            (value,) = task.inputs
            pieces = zip(stage.devices, stage.state[stage.name(value), value.slot].pieces)
            firsts = (x for device, x in pieces if not any(device[a] for a in device if a not in value.layout.cut_axes))
            squares.setdefault(stage.name(value), sum(float(np.vdot(piece, piece)) for piece in firsts))
        if len(self.stages) * len(self.stages[0].devices) > 1:
            self.stages[0].moved_nbytes += DTYPE_BYTES["fp32"]
        return sqrt(sum(squares.values()))

    def _deliver(self, action: Action) -> None:
        self._inboxes[action] = self._outboxes.pop(action)

    def _run_action(self, action: Action) -> None:
        program, stage = self.program, self.stages[action.chunk % len(self.stages)]
        flight = self._flights.setdefault(action[1:], _Flight())
        self._feed(stage, action.micro_batch)
        received, sent = program.chunks[action.chunk].received, program.sent(action.chunk)
        if action.phase == BACKWARD:
            self._forward(stage, action, flight)  # the loss, if the labels came late
            received, sent = sent, received
        if awaited := action.awaited(len(program.chunks)):
            inbox = self._inboxes.pop(awaited)
            arrived = ((c.name, value) for c in received if (value := c.gradient if action.phase else c.value))
            flight.named = {name: stage.allocate(value, inbox[name]) for name, value in arrived}
        (self._backward if action.phase else self._forward)(stage, action, flight)
        if action.phase in (FORWARD, BACKWARD):
            outbox = self._outboxes[action] = {}
            for crossing in sent:
                if value := crossing.gradient if action.phase else crossing.value:
                    pieces = flight.named[crossing.name].pieces if crossing.name in flight.named else stage.zeros(value)
                    outbox[crossing.name] = [np.array(piece) for piece in pieces]
                    stage.count_sent(value, pieces)
            if len(flight.frames) == len(program.chunks[action.chunk].visits):
                flight.named = {}

    def _feed(self, stage: Stage, micro_batch: int) -> None:
        sizes = self.program.geometry.sizes
        stage.moment.first_sample = first = micro_batch * sizes[BATCH]
        feed = {self.graph.tensors[name]: array for name, array in self.graph.constants.items()}
        for tensor, array in self.data.items():
            factored = array.reshape(
                [sizes[f] * (self.program.micro_batches if f == BATCH else 1) for f in tensor.factors]
            )
            own = (slice(first, first + sizes[BATCH]) if f == BATCH else slice(None) for f in tensor.factors)
            feed[tensor] = factored[*own, ...]
        stage.feed = feed

    def _forward(self, stage: Stage, action: Action, flight: _Flight) -> None:
        visits, label = self.program.chunks[action.chunk].visits, self.graph.label
        for visit, finished in list(zip(visits, self.program.finished_names[action.chunk]))[len(flight.frames) :]:
            if label and label not in self.data and visit.layer and label in visit.layer.block.reads:
                return
            block = visit.program
            flight.frames.append(frame := {v: flight.named[name] for v, name in zip(block.inputs, visit.reads)})
            flight.named.update(zip(visit.writes, self._run_phase(stage, visit, Phase.FORWARD, frame)))
            for value, name in zip(block.outputs, visit.writes):
                if visit.layer and value.tensor in (*self.graph.outputs, self.graph.loss):
                    whole = gather_copies(flight.named[name].pieces, value.tensor, value.layout, stage.geometry)[0]
                    self.outputs[value.tensor][action.micro_batch] = whole
            for name in finished:
                del flight.named[name]

    def _backward(self, stage: Stage, action: Action, flight: _Flight) -> None:
        phase = MICRO_BATCH_PHASES[action.phase]
        for visit, frame in reversed(list(zip(self.program.chunks[action.chunk].visits, flight.frames))):
            block = visit.program
            for value, name in zip(block.outputs, visit.writes) if phase is Phase.BACKWARD else ():
                if gradient := block.gradients.get(value):
                    if name not in flight.named:  # nothing downstream depends on it
                        flight.named[name] = stage.allocate(gradient, stage.zeros(gradient))
                    frame[gradient] = flight.named.pop(name)
            names = [name for value, name in zip(block.inputs, visit.reads) if value in block.gradients]
            _add_gradients(flight.named, zip(names, self._run_phase(stage, visit, phase, frame)))

    def _run_phase(self, stage: Stage, visit: Visit, phase: Phase, frame: Frame) -> list[Shards]:
        block, started_s = visit.program, stage.kernel_time_s
        stage.layer = visit.layer
        if visit.layer:
            stage.moment.layer, stage.moment.repeat = visit.layer.label, visit.layer.repeat
        # As a caller does, hold what crosses the block's border until the block returns.
        _mark_crossing(frame[value] for value in (*block.inputs, *block.gradients.values()) if value in frame)
        border = [shards for shards in frame.values() if shards.allocation and shards.allocation.crosses]
        stage.run(block, phase, frame)
        results = [frame[value] for value in block.results(phase)]
        _mark_crossing(results)
        for value in [value for value in frame if value not in block.liveness.live_after[phase]]:
            del frame[value]
        del border
        self.layer_time_s[visit.layer, phase] += stage.kernel_time_s - started_s
        return results


def _mark_crossing(values: Iterable[Shards]) -> None:
    for shards in values:
        if shards.allocation:
            shards.allocation.crosses = True


def _add_gradients(named: dict[str, Shards], gradients: Iterable[tuple[str, Shards]]) -> None:
    """A tensor that several layers read gets a gradient from each."""
    for name, gradient in gradients:
        if earlier := named.get(name):
            gradient = Shards([a + b for a, b in zip(earlier.pieces, gradient.pieces)], earlier.allocation)
        named[name] = gradient
