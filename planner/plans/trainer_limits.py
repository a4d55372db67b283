"""The limits of Megatron-LM, torchtitan and DeepSpeed that depend on the model, or on several choices at once.

Each method gives phrases that end "X cannot run", with whether they apply. Plain limits are in `Capabilities`.
"""

from typing import NamedTuple

from costmodel.engines import ENGINES
from planner.graph.ir import Graph
from planner.job import Job
from planner.models.decoder import Decoder
from planner.plans.decoder_traits import Trait, decoder_of, model_type_of, traits_of
from spmd_rules import Mesh

Faults = dict[str, object]


class Split(NamedTuple):
    """How one layer is shared."""

    tp: int
    cp: int
    ep: int
    etp: int
    sequence_parallel: bool
    context_style: str


class Limits:
    """An engine that has none."""

    def __init__(self, graph: Graph, job: Job) -> None:
        self.graph, self.job = graph, job

    def model(self) -> Faults:
        return {}

    def split(self, split: Split) -> Faults:
        return {}

    def storage(self, mesh: Mesh, zero: int) -> Faults:
        return {}

    def pipeline(self, pp: int, schedule: str, micro_batches: int) -> Faults:
        """Asked only if pp is above 1."""
        return {}


class _Trainer(Limits):
    """The trainers have their own code for decoders, which they cut only between layers."""

    def __init__(self, graph: Graph, job: Job) -> None:
        super().__init__(graph, job)
        self.spec, self.traits = decoder_of(graph), traits_of(graph)
        roles = [layer.block.role for layer in graph.layers]
        self.cut_inside = self.spec and (roles.count("layer"), roles.count("edge")) != (self.spec.layers, 2)

    def _building(self, buildable: frozenset[Trait]) -> Faults:
        name = self.graph.name
        return {
            f"{name}, since it builds only the decoders of its own code": not self.spec,
            **{f"{name} from an export, since it has {trait.value}": trait not in buildable for trait in self.traits},
            f"the loss {self.graph.loss_name}": self.graph.loss_name != "cross_entropy",
            "cuts inside a layer": self.cut_inside,
        }

    def _widths(self, spec: Decoder, split: Split) -> Faults:
        experts = spec.experts
        dense = not experts or experts.dense_layers
        return {
            f"{spec.heads} heads on tp {split.tp}": spec.heads % split.tp,
            f"an MLP of width {spec.ffn_hidden} on tp {split.tp}": dense and spec.ffn_hidden % split.tp,
            f"experts whose width does not divide by etp {split.etp}": experts and experts.width % split.etp,
            f"shared experts whose width does not divide by tp {split.tp}": experts and experts.shared_width % split.tp,
        }

    def _experts_within_group(self, mesh: Mesh, zero: int) -> Faults:
        outside = set(mesh.axes("ep") + mesh.axes("etp")) - set(mesh.axes("zero") + mesh.axes("tp"))
        return {"experts that are spread beyond their zero_group": zero and outside}


class Megatron(_Trainer):
    """pretrain_gpt.py, with Transformer Engine."""

    BUILDS = frozenset(
        {Trait.LAYER_NORM, Trait.TIED, Trait.GELU, Trait.DROPOUT, Trait.QKV_BIAS, Trait.ALL_BIASES}
        | {Trait.LEARNED_POSITIONS, Trait.LLAMA3_ROPE, Trait.DEEPSEEK_ROPE, Trait.PARTIAL_ROPE}
        | {Trait.OWN_HEAD_SIZE, Trait.HEAD_NORMS, Trait.LATENT, Trait.WINDOW, Trait.UNFUSED_ATTENTION}
        | {Trait.EXPERTS, Trait.SHARED_EXPERTS, Trait.DENSE_LAYERS}
    )

    def model(self) -> Faults:
        spec = self.spec
        experts = spec and spec.experts
        return self._building(self.BUILDS) | {
            # Only the kernel that also adds the bias approximates GELU by tanh.
            "tanh GELU without biases": spec and spec.activation == "gelu_tanh" and not spec.mlp_bias,
            "a lone expert's gate normalised to 1": experts and experts.per_token == 1 and experts.normalised,
            "sigmoid gates that are not normalised": experts
            and experts.score == "sigmoid"
            and experts.per_token > 1
            and not experts.normalised,
        }

    def split(self, split: Split) -> Faults:
        if not (spec := self.spec):
            return {}
        tp, cp, _, _, sequence_parallel, style = split
        kv, seq_len = spec.kv_heads, self.job.seq_len or 1
        faults = self._widths(spec, split) | {
            f"{kv} key/value heads on tp {tp}": kv % tp and tp % kv,
            "experts with tp but without sequence_parallel": spec.experts and tp > 1 and not sequence_parallel,
            f"sequence_parallel unless seq_len divides by {tp * cp}": sequence_parallel and seq_len % (tp * cp),
        }
        if cp > 1:
            faults |= {
                "cp without fused attention in 16 bits": not spec.flash_attention or self.job.precision == "fp32",
                "a sliding window with context_style ring": Trait.WINDOW in self.traits and style == "ring",
                f"latent attention with context_style {style}": spec.latent and style != "ring",
                "context_style all-to-all unless the key/value heads divide by tp x cp": style == "all-to-all"
                and kv % (tp * cp),
            }
        return faults

    def storage(self, mesh: Mesh, zero: int) -> Faults:
        return {"ZeRO with sgd": zero and self.job.optimizer == "sgd"} | self._experts_within_group(mesh, zero)


