"""What the exports say. test_trainer_parsers.py has the trainers read them."""

import ast
import json
import shlex
import tomllib
from itertools import pairwise

import pytest

import planner
from cluster_specs.inputs.errors import InputError
from planner.cli import main
from planner.plans.exporting import export_options, export_plan
from planner.trainers import engine_named, exporter_named
from tests.planner.trainers.trainer_plans import accepted_plans, cut_at, launched, model, tiny

TRAINERS = ("megatron", "torchtitan", "deepspeed")
RELEASES = [(name, release.version) for name in TRAINERS for release in exporter_named(name).releases]


def megatron_flags(plan, folder, arguments=" --lr 1", release=None):
    words, _ = launched(export_plan(plan, "megatron", folder / "train.sh", release=release).launch + arguments, folder)
    words = words[words.index("pretrain_gpt.py") + 1 :]
    return {a[2:]: b.startswith("--") or b for a, b in pairwise([*words, "--"]) if a.startswith("--")}


def test_megatron_gets_the_shape_the_layout_and_what_its_profile_assumes(tmp_path):
    layout = {"tp": 2, "cp": 2, "pp": 2, "virtual_stages": 2, "zero": 1, "sequence_parallel": True}
    flags = megatron_flags(tiny("llama-3.1", engine="megatron", precision="fp16", **layout), tmp_path)
    expected = {
        "num-layers": "8",
        "ffn-hidden-size": "352",
        "num-query-groups": "4",
        "rotary-base": "500000",
        "hidden-dropout": "0.0",
        "tensor-model-parallel-size": "2",
        "context-parallel-size": "2",
        "num-layers-per-virtual-pipeline-stage": "2",
        "lr": "1",
    }
    switches = "swiglu use-rope-scaling sequence-parallel use-distributed-optimizer fp16"
    switches += " overlap-grad-reduce overlap-param-gather accumulate-allreduce-grads-in-fp32"
    assert flags.items() >= (expected | dict.fromkeys(switches.split(), True)).items()
    assert not {"mock-data", "bf16", "recompute-granularity"} & flags.keys()


def test_megatron_gets_uneven_stages_and_partial_recompute(tmp_path):
    plan = tiny(engine="megatron", pp=4, recompute="full", recompute_layers=2, passes={"overlap": False})
    flags = megatron_flags(cut_at(plan, 2, 6, 9), tmp_path)
    assert flags["pipeline-model-parallel-layout"] == "Et*1|t*4|t*3|L"
    assert (flags["recompute-method"], flags["recompute-num-layers"]) == ("block", "2")
    assert "overlap-grad-reduce" not in flags


@pytest.mark.parametrize(
    ("cluster", "layout", "needed"),
    [
        ("1x8xH100", {}, False),
        ("1x8xH100", {"tp": 2}, True),
        ("1x8xA100", {"cp": 2}, True),
        ("1x8xB200", {"tp": 2}, False),
    ],
)
def test_megatron_gets_one_connection_only_where_it_asks_for_it(cluster, layout, needed, tmp_path):
    result = export_plan(tiny(cluster=cluster, engine="megatron", **layout), "megatron", tmp_path / "train.sh")
    assert launched(result.launch, tmp_path)[1].get("CUDA_DEVICE_MAX_CONNECTIONS") == ("1" if needed else None)


def test_only_megatrons_trial_forces_balance_and_spares_a_token(tmp_path):
    plan = tiny("mixtral", engine="megatron", precision="fp8")
    trial, real = (megatron_flags(plan, tmp_path, arguments, "0.16") for arguments in ("", " --lr 1"))
    assert (trial["vocab-size"], real["vocab-size"], real["fp8-recipe"]) == ("1023", "1024", "delayed")
    assert "moe-router-force-load-balancing" in trial.keys() - real.keys()
    assert megatron_flags(plan, tmp_path, "")["vocab-size"] == "1024"


@pytest.mark.parametrize(
    ("release", "precision", "fused"), [("0.16.1", "bf16", True), ("0.16.1", "fp16", False), ("0.21.0", "fp16", True)]
)
def test_megatrons_fused_loss_is_left_out_where_it_would_round_to_bf16(release, precision, fused, tmp_path):
    flags = megatron_flags(tiny(engine="megatron", precision=precision), tmp_path, release=release)
    assert ("cross-entropy-loss-fusion" in flags) == fused


