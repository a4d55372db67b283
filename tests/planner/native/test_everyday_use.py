"""What users do around the training loop, on one rank and against the plain module."""

import copy
from contextlib import contextmanager

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn

from benchmarks.host_cost import alone
from planner import apply_plan, estimate, load_model
from tests.planner.native.models import batch_of, new_module, plain_loss
from tests.planner.native.ranks import adam, plan_of, sgd, whole

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a fake group would be taken for NCCL")


@contextmanager
def applied(name, module=None, weights=None, **layout):
    plan = plan_of(name, 1, **layout)
    with alone(plan):
        yield apply_plan(new_module(name) if module is None else module, plan, weights=weights)


def plan_for(module, example, loss="mse"):
    graph = load_model(module, (example,), loss)
    return estimate(graph, "1xH100", global_batch=len(example), micro_batch=len(example), precision="fp32")


def assert_same_weights(sharded, plain):
    torch.testing.assert_close({key: whole(x) for key, x in sharded.module.state_dict().items()}, plain.state_dict())


def test_the_result_offers_only_what_the_manual_names():
    with applied("mlp") as sharded:
        public = {name for name in dir(sharded) if not name.startswith("_")}
    calls = {"forward_backward", "evaluate", "clip_grad_norm_", "save_pretrained", "training_state"}
    assert public == calls | {"module", "data_rank", "data_ranks"}


def test_an_optimizer_that_is_made_after_a_call_without_gradients_trains_every_weight():
    plain, batch = new_module("qwen3"), batch_of("qwen3", 0, 1)
    with applied("qwen3") as sharded:
        with torch.no_grad():
            sharded.module(**batch)
        optimizers = sgd(sharded.module), sgd(plain)
        sharded.forward_backward(batch)
        plain(**batch).loss.backward()
        for optimizer in optimizers:
            optimizer.step()
        assert_same_weights(sharded, plain)


def test_a_call_that_no_backward_pass_follows_does_not_hide_the_next_update():
    plain, batch = new_module("llama"), batch_of("llama", 0, 1)
    with applied("llama") as sharded:
        optimizers = sgd(sharded.module), sgd(plain)
        sharded.forward_backward(batch)
        plain(**batch).loss.backward()
        sharded.module(**batch)
        for optimizer in optimizers:
            optimizer.step()
        torch.testing.assert_close(sharded.evaluate(batch), plain(**batch).loss.detach())


def test_evaluation_in_inference_mode_can_come_before_training():
    plain, batch = new_module("mlp"), batch_of("mlp", 0, 2)
    with applied("mlp") as sharded:
        with torch.inference_mode():
            before = sharded.evaluate(batch)
        torch.testing.assert_close([before, sharded.forward_backward(batch)], [plain_loss("mlp", plain, batch)] * 2)


def test_a_module_left_in_evaluation_mode_can_be_recomputed():
    plain, batch = new_module("llama"), batch_of("llama", 0, 1)
    with applied("llama", new_module("llama").eval(), recompute="full") as sharded:
        for module in (sharded.module, plain):
            module(**batch).loss.backward()
        torch.testing.assert_close(*(whole(next(each.parameters()).grad) for each in (sharded.module, plain)))


def test_a_batch_with_no_counted_label_has_no_loss_and_no_gradient():
    batch = batch_of("llama", 0, 1)
    with applied("llama") as sharded:
        loss = sharded.forward_backward(batch | {"labels": torch.full_like(batch["labels"], -100)})
        assert loss == 0 and sharded.clip_grad_norm_(1.0) == 0


@pytest.mark.slow
def test_an_entry_of_none_counts_as_left_out():
    balanced, batch = {"output_router_logits": True}, batch_of("mixtral", 0, 1) | {"attention_mask": None}
    with applied("mixtral", new_module("mixtral", **balanced)) as sharded:
        torch.testing.assert_close(sharded.evaluate(batch), new_module("mixtral", **balanced)(**batch).loss.detach())


class Logits(nn.Module):
    def __init__(self):
        super().__init__()
        self.decoder = new_module("llama", num_hidden_layers=1)

    def forward(self, input_ids):
        return self.decoder(input_ids, use_cache=False).logits


@pytest.mark.slow
def test_labels_count_unshifted_if_the_decoder_within_never_sees_them():
    ids = torch.randint(2, 37, (2, 6), generator=torch.Generator().manual_seed(0))
    labels = ids.roll(-1, 1)
    labels[0, 2:] = -100
    plan = estimate(load_model(Logits(), (ids,), "cross_entropy"), "1xH100", micro_batch=1, precision="fp32")
    with alone(plan):
        loss = apply_plan(Logits(), plan).evaluate((ids, labels))
    torch.testing.assert_close(loss, F.cross_entropy(Logits()(ids).flatten(0, 1), labels.flatten()).detach())


