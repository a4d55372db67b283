"""Export a random plan, read the export back, and get the same job at the same price."""

import random
from contextlib import suppress

import pytest

import planner
from cluster_specs import InputError, load_cluster
from planner.plans.exporting import export_options
from planner.program.switches import SWITCHES, Kind
from planner.reviewing.files import Files
from planner.reviewing.review import graph_named
from planner.reviewing.settling import Circumstances, open_keys, read
from planner.trainers import EXPORTS, engine_named, exporter_named
from tests.planner.trainers.trainer_plans import model

CLUSTER = load_cluster("2x8xB200")
_OTHER_VALUES = {
    "tp": [1, 1, 2, 4],
    "pp": [1, 1, 2, 4],
    "cp": [1, 1, 2],
    "ep": [1, 2, 4],
    "etp": [None, 1],
    "zero_group": [None, None, 4],
    "micro_batch": [1, 2, 4],
    "virtual_stages": [None, None, 2],
    "recompute_layers": [None, None, 1],
    "layer_split": [None, (3, 5), (1, 2, 3, 2)],
    "lora_rank": [None, 4],
    "lora_targets": [None, "q,v"],
    "mtp_layers": [None, 1],
}
KINDS = {
    "megatron": ["llama", "gpt2", "mistral", "qwen2", "qwen3", "mixtral", "qwen3-moe", "deepseek"],
    "torchtitan": ["llama-3.1", "qwen3", "qwen3-moe", "deepseek"],
    "deepspeed": ["llama", "mixtral"],
    "transformers": ["llama", "qwen3"],
}


def random_plans(engine, kind, count):
    """Walk over all that the trainer's declaration has, a few keys at a time, so that a new switch is tried too."""
    trainer, graph, rng = engine_named(engine), model(kind), random.Random(f"{engine} {kind}")
    choices = {key: own for key, own in _OTHER_VALUES.items() if key in SWITCHES and trainer.has(key)}
    choices |= {key: [None, *trainer.values(key)] for key, row in SWITCHES.items() if not isinstance(row.values, Kind)}
    keys = {
        "engine": engine,
        "zero": 1 if engine == "megatron" else 3,
        "global_batch": 64,
        "seq_len": 256 if kind != "gpt2" else 64,
    }
    keys["sequence_parallel"] = engine in ("megatron", "torchtitan")
    while count:
        trial = keys | {key: rng.choice(choices[key]) for key in rng.sample(sorted(choices), 3)}
        # An export does not spell what has nothing to act on.
        for needed, others in {
            "pp": ("schedule", "virtual_stages"),
            "tp": ("tp_overlap",),
            "zero": ("zero_group",),
        }.items():
            if trial.get(needed) in (None, SWITCHES[needed].default):
                trial = {key: value for key, value in trial.items() if key not in others}
        with suppress(InputError):
            plan = planner.estimate(graph, CLUSTER, **trial)
            option, keys = export_options(plan)[0], trial
            if option.as_priced and option.command and rng.random() < 0.2:
                count -= 1
                yield plan, option.command.split()[-1]


def read_back(plan, path):
    engine, exported = plan.job.engine, planner.export(plan, plan.job.engine, path)
    reading = read(Files(exported.files, {}).documents)
    # The user gives what the export's notes say is set in code, or is in the checkpoint.
    release = next(each for each in exporter_named(engine).releases if each.release == exported.release)
    in_code = {key for key, row in release.flags.rows.items() if row is None and engine != "transformers"}
    in_code |= {"flash_attention"} if engine == "torchtitan" else set()  # none of its kernels stores the scores
    given = {key: value for key, value in plan.job.switches if key in in_code or value == "int4"}
    if engine == "deepspeed":
        given |= {"seq_len": plan.job.seq_len} | ({"recompute": plan.layout.recompute} if plan.layout.pp == 1 else {})
    assert reading.engine == engine and not open_keys(reading, given, CLUSTER.devices)
    graph = graph_named(reading.model) if engine in ("megatron", "torchtitan") else model(plan.graph.name)
    return Circumstances(graph, CLUSTER, given).settle(reading)


def check(engine, kind, count, folder):
    for index, (plan, name) in enumerate(random_plans(engine, kind, count)):
        back = read_back(plan, folder / str(index) / name)
        ours, theirs = (
            {
                **each.layout.to_dict(),
                "zero": each.layout.zero if each.layout.dp * each.layout.cp > 1 else "of a lone replica",
                "sizes": (each.job.engine, each.job.global_batch, each.job.seq_len, each.job.precision),
                "parameters": each.graph.parameter_count(),
                "step_time_s": pytest.approx(each.estimate.step_time_s, rel=1e-9),
                "peak_memory_gib": pytest.approx(each.estimate.peak_memory_gib, rel=1e-9),
            }
            for each in (plan, back.plan)
        )
        plain = {key: getattr(value, "expected", value) for key, value in theirs.items()}
        assert plain == ours, (index, plan.layout, set(plan.job.switches) ^ set(back.plan.job.switches), back.notes)


def test_every_trainer_that_exports_is_read_back():
    assert KINDS.keys() == EXPORTS.keys()


@pytest.mark.parametrize(("engine", "kind"), [(engine, kind) for engine, kinds in KINDS.items() for kind in kinds[:1]])
def test_an_export_reads_back_as_the_same_job_and_price(engine, kind, tmp_path):
    check(engine, kind, 3, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(("engine", "kind"), [(engine, kind) for engine, kinds in KINDS.items() for kind in kinds])
def test_many_exports_read_back(engine, kind, tmp_path):
    check(engine, kind, 25, tmp_path)