def test_the_release_follows_from_the_flag_the_suffix_and_the_plan(tmp_path):
    def exported(plan, name, release=None):
        return export_plan(plan, "torchtitan", tmp_path / name, release=release)

    plain, fp8 = (tiny(engine="torchtitan", precision=precision) for precision in ("bf16", "fp8"))
    assert exported(plain, "recipe.py").release == exported(plain, "job").release == "torchtitan 0.4.0"
    assert exported(plain, "job.toml").release == exported(plain, "job", "v0.2").release == "torchtitan 0.2.2"
    assert "torchtitan 0.4.0 cannot run in fp8" in exported(fp8, "job").notes[-1]
    assert export_options(fp8)[0].command.endswith("-o job.toml")
    zero_bubble = tiny(engine="torchtitan", pp=2, zero=1, schedule="zero-bubble", recompute="selective")
    mistakes = [
        (fp8, "new.py", None, "Use --release 0.2.2 -o job.toml"),
        (tiny("llama-3.2", engine="torchtitan"), "new.toml", None, "Use --release 0.4.0 -o recipe.py"),
        (zero_bubble, "new.py", None, "with selective recompute"),
        (plain, "new.toml", "0.4", "reads no .toml file"),
        (plain, "new.py", "0.3", "Choose from 0.4.0, 0.2.2"),
        (plain, "torchtitan.py", None, "would hide"),
    ]
    before = set(tmp_path.iterdir())
    for plan, name, release, message in mistakes:
        with pytest.raises(InputError, match=message):
            exported(plan, name, release)
    assert set(tmp_path.iterdir()) == before


@pytest.mark.parametrize(
    ("kind", "device", "backend"),
    [("llama", "A100", "varlen"), ("deepseek", "H100", "varlen"), ("deepseek", "A100", "flex")],
)
def test_torchtitan_gets_an_attention_kernel_that_takes_the_model(kind, device, backend, tmp_path):
    result = export_plan(tiny(kind, f"1x8x{device}", engine="torchtitan"), "torchtitan", tmp_path / "recipe.py")
    assert f"backend='{backend}'" in result.files[0].read_text()
    assert ("FlashAttention 3" in " ".join(result.notes)) == (device == "H100")


def test_the_slurm_script_asks_for_the_plans_nodes_and_passes_arguments_on(tmp_path):
    result = export_plan(tiny(cluster="2x4xH100", engine="megatron"), "megatron", tmp_path / "train.sh", slurm=True)
    assert result.files == [tmp_path / "train.sh", tmp_path / "train.sbatch"]
    assert {"#SBATCH --nodes=2", "#SBATCH --gpus-per-node=4"} <= set(result.files[1].read_text().splitlines())
    words, _ = launched(f"{result.launch} --data-path 'my $data'", tmp_path)
    assert words[-2:] == ["--data-path", "my $data"] and "--mock-data" not in words


def test_slurm_is_refused_where_it_could_not_keep_the_plan(tmp_path):
    mixed = {"node_groups": [{"nodes": 1, "devices_per_node": 8, "device": name} for name in ("H100", "A100")]}
    with pytest.raises(InputError, match="cannot promise that order"):
        export_plan(tiny(cluster=mixed, engine="megatron"), "megatron", tmp_path / "train.sh", slurm=True)
    with pytest.raises(InputError, match="takes this name"):
        export_plan(tiny(engine="megatron"), "megatron", tmp_path / "train.sbatch", slurm=True)
    assert not list(tmp_path.iterdir())


def test_torchtitan_gets_hybrid_sharding_and_uneven_stages(tmp_path):
    plan = tiny(engine="torchtitan", pp=2, cp=2, zero=1, zero_group=4, micro_batch=2, recompute="full")
    result = export_plan(cut_at(plan, 8), "torchtitan", tmp_path / "my job.toml")
    config = tomllib.loads(result.files[0].read_text())
    degrees = config["parallelism"]
    assert (degrees["data_parallel_replicate_degree"], degrees["data_parallel_shard_degree"]) == (2, 2)
    assert degrees["module_fqns_per_model_part"][1] == ["layers.7", "norm", "output"]
    assert (config["training"]["local_batch_size"], degrees["pipeline_parallel_microbatch_size"]) == (16, 2)
    assert config["activation_checkpoint"] == {"mode": "full"}
    assert result.files[1] == tmp_path / f"{config['experimental']['custom_import']}.py"


