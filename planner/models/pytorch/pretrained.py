"""Any model that transformers has the code for, built from its config on the meta device."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from cluster_specs.inputs.errors import InputError, did_you_mean, quoted, warn
from cluster_specs.inputs.files import read_json
from planner.graph.ir import Array, Graph
from planner.models.fingerprints import check_unchanged
from planner.models.huggingface.checkpoint import weight_files
from planner.models.pytorch.sources import LazyWeights, need

UNREAD_QUANTIZATION = (
    "it is not read. The weights are planned in the job's precision, unless --quantization names a format "
    "for those that --lora-rank freezes"
)

# For a config that names no architecture: the first of these heads that its model type has.
_HEADS = ("SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "IMAGE_CLASSIFICATION")
_USUAL_LENGTH = 512
_POSITION_LIMITS = ("max_position_embeddings", "max_target_positions", "max_seq_len")
_SAMPLES = 2
_TOKEN_BY_TOKEN = ("recurrent_gemma", "rwkv")  # their scans have no op, and take minutes to unroll
_TOWERS = ("vision_config", "audio_config", "vq_config")  # given text alone, a model is planned without these
# These keys can name code, or files of pickled weights: transformers' own, and those that it hands to timm.
_NAMING_CODE = re.compile(r".*_implementation.*|auto_map|quantization_config|transformers_weights|checkpoint_path")


def from_transformers(settings: Mapping[str, Any], loss: str | None, name: str, source: str) -> Graph:
    transformers, torch = need("transformers", source), need("torch", source)
    from planner.models.pytorch.modules import first_line, graph_of_module

    kind = settings["model_type"]
    if kind not in transformers.CONFIG_MAPPING:
        remedy = (
            " Remote code is never run: build the model yourself, and give it as file.py:function."
            if "auto_map" in settings
            else f"{did_you_mean(kind, transformers.CONFIG_MAPPING.keys())} A newer transformers may have it."
        )
        raise InputError(f"{source}: the model_type {quoted(kind)} is not supported.{remedy}")
    if kind in _TOKEN_BY_TOKEN:
        raise InputError(
            f"{source}: the code of {kind} loops over the tokens one by one, which says nothing of what its fused "
            "kernel costs. To plan that loop for a short sequence, give the model as file.py:function."
        )
    if settings.get("quantization_config"):
        warn(f"{source}: quantization_config: {UNREAD_QUANTIZATION}.")
    try:
        with _without_the_hub(source):
            config = transformers.CONFIG_MAPPING[kind].from_dict(_without_code(settings))
            architecture = _architecture(transformers, config, source)
            with torch.device("meta"):
                model = architecture._from_config(config, dtype=torch.float32)
    except InputError:
        raise
    except ImportError as error:
        cause = str(error).strip().partition(". ")[0]
        raise InputError(f"{source}: transformers cannot build this {kind}: {cause}. Install it.") from None
    except Exception as error:  # a bad field fails wherever the model's code first meets it
        raise InputError(
            f"{source}: transformers cannot build this {kind}: {first_line(error)} Check its fields."
        ) from None

    has_head = not architecture.__name__.endswith("Model") or "LMHead" in architecture.__name__
    arguments = _example(torch, model, source), name, loss or ("cross_entropy" if has_head else "mse")
    origin = {"kind": "transformers", "architecture": architecture.__name__}
    fields: dict[str, Any] = {"outputs": 1 if has_head else None, "keep_batch": False, "origin": origin}
    fields["holds_unused"] = not any(key.endswith(_TOWERS) and settings.get(key) for key in config.sub_configs)
    try:
        graph = graph_of_module(model.train(), *arguments, **fields)
    except InputError:  # some models draw lots for skipping a layer, which is a branch on data
        graph = graph_of_module(model.eval(), *arguments, **fields)
        warn(
            f"{source}: {architecture.__name__} cannot be exported in training mode, so it is planned without dropout."
        )
    return graph


def _without_code(settings: Any) -> Any:
    if isinstance(settings, list):
        return [_without_code(item) for item in settings]
    if settings in ({"__float__": "Infinity"}, {"__float__": "-Infinity"}):  # as `save_pretrained` writes them
        return float(settings["__float__"])
    if isinstance(settings, Mapping):
        return {key: _without_code(value) for key, value in settings.items() if not _NAMING_CODE.fullmatch(str(key))}
    return settings


@contextmanager
def _without_the_hub(source: str) -> Iterator[None]:
    """Keep transformers offline, since it would fetch a repository that a config names, as `backbone` does."""
    from huggingface_hub import constants, errors

    was_offline, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
    try:
        yield
    except errors.OfflineModeIsEnabled:
        raise InputError(
            f"{source}: it names a repository on the hub, which is never fetched for a config. "
            "Write that part out, as backbone_config does, or give the model as file.py:function."
        ) from None
    finally:
        constants.HF_HUB_OFFLINE = was_offline


def _architecture(transformers: Any, config: Any, source: str) -> Any:
    if config.architectures:
        return _model_class(transformers, str(config.architectures[0]), source)
    mappings = [*(getattr(transformers, f"MODEL_FOR_{head}_MAPPING") for head in _HEADS), transformers.MODEL_MAPPING]
    return next(mapping[type(config)] for mapping in mappings if type(config) in mapping)


def _model_class(transformers: Any, name: str, source: str) -> Any:
    found = getattr(transformers, name, None)
    if not isinstance(found, type) or not issubclass(found, transformers.PreTrainedModel):
        raise InputError(f"{source}: architectures: transformers has no model {quoted(name)}. Correct or remove it.")
    return found


def _example(torch: Any, model: Any, source: str) -> dict[str, Any]:
    config, first = model.config, model.main_input_name
    text = config.get_text_config()
    limit = next(filter(None, (getattr(text, key, None) for key in _POSITION_LIMITS)), 0)
    length = limit if 1 < limit < _USUAL_LENGTH else _USUAL_LENGTH
    tokens = torch.empty(_SAMPLES, length, dtype=torch.long, device="meta")
    if first == "input_ids":
        example = {first: tokens}
    elif first == "pixel_values":
        size = getattr(config, "image_size", None) or 224
        sides = [size, size] if isinstance(size, int) else size
        example = {first: torch.empty(_SAMPLES, getattr(config, "num_channels", 3), *sides, device="meta")}
    elif first == "input_features" and hasattr(config, "max_source_positions"):
        example = {first: torch.empty(_SAMPLES, config.num_mel_bins, 2 * config.max_source_positions, device="meta")}
    else:
        raise InputError(f"{source}: the config does not say how large {first} is. Give the model as file.py:function.")
    return example | ({"decoder_input_ids": tokens} if config.is_encoder_decoder else {})


def with_checkpoint(graph: Graph, folder: str, digest: str) -> Graph:
    origin, at_length, at_batch = {**graph.origin, "path": folder, "hash": digest}, graph.at_length, graph.at_batch
    return replace(
        graph,
        origin=origin,
        weights=checkpoint_weights(origin),
        at_length=at_length and (lambda length: with_checkpoint(at_length(length), folder, digest)),
        at_batch=at_batch and (lambda batch: with_checkpoint(at_batch(batch), folder, digest)),
    )


def checkpoint_weights(origin: Mapping[str, Any]) -> Mapping[str, Array] | None:
    return LazyWeights(lambda: _checkpoint_state(origin)) if "path" in origin else None


def _checkpoint_state(origin: Mapping[str, Any]) -> dict[str, Any]:
    """Let transformers name the weights, since it knows the older names of each model's weights.

    It is given the tensors and not the folder, in which it would also look for adapters, pickles and code.
    """
    folder = Path(str(origin.get("path")))
    source, files = str(folder), weight_files(folder)
    check_unchanged(folder, files, str(origin.get("hash")))
    architecture = _model_class(need("transformers", source), str(origin.get("architecture")), source)
    load_file, settings = need("safetensors.torch", source).load_file, _without_code(read_json(folder / "config.json"))
    try:
        with _without_the_hub(source):
            model, report = architecture.from_pretrained(
                None,
                config=architecture.config_class.from_dict(settings),
                state_dict={name: tensor for file in files for name, tensor in load_file(file).items()},
                attn_implementation="eager",
                use_kernels=False,
                output_loading_info=True,
            )
    except InputError:
        raise
    except Exception as error:  # the readers' errors share no base class
        from planner.models.pytorch.modules import first_line

        raise InputError(f"{source}: transformers cannot read these weights: {first_line(error)}") from None
    return {key: tensor for key, tensor in model.state_dict().items() if key not in report["missing_keys"]}
