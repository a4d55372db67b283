import copy
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

from planner import SGD, Adam, AdamW, GraphBuilder, Trainer, estimate, load_model
from tests.planner.random_plans import MODELS, cluster

CONFIGS = Path(__file__).parents[3] / "configs" / "models"

# With a tiny eps, Adam turns the rounding error of a gradient that is zero in theory into whole steps.
OPTIMIZERS = {
    "sgd": (SGD, {"lr": 0.1}),
    "momentum": (SGD, {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}),
    "nesterov": (SGD, {"lr": 0.1, "momentum": 0.8, "nesterov": True}),
    "adam": (Adam, {"lr": 0.01, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.1}),
    "adamw": (AdamW, {"lr": 0.01, "eps": 1e-3}),
}


def planned(model, devices=1, **options):
    return estimate(model, cluster(devices), **options)


def assert_same_training(plan, module, loss_of, batches, optimizer, clip=None, tolerance=1e-9):
    kind, settings = OPTIMIZERS[optimizer]
    trainer = Trainer(plan, kind(**settings, max_grad_norm=clip), module.state_dict(), dropout=False)
    theirs = getattr(torch.optim, kind.__name__)(module.parameters(), **settings)
    for x, y in batches:
        theirs.zero_grad()
        (loss := loss_of(module(x), y)).backward()
        if clip:
            assert nn.utils.clip_grad_norm_(module.parameters(), clip) > clip
        theirs.step()
        assert trainer.step([x], y) == pytest.approx(loss.item(), rel=tolerance)
    weights = trainer.weights()
    for name, weight in module.named_parameters(remove_duplicate=False):
        np.testing.assert_allclose(weights[name], weight.detach(), atol=tolerance, err_msg=name)


@pytest.mark.parametrize("name", ["tiny-llama", "tiny-gpt2"])
@pytest.mark.parametrize(
    ("devices", "layout", "optimizer", "clip"),
    [
        (1, {"micro_batch": 4}, "momentum", None),
        (4, {"tp": 2, "zero": 3, "sequence_parallel": True, "micro_batch": 2}, "adamw", 0.2),
        (4, {"cp": 2, "pp": 2, "zero": 1, "schedule": "zero-bubble", "micro_batch": 2}, "adam", 0.2),
    ],
)
def test_a_transformer_follows_pytorch_for_ten_steps(name, devices, layout, optimizer, clip):
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(CONFIGS / f"{name}.json")
    module = transformers.AutoModelForCausalLM.from_config(config).double().eval()
    tokens = torch.randint(config.vocab_size, (10, 4, 9))
    plan = planned(load_model(CONFIGS / f"{name}.json"), devices, global_batch=4, seq_len=8, **layout)
    # transformers computes Llama's norms and rotary angles in fp32, whatever the model's dtype.
    assert_same_training(
        plan,
        module,
        lambda output, y: functional.cross_entropy(output.logits.mT, y),
        [(batch[:, :-1], batch[:, 1:]) for batch in tokens],
        optimizer,
        clip,
        tolerance=1e-6 if name == "tiny-llama" else 1e-9,
    )


def mlp(loss="mse"):
    """A model and its twin in PyTorch. The first bias is frozen, and the two middle layers are tied."""
    torch.manual_seed(0)
    module = nn.Sequential(*(x for a, b in [(5, 8), (8, 8), (8, 8), (8, 6)] for x in (nn.Linear(a, b), nn.Tanh())))
    module[0].bias.requires_grad_(False)
    module[4].weight = module[2].weight
    b = GraphBuilder("mlp")
    x, tied = b.input("x", ("batch", 5)), b.parameter("2.weight", (8, 8))
    for at, weight in enumerate([b.parameter("0.weight", (8, 5)), tied, tied, b.parameter("6.weight", (6, 8))]):
        bias = b.parameter(f"{2 * at}.bias", weight.shape[:1], trainable=at > 0)
        x = b.tanh(b.matmul(x, weight, transpose_b=True) + bias)
    return b.build(x, loss, aliases={"4.weight": "2.weight"}), module.double()


def floats(*shape):
    return torch.randn(shape, dtype=torch.float64)


LOSSES = {
    "cross_entropy": (functional.cross_entropy, lambda: torch.randint(6, (8,))),
    "soft_cross_entropy": (functional.cross_entropy, lambda: floats(8, 6).softmax(-1)),
    "mse": (functional.mse_loss, lambda: floats(8, 6)),
    "mse_sum": (nn.MSELoss(reduction="sum"), lambda: floats(8, 6)),
    "identity": (lambda y, _: y.mean(), lambda: None),
}
SHARDED = {"devices": 8, "global_batch": 8, "tp": 2, "pp": 2, "micro_batch": 2}


