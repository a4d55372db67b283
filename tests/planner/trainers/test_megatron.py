"""Exports, as Megatron reads and runs them. docs/exporting.md says how to make the trainers importable."""

import importlib
import os
import sys
from contextlib import contextmanager, nullcontext
from itertools import product
from types import SimpleNamespace

import pytest

from planner.program.parallelism import recomputed_layers
from planner.trainers import exporter_named
from planner.trainers.decoder_traits import decoder_of
from tests.planner.trainers.installed import exported_words, installed_release, peers_of_rank_0, pipelines, world_of
from tests.planner.trainers.trainer_plans import CONFIGS, LATER_CONFIGS, accepted_plans, model, tiny, with_switches

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@contextmanager
def megatron_world(args):
    from megatron.core import parallel_state

    with world_of(args.world_size):
        parallel_state.initialize_model_parallel(
            args.tensor_model_parallel_size,
            args.pipeline_model_parallel_size,
            args.virtual_pipeline_model_parallel_size,
            context_parallel_size=args.context_parallel_size,
            expert_model_parallel_size=args.expert_model_parallel_size,
            expert_tensor_parallel_size=args.expert_tensor_parallel_size,
            num_distributed_optimizer_instances=args.num_distributed_optimizer_instances,
            create_gloo_process_groups=False,
        )
        try:
            yield parallel_state
        finally:
            parallel_state.set_pipeline_model_parallel_rank(None)
            parallel_state.destroy_model_parallel()


def fused_adam(master_weight_dtype, exp_avg_dtype, exp_avg_sq_dtype, use_decoupled_grad):
    """Megatron looks for these parameters in Transformer Engine's Adam."""


def check_whole_config(args):
    """The optimizer and data parallelism check their settings only when the training starts."""
    from megatron.training import argument_utils

    build = argument_utils.hybrid_config_from_args if args.hybrid_layer_pattern else argument_utils.gpt_config_from_args
    config = argument_utils.pretrain_cfg_container_from_args(args, build(args))
    config.validate()
    config.finalize()


@pytest.fixture
def megatron(monkeypatch, tmp_path):
    """Megatron's arguments and config for a plan, with stand-ins for the GPU and Transformer Engine."""
    release = installed_release("megatron", "megatron.core.package_info")
    arguments = pytest.importorskip("megatron.training.arguments")
    monkeypatch.setattr("megatron.core.transformer.transformer_config.is_te_min_version", lambda *_: True)
    monkeypatch.setattr("megatron.core.models.common.embeddings.rope_utils.fused_apply_rotary_pos_emb", print)
    monkeypatch.setitem(sys.modules, "transformer_engine.pytorch.optimizers", SimpleNamespace(FusedAdam=fused_adam))
    moe = importlib.import_module("megatron.core.transformer.moe.moe_utils")
    for kernel in (
        "permute",
        "permute_with_probs",
        "unpermute",
        "sort_chunks_by_index",
        "sort_chunks_by_index_with_probs",
    ):
        monkeypatch.setattr(moe, f"fused_{kernel}", print, raising=False)

    def read(plan):
        words, environment = exported_words(plan, "megatron", tmp_path / "train.sh", release)
        generation = 10 if plan.cluster.device_at(0).architecture == "blackwell" else 9
        monkeypatch.setattr(arguments, "get_device_arch_version", lambda: generation)
        monkeypatch.setattr("torch.cuda.get_device_capability", lambda *_: (generation, 0))
        monkeypatch.setattr(sys, "argv", ["pretrain_gpt.py", *words])
        monkeypatch.setenv("WORLD_SIZE", str(plan.cluster.devices))
        monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", environment.get("CUDA_DEVICE_MAX_CONNECTIONS", "8"))
        for name in environment.keys() & {"NVTE_CPU_OFFLOAD_V1", "NCCL_GRAPH_REGISTER"}:
            monkeypatch.setenv(name, environment[name])
        args = arguments.validate_args(arguments.parse_args())
        if release != "0.16.1":
            check_whole_config(args)
        return args, arguments.core_transformer_config_from_args(args)

    return read