class Torchtitan(_Trainer):
    MODELS = (
        ("llama3", frozenset({Trait.LLAMA3_ROPE, Trait.RETUNED_LLAMA3_ROPE})),
        ("qwen3", frozenset({Trait.TIED, Trait.OWN_HEAD_SIZE, Trait.HEAD_NORMS, Trait.EXPERTS})),
        (
            "deepseek_v3",
            frozenset({Trait.LATENT, Trait.DEEPSEEK_ROPE, Trait.EXPERTS, Trait.SHARED_EXPERTS, Trait.DENSE_LAYERS}),
        ),
    )

    def closest_model(self) -> tuple[str, frozenset[Trait]]:
        """The one of its models that lacks the fewest traits. That of DeepSeek has no other attention."""
        fitting = [model for model in self.MODELS if (Trait.LATENT in model[1]) == (Trait.LATENT in self.traits)]
        return min(fitting, key=lambda model: len(set(self.traits) - model[1]))

    def model(self) -> Faults:
        return self._building(self.closest_model()[1]) | {
            "only one of fuse_norms and fuse_elementwise, since torch.compile does both": len(self._fusions()) > 1,
            "experts in fp8": Trait.EXPERTS in self.traits and self.job.precision == "fp8",
            "latent attention without experts": Trait.LATENT in self.traits and Trait.EXPERTS not in self.traits,
        }

    def split(self, split: Split) -> Faults:
        if not (spec := self.spec):
            return {}
        tp, cp, ep, etp, _, _ = split
        return self._widths(spec, split) | {
            f"{spec.kv_heads} key/value heads on tp {tp}": spec.kv_heads % tp,
            f"a seq_len that does not divide by 2 x tp x cp = {2 * tp * cp}": (self.job.seq_len or 1) % (2 * tp * cp),
            "etp other than tp, or than 1 with ep": etp != tp and (etp > 1 or ep == 1),
        }

    def storage(self, mesh: Mesh, zero: int) -> Faults:
        dp, cp, tp, pp, ep, group = (mesh.size(mesh.axes(role)) for role in ("dp", "cp", "tp", "pp", "ep", "zero"))
        return {
            "ZeRO-0 beside tp, pp, cp or ep (they need FSDP: zero 1 with pp, else 2 or 3)": not zero
            and dp * cp > 1
            and tp * pp * cp * ep > 1,
            "ZeRO-1 without a pipeline": zero == 1 and pp == 1,
            # Its mixed precision is FSDP's. Without that it would train in fp32, and only warn.
            f"tp or pp in {self.job.precision} without dp or cp to shard over": (group == 1 or not zero)
            and tp * pp > 1
            and self.job.precision != "fp32",
            "a zero_group of 1, or one that is no multiple of cp": zero and (group % cp or group == 1 < dp),
        } | self._experts_within_group(mesh, zero)

    def pipeline(self, pp: int, schedule: str, micro_batches: int) -> Faults:
        rounds = max(1, micro_batches // pp)
        return {
            f"a pipeline of {self.graph.name}, which its qwen3 model builds": self.closest_model()[0] == "qwen3",
            "1f1b with fewer micro-batches than stages": schedule == "1f1b" and micro_batches < pp,
            "zero-bubble with torch.compile": schedule == "zero-bubble" and self.compiles(),
            f"zero-bubble with {micro_batches} micro-batches on pp {pp}": schedule == "zero-bubble"
            and micro_batches % rounds,
        }

    def compiles(self) -> bool:
        """Its float8 layers are slower than bf16 ones unless they are compiled."""
        return any(self._fusions()) or self.job.precision == "fp8"

    def _fusions(self) -> set[bool]:
        engine, switches = ENGINES[self.job.engine], dict(self.job.passes)
        return {switches.get(name, name in engine.passes) for name in engine.compiled_passes}


class DeepSpeed(_Trainer):
    """The user's script brings the model, so ZeRO takes any."""

    AUTO_EP_MODELS = ("mixtral", "qwen3_moe", "deepseek_v3")

    def split(self, split: Split) -> Faults:
        tp, _, ep, etp, _, _ = split
        if not (spec := self.spec):
            return {f"tp, ep or etp of {self.graph.name}, which is no decoder from a config": tp * ep * etp > 1}
        return self._widths(spec, split) | {
            f"{spec.kv_heads} key/value heads on tp {tp}": spec.kv_heads % tp,
            "experts with tp or etp": spec.experts and tp * etp > 1,
            f"ep of {self.graph.name}": ep > 1 and model_type_of(self.graph) not in self.AUTO_EP_MODELS,
        }

    def storage(self, mesh: Mesh, zero: int) -> Faults:
        return {
            "ep with a pipeline": mesh.axes("ep") and mesh.axes("pp"),
            "the pass overlap with a pipeline, or without ZeRO": ("overlap", True) in self.job.passes
            and (mesh.axes("pp") or not zero),
        }

    def pipeline(self, pp: int, schedule: str, micro_batches: int) -> Faults:
        return {
            f"a pipeline of {self.graph.name}, which is no decoder from a config": not self.spec,
            "cuts inside a layer": self.cut_inside,
        }


LIMITS: dict[str, type[Limits]] = {"megatron": Megatron, "torchtitan": Torchtitan, "deepspeed": DeepSpeed}
