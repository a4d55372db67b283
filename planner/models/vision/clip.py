"""The towers of CLIP and SigLIP, whose images have one size, with the projectors of LLaVA and Gemma 3."""

from math import isqrt

from cluster_specs.inputs.errors import InputError
from planner.models.build.tracer import Ref
from planner.models.decoder import Names
from planner.models.decoder.parts import DecoderBuilder
from planner.models.decoder.stack import layer
from planner.models.huggingface.config import activation_named
from planner.models.vision import parts
from planner.models.vision.config import VisionConfig
from planner.models.vision.parts import Images

_TOWER, PROJECTOR = "model.vision_tower", "model.multi_modal_projector"
_NAMES = Names(
    layers=f"{_TOWER}.encoder.layers",
    attention_norm="layer_norm1",
    attention_out="self_attn.out_proj",
    mlp_norm="layer_norm2",
    mlp_in=("mlp.fc1",),
    mlp_out="mlp.fc2",
)


def llava(b: DecoderBuilder, config: VisionConfig, images: Images, class_token: bool) -> list[Ref]:
    """LLaVA reads the tower before its last norm, and usually before its last layer."""
    skipped = 1 if config.vision_feature_select_strategy == "default" else 0
    length = (config.image_size // config.patch_size) ** 2 + (1 if class_token else 0)
    if not -config.layers - 1 <= config.vision_feature_layer <= config.layers:
        raise InputError(f"vision_feature_layer: the tower has only {config.layers} layers.")
    count, layers = parts.whole_units(images, length - skipped), config.vision_feature_layer % (config.layers + 1)
    x = _tower(b, config, images, count, layers, class_token)
    with b.block("projector", "edge"):
        b.norm(x, "layer", f"{_TOWER}.post_layernorm")
        return [two_layers(b, config, images, b.slice(x, axes=[1], starts=[skipped], ends=[length]))]


def two_layers(b: DecoderBuilder, config: VisionConfig, images: Images, x: Ref) -> Ref:
    with b.part(frozen="projector" in images.frozen):
        x = b.linear(x, b.spec.hidden, f"{PROJECTOR}.linear_1", config.multimodal_projector_bias)
        x = b.activated(x, activation_named(config.projector_hidden_act))
        x = b.linear(x, b.spec.hidden, f"{PROJECTOR}.linear_2", config.multimodal_projector_bias)
    return parts.per_sample(b, x, images)


def gemma3(b: DecoderBuilder, config: VisionConfig, images: Images) -> list[Ref]:
    side, eps = config.image_size // config.patch_size, config.layer_norm_eps
    if side % isqrt(config.mm_tokens_per_image) or isqrt(config.mm_tokens_per_image) ** 2 != config.mm_tokens_per_image:
        raise InputError(f"mm_tokens_per_image: {side} x {side} patches cannot be pooled into so many tokens.")
    x = _tower(b, config, images, parts.whole_units(images, config.mm_tokens_per_image), config.layers, False)
    with b.block("projector", "edge"):
        with b.part(frozen="vision" in images.frozen):
            x = b.norm(x, "layer", f"{_TOWER}.post_layernorm", eps=eps)
        x = b.mean(parts.in_squares(b, x, side, side, side // isqrt(config.mm_tokens_per_image)), axes=[2])
        with b.part(frozen="projector" in images.frozen):
            scale = b.parameter(f"{PROJECTOR}.mm_soft_emb_norm.weight", (config.hidden,), "zeros")
            weight = b.parameter(f"{PROJECTOR}.mm_input_projection_weight", (config.hidden, b.spec.hidden))
        return [parts.per_sample(b, b.rms_norm(x, scale, eps=eps, offset=1.0) @ weight, images)]


def _tower(b: DecoderBuilder, config: VisionConfig, images: Images, count: int, layers: int, class_token: bool) -> Ref:
    """Return the state after so many layers. The rest is written too, for the weights that a trainer then holds."""
    side = config.image_size // config.patch_size
    with b.part(parts.encoder_spec(config, _NAMES), "vision" in images.frozen):
        with b.block("patches", "edge"):
            patches = parts.patches_of(b, config, count, side, side)
            x = parts.embedded(b, patches, f"{_TOWER}.embeddings.patch_embedding", bias=not class_token)
            if class_token:
                x = b.concat(parts.class_token(b, x, f"{_TOWER}.embeddings.class_embedding"), x, axis=1)
            x += b.parameter(f"{_TOWER}.embeddings.position_embedding.weight", x.shape[1:])
            x = b.normed(x, f"{_TOWER}.pre_layrnorm") if class_token else x
        (x,) = parts.encoded(b, x, [layers])
        for at in range(layers, config.layers):
            with b.scope(f"{_NAMES.layers}.{at}."):
                layer(b, [at], parts.ENCODER_LAYER, x)
        if config.vision_use_head:
            _pooling_head(b, x)
    return x


def _pooling_head(b: DecoderBuilder, x: Ref) -> None:
    """Write SigLIP's pooling head. Only its weights matter, since no language model reads its result."""
    hidden = b.spec.hidden
    with b.scope(f"{_TOWER}.head."):
        b.parameter("probe", (1, 1, hidden))
        b.parameter("attention.in_proj_weight", (3 * hidden, hidden))
        b.parameter("attention.in_proj_bias", (3 * hidden,))
        x = b.normed(b.linear(x, hidden, "attention.out_proj"), "layernorm")
        b.linear(b.linear(x, b.spec.ffn_hidden, "mlp.fc1"), hidden, "mlp.fc2")
