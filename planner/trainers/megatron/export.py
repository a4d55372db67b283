"""A plan as a script that runs Megatron-LM's pretrain_gpt.py."""

import shlex
from functools import partial
from pathlib import Path
from typing import NamedTuple

from planner.graph.ir import Graph
from planner.models.decoder import Decoder
from planner.models.huggingface.rope import Scaling
from planner.program.decisions import Decisions
from planner.program.limits import Obstacles
from planner.program.lowering import settings_of
from planner.program.parallelism import parallelism_of, recomputed_layers
from planner.program.schedules import group_size
from planner.trainers.decoder_traits import Trait, decoder_of, rope_scaling_of, traits_of
from planner.trainers.flag_table import Flags, FlagTable
from planner.trainers.launch import Exporter, Setup, header, recompute_of, shell_path, torchrun
from planner.trainers.megatron.flags import FLAGS, OLDER_FLAGS
from planner.trainers.megatron.limits import MegatronLimits, has_fused_experts
from planner.trainers.megatron.model_flags import expert_flags, model_flags, padded_vocab
from planner.trainers.megatron.variants import VARIANTS, hybrid_flags

_BUILT_IN_ROPE_FACTOR = 8


class _Release(NamedTuple):
    name: str
    flags: FlagTable = FLAGS
    end_token_past_vocab: bool = False  # its NullTokenizer ends documents with the id `vocab-size`
    fused_loss_in_bf16: bool = False  # its fused loss casts the gradient to bf16, whatever the job's precision
    ignores_rope_factor: bool = False
    lacks: frozenset[Trait] = frozenset()


_NEWEST = _Release("Megatron-LM core_v0.21.0")
_OLDER = _Release(
    "Megatron-LM core_v0.16.1",
    OLDER_FLAGS,
    end_token_past_vocab=True,
    fused_loss_in_bf16=True,
    ignores_rope_factor=True,
    lacks=VARIANTS,
)


def _set_up(release: _Release, plan: Decisions, path: Path) -> Setup:
    spec, scaling = decoder_of(plan.graph), rope_scaling_of(plan.graph)
    assert spec
    groups = {
        "model": model_flags(plan, spec, scaling),
        "experts": expert_flags(plan, spec, spec.experts) if spec.experts else {},
        "layout": _layout(plan) | _stages(plan, spec) | _recompute(plan),
        "training": _job(release, plan) | _speed(plan, spec) | _graphs(release, plan, spec),
    }
    if release.fused_loss_in_bf16 and "bf16" not in groups["training"]:
        groups["training"]["cross-entropy-loss-fusion"] = False
    arrays = {name: _array(name, flags) for name, flags in groups.items() if flags}
    words = " ".join(f'"${{{name}[@]}}"' for name in arrays)
    notes = _notes(release, plan, spec, scaling)
    variables = {
        "CUDA_DEVICE_MAX_CONNECTIONS=1": _needs_one_connection(plan),
        "NVTE_CPU_OFFLOAD_V1=1": "activations" in plan.job.value("offload"),
        "NCCL_GRAPH_REGISTER=0": plan.job.value("cuda_graphs") != "none",
    }
    environment = "".join(f"export {variable}\n\n" for variable, is_needed in variables.items() if is_needed)
    script = (
        f"#!/usr/bin/env bash\n{header(plan, release.name, *notes)}set -euo pipefail\n\n"
        f"{environment}{''.join(arrays.values())}{_array('trial', _trial(release, spec))}\n"
        'if [ $# -eq 0 ]; then\n  set -- "${trial[@]}"\nfi\n\n'
        f'exec {torchrun(plan)} \\\n  pretrain_{"hybrid" if spec.mamba else "gpt"}.py {words} "$@"\n'
    )
    return Setup({path: script}, f"bash {shell_path(path)}", notes)


