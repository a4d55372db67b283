"""Each family against transformers."""

import csv
import warnings
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest

from cluster_specs.inputs.errors import InputWarning
from planner import SGD, Plan, Trainer, estimate, load_model, plan, validate
from planner.models.huggingface.families import FAMILIES
from planner.models.huggingface.presets import presets
from planner.models.huggingface.reading import read_decoder
from planner.ops.analysis import forward_matmul_flops
from planner.program.request import Request
from planner.report.model_summary import model_figures

SHARED = Path(__file__).parents[4] / "shared" / "data" / "models"
BATCH, SEQ, VOCAB = 2, 12, 23

SMALL = {"num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 4, "vocab_size": VOCAB}
LLAMA = SMALL | {"intermediate_size": 24, "num_key_value_heads": 2, "pad_token_id": 1}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
GEMMA = LLAMA | {"head_dim": 6, "sliding_window": 5, "query_pre_attn_scalar": 3}
DEEPSEEK = LLAMA | {
    "num_hidden_layers": 3,
    "num_key_value_heads": 4,
    "first_k_dense_replace": 1,
    "n_routed_experts": 16,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "moe_intermediate_size": 10,
    "q_lora_rank": 12,
    "kv_lora_rank": 10,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 4,
    "v_head_dim": 6,
}
LONG = {"type": "longrope", "short_factor": [1, 1.5, 2], "long_factor": [2, 3, 9]}
PHI = LLAMA | {"partial_rotary_factor": 0.75, "max_position_embeddings": 64, "rope_scaling": LONG}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"type": "yarn", "factor": 8.0, "original_max_position_embeddings": 512}
QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 10}
SHARED_EXPERT = {"shared_expert_intermediate_size": 14}
DELTA = LLAMA | {"num_hidden_layers": 3, "full_attention_interval": 2, "head_dim": 8}
DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 6, "linear_value_head_dim": 5}
MAMBA = LLAMA | {"head_dim": 6, "mamba_num_heads": 4, "mamba_head_dim": 6, "n_groups": 2, "ssm_state_size": 5}
MAMBA |= {"moe_intermediate_size": 10, "moe_shared_expert_intermediate_size": 14, "chunk_size": 8}
LLAMA4 = LLAMA | {"num_hidden_layers": 4, "head_dim": 6, "num_local_experts": 4, "intermediate_size_mlp": 20}

