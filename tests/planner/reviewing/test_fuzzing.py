"""Damaged files give a review or our own error, and nothing else."""

import json
import random
import re
import shutil
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path

import pytest

import planner
from cluster_specs import InputError, load_cluster
from planner.models import load_model
from planner.reviewing.account import account_of
from planner.reviewing.files import Files
from planner.reviewing.health import measured_in
from planner.reviewing.review import Review, graph_named
from planner.reviewing.settling import Circumstances, open_keys, read
from planner.trainers.reading.commands import commands_of
from planner.trainers.reading.documents import Unknown
from planner.trainers.reading.reading import Reading
from tests.planner.trainers.trainer_plans import tiny

JOBS = Path(__file__).parent / "jobs"
_VALUES = [
    *(
        "0",
        "-1",
        "3",
        "1.5",
        "1e99",
        "9" * 40,
        "nan",
        "true",
        "None",
        "auto",
        '""',
        "[]",
        "[1, 2]",
        "{}",
        '{"a": 1}',
        "é",
    ),
    *(
        "[[1]]",
        "$X",
        "$(x)",
        "${a[9]}",
        "$((1/0))",
        "${",
        "'",
        "`",
        "\\",
        "(",
        ";;",
        "<<E",
        "#",
        "\n",
        "٣",
        "1,000",
        "\ue000",
    ),
]


def damaged(text, donors, rng):
    for _ in range(rng.choice((1, 1, 2, 5))):
        lines, words = text.splitlines(keepends=True) or [""], list(re.finditer(r"[\w.-]+", text))
        numbers = [word for word in words if word[0][0].isdigit() or word[0].lower() in ("true", "false")]
        kind, at = rng.randrange(7), rng.randrange(len(lines))
        if kind < 3 and words:
            word = rng.choice(numbers if kind and numbers else words)
            text = text[: word.start()] + rng.choice(_VALUES) + text[word.end() :]
        elif kind == 3:
            text = text[: rng.randrange(len(text) + 1)]
        else:
            other = rng.choice(rng.choice(donors).splitlines(keepends=True))
            text = "".join([*lines[:at], *([other] if kind > 4 else []), *lines[at + kind % 2 :]])
    return text


def fuzz(samples, rounds, folder):
    """Each file is read, shown, and made into a plan, which is not priced."""
    donors, cluster, graph = [path.read_text() for path in samples], load_cluster("2x8xH100"), load_model("gpt2")
    outcomes = set()
    for seed in range(rounds):
        rng = random.Random(seed)
        sample = samples[seed % len(samples)]
        path = folder / f"damaged-{sample.name.removesuffix('.txt')}"
        path.write_text(damaged(sample.read_text(), donors, rng), errors="replace")
        files = [path, *rng.sample(samples, rng.choice((0, 0, 1)))]
        try:
            result = planner.review(files)
            json.dumps(result.to_dict(), allow_nan=False)
            str(result)
            result.save(folder / "job.yaml")
            reading = read(Files(files, {}).documents)
            if reading.engine and not open_keys(reading, {}, cluster.devices):
                with suppress(InputError):
                    is_own = not isinstance(reading.model, str | None) and reading.model.layers < 100 and seed % 4 == 0
                    Circumstances(graph_named(reading.model) if is_own else graph, cluster, {}).settle(reading)
            outcomes.add("read")
        except InputError:
            outcomes.add("refused")
        except Exception as error:
            error.add_note(f"seed {seed}, {files}")
            raise
    assert outcomes == {"read", "refused"}


@pytest.fixture
def samples(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(JOBS, tmp_path / "jobs"))
    exports = [
        ("megatron", "deepseek", "train.sh"),
        ("torchtitan", "qwen3-moe", "planned.py"),
        ("deepspeed", "llama", "ds.json"),
    ]
    for engine, kind, name in exports:
        planner.export(tiny(kind, engine=engine, zero=1 if engine == "megatron" else 3), engine, name)
    return sorted(Path().iterdir())


def test_damaged_files(samples, tmp_path):
    fuzz(samples, 30, tmp_path)


@pytest.mark.slow
def test_many_damaged_files(samples, tmp_path):
    cases = Path(__file__).parents[4] / "shared/data/cases/review"
    fuzz([*samples, *(path for path in sorted(cases.glob("*/*.*")) if path.name != "case.json")], 6000, tmp_path)


_ODD_VALUES = (0, -1, 1, 3, 1.5, 1e99, 10**12, float("nan"), "x", True, False, [], [2, "x"], [[1]], Unknown("$X"))


@pytest.mark.slow
def test_every_setting_that_is_read_may_have_any_value(samples, monkeypatch):
    asked, given = set(), Reading.given
    monkeypatch.setattr(Reading, "given", lambda reading, name: asked.add(name) or given(reading, name))
    cluster, graph, tried = load_cluster("2x8xH100"), load_model("gpt2"), 0
    for sample in samples:
        opened = Files([sample], {})
        if not read(opened.documents).engine:
            continue
        names, rng, originals = sorted(asked), random.Random(sample.name), opened.documents
        for name, value in product(names, _ODD_VALUES):
            # Many settings are read only if another one is on.
            odd = {rng.choice(names): rng.choice((True, 2)) for _ in range(rng.choice((0, 3)))} | {name: value}
            first = replace(originals[0], values={**originals[0].values, **odd})
            opened.documents = [replace(first, written={key: key for key in first.values}), *originals[1:]]
            with suppress(InputError):
                tried, reading = tried + 1, read(opened.documents)
                result = Review(account_of(reading, opened, {}), measured_in(reading, None))
                json.dumps(result.to_dict(), allow_nan=False)
                if reading.engine and not open_keys(reading, {}, cluster.devices) and rng.random() < 0.2:
                    Circumstances(graph, cluster, {}).settle(reading)
        asked.clear()
    assert tried > 5000


@pytest.mark.slow
def test_random_scripts():
    grammar = """if then elif else fi case in esac for do done while { } ( ) (( )) [ ] [[ ]] && || | ; ! = += "
    a b= a=( $a ${a ${# ${a:- ${a[@]} $(( $( eval let shift read cat <<E E bash -c f() train --x -eq"""
    words = [*_VALUES, *grammar.split()]
    for seed in range(20_000):
        rng = random.Random(seed)
        with suppress(InputError):
            commands_of(
                "a.sh", "".join(rng.choice(words) + rng.choice(("", " ", " ")) for _ in range(rng.randrange(1, 14))), {}
            )