@pytest.mark.parametrize("kind", CONFIGS)
def test_megatron_reads_the_layout_of_the_plan(kind, megatron):
    from megatron.core.transformer.transformer_block import get_num_layers_to_build
    from torch.distributed import get_process_group_ranks

    hybrid = tiny(kind, engine="megatron", precision="fp8", zero=1, zero_group=4)
    for plan in [*accepted_plans("megatron", kind, 15), *pipelines(kind, engine="megatron"), hybrid]:
        args, config = megatron(plan)
        layout, virtual = plan.layout, config.virtual_pipeline_model_parallel_size
        assert (args.data_parallel_size, args.sequence_parallel) == (layout.dp, layout.sequence_parallel)
        with megatron_world(args) as state:
            built = []
            for lap, stage in product(range(virtual) if virtual else [None], range(layout.pp)):
                state.set_pipeline_model_parallel_rank(stage)
                built.append(get_num_layers_to_build(config, lap))
            assert built == [layers for _, layers in recomputed_layers(plan)]
            groups = {
                "tp": state.get_tensor_model_parallel_group(),
                "cp": state.get_context_parallel_group(),
                "pp": state.get_pipeline_model_parallel_group(),
                "ep": state.get_expert_model_parallel_group(),
                "etp": state.get_expert_tensor_parallel_group(),
                **({"zero": state.get_data_parallel_group(True, partial_data_parallel=True)} if layout.zero else {}),
            }
            for role, group in groups.items():
                assert get_process_group_ranks(group) == peers_of_rank_0(plan, role)


@contextmanager
def built_on_cpu(args, config, monkeypatch):
    """Its plain PyTorch layers have the same weights as Transformer Engine's, but none of these kernels."""
    import torch
    from megatron.core.models.common.embeddings import RotaryEmbedding
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
    from megatron.core.tensor_parallel.random import CudaRNGStatesTracker

    config.use_cpu_initialization = True
    config.gradient_accumulation_fusion = config.persist_layer_norm = False
    config.moe_grouped_gemm = config.moe_permute_fusion = False
    config.apply_rope_fusion = config.masked_softmax_fusion = False
    monkeypatch.setattr("torch.cuda.current_device", lambda: "cpu")
    monkeypatch.setattr("torch.cuda.Stream", object)
    monkeypatch.setattr("os.environ", dict(os.environ))  # a model leaves its choice of attention kernel there
    if hasattr(RotaryEmbedding, "_get_cached_emb"):  # the cache is keyed on a GPU
        monkeypatch.setattr(RotaryEmbedding, "_get_cached_emb", lambda self, *at: self._get_emb_and_scale(*at[:2]))
    monkeypatch.setattr(CudaRNGStatesTracker, "fork", lambda *_: nullcontext())
    if config.multi_latent_attention:
        monkeypatch.setattr("megatron.core.models.backends.DotProductAttention", torch.nn.Identity)
        monkeypatch.setattr("megatron.core.transformer.multi_latent_attention.TELinear", torch.nn.Identity)
    with megatron_world(args), torch.compiler.set_stance("force_eager"):
        yield GPTModel(
            config,
            get_gpt_decoder_block_spec(config, use_transformer_engine=False, normalization=args.normalization),
            args.padded_vocab_size,
            args.max_position_embeddings,
            share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
            position_embedding_type=args.position_embedding_type,
            rotary_percent=args.rotary_percent,
            rotary_base=args.rotary_base,
            rope_scaling=args.use_rope_scaling,
            rope_scaling_factor=args.rope_scaling_factor,  # 0.16.1 needs the edit that its export's note gives
        )


@pytest.mark.parametrize("kind", CONFIGS)
def test_megatron_builds_the_planned_model(kind, megatron, monkeypatch):
    plan = tiny(kind, "1x1xH100", engine="megatron")
    with built_on_cpu(*megatron(plan), monkeypatch) as built:
        check_shape(built, plan)


def check_shape(built, plan):
    import torch

    assert sum(weight.numel() for weight in built.parameters()) == plan.graph.parameter_count()
    spec = decoder_of(plan.graph)
    if spec.latent:
        attention = built.decoder.layers[0].self_attention
        assert attention.softmax_scale == pytest.approx(spec.attention_scales[0])
        turned = attention.rotary_pos_emb(2)[0]
    elif spec.rope:
        turned = built.rotary_pos_emb(2)
    if spec.rope:
        frequencies = torch.tensor(spec.rope.frequencies)
        assert turned[1].flatten()[: len(frequencies)].tolist() == pytest.approx(frequencies.tolist(), rel=1e-5)


def test_megatron_reads_rarer_settings(megatron):
    def config_of(graph):
        return megatron(tiny(graph, engine="megatron"))[1]

    assert config_of(model("deepseek", rope_scaling=None)).rope_type == "rope"
    assert not config_of(model("gpt2", activation_function="gelu")).bias_activation_fusion
    config = config_of(model("qwen2"))
    assert (config.window_size, config.window_attn_skip_freq) == ((15, 0), [0, 0, 0, 1, 1, 1, 1, 1])
    assert megatron(tiny(engine="megatron", tp=2, sequence_parallel=True, tp_overlap=True))[1].tp_comm_overlap
    partial = model("llama", model_type="phi3", partial_rotary_factor=0.5, pad_token_id=0)
    assert megatron(tiny(partial, engine="megatron"))[0].rotary_percent == 0.5


