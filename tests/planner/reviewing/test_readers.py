"""Each kind of file, as people write it."""

import shutil
import tracemalloc
from pathlib import Path

import pytest

import planner
from cluster_specs import InputError
from planner.reviewing.files import Files
from planner.reviewing.settling import read
from planner.trainers.flag_table import FlagTable
from planner.trainers.megatron import reader as megatron

JOBS = Path(__file__).parent / "jobs"
MEGATRON = "torchrun --nproc_per_node 8 pretrain_gpt.py --num-layers 30 --micro-batch-size 1 --seq-length 8 --bf16"
TITAN = "[training]\nseq_len = 8\nlocal_batch_size = 8\n"
TRAINER = "per_device_train_batch_size: 2\nbf16: true\n"


@pytest.fixture
def review(tmp_path, monkeypatch):
    """Review texts, each under its name with `_` for the dot, beside copies of the sample jobs."""
    monkeypatch.chdir(shutil.copytree(JOBS, tmp_path / "jobs"))

    def run(*names, **texts):
        for name, text in texts.items():
            Path(name.replace("_", ".")).write_text(text)
        return planner.review([*names, *(name.replace("_", ".") for name in texts)])

    return run


def holds(result, **keys):
    assert {key: result.read.get(key) for key in keys} == keys


def test_a_slurm_script_of_megatron(review):
    result = review("pretrain.sh")
    holds(result, engine="megatron", devices=16, tp=4, zero=0, recompute="full", recompute_layers=None, global_batch=64)
    assert result.account.assumed["$TP"] == 4 and not result.unread


@pytest.mark.parametrize(
    ("flags", "keys"),
    [
        ("--fp8-format e4m3", {"precision": "fp8"}),
        ("--recompute-activations", {"recompute": "selective"}),
        ("--recompute-granularity full --recompute-method block --recompute-num-layers 3", {"recompute_layers": 3}),
        ("--tensor-model-parallel-size=2", {"tp": 2, "global_batch": 4}),
        ("--context-parallel-size 2 --cp-comm-type a2a", {"context_style": "all-to-all"}),
        ("--use-distributed-optimizer --num-distributed-optimizer-instances 2", {"zero": 1, "zero_group": 4}),
        ("--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 5", {"virtual_stages": 3}),
        ("--deepspeed --zero-stage 2", {"engine": "megatron", "zero": 2}),
        ("--fp8-format hybrid --fp8-recipe mxfp8", {"precision": "mxfp8", "fp8_recipe": None}),
        (
            "--fp8-format e4m3 --fp8-recipe blockwise --fp8-param-gather",
            {"fp8_recipe": "blockwise", "low_precision_weights": True},
        ),
        ("--num-experts 8 --moe-token-dispatcher-type flex --moe-enable-deepep", {"dispatcher": "deepep"}),
        ("--recompute-granularity selective --recompute-modules mlp layernorm", {"recompute_modules": ("norm", "mlp")}),
        ("--cuda-graph-impl transformer_engine --cuda-graph-scope attn", {"cuda_graphs": "partial"}),
        ("--use-megatron-fsdp --tp-comm-overlap", {"zero": 3, "tp_overlap": True, "dp_overlap": False}),
        ("--transformer-impl local", {"flash_attention": False}),
        ("", {"tp": 1, "pp": 1, "cp": 1, "ep": 1}),
        ("--activations-checkpoint-method uniform", {"recompute": "full", "flash_attention": None}),
        ("--deepspeed --use-flash-attn-v2 --ds-sequence-parallel-size 4", {"cp": 4, "flash_attention": True}),
        ("--language-model-type mistral --decoder-seq-length 64", {"seq_len": 64}),
    ],
)
def test_megatrons_flags(review, flags, keys):
    holds(review(paste_txt=f"$ {MEGATRON} \\ \n  {flags}"), **keys)


@pytest.mark.parametrize(
    ("flags", "split"),
    [
        ("--account-for-embedding-in-pipeline-split --account-for-loss-in-pipeline-split", (7, 8, 8, 7)),
        ("--decoder-last-pipeline-num-layers 6", (8, 8, 8, 6)),
        ("--pipeline-model-parallel-layout 'Et*6|(tttt|)*6,L'", (6, 4, 4, 4, 4, 4, 4, 0)),
    ],
)
def test_megatrons_uneven_stages(review, flags, split):
    holds(review(a_sh=f"{MEGATRON} --pipeline-model-parallel-size 4 {flags}"), layer_split=split)


