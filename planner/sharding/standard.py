"""The standard layouts, for any model: a few seeds for each role, and propagation does the rest."""

from collections import defaultdict
from math import gcd, prod

from cluster_specs.inputs.errors import InputError
from planner.graph.caching import cached_on_owner
from planner.graph.ir import BATCH, SEQ, Graph, Node, Sizes, Tensor
from planner.ops import OPS
from planner.ops.analysis import whole_factors
from planner.sharding.propagation import Seed, complete
from planner.sharding.sharding import Sharding
from spmd_rules import Mesh
from spmd_rules.mesh import Axes
from spmd_rules.rule import Strategy

_LARGE_SHARE = 1 / 32  # of the largest weight


@cached_on_owner
def standard_sharding(
    graph: Graph, mesh: Mesh, seq_len: int | None, sequence_parallel: bool, context_style: str
) -> Sharding:
    """dp cuts the batch and cp the sequence. tp cuts the weights, and with `sequence_parallel` what lies between."""
    sizes = {**graph.sizes, SEQ: seq_len or 1}
    if BATCH not in graph.fixed:
        sizes[BATCH] = mesh.size(mesh.axes("dp"))
    activations = [tensor for tensor in graph.tensors.values() if tensor.kind != "parameter"]
    between_blocks = [tensor for tensor in activations if tensor in graph.exported]

    def seeds(tensors: list[Tensor], role: str, factor: str) -> list[Seed]:
        having = [tensor for tensor in tensors if factor in tensor.factors]
        return [Seed(tensor, axis, tensor.factors.index(factor)) for tensor in having for axis in mesh.axes(role)]

    weights, forced = size_dependent_choices(graph, mesh, context_style)
    waves = [list(weights), seeds(activations, "dp", BATCH), seeds(activations, "cp", SEQ)]
    if sequence_parallel:
        waves.append(seeds(between_blocks, "tp", SEQ))
    return complete(graph, mesh, sizes, waves, forced=dict(forced), context_style=context_style)


def size_dependent_choices(
    graph: Graph, mesh: Mesh, context_style: str
) -> tuple[tuple[Seed, ...], tuple[tuple[Node, Strategy], ...]]:
    """Choose how weights and heads are cut. Meshes with the same axes that agree in this are sharded alike."""
    roles = {role: mesh.axes(role) for role in ("tp", "etp", "ep")}
    sized = {axis: mesh.sizes[axis] if axis in roles["tp"] + roles["etp"] else 1 for axis in sum(roles.values(), ())}
    weights = _weight_seeds(graph, Mesh(list(sized.values()), list(sized), roles))
    if context_style != "all-to-all":
        return weights, ()
    return weights, tuple((node, _by_heads(node, mesh, graph.sizes, weights)) for node in _main_attention(graph))


@cached_on_owner
def _main_attention(graph: Graph) -> list[Node]:
    """Find the attention over the sequence, which a vision tower's is not. Without any, all attention counts."""
    attention = [node for node in graph.nodes if OPS[node.op].rotates]
    return [node for node in attention if SEQ in node.inputs[0].factors] or attention


@cached_on_owner
def large_weights(graph: Graph) -> frozenset[Tensor]:
    """Find the weights that tensor parallelism must split."""
    matrices = [tensor for tensor in graph.parameters if _is_matrix(tensor)]
    matrices = [tensor for tensor in matrices if not _is_table_of_positions(graph, tensor)]
    elements = {tensor: tensor.elements(graph.sizes) * len(graph.names_of(tensor)) for tensor in matrices}
    least = _LARGE_SHARE * max(elements.values(), default=0)
    return frozenset(tensor for tensor in matrices if elements[tensor] >= least)


def _is_table_of_positions(graph: Graph, weight: Tensor) -> bool:
    sliced = all(node.op == "slice" for node, _ in graph.readers[weight])
    return sliced or any(table == weight.dims[0] for _, table in graph.bounds)


@cached_on_owner
def expert_factors(graph: Graph) -> frozenset[str]:
    return frozenset(node.outputs[0].factors[0] for node in graph.nodes if node.op == "dispatch")


@cached_on_owner
def expert_weights(graph: Graph) -> frozenset[Tensor]:
    experts = expert_factors(graph)
    return frozenset(tensor for tensor in graph.parameters if len(tensor.dims) > 2 and experts & set(tensor.factors))


@cached_on_owner
def fewest_heads(graph: Graph) -> int:
    """Count the heads of the attention that has the fewest, or return 0 if there is none."""
    return min((prod(_heads(graph, node)) for node in _main_attention(graph)), default=0)


def _heads(graph: Graph, attention: Node) -> tuple[int, ...]:
    """Count the key heads, and the query heads of each."""
    return tuple(prod(graph.sizes[attention.factor_of[x]] for x in attention.labels(y)) for y in ("kv", "g"))


@cached_on_owner
def head_breaks(graph: Graph, tp: int, cp: int, context_style: str) -> tuple[int, ...]:
    """Find the device counts at which the axes that shard the key heads give way to those that shard a group's."""
    if not _main_attention(graph):
        return ()
    key_heads, group = _heads(graph, _main_attention(graph)[0])
    rest = tp // gcd(tp, key_heads)
    inner_tp = rest if rest < tp and (group % rest == 0 or (tp > key_heads and group >= rest)) else 1
    inner_cp = cp // gcd(cp, key_heads // gcd(tp, key_heads)) if context_style == "all-to-all" else 1
    return inner_tp, tp * inner_cp


