"""`parallelize` on real data and at scale: it trains as the module would, or says that it will not."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks import host_cost
from planner import estimate, load_model, parallelize
from planner.models import Experts, build_decoder, llama_like
from planner.runtime import links
from planner.runtime.launch import launch
from planner.runtime.module import ParallelModule
from planner.runtime.ranks import join
from planner.runtime.trial import synthetic_batch
from tests.planner.native.models import LLAMA, batch_of, graph_of, new_module
from tests.planner.runtime import user_ranks
from tests.planner.runtime.test_module import saved, weights_of

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a fake group would be taken for NCCL")
JOB = {"global_batch": 4, "seq_len": 8, "precision": "fp32"}


@pytest.fixture
def one_rank():
    with host_cost.alone(estimate(graph_of("llama"), "1xH100", **JOB)):
        yield


class Ops(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.shapes = [], set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        results = function(*args, **(kwargs or {}))
        self.names.append(function._opname)
        self.shapes.update(x.shape for x in tree_leaves(results) if isinstance(x, torch.Tensor))
        return results


def ops_of_a_step(plan):
    with host_cost.alone(plan):
        model, batch = ParallelModule(plan, {}), synthetic_batch(plan, 0)
        with Ops() as ops:
            model.forward_backward(*batch)
    return ops


@pytest.mark.parametrize("zero", [1, 3])
def test_kernels_do_not_grow_with_the_ranks(zero):
    graph = build_decoder("llama", llama_like(1, 16, 24, 2, 2, 12, 4))
    few, many = (estimate(graph, f"{n // 8}x8xH100", global_batch=n, seq_len=4, zero=zero) for n in (8, 256))
    assert len(ops_of_a_step(many).names) < 1.25 * len(ops_of_a_step(few).names)


@pytest.mark.parametrize("layout", [{}, {"cp": 2, "context_style": "all-gather"}, {"cp": 2, "context_style": "ring"}])
def test_a_sliding_window_builds_no_tensor_of_all_queries_by_all_keys(layout):
    config = LLAMA | {"model_type": "mistral", "num_hidden_layers": 1, "sliding_window": 100}
    plan = estimate(config, f"{layout.get('cp', 1)}xH100", global_batch=1, seq_len=512, **layout)
    assert not [shape for shape in ops_of_a_step(plan).shapes if sum(size >= 256 for size in shape) > 1]


def test_a_layer_of_experts_reads_its_routing_back_once():
    graph = build_decoder("mixture", llama_like(2, 16, 12, 2, 2, 12, 4, experts=Experts(8, 2, 8)))
    names = ops_of_a_step(estimate(graph, "1xH100", global_batch=1, seq_len=4)).names
    assert names.count("nonzero") == 2 and names.count("_local_scalar_dense") <= 3  # the batch's checks


@pytest.mark.parametrize("layout", [{"schedule": "gpipe"}, {}, {"virtual_stages": 2}, {"schedule": "zero-bubble"}])
def test_each_send_is_in_the_same_round_as_its_receive(layout):
    """So neither waits behind another call of the group, however NCCL orders them."""
    graph = build_decoder("llama", llama_like(6, 8, 8, 2, 2, 8, 4))
    program = estimate(graph, "3xH100", global_batch=6, pp=3, **layout).program
    stage_of = tuple(program.placement.stage_of)
    for round_ in zip(*(links.rounds_of(program.table, stage_of, stage, True) for stage in range(3)), strict=True):
        done = [each.action for each in round_ if each.action and each.action.phase in links._TOWARDS]
        sent = [action._replace(chunk=action.chunk + links._TOWARDS[action.phase]) for action in done]
        assert {x for x in sent if 0 <= x.chunk < len(stage_of)} == {x for each in round_ for x in each.fed}


def test_ignored_labels_and_a_short_batch_give_the_modules_own_gradients(tmp_path):
    module, ids = new_module("llama"), torch.randint(2, 37, (3, 7), generator=torch.Generator().manual_seed(0))
    inputs, labels = ids[:, :-1], ids[:, 1:].masked_fill(ids[:, 1:] < 12, -100)
    (loss := functional.cross_entropy(module(inputs).logits.flatten(0, 1), labels.flatten())).backward()
    layouts = [{"tp": 2}, {"zero": 3, "loss_kernel": "chunked"}]
    paths = [saved(estimate(graph_of("llama"), "2xH100", **JOB, **x), tmp_path / f"{len(x)}.json") for x in layouts]
    calls = [(user_ranks.one_batch, path, weights_of(module), ([inputs], labels)) for path in paths]
    by_rank = launch(2, user_ranks.several, *calls, (user_ranks.with_own_batches, paths[0], weights_of(module)))
    for *results, refusal in by_rank:
        assert "differs between the ranks" in refusal and "apply_plan" in refusal
        for found, gradients, state in results:
            assert found == pytest.approx(loss.item(), rel=1e-5)
            for name, weight in module.named_parameters():
                if gradients[name].shape == weight.shape:  # the others are padded
                    torch.testing.assert_close(gradients[name], weight.grad)
                assert torch.equal(state[name], weight)


def test_batch_norm_keeps_its_running_statistics_and_evaluates_with_them(one_rank):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(12, 2))
    x, y = torch.randn(4, 2, 4, 4) + 1, torch.randn(4, 2)
    plan = estimate(load_model(copy.deepcopy(module), (x,), "mse"), "1xH100", micro_batch=4, precision="fp32")
    model = parallelize(module, plan)
    model.forward_backward([x], y)
    module(x)
    torch.testing.assert_close(dict(model.named_buffers()), dict(module.named_buffers()))
    torch.testing.assert_close(model.eval()([x], y), functional.mse_loss(module.eval()(x), y).detach())


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{"micro_batch": 2}, {"micro_batch": 4, "tp": 2}, {"micro_batch": 4, "pp": 2}])
def test_a_resnets_running_statistics_are_those_of_all_ranks(layout, tmp_path):
    module, batch = new_module("resnet"), batch_of("resnet", 0, 4)
    graph = load_model(module, (batch["pixel_values"],), "cross_entropy")
    path, labels = saved(estimate(graph, "2xH100", precision="fp32", **layout), tmp_path / "plan.json"), batch["labels"]
    by_rank = launch(2, user_ranks.buffers_after, path, module, ([batch["pixel_values"]], labels))
    module(**batch)
    torch.testing.assert_close(by_rank, [dict(module.named_buffers())] * 2)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("llama", {"hidden_act": "gelu"}, "its activation is"),
        ("llama", {"rope_theta": 123.0}, "its rope differs"),
        ("mixtral", {"output_router_logits": True}, "balancing loss"),
    ],
)
def test_a_module_that_computes_something_else_is_refused(name, changes, message):
    with pytest.raises(ValueError, match=message):
        parallelize(new_module(name, **changes), estimate(graph_of(name), "1xH100", **JOB))


def test_another_activation_is_refused_and_lost_dropout_is_named(one_rank):
    def layers(activation):
        return nn.Sequential(nn.Linear(3, 4), activation, nn.Dropout(0.5), nn.Linear(4, 2))

    plan = estimate(load_model(layers(nn.Tanh()).eval(), (torch.zeros(2, 3),), "mse"), "1xH100")
    with pytest.raises(ValueError, match="it computes relu"):
        parallelize(layers(nn.ReLU()), plan)
    with pytest.warns(UserWarning, match="it has dropout, and the plan has none"):
        parallelize(layers(nn.Tanh()), plan)


def test_labels_that_are_the_inputs_draw_a_warning_and_new_adapters_change_nothing(one_rank):
    module, ids = new_module("llama"), torch.randint(2, 37, (4, 8))
    model = parallelize(module, estimate(graph_of("llama"), "1xH100", lora_rank=2, **JOB))
    with pytest.warns(UserWarning, match="does not shift them"):
        loss = model([ids], ids)
    torch.testing.assert_close(loss, functional.cross_entropy(module(ids).logits.flatten(0, 1), ids.flatten()).detach())


def test_a_gpu_that_the_caller_has_chosen_is_kept(one_rank, monkeypatch):
    chosen = [3]
    fakes = {"is_available": lambda: True, "is_initialized": lambda: True, "current_device": lambda: chosen[-1]}
    for name, fake in (fakes | {"set_device": chosen.append}).items():
        monkeypatch.setattr(torch.cuda, name, fake)
    monkeypatch.setenv("LOCAL_RANK", str(dist.get_rank()))
    assert join(estimate(graph_of("llama"), "1xH100", **JOB).mesh) == torch.device("cuda", 3)


def test_the_gpu_that_the_process_group_is_bound_to_becomes_the_current_one(one_rank, monkeypatch):
    chosen = [torch.device("cuda", 0)]
    fakes = {"is_available": lambda: True, "is_initialized": lambda: True, "current_device": lambda: chosen[-1].index}
    for name, fake in (fakes | {"set_device": chosen.append}).items():
        monkeypatch.setattr(torch.cuda, name, fake)
    dist.group.WORLD.bound_device_id = torch.device("cuda", 3)
    assert join(estimate(graph_of("llama"), "1xH100", **JOB).mesh) == torch.device("cuda", 3)
