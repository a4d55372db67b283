import json
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft202012Validator

ROOT = Path(__file__).parents[3]


def published(kind):
    return json.loads((ROOT / f"docs/schemas/{kind}.schema.json").read_text())


@pytest.mark.parametrize("kind", ["cluster", "job", "plan"])
def test_the_published_schemas_are_current(cli, kind):
    Draft202012Validator.check_schema(published(kind))
    assert cli(f"schema {kind}").json == published(kind), f"plan-model schema {kind} > docs/schemas/{kind}.schema.json"


@pytest.mark.parametrize("kind", ["cluster", "job"])
def test_the_examples_meet_their_schema_and_a_misspelt_key_does_not(kind):
    validator = Draft202012Validator(published(kind))
    examples = [yaml.safe_load(path.read_text()) for path in (ROOT / f"configs/{kind}s").glob("*.yaml")]
    for example in examples:
        validator.validate(example)
    assert not validator.is_valid(examples[0] | {"nodez": 1})


def test_a_saved_plan_meets_its_schema(cli):
    cli("estimate TINY --cluster 4xH100 --tp 2 --pp 2 --json -o plan.json")
    Draft202012Validator(published("plan")).validate(json.loads(Path("plan.json").read_text()))
