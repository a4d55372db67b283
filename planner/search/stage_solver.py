"""Cutting a model into stages, in numbers only. CP-SAT picks the boundaries with each stage's variant and recompute."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from ortools.sat.python import cp_model

from planner.search.cp_sat import solve_model

_UNITS = 10**6  # CP-SAT counts in integers: this many make a stage's fair share of the time, and its memory
_TRACKED_PEAKS = 4


class Run(NamedTuple):
    """Equal layers in a row."""

    layers: int
    recomputable: bool = True


class LayerCost(NamedTuple):
    """`time_s` is for each micro-batch and `step_s` for each step.

    `kept_nbytes` is held for each micro-batch between its forward and its backward, and `lagging_nbytes` from there
    until its weight gradients are done. `passing_nbytes` comes on top while the layer runs.
    """

    time_s: float
    step_s: float = 0.0
    state_nbytes: float = 0.0
    kept_nbytes: float = 0.0
    lagging_nbytes: float = 0.0
    passing_nbytes: float = 0.0


class Variant(NamedTuple):
    """One way to run a stage: the cost of a layer of each run, as it is and if it is recomputed."""

    plain: tuple[LayerCost, ...]
    recomputed: tuple[LayerCost, ...]


class Staging(NamedTuple):
    """Where the chunks begin and end, each stage's variant, and how many of each chunk's first layers are recomputed."""

    bounds: tuple[int, ...]
    variants: tuple[int, ...]
    recomputed: tuple[int, ...]
    gap: float = 0.0


@dataclass(frozen=True)
class StageProblem:
    """Chunk c is on stage c % stages. `variants` and `limits_nbytes` are by stage; `ahead` and `lagging` by chunk.

    `transfer_s[c][p]` is what chunk c pays to begin at layer p, and infinite where it may not. `recompute_layers`
    fixes how many layers a chunk recomputes, as far as it has them. If `uniform`, all stages choose alike.
    """

    runs: Sequence[Run]
    variants: Sequence[Sequence[Variant]]
    limits_nbytes: Sequence[float]
    ahead: Sequence[int]
    lagging: Sequence[int]
    transfer_s: Sequence[Sequence[float]]
    micro_batches: int
    bubble_share: float = 1.0
    blocking_share: float = 1.0
    recompute_layers: int | None = None
    uniform: bool = False

    @property
    def stages(self) -> int:
        return len(self.variants)

    def objective(self, stage_s: Any, chunk_s: Any, all_chunks_s: Any, step_s: Any, transfers_s: Any) -> Any:
        """The step time, from the slowest stage, the slowest chunk, all chunks, the slowest update and the transfers.

        The pipeline fills and drains at a pace between its mean chunk's and its slowest one's.
        """
        chunks = len(self.ahead)
        filling = self.bubble_share * (self.stages - 1) * (chunk_s + all_chunks_s * (1 / chunks)) * 0.5
        travelling = 2 * (1 - self.blocking_share) * self.stages / chunks * transfers_s
        return self.micro_batches * stage_s + filling + step_s + travelling

    def evaluate(self, staging: Staging) -> tuple[float, list[float]]:
        """The objective, and each stage's memory."""
        owners = [index for index, run in enumerate(self.runs) for _ in range(run.layers)]
        transfers = [row[start] for row, start in zip(self.transfer_s, staging.bounds)] + [0.0]
        chunk_s, step_s, held, passing = [], *([0.0] * self.stages for _ in range(3))
        for chunk, (start, stop) in enumerate(pairwise(staging.bounds)):
            stage, left = chunk % self.stages, staging.recomputed[chunk]
            variant = self.variants[stage][staging.variants[stage]]
            chunk_s.append(self.blocking_share * (transfers[chunk] + transfers[chunk + 1]))
            for run in owners[start:stop]:
                again = left > 0 and self.runs[run].recomputable
                left -= again
                cost = (variant.recomputed if again else variant.plain)[run]
                chunk_s[-1] += cost.time_s
                step_s[stage] += cost.step_s
                held[stage] += self.held_nbytes(chunk, cost)
                passing[stage] = max(passing[stage], self.passing_nbytes(variant)[run])
        slowest_s = max(sum(chunk_s[stage :: self.stages]) for stage in range(self.stages))
        time_s = self.objective(slowest_s, max(chunk_s), sum(chunk_s), max(step_s), sum(transfers))
        return time_s, [a + b for a, b in zip(held, passing)]

    def held_nbytes(self, chunk: int, cost: LayerCost) -> float:
        return cost.state_nbytes + self.ahead[chunk] * cost.kept_nbytes + self.lagging[chunk] * cost.lagging_nbytes

    def passing_nbytes(self, variant: Variant) -> list[float]:
        """By run. All but the few largest count as the largest of the rest, which keeps the model small."""
        own = [max(a.passing_nbytes, b.passing_nbytes) for a, b in zip(*variant)]
        floor = sorted([*own, *[0.0] * (_TRACKED_PEAKS + 1)], reverse=True)[_TRACKED_PEAKS]
        return [max(nbytes, floor) for nbytes in own]


