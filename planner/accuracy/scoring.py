"""Predictions for a table of runs, and how far they are from what was measured."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import mean
from typing import Any, NamedTuple
from unicodedata import normalize

from cluster_specs import Cluster
from cluster_specs.inputs.errors import InputError
from planner.accuracy.jobs import JobRun
from planner.accuracy.run_plans import plan_of
from planner.accuracy.runs import Entry, Run
from planner.pricing.estimates import Estimate

_LEAST_SWEEP = 4  # finished runs; among fewer, choosing well means little


class Prediction(NamedTuple):
    run: Run | JobRun
    step_time_s: float
    allocated_gib: float
    peak_memory_gib: float
    fits: bool
    overhead_gib: float = 0.0

    @classmethod
    def of(cls, run: Run | JobRun, estimate: Estimate) -> "Prediction":
        allocated_gib, stages = estimate.allocated_gib, estimate.stage_allocated_gib
        if isinstance(run, JobRun) and (stage := run.measured.stage) is not None:
            if not -len(stages) <= stage < len(stages):
                raise InputError(f"measured.stage: the job has no stage {stage}.")
            allocated_gib = stages[stage]
        overhead_gib = estimate.peak_memory_gib - estimate.allocated_gib
        return cls(run, estimate.step_time_s, allocated_gib, estimate.peak_memory_gib, estimate.fits, overhead_gib)

    @property
    def time_error(self) -> float | None:
        """Predicted over measured, less one."""
        measured_s = self.run.step_time_s if self.run.status != "oom" else None
        return self.step_time_s / measured_s - 1 if measured_s else None

    @property
    def memory_error(self) -> float | None:
        """A reading that includes the allocator's cache is right anywhere between the live tensors and the peak.

        A table's row is compared only if it gives allocated memory.
        """
        measured_gib, kind = self.run.peak_memory_gib, self.run.memory_kind
        if not (measured_gib and kind) or self.run.status == "oom":
            return None
        if kind == "allocated":
            return self.allocated_gib / measured_gib - 1
        nearest_gib = min(max(measured_gib, self.allocated_gib), self.allocated_gib + self.overhead_gib)
        return nearest_gib / measured_gib - 1 if isinstance(self.run, JobRun) else None


class Scored(NamedTuple):
    """A row has a prediction or an error."""

    id: str
    prediction: Prediction | None
    error: str = ""

    def to_dict(self) -> dict[str, Any]:
        if not (found := self.prediction):
            return {"id": self.id, "error": self.error}
        names = ("step_time_s", "allocated_gib", "peak_memory_gib", "fits", "time_error", "memory_error")
        figures = {name: getattr(found, name) for name in names}
        return {"id": self.id} | {name: value for name, value in figures.items() if value is not None}


def score(entry: Entry, cluster: Cluster | None = None) -> Scored:
    if not entry.run:
        return Scored(entry.id, None, entry.error)
    try:
        return Scored(entry.id, Prediction.of(entry.run, plan_of(entry.run, cluster).estimate))
    except ValueError as error:
        return Scored(entry.id, None, f"{entry.where}: {error}")


class SourceErrors(NamedTuple):
    """Means over a source's runs: of the errors' sizes, but for `time_bias`, which keeps their signs."""

    timed_runs: int
    time_error: float | None
    time_bias: float | None
    memory_error: float | None


class Errors(NamedTuple):
    """docs/accuracy.md defines these. Each is None if the table has no measurement for it."""

    time_error: float | None
    memory_error: float | None
    regret: float | None
    oom_picks: int | None
    false_fits: float | None
    false_ooms: float | None
    sources: dict[str, SourceErrors]

    def to_dict(self) -> dict[str, Any]:
        return self._asdict() | {"sources": {name: errors._asdict() for name, errors in self.sources.items()}}


def errors_of(predictions: Sequence[Prediction]) -> Errors:
    sources = {}
    for name, own in _grouped(predictions, "source").items():
        times = [each.time_error for each in own if each.time_error is not None]
        memories = [abs(each.memory_error) for each in own if each.memory_error is not None]
        if times or memories:
            sources[name] = SourceErrors(len(times), _mean(map(abs, times)), _mean(times), _mean(memories))
    sweeps = [sweep for name, sweep in _grouped(predictions, "sweep").items() if name]
    choices = [_choice(sweep) for sweep in sweeps if sum(each.time_error is not None for each in sweep) >= _LEAST_SWEEP]
    return Errors(
        time_error=_mean(errors.time_error for errors in sources.values()),
        memory_error=_mean(errors.memory_error for errors in sources.values()),
        regret=_mean(regret for regret, _ in choices),
        oom_picks=sum(failed for _, failed in choices) if choices else None,
        false_fits=_mean(each.fits for each in predictions if each.run.status == "oom"),
        false_ooms=_mean(
            not each.fits for each in predictions if each.run.status == "ok" or each.time_error is not None
        ),
        sources=sources,
    )


def _choice(sweep: list[Prediction]) -> tuple[float, bool]:
    """The regret of trying the runs in the predicted order, and whether the first one ran out of memory."""
    ranked = sorted((each for each in sweep if each.fits), key=lambda each: each.step_time_s)

    def times_s(runs: list[Prediction]) -> list[float]:
        return [each.run.step_time_s or 0.0 for each in runs if each.time_error is not None]

    chosen_s = [*times_s(ranked), max(times_s(sweep))][0]
    return chosen_s / min(times_s(sweep)) - 1, bool(ranked) and ranked[0].run.status == "oom"


def _grouped(predictions: Iterable[Prediction], column: str) -> dict[str, list[Prediction]]:
    """Labels that differ only in case or Unicode form are one, under the first spelling."""
    groups, spellings = defaultdict(list), dict[str, str]()
    for each in predictions:
        label = getattr(each.run, column)
        groups[spellings.setdefault(normalize("NFKC", label).casefold(), label)].append(each)
    return dict(sorted(groups.items()))


def _mean(values: Iterable[float | None]) -> float | None:
    known = [float(value) for value in values if value is not None]
    return mean(known) if known else None
