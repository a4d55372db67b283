"""Models that transformers has the code for."""

import csv
from pathlib import Path

import pytest
import torch
import transformers

from cluster_specs.inputs.errors import InputError, InputWarning
from planner import Plan, estimate, load_model, plan, validate
from planner.program.request import Request
from planner.report.model_summary import model_figures
from tests.planner.models.pytorch.oracle import assert_trains_alike, floats, ids, jittered

SHARED = Path(__file__).parents[5] / "shared/data/models"
SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 24, "vocab_size": 20}
DECODER = SMALL | {"num_key_value_heads": 2, "pad_token_id": None, "bos_token_id": 1, "eos_token_id": 1}
slow = pytest.mark.slow


def built(architecture, attention="sdpa", **settings):
    model = getattr(transformers, architecture)
    return jittered(model._from_config(model.config_class(**settings), attn_implementation=attention)).eval()


@pytest.mark.parametrize(
    ("architecture", "settings", "inputs"),
    [
        ("BertForMaskedLM", SMALL, lambda: {"input_ids": ids(20, 4, 24)}),
        (
            "T5ForConditionalGeneration",
            {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 2, "num_heads": 4, "vocab_size": 20},
            lambda: {"input_ids": ids(20, 4, 72), "decoder_input_ids": ids(20, 4, 72)},
        ),
        pytest.param(
            "ViTForImageClassification",
            SMALL | {"image_size": 8, "patch_size": 4},
            lambda: {"pixel_values": floats(4, 3, 8, 8)},
            marks=slow,
        ),
    ],
)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_folder_trains_as_in_transformers(architecture, settings, inputs, tmp_path):
    module, batch = built(architecture, **settings), inputs()
    module.save_pretrained(tmp_path)
    length = batch["input_ids"].shape[1] if "input_ids" in batch else None
    estimate(tmp_path, "1x8xH100", global_batch=4, seq_len=length, tp=2, pp=2).save(tmp_path / "plan.json")
    result = Plan.load(tmp_path / "plan.json")
    assert result.graph.parameter_count() == module.num_parameters()
    assert validate(result).passed
    assert_trains_alike(result, module, batch, tolerance=1e-5)


@pytest.mark.parametrize(
    ("architecture", "attention", "settings", "traits"),
    [
        ("LlamaForCausalLM", "sdpa", DECODER, {}),
        (
            "Gemma2ForCausalLM",
            "eager",
            DECODER | {"head_dim": 4, "sliding_window": 3},
            {"softcap": 50, "window": {"by_repeat": [3, None]}},
        ),
        pytest.param("CohereForCausalLM", "eager", DECODER, {}, marks=slow),
        pytest.param("GPTNeoXForCausalLM", "sdpa", SMALL | {"hidden_size": 32}, {}, marks=slow),
    ],
)
def test_a_decoder_keeps_no_mask_and_no_rotary_table(architecture, attention, settings, traits):
    module = built(architecture, attention, **settings)
    model = load_model(module, example_inputs=ids(20, 2, 8))
    assert [len(labels) for block, labels in model.blocks if block.role == "layer"] == [2]
    (node,) = (node for node in model.nodes if node.op == "attention")
    assert node.attrs.items() >= ({"causal": True} | traits).items()
    assert node.inputs[1].shape(model.sizes)[2] == settings.get("num_key_value_heads", 4)
    assert not model.constants
    # transformers computes norms, angles and softmax in float32.
    assert_trains_alike(estimate(model, "1x4xH100", global_batch=4, tp=2, cp=2), module, (ids(20, 4, 8),), 1e-5)


def test_a_padding_mask_is_kept_apart_from_the_causal_one():
    module = built("LlamaForCausalLM", **DECODER)
    batch = {
        "input_ids": ids(20, 4, 6),
        "attention_mask": (torch.arange(6) < torch.tensor([[6], [2], [4], [5]])).long(),
    }
    model = load_model(module, example_inputs=batch)
    (node,) = (node for node in model.nodes if node.op == "attention")
    assert (node.attrs["causal"], node.inputs[3].shape(model.sizes)) == (True, (4, 1, 1, 6))
    assert_trains_alike(estimate(model, "1x2xH100"), module, batch, 1e-5)


