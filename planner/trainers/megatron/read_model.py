"""The decoder that Megatron-LM's flags describe. What costs nothing, such as rotary scaling, is left out."""

from contextlib import suppress
from typing import Any

from cluster_specs.inputs.errors import InputError
from planner.models.decoder import Decoder, Experts, Latent, Names, Rope, gpt_like, llama_like
from planner.models.decoder.kinds import rotary_frequencies
from planner.models.huggingface.config import MAX_COUNT, MAX_LAYERS, MAX_POSITIONS, MAX_WIDTH
from planner.models.huggingface.presets import preset_of_hub_model, presets
from planner.trainers.reading.arithmetic import NotConstantError, evaluate
from planner.trainers.reading.documents import folded
from planner.trainers.reading.reading import MODEL, Reading, names_in

# With any of these, the model is not made from the flags, and must be given.
_OTHER_MODELS = (
    *("hybrid_layer_pattern", "hybrid_override_pattern", "experimental_attention_variant", "attention_output_gate"),
    *("moe_latent_size", "moe_shared_expert_gate", "no_rope_freq", "heterogeneous_layers_config_path", "quick_geglu"),
    *("use_checkpoint_args", "decoder_num_layers", "spec", "language_model_type"),
)
_USUAL_VOCABULARIES = {"gpt2bpetokenizer": 50257, "llama2tokenizer": 32000}
_DROPOUT = 0.1


def read_model(reading: Reading) -> None:
    others = [name for name in _OTHER_MODELS if reading.given(name)]
    if any(each.starts(r"pretrain_(bert|t5|vlm|retro)\.py") for each in reading.documents):
        others.append("the script")
    if reading.given("deepspeed") and (reading.count("num_experts", MODEL) or 1) > 1:
        others.append("num_experts")  # whose layers and routing Megatron-DeepSpeed sets by flags of its own
    sizes = [reading.count(name, MODEL) for name in ("num_layers", "hidden_size", "num_attention_heads")]
    if others:
        reading.unknown[MODEL] = (
            f"{reading.source_of(others[0]) or others[0]} makes a model that is not read from flags"
        )
    elif all(sizes) and (vocab := _vocabulary(reading)):
        try:
            reading.model = _decoder(reading, vocab)
        except InputError as error:
            reading.unknown[MODEL] = str(error).rstrip(".")
        reading.sources[MODEL] = reading.source_of("num_layers", "hidden_size") + " and so on"
    elif all(sizes):
        reading.unknown.setdefault(MODEL, "the flags lack the size of the vocabulary. Or add --vocab-size to them")


def _vocabulary(reading: Reading) -> int | None:
    if given := reading.count("vocab_size", MODEL) or reading.count("padded_vocab_size", MODEL):
        return given
    preset = preset_of_hub_model(str(reading.given("tokenizer_model")).rstrip("/").rpartition("/")[2])
    kind = str(reading.given("tokenizer_type") or (reading.given("merge_file") and "gpt2bpetokenizer")).lower()
    usual: int | None = presets()[preset].get("vocab_size") if preset else _USUAL_VOCABULARIES.get(kind)
    if usual:
        reading.assume("vocabulary", usual, "the usual size for this tokenizer")
    return usual


def _size(reading: Reading, name: str, default: int | None = None, most: int = MAX_WIDTH) -> int:
    size = reading.count(name, MODEL) or default or 0
    if size > most:
        raise InputError(f"{name} is above the limit of {most:,}.")
    return size


def _rate(reading: Reading, name: str, default: float, below: float = 1) -> float:
    value = reading.get(name, MODEL, default)
    if not isinstance(value, int | float) or not 0 <= value < below:
        raise InputError(f"{reading.source_of(name)} is out of range.")
    return float(value)


