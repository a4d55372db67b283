"""The plan that a row of a runs table describes, and the row that describes a plan."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from math import prod
from typing import Any

from cluster_specs import Cluster, load_cluster
from cluster_specs.inputs.checking import check
from cluster_specs.inputs.errors import InputError, did_you_mean, quoted
from planner.accuracy.jobs import JobRun
from planner.accuracy.runs import Run
from planner.api import estimate
from planner.graph.ir import Graph, Node
from planner.models.decoder import Decoder, Experts, Latent, Rope, build_decoder, gpt_like, llama_like
from planner.models.decoder.kinds import rotary_frequencies
from planner.plans.checks import with_flash_attention
from planner.plans.plan import Plan
from planner.plans.standard import standard_plan
from planner.program.engine import Engine
from planner.program.job import Job
from planner.program.request import Request
from planner.trainers import TRAINERS, UNKNOWN_ENGINE, engine_named

_DROPOUT_RATE = 0.1  # any rate above zero costs the same
_SAME_PRICE = 0.03
_LAYOUT = ("dp", "tp", "pp", "cp", "ep", "etp", "virtual_stages", "schedule", "micro_batch", "zero", "recompute")
_DEEPSEEK = {"head_size": 192, "latent": Latent(1536, 512, 64, 128), "rope": Rope(rotary_frequencies(64))}

# What a family fixes beyond the table's columns.
FAMILIES: dict[str, tuple[Callable[..., Decoder], dict[str, Any]]] = {
    "gpt": (gpt_like, {}),
    "llama": (llama_like, {}),
    "qwen3_moe": (llama_like, {"head_size": 128, "qk_norm": "head"}),
    "deepseek": (llama_like, _DEEPSEEK),
}


def plan_of(run: Run | JobRun, cluster: Cluster | None = None) -> Plan:
    """On `cluster`, resized to the run, or else on the hardware that the row names.

    For a table's row, the engine's capabilities are not checked, since it may be of a run that really took place.
    """
    if isinstance(run, JobRun):
        hardware = resized(cluster, run.hardware.devices) if cluster else run.hardware
        return estimate(run.model, hardware, **run.job.model_dump(exclude_unset=True))
    engine = engine_named(run.framework if run.framework in TRAINERS else UNKNOWN_ENGINE)
    job = Job.of(
        engine, run.global_batch, run.seq_len, _passes(run, engine), precision=run.precision, optimizer=run.optimizer
    )
    if run.loss_kernel == "chunked" and engine.gathers_logits:
        raise InputError(f"loss_kernel: {engine.name} gathers the whole logits, so its loss is not chunked.")
    if loss_kernel := run.loss_kernel or engine.former_defaults.get("loss_kernel"):
        job = job.with_values(loss_kernel=loss_kernel)
    if run.precision == "fp8" and engine.caches_low_precision:
        job = job.with_values(low_precision_weights=True)  # no column says so, but its published recipes do
    if run.compiled and engine.has("fused_kernels"):
        job = job.with_values(fused_kernels=True)
    layout = {name: getattr(run, name) for name in (*_LAYOUT, "zero_group", "sequence_parallel", "context_style")}
    if run.etp is None and run.gpus // run.pp % (run.ep * run.tp):
        layout["etp"] = 1  # the only way that so many experts' groups fit
    if run.zero > 3:
        raise InputError(f"zero: must be from 0 to 3, but is {run.zero}.")
    if engine.pipeline_lowers_zero and run.pp > 1:
        layout["zero"] = min(run.zero, 1)
    hardware = (
        resized(cluster, run.gpus) if cluster else _named(run.gpu, run.gpus, run.gpus_per_node, run.inter_node_gbps)
    )
    job = with_flash_attention(job, hardware, None if run.flash_attention else False)
    return standard_plan(_graph(run, engine), hardware, job, Request.model_construct(**layout))


def _passes(run: Run, engine: Engine) -> dict[str, bool]:
    return {} if run.compiled is None else dict.fromkeys(engine.compiled_passes, run.compiled)


def _graph(run: Run, engine: Engine) -> Graph:
    if run.family not in FAMILIES:
        raise InputError(f"family: {quoted(run.family)} is not known.{did_you_mean(run.family, FAMILIES)}")
    kind, traits = FAMILIES[run.family]
    traits = traits | {"tied_embeddings": run.tied_embeddings}
    if run.head_size:
        traits["head_size"] = run.head_size
    elif "head_size" not in traits and run.hidden % run.heads:
        raise InputError(f"heads: {run.heads} do not divide hidden, {run.hidden}. Add the column head_size.")
    if run.experts > 1:
        traits["experts"] = Experts(run.experts, run.experts_per_token, run.ffn_hidden)
    if run.dropout or (run.dropout is None and engine.gpt_dropout and run.family == "gpt"):
        traits |= dict.fromkeys(("embedding_dropout", "attention_dropout", "residual_dropout"), _DROPOUT_RATE)
    sizes = run.layers, run.hidden, run.ffn_hidden, run.heads, run.kv_heads or run.heads, run.vocab
    return build_decoder(run.family, kind(*sizes, run.seq_len, **traits))


@lru_cache(maxsize=256)
def _named(gpu: str, gpus: int, gpus_per_node: int, node_gbps: float | None) -> Cluster:
    per_node = min(gpus, gpus_per_node)
    if gpus % per_node:
        raise InputError(f"gpus: {gpus} do not fill nodes of {per_node}. Correct gpus or gpus_per_node.")
    network = {"inter_node": {"bandwidth": f"{node_gbps / per_node} Gb/s"}} if node_gbps else {}
    return load_cluster({"nodes": gpus // per_node, "devices_per_node": per_node, "device": gpu, **network})


def resized(cluster: Cluster, gpus: int) -> Cluster:
    per_node = cluster.devices_per_node
    if gpus == cluster.devices:
        return cluster
    if gpus < per_node:
        return replace(cluster, node_groups=(replace(cluster.node_groups[0], nodes=1, devices_per_node=gpus),))
    if gpus % per_node:
        raise InputError(f"gpus: {gpus} do not fill the cluster's nodes of {per_node}. Is it a run on this cluster?")
    return cluster.with_nodes(gpus // per_node)


def run_of(plan: Plan, **measurements: Any) -> Run:
    """The row for a standard layout of a plain decoder, with columns such as `status` and `step_time_s` added.

    The columns describe few models, so the row is checked: it must price as the plan does, or it is refused.
    """
    job, cluster, group = plan.job, plan.cluster, plan.cluster.node_groups[0]
    columns = {
        "model": plan.graph.name,
        "framework": job.engine,
        **_model_columns(plan.graph),
        **{name: getattr(job, name) for name in ("seq_len", "global_batch", "precision", "optimizer")},
        "gpu": group.device.name,
        "gpus": cluster.devices,
        "gpus_per_node": cluster.devices_per_node,
        "inter_node_gbps": group.network_bytes_per_s * 8 / 1e9,
        **plan.layout.to_dict(),
        "context_style": plan.chunks[0].sharding.context_style if plan.layout.cp > 1 else None,
        "loss_kernel": job.value("loss_kernel"),
        "compiled": plan.engine.compiled_passes <= plan.program.passes,
    }
    columns["flash_attention"] &= job.value("flash_attention")
    run = check(Run, columns | measurements, "the row for this plan")
    if abs(plan_of(run, cluster).estimate.step_time_s / plan.estimate.step_time_s - 1) > _SAME_PRICE:
        raise InputError(
            f"a runs table cannot describe this plan for {plan.graph.name}: its columns hold only GPT- and Llama-like "
            "decoders in a standard layout, with the same recompute in every layer."
        )
    return run


def _model_columns(graph: Graph) -> dict[str, Any]:
    nodes = {node.op: node for node in graph.nodes}
    layers = [layer.block for layer in graph.layers if layer.block.role == "layer"]
    if not (layers and {"attention", "embedding"} <= nodes.keys()):
        raise InputError(f"a runs table holds only GPT- and Llama-like decoders, and {graph.name} is none.")

    def size(node: Node, label: str) -> int:
        return prod(graph.sizes[node.factor_of[each]] for each in node.labels(label))

    attention, table = nodes["attention"], next(node for node in graph.nodes if node.op == "embedding").inputs[1]
    vocab, hidden = table.shape(graph.sizes)
    kv_heads, head_size = size(attention, "kv"), size(attention, "d")
    heads, gated = kv_heads * size(attention, "g"), "rms_norm" in nodes
    experts = size(nodes["dispatch"], "e") if "dispatch" in nodes else 0
    matrices = sum(tensor.elements(graph.sizes) for tensor in layers[-1].parameters if len(tensor.dims) > 1)
    mlp_columns = matrices / hidden - 2 * (heads + kv_heads) * head_size - experts
    return {
        "family": "llama" if gated else "gpt",
        "layers": len(layers),
        "hidden": hidden,
        "ffn_hidden": max(1, round(mlp_columns / (3 if gated else 2) / max(1, experts))),
        "heads": heads,
        "kv_heads": kv_heads,
        "head_size": head_size,
        "vocab": vocab,
        "tied_embeddings": table in graph.shared_parameters,
        "experts": experts,
        "experts_per_token": nodes["dispatch"].attrs["k"] if experts else 0,
        "dropout": "dropout" in nodes,
        "flash_attention": attention.attrs.get("flash", True),
    }
