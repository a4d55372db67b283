"""The switches of large-scale pre-training: what each does to the program, its proof and its price."""

import numpy as np
import pytest

from cluster_specs import InputError, InputWarning
from planner import SGD, Plan, Trainer, estimate, load_model, validate
from planner.executor.optimizers import Muon
from planner.program.passes.modules import MODULES
from planner.program.schedules import SCHEDULES
from planner.program.tasks import Phase

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "vocab_size": 64}
LLAMA = SIZES | {"model_type": "llama", "num_hidden_layers": 4, "num_key_value_heads": 2}
LATENT = {"q_lora_rank": 12, "kv_lora_rank": 8, "qk_nope_head_dim": 4, "qk_rope_head_dim": 4, "v_head_dim": 4}
EXPERTS = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "n_group": 2, "topk_group": 1}
DEEPSEEK = (
    LLAMA | LATENT | EXPERTS | {"model_type": "deepseek_v3", "first_k_dense_replace": 1, "num_key_value_heads": 4}
)
BALANCED = LLAMA | {
    "model_type": "mixtral",
    "num_local_experts": 4,
    "output_router_logits": True,
    "router_aux_loss_coef": 0.5,
}
SP = {"tp": 2, "sequence_parallel": True}


def tiny(config, **keys):
    return estimate(config, "1x4xB200", **{"engine": "megatron", "global_batch": 8, "seq_len": 8} | keys)


def qwen(cluster="4x8xH100", **keys):
    job = {"engine": "megatron", "global_batch": 512, "seq_len": 4096, "zero": 1, "ep": 32, "micro_batch": 2}
    return estimate("qwen3-30b-a3b", cluster, **job | keys).estimate


CHANGING_THE_PROGRAM = {
    "low precision": (LLAMA, SP | {"precision": "mxfp8", "zero": 1, "low_precision_weights": True}),
    "low precision under FSDP": (LLAMA, {"precision": "fp8", "zero": 3, "recompute": "full"}),
    "one exchange": (DEEPSEEK, SP | {"ep": 4, "etp": 1, "dispatcher": "deepep", "ep_overlap": True}),
    "cheap modules": (
        DEEPSEEK,
        SP | {"ep": 2, "precision": "nvfp4", "recompute_modules": "norm,activation,mla-up,mlp"},
    ),
    "whole modules": (DEEPSEEK, {"ep": 4, "recompute_modules": "attention,norm,moe,shared-experts"}),
    "prediction layers": (DEEPSEEK, SP | {"mtp_layers": 2, "layer_split": [3, 1], "cuda_graphs": "partial"}),
    "chunks without layers": (LLAMA, {"layer_split": "0,3,0,1,0,0", "pp": 2, "mtp_layers": 1}),
    "more chunks than layers": (LLAMA, {"pp": 2, "virtual_stages": 3, "global_batch": 10}),
    "dualpipe-v": (LLAMA, {"engine": "generic", "pp": 2, "schedule": "dualpipe-v"}),
    "balancing loss": (BALANCED, SP | {"ep": 2, "etp": 1, "pp": 2, "recompute": "full"}),
    "muon": (DEEPSEEK, SP | {"optimizer": "muon", "zero": 1, "ep": 2}),
}


@pytest.mark.parametrize("case", CHANGING_THE_PROGRAM)
def test_the_plan_reopens_at_its_price_and_trains_as_the_unsharded_model(case, tmp_path):
    config, keys = CHANGING_THE_PROGRAM[case]
    plan = tiny(config, **keys)
    plan.save(tmp_path / "plan.json")
    reopened = Plan.load(tmp_path / "plan.json")
    assert reopened.estimate == plan.estimate
    result = validate(reopened)
    assert result.passed, result.reason


@pytest.mark.parametrize(
    ("module", "products"),
    [
        ("norm", []),
        ("activation", []),
        ("mla-up", ["q_b_proj", "kv_b_proj"]),
        ("mlp", []),
        ("shared-experts", ["shared_experts.gate_proj", "shared_experts.up_proj", "shared_experts.down_proj"]),
    ],
)
def test_a_module_of_an_expert_layer_has_these_products(module, products):
    forward = tiny(DEEPSEEK).program.chunks[0].segments[2].program.tasks(Phase.FORWARD)
    found = MODULES[module].find(forward)
    names = [task.call.node.name for task in forward if task in found and task.is_product]
    assert len(names) == len(products) and all(map(str.endswith, names, products))


def test_recomputed_modules_free_what_they_make():
    def saved_gib(modules):
        return qwen(ep=8).allocated_gib - qwen(ep=8, recompute_modules=modules).allocated_gib

    layers_tokens_gib = 48 * 8192 * 2 / 2**30
    assert saved_gib("norm") == pytest.approx(layers_tokens_gib * 2 * 2048, rel=0.03)
    assert saved_gib("activation") == pytest.approx(layers_tokens_gib * 8 * 768 * 1.2, rel=0.03)


