"""Conditions that only NCCL and CUDA impose, as PyTorch's source states them. They are checked here on a CPU."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import _random
from torch.utils import checkpoint
from torch.utils._pytree import tree_leaves

from benchmarks.host_cost import alone
from planner import apply_plan
from planner.native.layers import recompute
from planner.native.tensor_parallel import DropoutSeeds
from planner.runtime.kernels.attention import FLASH
from tests.planner.native.models import batch_of, new_module
from tests.planner.native.ranks import plan_of

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a fake group would be taken for NCCL")


def test_recompute_finds_the_device_of_a_layer_that_is_called_with_keywords(monkeypatch):
    """PyTorch replays the dropout only of the devices that it finds among the positional arguments."""
    seen, layer, x = [], nn.Dropout(), torch.ones(2, requires_grad=True)
    monkeypatch.setattr(checkpoint, "_infer_device_type", lambda *args: seen.extend(tree_leaves(args)) or "cpu")
    recompute(layer, "full", offloads=False)
    layer(input=x)
    assert any(each is x for each in seen)


def test_all_stages_meet_in_a_collective_before_any_pair_of_them_exchanges(monkeypatch):
    """`batch_isend_irecv` may be the first call on a NCCL group only if all of its ranks take part."""
    groups, plan = [], plan_of("llama", 4, pp=4)
    monkeypatch.setattr(dist, "all_reduce", lambda x, *_, group=None: groups.append(group))
    with alone(plan):
        assert apply_plan(new_module("llama"), plan)._meshes.pipeline.get_group() in groups


def test_dropout_under_tp_needs_no_broadcast_over_the_stages(monkeypatch):
    """At its first random op, DTensor makes a tracker that waits for all ranks, though later stages are not there."""
    plan = plan_of("llama", 2, tp=2)
    monkeypatch.setattr(_random, "_rng_tracker", None)
    monkeypatch.setattr(_random, "OffsetBasedRNGTracker", lambda mesh, run_state_sync: {"waits": run_state_sync})
    with alone(plan):
        mesh = apply_plan(new_module("llama"), plan)._meshes.tensor
        monkeypatch.setattr(type(mesh), "device_type", "cuda")
        DropoutSeeds(mesh, 0)
    assert _random._rng_tracker == {"waits": False}


@pytest.mark.slow
def test_under_tp_the_ranks_of_a_replica_share_their_random_numbers_and_replicas_do_not():
    plan, drawn = plan_of("llama", 4, tp=2), []
    for rank in range(3):
        with alone(plan, rank):
            sharded = apply_plan(new_module("llama"), plan)
            sharded.module.model.norm.register_forward_hook(lambda *_: drawn.append(torch.rand(()).item()))
            sharded.module(batch_of("llama", 0, 1)["input_ids"])
    assert drawn[0] == drawn[1] != drawn[2]


def attention_calls(monkeypatch, batch, **layout):
    """List the heads of the queries and of the keys, and the mask, of each call of PyTorch's attention."""
    calls, plan = [], plan_of("llama", 2, cp=2, **layout)

    def noted(q, k, v, mask=None, **_):
        calls.append((q.shape[1], k.shape[1], mask))
        return q

    with alone(plan):
        sharded = apply_plan(new_module("llama"), plan)
        monkeypatch.setattr(F, "scaled_dot_product_attention", noted)
        monkeypatch.setattr(sharded._runner._batcher, "_totals", lambda count, rows, _: (count, rows))
        sharded.evaluate(batch)
    return calls


@pytest.mark.parametrize("style", ["all-gather", "all-to-all"])
def test_attention_with_a_mask_gets_no_grouped_heads(monkeypatch, style):
    """No fused kernel of CUDA's takes both, so PyTorch would store the scores."""
    batch = batch_of("llama", 0, 1)
    batch["attention_mask"][:, 0] = 0
    calls = attention_calls(monkeypatch, batch, context_style=style)
    assert calls and all(queries == keys and mask is not None for queries, keys, mask in calls)


def test_the_ring_gives_way_where_the_flash_kernel_does_not_take_the_dtype(monkeypatch):
    monkeypatch.setitem(FLASH, "cpu", FLASH["cpu"]._replace(takes=FLASH["cuda"].takes))
    ids = batch_of("llama", 0, 1)["input_ids"]
    assert attention_calls(monkeypatch, {"input_ids": ids, "labels": ids}, context_style="ring")
