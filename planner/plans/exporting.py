"""Exporting a plan: as a trainer's settings, checked and priced for that trainer, or as ONNX stages."""

import os
import re
import shlex
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from cluster_specs.inputs.errors import InputError, did_you_mean, quoted
from cluster_specs.inputs.files import PathLike, check_writable, write_atomic
from planner.graph.caching import cached_on_owner
from planner.models.huggingface.presets import presets
from planner.plans.checks import why_devices_unsupported, why_job_unsupported, why_unsupported
from planner.plans.plan import Plan
from planner.program.engine import Engine
from planner.program.job import Job
from planner.program.switches import SWITCHES
from planner.trainers import DEFAULT_ENGINE, EXPORTS, engine_named, exporter_named
from planner.trainers.launch import Exporter
from planner.trainers.slurm import under_slurm


class Exported(NamedTuple):
    """`release` is what the files were written for."""

    release: str
    files: list[Path]
    launch: str | None = None
    notes: tuple[str, ...] = ()


class ExportOption(NamedTuple):
    """Either the `command` that exports a plan to a trainer, or the `obstacle` to that.

    `as_priced` says that the plan was priced for this very trainer. For another, `export` prices it again,
    as the plan `as_run`.
    """

    target: str
    as_priced: bool
    command: str | None
    obstacle: str | None
    as_run: Plan | None = None


def export_options(plan: Plan, plan_path: PathLike = "plan.json") -> list[ExportOption]:
    """Tell which trainers can run the plan, with its own engine first. Nothing is priced or written."""
    options = []
    for target in sorted(EXPORTS, key=lambda name: name != plan.job.engine):
        as_run = _as_run_by(plan, target)
        releases = _by_preference(as_run, exporter_named(target))
        try:
            reasons = [why_unsupported(as_run) or release.why_unsupported(as_run) for release in releases]
        except InputError as error:
            reasons = [str(error).rstrip(".")]
        if all(reasons):
            options.append(ExportOption(target, target == plan.job.engine, None, reasons[0]))
        else:
            release = releases[reasons.index(None)]
            command = _export_command(str(plan_path), target, release.file_name)
            as_run = _in_release(as_run, release)
            as_priced = as_run.job == plan.job and as_run.chunks == plan.chunks
            options.append(ExportOption(target, as_priced, command, None, plan if as_priced else as_run))
    return options


def trainers_for_job(plan: Plan) -> list[str]:
    """List the trainers that can run the plan's model and job on its devices, under some layout."""
    held = tuple((key, value) for key, value in plan.job.switches if not SWITCHES[key].searchable)
    jobs = [_moved_to(replace(plan.job, switches=held), engine_named(target)) for target in EXPORTS]
    return [
        job.engine
        for job in jobs
        if not (why_devices_unsupported(plan.cluster, job.trainer) or why_job_unsupported(plan.graph, job))
        and exporter_named(job.engine).builds(plan.graph)
    ]


@cached_on_owner
def usable_export(plan: Plan, plan_path: str = "plan.json") -> ExportOption | None:
    """Find the trainer for a plan: its own engine, or else the fastest on which it is as safe and about as fast."""
    possible = {option: option.as_run for option in export_options(plan, plan_path) if option.as_run}
    if own := next((option for option in possible if option.target == plan.job.engine), None):
        return own
    longest_s = plan.estimate.step_time_s * (1 + max(plan.job.tolerance, SWITCHES["tolerance"].default))
    usable = [
        option
        for option, as_run in possible.items()
        if not plan.estimate.safe or (as_run.estimate.safe and as_run.estimate.step_time_s <= longest_s)
    ]
    return min(usable, key=lambda option: possible[option].estimate.step_time_s, default=None)


def _export_command(plan_path: str, target: str, file_name: str) -> str:
    if os.path.realpath(plan_path) == os.path.realpath(file_name):
        file_name = f"{target}_{file_name}"
    if plan_path.startswith("-"):
        plan_path = f"./{plan_path}"
    return shlex.join(["plan-model", "export", plan_path, "--to", target, "-o", file_name])


def export_plan(
    plan: Plan, target: str, path: PathLike, *, release: str | None = None, slurm: bool = False
) -> Exported:
    """`release` is a version of the trainer. With `slurm`, a batch script is written too, and launches the job."""
    targets, absolute = [*EXPORTS, "onnx"], Path(path).expanduser().absolute()
    if target not in targets:
        raise InputError(f"--to: there is no target {quoted(target)}.{did_you_mean(target, targets)}")
    if target in EXPORTS:
        return _to_trainer(plan, target, absolute, release, slurm)
    if release or slurm:
        raise InputError("--release and --slurm are for trainers. ONNX stages have no release and launch nothing.")
    return _to_onnx(plan, absolute)