@pytest.mark.parametrize(
    ("start", "devices"),
    [
        ("#SBATCH -N 4 --ntasks-per-node=8 # or -N 2\n#SBATCH --gpus-per-task=1\nsrun python", 32),
        ("#SBATCH --gpus=h100:16\nsrun python", 16),
        ("srun -N1 -n1 hostname\nsrun -N2 --gres=gpu:4 python", 8),
        ("#SBATCH --nodes=2\nsrun python", None),
    ],
)
def test_slurm_tells_the_gpus(review, start, devices):
    holds(review(a_sh=f"{start} pretrain_gpt.py --micro-batch-size 1"), devices=devices)


def test_the_options_of_sbatch_override_the_header(review):
    holds(review(a_sh="sbatch --nodes 4 pretrain.sh"), devices=32, tp=4)


def test_flags_that_are_not_seen_are_not_taken_to_be_off(review):
    assert review(a_sh="python pretrain_gpt.py $MEGATRON_PARAMS").read == {"engine": "megatron"}


def test_megatron_deepspeed_has_its_json_and_its_own_flags(review):
    shape = "--hidden-size 64 --num-attention-heads 8 --num-key-value-heads 2 --vocab-size 99"
    Path("a.sh").write_text(f"{MEGATRON} {shape} --deepspeed --deepspeed_config zero.json --zero-stage 1")
    result = review("a.sh")
    holds(result, engine="megatron", zero=3, offload=("optimizer",))
    assert result.account.assumed["flash_attention"] is False and "Megatron-DeepSpeed" in result.unread[0]
    assert read(Files(["a.sh"], {}).documents).model.kv_heads == 2


def test_a_new_row_of_the_table_is_read(review, monkeypatch):
    rows = {**megatron.FLAGS.rows, "compile": {False: {}, True: {"jit-everything": True, "jit-level": 2}}}
    monkeypatch.setattr(megatron, "FLAGS", FlagTable(rows))
    holds(review(a_sh=f"{MEGATRON} --jit-everything --jit-level 2"), compile=True)
    assert "--jit-level 3 is not modelled" in review(a_sh=f"{MEGATRON} --jit-everything --jit-level 3").unread


def test_what_bears_on_cost_and_is_not_modelled_is_listed(review):
    result = review(a_sh=f"{MEGATRON} --rampup-batch-size 8 8 100 --lr 1e-4 --no-rope-fusion $EXTRA_ARGS")
    assert result.unread == [
        "a.sh: $EXTRA_ARGS may hold further flags",
        "--rampup-batch-size 8 8 100 is not modelled",
        "--no-rope-fusion is not modelled",
    ]


def test_a_value_that_cannot_be_known_is_asked_for(review):
    Path("a.sh").write_text((JOBS / "pretrain.sh").read_text().replace("${TP:-4}", "$1"))
    result = planner.review("a.sh", cluster="2x8xH100")
    assert "tp" not in result.read and result.plan is None
    assert result.missing == [
        "Give the script's $1, as in --set 1=VALUE, or add a file with the line that starts the script. Or give --tp."
    ]
    assert result.unread == ["tp: --tensor-model-parallel-size depends on $1"]
    holds(planner.review("a.sh", variables={1: 2}), tp=2)


def test_a_log_fills_in_a_script_and_is_noticed_if_it_is_of_another_job(review):
    script = (JOBS / "pretrain.sh").read_text()
    result = review("pretrain.log", a_sh=script.replace("${TP:-4}", "$(cat tp)"))
    holds(result, tp=4, precision="bf16", zero=0)
    assert (result.measured.status, result.measured.step_time_s, result.measured.memory_gib) == ("ok", 0.51, 3)
    assert not result.unread
    other = review("pretrain.log", a_sh=script.replace("${TP:-4}", "2"))
    assert other.read["tp"] == 2 and other.account.is_log_of_other_job