def test_torchtitan_prices_fsdp_in_a_pipeline_as_zero_1(tmp_path):
    notes = " ".join(export_plan(tiny(pp=2, zero=3), "torchtitan", tmp_path / "recipe.py").notes)
    as_run = tiny(engine="torchtitan", pp=2, zero=1, recompute="none", loss_kernel="plain").estimate
    assert "That is ZeRO-1" in notes and f"{as_run.step_time_s:.3g} s a step" in notes


def test_deepspeed_gets_its_config_and_the_user_what_only_code_can_set(tmp_path):
    result = export_plan(tiny(engine="deepspeed", tp=2, zero=3, recompute="full"), "deepspeed", tmp_path / "ds.json")
    config = json.loads(result.files[0].read_text())
    assert "train_batch_size" not in config and config["gradient_accumulation_steps"] == 8
    assert (config["zero_optimization"]["stage"], config["tensor_parallel"]["autotp_size"]) == (3, 2)
    assert "gradient_checkpointing_enable" in " ".join(result.notes)
    result = export_plan(tiny(engine="deepspeed", tp=2, pp=4), "deepspeed", tmp_path / "ds.json")
    assert json.loads(result.files[0].read_text())["train_batch_size"] == 64
    assert "num_pp=4, num_mp=2, num_dp=2" in " ".join(result.notes)


def test_the_profiles_assume_what_the_exports_cannot_switch():
    assert not engine_named("deepspeed").fp32_accumulation and not engine_named("deepspeed").fp32_reduction
    assert engine_named("torchtitan").fp32_reduction


@pytest.mark.parametrize("engine", TRAINERS)
def test_what_estimate_accepts_is_exported(engine, tmp_path):
    for kind in ("llama", "deepseek"):
        plans = accepted_plans(engine, kind, 5)
        texts = {export_plan(plan, engine, tmp_path / "out").files[0].read_text() for plan in plans}
        assert len(texts) > 1


@pytest.mark.parametrize("engine", TRAINERS)
def test_what_a_search_finds_is_exported_from_its_file(engine, tmp_path):
    best = planner.plan(model("llama"), "1x4xH100", engine=engine, global_batch=8, seq_len=64, pp=2, top=2)
    best.save(tmp_path / "plan.json")
    saved = planner.Plan.load(tmp_path / "plan.json")
    for pair in zip((best, *best.runners_up), (saved, *saved.runners_up), strict=True):
        first, second = (export_plan(plan, engine, tmp_path / "out").files[0].read_text() for plan in pair)
        assert first == second


@pytest.mark.parametrize("slurm", [False, True])
@pytest.mark.parametrize(("target", "release"), RELEASES)
def test_users_text_stays_text(target, release, slurm, tmp_path):
    text = 'a\'b "$(touch x)" `touch y` coding=utf-16'
    folder = tmp_path / text
    plan = tiny(model("llama", name=f"{text}\ntouch z\r\x00"), engine=target)
    result = export_plan(plan, target, folder / text, release=release, slurm=slurm)
    words, environment = launched(result.launch, tmp_path)
    assert words[:8] == ["--nnodes", "2", "--nproc-per-node", "8", "--node-rank", "1", "--master-addr", "localhost"]
    assert target == "megatron" or words[-1] == str(folder / text)
    if release == "0.2.2":
        assert environment["PYTHONPATH"] == str(folder)
        assert tomllib.loads(result.files[0].read_text())["model"]["name"] == "llama3"
    elif target == "torchtitan":
        assert "touch" not in ast.unparse(ast.parse(result.files[0].read_bytes()))
    assert {path.name for path in tmp_path.iterdir()} == {text, "bin"}


