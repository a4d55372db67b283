"""Facts about a graph that follow from its ops."""

from collections.abc import Iterator, Sequence
from math import prod

import numpy as np

from cluster_specs.inputs.errors import InputError
from planner.graph.caching import cached_on_owner
from planner.graph.factors import Dim
from planner.graph.ir import BATCH, SEQ, Array, Graph, Node, Sizes, Tensor
from planner.ops import OPS
from planner.ops.local_op import LocalOp, ShapeEnv
from planner.ops.op import Gradient
from spmd_rules import Mesh


@cached_on_owner
def gradients_of(node: Node) -> Sequence[Gradient]:
    return OPS[node.op].gradients(node)


@cached_on_owner
def needs_gradient(graph: Graph) -> frozenset[Tensor]:
    """Find the tensors on a differentiable path from a trainable parameter to the loss."""
    edges = [
        (node.inputs[position], output)
        for node in graph.nodes
        for gradient in gradients_of(node)
        for position in gradient.of
        for output in OPS[node.op].results(node)
        if node.inputs[position].is_float and output.is_float
    ]
    edges += graph.handovers
    trainable = {tensor for tensor in graph.parameters if tensor.trainable}
    return frozenset(_reached(trainable, edges) & _reached({graph.loss}, [(b, a) for a, b in reversed(edges)]))


def _reached(found: set[Tensor], edges: list[tuple[Tensor, Tensor]]) -> set[Tensor]:
    count = -1
    while count != len(found):
        count = len(found)
        for source, target in edges:
            if source in found:
                found.add(target)
    return found


@cached_on_owner
def whole_factors(graph: Graph) -> frozenset[str]:
    """Find the factors that some op cannot shard. The result of a slice can be sharded freely, so it does not count."""
    return frozenset(
        node.factor_of[label]
        for node in graph.nodes
        for label in node.rule.whole
        if not ((node.op == "slice" or node.attrs.get("apart")) and label in sum(node.rule.output_labels, ()))
    )


def sums_of_parts(graph: Graph) -> list[tuple[Dim, list[Dim]]]:
    """List each dimension that is split into parts of their own factors, with those parts. Later splits come first."""
    splits = [(node, node.attrs.get("axis", 0)) for node in reversed(graph.nodes) if node.attrs.get("apart")]
    return [(node.inputs[0].dims[axis], [part.dims[axis] for part in node.outputs]) for node, axis in splits]


def _mixes(node: Node, factor: str) -> bool:
    paired = node.outputs[0].factors.count(factor) > 1
    return paired or any(node.factor_of[label] == factor for label in (*node.rule.whole, *node.rule.reduced))


def _loss_terms(graph: Graph, total: Tensor) -> set[Tensor]:
    """A loss may be a sum of means, each of which can be taken micro-batch by micro-batch."""
    node, _ = graph.producer[total]
    return {term for x in node.inputs for term in _loss_terms(graph, x)} if node.op == "add" else {total}


@cached_on_owner
def mixes_samples(graph: Graph) -> str | None:
    """Say why the batch cannot be split into micro-batches, if it cannot."""
    first = graph.outputs[0]
    own_loss = graph.loss_name == "identity" and not first.factors
    if BATCH in graph.fixed or not (own_loss or any(dim[:1] == (BATCH,) for dim in first.dims)):
        return "its batch dimension is sliced, regrouped or summed"
    terms = _loss_terms(graph, graph.loss)
    nodes = (node for node in graph.nodes if node.op != "batch_mean" and node.outputs[0] not in terms)
    mixing = (node for node in nodes if _mixes(node, BATCH))
    averaging = [node for node in graph.nodes if own_loss and node.op == "mean"]
    return next(
        (
            f"{node.name} mixes samples"
            for node in mixing
            if not (node in averaging and _is_term(graph, node.outputs[0]))
        ),
        None,
    )


def _is_term(graph: Graph, number: Tensor) -> bool:
    """Tell whether the loss is linear in this number, or it only weighs others, as a count of labels does.

    The mean of the micro-batches' losses then stands for that of the whole batch.
    """
    trained = needs_gradient(graph)

    def is_linear(node: Node, at: int) -> bool:
        others = {other for other, tensor in enumerate(node.inputs) if tensor in trained}
        return node.op in ("cast", "shift") or any(at in group and others <= set(group) for group in node.rule.linear)

    return not number.factors and all(
        (number not in trained or is_linear(node, at)) and _is_term(graph, node.outputs[0])
        for node, at in graph.readers[number]
    )


@cached_on_owner
def has_sequence(graph: Graph) -> bool:
    """Tell whether some tensor has the sequence as a dimension. None has in a model that regroups its tokens."""
    return any(SEQ in tensor.factors for tensor in graph.tensors.values())


