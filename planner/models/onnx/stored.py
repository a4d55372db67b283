"""The tensors that an ONNX file stores, and which of them are weights. The format does not say."""

from math import prod
from typing import Any

import numpy as np

from cluster_specs.inputs.errors import InputError, quoted
from cluster_specs.inputs.files import PathLike
from planner.graph.ir import Array
from planner.models.onnx.files import load_external, onnx

# The operands that are weights however they are stored.
_WEIGHT_OPERANDS = {
    "Conv": (1, 2),
    "ConvTranspose": (1, 2),
    "Gemm": (1, 2),
    "BatchNormalization": (1, 2, 3, 4),
    "InstanceNormalization": (1, 2),
    "LayerNormalization": (1, 2),
}
_MASKING = -1e4  # what the mildest attention masks add to a score


def dtype_name(element_type: int) -> str:
    """Return the planner's name for an ONNX element type."""
    name = onnx.TensorProto.DataType.Name(element_type)
    if name in ("UNDEFINED", "STRING") or name.startswith("COMPLEX"):
        raise InputError(f"tensors of type {name} are not supported.")
    return "bool" if name == "BOOL" else "int64" if "INT" in name else "float"


def numpy_of(tensor: onnx.TensorProto) -> Array:
    """Convert a tensor. Floats narrower than float32 are widened, since numpy lacks some of them."""
    try:
        array = onnx.numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError):
        raise InputError(f"the data of {quoted(tensor.name)} is damaged or truncated.") from None
    return array.astype(np.float32) if dtype_name(tensor.data_type) == "float" and array.itemsize < 4 else array


class StoredTensors:
    """Initializers, constants, and the `ConstantOfShape` nodes that stand for weights in a model stripped of them."""

    def __init__(self, model: onnx.ModelProto, path: PathLike) -> None:
        graph, self._path = model.graph, path
        if graph.sparse_initializer:
            raise InputError("sparse initializers are not supported. Store them as dense tensors.")
        self.tensors = {tensor.name: tensor for tensor in graph.initializer}
        self.shapes = {name: tuple(tensor.dims) for name, tensor in self.tensors.items()}
        initializers = set(self.tensors)
        weights = {name for name, shape in self.shapes.items() if prod(shape) > 1}
        for node in graph.node:
            value = next((attribute.t for attribute in node.attribute if attribute.name == "value"), None)
            if node.op_type == "Constant" and value:
                self.tensors[node.output[0]], self.shapes[node.output[0]] = value, tuple(value.dims)
            elif node.op_type == "ConstantOfShape" and node.input[0] in self.shapes and value:
                self.tensors[node.output[0]] = value
                self.shapes[node.output[0]] = tuple(self.read(node.input[0]).tolist())
                if node.input[0] in initializers:
                    weights.add(node.output[0])
            weights.update(name for at, name in enumerate(node.input) if at in _WEIGHT_OPERANDS.get(node.op_type, ()))
        convolved = {node.input[1] for node in graph.node if node.op_type.startswith("Conv") and len(node.input) > 1}
        self.parameters = [
            name
            for name, tensor in self.tensors.items()
            if name in weights and dtype_name(tensor.data_type) == "float"
            if name in convolved or not self._was_computed(name)
        ]

    def read(self, name: str) -> Array:
        tensor: Any = onnx.TensorProto()
        tensor.CopyFrom(self.tensors[name])
        load_external(tensor, self._path)
        array = numpy_of(tensor)
        return array if array.shape == self.shapes[name] else np.broadcast_to(array.reshape(()), self.shapes[name])

    def _was_computed(self, name: str) -> bool:
        """Tell whether an exporter computed this tensor, as it does masks and activations that all samples share."""
        tensor = self.tensors[name]
        if len(tensor.dims) < (3 if tensor.external_data else 2):  # large matrices stay on disk
            return False
        array = self.read(name)
        alike = array.ndim > 2 and len(array) > 1 and (array == array[0]).all()
        return bool(alike or array.min(initial=0) <= _MASKING)
