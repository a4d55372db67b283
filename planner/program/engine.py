"""The type of a trainer's declaration. The declarations themselves are in `planner.trainers`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from costmodel.engines import EngineProfile
from planner.program.limits import Limits
from planner.program.switches import SWITCHES

if TYPE_CHECKING:
    from planner.program.decisions import Decisions
    from planner.program.job import Job
    from planner.sharding.sharding import Sharding

EAGER_PASSES = frozenset({"mixed_precision", "gradient_merge", "bucket_collectives", "fuse_optimizer"})
FUSED_PASSES = EAGER_PASSES | {
    "regather",
    "fuse_bias",
    "fuse_norms",
    "fuse_elementwise",
    "fuse_accumulation",
    "in_place",
}

EVERY_ARCHITECTURE = ("tpu", "trainium", "gaudi")
"""For `Engine.beyond_cuda`, if the engine stands for no one program."""

EVERY_VALUE = None
"""In `Engine.switches`, this says that the trainer takes whatever the switch's row allows."""

PEFT_SWITCHES = dict.fromkeys(("objective", "lora_rank", "lora_targets", "quantization", "upcast_frozen"), EVERY_VALUE)
"""These are set on the model, so any trainer has them that takes a user's own module."""

VISION_SWITCHES = dict.fromkeys(("image_tokens", "freeze"), EVERY_VALUE)
"""A trainer has these if it can train a vision-language model with its tower."""

EXPERT_SWITCHES = dict.fromkeys(("dispatcher", "ep_overlap", "expert_imbalance"), EVERY_VALUE)
LOW_PRECISION_SWITCHES = dict.fromkeys(("precision", "fp8_recipe", "low_precision_weights"), EVERY_VALUE)

FSDP_OFFLOADS = ((), ("activations",), ("optimizer", "parameters"), ("optimizer", "parameters", "activations"))
"""FSDP keeps the optimizer's state wherever the parameters are."""


@dataclass(frozen=True, kw_only=True)
class Engine(EngineProfile):
    """A trainer as the planner knows it. `plan` and `estimate` keep within it, and `export` relies on that."""

    name: str

    # The values that it takes, by switch. Of a switch that is not here, it takes all, or none if that is `optional`.
    switches: Mapping[str, tuple[Any, ...] | None] = field(default_factory=dict, hash=False)
    defaults: Mapping[str, Any] = field(default_factory=dict, hash=False)  # where they differ from the table's
    # How it was priced and exported before it had these switches. A plan file that lacks one of them means this.
    former_defaults: Mapping[str, Any] = field(default_factory=dict, hash=False)

    # The fields that differ if a switch has a value, as when only another release of the trainer has that value.
    variants: Mapping[tuple[str, Any], Mapping[str, Any]] = field(default_factory=dict, hash=False)

    # What a plan adds to `launch_s`, if plans run in different ways. Without one, the least for such a sharding.
    extra_launch_s: "Callable[[Job, Sharding, Decisions | None], float] | None" = None

    beyond_cuda: tuple[str, ...] = ()  # the architectures that it drives besides those that PyTorch calls `cuda`

    # The values that `plan` tries of a layout's key, where its users can set fewer than `estimate` prices.
    searched: Mapping[str, tuple[Any, ...]] = field(default_factory=dict, hash=False)

    # What it does to the program.
    passes: frozenset[str] = EAGER_PASSES
    switchable_passes: tuple[str, ...] | None = None  # those that a job's `passes` may change, or None for all
    # The passes that it has only at some ZeRO stages, unless a job names them.
    zero_stages_of_passes: Mapping[str, tuple[int, ...]] = field(default_factory=dict, hash=False)
    selective_policy: str = "attention core"  # one of those in `planner.program.passes.selective`
    overlapped_schedules: tuple[str, ...] | None = None  # those to which `pipeline_overlap` applies, or None for all
    fp32_accumulation: bool = True  # of gradients over micro-batches
    fp32_reduction: bool = True  # of gradients over devices
    overlaps_activation_offload: bool = True
    offloads_by_module: bool = False  # it offloads what attention and the experts save, but not what a dense MLP does
    gates_before_product: bool = False  # an expert's gate scales its activation, so its result need not be saved
    caches_low_precision: bool = False  # it keeps quantised weights, and their transposes, for all micro-batches
    casts_module: bool = False  # it casts all weights to the job's precision, also frozen ones that were in fp32

    # The layouts that it can express.
    per_op_layouts: bool = False
    any_mesh_order: bool = False
    uneven_pieces: bool = True  # heads and widths need not divide by tp
    expert_parallel: bool = True
    pipelined_zero_stages: tuple[int, ...] = (0, 1, 2, 3)
    pipeline_lowers_zero: bool = False  # a pipeline takes the settings of ZeRO-2 and 3, but runs them as ZeRO-1
    hybrid_zero: bool = True  # shards within groups of data devices, and replicates across them
    uneven_stages: bool = True
    per_stage_settings: bool = True  # of sharding, ZeRO and recompute
    partial_recompute: bool = True  # some of a stage's layers, rather than all or none
    partial_selective: bool = True  # the same for selective recompute
    limits: type[Limits] = Limits

    # Its measured runs.
    measured: bool = False  # if no published run was fitted, its constants are borrowed
    fine_tunes: bool = False  # its runs were all of fine-tuning, which sets its error range
    fitted: tuple[str, ...] = ()  # its own constants that benchmarks/fit_engines.py fits
    compiled_passes: frozenset[str] = frozenset({"fuse_norms", "fuse_elementwise"})  # what a run's `compiled` means
    gpt_dropout: bool = False  # whether a run of a GPT had dropout, if its row does not say

    def has(self, key: str) -> bool:
        return key in self.switches or not SWITCHES[key].optional

    def values(self, key: str) -> tuple[Any, ...]:
        """Return the values that it takes of a switch whose row lists them."""
        listed = SWITCHES[key].values
        assert isinstance(listed, tuple), f"the values of {key} are not listed"
        own = self.switches.get(key)
        if own is not None:
            return own
        lacking = () if key in self.switches else SWITCHES[key].optional_values
        return tuple(value for value in listed if value not in lacking) if self.has(key) else ()

    def takes(self, key: str, value: Any) -> bool:
        is_listed = isinstance(SWITCHES[key].values, tuple)
        return self.has(key) and (value is None or not is_listed or value in self.values(key))

    def default(self, key: str) -> Any:
        """Return what a switch is if the job leaves it out. A trainer that lacks the switch always runs that way."""
        return self.defaults.get(key, SWITCHES[key].default)

    def transfer_overlap(self, schedule: str) -> float:
        """Return the share of a transfer between stages during which they go on computing."""
        overlaps = self.overlapped_schedules is None or schedule in self.overlapped_schedules
        return self.pipeline_overlap if overlaps else 0.0

    @property
    def sequence_parallel(self) -> tuple[bool, ...]:
        """These hold where tp is above 1."""
        return self.values("sequence_parallel")

    @property
    def context_styles(self) -> tuple[str, ...]:
        return self.values("context_style")

    @property
    def zero_stages(self) -> tuple[int, ...]:
        return self.values("zero")

    @property
    def schedules(self) -> tuple[str, ...]:
        return self.values("schedule")

    @property
    def recompute_modes(self) -> tuple[str, ...]:
        return self.values("recompute")
