"""The answer that `plan` gives by default: safe, simple, and with a way to launch it."""

import json
import random
import re
import shlex

import pytest

from cluster_specs import load_cluster
from planner import NoPlanFitsError, Plan, estimate, plan
from planner.cli import main
from planner.report import sections
from planner.report.figures import Report
from planner.search.simplicity import complexity

JOB = {"global_batch": 64, "seq_len": 4096}
ORDINARY = [
    ("llama-3-8b", "1x8xH100"),
    ("llama-3-8b", "2x8xA100"),
    ("llama-3.1-8b", "1x8xL40S"),
    ("qwen2.5-7b", "1x4xH200"),
    ("qwen3-8b", "4x8xH100"),
    ("mistral-7b", "1x8xA100-SXM-40GB"),
    ("llama-3-70b", "8x8xH100"),
    ("mixtral-8x7b", "4x8xH100"),
]


def with_memory(gib, devices=2):
    return load_cluster({"nodes": 1, "devices_per_node": devices, "device": {"preset": "H100", "memory": f"{gib} GiB"}})


@pytest.mark.parametrize("engine", ["torch", "fsdp", "megatron", "torchtitan", "deepspeed"])
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 8))])
def test_every_default_plan_is_safe_and_launchable(engine, seed, tmp_path, monkeypatch):
    rng = random.Random(f"{engine} {seed}")
    model, cluster = rng.choice(ORDINARY[:3]) if seed == 0 else ORDINARY[seed]
    job = {"global_batch": rng.choice([64, 128]), "seq_len": rng.choice([2048, 4096]), "engine": engine}
    try:
        found = plan(model, cluster, **job)
    except ValueError as error:
        assert not isinstance(error, NoPlanFitsError) and "cannot run" in str(error) and seed > 0
        return
    assert found.estimate.safe and found.estimate.headroom >= 0.08

    monkeypatch.chdir(tmp_path)
    found.save("plan.json")
    launch = Report(found, plan_path="plan.json").launch
    if launch.target is None:
        source = "\n".join(launch.lines)
        compile(source, "launch", "exec")
        if "parallelize(" in source:
            # The interpreter wins only by more than the tolerance, and the way to native PyTorch is then named.
            percent = int(re.search(r"With --tolerance (\d+)%", launch.sentence)[1])
            assert 3 < percent <= 5
            source = "\n".join(Report(plan(model, cluster, **job, tolerance=f"{percent}%")).launch.lines)
        assert {"fsdp": "fully_shard(", "torch": "apply_plan("}[engine] in source
        return
    assert launch.target == engine or engine == "torch"
    _, *words = shlex.split(launch.lines[0])
    assert main(words) == 0 and (tmp_path / words[-1]).read_text()


@pytest.mark.parametrize(("cluster", "seq_len"), [("1x8xH100", 8192), ("1x8xA100", 4096)])
def test_llama_3_8b_on_one_node_gets_plain_fsdp(cluster, seq_len):
    found = plan("llama-3-8b", cluster, global_batch=128, seq_len=seq_len)
    assert found.layout.dp == 8 and found.layout.zero >= 2 and found.estimate.safe


def test_the_simplest_plan_wins_and_the_fastest_stands_beside_it():
    job = {"global_batch": 64, "seq_len": 4096, "engine": "megatron"}
    fastest, simplest = (plan("llama-3-8b", "2x8xH100", tolerance=share, **job) for share in (0, "25%"))
    assert complexity(simplest) < complexity(fastest) and simplest.layout.pp == 1
    assert 1 < simplest.estimate.step_time_s / fastest.estimate.step_time_s <= 1.25
    report = Report(simplest)
    assert report.fastest.estimate.step_time_s == pytest.approx(fastest.estimate.step_time_s, rel=0.01)
    assert str(report.fastest.layout) in sections.fastest_line(report)
    assert "optimal" not in sections.evidence(report)["Search"]
    assert Report(fastest).fastest is None


def test_if_only_a_tight_plan_exists_it_is_returned_and_called_tight():
    job = {"global_batch": 4, "seq_len": 1024, "engine": "fsdp", "loss_kernel": "plain", "offload": "none"}
    least_gib = estimate("gpt2", with_memory(80), zero=3, recompute="full", **job).estimate.peak_memory_gib
    found = plan("gpt2", with_memory(least_gib / 0.96), **job)
    assert found.estimate.fits and not found.estimate.safe and found.job.headroom == 0.08
    assert 0.029 < found.estimate.headroom < 0.08
    assert "TIGHT" in sections.memory_line(found) and "No plan was found that leaves 8" in Report(found).advice