def _needs_one_connection(plan: Decisions) -> bool:
    """Before Blackwell, only this keeps the traffic of tp and cp ahead of the kernels that hide it."""
    older = any(group.device.architecture != "blackwell" for group in plan.cluster.node_groups)
    needs_several = plan.job.value("ep_overlap") or plan.chunks[0].zero > 1
    return older and plan.degree("tp") * plan.degree("cp") > 1 and not needs_several


def _trial(release: _Release, spec: Decoder) -> Flags:
    """These run a few steps on mock data, if the script is given no arguments."""
    return {
        "mock-data": True,
        "tokenizer-type": "NullTokenizer",
        "vocab-size": release.end_token_past_vocab and spec.vocab - 1,
        "train-iters": 20,
        "lr": 1e-4,
        "log-interval": 1,
        "eval-iters": 0,
        "eval-interval": 1000,
        # An untrained router favours a few experts far more than a trained one does.
        "moe-router-force-load-balancing": spec.experts is not None,
    }


def _array(name: str, flags: Flags) -> str:
    """Write a bash array. True is a flag without a value, and False and None are left out."""
    lines = [
        f"  --{flag}\n" if value is True else f"  --{flag} {_quoted(value)}\n"
        for flag, value in flags.items()
        if value is not None and value is not False
    ]
    return f"{name}=(\n{''.join(lines)})\n"


def _quoted(value: object) -> str:
    return shlex.join(value) if isinstance(value, tuple) else shlex.quote(str(value))


def _layout(plan: Decisions) -> Flags:
    layout = parallelism_of(plan)
    flags = FLAGS.spell(tp=layout.tp, sequence_parallel=layout.sequence_parallel, cp=layout.cp)
    if layout.cp > 1:
        flags |= FLAGS.spell(context_style=plan.chunks[0].sharding.context_style)
    flags |= FLAGS.spell(zero=layout.zero) | {"ckpt-format": layout.zero > 1 and "fsdp_dtensor"}
    if layout.zero and layout.zero_group:
        flags["num-distributed-optimizer-instances"] = layout.dp * layout.cp // layout.zero_group
    return flags | FLAGS.spell(pp=layout.pp)


def _stages(plan: Decisions, spec: Decoder) -> Flags:
    counts, virtual = [layers for _, layers in recomputed_layers(plan)], parallelism_of(plan).virtual_stages
    flags: Flags = {}
    if (group := group_size(plan.degree("pp"), plan.micro_batches)) > plan.degree("pp") and virtual > 1:
        flags["microbatch-group-size-per-virtual-pipeline-stage"] = group
    if spec.mamba:
        return flags | hybrid_flags(spec, counts, plan.job.value("mtp_layers"))
    if len(set(counts)) == 1:
        return flags | {"num-layers-per-virtual-pipeline-stage": virtual > 1 and counts[0]}
    chunks = [
        (f"t*{count}" if count else "")
        + "m" * sum(layer.name.startswith("mtp.") for layer in plan.graph.layers[chunk.start : chunk.stop])
        for count, chunk in zip(counts, plan.chunks)
    ]
    return flags | {"pipeline-model-parallel-layout": f"E{'|'.join(chunks)}L"}


def _recompute(plan: Decisions) -> Flags:
    mode, most = recompute_of(plan)
    flags = FLAGS.spell(recompute=mode)
    if mode != "full":
        return flags
    if all(again == layers for again, layers in recomputed_layers(plan)):
        return flags | {"recompute-method": "uniform", "recompute-num-layers": 1}
    return flags | {"recompute-method": "block"} | FLAGS.spell(recompute_layers=most)


