"""Computing at import whatever does not depend on the inputs' values: shape arithmetic, positions and masks."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from cluster_specs.inputs.errors import InputError, quoted
from planner.models.capture import Value
from planner.models.onnx.call import Call, Operand
from planner.models.onnx.evaluation import evaluator_of
from planner.models.onnx.files import onnx
from planner.models.onnx.stored import numpy_of

MAX_ELEMENTS = 2**31
_RANDOM = ("Random", "Bernoulli", "Multinomial")
_NUMPY_TYPES = {"float": "float32", "int64": "int64", "bool": "bool"}


def folded(call: Call) -> Sequence[Operand] | None:
    """Compute the node's results, if they do not depend on the model's inputs."""
    known: dict[str, Any] = {name: operand for name, operand in call.read.items() if operand is not None}
    if call.op_type in ("Shape", "Size"):
        shape = np.array(known[call.node.input[0]].shape, "int64")
        return [
            shape[call.setting("start") : call.setting("end")] if call.op_type == "Shape" else np.array(shape.prod())
        ]
    if call.op_type == "CastLike" and isinstance(like := call.operands[1], Value):
        known[call.node.input[1]] = np.zeros((), _NUMPY_TYPES[like.dtype])
    if call.op_type.startswith(_RANDOM) or any(isinstance(operand, Value) for operand in known.values()):
        return None
    if call.op_type == "Expand":
        return [_broadcast(known[call.node.input[0]], call.setting("shape", at=1))]
    if call.op_type == "ConstantOfShape":
        value = call.setting("value")
        return [_broadcast(numpy_of(value).reshape(()) if value else np.float32(0), call.setting("shape", at=0))]
    return _evaluated(call, known) if onnx.defs.has(call.op_type) else None


def _broadcast(array: Any, shape: Sequence[int]) -> Any:
    """Broadcast a constant within a limit. It takes no memory itself, but what is computed from it may."""
    if prod(shape) > MAX_ELEMENTS:
        raise InputError(f"a constant of shape {list(shape)} is above the limit of {MAX_ELEMENTS:,} elements.")
    return np.broadcast_to(array, np.broadcast_shapes(array.shape, shape))


def _evaluated(call: Call, known: dict[str, Any]) -> list[Operand]:
    inputs, outputs = ([onnx.ValueInfoProto(name=n) for n in names if n] for names in (known, call.node.output))
    graph = onnx.helper.make_graph([call.node], "node", inputs, outputs)
    try:
        evaluator = evaluator_of(graph, call.opset)
        with np.errstate(all="ignore"):
            arrays = iter(evaluator.run(None, known))
    except (RuntimeError, AssertionError, MemoryError) as error:
        raise InputError(f"it cannot be computed: {quoted(str(error))}") from None
    return [np.asarray(next(arrays)) if name else None for name in call.node.output]
