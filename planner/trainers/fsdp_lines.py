"""The lines of Python that wrap a user's own module in PyTorch's FSDP as a plan says."""

from planner.graph.ir import INDEX, Graph
from planner.program.decisions import Decisions
from planner.program.parallelism import departures_from_flags, parallelism_of, recomputed_layers
from planner.trainers import native_lines
from planner.trainers.native_limits import ANY_VALUE, PLAIN, runs_natively, unhonoured_switch
from planner.trainers.native_modules import has_module, is_decoder

_IMPORTS = ("import torch", "from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard")
_CHECKPOINT_IMPORT = "from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper"
_HONOURED = {**PLAIN, "compile": ANY_VALUE}
_DTYPES = {"bf16": "torch.bfloat16", "fp32": "torch.float32"}
_LOSSES = {
    "fused": "# The loss must be a fused cross-entropy, such as Liger's, which never copies the logits.",
    "chunked": "# The loss must never hold all the logits, as Liger's fused linear cross-entropy does not.",
}


def python_lines(plan: Decisions, path: str) -> list[str]:
    """If the plan needs more than FSDP, return the lines for `apply_plan`, or none if that cannot run it either."""
    layout, chunk, container = parallelism_of(plan), plan.chunks[0], _list_of_layers(plan.graph)
    plain = layout.dp == plan.cluster.devices and layout.ep * layout.etp == 1 and not departures_from_flags(plan)
    settable = len(plan.chunks) == 1 and chunk.zero != 1 and chunk.recompute != "selective" and not plan.job.passes
    if not (plain and settable and container and has_module(plan.graph) and not unhonoured_switch(plan.job, _HONOURED)):
        return native_lines.python_lines(plan, path)
    shards = (layout.zero_group or layout.dp) if chunk.zero else 1
    shape = layout.dp // shards, shards
    ((recomputed, _),) = recomputed_layers(plan)
    lines = [*_IMPORTS, _CHECKPOINT_IMPORT] if recomputed else [*_IMPORTS]
    lines.append("module.float()  # the optimizer updates these weights, and FSDP casts them for use")
    lines.append(f"layers = module.get_submodule({container!r})")
    if recomputed and "config" in plan.graph.origin and is_decoder(plan.graph):
        lines.append("module.config.use_cache = False  # a layer that is recomputed would add to the cache twice")
    if recomputed:
        lines += [f"for index in range({recomputed}):", "    layers[index] = checkpoint_wrapper(layers[index])"]
    if plan.job.value("compile"):
        lines += ["for layer in layers:", "    layer.compile()"]
    lines += [
        f'mesh = torch.distributed.init_device_mesh("cuda", {shape}, mesh_dim_names=("dp", "zero"))',
        f"policy = MixedPrecisionPolicy({_DTYPES[plan.job.precision]})",
        "for part in [*layers, module]:",
        f"    fully_shard(part, mesh=mesh, mp_policy=policy, reshard_after_forward={chunk.zero == 3})",
        f"# A step takes {plan.micro_batches} x {plan.micro_batch} samples on each rank, one micro-batch at a time.",
        native_lines.optimizer_line(plan, "module"),
    ]
    if shards < layout.dp and plan.micro_batches > 1:
        lines.append("# Before each backward pass, call module.set_requires_all_reduce(is_last_micro_batch).")
    if chunk.zero < 3 and plan.micro_batches > 1 and "refetch_weights" not in plan.engine.passes:
        lines.append("# Before each backward pass, call module.set_reshard_after_backward(is_last_micro_batch).")
    if note := _LOSSES.get(plan.job.value("loss_kernel")):
        lines.append(note)
    if runs_natively(plan):
        lines.append(f"# Or, in place of all that: planner.apply_plan(module, planner.Plan.load({path!r}))")
    return lines


def _list_of_layers(graph: Graph) -> str | None:
    """Name the module that holds all the layers, if one does."""
    weights = [weight.name for block, _ in graph.blocks if block.role == "layer" for weight in block.parameters]
    containers = {name.partition(f".{INDEX}.")[0] if f".{INDEX}." in name else None for name in weights}
    return containers.pop() if len(containers) == 1 else None