def _decoder(reading: Reading, vocab: int) -> Decoder:
    def is_on(name: str) -> bool:
        return reading.is_on(name, MODEL)

    layers, hidden = _size(reading, "num_layers", most=MAX_LAYERS), _size(reading, "hidden_size")
    heads, gated = _size(reading, "num_attention_heads", most=MAX_COUNT), is_on("swiglu")
    ffn_hidden = _size(reading, "ffn_hidden_size", hidden * 8 // 3 // 64 * 64 if gated else 4 * hidden)
    kv_heads = _size(reading, "num_query_groups", 1) if is_on("group_query_attention") else heads
    kv_heads = _size(reading, "num_key_value_heads", kv_heads)  # as forks call it
    head_size, latent = _size(reading, "kv_channels", hidden // heads, MAX_COUNT), _latent(reading)
    has_biases = reading.is_on("add_bias_linear", MODEL, True) and not is_on("disable_bias_linear")
    dropout, is_exact_gelu = _rate(reading, "hidden_dropout", _DROPOUT), is_on("no_bias_gelu_fusion") or not has_biases
    if not (head_size and ffn_hidden and 2 <= vocab <= MAX_WIDTH):
        raise InputError("the sizes of the heads, the MLP or the vocabulary are out of range.")
    fields: dict[str, Any] = {
        "head_size": _size(reading, "qk_head_dim", 128, MAX_COUNT) + latent.rotary_size if latent else head_size,
        "latent": latent,
        "tied_embeddings": not is_on("untie_embeddings_and_output_weights"),
        "norm": "rms" if reading.text("normalization", MODEL) == "rmsnorm" else "layer",
        "norm_offset": 1.0 if is_on("apply_layernorm_1p") else 0.0,
        "qk_norm": "head" if is_on("qk_layernorm") and not latent else None,
        "qkv_bias": has_biases or is_on("add_qkv_bias"),
        "attention_out_bias": has_biases,
        "mlp_bias": has_biases,
        "embedding_dropout": dropout,
        "residual_dropout": dropout,
        "attention_dropout": _rate(reading, "attention_dropout", _DROPOUT),
        "windows": _windows(reading, layers),
        "rope": _rope(reading, latent.rotary_size if latent else head_size),
        **_experts(reading, layers, ffn_hidden),
    }
    seq_len = reading.value("seq_len", 1)
    positions = _size(reading, "max_position_embeddings", seq_len, MAX_POSITIONS)
    sizes = layers, hidden, ffn_hidden, heads, heads if latent else kv_heads, vocab, positions
    learns_positions = not fields["rope"] and reading.text("position_embedding_type", MODEL, "learned") != "none"
    names = Names(positions="model.embed_positions" if learns_positions else "")
    if gated:
        return llama_like(*sizes, **fields, names=names)
    activation = "relu_squared" if is_on("squared_relu") else "gelu" if is_exact_gelu else "gelu_tanh"
    if learns_positions and not fields.get("experts"):
        return gpt_like(*sizes, **fields, activation=activation)
    names = Names(positions=names.positions, mlp_in=("mlp.up_proj",), shared_in=("mlp.shared_experts.up_proj",))
    return llama_like(*sizes, **fields, activation=activation, gated=False, names=names)


def _latent(reading: Reading) -> Latent | None:
    if not reading.is_on("multi_latent_attention", MODEL):
        return None
    rotary_size, value_size = (
        _size(reading, *pair, MAX_COUNT) for pair in (("qk_pos_emb_head_dim", 64), ("v_head_dim", 128))
    )
    return Latent(_size(reading, "q_lora_rank") or None, _size(reading, "kv_lora_rank", 32), rotary_size, value_size)


def _rope(reading: Reading, head_size: int) -> Rope | None:
    kind = reading.text("position_embedding_type", MODEL)
    if kind not in ("rope", "yarn") and not reading.is_on("use_rotary_position_embeddings", MODEL):
        return None
    size = max(2, int(head_size * _rate(reading, "rotary_percent", 1.0, below=1.0001)) // 2 * 2)
    is_interleaved = reading.is_on("rotary_interleaved", MODEL) or reading.is_on("multi_latent_attention", MODEL)
    return Rope(rotary_frequencies(size, _size(reading, "rotary_base", 10_000, 10**12)), interleaved=is_interleaved)


def _by_layer(reading: Reading, name: str, layers: int) -> list[bool] | int:
    """Read a period, or a pattern such as `[0]*3+[1]*58`."""
    value = reading.get(name, MODEL, 1)
    with suppress(NotConstantError):
        value = evaluate(value, {}) if isinstance(value, str) else value
    if isinstance(value, list) and len(value) == layers:
        return [bool(each) for each in value]
    if isinstance(value, int) and value > 0:
        return value
    raise InputError(f"{reading.source_of(name)} is no pattern for {layers} layers.")


def _windows(reading: Reading, layers: int) -> tuple[int | None, ...]:
    left = next(iter(names_in(reading.get("window_size", MODEL))), "")
    if not (left.isascii() and left.isdigit() and len(left) < 9):
        return (None,) * layers
    slides = _by_layer(reading, "window_attn_skip_freq", layers) if reading.given("window_attn_skip_freq") else 0
    if isinstance(slides, int):
        slides = [not slides or (at + 1) % slides > 0 for at in range(layers)]
    return tuple(int(left) + 1 if is_sliding else None for is_sliding in slides)


def _experts(reading: Reading, layers: int, ffn_hidden: int) -> dict[str, Any]:
    if (count := _size(reading, "num_experts", most=MAX_COUNT)) < 2:
        return {}
    routed = _by_layer(reading, "moe_layer_freq", layers)
    routed = [at % routed == 0 for at in range(layers)] if isinstance(routed, int) else routed
    is_sigmoid = reading.text("moe_router_score_function", MODEL) == "sigmoid"
    groups = _size(reading, "moe_router_num_groups", 1)
    experts = Experts(
        count,
        _size(reading, "moe_router_topk", 2),
        _size(reading, "moe_ffn_hidden_size", ffn_hidden),
        shared_width=_size(reading, "moe_shared_expert_intermediate_size"),
        dense_layers=[*routed, True].index(True),
        score="sigmoid" if is_sigmoid else "softmax",
        normalised=is_sigmoid or not reading.is_on("moe_router_pre_softmax", MODEL),
        gain=_rate(reading, "moe_router_topk_scaling_factor", 1.0, below=1e6),
        balanced=reading.is_on("moe_router_enable_expert_bias", MODEL),
        groups=groups,
        top_groups=_size(reading, "moe_router_group_topk", groups),
    )
    if lacking := [
        flag for flag in ("--moe-grouped-gemm", "--moe-permute-fusion") if not reading.given(folded(flag[2:]))
    ]:
        reading.unread.append(f"The experts are priced as if the flags had {' '.join(lacking)}. Add that")
    mlps = () if routed == sorted(routed) else tuple("routed" if each else "dense" for each in routed)
    return {"experts": experts, "mlps": mlps}
