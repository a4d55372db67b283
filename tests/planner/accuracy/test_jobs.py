"""`score` and `calibrate` on measured jobs as JSON lines. The measurements are invented, or of this CPU."""

import json
import runpy
import sys
from pathlib import Path

import pytest

from cluster_specs import load_cluster
from planner import estimate

MEASURE_GPU = Path(__file__).parents[3] / "benchmarks" / "measure_gpu.py"
CARD = {"nodes": 1, "devices_per_node": 1, "device": "A100"}
JOB = {"engine": "transformers", "global_batch": 4, "seq_len": 2048, "recompute": "full", "lora_rank": 8}


def row(slowdown, **changes):
    predicted = estimate("llama-3-8b", CARD, **JOB | changes).estimate
    measured = {"status": "ok", "step_time_s": predicted.step_time_s * slowdown}
    measured |= {"memory_gib": predicted.allocated_gib, "memory_kind": "allocated"}
    return {"model": "llama-3-8b", "cluster": CARD, "job": JOB | changes, "measured": measured}


def save(*rows, newline="\n", encoding="utf-8"):
    lines = [each if isinstance(each, str) else json.dumps(each) for each in rows]
    Path("runs.jsonl").write_bytes(newline.join(lines).encode(encoding))


@pytest.mark.parametrize("saved_as", [{}, {"newline": "\r\n\r\n", "encoding": "utf-16"}], ids=["plain", "Windows"])
def test_each_line_is_priced_as_estimate_prices_it(cli, saved_as):
    rows = [row(1.0), row(1.0, quantization="nf4", micro_batch=2)]
    save(*rows, **saved_as)
    scored = cli("score runs.jsonl --json").json["runs"]
    assert [each["step_time_s"] for each in scored] == pytest.approx([r["measured"]["step_time_s"] for r in rows])


def test_a_bad_line_is_named_and_costs_no_other(cli):
    save(row(1.0), '{"model": ', row(1.0) | {"model": "program.py"})
    result = cli("score runs.jsonl --json")
    text = json.dumps(result.json)
    assert result.json["runs"][0]["step_time_s"] > 0
    assert "line 2" in text and "is no preset" in text


def test_calibration_makes_the_prediction_follow_the_runs(cli):
    rows = [row(1.25), row(1.25, micro_batch=4)]
    save(*rows)
    assert cli("calibrate --cluster 1xA100 --runs runs.jsonl -o fitted.yaml").status == 0
    refitted_s = estimate("llama-3-8b", load_cluster("fitted.yaml"), **JOB).estimate.step_time_s
    assert refitted_s == pytest.approx(rows[0]["measured"]["step_time_s"], rel=0.02)


@pytest.mark.slow
def test_the_gpu_benchmark_writes_rows_that_are_scored(cli, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["measure_gpu.py", "--tiny", "--device", "A100", "-o", "runs.jsonl"])
    script = runpy.run_path(str(MEASURE_GPU))
    script["main"]()
    capsys.readouterr()
    written = [json.loads(line) for line in Path("runs.jsonl").read_text().splitlines()]
    assert {each["kind"] for each in written} == {"full", "lora"}
    assert all(each["measured"]["step_time_s"] > 0 for each in written)
    scored = cli("score runs.jsonl --json").json["runs"]
    assert [bool(each["step_time_s"]) for each in scored] == [True] * len(written)


@pytest.mark.slow
def test_every_job_of_the_gpu_benchmark_can_be_priced(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_bf16_supported", lambda **_: True)
    jobs = runpy.run_path(str(MEASURE_GPU))["grid"](tiny=False, on_gpu=True)
    estimates = [estimate(config, "1xH100", **job).estimate for _, config, job in jobs]
    assert sum(5 * each.step_time_s for each in estimates if each.fits) < 5 * 60


def test_a_reserved_reading_is_right_between_the_live_tensors_and_the_peak(cli):
    predicted = estimate("llama-3-8b", CARD, **JOB).estimate
    readings_gib = [predicted.allocated_gib / 2, predicted.allocated_gib + 0.1, 2 * predicted.peak_memory_gib]
    save(*(row(1.0) | {"measured": {"memory_gib": gib, "memory_kind": "reserved"}} for gib in readings_gib))
    assert [each["memory_error"] for each in cli("score runs.jsonl --json").json["runs"]] == pytest.approx([1, 0, -0.5])
