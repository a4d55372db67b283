"""A decoder as trainers ask for it: its hyperparameters, from the graph alone, and what sets it apart from Llama."""

from enum import Enum
from itertools import pairwise
from math import isclose

from pydantic import TypeAdapter, ValidationError

from cluster_specs.inputs.checking import check
from cluster_specs.inputs.errors import InputError
from planner.graph.caching import cached_on_owner
from planner.graph.ir import Graph
from planner.models.decoder import Decoder, Experts
from planner.models.decoder.kinds import rotary_frequencies
from planner.models.huggingface.families import FAMILIES
from planner.models.huggingface.reading import read_config
from planner.models.huggingface.rope import Scaling, scaling_of

_QUICK_GELU_SLOPE = 1.702


class Trait(Enum):
    """A trainer builds a decoder if it has all of its traits. The values end the phrase "it has"."""

    VISION = "a vision tower"
    ONE_PART_LAYERS = "Mamba layers, or layers of one part each"
    DELTA_RULE = "layers of the gated delta rule"
    SPARSE_ATTENTION = "an indexer that chooses each query's keys"
    CHUNKED_ATTENTION = "attention within chunks"
    BIDIRECTIONAL = "attention that is not causal"
    POST_NORMS = "norms after attention and the MLP"
    PARALLEL = "attention and the MLP side by side"
    ALIBI = "ALiBi"
    SINKS = "attention sinks"
    SOFTCAP = "capped scores or logits"
    ALTERED_EMBEDDING = "a scaled or normed embedding"
    SCALED_BRANCHES = "scaled residual branches or logits"
    LAYER_NORM = "layer norms"
    OFFSET_NORM = "norm scales that are stored less an offset"
    TIED = "tied embeddings"
    LEARNED_POSITIONS = "learned positions"
    OTHER_POSITIONS = "positions that are offset, or none at all"
    UNROTATED_LAYERS = "layers without rotary positions"
    LLAMA3_ROPE = "Llama 3.1's rotary scaling"
    RETUNED_LLAMA3_ROPE = "Llama 3.1's rotary scaling over other bands"
    DEEPSEEK_ROPE = "DeepSeek's YaRN"
    RETUNED_DEEPSEEK_ROPE = "DeepSeek's YaRN over other bands"
    YARN = "YaRN"
    OTHER_ROPE = "rotary scaling of this kind"
    PARTIAL_ROPE = "rotary positions on part of each head"
    OWN_HEAD_SIZE = "heads that do not add up to the hidden size"
    HEAD_NORMS = "a norm on each query and key head"
    NORMS_ACROSS_HEADS = "a norm across all query and key heads"
    WEIGHTLESS_NORMS = "norms of queries and keys without weights, or a temperature"
    ATTENTION_GATE = "a gate on attention's result"
    LATENT = "latent attention"
    WINDOW = "a sliding window"
    SEVERAL_WINDOWS = "sliding windows of several sizes"
    OWN_SCALE = "its own scale of attention scores"
    UNFUSED_ATTENTION = "unfused attention"
    QKV_BIAS = "biases on queries, keys and values"
    ALL_BIASES = "biases on all projections"
    SOME_BIASES = "biases on this choice of projections"
    GELU = "a GELU MLP"
    SQUARED_RELU = "an MLP with a squared ReLU"
    OTHER_MLP = "an MLP that is neither SwiGLU nor GELU"
    DROPOUT = "dropout"
    EMBEDDING_DROPOUT = "a dropout rate of its own for the embedding"
    EXPERTS = "routed experts"
    SHARED_EXPERTS = "shared experts"
    DENSE_LAYERS = "both dense and expert layers"
    LATE_DENSE_LAYERS = "dense layers after expert layers"
    SHARED_GATE = "a gate on its shared expert"
    LATENT_EXPERTS = "experts that are narrower than the hidden size"
    GROUPS_BY_BEST = "groups of experts that are ranked by their best one"
    CLAMPED_EXPERTS = "gpt-oss's experts, with biases and a clamp"
    OTHER_EXPERTS = "experts or a router of this kind"


