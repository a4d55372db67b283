"""Going through an ONNX graph: each node is computed at once, translated, expanded, or else kept without a rule."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

import numpy as np

from cluster_specs.inputs.errors import InputError, quoted
from planner.models.capture import Capture, Value
from planner.models.capture.no_rule import NoRuleError
from planner.models.onnx.call import Call, Operand, Source
from planner.models.onnx.fallbacks import function_of, without_rule
from planner.models.onnx.files import onnx, opset_of, reads
from planner.models.onnx.folding import folded
from planner.models.onnx.stored import numpy_of
from planner.models.onnx.translators import TRANSLATORS

_MAX_NESTING = 32

Scope = dict[str, Operand]


def walk(source: Source, capture: Capture, inputs: Mapping[str, Value]) -> list[Value]:
    """Record the model's ops, and return its outputs."""
    graph, stored = source.model.graph, source.stored
    scope: Scope = {name: capture.parameter(name, stored.shapes[name]) for name in stored.parameters}
    scope |= {name: stored.read(name) for name in stored.tensors if name not in scope} | dict(inputs)
    nodes = [node for node in graph.node if not scope.keys() >= set(node.output)]
    outputs = _Walk(source, capture).run(nodes, scope, [value.name for value in graph.output], opset_of(source.model))
    return [x if isinstance(x, Value) else capture.constant(x) for x in outputs]


class _Walk:
    def __init__(self, source: Source, capture: Capture) -> None:
        self._source, self._capture = source, capture

    def run(
        self, nodes: Sequence[onnx.NodeProto], scope: Scope, results: Sequence[str], opset: int, depth: int = 0
    ) -> list[Operand]:
        """Record the nodes that the results need. Values of the main graph keep their names from the file."""
        if depth > _MAX_NESTING:
            raise InputError("its functions call themselves")
        for node, count in _needed(nodes, results):
            if not depth:
                self._capture.scope = node.output[0]
            first_step = len(self._capture.steps)
            try:
                call = Call(node, {name: scope.get(name) for name in reads(node)}, opset, self._source, self._capture)
                made = self._results(call, count, depth)
            except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
                if depth:
                    raise
                raise InputError(f"the {node.op_type} node {quoted(node.name or node.output[0])}: {error}") from None
            new = {value for step in self._capture.steps[first_step:] for value in step.outputs}
            for name, operand in zip(node.output, made):
                scope[name] = operand
                if name and not depth and isinstance(operand, Value) and operand in new:
                    operand.name = name
        return [scope[name] if name else None for name in results]

    def _results(self, call: Call, count: int, depth: int) -> Sequence[Operand]:
        """Return at least the first `count` of the node's outputs."""
        if (arrays := folded(call)) is not None:
            return arrays
        if translator := TRANSLATORS.get(call.op_type):
            with suppress(NoRuleError):
                made = translator(call)
                if len(results := [made] if isinstance(made, Value) else made) >= count:
                    return results
        if call.op_type == "If" and isinstance(condition := call.operands[0], np.ndarray):
            branch = call.setting("then_branch" if condition.item() else "else_branch")
            scope = call.read | {tensor.name: numpy_of(tensor) for tensor in branch.initializer}
            return self.run(branch.node, scope, [value.name for value in branch.output], call.opset, depth + 1)
        if function := function_of(call):
            scope = dict(zip(function.input, call.operands))
            names = [name if given else "" for name, given in zip(function.output[:count], call.node.output)]
            return self.run(function.node, scope, names, opset_of(function) or call.opset, depth + 1)
        return without_rule(call, count)


def _needed(nodes: Sequence[onnx.NodeProto], results: Iterable[str]) -> list[tuple[onnx.NodeProto, int]]:
    """List the nodes that the results depend on, each with the number of its outputs up to the last that is read."""
    wanted, needed = set(results), []
    for node in reversed(nodes):
        if used := [at for at, name in enumerate(node.output) if name and name in wanted]:
            wanted.update(reads(node))
            needed.append((node, used[-1] + 1))
    return needed[::-1]
