"""From a sharded block to its forward and backward tasks."""

from collections import defaultdict
from dataclasses import replace

from planner.graph.caching import cached_on_owner
from planner.graph.ir import FLOAT, Block, Node, Tensor
from planner.ops import OPS
from planner.ops.analysis import gradients_of, needs_gradient
from planner.program.tasks import BlockProgram, Call, Flow, Kind, Phase, Role, Task, Value
from planner.sharding.sharding import Sharding
from spmd_rules.layout import Layout
from spmd_rules.resharding import reshard_path

_KINDS = {"parameter": Kind.PARAMETER, "label": Kind.LABEL}


@cached_on_owner
def differentiate(block: Block, sharding: Sharding, float_dtype: str) -> BlockProgram:
    """So far the parameters are simply there, and their gradients go nowhere: the passes see to both."""
    return _Lowering(block, sharding, float_dtype).program()


def differentiate_joined(first: Block, second: Block, sharding: Sharding, float_dtype: str) -> BlockProgram:
    """Take two blocks as one. What the first hands to the second must have no other reader."""
    joined = replace(first, nodes=first.nodes + second.nodes)
    return _Lowering(joined, sharding, float_dtype).program(inner=first.produced.intersection(second.reads))


def held_value(tensor: Tensor, sharding: Sharding, float_dtype: str, gradient: bool = False) -> Value:
    """A tensor that crosses a block's border, or its gradient, as it lies there."""
    placement = sharding.placements[sharding.graph.anchor[tensor]]
    kind = Kind.GRADIENT if gradient else _KINDS.get(tensor.kind, Kind.VALUE)
    return Value(
        tensor,
        kind,
        placement.gradient if gradient else placement.value,
        float_dtype if tensor.dtype == FLOAT else tensor.dtype,
    )