@cached_on_owner
def _weight_seeds(graph: Graph, mesh: Mesh) -> tuple[Seed, ...]:
    """Cut factors that no op needs whole, and never two of one weight by one axis.

    A factor is shared by the weight that makes it and the weight that consumes it, so this gives Megatron's pairs of
    a column and a row split without knowing of them.
    """
    matrices = _matrices_in_order(graph)
    positions = {factor for _, table in graph.bounds for factor in table}
    unsuitable = whole_factors(graph) | positions | {SEQ} | {f for tensor in graph.inputs for f in tensor.factors}
    experts = expert_factors(graph)
    chosen: dict[str, set[str]] = {axis: set() for axis in mesh.names}
    paired: dict[str, set[str]] = {axis: set() for axis in mesh.names}
    seeds = []
    for weight in matrices:
        routed = weight in expert_weights(graph)
        cuts: dict[str, Axes] = {}
        if routed:
            cuts[next(factor for factor in weight.factors if factor in experts)] = mesh.axes("ep")
        preferred = _outputs_first(graph, weight)
        axes = mesh.axes("etp" if routed else "tp")
        for axis in axes:
            factor = next((factor for factor in preferred if factor in chosen[axis]), None)
            if factor is None:
                free = [f for f in preferred if f not in unsuitable and f not in paired[axis]]
                if factor := _roomiest(free, cuts, axis, mesh, graph.sizes):
                    chosen[axis].add(factor)
                    paired[axis] |= _partners(graph)[factor]
            if factor:
                cuts[factor] = (*cuts.get(factor, ()), axis)
        if weight in large_weights(graph) and not any(axis in cut for cut in cuts.values() for axis in axes):
            for axis in axes:
                if factor := _roomiest([f for f in preferred if f not in experts], cuts, axis, mesh, graph.sizes):
                    cuts[factor] = (*cuts.get(factor, ()), axis)
        seeds += [Seed(weight, axis, weight.factors.index(factor)) for factor, cut in cuts.items() for axis in cut]
    return tuple(seeds)


@cached_on_owner
def _matrices_in_order(graph: Graph) -> list[Tensor]:
    """Order the matrices as data flows through them, and by size where they lie side by side."""
    order: dict[Tensor, tuple[int, int, int]] = {}
    for position, (block, _) in enumerate(graph.blocks):
        depth: dict[Tensor, int] = {}
        for node in block.nodes:
            before = max((depth.get(tensor, 0) for tensor in node.inputs), default=0)
            matrices = [tensor for tensor in node.inputs if tensor.kind == "parameter" and _is_matrix(tensor)]
            depth |= dict.fromkeys(node.outputs, before + 1 if matrices else before)
            for matrix in matrices:
                order.setdefault(matrix, (position, before, -matrix.elements(graph.sizes)))
    return sorted(order, key=order.__getitem__)


@cached_on_owner
def _partners(graph: Graph) -> dict[str, set[str]]:
    """For each factor, find the factors of all the matrices that have it."""
    partners: dict[str, set[str]] = defaultdict(set)
    for matrix in _matrices_in_order(graph):
        for factor in matrix.factors:
            partners[factor].update(matrix.factors)
    return partners


def _is_matrix(tensor: Tensor) -> bool:
    return len([dim for dim in tensor.dims if dim]) > 1


def _outputs_first(graph: Graph, weight: Tensor) -> list[str]:
    """Order a weight's factors by preference: an embedding's rows first, and otherwise the column-parallel split."""
    node, at = graph.readers[weight][0]
    summed = {node.factor_of[label] for label in node.rule.input_labels[at] if label in node.rule.reduced}
    return sorted(weight.factors, key=lambda factor: (factor in summed) != bool(OPS[node.op].lookup))


def _roomiest(factors: list[str], cuts: dict[str, Axes], axis: str, mesh: Mesh, sizes: Sizes) -> str | None:
    """Choose the first factor that needs next to no padding if the axis cuts it too, or else the one needing least."""
    parts = {factor: mesh.size((*cuts.get(factor, ()), axis)) for factor in factors}
    waste = {factor: round(-sizes[factor] % n / sizes[factor], 2) for factor, n in parts.items() if n <= sizes[factor]}
    return min(waste, key=waste.__getitem__, default=None)


def _by_heads(node: Node, mesh: Mesh, sizes: Sizes, weights: tuple[Seed, ...]) -> Strategy:
    """Under all-to-all context parallelism, the context axes shard the heads that tp has left, inside attention."""
    taken = {(seed.axis, seed.tensor.factors[seed.slot or 0]) for seed in weights}
    strategy: Strategy = ()
    for axis in mesh.axes("cp"):
        for label in node.labels("kv") + node.labels("g"):
            earlier = [a for a, factor in taken if factor == node.factor_of[label]] + [
                a for a, x in strategy if x == label
            ]
            if sizes[node.factor_of[label]] % mesh.size([*earlier, axis]) == 0:
                strategy += ((axis, label),)
                break
        else:
            raise InputError(
                "all-to-all context parallelism needs heads that divide by tp x cp. Use context_style: ring."
            )
    return strategy
