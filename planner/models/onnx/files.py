"""Reading an ONNX file, and the external data beside it."""

import os
from collections.abc import Iterator, Mapping
from math import prod
from pathlib import Path
from typing import Any, TypeVar

from cluster_specs.inputs.errors import InputError, quoted
from cluster_specs.inputs.files import PathLike
from planner.models.fingerprints import check_unchanged

try:
    import onnx as onnx  # the other modules take it from here, and with it this message
except ImportError:
    raise InputError("ONNX files need the onnx package: pip install 'plan-model[onnx]'") from None

from google.protobuf.message import DecodeError, Message  # type: ignore[import-untyped]
from onnx import GraphProto, ModelProto, NodeProto, TensorProto
from onnx.external_data_helper import load_external_data_for_tensor, uses_external_data

OLDEST_OPSET = 9
_SMALL_ELEMENTS = 1024

_Message = TypeVar("_Message")


def read_onnx(path: PathLike) -> ModelProto:
    """Read a model, but not yet the large tensors that are stored outside its file."""
    try:
        model = onnx.load_model(Path(path).expanduser(), format="protobuf", load_external_data=False)
    except FileNotFoundError:
        raise InputError(f"{path}: no such file. Check the path.") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from None
    except DecodeError:
        model = ModelProto()
    if not (model.graph.node and model.graph.output and model.opset_import):
        raise InputError(f"{path}: truncated, or not an ONNX model. Export or download it again.")
    _check_order(model.graph, path)
    large = [tensor for tensor in model.graph.initializer if prod(tensor.dims) > _SMALL_ELEMENTS]
    left_on_disk = set(map(id, large))  # not by name, which a tensor in a branch may share
    for tensor in stored_tensors(model):
        if uses_external_data(tensor):
            external_file(tensor, path)
            if id(tensor) not in left_on_disk:
                load_external(tensor, path)
    return model


def read_planned_onnx(origin: Mapping[str, Any]) -> tuple[ModelProto, Path]:
    """Return the model that a plan points to, and its path, if it is still what the plan was made from."""
    path = Path(str(origin.get("path")))
    if not os.path.isfile(path):  # a pipe or a device may never end
        raise InputError(f"{path}: no such file. Put the model back, or plan again.")
    model = read_onnx(path)
    check_unchanged(path, files_of(model, path), str(origin.get("hash")))
    return model, path


def opset_of(model: ModelProto | onnx.FunctionProto) -> int:
    return max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=0)


def files_of(model: ModelProto, path: PathLike) -> list[Path]:
    external = {external_file(tensor, path) for tensor in stored_tensors(model.graph) if uses_external_data(tensor)}
    return [Path(path), *sorted(external)]


def external_file(tensor: TensorProto, path: PathLike) -> Path:
    folder = Path(path).expanduser().absolute().parent
    location = next((entry.value for entry in tensor.external_data if entry.key == "location"), "")
    if "\0" in location or not (folder / location).resolve().is_relative_to(folder.resolve()):
        raise InputError(
            f"{path}: the data of {quoted(tensor.name)} is at {quoted(location)}, outside the model's folder. "
            "Copy it into the folder; a link is not followed out of it."
        )
    return folder / location


def load_external(tensor: TensorProto, path: PathLike) -> None:
    """Bring a tensor's data into it, if that is kept in another file."""
    if uses_external_data(tensor):
        file = external_file(tensor, path)
        try:
            load_external_data_for_tensor(tensor, str(Path(path).expanduser().absolute().parent))
        except (OSError, ValueError, onnx.checker.ValidationError) as error:
            raise InputError(f"{file}: the data of {quoted(tensor.name)} is missing or truncated ({error}).") from None
        tensor.data_location = TensorProto.DEFAULT
        del tensor.external_data[:]


def stored_tensors(proto: ModelProto | GraphProto) -> Iterator[TensorProto]:
    return messages_in(proto, TensorProto)


def messages_in(proto: Any, kind: type[_Message]) -> Iterator[_Message]:
    """Yield the messages of a kind at any depth, also in branches, functions, defaults and sparse tensors."""
    if isinstance(proto, kind):
        yield proto
    if isinstance(proto, TensorProto | onnx.ValueInfoProto):  # they hold no nodes or tensors
        return
    for field, value in proto.ListFields():
        if field.message_type:
            for inner in [value] if isinstance(value, Message) else value:
                yield from messages_in(inner, kind)


def op_name(node: NodeProto) -> str:
    """Return the op's name, with its domain unless that is the standard's."""
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def weight_names(graph: GraphProto) -> set[str]:
    return {tensor.name for tensor in graph.initializer} | {tensor.values.name for tensor in graph.sparse_initializer}


def reads(node: NodeProto) -> list[str]:
    """List a node's inputs, and what the branches or the body of a control-flow node take from around it."""
    names = [name for name in node.input if name]
    for inner in _subgraphs(node):
        own = {*weight_names(inner), *(v.name for v in inner.input), *(name for n in inner.node for name in n.output)}
        used = [*(name for n in inner.node for name in reads(n)), *(value.name for value in inner.output)]
        names += [name for name in used if name not in own]
    return list(dict.fromkeys(names))


def _subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        yield from (attribute.g,) if attribute.HasField("g") else attribute.graphs


def _check_order(graph: GraphProto, path: PathLike) -> None:
    known = weight_names(graph) | {value.name for value in graph.input}
    for node in graph.node:
        if unknown := [name for name in reads(node) if name not in known]:
            raise InputError(
                f"{path}: the {node.op_type} node {quoted(node.name)} reads {quoted(unknown[0])}, which no earlier "
                "node makes. The file is damaged, or its nodes are not in order."
            )
        known.update(node.output)
    if unknown := [value.name for value in graph.output if value.name not in known]:
        raise InputError(f"{path}: no node makes the output {quoted(unknown[0])}. The file is damaged.")
