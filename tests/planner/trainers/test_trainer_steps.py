"""Two real steps of torchtitan and DeepSpeed from an export, against transformers in one process."""

import json
import os
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

import pytest

from planner.plans.exporting import export_plan
from tests.planner.trainers.reference_steps import STEPS, reference_losses, reference_model, small_plan
from tests.planner.trainers.trainer_plans import launched

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.slow

SP = {"sequence_parallel": True}
TOLERANCES = {"fp32": 2e-5, "bf16": 2e-2}


def need(package, version):
    """Only the ranks import the trainer, since that takes long."""
    if version not in [found.version.split("+")[0] for found in distributions(name=package)]:
        pytest.skip(f"{package} {version} is not installed: see docs/exporting.md")


def run_on_cpu(script, plan, release, folder, **variables):
    """Give the script what the launch line gives to torchrun, and return each rank's record."""
    result = export_plan(plan, plan.job.engine, folder / "exported", release=release)
    words, exported = launched(result.launch, folder, PYTHONPATH=os.pathsep.join(map(os.path.abspath, sys.path)))
    variables |= {"GLOO_SOCKET_IFNAME": "lo", "TORCHDYNAMO_DISABLE": "1", "PYTHONPATH": exported["PYTHONPATH"]}
    command = [sys.executable, Path(__file__).with_name("on_cpu") / script, *words]
    done = subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stderr[-6000:]
    return [json.loads((folder / f"rank_{rank}.json").read_text()) for rank in range(plan.cluster.devices)]


def check_steps(script, plan, release, folder, **variables):
    reference = reference_model(plan.graph.name)
    reference.save_pretrained(folder / "model")
    records = run_on_cpu(script, plan, release, folder, **variables)
    replicas = {record["replica"]: record for record in records}.values()
    inputs, labels = (
        torch.cat([torch.tensor(record[key]).unflatten(0, (STEPS, -1)) for record in replicas], dim=1)
        for key in ("inputs", "labels")
    )
    assert inputs.shape == (STEPS, plan.job.global_batch, plan.job.seq_len)
    losses, expected = records[-1]["losses"], reference_losses(reference, zip(inputs, labels))
    print(f"losses {losses}, expected {expected}")
    assert losses == pytest.approx(expected, abs=TOLERANCES[plan.job.precision])


@pytest.mark.parametrize(
    ("kind", "devices", "layout"),
    [
        ("llama-3.1", 2, {"zero": 3, "recompute": "selective"}),
        ("llama", 2, {"zero": 0, "precision": "bf16"}),
        ("llama", 2, {"zero": 1, "micro_batch": 1}),
        ("llama", 4, {"zero": 2, "zero_group": 2, "micro_batch": 1, "recompute": "full"}),
        ("qwen3", 4, {"zero": 3, "tp": 2, **SP}),
        ("llama-3.2", 2, {"zero": 3, "cp": 2, "seq_len": 256, "global_batch": 2}),
        ("llama", 4, {"zero": 1, "pp": 2, "micro_batch": 1, "cuts": (2,)}),
        ("llama", 2, {"pp": 2, "virtual_stages": 2}),
        ("llama", 2, {"pp": 2, "schedule": "zero-bubble", "recompute": "none", "loss_kernel": "plain"}),
        ("mixtral", 2, {"zero": 3, "ep": 2}),
        ("qwen3-moe", 2, {"zero": 3, "tp": 2, "ep": 2, "etp": 1, **SP}),
        ("qwen3-moe", 2, {"pp": 2}),
        ("deepseek", 2, {"zero": 3, "ep": 2, "cp": 2, "seq_len": 256, "global_batch": 2}),
    ],
)
def test_torchtitan_trains_as_transformers_does(kind, devices, layout, tmp_path):
    need("torchtitan", "0.4.0")
    plan = small_plan("torchtitan", kind, devices, **{"recompute": "selective"} | layout)
    check_steps("titan_0_4.py", plan, "0.4.0", tmp_path)


@pytest.mark.parametrize(
    ("kind", "devices", "layout"),
    [
        ("llama-3.1", 2, {"zero": 3, "recompute": "selective"}),
        ("qwen3", 4, {"zero": 2, "tp": 2, **SP}),
        ("llama", 2, {"pp": 2, "cuts": (2,), "recompute": "full"}),
    ],
)
def test_torchtitan_0_2_trains_as_transformers_does(kind, devices, layout, tmp_path):
    need("torchtitan", "0.2.2")
    plan = small_plan("torchtitan", kind, devices, **layout)
    check_steps("titan_0_2.py", plan, "0.2.2", tmp_path)


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        ("llama", {"zero": 0}),
        ("llama", {"zero": 1, "precision": "bf16"}),
        ("qwen3", {"zero": 2}),
        ("llama", {"zero": 3, "recompute": "full"}),
        ("llama", {"zero": 0, "tp": 2}),
        ("mixtral", {"zero": 1, "ep": 2}),
    ],
)
def test_deepspeed_trains_as_transformers_does(kind, layout, tmp_path):
    need("deepspeed", "0.20.3")
    plan = small_plan("deepspeed", kind, 2, passes={"fuse_optimizer": False}, **layout)  # that kernel needs CUDA
    variables = {"SEQ_LEN": str(plan.job.seq_len), "RECOMPUTE": plan.chunks[0].recompute}
    check_steps("deepspeed_train.py", plan, None, tmp_path, **variables)