@cached_on_owner
def decoder_of(graph: Graph) -> Decoder | None:
    if "decoder" not in graph.origin:
        return None
    try:
        return TypeAdapter(Decoder).validate_python(graph.origin["decoder"])
    except ValidationError:
        raise InputError(f"origin.decoder: the hyperparameters of {graph.name} are damaged. Plan it again.") from None


def model_type_of(graph: Graph) -> str | None:
    """Hugging Face's name for the family, if the model came from a config."""
    return graph.model_type if graph.model_type in FAMILIES else None


@cached_on_owner
def rope_scaling_of(graph: Graph) -> Scaling | None:
    """What the rotary frequencies were made from. None if there are none, or they follow no known formula."""
    spec = decoder_of(graph)
    if not spec or not spec.rope:
        return None
    if model_type_of(graph):
        return scaling_of(read_config(graph.origin["config"], "origin.config"))
    given = spec.rope.frequencies
    theta = round(given[1] ** -len(given)) if len(given) > 1 else 10000
    if not all(map(isclose, given, rotary_frequencies(2 * len(given), theta))):
        return None
    plain = {"rope_theta": theta, "partial_rotary_factor": 1, "original_max_position_embeddings": spec.max_positions}
    return check(Scaling, plain, "origin.decoder")


@cached_on_owner
def traits_of(graph: Graph) -> tuple[Trait, ...]:
    """The most fundamental first. Empty for a model that is no decoder."""
    if not (spec := decoder_of(graph)):
        return ()
    names, experts, windows = spec.names, spec.experts, set(spec.windows) - {None}
    biases, rotated = (spec.qkv_bias, spec.attention_out_bias, spec.mlp_bias), spec.rope and spec.rope.frequencies
    gelu = not spec.gated and spec.activation in ("gelu", "gelu_tanh")
    own_scale = not all(isclose(scale, spec.head_size**-0.5) for scale in spec.attention_scales)
    rope = _rope_trait(spec, rope_scaling_of(graph))
    mixers, mlps = zip(*spec.kinds)
    one_part = "mamba" in mixers or "none" in mixers + mlps
    squared_relu = not spec.gated and spec.activation == "relu_squared"
    is_clamped = bool(experts and _is_as_gpt_oss(spec, experts))
    present = {
        Trait.VISION: "image_tokens" in graph.origin,
        Trait.ONE_PART_LAYERS: one_part,
        Trait.DELTA_RULE: "delta rule" in mixers,
        Trait.SPARSE_ATTENTION: spec.latent and spec.latent.indexer,
        Trait.CHUNKED_ATTENTION: spec.chunked and windows,
        Trait.SCALED_BRANCHES: (spec.residual_gain, spec.logit_gain) != (1, 1),
        Trait.UNROTATED_LAYERS: "unrotated attention" in mixers,
        Trait.WEIGHTLESS_NORMS: spec.qk_norm == "rotated" or spec.temperature,
        Trait.ATTENTION_GATE: spec.attention_gate,
        Trait.SQUARED_RELU: squared_relu,
        Trait.LATE_DENSE_LAYERS: ("routed", "dense") in pairwise(mlps),
        Trait.SHARED_GATE: experts and experts.shared_width and names.shared_gate,
        Trait.LATENT_EXPERTS: experts and experts.latent_width,
        Trait.GROUPS_BY_BEST: experts and experts.groups > 1 and experts.ranked_by == 1,
        Trait.BIDIRECTIONAL: not spec.causal,
        Trait.POST_NORMS: names.attention_out_norm or names.mlp_out_norm,
        Trait.PARALLEL: spec.parallel,
        Trait.ALIBI: spec.alibi,
        Trait.SINKS: names.sinks,
        Trait.SOFTCAP: spec.attention_softcap or spec.logit_softcap,
        Trait.ALTERED_EMBEDDING: names.embedding_norm or spec.embedding_gain != 1,
        Trait.LAYER_NORM: spec.norm == "layer",
        Trait.OFFSET_NORM: spec.norm_offset,
        Trait.TIED: spec.tied_embeddings,
        Trait.LEARNED_POSITIONS: names.positions,
        Trait.OTHER_POSITIONS: spec.first_position or (bool(names.positions) == bool(spec.rope) and not one_part),
        Trait.PARTIAL_ROPE: rotated and not spec.latent and 2 * len(rotated) != spec.head_size,
        Trait.OWN_HEAD_SIZE: not spec.latent and spec.heads * spec.head_size != spec.hidden,
        Trait.HEAD_NORMS: spec.qk_norm == "head",
        Trait.NORMS_ACROSS_HEADS: spec.qk_norm == "all",
        Trait.LATENT: spec.latent,
        Trait.WINDOW: windows,
        Trait.SEVERAL_WINDOWS: len(windows) > 1,
        Trait.OWN_SCALE: own_scale and rope not in (Trait.DEEPSEEK_ROPE, Trait.RETUNED_DEEPSEEK_ROPE),
        Trait.UNFUSED_ATTENTION: not spec.flash_attention,
        Trait.QKV_BIAS: biases == (True, False, False) and not spec.latent,
        Trait.ALL_BIASES: all(biases),
        Trait.SOME_BIASES: any(biases if spec.latent else biases[1:]) and not (all(biases) or is_clamped),
        Trait.GELU: gelu,
        Trait.OTHER_MLP: not gelu and not squared_relu and not (spec.gated and spec.activation == "silu"),
        Trait.DROPOUT: spec.attention_dropout or spec.residual_dropout,
        Trait.EMBEDDING_DROPOUT: spec.embedding_dropout != spec.residual_dropout,
        Trait.EXPERTS: experts,
        Trait.SHARED_EXPERTS: experts and experts.shared_width,
        Trait.DENSE_LAYERS: experts and experts.dense_layers,
        Trait.CLAMPED_EXPERTS: is_clamped,
        Trait.OTHER_EXPERTS: experts
        and not is_clamped
        and (
            experts.clamp
            or experts.gate_first
            or experts.bias
            or spec.mlp_bias
            or experts.shared_width % experts.width
            or experts.dense_layers >= spec.layers
            or (experts.balanced and experts.score != "sigmoid")
        ),
    }
    return tuple(trait for trait in Trait if present.get(trait) or trait == rope)