# model_type, or model_type/variant -> config
TINY = {
    "llama": LLAMA | {"attention_bias": True, "mlp_bias": True, "head_dim": 6, "tie_word_embeddings": True},
    "llama/llama3": LLAMA | {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 128}},
    "llama/dynamic": LLAMA | {"max_position_embeddings": 8, "rope_scaling": {"type": "dynamic", "factor": 2.0}},
    "mistral": LLAMA | {"sliding_window": 4, "rope_parameters": {"rope_type": "default", "rope_theta": 50.0}},
    "qwen2": LLAMA | {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1},
    "qwen3": LLAMA | {"head_dim": 16, "rope_scaling": YARN, "max_position_embeddings": 4096},
    "gemma2": GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": GEMMA | {"sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "phi3": PHI | {"num_key_value_heads": 4, "original_max_position_embeddings": 16, "sliding_window": 7},
    "phi3/long": PHI | {"original_max_position_embeddings": 8},
    "olmo2": LLAMA,
    "mixtral": LLAMA | EXPERTS,
    "qwen3_moe": LLAMA | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 10},
    "deepseek_v3": DEEPSEEK | {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}},
    "deepseek_v3/full-rank": DEEPSEEK | {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True},
    "deepseek_v2": DEEPSEEK | {"topk_method": "group_limited_greedy", "routed_scaling_factor": 2.0},
    "deepseek_v2/lite": DEEPSEEK | {"q_lora_rank": None, "rope_scaling": YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}},
    "deepseek_v32": DEEPSEEK | {"index_n_heads": 16, "index_head_dim": 6, "index_topk": 5},
    "glm_moe_dsa": DEEPSEEK | {"index_n_heads": 16, "index_head_dim": 6, "index_topk": 5},
    "glm4_moe": LLAMA
    | {
        "head_dim": 12,
        "attention_bias": True,
        "use_qk_norm": True,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 10,
    },
    "qwen2_moe": LLAMA | QWEN_EXPERTS | SHARED_EXPERT | {"num_hidden_layers": 3, "decoder_sparse_step": 2},
    "qwen3_next": DELTA | QWEN_EXPERTS | SHARED_EXPERT | {"mlp_only_layers": [2]},
    "qwen3_5_text": DELTA,
    "qwen3_5_moe_text": DELTA | QWEN_EXPERTS | SHARED_EXPERT,
    "olmoe": LLAMA | {"num_experts": 4, "num_experts_per_tok": 2},
    "llama4_text": LLAMA4
    | {"interleave_moe_layer_step": 2, "no_rope_layer_interval": 3, "attention_chunk_size": 5, "floor_scale": 3},
    "granite": LLAMA
    | {"embedding_multiplier": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.5, "logits_scaling": 4.0},
    "smollm3": LLAMA | {"num_hidden_layers": 3, "no_rope_layer_interval": 2},
    "nemotron": LLAMA | {"mlp_bias": True},
    "nemotron_h": MAMBA | {"hybrid_override_pattern": "M-M*E"},
    "nemotron_h/latent": MAMBA
    | {"layers_block_type": ["moe", "mamba", "attention"], "moe_latent_size": 12, "use_bias": True},
    "gpt_oss": LLAMA | EXPERTS | {"head_dim": 8, "sliding_window": 4, "swiglu_limit": 1.0},
    "gpt2": SMALL | {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": SMALL | {"intermediate_size": 24, "rotary_pct": 0.5, "rotary_emb_base": 100},
    "gpt_neox/serial": SMALL | {"intermediate_size": 24, "use_parallel_residual": False, "attention_bias": False},
    "opt": SMALL | {"ffn_dim": 24, "max_position_embeddings": 16},
    "bloom": SMALL | {"hidden_size": 36, "num_attention_heads": 6},
    "falcon": SMALL,
    "falcon/grouped": SMALL | {"new_decoder_architecture": True, "num_kv_heads": 2, "bias": True},
    "falcon/serial": SMALL | {"multi_query": False, "parallel_attn": False},
}


def tiny(case):
    return {"model_type": case.partition("/")[0], **TINY[case]}


