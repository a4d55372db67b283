"""`parallelize` as users call it, against the same module trained by PyTorch in one process."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.nn import functional
from transformers import GPT2Config, GPT2LMHeadModel

from planner import GraphBuilder, estimate, load_model, parallelize, plan, register_op
from planner.ops import OPS
from planner.runtime.launch import launch
from planner.runtime.support import check_supported
from spmd_rules.notation import RULES
from tests.planner.runtime import user_ranks

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
JOB = {"global_batch": 4, "seq_len": 8, "precision": "fp32"}


def gpt2(folder, dropout=0.0):
    """A fused QKV, a tied head, and a vocabulary that no cut divides."""
    torch.manual_seed(0)
    sizes = {"n_layer": 2, "n_embd": 8, "n_head": 4, "n_positions": 8, "vocab_size": 11, "initializer_range": 0.3}
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    config = GPT2Config(**sizes, **rates, bos_token_id=0, eos_token_id=0)
    config.save_pretrained(folder)
    return GPT2LMHeadModel(config), load_model(str(folder / "config.json"))


def weights_of(module):
    copies = {id(weight): weight.detach().clone() for weight in module.parameters()}
    return {name: copies[id(weight)] for name, weight in module.named_parameters(remove_duplicate=False)}


def saved(chosen, path):
    chosen.save(path)
    return path


def loss_of(module, inputs, labels):
    return functional.cross_entropy(module(inputs).logits.flatten(0, 1), labels.flatten())


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("resumed")
    module, graph = gpt2(folder)
    state, batches = weights_of(module), [tuple(torch.randint(11, (2, 4, 8))) for _ in range(3)]
    layouts = [{"tp": 2, "zero": 3, "micro_batch": 2}, {"pp": 2, "zero": 1, "micro_batch": 2}]
    paths = [saved(estimate(graph, "1x4xH100", **JOB, **x), folder / f"{i}.json") for i, x in enumerate(layouts)]
    found = launch(4, user_ranks.train_save_and_resume, paths, state, batches, folder)
    optimizer, losses = user_ranks.adam(module), []
    for batch in batches:
        (loss := loss_of(module, *batch)).backward()
        assert nn.utils.clip_grad_norm_(module.parameters(), 0.5) > 0.5
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return found, losses, module, state, batches, folder


def test_training_goes_on_from_a_checkpoint_under_another_plan(resumed):
    found, losses, *_ = resumed
    for rank in found:
        assert rank["losses"] == pytest.approx(losses, rel=1e-5)


def test_a_checkpoint_loads_into_the_plain_module(resumed):
    _, _, module, *_, folder = resumed
    loaded = {name: torch.zeros_like(weight) for name, weight in module.state_dict().items()}
    dcp.load(loaded, checkpoint_id=folder / "second")
    torch.testing.assert_close(loaded, dict(module.state_dict()), atol=1e-5, rtol=0)


def test_load_state_dict_takes_our_own_and_a_plain_modules(resumed):
    found, losses, module, _, batches, _ = resumed
    assert found[0]["last loss"] == pytest.approx(loss_of(module, *batches[0]).item(), rel=1e-5)
    assert found[0]["first loss"] == pytest.approx(losses[0], rel=1e-5)


def test_the_dtensors_are_the_weights_and_each_rank_holds_only_its_pieces(resumed):
    found, _, module, state, *_ = resumed
    for name, whole in found[0]["whole"].items():
        if name == "transformer.wte.weight":
            whole = whole[whole.any(1)]  # its padding
        assert torch.equal(whole, state[name]), name
    assert found[0]["held"] < 0.3 * sum(weight.nbytes for weight in module.parameters())


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Conv1d(2, 4, 3), nn.LayerNorm(16), nn.Linear(8, 4)

    def forward(self, x):
        gate, value = self.norm(self.first(x).flatten(1)).chunk(2, dim=1)
        return self.last(gate.sigmoid() * value.cumprod(1))  # cumprod has no rule


class Tables(nn.Module):
    def __init__(self):
        super().__init__()
        self.large, self.small = nn.Embedding(9, 4), nn.Embedding(3, 4)

    def forward(self, ids):
        return self.large(ids[:, 0]) * self.small(ids[:, 1])


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    module, graph = gpt2(folder, dropout=0.3)
    paths = [
        saved(estimate(graph, "1x2xH100", **JOB, tp=2, micro_batch=4, recompute=mode), folder / f"{mode}.json")
        for mode in ("none", "full")
    ]
    gated, x, y, ids = Gated(), torch.randn(4, 2, 6), torch.randn(4, 4), torch.randint(11, (4, 8))
    with pytest.warns(UserWarning, match="cumprod"):
        searched = plan(load_model(gated, example_inputs=(x,), loss="mse"), "1x2xH100", tp=2, precision="fp32")
    tables, columns = Tables(), torch.tensor([[8, 2], [5, 0], [0, 1], [3, 2]])
    of_tables = estimate(load_model(tables, example_inputs=(columns,)), "1x2xH100", precision="fp32")
    found = launch(
        2,
        user_ranks.several,
        (user_ranks.with_dropout, paths, weights_of(module), ([ids], ids)),
        (user_ranks.imported, saved(searched, folder / "gated.json"), weights_of(gated), ([x], y)),
        (user_ranks.misuse, paths[0], weights_of(module)),
        (user_ranks.imported, saved(of_tables, folder / "tables.json"), weights_of(tables), ([columns], y)),
    )
    ranks = [dict(zip(("dropout", "imported", "misuse", "tables"), rank)) for rank in found]
    return ranks, (gated, x, y), functional.mse_loss(tables(columns), y).item()


def test_dropout_is_new_at_each_step_but_the_same_on_copies_and_when_recomputed(two_ranks):
    (plain, recomputed), (other_rank, _) = (rank["dropout"] for rank in two_ranks[0])
    assert abs(plain[0][0] - plain[0][1]) > 1e-3
    torch.testing.assert_close(recomputed, plain)
    torch.testing.assert_close(other_rank, plain, atol=0, rtol=0)


def test_a_searched_plan_of_an_imported_module(two_ranks):
    (losses, gradients), (module, x, y) = two_ranks[0][0]["imported"], copy.deepcopy(two_ranks[1])
    (loss := functional.mse_loss(module(x), y)).backward()
    assert losses == pytest.approx([loss.item()] * 2, rel=1e-5)
    torch.testing.assert_close(gradients, {name: 2 * w.grad for name, w in list(module.named_parameters())[1:]})


def test_each_column_of_ids_may_fill_its_own_table(two_ranks):
    losses, _ = two_ranks[0][0]["tables"]
    assert losses[0] == pytest.approx(two_ranks[2], rel=1e-5)


def test_bad_batches_and_ranks_that_disagree_are_refused_on_every_rank(two_ranks):
    expected = [
        "a list with one tensor for each of: input_ids",
        "needs labels",
        "global batch has (4, 8)",
        "must hold integers",
        "holds the id -100",
        "the seed differs between the ranks",
        "wte.weight differs between the ranks",
    ]
    for rank in two_ranks[0]:
        for message, part in zip(rank["misuse"], expected, strict=True):
            assert part in message


def linear_plan(**options):
    b = GraphBuilder()
    return estimate(b.build(b.linear(b.input("x", ("batch", 4)), 6, "fc")), "1x2xH100", global_batch=2, **options)


@pytest.mark.parametrize(
    ("layers", "options", "world_size", "message"),
    [
        ({"fc": (4, 6)}, {}, None, "Start it with torchrun"),
        ({"fc": (4, 6)}, {}, "3", "for 2 devices, but the world size is 3"),
        ({"fc2": (4, 6)}, {}, "2", "no weight fc.weight.*fc2.weight"),
        ({"fc": (4, 5)}, {}, "2", r"shape \(5, 4\), but the plan is for \(6, 4\)"),
        ({"fc": (4, 6)}, {"precision": "fp16"}, "2", "scales no loss|fp16"),
    ],
)
def test_what_cannot_run_is_refused_before_any_rank_waits(layers, options, world_size, message, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", world_size) if world_size else monkeypatch.delenv("WORLD_SIZE", raising=False)
    with pytest.raises(ValueError, match=message):
        parallelize(nn.ModuleDict({name: nn.Linear(*x) for name, x in layers.items()}), linear_plan(**options))


def test_passes_without_effect_are_named_and_the_torch_profile_has_none():
    assert check_supported(linear_plan()) == []
    assert "fuse_bias, in_place" in check_supported(linear_plan(passes={"in_place": True, "fuse_bias": True}))[0]


def test_an_op_with_only_a_numpy_kernel_is_refused():
    register_op("doubled", "b h -> b h", lambda x: 2 * x, lambda dy, x: 2 * dy)
    try:
        b = GraphBuilder()
        graph = b.build(b.doubled(b.linear(b.input("x", ("batch", 4)), 6, "fc")))
        with pytest.raises(ValueError, match="doubled has no torch kernel"):
            check_supported(estimate(graph, "1x1xH100"))
    finally:
        del OPS["doubled"], RULES["doubled"]