def _job(release: _Release, plan: Decisions) -> Flags:
    job, spec = plan.job, decoder_of(plan.graph)
    flags = FLAGS.spell(
        seq_len=job.seq_len, global_batch=job.global_batch, micro_batch=plan.micro_batch, optimizer=job.optimizer
    )
    # These switches are spelt as the plan runs them. Megatron refuses some that have nothing to act on.
    is_idle = plan.degree("ep") * plan.degree("etp") == 1 and job.value("dispatcher") in ("deepep", "hybridep")
    dispatcher = "all-to-all" if is_idle else job.value("dispatcher")
    as_run = job.with_values(
        fp8_recipe=plan.engine.fp8_recipe if job.precision == "fp8" else None,
        gradient_dtype=job.value("gradient_dtype") or (None if job.precision == "fp32" else "fp32"),
        dp_overlap="overlap" in settings_of(plan).passes,
        tp_overlap=job.value("tp_overlap") and plan.degree("tp") > 1,
        dispatcher=dispatcher if spec and spec.experts else None,
        recompute_modules=job.value("recompute_modules") if recompute_of(plan)[0] == "selective" else (),
        mtp_layers=job.value("mtp_layers") or None,
    )
    flags |= release.flags.spell_switches(as_run)
    if flags.keys() & {"use-precision-aware-optimizer", "fp8-param-gather"}:
        flags["use-distributed-optimizer"] = not plan.chunks[0].zero  # which a lone replica needs for them too
    if job.value("low_precision_weights") and job.precision == "nvfp4":
        flags |= {"fp8-param-gather": False, "fp4-param-gather": True}
    if "offload-modules" in flags and (not (spec and spec.experts) or "moe" in as_run.value("recompute_modules")):
        flags["offload-modules"] = tuple(x for x in flags["offload-modules"] if x not in ("expert_fc1", "moe_act"))
    is_fsdp, has_graphs = plan.chunks[0].zero > 1, job.value("cuda_graphs") != "none"
    return flags | {
        "megatron-fsdp-main-grads-dtype": release is _NEWEST
        and is_fsdp
        and as_run.value("gradient_dtype") == "fp32"
        and "fp32",
        "reuse-grad-buf-for-mxfp8-param-ag": job.precision == "mxfp8" and job.value("low_precision_weights"),
        "delay-wgrad-compute": job.value("ep_overlap") and not (has_graphs and spec and spec.qkv_bias),
    }


def _graphs(release: _Release, plan: Decisions, spec: Decoder) -> Flags:
    """List what CUDA graphs need besides their own flags. Around experts, that is shapes which never change."""
    job, scope = plan.job, plan.job.value("cuda_graphs")
    if scope == "none":
        return {}
    flags: Flags = {"te-rng-tracker": True, "no-check-for-nan-in-loss-and-grad": scope == "full"}
    if scope == "partial":
        kinds = {kind.mlp for kind in spec.kinds}
        ((key, parts),) = (
            pair for pair in release.flags.spell(cuda_graphs=scope).items() if isinstance(pair[1], tuple)
        )
        takes_mlp = not job.value("ep_overlap") and not (spec.mamba and spec.experts)
        dense = ("mlp",) if "dense" in kinds and takes_mlp else ()
        return flags | {key: (parts if "routed" in kinds else ("attn",)) + dense}
    capacity = plan.engine.expert_imbalance
    if has_fused_experts(job):
        return flags | {"use-transformer-engine-op-fuser": True, "moe-expert-rank-capacity-factor": capacity}
    padded = {"moe-expert-capacity-factor": capacity, "moe-pad-expert-input-to-capacity": True}
    padded["moe-pad-experts-for-cuda-graph-inference"] = release is _OLDER and scope == "full"
    return flags | (padded if spec.experts else {})


def _speed(plan: Decisions, spec: Decoder) -> Flags:
    """Turn on what the engine profile assumes. The fusions that are not named here are on by default."""
    passes = settings_of(plan).passes
    return {
        "transformer-impl": "transformer_engine",
        **FLAGS.spell(flash_attention=spec.flash_attention and plan.job.value("flash_attention")),
        "overlap-param-gather": "overlap" in passes and plan.chunks[0].zero > 0,
        "no-gradient-accumulation-fusion": "fuse_accumulation" not in passes,
    }