def test_a_prediction_layer_is_a_layer_a_projection_and_three_norms():
    plain, shorter = (load_model(LLAMA | {"num_hidden_layers": n}).parameter_count() for n in (4, 3))
    assert tiny(LLAMA, mtp_layers=1).graph.parameter_count() == plain + (plain - shorter) + 2 * 32 * 32 + 3 * 32


def test_each_remedy_for_expert_traffic_helps():
    plain = qwen()
    sent_once, hidden = qwen(dispatcher="deepep"), qwen(dispatcher="deepep", ep_overlap=True)
    assert (
        hidden.step_time_s < sent_once.step_time_s < plain.step_time_s < qwen(dispatcher="all-gather").step_time_s * 2
    )
    assert qwen(expert_imbalance=1).step_time_s < plain.step_time_s < qwen(expert_imbalance=2).step_time_s


@pytest.mark.parametrize(("cluster", "buffer_mib"), [("16x4xGB200", 3584), ("8x8xH100", 3584 + 392)])
def test_hybridep_reserves_the_buffers_of_its_manual(cluster, buffer_mib):
    """Its example has 64 devices with 4,096 tokens of width 7,168 each: in one NVLink domain, and in 8 nodes."""
    job = {"engine": "megatron", "global_batch": 64, "seq_len": 4096, "ep": 64, "zero": 1}
    plain, deepep, hybridep = (
        estimate("deepseek-v3", cluster, dispatcher=name, **job).estimate
        for name in ("all-to-all", "deepep", "hybridep")
    )
    assert hybridep.allocated_gib == plain.allocated_gib
    assert (hybridep.peak_memory_gib - plain.peak_memory_gib) * 1024 == pytest.approx(buffer_mib)
    assert 0.25 < deepep.peak_memory_gib - plain.peak_memory_gib < 1


def test_the_time_that_a_device_waits_for_its_host_is_not_called_compute():
    small, graphed = (qwen(micro_batch=1, seq_len=512, cuda_graphs=scope) for scope in ("none", "partial"))
    assert small.time_by_cause_s["launch"] > small.step_time_s / 2 > graphed.time_by_cause_s["launch"]
    assert small.time_by_cause_s["compute"] == pytest.approx(graphed.time_by_cause_s["compute"], rel=0.02)


def test_megatron_offloads_attention_but_not_a_dense_mlp():
    job = {"engine": "megatron", "global_batch": 8, "seq_len": 8192, "zero": 1}
    kept, offloaded = (
        estimate("llama-3-8b", "8xH100", offload=what, **job).estimate for what in ("none", "activations")
    )
    # In 16 bits, a layer's MLP saves its input, the results of its first two products, and the activation.
    mlps_gib = 32 * 8192 * (4096 + 3 * 14336) * 2 / 2**30
    assert mlps_gib < offloaded.memory_by_kind_gib["activations"] < kept.memory_by_kind_gib["activations"]
    assert offloaded.host_memory_gib / 8 == pytest.approx(kept.allocated_gib - offloaded.allocated_gib, rel=0.05)


def test_tp_overlap_is_not_credited_to_latent_attention():
    with pytest.warns(InputWarning, match="megatron turns this off with latent attention"):
        asked = tiny(DEEPSEEK, tp_overlap=True, **SP)
    assert asked.job == tiny(DEEPSEEK, **SP).job


@pytest.mark.parametrize(
    ("model", "style"), [("llama-3-8b", "ring"), ("gpt-oss-20b", "all-to-all"), ("deepseek-v3.2", "all-gather")]
)
def test_the_default_context_style_is_the_first_that_the_trainer_can_run(model, style):
    found = estimate(model, "8xH100", engine="megatron", cp=2, global_batch=8, seq_len=4096)
    assert found.chunks[0].sharding.context_style == style


def test_a_lone_micro_batch_has_no_partner_to_hide_its_tokens_behind():
    alone, overlapped = (qwen(global_batch=64, ep_overlap=on).step_time_s for on in (False, True))
    assert overlapped == pytest.approx(alone, rel=0.01)


def test_cuda_graphs_help_only_a_job_that_waits_for_its_host():
    def gain(micro_batch):
        plain, graphed = (qwen("1x8xB200", ep=8, micro_batch=micro_batch, cuda_graphs=x) for x in ("none", "partial"))
        return plain.step_time_s / graphed.step_time_s

    assert gain(1) > 1.1 and gain(16) == pytest.approx(1)


def test_low_precision_weights_replace_the_16_bit_ones():
    def weights_gib(**keys):
        result = estimate("llama-3-8b", "1x8xH100", engine="megatron", zero=1, precision="fp8", **keys).estimate
        return result.memory_by_kind_gib["parameters"]

    in_layers = 32 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336)
    assert weights_gib() - weights_gib(low_precision_weights=True) == pytest.approx(2 * in_layers / 2**30)


