"""Time the command on the reference jobs, its growth with layers and devices, and the solver beside a textbook one.

Times are CPU seconds, the median of several runs. Run it on an idle machine, with bytecode caching on. `--baseline`
names a checkout of another commit, whose command is run in turn with this one's.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from cluster_specs import load_cluster
from planner import estimate, load_model
from planner.plans.requests import settle_job
from planner.pricing.simulation import stage_pricers
from planner.program.request import Request
from planner.search.cp_sat import Budget
from planner.search.driver import Search
from planner.search.op_layouts.choice_solver import solve_choices, solve_with_cp_sat
from planner.search.op_layouts.op_choices import OpChoices
from planner.search.op_layouts.shardings import terms_of
from planner.search.space import Space


class Job(NamedTuple):
    model: str
    cluster: str
    global_batch: int
    seq_len: int


JOBS = [
    Job("llama-3-8b", "1x8xH100", 128, 8192),
    Job("llama-3-70b", "32x8xH100", 512, 8192),
    Job("gpt3-175b", "128x8xA100-SXM-80GB", 1536, 2048),
    Job("llama-3.1-405b", "2048x8xH100", 2048, 8192),
    Job("deepseek-v3", "256x8xH100", 15360, 4096),
]
HERE = Path(__file__).parents[1]
TEXTBOOK_EFFORT = 30  # CP-SAT's deterministic seconds


def command(job: Job, repeats: int, *flags: str, checkout: Path = HERE) -> tuple[float, float]:
    """The CPU seconds and the peak megabytes of the whole process."""
    sizes = ["--global-batch", str(job.global_batch), "--seq-len", str(job.seq_len)]
    usages = []
    for _ in range(repeats):
        words = [sys.executable, "-m", "planner", job.model, "--cluster", job.cluster, *sizes, *flags]
        _, status, usage = os.wait4(
            subprocess.Popen(words, cwd=checkout, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL).pid, 0
        )
        if status:
            raise SystemExit(f"failed: {' '.join(words)}")
        usages.append(usage)
    return median(usage.ru_utime + usage.ru_stime for usage in usages), max(usage.ru_maxrss for usage in usages) / 1024


def timed(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> tuple[Any, float]:
    started_s = time.process_time()
    return function(*arguments, **keywords), time.process_time() - started_s


def jobs(options: argparse.Namespace) -> None:
    """Time the whole command, with validation: with its defaults, and for the engine with the most switches."""
    commands = {"default": partial(command, repeats=1), "megatron": lambda job: command(job, 1, "--engine", "megatron")}
    if options.baseline:
        commands["baseline"] = partial(command, repeats=1, checkout=options.baseline)
    for run in commands.values():
        run(JOBS[0])  # which writes its bytecode
    for job in JOBS:
        runs = np.array([[run(job) for run in commands.values()] for _ in range(options.repeats)])
        medians = dict(zip(commands, np.median(runs, axis=0)))
        baseline_s, _ = medians.get("baseline", (None, None))
        for name, (time_s, megabytes) in medians.items():
            ratio = f", ratio {time_s / baseline_s:.2f}" if baseline_s else ""
            print(f"{job.model:15} {name:9}{time_s:5.1f} s {megabytes:4.0f} MB{ratio}", flush=True)


def choices(options: argparse.Namespace) -> None:
    """Count what CP-SAT is given to choose from."""
    for job in JOBS:
        graph, cluster = load_model(job.model), load_cluster(job.cluster)
        request = Request(global_batch=job.global_batch, seq_len=job.seq_len)
        search = Search(Space(graph, cluster, settle_job(graph, cluster, request), request))
        found = search.run()
        assert found
        counts = f"{search.findings.priced} plans simulated; CP-SAT had {search.budget.choices} choices"
        print(f"{job.model:15} {counts} in {search.budget.problems} problems; {found.layout}", flush=True)


def growth(options: argparse.Namespace) -> None:
    widths = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
    with tempfile.TemporaryDirectory() as folder:
        for layers, nodes in ((32, 8), (320, 8), (32, 80)):
            config = Path(folder, "config.json")
            config.write_text(json.dumps({"model_type": "llama", "num_hidden_layers": layers, **widths}))
            time_s, _ = command(Job(str(config), f"{nodes}x8xH100", 1280, 8192), options.repeats, "--no-validate")
            print(f"{layers:3} layers, {8 * nodes:3} devices {time_s:5.1f} s", flush=True)


def estimates(options: argparse.Namespace) -> None:
    """No layout is priced twice."""
    model, cluster = load_model("llama-3-70b"), load_cluster("32x8xH100")
    times_s = []
    for tp, pp, zero, micro_batch, recompute in product((2, 4, 8), (1, 4, 16), (1, 3), (1, 2), ("none", "full")):
        layout = {"tp": tp, "pp": pp, "zero": zero, "micro_batch": micro_batch, "recompute": recompute}
        times_s.append(
            timed(lambda x: estimate(model, cluster, global_batch=512, seq_len=8192, **x).estimate, layout)[1]
        )
    print(f"one estimate: median {1e3 * median(times_s):.1f} ms, slowest {1e3 * max(times_s):.0f} ms")


def solvers(options: argparse.Namespace) -> None:
    """Choose the fastest layout of each op on one mesh."""
    for job, tp in (*((job, 8) for job in JOBS), (JOBS[1], 16)):
        sizes = {"global_batch": job.global_batch, "seq_len": job.seq_len}
        base = estimate(job.model, job.cluster, tp=tp, **sizes)
        _, pricer = stage_pricers(base.shape_env, base.mesh, base.cluster, base.engine)[0]
        terms = terms_of(Space(base.graph, base.cluster, base.job, Request()), base, pricer)
        problem = OpChoices(base.chunks[0].sharding, pricer.place, pricer.pricer, terms, {}).problem
        ours, ours_s = timed(solve_choices, problem, Budget())
        textbook, textbook_s = timed(solve_with_cp_sat, problem, Budget(TEXTBOOK_EFFORT))
        pairs = sum(np.isfinite(costs).sum() for costs in problem.pairs.values())
        print(f"{job.model:15} tp {tp:2}, {pairs:6} pairs:", end="")
        for name, found, time_s in (("ours", ours, ours_s), ("textbook", textbook, textbook_s)):
            answer = f"cost {found.cost:.5f}, gap {1 - found.bound / found.cost:.2%}" if found else "no answer"
            print(f"  {name} {time_s:6.2f} s, {answer};", end="")
        print(flush=True)


PARTS = {part.__name__: part for part in (jobs, choices, growth, estimates, solvers)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--baseline", type=Path)
    options = parser.parse_args()
    for name, part in PARTS.items():
        if options.only in (None, name):
            part(options)


if __name__ == "__main__":
    main()