PIPELINED = {"tp": 2, "sequence_parallel": True, "pp": 2, "virtual_stages": 2, "zero": 1, "ep": 2, "etp": 1}
SWITCHED = [
    (
        PIPELINED | {"ep_overlap": True, "mtp_layers": 1, "layer_split": [0, 4, 4, 0]},
        {"overlap_moe_expert_parallel_comm": True, "mtp_num_layers": 1},
    ),
    (
        PIPELINED | {"global_batch": 20, "recompute_modules": "norm,activation,mla-up", "dispatcher": "deepep"},
        {"microbatch_group_size_per_vp_stage": 3, "recompute_modules": ["layernorm", "moe_act", "mla_up_proj"]},
    ),
    (
        {"zero": 1, "precision": "fp8", "fp8_recipe": "blockwise", "low_precision_weights": True},
        {"fp8_recipe": "blockwise", "fp8_param_gather": True},
    ),
    (
        {"zero": 1, "gradient_dtype": "bf16", "moment_dtype": "bf16", "offload": "optimizer", "dp_overlap": False},
        {"accumulate_allreduce_grads_in_fp32": False, "optimizer_cpu_offload": True, "overlap_grad_reduce": False},
    ),
    ({"zero": 3, "ep": 2}, {"use_megatron_fsdp": True, "data_parallel_sharding_strategy": "optim_grads_params"}),
    ({"ep": 2, "cuda_graphs": "partial"}, {"cuda_graph_impl": "transformer_engine"}),
    ({"ep": 2, "cuda_graphs": "full", "expert_imbalance": 1}, {"moe_expert_capacity_factor": 1}),
    ({"ep": 2, "offload": "activations"}, {"fine_grained_activation_offloading": True}),
    ({"optimizer": "muon", "dp_overlap": False}, {"optimizer": "muon"}),
]


@pytest.mark.parametrize(("keys", "expected"), SWITCHED)
def test_megatron_reads_the_switches(keys, expected, megatron, monkeypatch):
    monkeypatch.setattr("megatron.training.arguments.is_te_min_version", lambda *_: True)
    args, _ = megatron(tiny("deepseek", engine="megatron", **keys))
    assert {name: getattr(args, name) for name in expected} == expected


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral", "deepseek", "glm", "gpt-oss", "nemotron-h", "qwen3-next"])
def test_megatron_accepts_every_combination_of_switches_that_is_exported(kind, megatron, monkeypatch):
    monkeypatch.setattr("megatron.training.arguments.is_te_min_version", lambda *_: True)
    release, rejected = installed_release("megatron", "megatron.core.package_info"), {}
    (exporter,) = (each for each in exporter_named("megatron").releases if each.version == release)
    for plan in accepted_plans("megatron", kind, 60, with_switches("megatron"), cluster="2x8xB200"):
        try:
            if not exporter.why_unsupported(plan):
                megatron(plan)
        except (AssertionError, ValueError, RuntimeError) as error:
            rejected[str(error)] = f"{plan.layout}; {plan.job.labels()}"
    assert not rejected, "\n".join(f"{error}\n    {plan}" for error, plan in rejected.items())


@pytest.mark.parametrize("kind", LATER_CONFIGS)
def test_megatron_reads_the_layers_of_later_families(kind, megatron):
    if installed_release("megatron", "megatron.core.package_info") == "0.16.1":
        pytest.skip("only the newest release is given these")
    for plan in [*accepted_plans("megatron", kind, 6), *pipelines(kind, engine="megatron")]:
        (args, config), spec = megatron(plan), decoder_of(plan.graph)
        assert (config.num_layers, config.layernorm_zero_centered_gamma) == (spec.layers, bool(spec.norm_offset))
        assert (config.activation_func.__name__ == "squared_relu") == kind.startswith("nemotron")
        assert (config.virtual_pipeline_model_parallel_size or 1) == plan.layout.virtual_stages
        if spec.mamba:
            chunks = args.hybrid_layer_pattern.split("|")
            assert "".join(chunks) == "MEM*M-ME" and config.mamba_num_heads == 16
            assert list(map(len, chunks)) == [layers for _, layers in recomputed_layers(plan)]
        elif spec.delta_net:
            assert config.linear_attention_freq == [1, 1, 1, 0] * 2 and config.attention_output_gate
        assert config.no_rope_freq == ([0, 0, 0, 1] * 2 if kind == "smollm3" else None)
        assert config.moe_shared_expert_gate == (kind in ("qwen2-moe", "qwen3-next"))
        if kind == "gpt-oss":
            assert (config.softmax_type, config.activation_func.__name__) == ("learnable", "quick_gelu")
            assert (config.activation_func_clamp_value, config.glu_linear_offset, config.add_bias_linear) == (
                7,
                1,
                True,
            )
            assert (config.yarn_rotary_scaling_factor, config.yarn_correction_range_round_to_int) == (32, False)
        assert config.dsa_indexer_topk == (8 if kind == "deepseek-v3.2" else None)


