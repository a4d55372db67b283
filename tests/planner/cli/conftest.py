import json
from pathlib import Path
from typing import NamedTuple

import pytest

from planner.cli import main

ROOT = Path(__file__).parents[3]


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=pytest.fail)

    @property
    def words(self):
        """Standard output without its line breaks and columns."""
        return " ".join(self.out.split())


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Run a command line in an empty folder. TINY stands for a small model."""
    monkeypatch.chdir(tmp_path)

    def run(line, *more):
        words = [str(ROOT / "configs/models/tiny-llama.json") if word == "TINY" else word for word in line.split()]
        return Result(main([*words, *map(str, more)]), *capsys.readouterr())

    return run
