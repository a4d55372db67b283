"""From a capture to a graph."""

from collections.abc import Mapping, Sequence

from planner.graph.builder import GraphBuilder
from planner.graph.ir import Array, Graph
from planner.graph.tracer import Ref
from planner.models.capture.flat import Capture, Value


def to_graph(
    capture: Capture,
    outputs: Sequence[Value],
    name: str,
    loss: str = "mse",
    weights: Mapping[str, Array] | None = None,
    aliases: Mapping[str, str] | None = None,
    fold: bool = True,
) -> Graph:
    """The loss is taken on the first output."""
    b = GraphBuilder(name)
    refs: dict[Value, Ref] = {value: b.input(value.name, value.shape, value.dtype) for value in capture.inputs}
    for step in capture.needed(outputs):
        for value in step.inputs:
            if value not in refs:
                refs[value] = (
                    b.constant(value.array) if value.static else b.parameter(value.name, value.shape, **value.traits)
                )
        inputs, names = [refs[value] for value in step.inputs], [value.name for value in step.outputs]
        if step.op == "batch_norm":
            refs[step.outputs[0]] = b.batch_norm(*inputs, name=names[0], **step.attrs)
        else:
            refs.update(zip(step.outputs, b._record(step.op, inputs, names, dict(step.attrs))))
    return b.build([refs[value] for value in outputs], loss, weights, aliases)