def mock_data(args):
    """Return the trial's samples, from Megatron's own tokenizer and dataset."""
    from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
    from megatron.core.datasets.gpt_dataset import GPTDatasetConfig, MockGPTDataset
    from megatron.core.package_info import MINOR

    module = "megatron.core.tokenizers" + (".text" if MINOR < 17 else "") + ".utils.build_tokenizer"
    assert args.mock_data
    config = GPTDatasetConfig(
        random_seed=args.seed,
        sequence_length=args.seq_length,
        tokenizer=importlib.import_module(module).build_tokenizer(args),
        reset_position_ids=args.reset_position_ids,
        reset_attention_mask=args.reset_attention_mask,
        eod_mask_loss=args.eod_mask_loss,
    )
    sizes = [args.train_iters * args.global_batch_size, 0, 0]
    return BlendedMegatronDatasetBuilder(MockGPTDataset, sizes, lambda: True, config).build()[0]


@pytest.mark.parametrize("kind", ["llama", "mixtral", "gpt2"])
def test_the_embedding_has_a_row_for_every_token_of_the_trial(kind, megatron, monkeypatch):
    import torch

    plan = tiny(kind, "1x1xH100", engine="megatron")
    args, config = megatron(plan)
    assert args.padded_vocab_size == decoder_of(plan.graph).vocab  # no padding hides an id that is too large
    assert config.moe_router_force_load_balancing == (kind == "mixtral")
    with built_on_cpu(args, config, monkeypatch) as built:
        data = mock_data(args)
        tokens = torch.stack([data[index]["tokens"] for index in range(args.train_iters * args.global_batch_size)])
        assert (tokens == data.config.tokenizer.eod).any()
        assert built.embedding(tokens, torch.arange(args.seq_length).expand_as(tokens)).isfinite().all()


def load_weights(built, reference):
    """Megatron joins the gate with the up projection, and each key/value head with its queries."""
    import torch

    def joined(parts, groups):
        return torch.cat([part.unflatten(0, (groups, -1)) for part in parts], dim=1).flatten(0, 1)

    source, groups = reference.model, reference.config.num_key_value_heads
    weights = {
        "embedding.word_embeddings.weight": source.embed_tokens.weight,
        "decoder.final_layernorm.weight": source.norm.weight,
        "output_layer.weight": reference.lm_head.weight,
    }
    for index, layer in enumerate(source.layers):
        attention, mlp = layer.self_attn, layer.mlp
        qkv = attention.q_proj, attention.k_proj, attention.v_proj
        own = {
            "input_layernorm.weight": layer.input_layernorm.weight,
            "self_attention.linear_qkv.weight": joined([part.weight for part in qkv], groups),
            "self_attention.linear_proj.weight": attention.o_proj.weight,
            "pre_mlp_layernorm.weight": layer.post_attention_layernorm.weight,
            "mlp.linear_fc1.weight": joined([mlp.gate_proj.weight, mlp.up_proj.weight], 1),
            "mlp.linear_fc2.weight": mlp.down_proj.weight,
        }
        if hasattr(attention, "q_norm"):
            own["self_attention.q_layernorm.weight"] = attention.q_norm.weight
            own["self_attention.k_layernorm.weight"] = attention.k_norm.weight
        weights |= {f"decoder.layers.{index}.{name}": weight for name, weight in own.items()}
    with torch.no_grad():
        for name, weight in built.named_parameters():
            weight.copy_(weights[name])


@pytest.mark.parametrize("kind", ["llama-3.1", "llama-3.2", "qwen3"])
def test_megatrons_model_trains_on_the_trials_data_as_transformers_does(kind, megatron, monkeypatch):
    """Its training loop and optimizers need a GPU, so PyTorch's AdamW takes the steps."""
    import torch

    from tests.planner.trainers.reference_steps import STEPS, losses_of, reference_losses, reference_model, small_plan

    reference, plan = reference_model(kind), small_plan("megatron", kind, 1)
    args, config = megatron(plan)
    with built_on_cpu(args, config, monkeypatch) as built:
        load_weights(built, reference)
        data = mock_data(args)
        loader = iter(torch.utils.data.DataLoader(data, args.global_batch_size))
        batches = [next(loader) for _ in range(STEPS)]

        def loss_of(batch):
            arguments = batch["tokens"], batch["position_ids"], batch["attention_mask"]
            return built(*arguments, labels=batch["labels"]).mean()

        losses = losses_of(built, loss_of, batches)
    expected = reference_losses(reference, [(batch["tokens"], batch["labels"]) for batch in batches])
    print(f"losses {losses}, expected {expected}")
    assert losses == pytest.approx(expected, abs=2e-5)