def _notes(release: _Release, plan: Decisions, spec: Decoder, scaling: Scaling | None) -> list[str]:
    padded, tp, traits = padded_vocab(plan, spec), plan.degree("tp"), traits_of(plan.graph)
    notes = {
        "Run it in a Megatron-LM checkout, with your data, tokenizer and learning-rate flags as its arguments. "
        "Without any, it trains 20 steps on mock data.": True,
        f"The vocabulary is padded from {spec.vocab} to {padded}.": padded > spec.vocab,
        "With tp above the key/value heads, Megatron gathers queries, keys and values over tp in each layer. "
        "The prediction leaves that out.": tp > spec.kv_heads,
        "This release's gpt_builders.py ignores --rope-scaling-factor and uses 8. Add "
        "rope_scaling_factor=args.rope_scaling_factor to its call of GPTModel.": release.ignores_rope_factor
        and scaling
        and scaling.kind == "llama3"
        and scaling.factor != _BUILT_IN_ROPE_FACTOR,
        "No flag sets the YaRN of latent attention. Before the config is made from the arguments, add args.beta_fast, "
        f"args.beta_slow = {scaling and (scaling.beta_fast, scaling.beta_slow)}.": Trait.RETUNED_DEEPSEEK_ROPE
        in traits,
        "Megatron ranks a group of experts by its best few, and transformers by its best one.": Trait.GROUPS_BY_BEST
        in traits,
        "The trial spreads tokens evenly over the experts, so it should be faster than this prediction, which has an "
        f"expert_imbalance of {plan.engine.expert_imbalance:g}.": plan.degree("ep") > 1
        and plan.engine.expert_imbalance > 1,
        "With your own arguments, no balancing loss is set: add --moe-aux-loss-coeff if you want one.": spec.experts
        and not spec.balancing_loss,
        "Megatron takes the balancing loss layer by layer, and transformers over all layers at once, so the same "
        "coefficient weighs differently.": spec.balancing_loss,
        "CUDA graphs around experts need a cap on their tokens. Those beyond it are dropped.": spec.experts
        and plan.job.value("cuda_graphs") in ("layers", "full"),
        "The dispatcher needs the package DeepEP, from its hybrid-ep branch for hybridep.": plan.job.value("dispatcher")
        in ("deepep", "hybridep"),
        "AMD's devices need ROCm's fork of Megatron-LM and of Transformer Engine.": any(
            group.device.architecture == "cdna" for group in plan.cluster.node_groups
        ),
    }
    return [note for note, applies in notes.items() if applies]


def _builds(graph: Graph) -> bool:
    return MegatronLimits.BUILDS.issuperset(traits_of(graph))


def _obstacles(release: _Release, plan: Decisions) -> Obstacles:
    job, is_older = plan.job, release is _OLDER
    return {
        f"{plan.graph.name} from an export, since it has {x.value}": x in release.lacks
        or x not in MegatronLimits.BUILDS
        for x in traits_of(plan.graph)
    } | {
        "CUDA graphs of experts that hybridep feeds": is_older and has_fused_experts(job),
        "muon with ZeRO or dp_overlap": is_older
        and job.optimizer == "muon"
        and (plan.chunks[0].zero or job.value("dp_overlap")),
        "ep_overlap with mtp_layers but no pipeline": is_older
        and job.value("ep_overlap")
        and job.value("mtp_layers")
        and plan.degree("pp") == 1,
        "low_precision_weights in nvfp4": is_older and job.precision == "nvfp4" and job.value("low_precision_weights"),
    }


def _exporter(release: _Release, *older: Exporter) -> Exporter:
    set_up, obstacles = partial(_set_up, release), partial(_obstacles, release)
    return Exporter(release.name, release.flags, set_up, "train.sh", obstacles, builds=_builds, older=older)


EXPORTER = _exporter(_NEWEST, _exporter(_OLDER))
