"""How one rank carries out the tasks of a block."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch

from planner.graph.caching import cached_on_owner
from planner.graph.ir import BATCH, INDEX, Graph, Layer, Node, Tensor
from planner.ops.analysis import needs_gradient
from planner.ops.local_op import LocalOp, RngContext
from planner.program.program import Program, Visit
from planner.program.tasks import MICRO_BATCH_PHASES, BlockProgram, Call, Kind, Loop, Phase, Task, Value, stretch_index
from planner.runtime.collectives import Move, local_step, rerouted, start_collective
from planner.runtime.experts import origins, routing_of, run_routed
from planner.runtime.kernels.table import Dtypes, run_kernel
from planner.runtime.pending import Local, Pending, once_ready, ready
from planner.runtime.pieces import Piece, Routing, cut_out, ranges_of
from planner.runtime.ranks import Rank
from planner.runtime.ring import Ring
from planner.runtime.statistics import RunningStatistics
from planner.runtime.tapes import Tape
from spmd_rules.layout import Layout
from spmd_rules.mesh import Axes

_NOTHING = torch.empty(0)  # stands for a value that is not there yet, or that no task will read


class RoutingKey(NamedTuple):
    """Routed tensors have the same rows if they derive from one dispatch and cut its experts and tokens alike."""

    dispatch: str
    cuts: tuple[Axes, ...]


@dataclass
class Frame:
    """One layer on one micro-batch. `early` has the results of tasks that ran ahead of their turn.

    The layers of a chunk share their `routings`.
    """

    visit: Visit
    values: dict[Value, Local] = field(default_factory=dict)
    routings: dict[object, Routing] = field(default_factory=dict)
    tapes: dict[Node, Tape] = field(default_factory=dict)
    early: dict[Task, dict[Value, Local]] = field(default_factory=dict)


class _TapePlan(NamedTuple):
    """`records` has the arguments of `Tape.record` for each op that needs a tape, and `last` their last readers."""

    records: dict[Task, tuple[set[int], set[int]]]
    last: set[Task]


@cached_on_owner
def _tape_plan(block: BlockProgram, graph: Graph) -> _TapePlan:
    """A gradient is taken through the latest run of its op, so a run that is repeated first records nothing."""
    latest: dict[Node, Task] = {}
    records: dict[Task, tuple[set[int], set[int]]] = {}
    last: dict[Task, Task] = {}
    for task in (leaf for phase in MICRO_BATCH_PHASES for whole in block.tasks(phase) for leaf in whole.leaves()):
        if task.call and not task.call.gradient:
            latest[task.call.node] = task
        elif task.call and (gradient := task.call.gradient):
            node = task.call.node
            wanted, kept = records.setdefault(latest[node], (set(), set()))
            wanted.update(at for at in gradient.of if node.inputs[at] in needs_gradient(graph))
            kept.update(_operands_read(task.call))
            last[latest[node]] = task
    return _TapePlan(records, set(last.values()))


class _Prefetch(NamedTuple):
    """The tasks to start ahead of their block. `spent` are their results that only lead to others, as a cast's do."""

    tasks: list[Task]
    spent: set[Value]


@cached_on_owner
def _prefetch_of(block: BlockProgram, phase: Phase) -> _Prefetch:
    """Find the overlapped collectives that read nothing but weights, and the casts and reshards that lead to them."""
    moving, fetched = [], set[Value]()
    for task in block.tasks(phase):
        moves = all(leaf.kind in ("cast", "reshard") for leaf in task.leaves())
        if moves and all(v.kind is Kind.PARAMETER and (v.slot or v in fetched) for v in task.inputs):
            moving.append(task)
            fetched.update(task.outputs)
    early, read_early = list[Task](), set[Value]()
    for task in reversed(moving):
        if task.overlapped or read_early.intersection(task.outputs):
            early.insert(0, task)
            read_early.update(task.inputs)
    read_in_turn = {value for task in block.tasks(phase) if task not in early for value in task.inputs}
    return _Prefetch(early, read_early - read_in_turn - block.liveness.live_after[phase])


