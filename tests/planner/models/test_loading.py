"""The kinds of source, bad configs, and weights from a folder."""

import gc
import json
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest

from cluster_specs.inputs.errors import InputError, InputWarning
from planner import SGD, Plan, Trainer, estimate, load_model
from planner.models.huggingface.presets import presets

CONFIGS = Path(__file__).parents[3] / "configs" / "models"
LLAMA, GPT2, MIXTRAL = (
    json.loads((CONFIGS / f"tiny-{name}.json").read_text()) for name in ("llama", "gpt2", "mixtral")
)
NEOX = LLAMA | {"model_type": "gpt_neox", "hidden_size": 128}


def test_every_preset_loads_without_torch():
    script = (
        f"import sys, planner; [planner.load_model(name) for name in {list(presets())}]; "
        "assert not {'torch', 'transformers', 'onnx'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-W", "error", "-c", script], check=True)


def test_a_source_gives_the_same_graph_each_time():
    assert load_model("Llama3_8B") is load_model("llama-3-8b")
    assert load_model("llama-3-8b").parameter_count() == 8_030_261_248
    assert load_model(CONFIGS / "tiny-llama.json") is load_model(str(CONFIGS / "tiny-llama.json"))


@pytest.fixture
def without_hub(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("meta-llama/Llama-3.2-1B-Instruct", 1_235_814_400),
        ("meta-llama/Llama-3.2-3B", 3_212_749_824),
        ("meta-llama/Meta-Llama-3-8B", 8_030_261_248),
        ("meta-llama/Llama-2-7b-chat-hf", 6_738_415_616),
        ("mistralai/Mixtral-8x22B-v0.1", 140_620_634_112),
        ("Qwen/Qwen2.5-1.5B", 1_543_714_304),
        ("Qwen/Qwen2.5-3B", 3_085_938_688),
        ("Qwen/Qwen2.5-14B", 14_770_033_664),
        ("Qwen/Qwen2.5-32B", 32_763_876_352),
        ("Qwen/Qwen2.5-72B-Instruct", 72_706_203_648),
        ("Qwen/Qwen3-0.6B", 596_049_920),
        ("Qwen/Qwen3-1.7B-Base", 1_720_574_976),
        ("Qwen/Qwen3-4B-Instruct-2507", 4_022_468_096),
        ("Qwen/Qwen3-14B", 14_768_307_200),
        ("Qwen/Qwen3-32B", 32_762_123_264),
        ("Qwen/Qwen3-235B-A22B", 235_093_634_560),
        ("qwen3-235b", 235_093_634_560),
        ("moonshotai/Kimi-K2-Instruct", 1_026_408_209_408),
        ("deepseek-ai/DeepSeek-V2-Lite", 15_706_484_224),
        ("deepseek-ai/DeepSeek-V2", 235_741_434_880),
        ("Qwen/Qwen1.5-MoE-A2.7B", 14_315_784_192),
        ("Qwen/Qwen2-57B-A14B-Instruct", 57_408_658_944),
        ("nvidia/Nemotron-H-8B-Base-8K", 8_100_852_736),
        ("ibm-granite/granite-3.3-8b-instruct", 8_170_864_640),
        ("HuggingFaceTB/SmolLM3-3B", 3_075_098_624),
        ("allenai/OLMoE-1B-7B-0924", 6_919_161_856),
        ("google/gemma-2-2b-it", 2_614_341_888),
        ("google/gemma-2-27b", 27_227_128_320),
    ],
)
def test_a_publishers_model_needs_no_hub(name, parameters, without_hub):
    assert load_model(name).parameter_count() == parameters


def test_the_experimental_release_of_deepseek_is_its_preset(without_hub):
    assert load_model("deepseek-ai/DeepSeek-V3.2-Exp").origin == load_model("deepseek-v3.2").origin


def test_the_preset_of_gemma_3_has_its_tower():
    found = estimate("gemma-3-27b", "8xH100", engine="transformers", image_tokens=256)
    assert found.graph.parameter_count() == 27_432_406_640


