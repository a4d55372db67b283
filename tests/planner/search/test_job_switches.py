"""The switches of the whole job are searched one at a time, which must find what trying every combination does."""

from contextlib import suppress
from dataclasses import replace
from itertools import combinations, product

import pytest

from cluster_specs import load_cluster
from planner import estimate, plan
from planner.plans import plan as plans
from planner.program.job import Job, job_variants
from planner.program.request import Request
from planner.program.switches import ON_OFF, SWITCHES, Scope, Switch
from planner.search.driver import Search
from planner.search.space import Space
from planner.trainers import engine_named
from tests.planner.search.test_search import cluster, decoder

MODEL, JOB = decoder(layers=4, vocab_size=128000), {"global_batch": 8, "seq_len": 4096, "engine": "deepspeed"}


def trainer_with(monkeypatch, values_by_key):
    """Return a trainer that has these searchable switches too, which change nothing, and a request that holds none."""
    for key, values in values_by_key.items():
        switch = Switch(key, Scope.TRAINER, values, "", default=values[0], searchable=True, optional=True)
        monkeypatch.setitem(SWITCHES, key, switch)
    trainer = engine_named("fsdp")
    trainer = replace(trainer, switches={**trainer.switches, **values_by_key})
    return trainer, Request().model_copy(update=dict.fromkeys(values_by_key))


@pytest.mark.parametrize("share", [1.01, 1.4])
def test_no_combination_of_switches_beats_the_plan(share):
    lean = {"zero": 3, "recompute": "full", "fused_kernels": True, "loss_kernel": "chunked"}
    least_gib = estimate(MODEL, cluster(1, 2, "80 GiB"), **JOB, **lean).estimate.peak_memory_gib
    hardware, job = cluster(1, 2, f"{share * least_gib} GiB"), JOB | {"headroom": 0, "tolerance": 0, "dp": 2, "top": 1}
    times_s = []
    for fused, loss in product(ON_OFF, ("plain", "fused", "chunked")):
        for zero, micro_batch, recompute in product(range(4), (1, 2, 4), ("none", "full")):
            layout = {"zero": zero, "micro_batch": micro_batch, "recompute": recompute}
            with suppress(ValueError):
                one = estimate(MODEL, hardware, fused_kernels=fused, loss_kernel=loss, **JOB, **layout).estimate
                times_s += [one.step_time_s] if one.fits else []
    assert 0 < len(times_s) < 100
    assert plan(MODEL, hardware, **job).estimate.step_time_s <= min(times_s) * (1 + 1e-9)


def test_the_work_grows_in_proportion_to_the_switches(monkeypatch):
    simulated, estimate_of = [], plans.estimate_of
    monkeypatch.setattr(plans, "estimate_of", lambda *arguments: simulated.append(1) or estimate_of(*arguments))

    def work(count):
        trainer, request = trainer_with(monkeypatch, {f"idle_{number}": ON_OFF for number in range(count)})
        search = Search(Space(MODEL, load_cluster("1xH100"), Job.of(trainer, 8, 1024), request))
        simulated.clear()
        assert not any("idle" in label for label in search.run().job.changed_switches())
        return len(simulated), len(search.pool.spaces)

    (few, few_tables), (many, many_tables) = work(0), work(12)
    assert many - few <= 4 * 12 and many_tables == few_tables


def test_a_list_gains_or_loses_one_member_at_a_time(monkeypatch):
    lists = tuple(members for count in range(4) for members in combinations("abc", count))
    trainer, request = trainer_with(monkeypatch, {"members": lists})
    variants = job_variants(Job.of(trainer, 8, 16, members=("a", "b")), request)
    assert {job.value("members") for job in variants} == {("a", "b"), ("a",), ("b",), ("a", "b", "c")}


@pytest.mark.slow
def test_experts_get_a_plan_as_fast_as_the_one_that_their_users_would_write():
    job = {"engine": "megatron", "global_batch": 2048, "seq_len": 4096, "expert_imbalance": 1}
    layout = {"tp": 2, "pp": 8, "ep": 32, "etp": 1, "virtual_stages": 4, "zero": 1, "sequence_parallel": True}
    switches = {"dispatcher": "deepep", "ep_overlap": True, "tp_overlap": True, "recompute_modules": "norm,activation"}
    usual = estimate("qwen3-235b-a22b", "32x8xH100", **job, **layout, **switches, cuda_graphs="partial").estimate
    found = plan("qwen3-235b-a22b", "32x8xH100", **job, headroom=0, tolerance=0)
    assert usual.fits and found.estimate.step_time_s <= usual.step_time_s and found.layout.ep >= 16


@pytest.mark.parametrize("degrees", [{"tp": 1}, {"tp": 2}])
def test_a_plan_keeps_no_switch_that_has_nothing_to_act_on(degrees):
    found = plan(MODEL, cluster(1, 4, "80 GiB"), **JOB | {"engine": "megatron"}, **degrees, tolerance=0, top=2)
    for each in (found, *found.runners_up):
        assert each.job.value("tp_overlap") == (each.layout.tp > 1)


@pytest.mark.parametrize(
    ("layers", "micro_batches", "virtual_stages"),
    [
        pytest.param(8, 7, 2, id="micro-batches that do not divide by pp"),
        pytest.param(6, 4, 2, id="chunks without layers"),
    ],
)
def test_every_pipeline_that_megatron_has_is_searched(layers, micro_batches, virtual_stages):
    job = Job.of(engine_named("megatron"), micro_batches, 4096)
    space = Space(decoder(layers=layers), load_cluster("4xH100"), job, Request())
    assert virtual_stages in space.virtual_stages(4, "interleaved", micro_batches)
