"""Completing a sharding from a few annotations, one mesh axis at a time."""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from planner.graph.caching import cached_on_owner
from planner.graph.ir import BATCH, Graph, Node, Sizes, Tensor
from planner.sharding.sharding import Placement, Sharding, node_layouts, ring_axes
from spmd_rules import Mesh
from spmd_rules.layout import Layout
from spmd_rules.mesh import Axes
from spmd_rules.rule import DEFERRED, REPLICATED, Strategy


class Seed(NamedTuple):
    """Along `axis`, this factor of the tensor is cut; with no `slot`, none is."""

    tensor: Tensor
    axis: str
    slot: int | None


def complete(
    graph: Graph,
    mesh: Mesh,
    sizes: Sizes,
    waves: Sequence[Sequence[Seed]],
    held: Mapping[Tensor, Layout] | None = None,
    forced: Mapping[Node, Strategy] | None = None,
    context_style: str = "all-gather",
) -> Sharding:
    """Spread each wave of seeds to a fixed point, forwards and backwards, before the next begins.

    An op takes the first cut that reaches it. Tensors in `held` keep that layout, and `forced` choices stand.
    """
    held, forced = held or {}, forced or {}
    choices: dict[Node, dict[str, str]] = {node: dict(forced.get(node, ())) for node in graph.nodes}
    cuts: dict[Tensor, dict[str, int | None]] = defaultdict(dict)
    for wave in waves:
        _spread(graph, mesh, sizes, wave, choices, cuts)

    order = _nesting_order(mesh, list(held.values()))
    strategies: dict[Node, Strategy] = {}
    for node in reversed(graph.nodes):
        last = dict(forced.get(node, ()))
        strategies[node] = tuple(
            (axis, choices[node].get(axis) or _uncut_choice(graph, node, axis, strategies))
            for axis in (*(axis for axis in order if axis not in last), *last)
        )

    placements = {}
    for tensor in dict.fromkeys((*graph.anchor.values(), *held)):
        uses = [
            (layouts.inputs[at], layouts.input_gradients[at])
            for node, at, _ in _uses(graph)[tensor]
            if at is not None
            for layouts in [node_layouts(node, strategies[node], ring_axes(node, mesh, context_style))]
        ]
        wanted = {value for value, _ in uses}
        spread = [tuple(a for a in order if cuts[tensor].get(a) == slot) for slot in range(len(tensor.factors))]
        value = held.get(tensor) or (wanted.pop() if len(wanted) == 1 else Layout(tuple(spread)))
        pending = {axis for _, gradient in uses for axis in gradient.partial} - {*value.cut_axes, *value.partial}
        placements[tensor] = Placement(value, value.with_partial(list(pending)))
    return Sharding(graph, mesh, strategies, placements, context_style)


@cached_on_owner
def _uses(graph: Graph) -> dict[Tensor, list[tuple[Node, int | None, tuple[str, ...]]]]:
    """List the ops at each tensor, with which input it is (None for an output) and its labels. A carry counts once."""
    uses = defaultdict(list)
    for node in graph.nodes:
        places = (*range(len(node.inputs)), *[None] * len(node.outputs))
        for tensor, at, labels in zip(
            node.inputs + node.outputs, places, node.rule.input_labels + node.rule.output_labels
        ):
            uses[graph.anchor.get(tensor, tensor)].append((node, at, labels))
    return uses


def _spread(
    graph: Graph,
    mesh: Mesh,
    sizes: Sizes,
    wave: Sequence[Seed],
    choices: dict[Node, dict[str, str]],
    cuts: dict[Tensor, dict[str, int | None]],
) -> None:
    queue: deque[Seed] = deque()

    def reach(tensor: Tensor, axis: str, slot: int | None) -> None:
        tensor = graph.anchor.get(tensor, tensor)
        if axis not in cuts[tensor]:
            cuts[tensor][axis] = slot
            queue.append(Seed(tensor, axis, slot))

    for seed in wave:
        reach(*seed)
    while queue:
        tensor, axis, slot = queue.popleft()
        for node, _, labels in _uses(graph)[tensor] if slot is not None else ():
            label = labels[slot or 0]
            if axis in choices[node] or label in node.rule.whole:
                continue
            sharers = [
                (other, names.index(label))
                for other, names in zip(node.inputs + node.outputs, node.rule.input_labels + node.rule.output_labels)
                if label in names
            ]
            parts = mesh.size([axis, *(a for a, chosen in choices[node].items() if chosen == label)])
            settled_weights = (cuts[t].get(axis, at) != at for t, at in sharers if t.kind == "parameter")
            if parts <= sizes[node.factor_of[label]] and not any(settled_weights):
                choices[node][axis] = label
                for other, at in sharers:
                    reach(other, axis, at)


def _uncut_choice(graph: Graph, node: Node, axis: str, later: Mapping[Node, Strategy]) -> str:
    """Work that does not depend on the batch lets partial gradients through, to be reduced with the weights'."""
    if BATCH not in node.outputs[0].factors:
        for reader, at in graph.readers[node.outputs[0]]:
            if axis in node_layouts(reader, later[reader]).input_gradients[at].partial:
                return DEFERRED
    return REPLICATED


def _nesting_order(mesh: Mesh, layouts: Sequence[Layout]) -> Axes:
    """Return the mesh's axes in order, except where a given layout nests them otherwise."""
    order = list(mesh.names)
    for axes in (axes for layout in layouts for axes in layout.cuts):
        for position, axis in zip(sorted(map(order.index, axes)), axes):
            order[position] = axis
    return tuple(order)
