"""`apply_plan` on gloo ranks, against one plain process."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from planner import estimate
from planner.ops.analysis import can_cut_context
from planner.runtime.launch import launch
from planner.trainers.native_limits import obstacle_to
from tests.planner.models.test_families import TINY
from tests.planner.native import ranks
from tests.planner.native.models import graph_of, new_module

DECODERS = ("llama", "qwen3", "gpt2", "mixtral")
SP = {"tp": 2, "sequence_parallel": True}

# ranks, and the layout
ANY_MODEL = [
    (2, {"zero": 0}),
    (2, {"zero": 1}),
    (2, {"zero": 2, "recompute": "selective"}),
    (2, {"zero": 3, "recompute": "full", "recompute_layers": 1}),
    (4, {"zero": 3, "zero_group": 2}),
    (2, {"tp": 2}),
    (2, {"pp": 2, "schedule": "gpipe", "split": (1, 3)}),
    (2, {"pp": 2, "schedule": "1f1b", "split": (3, 1), "recompute": "full"}),
    (4, {"pp": 2, "schedule": "interleaved", "split": (1, 1, 1, 1), "zero": 2}),
    (4, {"pp": 2, "schedule": "zero-bubble", "split": (3, 1), "zero": 1}),
    (8, {"tp": 2, "pp": 2, "zero": 3}),
]
DECODERS_ONLY = [
    (2, SP | {"loss_kernel": "chunked"}),
    (2, {"tp": 2, "loss_kernel": "fused", "recompute": "full"}),
    (2, {"pp": 2, "schedule": "interleaved", "split": (0, 2, 2, 0), "loss_kernel": "chunked"}),
    (2, {"cp": 2, "context_style": "ring"}),
    (2, {"cp": 2, "context_style": "all-to-all"}),
    (4, {"cp": 2, "context_style": "all-gather", "zero": 3}),
    (4, SP | {"pp": 2, "schedule": "zero-bubble"}),
]
OTHERS = [
    ("mixtral", 2, {"micro_batch": 4, "balanced": True}),
    ("mixtral", 2, {"ep": 2, "balanced": True}),
    ("mixtral", 4, SP | {"pp": 2, "balanced": True, "recompute": "full"}),
    ("mixtral", 4, {"ep": 2, "zero": 3}),
    ("mixtral", 4, {"tp": 2, "ep": 2, "zero": 1}),
    ("mixtral", 4, SP | {"ep": 4, "etp": 1, "zero": 2}),
    ("llama", 4, SP | {"cp": 2, "zero": 1}),
    *((name, 2, {"lora_rank": 4, "zero": 3, "recompute": "full"}) for name in ("llama", "qwen3", "gpt2")),
    *((name, 8, SP | {"lora_rank": 4, "pp": 2, "zero": 1, "loss_kernel": "chunked"}) for name in ("qwen3", "gpt2")),
    ("llama", 2, {"zero": 3, "offload": ("optimizer", "parameters")}),
    ("qwen3", 4, SP | {"pp": 2, "recompute": "full", "offload": ("optimizer", "parameters", "activations")}),
    ("own", 4, {"tp": 2, "zero": 3}),
    ("own", 4, SP | {"pp": 2}),
    *(("bert", 2, layout) for layout in ({"zero": 3}, {"tp": 2}, {"pp": 2})),
    *((name, 2, layout) for name in ("t5", "tutorial") for layout in ({"zero": 3}, {"tp": 2})),
    ("tutorial", 2, {"pp": 2}),
    ("own", 2, {"tp": 2, "compile": True, "recompute": "full"}),
    ("mlp", 4, {"tp": 2, "pp": 2}),
    ("llama", 2, {"zero": 3, "compile": True, "recompute": "full", "recompute_layers": 2}),
    ("llama", 2, SP | {"compile": True}),
]
GRID = [
    *((name, *case) for name in (*DECODERS, "vit", "resnet") for case in ANY_MODEL),
    *((name, *case) for name in DECODERS for case in DECODERS_ONLY),
    *OTHERS,
]


@pytest.fixture
def saved(tmp_path):
    def save(name, count, **layout):
        if name == "resnet":  # batch norm takes its statistics over a micro-batch
            layout["micro_batch"] = 8 * layout.get("tp", 1) * layout.get("pp", 1) // count
            layout |= {"global_batch": 16} if layout.get("schedule") == "interleaved" else {}
        path = tmp_path / f"plan{len(list(tmp_path.glob('plan*')))}.json"
        ranks.plan_of(name, count, **layout).save(path)
        return path

    return save


def assert_match(count, cases):
    for errors in launch(count, ranks.worst_errors, cases):
        assert max(errors)[0] < 1e-5, list(zip(errors, cases))


def test_each_kind_of_parallelism_matches_one_process(saved):
    layouts = [
        ("gpt2", SP | {"loss_kernel": "chunked"}),
        ("qwen3", {"pp": 2, "schedule": "interleaved", "split": (0, 2, 1, 1), "recompute": "full"}),
        ("llama", {"cp": 2, "zero": 3, "micro_batch": 4}),
        ("mlp", {"tp": 2, "micro_batch": 4}),
        ("mixtral", {"ep": 2, "zero": 1, "micro_batch": 2, "balanced": True}),
    ]
    assert_match(2, [(name, saved(name, 2, **layout), "balanced" in layout) for name, layout in layouts])


@pytest.mark.slow
@pytest.mark.parametrize(("name", "count", "layout"), GRID, ids=str)
def test_each_model_matches_one_process_in_each_layout(saved, name, count, layout):
    assert_match(count, [(name, saved(name, count, **layout), "balanced" in layout)])


@pytest.mark.slow
@pytest.mark.parametrize("family", TINY)
def test_each_family_matches_in_the_layouts_that_are_not_refused(saved, family):
    name, layouts = f"family:{family}", [{"tp": 2}, SP | {"loss_kernel": "chunked"}, {"pp": 2}]
    if can_cut_context(graph_of(name)):
        layouts.append({"cp": 2})
    taken = [layout for layout in layouts if not obstacle_to(ranks.plan_of(name, 2, **layout))]
    assert {"pp": 2} in taken
    assert_match(2, [(name, saved(name, 2, **layout)) for layout in taken])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "layouts"),
    [
        ("gpt2", [{"tp": 2, "zero": 3}, {"pp": 2, "zero": 1}, {"tp": 2, "pp": 2}]),
        ("resnet", [{"tp": 2, "pp": 2}, {"zero": 3}]),
        ("mixtral", [{"tp": 2, "ep": 2, "zero": 1}, {"zero": 3}, {"ep": 2, "pp": 2}]),
    ],
)
def test_a_checkpoint_loads_in_pieces_resumes_under_other_plans_and_reloads_in_transformers(
    saved, tmp_path, name, layouts
):
    new_module(name).save_pretrained(tmp_path / "start")
    by_rank = launch(4, ranks.resume_under_each, name, [saved(name, 4, **layout) for layout in layouts], tmp_path)
    plain, losses = ranks.plain_training(name, len(layouts))
    assert by_rank == [pytest.approx(losses, abs=1e-5)] * 4
    torch.testing.assert_close(type(plain).from_pretrained(tmp_path / "end").state_dict(), plain.state_dict())


@pytest.mark.slow
def test_a_pretrained_model_loads_in_stages_and_peft_reloads_its_adapters(tmp_path):
    from peft import PeftModel

    name, path = "HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "plan.json"
    estimate(name, "2xH100", pp=2, global_batch=1, seq_len=8, precision="fp32", lora_rank=4).save(path)
    batch = dict(AutoTokenizer.from_pretrained(name)("A plan is advice under uncertainty.", return_tensors="pt"))
    batch["labels"] = batch["input_ids"]
    losses, _ = launch(2, ranks.adapted_from_the_hub, name, path, batch, tmp_path / "adapter")
    plain = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    expected = [plain(**batch).loss.item(), PeftModel.from_pretrained(plain, tmp_path / "adapter")(**batch).loss.item()]
    assert losses == pytest.approx(expected, rel=1e-5) and losses[1] < losses[0]


@pytest.mark.slow
def test_a_module_on_the_meta_device_is_initialised_its_own_way_under_any_plan(saved, tmp_path):
    launch(
        2, ranks.drawn_weights, "gpt2", [saved("gpt2", 2, **x) for x in ({"zero": 3}, {"pp": 2}, {"tp": 2})], tmp_path
    )
    first, *others = (load_file(tmp_path / str(number) / "model.safetensors") for number in range(3))
    torch.testing.assert_close(others, [first, first], rtol=0, atol=0)
    for key, weight in new_module("gpt2").state_dict().items():
        if key in first and not key.endswith("bias"):
            assert first[key].std() == pytest.approx(float(weight.std()), rel=0.15), key


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("llama", {"zero": 1, "recompute": "full"}),
        ("gpt2", SP),
        ("mixtral", {"ep": 2}),
        ("qwen3", {"cp": 2, "zero": 3}),
    ],
)
def test_without_a_pipeline_the_module_trains_and_generates_by_its_own_calls(saved, name, layout):
    assert launch(2, ranks.direct_calls, name, saved(name, 2, **layout)) == [None, None]


@pytest.mark.slow
def test_gradients_add_up_over_batches_even_if_a_replica_has_no_rows(saved):
    assert launch(4, ranks.accumulated, "qwen3", saved("qwen3", 4, pp=2, zero=1)) == [None] * 4


@pytest.mark.slow
def test_tensor_parallel_ranks_drop_the_same_activations(saved):
    torch.testing.assert_close(*launch(2, ranks.with_dropout, "gpt2", saved("gpt2", 2, tp=2)))


@pytest.mark.slow
@pytest.mark.parametrize("schedule", ["interleaved", "zero-bubble"])
def test_a_pipeline_trains_when_its_first_chunk_is_frozen(saved, schedule):
    split = (1, 1, 1, 1) if schedule == "interleaved" else (3, 1)
    frozen = ("model.embed_tokens", *(f"model.layers.{index}." for index in range(split[0])))
    path = saved("llama", 2, pp=2, schedule=schedule, split=split)
    (first_error, first_waited), (last_error, last_waited) = launch(2, ranks.partly_frozen, "llama", path, frozen)
    assert max(first_error, last_error) < 1e-5
    assert last_waited and (first_waited or schedule == "zero-bubble")


@pytest.mark.slow
def test_replicas_that_differ_in_one_element_all_take_the_first_ranks_weights(saved):
    expected = new_module("llama").lm_head.weight
    torch.testing.assert_close(launch(2, ranks.with_other_last_row, saved("llama", 2, zero=0)), [expected] * 2)
