"""The solvers at work on one mesh: layouts op by op, and then the partition, which the simulator checks."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from itertools import permutations, product
from typing import NamedTuple

from planner.plans.checks import why_storage_unsupported
from planner.plans.plan import Plan
from planner.pricing.simulation import stage_pricers
from planner.search.cp_sat import Budget
from planner.search.op_layouts.shardings import candidate_shardings
from planner.search.partition.layer_costs import Option, layer_costs
from planner.search.partition.problem import Partitioner
from planner.search.ranking import WORTH_RECOMPUTING
from planner.search.space import Space
from planner.sharding.meshes import DEFAULT_ORDER
from spmd_rules import Mesh

_ATTEMPTS = 3
_NOTICEABLY_ROOMIER = 0.005  # as a share of a stage's memory


class Refined(NamedTuple):
    """`gap` is the largest that a solver left."""

    plan: Plan
    gap: float


def refine(
    space: Space, start: Plan, below_s: float, budget: Budget, tick: Callable[[], None], op_layouts: bool = True
) -> Refined | None:
    """Find the best plan that fits with the mesh, the micro-batch and the schedule of a standard plan."""
    shardings, gap = candidate_shardings(space, start, budget, op_layouts)
    if not shardings:
        return None
    options = [Option(*choice) for choice in product(shardings, _zero_stages(space, start), _modes(space, start))]
    partitioner = Partitioner(space, start, options, below_s)
    fitting, tried = [], set[object]()
    while len(tried) < _ATTEMPTS:
        tick()
        if not (found := partitioner.solve(budget)) or found[0] in tried:
            break
        chunks, left = found
        tried.add(chunks)
        plan = replace(start, chunks=chunks)
        # The simulator alone decides what fits. If it finds room to spare, less recompute may do.
        stages = plan.estimate.simulation.stages
        gained = partitioner.correct([own.required_nbytes - plan.job.safe_nbytes(own.limit_nbytes) for own in stages])
        if plan.estimate.safe:
            fitting.append(Refined(plan, max(gap, left)))
            if gained < _NOTICEABLY_ROOMIER or all(chunk.recompute == "none" for chunk in chunks):
                break
    return min(fitting, key=lambda refined: refined.plan.estimate.step_time_s, default=None)


def _zero_stages(space: Space, start: Plan) -> list[int]:
    """List the starting plan's ZeRO stage and its neighbours."""
    zero, stages = start.chunks[0].zero, sorted({storage.zero for storage in space.storages})
    near = [other for other in stages if abs(other - zero) <= 1] if start.degree("zero") > 1 else [zero]
    return [other for other in near if not why_storage_unsupported(space.graph, space.job, start.mesh, other)]


def _modes(space: Space, start: Plan) -> list[str]:
    """List the kinds of recompute that save memory here, or else the only kind that is allowed."""
    _, pricer = stage_pricers(start.shape_env, start.mesh, start.cluster, start.engine)[0]

    @cache
    def kept_nbytes(mode: str) -> float:
        option = Option(start.chunks[0].sharding, start.chunks[0].zero, mode)
        return float(layer_costs(start, option, pricer).footprint.kept.sum())

    modes = space.recompute_modes
    return [mode for mode in modes if kept_nbytes(mode) < WORTH_RECOMPUTING * kept_nbytes("none")] or modes[:1]


def other_orders(plan: Plan) -> Iterator[Plan]:
    """Yield the same plan with its roles in each other order on the network. Tensor groups stay neighbours."""
    mesh = plan.mesh
    for roles in permutations([role for role in DEFAULT_ORDER if mesh.axes(role) and role != "tp"]):
        axes = tuple(axis for role in (*roles, "tp") for axis in mesh.axes(role))
        if axes != mesh.names:
            yield replace(plan, mesh=Mesh([mesh.sizes[axis] for axis in axes], axes, mesh.groups))
