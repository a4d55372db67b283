"""What Megatron-LM cannot run, where that depends on the model or on several choices at once."""

from typing import Any

from planner.program.job import Job
from planner.program.limits import Obstacles, Split
from planner.trainers.decoder_limits import DecoderLimits
from planner.trainers.decoder_traits import Trait
from planner.trainers.megatron.variants import HYBRID_LETTERS, VARIANTS
from spmd_rules import Mesh


class MegatronLimits(DecoderLimits):
    BUILDS = frozenset(
        {Trait.LAYER_NORM, Trait.TIED, Trait.GELU, Trait.DROPOUT, Trait.QKV_BIAS, Trait.ALL_BIASES}
        | {Trait.LEARNED_POSITIONS, Trait.LLAMA3_ROPE, Trait.DEEPSEEK_ROPE, Trait.PARTIAL_ROPE}
        | {Trait.OWN_HEAD_SIZE, Trait.HEAD_NORMS, Trait.LATENT, Trait.WINDOW, Trait.UNFUSED_ATTENTION}
        | {Trait.EXPERTS, Trait.SHARED_EXPERTS, Trait.DENSE_LAYERS}
        | {Trait.LATE_DENSE_LAYERS, Trait.GROUPS_BY_BEST, Trait.RETUNED_DEEPSEEK_ROPE, *VARIANTS}
    )

    # Its core has the parts for all other traits, which a user's own script or Megatron Bridge puts together.
    LACKS = frozenset(
        {
            Trait.VISION,
            Trait.PARALLEL,
            Trait.ALIBI,
            Trait.SOFTCAP,
            Trait.BIDIRECTIONAL,
            Trait.SCALED_BRANCHES,
            Trait.EMBEDDING_DROPOUT,
        }
    )

    def model(self) -> Obstacles:
        spec = self.spec
        experts = spec and spec.experts
        return (
            self.building(frozenset(Trait) - self.LACKS)
            | self.conflicts()
            | {
                # Only the kernel that also adds the bias approximates GELU by tanh.
                "tanh GELU without biases": spec and spec.activation == "gelu_tanh" and not spec.mlp_bias,
                "Mamba with biases, or with another convolution than one of 4 taps and a bias": spec
                and spec.mamba
                and (spec.mamba.bias, spec.mamba.conv_size, spec.mamba.conv_bias) != (False, 4, True),
                "layers of two parts among layers of one": Trait.ONE_PART_LAYERS in self.traits
                and not (spec and spec.mamba and HYBRID_LETTERS.keys() >= set(spec.kinds)),
                "a lone expert's gate normalised to 1": experts and experts.per_token == 1 and experts.normalised,
                "sigmoid gates that are not normalised": experts
                and experts.score == "sigmoid"
                and experts.per_token > 1
                and not experts.normalised,
            }
        )

    def conflicts(self) -> Obstacles:
        """List the switches that do not go with each other, or with the model."""
        job, spec, value = self.job, self.spec, self.job.value
        modules, graphs, gradients = set(value("recompute_modules")), value("cuda_graphs"), value("gradient_dtype")
        experts, sixteen_bits = spec and spec.experts, "fp16" if job.precision == "fp16" else "bf16"
        delayed = self._has_delayed_scaling()
        return {
            f"{gradients} gradients in {job.precision}": gradients not in (None, "fp32")
            and (gradients != sixteen_bits or job.precision == "fp32"),
            f"moments in bf16 or on the host with {job.optimizer}": job.optimizer not in ("adam", "adamw")
            and self._is_precision_aware(),
            "recompute of norm or activation with delayed scaling": delayed and modules & {"norm", "activation"},
            "recompute of mla-up without latent attention": "mla-up" in modules and not (spec and spec.latent),
            "recompute of moe beside ep_overlap or CUDA graphs of layers": "moe" in modules
            and (value("ep_overlap") or graphs in ("partial", "layers")),
            "ep_overlap in fp32, or with the dispatcher all-gather": value("ep_overlap")
            and (job.precision == "fp32" or value("dispatcher") == "all-gather"),
            "ep_overlap with Mamba layers": value("ep_overlap") and spec and spec.mamba,
            f"offload of activations with cuda_graphs {graphs}": "activations" in value("offload") and graphs == "full",
            "low_precision_weights with the optimizer on the host, unless their scaling is delayed": "optimizer"
            in value("offload")
            and value("low_precision_weights")
            and not delayed,
            "mtp_layers with learned positions or YaRN": value("mtp_layers")
            and {Trait.LEARNED_POSITIONS, Trait.YARN}.intersection(self.traits),
            **{f"{key} {reason}": value(key) for key, reason in self.overruled_switches().items()},
            "ep_overlap with several mtp_layers": value("ep_overlap") and value("mtp_layers") > 1,
            # A graph needs shapes that do not depend on the routing.
            f"cuda_graphs {graphs} around experts, unless expert_imbalance caps their all-to-all, or hybridep feeds "
            "them in mxfp8 or nvfp4": experts
            and graphs in ("layers", "full")
            and not ((value("expert_imbalance") and value("dispatcher") == "all-to-all") or has_fused_experts(job)),
        }

    def overruled_switches(self) -> dict[str, str]:
        return {"tp_overlap": "with latent attention"} if self.spec and self.spec.latent else {}

    def usual_switches(self) -> dict[str, Any]:
        if not (self.spec and self.spec.experts):
            return {}
        cheap = () if self._has_delayed_scaling() else ("norm", "activation")
        modules = cheap + (("mla-up",) if self.spec.latent else ())
        return {"dispatcher": "deepep", "recompute_modules": modules}

    def restricting_switches(self) -> tuple[str, ...]:
        return ("ep_overlap",)

    def _has_delayed_scaling(self) -> bool:
        return self.job.precision == "fp8" and self.job.configured_engine.fp8_recipe == "delayed"

    def _is_precision_aware(self) -> bool:
        return self.job.value("moment_dtype") == "bf16" or "optimizer" in self.job.value("offload")

    def split(self, split: Split) -> Obstacles:
        if not (spec := self.spec):
            return {}
        tp, cp, sequence_parallel, style = split.tp, split.cp, split.sequence_parallel, split.context_style
        kv, seq_len = spec.kv_heads, self.job.seq_len or 1
        obstacles = self.widths(spec, split) | {
            f"{kv} key/value heads on tp {tp}": kv % tp and tp % kv,
            "tp_overlap without sequence_parallel": self.job.value("tp_overlap") and tp > 1 and not sequence_parallel,
            "CUDA graphs of experts that hybridep feeds, without ep": has_fused_experts(self.job) and split.ep == 1,
            "experts that have biases with etp above 1": spec.experts and spec.experts.bias and split.etp > 1,
            "experts with tp but without sequence_parallel": spec.experts and tp > 1 and not sequence_parallel,
            f"sequence_parallel unless seq_len divides by {tp * cp}": sequence_parallel and seq_len % (tp * cp),
        }
        if cp > 1:
            obstacles |= {
                "cp without fused attention in 16 bits": not (
                    spec.flash_attention and self.job.value("flash_attention")
                )
                or self.job.precision == "fp32",
                "a sliding window with context_style ring": Trait.WINDOW in self.traits and style == "ring",
                f"latent attention with context_style {style}": spec.latent
                and style != ("all-gather" if spec.latent.indexer else "ring"),
                "context_style all-to-all unless the key/value heads divide by tp x cp": style == "all-to-all"
                and kv % (tp * cp),
            }
        return obstacles

    def storage(self, mesh: Mesh, zero: int) -> Obstacles:
        needs_zero = self._is_precision_aware() or self.job.value("low_precision_weights")
        return {
            f"ZeRO-{zero} with muon": zero > 1 and self.job.optimizer == "muon",
            "ZeRO with sgd": zero and self.job.optimizer == "sgd",
            "low_precision_weights, or moments in bf16 or on the host, without ZeRO": needs_zero
            and not zero
            and mesh.axes("zero"),
            "ZeRO-2 or 3 within a zero_group": zero > 1
            and len(mesh.axes("zero")) < len(mesh.axes("dp") + mesh.axes("cp")),
        } | self.experts_within_group(mesh, zero)

    def recompute(self, modes: set[str]) -> Obstacles:
        graphs = self.job.value("cuda_graphs")
        return {
            "offload of activations with full recompute, whose checkpoints it does not offload": "full" in modes
            and "activations" in self.job.value("offload"),
            "CUDA graphs around the recompute of dropout": "selective" in modes
            and graphs != "none"
            and Trait.DROPOUT in self.traits,
            "ep_overlap with full recompute": "full" in modes and self.job.value("ep_overlap"),
            f"cuda_graphs {graphs} with full recompute": "full" in modes and graphs in ("partial", "layers"),
        }

    def pipeline(self, pp: int, schedule: str, micro_batches: int) -> Obstacles:
        return {"ep_overlap in a pipeline that is not interleaved": self.job.value("ep_overlap") and schedule == "1f1b"}


def has_fused_experts(job: Job) -> bool:
    """Transformer Engine has one kernel for all experts, which reads the counts of their tokens on the device."""
    takes_all = job.value("cuda_graphs") in ("layers", "full")
    return takes_all and job.value("dispatcher") == "hybridep" and job.precision in ("mxfp8", "nvfp4")