@pytest.mark.parametrize(("share", "word"), [(0.5, "safe"), (0.95, "tight"), (1.1, "too large")])
def test_an_estimate_says_how_safe_it_is_and_what_to_change(share, word):
    job = {"global_batch": 32, "seq_len": 1024, "micro_batch": 16}
    hardware = with_memory(estimate("gpt2", with_memory(80), **job).estimate.peak_memory_gib / share)
    found = estimate("gpt2", hardware, **job)
    assert found.estimate.headroom == pytest.approx(1 - share, abs=1e-6)
    assert sections.memory_line(found).lower().startswith(word)
    assert ("It would be safe with" in Report(found).advice) == (word != "safe")
    assert estimate("gpt2", hardware, headroom="2%", **job).estimate.safe == (word != "too large")


def test_fsdp_searches_only_what_its_users_can_set():
    found = plan("llama-3-8b", "2x8xA100", engine="fsdp", **JOB)
    for each in (found, *found.runners_up):
        assert each.layout.dp == 16 and each.layout.zero != 1 and each.layout.recompute != "selective"
    assert plan("llama-3-8b", "2x8xA100", engine="fsdp", tp=2, **JOB).layout.tp == 2
    assert estimate("llama-3-8b", "2x8xA100", engine="fsdp", pp=4, cp=2, zero=1, **JOB).estimate.fits


def test_labels_tell_plans_apart():
    def label(**options):
        return str(estimate("llama-3-8b", "1x8xH100", **JOB, **options).layout)

    assert label(recompute="full", recompute_layers=22).endswith("full recompute of 22 of 32 layers")
    assert label(recompute="full", recompute_layers=3).endswith("full recompute of 3 of 32 layers")
    assert label(recompute="full").endswith(", full recompute")
    assert label(cuts=["model.layers.9.output"]).endswith("uneven stages of 10+22 layers")
    assert label(cp=2, context_style="ring") != label(cp=2, context_style="all-to-all")
    assert label(loss_kernel="chunked").endswith("chunked loss") and "loss" not in label()


def test_experts_that_are_cut_over_tp_are_named_and_get_their_caveat():
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 4}
    config = {"model_type": "mixtral", "num_hidden_layers": 2, "num_local_experts": 4, "vocab_size": 512, **sizes}
    found = plan(config, "1x2xH100", global_batch=4, seq_len=64, tp=2, ep=1, pins={"*.experts.down_proj": "[tp,-,-]"})
    assert "experts spread over tp" in str(found.layout)
    assert any("times the mean load" in caveat for caveat in found.estimate.caveats)


@pytest.mark.parametrize("text", ["8", "100%", "-1%", "much"])
def test_a_share_that_makes_no_sense_is_refused(text):
    with pytest.raises(ValueError, match="headroom"):
        estimate("gpt2", "1x1xH100", headroom=text)


def test_the_margins_are_saved_and_reported(tmp_path, capsys):
    path = str(tmp_path / "plan.json")
    words = "estimate gpt2 --cluster 1x2xH100 --pp 2 --headroom 20% --tolerance 0 --json -o"
    assert main([*words.split(), path]) == 0
    shown, job = json.loads(capsys.readouterr().out), Plan.load(path).job
    assert (job.headroom, job.tolerance) == (shown["job"]["headroom"], shown["job"]["tolerance"]) == (0.2, 0)
    assert shown["job"]["pp"] == len(shown["estimate"]["stage_allocated_gib"]) == 2


def test_a_plainer_layout_is_tried_without_the_switches_that_the_fastest_one_has():
    job = {"global_batch": 512, "tolerance": 0.1}
    found, plain = plan("gpt2", "8xA100", **job), estimate("gpt2", "8xA100", micro_batch=64, **job)
    assert plain.estimate.safe
    assert str(found.layout) == str(plain.layout) == "DP8, micro-batch 64"


def test_the_trainers_own_style_of_context_parallelism_is_the_simpler():
    job = {"engine": "megatron", "global_batch": 8, "seq_len": 8192, "cp": 2, "zero": 1, "tp": 4}
    ring, gathering = (estimate("llama-3-8b", "8xH100", context_style=style, **job) for style in ("ring", "all-gather"))
    assert complexity(ring) < complexity(gathering)
