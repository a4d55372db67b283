"""From a config, wherever it is kept, to a graph."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cluster_specs.errors import InputError, did_you_mean
from cluster_specs.files import read_json
from planner.graph.ir import Graph
from planner.models.decoder import build_decoder, gpt_like, llama_like
from planner.models.huggingface.presets import preset_named, presets


def from_preset(text: str, loss: str | None = None) -> Graph:
    name = preset_named(text) or text
    return from_config(presets()[name], loss, name)


def from_folder(folder: str, loss: str | None = None) -> Graph:
    return from_config(read_json(Path(folder, "config.json")), loss, Path(folder).resolve().name)


def from_file(path: str, loss: str | None = None) -> Graph:
    return from_config(read_json(path), loss, Path(path).stem)


def from_config(config: Mapping[str, Any], loss: str | None = None, name: str = "model") -> Graph:
    get = config.get
    if get("model_type") == "llama":
        heads = get("num_attention_heads", 32)
        sizes = get("num_hidden_layers", 32), get("hidden_size", 4096), get("intermediate_size", 11008), heads
        more = get("num_key_value_heads", heads), get("vocab_size", 32000), get("max_position_embeddings", 2048)
        traits = {"norm_eps": get("rms_norm_eps", 1e-6), "tied_embeddings": get("tie_word_embeddings", False)}
        return build_decoder(name, llama_like(*sizes, *more, **traits))
    if get("model_type") == "gpt2":
        hidden, heads = get("n_embd", 768), get("n_head", 12)
        sizes = get("n_layer", 12), hidden, get("n_inner") or 4 * hidden, heads
        keys = {"embedding": "embd", "attention": "attn", "residual": "resid"}
        traits = {f"{ours}_dropout": get(f"{theirs}_pdrop", 0.1) for ours, theirs in keys.items()}
        return build_decoder(
            name, gpt_like(*sizes, heads, get("vocab_size", 50257), get("n_positions", 1024), **traits)
        )
    raise InputError(f"{name}: model_type is not known.{did_you_mean(str(get('model_type')), ['llama', 'gpt2'])}")
