from itertools import combinations, pairwise
from math import inf

import numpy as np
import pytest

from planner.search.stage_solver import StageProblem, Variant, solve_stages


def random_problem(seed):
    rng = np.random.default_rng(seed)
    layers, stages = int(rng.integers(4, 9)), int(rng.integers(1, 4))
    chunks = stages * (2 if 1 < stages <= layers // 2 and seed % 3 == 0 else 1)
    recomputable = rng.random(layers) < 0.8

    def variant():
        time_s, extra_s, held, passing = rng.random((4, layers))
        return Variant(time_s + 0.1, extra_s * recomputable, held, 0.8 * held * recomputable, passing)

    transfers = [np.where(rng.random(layers) < 0.15, inf, 0.3 * rng.random(layers)) for _ in range(chunks - 1)]
    return StageProblem(
        recomputable=recomputable,
        variants=[[variant(), variant()] for _ in range(stages)],
        limits_nbytes=(1 + rng.random(stages) * 0.6 * layers / chunks).tolist(),
        transfer_s=[np.append(0.0, np.full(layers - 1, inf)), *transfers],
        slowest=float(rng.integers(1, 6)),
        each=rng.random(),
        travel=rng.random(),
        blocking=rng.random(),
        recompute_layers=[None, None, 1][seed % 3],
    )


def chunk_time_s(problem, chunk, start, stop, variant, recomputed):
    stage = chunk % len(problem.variants)
    costs = problem.variants[stage][variant]
    again = [layer for layer in range(start, stop) if problem.recomputable[layer]][:recomputed]
    nbytes = costs.held_nbytes[start:stop].sum() - costs.spared_nbytes[again].sum()
    fits = nbytes + costs.passing_nbytes[start:stop].max() <= problem.limits_nbytes[stage]
    return costs.time_s[start:stop].sum() + costs.extra_s[again].sum() if fits else inf


def objective(problem, bounds, times_s):
    transfers = [row[start] for row, start in zip(problem.transfer_s, bounds)] + [0.0]
    if inf in transfers or inf in times_s:
        return inf
    loads = [time_s + problem.blocking * sum(both) for time_s, both in zip(times_s, pairwise(transfers))]
    return problem.slowest * max(loads) + problem.each * sum(loads) + problem.travel * sum(transfers)


def brute_force(problem):
    layers, best = len(problem.recomputable), inf
    counts = range(layers + 1) if problem.recompute_layers is None else [problem.recompute_layers]
    for inner in combinations(range(1, layers), len(problem.transfer_s) - 1):
        bounds = (0, *inner, layers)
        times_s = [
            min(chunk_time_s(problem, chunk, *ends, variant, count) for variant in (0, 1) for count in counts)
            for chunk, ends in enumerate(pairwise(bounds))
        ]
        best = min(best, objective(problem, bounds, times_s))
    return best


def test_boundaries_variants_and_recompute_equal_brute_force():
    solved = recomputing = 0
    for seed in range(150):
        problem = random_problem(seed)
        staging, best = solve_stages(problem), brute_force(problem)
        assert (staging is None) == (best == inf), seed
        if staging:
            bounds = [0, *(piece.stop for piece in staging.pieces)]
            assert [piece.start for piece in staging.pieces] == bounds[:-1]
            times_s = [chunk_time_s(problem, chunk, *piece) for chunk, piece in enumerate(staging.pieces)]
            assert objective(problem, bounds, times_s) == pytest.approx(best, rel=1e-6), seed
            assert staging.gap < 1e-6
            solved += 1
            recomputing += any(piece.recomputed for piece in staging.pieces)
    assert solved > 80 and recomputing > 30
