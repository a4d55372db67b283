"""What the planner offers for an engine, that engine's export takes: the limits and the exporters have no gap."""

import ast
import random
import shlex
import subprocess
from contextlib import suppress

import pytest

import planner
from cluster_specs.inputs.errors import InputError
from planner.models.huggingface.presets import presets
from planner.plans.exporting import export_options, export_plan
from planner.trainers import EXPORTS, exporter_named
from tests.planner.trainers.trainer_plans import accepted_plans

MODELS = ["llama-2-7b", "llama-3.1-8b", "qwen3-8b", "qwen3-30b-a3b", "mixtral-8x7b", "llama-3-70b"]
MEGATRON_CORE_ONLY = {"llama4_text", "olmo2", "olmoe"}
CLUSTERS = ["2x8xH100", "4x8xA100", "8x8xH100", "2x8xB200", "2x8xMI300X"]


def check_exports(plan, folder):
    """The suggested command must work, and write what the file's own language can parse."""
    option = export_options(plan)[0]
    assert option.command, f"{plan}: {option.obstacle}"
    path = folder / shlex.split(option.command)[-1]
    result = export_plan(plan, plan.job.engine, path, slurm=True)
    for file in result.files:
        if file.suffix == ".py":
            ast.parse(file.read_text())
        elif file.suffix in (".sh", ".sbatch"):
            subprocess.run(["bash", "-n", file], check=True)


@pytest.mark.parametrize("engine", EXPORTS)
@pytest.mark.parametrize("kind", ["llama-3.2", "qwen3-moe"])
def test_layouts_that_estimate_accepts_export(engine, kind, tmp_path):
    for plan in accepted_plans(engine, kind, 8):
        check_exports(plan, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("engine", EXPORTS)
def test_every_preset_that_an_engine_accepts_exports(engine, tmp_path):
    plans = []
    for name in presets():
        with suppress(InputError):
            plans.append(planner.estimate(name, "1x8xH100", engine=engine, global_batch=8, seq_len=512))
    assert len(plans) > 10
    # Megatron Core has the parts of more models than its script can build from flags. docs/exporting.md says so.
    unbuilt = {plan.graph.model_type for plan in plans if not exporter_named(engine).builds(plan.graph)}
    assert unbuilt == (MEGATRON_CORE_ONLY if engine == "megatron" else set())
    for plan in plans:
        if plan.graph.model_type not in unbuilt:
            check_exports(plan, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("engine", EXPORTS)
@pytest.mark.parametrize("name", MODELS)
def test_every_plan_of_a_search_exports(engine, name, tmp_path):
    rng = random.Random(f"{engine} {name}")
    cluster = "8x8xH100" if name in MODELS[-3:] else rng.choice(CLUSTERS)
    job = {"global_batch": rng.choice([128, 256]), "seq_len": rng.choice([2048, 4096, 8192])}
    best = planner.plan(name, cluster, engine=engine, top=3, **job)
    for plan in (best, *best.runners_up):
        check_exports(plan, tmp_path)
