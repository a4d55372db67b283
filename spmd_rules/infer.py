"""From the layouts of some of an op's tensors to the layouts of all of them."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from math import prod
from typing import Any

from spmd_rules.errors import ShardingError
from spmd_rules.layout import Layout
from spmd_rules.mesh import Axes, Mesh
from spmd_rules.notation import Shape, rule_for
from spmd_rules.rule import DEFERRED, PARTIAL, Dims, Rule, Strategy
from spmd_rules.spec import TensorSpec


@dataclass(frozen=True)
class Inference:
    """The layout that each tensor passed must be given, and the layouts that result."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]


def infer_forward(op: str, mesh: Mesh, inputs: Sequence[TensorSpec], **attrs: Any) -> Inference:
    """Follow the inputs' layouts. Where they conflict, the larger tensor keeps its own."""
    _check_types(mesh, inputs)
    rule = rule_for(op, [spec.shape for spec in inputs], **attrs)
    strategy = _follow(rule, mesh, inputs, rule.inputs)
    partial_op = rule.reduction if any(label in rule.reduced for _, label in strategy) else None
    for position, spec in enumerate(inputs):
        group = next((i for i, group in enumerate(rule.linear) if position in group), None)
        if group is not None and spec.partial_op in rule.commutes and partial_op in (None, spec.partial_op):
            partial_op = spec.partial_op
            strategy += tuple((axis, f"{PARTIAL}{group}") for axis in _unused(spec.layout(mesh).partial, strategy))
    return _values(rule, mesh, strategy, partial_op or "sum")


def infer_reverse(
    op: str, mesh: Mesh, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec], **attrs: Any
) -> Inference:
    """Follow the outputs' layouts, changing those that the op cannot produce. Only the inputs' shapes are read."""
    _check_types(mesh, inputs, outputs)
    rule = rule_for(op, [spec.shape for spec in inputs], **attrs)
    _check_shapes(op, "outputs", outputs, rule)
    strategy = _follow(rule, mesh, outputs, rule.outputs)
    partial_op = outputs[0].partial_op or "sum"
    for axis in _unused(outputs[0].layout(mesh).partial, strategy):
        options = [(*strategy, (axis, label)) for label in rule.reduced if partial_op == rule.reduction]
        options = [option for option in options if _expressible(rule, mesh, option) == option]
        if rule.linear and partial_op in rule.commutes:
            options.append((*strategy, (axis, f"{PARTIAL}0")))
        strategy = next(iter(options), strategy)
    return _values(rule, mesh, strategy, partial_op)


def infer_grad(op: str, mesh: Mesh, inputs: Sequence[TensorSpec], **attrs: Any) -> Inference:
    """Given the op's inputs and then its outputs' gradients, find the gradients of the differentiable inputs."""
    _check_types(mesh, inputs)
    rule = _rule_of_leading(op, [spec.shape for spec in inputs], attrs)
    count = len(rule.inputs)
    _check_shapes(op, "output gradients", inputs[count:], rule)
    strategy = _follow(rule, mesh, inputs, rule.inputs + rule.outputs)
    if inputs[count].partial_op == "sum":
        strategy += tuple((axis, DEFERRED) for axis in _unused(inputs[count].layout(mesh).partial, strategy))
    layouts = rule.layouts(strategy)
    gradients = _specs(rule, mesh, rule.inputs, layouts.input_gradients)
    return Inference(
        _specs(rule, mesh, rule.inputs + rule.outputs, layouts.inputs + layouts.output_gradients),
        tuple(spec for position, spec in enumerate(gradients) if position not in rule.no_gradient),
    )


def _rule_of_leading(op: str, shapes: list[Shape], attrs: dict[str, Any]) -> Rule:
    """Find the rule for as many of the shapes as the op takes, with at least one left over."""
    try:
        return rule_for(op, shapes[:-1], **attrs)
    except ShardingError:
        for count in range(len(shapes) - 2, 0, -1):
            with suppress(ShardingError):
                if len((rule := rule_for(op, shapes[:count], **attrs)).outputs) == len(shapes) - count:
                    return rule
        raise


