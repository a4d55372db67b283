"""Rotary frequencies, under each way of stretching them to a longer context."""

from collections.abc import Callable, Mapping
from math import ceil, floor, log, sqrt, tau
from typing import Any, Literal

import numpy as np
from pydantic import AliasChoices, BaseModel, ConfigDict, Field

from cluster_specs.inputs.checking import check
from cluster_specs.inputs.errors import InputError
from planner.graph.ir import Array
from planner.models.decoder.kinds import rotary_frequencies
from planner.models.decoder.spec import Rope
from planner.models.huggingface.config import Config, Length, Positive


class Scaling(BaseModel):
    """`rope_parameters`, or the older `rope_scaling`. `su` is the first name of `longrope`."""

    model_config = ConfigDict(frozen=True, defer_build=True, allow_inf_nan=False)

    kind: Literal["default", "linear", "dynamic", "llama3", "yarn", "longrope", "su"] = Field(
        "default", validation_alias=AliasChoices("rope_type", "type")
    )
    rope_theta: Positive = Field(gt=1)
    partial_rotary_factor: Positive = Field(le=1)
    original_max_position_embeddings: Length = Field(ge=2)
    factor: Positive | None = None
    attention_factor: Positive | None = None
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    truncate: bool = True
    mscale: float = Field(0.0, ge=0, le=1e3)
    mscale_all_dim: float = Field(0.0, ge=0, le=1e3)
    short_factor: list[Positive] = []
    long_factor: list[Positive] = []


def scaling_of(config: Config, local: bool = False) -> Scaling:
    """Read the rotary parameters, or with `local` those of the sliding-window layers, if the family has both."""
    field, given = "rope_parameters", config.rope_parameters or {}
    if config.rope_scaling and not local:
        field, given = "rope_scaling", config.rope_scaling
    elif config.rope_local_base_freq:
        given = given.get("sliding_attention" if local else "full_attention") or {}
    if not isinstance(given, Mapping) or any(isinstance(value, Mapping) for value in given.values()):
        raise InputError(f"{field}: expected one mapping of rotary parameters for all layers.")
    values = {
        "rope_theta": config.rope_local_base_freq if local else config.rope_theta,
        "partial_rotary_factor": config.partial_rotary_factor,
        "original_max_position_embeddings": config.original_max_position_embeddings or config.max_positions,
    }
    scaling = check(Scaling, values | {key: value for key, value in given.items() if value is not None}, field)
    if scaling.factor is None and scaling.kind in ("linear", "dynamic", "llama3"):
        raise InputError(f"{field}: factor is missing, and {scaling.kind} scaling needs it. Add it.")
    stretch = config.max_positions / scaling.original_max_position_embeddings
    return scaling.model_copy(update={"factor": scaling.factor or stretch})


def rope_of(config: Config, local: bool = False) -> Rope:
    scaling = scaling_of(config, local)
    size = int((config.qk_rope_head_dim or config.head_size) * scaling.partial_rotary_factor)
    if size < 2 or size % 2:
        raise InputError(f"rotary positions turn pairs of features, but a head has {size} to turn.")
    plain = np.array(rotary_frequencies(size, scaling.rope_theta))
    attrs: dict[str, Any] = {"interleaved": config.rope_interleave}
    for key, value in _SCALINGS[scaling.kind](scaling, plain, scaling.factor or 1.0).items():
        attrs[key] = tuple(value.tolist()) if isinstance(value, np.ndarray) else value
    return Rope(**attrs)


def yarn_gain(factor: float, weight: float) -> float:
    return 1 + 0.1 * weight * log(max(factor, 1))


def _slowed(plain: Array, factor: float, share: Array) -> Any:
    """Move each frequency this share of the way to its value divided by `factor`."""
    return plain * (1 - np.clip(share, 0, 1) * (1 - 1 / factor))


def _llama3(s: Scaling, plain: Array, factor: float) -> dict[str, Any]:
    turns = plain * s.original_max_position_embeddings / tau
    band = max(s.high_freq_factor - s.low_freq_factor, 1e-9)
    return {"frequencies": _slowed(plain, factor, (s.high_freq_factor - turns) / band)}


def _yarn(s: Scaling, plain: Array, factor: float) -> dict[str, Any]:
    # The pairs that turn beta_fast and beta_slow times over the original context.
    low, high = (
        len(plain) * log(s.original_max_position_embeddings / (turns * tau), s.rope_theta)
        for turns in (s.beta_fast, s.beta_slow)
    )
    low, high = (floor(low), ceil(high)) if s.truncate else (low, high)
    low, high = max(low, 0), min(high, 2 * len(plain) - 1)
    weights = (s.mscale, s.mscale_all_dim) if s.mscale and s.mscale_all_dim else (1, 0)
    return {
        "frequencies": _slowed(plain, factor, (np.arange(len(plain)) - low) / (high - low or 0.001)),
        "gain": s.attention_factor or yarn_gain(factor, weights[0]) / yarn_gain(factor, weights[1]),
    }


def _longrope(s: Scaling, plain: Array, factor: float) -> dict[str, Any]:
    if not len(s.short_factor) == len(s.long_factor) == len(plain):
        raise InputError(f"short_factor and long_factor must each have {len(plain)} entries, one for each rotary pair.")
    return {
        "frequencies": plain / s.short_factor,
        "long_frequencies": plain / s.long_factor,
        "short_length": s.original_max_position_embeddings,
        "gain": s.attention_factor or sqrt(1 + log(max(factor, 1), s.original_max_position_embeddings)),
    }


_SCALINGS: dict[str, Callable[[Scaling, Array, float], dict[str, Any]]] = {
    "default": lambda s, plain, factor: {"frequencies": plain},
    "linear": lambda s, plain, factor: {"frequencies": plain / factor},
    "dynamic": lambda s, plain, factor: {
        "frequencies": plain,
        "short_length": s.original_max_position_embeddings,
        "stretch": factor,
    },
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "su": _longrope,
}
