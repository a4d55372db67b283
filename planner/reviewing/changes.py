"""The few changes that gain most, or that make a job fit.

Each is priced by making its edits in the documents and reading those again. So what is promised is what the edited
files would do, even where one of their settings moves several of our keys.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from cluster_specs.inputs.errors import InputError
from planner.plans.plan import Plan
from planner.program.job import job_variants
from planner.program.request import Request
from planner.reviewing.edits import Edit, Editor, edited
from planner.reviewing.settling import Circumstances, Settled, read
from planner.trainers import EXPORTS, exporter_named
from planner.trainers.reading.documents import Document
from planner.trainers.reading.reading import DEVICES, Reading

_MOST_CHANGES, _MOST_IN_A_ROW = 3, 4
_NOTICEABLE = 0.01  # as a share of the step
_CLOSE_ENOUGH = 0.05  # by this share, edits may fall short of the best plan's speed


class Change(NamedTuple):
    """`keys` are the job keys that the edits are meant to change."""

    keys: dict[str, Any]
    edits: list[Edit]
    settled: Settled

    @property
    def plan(self) -> Plan:
        return self.settled.plan


class Changer(NamedTuple):
    """Finds and prices changes to a job. A safe job leaves at least `headroom` of the memory free."""

    circumstances: Circumstances
    headroom: float
    progress: Callable[[str], None]

    def is_safe(self, plan: Plan) -> bool:
        return plan.estimate.safe and plan.estimate.headroom >= self.headroom

    def best_changes(self, documents: Sequence[Document], settled: Settled) -> list[Change]:
        """List the fastest safe changes, each of another key. If the job is safe already, they must gain."""
        options, was_safe = self._single_changes(documents, settled), self.is_safe(settled.plan)
        longest_s = _time_s(settled.plan) * (1 - _NOTICEABLE) if was_safe else float("inf")
        best: dict[str, Change] = {}
        for change in sorted(options, key=lambda change: _time_s(change.plan)):
            if self.is_safe(change.plan) and _time_s(change.plan) < longest_s:
                best.setdefault(next(iter(change.keys)), change)
        return list(best.values())[:_MOST_CHANGES] if best or was_safe else self._several(documents, settled, options)

    def _several(self, documents: Sequence[Document], settled: Settled, options: list[Change]) -> list[Change]:
        """Take the change that frees most memory, and again, until one more makes the job safe."""
        done = Change({}, [], settled)
        for _ in range(_MOST_IN_A_ROW):
            leaner = [each for each in options if each.plan.estimate.headroom > done.plan.estimate.headroom + 0.005]
            if not leaner:
                break
            safe = [each for each in leaner if self.is_safe(each.plan)]
            step = min(safe, key=lambda each: _time_s(each.plan)) if safe else max(leaner, key=_headroom)
            edits = {(edit.document.path, edit.name): edit for edit in (*done.edits, *step.edits)}
            originals = {(each.path, each.form): each for each in documents}  # the words start from the user's own
            own = [
                edit._replace(document=originals.get((edit.document.path, edit.document.form), edit.document))
                for edit in edits.values()
            ]
            done = Change(done.keys | step.keys, own, step.settled)
            if safe:
                return [done]
            options = self._single_changes(edited(documents, done.edits), done.settled)
        return []

    def _single_changes(self, documents: Sequence[Document], settled: Settled) -> list[Change]:
        editor, changes = Editor(read(documents), settled.plan), dict[str, Change | None]()
        self.progress("Pricing the changes")
        for keys in _other_keys(settled):
            with suppress(InputError):
                edits = editor.edits_for(self.circumstances.estimate(settled.keys | keys))
                words = str([edit.phrase() for edit in edits])
                if words not in changes and not keys.keys() & self.circumstances.given.keys():
                    changes[words] = self._applied(documents, editor.reading, settled, keys, edits)
        return [change for change in changes.values() if change]

    def change_towards(self, documents: Sequence[Document], settled: Settled, other: Plan) -> Change | None:
        """Edit the files towards another plan. The result must be as safe as that plan, and about as fast."""
        editor = Editor(read(documents), settled.plan)
        with suppress(InputError):
            change = self._applied(documents, editor.reading, settled, {}, editor.edits_for(other))
            if change and _time_s(change.plan) <= _time_s(other) * (1 + _CLOSE_ENOUGH):
                return change if self.is_safe(change.plan) or _headroom(change) >= other.estimate.headroom else None
        return None

    def _applied(
        self, documents: Sequence[Document], before: Reading, settled: Settled, keys: dict[str, Any], edits: list[Edit]
    ) -> Change | None:
        """Price the edited files. Return None if their batch or devices differ, or if more of them goes unpriced."""
        if not edits:
            return None
        reading = read(edited(documents, edits))
        other = self.circumstances.settle(reading)
        old, new = (
            (own.stated.get(DEVICES), each.plan.job.global_batch, each.plan.job.engine)
            for own, each in ((before, settled), (reading, other))
        )
        keeps_job = new in (old, (other.plan.cluster.devices, *old[1:]))
        runs = _a_release_runs(other.plan) or not _a_release_runs(settled.plan)
        return Change(keys, edits, other) if keeps_job and runs and {*other.notes} <= {*settled.notes} else None


def _a_release_runs(plan: Plan) -> bool:
    """Some jobs are priced because older releases ran them. We advise only what a release that we know can run."""
    releases = exporter_named(plan.job.engine).releases if plan.job.engine in EXPORTS else ()
    return any(not release.why_unsupported(plan) for release in releases)


def _time_s(plan: Plan) -> float:
    return plan.estimate.step_time_s


def _headroom(change: Change) -> float:
    return change.plan.estimate.headroom


def _other_keys(settled: Settled) -> Iterator[dict[str, Any]]:
    """Yield each change of one key, which comes first, with what an engineer would change along with it."""
    job, layout = settled.plan.job, settled.plan.layout
    for variant in job_variants(job, Request())[1:]:
        keys = {key: value for key, value in variant.switches if value != job.value(key)}
        yield keys | _needed_by(settled, keys)
    for factor in (2, 4, 0.5, 0.25, 1 / layout.micro_batch):
        if (size := int(layout.micro_batch * factor)) not in (0, layout.micro_batch):
            yield {"micro_batch": size}
    for key in ("recompute", "zero"):
        others = {"recompute_layers": None} if key == "recompute" else {}
        yield from ({key: value, **others} for value in job.trainer.values(key) if value != getattr(layout, key))
    for key in ("tp", "pp", "cp", "ep"):
        now = getattr(layout, key)
        for value in (2 * now, now // 2) if now % 2 == 0 else (2 * now,):
            yield {key: value, "zero_group": None} | _entailed(settled, key, value)
    if layout.tp > 1:
        yield {"sequence_parallel": not layout.sequence_parallel}
    for virtual in {1, 2, 4} - {layout.virtual_stages} if layout.pp > 1 else ():
        yield {"virtual_stages": virtual, "schedule": None, "layer_split": None}


def _needed_by(settled: Settled, switches: dict[str, Any]) -> dict[str, Any]:
    """Give the layout without which a switch has nothing to act on."""
    layout = settled.plan.layout
    if switches.get("recompute_modules"):
        return {"recompute": "selective", "recompute_layers": None}
    if switches.get("tp_overlap") and layout.tp > 1:
        return {"sequence_parallel": True}
    if switches.get("ep_overlap") and layout.pp > 1 and layout.virtual_stages == 1:
        return {"virtual_stages": 2, "schedule": None, "layer_split": None}
    return {}


def _entailed(settled: Settled, key: str, value: int) -> dict[str, Any]:
    layout = settled.plan.layout
    if key == "pp":
        return {"layer_split": None} | ({"schedule": None, "virtual_stages": None} if value == 1 else {})
    if key == "tp":
        has_sequence_parallel = True in settled.plan.job.trainer.sequence_parallel
        follows = {"etp": None} if layout.etp == layout.tp and layout.ep == 1 else {}
        return follows | ({"sequence_parallel": has_sequence_parallel} if layout.tp == 1 else {})
    return {}