@pytest.mark.parametrize(
    ("config", "keys", "message"),
    [
        (LLAMA, {"engine": "deepspeed", "tp_overlap": True}, "no such switch.*megatron"),
        (LLAMA, {"engine": "fsdp", "precision": "mxfp8"}, "fsdp cannot run in mxfp8"),
        (LLAMA, {"engine": "torch", "optimizer": "muon"}, "torch cannot run the optimizer muon"),
        (LLAMA, {"fp8_recipe": "blockwise"}, "cannot run fp8_recipe in bf16"),
        (LLAMA, {"dispatcher": "deepep"}, "has no experts"),
        (LLAMA, {"tp": 2, "tp_overlap": True}, "tp_overlap without sequence_parallel"),
        (LLAMA, {"layer_split": [1, 2]}, "adds up to 3, but .* has 4 layers"),
        (LLAMA, {"layer_split": [2, 2], "pp": 4}, "it has 2 chunks"),
        (LLAMA, {"recompute": "full", "recompute_modules": "mlp"}, "are for recompute: selective"),
        (DEEPSEEK, {"expert_imbalance": 0.5}, "from 1 to"),
        (DEEPSEEK, {"ep_overlap": True}, "ep_overlap without expert parallelism"),
        (DEEPSEEK, {"ep_overlap": True, "ep": 2, "pp": 2}, "not interleaved"),
        (LLAMA, {"offload": "activations", "recompute": "full"}, "checkpoints it does not offload"),
        (LLAMA, {"offload": "activations", "cuda_graphs": "full"}, "offload of activations with cuda_graphs"),
        (DEEPSEEK, {"cuda_graphs": "full"}, "around experts"),
    ],
)
def test_what_cannot_run_is_refused(config, keys, message):
    with pytest.raises(InputError, match=message):
        tiny(config, **keys)


def test_block_scaled_formats_need_their_tensor_cores():
    with pytest.raises(InputError, match="cannot run mxfp8"):
        estimate(LLAMA, "1x4xH100", engine="megatron", precision="mxfp8")


def test_muon_steps_as_pytorchs_does():
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(0)
    ours, average = rng.normal(size=(12, 8)), np.zeros((12, 8))
    start, theirs = ours.copy(), torch.nn.Parameter(torch.tensor(ours))
    optimizer = torch.optim.Muon([theirs], lr=0.1, weight_decay=0.01)
    for gradient in rng.normal(size=(3, 12, 8)):
        theirs.grad = torch.tensor(gradient)
        optimizer.step()
        Muon(lr=0.1).apply_to_matrix(gradient, ours, average)
    # PyTorch orthogonalises in bf16.
    assert np.linalg.norm(ours - theirs.detach().numpy()) < 0.03 * np.linalg.norm(ours - start)


@pytest.mark.parametrize(("stages", "micro_batches"), [(2, 4), (3, 9), (4, 12)])
def test_dualpipe_v_has_pytorchs_order(stages, micro_batches):
    schedules = pytest.importorskip("torch.distributed.pipelining.schedules")
    theirs = object.__new__(schedules.ScheduleDualPipeV)
    theirs.pp_group_size, theirs._n_microbatches, theirs._num_stages = stages, micro_batches, 2 * stages
    phases = {"F": [0], "I": [1], "W": [2], "B": [1, 2]}
    for stage, row in enumerate(SCHEDULES["dualpipe-v"].table(stages, 2, micro_batches)):
        steps = filter(None, theirs._calculate_single_rank_operations(stage))
        actions = [action for step in steps for action in step.sub_actions or [step]]
        expected = [(p, a.stage_index, a.microbatch_index) for a in actions for p in phases[a.computation_type.value]]
        assert list(row) == expected


def test_the_balancing_loss_and_its_gradient_are_those_of_transformers_sequence_by_sequence():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    module = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**BALANCED))
    ids, labels = torch.randint(64, (2, 2, 8))
    outputs = [module(row[None]) for row in ids]
    losses = [
        torch.nn.functional.cross_entropy(out.logits[0], y) + 0.5 * out.aux_loss for out, y in zip(outputs, labels)
    ]
    (loss := sum(losses) / 2).backward()

    weights = {name: x.detach().numpy() for name, x in module.named_parameters()}
    trainer = Trainer(tiny(BALANCED, global_batch=2, cp=2, ep=2), SGD(lr=0.0), weights)
    assert trainer.step([ids.numpy()], labels.numpy()) == pytest.approx(loss.item(), rel=1e-5)
    router = "model.layers.0.mlp.gate.weight"
    np.testing.assert_allclose(trainer.gradients()[router], module.get_parameter(router).grad, atol=1e-6)


def test_a_hybrid_takes_prediction_layers():
    job = {"engine": "megatron", "global_batch": 8, "seq_len": 1024, "zero": 1}
    plain, predicting = (estimate("nemotron-h-8b", "8xH100", **job, mtp_layers=count) for count in (0, 1))
    assert predicting.graph.parameter_count() > plain.graph.parameter_count()


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        ("qwen3-30b-a3b", {"ep": 2, "expert_imbalance": 3}, "above ep 2"),
        ("llama-3-8b", {"recompute_modules": "moe"}, "has none"),
    ],
)
def test_what_cannot_be_is_refused(model, options, words):
    with pytest.raises(InputError, match=words):
        estimate(model, "8xH100", engine="megatron", global_batch=8, seq_len=1024, **options)
