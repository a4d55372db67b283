"""A plan as a job file of torchtitan 0.2, with a module beside it that registers the model's shape."""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from cluster_specs.inputs.errors import InputError
from planner.models.decoder import Decoder
from planner.models.huggingface.rope import Scaling
from planner.program.decisions import Decisions
from planner.program.limits import Obstacles
from planner.program.lowering import settings_of
from planner.program.schedules import SCHEDULES
from planner.trainers.decoder_traits import decoder_of, rope_scaling_of
from planner.trainers.flag_table import Flags
from planner.trainers.launch import Setup, header, recompute_of, shell_path, torchrun
from planner.trainers.torchtitan.flags import TOML_FLAGS
from planner.trainers.torchtitan.layout import data_parallelism, modules_of_chunks
from planner.trainers.torchtitan.limits import TorchtitanLimits

RELEASE = "torchtitan 0.2.2"

_FLAVOR = "planned"
_MODULE = '''\
"""The planned model, as a flavor of {release}. Written by plan-model."""

from dataclasses import replace

from torchtitan.protocols.train_spec import get_train_spec

flavors = get_train_spec({name!r}).model_args
base = type(flavors["debugmodel"])()
flavors[{flavor!r}] = replace(
    base,
{arguments})
'''


def obstacles(plan: Decisions) -> Obstacles:
    limits = TorchtitanLimits(plan.graph, plan.job.with_values(compile=False))
    return limits.beyond_older(plan.mesh, plan.chunks[0].zero) | {
        f"{plan.schedule} with torch.compile, which fp8 and tp_overlap need": forced(plan).get("compile") is False
        and (limits.compiles() or _overlaps_tp(plan))
    }


def forced(plan: Decisions) -> dict[str, bool]:
    """It compiles whole layers, whose backward pass could not then be split. Its fp8 and async tp need the compiler."""
    if plan.degree("pp") > 1 and SCHEDULES[plan.schedule].splits_backward:
        return {"compile": False}
    return {"compile": True} if plan.job.precision == "fp8" or _overlaps_tp(plan) else {}


def _overlaps_tp(plan: Decisions) -> bool:
    return bool(plan.job.value("tp_overlap")) and plan.degree("tp") > 1


def nearest(plan: Decisions) -> Decisions:
    """Leave out what only 0.4 has and the search may have chosen, which changes the speed alone."""
    job = plan.job.with_values(cuda_graphs="none")
    if job.value("dispatcher") == "hybridep":
        job = job.with_values(dispatcher="all-to-all")
    chunks = (chunk._replace(zero=2) if chunk.zero == 1 and plan.degree("pp") == 1 else chunk for chunk in plan.chunks)
    return replace(plan, job=job, chunks=tuple(chunks))


def set_up(plan: Decisions, path: Path) -> Setup:
    spec, scaling, limits = decoder_of(plan.graph), rope_scaling_of(plan.graph), TorchtitanLimits(plan.graph, plan.job)
    assert spec and scaling
    if ":" in str(path.parent):
        raise InputError(f"{path}: PYTHONPATH cannot name a folder with a colon in it. Choose another.")
    name, job = limits.closest_model(older=True)[0], plan.job
    module = path.with_name(f"planned_{re.sub(r'[^0-9A-Za-z]', '_', path.stem)}.py")
    flags: Flags = {
        "experimental.custom_import": module.stem,
        "model.name": name,
        "model.flavor": _FLAVOR,
        **TOML_FLAGS.spell(optimizer=job.optimizer),
        "optimizer.implementation": "fused" if "fuse_optimizer" in settings_of(plan).passes else "foreach",
        **TOML_FLAGS.spell(seq_len=job.seq_len, global_batch=job.global_batch),
        # A pipeline cuts the local batch into micro-batches. Without one, gradients add up over local batches.
        "training.local_batch_size": plan.micro_batch * (plan.micro_batches if plan.degree("pp") > 1 else 1),
        **_degrees(plan),
        **_pipeline(plan),
        **TOML_FLAGS.spell(recompute=recompute_of(plan)[0]),
        **TOML_FLAGS.spell_switches(limits.job_as_compiled()),
    }
    launch = (
        f'PYTHONPATH={shell_path(path.parent)}"${{PYTHONPATH:+:$PYTHONPATH}}" {torchrun(plan)} '
        f"-m torchtitan.train --job.config_file {shell_path(path)}"
    )
    notes = _notes(plan, scaling)
    shape = _MODULE.format(
        release=RELEASE,
        name=name,
        flavor=_FLAVOR,
        arguments="".join(_argument(*pair) for pair in (_shape(spec, scaling) | _MODELS[name](spec, scaling)).items()),
    )
    return Setup({path: header(plan, RELEASE, launch, *notes) + _toml(flags), module: shape}, launch, notes)


