"""Small models of each kind, the layouts that an engine accepts for them, and what an export really launches."""

import json
import os
import random
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise

import planner
from cluster_specs.inputs.errors import InputError
from planner.models.huggingface.loading import from_config
from planner.program.switches import Scope, switches_in
from planner.trainers import engine_named

_LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 8,
    "hidden_size": 128,
    "intermediate_size": 352,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "vocab_size": 1024,
    "max_position_embeddings": 64,
}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 96}
_BANDS = {"low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192}
_YARN = {"rope_type": "yarn", "factor": 40, "mscale": 1, "mscale_all_dim": 1, "original_max_position_embeddings": 4096}

CONFIGS = {
    "llama": _LLAMA,
    "llama-3.1": _LLAMA
    | {
        "rope_theta": 5e5,
        "max_position_embeddings": 2**17,
        "rope_scaling": {"rope_type": "llama3", "factor": 8, **_BANDS},
    },
    "mistral": _LLAMA | {"model_type": "mistral", "sliding_window": 16},
    "qwen2": _LLAMA | {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 16, "max_window_layers": 3},
    "qwen3": _LLAMA | {"model_type": "qwen3", "head_dim": 32, "tie_word_embeddings": True},
    "mixtral": _LLAMA | {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3-moe": _LLAMA | _EXPERTS | {"model_type": "qwen3_moe", "num_local_experts": 8},
    "deepseek": _LLAMA
    | _EXPERTS
    | {"model_type": "deepseek_v3", "num_key_value_heads": 8, "n_routed_experts": 8, "n_group": 2, "topk_group": 1}
    | {"q_lora_rank": 48, "kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16}
    | {"first_k_dense_replace": 1, "max_position_embeddings": 163840, "rope_scaling": _YARN},
    "gpt2": {"model_type": "gpt2", "n_layer": 8, "n_embd": 128, "n_head": 8, "vocab_size": 1024, "n_positions": 64},
}

CONFIGS["llama-3.2"] = CONFIGS["llama-3.1"] | {
    "tie_word_embeddings": True,
    "rope_scaling": {"rope_type": "llama3", "factor": 32, **_BANDS},
}

_QWEN_EXPERTS = _EXPERTS | {"num_experts": 8, "shared_expert_intermediate_size": 192}
_DELTA = {"head_dim": 16, "linear_num_key_heads": 4, "linear_num_value_heads": 8, "linear_key_head_dim": 16}
_MAMBA = {"head_dim": 16, "mamba_num_heads": 16, "mamba_head_dim": 16, "n_groups": 4, "ssm_state_size": 16}

# Megatron-LM builds these with kernels that no CPU has, so only its reading of them is checked.
LATER_CONFIGS = {
    "glm": _LLAMA | _EXPERTS | {"model_type": "glm4_moe", "n_routed_experts": 8, "attention_bias": True},
    "qwen2-moe": _LLAMA | _QWEN_EXPERTS | {"model_type": "qwen2_moe", "decoder_sparse_step": 2},
    "qwen3-next": _LLAMA | _QWEN_EXPERTS | _DELTA | {"model_type": "qwen3_next"},
    "qwen3.5": _LLAMA | _DELTA | {"model_type": "qwen3_5_text"},
    "nemotron": _LLAMA | {"model_type": "nemotron"},
    "nemotron-h": _LLAMA
    | _EXPERTS
    | _MAMBA
    | {"model_type": "nemotron_h", "hybrid_override_pattern": "MEM*M-ME", "moe_shared_expert_intermediate_size": 192},
    "gpt-oss": _LLAMA | {"model_type": "gpt_oss", "num_local_experts": 8, "head_dim": 16, "sliding_window": 16},
    "smollm3": _LLAMA | {"model_type": "smollm3"},
    "deepseek-v2": CONFIGS["deepseek"] | {"model_type": "deepseek_v2", "topk_method": "group_limited_greedy"},
    "deepseek-v3.2": CONFIGS["deepseek"] | {"model_type": "deepseek_v32", "index_head_dim": 16, "index_topk": 8},
    "kimi-k2": CONFIGS["deepseek"] | {"model_type": "kimi_k2", "rope_scaling": _YARN | {"beta_fast": 1}},
}

_CHOICES = {
    "tp": [1, 2, 4, 8],
    "pp": [1, 1, 2, 4],
    "cp": [1, 1, 2],
    "ep": [1, 2, 4],
    "etp": [None, 1, 2],
    "zero": [0, 1, 2, 3],
    "zero_group": [None, None, 1, 2, 4],
    "micro_batch": [1, 2, 8],
    "virtual_stages": [1, 1, 2, 3],
    "schedule": [None, None, "gpipe", "zero-bubble"],
    "recompute": ["none", "selective", "full"],
    "recompute_layers": [None, None, 1],
    "sequence_parallel": [False, True],
    "context_style": ["ring", "all-to-all", "all-gather"],
    "precision": ["bf16", "bf16", "fp16", "fp32"],
    "optimizer": ["adamw", "adamw", "adam", "sgd"],
}


def model(kind, name=None, **changes):
    return from_config((CONFIGS | LATER_CONFIGS)[kind] | changes, name=name or kind)


def tiny(kind="llama", cluster="2x8xH100", **layout):
    graph = model(kind) if isinstance(kind, str) else kind
    return planner.estimate(graph, cluster, **{"global_batch": 64, "seq_len": 64, **layout})


def cut_at(plan, *bounds):
    bounds = (0, *bounds, len(plan.graph.layers))
    chunks = (chunk._replace(start=a, stop=b) for chunk, (a, b) in zip(plan.chunks, pairwise(bounds)))
    return replace(plan, chunks=tuple(chunks))


def with_switches(engine):
    """The choices of a layout, and those of each of the engine's switches."""
    trainer = engine_named(engine)
    listed = [row for row in switches_in(Scope.TRAINER) if trainer.has(row.key) and isinstance(row.values, tuple)]
    choices = {
        row.key: [None, *(v for v in trainer.values(row.key) if not row.members or len(v) < 3)] for row in listed
    }
    return _CHOICES | choices | {key: [None, 1] for key in ("mtp_layers", "expert_imbalance") if trainer.has(key)}


def accepted_plans(engine, kind, count, choices=_CHOICES, **held):
    """A seeded walk over the layouts that `estimate` accepts for the engine, a few flags at a time."""
    rng, plans = random.Random(f"{engine} {kind}"), {}
    layout = {"engine": engine, "zero": 3 if engine == "torchtitan" else 1, "sequence_parallel": engine != "deepspeed"}
    for _ in range(40 * count):
        trial = layout | {flag: rng.choice(choices[flag]) for flag in rng.sample(sorted(choices), 3)}
        with suppress(InputError):
            plan, layout = tiny(kind, **trial, **held), trial
            plans[plan.layout, plan.job] = plan
        if len(plans) == count:
            return list(plans.values())
    raise AssertionError(f"{engine} accepts only {len(plans)} layouts of {kind}")


_STAND_INS = {
    "torchrun": f"#!{sys.executable} -IS\nimport json, os, sys\nprint(json.dumps([sys.argv[1:], dict(os.environ)]))",
    # As in a job of two nodes, where srun starts only the second one's task.
    "sbatch": "#!/bin/sh\nunset NODE_RANK MASTER_ADDR\n"
    'SLURM_JOB_NODELIST=both SLURM_NODEID=0 SLURM_CPUS_ON_NODE=4 exec bash "$@"',
    "scontrol": '#!/bin/sh\n[ "$*" = "show hostnames both" ] && printf "localhost\\nsecond\\n"',
    "srun": '#!/bin/sh\nwhile [ "${1#-}" != "$1" ]; do shift; done\nSLURM_NODEID=1 exec "$@"',
}


def launched(line, folder, **variables):
    """Run a launch line in bash, with a stand-in for torchrun that reports its arguments and environment."""
    programs = folder / "bin"
    programs.mkdir(exist_ok=True)
    for name, script in _STAND_INS.items():
        (programs / name).write_text(script)
        (programs / name).chmod(0o755)
    environment = {"PATH": f"{programs}:{os.environ['PATH']}", "NODE_RANK": "1", "MASTER_ADDR": "localhost"}
    done = subprocess.run(
        ["bash", "-c", line], cwd=folder, env=environment | variables, capture_output=True, check=True
    )
    return json.loads(done.stdout)
