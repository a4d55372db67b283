"""`plan`, `estimate` and `export`, as Python functions."""

from collections.abc import Mapping
from typing import Any

from cluster_specs import Cluster, load_cluster
from cluster_specs.inputs.errors import InputError
from cluster_specs.inputs.files import PathLike
from planner.graph.ir import Graph
from planner.models import load_model
from planner.plans.checks import why_unsupported
from planner.plans.exporting import Exported, export_plan
from planner.plans.finetuning import fine_tuned
from planner.plans.images import with_tower
from planner.plans.plan import Plan
from planner.plans.requests import read_request, resized, settle_job
from planner.plans.standard import check_engine, cut_as_stated, standard_plan
from planner.program.job import Job
from planner.program.request import Request
from planner.trainers import DEFAULT_ENGINE


def plan(model: Any, cluster: Any, *, job: PathLike | None = None, progress: Any = None, **options: Any) -> Plan:
    """Search for the simplest safe plan near the fastest. `options` are the keys of a job file, and override `job`."""
    from planner.search.planning import search
    from planner.search.space import Space

    request, hardware, graph = read_request(job, options), load_cluster(cluster), load_model(model)

    def with_options(more: Mapping[str, Any]) -> Space:
        return Space(*_settle(graph, hardware, request.model_copy(update=more)))

    return search(with_options({}), progress, with_options)


def estimate(model: Any, cluster: Any, *, job: PathLike | None = None, **options: Any) -> Plan:
    """Price the standard layout with the given degrees. `options` are the keys of a job file, and override `job`."""
    request, hardware, graph = read_request(job, options), load_cluster(cluster), load_model(model)
    graph, hardware, settled, request, bounds = _settle(graph, hardware, request)
    if request.pins:
        raise InputError("pins hold a search to given layouts, and estimate searches nothing. Use plan.")
    check_engine(graph, settled)
    result = standard_plan(graph, hardware, settled, request, bounds)
    if reason := why_unsupported(result):
        other = "" if settled.engine == DEFAULT_ENGINE else f", or use the engine {DEFAULT_ENGINE}"
        raise InputError(f"{reason}. Change the layout{other}.")
    return result


def export(plan: Plan, to: str, path: PathLike, *, release: str | None = None, slurm: bool = False) -> Exported:
    """Write a plan as a trainer's settings, or as ONNX stages. `release` names an older release of the trainer."""
    return export_plan(plan, to.strip().lower(), path, release=release, slurm=slurm)


def _settle(graph: Graph, hardware: Cluster, request: Request) -> tuple[Graph, Cluster, Job, Request, tuple[int, ...]]:
    graph, request = fine_tuned(*with_tower(*resized(graph, request)))
    graph, bounds = cut_as_stated(graph, request)
    return graph, hardware, settle_job(graph, hardware, request), request, bounds
