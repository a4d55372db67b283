"""What becomes of a node that has no translator: the function that defines it, or else an op without a rule."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from math import prod
from typing import Any

from cluster_specs.inputs.errors import InputError, quoted
from planner.models.capture import Value
from planner.models.onnx.call import Call, Operand
from planner.models.onnx.files import onnx
from planner.models.onnx.stored import dtype_name

_ELEMENT_TYPES = {"float": onnx.TensorProto.FLOAT, "int64": onnx.TensorProto.INT64, "bool": onnx.TensorProto.BOOL}
# ONNX gives these as functions only in later opsets, but they meant the same before.
_DEFINED_LATE = {"Elu", "Selu", "LeakyRelu", "PRelu", "HardSigmoid", "Softplus", "Softsign", "ThresholdedRelu"}
_DEFINED_LATE |= {"Shrink", "DepthToSpace", "SpaceToDepth"}
_BY_SAMPLE = {"ConvTranspose", "Resize", "Upsample", "MaxPool", "AveragePool", "LpPool", "Floor", "Ceil", "Round"}
_SETTING_ELEMENTS = 64  # an operand this small may decide a shape


def function_of(call: Call) -> onnx.FunctionProto | None:
    """Find the op's definition by other ops, in the model or the standard, and fill in the node's attributes."""
    node = call.node
    for function in call.source.model.functions:
        if (function.domain, function.name) == (node.domain, node.op_type):
            return _filled(function, [*function.attribute_proto, *node.attribute])
    opset = onnx.defs.onnx_opset_version() if call.op_type in _DEFINED_LATE else call.opset
    if not onnx.defs.has(call.op_type, opset):
        return None
    schema: Any = onnx.defs.get_schema(call.op_type, opset)
    attributes = [*(attribute.default_value for attribute in schema.attributes.values()), *node.attribute]
    if schema.has_function:
        return _filled(schema.function_body, attributes)
    if not schema.has_context_dependent_function:
        return None
    types = [_type_of(call[at] if call.has(at) else None).SerializeToString() for at in range(len(node.input))]
    body = schema.get_context_dependent_function(node.SerializeToString(), types)
    return _filled(onnx.FunctionProto.FromString(body), attributes) if body else None


def _filled(function: onnx.FunctionProto, attributes: Sequence[onnx.AttributeProto]) -> onnx.FunctionProto:
    given, filled = {attribute.name: attribute for attribute in attributes}, onnx.FunctionProto()
    filled.CopyFrom(function)
    for node, original in zip(filled.node, function.node):
        del node.attribute[:]
        for attribute in original.attribute:
            if value := given.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute:
                node.attribute.append(value)
                node.attribute[-1].name = attribute.name
    return filled


def without_rule(call: Call, count: int) -> Sequence[Value]:
    """Record an op that has no rule. Its results are as ONNX infers them, or else as the file declares them."""
    graph, inferred = call.source.model.graph, _inferred_types(call)
    results: list[tuple[list[int], str]] = []
    for name in call.node.output[:count]:
        declared = [value.type for value in (*graph.value_info, *graph.output) if value.name == name]
        found = [known for kind in (inferred.get(name), *declared) if kind and (known := _concrete(call, kind))]
        if name and not found:
            raise InputError(
                f"it has no rule, and the shape of {quoted(name)} is not declared or depends on the data. "
                "Declare it in the model's value_info, or export the model without this op."
            )
        results.append(found[0] if name else ([], "float"))
    operands = [operand for operand in call.read.values() if operand is not None and 0 not in operand.shape]
    inputs = [x if isinstance(x, Value) else call.capture.constant(x) for x in operands]
    batch = call.capture.inputs[0].shape[0]
    batched = [at for at, x in enumerate(inputs) if x.kind in ("input", "activation") and x.shape[:1] == (batch,)]
    # In a model that takes one sample at a time, no op can mix samples.
    by_sample = (batch == 1 or call.op_type in _BY_SAMPLE) and all(shape[:1] == [batch] for shape, _ in results)
    traits = {"rowwise": batched if by_sample else [], "batched": batched, "flops": _flops(call)}
    return call.capture.opaque(call.op_type, inputs, results, (), **traits)


def _flops(call: Call) -> int:
    return 2 * prod(call[0].shape) * prod(call[1].shape[1:]) if call.op_type == "ConvTranspose" else 0


def _concrete(call: Call, kind: onnx.TypeProto) -> tuple[list[int], str] | None:
    shape = [dim.dim_value or call.source.symbols.get(dim.dim_param, 0) for dim in kind.tensor_type.shape.dim]
    return (
        (shape, dtype_name(kind.tensor_type.elem_type)) if kind.tensor_type.HasField("shape") and all(shape) else None
    )


def _inferred_types(call: Call) -> Mapping[str, onnx.TypeProto]:
    node = call.node
    small = [at for at, x in enumerate(call.operands) if x is not None and prod(x.shape) <= _SETTING_ELEMENTS]
    known = {node.input[at]: array for at in small if (array := call.known(at)) is not None}
    with suppress(onnx.defs.SchemaError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return onnx.shape_inference.infer_node_outputs(
            onnx.defs.get_schema(node.op_type, call.opset, node.domain),
            node,
            {name: _type_of(operand) for name, operand in call.read.items()} | {"": onnx.TypeProto()},
            {name: onnx.numpy_helper.from_array(array) for name, array in known.items()},
            opset_imports=list(call.source.model.opset_import),
        )
    return {}


def _type_of(operand: Operand) -> onnx.TypeProto:
    if operand is None:
        return onnx.TypeProto()
    if isinstance(operand, Value):
        return onnx.helper.make_tensor_type_proto(_ELEMENT_TYPES[operand.dtype], operand.shape)
    return onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(operand.dtype), operand.shape)
