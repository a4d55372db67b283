"""A plan as a recipe of torchtitan 0.4: one Python file, which torchrun runs and another recipe can import."""

import sys
from math import ceil
from pathlib import Path
from textwrap import indent
from typing import Any

from cluster_specs.inputs.errors import InputError
from planner.models.decoder import Decoder
from planner.program.decisions import Decisions
from planner.program.limits import Obstacles
from planner.program.lowering import settings_of
from planner.program.schedules import SCHEDULES
from planner.trainers.decoder_traits import decoder_of, rope_scaling_of
from planner.trainers.flag_table import Flags, nested
from planner.trainers.launch import Setup, header, recompute_of, shell_path, torchrun
from planner.trainers.python_source import Code, call, imports_for
from planner.trainers.torchtitan import recipe_model
from planner.trainers.torchtitan.flags import FLAGS
from planner.trainers.torchtitan.layout import data_parallelism, modules_of_chunks
from planner.trainers.torchtitan.limits import TorchtitanLimits

RELEASE = "torchtitan 0.4.0"

_IMPORTS = recipe_model.IMPORTS | {
    "dataclasses": "dataclass",
    "torchtitan.components.data": "ConcatThenSplitPackingConfig GrainDataLoader TokenizedTrainingMicrobatch",
    "torchtitan.components.data.text_datasets": "DATASETS",
    "torchtitan.components.data.loader": "BaseDataLoader",
    "torchtitan.components.loss": "ChunkedLossWrapper CrossEntropyLoss",
    "torchtitan.components.optim": "Adam AdamW Optim OptimizersContainer",
    "torchtitan.config": "Configurable TrainingConfig",
    "torchtitan.config.parallelism": "ParallelismConfig",
    "torchtitan.config.transform": "AsyncTensorParallelTransform ContextParallelTransform MXFP8GroupedLinearConverter "
    "MXFP8LinearConverter NVFP4GroupedLinearConverter NVFP4LinearConverter TokenDispatcherTransform "
    "transform_model_config_",
    "torchtitan.distributed.activation_remat": "DefaultActivationRematConfig FullActivationRematConfig",
    "torchtitan.distributed.context_parallel": "HeadTailCPLoadBalancer",
    "torchtitan.models.common.attention": "FlexInnerAttention MLAAttention",
    "torchtitan.models.common.attention.cp_attention": "AllGatherKVFlexInnerAttention",
    "torchtitan.models.common.attention.cp_mla": "AllGatherKVMLAFlexAttention",
    "torchtitan.models.common.moe.token_dispatcher": "DeepEPTokenDispatcher HybridEPTokenDispatcher",
    "torchtitan.train": "main",
    "torchtitan.trainer": "Trainer",
}
# Python looks for modules in the script's folder first, so a recipe of one of these names would hide the real one.
_TAKEN_NAMES = sys.stdlib_module_names | {"torch", "torchtitan", "numpy", "datasets", "tokenizers", "triton"}
_NEWER_FLASH = {"hopper", "blackwell"}  # elsewhere it runs PyTorch's own FlashAttention 2

_PLANNED = """\
def planned():
    cross_entropy = CrossEntropyLoss.Config(global_vocab_size={vocab})
{body}
    # These are yours to set. They do not change the plan.
    config.hf_assets_path = "./tokenizer"
    config.dataloader = GrainDataLoader.Config(
        dataset=ConcatThenSplitPackingConfig(dataset=DATASETS["c4"]), max_num_documents={documents}
    )
    config.training.steps = 1000
    config.optim.optimizer.optimizers[0].lr = 3e-4
    return config
"""

_TRIAL = '''\
class NoTokenizer(Configurable):
    @dataclass(kw_only=True, slots=True)
    class Config(Configurable.Config):
        pass

    def __init__(self, config, **unused):
        pass


class RandomTokens(BaseDataLoader):
    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        pass

    def __init__(self, config, *, dp_rank, **unused):
        self.generator = torch.Generator().manual_seed(dp_rank)

    def __iter__(self):
        samples, length = {micro_batch}, {seq_len}
        while True:
            tokens = torch.randint({vocab}, (samples, length + 1), generator=self.generator)
            yield TokenizedTrainingMicrobatch(
                input=tokens[:, :-1].flatten(),
                labels=tokens[:, 1:].flatten(),
                positions=torch.arange(length).repeat(samples),
                padding_mask=torch.zeros(samples * length, dtype=torch.bool),
                loss_token_counts=torch.tensor(samples * length),
                routing_token_counts=torch.tensor([samples * length]),
            )

    def state_dict(self):
        return {{}}

    def load_state_dict(self, state):
        pass


def trial():
    """Twenty steps on random tokens, which show the plan's speed and memory."""
    config = planned()
    config.tokenizer = NoTokenizer.Config()
    config.dataloader = RandomTokens.Config(max_num_documents=config.dataloader.max_num_documents)
    config.training.steps = 20
    config.optim.lr_scheduler.warmup_steps = 20
    config.metrics.log_freq = 1
    return config


if __name__ == "__main__":
    sys.argv[1:1] = ["--module", "__main__", "--config", "trial"]  # later ones override these
    main()
'''


