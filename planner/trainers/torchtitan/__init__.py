"""torchtitan, as read from the source of the release that we export for. Most of its constants are FSDP's."""

from dataclasses import replace

from planner.program.engine import EVERY_VALUE, EXPERT_SWITCHES
from planner.trainers import fsdp, megatron
from planner.trainers.torchtitan.limits import TorchtitanLimits
from planner.trainers.torchtitan.releases import NEWEST, OLDER

# Its recipes also recompute selectively, but `estimate` was released with no recompute as every engine's default.
_DEFAULTS = {
    "compile": True,
    "fused_kernels": True,
    "loss_kernel": "chunked",
    "sequence_parallel": True,
}

ENGINE = replace(
    fsdp.ENGINE,
    name="torchtitan",
    # Under zero-bubble, release 0.4 trains wrongly with its default loss and crashes with its default recompute.
    searched={"schedule": ("gpipe", "1f1b", "interleaved")},
    switches={
        **EXPERT_SWITCHES,
        **dict.fromkeys(("low_precision_weights", "tp_overlap", "master_weights"), EVERY_VALUE),
        "precision": ("bf16", "fp32", "fp8", "mxfp8", "nvfp4"),
        "fp8_recipe": ("tensorwise", "rowwise"),
        "gradient_dtype": ("fp32", "bf16"),
        "moment_dtype": ("fp32", "bf16"),
        "dispatcher": ("all-to-all", "deepep", "hybridep"),
        "dp_overlap": (True,),
        "cuda_graphs": ("none", "full"),
        "schedule": EVERY_VALUE,
        "optimizer": ("adamw", "adam"),
        "loss_kernel": ("plain", "chunked"),
        "sequence_parallel": (True,),
        "context_style": ("all-gather",),  # its training loop never passes context_parallel_rotate_method on
        "compile": EVERY_VALUE,
    },
    defaults=_DEFAULTS,
    former_defaults={"compile": False, "loss_kernel": "plain"},
    # Only the older release has fp8 and ep_overlap, and every recipe of the newest chunks its loss.
    variants={
        ("precision", "fp8"): OLDER | {"defaults": _DEFAULTS | {"loss_kernel": "plain"}},
        ("loss_kernel", "plain"): OLDER,
        ("ep_overlap", True): OLDER | {"defaults": _DEFAULTS | {"loss_kernel": "plain"}},
        ("compile", True): {"loss_copies": 0, "reserved_loss_copies": 1},  # early releases left the loss eager
        ("tp_overlap", False): {"tensor_overlap": 0.0},
    },
    switchable_passes=("fuse_norms", "fuse_elementwise", "fuse_optimizer"),
    fp32_reduction=True,
    uneven_pieces=False,
    pipelined_zero_stages=(0, 1),
    pipeline_lowers_zero=True,  # FSDP keeps whole weights and gradients until the pipeline's step ends
    per_stage_settings=False,
    partial_recompute=False,
    limits=TorchtitanLimits,
    portable_context_attention=True,  # with cp, it has FlexAttention in place of the architecture's flash kernel
    attention_speed=1.0,
    tensor_overlap=megatron.ENGINE.tensor_overlap,
    split_loss_copies=1,  # it builds the gradient from zeros, the probabilities and their sum
    activation_slack=0.1,
    streaming_passes=2.0,  # a fit gives nearly 3, but only because most of its measured devices were limited in power
    measured=True,
    fitted=(),
    **NEWEST,
)
