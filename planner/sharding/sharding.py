"""A sharding of a graph: a strategy for each op, and a layout for each tensor that waits between ops."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from planner.graph.caching import cached_on_owner
from planner.graph.ir import SEQ, Graph, Node, Tensor
from planner.ops import OPS
from spmd_rules import Mesh
from spmd_rules.layout import Layout
from spmd_rules.mesh import Axes
from spmd_rules.rule import Layouts, Strategy


class Placement(NamedTuple):
    """A tensor is brought to `value` once, however many ops read it, and their gradients are added in `gradient`."""

    value: Layout
    gradient: Layout


@dataclass(frozen=True, eq=False)
class Sharding:
    """`placements` has an entry for each of `Graph.anchor`'s values, and for any other tensor that is pinned."""

    graph: Graph
    mesh: Mesh
    strategies: Mapping[Node, Strategy]
    placements: Mapping[Tensor, Placement]
    context_style: str = "all-gather"
    searched: bool = False

    def placement(self, tensor: Tensor) -> Placement | None:
        return self.placements.get(self.graph.anchor.get(tensor, tensor))

    def layout(self, tensor: Tensor) -> Layout:
        """Return the layout in which a tensor is kept."""
        if placement := self.placement(tensor):
            return placement.value
        node, at = self.graph.producer[tensor]
        return self.layouts(node).outputs[at]

    def ring(self, node: Node) -> Axes:
        """Return the axes round which this op passes its keys and values."""
        return ring_axes(node, self.mesh, self.context_style)

    def layouts(self, node: Node) -> Layouts:
        return node_layouts(node, self.strategies[node], self.ring(node))


def ring_axes(node: Node, mesh: Mesh, context_style: str) -> Axes:
    on_ring = context_style == "ring" and OPS[node.op].rotates and SEQ in node.inputs[0].factors
    return mesh.axes("cp") if on_ring else ()


@cached_on_owner
def node_layouts(node: Node, strategy: Strategy, ring: Axes = ()) -> Layouts:
    layouts = node.rule.layouts(strategy)
    if not ring:
        return layouts
    # What travels round the ring stays cut, and its gradient comes home complete.
    label = node.labels(OPS[node.op].rotates or "")[0]

    def kept_cut(given: tuple[Layout, ...]) -> tuple[Layout, ...]:
        return tuple(
            layout.with_cut(labels.index(label), ring).with_partial([a for a in layout.partial if a not in ring])
            if label in labels
            else layout
            for layout, labels in zip(given, node.rule.input_labels)
        )

    return layouts._replace(inputs=kept_cut(layouts.inputs), input_gradients=kept_cut(layouts.input_gradients))