def obstacles(plan: Decisions) -> Obstacles:
    split_backward = plan.degree("pp") > 1 and SCHEDULES[plan.schedule].splits_backward
    return TorchtitanLimits(plan.graph, plan.job).beyond_newest(plan.mesh) | {
        # A rank fails in the first step, at least on a CPU.
        f"{plan.schedule} with selective recompute": split_backward and recompute_of(plan)[0] == "selective",
        # It runs, but on a CPU the second step's loss is not that of transformers.
        f"{plan.schedule} with the chunked loss": split_backward and plan.job.value("loss_kernel") == "chunked",
    }


def set_up(plan: Decisions, path: Path) -> Setup:
    spec, scaling, seq_len = decoder_of(plan.graph), rope_scaling_of(plan.graph), plan.job.seq_len
    assert spec and scaling and seq_len
    if path.suffix == ".py" and path.stem in _TAKEN_NAMES:
        raise InputError(
            f"{path}: this would hide Python's module {path.stem}. Choose another name, such as recipe.py."
        )
    limits = TorchtitanLimits(plan.graph, plan.job)
    sections = nested(_batch(plan, seq_len) | _layout(plan) | _training(plan, limits))
    backend = sections.pop("attention")
    if _needs_flex(plan, spec):
        backend = "flex"
    model = recipe_model.model_source(
        limits.closest_model()[0],
        spec,
        scaling,
        seq_len,
        backend,
        plan.degree("ep") > 1,
        sections.pop("model", {}),
    )
    body = indent(f"config = {_config(plan, spec, sections)}", "    ")
    planned = _PLANNED.format(vocab=spec.vocab, body=body, documents=_most_documents(plan, seq_len))
    trial = _TRIAL.format(vocab=spec.vocab, micro_batch=plan.micro_batch, seq_len=seq_len)
    source = "\n\n".join([model, planned, trial])
    launch, notes = f"{torchrun(plan)} {shell_path(path)}", _notes(plan, spec, backend)
    imports = f"import sys\nimport torch\n{imports_for(source, _IMPORTS)}"
    return Setup({path: f"{header(plan, RELEASE, launch, *notes)}\n{imports}\n{source}"}, launch, notes)


def _batch(plan: Decisions, seq_len: int) -> Flags:
    """This release counts tokens, not samples."""
    return {
        **FLAGS.spell(seq_len=seq_len),
        "training.num_tokens_per_microbatch_per_dp_rank": plan.micro_batch * seq_len,
        "training.num_tokens_per_train_step": plan.job.global_batch * seq_len,
    }


def _most_documents(plan: Decisions, seq_len: int) -> int | None:
    """CUDA graphs need a limit on the documents in a micro-batch. Its own recipes allow one for each 512 tokens."""
    return None if plan.job.value("cuda_graphs") == "none" else plan.micro_batch * max(16, ceil(seq_len / 512))


def _layout(plan: Decisions) -> Flags:
    flags = data_parallelism(plan) | FLAGS.spell(**{role: plan.degree(role) for role in ("tp", "cp", "ep", "pp")})
    flags["parallelism.enable_sequence_parallel"] = Code("SEQUENCE_PARALLEL")
    if plan.degree("cp") > 1:
        flags["parallelism.context_parallel_load_balancer"] = call("HeadTailCPLoadBalancer.Config")
    if plan.degree("pp") > 1:
        flags |= FLAGS.spell(schedule=plan.schedule)
        flags["parallelism.num_pp_microbatches"] = plan.micro_batches
        flags["parallelism.pipeline_parallel_module_fqns_per_model_part"] = modules_of_chunks(plan, "lm_head")
    return flags