@pytest.mark.parametrize("loss", LOSSES)
def test_each_loss(loss):
    (model, module), (loss_of, labels) = mlp(loss), LOSSES[loss]
    assert_same_training(planned(model, **SHARDED), module, loss_of, [(floats(8, 5), labels())] * 3, "sgd")


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize(("zero", "clip"), [(0, None), (1, 0.01), (2, 0.01), (3, 0.01)])
def test_each_optimizer_with_clipping_and_tied_and_frozen_weights(optimizer, zero, clip):
    model, module = mlp()
    batches = [(floats(8, 5), floats(8, 6)) for _ in range(3)]
    assert_same_training(planned(model, **SHARDED, zero=zero), module, functional.mse_loss, batches, optimizer, clip)


def test_batch_norm_is_synchronised_over_the_data_replicas():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(2, 4, 2, bias=False), nn.BatchNorm2d(4), nn.Tanh()).double()
    b = GraphBuilder()
    x = b.convolution(b.input("x", ("batch", 2, 3, 3)), 4, 2, "0", bias=False)
    plan = planned(b.build(b.tanh(b.norm(x, "batch", "1"))), 4, global_batch=8, micro_batch=2)
    assert_same_training(plan, module, functional.mse_loss, [(floats(8, 2, 3, 3), floats(8, 4, 2, 2))] * 3, "sgd")


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b", "interleaved", "zero-bubble"])
def test_forward_backward_and_update_one_at_a_time(schedule):
    model, module = mlp()
    plan, x, y = planned(model, **SHARDED, schedule=schedule), floats(8, 5), floats(8, 6)
    apart, together = (Trainer(plan, Adam(), module.state_dict()) for _ in range(2))
    np.testing.assert_allclose(apart.forward([x])[0], module(x).detach(), atol=1e-12)
    assert apart.backward(y) == together.step([x], y)
    functional.mse_loss(module(x), y).backward()
    np.testing.assert_allclose(apart.gradients()["4.weight"], module[4].weight.grad, atol=1e-12)
    assert "0.bias" not in apart.gradients()
    np.testing.assert_equal(apart.weights(), {name: w.numpy() for name, w in module.state_dict().items()})
    apart.update()
    np.testing.assert_equal(apart.weights(), together.weights())


def test_micro_batches_of_a_batch_that_is_flattened_with_another_dimension():
    x, y = floats(4, 3, 4), torch.randint(5, (12,))
    whole, parts = (Trainer(planned(MODELS["frozen"](), global_batch=4, micro_batch=n), SGD(0.1)) for n in (4, 1))
    np.testing.assert_allclose(parts.forward([x])[0], whole.forward([x])[0], atol=1e-12)
    assert parts.backward(y) == pytest.approx(whole.backward(y), rel=1e-12)


def gpt_losses(devices=1, seed=0, dropout=True, **layout):
    plan = planned(MODELS["gpt"](), devices, global_batch=4, seq_len=8, **layout)
    weights = Trainer(plan, SGD(0.1)).weights()
    trainer, tokens = Trainer(plan, SGD(0.1), weights, seed=seed, dropout=dropout), np.arange(32).reshape(4, 8) % 11
    return [trainer.step([tokens], tokens) for _ in range(2)]


@pytest.mark.parametrize(
    "layout",
    [
        {"micro_batch": 4, "recompute": "full"},
        {"devices": 4, "tp": 2, "sequence_parallel": True, "recompute": "selective"},
        {"devices": 4, "cp": 2, "pp": 2, "micro_batch": 2, "context_style": "ring"},
        {"devices": 2, "cp": 2, "context_style": "all-to-all"},
    ],
)
def test_dropout_is_the_same_under_any_layout_micro_batch_and_recompute(layout):
    assert gpt_losses(**layout) == pytest.approx(gpt_losses(), rel=1e-12)


def test_dropout_differs_by_seed_step_and_layer_and_keeps_the_mean():
    assert len({gpt_losses()[0], gpt_losses(seed=1)[0], gpt_losses(dropout=False)[0]}) == 3
    b = GraphBuilder()
    x = b.input("x", ("batch", 4000)) * b.parameter("gain", (), "ones")
    model = b.build(b.repeat("layers", 2, lambda h: b.dropout(h, rate=0.25), x), "identity")
    trainer, ones, kept = Trainer(planned(model, global_batch=2), SGD(0.0)), np.ones((2, 4000)), []
    for _ in range(2):
        (y,) = trainer.forward([ones])
        trainer.step([ones])
        kept += list(y > 0)
        assert y.mean() == pytest.approx(1, abs=0.04)
    assert np.mean(kept) == pytest.approx(0.75**2, abs=0.02)
    assert np.abs(np.corrcoef(kept) - np.eye(4)).max() < 0.06


