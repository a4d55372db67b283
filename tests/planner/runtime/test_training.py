"""Real gloo ranks train as one process does, and issue the collectives that were priced."""

from collections import Counter
from functools import cache
from itertools import count
from math import prod
from statistics import mean
from tempfile import TemporaryDirectory

import pytest
import torch

from planner.runtime.launch import launch
from planner.validation.comparison import TOLERANCE
from tests.planner.models.test_families import TINY
from tests.planner.runtime.cases import NAMED, RANDOM_MODELS, plan_of
from tests.planner.runtime.traffic import LOSS, priced, train

KEYS = [*NAMED, "searched"]


def ranks_of(key):
    return prod(plan_of(key).mesh.shape)


@cache
def outcomes(keys):
    """By plan, what each rank found. The plans share one job."""
    with TemporaryDirectory() as folder:
        paths = [f"{folder}/{number}.json" for number in range(len(keys))]
        for key, path in zip(keys, paths):
            plan_of(key).save(path)
        return dict(zip(keys, zip(*launch(ranks_of(keys[0]), train, paths))))


def outcome(key):
    return outcomes(tuple(k for k in KEYS if ranks_of(k) == ranks_of(key)) if key in KEYS else (key,))[key]


def is_routed(plan):
    return any(tensor.density < 1 for tensor in plan.graph.tensors.values())


def issued(key, stage, summary):
    """The ranks of a stage issue the same kinds in the same order. `summary` makes one size of theirs."""
    rows = list(zip(*(seen for _, own, seen in outcome(key) if own == stage), strict=True))
    assert all(len({kind for kind, *_ in row}) == 1 for row in rows)
    return [(row[0][0], summary([nbytes for _, nbytes, _ in row]), row[0][2]) for row in rows]


def check_training(key):
    worst = outcome(key)[0][0]
    assert worst.error < TOLERANCE, worst.where


def check_traffic(key):
    plan = plan_of(key)
    for stage in range(plan.layout.pp):
        found = Counter((kind, nbytes) for kind, nbytes, _ in issued(key, stage, max))
        expected = priced(plan, stage) + Counter([LOSS] * (1 if ranks_of(key) > 1 else 2))  # one device's norm
        assert found == expected, stage


@pytest.mark.parametrize("key", KEYS)
def test_losses_and_weights_equal_one_process(key):
    check_training(key)


@pytest.mark.parametrize("key", [key for key in KEYS if "experts" not in key])
def test_collectives_equal_the_plans_in_kind_number_and_bytes(key):
    check_traffic(key)


def test_only_routed_tokens_are_sent_and_their_masks_once():
    """The plan prices even routing, which is what the ranks send on average."""
    plan, seen = plan_of("experts"), issued("experts", 0, mean)
    found = Counter((kind, nbytes) for kind, nbytes, dtype in seen if dtype != torch.bool)
    assert found == priced(plan, 0) + Counter([LOSS])
    assert [entry[:2] for entry in seen if entry[2] == torch.bool] == [("all_to_all", 4 * 8)]  # experts x tokens


def test_gathering_routed_tokens_adds_only_the_padding_to_the_fullest_rank():
    key = "experts with tensor"
    seen = [(kind, nbytes) for kind, nbytes, dtype in issued(key, 0, mean) if dtype != torch.bool]
    expected = [*priced(plan_of(key), 0).elements(), LOSS]
    assert Counter(kind for kind, _ in seen) == Counter(kind for kind, _ in expected)
    assert 1 <= sum(nbytes for _, nbytes in seen) / sum(nbytes for _, nbytes in expected) < 1.05


def test_the_searched_plan_is_no_standard_layout():
    assert plan_of("searched").layout.tp == 2 and not plan_of("searched").is_standard


def check_random_plan(model, first_seed, most_ranks, most_micro_batches):
    """Seeds are passed over until the plan is small enough."""
    keys = ((model, seed) for seed in count(first_seed))
    key = next(k for k in keys if 2 < ranks_of(k) <= most_ranks and plan_of(k).micro_batches <= most_micro_batches)
    check_training(key)
    if not is_routed(plan_of(key)):
        check_traffic(key)


@pytest.mark.parametrize("model", ["skips", "lookups", "loose_experts"])
def test_a_plan_with_every_decision_drawn_at_random(model):
    check_random_plan(model, 0, most_ranks=4, most_micro_batches=2)


@pytest.mark.slow
@pytest.mark.parametrize("model", RANDOM_MODELS)
@pytest.mark.parametrize("first_seed", [100, 200, 300])
def test_more_and_larger_random_plans(model, first_seed):
    check_random_plan(model, first_seed, most_ranks=8, most_micro_batches=4)


@pytest.mark.slow
@pytest.mark.parametrize("family", TINY)
def test_every_family_round_a_ring(family):
    keys = tuple(("family", name) for name in TINY)
    worst = outcomes(keys)["family", family][0][0]
    assert worst.error < TOLERANCE, worst.where
