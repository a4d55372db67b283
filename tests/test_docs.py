"""The examples of the manual, run page by page as a reader would."""

import re
import shlex
import subprocess
from importlib import import_module
from pathlib import Path

import pytest

from planner.cli import main
from planner.ops import OPS
from spmd_rules.notation import RULES

ROOT = Path(__file__).parents[1]
EXAMPLE = re.compile(r"^```(python|sh)\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
UNDER_TORCHRUN = "running.md"  # run by tests/planner/runtime/test_run.py


def run_shell(script):
    """The command runs in this process, which saves its imports. What comes before it goes to the shell."""
    before, *commands = re.split(r"^plan-model ", script, flags=re.MULTILINE)
    subprocess.run(["sh", "-ec", before], check=True)
    for command in commands:
        assert main(shlex.split(command, comments=True)) == 0, command


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "configs").symlink_to(ROOT / "configs")
    monkeypatch.chdir(tmp_path)
    built_in = [(table, set(table)) for table in (OPS, RULES)]
    yield
    for table, names in built_in:
        for name in set(table) - names:
            del table[name]


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if EXAMPLE.search(page.read_text()) and page.name != UNDER_TORCHRUN],
    ids=lambda page: page.name,
)
def test_the_examples_run(page, folder):
    for language, code in EXAMPLE.findall(page.read_text()):
        if language == "python":
            exec(compile(code, page.name, "exec"), {})
        else:
            run_shell(re.sub(r"^python3 -m venv.*?(?:\.venv/bin/(?=plan-model)|$)", "", code))


def test_ci_calls_the_readmes_test_command():
    (command,) = re.findall(r"^.*pytest.*$", (ROOT / "README.md").read_text(), re.MULTILINE)
    assert command in (ROOT / ".ci/run").read_text().splitlines()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-") for text in headings], anchor


@pytest.mark.parametrize("package", ["planner", "cluster_specs", "costmodel", "spmd_rules"])
def test_the_page_of_the_api_names_all_that_is_public(package):
    named = re.findall(r"`(?:\w+\.)?(\w+)[`(]", (ROOT / "docs/python-api.md").read_text())
    assert set(import_module(package).__all__) <= set(named)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_source_files_that_a_page_names_exist(page):
    for path in re.findall(r"`((?:planner|spmd_rules|costmodel|tests|benchmarks)/[\w/.]*)`", page.read_text()):
        assert (ROOT / path).exists(), path