@pytest.mark.parametrize(
    ("toml", "keys"),
    [
        ("fp8_linear = 'dynamic'\nsequence_parallel_degree = 2", {"precision": "fp8", "tp": 2, "cp": 1}),
        ("mixed_precision_reduce = 'bfloat16'", {"gradient_dtype": "bf16"}),
        ("[activation_checkpoint]\nmode = 'FULL'", {"recompute": "full"}),
        ("[activation_checkpoint]\nmode = 'none'", {"recompute": "none", "micro_batch": 8}),
        (
            "tensor_parallel_degree = 2\ncompile = true\n[float8]\nenable_float8_linear = true",
            {"tp": 2, "compile": True, "precision": "fp8"},
        ),
        (
            "[parallelism]\ndata_parallel_replicate_degree = 4\ndata_parallel_shard_degree = 1",
            {"zero": 0, "devices": 4, "global_batch": 32},
        ),
        (
            "[parallelism]\ndata_parallel_replicate_degree = 2\ndata_parallel_shard_degree = 4",
            {"zero": 3, "zero_group": 4},
        ),
        (
            "[parallelism]\npipeline_parallel_degree = 2\ndata_parallel_shard_degree = 2\n"
            "pipeline_parallel_microbatch_size = 2",
            {"micro_batch": 2, "global_batch": 16},
        ),
    ],
)
def test_torchtitans_job_files(review, toml, keys):
    holds(review(a_toml=TITAN + toml), engine="torchtitan", **keys)


def test_torchtitans_launch_line_overrides_the_file_that_it_names(review):
    result = review(a_sh="NGPU=8 CONFIG_FILE=titan.toml ./run_train.sh --training.seq-len=512 --compile.enable")
    holds(result, seq_len=512, compile=True, tp=2, devices=8, recompute="full")


def test_a_recipe_of_torchtitan(review):
    recipe = (JOBS / "recipe.py.txt").read_text() + "\nopen('ran', 'w')\n"
    line = "torchrun --nproc-per-node 8 -m torchtitan.train --module a --config wide"
    holds(review(a_py=recipe, a_sh=line), seq_len=4096, micro_batch=2, recompute="none", tp=4, global_batch=4)
    assert not Path("ran").exists()


RECIPE = """from torchtitan.models.llama3 import {builder}
def job() -> Trainer.Config:
    parallelism = {parallelism}
    model = {builder}("70B")
    return Trainer.Config(parallelism=parallelism, {more})
"""


@pytest.mark.parametrize(
    ("builder", "more", "keys"),
    [
        (
            "build_model_config",
            "model=model, activation_remat=FullActivationRematConfig()",
            {"recompute": "full", "compile": True},
        ),
        (
            "model_registry",
            "model_spec=model, activation_checkpoint=FullAC.Config(), loss=ChunkedLossWrapper.Config()",
            {"recompute": "full", "loss_kernel": "chunked"},
        ),
        (
            "model_registry",
            "model_spec=model, training=TrainingConfig(local_batch_size=2, seq_len=64), "
            "activation_checkpoint=ActivationCheckpointConfig(mode='none'), compile=CompileConfig(enable=True), "
            "model_converters=Container.Config(converters=[Float8LinearConverter.Config()])",
            {"recompute": "none", "precision": "fp8", "micro_batch": 2, "seq_len": 64, "compile": True},
        ),
    ],
)
def test_the_recipes_of_each_release(review, builder, more, keys):
    result = review(a_py=RECIPE.format(builder=builder, parallelism="Config(tensor_parallel_degree=8)", more=more))
    holds(result, tp=8, **keys)
    assert result.account.model == "llama-3.1-70b" and not result.unread


def test_what_a_recipe_takes_from_elsewhere_is_not_guessed(review):
    result = review(a_py=RECIPE.format(builder="build_model_config", parallelism="choose()", more=""))
    assert "tp: parallelism.tensor_parallel_degree depends on choose()" in result.unread
    text = "from torchtitan import x\ndef job() -> Trainer.Config:\n  c = x()\n  c.training.max_context_length = 8\n"
    result = review(a_py=text)
    assert (result.read, result.account.assumed) == ({"engine": "torchtitan", "seq_len": 8}, {})
    assert result.unread == ["a.py: job starts from a recipe in another file, which is not read"]


def test_the_log_of_a_torchtitan_that_counts_tokens(review):
    log = """Building device mesh with parallelism: pp=1, dp_replicate=1, dp_shard=4, cp=1, tp=2, ep=1
    Model llama3 8B size: 8,030,261,248 total parameters
    Applied FullActivationRematConfig to 32 transformer blocks.
    Trainer is initialized with 128 tokens per DP rank, 1024 tokens per train step, maximum context length 64,"""
    result = review(a_log=log)
    holds(result, devices=8, tp=2, seq_len=64, micro_batch=2, global_batch=16, recompute="full", compile=None)
    assert result.account.model == "llama-3.1-8b"