def solve_stages(problem: StageProblem, effort: float = 0.15) -> Staging | None:
    builder = _StageModel(problem)
    if not (solver := solve_model(builder.model, effort)):
        return None
    return Staging(
        tuple(solver.value(bound) for bound in builder.bounds),
        tuple(next(i for i, pick in enumerate(picks) if solver.value(pick)) for picks in builder.picks),
        tuple(solver.value(sum(row)) for row in builder.again),
        max(0.0, 1 - solver.best_objective_bound / solver.objective_value),
    )


class _StageModel:
    def __init__(self, problem: StageProblem) -> None:
        self.problem, self.model = problem, cp_model.CpModel()
        self.starts = [0, *accumulate(run.layers for run in problem.runs)]
        costs = [(run, c) for variant in problem.variants[0] for x in variant for run, c in zip(problem.runs, x)]
        fair_s = sum(run.layers * cost.time_s for run, cost in costs) / (2 * len(problem.variants[0]) * problem.stages)
        self.scale = _UNITS / fair_s
        self.most = 1000 * _UNITS * problem.stages * max(1, round(max(c.step_s * r.layers for r, c in costs) / fair_s))

        chunks = len(problem.ahead)
        self.bounds, before, transfers = zip(*(self._boundary(chunk) for chunk in range(chunks + 1)))
        self.counts = [self._counts(a, b) for a, b in pairwise(before)]
        everywhere = self._number(self.starts[-1]) if problem.uniform else None
        self.again = [self._recomputed(counts, everywhere) for counts in self.counts]
        self.picks = [self._picks()] * problem.stages if problem.uniform else [self._picks() for _ in problem.variants]

        chunk_s = [self._number(self.most) for _ in range(chunks)]
        slowest_stage_s, slowest_chunk_s, slowest_step_s = (self._number(self.most) for _ in range(3))
        totals = []
        for stage in range(problem.stages):
            own = range(stage, chunks, problem.stages)
            blocked = {c: sum(transfers[b][0] for b in (c, c + 1)) for c in own}
            self._stage(stage, {c: chunk_s[c] - blocked[c] for c in own}, slowest_step_s)
            self.model.add(slowest_stage_s >= sum(chunk_s[c] for c in own))
            totals.append(self._bound_layers(stage, slowest_stage_s - sum(blocked.values())))
        for run, column in zip(problem.runs, zip(*totals)):
            self.model.add(sum(column) == run.layers)
        for time_s in chunk_s:
            self.model.add(slowest_chunk_s >= time_s)
        in_full = sum(transfer[1] for transfer in transfers)
        # Where recompute does not slow the slowest stage, it is still not wanted.
        needless = 1e-3 * sum(map(sum, self.again))
        self.model.minimize(
            problem.objective(slowest_stage_s, slowest_chunk_s, sum(chunk_s), slowest_step_s, in_full) + needless
        )

    def _number(self, most: int) -> Any:
        return self.model.new_int_var(0, most, "")

    def _picks(self) -> list[Any]:
        picks = [self.model.new_bool_var("") for _ in self.problem.variants[0]]
        self.model.add_exactly_one(picks)
        return picks

    def _boundary(self, chunk: int) -> tuple[Any, list[Any], tuple[Any, Any]]:
        """Where a chunk begins, how many layers of each run lie before that, and its transfer (blocking, in full)."""
        problem, model, end = self.problem, self.model, self.starts[-1]
        if chunk in (0, len(problem.ahead)):
            return end * bool(chunk), [run.layers * bool(chunk) for run in problem.runs], (0, 0)
        room = range(chunk, end - len(problem.ahead) + chunk + 1)
        prices = {p: problem.transfer_s[chunk][p] for p in room if problem.transfer_s[chunk][p] < float("inf")} or {
            end + 1: 0.0
        }
        position = model.new_int_var_from_domain(cp_model.Domain.from_values(list(prices)), "")
        before: list[Any] = []
        for start, run in zip(self.starts, problem.runs):
            low, high = (min(max(p - start, 0), run.layers) for p in (min(prices), max(prices)))
            before.append(low if low == high else model.new_int_var(low, high, ""))
        model.add(sum(before) == position)
        for (earlier, run), (later, _) in pairwise(zip(before, problem.runs)):
            self._only_after(later, earlier, run.layers)

        def priced(share: float) -> Any:
            table = [round(share * self.scale * prices.get(p, min(prices.values()))) for p in range(max(prices) + 1)]
            if len(set(table)) == 1:
                return table[0]
            model.add_element(position, table, price := self._number(max(table)))
            return price

        return position, before, (priced(problem.blocking_share), priced(1.0))

    def _only_after(self, later: Any, earlier: Any, full: Any) -> None:
        """`later` stays 0 until `earlier` is full."""
        if not (isinstance(later, int) and isinstance(earlier, int)):
            begun = self.model.new_bool_var("")
            self.model.add(earlier == full).only_enforce_if(begun)
            self.model.add(later == 0).only_enforce_if(~begun)

    def _counts(self, before: list[Any], after: list[Any]) -> list[Any]:
        counts = []
        for run, a, b in zip(self.problem.runs, before, after):
            counts.append(b - a if isinstance(a, int) and isinstance(b, int) else self._number(run.layers))
            self.model.add(counts[-1] == b - a)
        self.model.add(sum(counts) >= 1)
        return counts

    def _recomputed(self, counts: list[Any], everywhere: Any) -> list[Any]:
        """How many of each run's layers a chunk recomputes: they are its first ones."""
        runs, model = self.problem.runs, self.model
        fixed = self.problem.recompute_layers
        if fixed is not None and fixed in (0, self.starts[-1]):
            return [count if run.recomputable and fixed else 0 for run, count in zip(runs, counts)]
        again = [self._number(run.layers) if run.recomputable else 0 for run in runs]
        open_ = [(a, count) for a, count, run in zip(again, counts, runs) if run.recomputable]
        for some, count in open_:
            model.add(some <= count)
        for index in range(1, len(open_)):
            self._only_after(sum(a for a, _ in open_[index:]), *open_[index - 1])
        if (wanted := everywhere if fixed is None else fixed) is not None:
            model.add_min_equality(sum(again), [wanted, sum(count for _, count in open_)])
        return again

    def _sum(self, chunk: int, plain: Sequence[float], recomputed: Sequence[float], scale: float) -> Any:
        pairs = zip(self.counts[chunk], self.again[chunk], plain, recomputed)
        return sum(
            count * round(a * scale) + again * (round(b * scale) - round(a * scale)) for count, again, a, b in pairs
        )

    def _stage(self, stage: int, chunk_s: dict[int, Any], step_s: Any) -> None:
        problem, model = self.problem, self.model
        memory_scale = _UNITS / max(problem.limits_nbytes[stage], 1.0)
        present: dict[int, Any] = {}
        for variant, pick in zip(problem.variants[stage], self.picks[stage]):
            for chunk, time_s in chunk_s.items():
                model.add(time_s >= self._sum(chunk, *_by(variant, "time_s"), self.scale)).only_enforce_if(pick)
            model.add(
                step_s >= sum(self._sum(c, *_by(variant, "step_s"), self.scale) for c in chunk_s)
            ).only_enforce_if(pick)
            held = sum(
                self._sum(c, *([problem.held_nbytes(c, x) for x in side] for side in variant), memory_scale)
                for c in chunk_s
            )
            passing = problem.passing_nbytes(variant)
            model.add(held + round(min(passing) * memory_scale) <= _UNITS).only_enforce_if(pick)
            for run in (run for run, nbytes in enumerate(passing) if nbytes > min(passing)):
                if run not in present:
                    present[run] = model.new_bool_var("")
                    model.add(sum(self.counts[c][run] for c in chunk_s) == 0).only_enforce_if(~present[run])
                model.add(held + round(passing[run] * memory_scale) <= _UNITS).only_enforce_if(pick, present[run])
        for chunk, time_s in chunk_s.items():
            model.add(time_s >= self._sum(chunk, *self._fastest(stage), self.scale))

    def _fastest(self, stage: int) -> list[list[float]]:
        """Times that hold whichever variant is picked. They give the solver its bound."""
        times = [_by(variant, "time_s") for variant in self.problem.variants[stage]]
        return [[min(column) for column in zip(*(one[side] for one in times))] for side in (0, 1)]

    def _bound_layers(self, stage: int, time_s: Any) -> list[Any]:
        """A stage holds whole layers. Said of its totals, that settles the bound by rounding alone."""
        totals = [self._number(run.layers) for run in self.problem.runs]
        for run, total in enumerate(totals):
            self.model.add(total == sum(counts[run] for counts in self.counts[stage :: self.problem.stages]))
        least = [round(min(pair) * self.scale) for pair in zip(*self._fastest(stage))]
        self.model.add(time_s >= cp_model.LinearExpr.weighted_sum(totals, least))
        return totals


def _by(variant: Variant, field: str) -> tuple[list[float], list[float]]:
    return [getattr(cost, field) for cost in variant.plain], [getattr(cost, field) for cost in variant.recomputed]
