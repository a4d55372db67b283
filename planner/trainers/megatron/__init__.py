"""Megatron-LM's pretrain_gpt.py with Transformer Engine, as read from the source of the release that we export for."""

from planner.program.engine import EVERY_VALUE, EXPERT_SWITCHES, FUSED_PASSES, LOW_PRECISION_SWITCHES, Engine
from planner.program.switches import any_of
from planner.trainers.megatron.limits import MegatronLimits

# These are a step away from what `usual_switches` starts a search with.
_MODULES_WORTH_TRYING = (("norm", "activation", "moe"), ("norm", "activation", "mla-up", "mlp"))

ENGINE = Engine(
    name="megatron",
    switches={
        **EXPERT_SWITCHES,
        **LOW_PRECISION_SWITCHES,
        **dict.fromkeys(("dp_overlap", "tp_overlap", "cuda_graphs", "recompute_modules", "mtp_layers"), EVERY_VALUE),
        "fp8_recipe": ("delayed", "tensorwise", "blockwise"),
        "optimizer": EVERY_VALUE,
        "gradient_dtype": EVERY_VALUE,
        "moment_dtype": ("fp32", "bf16"),
        "offload": any_of("optimizer", "activations"),
        "schedule": ("1f1b", "interleaved"),
        "loss_kernel": ("plain", "fused"),
    },
    # No fitted run had the dispatcher all-gather, so its price is too uncertain to recommend it on.
    searched={"recompute_modules": _MODULES_WORTH_TRYING, "dispatcher": ("all-to-all", "deepep", "hybridep")},
    variants={("tp_overlap", False): {"tensor_overlap": 0.0}},
    pipelined_zero_stages=(0, 1),  # the others are its own FSDP
    fp8_recipe="delayed",
    offloads_by_module=True,
    gates_before_product=True,
    caches_low_precision=True,
    tensor_overlap=0.784,
    router_s=1.4e-3,
    dispatch_s=1.97e-3,
    dispatch_stall_s=113e-6,
    fitted=("tensor_overlap", "router_s", "dispatch_s", "dispatch_stall_s"),
    defaults={"fused_kernels": True, "loss_kernel": "fused"},
    passes=FUSED_PASSES | {"overlap"},
    switchable_passes=("overlap", "fuse_accumulation"),
    uneven_pieces=False,
    per_stage_settings=False,
    partial_selective=False,
    limits=MegatronLimits,
    plain_loss_passes=3,  # it subtracts, exponentiates, sums, divides and scales the logits, each in its own kernel
    pipeline_overlap=1.0,
    overlapped_schedules=("interleaved",),
    measured=True,
    gpt_dropout=True,
)