def test_the_log_of_torchtitan(review):
    steps = [
        f"[rank0]:\x1b[31mstep: {n}  \x1b[32mloss: 9.1  memory: {n}.50GiB(9%)  tps: {tps}  mfu: 9%"
        for n, tps in ((1, "90"), (10, "4,096"))
    ]
    measured = review("titan.toml", a_log="\n".join(steps)).measured
    assert (measured.step_time_s, measured.memory_gib, measured.memory_kind) == (8 * 2048 / 8 / 4096, 10.5, "reserved")


def test_the_trainers_settings_fill_in_the_json_that_they_name(review):
    result = review("sft.yaml")
    holds(result, engine="deepspeed", zero=3, offload=("optimizer",), precision="bf16", micro_batch=2, devices=None)
    Path("zero.json").unlink()
    assert "sft.yaml names zero.json, which was not found. Give that file too" in review("sft.yaml").unread


def test_a_buffer_of_deepspeed_is_listed_unless_it_has_its_default_size(review):
    sizes = '"reduce_bucket_size": 2e8, "allgather_bucket_size": 5e8, "sub_group_size": "auto"'
    (line,) = review(a_json=f'{{"zero_optimization": {{"stage": 2, {sizes}}}}}').unread
    assert line.startswith("zero_optimization.reduce_bucket_size: 200000000 is not modelled")


def test_a_json_that_the_script_writes(review):
    script = 'Z=2\ncat <<E > $OUT/ds.json\n{"train_batch_size": 64, "zero_optimization": {"stage": $Z}}\nE\n'
    result = review(a_sh=script + "deepspeed --include localhost:0,1,2,3 train.py --deepspeed_config $OUT/ds.json")
    holds(result, zero=2, devices=4, global_batch=64, micro_batch=16)


@pytest.mark.parametrize(
    ("texts", "keys"),
    [
        (
            {"a_yaml": TRAINER + "fsdp: shard_grad_op auto_wrap offload"},
            {"zero": 2, "offload": ("optimizer", "parameters")},
        ),
        (
            {"a_yaml": TRAINER + "dtype: bfloat16\nuse_liger_kernel: true"},
            {"master_weights": False, "loss_kernel": "chunked"},
        ),
        (
            {"a_yaml": TRAINER + "use_peft: true\nlora_r: 4\nload_in_4bit: true"},
            {"lora_rank": 4, "quantization": "nf4"},
        ),
        ({"a_yaml": TRAINER + "use_peft: false\nlora_r: 4"}, {"lora_rank": None}),
        (
            {
                "a_sh": "trl dpo --model_name_or_path m --max_length 64 --num_processes 2 "
                "--per_device_train_batch_size 3"
            },
            {"objective": "dpo", "global_batch": 6},
        ),
        (
            {
                "a_yaml": "cutoff_len: 9\nfinetuning_type: full\npure_bf16: true",
                "a_sh": "CUDA_VISIBLE_DEVICES=0,1 llamafactory-cli train a.yaml cutoff_len=7",
            },
            {"seq_len": 7, "devices": 2, "master_weights": False, "lora_rank": None},
        ),
        (
            {
                "a_sh": "torchrun t.py --gradient_checkpointing --fsdp full_shard --fsdp_config f.json",
                "f_json": '{"cpu_offload": true}',
            },
            {"offload": ("optimizer", "parameters")},
        ),
        ({"a_txt": TRAINER}, {"micro_batch": 2}),
        ({"a_sh": "trl sft --no_gradient_checkpointing"}, {"recompute": "none"}),
        ({"a_yaml": TRAINER + "train_type: full\nlora_rank: 8"}, {"lora_rank": None}),
        ({"a_yaml": TRAINER + "lora_enable: true\nlora_r: 4\nbits: 4"}, {"lora_rank": 4, "quantization": "nf4"}),
        (
            {"a_yaml": "model: m\npeft_config: {name: lora, r: 4}\ndist_config: {name: fsdp2}\nmicro_batch_size: 3"},
            {"lora_rank": 4, "zero": 3, "micro_batch": 3},
        ),
    ],
)
def test_the_stacks_on_the_trainer(review, texts, keys):
    holds(review(**texts), engine="transformers", **keys)


