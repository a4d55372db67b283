"""From a config, wherever it is kept, to a graph."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from cluster_specs.inputs.errors import InputError, warn
from cluster_specs.inputs.files import read_json
from planner.graph.ir import Graph
from planner.models.decoder import Decoder, build_decoder
from planner.models.fingerprints import fingerprint
from planner.models.huggingface.checkpoint import Checkpoint, weight_files
from planner.models.huggingface.families import ALIASES, FAMILIES
from planner.models.huggingface.presets import PUBLISHERS, preset_named, preset_of_hub_model, presets
from planner.models.huggingface.reading import read_decoder
from planner.models.pytorch.pretrained import UNREAD_QUANTIZATION, from_transformers, with_checkpoint

_LANGUAGE_MODELS = ("ForCausalLM", "LMHeadModel")
_LEFT_OUT = {
    "num_nextn_predict_layers": "the layers that predict further tokens are planned only with --mtp-layers",
    "quantization_config": UNREAD_QUANTIZATION,
}
_in_use: WeakValueDictionary[tuple[str, Decoder, str | None, str], Graph] = WeakValueDictionary()


def from_preset(text: str, loss: str | None = None) -> Graph:
    name = preset_named(text) or text
    return from_config(presets()[name], loss, name, name)


def from_file(path: str, loss: str | None = None) -> Graph:
    file = Path(path).absolute()
    return from_config(read_json(path), loss, file.parent.name if file.name == "config.json" else file.stem, path)


def from_folder(path: str, loss: str | None = None) -> Graph:
    graph, folder = from_file(str(Path(path, "config.json")), loss), Path(path).resolve()
    files = weight_files(folder)
    return _with_weights(graph, str(folder), fingerprint(files)) if files else graph


def _with_weights(graph: Graph, folder: str, digest: str) -> Graph:
    if graph.origin.get("kind") == "transformers":
        return with_checkpoint(graph, folder, digest)
    origin = {**graph.origin, "kind": "folder", "path": folder, "hash": digest}
    return replace(graph, weights=folder_weights(origin), origin=origin)


def folder_weights(origin: Mapping[str, Any]) -> Checkpoint:
    return Checkpoint(Path(str(origin.get("path"))), str(origin.get("hash")))


def from_hub(repository: str, loss: str | None = None) -> Graph:
    """Fetch only config.json, and not even that for a publisher's own model that is a preset."""
    owner, _, model = repository.partition("/")
    preset = preset_of_hub_model(model)
    if preset and owner.lower() in PUBLISHERS:
        return from_config(presets()[preset], loss, repository, repository)
    try:
        config = _download_config(repository)
    except InputError:
        if not preset:
            raise
        warn(f"{repository}: the hub gave no config.json, so the preset {preset} is planned in its place.")
        config = presets()[preset]
    return from_config(config, loss, repository, repository)


def _download_config(repository: str) -> Mapping[str, Any]:
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise InputError(f"{repository}: no such file. If it is a hub id: pip install huggingface_hub") from None
    try:
        path = hf_hub_download(repository, "config.json")
    except Exception as error:  # the client's errors share no base class
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{repository}: no such file, and the Hugging Face hub gave no config.json for it ({cause}). "
            "Check the name, log in if the model is gated, or give the config's path."
        ) from None
    return read_json(path)


def from_config(config: Mapping[str, Any], loss: str | None = None, name: str = "", source: str = "config") -> Graph:
    if not isinstance(config.get("model_type"), str):
        raise InputError(f"{source}: model_type is missing. Is this a Hugging Face config.json?")
    name = name or config["model_type"].strip().lower()
    config = _with_known_type(config)
    text = _text_config(config)
    if text is None:
        return from_transformers(config, loss, name, source)
    spec = read_decoder(text, source)
    origin = {"config": dict(text)}
    if text is not config and isinstance(config.get("vision_config"), Mapping):
        origin["whole_config"] = {key: value for key, value in config.items() if key != "text_config"}
    elif text is not config:
        warn(f"{source}: only the text model is planned, as its text_config describes it.")
    for key, what in _LEFT_OUT.items():
        if config.get(key):
            warn(f"{source}: {key}: {what}.")
    return _with_config(name, spec, loss, json.dumps(origin, default=str, skipkeys=True))


def _with_config(name: str, spec: Decoder, loss: str | None, origin: str) -> Graph:
    """Build the graph with its config, which exports need. Equal configs share a graph while it is in use."""
    if (graph := _in_use.get(key := (name, spec, loss, origin))) is None:
        plain = build_decoder(name, spec, loss)
        graph = _in_use[key] = replace(plain, origin={**plain.origin, **json.loads(origin)})
    return graph


def _with_known_type(config: Mapping[str, Any]) -> Mapping[str, Any]:
    kind = str(config["model_type"]).strip().lower()
    return {**config, "model_type": ALIASES.get(kind, kind)}


def _text_config(config: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """Return the config of the language model, if that is of one of the families."""
    kind, classes = config["model_type"], config.get("architectures")
    if isinstance(nested := config.get("text_config"), Mapping):
        inherited = {key: config[key] for key in ("tie_word_embeddings",) if key in config}
        text = _with_known_type({"model_type": f"{kind}_text", **inherited, **nested})
        # The whole model ties if its own config says so. The text config of Qwen3-VL's MoE ties by default, in vain.
        if kind == "qwen3_vl_moe" or config.get("tie_word_embeddings") is True:
            text = {**text, "tie_word_embeddings": config.get("tie_word_embeddings", False)}
    elif f"{kind}_text" in FAMILIES and "vision_config" in config and "hidden_size" in config:
        text = {key: value for key, value in config.items() if key != "vision_config"} | {"model_type": f"{kind}_text"}
    elif isinstance(classes, list) and classes and not str(classes[0]).endswith(_LANGUAGE_MODELS):
        return None
    else:
        text = config
    family = FAMILIES.get(text["model_type"])
    return text if family and family.builds(text) else None
