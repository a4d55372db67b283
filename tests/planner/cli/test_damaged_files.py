import json
import random
from pathlib import Path

import pytest

ODD_VALUES = [None, True, -1, 0, 1, 3, 10**30, 0.5, float("nan"), "", "x", "tp", "[tp, -]", [], [[]], ["x"], {}]


def places(data):
    for key, value in data.items() if isinstance(data, dict) else enumerate(data):
        yield data, key
        if isinstance(value, dict | list):
            yield from places(value)


def damaged(text, rng):
    """One field of one part of the file is deleted, made odd, or given the value of another."""
    data = json.loads(text)
    part = rng.choice([value for value in data.values() if isinstance(value, dict)])
    holder, key = rng.choice(found := list(places(part)))
    other, other_key = rng.choice(found)
    if rng.random() < 0.3:
        del holder[key]
    else:
        holder[key] = rng.choice([rng.choice(ODD_VALUES), json.loads(json.dumps(other[other_key]))])
    return json.dumps(data)


@pytest.mark.parametrize("seed", range(2))
def test_a_damaged_plan_is_priced_or_refused_by_name(cli, seed):
    cli("estimate TINY --cluster 8xH100 --global-batch 4 --seq-len 16 --tp 2 --pp 2 --zero 1 --json -o plan.json")
    text, rng, refused = Path("plan.json").read_text(), random.Random(seed), 0
    for _ in range(35):
        Path("damaged.json").write_text(damaged(text, rng))
        result = cli("compare damaged.json damaged.json --json")
        assert result.status == 0 or (result.status == 2 and "damaged.json" in result.err), result.err
        refused += result.status == 2
    assert refused > 17


def test_a_cut_off_or_newer_plan_is_refused(cli):
    cli("estimate TINY --cluster 1xH100 --json -o plan.json")
    text = Path("plan.json").read_text()
    Path("cut.json").write_text(text[: len(text) // 2])
    Path("new.json").write_text(json.dumps(json.loads(text) | {"version": 99}))
    for name, message in {"cut.json": "not valid JSON", "new.json": "Upgrade plan-model"}.items():
        result = cli(f"report {name}")
        assert result.status == 2 and message in result.err


def test_a_plan_may_be_reformatted_but_its_graph_not_changed(cli):
    written = cli("estimate TINY --cluster 1xH100 --json -o plan.json").json
    text = Path("plan.json").read_text()
    data = json.loads(text, parse_float=lambda x: int(float(x)) if float(x).is_integer() else float(x))
    Path("tidy.json").write_text(json.dumps(data, sort_keys=True, indent=4), "utf-16")
    assert cli("compare tidy.json plan.json --json").json["plans"][0]["estimate"] == written["estimate"]
    Path("changed.json").write_text(text.replace('"eps"', '"epsilon"'))
    assert "its model was changed" in cli("validate changed.json").err
