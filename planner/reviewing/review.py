"""The review of a job, from top to bottom."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from math import lcm
from typing import Any

from cluster_specs import load_cluster
from cluster_specs.inputs.errors import InputError
from cluster_specs.inputs.files import PathLike, write_atomic
from cluster_specs.inputs.yaml_files import yaml_text
from planner import api
from planner.graph.ir import Graph
from planner.models import load_model
from planner.models.decoder import Decoder, build_decoder
from planner.models.huggingface.presets import preset_of_hub_model
from planner.plans.plan import Plan
from planner.plans.requests import read_request
from planner.program.switches import SWITCHES, Scope
from planner.report.figures import headline, settled_keys
from planner.reviewing import health
from planner.reviewing.account import Account, account_of
from planner.reviewing.changes import Changer
from planner.reviewing.edits import in_sentence
from planner.reviewing.files import Files
from planner.reviewing.settling import Circumstances, Settled, open_keys, read
from planner.search.errors import NoPlanFitsError
from planner.trainers import engine_named
from planner.trainers.reading.documents import Document
from planner.trainers.reading.reading import DEVICES, MODEL, Reading

_SEARCH_S = 20.0
_FEW_FLAGS = 4
_KINDS_OF_FILE = (
    "Give a launch script or a pasted command, a trainer's JSON, YAML or TOML, or a log with its settings, "
    "its steps or an out-of-memory message."
)


@dataclass(frozen=True)
class Suggestion:
    """An `edit` in the words of the user's files, the job `keys` that it changes, and the `plan` that results."""

    edit: str
    keys: dict[str, Any]
    plan: Plan


@dataclass(repr=False)
class Review:
    """What was read from a job's files, and what follows from it.

    `plan` is the job as it stands. Without one, `missing` says what to give. `findings` are sentences on what a log
    measured. `best` is the best plan for the same trainer and devices, and `towards_best` has the edits that reach it.
    """

    account: Account
    measured: health.Measured | None
    missing: list[str] = field(default_factory=list)
    plan: Plan | None = None
    is_safe: bool = False
    is_healthy: bool | None = None
    findings: list[str] = field(default_factory=list)
    changes: list[Suggestion] = field(default_factory=list)
    best: Plan | None = None
    towards_best: Suggestion | None = None
    why_no_best: str = ""
    _keys: dict[str, Any] = field(default_factory=dict)

    @property
    def read(self) -> dict[str, Any]:
        return self.account.read

    @property
    def unread(self) -> list[str]:
        return self.account.unread

    def to_dict(self) -> dict[str, Any]:
        figures = {
            "read": self.read,
            "assumed": self.account.assumed,
            "unread": self.unread,
            "measured": self.measured and asdict(self.measured) | {"healthy": self.is_healthy},
            "findings": self.findings,
            "missing": self.missing,
        }
        if not self.plan:
            return figures
        own_s = self.plan.estimate.step_time_s
        changes = [
            {"edit": each.edit, "keys": each.keys, "speedup": own_s / each.plan.estimate.step_time_s}
            | headline(each.plan)
            for each in self.changes
        ]
        edit = self.towards_best and self.towards_best.edit
        best = self.best and headline(self.best) | {"job": settled_keys(self.best), "edit": edit}
        return figures | headline(self.plan) | {"job": settled_keys(self.plan), "changes": changes, "best": best}

    def save(self, path: PathLike) -> None:
        """Write the job as a job file: as it was priced, or else as far as it was read."""
        keys = self._keys or {
            key: value for key, value in (self.account.assumed | self.read).items() if key in SWITCHES
        }
        plain = {key: list(value) if isinstance(value, tuple) else value for key, value in keys.items()}
        write_atomic(path, yaml_text({key: plain[key] for key in SWITCHES if plain.get(key) is not None}))

    def __repr__(self) -> str:
        from planner.report.tables import as_text
        from planner.reviewing.screen import review_screen

        return as_text(review_screen(self))


def review(
    files: PathLike | Sequence[PathLike],
    model: Any = None,
    cluster: Any = None,
    *,
    variables: Mapping[str, Any] | None = None,
    job: PathLike | None = None,
    progress: Callable[[str], None] | None = None,
    **options: Any,
) -> Review:
    """Read a job's scripts, settings and logs. Given a cluster and a model, also price it and say what to change.

    `variables` are those that a script is started with. `options` are job keys, and override what the files say.
    """
    given = read_request(job, options).model_dump(exclude_none=True, exclude_defaults=True)
    search_s = given.pop("time_limit", _SEARCH_S)
    paths = [files] if isinstance(files, str | os.PathLike) else list(files)
    opened = Files(paths, {str(name): str(value) for name, value in (variables or {}).items()})
    reading = read(opened.documents)
    if not (reading.engine or opened.out_of_memory or opened.was_killed):
        raise InputError(f"{', '.join(map(str, paths)) or 'files'}: no trainer's settings were found. {_KINDS_OF_FILE}")
    result = Review(account_of(reading, opened, given), health.measured_in(reading, opened.out_of_memory))
    hardware = None if cluster is None else load_cluster(cluster)
    causes = open_keys(reading, given, hardware.devices if hardware else reading.stated.get(DEVICES))
    graph = None
    if model := model or opened.model_config:
        graph = load_model(model)
    elif MODEL in reading.unknown or not reading.model:
        causes[MODEL] = reading.unknown.get(MODEL, "the files do not describe it")
    elif hardware:  # the model may have to be fetched, so it is loaded only for a prediction
        try:
            graph = graph_named(_local_or_preset(reading.model, result))
        except InputError as error:
            causes[MODEL] = str(error).rstrip(".")
    result.missing = [] if hardware else [f"Give --cluster, such as {_example_cluster(reading)}."]
    result.missing += _questions(causes, reading.variables)
    if not reading.engine and result.missing:
        result.missing = ["Give the job's script or settings too, with --cluster, to learn what to change."]
    if graph and hardware and not result.missing:
        circumstances = Circumstances(graph, hardware, given)
        try:
            settled = circumstances.settle(reading)
        except InputError as error:
            result.missing.append(f"The job does not go with this cluster and model: {error}")
        else:
            result.plan, result._keys = settled.plan, settled.keys
            result.unread.extend(settled.notes)
            _compare_with_log(result, settled.plan)
            headroom = health.headroom_after(opened.out_of_memory, settled.plan)
            changer = Changer(circumstances, headroom, progress or (lambda text: None))
            _advise(result, opened.documents, changer, settled, reading.fixed | {"time_limit": search_s})
    if opened.out_of_memory:
        result.findings = health.memory_findings(opened.out_of_memory, result.plan)
    elif opened.was_killed:
        result.findings += health.host_findings(result.plan)
    return result


