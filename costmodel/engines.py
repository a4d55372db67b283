"""Engine profiles: what each trainer can express, which passes it applies, and its physical constants."""

from dataclasses import dataclass, replace

from cluster_specs.errors import InputError, did_you_mean

GIB = 2**30
ALL_SCHEDULES = ("gpipe", "1f1b", "interleaved", "zero-bubble")


@dataclass(frozen=True)
class Engine:
    name: str

    # What it can run.
    per_op_layouts: bool = False
    schedules: tuple[str, ...] = ALL_SCHEDULES
    zero_stages: tuple[int, ...] = (0, 1, 2, 3)
    pipelined_zero_stages: tuple[int, ...] = (0, 1, 2, 3)
    recompute_modes: tuple[str, ...] = ("none", "selective", "full")
    context_styles: tuple[str, ...] = ("ring", "all-to-all", "all-gather")
    sequence_parallel: tuple[bool, ...] = (False, True)
    expert_parallel: bool = True
    uneven_pieces: bool = True  # heads and widths need not divide by tp
    uneven_stages: bool = True
    partial_recompute: bool = True  # some of a stage's layers, rather than all or none

    # What it does to the program.
    passes: frozenset[str] = frozenset(
        {"mixed_precision", "gradient_merge", "fuse_bias", "bucket_collectives", "overlap", "fuse_optimizer"}
    )
    fp32_accumulation: bool = True  # of gradients over micro-batches
    fp32_reduction: bool = False  # of gradients over devices

    # Its constants.
    sustained_speed: float = 0.9  # kernel speed in a long run, relative to a micro benchmark at locked clocks
    launch_s: float = 12e-6  # host time to issue one kernel or collective
    data_overlap: float = 0.8  # share of compute time behind which gradient and parameter traffic can hide
    tensor_overlap: float = 0.0  # share of tensor-parallel traffic that is hidden
    pipeline_overlap: float = 0.0  # share of a transfer between stages during which the stages go on computing
    memory_slack: float = 0.06  # what the allocator reserves beyond live tensors, as a share of them
    memory_overhead_bytes: float = 3 * GIB  # the runtime's context, workspaces and communication buffers


_FSDP = Engine("fsdp")
_MEGATRON = Engine(
    "megatron",
    schedules=("1f1b", "interleaved"),
    zero_stages=(0, 1),
    uneven_pieces=False,
    passes=_FSDP.passes | {"regather", "fuse_elementwise", "fuse_accumulation", "in_place"},
    fp32_reduction=True,
)

ENGINES = {
    engine.name: engine
    for engine in (
        replace(_FSDP, name="torch", per_op_layouts=True),
        _FSDP,
        _MEGATRON,
        replace(_MEGATRON, name="nemo", tensor_overlap=0.7, pipeline_overlap=1.0),
        replace(_FSDP, name="torchtitan", zero_stages=(0, 2, 3), uneven_pieces=False, partial_recompute=False),
        replace(
            _MEGATRON, name="deepspeed", schedules=("1f1b",), zero_stages=(0, 1, 2, 3), pipelined_zero_stages=(0, 1)
        ),
        replace(_MEGATRON, name="nanotron", schedules=("gpipe", "1f1b")),
        replace(_MEGATRON, name="aa-scaling", schedules=("1f1b",)),
        Engine("generic"),
    )
}


def engine_named(name: str) -> Engine:
    if name not in ENGINES:
        raise InputError(f"there is no engine {name!r}.{did_you_mean(name, ENGINES)}")
    return ENGINES[name]
