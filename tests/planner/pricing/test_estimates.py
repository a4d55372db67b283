"""What must hold of a whole estimate, whatever the constants are."""

import pytest

from planner import GraphBuilder, estimate
from planner.models import build_decoder, llama_like
from planner.trainers import TRAINERS

# With a tiny vocabulary the stages are even.
MODEL = build_decoder("llama", llama_like(16, 4096, 14336, 32, 8, 64, 4096))


def priced(cluster="1x8xH100", **options):
    return estimate(MODEL, cluster, **{"engine": "generic", "global_batch": 16, "seq_len": 4096} | options).estimate


@pytest.mark.parametrize(("virtual_stages", "micro_batches"), [(1, 8), (1, 32), (2, 8)])
def test_even_stages_have_the_known_bubble(virtual_stages, micro_batches):
    seconds = priced("1x4xH100", pp=4, virtual_stages=virtual_stages, global_batch=micro_batches).time_by_cause_s
    assert seconds["bubble"] / seconds["compute"] == pytest.approx(3 / (virtual_stages * micro_batches), rel=0.05)


def test_each_stage_of_zero_divides_one_more_kind_of_state():
    whole, *sharded = (priced(zero=zero).memory_by_kind_gib for zero in range(4))
    state = sum(whole[kind] for kind in ("parameters", "gradients", "optimizer"))
    assert state * 2**30 / MODEL.parameter_count() == pytest.approx(2 + 4 + 12, rel=1e-3)
    assert sharded[0]["optimizer"] == pytest.approx(whole["optimizer"] / 8)
    assert (sharded[0]["gradients"], sharded[1]["gradients"]) == (whole["gradients"], whole["gradients"] / 8)
    assert sharded[2]["parameters"] < sharded[1]["parameters"] / 2


def test_full_recompute_trades_about_a_forward_pass_for_memory():
    kept, redone = priced(), priced(recompute="full")
    assert 0.25 < redone.time_by_cause_s["recompute"] / kept.time_by_cause_s["compute"] < 0.35
    assert redone.memory_by_kind_gib["activations"] < kept.memory_by_kind_gib["activations"] / 5


@pytest.mark.parametrize("engine", TRAINERS)
def test_the_parts_add_up_and_what_must_fit_exceeds_the_live_tensors(engine):
    found = priced(engine=engine)
    assert sum(found.memory_by_kind_gib.values()) == pytest.approx(found.peak_memory_gib)
    assert found.peak_memory_gib > found.allocated_gib + 1
    assert 0 < found.mfu < 1


def test_a_plan_fits_only_with_room_for_the_overhead():
    found = priced()

    def fits(memory_gib):
        device = {"preset": "H100", "memory": f"{memory_gib} GiB"}
        return priced({"nodes": 1, "devices_per_node": 8, "device": device}).fits

    assert fits(found.peak_memory_gib + 0.1)
    assert not fits(found.allocated_gib + 0.1)


def test_zero_3_gathers_one_layer_at_a_time_whether_or_not_the_layers_repeat():
    def model(folded):
        b = GraphBuilder()
        x = b.input("x", ("batch", 4096))
        if folded:
            return b.build(b.repeat("layers", 16, lambda x: b.linear(x, 4096, "fc"), x))
        for number in range(16):
            x = b.linear(x, 4096, f"layers.{number}.fc")
        return b.build(x)

    folded, unfolded = (estimate(model(each), "8xH100", zero=3).estimate.memory_by_kind_gib for each in (True, False))
    assert unfolded == pytest.approx(folded, rel=0.01)