def _training(plan: Decisions, limits: TorchtitanLimits) -> Flags:
    flags: Flags = {
        "optimizer.fused": "fuse_optimizer" in settings_of(plan).passes,
    }
    return flags | FLAGS.spell(recompute=recompute_of(plan)[0]) | FLAGS.spell_switches(limits.job_as_compiled())


def _needs_flex(plan: Decisions, spec: Decoder) -> bool:
    """The flash kernels cannot gather keys and values over cp, and FlashAttention 2 wants values as wide as keys."""
    narrow_values = spec.latent is not None and spec.latent.value_size != spec.head_size
    return plan.degree("cp") > 1 or (narrow_values and not _architectures(plan) <= _NEWER_FLASH)


def _architectures(plan: Decisions) -> set[str]:
    return {group.device.architecture for group in plan.cluster.node_groups}


def _config(plan: Decisions, spec: Decoder, sections: dict[str, Any]) -> Code:
    """Put each section into its class. The settings that are in none go to the trainer as they are."""
    settings = dict(sections["optimizer"])
    optimizer = call(f"{settings.pop('name')}.Config", pattern=".*", **settings)
    model = _converted_model(plan, spec, sections)  # which takes its own settings out of them
    documents = _most_documents(plan, plan.job.seq_len or 1)
    if documents:  # the config checks this as it is made
        sections["dataloader"] = call("RandomTokens.Config", max_num_documents=documents)
    return call(
        "Trainer.Config",
        model=model,
        parallelism=call("ParallelismConfig", **sections["parallelism"]),
        training=call("TrainingConfig", **sections["training"]),
        optim=call("Optim.Config", optimizer=call("OptimizersContainer.Config", optimizers=[optimizer])),
        **{key: value for key, value in sections.items() if not isinstance(value, dict)},
    )


def _converted_model(plan: Decisions, spec: Decoder, sections: dict[str, Any]) -> Code:
    model, transforms = call("model"), [_context_parallel_transform(spec)] if plan.degree("cp") > 1 else []
    if family := sections.pop("converters", None):
        # The head and the router are left in bf16.
        converters = [call(f"{family}LinearConverter.Config", fqns=["attention", "feed_forward", "shared_experts"])]
        for converter in converters + ([call(f"{family}GroupedLinearConverter.Config")] if spec.experts else []):
            model = call(f"{converter}.build().convert", model_config=model)
    if sections.pop("async_tensor_parallel", False) and plan.degree("tp") > 1:
        settings = {"enable_sequence_parallel": True, "disable_inplace_wgrad_accum": True}
        transforms.append(call("AsyncTensorParallelTransform", **settings))
    if dispatcher := sections.pop("token_dispatcher", None):
        tokens = plan.micro_batch * (plan.job.seq_len or 1) // (plan.degree("cp") * plan.degree("tp"))
        transforms.append(call("TokenDispatcherTransform", dispatcher=dispatcher, num_max_tokens_per_rank=tokens))
    return call("transform_model_config_", model=model, transforms=transforms) if transforms else model


def _context_parallel_transform(spec: Decoder) -> Code:
    plain, gathering = (
        ("MLAAttention", "AllGatherKVMLAFlexAttention")
        if spec.latent
        else ("FlexInnerAttention", "AllGatherKVFlexInnerAttention")
    )
    return call("ContextParallelTransform", inner_attention_map={Code(plain): Code(gathering)})


def _notes(plan: Decisions, spec: Decoder, backend: str) -> list[str]:
    notes = {
        "As it stands, it trains 20 steps on random tokens. To train on your data, set hf_assets_path, dataloader, "
        "steps and the learning rate in planned(), and add --config planned to the launch line.": True,
        "On these devices it needs a package of its own for attention: FlashAttention 3 on Hopper, or 4 on "
        "Blackwell.": backend == "varlen" and _architectures(plan) & _NEWER_FLASH,
        "Attention runs on FlexAttention, which may be slower than the flash kernel that is priced.": _needs_flex(
            plan, spec
        ),
        "Without flash attention it runs FlexAttention, which stores no scores and so needs less memory than is "
        "predicted.": not plan.job.value("flash_attention"),
        "It computes routed experts in bf16, even in an fp32 job.": spec.experts and plan.job.precision == "fp32",
        "No balancing loss is set. Give make_moe_config an aux_loss_coeff if you want one.": spec.experts
        and not spec.experts.balanced,
    }
    return [note for note, applies in notes.items() if applies]
