"""The solvers at work on one mesh: shardings op by op, then stages, ZeRO and recompute, checked by the simulator."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import permutations, product
from typing import NamedTuple

from costmodel.memory import usable_nbytes
from planner.plans.plan import Plan
from planner.search import shardings
from planner.search.catalogue import Catalogue
from planner.search.explorer import Lead
from planner.search.flight import in_flight
from planner.search.op_choices import Terms
from planner.search.profiler import sketch
from planner.search.stager import Option, Stager
from planner.sharding.meshes import DEFAULT_ORDER
from planner.sharding.sharding import Sharding
from spmd_rules import Mesh

_ATTEMPTS = 3
_WEIGHT_NBYTES_BY_ZERO = ((18, 0), (6, 12), (2, 16), (0, 16))  # an element's bytes: on each replica, and shared by all


class Refined(NamedTuple):
    """`gap` is the largest that a solver left."""

    plan: Plan
    gap: float


class Refiner:
    def __init__(self, profiles: Catalogue) -> None:
        self.profiles, self.space, self.device = profiles, profiles.space, profiles.arithmetic.device
        self._searched: dict[object, list[tuple[Sharding, float]]] = {}

    def refine(self, lead: Lead) -> Refined | None:
        space, frame, pipeline = self.space, lead.frame, lead.outlook.pipeline
        mesh = space.mesh(frame.family, frame.dp, frame.pp, lead.outlook.storage.zero_group)
        candidates, gap = self._shardings(lead, mesh)
        if not candidates:
            return None
        outline = sketch(space, mesh, frame.micro_batch, candidates[0], pipeline.schedule)
        zeros = sorted({zero for zero, _ in space.storages(frame) if abs(zero - lead.outlook.storage.zero) <= 1})
        options = [Option(*choice) for choice in product(candidates, zeros, self._modes(lead))]
        stager = Stager(space, outline, pipeline, options)
        fitting, tried = [], set[object]()
        while len(tried) < _ATTEMPTS and (found := stager.solve()) and found[0] not in tried:
            tried.add(found[0])
            plan = Plan(space.graph, space.cluster, space.job, mesh, frame.micro_batch, pipeline.schedule, found[0])
            # The simulator alone decides what fits. If it finds room to spare, less recompute may do.
            if plan.estimate.fits:
                fitting.append(Refined(plan, max(gap, found[1])))
                if all(chunk.recompute == "none" for chunk in plan.chunks):
                    break
            stager.correct([stage.required_nbytes - stage.limit_nbytes for stage in plan.estimate._simulation.stages])
        return min(fitting, key=lambda refined: refined.plan.estimate.step_time_s, default=None)

    def _modes(self, lead: Lead) -> list[str]:
        """The kinds of recompute that save memory here, or else the only kind that is allowed."""
        modes, family = self.space.recompute_modes, lead.frame.family
        saving = [mode for mode in modes if self.profiles.saves_memory(family._replace(recompute=mode))]
        return [mode for mode in saving if mode != "none"] or modes[:1]

    def _shardings(self, lead: Lead, mesh: Mesh) -> tuple[list[Sharding], float]:
        """The standard one, the fastest of all, and the fastest that fits."""
        space, frame = self.space, lead.frame
        base, gap = shardings.standard(space, frame.family, mesh), 0.0
        found = [base] * shardings.obeys_pins(space, base)
        if space.engine.per_op_layouts:
            count = space.micro_batches(frame)
            own, shared = _WEIGHT_NBYTES_BY_ZERO[lead.outlook.storage.zero]
            ahead = in_flight(lead.outlook.pipeline, frame.pp, count).ahead[:: frame.pp].mean()
            terms = Terms(
                count, 0.0, own + shared / mesh.size(mesh.axes("zero")), ahead, space.recompute_modes[0] == "full"
            )
            if (key := (frame, mesh)) not in self._searched:
                limit_nbytes = frame.pp * usable_nbytes(self.device.memory_bytes, space.engine)
                self._searched[key] = shardings.searched(
                    space, base, mesh, frame.micro_batch, self.device, terms, limit_nbytes
                )
            for sharding, left in self._searched[key]:
                gap = max(gap, left)
                found.append(sharding)
        return list(dict.fromkeys(found)), gap


def other_orders(plan: Plan) -> Iterator[Plan]:
    """The same plan with its roles in each other order on the network."""
    mesh = plan.mesh
    for roles in permutations([role for role in DEFAULT_ORDER if mesh.axes(role)]):
        axes = tuple(axis for role in roles for axis in mesh.axes(role))
        if axes != mesh.names:
            yield replace(plan, mesh=Mesh([mesh.sizes[axis] for axis in axes], axes, mesh.groups))