def _toml(flags: Flags) -> str:
    """Numbers, truth values, ASCII strings and lists of them are written in TOML as in JSON."""
    tables: dict[str, str] = {}
    for path, value in flags.items():
        table, _, key = path.rpartition(".")
        tables[table] = tables.get(table, f"\n[{table}]\n") + f"{key} = {json.dumps(value)}\n"
    return "".join(tables.values())


def _argument(key: str, value: Any) -> str:
    if not isinstance(value, dict):
        return f"    {key}={value!r},\n"
    inner = "".join(f"    {_argument(*pair)}" for pair in value.items())
    return f"    {key}=replace(\n        base.{key},\n{inner}    ),\n"


def _degrees(plan: Decisions) -> Flags:
    degrees = {role: plan.degree(role) for role in ("tp", "cp", "ep", "etp", "pp")}
    if degrees["ep"] == 1:
        degrees["etp"] = 1  # without ep, it cuts the experts by tp
    return data_parallelism(plan) | TOML_FLAGS.spell(**degrees)


def _pipeline(plan: Decisions) -> Flags:
    if plan.degree("pp") == 1:
        return {}
    return {
        **TOML_FLAGS.spell(schedule=plan.schedule),
        "parallelism.pipeline_parallel_microbatch_size": plan.micro_batch,
        "parallelism.module_fqns_per_model_part": modules_of_chunks(plan, "output"),
    }


def _shape(spec: Decoder, scaling: Scaling) -> dict[str, Any]:
    shape: dict[str, Any] = {
        "vocab_size": spec.vocab,
        "n_layers": spec.layers,
        "dim": spec.hidden,
        "n_heads": spec.heads,
        "norm_eps": spec.norm_eps,
        "rope_theta": scaling.rope_theta,
        "max_seq_len": spec.max_positions,
    }
    if experts := spec.experts:
        shape["moe_inter_dim"] = experts.width
        shape["moe_args"] = {
            "num_experts": experts.count,
            "top_k": experts.per_token,
            "num_shared_experts": experts.shared_width // experts.width,
            "score_func": experts.score,
            "route_norm": experts.normalised,
            "route_scale": experts.gain,
            "score_before_experts": False,
            **(
                {"num_expert_groups": experts.groups, "num_limited_groups": experts.top_groups}
                if experts.groups > 1
                else {}
            ),
            **({} if experts.balanced else {"load_balance_coeff": None}),
        }
    return shape


def _llama(spec: Decoder, scaling: Scaling) -> dict[str, Any]:
    bands = "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"
    stretch = {"scaling_factor": scaling.factor, **{key: getattr(scaling, key) for key in bands}}
    return {
        "n_kv_heads": spec.kv_heads,
        # It has no field for the MLP's width. These make two thirds of the width, and round that up to the whole.
        "ffn_dim_multiplier": spec.ffn_hidden / (4 * spec.hidden),
        "multiple_of": spec.ffn_hidden,
        "rope_scaling_args": stretch if scaling.kind == "llama3" else {"scaling_factor": 1.0},
    }


def _qwen(spec: Decoder, scaling: Scaling) -> dict[str, Any]:
    return {
        "n_kv_heads": spec.kv_heads,
        "head_dim": spec.head_size,
        "hidden_dim": spec.ffn_hidden,
        "qk_norm": spec.qk_norm == "head",
        "enable_weight_tying": spec.tied_embeddings,
        "moe_enabled": spec.experts is not None,
    }


def _deepseek(spec: Decoder, scaling: Scaling) -> dict[str, Any]:
    assert spec.latent and spec.experts
    return {
        "inter_dim": spec.ffn_hidden,
        "n_dense_layers": spec.experts.dense_layers,
        "q_lora_rank": spec.latent.query_rank or 0,
        "kv_lora_rank": spec.latent.key_value_rank,
        "qk_nope_head_dim": spec.head_size - spec.latent.rotary_size,
        "qk_rope_head_dim": spec.latent.rotary_size,
        "v_head_dim": spec.latent.value_size,
        "rope_factor": scaling.factor if scaling.kind == "yarn" else 1.0,
        "mscale": scaling.mscale,
    }


_MODELS: dict[str, Callable[[Decoder, Scaling], dict[str, Any]]] = {
    "llama3": _llama,
    "qwen3": _qwen,
    "deepseek_v3": _deepseek,
}


def _notes(plan: Decisions, scaling: Scaling) -> list[str]:
    notes = ["Add --model.hf_assets_path with your tokenizer's folder, and your data and learning-rate flags."]
    if not plan.job.value("flash_attention"):
        notes.append("No flag turns flash attention off. It stores the scores only if PyTorch has no such kernel.")
    if scaling.kind == "yarn" and (plan.job.seq_len or 0) <= scaling.original_max_position_embeddings:
        notes.append(f"It applies YaRN only to sequences above {scaling.original_max_position_embeddings} tokens.")
    return notes
