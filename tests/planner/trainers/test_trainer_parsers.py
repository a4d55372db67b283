"""Exports, as torchtitan and DeepSpeed read them. docs/exporting.md says how to make the trainers importable."""

import importlib
import runpy
import sys

import pytest

from costmodel.pipeline import BACKWARD, FORWARD, WEIGHT
from planner.plans.exporting import export_plan
from planner.program.parallelism import recomputed_layers
from planner.program.schedules import SCHEDULES
from planner.trainers import exporter_named
from planner.trainers.decoder_traits import decoder_of
from planner.trainers.torchtitan import job_file
from tests.planner.trainers.installed import exported_words, installed_release, peers_of_rank_0, pipelines, world_of
from tests.planner.trainers.trainer_plans import accepted_plans, tiny, with_switches

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.fixture
def torchtitan(monkeypatch, tmp_path):
    """Its config, train spec and model arguments for a plan."""
    if installed_release("torchtitan", "torchtitan") != "0.2.2":
        pytest.skip("only 0.2.2 reads TOML")
    manager = importlib.import_module("torchtitan.config").ConfigManager
    pytest.importorskip("torchtitan.models.llama3")
    from torchtitan.protocols.train_spec import get_train_spec

    monkeypatch.setattr("torchtitan.distributed.parallel_dims.device_type", "cpu")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def read(plan):
        words, environment = exported_words(plan, "torchtitan", tmp_path / "job.toml")
        config = manager().parse_args(words)
        monkeypatch.syspath_prepend(environment["PYTHONPATH"])
        sys.modules.pop(config.experimental.custom_import, None)
        importlib.import_module(config.experimental.custom_import)
        spec = get_train_spec(config.model.name)
        model_args = spec.model_args[config.model.flavor]
        model_args.update_from_config(config)
        return config, spec, model_args

    return read


@pytest.mark.parametrize("kind", ["llama", "llama-3.1", "qwen3", "mixtral", "qwen3-moe", "deepseek"])
def test_torchtitan_builds_and_splits_the_planned_model(kind, torchtitan):
    import torch
    from torchtitan.distributed import ParallelDims

    plans = accepted_plans("torchtitan", kind, 8)
    if kind in ("llama", "deepseek"):
        layout = {"engine": "torchtitan", "tp": 2, "sequence_parallel": True, "zero": 1}
        plans += [
            *pipelines(kind, **layout),
            *(tiny(kind, pp=2, schedule=s, **layout) for s in ("gpipe", "zero-bubble")),
        ]
    if kind in ("mixtral", "deepseek"):
        layout = {"engine": "torchtitan", "tp": 2, "sequence_parallel": True, "zero": 2, "zero_group": 4, "ep": 2}
        plans += [tiny(kind, cp=2, etp=etp, **layout) for etp in (1, 2)]
    for plan in plans:
        if job_file.obstacles(plan).get(f"a pipeline of {kind}"):
            continue
        config, spec, model_args = torchtitan(plan)
        degrees, layout, training = config.parallelism, plan.layout, config.training
        batches = training.global_batch_size // (training.local_batch_size * layout.dp)
        with torch.device("meta"):
            built = spec.model_cls(model_args)
        assert sum(weight.numel() for weight in built.parameters()) == plan.graph.parameter_count()
        with world_of(plan.cluster.devices):
            names = ("data_parallel_replicate", "data_parallel_shard", "context_parallel", "tensor_parallel")
            names += ("pipeline_parallel", "expert_parallel", "expert_tensor_parallel")
            dims = ParallelDims(*(getattr(degrees, f"{name}_degree") for name in names), plan.cluster.devices)
            dims.build_mesh()
            roles = {"tp": "tp", "cp": "cp", "pp": "pp", "ep": "ep", "dp": "batch"} | (
                {"zero": "fsdp"} if layout.zero else {}
            )
            for role, name in roles.items():
                mesh = dims.get_optional_mesh(name)
                assert (mesh.mesh.tolist() if mesh else [0]) == peers_of_rank_0(plan, role)
            if layout.pp > 1:
                arguments = dims, config, torch.device("cpu"), model_args, spec.parallelize_fn, print
                schedule, parts, *_ = spec.pipelining_fn(built, *arguments)
                assert [len(part.layers) for part in parts] == [n for _, n in recomputed_layers(plan)[:: layout.pp]]
                assert (batches, schedule._n_microbatches) == (1, plan.micro_batches)
            else:
                assert batches == plan.micro_batches
                if layout.zero:  # DDP wants real weights
                    spec.parallelize_fn(built, dims, config)


