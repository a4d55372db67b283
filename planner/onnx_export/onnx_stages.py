"""An ONNX model as one forward model for each pipeline stage, with a manifest of what passes between them."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from cluster_specs.inputs.errors import InputError, quoted, warn
from cluster_specs.inputs.files import PathLike, read_json, write_atomic
from planner.models.onnx.evaluation import evaluator_of
from planner.models.onnx.files import load_external, onnx, read_onnx, read_planned_onnx, stored_tensors
from planner.onnx_export.onnx_cuts import Cut, Dataflow, stages_from_contents, stages_from_cuts
from planner.program.decisions import Decisions

MANIFEST = "manifest.json"
_STAGE_FILE = re.compile(r"stage_\d+\.onnx(\.data)?")
_MAX_INLINE_BYTES = 2**30  # protobuf stops at 2 GiB
_TRIAL_SIZE = 2


def split_onnx(path: PathLike, cuts: Sequence[Cut], folder: PathLike) -> dict[str, Any]:
    """Write one stage more than there are cuts, and return the manifest."""
    if isinstance(cuts, str) or not cuts:
        raise InputError("give a list of cuts, with one for each boundary between stages.")
    model = read_onnx(path)
    flow = Dataflow(model.graph)
    return _write_stages(model, path, flow, stages_from_cuts(flow, cuts), Path(folder).expanduser())


def export_onnx(plan: Decisions, folder: PathLike) -> dict[str, Any]:
    """Write a file for each of the plan's chunks of layers, and return the manifest. Stages hold whole weights."""
    graph, origin = plan.graph, plan.graph.origin
    if origin.get("kind") != "onnx":
        raise InputError(
            f"{graph.name} was not planned from an ONNX file. Export it with torch.onnx.export, and plan that file."
        )
    model, path = read_planned_onnx(origin)
    if within := [role for role in ("tp", "cp") if plan.degree(role) > 1]:
        warn(f"ONNX stages hold only the plan's pipeline cuts, not its {' and '.join(within)}.")
    given = {name: alias for alias, name in graph.aliases.items()}
    contents = []
    for chunk in plan.chunks:
        layers = graph.layers[chunk.start : chunk.stop]
        weights = {graph.resolve(tensor, layer) for layer in layers for tensor in layer.block.parameters}
        made = {graph.resolve(tensor, layer) for layer in layers for tensor in layer.block.produced & graph.exported}
        contents.append(({given.get(name, name) for name in weights}, made))
    flow = Dataflow(model.graph)
    return _write_stages(model, path, flow, stages_from_contents(flow, contents), Path(folder).expanduser())


def _write_stages(
    model: onnx.ModelProto, path: PathLike, flow: Dataflow, stage_of: Mapping[int, int], folder: Path
) -> dict[str, Any]:
    """An input enters at the first stage that reads it. From there on, tensors pass only between neighbours."""
    count = max(stage_of.values()) + 1
    spans = {}  # for each tensor: the stage that has it first, and the last that needs it
    for name in (*flow.inputs, *(name for at in flow.live for name in flow.nodes[at].output)):
        uses = [stage_of[at] for at in flow.readers[name]]
        if name in flow.outputs:
            uses.append(count - 1)
        if uses:
            spans[name] = stage_of[flow.producer[name]] if name in flow.producer else min(uses), max(uses)
    crossing = [[name for name, (first, last) in spans.items() if first < at <= last] for at in range(count + 1)]
    first_stage = {name: first for name, (first, _) in spans.items()}
    types = _types(model, path, [name for names in crossing for name in names])
    files = [folder / f"stage_{index:02}.onnx" for index in range(count)]
    if Path(path).expanduser().resolve() in {file.resolve() for file in (*files, *_earlier_files(folder))}:
        raise InputError(f"{path} would be overwritten. Choose another folder.")

    stages, entries = [], []
    for index, file in enumerate(files):
        values = {
            "inputs": [name for name in flow.inputs if first_stage.get(name, 0) == index],
            "receives": crossing[index],
            "sends": crossing[index + 1],
            "outputs": flow.outputs if index == count - 1 else [],
        }
        nodes = [at for at in flow.live if stage_of[at] == index]
        stages.append(_stage(model, flow, nodes, {key: [types[n] for n in names] for key, names in values.items()}))
        for tensor in stored_tensors(stages[-1].graph):
            load_external(tensor, path)
        entries.append(
            {
                "file": file.name,
                "nodes": len(stages[-1].graph.node),
                **{key: [_described(types[name]) for name in names] for key, names in values.items()},
                "weights": [tensor.name for tensor in stages[-1].graph.initializer],
            }
        )
    stale = _earlier_files(folder)
    for stage, file in zip(stages, files):
        stale -= _save(stage, file)
    manifest = {"version": 1, "source": Path(path).name, "stages": entries}
    write_atomic(folder / MANIFEST, json.dumps(manifest, indent=2) + "\n")
    for file in stale:
        file.unlink(missing_ok=True)
    return manifest


