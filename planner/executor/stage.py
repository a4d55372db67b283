"""One stage's virtual devices: their lasting state, and how they carry out each kind of task."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from costmodel.records import DTYPE_BYTES
from planner.executor.collectives import run_step
from planner.executor.ring import run_ring
from planner.executor.routes import MASK, count_sent, dispatch_of
from planner.executor.shards import Allocation, Meter, Pieces, Shards, devices_of, gather_copies, scatter, zeros
from planner.graph.ir import Array, Layer, Node, Tensor
from planner.ops import OPS
from planner.ops.site import Moment, Site
from planner.program.program import Program
from planner.program.tasks import BlockProgram, Call, Phase, Task, Value

Frame = dict[Value, Shards]
"""The live values of one layer and one micro-batch."""


class Stage:
    """`layer`, `feed` and `moment` say what the tasks being run are for. `observe` is shown what each op computes."""

    def __init__(self, program: Program) -> None:
        self.program, self.geometry = program, program.geometry
        self.devices = devices_of(self.geometry.mesh)
        self.meter = Meter(len(self.devices))
        self.state: dict[tuple[str, str], Shards] = {}
        self.moved_nbytes = 0.0
        self.kernel_time_s = 0.0  # of all its devices, which take turns
        self.routed: list[tuple[Task, Node, int]] = []  # each routed all-to-all, its dispatch and its tokens
        self._masks: dict[tuple[str, int], Array] = {}
        self.layer: Layer | None = None
        self.feed: Mapping[Tensor, Array] = {}
        self.moment = Moment()
        self.observe: Callable[[Value, Pieces], None] | None = None
        self.handlers: dict[str, Callable[[Task, list[Pieces]], list[Pieces]]] = {
            "load": self._load,
            "read": lambda task, inputs: inputs,
            "cast": lambda task, inputs: inputs,
            "op": self._call,
            "gradient": self._call,
            "reshard": self._reshard,
            "seed": self._seed,
            "zeros": lambda task, inputs: [self.zeros(task.outputs[0])],
            "add": self._add,
            "accumulate": self._add,
        }
        self._sites: dict[Call, list[Site]] = {}

    def name(self, value: Value) -> str:
        return self.program.graph.resolve(value.tensor, self.layer) if self.layer else value.tensor.name

    def allocate(self, value: Value, pieces: Pieces) -> Shards:
        return Shards(pieces, Allocation(self.meter, np.array([piece.size for piece in pieces]) * _itemsize(value)))

    def zeros(self, value: Value) -> Pieces:
        return zeros(value.tensor, value.layout, self.geometry)

    def count_sent(self, value: Value, pieces: Pieces) -> None:
        self.moved_nbytes += max(piece.size for piece in pieces) * _itemsize(value)

    def run(self, block: BlockProgram, phase: Phase, frame: Frame) -> None:
        for task, dead in zip(block.tasks(phase), block.liveness.dead_after[phase]):
            self._run_task(task, frame)
            for value in dead:
                del frame[value]

    def _run_task(self, task: Task, frame: Frame) -> None:
        def find(value: Value) -> Shards:
            return self.state[self.name(value), value.slot] if value.slot else frame[value]

        known = {value: find(value).pieces for value in task.inputs}
        for leaf in task.leaves():
            known.update(zip(leaf.outputs, self.handlers[leaf.kind](leaf, [known[value] for value in leaf.inputs])))
        for position, value in enumerate(task.outputs):
            pieces = known[value]
            if task.is_view:
                frame[value] = Shards(pieces, find(task.inputs[0]).allocation)
            elif value.slot or (task.reuses and position == 0):
                target = find(task.reuses or value)
                for old, new in zip(target.pieces, pieces):
                    np.copyto(old, new)
                if not value.slot:
                    frame[value] = target
            else:
                frame[value] = self.allocate(value, [np.array(piece) for piece in pieces])

    def _load(self, task: Task, inputs: list[Pieces]) -> list[Pieces]:
        (value,) = task.outputs
        return [scatter(self.feed[value.tensor], value.tensor, value.layout, self.geometry)]

    def _seed(self, task: Task, inputs: list[Pieces]) -> list[Pieces]:
        return [[np.array(self.program.loss_weight) for _ in self.devices]]

    def _add(self, task: Task, inputs: list[Pieces]) -> list[Pieces]:
        return [[a + b for a, b in zip(*inputs)]]

    def _reshard(self, task: Task, inputs: list[Pieces]) -> list[Pieces]:
        assert task.step
        (value,) = task.inputs
        pieces, elements = run_step(task.step, inputs[0], value.tensor, self.geometry)
        dispatch = dispatch_of(value.tensor, self.program.graph) if task.step.kind == "all_to_all" else None
        if dispatch and (mask := self._masks.get(self._route(dispatch))) is not None:
            sent = count_sent(mask, dispatch, value.tensor, value.layout, self.geometry)
            self.routed.append((task, dispatch, sent.tokens))
            self.moved_nbytes += sent.elements * DTYPE_BYTES[value.dtype]
        else:
            self.moved_nbytes += elements * _itemsize(value)
        return [pieces]

    def _route(self, dispatch: Node) -> tuple[str, int]:
        name = self.program.graph.resolve(dispatch.outputs[0], self.layer) if self.layer else ""
        return name, self.moment.first_sample

    def _call(self, task: Task, inputs: list[Pieces]) -> list[Pieces]:
        call = task.call
        assert call
        started_s = time.perf_counter()
        if call.ring:
            operands = task.inputs[call.gradient is not None :]
            outputs = run_ring(call, inputs, self.geometry, self.moment, lambda at, x: self.count_sent(operands[at], x))
        else:
            if call not in self._sites:
                self._sites[call] = [
                    Site(call.node, call.strategy, self.geometry, d, self.moment) for d in self.devices
                ]
            kernel = call.gradient.kernel if call.gradient else OPS[call.node.op].kernel
            results: list[Any] = [kernel(site, *operands) for site, *operands in zip(self._sites[call], *inputs)]
            outputs = [list(x) for x in zip(*results)] if isinstance(results[0], tuple) else [results]
        self.kernel_time_s += time.perf_counter() - started_s
        if call.node.op == "dispatch" and not call.gradient:
            mask = task.inputs[MASK]
            self._masks[self._route(call.node)], *_ = gather_copies(
                inputs[MASK], mask.tensor, mask.layout, self.geometry
            )
        if self.observe and not task.recomputed:
            for value, pieces in zip(task.outputs, outputs):
                self.observe(value, pieces)
        return outputs


def _itemsize(value: Value) -> float:
    return DTYPE_BYTES[value.dtype] * value.tensor.density
