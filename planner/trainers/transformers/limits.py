"""What the Trainer cannot run, where that depends on the model or on several choices at once."""

from planner.program.decisions import Decisions
from planner.program.job import Job
from planner.program.limits import Limits, Obstacles, Split
from planner.sharding.standard import expert_weights
from spmd_rules import Mesh

# The causal language models that Liger-Kernel 0.8.7 patches. It leaves any other as it is, and only logs that.
_LIGER_MODELS = (
    *("llama", "llama4_text", "mistral", "ministral", "mixtral", "gemma", "gemma2", "gemma3_text", "gemma4_text"),
    *("qwen2", "qwen3", "qwen3_moe", "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "phi3", "olmo2", "olmo3"),
    *("deepseek_v2", "deepseek_v3", "deepseek_v4", "glm4", "gpt_oss", "granite", "nemotron", "smollm3", "falcon_h1"),
    *("hunyuan_v1_dense", "hunyuan_v1_moe", "exaone4"),
)

UNSHARDABLE = ("int4", "int8")


def uses_liger(job: Job) -> bool:
    return bool(job.value("fused_kernels") or job.value("loss_kernel") != "plain")


def quantization_obstacles(plan: Decisions, shards_weights: bool) -> Obstacles:
    """Older releases ran these, so they are priced. They are not exported."""
    quantization = plan.job.value("quantization")
    return {
        "quantised experts, since bitsandbytes takes only linear layers": quantization not in (None, "int4")
        and expert_weights(plan.graph),
        f"sharded or offloaded {quantization} weights, since only nf4 passes for floats": shards_weights
        and quantization in UNSHARDABLE,
    }


class TransformersLimits(Limits):
    def model(self) -> Obstacles:
        job, moments = self.job, self.job.value("moment_dtype")
        weights = "fp32" if job.value("master_weights") else job.precision
        return {
            f"Liger's kernels in {self.graph.name}": uses_liger(job) and self.graph.model_type not in _LIGER_MODELS,
            f"{moments} moments of {weights} weights": moments not in (None, "int8", weights),
            "SGD with a fused update or 8-bit moments": job.optimizer == "sgd"
            and (moments == "int8" or job.value("fused_optimizer")),
            "8-bit moments on the host": moments == "int8" and "optimizer" in job.value("offload"),
        }

    def split(self, split: Split) -> Obstacles:
        return {"tensor parallelism": split.tp * split.etp > 1}

    def storage(self, mesh: Mesh, zero: int) -> Obstacles:
        job = self.job
        return {
            "sync_each_batch without FSDP": job.value("sync_each_batch") and not (zero and mesh.axes("zero")),
            "8-bit moments under FSDP, whose shards bitsandbytes cannot update": zero
            and job.value("moment_dtype") == "int8",
        }

    def pipeline(self, pp: int, schedule: str, micro_batches: int) -> Obstacles:
        return {"a pipeline": True}
