"""Whatever a plan decides, it trains as the unsharded model does, in the bytes that were predicted.

PLAN_MODEL_SEEDS=5000 tries that many plans.
"""

import os
import random

import pytest

from planner import validate
from tests.planner.random_plans import MODELS, random_plan


@pytest.mark.parametrize("seed", range(int(os.environ.get("PLAN_MODEL_SEEDS", 60))))
def test_a_random_plan_equals_the_unsharded_model(seed):
    graph = list(MODELS.values())[seed % len(MODELS)]()
    plan = random_plan(random.Random(seed), graph)
    result = validate(plan, full_size=seed % 5 > 0)
    assert result.passed, result.reason
    assert result.bytes_moved == result.bytes_predicted
    assert [max(devices) for devices in result.peak_bytes] == pytest.approx(result.peak_bytes_predicted, rel=0.02)
    assert plan.estimate.step_time_s > 0
