"""Models from wherever users have them."""

from collections.abc import Mapping
from typing import Any

from planner.graph.ir import Array, Graph
from planner.models.decoder import build_decoder, gpt_like, llama_like


def load_model(source: Any, example_inputs: Any = None, loss: str | None = None) -> Graph:
    if isinstance(source, Graph):
        return source
    presets = {
        "llama-3-8b": llama_like(32, 4096, 14336, 32, 8, 128256, 8192),
        "llama-3-70b": llama_like(80, 8192, 28672, 64, 8, 128256, 8192),
        "llama-3.1-405b": llama_like(126, 16384, 53248, 128, 8, 128256, 131072),
        "gpt3-175b": gpt_like(96, 12288, 49152, 96, 96, 50257, 2048, attention_dropout=0.1, residual_dropout=0.1),
    }
    return build_decoder(source, presets[source])


def saved_weights(origin: Mapping[str, Any]) -> Mapping[str, Array] | None:
    """The weights that a plan file points to, read when they are first needed."""
    return None
