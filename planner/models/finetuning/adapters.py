"""LoRA: the model's weights are frozen, and each targeted linear layer adds the product of two thin matrices."""

from dataclasses import replace
from typing import NamedTuple

from cluster_specs.inputs.errors import warn
from planner.graph.caching import cached_on_owner
from planner.graph.ir import Graph, Node, Tensor
from planner.models.finetuning.rewriting import graph_with, new_node, nodes_with
from planner.models.finetuning.targets import ALL_LINEAR, targeted
from planner.ops.analysis import heads_and_routers

RANK = "lora_rank"
"""The factor that the adapters' matrices share."""

_FIRST, _SECOND = ".lora_A", ".lora_B"

_MAMBA_MODELS = ("falcon_h1", "mamba", "mamba2", "falcon_mamba", "nemotron_h")  # as peft lists them
_ATTENTION_ONLY = frozenset(name for role in "qkvo" for name in (role, f"{role}_proj"))


class Lora(NamedTuple):
    """An adapter's result is multiplied by `scale`, which is peft's `lora_alpha` over the rank."""

    rank: int
    targets: tuple[str, ...] = (ALL_LINEAR,)
    scale: float = 2.0
    dropout: float = 0.0


def lora_of(graph: Graph) -> Lora | None:
    """Return the adapters that a graph has, or that the folder which it came from asks for."""
    saved = graph.origin.get("lora")
    return Lora(**saved | {"targets": tuple(saved["targets"])}) if saved else None


def asking_for(graph: Graph, lora: Lora) -> Graph:
    return replace(graph, origin={**graph.origin, "lora": lora._asdict() | {"targets": list(lora.targets)}})


def with_adapters(graph: Graph, lora: Lora, skipped: frozenset[str] = frozenset()) -> Graph:
    """Freeze the model and add its adapters. The nodes whose names are `skipped` get none."""
    skipped |= {node.name for node in graph.nodes if is_linear(node) and not _takes_adapter(graph, node.inputs[1])}
    frozen = {tensor: replace(tensor, trainable=False) for tensor in graph.parameters}
    graph = graph_with(graph, lambda tensor: frozen.get(tensor, tensor))
    linear = {node: module_of(node.inputs[1]) for node in graph.nodes if is_linear(node) and node.name not in skipped}
    inner = {module for node, module in linear.items() if node not in heads_and_routers(graph)}
    if any(node.op == "dispatch" for node in graph.nodes) and not _ATTENTION_ONLY.issuperset(lora.targets):
        warn(f"lora_targets: adapters on routed experts are not modelled, so those of {graph.name} get none.")
    chosen = targeted(lora.targets, set(linear.values()), inner, graph.name)
    # The adapter comes after the bias, which the layer's own kernel adds.
    adapted = {_with_bias(graph, node): node for node, module in linear.items() if module in chosen}
    matrices = {linear[node]: _matrices(node) for node in adapted.values()}

    def change(node: Node) -> list[Node]:
        product = adapted.get(node)
        return _adapter(node, product.inputs[0], *matrices[linear[product]], lora) if product else [node]

    return asking_for(replace(nodes_with(graph, change), sizes={**graph.sizes, RANK: lora.rank}), lora)


def _takes_adapter(graph: Graph, weight: Tensor) -> bool:
    """A part that the job freezes gets no adapter. Nor does Mamba's last projection, which its kernel reads itself."""
    if graph.origin.get("freeze") and not weight.trainable:
        return False
    return not (graph.model_type in _MAMBA_MODELS and module_of(weight).endswith(".out_proj"))


def is_linear(node: Node) -> bool:
    if node.op != "matmul" or node.attrs.get("transpose_a"):
        return False
    x, weight = node.inputs
    return weight.kind == "parameter" and len(weight.dims) == 2 and x.kind != "parameter" and len(x.dims) > 1


def module_of(weight: Tensor) -> str:
    return weight.name.removesuffix(".weight")


def _with_bias(graph: Graph, product: Node) -> Node:
    """Return the node that adds a product's bias, or the product itself if it has none."""
    (result,) = product.outputs
    match graph.readers[result]:
        case [(Node(op="add", inputs=(_, Tensor(kind="parameter")), outputs=(total,)) as node, 0)]:
            return node if total.dims == result.dims else product
        case _:
            return product


def _matrices(product: Node) -> tuple[Tensor, Tensor]:
    (x, weight), (y,) = product.inputs, product.outputs
    module = module_of(weight)
    return (
        Tensor(f"{module}{_FIRST}.weight", ((RANK,), x.dims[-1]), kind="parameter", trainable=True),
        Tensor(f"{module}{_SECOND}.weight", (y.dims[-1], (RANK,)), kind="parameter", trainable=True, init="zeros"),
    )


def _adapter(last: Node, x: Tensor, first: Tensor, second: Tensor, lora: Lora) -> list[Node]:
    """Return a layer's last node and its adapter. Their sum takes the name of the layer's result."""
    (result,) = last.outputs
    base, wide, scaled = (replace(result, name=f"{result.name}.{part}") for part in ("base", "lora_B", "lora_scaled"))
    thin = replace(result, name=f"{result.name}.lora_A", dims=(*x.dims[:-1], (RANK,)))
    nodes = [replace(last, outputs=(base,))]
    if lora.dropout:
        dropped = replace(x, name=f"{result.name}.lora_dropout", kind="activation")
        mask = replace(dropped, name=f"{dropped.name}.saved0", dtype="bool")
        nodes.append(new_node("dropout", [x], [dropped, mask], rate=lora.dropout))
        x = dropped
    return [
        *nodes,
        new_node("matmul", [x, first], [thin], RANK, transpose_b=True),
        new_node("matmul", [thin, second], [wide], RANK, transpose_b=True),
        new_node("scale", [wide], [scaled], by=lora.scale),
        new_node("add", [base, scaled], [result]),
    ]


def is_adapter(tensor: Tensor) -> bool:
    return tensor.kind == "parameter" and RANK in tensor.factors


@cached_on_owner
def first_adapter_matrices(graph: Graph) -> frozenset[Tensor]:
    return frozenset(tensor for tensor in graph.parameters if is_adapter(tensor) and tensor.dims[0] == (RANK,))


def adapted_modules(graph: Graph) -> list[str]:
    """Name the modules that have adapters, with `{i}` for the number of a repeated layer."""
    return sorted(module_of(tensor).removesuffix(_FIRST) for tensor in first_adapter_matrices(graph))


@cached_on_owner
def frozen_linear_weights(graph: Graph) -> frozenset[Tensor]:
    """Find the weights that quantisation takes: frozen matrices that only products read, but no head or router."""

    def takes(node: Node) -> bool:
        return node.op in ("matmul", "einsum") and node not in heads_and_routers(graph)

    frozen = (tensor for tensor in graph.parameters if not tensor.trainable and len(tensor.dims) > 1)
    return frozenset(tensor for tensor in frozen if all(takes(node) for node, _ in graph.readers[tensor]))