def _operands_read(call: Call) -> list[int]:
    assert call.gradient
    return [*call.gradient.reads_inputs, *(len(call.node.inputs) + at for at in call.gradient.reads_outputs)]


class Interpreter:
    """`state` has the parameters' slots, by name and slot. `feed` and `rng_context` say what the tasks are run for.

    A collective that the program marks as `overlapped` is left in flight until its result is needed.
    """

    def __init__(self, program: Program, rank: Rank, dtypes: Dtypes) -> None:
        self.program, self.rank, self.dtypes = program, rank, dtypes
        self.state: dict[tuple[str, str], Local] = {}
        self.feed: Mapping[Tensor, torch.Tensor] = {}
        self.rng_context = RngContext()
        self.differentiates, self.loss_weight = True, program.loss_weight
        self.statistics: RunningStatistics | None = None
        self._origins = origins(program.graph)
        self._reductions_in_flight: list[Pending] = []
        self._local_ops: dict[tuple[Node, object], LocalOp] = {}
        self._rings: dict[tuple[Node, object], Ring] = {}
        self._iterations: dict[tuple[Loop, int], Interpreter] = {}
        self._moves: dict[Task, Move] = {}
        self._handlers: dict[str, Callable[[Task, list[Local], Frame], Sequence[Local]]] = {
            "load": self._load,
            "read": lambda task, inputs, frame: inputs,
            "cast": self._cast,
            "op": self._op,
            "gradient": self._gradient,
            "reshard": lambda task, inputs, frame: self._reshard(task, inputs, frame),
            "loop": self._loop,
            "seed": lambda task, inputs, frame: [self.zeros(task.outputs[0], frame) + self.loss_weight],
            "zeros": lambda task, inputs, frame: [self.zeros(task.outputs[0], frame)],
            "add": lambda task, inputs, frame: [ready(inputs[0]) + ready(inputs[1])],
            "accumulate": self._accumulate,
        }

    def name(self, value: Value, layer: Layer | None) -> str:
        return self.program.graph.resolve(value.tensor, layer) if layer else value.tensor.name

    def piece(self, value: Value, frame: Frame) -> Piece:
        ranges = ranges_of(value.tensor, value.layout.cuts, self.rank.shape_env, self.rank.place)
        key = self.routing_key(value.tensor, value.layout, frame)
        return Piece(value.tensor, ranges, frame.routings[key] if key else None)

    def zeros(self, value: Value, frame: Frame) -> torch.Tensor:
        return torch.zeros(self.piece(value, frame).shape, dtype=self.dtypes[value.dtype], device=self.rank.device)

    def routing_key(self, tensor: Tensor, layout: Layout, frame: Frame) -> RoutingKey | None:
        if not (origin := self._origins.get(tensor)):
            return None
        label = frame.visit.layer.label if frame.visit.layer else ""
        return RoutingKey(origin.name.replace(INDEX, label), layout.cuts[: len(origin.factors) - len(origin.dims[-1])])

    def run(self, frame: Frame, phase: Phase) -> None:
        block, layer = frame.visit.program, frame.visit.layer
        if layer:
            self.rng_context.layer, self.rng_context.repeat = layer.label, layer.repeat
        for task, dead in zip(block.tasks(phase), block.liveness.dead_after[phase]):
            results = frame.early.pop(task) if task in frame.early else self._results(task, frame, frame.values)
            while results:
                self._store(*results.popitem(), frame)
            for value in dead:
                del frame.values[value]

    def prefetch(self, frame: Frame, phase: Phase) -> None:
        """Start to gather the weights of a block whose turn is next."""
        tasks, spent = _prefetch_of(frame.visit.program, phase)
        fetched: dict[Value, Local] = {}
        for task in tasks:
            fetched |= (results := self._results(task, frame, fetched))
            frame.early[task] = {value: _NOTHING if value in spent else local for value, local in results.items()}

    def take_reductions(self) -> list[Pending]:
        """Hand over the gradients whose reductions have started. Until they are waited for, they hold buffers."""
        started, self._reductions_in_flight = self._reductions_in_flight, []
        return started

    def _store(self, value: Value, local: Local, frame: Frame) -> None:
        if not value.slot:
            frame.values[value] = local
            return
        self.state[self.name(value, frame.visit.layer), value.slot] = local
        if value.kind is Kind.GRADIENT and isinstance(local, Pending):
            self._reductions_in_flight.append(local)

    def _results(self, task: Task, frame: Frame, values: Mapping[Value, Local]) -> dict[Value, Local]:
        known = {value: self._slot(value, frame) if value.slot else values[value] for value in task.inputs}
        if task.parts and task.parts[0].is_collective and not task.exchange:
            moved = self._reshard(task, [known[part.inputs[0]] for part in task.parts], frame)
            return {part.outputs[0]: local for part, local in zip(task.parts, moved)}
        for leaf in task.leaves():
            known.update(zip(leaf.outputs, self._handlers[leaf.kind](leaf, [known[v] for v in leaf.inputs], frame)))
        return {value: known[value] for value in task.outputs}

    def _slot(self, value: Value, frame: Frame) -> Local:
        """An accumulator is made by the first task that adds to it. A task that reads it takes it out."""
        key = self.name(value, frame.visit.layer), value.slot
        return self.state.pop(key, _NOTHING) if value.slot == "accumulator" else self.state[key]

    def _accumulate(self, task: Task, inputs: list[Local], frame: Frame) -> list[Local]:
        def add(x: torch.Tensor, total: torch.Tensor) -> torch.Tensor:
            if total is _NOTHING:
                return x.to(self.dtypes[task.outputs[0].dtype], copy=True, memory_format=torch.contiguous_format)
            return total.add_(x)

        return [once_ready(add, *inputs)]

    def _loop(self, task: Task, inputs: list[Local], frame: Frame) -> list[torch.Tensor]:
        loop, operands = task.loop, list(map(ready, inputs))
        assert loop
        results = loop.results if self.differentiates else loop.body.results(Phase.FORWARD)
        totals = [self.zeros(value, frame) for value in results]
        stretches = loop.stretches(self.rank.shape_env)
        for stretch in stretches:
            iteration, inner = self._iteration(loop, len(stretch)), Frame(frame.visit._replace(program=loop.body))
            for value, x in zip(task.inputs, operands):
                inner.values[value] = self._stretch_of(value, x, stretch).reshape(iteration.piece(value, inner).shape)
            iteration.run(inner, Phase.FORWARD)
            if self.differentiates:
                iteration.run(inner, Phase.BACKWARD)
            for value, total in zip(results, totals):
                part = self._stretch_of(value, total, stretch)
                part.add_(ready(inner.values.pop(value)).reshape(part.shape), alpha=len(stretch) / stretches[-1].stop)
        return totals + [_NOTHING] * (len(task.outputs) - len(totals))

    def _iteration(self, loop: Loop, length: int) -> "Interpreter":
        """Return an interpreter with the sizes of one iteration of a loop."""
        if (loop, length) not in self._iterations:
            rank = copy(self.rank)
            rank.shape_env = loop.narrowed(rank.shape_env, length)
            self._iterations[loop, length] = Interpreter(self.program, rank, self.dtypes)
        iteration = self._iterations[loop, length]
        iteration.differentiates, iteration.loss_weight = self.differentiates, self.loss_weight
        return iteration

    def _stretch_of(self, value: Value, piece: torch.Tensor, stretch: range) -> torch.Tensor:
        ranges = ranges_of(value.tensor, value.layout.cuts, self.rank.shape_env, self.rank.place)
        return piece.reshape(list(map(len, ranges)))[stretch_index(value, stretch)]

    def _load(self, task: Task, inputs: list[Local], frame: Frame) -> list[Local]:
        (value,), rank = task.outputs, self.rank
        piece = cut_out(self.feed[value.tensor], value.tensor, value.layout.cuts, rank.shape_env, rank.place)
        return [piece.to(rank.device, self.dtypes[value.dtype], non_blocking=True)]

    def _cast(self, task: Task, inputs: list[Local], frame: Frame) -> list[Local]:
        return [once_ready(lambda x: x.to(self.dtypes[task.outputs[0].dtype]), *inputs)]

    def _reshard(self, task: Task, inputs: list[Local], frame: Frame) -> Sequence[Local]:
        """Carry out one step, or a bucket of collectives."""
        steps = list(task.leaves())
        moves = [self._move(step, frame) for step in steps]
        if not steps[0].is_collective:
            return [once_ready(partial(local_step, moves[0], rank=self.rank), *inputs)]
        started = start_collective(moves, list(map(ready, inputs)), self.rank)
        return started if task.overlapped else list(map(ready, started))

    def _move(self, task: Task, frame: Frame) -> Move:
        step, tensor = task.step, task.inputs[0].tensor
        assert step
        before, after = (self.routing_key(tensor, layout, frame) for layout in (step.source, step.target))
        if before:
            if after not in frame.routings:
                frame.routings[after] = rerouted(step, tensor, frame.routings[before], self.rank)
            return Move(step, tensor, self.rank, (frame.routings[before], frame.routings[after]))
        if task not in self._moves:
            self._moves[task] = Move(step, tensor, self.rank)
        return self._moves[task]

    def _op(self, task: Task, inputs: list[Local], frame: Frame) -> list[torch.Tensor]:
        call, operands = task.call, list(map(ready, inputs))
        assert call
        record = _tape_plan(frame.visit.program, self.program.graph).records.get(task)
        if call.ring:
            outputs = self._ring(call).forward(*operands)
        elif record and self.differentiates:
            frame.tapes[call.node] = Tape()
            outputs = frame.tapes[call.node].record(self._kernel(task, operands, frame), operands, *record)
        else:
            outputs = list(self._kernel(task, operands, frame)(*operands))
        if self.statistics and call.node.op == "batch_mean":
            context = self.rng_context
            micro_batch = context.first_sample // self.rank.shape_env.sizes[BATCH]
            outputs = [self.statistics.observed(call.node, context.layer, micro_batch, task.outputs[0], *outputs)]
        residuals = [_NOTHING] * (len(task.outputs) - len(outputs))  # the tape has its own
        return [y.to(self.rank.device) for y in outputs] + residuals

    def _kernel(
        self, task: Task, operands: list[torch.Tensor], frame: Frame
    ) -> Callable[..., tuple[torch.Tensor, ...]]:
        assert task.call
        node, strategy = task.call.node, task.call.strategy
        if (node, strategy) not in self._local_ops:
            self._local_ops[node, strategy] = LocalOp(
                node, strategy, self.rank.shape_env, self.rank.place, self.rng_context
            )
        local_op = self._local_ops[node, strategy]
        routed = next((value for value in task.inputs + task.outputs if value.tensor in self._origins), None)
        if routed is None:
            return partial(run_kernel, local_op, self.dtypes)
        key = self.routing_key(routed.tensor, routed.layout, frame)
        if key not in frame.routings:
            frame.routings[key] = routing_of(local_op, operands[1])
        return partial(run_routed, local_op, self.dtypes, frame.routings[key], self._origins[routed.tensor])

    def _gradient(self, task: Task, inputs: list[Local], frame: Frame) -> list[torch.Tensor]:
        call, operands = task.call, list(map(ready, inputs))
        assert call and call.gradient
        if call.ring:
            return self._ring(call).backward(*operands)
        read, tape = _operands_read(call), frame.tapes[call.node]
        if task in _tape_plan(frame.visit.program, self.program.graph).last:
            del frame.tapes[call.node]
        count = len(operands) - len(read)
        found = tape.gradients(call.gradient.of, operands[:count], dict(zip(read, operands[count:])))
        return [self.zeros(value, frame) if dx is None else dx for value, dx in zip(task.outputs, found)]

    def _ring(self, call: Call) -> Ring:
        if (call.node, call.strategy) not in self._rings:
            self._rings[call.node, call.strategy] = Ring(call, self.rank, self.rng_context)
        return self._rings[call.node, call.strategy]
