"""The kinds of source that a model can come from, and how each is told from the others."""

import os
import re
import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from cluster_specs.inputs.errors import InputError, did_you_mean, quoted
from planner.graph.ir import Array, Graph
from planner.models.huggingface.presets import preset_named, presets


class Source(NamedTuple):
    """`loader` is "module:function" under this package, so that its libraries are imported only when it is used.

    It is called with the source, and with those of its `options` that the user gave. A graph whose `origin` has this
    kind of source as its "kind" gets its weights back from `weights`, which is called with that origin.
    """

    matches: Callable[[Any], bool]
    loader: str
    options: tuple[str, ...] = ()
    weights: str | None = None


def _text(test: Callable[[str], object]) -> Callable[[Any], bool]:
    return lambda source: isinstance(source, str) and bool(test(source))


def _ending(suffix: str) -> Callable[[Any], bool]:
    return _text(lambda text: text.lower().endswith(suffix) and not os.path.isdir(text))


def _of_torch(module: str, name: str) -> Callable[[Any], bool]:
    """Test for a PyTorch class without importing it. Whoever holds such an object has imported its module."""
    return lambda source: isinstance(source, getattr(sys.modules.get(module), name, ()))


def _is_weights(text: str) -> bool:
    return text.lower().endswith(_WEIGHT_FILES) and os.path.isfile(text)


def _has_adapter_config(text: str) -> bool:
    name = "adapter_config.json"
    return os.path.isfile(text if os.path.basename(text) == name else os.path.join(text, name)) and bool(text)


def _is_hub_id(text: str) -> bool:
    """Tell whether the text is `owner/name`, and does not look more like a mistyped path."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", text)) and not os.path.isdir(Path(text).parent)


_WEIGHT_FILES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf")

# The first that matches is taken.
SOURCES = {
    "config": Source(lambda source: isinstance(source, Mapping), "huggingface.loading:from_config", ("loss",)),
    "adapter": Source(_text(_has_adapter_config), "finetuning.loading:from_adapter_folder", ("loss",)),
    "folder": Source(
        _text(lambda text: os.path.isdir(text) and (Path(text, "config.json").exists() or not preset_named(text))),
        "huggingface.loading:from_folder",
        ("loss",),
        "huggingface.loading:folder_weights",
    ),
    "onnx": Source(_ending(".onnx"), "onnx.loading:from_onnx", ("example_inputs", "loss"), "onnx.weights:OnnxWeights"),
    "module": Source(_of_torch("torch.nn", "Module"), "pytorch.sources:from_module", ("example_inputs", "loss")),
    "program": Source(_of_torch("torch.export", "ExportedProgram"), "pytorch.sources:from_program", ("loss",)),
    "pt2": Source(_ending(".pt2"), "pytorch.sources:from_archive", ("loss",), "pytorch.sources:archive_weights"),
    "function": Source(_text(re.compile(r".*\.py(:\w*)?").fullmatch), "pytorch.sources:from_function", ("loss",)),
    # Reached through a config whose model type is not in the table of families.
    "transformers": Source(lambda source: False, "", (), "pytorch.pretrained:checkpoint_weights"),
    "preset": Source(_text(preset_named), "huggingface.loading:from_preset", ("loss",)),
    "file": Source(
        _text(lambda text: text.lower().endswith(".json") or (os.path.exists(text) and not _is_weights(text))),
        "huggingface.loading:from_file",
        ("loss",),
    ),
    "hub": Source(_text(_is_hub_id), "huggingface.loading:from_hub", ("loss",)),
}


def load_model(source: Any, example_inputs: Any = None, loss: str | None = None) -> Graph:
    """Load a preset, a Hugging Face config (a file, folder, dict or hub id), an ONNX file or a PyTorch model."""
    given = {
        name: value for name, value in {"example_inputs": example_inputs, "loss": loss}.items() if value is not None
    }
    if isinstance(source, Graph):
        if example_inputs is not None or loss not in (None, source.loss_name):
            raise InputError(f"{source.name} is already loaded, so its inputs and its loss are settled.")
        return source
    if isinstance(source, str | os.PathLike):
        source = os.path.expanduser(os.fspath(source))
    kind = next((kind for kind in SOURCES.values() if kind.matches(source)), None)
    if kind is None:
        raise InputError(_not_a_model(source))
    if unwanted := [name for name in given if name not in kind.options]:
        raise InputError(f"{quoted(source)}: this kind of model takes no {unwanted[0]}. Leave it out.")
    graph: Graph = _function(kind.loader)(source, **given)
    return graph


def saved_weights(origin: Mapping[str, Any]) -> Mapping[str, Array] | None:
    """Return the weights that a plan file points to, which are read when they are first needed."""
    kind = SOURCES.get(str(origin.get("kind")))
    return _function(kind.weights)(origin) if kind and kind.weights else None


def _function(path: str) -> Any:
    module, name = path.split(":")
    return getattr(import_module(f"planner.models.{module}"), name)


def _not_a_model(source: Any) -> str:
    if not isinstance(source, str):
        return f"a model is a preset's name, a path, a config or a PyTorch module, not {type(source).__name__}."
    if _is_weights(source):
        return (
            f"{source}: a file of weights does not say what the model computes. Give its config.json or their folder, "
            "file.py:function, a .pt2 file from torch.export.save, or an .onnx file."
        )
    if os.sep in source:
        return f"{source}: no such file or folder. Check the path."
    return f"{quoted(source)} is neither a preset nor a file.{did_you_mean(source, presets())}"