def test_a_refusal_writes_nothing_and_names_a_command_that_works(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plan = planner.estimate("gpt2", "1x2xH100", global_batch=4, seq_len=32, pp=2, schedule="gpipe")
    with pytest.raises(InputError, match="megatron cannot run the gpipe schedule") as refusal:
        export_plan(plan, "megatron", "train.sh")
    assert not list(tmp_path.iterdir())
    assert main([*shlex.split(str(refusal.value).splitlines()[-1])[1:], "--no-validate", "--json"]) == 0
    assert main(["export", "plan.json", "--to", "megatron", "-o", "train.sh"]) == 0
    with pytest.raises(InputError, match=r"layer norms.*finds no plan either(.|\n)*--engine torch "):
        export_plan(plan, "torchtitan", "job.toml")


def test_a_job_that_its_engine_cannot_run_names_the_engines_that_can():
    with pytest.raises(InputError, match=r"fp8_recipe delayed\. These engines can: megatron, nemo, generic\.$"):
        tiny("llama", engine="torchtitan", precision="fp8", fp8_recipe="delayed")


def test_the_remedy_drops_only_what_the_trainer_lacks(tmp_path):
    with pytest.raises(InputError, match=r"in fp16(.|\n)*--seq-len 64 --optimizer adam --engine torchtitan"):
        export_plan(tiny(precision="fp16", optimizer="adam"), "torchtitan", tmp_path / "job.toml")


def test_the_options_give_commands_that_work_and_the_reasons_that_export_gives(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plan = tiny(engine="deepspeed", zero=3, loss_kernel="chunked")
    options = export_options(plan, "-my plan.json")
    assert not list(tmp_path.iterdir())
    assert [(option.target, option.as_priced) for option in options if option.as_priced] == [options[0][:2]]
    assert options[0].target == "deepspeed"
    assert {option.target: option.obstacle for option in options}["megatron"] == "megatron cannot run a chunked loss"
    plan.save("-my plan.json")
    for option in options:
        if option.command:
            assert main(shlex.split(option.command)[1:]) == 0
        else:
            with pytest.raises(InputError, match=option.obstacle):
                export_plan(plan, option.target, "out")


@pytest.mark.parametrize("engine", TRAINERS)
def test_a_device_that_the_trainer_cannot_drive_is_refused(engine, tmp_path):
    reason = f"{engine} cannot run on TPU-v5p"
    for function in (planner.plan, planner.estimate):
        with pytest.raises(InputError, match=reason):
            function(model("llama"), "1x8xTPU-v5p", engine=engine, global_batch=8, seq_len=64)
    plan = tiny(cluster="1x8xTPU-v5p")
    with pytest.raises(InputError, match=reason):
        export_plan(plan, engine, tmp_path / "out")
    assert not any(option.command for option in export_options(plan))
    assert tiny(cluster="1x8xMI300X", engine=engine).job.engine == engine


def test_the_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    tiny(zero=1).save("plan.json")
    assert main(["export", "plan.json", "--to", "DeepSpeed", "-o", "ds.json", "--json"]) == 0
    answer = json.loads(capsys.readouterr().out)
    assert answer["files"] == [str(tmp_path / "ds.json")] and answer["launch"].startswith("torchrun")
    assert "made for the engine torch" in answer["notes"][-1]
    assert main(["export", "plan.json", "--to", "megatron", "-o", "train.sh", "--slurm", "--release", "0.16.1"]) == 0
    assert capsys.readouterr().out.startswith("sbatch ") and "v0.16.1" in (tmp_path / "train.sh").read_text()
    mistakes = {"megatorn -o x": "'megatron'", "deepspeed -o plan.json": "twice", "megatron -o .": "folder"}
    for rest, message in (mistakes | {"onnx -o stages": "ONNX", "onnx -o stages --slurm": "for trainers"}).items():
        assert main(["export", "plan.json", "--to", *rest.split()]) == 2
        assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("kind", "keys", "words"),
    [
        ("llama", {"precision": "mxfp8", "tp_overlap": True}, ["MXFP8LinearConverter", "AsyncTensorParallelTransform"]),
        (
            "mixtral",
            {"precision": "nvfp4", "dispatcher": "hybridep", "ep": 4, "etp": 1},
            ["num_max_tokens_per_rank=32"],
        ),
    ],
)
def test_a_recipe_converts_its_model_and_imports_what_that_takes(kind, keys, words, tmp_path):
    plan = tiny(kind, "1x8xB200", engine="torchtitan", zero=3, tp=2, sequence_parallel=True, **keys)
    source = export_plan(plan, "torchtitan", tmp_path / "recipe.py").files[0].read_text()
    nodes = list(ast.walk(ast.parse(source)))
    imported = {alias.name for node in nodes if isinstance(node, ast.ImportFrom) for alias in node.names}
    used = {node.id for node in nodes if isinstance(node, ast.Name)}
    assert all(word in source for word in words)
    assert {name for name in used if name.endswith(("Converter", "Transform", "Dispatcher"))} <= imported


def test_torchtitans_older_release_compiles_for_async_tp(tmp_path):
    plan = tiny(engine="torchtitan", tp=2, zero=3, tp_overlap=True, compile=False)
    export_plan(plan, "torchtitan", tmp_path / "job.toml")
    job = tomllib.loads((tmp_path / "job.toml").read_text())
    assert job["parallelism"]["enable_async_tensor_parallel"] and job["compile"]["enable"]
