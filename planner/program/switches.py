"""The table of switches: every key of a job, declared once.

The job file's schema, the flags, the plan file, labels and the manual's tables all follow from these rows. The module
imports nothing of ours, so that `--help` can read it without loading the planner.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import combinations
from typing import Any, NamedTuple


class Scope(Enum):
    """What a switch is about."""

    JOB = auto()  # what is trained, and by which trainer; each is a field of `Job`
    TRAINER = auto()  # how the trainer runs the whole job; `Job.switches` holds these
    LAYOUT = auto()  # how the model is split; the plan's mesh and chunks hold these
    SEARCH = auto()  # what steers one search, and is not kept


class Kind(Enum):
    """The type of a switch whose values are not listed. `planner.program.request` says how each is read."""

    COUNT = auto()
    COUNTS = auto()
    COUNT_OR_ZERO = auto()
    RATIO = auto()
    NAME = auto()
    NAMES = auto()
    SECONDS = auto()
    SHARE = auto()
    PINS = auto()
    CUTS = auto()
    PASSES = auto()


ON_OFF = (False, True)


def any_of(*members: str) -> tuple[tuple[str, ...], ...]:
    """List the values of a switch that takes any number of these members, from none to all."""
    return tuple(chosen for count in range(len(members) + 1) for chosen in combinations(members, count))


class Need(NamedTuple):
    """Another key, which must have one of these values for a switch to have an effect. A degree must be above 1."""

    key: str
    values: tuple[Any, ...] = ()

    def is_met_by(self, value: Any) -> bool:
        return value in self.values if self.values else (value or 1) > 1


@dataclass(frozen=True)
class Switch:
    """One key of a job file, which is also a flag and a keyword of `plan` and `estimate`."""

    key: str
    scope: Scope
    values: tuple[Any, ...] | Kind
    help: str
    default: Any = None  # unless the trainer has its own
    default_text: str = ""  # for the manual, where the default depends on the model, the cluster or other keys
    turns_on: Mapping[Any, tuple[str, ...]] = field(default_factory=dict)  # the passes of each value
    searchable: bool = False  # `plan` chooses its value if the user leaves it open
    # A value that is never faster or leaner than another. If the trainer has both, the search does not move to it.
    inferior: Mapping[Any, Any] = field(default_factory=dict)
    needs: Need | None = None  # without which it has no effect
    optional: bool = False  # a trainer lacks it unless it declares it
    optional_values: tuple[Any, ...] = ()  # a trainer lacks these unless it declares the switch with them
    is_constant: bool = False  # its value, if it has one, becomes the trainer's constant of the same name
    always_named: bool = False  # a plan's label names it even at the trainer's default
    label: str | None = None  # how a plan's label names it, with `{}` for the value; by default, its key and value
    refusal: str = "with {key} {value}"  # ends the sentence "The trainer cannot run"

    @property
    def flag(self) -> str:
        return "--" + self.key.replace("_", "-")

    @property
    def negated_flag(self) -> str:
        return "--no-" + self.key.replace("_", "-")

    @property
    def members(self) -> tuple[str, ...]:
        """If its values are made by `any_of`, these are what they are made of."""
        everything = None if isinstance(self.values, Kind) else self.values[-1]
        return everything if isinstance(everything, tuple) else ()

    def is_idle(self, value_of: Callable[[str], Any]) -> bool:
        """Tell whether the switch has nothing to act on, given the values of the other keys."""
        return self.needs is not None and not self.needs.is_met_by(value_of(self.needs.key))

    def flag_words(self, value: Any) -> list[str]:
        """Spell a value as it is typed on our command line."""
        if isinstance(value, bool):
            return [self.flag if value else self.negated_flag]
        return [self.flag, spelt(value)]

    def describe(self) -> str:
        """Return the help text with the values that are listed, in Markdown."""
        if isinstance(self.values, Kind) or self.values is ON_OFF:
            return self.help
        if self.members:
            return f"{self.help}: any of {', '.join(f'`{member}`' for member in self.members)}"
        *others, last = (f"`{value}`" for value in self.values)
        return f"{self.help}: {', '.join(others)} or {last}"

    def label_of(self, value: Any) -> str:
        if isinstance(value, bool):
            name = self.label or self.key
            return name if value else f"no {name}"
        return self.label.format(spelt(value)) if self.label else f"{self.key} {spelt(value)}"

    def refusal_of(self, value: Any) -> str:
        return self.refusal.format(key=self.key, value=spelt(value))


def spelt(value: Any) -> str:
    """Write a value as it is typed. A list has commas."""
    if isinstance(value, tuple):
        return ",".join(map(str, value)) or "none"
    return str(value).lower() if isinstance(value, bool) else str(value)


_ROWS = (
    Switch(
        "global_batch",
        Scope.JOB,
        Kind.COUNT,
        "Sequences or samples in one optimizer step",
        default_text="the example input's batch, or about 2^20 tokens",
    ),
    Switch(
        "seq_len",
        Scope.JOB,
        Kind.COUNT,
        "Tokens in a sequence, such as `8192` or `8k`",
        default_text="the model's own, which `inspect` shows",
    ),
    Switch(
        "precision",
        Scope.TRAINER,
        ("bf16", "fp16", "fp32", "fp8", "mxfp8", "nvfp4"),
        "The number format of training",
        optional_values=("mxfp8", "nvfp4"),
        default="bf16",
        default_text="`bf16`, or `fp16` on a device without bf16",
        always_named=True,
        label="{}",
        refusal="in {value}",
    ),
    Switch(
        "fp8_recipe",
        Scope.TRAINER,
        ("delayed", "tensorwise", "rowwise", "blockwise"),
        "The scaling recipe of an `fp8` job",
        default_text="the trainer's",
        optional=True,
        is_constant=True,
        label="{} scaling",
        needs=Need("precision", ("fp8",)),
    ),
    Switch(
        "low_precision_weights",
        Scope.TRAINER,
        ON_OFF,
        "Store and all-gather the layers' weights in `fp8`, `mxfp8` or `nvfp4`, rather than in 16 bits",
        default=False,
        optional=True,
        label="low-precision weights",
        needs=Need("precision", ("fp8", "mxfp8", "nvfp4")),
    ),
    Switch(
        "optimizer",
        Scope.TRAINER,
        ("adamw", "adam", "sgd", "muon"),
        "The optimizer",
        optional_values=("muon",),
        default="adamw",
        always_named=True,
        label="{}",
        refusal="the optimizer {value}",
    ),
    Switch(
        "flash_attention",
        Scope.TRAINER,
        ON_OFF,
        "Use flash attention, which saves no attention scores for the backward pass",
        default=True,
        default_text="on, except in `fp32` and on devices without such a kernel (V100, T4)",
        label="flash attention",
    ),
    Switch(
        "compile",
        Scope.TRAINER,
        ON_OFF,
        "Fuse the kernels between matrix products with `torch.compile`",
        default=False,
        default_text="the trainer's",
        turns_on={True: ("fuse_norms", "fuse_elementwise")},
        searchable=True,
        inferior={False: True},
        optional=True,
    ),
    Switch(
        "fused_kernels",
        Scope.TRAINER,
        ON_OFF,
        "Use fused kernels, such as Liger's, for norms, rotary embeddings and activation functions",
        default=False,
        turns_on={True: ("fuse_norms", "fuse_elementwise", "in_place")},
        searchable=True,
        inferior={False: True},
        optional=True,
        label="fused kernels",
    ),
    Switch(
        "loss_kernel",
        Scope.TRAINER,
        ("plain", "fused", "chunked"),
        "The cross-entropy kernel (`fused` builds the logits once, and `chunked` never builds them whole)",
        default="plain",
        default_text="the trainer's",
        searchable=True,
        inferior={"plain": "fused"},
        optional=True,
        label="{} loss",
        refusal="a {value} loss",
    ),
    Switch(
        "objective",
        Scope.TRAINER,
        ("lm", "dpo"),
        "Train with the model's own loss, or with DPO on pairs of sequences and a frozen reference model",
        default="lm",
        optional=True,
        label="{} objective",
    ),
    Switch(
        "image_tokens",
        Scope.TRAINER,
        Kind.COUNT,
        "Image tokens in each sample. Give this to plan a vision-language model with its vision tower",
        default_text="the text model alone",
        optional=True,
        label="{} image tokens",
        refusal="a vision tower",
    ),
    Switch(
        "freeze",
        Scope.TRAINER,
        any_of("vision", "projector", "decoder"),
        "The parts of a vision-language model that are not trained",
        default=(),
        default_text="nothing",
        optional=True,
        label="frozen {}",
    ),
    Switch(
        "lora_rank",
        Scope.TRAINER,
        Kind.COUNT,
        "Freeze the model, and train LoRA adapters of this rank",
        default_text="no adapters",
        optional=True,
        label="LoRA rank {}",
        refusal="LoRA",
    ),
    Switch(
        "lora_targets",
        Scope.TRAINER,
        Kind.NAMES,
        "The layers that get adapters: any of `q,k,v,o,gate,up,down`, module names such as `q_proj`, or `all-linear`",
        default=("all-linear",),
        default_text="`all-linear`",
        optional=True,
        label="adapters on {}",
        refusal="LoRA",
    ),
    Switch(
        "quantization",
        Scope.TRAINER,
        ("nf4", "nf4-dq", "int4", "int8"),
        "The quantisation of the frozen linear layers (`int4` is GPTQ or AWQ)",
        default_text="none",
        optional=True,
        label="{} weights",
    ),
    Switch(
        "upcast_frozen",
        Scope.TRAINER,
        ON_OFF,
        "Keep the unquantised frozen weights in fp32, as `prepare_model_for_kbit_training` does",
        default=False,
        optional=True,
        label="other frozen weights in fp32",
    ),
    Switch(
        "master_weights",
        Scope.TRAINER,
        ON_OFF,
        "Keep the trained weights and Adam's moments in fp32, rather than only in 16 bits",
        default=True,
        turns_on={True: ("mixed_precision",)},
        optional=True,
        label="master weights",
    ),
    Switch(
        "gradient_dtype",
        Scope.TRAINER,
        ("fp32", "bf16", "fp16"),
        "The format in which gradients are accumulated and reduced",
        default_text="the trainer's",
        optional=True,
        label="{} gradients",
    ),
    Switch(
        "moment_dtype",
        Scope.TRAINER,
        ("fp32", "bf16", "int8"),
        "The format of the optimizer's moments",
        default_text="that of the weights that the optimizer updates",
        turns_on={"int8": ("fuse_optimizer",)},
        optional=True,
        label="{} moments",
    ),
    Switch(
        "offload",
        Scope.TRAINER,
        any_of("optimizer", "parameters", "activations"),
        "What to offload to host memory",
        default=(),
        default_text="nothing",
        searchable=True,
        optional=True,
        label="offload of {}",
    ),
    Switch(
        "fused_optimizer",
        Scope.TRAINER,
        ON_OFF,
        "Use a fused optimizer kernel, which needs no temporary copy of the moments",
        default=False,
        turns_on={True: ("fuse_optimizer",)},
        searchable=True,
        inferior={False: True},
        optional=True,
        label="fused optimizer",
    ),
    Switch(
        "sync_each_batch",
        Scope.TRAINER,
        ON_OFF,
        "Under FSDP, reduce-scatter gradients after every micro-batch, rather than accumulate them unsharded",
        default=False,
        turns_on={False: ("defer_reduction",)},
        searchable=True,
        optional=True,
        label="sync of each micro-batch",
    ),
    Switch(
        "dp_overlap",
        Scope.TRAINER,
        ON_OFF,
        "Overlap gradient reductions and weight all-gathers with compute",
        default=True,
        turns_on={True: ("overlap",)},
        searchable=True,
        optional=True,
        label="dp overlap",
    ),
    Switch(
        "tp_overlap",
        Scope.TRAINER,
        ON_OFF,
        "Overlap the all-gathers and reduce-scatters of sequence parallelism with their matrix products",
        default=False,
        default_text="the trainer's",
        searchable=True,
        optional=True,
        label="tp overlap",
        needs=Need("tp"),
    ),
    Switch(
        "ep_overlap",
        Scope.TRAINER,
        ON_OFF,
        "Overlap one micro-batch's expert dispatch and combine with another micro-batch's compute",
        default=False,
        searchable=True,
        optional=True,
        label="ep overlap",
        needs=Need("ep"),
    ),
    Switch(
        "dispatcher",
        Scope.TRAINER,
        ("all-gather", "all-to-all", "deepep", "hybridep"),
        "The token dispatcher of mixture-of-experts layers",
        default="all-to-all",
        searchable=True,
        optional=True,
        is_constant=True,
        label="{} dispatcher",
        refusal="the dispatcher {value}",
        needs=Need("ep"),
    ),
    Switch(
        "expert_imbalance",
        Scope.TRAINER,
        Kind.RATIO,
        "The routed tokens of the busiest device, divided by the mean. 1 means forced load balancing",
        default_text="`1.2`",
        optional=True,
        is_constant=True,
        label="expert imbalance {}",
    ),
    Switch(
        "cuda_graphs",
        Scope.TRAINER,
        ("none", "partial", "layers", "full"),
        "What CUDA graphs capture (`partial` is each layer without its experts, and `full` is the whole step)",
        default="none",
        searchable=True,
        optional=True,
        label="{} CUDA graphs",
    ),
    Switch(
        "recompute_modules",
        Scope.TRAINER,
        any_of("attention", "norm", "activation", "mla-up", "mlp", "moe", "shared-experts"),
        "The modules that selective recompute covers",
        default=(),
        default_text="the trainer's own choice",
        searchable=True,
        optional=True,
        label="recompute of {}",
        needs=Need("recompute", ("selective",)),
    ),
    Switch(
        "mtp_layers",
        Scope.TRAINER,
        Kind.COUNT_OR_ZERO,
        "Multi-token prediction layers that are trained with the model",
        default=0,
        optional=True,
        label="{} MTP layers",
        refusal="multi-token prediction",
    ),
    Switch(
        "engine",
        Scope.JOB,
        Kind.NAME,
        "The trainer to plan for. It determines the cost constants, the defaults and the possible layouts",
        default_text="`torch`",
    ),
    Switch(
        "headroom",
        Scope.JOB,
        Kind.SHARE,
        "The share of a device's memory that a safe plan leaves free, such as `0.08` or `8%`",
        default=0.08,
        default_text="`8%`",
    ),
    Switch(
        "tolerance",
        Scope.JOB,
        Kind.SHARE,
        "`plan` returns the simplest plan whose step time is within this share of the fastest plan's",
        default=0.03,
        default_text="`3%`",
    ),
    Switch(
        "passes",
        Scope.JOB,
        Kind.PASSES,
        "Turns single passes on or off, as in `{in_place: true}`",
        default_text="the trainer's",
    ),
    Switch(
        "dp",
        Scope.LAYOUT,
        Kind.COUNT,
        "Data-parallel size. `dp*tp*pp*cp` must equal the device count",
        default_text="the devices that are left",
        searchable=True,
        label="DP{}",
    ),
    Switch("tp", Scope.LAYOUT, Kind.COUNT, "Tensor-parallel size", default=1, searchable=True, label="TP{}"),
    Switch("pp", Scope.LAYOUT, Kind.COUNT, "Pipeline stages", default=1, searchable=True, label="PP{}"),
    Switch("cp", Scope.LAYOUT, Kind.COUNT, "Context-parallel size", default=1, searchable=True, label="CP{}"),
    Switch(
        "ep",
        Scope.LAYOUT,
        Kind.COUNT,
        "Expert-parallel size. `ep*etp` must divide `dp*cp*tp`",
        default=1,
        searchable=True,
        label="EP{}",
    ),
    Switch(
        "etp",
        Scope.LAYOUT,
        Kind.COUNT,
        "Tensor-parallel size within each expert",
        default_text="`tp`",
        searchable=True,
        label="ETP{}",
    ),
    Switch(
        "zero",
        Scope.LAYOUT,
        (0, 1, 2, 3),
        "The ZeRO stage (3 is FSDP's full sharding)",
        default=0,
        searchable=True,
        label="ZeRO-{}",
    ),
    Switch(
        "zero_group",
        Scope.LAYOUT,
        Kind.COUNT,
        "How many devices ZeRO shards over. Fewer than `dp*cp` gives hybrid sharding (HSDP)",
        default_text="`dp*cp`",
        searchable=True,
        label="in groups of {}",
    ),
    Switch(
        "micro_batch",
        Scope.LAYOUT,
        Kind.COUNT,
        "Samples in one forward pass of one data-parallel replica",
        default=1,
        searchable=True,
        label="micro-batch {}",
    ),
    Switch(
        "virtual_stages",
        Scope.LAYOUT,
        Kind.COUNT,
        "Model chunks on each pipeline stage",
        default=1,
        searchable=True,
        label="x{}",
    ),
    Switch(
        "schedule",
        Scope.LAYOUT,
        ("gpipe", "1f1b", "interleaved", "zero-bubble", "dualpipe-v"),
        "The pipeline's schedule",
        optional_values=("dualpipe-v",),
        default="1f1b",
        default_text="`1f1b`, or `interleaved` with virtual stages",
        searchable=True,
        label="{}",
        needs=Need("pp"),
    ),
    Switch(
        "recompute",
        Scope.LAYOUT,
        ("none", "selective", "full"),
        "Activation checkpointing",
        default="none",
        searchable=True,
        label="{} recompute",
    ),
    Switch(
        "recompute_layers",
        Scope.LAYOUT,
        Kind.COUNT,
        "How many layers of each chunk are recomputed",
        default_text="all",
        searchable=True,
    ),
    Switch(
        "sequence_parallel",
        Scope.LAYOUT,
        ON_OFF,
        "Shard activations along the sequence between tensor-parallel regions, as Megatron does",
        default=False,
        default_text="`false`; `true` for `torchtitan`",
        searchable=True,
        label="SP",
        needs=Need("tp"),
    ),
    Switch(
        "context_style",
        Scope.LAYOUT,
        ("ring", "all-to-all", "all-gather"),
        "How context-parallel devices exchange keys and values (`all-to-all` is Ulysses)",
        default_text="the first that the engine and the model allow",
        searchable=True,
        needs=Need("cp"),
    ),
    Switch(
        "layer_split",
        Scope.LAYOUT,
        Kind.COUNTS,
        "The number of layers in each chunk, in the model's order, such as `7,8,8,7`. A number may be 0",
        default_text="even stages",
        searchable=True,
    ),
    Switch("cuts", Scope.LAYOUT, Kind.CUTS, "Tensors at which to cut the stages by hand", default_text="even stages"),
    Switch(
        "time_limit",
        Scope.SEARCH,
        Kind.SECONDS,
        "Stop the search after this time, such as `30` or `2 min`, with the best plan so far. Ctrl-C does the same",
    ),
    Switch("top", Scope.SEARCH, Kind.COUNT, "How many plans to list"),
    Switch(
        "pins",
        Scope.SEARCH,
        Kind.PINS,
        "Fix the layouts of tensors, by name or pattern. `inspect --tensors` lists the names",
    ),
)

SWITCHES = {switch.key: switch for switch in _ROWS}


def switches_in(*scopes: Scope) -> list[Switch]:
    return [switch for switch in SWITCHES.values() if switch.scope in scopes]