class _Lowering:
    def __init__(self, block: Block, sharding: Sharding, float_dtype: str) -> None:
        self.block, self.sharding, self.float_dtype = block, sharding, float_dtype
        self.needed = needs_gradient(sharding.graph)
        self.tasks: list[Task] = []
        self.role = Role.LOSS if block.role == "loss" else Role.FORWARD
        self.home: dict[Tensor, Value] = {}
        self.versions: dict[tuple[Tensor, Layout], Value] = {}
        self.contributions: dict[Tensor, dict[Layout, Value]] = defaultdict(dict)

    def program(self, inner: frozenset[Tensor] = frozenset()) -> BlockProgram:
        graph, mesh, block = self.sharding.graph, self.sharding.mesh, self.block
        sources = [self._held(tensor) for tensor in block.reads]
        self.home = {value.tensor: value for value in sources}
        self.tasks += [
            Task("load", self.role, (), (v,)) for v in sources if v.tensor.kind not in ("activation", "parameter")
        ]
        calls = [self._forward(node) for node in block.nodes]
        inputs = tuple(value for value in sources if value.tensor.kind == "activation")
        outputs = tuple(
            self.home[t] for node in block.nodes for t in node.outputs if t in graph.exported and t not in inner
        )
        forward, self.tasks = tuple(self.tasks), []

        gradients = {v: self._held(v.tensor, gradient=True) for v in outputs if v.tensor in self.needed}
        for value, gradient in list(gradients.items()):
            if value.tensor is graph.loss:
                seed = gradients.pop(value).like(value.layout.reduced())
                self.tasks.append(Task("seed", Role.LOSS, (), (gradient := seed,)))
            self._contribute(gradient)
        self.role = Role.BACKWARD
        for node, task in zip(reversed(block.nodes), reversed(calls)):
            self._backward(node, task)
        for tensor in block.parameters:
            # A weight that is trained in another block, and read without a gradient here, must be held alike in both.
            if tensor in self.needed and not self.contributions[tensor]:
                self._contribute_zeros(tensor, self._held(tensor, gradient=True).layout)
        totals = {value: self._total(value.tensor) for value in sources if self.contributions[value.tensor]}
        gradients |= {value: totals[value] for value in inputs if value in totals}

        flows = tuple(_plain_flow(v, totals.get(v)) for v in sources if v.kind is Kind.PARAMETER)
        phases = {Phase.FORWARD: forward, Phase.BACKWARD: tuple(self.tasks)}
        return BlockProgram(block.name, mesh, phases, inputs, outputs, gradients, flows, is_layer=block.role == "layer")

    def _held(self, tensor: Tensor, gradient: bool = False) -> Value:
        return held_value(tensor, self.sharding, self.float_dtype, gradient)

    def _new(self, tensor: Tensor, kind: Kind, layout: Layout) -> Value:
        return Value(tensor, kind, layout, self.float_dtype if tensor.dtype == FLOAT else tensor.dtype)

    def _resharded(self, value: Value, layout: Layout) -> Value:
        """A value's versions are kept, so that several readers share one reshard."""
        for step in reshard_path(value.layout, layout, self.sharding.mesh):
            result = self.versions.get((value.tensor, step.target)) if value.kind is not Kind.GRADIENT else None
            if result is None:
                result = value.like(step.target)
                self.tasks.append(Task("reshard", self.role, (value,), (result,), step=step))
                if value.kind is not Kind.GRADIENT:
                    self.versions[value.tensor, step.target] = result
            value = result
        return value

    def _forward(self, node: Node) -> Task:
        layouts = self.sharding.layouts(node)
        inputs = tuple([self._resharded(self.home[t], layout) for t, layout in zip(node.inputs, layouts.inputs)])
        outputs = tuple([self._new(t, Kind.VALUE, layout) for t, layout in zip(node.outputs, layouts.outputs)])
        task = Task(
            "op", self.role, inputs, outputs, Call(node, self.sharding.strategies[node], self.sharding.ring(node))
        )
        self.tasks.append(task)
        for value in outputs:
            placement = self.sharding.placement(value.tensor)
            # The loss is only reported, so its pieces need no collective.
            stays = placement is None or value.tensor is self.sharding.graph.loss
            self.home[value.tensor] = value if stays or not placement else self._resharded(value, placement.value)
        return task

    def _contribute_zeros(self, tensor: Tensor, layout: Layout) -> None:
        self.contributions[tensor][layout] = zeros = self._new(tensor, Kind.GRADIENT, layout)
        self.tasks.append(Task("zeros", self.role, (), (zeros,)))

    def _backward(self, node: Node, forward: Task) -> None:
        op, layouts = OPS[node.op], self.sharding.layouts(node)
        gradients = [g for g in gradients_of(node) if any(node.inputs[at] in self.needed for at in g.of)]
        if not gradients or not any(self.contributions[tensor] for tensor in op.results(node)):
            return
        incoming = []
        for tensor, layout in zip(op.results(node), layouts.output_gradients):
            if not self.contributions[tensor]:
                self._contribute_zeros(tensor, layout)
            incoming.append(self._total(tensor, layout))
        for gradient in gradients:
            saved = [forward.inputs[at] for at in gradient.reads_inputs]
            saved += [
                self._resharded(forward.outputs[at], layouts.outputs[at].reduced()) for at in gradient.reads_outputs
            ]
            results = tuple(
                [self._new(node.inputs[at], Kind.GRADIENT, layouts.input_gradients[at]) for at in gradient.of]
            )
            call = forward.call and forward.call._replace(gradient=gradient)
            self.tasks.append(Task("gradient", self.role, (*incoming, *saved), results, call))
            for result in results:
                if result.tensor in self.needed:
                    self._contribute(result)

    def _contribute(self, gradient: Value) -> None:
        """Gradients that lie alike are added at once, so that they are reduced together."""
        pending = self.contributions[gradient.tensor]
        if earlier := pending.get(gradient.layout):
            self.tasks.append(Task("add", self.role, (earlier, gradient), (gradient := gradient.like(),)))
        pending[gradient.layout] = gradient

    def _total(self, tensor: Tensor, layout: Layout | None = None) -> Value:
        """A tensor's whole gradient, in `layout` or else as its placement has it."""
        pending, placement = self.contributions.pop(tensor), self.sharding.placement(tensor)
        if placement is None or list(pending) == [layout]:
            (total,) = pending.values()
        else:
            for gradient in pending.values():
                self._contribute(self._resharded(gradient, placement.gradient))
            (total,) = self.contributions.pop(tensor).values()
        return self._resharded(total, layout) if layout else total


def _plain_flow(used: Value, produced: Value | None) -> Flow:
    accumulator = produced.like(used.layout, slot="accumulator") if produced else None
    return Flow(used, produced, used.like(slot="stored"), accumulator, used.dtype)
