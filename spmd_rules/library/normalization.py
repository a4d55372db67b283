"""Ops that need statistics of a whole dimension, which therefore cannot be cut."""

from typing import Any

from spmd_rules.notation import Shape, axis_of, declare, dim_labels, rule_of, written
from spmd_rules.rule import Rule


@rule_of("softmax", "log_softmax", "cumsum")
def along_axis(shapes: list[Shape], axis: int = -1) -> Rule:
    labels = dim_labels(len(shapes[0]))
    return declare(f"{written(labels)} -> {written(labels)}", shapes, [labels[axis_of(axis, len(labels))]])


@rule_of("layer_norm", "rms_norm")
def trailing_norm(shapes: list[Shape], axis: int = -1, **_: Any) -> Rule:
    """The inputs are x, and optionally a scale and a bias that are shaped like x from `axis` on."""
    labels = dim_labels(len(shapes[0]))
    normed = labels[axis_of(axis, len(labels)) :]
    return declare(f"{written(labels, *[normed] * len(shapes[1:3]))} -> {written(labels)}", shapes, normed)


@rule_of("group_norm")
def group_norm(shapes: list[Shape], groups: int, **_: Any) -> Rule:
    """x is [batch, channels, ...], and a scale and a bias may follow. Channels can be cut between groups."""
    notation = f"n (g c) ...{', (g c)' * len(shapes[1:3])} -> n (g c) ..."
    return declare(notation, shapes, whole="c ...", fixed="g", sizes={"g": groups})


@rule_of("batch_norm")
def batch_norm(shapes: list[Shape], training: bool = True, **_: Any) -> Rule:
    """x is [batch, channels, ...]. A scale, a bias, and the running mean and variance may follow."""
    notation = f"n c ...{', c' * len(shapes[1:5])} -> n c ..."
    return declare(notation, shapes, whole="n ..." if training else "", no_gradient=(3, 4))


@rule_of("cross_entropy")
def cross_entropy(shapes: list[Shape], axis: int = -1) -> Rule:
    """Logits and integer labels give a loss for each label."""
    logits = dim_labels(len(shapes[0]))
    classes = logits[axis_of(axis, len(logits))]
    rest = [label for label in logits if label != classes]
    return declare(f"{written(logits, rest)} -> {written(rest)}", shapes, [classes], no_gradient=(1,))