def test_another_owners_copy_stands_in_with_a_warning_and_another_version_does_not(without_hub):
    with pytest.warns(InputWarning, match="the preset llama-3.1-8b is planned in its place"):
        assert load_model("someone/Meta-Llama-3.1-8B-Instruct").parameter_count() == 8_030_261_248
    with pytest.raises(InputError, match="pip install huggingface_hub"):
        load_model("mistralai/Mistral-7B-v0.3")


def test_quoted_numbers_and_letter_case_are_forgiven():
    edited = LLAMA | {"model_type": " Llama", "num_key_value_heads": "4", "hidden_size": 64.0}
    assert load_model(edited).origin["decoder"] == load_model(LLAMA).origin["decoder"]


def test_an_edited_file_is_read_again(tmp_path):
    counts = []
    for layers in (1, 2):
        (tmp_path / "config.json").write_text(json.dumps(LLAMA | {"num_hidden_layers": layers}))
        counts.append(load_model(tmp_path).parameter_count())
    assert counts[0] < counts[1]


def test_a_nested_text_model_is_planned_with_a_warning():
    with pytest.warns(InputWarning, match="only the text model"):
        graph = load_model({"model_type": "qwen2_audio", "text_config": LLAMA, "audio_config": {}})
    assert graph.parameter_count() == load_model(LLAMA).parameter_count()


@pytest.mark.filterwarnings("ignore:.*only the text model")
def test_the_config_of_the_whole_model_can_tie_its_embeddings():
    text = LLAMA | {"tie_word_embeddings": False}
    graph = load_model({"model_type": "qwen2_audio", "text_config": text, "tie_word_embeddings": True})
    assert graph.parameter_count() == load_model(LLAMA | {"tie_word_embeddings": True}).parameter_count()


def test_a_scan_without_an_op_is_refused_before_it_is_unrolled():
    pytest.importorskip("transformers")
    with pytest.raises(InputError, match="loops over the tokens one by one"):
        load_model({"model_type": "rwkv"})


def test_what_is_left_out_is_said():
    with pytest.warns(InputWarning, match="unless --quantization names a format"):
        load_model(LLAMA | {"quantization_config": {"quant_method": "fp8"}})


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("lama-3-8b", "Did you mean 'llama-3-8b'"),
        (str(CONFIGS / "tiny-lama.json"), "Did you mean 'tiny-llama.json'"),
        (str(CONFIGS), "config.json: no such file"),
        (str(CONFIGS.parents[1] / "pyproject.toml"), "not valid JSON"),
        (3, "not int"),
        ({"hidden_size": 8}, "model_type is missing"),
        (LLAMA | {"hidden_size": 60}, "does not divide into 8"),
        (LLAMA | {"hidden_size": "wide"}, "hidden_size: 'wide'"),
        (LLAMA | {"num_hidden_layers": 10**9}, "num_hidden_layers: should be less than or equal to 2048"),
        (LLAMA | {"num_hidden_layers": None}, "num_hidden_layers"),
        (LLAMA | {"num_key_value_heads": 3}, "cannot share 3"),
        (LLAMA | {"head_dim": 7}, "pairs of features"),
        (LLAMA | {"hidden_act": "sillu"}, "Did you mean 'silu'"),
        (LLAMA | {"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        (LLAMA | {"rope_scaling": {"type": "mrope"}}, "rope_scaling: type: 'mrope' is not known"),
        (LLAMA | {"rope_scaling": {"type": "linear"}}, "factor is missing"),
        (LLAMA | {"rope_scaling": {"type": "longrope"}}, "must each have 4 entries"),
        (LLAMA | {"model_type": "qwen2", "layer_types": ["full_attention"]}, "1 entries for 4 layers"),
        ({"model_type": "llama", "num_hiden_layers": 2}, "Did you mean 'num_hidden_layers'"),
        (GPT2 | {"n_embd": 0}, "n_embd: 0"),
        (GPT2 | {"add_cross_attention": True}, "add_cross_attention: only false"),
        (MIXTRAL | {"num_experts_per_tok": 9}, "cannot visit 9 of 8"),
        (MIXTRAL | {"router_jitter_noise": 0.1}, "router_jitter_noise: only 0"),
    ],
)
def test_a_bad_source_gets_a_clear_error(source, message):
    with pytest.raises(InputError, match=message):
        load_model(source)