def _follow(rule: Rule, mesh: Mesh, specs: Sequence[TensorSpec], tensors: Sequence[Dims]) -> Strategy:
    strategy: Strategy = ()
    for spec, dims in sorted(zip(specs, tensors), key=lambda pair: -prod(pair[0].shape)):
        wanted = strategy
        for dim, axes in zip(dims, spec.layout(mesh).cuts):
            for label, cut in _spread(rule, mesh, dim, axes).items():
                held = _axes_on(label, wanted)
                if label not in rule.whole and cut[: len(held)] == held:
                    wanted += tuple((axis, label) for axis in _unused(cut, wanted))
        strategy = _expressible(rule, mesh, wanted)
    return strategy


def _spread(rule: Rule, mesh: Mesh, dim: tuple[str, ...], axes: Axes) -> dict[str, Axes]:
    """Deal a dimension's axes to its factors: the next factor's turn comes when one is cut down to single elements."""
    cuts: dict[str, Axes] = {}
    labels = list(dim)
    for axis in axes:
        if len(labels) > 1 and mesh.size(cuts.get(labels[0], ())) == rule.sizes[labels[0]]:
            labels.pop(0)
        if labels:
            cuts[labels[0]] = (*cuts.get(labels[0], ()), axis)
    return cuts


def _expressible(rule: Rule, mesh: Mesh, strategy: Strategy) -> Strategy:
    """Drop cuts until each dimension falls into contiguous pieces, which is all that a dims_mapping can say."""

    def parts(label: str) -> int:
        return mesh.size(_axes_on(label, strategy))

    for dim in (dim for dims in rule.inputs + rule.outputs for dim in dims):
        for position, label in enumerate(dim):
            # A mean of local means is the mean only if the pieces are equal.
            even = len(dim) > 1 or (rule.reduction == "mean" and label in rule.reduced)
            fits = rule.sizes[label] % parts(label) == 0 if even else parts(label) <= rule.sizes[label]
            if parts(label) > 1 and not (fits and all(parts(outer) == rule.sizes[outer] for outer in dim[:position])):
                last = _axes_on(label, strategy)[-1]
                return _expressible(rule, mesh, tuple(pair for pair in strategy if pair[0] != last))
    return strategy


def _axes_on(label: str, strategy: Strategy) -> Axes:
    return tuple(axis for axis, choice in strategy if choice == label)


def _unused(axes: Axes, strategy: Strategy) -> Axes:
    return tuple(axis for axis in axes if axis not in dict(strategy))


def _check_types(mesh: object, *sides: object) -> None:
    if not isinstance(mesh, Mesh):
        raise ShardingError(f"the mesh must be a Mesh, such as Mesh((2, 4)), not {mesh!r}")
    for specs in sides:
        if not isinstance(specs, Sequence) or not all(isinstance(spec, TensorSpec) for spec in specs):
            raise ShardingError(f"an op's tensors are a list of TensorSpec, not {specs!r}")


def _check_shapes(op: str, what: str, specs: Sequence[TensorSpec], rule: Rule) -> None:
    given, expected = [spec.shape for spec in specs], [rule.shape(dims) for dims in rule.outputs]
    if given != expected:
        raise ShardingError(f"{op}: the {what} must have the shapes {expected}, not {given}")


def _specs(rule: Rule, mesh: Mesh, tensors: Sequence[Dims], layouts: Sequence[Layout]) -> tuple[TensorSpec, ...]:
    return tuple(
        TensorSpec.of(rule.shape(dims), layout, [len(dim) for dim in dims], mesh)
        for dims, layout in zip(tensors, layouts)
    )


def _values(rule: Rule, mesh: Mesh, strategy: Strategy, partial_op: str) -> Inference:
    layouts = rule.layouts(strategy, partial_op)
    return Inference(_specs(rule, mesh, rule.inputs, layouts.inputs), _specs(rule, mesh, rule.outputs, layouts.outputs))