def _to_trainer(plan: Plan, engine: str, path: Path, version: str | None, slurm: bool) -> Exported:
    if path.is_dir() and not exporter_named(engine).writes_folder:
        raise InputError(f"{path}: this is a folder. Name the file to write.")
    as_run = _as_run_by(plan, engine)
    if reason := why_devices_unsupported(plan.cluster, as_run.engine):
        raise InputError(f"{reason}.")
    if reason := why_unsupported(as_run):
        raise InputError(f"{reason}. {_remedy(as_run)}")
    newest = exporter_named(engine)
    release, nearest = _choose_release(as_run, newest, path, version)
    obstacle = release.why_unsupported(as_run)
    as_run = _in_release(nearest, release)
    setup = release.set_up(as_run, path)
    if slurm:
        setup = under_slurm(as_run, release.release, setup, path / "train" if release.writes_folder else path)
    notes = [*setup.notes, *_departures(plan, as_run, release, obstacle)]
    if release is not newest and not version:
        other_way = newest.why_unsupported(as_run) or f"For {newest.release}, use -o {newest.file_name}"
        notes.append(f"This is for {release.release}, which a plain install does not give. {other_way}.")
    for file in setup.files:
        check_writable(file)
    for file, text in setup.files.items():
        write_atomic(file, text)
    return Exported(release.release, list(setup.files), setup.launch, tuple(notes))


def _choose_release(plan: Plan, newest: Exporter, path: Path, version: str | None) -> tuple[Exporter, Plan]:
    """Take the first release that can run the plan, of those that the version and the file's suffix allow.

    Return it with that plan, or with the nearest that one of them can run.
    """
    releases = _by_preference(plan, newest)
    allowed = [each for each in releases if Path(each.file_name).suffix == path.suffix.lower()] or list(releases)
    if version:
        asked = version.strip().removeprefix("core_").removeprefix("v")
        named = next((each for each in releases if f"{each.version}.".startswith(f"{asked}.")), None)
        if not named:
            versions = ", ".join(each.version for each in newest.releases)
            raise InputError(
                f"--release: {plan.job.engine} has no export for {quoted(version)}. Choose from {versions}."
            )
        if named not in allowed:
            raise InputError(f"{path}: {named.release} reads no {path.suffix} file. Use -o {named.file_name}.")
        allowed = [named]
    able = [each for each in releases if not each.why_unsupported(plan)]
    if chosen := next((each for each in allowed if each in able), None):
        return chosen, plan
    for release in allowed:
        if not (release.why_unsupported(nearest := release.nearest(plan)) or why_unsupported(nearest)):
            return release, nearest
    if not newest.builds(plan.graph):
        raise InputError(
            f"{newest.why_unsupported(plan)}. Set it up in a script of your own with the plan's settings, or plan "
            f"with --engine {DEFAULT_ENGINE}, which trains your own module."
        )
    remedy = f"Use --release {able[0].version} -o {able[0].file_name}." if able else _remedy(plan)
    raise InputError(f"{allowed[0].why_unsupported(plan)}. {remedy}")


def _by_preference(plan: Plan, newest: Exporter) -> list[Exporter]:
    """The release as which the plan was priced comes first, and then the newest."""
    return sorted(newest.releases, key=lambda release: not _priced_as(plan.job, release))


def _priced_as(job: Job, release: Exporter) -> bool:
    return all(getattr(job.configured_engine, name) == value for name, value in release.traits.items())


def _in_release(plan: Plan, release: Exporter) -> Plan:
    job = plan.job.with_values(**release.changes(plan))
    if not _priced_as(job, release):
        job = replace(job, trainer=replace(job.trainer, variants={}, **release.traits))
    return plan if job == plan.job else replace(plan, job=job)


