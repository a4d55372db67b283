"""Pipeline cuts given by hand: `tensor`, or `tensor@consumer` if only some of its readers fall after the cut."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from cluster_specs.inputs.errors import InputError, did_you_mean
from planner.graph.ir import INDEX, Block, Graph, Layer, Node, Tensor

Edge = tuple[str, str]
"""From the op that makes a tensor to one that reads it. Ops are named by their first output."""


def cut_graph(graph: Graph, cuts: Sequence[str | Sequence[str]]) -> tuple[Graph, tuple[int, ...]]:
    """Return the graph with every cut between two layers, and the positions at which its chunks begin and end."""
    stage_of = _stages(graph, [cut.split(",") if isinstance(cut, str) else cut for cut in cuts])
    stages = [{stage_of[graph.resolve(n.outputs[0], layer)] for n in layer.block.nodes} for layer in graph.layers]
    order = [stage for layer_stages in stages for stage in layer_stages]
    if len(order) > len(stages) or order != sorted(order):
        pieces: dict[tuple[int, int], list[Node]] = defaultdict(list)
        for position, layer_nodes in enumerate(_unrolled(graph)):
            for node in layer_nodes:
                pieces[stage_of[node.name], position].append(node)
        runs = sorted(pieces.items())
        blocks = [Block(nodes[-1].name, tuple(nodes), graph.layers[at].block.role) for (_, at), nodes in runs]
        tensors = {tensor.name: tensor for block in blocks for tensor in block.produced}
        outputs = tuple(tensors[graph.names_of(tensor)[-1]] for tensor in graph.outputs)
        graph = replace(graph, blocks=tuple((b, ("",)) for b in blocks), outputs=outputs, loss=tensors[graph.loss.name])
        order = [stage for (stage, _), _ in runs]
    return graph, (*(order.index(stage) for stage in range(len(cuts) + 1)), len(order))


def _stages(graph: Graph, cuts: Sequence[Sequence[str]]) -> dict[str, int]:
    """Find each op's stage. Without the cut edges the graph falls into parts, each after the cuts that lead to it."""
    import networkx

    op_of: dict[str, str] = {}
    readers: dict[str, list[str]] = {}
    for layer in graph.layers:
        for node in layer.block.nodes:
            name = graph.resolve(node.outputs[0], layer)
            op_of |= {graph.resolve(tensor, layer): name for tensor in node.outputs}
            for operand in node.inputs:
                readers.setdefault(graph.resolve(operand, layer), []).append(name)
    severed = [{edge for entry in cut for edge in _edges(entry.strip(), op_of, readers)} for cut in cuts]
    every_cut = set().union(*severed)
    flow: networkx.Graph[str] = networkx.Graph()
    flow.add_nodes_from(op_of.values())
    flow.add_edges_from((op_of[t], op) for t in op_of for op in readers.get(t, ()) if (t, op) not in every_cut)
    part_of = {op: index for index, part in enumerate(networkx.connected_components(flow)) for op in part}

    stage_of_part: dict[int, int] = {}
    for index, edges in enumerate(severed):
        for tensor, reader in sorted(edges):
            if part_of[op_of[tensor]] == part_of[reader]:
                path = " - ".join(networkx.shortest_path(flow, op_of[tensor], reader))
                raise InputError(
                    f"cut {index + 1} does not separate the graph: this path crosses it: {path}. Cut that too."
                )
            stage_of_part.setdefault(part_of[op_of[tensor]], index)
            stage_of_part[part_of[reader]] = index + 1
    stage_of = {op: stage_of_part.get(part, 0) for op, part in part_of.items()}
    for tensor, reader in sorted(every_cut):
        if stage_of[op_of[tensor]] >= stage_of[reader]:
            raise InputError(f"cuts: {tensor} does not lead to a later stage. List the cuts in the order of the model.")
    if empty := set(range(len(cuts) + 1)) - set(stage_of.values()):
        raise InputError(f"cuts: stage {min(empty)} would be empty. Give each cut once, with at least one tensor.")
    return stage_of


def _edges(entry: str, op_of: dict[str, str], readers: dict[str, list[str]]) -> list[Edge]:
    tensor, *consumers = entry.split("@")
    if tensor not in op_of or tensor not in readers:
        known = [name for name in op_of if name in readers]
        raise InputError(
            f"cuts: {tensor!r} is no tensor that one op makes and another reads.{did_you_mean(tensor, known)}"
        )
    for consumer in consumers:
        if op_of.get(consumer) not in readers[tensor]:
            raise InputError(f"cuts: {consumer!r} does not read {tensor}.{did_you_mean(consumer, readers[tensor])}")
    return [(tensor, reader) for reader in [op_of[consumer] for consumer in consumers] or readers[tensor]]


def _unrolled(graph: Graph) -> list[list[Node]]:
    """Copy each layer's ops, with tensors of its own."""
    tensors = {name: tensor for name, tensor in graph.tensors.items() if INDEX not in name}

    def own(tensor: Tensor, layer: Layer) -> Tensor:
        name = graph.resolve(tensor, layer)
        return tensors.setdefault(name, replace(tensor, name=name))

    def copy(node: Node, layer: Layer) -> Node:
        attrs = {key: x["by_repeat"][layer.repeat] if isinstance(x, dict) else x for key, x in node.attrs.items()}
        inputs, outputs = (tuple(own(tensor, layer) for tensor in side) for side in (node.inputs, node.outputs))
        return Node(node.op, inputs, outputs, node.rule, attrs)

    return [[copy(node, layer) for node in layer.block.nodes] for layer in graph.layers]
