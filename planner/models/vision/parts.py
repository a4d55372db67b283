"""What the towers have in common: patches, their grid, and the encoder's layers."""

from collections.abc import Sequence
from functools import partial, reduce
from math import isqrt, prod
from operator import add
from typing import Any, NamedTuple

from cluster_specs.inputs.errors import InputError
from planner.models.build.tracer import Ref
from planner.models.decoder.parts import DecoderBuilder
from planner.models.decoder.spec import Decoder, LayerKind, Names
from planner.models.decoder.stack import layer
from planner.models.huggingface.config import activation_named
from planner.models.vision.config import VisionConfig

ENCODER_LAYER = LayerKind("attention", "dense")


class Images(NamedTuple):
    """How many of a sample's tokens its images fill, and which parts of the model are not trained."""

    tokens: int
    frozen: tuple[str, ...] = ()


class Digit(NamedTuple):
    """The patches of an image are counted in digits, slowest first, each of which counts along one axis."""

    axis: int
    size: int


def encoder_spec(config: VisionConfig, names: Names, **traits: Any) -> Decoder:
    if config.hidden % config.heads:
        raise InputError(f"the tower's width {config.hidden} does not divide into {config.heads} attention heads.")
    fields: dict[str, Any] = {
        "layers": config.layers,
        "hidden": config.hidden,
        "ffn_hidden": config.intermediate_size or int(config.mlp_ratio * config.hidden),
        "heads": config.heads,
        "kv_heads": config.heads,
        "head_size": config.hidden // config.heads,
        "vocab": 1,
        "max_positions": 1,
        "causal": False,
        "norm": "layer",
        "norm_eps": config.layer_norm_eps,
        "activation": activation_named(config.hidden_act),
        "gated": len(names.mlp_in) == 2,
        "attention_dropout": config.attention_dropout,
        "names": names,
        **dict.fromkeys(("qkv_bias", "attention_out_bias", "mlp_bias"), True),
    }
    return Decoder(**fields | traits)


def rope_theta(config: VisionConfig) -> float:
    theta = (config.rope_parameters or {}).get("rope_theta", config.rope_theta)
    if config.hidden % (4 * config.heads) or not isinstance(theta, int | float) or not 1 < theta < 1e30:
        raise InputError("rotary positions in a grid need heads whose size divides by 4, and a rope_theta above 1.")
    return float(theta)


def squarest(count: int) -> tuple[int, int]:
    """Arrange so many tokens in rows and columns, as nearly square as they allow."""
    rows = next(rows for rows in range(isqrt(count), 0, -1) if count % rows == 0)
    return rows, count // rows


def whole_units(images: Images, tokens_each: int, what: str = "image") -> int:
    if images.tokens % tokens_each:
        raise InputError(
            f"image_tokens: each {what} of this model fills {tokens_each} tokens. Give a multiple of that."
        )
    return images.tokens // tokens_each


def patches_of(b: DecoderBuilder, config: VisionConfig, count: int, rows: int, columns: int) -> Ref:
    """Add the input of so many images a sample, and return [images, patches, channels, pixel rows, pixel columns]."""
    channels, size = config.channels, config.patch_size
    pixels = b.input("pixel_values", ("batch", count, channels, rows * size, columns * size))
    by_patch = b.transpose(b.reshape(pixels, shape=(-1, channels, rows, size, columns, size)), perm=[0, 2, 4, 1, 3, 5])
    return b.reshape(by_patch, shape=(-1, rows * columns, channels, size, size))


def embedded(b: DecoderBuilder, patches: Ref, name: str, bias: bool) -> Ref:
    """A convolution whose stride is its kernel is a product for each patch."""
    within = "cfpq"[: len(patches.shape) - 2]
    weight = b.parameter(f"{name}.weight", (b.spec.hidden, *patches.shape[2:]))
    x = b.einsum(patches, weight, equation=f"ns{within},o{within}->nso", name=name)
    return x + b.parameter(f"{name}.bias", (b.spec.hidden,), "zeros") if bias else x


def class_token(b: DecoderBuilder, x: Ref, name: str) -> Ref:
    return b.expand(b.parameter(name, x.shape[-1:]), shape=(x.shape[0], 1, x.shape[-1]))


def coordinates(b: DecoderBuilder, digits: Sequence[Digit]) -> list[Ref]:
    """Return each patch's place along both axes, each as [patches, 1]."""
    shape = [digit.size for digit in digits]

    def term(at: int) -> Ref:
        stride = prod(later.size for later in digits[at + 1 :] if later.axis == digits[at].axis)
        return b.reshape(b.positions(shape=[shape[at]]) * stride, shape=(-1, *[1] * (len(shape) - at - 1)))

    places = (reduce(add, (term(at) for at, digit in enumerate(digits) if digit.axis == axis)) for axis in (0, 1))
    return [b.reshape(b.expand(place, shape=shape), shape=(-1, 1)) for place in places]


def in_squares(b: DecoderBuilder, x: Ref, rows: int, columns: int, side: int) -> Ref:
    """Regroup [images, patches, features] into [images, squares, patches of a square, features]."""
    if rows % side or columns % side:
        raise InputError(f"{rows} x {columns} patches do not divide into squares of {side}.")
    grid = b.reshape(x, shape=(x.shape[0], rows // side, side, columns // side, side, -1))
    return b.reshape(b.transpose(grid, perm=[0, 1, 3, 2, 4, 5]), shape=(x.shape[0], -1, side * side, x.shape[-1]))


def encoded(b: DecoderBuilder, x: Ref, ends: Sequence[int], grid: Ref | None = None) -> list[Ref]:
    """Run the encoder, and return its state after each of these numbers of layers."""
    states, stops = {0: x}, sorted(set(ends) - {0})
    for start, stop, (name, stem) in zip([0, *stops], stops, b.names_for_layers(len(stops))):
        numbers = range(start, stop)
        body = partial(layer, b, numbers, ENCODER_LAYER, grid=grid)
        states[stop] = b.repeat(name, [f"{stem}{at}" for at in numbers], body, states[start])
    return [states[end] for end in ends]


def per_sample(b: DecoderBuilder, features: Ref, images: Images) -> Ref:
    return b.reshape(features, shape=("batch", images.tokens, -1))
