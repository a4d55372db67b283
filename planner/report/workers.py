"""Searching on several clusters at once, with a process for each core."""

import multiprocessing
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from cluster_specs import Cluster
from cluster_specs.inputs.errors import InputError
from planner import api
from planner.graph.ir import Graph
from planner.plans.plan import Plan
from planner.search.errors import NoPlanFitsError

_MOST_WORKERS = 8  # each may need a gigabyte

Result = Plan | ValueError
_Search = Callable[[Cluster], Result]
_inherited: list[_Search] = []  # in a worker


def plan_on_each(
    graph: Graph, clusters: Sequence[Cluster], options: dict[str, Any], progress: Callable[[str], None]
) -> dict[Cluster, Result]:
    """Return each cluster's plan, or the error that says why it has none."""

    def search(cluster: Cluster) -> Result:
        try:
            return api.plan(graph, cluster, **options)
        except (NoPlanFitsError, InputError) as error:
            return error

    # The largest take longest, so they start first.
    waiting = sorted(dict.fromkeys(clusters), key=lambda cluster: -cluster.devices)
    # Only a forked process has the user's model and ops as they are, and forking is safe only on Linux.
    workers = min(len(waiting), len(os.sched_getaffinity(0)), _MOST_WORKERS) if sys.platform == "linux" else 1
    done = _in_workers(search, waiting, workers) if workers > 1 else ((each, search(each)) for each in waiting)
    results: dict[Cluster, Result] = {}
    progress(f"Planned 0 of {len(waiting)} sizes")
    for cluster, result in done:
        results[cluster] = result
        progress(f"Planned {len(results)} of {len(waiting)} sizes, the last on {cluster.name}")
    return {cluster: results[cluster] for cluster in clusters}


def _in_workers(search: _Search, clusters: Sequence[Cluster], workers: int) -> Iterator[tuple[Cluster, Result]]:
    """A plan holds caches that cannot be pickled, so it comes back as its file."""
    with TemporaryDirectory() as folder:
        pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (search,))
        try:
            paths = {cluster: Path(folder, f"{index}.json") for index, cluster in enumerate(clusters)}
            futures = {pool.submit(_save_plan, cluster, path): cluster for cluster, path in paths.items()}
            for future in as_completed(futures):
                error, notices = future.result()
                for notice in notices:
                    warnings.warn(notice, stacklevel=1)
                yield futures[future], error or Plan.load(paths[futures[future]])
        finally:
            pool.shutdown(cancel_futures=True)


def _start_worker(search: _Search) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends it at once, and without a traceback
    _inherited[:] = [search]


def _save_plan(cluster: Cluster, path: Path) -> tuple[ValueError | None, list[Warning | str]]:
    with warnings.catch_warnings(record=True) as caught:
        result = _inherited[0](cluster)
    if isinstance(result, Plan):
        result.save(path)
    return None if isinstance(result, Plan) else result, [each.message for each in caught]
