"""Programs that were written against release 0.1 must keep working. `tests/saved_files` does the same for its files."""

import inspect
import json
import pkgutil
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from cluster_specs import load_cluster
from planner import GraphBuilder, estimate, export, load_model, plan, validate
from planner.cli import main

RELEASED = tomllib.loads(Path(__file__).with_name("release_0_1.toml").read_text())
TINY = str(Path(__file__).parents[2] / "configs/models/tiny-llama.json")
JOB = {"global_batch": 4, "seq_len": 32}

LAYOUT = "dp tp pp cp ep etp zero zero_group micro_batch virtual_stages schedule recompute sequence_parallel"
ESTIMATE = "step_time_s tokens_per_s mfu fits allocated_gib peak_memory_gib error_range caveats"
VALIDATION = "passed max_relative_error scaled_down bytes_moved bytes_predicted"


def missing(names, present):
    return [name for name in names.split() if name not in present]


def is_optional(parameter):
    return parameter.kind is parameter.VAR_KEYWORD or parameter.default is not parameter.empty


def test_each_call_still_binds_alike():
    for name, released in RELEASED["signatures"].items():
        parameters = inspect.signature(pkgutil.resolve_name(name)).parameters.values()
        known = re.findall(r"\w+", released)
        while parameters and (last := [*parameters][-1]).name not in known and is_optional(last):
            parameters = [*parameters][:-1]
        bare = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])
        assert str(bare) == released, name


def test_each_command_still_has_its_flags(capsys):
    for command, flags in RELEASED["flags"].items():
        assert main([*command.split(), "--help"]) == 0
        assert not missing(flags, re.findall(r"-[\w-]+", capsys.readouterr().out)), command


@pytest.mark.filterwarnings("ignore::cluster_specs.InputWarning")
def test_each_name_is_still_known():
    for name in RELEASED["names"]["models"].split():
        assert load_model(name).name == name
    for engine in RELEASED["names"]["engines"].split():
        assert estimate(TINY, "1xH100", engine=engine, **JOB).job.engine == engine
    assert all(callable(getattr(GraphBuilder(), op)) for op in RELEASED["names"]["ops"].split())
    for device, names in RELEASED["devices"].items():
        for name in names.split():
            for spelt in (name, name.replace("-", "").lower(), f"NVIDIA {name.replace('-', '_')}"):
                assert load_cluster(f"1x1x{spelt}").device_at(0).name == device


def test_results_keep_their_attributes_and_keys(tmp_path, capsys):
    found = plan(TINY, "2xH100", tp=2, engine="megatron", **JOB)
    for result, names in [
        (found.layout, LAYOUT),
        (found.estimate, f"{ESTIMATE} memory_limit_gib time_by_cause_s memory_by_kind_gib"),
        (found.search, "status gap objective space seconds"),
        (found.ops()[0], "name op layers input_layouts output_layouts input_shapes output_shapes flops nbytes"),
        (found.ops()[0], "forward_s backward_s collectives communication_nbytes communication_s"),
        (validate(found), f"{VALIDATION} verified reason peak_bytes peak_bytes_predicted layer_times devices stages"),
    ]:
        assert not missing(names, dir(result))

    def printed(*words):
        assert main([*words, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    found.save(saved := str(tmp_path / "plan.json"))
    report = printed("report", saved, "--tokens", "1B")
    for figures, keys in [
        (report, "search validation runners_up why alternatives passes ops"),
        (report["layout"], LAYOUT),
        (report["estimate"], ESTIMATE),
        (report["training"], "days cost"),
        (printed("validate", saved), VALIDATION),
        (printed("compare", saved, saved), "plans difference"),
        (printed("export", saved, "--to", "megatron", "-o", str(tmp_path / "train.sh")), "release files launch notes"),
        (printed("inspect", TINY), "parameters forward_matmul_flops unsupported_ops"),
        (printed("cluster", "show", "2xH100"), "devices memory_gib intra_node_bytes_per_s inter_node_bytes_per_s"),
    ]:
        assert not missing(keys, figures)


@pytest.mark.parametrize("engine", RELEASED["names"]["engines"].split())
def test_estimate_keeps_the_layout_that_it_takes_by_default(engine):
    layout = estimate(TINY, "2xH100", engine=engine, **JOB).layout
    assert (layout.dp, layout.zero, layout.micro_batch, layout.recompute) == (2, 0, 1, "none")


@pytest.mark.parametrize(
    ("engine", "layout", "target", "file"),
    [
        ("nemo", {"tp": 2}, "megatron", "train.sh"),
        ("nemo", {"pp": 2}, "deepspeed", "config.json"),
        ("generic", {"zero": 3}, "torchtitan", "job.toml"),
    ],
)
def test_an_engines_own_kernels_do_not_stop_the_export_to_another(engine, layout, target, file, tmp_path):
    exported = export(estimate(TINY, "2xH100", engine=engine, **layout, **JOB), target, tmp_path / file)
    assert (tmp_path / file).exists()
    assert any(f"made for the engine {engine}" in note for note in exported.notes)


def test_switching_off_one_fusion_of_torchtitan_means_no_compile():
    found = estimate(TINY, "2xH100", engine="torchtitan", passes={"fuse_elementwise": False}, **JOB)
    assert not found.job.value("compile")


OWN_OPS = """
from spmd_rules import Mesh, TensorSpec, infer_forward, register_rule

register_rule("overlay", "a b -> b a")
from planner import GraphBuilder, estimate, register_op, validate

assert infer_forward("overlay", Mesh((2,)), [TensorSpec((4, 6))]).outputs[0].shape == (6, 4)
register_op("softplus", "b h -> b", kernel=lambda x: x.sum(1), gradient=lambda dy, x: dy[:, None] + 0 * x)
b = GraphBuilder()
y = b.softplus(b.linear(b.input("x", ("batch", 4)), 6, "fc"))
assert len(y.shape) == 1 and validate(estimate(b.build(y), "2xH100", global_batch=4)).passed
"""


def test_a_programs_own_op_may_have_a_name_that_was_built_in_later():
    subprocess.run([sys.executable, "-c", OWN_OPS], check=True, cwd=Path(__file__).parents[2])


@pytest.mark.parametrize(
    ("model", "chosen"),
    [
        ("llama-3-8b", {"zero": 1}),
        ("llama-3-8b", {"zero": 3, "cuda_graphs": "full"}),
        ("mixtral-8x7b", {"zero": 3, "ep": 8, "dispatcher": "hybridep"}),
    ],
)
def test_a_job_file_of_torchtitan_does_without_what_the_search_may_now_choose(model, chosen, tmp_path):
    found = estimate(model, "8xH100", engine="torchtitan", **chosen)
    exported = export(found, "torchtitan", tmp_path / "job.toml")
    assert exported.release == "torchtitan 0.2.2"
    assert any("so the export is of" in note and "the prediction is" in note for note in exported.notes)
    parallelism = tomllib.loads((tmp_path / "job.toml").read_text())["parallelism"]
    assert parallelism["data_parallel_shard_degree"] == 8 and "expert_parallel_comm_backend" not in parallelism
    assert export(found, "torchtitan", tmp_path / "recipe.py").release != exported.release


def test_run_says_how_to_keep_the_search_from_an_offload_that_it_cannot_do(tmp_path, capsys):
    estimate(TINY, "2xH100", zero=3, offload="optimizer,parameters", **JOB).save(saved := str(tmp_path / "plan.json"))
    assert main(["run", saved]) == 2
    assert "Plan with --offload none." in capsys.readouterr().err
