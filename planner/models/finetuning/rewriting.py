"""Adding nodes to a finished graph, and exchanging its tensors."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from planner.graph.ir import Block, Carry, Graph, Node, Tensor
from spmd_rules.notation import rule_for
from spmd_rules.rule import Dims

Exchange = Callable[[Tensor], Tensor]


def new_node(op: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor], whole: str = "", **attrs: Any) -> Node:
    """Make a node of an op that regroups no dimension. It never cuts the factor that is named `whole`."""
    stand_ins: dict[tuple[str, ...], int] = {(): 1}
    shapes = [tuple(stand_ins.setdefault(dim, len(stand_ins) + 1) for dim in tensor.dims) for tensor in inputs]
    rule = rule_for(op, shapes, **attrs)
    uncut = set[str]()

    def by_factor(declared: Dims, tensor: Tensor) -> Dims:
        dims = tuple(tuple(f"{own[0]}__{at}" for at in range(len(dim))) for own, dim in zip(declared, tensor.dims))
        uncut.update(label for label, factor in zip(sum(dims, ()), tensor.factors) if factor == whole)
        return dims

    # A residual, such as dropout's mask, has the labels of the result.
    declared = [*rule.outputs, *[rule.outputs[0]] * (len(outputs) - len(rule.outputs))]
    sides = tuple(map(by_factor, rule.inputs, inputs)), tuple(map(by_factor, declared, outputs))
    refined = replace(rule, inputs=sides[0], outputs=sides[1], whole=frozenset(uncut), sizes={})
    return Node(op, tuple(inputs), tuple(outputs), refined, attrs)


def node_with(node: Node, exchange: Exchange) -> Node:
    return replace(node, inputs=tuple(map(exchange, node.inputs)), outputs=tuple(map(exchange, node.outputs)))


def block_with(block: Block, exchange: Exchange) -> Block:
    carries = tuple(Carry(*map(exchange, carry)) for carry in block.carries)
    return replace(block, nodes=tuple(node_with(node, exchange) for node in block.nodes), carries=carries)


def graph_with(graph: Graph, exchange: Exchange) -> Graph:
    """Replace each tensor of a graph. `exchange` must give the same tensor each time that it is asked for one."""
    return replace(
        graph,
        blocks=tuple((block_with(block, exchange), labels) for block, labels in graph.blocks),
        inputs=tuple(map(exchange, graph.inputs)),
        label=graph.label and exchange(graph.label),
        outputs=tuple(map(exchange, graph.outputs)),
        loss=exchange(graph.loss),
    )


def nodes_with(graph: Graph, change: Callable[[Node], Sequence[Node]]) -> Graph:
    """Put what `change` returns in the place of each node."""
    blocks = [
        (replace(block, nodes=tuple(new for node in block.nodes for new in change(node))), labels)
        for block, labels in graph.blocks
    ]
    return replace(graph, blocks=tuple(blocks))
