"""From a family's config to a `Decoder`."""

import json
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

from cluster_specs.inputs.checking import check
from cluster_specs.inputs.errors import InputError, did_you_mean, quoted
from planner.models.decoder.spec import Decoder, Experts
from planner.models.huggingface.config import Config, activation_named
from planner.models.huggingface.families import FAMILIES, SYNONYMS
from planner.models.huggingface.family import Family
from planner.models.huggingface.rope import rope_of

_KNOWN_KEYS = {key for family in FAMILIES.values() for key in family.defaults}
_MISSPELLING_LIKENESS = 0.9


def read_config(given: Mapping[str, Any], source: str) -> Config:
    return FAMILIES[given["model_type"]].settled(check(Config, _values(given), source))


def _values(given: Mapping[str, Any]) -> dict[str, Any]:
    defaults = FAMILIES[given["model_type"]].defaults
    keys = {key: SYNONYMS[key] if SYNONYMS.get(key, "") in given else key for key in defaults}
    return {spelt: given.get(spelt, defaults[key]) for key, spelt in keys.items()}


def read_decoder(given: Mapping[str, Any], source: str) -> Decoder:
    """Describe a config's decoder. Keys that the family does not read are passed over, unless they look misspelt."""
    family, config = FAMILIES[given["model_type"]], read_config(given, source)
    try:
        _refuse_misspellings(given, [key for key in _values(given) if key not in given])
        for key, only in family.only.items():
            if given.get(key) not in (None, only):
                raise InputError(f"{key}: only {json.dumps(only)} is supported, not {quoted(given[key])}.")
        _check_layer_lists(config, family)
        return _decoder(config, family)
    except InputError as error:
        raise InputError(f"{source}: {error}") from None


def _refuse_misspellings(given: Mapping[str, Any], absent: list[str]) -> None:
    for key in (str(key) for key in given if key not in _KNOWN_KEYS):
        if not key.startswith("_") and (meant := get_close_matches(key[:60], absent, 1, _MISSPELLING_LIKENESS)):
            raise InputError(f"unknown key {quoted(key)}. Did you mean '{meant[0]}'? If not, give that key too.")


def _check_layer_lists(config: Config, family: Family) -> None:
    for key in ("layer_types", "mlp_layer_types", "no_rope_layers"):
        if (entries := getattr(config, key)) and len(entries) != config.layers:
            raise InputError(f"{key}: has {len(entries)} entries for {config.layers} layers.")
    if unknown := [kind for kind in config.layer_types or () if kind not in family.layer_types]:
        raise InputError(
            f"layer_types: {quoted(unknown[0])} is not known.{did_you_mean(unknown[0], family.layer_types)}"
        )


def _decoder(config: Config, family: Family) -> Decoder:
    if config.hidden % config.heads and not (config.head_dim or config.qk_rope_head_dim):
        raise InputError(f"the hidden size {config.hidden} does not divide into {config.heads} attention heads.")
    ffn_hidden, padding = config.ffn_hidden or 4 * config.hidden, config.pad_token_id
    fields: dict[str, Any] = {
        "layers": config.layers,
        "hidden": config.hidden,
        "ffn_hidden": ffn_hidden,
        "heads": config.heads,
        "kv_heads": config.kv_heads or config.heads,
        "head_size": config.head_size,
        "vocab": config.vocab_size,
        "max_positions": config.max_positions,
        "tied_embeddings": config.tie_word_embeddings,
        "padding_idx": padding if padding is not None and abs(padding) < config.vocab_size else None,
        "rope": rope_of(config) if "rope_parameters" in family.defaults else None,
        "local_rope": rope_of(config, local=True) if config.rope_local_base_freq else None,
        "norm_eps": config.norm_eps,
        "parallel": config.parallel,
        "qkv_bias": config.attention_bias,
        "attention_out_bias": config.attention_bias,
        "windows": _windows(config),
        "attention_scales": _attention_scales(config),
        "attention_softcap": config.attn_logit_softcapping,
        "activation": activation_named(config.activation),
        "mlp_bias": config.mlp_bias,
        "experts": _experts(config, family, config.moe_intermediate_size or ffn_hidden),
        "balancing_loss": (config.router_aux_loss_coef or 0.0) if config.output_router_logits else 0.0,
        "logit_softcap": config.final_logit_softcapping,
        "embedding_dropout": config.embd_pdrop,
        "attention_dropout": config.attention_dropout or 0.0,
        "residual_dropout": config.residual_dropout,
    }
    return Decoder(**fields | _mlp_pattern(config) | family.traits(config))


def _windows(config: Config) -> tuple[int | None, ...]:
    window, period = config.sliding_window if config.use_sliding_window else None, config.sliding_window_pattern
    if config.layer_types is None or window is None:
        slides = [
            i >= config.max_window_layers and not (period and (i + 1) % period == 0) for i in range(config.layers)
        ]
    else:
        slides = [kind == "sliding_attention" for kind in config.layer_types]
    return tuple(window if sliding else None for sliding in slides)


def _attention_scales(config: Config) -> tuple[float, ...]:
    scale = (config.query_pre_attn_scalar or config.head_size or 1) ** -0.5 if config.scale_attn_weights else 1.0
    if config.scale_attn_by_inverse_layer_idx:
        return tuple(scale / (i + 1) for i in range(config.layers))
    return (scale,) * config.layers if config.query_pre_attn_scalar or not config.scale_attn_weights else ()


def _mlp_pattern(config: Config) -> dict[str, Any]:
    """List each layer's kind of MLP, but only if a dense layer follows a routed one."""
    routed = _routed_layers(config)
    return {"mlps": tuple("routed" if x else "dense" for x in routed)} if routed != sorted(routed) else {}


def _routed_layers(config: Config) -> list[bool]:
    if config.mlp_layer_types:
        return [kind == "sparse" for kind in config.mlp_layer_types]
    if config.moe_layers is not None:
        return [at in config.moe_layers for at in range(config.layers)]
    dense = {*range(config.first_k_dense_replace), *(config.mlp_only_layers or ())}
    return [at not in dense and (at + 1) % config.sparse_step == 0 for at in range(config.layers)]


def _experts(config: Config, family: Family, width: int) -> Experts | None:
    if config.experts is None:
        return None
    fields: dict[str, Any] = {
        "count": config.experts,
        "per_token": config.num_experts_per_tok,
        "width": width,
        "shared_width": config.shared_width or config.n_shared_experts * width,
        "dense_layers": [*_routed_layers(config), True].index(True),
        "normalised": config.norm_topk_prob,
        "gain": config.routed_scaling_factor,
        "groups": config.n_group or 1,
        "top_groups": config.topk_group or 1,
        "latent_width": config.moe_latent_size,
    }
    return Experts(**fields | family.routing(config))
