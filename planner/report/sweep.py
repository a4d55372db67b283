"""One job planned on several clusters, each at several sizes, with the days and the money that it takes there."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from cluster_specs import Cluster, load_cluster
from cluster_specs.inputs.errors import InputError
from cluster_specs.inputs.files import PathLike
from cluster_specs.inputs.units import parse_count, parse_days
from planner.graph.ir import Graph
from planner.models import load_model
from planner.plans.plan import Plan
from planner.plans.requests import read_request, resized, settle_job
from planner.program.request import Request
from planner.report.budget import Budget, Training, read_budget
from planner.report.figures import headline
from planner.report.workers import plan_on_each
from planner.search.errors import NoPlanFitsError
from planner.trainers import UNKNOWN_ENGINE


@dataclass(frozen=True)
class Size:
    """One cluster at one size, with its best plan or the `error` that says why it has none.

    `name` is the cluster's as it was given. `efficiency` is throughput a device, over that of the cluster's smallest
    size that fits.
    """

    name: str
    cluster: Cluster
    budget: Budget
    plan: Plan | None = None
    efficiency: float | None = None
    error: str | None = None

    @property
    def training(self) -> Training | None:
        return self.budget.training(self.plan) if self.plan else None

    @property
    def days(self) -> float | None:
        return self.training.days if self.training else None

    @property
    def cost(self) -> float | None:
        """It is that of the whole run, or of a billion tokens if the run's length is not given."""
        return (self.training.cost or self.training.cost_per_billion_tokens) if self.training else None


@dataclass(frozen=True, repr=False)
class Sweep:
    """At least one of the `sizes` has a plan."""

    sizes: tuple[Size, ...]
    deadline_days: float | None = None

    @property
    def plans(self) -> list[Plan]:
        return [size.plan for size in self.sizes if size.plan]

    def is_in_time(self, size: Size) -> bool:
        return size.plan is not None and (self.deadline_days is None or (size.days or 0) <= self.deadline_days)

    @property
    def cheapest(self) -> Size | None:
        """It is the size of least cost among those that meet the deadline."""
        priced = [size for size in self.sizes if size.cost and self.is_in_time(size)]
        return min(priced, key=lambda size: size.cost or 0, default=None)

    def to_dict(self) -> dict[str, Any]:
        job = self.plans[0].job
        return {
            "global_batch": job.global_batch,
            "seq_len": job.seq_len,
            "sizes": [self._figures(size) for size in self.sizes],
            "smallest_nodes": min(plan.cluster.nodes for plan in self.plans),
            "deadline_days": self.deadline_days,
            "cheapest": self.cheapest and self._figures(self.cheapest),
        }

    def _figures(self, size: Size) -> dict[str, Any]:
        figures = {"cluster": size.name, "nodes": size.cluster.nodes, "devices": size.cluster.devices}
        if not size.plan:
            return figures | {"fits": False, "error": size.error}
        return figures | {
            "fits": True,
            **headline(size.plan),
            "scaling_efficiency": size.efficiency,
            "training": size.training and asdict(size.training),
            "meets_deadline": self.is_in_time(size) if self.deadline_days else None,
        }

    def __repr__(self) -> str:
        from planner.report.sweep_summary import sweep_screen
        from planner.report.tables import as_text

        return as_text(sweep_screen(self))


def sweep(
    model: Any,
    clusters: Any,
    *,
    nodes: Sequence[int | str] = (),
    prices: Any = (),
    tokens: float | str | None = None,
    deadline: str | None = None,
    job: PathLike | None = None,
    progress: Callable[[str], None] | None = None,
    **options: Any,
) -> Sweep:
    """Search one job on each of the clusters, at each number of nodes or else at the cluster's own size.

    `prices` are for one device for one hour, and pair with the clusters in order. All sizes train the same global
    batch: unless it is given, the default of the largest.
    """
    sources = _as_list(clusters)
    budgets, deadline_days = _budgets(len(sources), _as_list(prices), tokens), _deadline_days(deadline, tokens)
    counts, graph = _node_counts(nodes), load_model(model)
    kinds = [_sizes_of(source, counts, budget) for source, budget in zip(sources, budgets)]
    hardware, request = [size.cluster for sizes in kinds for size in sizes], read_request(job, options)
    options |= {"job": job, "global_batch": _common_batch(graph, hardware, request)}
    results = plan_on_each(graph, hardware, options, progress or (lambda text: None))
    if not any(isinstance(result, Plan) for result in results.values()):
        errors = [result for result in results.values() if isinstance(result, ValueError)]
        raise next((error for error in reversed(errors) if isinstance(error, NoPlanFitsError)), errors[-1])
    if request.global_batch is None:
        results = {cluster: _with_default_batch(result) for cluster, result in results.items()}
    return Sweep(tuple(size for sizes in kinds for size in _with_results(sizes, results)), deadline_days)


def _as_list(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [] if given is None else [given]


def _budgets(clusters: int, prices: list[Any], tokens: float | str | None) -> list[Budget]:
    if not clusters:
        raise InputError("--cluster: give at least one.")
    if prices and len(prices) != clusters:
        raise InputError(
            f"--price: prices pair with clusters in order, but they number {len(prices)} and {clusters}. "
            "Give one price after each cluster, or none at all."
        )
    budgets = [read_budget(tokens, price) for price in prices or [None] * clusters]
    if len(signs := {budget.currency for budget in budgets} - {""}) > 1:
        raise InputError("--price: the prices are in different currencies, so they cannot be compared. Use one.")
    return [replace(budget, currency=min(signs, default="")) for budget in budgets]


def _deadline_days(deadline: str | None, tokens: float | str | None) -> float | None:
    if deadline is None:
        return None
    if tokens is None:
        raise InputError("--deadline needs --tokens, such as 300B, to know how long the run is.")
    try:
        return parse_days(deadline)
    except InputError as error:
        raise InputError(f"--deadline: {error}") from None


def _node_counts(nodes: Sequence[int | str]) -> list[int]:
    try:
        return sorted({parse_count(count) for count in nodes})
    except InputError as error:
        raise InputError(f"--nodes: {error}") from None


def _sizes_of(source: Any, counts: Sequence[int], budget: Budget) -> list[Size]:
    cluster = load_cluster(source)
    name = source if isinstance(source, str) else cluster.name
    return [Size(name, cluster.with_nodes(count), budget) for count in counts] or [Size(name, cluster, budget)]


def _common_batch(graph: Graph, clusters: Sequence[Cluster], request: Request) -> int:
    graph, request = resized(graph, request)
    sizes = {"global_batch": request.global_batch, "seq_len": request.seq_len, "engine": UNKNOWN_ENGINE}
    return settle_job(graph, max(clusters, key=lambda each: each.devices), Request.model_validate(sizes)).global_batch


def _with_default_batch(result: Plan | ValueError) -> Plan | ValueError:
    """Mark the global batch as a default, since the search was given it by the sweep and not by the user."""
    if not isinstance(result, Plan):
        return result
    return replace(result, job=replace(result.job, defaulted=("global_batch", *result.job.defaulted)))


def _with_results(sizes: Sequence[Size], results: dict[Cluster, Plan | ValueError]) -> list[Size]:
    found, first_rate = [], 0.0
    for size in sizes:
        if isinstance(result := results[size.cluster], Plan):
            rate = result.estimate.tokens_per_s / size.cluster.devices
            first_rate = first_rate or rate
            found.append(replace(size, plan=result, efficiency=rate / first_rate))
        else:
            found.append(replace(size, error=str(result)))
    return found