def _is_as_gpt_oss(spec: Decoder, experts: Experts) -> bool:
    """Every projection has a bias, and every MLP is routed, with the sigmoid's slope that approximates a GELU."""
    all_routed = all(kind.mlp == "routed" for kind in spec.kinds) and not experts.shared_width
    all_biased = spec.qkv_bias and spec.attention_out_bias and experts.bias
    _, slope = experts.clamp or (None, None)
    return all_routed and all_biased and slope == _QUICK_GELU_SLOPE


def _rope_trait(spec: Decoder, s: Scaling | None) -> Trait | None:
    if not spec.rope:
        return None
    if not s or spec.local_rope or s.rope_theta % 1:
        return Trait.OTHER_ROPE
    if s.kind == "llama3" and not spec.latent:
        bands = s.low_freq_factor, s.high_freq_factor, s.original_max_position_embeddings
        return Trait.LLAMA3_ROPE if bands == (1, 4, 8192) else Trait.RETUNED_LLAMA3_ROPE
    usual = (s.original_max_position_embeddings, s.truncate, s.attention_factor) == (4096, True, None)
    if s.kind == "yarn" and spec.latent and s.mscale == s.mscale_all_dim > 0 and usual:
        return Trait.DEEPSEEK_ROPE if (s.beta_fast, s.beta_slow) == (32, 1) else Trait.RETUNED_DEEPSEEK_ROPE
    if s.kind == "yarn" and not (spec.latent or s.attention_factor or s.mscale or s.mscale_all_dim):
        return Trait.YARN
    return None if s.kind == "default" else Trait.OTHER_ROPE
