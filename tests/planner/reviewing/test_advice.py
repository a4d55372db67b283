"""The prediction, the diagnosis and the edits."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import planner
from cluster_specs import load_cluster
from planner.reviewing.edits import Editor, in_sentence
from planner.reviewing.files import Files
from planner.reviewing.review import graph_named
from planner.reviewing.settling import Circumstances, read

JOBS = Path(__file__).parent / "jobs"
OUT_OF_MEMORY = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 80.00 GiB "
    "of which 1.00 GiB is free. Including non-PyTorch memory, this process has {process} GiB memory in use. Of the "
    "allocated\nmemory 50.00 GiB is allocated by PyTorch, and {idle} GiB is reserved by PyTorch but unallocated."
)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(JOBS, tmp_path / "jobs"))


@pytest.fixture
def no_search(monkeypatch):
    def refuse(*_, **__):
        raise planner.NoPlanFitsError("not searched")

    monkeypatch.setattr("planner.api.plan", refuse)


def price(files, cluster, **keys):
    """Price the files and no more."""
    reading = read(Files(files, {}).documents)
    return Circumstances(graph_named(reading.model), load_cluster(cluster), keys).settle(reading).plan


def follow(advice, text):
    """Edit a file as a person would, from the words alone."""
    for verb, items, section in re.findall(
        r"(add|remove|change|set) ((?:`.*?`(?:, | and | to )?)+)(?: under (\S+]))?", advice
    ):
        for first, second in re.findall(r"`(.*?)`(?: to `(.*?)`)?", items):
            text = with_setting(text, first, section) if verb == "set" else with_flags(text, verb, first, second)
    return text


def with_flags(script, verb, first, second):
    if verb == "add":
        return f"{script.rstrip()} {first}\n" if first.startswith("--") else f"{first}\n{script}"
    for flag in re.split(" (?=--)", first):
        assert flag in script
        script = script.replace(flag, second)
    return script


def with_setting(text, setting, section):
    key = re.escape(re.split(" = |: ", setting)[0])
    if setting.startswith("config."):
        return text.replace("    return config", f"    {setting}\n    return config")
    if "SFTConfig(" in text:
        return re.sub(rf"\b{key} ?= ?\w+,", "", text).replace("SFTConfig(", f"SFTConfig({setting},")
    text = re.sub(rf"(?m)^{key}\b.*\n", "", text)
    return (
        text.replace(section, f"{section}\n{setting}")
        if section and section in text
        else f"{text}\n{section}\n{setting}\n"
    )


@pytest.mark.parametrize(
    ("name", "cluster"),
    [
        ("pretrain.sh", "2x8xH100"),
        pytest.param("titan.toml", "8xA100", marks=pytest.mark.slow),
        ("axolotl.yml", "1xA100"),
        pytest.param("finetune.py.txt", "1xA100", marks=pytest.mark.slow),
    ],
)
def test_following_each_edit_gives_the_step_that_was_promised(name, cluster):
    text = Path(name).read_text().replace("$TP ", "4 ")
    Path(name := name.removesuffix(".txt")).write_text(text)
    result = planner.review(name, cluster=cluster)
    assert len(result.changes) >= 2
    promises = [(change.edit, change.plan) for change in (*result.changes, result.towards_best)]
    for advice, promised in promises:
        Path(name).write_text(follow(advice, text))
        assert price([name], cluster).estimate.step_time_s == pytest.approx(promised.estimate.step_time_s, rel=1e-3)
    assert all(
        plan.estimate.safe and plan.estimate.step_time_s < result.plan.estimate.step_time_s for _, plan in promises
    )


def edits_for(name, cluster, **keys):
    documents = Files([name], {}).documents
    plan = price([name], cluster)
    return in_sentence(Editor(read(documents), plan).edits_for(price([name], cluster, **keys)), names_files=False)


def test_an_edit_brings_what_the_trainer_requires_with_it():
    """Megatron-LM asserts the number of connections, and torchtitan refuses async TP without the compiler."""
    script = Path("pretrain.sh").read_text().replace("${TP:-4}", "1")
    Path("a.sh").write_text(script)
    assert "add `export CUDA_DEVICE_MAX_CONNECTIONS=1`" in edits_for("a.sh", "2x8xH100", tp=2)
    Path("a.sh").write_text(f"export CUDA_DEVICE_MAX_CONNECTIONS=1\n{script}")
    assert "CONNECTIONS" not in edits_for("a.sh", "2x8xH100", tp=2)
    assert "remove `export CUDA_DEVICE_MAX_CONNECTIONS=1`" in edits_for("a.sh", "2x8xH100", zero=3)
    assert "`enable = true` under [compile]" in edits_for("titan.toml", "8xH100", tp_overlap=True)


def test_an_old_megatron_is_advised_no_flag_that_it_may_lack():
    Path("a.sh").write_text(Path("pretrain.sh").read_text().replace("--bf16", "--bf16 --data-impl mmap"))
    assert edits_for("a.sh", "2x8xH100", tp_overlap=True, micro_batch=4) == (
        "change `--micro-batch-size 2` to `--micro-batch-size 4`"
    )


def test_an_old_job_file_of_torchtitan_is_advised_no_section_that_its_release_lacks():
    text = "[model]\nname = 'qwen3'\nflavor = '0.6B'\n[training]\ntensor_parallel_degree = 2\ncompile = false\n"
    Path("a.toml").write_text(text)
    assert edits_for("a.toml", "8xH100", tp_overlap=True) == "set `compile = true` under [training]"


def test_the_best_plan_leaves_out_a_switch_that_only_the_generic_engine_priced():
    text = "base_model: Qwen/Qwen2.5-0.5B\ndeepspeed: zero.json\ncontext_parallel_size: 2\noptimizer: adamw_8bit\n"
    Path("a.yml").write_text(f"{text}micro_batch_size: 2")
    result = planner.review("a.yml", cluster="2xA100")
    assert (result.plan.job.engine, result.best.job.engine) == ("generic", "deepspeed")


def test_a_recipe_is_advised_assignments_that_give_what_was_promised(no_search):
    text = Path("recipe.py.txt").read_text().replace("def base():", 'def base():\n    build_model_config("0.6B")')
    text = "from torchtitan.models.qwen3 import build_model_config\n" + text.replace(
        "wide()", "wide() -> Trainer.Config"
    )
    Path("a.py").write_text(text)
    Path("a.sh").write_text("torchrun --nproc-per-node 8 -m torchtitan.train --config wide")
    change = planner.review(["a.py", "a.sh"], cluster="8xH100").changes[0]
    Path("a.py").write_text(follow(change.edit, text))
    assert "`config." in change.edit and price(["a.py", "a.sh"], "8xH100").estimate == change.plan.estimate


def test_the_command_saves_a_job_that_estimate_prices_alike(cli):
    shutil.copytree(JOBS, ".", dirs_exist_ok=True)
    figures = cli("review sft.yaml --cluster 2xA100 -o job.yaml --best best.json --json").json
    again = cli("estimate qwen2.5-0.5b --cluster 2xA100 --job job.yaml --json").json
    assert (figures["layout"], figures["estimate"]) == (again["layout"], again["estimate"])
    assert figures["job"]["global_batch"] == 16 and planner.Plan.load("best.json").job.engine == "deepspeed"
    assert figures["changes"][0]["edit"].startswith(("in zero.json, ", "in sft.yaml, "))
    bare = cli("review zero.json")
    assert bare.status == 0 and "Give --cluster" in bare.out and "zero 3" in bare.words


@pytest.mark.parametrize(("link", "words"), [("inter_node", "the network between nodes at 1/40"), (None, "within")])
def test_a_slow_job_is_traced_to_the_link_that_was_slowed(link, words, no_search):
    Path("a.sh").write_text(Path("pretrain.sh").read_text().replace("${TP:-4}", "1").replace("size 64", "size 32"))
    plan = price(["a.sh"], "2x8xH100")
    (nodes,) = plan.cluster.node_groups
    if link:
        nodes = replace(nodes, inter_node=replace(nodes.inter_node, bytes_per_s=nodes.inter_node.bytes_per_s / 40))
    step_s = replace(plan, cluster=replace(plan.cluster, node_groups=(nodes,))).estimate.step_time_s
    Path("a.log").write_text(f" iteration 2/9 | elapsed time per iteration (ms): {1000 * step_s:.1f} |\n")
    result = planner.review(["a.sh", "a.log"], cluster="2x8xH100")
    assert result.is_healthy == (link is None) and words in " ".join(result.findings)


def test_a_job_that_is_too_large_gets_the_cheapest_safe_change_first(no_search):
    Path("a.yaml").write_text(
        "model_name_or_path: /far/away/Qwen2.5-1.5B-Instruct\nbf16: true\nmax_length: 4096\n"
        "per_device_train_batch_size: 16"
    )
    Path("oom.txt").write_text(OUT_OF_MEMORY.format(process=79, idle=0.5))
    result = planner.review(["a.yaml", "oom.txt"], cluster="1xA100")
    times = [change.plan.estimate.step_time_s for change in result.changes]
    assert not result.plan.estimate.fits and times and times == sorted(times)
    assert all(change.plan.estimate.safe and change.plan.job.global_batch == 16 for change in result.changes)
    assert re.search(r"need [\d.]+ GiB: [\d.]+ GiB of activations", str(result).replace("\n  ", " "))
    json.dumps(result.to_dict(), allow_nan=False)


def test_a_job_that_ran_out_although_it_should_fit_is_given_less_still(no_search):
    Path("oom.txt").write_text(OUT_OF_MEMORY.format(process=79, idle=0.5))
    result = planner.review(["axolotl.yml", "oom.txt"], cluster="1xA100")
    assert result.plan.estimate.safe and not result.is_safe and result.changes
    assert all(
        each.plan.estimate.peak_memory_gib <= 0.92 * result.plan.estimate.peak_memory_gib for each in result.changes
    )


@pytest.mark.parametrize(
    ("process", "idle", "words"), [(60, 0.5, "Other processes held 19.0 GiB"), (79, 20, "fragmentation")]
)
def test_the_message_alone_may_name_the_cause(process, idle, words):
    Path("oom.txt").write_text(OUT_OF_MEMORY.format(process=process, idle=idle))
    (held, cause) = planner.review("oom.txt").findings
    assert "50.0 GiB of tensors" in held and words in cause


def test_a_layout_that_the_engine_lacks_is_priced_for_any_trainer_and_says_so():
    Path("a.yml").write_text("base_model: Qwen/Qwen2.5-0.5B\nsequence_len: 512\ntensor_parallel_size: 2\nbatch_size: 2")
    result = planner.review("a.yml", cluster="2xA100")
    assert (result.plan.job.engine, result.plan.layout.tp, result.changes) == ("generic", 2, [])
    assert any("well-tuned trainer" in line for line in result.unread) and result.best.job.engine == "transformers"


def test_recompute_is_advised_in_code_where_no_file_can_say_it(no_search):
    Path("ds.json").write_text(
        '{"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": true}, "zero_optimization": {"stage": 3}}'
    )
    result = planner.review("ds.json", "llama-2-7b", "8xA100", seq_len=16384)
    assert not result.is_safe and result.changes[0].plan.layout.recompute == "full"
    assert result.changes[0].edit == "in your training script, call `model.gradient_checkpointing_enable()`"
