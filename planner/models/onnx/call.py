"""One node of an ONNX graph, as a translator sees it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from planner.graph.ir import Array
from planner.models.capture import Capture, Value
from planner.models.capture.no_rule import NoRuleError
from planner.models.onnx.files import onnx, op_name
from planner.models.onnx.stored import StoredTensors

Operand = Value | Array | None
"""An array is known at import, as shapes are. None is an optional input that is left out."""


class Source(NamedTuple):
    """A model as it is traced, with a size for each named dimension."""

    model: onnx.ModelProto
    stored: StoredTensors
    symbols: Mapping[str, int]


class Call:
    """`read` is all that the node reads, by name. The `op_type` of an op outside the standard has its domain."""

    def __init__(
        self, node: onnx.NodeProto, read: dict[str, Operand], opset: int, source: Source, capture: Capture
    ) -> None:
        self.node, self.read, self.opset, self.source, self.capture = node, read, opset, source, capture
        self.op_type = op_name(node)
        self.operands = [read.get(name) for name in node.input]
        self._attributes = {attribute.name: attribute for attribute in node.attribute}

    def has(self, at: int) -> bool:
        return at < len(self.operands) and self.operands[at] is not None

    def __getitem__(self, at: int) -> Value:
        operand = self.operands[at]
        if operand is None:
            raise IndexError(f"input {at} is missing")
        return operand if isinstance(operand, Value) else self.capture.constant(operand)

    @property
    def values(self) -> list[Value]:
        return [self[at] for at in range(len(self.operands)) if self.has(at)]

    def known(self, at: int) -> Array | None:
        """Return the operand's elements, if they do not depend on the model's inputs."""
        operand = self.operands[at]
        if isinstance(operand, Value):
            return self.source.stored.read(operand.name) if operand.kind == "parameter" else None
        return operand

    def setting(self, name: str, default: Any = None, at: int | None = None) -> Any:
        """Read an attribute. Later opsets turned many of these into the input at position `at`."""
        if at is not None and self.has(at):
            if (array := self.known(at)) is None:
                raise NoRuleError
            return array.tolist()
        if name not in self._attributes:
            return default
        value = onnx.helper.get_attribute_value(self._attributes[name])
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def op(self, op: str, *inputs: Value | float | Array, **attrs: Any) -> Value:
        values = [x if isinstance(x, Value) else self.capture.constant(np.asarray(x)) for x in inputs]
        return self.capture.op(op, *values, **attrs)

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        return x if tuple(shape) == x.shape else self.op("reshape", x, shape=list(shape))

    def expand(self, x: Value, shape: Sequence[int]) -> Value:
        return x if tuple(shape) == x.shape else self.op("expand", x, shape=list(shape))

    def per_channel(self, vector: Value, like: Value) -> Value:
        return self.reshape(vector, [*vector.shape, *[1] * (len(like.shape) - 2)])
