"""Models from wherever users have them."""

from planner.models.decoder import Experts, build_decoder, gpt_like, llama_like
from planner.models.sources import load_model, saved_weights

__all__ = ["Experts", "build_decoder", "gpt_like", "llama_like", "load_model", "saved_weights"]
