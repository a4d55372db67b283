"""What each trainer can express. The search and `estimate` keep within it, and `export` relies on it.

Those of megatron, torchtitan and deepspeed were read from the source of the releases that `export` writes for. What
depends on the model, or on several choices at once, is in `planner.plans.trainer_limits`.
"""

from dataclasses import dataclass, replace


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    precisions: tuple[str, ...] = ("bf16", "fp16", "fp32", "fp8")
    optimizers: tuple[str, ...] = ("adamw", "adam", "sgd")
    switches: tuple[str, ...] | None = None  # the passes that a job may switch, or None for all

    per_op_layouts: bool = False
    any_mesh_order: bool = False
    sequence_parallel: tuple[bool, ...] = (False, True)  # with tp above 1
    uneven_pieces: bool = True  # heads and widths need not divide by tp
    context_styles: tuple[str, ...] = ("ring", "all-to-all", "all-gather")
    expert_parallel: bool = True

    zero_stages: tuple[int, ...] = (0, 1, 2, 3)
    pipelined_zero_stages: tuple[int, ...] = (0, 1, 2, 3)
    pipeline_lowers_zero: bool = False  # a pipeline takes the settings of ZeRO-2 and 3, but runs them as ZeRO-1
    hybrid_zero: bool = True  # shards within groups of data devices, and replicates across them

    schedules: tuple[str, ...] = ("gpipe", "1f1b", "interleaved", "zero-bubble")
    uneven_stages: bool = True
    per_stage_settings: bool = True  # of sharding, ZeRO and recompute

    recompute_modes: tuple[str, ...] = ("none", "selective", "full")
    partial_recompute: bool = True  # some of a stage's layers, rather than all or none
    partial_selective: bool = True  # the same for selective recompute


_MEGATRON = Capabilities(
    uneven_pieces=False,
    zero_stages=(0, 1),
    schedules=("1f1b", "interleaved"),
    per_stage_settings=False,
    partial_selective=False,
)

CAPABILITIES = {
    "torch": Capabilities(per_op_layouts=True, any_mesh_order=True),
    "megatron": replace(_MEGATRON, switches=("overlap", "fuse_accumulation")),
    "nemo": _MEGATRON,
    "torchtitan": Capabilities(
        precisions=("bf16", "fp32", "fp8"),
        optimizers=("adamw", "adam"),
        switches=("fuse_norms", "fuse_elementwise", "fuse_optimizer"),
        sequence_parallel=(True,),
        uneven_pieces=False,
        context_styles=("all-gather",),  # its training loop never passes context_parallel_rotate_method on
        pipelined_zero_stages=(0, 1),
        pipeline_lowers_zero=True,  # FSDP keeps whole weights and gradients until the pipeline's step ends
        per_stage_settings=False,
        partial_recompute=False,
    ),
    "deepspeed": Capabilities(
        precisions=("bf16", "fp16", "fp32"),
        switches=("overlap", "fuse_optimizer"),
        sequence_parallel=(False,),
        uneven_pieces=False,
        context_styles=(),
        pipelined_zero_stages=(0, 1),
        hybrid_zero=False,
        schedules=("1f1b",),
        uneven_stages=False,
        per_stage_settings=False,
        recompute_modes=("none", "full"),
        partial_recompute=False,
    ),
    "nanotron": replace(_MEGATRON, schedules=("gpipe", "1f1b")),
    "aa-scaling": replace(_MEGATRON, schedules=("1f1b",)),
}
"""By engine name. An engine that is not here can run any standard layout."""
