from dataclasses import replace
from pathlib import Path

import pytest

from planner import estimate, load_model
from planner.models import Experts, build_decoder, llama_like
from planner.pricing.caveats import CHECKED, LONG_HIGH, UNCHECKED, trust_in

LLAMA = load_model(Path(__file__).parents[3] / "configs/models/tiny-llama.json")
MIXTURE = build_decoder("mixture", llama_like(2, 64, 96, 8, 4, 256, 64, experts=Experts(8, 2, 96)))
MIXED = {"node_groups": [{"nodes": 1, "devices_per_node": 8, "device": name} for name in ("H100", "A100")]}


def planned(model=LLAMA, cluster="1x8xH100", **options):
    return estimate(model, cluster, **{"engine": "megatron", "global_batch": 4096, "seq_len": 64} | options)


def assert_range(found, spread):
    assert found.error_range == pytest.approx((spread.low * found.step_time_s, spread.high * found.step_time_s))
    assert spread.basis in found.caveats[-1]


def test_a_job_like_the_fitted_runs_has_the_narrow_range_and_no_warning():
    found = planned(tp=2, pp=2, zero=1).estimate
    assert_range(found, CHECKED["dense"])
    assert len(found.caveats) == 1
    assert UNCHECKED.low < CHECKED["dense"].low < 1 < CHECKED["dense"].high < UNCHECKED.high


@pytest.mark.parametrize(("ep", "kind"), [(4, "experts, one domain"), (8, "experts, across nodes")])
def test_experts_have_the_range_of_their_own_kind(ep, kind):
    assert_range(planned(MIXTURE, "2x4xH100", ep=ep).estimate, CHECKED[kind])


@pytest.mark.parametrize(
    ("job", "words"),
    [
        ({"engine": "torch"}, "engine torch is unchecked"),
        ({"cluster": "1x8xL40S"}, "No fitted run used L40S"),
        ({"cluster": MIXED}, "mixed kinds of device"),
        ({"cluster": "512x8xH100"}, "largest fitted run"),
        ({"seq_len": 2**18, "cluster": "1x8xA100"}, "longest sequence"),
        ({"model": MIXTURE, "ep": 2, "engine": "fsdp"}, "1.2 times the mean load"),
        ({"engine": "generic", "pp": 2, "schedule": "gpipe"}, "gpipe schedule"),
        ({"engine": "generic", "pp": 2, "zero": 2}, "pipeline with ZeRO-2"),
        ({"precision": "fp32"}, "fp32"),
        ({"optimizer": "muon"}, "Muon"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_job_unlike_them_says_how_and_has_the_wide_range(job, words):
    found = planned(**job).estimate
    assert any(words in caveat for caveat in found.caveats[:-1])
    assert_range(found, UNCHECKED)


def test_the_range_of_long_sequences_holds_what_was_measured_of_them():
    # NVIDIA's Llama 2 7B on 128 H100s with NeMo 24.03 took 14.5 s a step.
    job = {"global_batch": 32, "seq_len": 2**17, "precision": "fp8", "tp": 4, "cp": 4, "zero": 1}
    found = estimate("llama-2-7b", "16x8xH100", engine="nemo", sequence_parallel=True, **job).estimate
    assert found.error_range == pytest.approx((UNCHECKED.low * found.step_time_s, LONG_HIGH * found.step_time_s))
    assert found.error_range[0] < 14.5 < found.error_range[1]
    assert any("attention sets the pace" in caveat for caveat in found.caveats)


def test_a_layout_searched_op_by_op_is_unchecked():
    plan = planned(tp=2)
    chunks = tuple(chunk._replace(sharding=replace(chunk.sharding, searched=True)) for chunk in plan.chunks)
    error_range, caveats = trust_in(replace(plan, chunks=chunks), 1.0)
    assert "searched op by op" in caveats[0]
    assert error_range == (UNCHECKED.low, UNCHECKED.high)