@pytest.mark.parametrize("kind", ["llama", "llama-3.1"])
def test_torchtitan_has_the_planned_rotary_frequencies(kind, torchtitan):
    plan = tiny(kind, engine="torchtitan")
    _, spec, model_args = torchtitan(plan)
    angles = spec.model_cls(model_args).freqs_cis[1].angle()
    assert angles.tolist() == pytest.approx(decoder_of(plan.graph).rope.frequencies, rel=1e-5)


@pytest.mark.parametrize("kind", ["llama", "qwen3-moe", "deepseek"])
def test_torchtitan_accepts_every_combination_of_switches_in_a_recipe(kind, monkeypatch, tmp_path):
    if installed_release("torchtitan", "torchtitan") != "0.4.0":
        pytest.skip("only 0.4.0 reads recipes")
    monkeypatch.setattr("torchtitan.distributed.cuda_graph.cuda_graphs_supported", lambda: True)
    rejected = {}
    # Its converters to low precision need a GPU and torchao.
    choices = with_switches("torchtitan") | {"precision": ["bf16", "fp32"]}
    for plan in accepted_plans("torchtitan", kind, 60, choices):
        if not exporter_named("torchtitan").why_unsupported(plan):
            export_plan(plan, "torchtitan", tmp_path / "recipe.py")
            recipe = runpy.run_path(str(tmp_path / "recipe.py"))
            try:
                for name in ("planned", "trial"):
                    recipe[name]().__post_init__()
            except (AssertionError, ValueError, NotImplementedError) as error:
                rejected[str(error)] = f"{plan.layout}; {plan.job.labels()}"
    assert not rejected, "\n".join(f"{error}\n    {plan}" for error, plan in rejected.items())


def test_torchtitan_reads_fp8(torchtitan):
    config, _, _ = torchtitan(tiny(engine="torchtitan", zero=3, precision="fp8"))
    assert config.compile.enable and config.quantize.linear.float8.filter_fqns == ["output"]


@pytest.mark.parametrize(("stages", "micro_batches"), [(2, 8), (4, 8), (4, 12), (4, 3)])
def test_interleaved_zero_bubble_with_one_stage_a_rank_is_the_planned_schedule(stages, micro_batches):
    torch = pytest.importorskip("torch")
    from torch.distributed.pipelining import PipelineStage, ScheduleInterleavedZeroBubble

    with world_of(stages):
        stage = PipelineStage(torch.nn.Linear(1, 1), 0, stages, torch.device("cpu"))
        order = ScheduleInterleavedZeroBubble([stage], micro_batches).pipeline_order
    phases = {"F": FORWARD, "I": BACKWARD, "W": WEIGHT}
    for rank, row in enumerate(SCHEDULES["zero-bubble"].table(stages, 1, micro_batches)):
        theirs = [(phases[action.computation_type.value], action.microbatch_index) for action in order[rank] if action]
        assert theirs == [(action.phase, action.micro_batch) for action in row]


@pytest.mark.parametrize("kind", ["llama", "qwen3", "mixtral", "deepseek", "gpt2"])
def test_deepspeed_reads_the_config(kind, monkeypatch, tmp_path):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    parser = pytest.importorskip("deepspeed.runtime.config")
    from deepspeed.module_inject.auto_ep_config import validate_autoep_config

    for plan in accepted_plans("deepspeed", kind, 20):
        (_, path), _ = exported_words(plan, "deepspeed", tmp_path / "deepspeed.json")
        layout = plan.layout
        auto_tp = layout.tp > 1 and layout.pp == 1 and kind != "gpt2"
        replicas = plan.cluster.devices if auto_tp else layout.dp  # as deepspeed.initialize counts them
        monkeypatch.setattr(parser.dist, "get_rank", lambda: 0)
        monkeypatch.setattr(parser.dist, "get_world_size", lambda count=replicas: count)
        config = parser.DeepSpeedConfig(path)
        validate_autoep_config(
            config.expert_parallel_config, plan.cluster.devices, layout.pp, layout.tp, 1, zero_stage=layout.zero
        )
        assert (config.zero_optimization_stage, config.expert_parallel_config.autoep_size) == (layout.zero, layout.ep)
        assert config.bfloat16_config.enabled == (plan.job.precision == "bf16")
        assert config.float16_config.enabled == (plan.job.precision == "fp16")
        assert config.gradient_accumulation_steps == plan.micro_batches
        assert config.tensor_parallel_config.autotp_size == layout.tp * auto_tp
        assert config.pipeline["activation_checkpoint_interval"] == (layout.pp > 1 and layout.recompute == "full")
