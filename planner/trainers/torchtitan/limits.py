"""What torchtitan cannot run, where that depends on the model or on several choices at once."""

from planner.program.job import Job
from planner.program.limits import Obstacles, Split
from planner.trainers.decoder_limits import DecoderLimits
from planner.trainers.decoder_traits import Trait
from spmd_rules import Mesh


class TorchtitanLimits(DecoderLimits):
    """It runs a plan if either of the releases that we export for does."""

    QUERY_BLOCK = 128
    MODELS = (
        ("llama3", frozenset({Trait.LLAMA3_ROPE, Trait.RETUNED_LLAMA3_ROPE, Trait.TIED})),
        ("qwen3", frozenset({Trait.TIED, Trait.OWN_HEAD_SIZE, Trait.HEAD_NORMS, Trait.EXPERTS})),
        (
            "deepseek_v3",
            frozenset({Trait.LATENT, Trait.DEEPSEEK_ROPE, Trait.EXPERTS, Trait.SHARED_EXPERTS, Trait.DENSE_LAYERS}),
        ),
    )

    def closest_model(self, older: bool = False) -> tuple[str, frozenset[Trait]]:
        """Return the one of its models that lacks the fewest traits. That of DeepSeek has no other attention.

        In the `older` release, 0.2.2, Llama cannot tie its embeddings.
        """
        models = [(name, has - {Trait.TIED} if older and name == "llama3" else has) for name, has in self.MODELS]
        fitting = [model for model in models if (Trait.LATENT in model[1]) == (Trait.LATENT in self.traits)]
        return min(fitting, key=lambda model: len(set(self.traits) - model[1]))

    def model(self) -> Obstacles:
        return self.building(self.closest_model(older=self.job.precision == "fp8")[1]) | {
            "only one of fuse_norms and fuse_elementwise, since torch.compile does both": len(self._fusions()) > 1,
            "a chunked loss in fp8, since no release has both": self.job.precision == "fp8"
            and self.job.value("loss_kernel") == "chunked",
            "experts in fp8": Trait.EXPERTS in self.traits and self.job.precision == "fp8",
            "low_precision_weights with rowwise scaling": self.job.value("low_precision_weights")
            and self.job.value("fp8_recipe") == "rowwise",
            "fp32 gradients or moments without master weights": not self.job.value("master_weights")
            and "fp32" in (self.job.value("gradient_dtype"), self.job.value("moment_dtype")),
            "latent attention without experts": Trait.LATENT in self.traits and Trait.EXPERTS not in self.traits,
        }

    def split(self, split: Split) -> Obstacles:
        if not (spec := self.spec):
            return {}
        tp, cp, ep, etp = split.tp, split.cp, split.ep, split.etp
        return self.widths(spec, split) | {
            f"{spec.kv_heads} key/value heads on tp {tp}": spec.kv_heads % tp,
            f"a seq_len that does not divide by 2 x tp x cp = {2 * tp * cp}": (self.job.seq_len or 1) % (2 * tp * cp),
            "cuda_graphs with expert parallelism, whose dispatch waits for the host": ep > 1
            and self.job.value("cuda_graphs") != "none",
            f"the dispatcher {self.job.value('dispatcher')} without ep, or with etp": (ep == 1 or etp > 1)
            and self.job.value("dispatcher") != "all-to-all",
            "etp other than tp, or than 1 with ep": etp != tp and (etp > 1 or ep == 1),
        }

    def storage(self, mesh: Mesh, zero: int) -> Obstacles:
        dp, cp, tp, pp, ep, group = (mesh.size(mesh.axes(role)) for role in ("dp", "cp", "tp", "pp", "ep", "zero"))
        return {
            "ZeRO-0 beside tp, pp, cp or ep (they need FSDP: zero 1, or without pp also 2 or 3)": not zero
            and dp * cp > 1
            and tp * pp * cp * ep > 1,
            **self._in_no_one_release(mesh, zero),
            "ep_overlap without a pipeline": self.job.value("ep_overlap") and pp == 1,
            # Its mixed precision is FSDP's. Without that it would train in fp32, and only warn.
            f"tp or pp in {self.job.precision} without dp or cp to shard over": (group == 1 or not zero)
            and tp * pp > 1
            and self.job.precision != "fp32",
            "a zero_group of 1, or one that is no multiple of cp": zero and (group % cp or group == 1 < dp),
        } | self.experts_within_group(mesh, zero)

    def pipeline(self, pp: int, schedule: str, micro_batches: int) -> Obstacles:
        rounds = max(1, micro_batches // pp)
        return {
            "a pipeline with tied embeddings": Trait.TIED in self.traits,
            # With selective recompute, only 0.2.2 runs this schedule, and it has no pipeline of such a model.
            f"zero-bubble for {self.graph.name}": schedule == "zero-bubble"
            and self.closest_model(older=True)[0] == "qwen3",
            "ep_overlap in any schedule but dualpipe-v": self.job.value("ep_overlap") and schedule != "dualpipe-v",
            f"the interleaved schedule with {micro_batches} micro-batches on pp {pp}": schedule == "interleaved"
            and micro_batches % rounds,
            "1f1b with fewer micro-batches than stages": schedule == "1f1b" and micro_batches < pp,
            "zero-bubble in fp8, which needs torch.compile": schedule == "zero-bubble" and self.job.precision == "fp8",
            f"zero-bubble with {micro_batches} micro-batches on pp {pp}": schedule == "zero-bubble"
            and micro_batches % rounds,
        }

    def beyond_newest(self, mesh: Mesh) -> Obstacles:
        """List what only 0.2.2 can run. The attention of 0.4 gives each cp rank whole blocks of queries."""
        cp, tp, ep, etp = (mesh.size(mesh.axes(role)) for role in ("cp", "tp", "ep", "etp"))
        multiple = cp * self.QUERY_BLOCK
        return {
            "in fp8": self.job.precision == "fp8",
            "ep_overlap": self.job.value("ep_overlap"),
            "experts that are cut by etp": Trait.EXPERTS in self.traits and etp > 1,
            "experts with ep below tp": Trait.EXPERTS in self.traits and ep < tp,
            f"cp {cp} unless seq_len divides by {multiple}": cp > 1 and (self.job.seq_len or 1) % multiple,
        }

    def beyond_older(self, mesh: Mesh, zero: int) -> Obstacles:
        """List what only 0.4 can run."""
        name, buildable = self.closest_model(older=True)
        return {
            f"{self.graph.name}, with its tied embeddings and rotary scaling": set(self.traits) - buildable,
            "ZeRO-1 without a pipeline": zero == 1 and not mesh.axes("pp"),
            "with cuda_graphs": self.job.value("cuda_graphs") != "none",
            "the dispatcher hybridep": self.job.value("dispatcher") == "hybridep",
            f"a pipeline of {self.graph.name}": mesh.axes("pp") and name == "qwen3",
        }

    def _in_no_one_release(self, mesh: Mesh, zero: int) -> Obstacles:
        return {
            f"this in any one release: 0.4 cannot run {old}, and 0.2.2 cannot run {new}": True
            for old, needs_older in self.beyond_newest(mesh).items()
            for new, needs_newest in self.beyond_older(mesh, zero).items()
            if needs_older and needs_newest
        }

    def compiles(self) -> bool:
        """Its float8 layers are slower than bf16 ones unless they are compiled."""
        return any(self._fusions()) or self.job.precision == "fp8"

    def job_as_compiled(self) -> Job:
        """Return the job with `compile` as it must be exported, since its `passes` override that switch."""
        return self.job.with_values(compile=self.compiles())

    def _fusions(self) -> set[bool]:
        engine = self.job.configured_engine
        return {name in engine.passes for name in engine.compiled_passes}
