"""`score`, on a table whose measurements are invented."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from planner import estimate
from planner.accuracy.run_plans import run_of
from planner.accuracy.runs import read_runs, runs_text
from planner.accuracy.scoring import Prediction, errors_of
from planner.models import build_decoder, llama_like

TABLE = Path(__file__).with_name("runs.csv")
TEXT = TABLE.read_text(encoding="utf-8")
SCORERS = Path(__file__).parents[4] / "shared" / "tools"
FIGURES = ("step_time_s", "allocated_gib", "peak_memory_gib", "fits")


@pytest.fixture
def score(cli):
    def run(table, flags="--json"):
        Path("runs.csv").write_bytes(table.encode() if isinstance(table, str) else table)
        return cli(f"score runs.csv {flags}")

    return run


def by_id(result):
    return {row["id"]: row for row in result.json["runs"]}


def tensor_plan(**changes):
    """The row `tensor`, as a user would ask for it."""
    graph = build_decoder("llama", llama_like(8, 2048, 5632, 16, 8, 32000, 2048))
    layout = {"tp": 2, "micro_batch": 2, "zero": 1, "sequence_parallel": True} | changes
    return estimate(graph, "1x8xH100", engine="megatron", global_batch=64, seq_len=2048, **layout)


def test_a_row_is_priced_as_a_users_plan_is(score):
    row, expected = by_id(score(TEXT))["tensor"], tensor_plan().estimate
    assert [row[name] for name in FIGURES] == pytest.approx([getattr(expected, name) for name in FIGURES])
    assert row["time_error"] == pytest.approx(expected.step_time_s / 0.25 - 1)
    assert row["memory_error"] == pytest.approx(expected.allocated_gib / 5.25 - 1)


def test_only_what_was_measured_has_an_error(score):
    rows = by_id(score(TEXT))
    assert rows["planned"].keys() == rows["large"].keys() == {"id", *FIGURES}
    assert rows["pipeline"].keys() == {"id", *FIGURES, "time_error"}  # reserved memory is not compared
    assert [name for name, row in rows.items() if not row["fits"]] == ["large"]


def test_predictions_read_neither_measurements_nor_labels(score):
    bare = "\n".join(",".join(cells[:1] + cells[3:-4]) for cells in (line.split(",") for line in TEXT.splitlines()))
    result = score(bare)
    assert result.json["runs"] == [{key: row[key] for key in ("id", *FIGURES)} for row in score(TEXT).json["runs"]]
    assert not any(result.json["errors"].values())
    assert "Time error" not in score(bare, "").out


def test_the_screen_shows_the_figures_of_the_json(score):
    errors, screen = score(TEXT).json["errors"], score(TEXT, "").words
    assert "Priced 6 of 6 runs" in screen
    assert f"Time error {errors['time_error']:.1%}" in screen
    assert f"invented 3 {errors['sources']['invented']['time_error']:.1%}" in screen


SAVED = {
    "byte order mark": TEXT.encode("utf-8-sig"),
    "CRLF": TEXT.replace("\n", "\r\n"),
    "UTF-16 with tabs": TEXT.replace(",", "\t").encode("utf-16"),
    "semicolons and decimal commas": TEXT.replace(",", ";").replace(".", ","),
    "title row": f"Runs of March, by layout\n\n{TEXT}",
    "pasted with its fence": f"```csv\n{TEXT}```\n",
    "empty rows": TEXT.replace("\n", "\n\n,,,\n"),
    "capitals": TEXT.replace("false", "FALSE").replace("true", "TRUE").replace("step_time_s", "Step time s"),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_table_gives_the_same_however_it_was_saved(score, form):
    result = score(SAVED[form])
    assert (result.status, result.err) == (0, "")
    assert result.json == score(TEXT).json


@pytest.mark.parametrize(
    ("good", "bad", "message"),
    [
        ("llama", "lama", "family: 'lama' is not known. Did you mean 'llama'"),
        ("H100", "H1000", "unknown device 'H1000'"),
        (",64,", ",sixty,", "global_batch"),
        (",H100,8,", ",H100,12,", "12 do not fill nodes of 8"),
        (",H100,8,1,", ",H100,8,3,", "tp"),
        ("0.21", "-0.21", "step_time_s"),
        ("allocated", "allocated,more", "more cells than the header"),
    ],
)
def test_a_row_that_cannot_be_priced_says_why_and_spares_the_others(score, good, bad, message):
    result = score(TEXT.replace(good, bad, 1))
    first, *others = result.json["runs"]
    assert result.status == 0
    assert first.keys() == {"id", "error"}
    assert re.match(f"runs.csv, line 2: .*{message}", first["error"])
    assert first["error"] in " ".join(result.err.split())
    assert others == score(TEXT).json["runs"][1:]


@pytest.mark.parametrize(
    ("table", "message"),
    [(TEXT.replace("vocab", "vocabs"), "'vocab' is missing"), (TEXT.split()[0], "no row"), ("a,b\n1,2", "no header")],
    ids=["column", "rows", "header"],
)
def test_a_table_that_lacks_a_part_is_refused(score, table, message):
    result = score(table, "")
    assert (result.status, result.out) == (2, "")
    assert message in result.err


def test_an_unknown_framework_is_priced_as_generic(score):
    unknown, generic = (by_id(score(TEXT.replace("nemo", name)))["planned"] for name in ("our-own", "generic"))
    assert unknown == generic != by_id(score(TEXT))["planned"]


@pytest.mark.parametrize("changes", [{}, {"zero_group": 2}])
def test_the_row_written_for_a_plan_prices_as_the_plan(score, changes):
    plan = tensor_plan(**changes)
    (row,) = score(runs_text([run_of(plan, step_time_s=2 * plan.estimate.step_time_s)])).json["runs"]
    assert row["time_error"] == pytest.approx(-0.5)


def predicted(time_s, measured_s, fits=True, source="a"):
    columns = {"step_time_s": measured_s, "status": "ok" if measured_s else "oom", "source": source}
    return Prediction(read_runs(TABLE)[0].run.model_copy(update=columns), time_s, 9.5, 12.0, fits)


def test_each_source_has_the_same_weight():
    errors = errors_of([predicted(1.1, 1), predicted(0.9, 1), predicted(1.1, 1), predicted(3, 2, source="b")])
    assert errors.time_error == pytest.approx((0.1 + 0.5) / 2)
    assert errors.sources["a"].time_bias == pytest.approx(0.1 / 3)


def test_spellings_of_one_source_are_one_source():
    errors = errors_of([predicted(1, 1, source=name) for name in ("R\u00e9cent", "re\u0301cent")])
    assert {name: source.timed_runs for name, source in errors.sources.items()} == {"R\u00e9cent": 2}


def test_regret_is_of_the_first_finished_run_that_was_predicted_to_fit():
    finished = [predicted(1, 10, fits=False), predicted(3, 12), predicted(4, 11), predicted(5, 20)]
    errors = errors_of([*finished, predicted(2, None), predicted(6, None, fits=False)])
    assert (errors.regret, errors.oom_picks) == (pytest.approx(0.2), 1)
    assert (errors.false_fits, errors.false_ooms) == (1 / 2, 1 / 4)
    assert errors_of(finished[:3]).regret is None


@pytest.mark.slow
@pytest.mark.skipif(not SCORERS.exists(), reason="needs the published measurements")
@pytest.mark.parametrize("scorer", ["score_runs.py", "score_collectives.py"])
def test_the_errors_on_published_measurements_are_within_their_bars(scorer):
    result = subprocess.run([sys.executable, SCORERS / scorer], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