def reference(config):
    """In float64, with weights large enough for every part of the model to show in the logits."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    theirs = transformers.AutoConfig.for_model(**deepcopy(config))
    model = transformers.AutoModelForCausalLM.from_config(
        theirs, attn_implementation="eager", experts_implementation="eager"
    )
    torch.manual_seed(0)
    for tensor in model.state_dict().values():
        tensor += 0.3 * torch.randn_like(tensor)
    return model.double().eval()


def in_float64():
    """Transformers casts norms, softmaxes and scans to float32, whose rounding a small head's norm magnifies."""
    torch = pytest.importorskip("torch")

    def widened(argument):
        return torch.float64 if argument is torch.float32 else argument

    class InFloat64(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            function = torch.Tensor.double if function is torch.Tensor.float else function
            return function(*map(widened, args), **{key: widened(value) for key, value in (kwargs or {}).items()})

    return InFloat64()


def test_every_family_has_a_tiny_case():
    assert {name for name in FAMILIES if "_vl_" not in name} <= set(TINY)  # those are tested with their towers


@pytest.mark.parametrize("case", TINY)
def test_a_sharded_model_has_the_logits_and_gradients_of_transformers(case):
    torch = pytest.importorskip("torch")
    model, graph = reference(tiny(case)), load_model(tiny(case))
    state = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    ours = {name: t.shape(graph.sizes) for t in graph.parameters for name in graph.names_of(t)}
    assert ours | {alias: ours[name] for alias, name in graph.aliases.items()} == {k: v.shape for k, v in state.items()}
    assert graph.parameter_count() == model.num_parameters()

    ids, labels = np.random.default_rng(0).integers(0, VOCAB, (2, BATCH, SEQ))
    with in_float64():
        logits = model(torch.from_numpy(ids), use_cache=False).logits
    torch.nn.functional.cross_entropy(logits.flatten(0, 1), torch.from_numpy(labels).flatten()).backward()
    experts = {"ep": 2} if any(node.op == "dispatch" for node in graph.nodes) else {}
    plan = estimate(graph, "1x4xH100", global_batch=BATCH, seq_len=SEQ, tp=2, **experts)
    trainer = Trainer(plan, SGD(lr=0.1), state, dropout=False)

    # Transformers holds its rotary frequencies in float32.
    np.testing.assert_allclose(trainer.forward([ids])[0], logits.detach(), atol=5e-5)
    trainer.backward(labels)
    gradients = trainer.gradients()
    for name, parameter in model.named_parameters():
        if parameter.grad is None:
            assert name not in gradients
        else:
            np.testing.assert_allclose(gradients[name], parameter.grad, atol=2e-5, err_msg=name)


@pytest.mark.parametrize("model_type", FAMILIES)
def test_omitted_keys_have_the_defaults_of_transformers(model_type):
    needed = {"deepseek_v2": {"num_experts_per_tok": 6}, "glm4_moe": {"head_dim": 128}}.get(model_type, {})
    spelt_out = pytest.importorskip("transformers").AutoConfig.for_model(model_type, **needed).to_dict()
    assert read_decoder({"model_type": model_type, **needed}, "omitted") == read_decoder(spelt_out, "spelt out")


@pytest.mark.parametrize("case", ["gpt_oss", "bloom", "gemma3_text", "deepseek_v3"])
@pytest.mark.parametrize("style", ["ring", "all-gather"])
def test_attention_that_depends_on_positions_survives_a_cut_context(case, style):
    assert validate(estimate(tiny(case), "1x2xH100", global_batch=2, seq_len=SEQ, cp=2, context_style=style)).passed


@pytest.mark.parametrize(
    ("case", "style"), [("llama4_text", "ring"), ("deepseek_v32", "all-gather"), ("deepseek_v32", "all-to-all")]
)
def test_chunked_and_sparse_attention_survive_a_cut_context(case, style):
    assert validate(estimate(tiny(case), "1x2xH100", global_batch=2, seq_len=SEQ, cp=2, context_style=style)).passed


@pytest.mark.parametrize("layout", [{"ep": 4}, {"tp": 2, "ep": 4, "etp": 1, "sequence_parallel": True, "zero": 3}])
def test_expert_parallelism_cuts_the_experts(layout):
    plan = estimate(tiny("mixtral"), "1x4xH100", global_batch=4, seq_len=SEQ, **layout)
    assert plan.parameter_shapes()["model.layers.0.mlp.experts.gate_up_proj"] == (1, 48, 32)
    assert validate(plan).passed


def published():
    rows = csv.DictReader((SHARED / "models.csv").read_text().splitlines()) if SHARED.exists() else []
    return [pytest.param(row, id=row["name"]) for row in rows if row["model_type"] in (*FAMILIES, "gemma3")]


@pytest.mark.filterwarnings("ignore::cluster_specs.inputs.errors.InputWarning")
@pytest.mark.parametrize("row", published())
def test_published_configs_and_their_presets_have_the_true_counts(row):
    for graph in (load_model(SHARED / "configs" / f"{row['name']}.json"), load_model(row["name"])):
        assert graph.parameter_count() == int(row["text_parameters"])
        flops = forward_matmul_flops(graph, {**graph.sizes, "batch": 1, "seq": 512})
        assert flops == pytest.approx(int(row["forward_flops_b1_s512"]), rel=1e-4)


@pytest.mark.parametrize("case", TINY)
def test_tensor_parallelism_cuts_the_heads(case):
    plan = estimate(tiny(case), "1x2xH100", global_batch=BATCH, seq_len=SEQ, tp=2)
    heads = {row.input_shapes[0][2] for row in plan.ops() if row.op == "attention"}
    assert heads == {TINY[case]["num_attention_heads"] // 2}


@pytest.mark.parametrize("case", ["qwen3_next", "qwen3_5_text", "nemotron_h"])
def test_tensor_parallelism_cuts_the_heads_of_a_scan(case):
    plan = estimate(tiny(case), "1x2xH100", global_batch=BATCH, seq_len=SEQ, tp=2)
    assert {row.output_shapes[0][2] for row in plan.ops() if row.op in ("gated_delta_rule", "state_space_scan")} == {2}


HYBRID = tiny("nemotron_h") | {"hybrid_override_pattern": "MEM*EM-ME"}


def test_a_hybrid_has_one_block_for_each_kind_of_layer_and_runs_them_in_order():
    graph = load_model(HYBRID)
    assert [len(labels) for block, labels in graph.blocks if block.role == "layer"] == [4, 3, 1, 1]
    assert [layer.name for layer in graph.layers[1:-2]] == [f"model.layers.{at}" for at in range(9)]


def test_a_hybrid_is_shown_by_its_layers_and_said_to_be_unmeasured():
    blocks = model_figures(load_model(HYBRID), Request(), with_tensors=False)["blocks"]
    shown = ["model.layers.0, 2, 5, 7", "model.layers.1, 4, 8", "model.layers.3", "model.layers.6"]
    assert [block["layers"] for block in blocks[1:-2]] == shown
    assert any("Mamba" in caveat for caveat in estimate(HYBRID, "1x1xH100", seq_len=SEQ).estimate.caveats)


@pytest.mark.parametrize("layout", [{"pp": 4, "recompute": "full"}, {"pp": 2, "virtual_stages": 2, "tp": 2}])
def test_a_pipeline_of_a_hybrid_validates_after_it_is_saved(layout, tmp_path):
    made = estimate(HYBRID, "1x4xH100", global_batch=4, seq_len=SEQ, **layout)
    made.save(tmp_path / "plan.json")
    reopened = Plan.load(tmp_path / "plan.json")
    assert reopened.estimate.step_time_s == made.estimate.step_time_s
    assert validate(reopened, steps=1).passed


@pytest.mark.parametrize("name", ["qwen3.5-9b", "nemotron-h-8b"])
def test_the_miniature_of_a_hybrid_shrinks_the_parts_of_its_fused_projection(name):
    with warnings.catch_warnings(action="ignore", category=InputWarning):
        result = validate(estimate(name, "1x2xH100", global_batch=2, tp=2), steps=1)
    assert result.passed and result.parameters < 50_000


def test_the_search_prices_a_hybrids_stages_in_their_order():
    """All the heavy layers come last, but their block comes first."""
    lopsided = HYBRID | {"hybrid_override_pattern": "-*******-------", "hidden_size": 1024, "intermediate_size": 32768}
    job = {"global_batch": 32, "seq_len": 2048, "pp": 2, "tolerance": 0, "schedule": "1f1b"}
    assert plan(lopsided, "1x2xH100", **job).chunks[0].stop == 12


@pytest.mark.slow
@pytest.mark.parametrize("name", presets())
def test_a_preset_has_the_parameter_count_of_transformers(name):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(**deepcopy(presets()[name]))
    has_tower = config.model_type not in FAMILIES
    kind = transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        count = kind.from_config(config).num_parameters()
    images = {"image_tokens": 256 if config.model_type == "gemma3" else 144} if has_tower else {}
    assert estimate(name, "1x1xH100", global_batch=1, **images).graph.parameter_count() == count
