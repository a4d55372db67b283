"""Fit the engines' time constants to measured runs, and check them by leaving out one model at a time.

Each run is lowered once, and its program is then repriced. The fit is Gauss-Newton on the constants' logarithms, for
the mean absolute error within each group of runs and then over groups. A group is one kind of job from one source.
Copy the shared constants into costmodel/engines.py and the others into planner/trainers/, and repeat until they
settle, since each round is damped. The spreads go into planner/pricing/caveats.py.
"""

import argparse
from collections import Counter
from dataclasses import replace
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

import numpy as np

from costmodel.engines import RunConstants
from planner.accuracy.jobs import JobRun
from planner.accuracy.run_plans import plan_of
from planner.accuracy.runs import Run, read_runs
from planner.accuracy.scoring import Prediction, errors_of, score
from planner.pricing.caveats import has_long_sequences, kind_of
from planner.pricing.simulation import step_seconds
from planner.program.engine import Engine
from planner.trainers import all_engines

# The first was set by the order of the runs within sweeps, since the mean error barely depends on it. The second is
# counted. The third was set by the pairs of runs that differ only in their recipe.
SET_BY_HAND = ("collective_wait", "overlap_passes", "fine_scaling_speed")
AT_MOST_ONE = ("_speed", "_overlap", "_slowdown", "_share")  # the endings of the names of efficiencies and shares
AT_LEAST_ONE = ("streaming_passes", "nf4_passes", "unpacking_passes")
LEAST_GROUP = 10  # a smaller group weighs less, so that a few runs cannot outweigh a large source
SMOOTHING = 0.01  # errors below this count by their square
DAMPING = 2e-3  # holds a constant that the rows do not determine
LEFT_OUT_DAMPING = 2e-5  # more would pull towards the fit that saw the model, and flatter the check
STIFFNESS = 1e6
NUDGE = 0.02


class Constant(NamedTuple):
    """A constant of all engines has no `owner`. An engine that has another's value has borrowed it, and follows it."""

    name: str
    value: float
    owner: str | None = None

    def belongs_to(self, engine: Engine) -> bool:
        return not self.owner or getattr(engine, self.name) == self.value


CONSTANTS = [
    *(Constant(name, value) for name, value in RunConstants()._asdict().items() if name not in SET_BY_HAND),
    *(Constant(name, getattr(engine, name), engine.name) for engine in all_engines() for name in engine.fitted),
]