def _stage(
    model: onnx.ModelProto, flow: Dataflow, nodes: list[int], values: Mapping[str, list[onnx.ValueInfoProto]]
) -> onnx.ModelProto:
    """Make one stage's model. A weight that several stages read is in each of them."""
    whole, results = model.graph, values["sends"] + values["outputs"]
    read = {name for at in nodes for name in flow.reads[at]} | {value.name for value in results}
    static = flow.ancestors(read - flow.varying)
    read.update(name for at in static for name in flow.reads[at])
    weights = [tensor for tensor in whole.initializer if tensor.name in read]
    # Before IR version 4, every weight must also be listed as an input.
    listed = [value for value in whole.input if value.name in read - flow.varying and model.ir_version < 4]
    graph = onnx.helper.make_graph(
        [flow.nodes[at] for at in sorted({*nodes, *static})],
        whole.name or "stage",
        values["inputs"] + values["receives"] + listed,
        results,
        weights,
        sparse_initializer=[tensor for tensor in whole.sparse_initializer if tensor.values.name in read],
    )
    return onnx.helper.make_model(
        graph,
        ir_version=model.ir_version,
        opset_imports=model.opset_import,
        functions=model.functions,
        producer_name="plan-model",
    )


def _types(model: onnx.ModelProto, path: PathLike, crossing: list[str]) -> dict[str, onnx.ValueInfoProto]:
    """A model's inputs and outputs must state their rank. Where inference cannot tell it, a trial run does."""
    try:
        graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        raise InputError(f"{path}: not a valid ONNX model: {error}") from None
    types = {value.name: value for value in (*graph.value_info, *graph.output, *graph.input)}
    if unknown := [name for name in dict.fromkeys(crossing) if not _is_complete(types.get(name))]:
        for name, array in zip(unknown, _trial_run(model, path, unknown)):
            dtype = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            types[name] = onnx.helper.make_tensor_value_info(name, dtype, [None] * array.ndim)
    return types


def _is_complete(value: onnx.ValueInfoProto | None) -> bool:
    kind = value and value.type.WhichOneof("value")
    return bool(value and kind and (kind != "tensor_type" or value.type.tensor_type.HasField("shape")))


def _trial_run(model: onnx.ModelProto, path: PathLike, names: list[str]) -> list[Any]:
    for tensor in stored_tensors(model.graph):
        load_external(tensor, path)
    fed = Dataflow(model.graph).inputs
    try:
        feeds = {
            value.name: np.zeros(
                [dim.dim_value or _TRIAL_SIZE for dim in value.type.tensor_type.shape.dim],
                onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type),
            )
            for value in model.graph.input
            if value.name in fed
        }
        with np.errstate(all="ignore"):
            return [np.asarray(array) for array in evaluator_of(model).run(names, feeds)]
    except InputError as error:
        raise InputError(f"{path}: to find the type of {quoted(names[0])}, {error}") from None
    except Exception as error:  # each op raises its own kind
        raise InputError(
            f"{path}: the type of {quoted(names[0])}, which would cross a cut, cannot be inferred "
            f"({quoted(str(error))}). Add it to the model's value_info, or cut elsewhere."
        ) from None


def _described(value: onnx.ValueInfoProto) -> dict[str, Any]:
    """Describe a value for the manifest. A size is a number, a name, or null where it is not known."""
    if not value.type.HasField("tensor_type"):
        return {"name": value.name, "dtype": value.type.WhichOneof("value"), "shape": None}
    tensor = value.type.tensor_type
    shape = [dim.dim_value if dim.HasField("dim_value") else dim.dim_param or None for dim in tensor.shape.dim]
    return {"name": value.name, "dtype": onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name, "shape": shape}


def _save(stage: onnx.ModelProto, file: Path) -> set[Path]:
    """Write a stage, and return the files that it takes."""
    weights, written = [tensor for tensor in stage.graph.initializer if len(tensor.dims) > 1], {file}
    if sum(len(tensor.raw_data) for tensor in weights) > _MAX_INLINE_BYTES:
        data, offset, pieces = file.with_name(f"{file.name}.data"), 0, []
        for tensor in (tensor for tensor in weights if tensor.HasField("raw_data")):
            pieces.append(tensor.raw_data)
            onnx.external_data_helper.set_external_data(tensor, data.name, offset, len(pieces[-1]))
            tensor.ClearField("raw_data")
            offset += len(pieces[-1])
        write_atomic(data, b"".join(pieces))
        written.add(data)
    write_atomic(file, stage.SerializeToString())
    return written


def _earlier_files(folder: Path) -> set[Path]:
    """Find the stages that an earlier split left in the folder, by its manifest."""
    with suppress(InputError, KeyError, TypeError):
        names = [f"{stage['file']}{end}" for stage in read_json(folder / MANIFEST)["stages"] for end in ("", ".data")]
        return {folder / name for name in names if _STAGE_FILE.fullmatch(name)}
    return set()
