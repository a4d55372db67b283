"""An op's sharding rule: its tensors written as labelled factors. Every layout is derived from it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import NamedTuple

from spmd_rules.layout import Layout
from spmd_rules.mesh import Axes

Dims = tuple[tuple[str, ...], ...]

# What an op does along one mesh axis is to cut a label, or one of these.
REPLICATED = "-"  # every device does the same work, forward and backward
DEFERRED = "~"  # the same, but partial gradients pass through, to be reduced further up
PARTIAL = "+"  # "+0", "+1", ...: that group of `Rule.linear` is partial, and so is the output

Strategy = tuple[tuple[str, str], ...]
"""(mesh axis, choice) pairs. Axes that cut one label nest in this order, slowest first."""


class Layouts(NamedTuple):
    inputs: tuple[Layout, ...]
    outputs: tuple[Layout, ...]
    input_gradients: tuple[Layout, ...]
    output_gradients: tuple[Layout, ...]


@dataclass(frozen=True)
class Rule:
    """Each dimension is a product of labels. Tensors that share a label share its cut.

    A label that the outputs lack is reduced: cutting it leaves them partial under `reduction`. A `whole` label is
    never cut. A `fixed` label's size is tied to an attribute or another label, so it cannot be changed by itself.
    `linear` lists the groups of inputs that may be partial together, under any of `commutes`.
    """

    inputs: tuple[Dims, ...]
    outputs: tuple[Dims, ...]
    whole: frozenset[str] = frozenset()
    fixed: frozenset[str] = frozenset()
    reduction: str = "sum"
    linear: tuple[tuple[int, ...], ...] = ()
    commutes: tuple[str, ...] = ("sum", "mean")
    no_gradient: tuple[int, ...] = ()
    sizes: Mapping[str, int] = field(default_factory=dict, compare=False)

    @cached_property
    def input_labels(self) -> tuple[tuple[str, ...], ...]:
        return tuple(sum(dims, ()) for dims in self.inputs)

    @cached_property
    def output_labels(self) -> tuple[tuple[str, ...], ...]:
        return tuple(sum(dims, ()) for dims in self.outputs)

    @cached_property
    def cuttable(self) -> tuple[str, ...]:
        labels = dict.fromkeys(sum(self.input_labels + self.output_labels, ()))
        return tuple(label for label in labels if label not in self.whole)

    @cached_property
    def reduced(self) -> tuple[str, ...]:
        return tuple(label for label in self.cuttable if label not in sum(self.output_labels, ()))

    def shape(self, dims: Dims) -> tuple[int, ...]:
        return tuple(prod(self.sizes[label] for label in dim) for dim in dims)

    def choices(self) -> tuple[str, ...]:
        """List everything that the op can do along one mesh axis."""
        groups = range(len(self.linear)) if "sum" in self.commutes else ()
        return (REPLICATED, DEFERRED, *self.cuttable, *(f"{PARTIAL}{group}" for group in groups))

    def layouts(self, strategy: Strategy, partial_op: str = "sum") -> Layouts:
        """Derive the layouts that the op needs and yields under a strategy, for values and for gradients."""
        cuts: dict[str, Axes] = {}
        passing: dict[str, tuple[int, ...]] = {}
        deferred = []
        for axis, choice in strategy:
            if choice == DEFERRED:
                deferred.append(axis)
            elif choice[0] == PARTIAL:
                passing[axis] = self.linear[int(choice[1:])]
            elif choice != REPLICATED:
                cuts[choice] = (*cuts.get(choice, ()), axis)

        def cut(labels: tuple[str, ...]) -> Layout:
            return Layout(tuple([cuts.get(label, ()) for label in labels]))

        def elsewhere(labels: tuple[str, ...]) -> list[str]:
            return [axis for label, axes in cuts.items() if label not in labels for axis in axes]

        inputs, input_gradients = [], []
        for position, labels in enumerate(self.input_labels):
            partial = [axis for axis, group in passing.items() if position in group]
            factors = [axis for axis, group in passing.items() if position not in group]
            inputs.append(cut(labels).with_partial(partial, partial_op))
            input_gradients.append(cut(labels).with_partial(elsewhere(labels) + deferred + factors))
        op = partial_op if passing else self.reduction
        outputs = [cut(labels).with_partial([*elsewhere(labels), *passing], op) for labels in self.output_labels]
        output_gradients = [cut(labels).with_partial(deferred) for labels in self.output_labels]
        return Layouts(tuple(inputs), tuple(outputs), tuple(input_gradients), tuple(output_gradients))

    def __str__(self) -> str:
        def tensor(dims: Dims) -> str:
            return " ".join(dim[0] if len(dim) == 1 else f"({' '.join(dim)})" for dim in dims) or "."

        return f"{', '.join(map(tensor, self.inputs))} -> {', '.join(map(tensor, self.outputs))}".strip()