class Problem:
    def __init__(self, runs: list[Run | JobRun]) -> None:
        self.runs, self.plans = runs, [plan_of(run) for run in runs]
        self.measured_s = np.array([run.step_time_s for run in runs])
        self.groups = np.array([f"{run.source} {getattr(run, 'kind', '')}".strip() for run in runs])
        self._bearing: dict[Constant, np.ndarray] = {}

    def residuals(self, logs: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return the logarithm of predicted over measured time."""
        engines = {engine: with_constants(engine, logs) for engine in {self.plans[row].engine for row in rows}}
        plans = [self.plans[row] for row in rows]
        times_s = [step_seconds(plan.program, plan.mesh, plan.cluster, engines[plan.engine]) for plan in plans]
        return np.asarray(np.log(times_s) - np.log(self.measured_s[rows]))

    def linearised(self, logs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        residuals = self.residuals(logs, np.arange(len(self.runs)))
        jacobian = np.zeros((len(self.runs), len(CONSTANTS)))
        for column, constant in enumerate(CONSTANTS):
            rows = self._bearing.get(constant)
            if rows is None:
                rows = np.flatnonzero([constant.belongs_to(plan.engine) for plan in self.plans])
            nudged = logs - NUDGE * (np.arange(len(logs)) == column)
            jacobian[rows, column] = (residuals[rows] - self.residuals(nudged, rows)) / NUDGE
            if not constant.owner:
                self._bearing[constant] = np.flatnonzero(jacobian[:, column])
        return residuals, jacobian

    def improved(
        self, logs: np.ndarray, residuals: np.ndarray, jacobian: np.ndarray, kept: np.ndarray, damping: float = DAMPING
    ) -> np.ndarray:
        """Find the best constants for the `kept` rows, on the linear model, by reweighted least squares."""
        counts = Counter(self.groups[kept])
        weights = np.array(
            [1 / max(counts[group], LEAST_GROUP) / len(counts) if keep else 0 for group, keep in zip(self.groups, kept)]
        )
        room = np.array([-log if each.name.endswith(AT_MOST_ONE) else 1.0 for each, log in zip(CONSTANTS, logs)])
        floor = np.array([-log if each.name in AT_LEAST_ONE else -1.0 for each, log in zip(CONSTANTS, logs)])
        step, limits, held = np.zeros((3, len(logs)))
        for _ in range(50):
            weighted = jacobian.T * weights / np.hypot(residuals + jacobian @ step, SMOOTHING)
            # A constant that has passed its limit is held there, so that the others make up for it.
            passed = (step > room) | (step < floor)
            limits[passed], held[passed] = STIFFNESS, step.clip(floor, room)[passed]
            matrix = weighted @ jacobian + np.diag(damping + limits)
            step = np.linalg.solve(matrix, limits * held - weighted @ residuals)
        return np.asarray(logs + step.clip(floor, room))


def with_constants(engine: Engine, logs: np.ndarray) -> Engine:
    pairs = zip(CONSTANTS, np.exp(logs))
    values: dict[str, Any] = {each.name: float(value) for each, value in pairs if each.belongs_to(engine)}
    shared = {name: values.pop(name) for name in RunConstants._fields if name in values}
    return replace(engine, run=engine.run._replace(**shared), **values)


def left_out(problem: Problem, logs: np.ndarray, linear: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    """Reprice each row under constants that were fitted without any run of a model of its widths."""
    specs = [plan.graph.origin.get("decoder") or {"hidden": plan.graph.name} for plan in problem.plans]
    models = np.array([str([spec.get(key) for key in ("hidden", "ffn_hidden", "gated")]) for spec in specs])
    residuals = np.zeros(len(models))
    for model in set(models):
        rows = np.flatnonzero(models == model)
        residuals[rows] = problem.residuals(problem.improved(logs, *linear, models != model, LEFT_OUT_DAMPING), rows)
    print(f"{len(set(models))} models were left out in turn.")
    return residuals


def print_errors(problem: Problem, files: np.ndarray, columns: dict[str, np.ndarray]) -> None:
    """Print each group's errors, and their means for each file and kind of job."""
    kinds = np.array([f"{file} {getattr(run, 'kind', '')}".strip() for file, run in zip(files, problem.runs)])
    print(f"{'':48}{'runs':>6}" + "".join(f"{title:>10}" for title in columns))
    for kind in sorted({*kinds}):
        rows = {
            group: (kinds == kind) & (problem.groups == group) for group in sorted({*problem.groups[kinds == kind]})
        }
        table = {group: [np.abs(np.expm1(c[own])).mean() for c in columns.values()] for group, own in rows.items()}
        table[f"= {kind}"] = [mean(column) for column in zip(*table.values())]
        for name, errors in table.items():
            print(f"{name:48}{rows.get(name, kinds == kind).sum():6}" + "".join(f"{error:10.1%}" for error in errors))


def print_regret(entries: list[Run | JobRun], runs: list[Run | JobRun], columns: dict[str, np.ndarray]) -> None:
    """Whether a run fits is as shipped, since no constant of memory is fitted here."""
    shipped = [Prediction.of(run, plan_of(run).estimate) for run in entries if run.sweep]
    regrets = []
    for residuals in columns.values():
        times_s = {id(run): run.step_time_s * np.exp(residual) for run, residual in zip(runs, residuals)}
        refitted = [each._replace(step_time_s=times_s.get(id(each.run), each.step_time_s)) for each in shipped]
        regrets.append(errors_of(refitted).regret or 0.0)
    print(f"{'regret':54}" + "".join(f"{regret:10.1%}" for regret in regrets))


def print_spread(title: str, residuals: np.ndarray) -> None:
    """Each run counts once. Weighted by source, one run of a small source would set a percentile by itself."""
    low, high = np.quantile(np.exp(-residuals), [0.1, 0.9])
    print(f"{title}: measured over predicted time is from {low:.2f} to {high:.2f} in 80% of {len(residuals)} runs")


def plot(runs: list[Run | JobRun], residuals: np.ndarray, path: str, omitted: list[str]) -> None:
    from matplotlib import pyplot

    figure, (whole, close) = pyplot.subplots(1, 2, figsize=(11, 4.6), layout="constrained")
    measured_s, sources = np.array([run.step_time_s for run in runs]), np.array([run.source for run in runs])
    for name in sorted({*sources}.difference(omitted)):
        own = sources == name
        whole.loglog(measured_s[own], measured_s[own] * np.exp(residuals[own]), ".", alpha=0.7, label=name)
        close.semilogx(measured_s[own], 100 * np.expm1(residuals[own]), ".", alpha=0.7)
    whole.axline((1, 1), (10, 10), color="grey", linewidth=0.7)
    close.axhline(0, color="grey", linewidth=0.7)
    whole.set(xlabel="measured step time, s", ylabel="predicted with the model left out, s")
    close.set(xlabel="measured step time, s", ylabel="error, %")
    whole.legend(frameon=False)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", help="files of runs, in the formats of docs/accuracy.md")
    parser.add_argument("--rounds", type=int, default=2, help="of linearising and solving")
    parser.add_argument("--others", help="a table of runs that are only predicted, for the wider error range")
    parser.add_argument("--plot", metavar="PNG", help="draw predicted against measured; needs matplotlib")
    parser.add_argument("--omit", metavar="SOURCE", nargs="*", default=[], help="fitted, but kept out of the plot")
    arguments = parser.parse_args()
    entries = [(Path(path).name, entry.run) for path in arguments.runs for entry in read_runs(path) if entry.run]
    runs, files = [run for _, run in entries if run.step_time_s], [name for name, run in entries if run.step_time_s]
    problem, everything = Problem(runs), np.ones(len(runs), dtype=bool)
    logs = np.log([constant.value for constant in CONSTANTS])
    shipped = problem.residuals(logs, np.arange(len(runs)))
    for _ in range(arguments.rounds):
        origin, linear = logs, problem.linearised(logs)
        logs = problem.improved(origin, *linear, everything)
    for constant, value in zip(CONSTANTS, np.exp(logs)):
        print(f"{constant.name:30}{constant.value:<10.3g}{value:<10.3g}{constant.owner or 'all'}")
    fitted = problem.residuals(logs, np.arange(len(runs)))
    columns = {"shipped": shipped, "refitted": fitted, "left out": left_out(problem, origin, linear)}
    print_errors(problem, np.array(files), columns)
    print_regret([run for _, run in entries], runs, columns)
    kinds = np.array([kind_of(plan) for plan in problem.plans])
    for kind in sorted({*kinds}):
        print_spread(f"Left out, {kind}", columns["left out"][kinds == kind])
    if arguments.others:
        scored = [score(entry).prediction for entry in read_runs(arguments.others)]
        timed = [each for each in scored if each and each.time_error is not None]
        errors = np.log1p([each.time_error or 0.0 for each in timed])
        print_spread("Others", errors)
        print_spread("Others, long sequences", errors[[has_long_sequences(plan_of(each.run)) for each in timed]])
    if arguments.plot:
        plot(runs, columns["left out"], arguments.plot, arguments.omit)


if __name__ == "__main__":
    main()
