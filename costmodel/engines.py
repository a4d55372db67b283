"""Engine profiles: which passes each trainer applies, and its physical constants."""

from dataclasses import dataclass, replace

from cluster_specs.errors import InputError, did_you_mean
from costmodel.capabilities import CAPABILITIES, Capabilities

GIB = 2**30


@dataclass(frozen=True)
class Engine(Capabilities):
    name: str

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
    passes=_FSDP.passes | {"regather", "fuse_elementwise", "fuse_accumulation", "in_place"},
    fp32_reduction=True,
)

ENGINES = {
    engine.name: replace(engine, **vars(CAPABILITIES.get(engine.name, Capabilities())))
    for engine in (
        replace(_FSDP, name="torch"),
        _FSDP,
        _MEGATRON,
        replace(_MEGATRON, name="nemo", tensor_overlap=0.7, pipeline_overlap=1.0),
        replace(_FSDP, name="torchtitan"),
        replace(_MEGATRON, name="deepspeed"),
        replace(_MEGATRON, name="nanotron"),
        replace(_MEGATRON, name="aa-scaling"),
        Engine("generic"),
    )
}


def engine_named(name: str) -> Engine:
    if name not in ENGINES:
        raise InputError(f"there is no engine {name!r}.{did_you_mean(name, ENGINES)}")
    return ENGINES[name]