def _example_cluster(reading: Reading) -> str:
    tp, pp, cp, ep = (reading.value(key, 1) for key in ("tp", "pp", "cp", "ep"))
    devices = lcm(reading.stated.get(DEVICES, 8), tp * pp * cp, ep * pp)
    return f"{devices // 8}x8xH100" if devices > 8 and devices % 8 == 0 else f"{devices}xH100"


def _questions(causes: Mapping[str, str], variables: Mapping[str, str]) -> list[str]:
    """Ask for all of the script's variables at once. Then ask once for the other keys that are open for one cause."""
    flags: dict[str, list[str]] = {}
    for key in causes.keys() - variables.keys():
        flags.setdefault(causes[key], []).append(_flag_of(key))
    questions = [f"Give {', '.join(sorted(own))}: {cause}." for cause, own in sorted(flags.items())]
    if keys := [key for key in causes if key in variables]:
        names = sorted({variables[key] for key in keys}, key=lambda name: name.zfill(2))
        by_variable = f"Give the script's {', '.join(f'${name}' for name in names)}, as in --set {names[0]}=VALUE"
        if names[0].isdigit():
            by_variable += ", or add a file with the line that starts the script"
        by_flag = f" Or give {', '.join(map(_flag_of, keys))}." if len(keys) <= _FEW_FLAGS else ""
        questions.insert(0, f"{by_variable}.{by_flag}")
    return questions


def _flag_of(key: str) -> str:
    return "--" + key.replace("_", "-")


def graph_named(model: str | Decoder) -> Graph:
    if isinstance(model, Decoder):
        return build_decoder("your model", model)
    if re.search(r"\.(py|pt2)(:\w*)?$", model, re.IGNORECASE):
        raise InputError("the files name a program as the model, and no file may run one.")
    return load_model(model)


def _local_or_preset(model: str | Decoder, result: Review) -> str | Decoder:
    """A checkpoint's folder is often on another machine. It is then taken to be the preset of its name."""
    if isinstance(model, Decoder):
        return model
    preset = preset_of_hub_model(os.path.basename(model.rstrip("/"))[:100])
    if preset and preset != model and not (os.path.exists(model) or re.fullmatch(r"\w[\w.-]*/[\w.-]+", model)):
        result.account.assumed["preset"] = preset
        result.account.sources["preset"] = "the model's folder is not here, and has this name"
        return preset
    return model


def _compare_with_log(result: Review, plan: Plan) -> None:
    devices = result.read.get(DEVICES, plan.cluster.devices)
    if is_resized := devices != plan.cluster.devices:
        result.unread.append(f"The files start {devices:,} GPUs, but the job is priced on {plan.cluster.devices:,}")
    if result.measured and result.measured.status == "ok" and (step_time_s := result.measured.step_time_s):
        if is_resized or result.account.is_log_of_other_job:
            result.findings = ["The log is not of the job that is priced, so the two are not compared."]
        else:
            result.findings = health.speed_findings(plan, step_time_s)
            result.is_healthy = not health.is_far_too_slow(plan, step_time_s)


def _advise(
    result: Review, documents: Sequence[Document], changer: Changer, settled: Settled, search_keys: Mapping[str, Any]
) -> None:
    """Add the changes and the best plan. Edits are worked out only if the job is priced for the files' own trainer."""
    circumstances, engine = changer.circumstances, result.read["engine"]
    can_edit, result.is_safe = settled.plan.job.engine == engine, changer.is_safe(settled.plan)
    names_files = len({each.path for each in documents if each.form != "log" and each.path in result.account.paths}) > 1
    for change in changer.best_changes(documents, settled) if can_edit else ():
        result.changes.append(Suggestion(in_sentence(change.edits, names_files), change.keys, change.plan))
    # What changes the training itself, such as the precision, is held.
    held = {
        key: value
        for key, value in settled.keys.items()
        if not SWITCHES[key].searchable and SWITCHES[key].scope is not Scope.LAYOUT and key != "passes"
        if SWITCHES[key].scope is not Scope.TRAINER or engine_named(engine).takes(key, value)
    }
    held |= {"engine": engine, **search_keys, **circumstances.given, "headroom": changer.headroom, "top": 1}
    try:
        result.best = api.plan(circumstances.graph, circumstances.cluster, progress=changer.progress, **held)
    except (NoPlanFitsError, InputError) as error:
        result.why_no_best = str(error)
    if result.best and can_edit and (reached := changer.change_towards(documents, settled, result.best)):
        result.towards_best = Suggestion(in_sentence(reached.edits, names_files), {}, reached.plan)