@pytest.mark.parametrize(
    ("more", "key", "value"),
    [
        ("lora_target_modules: 'layers.[\\d]+.(mlp|self_attn).(up|q|v)_proj'", "lora_targets", ("up", "q", "v")),
        ("model_name_or_path: someone/Llama-2-7B-GPTQ", "quantization", "int4"),
        ("beta: 0.1", "objective", "dpo"),
        ("beta: 0.1\nnum_generations: 8", "objective", None),
    ],
)
def test_what_the_settings_only_suggest_is_listed_as_assumed(review, more, key, value):
    result = review(a_yaml=f"{TRAINER}use_peft: true\nlora_r: 4\n{more}")
    assert result.account.assumed.get(key) == value and key not in result.read


def test_a_training_script_in_python(review):
    script = (JOBS / "finetune.py.txt").read_text() + "\nopen('ran', 'w')\n"
    result = review(a_py=script)
    holds(result, engine="transformers", seq_len=1024, micro_batch=1, precision="bf16", recompute="full")
    holds(result, lora_rank=16, lora_targets=("q_proj", "v_proj"), quantization="nf4")
    assert result.account.model == "Qwen/Qwen2.5-0.5B" and not Path("ran").exists()
    holds(review(a_py=script.replace("bf16=True", "deepspeed='zero.json'")), engine="deepspeed", zero=3)


def test_what_a_script_in_python_leaves_open_is_asked_for_unless_a_flag_gives_it(review):
    script = (JOBS / "finetune.py.txt").read_text().replace("max_length=LENGTH", "max_length=args.max_length")
    script = script.replace("    adapters = ", "    if args.lora:\n        adapters = ")
    assert {text.partition(":")[0] for text in review(a_py=script).unread} >= {"seq_len", "lora_rank"}
    holds(review(a_py=script, a_sh="python a.py --max_length 7 --use_peft --lora_r 2"), seq_len=7, lora_rank=2)


def test_a_log_that_shows_adapters_is_not_priced_as_full_training(review):
    log = "trainable params: 20 || all params: 8,000 || trainable%: 0.25\nInstantaneous batch size per device = 1\n"
    log += "Train:  50%|##  | 5/10 [00:10<00:10,  2.00s/it]\n{'loss': 1, 'memory/max_mem_allocated(gib)': 3.5}"
    result = review(a_log=log)
    assert "Give --lora-rank: the log says that only 0.25% of the parameters are trained." in result.missing
    assert (result.measured.step_time_s, result.measured.memory_gib) == (2, 3.5)


def test_the_arguments_that_the_trainer_prints(review):
    log = "Training/evaluation parameters TrainingArguments(\nbf16=True,\noptim=OptimizerNames.ADAMW_BNB,\nseed=42,\n)"
    holds(review(a_log=log), precision="bf16", moment_dtype="int8")


def test_a_backend_of_accelerate_that_is_not_modelled_is_listed(review):
    assert review(a_yaml="distributed_type: XLA").unread == [
        "distributed_type: XLA is not modelled: it is priced as DDP"
    ]
    holds(review(a_yaml="distributed_type: 'NO'"), zero=0)


def test_axolotl_under_accelerate(review):
    result = review("axolotl.yml", "accelerate.yaml")
    holds(result, lora_rank=16, lora_targets=("q_proj", "v_proj"), quantization="nf4-dq", moment_dtype="int8")
    holds(result, zero=3, recompute="full", global_batch=32)


def test_only_the_bar_of_the_training_is_timed(review):
    def bar(title, done, total, clock, rate):
        return f"{title} 50%|█████     | {done}/{total} [{clock}<00:10,  {rate}]"

    lines = [bar("Loading checkpoint shards:", 2, 4, "59:00", "99.00s/it")]
    lines += [bar("", n, 100, f"0{n}:00", rate) for n, rate in enumerate(("9.00s/it", "2.00it/s", "2.00it/s"))]
    lines += [bar("", n, 7, "00:01", "50.00it/s") for n in range(6)]
    assert review(a_log="\r".join(lines)).measured.step_time_s == 0.5