@cached_on_owner
def sequence_length(graph: Graph) -> int | None:
    """Count a sample's tokens. Under joint attention they are several stretches, each as long as the factor `seq`."""
    queries = [node.inputs[0].dims[1] for node in graph.nodes if node.op == "attention" and SEQ in graph.fixed]
    lengths = (prod(graph.sizes[factor] for factor in dim) for dim in queries if dim[-1:] == (SEQ,))
    return max(lengths, default=graph.sizes.get(SEQ))


@cached_on_owner
def can_cut_context(graph: Graph) -> bool:
    """Tell whether tokens may be dealt to devices in any order, since only ops that know their positions mix them."""
    mixing = (node for node in graph.nodes for label in node.rule.whole if node.factor_of[label] == SEQ)
    return has_sequence(graph) and all(OPS[node.op].knows_positions for node in mixing)


def forward_matmul_flops(graph: Graph, sizes: Sizes) -> int:
    """Count two for each multiply-add, and attention without the causal discount, as PyTorch's counter does."""
    return _matmul_flops(graph, tuple(sizes.items()), False)


def training_matmul_flops(graph: Graph, sizes: Sizes) -> int:
    """Count the forward and the backward pass, but leave out the attention that causality or a window hides."""
    return _matmul_flops(graph, tuple(sizes.items()), True)


@cached_on_owner
def _matmul_flops(graph: Graph, sizes: tuple[tuple[str, int], ...], training: bool) -> int:
    shape_env, flops = ShapeEnv(dict(sizes), Mesh(())), 0.0
    for block, labels in graph.blocks:
        for node in block.nodes:
            op, local_op = OPS[node.op], LocalOp(node, (), shape_env)
            flops += (
                len(labels) * op.flops(local_op) * (op.unmasked(local_op) * _passes(graph, node) if training else 1)
            )
    return round(flops)


def _passes(graph: Graph, node: Node) -> int:
    """A product runs once forward and twice backward, but a frozen weight needs no gradient."""
    if node.outputs[0] not in needs_gradient(graph):
        return 1
    return 2 if any(tensor.kind == "parameter" and not tensor.trainable for tensor in node.inputs) else 3


@cached_on_owner
def heads_and_routers(graph: Graph) -> frozenset[Node]:
    """Find the last products before the model's outputs, and before each choice of experts."""
    choices = [node.inputs[0] for node in graph.nodes if node.op == "top_k_mask"]
    logits = [node.inputs[0] for node in graph.nodes if node.op == "softmax_terms"]
    pending, seen, found = [*graph.outputs, *logits, *choices], set[Tensor](), set[Node]()
    while pending:
        tensor = pending.pop()
        if tensor in seen or tensor not in graph.producer:
            continue
        seen.add(tensor)
        node, _ = graph.producer[tensor]
        if OPS[node.op].heavy:
            found.add(node)
        elif len(activations := [x for x in node.inputs if x in graph.producer]) == 1:
            pending += activations  # where two activations meet, as in a residual sum, a layer ends and not a head
    return frozenset(found)


def looked_up(graph: Graph, tensor: Tensor, ids: Array, sizes: Sizes) -> Iterator[tuple[Array, int]]:
    """Yield each part of these ids that indexes a table, with that table's rows. A column may have its own table."""
    for node, at in graph.readers.get(tensor, ()):
        op, local_op = OPS[node.op], LocalOp(node, (), ShapeEnv(sizes, Mesh(())))
        if op.lookup and op.lookup.indices == at:
            yield np.where(ids == node.attrs.get("ignore_index"), 0, ids), local_op.count(op.lookup.rows(node))
        elif op.rearranges:
            parts = op.kernel(local_op, ids)
            for output, part in zip(node.outputs, parts if isinstance(parts, tuple) else [parts]):
                yield from looked_up(graph, output, part, sizes)


def check_ids(graph: Graph, tensor: Tensor, given: Array, sizes: Sizes, name: str) -> None:
    for ids, limit in looked_up(graph, tensor, given, sizes):
        if not 0 <= ids.min() <= ids.max() < limit:
            stray = ids.min() if ids.min() < 0 else ids.max()
            raise InputError(f"{name} holds the id {stray}, but ids must be from 0 to {limit - 1}.")


def unsupported_ops(graph: Graph) -> list[str]:
    """Name the ops that an importer had no rule for."""
    return sorted({node.attrs["name"] for node in graph.nodes if node.op == "opaque"})


@cached_on_owner
def hidden_matrices(graph: Graph) -> frozenset[Tensor]:
    """Find the weights of the layers' matrix products, which are what Muon updates. Experts are a stack of them."""
    layers = (block for block, _ in graph.blocks if block.role == "layer")
    products = (node for block in layers for node in block.nodes if node.op in ("matmul", "einsum"))
    return frozenset(x for node in products for x in node.inputs if x.trainable and len(x.dims) > 1)