def test_an_exported_llama_costs_what_its_config_does():
    """The engine torch would run the two in different ways under cp, so another prices them."""
    config = transformers.LlamaConfig(num_hidden_layers=4, num_key_value_heads=8)
    with torch.device("meta"):
        exported = load_model(transformers.LlamaForCausalLM(config), torch.zeros(2, 2048, dtype=torch.long))
    for layout in ({"zero": 3}, {"tp": 4, "pp": 2, "sequence_parallel": True}, {"cp": 2, "recompute": "selective"}):
        found, expected = (
            estimate(model, "1x8xH100", global_batch=32, seq_len=2048, engine="generic", **layout).estimate
            for model in (exported, config.to_dict())
        )
        assert found.step_time_s == pytest.approx(expected.step_time_s, rel=0.03)
        assert found.peak_memory_gib == pytest.approx(expected.peak_memory_gib, rel=0.03)


@slow
@pytest.mark.skipif(not SHARED.exists(), reason="needs the published configs")
@pytest.mark.parametrize("name", ["bert-base", "t5-small", "vit-base"])
def test_a_published_model_has_its_counts_and_a_valid_plan(name):
    with (SHARED / "models.csv").open() as file:
        row = next(row for row in csv.DictReader(file) if row["name"] == name)
    model = load_model(SHARED / "configs" / f"{name}.json")
    figures = model_figures(model, Request(global_batch=1, seq_len=None if name == "vit-base" else 512), False)
    assert figures["parameters"] == int(row["parameters"])
    assert figures["forward_matmul_flops"] == int(row["forward_flops_b1_s512"])
    assert validate(plan(model, "1x8xH100", global_batch=64)).passed


def test_an_image_model_warns_that_it_has_no_use_for_a_length():
    with pytest.warns(InputWarning, match="seq_len is not used"):
        found = estimate({"model_type": "vit", "image_size": 32, **SMALL}, "1x2xH100", seq_len=512)
    assert found.job.seq_len is None


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "bertt"}, "Did you mean 'bert'"),
        ({"model_type": "novel", "auto_map": {"AutoModel": "code.Novel"}}, "Remote code is never run"),
        ({"model_type": "bert", "architectures": ["pipeline"]}, "has no model 'pipeline'"),
        ({"model_type": "bert", "hidden_size": 10, "num_attention_heads": 4}, "cannot build this bert"),
    ],
)
def test_a_bad_config_is_refused(config, message):
    with pytest.raises(InputError, match=message):
        load_model(config)


def test_a_missing_library_is_not_blamed_on_the_config(monkeypatch):
    def build(*_, **__):
        raise ImportError("\nBert requires the timm library. You can install it with pip:\n`pip install timm`")

    monkeypatch.setattr(transformers.BertForMaskedLM, "_from_config", build)
    with pytest.raises(InputError, match=r"requires the timm library\. Install it\.$"):
        load_model({"model_type": "bert"})


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("Qwen2MoeForCausalLM", {"num_experts": 4, "shared_expert_intermediate_size": 8}),
        pytest.param("Glm4MoeForCausalLM", {"n_routed_experts": 4, "n_group": 2, "head_dim": 4}, marks=slow),
    ],
)
def test_routed_experts_can_be_spread_over_devices(architecture, settings):
    module = built(architecture, **DECODER, **settings, num_experts_per_tok=2, moe_intermediate_size=8)
    module.set_experts_implementation("eager")
    with pytest.warns(InputWarning, match="aten.topk"):
        model = load_model(module, example_inputs=ids(20, 2, 6))
    result = estimate(model, "1x4xH100", global_batch=8, ep=2, tp=2)
    assert validate(result).passed
    assert_trains_alike(result, module, (ids(20, 8, 6),), 1e-5)