def test_the_log_of_deepspeed(review):
    lead = "[2026-01-01 10:00:{:02},000] [INFO] "
    lines = [
        lead.format(0) + f"[config.py:1000:print]   {text}"
        for text in (
            "train_batch_size ..... 32",
            "train_micro_batch_size_per_gpu  4",
            "world_size ... 8",
            "zero_optimization_stage ... 2",
            "bfloat16_enabled ... True",
        )
    ]
    timer = (
        "[timer.py:260:stop] epoch=0/micro_step={0}/global_step={0}, RunningAvgSamplesPerSec=9, MaxMemAllocated={0}.5GB"
    )
    result = review(a_log="\n".join([*lines, *(lead.format(2 * n) + timer.format(n) for n in (10, 20))]))
    holds(result, engine="deepspeed", zero=2, devices=8, global_batch=32, micro_batch=4, precision="bf16")
    assert (result.measured.step_time_s, result.measured.memory_gib) == (2, 20.5)


def test_deepspeeds_older_timer_and_a_lone_line_of_it(review):
    line = (
        "[2022-01-01 10:00:{0},000] [INFO] [timer.py:198:stop] 0/{0}, RunningAvgSamplesPerSec=9, CurrSamplesPerSec=8\n"
    )
    assert review(a_log=line.format(10) + line.format(20)).measured.step_time_s == 1
    config = '{"train_batch_size": 32, "zero_optimization": {"stage": 2}}'
    assert review(a_log=line.format(10), a_json=config).measured.step_time_s == 4


def test_a_process_that_the_host_killed(review):
    result = review(a_log="slurmstepd: error: Detected 1 oom-kill event(s) in StepId=1.0")
    assert "the memory of the host" in result.findings[0] and "the memory of the host" in str(result)


def test_a_huge_log_is_read_at_its_ends_in_little_memory(review):
    with open("huge.log", "w") as log:
        log.write((JOBS / "pretrain.log").read_text())
        log.seek(2**30)  # a hole, such as a killed job leaves too
        log.write("\nRuntimeError: CUDA out of memory. Tried to allocate 512.00 MiB (GPU 0; 40.00 GiB total capacity; ")
        log.write("37.00 GiB already allocated; 0 bytes free)\n")
    tracemalloc.start()
    result = review("huge.log")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (result.read["tp"], result.measured.status, result.measured.memory_gib) == (4, "oom", 37)
    assert peak < 2**26 and "only its first and last" in result.unread[0]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-8-sig", "cp1252"])
@pytest.mark.parametrize("name", ["pretrain.sh", "pretrain.log", "titan.toml", "axolotl.yml", "zero.json"])
def test_files_as_windows_saves_them(review, name, encoding):
    clean = review(name).to_dict()
    Path(name).write_bytes(Path(name).read_text().replace("\n", "\r\n").encode(encoding))
    assert review(name).to_dict() == clean


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        ({"a_txt": "Dear all, it is slow."}, "no trainer's settings were found"),
        ({"a_toml": "[training\n"}, "a.toml: not valid TOML"),
        ({"a_sh": f"{MEGATRON} --tensor-model-parallel-size two"}, "a.sh: tensor-model-parallel-size: 'two'"),
        ({"a_json": '{"zero_optimization": {"stage": 4}}'}, "a.json: zero_optimization.stage"),
    ],
)
def test_bad_files(review, texts, message):
    with pytest.raises(InputError, match=message):
        review(**texts)


def test_a_file_cannot_have_a_program_run_as_its_model(review):
    Path("m.py").write_text("open('ran', 'w')")
    Path("a.yaml").write_text(TRAINER + "model_name_or_path: m.py:build\nmax_length: 8")
    assert "no file may run one" in planner.review("a.yaml", cluster="1xH100").missing[0]
    assert not Path("ran").exists()


def test_a_failure_that_steps_follow_is_that_of_an_earlier_attempt(review):
    log, failure = (JOBS / "pretrain.log").read_text(), "torch.OutOfMemoryError: CUDA out of memory.\n"
    assert [review(a_log=text).measured.status for text in (failure + log, log + failure)] == ["ok", "oom"]


def test_a_file_of_another_trainer_is_named_as_unread(review):
    assert review("pretrain.sh", "axolotl.yml").unread == ["axolotl.yml: nothing in it was read"]


@pytest.mark.parametrize("lead", ["[2026-01-01 10:00:00,000] [INFO] [runner.py:600:main] cmd = ", "+ "])
def test_a_command_that_a_log_prints(review, lead):
    log = f"starting (soon\n+ echo --x\n{lead}/usr/bin/python3 -u train.py --deepspeed zero.json --max_length 64\ndone"
    holds(review(a_log=log), engine="deepspeed", zero=3, seq_len=64)
