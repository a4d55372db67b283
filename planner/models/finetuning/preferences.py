"""DPO: a sample is a chosen and a rejected sequence, which the model and a frozen reference model both read.

The reference runs in the model's own blocks, so it is cut into stages and sharded with them.
"""

from dataclasses import replace

import numpy as np

from cluster_specs.inputs.errors import InputError
from planner.graph.ir import BATCH, SEQ, Graph, Node, Tensor
from planner.models.finetuning.rewriting import block_with, graph_with, new_node, nodes_with
from spmd_rules.rule import Dims, Rule

PAIR = "pair"
"""The factor after the batch. A batch has each chosen sequence and then its rejected one."""

REFERENCE = "reference."
"""The names of the reference model's tensors begin with this."""

BETA = 0.1  # as in TRL; it changes no cost
_DROPOUT_RATES = {"dropout": "rate", "attention": "dropout"}


def with_preference_loss(graph: Graph, shares_weights: bool) -> Graph:
    """Rewrite a language model for DPO. If the reference `shares_weights`, as under LoRA, it has no copy of them."""
    logits = graph.outputs[0]
    if graph.loss_name != "cross_entropy" or logits.dims[:-1] != ((BATCH,), (SEQ,)) or BATCH in graph.fixed:
        raise InputError(f"objective: dpo needs a language model with a cross-entropy loss, and {graph.name} is none.")
    if graph.producer[graph.loss][0].op == "add":
        raise InputError(f"objective: dpo takes no balancing loss. Set output_router_logits to false for {graph.name}.")
    graph = nodes_with(_in_pairs(graph), lambda node: [_without_dropout(node)])
    twins = {
        tensor: replace(tensor, name=REFERENCE + tensor.name, trainable=False, buffer=tensor.kind == "parameter")
        for tensor in graph.tensors.values()
        if tensor.kind == "activation" or (tensor.kind == "parameter" and not shares_weights)
    }
    mean, _ = graph.producer[graph.loss]
    (token_loss,) = mean.inputs
    signs = Tensor("loss.signs", ((PAIR,),), kind="constant")
    blocks = []
    for block, labels in graph.blocks:
        own = replace(block, nodes=tuple(node for node in block.nodes if node is not mean))
        twin = block_with(own, lambda tensor: twins.get(tensor, tensor))
        closing = _loss_nodes(token_loss, twins[token_loss], signs, graph.loss) if mean in block.nodes else []
        blocks.append(
            (replace(own, nodes=(*twin.nodes, *own.nodes, *closing), carries=twin.carries + own.carries), labels)
        )
    constants = {**graph.constants, signs.name: np.array([BETA, -BETA])}
    return replace(graph, blocks=tuple(blocks), loss_name="dpo", constants=constants)


def _in_pairs(graph: Graph) -> Graph:
    def paired(dims: Dims, factor_of: dict[str, str], second: str) -> Dims:
        """Follow each label of the batch by another, which `second` names."""
        return tuple(
            tuple(new for x in dim for new in ((x, second.format(x)) if factor_of.get(x) == BATCH else (x,)))
            for dim in dims
        )

    def with_paired_rule(node: Node) -> list[Node]:
        inputs, outputs = (
            tuple(paired(dims, node.factor_of, "{}__pair") for dims in side)
            for side in (node.rule.inputs, node.rule.outputs)
        )
        uncut = {f"{label}__pair" for label, factor in node.factor_of.items() if factor == BATCH}
        return [replace(node, rule=replace(node.rule, inputs=inputs, outputs=outputs, whole=node.rule.whole | uncut))]

    longer = {t: replace(t, dims=paired(t.dims, {BATCH: BATCH}, PAIR)) for t in graph.tensors.values()}
    graph = graph_with(nodes_with(graph, with_paired_rule), longer.__getitem__)
    return replace(graph, sizes={**graph.sizes, PAIR: 2}, fixed=graph.fixed | {PAIR})


def _without_dropout(node: Node) -> Node:
    """The two models must agree before the first step, so TRL turns dropout off."""
    key = _DROPOUT_RATES.get(node.op)
    return replace(node, attrs={**node.attrs, key: 0.0}) if key and node.attrs.get(key) else node


def _loss_nodes(token_loss: Tensor, reference_loss: Tensor, signs: Tensor, loss: Tensor) -> list[Node]:
    """The loss is -log sigmoid of the margin by which the model prefers the chosen sequence more than the reference."""

    def named(name: str, *dims: tuple[str, ...]) -> Tensor:
        return replace(token_loss, name=f"loss.{name}", dims=dims)

    gains, rewards = named("gains", *token_loss.dims), named("rewards", (BATCH, PAIR))
    by_pair, signed = named("by_pair", (BATCH,), (PAIR,)), named("signed", (BATCH,), (PAIR,))
    margin, chance, logarithm, each = (named(name, (BATCH,)) for name in ("margin", "chance", "logarithm", "each"))
    regrouping = Rule(((("b", "p"),),), ((("b",), ("p",)),), whole=frozenset({"p"}), linear=((0,),))
    return [
        new_node("sub", [reference_loss, token_loss], [gains], PAIR),
        new_node("sum", [gains], [rewards], PAIR, axes=[1]),
        Node("reshape", (rewards,), (by_pair,), regrouping, {}),
        new_node("mul", [by_pair, signs], [signed], PAIR),
        new_node("sum", [signed], [margin], PAIR, axes=[1]),
        new_node("sigmoid", [margin], [chance]),
        new_node("log", [chance], [logarithm]),
        new_node("neg", [logarithm], [each]),
        new_node("mean", [each], [loss]),
    ]
