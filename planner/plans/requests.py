"""From what the user gives to a job with nothing left open."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from cluster_specs import Cluster
from cluster_specs.inputs.checking import check
from cluster_specs.inputs.errors import InputError, warn
from cluster_specs.inputs.files import PathLike
from planner.graph.ir import BATCH, SEQ, Graph
from planner.ops.analysis import sequence_length
from planner.plans.checks import why_devices_unsupported, with_flash_attention
from planner.program.engine import Engine
from planner.program.job import Job
from planner.program.request import Request
from planner.program.switches import SWITCHES, Scope, switches_in
from planner.trainers import DEFAULT_ENGINE, UNKNOWN_ENGINE, all_engines, engine_named

_MARGINS = ("headroom", "tolerance")
_DEFAULT_TOKENS_A_STEP = 2**20
_DEFAULT_SAMPLES_A_DEVICE = 32


def _saved_options(job_file: PathLike) -> dict[str, Any]:
    from cluster_specs.inputs.yaml_files import read_yaml

    return check(Request, read_yaml(job_file), str(job_file)).model_dump(exclude_unset=True)


def read_request(job_file: PathLike | None, options: Mapping[str, Any]) -> Request:
    """Read the job file, and override it with the options that are given."""
    saved = _saved_options(job_file) if job_file else {}
    request = check(Request, saved | {key: value for key, value in options.items() if value is not None}, "options")
    if request.recompute_modules and request.recompute not in (None, "selective"):
        raise InputError(f"recompute_modules are for recompute: selective, and not {request.recompute}.")
    return request.model_copy(update={"recompute": "selective"}) if request.recompute_modules else request


def settle_job(graph: Graph, cluster: Cluster, request: Request) -> Job:
    """Fill in what the request leaves out, from the model, the cluster and the trainer's defaults."""
    seq_len = settle_seq_len(graph, request.seq_len)
    global_batch = _settle_global_batch(graph, cluster, request.global_batch, seq_len)
    trainer = engine_named(request.engine or DEFAULT_ENGINE)
    given = request.model_dump(exclude_none=True, exclude_defaults=True)
    _check_keys(trainer, given)
    if reason := why_devices_unsupported(cluster, trainer):
        raise InputError(f"engine: {reason}. The engine {UNKNOWN_ENGINE} prices a well-tuned trainer on any device.")

    values = {switch.key: given[switch.key] for switch in switches_in(Scope.TRAINER) if switch.key in given}
    devices = cluster.device_kinds(0, cluster.devices)
    if any(device.supports("fp16") and not device.supports("bf16") for device in devices):
        values.setdefault("precision", "fp16")
    if trainer.has("compile") and any(request.passes.get(name) is False for name in trainer.compiled_passes):
        values.setdefault("compile", False)  # it would switch that pass on again
    job = Job.of(trainer, global_batch, seq_len, request.passes, **values)
    for device in devices:
        device.peak_flops(job.precision)
    job = with_flash_attention(job, cluster, request.flash_attention)
    for key, condition in trainer.limits(graph, job).overruled_switches().items():
        if job.value(key):
            warn(f"{key}: {trainer.name} turns this off {condition}, so the job is estimated without it.")
            job = job.with_values(**{key: False})
    job = replace(job, **{key: given[key] for key in _MARGINS if key in given})

    # Most of the trainer's switches are left out, so that the list stays short.
    basic = [switch.key for switch in SWITCHES.values() if switch.scope is Scope.JOB or switch.always_named]
    named = [key for key, value in job.to_dict().items() if value and key in basic and key not in _MARGINS]
    return replace(job, defaulted=tuple(key for key in named if key not in given))


def _check_keys(trainer: Engine, given: Mapping[str, Any]) -> None:
    for key in SWITCHES:
        if key in given and not trainer.has(key):
            others = ", ".join(engine.name for engine in all_engines() if engine.has(key))
            raise InputError(
                f"{key}: the engine {trainer.name} has no such switch. Leave it out, or use one of: {others}."
            )


def _settle_global_batch(graph: Graph, cluster: Cluster, given: int | None, seq_len: int | None) -> int:
    if BATCH in graph.fixed and given not in (None, graph.example_batch):
        raise InputError(
            f"global_batch: {graph.name} regroups its batch of {graph.example_batch}, so it cannot take "
            f"{given}. Give it example inputs of the size that you will train with."
        )
    samples = _DEFAULT_TOKENS_A_STEP // seq_len if seq_len else _DEFAULT_SAMPLES_A_DEVICE * cluster.devices
    return given or graph.example_batch or max(1, samples // cluster.devices) * cluster.devices


def resized(graph: Graph, request: Request) -> tuple[Graph, Request]:
    """An imported model may compute differently at another length or fixed batch, so it is imported again."""
    if graph.at_batch and request.global_batch not in (None, 1, graph.example_batch):
        graph = graph.at_batch(request.global_batch or 1)
    if request.seq_len is None or request.seq_len == sequence_length(graph):
        return graph, request
    if graph.at_length:
        return graph.at_length(request.seq_len), request
    if SEQ not in graph.sizes and graph.origin.get("kind") == "transformers":
        warn(f"seq_len: the config of {graph.name} sets the size of its inputs, so seq_len is not used.")
        return graph, request.model_copy(update={"seq_len": None})
    return graph, request


def settle_seq_len(graph: Graph, seq_len: int | None) -> int | None:
    if seq_len is not None and (SEQ not in graph.sizes or (SEQ in graph.fixed and seq_len != sequence_length(graph))):
        raise InputError(f"seq_len: {graph.name} has no sequence dimension that can be set. Leave seq_len out.")
    return seq_len or sequence_length(graph)
