"""Cutting a model into chunks, in numbers only: prune the ranges of layers in numpy, and let CP-SAT decide."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from math import inf, isfinite
from typing import NamedTuple

import numpy as np
from ortools.sat.python import cp_model

from planner.graph.ir import Array
from planner.search.cp_sat import solve_model

_UNITS = 10**7  # CP-SAT counts in integers: this many make the time of the slowest chunk
_LONGEST_OVER_MEAN, _ALWAYS_TRIED_LAYERS = 2.5, 8  # how much work one chunk may be given
# Among cuts that are equally fast, prefer the even ones, and then those that load the later chunks.
_EVENNESS, _LATER_FIRST = 1e-2, 1e-2


class Variant(NamedTuple):
    """One way to run a stage, by layer: time and memory, what recompute adds and spares, and a passing peak."""

    time_s: Array
    extra_s: Array
    held_nbytes: Array
    spared_nbytes: Array
    passing_nbytes: Array


class Piece(NamedTuple):
    """A chunk's layers, its variant, and how many of its first layers are recomputed."""

    start: int
    stop: int
    variant: int
    recomputed: int


class Staging(NamedTuple):
    pieces: list[Piece]
    time_s: float
    gap: float


@dataclass(frozen=True)
class StageProblem:
    """Minimise `slowest` times the slowest chunk, plus `each` times every chunk, plus `travel` times every transfer.

    Chunk c is on stage c % stages, and `variants` and `limits_nbytes` are by stage. `transfer_s[c][p]` is the
    transfer into chunk c if it begins at layer p, infinite where it may not; `blocking` of it holds up both chunks.
    `recompute_layers`, if given, is how many layers every chunk recomputes, as far as it has them.
    """

    recomputable: Array
    variants: Sequence[Sequence[Variant]]
    limits_nbytes: Sequence[float]
    transfer_s: Sequence[Array]
    slowest: float
    each: float = 0.0
    travel: float = 0.0
    blocking: float = 1.0
    recompute_layers: int | None = None


class _Ranges(NamedTuple):
    """By first layer and by length less one: the best time within the memory limit, and how it is reached."""

    time_s: Array
    variant: Array
    recomputed: Array


def solve_stages(problem: StageProblem, effort: float = 0.2) -> Staging | None:
    layers, stages = len(problem.recomputable), len(problem.variants)
    stops = np.minimum(
        np.arange(layers if len(problem.transfer_s) > 1 else 1)[:, None] + np.arange(1, _longest(problem) + 1),
        layers + 1,
    )
    ranges = [_best_ranges(problem, stage, stops) for stage in range(stages)]
    leaving = [np.append(row, [inf, inf]) for row in problem.transfer_s[1:]] + [
        np.append(np.full(layers, inf), [0, inf])
    ]
    loads, sums = [], []
    for chunk, entering in enumerate(problem.transfer_s):
        both = entering[: len(stops), None] + leaving[chunk][stops]
        loads.append(np.where(np.isinf(both), inf, ranges[chunk % stages].time_s + problem.blocking * _or_zero(both)))
    bottlenecks = _through(loads, stops, layers, np.maximum)
    if not isfinite(least_s := float(bottlenecks[0].min())):
        return None
    for chunk, (load, entering) in enumerate(zip(loads, problem.transfer_s)):
        time_s, transfer_s = _or_zero(load), _or_zero(entering[: len(stops), None])
        tie_break = _EVENNESS * (time_s / least_s - _LATER_FIRST * chunk / len(loads)) / len(loads)
        sums.append(np.where(np.isinf(load), inf, time_s * (problem.each + tie_break) + problem.travel * transfer_s))

    # The cheapest cut among those with the least bottleneck is in hand. A range stays only if it could match that.
    level = _through(
        [np.where(load <= least_s * (1 + 1e-9), cost, inf) for load, cost in zip(loads, sums)], stops, layers, np.add
    )
    totals = _through(sums, stops, layers, np.add)
    higher_s = min(float(load.min(where=load > least_s * (1 + 1e-9), initial=inf)) for load in loads)
    in_hand_s = (problem.slowest * least_s + level[0].min()) * (1 + 1e-12)
    arcs = []
    for chunk, (flat, bottleneck, total) in enumerate(zip(level, bottlenecks, totals)):
        best_s = np.minimum(
            problem.slowest * least_s + flat, problem.slowest * np.maximum(bottleneck, higher_s) + total
        )
        arcs += [(chunk, start, length) for start, length in np.argwhere(best_s <= in_hand_s).tolist()]
    return _decide(problem, arcs, loads, sums, ranges, _UNITS / least_s, effort)


