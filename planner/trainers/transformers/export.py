"""A plan as accelerate's config, the Trainer's arguments, peft's config, and a short script that loads them."""

import json
import shlex
from importlib.resources import files
from pathlib import Path

from cluster_specs.inputs.errors import InputError
from costmodel.records import DTYPE_BYTES
from planner.graph.ir import Graph
from planner.models.finetuning.adapters import frozen_linear_weights
from planner.models.finetuning.peft_config import FILE_NAME, peft_settings
from planner.program.decisions import Decisions
from planner.program.limits import Obstacles
from planner.program.parallelism import recomputed_layers
from planner.trainers.flag_table import Flags, nested
from planner.trainers.launch import Exporter, Setup, header, recompute_of, shell_path
from planner.trainers.transformers.flags import FLAGS
from planner.trainers.transformers.limits import quantization_obstacles, uses_liger

RELEASE = "transformers 5.27.1"
_MODEL_FILE = "model_args.json"
_YAML_OF_ACCELERATE = (1, 1)  # in which a bare `no` is false


def _set_up(plan: Decisions, folder: Path) -> Setup:
    from cluster_specs.inputs.yaml_files import yaml_text

    settings = nested(_job(plan) | _layout(plan))
    if not uses_liger(plan.job):
        del settings["training"]["liger_kernel_config"]
    documents = {"training_args.json": settings["training"], _MODEL_FILE: settings["model"]}
    if adapters := peft_settings(plan.graph):
        documents[FILE_NAME] = {"peft_type": "LORA", "task_type": "CAUSAL_LM", **adapters}
    texts = {
        "accelerate.yaml": header(plan, RELEASE) + yaml_text(settings["accelerate"], _YAML_OF_ACCELERATE),
        **{name: json.dumps(document, indent=2) + "\n" for name, document in documents.items()},
        "train.py": files(__package__).joinpath("train.py.txt").read_text(encoding="utf-8"),
    }
    if not (folder / _MODEL_FILE).exists() and (taken := [name for name in texts if (folder / name).exists()]):
        raise InputError(f"{folder / taken[0]}: the export would replace this file. Give -o a new folder.")
    return Setup({folder / name: text for name, text in texts.items()}, _launch(plan, folder), _notes(plan))


def _job(plan: Decisions) -> Flags:
    job = plan.job
    flags = FLAGS.spell(seq_len=job.seq_len) | FLAGS.spell_switches(job)
    flags |= {"training.use_liger_kernel": uses_liger(job), "model.use_peft": bool(job.value("lora_rank"))}
    if job.value("moment_dtype") == "int8":
        flags["training.optim"] = "adamw_bnb_8bit"
    if flags.get("model.quantization_config.load_in_4bit"):
        # FSDP shards only floats, so the packed weights must pass for those.
        names = ("bnb_4bit_compute_dtype", "bnb_4bit_quant_storage")
        flags |= {f"model.quantization_config.{name}": flags["model.dtype"] for name in names}
    return flags


def _layout(plan: Decisions) -> Flags:
    cluster, (mode, recomputed), ((_, layers),) = plan.cluster, recompute_of(plan), recomputed_layers(plan)
    zero, group = 3 if "parameters" in plan.job.value("offload") else plan.chunks[0].zero, plan.degree("zero")
    flags: Flags = {
        "accelerate.compute_environment": "LOCAL_MACHINE",
        "accelerate.num_machines": cluster.nodes,
        "accelerate.num_processes": cluster.devices,
        **FLAGS.spell(zero=zero, micro_batch=plan.micro_batch, recompute=mode),
        "training.gradient_accumulation_steps": plan.micro_batches,
        "training.dataloader_drop_last": True,
        "training.ddp_find_unused_parameters": False,
    }
    if cluster.devices == 1 and not zero:
        flags["accelerate.distributed_type"] = "NO"
    if zero and group < cluster.devices:
        sizes = {"dp_replicate": cluster.devices // group, "dp_shard": group}
        flags |= {f"accelerate.parallelism_config.parallelism_config_{name}_size": n for name, n in sizes.items()}
    if 0 < recomputed < layers:
        flags["model.recompute_layers"] = recomputed
    return flags


def _launch(plan: Decisions, folder: Path) -> str:
    line = f"accelerate launch --config_file {shell_path(folder / 'accelerate.yaml')}"
    if plan.cluster.nodes > 1:
        line += ' --machine_rank "${NODE_RANK:?}" --main_process_ip "${MASTER_ADDR:?}"'
        line += ' --main_process_port "${MASTER_PORT:-29500}"'
    origin = plan.graph.origin
    model = shlex.quote(str(origin["path"])) if origin.get("kind") == "folder" else '"${MODEL:?}"'
    return f'{line} {shell_path(folder / "train.py")} {model} "${{DATA:?}}"'


def _notes(plan: Decisions) -> list[str]:
    job, pairs = plan.job, plan.job.value("objective") == "dpo"
    needs = {
        "transformers accelerate": True,
        "peft": job.value("lora_rank"),
        "trl": pairs,
        "bitsandbytes": job.value("quantization") not in (None, "int4") or job.value("moment_dtype") == "int8",
        "liger-kernel": uses_liger(job),
    }
    lines = "prompt, chosen and rejected" if pairs else "text"
    notes = {
        f"It needs: pip install {' '.join(package for package, needed in needs.items() if needed)}": True,
        "Set MODEL to the checkpoint's folder or hub id.": plan.graph.origin.get("kind") != "folder",
        f"Set DATA to a file with one JSON object a line, each with its {lines}. Arguments after it go on to the "
        "Trainer, such as --learning_rate 1e-4 --output_dir out.": True,
        f"While the model loads, a node's processes need about {_loading_nbytes(plan) / 2**30:,.0f} GiB of the host's "
        "memory, which is not in the prediction.": _is_sharded(plan),
        "The checkpoint must be in GPTQ or AWQ already, and needs that format's own package.": job.value("quantization")
        == "int4",
    }
    return [note for note, applies in notes.items() if applies]


def _is_causal_model_of_a_config(graph: Graph) -> bool:
    is_causal = "decoder" in graph.origin or any(node.attrs.get("causal") for node in graph.nodes)
    return bool(graph.model_type) and is_causal and graph.loss_name in ("cross_entropy", "dpo") and not graph.inputs[1:]


def _is_sharded(plan: Decisions) -> bool:
    return plan.chunks[0].zero > 0 or "parameters" in plan.job.value("offload")


def _loading_nbytes(plan: Decisions) -> float:
    """Return what a node's processes hold on the host before FSDP shards the model: a whole one each."""
    graph, job = plan.graph, plan.job
    packed = frozen_linear_weights(graph) if job.value("quantization") else frozenset()
    dtypes = {weight: job.value("quantization") if weight in packed else job.precision for weight in graph.parameters}
    counts = {weight: weight.elements(graph.sizes) * len(graph.names_of(weight)) for weight in dtypes}
    return plan.cluster.devices_per_node * sum(counts[weight] * DTYPE_BYTES[dtypes[weight]] for weight in dtypes)


def _obstacles(plan: Decisions) -> Obstacles:
    return {
        **quantization_obstacles(plan, _is_sharded(plan)),
        "nodes with different numbers of devices": len({g.devices_per_node for g in plan.cluster.node_groups}) > 1,
    }


EXPORTER = Exporter(
    RELEASE, FLAGS, _set_up, "finetune", _obstacles, builds=_is_causal_model_of_a_config, writes_folder=True
)
