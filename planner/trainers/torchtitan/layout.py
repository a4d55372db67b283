"""A plan's layout in the terms that torchtitan's releases share."""

from planner.program.decisions import Decisions
from planner.trainers.flag_table import Flags

DEFERRED_REDUCTION = "parallelism.fsdp_defer_gradient_reduction"


def data_parallelism(plan: Decisions) -> Flags:
    zero = plan.chunks[0].zero
    shard = plan.degree("zero") // plan.degree("cp") if zero else 1  # FSDP shards over cp as well, unasked
    # FSDP amounts to ZeRO-1 if it keeps whole weights and gradients until the step ends. A pipeline does that anyway.
    defers = zero == 1 and plan.degree("pp") == 1
    return {
        "parallelism.data_parallel_replicate_degree": plan.degree("dp") // shard,
        "parallelism.data_parallel_shard_degree": shard,
        "parallelism.fsdp_reshard_after_forward": "never" if zero == 2 or defers else "default",
        **({DEFERRED_REDUCTION: True} if defers else {}),
    }


def modules_of_chunks(plan: Decisions, head: str) -> list[list[str]]:
    layers = [position for position, layer in enumerate(plan.graph.layers) if layer.block.role == "layer"]
    parts = [[f"layers.{i}" for i, at in enumerate(layers) if chunk.start <= at < chunk.stop] for chunk in plan.chunks]
    parts[0].insert(0, "tok_embeddings")
    parts[-1] += ["norm", head]
    return parts