def _longest(problem: StageProblem) -> int:
    """The most layers that a chunk is tried with."""
    layers, chunks, variant = len(problem.recomputable), len(problem.transfer_s), problem.variants[0][0]
    elapsed, lean_s = _prefix(variant.time_s), variant.time_s + variant.extra_s
    reach = np.searchsorted(elapsed, elapsed + _LONGEST_OVER_MEAN * lean_s.sum() / chunks + lean_s.max(), "right")
    forced = np.diff([*(np.isfinite(row).argmax() for row in problem.transfer_s), layers])[: chunks - 1]
    last = layers - np.flatnonzero(np.isfinite(problem.transfer_s[-1])).max(initial=0)
    return int(min(layers, max(_ALWAYS_TRIED_LAYERS, (reach - np.arange(layers + 1)).max(), last, *forced)))


def _or_zero(values: Array) -> Array:
    return np.where(np.isinf(values), 0.0, values)


def _prefix(values: Array) -> Array:
    """The sum before each position."""
    return np.concatenate([[0], np.cumsum(values)])


def _best_ranges(problem: StageProblem, stage: int, stops: Array) -> _Ranges:
    layers, starts = len(problem.recomputable), np.arange(len(stops))[:, None]
    stops, counted = np.minimum(stops, layers), _prefix(problem.recomputable)
    best = _Ranges(np.full(stops.shape, inf), np.zeros(stops.shape, int), np.zeros(stops.shape, int))
    for index, variant in enumerate(problem.variants[stage]):
        time_s, extra_s, held, spared = map(_prefix, variant[:4])
        passing = np.maximum.accumulate(variant.passing_nbytes[stops - 1], axis=1)
        short = held[stops] - held[starts] + passing - problem.limits_nbytes[stage]
        if problem.recompute_layers is None:
            until = np.searchsorted(np.maximum.accumulate(spared), spared[starts] + short)
        else:
            until = np.searchsorted(counted, counted[starts] + problem.recompute_layers)
        until = np.clip(until, starts, stops)
        fits = spared[until] - spared[starts] >= short
        found = np.where(fits, time_s[stops] - time_s[starts] + extra_s[until] - extra_s[starts], inf)
        better = found < best.time_s * (1 - 1e-9)
        best.time_s[better], best.variant[better] = found[better], index
        best.recomputed[better] = (counted[until] - counted[starts])[better]
    return best


def _through(costs: list[Array], stops: Array, layers: int, join: np.ufunc) -> list[Array]:
    """For each range of each chunk, the cost of the best whole cut that uses it. `join` is how costs combine."""
    before = [np.append(0.0, np.full(layers + 1, inf))]
    for cost in costs[:-1]:
        before.append(np.full(layers + 2, inf))
        np.minimum.at(before[-1], stops, join(before[-2][: len(stops), None], cost))
    after, through = np.append(np.full(layers, inf), [0.0, inf]), []
    for cost, reached in zip(costs[::-1], before[::-1]):
        onward = join(cost, after[stops])
        through.append(join(reached[: len(stops), None], onward))
        after = np.append(onward.min(1), np.full(layers + 2 - len(stops), inf))
    return through[::-1]


def _decide(
    problem: StageProblem,
    arcs: list[tuple[int, int, int]],
    loads: list[Array],
    sums: list[Array],
    ranges: list[_Ranges],
    scale: float,
    effort: float,
) -> Staging | None:
    """One range for each chunk, each beginning where the one before ends."""
    model = cp_model.CpModel()
    picks = {arc: model.new_bool_var("") for arc in arcs}
    load_of = {arc: round(scale * loads[arc[0]][arc[1:]]) for arc in arcs}
    slowest = model.new_int_var_from_domain(
        cp_model.Domain.from_values([x for x in load_of.values() if x >= _UNITS]), ""
    )
    by_chunk, balance = defaultdict(list), defaultdict(list)
    for arc, pick in picks.items():
        chunk, start, length = arc
        by_chunk[chunk].append(pick)
        balance[chunk, start].append((pick, 1))
        balance[chunk + 1, start + length + 1].append((pick, -1))
        if load_of[arc] > _UNITS:
            model.add(slowest >= load_of[arc]).only_enforce_if(pick)
    for options in by_chunk.values():
        model.add_exactly_one(options)
    for (chunk, _), terms in balance.items():
        if 0 < chunk < len(loads):
            model.add(cp_model.LinearExpr.weighted_sum(*zip(*terms)) == 0)
    prices = [round(scale * sums[arc[0]][arc[1:]]) for arc in arcs]
    model.minimize(problem.slowest * slowest + cp_model.LinearExpr.weighted_sum(list(picks.values()), prices))
    if not (solver := solve_model(model, effort)):
        return None
    pieces = [
        Piece(start, start + length + 1, *(int(table[start, length]) for table in ranges[chunk % len(ranges)][1:]))
        for (chunk, start, length), pick in picks.items()
        if solver.value(pick)
    ]
    return Staging(
        pieces, solver.objective_value / scale, max(0.0, 1 - solver.best_objective_bound / solver.objective_value)
    )