def _departures(plan: Plan, as_run: Plan, release: Exporter, obstacle: str | None) -> list[str]:
    """Say how what the trainer will run differs from the plan, and what that does to the prediction."""
    notes = []
    if as_run.chunks != plan.chunks and plan.degree("pp") > 1:
        notes.append("In a pipeline, FSDP keeps whole weights and gradients until the step ends. That is ZeRO-1.")
    changes = [f"The plan was made for the engine {plan.job.engine}."] if plan.job.engine != as_run.job.engine else []
    if obstacle:
        changes.append(f"{obstacle}, so the export is of: {as_run.layout}.")
    changes += [f"This release has only {key} {value}." for key, value in release.changes(plan).items()]
    if plan.job.engine == as_run.job.engine and not _priced_as(plan.job, release):
        changes.append("The plan was priced for another release, which recomputes and communicates differently.")
    if changes:
        notes.append(
            f"{' '.join(changes)} For {as_run.job.engine}, the prediction is {as_run.estimate.step_time_s:.3g} s a "
            f"step and {as_run.estimate.peak_memory_gib:.1f} GiB a device."
        )
    if not as_run.estimate.fits:
        notes.append(f"It is predicted NOT to fit in memory. {_remedy(as_run)}")
    elif not as_run.estimate.safe:
        notes.append(
            f"It is predicted to leave only {as_run.estimate.headroom:.1%} of the memory free, and may run out."
        )
    return notes


def _as_run_by(plan: Plan, engine: str) -> Plan:
    """If this trainer cannot run the kernels that the plan's own has by default, it takes its own defaults."""
    job, trainer = plan.job, engine_named(engine)
    moved = _with_job(plan, _moved_to(job, trainer))
    if engine == job.engine or not why_unsupported(moved):
        return moved
    chosen = tuple(
        (key, value) for key, value in job.switches if not SWITCHES[key].searchable or value != job.trainer.default(key)
    )
    plainer = _with_job(plan, _moved_to(replace(job, switches=chosen), trainer))
    return moved if why_unsupported(plainer) else plainer


def _with_job(plan: Plan, job: Job) -> Plan:
    moved = replace(plan, job=job)
    if moved.engine.pipeline_lowers_zero and plan.degree("pp") > 1:
        return replace(moved, chunks=tuple(chunk._replace(zero=min(chunk.zero, 1)) for chunk in plan.chunks))
    return moved


def _moved_to(job: Job, trainer: Engine) -> Job:
    """Give the job to another trainer. A switch that this one lacks is kept, to be refused, unless it is a default."""
    values = {
        key: value
        for key, value in job.switches
        if trainer.has(key) or value not in (job.trainer.default(key), trainer.default(key))
        if job.trainer.searched.get(key) != (value,)  # the job's own trainer never weighed another value
    }
    moved = Job.of(trainer, job.global_batch, job.seq_len, dict(job.passes), **values)
    return replace(moved, headroom=job.headroom, tolerance=job.tolerance)


def _remedy(plan: Plan) -> str:
    """Give the command that searches anew, keeping as much of the job as the trainer can run."""
    graph, cluster = plan.graph, plan.cluster
    job = Job.of(plan.job.trainer, plan.job.global_batch, plan.job.seq_len)
    job = replace(job, headroom=plan.job.headroom, tolerance=plan.job.tolerance)
    feasible = not why_job_unsupported(graph, job)
    if feasible:
        for key, value in plan.job.switches:
            if not SWITCHES[key].searchable and not why_job_unsupported(graph, job.with_values(**{key: value})):
                job = job.with_values(**{key: value})
    else:
        job = _moved_to(plan.job, engine_named(DEFAULT_ENGINE))
    model = graph.name if graph.name in presets() else "MODEL"
    # The command is there to be pasted, so it never names a program or a pickle that a plan file points to.
    if (path := str(graph.origin.get("path", ""))).endswith(".onnx") or os.path.isdir(path):
        model = path
    words = ["--cluster", cluster.name if re.fullmatch(r"\d+x\d+x[\w-]+", cluster.name) else "CLUSTER"]
    for key, value in job.to_dict().items():
        if key != "passes" and value not in (None, job.trainer.default(key)):
            words += SWITCHES[key].flag_words(value)
    command = shlex.join(["plan-model", "plan", model, *words, "-o", "plan.json"])
    if feasible:
        return f"To find a plan that it can run:\n  {command}"
    return f"So --engine {plan.job.engine} finds no plan either. To find one for `plan-model run`:\n  {command}"


def _to_onnx(plan: Plan, folder: Path) -> Exported:
    from planner.onnx_export.onnx_stages import MANIFEST, export_onnx

    if plan.job.value("lora_rank") or plan.graph.loss_name == "dpo":
        raise InputError("ONNX stages are cut from the model's own file, which has no adapters and no reference model.")
    stages = export_onnx(plan, folder)["stages"]
    return Exported("ONNX", [*(folder / stage["file"] for stage in stages), folder / MANIFEST])