class NormWithActivation(nn.BatchNorm1d):
    """timm's BatchNormAct2d is written like this."""

    def forward(self, x):
        return super().forward(x).tanh()


def test_a_batch_norm_keeps_what_its_own_forward_adds():
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(6, 8), NormWithActivation(8), nn.Linear(8, 4))
    batch = batch_of("mlp", 0, 4)
    plan = plan_for(plain, batch["input"])
    with alone(plan):
        sharded = apply_plan(copy.deepcopy(plain), plan)
        torch.testing.assert_close(sharded.forward_backward(batch), plain_loss("mlp", plain, batch).detach())
        assert_same_weights(sharded, plain)


@pytest.mark.slow
def test_a_buffer_in_fp32_does_not_stop_training_in_bf16():
    batch = batch_of("tutorial", 0, 1)
    with applied("tutorial", precision="bf16") as sharded:
        loss = sharded.forward_backward(batch)
    assert float(loss) == pytest.approx(plain_loss("tutorial", new_module("tutorial"), batch).item(), rel=0.01)


class WithSpare(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.spare = new_module("mlp"), nn.Linear(4, 4)

    def forward(self, input):
        return self.used(input)


@pytest.mark.filterwarnings("ignore:.*(leaves out|left out|in a single process)")
@pytest.mark.parametrize("saved_after", [0, 1])
def test_a_checkpoint_resumes_from_any_step_though_a_weight_is_never_used(tmp_path, saved_after):
    def train(step, module, optimizer, backward):
        backward(batch_of("mlp", step, 2))
        optimizer.step()
        optimizer.zero_grad()

    plain, plan = WithSpare(), plan_for(WithSpare(), torch.zeros(2, 6))
    optimizer = adam(plain)
    for step in range(2):
        train(step, plain, optimizer, lambda batch: plain_loss("mlp", plain, batch).backward())
    with alone(plan):
        for steps, use in ((range(saved_after), dcp.save), (range(saved_after, 2), dcp.load)):
            sharded = apply_plan(WithSpare(), plan)
            optimizer = adam(sharded.module)
            if use is dcp.load:
                dcp.load(sharded.training_state(optimizer), checkpoint_id=tmp_path, no_dist=True)
            for step in steps:
                train(step, sharded.module, optimizer, sharded.forward_backward)
            if use is dcp.save:
                dcp.save(sharded.training_state(optimizer), checkpoint_id=tmp_path, no_dist=True)
        assert_same_weights(sharded, plain)


def test_weights_takes_the_folder_that_was_saved_of_a_module_without_a_config(tmp_path):
    with applied("mlp") as sharded:
        sharded.save_pretrained(tmp_path)
    with applied("mlp", new_module("mlp").to("meta"), tmp_path) as sharded:
        assert_same_weights(sharded, new_module("mlp"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool], ids=str)
def test_a_buffer_on_the_meta_device_that_nothing_sets_is_refused(dtype):
    module = new_module("mlp")
    module[0].register_buffer("mask", torch.ones(3, dtype=dtype))
    with pytest.raises(ValueError, match=r"0\.mask is on the meta device"), applied("mlp", module.to("meta")):
        pass


def test_a_checkpoint_without_a_batch_norms_statistics_draws_a_warning(tmp_path):
    from safetensors.torch import save_file

    plain = nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4))
    save_file(dict(plain.named_parameters()), tmp_path / "model.safetensors")
    plan = plan_for(plain, torch.zeros(2, 6))
    with alone(plan), pytest.warns(UserWarning, match=r"lacks 3 .* 1\.running_mean"):
        apply_plan(plain.to("meta"), plan, weights=tmp_path)


@pytest.mark.slow
def test_a_frozen_adapter_matrix_is_saved_with_the_one_that_trains(tmp_path):
    import peft

    module = peft.get_peft_model(new_module("llama"), peft.LoraConfig(r=2, target_modules="all-linear"))
    for name, weight in module.named_parameters():
        weight.requires_grad_("lora_B" in name)
    expected = copy.deepcopy(peft.get_peft_model_state_dict(module))
    with applied("llama", module, lora_rank=2) as sharded:
        sharded.save_pretrained(tmp_path)
    torch.testing.assert_close(peft.load_peft_weights(str(tmp_path)), expected)


def test_selective_recompute_warns_of_attention_that_it_cannot_find():
    module = new_module("llama", attn_implementation="eager")
    with pytest.warns(UserWarning, match="selective recompute"), applied("llama", module, recompute="selective"):
        pass