@pytest.mark.parametrize("name", ["model.safetensors", "model.pt", "Model.GGUF"])
def test_a_file_of_weights_is_not_read_as_a_config(name, tmp_path):
    (tmp_path / name).write_bytes(bytes(range(256)))
    with pytest.raises(InputError, match="a file of weights does not say what the model computes"):
        load_model(tmp_path / name)


def test_options_that_a_source_does_not_take_are_refused():
    with pytest.raises(InputError, match="takes no example_inputs"):
        load_model("gpt2", example_inputs=(1,))


def save(config, folder, dtype="float32", **options):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config))
    model.to(getattr(torch, dtype)).save_pretrained(folder, **options)
    return {name: tensor.float().numpy() for name, tensor in model.state_dict().items()}


@pytest.mark.parametrize(
    ("config", "dtype"),
    [(GPT2, "float16"), (NEOX, "float32"), (MIXTRAL, "bfloat16"), (MIXTRAL | {"model_type": "qwen3_moe"}, "float32")],
)
def test_a_plan_file_finds_the_weights_of_a_folder(config, dtype, tmp_path):
    state = save(config, tmp_path / "model", dtype, max_shard_size="500KB")
    estimate(tmp_path / "model", "1x1xH100", global_batch=1, seq_len=4).save(tmp_path / "plan.json")
    weights = Trainer(Plan.load(tmp_path / "plan.json"), SGD(lr=0.1)).weights()
    assert set(weights) == set(state)
    assert all(np.array_equal(weights[name], state[name]) for name in state)


def test_damaged_weights_are_reported_when_they_are_needed(tmp_path):
    save(LLAMA, tmp_path)
    estimate(tmp_path, "1x1xH100", global_batch=1, seq_len=4).save(tmp_path / "plan.json")
    file = tmp_path / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(InputError, match="changed since the plan was made"):
        Trainer(Plan.load(tmp_path / "plan.json"), SGD(lr=0.1))
    with pytest.raises(InputError, match="truncated"):
        Trainer(estimate(tmp_path, "1x1xH100", global_batch=1, seq_len=4), SGD(lr=0.1))


def test_an_index_cannot_point_outside_its_folder(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../other.safetensors"}}')
    with pytest.raises(InputError, match="in the same folder"):
        load_model(tmp_path)


@pytest.fixture(scope="module")
def real_gpt2():
    hub = pytest.importorskip("huggingface_hub")
    try:
        files = [hub.hf_hub_download("openai-community/gpt2", name) for name in ("config.json", "model.safetensors")]
    except Exception as error:
        pytest.skip(f"the hub cannot be reached: {error}")
    return Path(files[0]).parent


def test_a_hub_id_gives_the_model_without_its_weights(real_gpt2):
    graph = load_model("distilbert/distilgpt2")
    assert (graph.parameter_count(), graph.weights) == (81_912_576, None)


@pytest.mark.slow
def test_real_gpt2_on_a_two_by_two_mesh_has_the_loss_of_transformers(real_gpt2):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    tokens = np.array([[464, 3139, 286, 4881, 318, 6342, 13], [7454, 2402, 257, 640, 612, 373, 257]])
    with torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_pretrained(real_gpt2)
        expected = model(torch.from_numpy(tokens), labels=torch.from_numpy(tokens)).loss.item()
    del model
    plan = estimate(real_gpt2, "1x4xH100", global_batch=2, seq_len=6, dp=2, tp=2, optimizer="sgd")
    trainer = Trainer(plan, SGD(lr=0.0), dropout=False)
    trainer.forward([tokens[:, :-1]])
    assert trainer.backward(tokens[:, 1:]) == pytest.approx(expected, rel=1e-5)


def test_a_model_that_is_dropped_is_freed(tmp_path):
    (tmp_path / "config.json").write_text((CONFIGS / "tiny-llama.json").read_text())
    (tmp_path / "model.safetensors").write_bytes(b"read only when needed")
    model = load_model(tmp_path)
    held = [weakref.ref(model), weakref.ref(model.weights)]
    del model
    gc.collect()
    assert [each() for each in held] == [None, None]
