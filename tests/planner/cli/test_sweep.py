"""What to rent: several clusters, their prices and a deadline."""

import os
import re
from pathlib import Path

import pytest

import planner
from cluster_specs import InputError, InputWarning

TINY = str(Path(__file__).parents[3] / "configs/models/tiny-llama.json")
JOB = {"global_batch": 4096, "seq_len": 64, "tp": 1, "pp": 1, "cp": 1, "zero": 1, "engine": "megatron"}


@pytest.fixture(scope="module")
def swept():
    return planner.sweep(TINY, ["2xH100", "2xA100"], prices=["$30", 1], nodes=[2, 1], tokens="1T", **JOB)


def test_workers_find_the_plans_that_one_process_finds(swept):
    assert [(size.name, size.cluster.nodes) for size in swept.sizes] == [
        (name, nodes) for name in ("2xH100", "2xA100") for nodes in (1, 2)
    ]
    for size in swept.sizes[1:3]:
        alone = planner.plan(TINY, size.cluster, **JOB)
        assert (size.plan.layout, size.plan.estimate) == (alone.layout, alone.estimate)


def test_each_cluster_has_its_own_price(swept):
    for size, price in zip(swept.sizes, (30, 30, 1, 1)):
        assert size.cost == pytest.approx(size.days * 24 * size.cluster.devices * price)
    assert [swept.sizes[at].efficiency for at in (0, 2)] == [1, 1]


def test_the_cheapest_is_the_one_of_least_cost_that_meets_the_deadline(swept):
    by_days = sorted(swept.sizes, key=lambda size: size.days)
    assert swept.cheapest.name == "2xA100" and by_days[0].name == "2xH100"
    for count, size in enumerate(by_days, 1):
        timed = type(swept)(swept.sizes, size.days * 1.0001)
        assert timed.cheapest is min(by_days[:count], key=lambda each: each.cost)
        assert timed.to_dict()["cheapest"] in timed.to_dict()["sizes"]
    assert "At the slow end of its error range" in str(type(swept)(swept.sizes, by_days[0].days * 1.0001))
    hopeless = type(swept)(swept.sizes, by_days[0].days / 2)
    assert hopeless.to_dict()["cheapest"] is None and "None of these finishes" in str(hopeless)


def test_the_page_draws_days_against_money(swept, tmp_path):
    planner.write_report(swept, tmp_path / "sweep.html")
    circles = re.findall(r'cx="([\d.]+)" cy="([\d.]+)"', (tmp_path / "sweep.html").read_text())
    points = [(float(x), float(y)) for x, y in reversed(circles)]
    assert len(points) == 4
    for (x, y), size in zip(points, swept.sizes):
        assert all((x < u) == (size.days < other.days) for (u, _), other in zip(points, swept.sizes) if u != x)
        assert all((y > v) == (size.cost < other.cost) for (_, v), other in zip(points, swept.sizes) if v != y)


def test_the_cheapest_point_is_labelled_even_at_the_edge(swept, tmp_path):
    fastest = min(size.days for size in swept.sizes)
    planner.write_report(type(swept)(swept.sizes, fastest * 1.01), tmp_path / "sweep.html")
    page = (tmp_path / "sweep.html").read_text()
    assert ", the cheapest</text>" in page and "$30.00 on 2xH100, which is $60.00 a node" in page


def test_the_json_has_the_number_formats_that_the_trainer_chose(swept, cli):
    swept.plans[0].save("a.json")
    job = cli("report a.json --json").json["job"]
    assert (job["gradient_dtype"], job["moment_dtype"]) == ("fp32", "fp32")
    job = cli("estimate TINY --cluster 2xH100 --engine deepspeed --json").json["job"]
    assert (job["gradient_dtype"], job["moment_dtype"]) == ("bf16", None)


def test_the_command_takes_instances_at_their_own_size(cli):
    line = "sweep TINY --cluster 2xp5.48xlarge --price 7 --cluster 1xA100 --price 1 --tokens 1B --deadline 3d --tp 1"
    figures = cli(f"{line} --pp 1 --cp 1 --engine megatron --json --report s.md").json
    assert [(size["cluster"], size["devices"]) for size in figures["sizes"]] == [("2xp5.48xlarge", 16), ("1xA100", 1)]
    assert figures["cheapest"]["cluster"] == "1xA100" and figures["deadline_days"] == 3
    assert "The cheapest that finishes in 3 days is 1 node of 1xA100" in Path("s.md").read_text()


def test_progress_and_warnings_come_back_from_the_workers():
    lines = []
    with pytest.warns(InputWarning, match="lora_targets"):
        planner.sweep(
            "gpt2",
            "1xH100",
            nodes=[1, 2],
            progress=lines.append,
            lora_rank=4,
            lora_targets="q,gate",
            engine="transformers",
        )
    assert [line[:14] for line in lines] == ["Planned 0 of 2", "Planned 1 of 2", "Planned 2 of 2"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--cluster 1xA100 --price 1", "pair with clusters"),
        ("--price $1 --cluster 1xA100 --price €1", "different currencies"),
        ("--deadline 3d", "needs --tokens"),
        ("--deadline 3 --tokens 1B", "has no unit"),
        ("--report ops.csv", "Use one of .html, .md, .json"),
    ],
)
def test_bad_input(cli, flags, message):
    result = cli(f"sweep TINY --cluster 1xH100 {flags}")
    assert (result.status, os.listdir()) == (2, []) and message in result.err


def test_python_gives_what_the_commands_give(cli, swept):
    first, second = swept.plans[:2]
    first.save("a.json"), second.save("b.json")
    comparison = planner.compare(first, second, names=("a.json", "b.json"), price=2)
    assert str(comparison) == cli("compare a.json b.json --price 2").out.rstrip("\n")
    exported = planner.export(first, "megatron", "train.sh")
    text = exported.files[0].read_text()
    assert cli("export a.json --to megatron -o train.sh").out.strip() == exported.launch
    assert Path("train.sh").read_text() == text
    planner.write_report(first, "ours.csv")
    cli("report a.json -o theirs.csv")
    assert Path("ours.csv").read_text() == Path("theirs.csv").read_text()
    with pytest.raises(InputError, match="Give them there"):
        planner.write_report(swept, "sweep.md", price=2)


@pytest.mark.parametrize("command", ["plan", "estimate", "sweep", "review"])
def test_help_leads_with_six_options(cli, command):
    main = cli(f"{command} --help").out.partition("Main options:\n")[2].partition("\n\n")[0]
    assert len(re.findall(r"^  -", main, re.MULTILINE)) == 6 and "--cluster" in main