def test_a_sharded_model_learns_to_repeat_the_token_before():
    """Only attention can know that token, and the accuracy is on sequences that it has not seen."""
    b = GraphBuilder(sizes={"seq": 6})
    x = b.lookup(b.input("ids", ("batch", "seq"), "int"), 8, 16, "tokens")
    x += b.lookup(b.positions(shape=["seq"]), 6, 16, "places")
    q, k, v = (b.reshape(b.linear(x, 16, name), shape=("batch", "seq", 2, 8)) for name in "qkv")
    mixed = b.reshape(b.attention(q, k, v, causal=True), shape=("batch", "seq", 16))
    model = b.build(b.linear(mixed, 8, "out"), "cross_entropy")
    trainer = Trainer(planned(model, 4, global_batch=32, tp=2, zero=2, micro_batch=16), AdamW(0.03, max_grad_norm=1))
    *batches, unseen = np.random.default_rng(0).integers(8, size=(61, 32, 6))
    before = [0, 0, 1, 2, 3, 4]
    losses = [trainer.step([ids], ids[:, before]) for ids in batches]
    assert losses[0] > 2 and losses[-1] < 0.1
    assert (trainer.forward([unseen])[0].argmax(-1) == unseen[:, before]).mean() > 0.98


GOOD = np.arange(16).reshape(4, 4) % 13


@pytest.fixture(scope="module")
def llama_plan():
    return planned(MODELS["llama"](), 2, global_batch=4, seq_len=4, tp=2, micro_batch=4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: t.step([GOOD[:2]], GOOD), r"input_ids has the shape \(2, 4\), but the plan is for \(4, 4\)"),
        (lambda t: t.step([GOOD * 1.0], GOOD), "dtype float64, but must hold integers"),
        (lambda t: t.step([GOOD + 1], GOOD), "the id 13, but ids must be from 0 to 12"),
        (lambda t: t.step([GOOD], GOOD - 100), "label array holds the id -100"),
        (lambda t: t.step([GOOD]), "needs labels"),
        (lambda t: t.step(GOOD, GOOD), "a list with one array for each of: input_ids"),
        (lambda t: t.forward([[[1], [1, 2]]]), "not an array"),
        (lambda t: t.backward(GOOD.T[:3]), "label array has the shape"),
        (lambda t: t.update(), r"after each backward\(\)"),
    ],
)
def test_bad_input_leaves_the_state_as_it_was(llama_plan, call, message):
    disturbed, calm = (Trainer(llama_plan, Adam()) for _ in range(2))
    for trainer in (disturbed, calm):
        trainer.step([GOOD], GOOD)
        trainer.forward([GOOD.T])
    with pytest.raises(ValueError, match=message):
        call(disturbed)
    assert disturbed.backward(GOOD) == calm.backward(GOOD)
    disturbed.update(), calm.update()
    np.testing.assert_equal(disturbed.weights(), calm.weights())


def test_bad_weights_are_refused_and_good_ones_are_not_written_to(llama_plan):
    weights = Trainer(llama_plan, SGD(0.1)).weights()
    before, name = copy.deepcopy(weights), "model.norm.weight"
    Trainer(llama_plan, SGD(0.1), weights).step([GOOD], GOOD)
    np.testing.assert_equal(weights, before)
    for bad, message in [(np.ones(3), "has the shape"), (np.full(16, np.nan), "NaN"), (np.ones(16, int), "dtype")]:
        with pytest.raises(ValueError, match=message):
            Trainer(llama_plan, SGD(0.1), weights | {name: bad})
    Trainer(llama_plan, SGD(0.1), weights | {name: torch.ones(16, dtype=torch.bfloat16)})
    del weights[name]
    with pytest.raises(ValueError, match=f"{name} is missing"):
        Trainer(llama_plan, SGD(0.1), weights)


def test_an_id_that_the_model_computes_is_checked_too():
    b = GraphBuilder()
    model = b.build(b.lookup(b.input("ids", ("batch",), "int") + 1, 4, 2, "table"), "identity")
    with pytest.raises(ValueError, match="table looks up the id 4, but ids must be from 0 to 3"):
        Trainer(planned(model, 2, global_batch=2, tp=2), SGD(0.1)).step([np.array([0, 3])])


def test_a_step_that_is_not_finite_changes_no_weight():
    b = GraphBuilder()
    model = b.build(b.sqrt(b.input("x", ("batch", 2)) * b.parameter("w", (2,), "ones")), "identity")
    trainer = Trainer(planned(model, 2, global_batch=2), Adam())
    with pytest.raises(ValueError, match="gradient of w is not finite"), np.errstate(all="ignore"):
        trainer.step([-np.ones((2, 2))])
    np.testing.assert_equal(trainer.weights()["w"], 1)
    trainer.step([np.ones((2, 2))])
    np.testing.assert_allclose(trainer.weights()["w"], 1 - 1e-3)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: SGD(-1), "lr must be"),
        (lambda: SGD("fast"), "lr must be"),
        (lambda: SGD(0.1, nesterov=True), "needs a momentum"),
        (lambda: Adam(betas=(0.9, 1.0)), "betas must be"),
        (lambda: Adam(betas=0.9), "betas must be"),
        (lambda: AdamW(max_grad_norm=0), "max_grad_norm must be"),
        (lambda: Trainer("plan.json", SGD(0.1)), "Plan.load"),
        (lambda: Trainer(planned(mlp()[0]), torch.optim.SGD), "planner's SGD, Adam or AdamW"),
        (lambda: Trainer(estimate("llama-3-70b", "8x8xH100", tp=8), SGD(0.1)), "GiB here"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()
