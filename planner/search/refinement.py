"""The solvers at work on one mesh: shardings op by op, then stages, ZeRO and recompute, checked by the simulator."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise, permutations, product
from math import inf
from typing import NamedTuple

from cluster_specs.errors import InputError
from costmodel.collectives import collective_seconds
from costmodel.memory import usable_nbytes
from costmodel.records import Collective, Group
from planner.decisions import Chunk, Decisions
from planner.graph.ir import Block
from planner.plans.plan import Plan
from planner.pricing.buffers import block_memory
from planner.pricing.simulation import Host, block_seconds, hosts_of
from planner.pricing.work import Place, nbytes_of
from planner.program.differentiation import held_value
from planner.program.lowering import crossing_tensors, lower_block, settings_of
from planner.program.passes.settings import Settings
from planner.program.tasks import MICRO_BATCH_PHASES, STEP_PHASES, Phase
from planner.search import shardings
from planner.search.bounds import bubble_share, in_flight
from planner.search.explorer import Lead, Profiles
from planner.search.op_choices import Terms
from planner.search.profiles import footprint, sharing_on_one_stage, sketch
from planner.search.space import Space
from planner.search.stage_solver import LayerCost, Run, StageProblem, Variant, solve_stages
from planner.sharding.meshes import DEFAULT_ORDER
from planner.sharding.sharding import Sharding
from spmd_rules import Mesh

_ATTEMPTS = 3
_WORTH_KEEPING = 0.002  # a variant that is not this much faster or leaner than another is left out
_WEIGHT_NBYTES_BY_ZERO = ((18, 0), (6, 12), (2, 16), (0, 16))  # an element's bytes: on each replica, and shared by all


class Option(NamedTuple):
    sharding: Sharding
    zero: int
    recompute: str


class Refined(NamedTuple):
    """`gap` is the largest that a solver left."""

    plan: Plan | None
    gap: float


class Refiner:
    def __init__(self, profiles: Profiles) -> None:
        self.space, self.device = profiles.space, profiles.arithmetic.device
        self._searched: dict[object, list[tuple[Sharding, float]]] = {}

    def refine(self, lead: Lead) -> Refined:
        space, frame, pipeline = self.space, lead.frame, lead.outlook.pipeline
        mesh = space.mesh(frame.family, frame.dp, frame.pp, lead.outlook.storage.zero_group)
        candidates, gap = self._shardings(lead, mesh)
        if not candidates:
            return Refined(None, 0.0)
        outline = sketch(space, mesh, frame.micro_batch, candidates[0], pipeline.schedule)
        zeros = sorted({storage.zero for storage in space.storages(frame)})
        modes = [mode for mode in space.recompute_modes if mode != "none"] or ["none"]
        options = [Option(*choice) for choice in product(candidates, zeros, modes)]
        options, problem = _stage_problem(space, outline, lead, options)
        for _ in range(_ATTEMPTS):
            if not (staging := solve_stages(problem)):
                break
            chunks = tuple(
                _chunk(space, start, stop, options[staging.variants[index % frame.pp]], staging.recomputed[index])
                for index, (start, stop) in enumerate(pairwise(staging.bounds))
            )
            plan = Plan(space.graph, space.cluster, space.job, mesh, frame.micro_batch, pipeline.schedule, chunks)
            if plan.estimate.fits:
                return Refined(plan, max(gap, staging.gap))
            # The simulator alone decides what fits: give each stage as much less as the sum has missed.
            stages, modelled = plan.estimate._simulation.stages, problem.evaluate(staging)[1]
            limits = [
                min(limit, nbytes - (stage.required_nbytes - stage.limit_nbytes))
                for limit, nbytes, stage in zip(problem.limits_nbytes, modelled, stages)
            ]
            problem = replace(problem, limits_nbytes=limits)
        return Refined(None, 0.0)

    def _shardings(self, lead: Lead, mesh: Mesh) -> tuple[list[Sharding], float]:
        """The standard ones that are allowed, the fastest of all, and the fastest that fits."""
        space, frame = self.space, lead.frame
        found, gap, base = [], 0.0, None
        for family in space.families():
            if family._replace(sharding="") == frame.family._replace(sharding="", recompute="none"):
                try:
                    base = shardings.standard(space, family, mesh)
                    found += [base] * shardings.obeys_pins(space, base)
                except InputError:
                    continue
        if base and space.engine.per_op_layouts:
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


def _chunk(space: Space, start: int, stop: int, option: Option, recomputed: int) -> Chunk:
    layers = sum(layer.block.role == "layer" for layer in space.graph.layers[start:stop])
    mode = option.recompute if recomputed else "none"
    return Chunk(start, stop, option.sharding, option.zero, mode, recomputed if 0 < recomputed < layers else None)


def _stage_problem(
    space: Space, outline: Decisions, lead: Lead, options: list[Option]
) -> tuple[list[Option], StageProblem]:
    graph, engine, given, count = space.graph, space.engine, space.given, outline.micro_batches
    hosts, settings = hosts_of(Place(outline.geometry, outline.mesh), space.cluster, engine), settings_of(outline)
    sharing = sharing_on_one_stage(graph) if len(hosts) == 1 else {}

    def variant(option: Option, host: Host) -> Variant:
        def cost(block: Block, mode: str) -> LayerCost:
            shared = tuple(use._replace(zero=option.zero) for use in sharing.get(block, ()))
            own = settings._replace(
                zero=option.zero, recompute=mode if block.role == "layer" else "none", shared=shared
            )
            return _layer_cost(block, option.sharding, own, host)

        return Variant(*(tuple(cost(block, mode) for block, _ in graph.blocks) for mode in ("none", option.recompute)))

    runs = [Run(len(labels), block.role == "layer") for block, labels in graph.blocks]
    flying = in_flight(lead.outlook.pipeline, len(hosts), count)
    options = _undominated({option: variant(option, hosts[0]) for option in options}, runs, count)
    shared = [[option.sharding.placement(tensor) for tensor in graph.shared_parameters] for option in options]
    by_host = {host: [variant(option, host) for option in options] for host in dict.fromkeys(hosts)}
    everything = len(graph.layers) if given.recompute or not engine.partial_recompute else None
    return options, StageProblem(
        runs=runs,
        variants=[by_host[host] for host in hosts],
        limits_nbytes=[usable_nbytes(host.memory_nbytes, engine) for host in hosts],
        ahead=flying.ahead.tolist(),
        lagging=flying.lagging.tolist(),
        transfer_s=_transfers_s(space, outline, settings.float_dtype, len(flying.ahead)),
        micro_batches=count,
        bubble_share=bubble_share(lead.outlook.pipeline),
        blocking_share=1 - engine.pipeline_overlap,
        recompute_layers=0 if options[0].recompute == "none" else given.recompute_layers or everything,
        # Stages that share a weight must lay it out alike.
        uniform=not engine.per_op_layouts or any(placements != shared[0] for placements in shared),
    )


def _layer_cost(block: Block, sharding: Sharding, settings: Settings, host: Host) -> LayerCost:
    program, pricer = lower_block(block, sharding, settings), host.pricer
    seconds, memory = dict(block_seconds(program, host.place, pricer)), block_memory(program, host.place.geometry)
    covers = {phase: phase for phase in MICRO_BATCH_PHASES} | {
        Phase.REDUCE: Phase.BACKWARD,
        Phase.REFRESH: Phase.FORWARD,
    }
    for phase, behind in covers.items() if "overlap" in settings.passes else ():
        seconds[phase] = pricer.overlapped(seconds[phase], seconds[behind])
    time_s, step_s = (
        sum(sum(seconds[phase].values()) for phase in phases) for phases in (MICRO_BATCH_PHASES, STEP_PHASES)
    )
    return LayerCost(time_s, step_s, sum(memory.state_nbytes.values()), *footprint(memory))


def _undominated(variants: dict[Option, Variant], runs: list[Run], micro_batches: int) -> list[Option]:
    """Earlier options are the more ordinary ones, so they stay unless a later one is really better."""

    def totals(variant: Variant) -> list[float]:
        columns = [
            [(c.time_s + c.step_s / micro_batches, c.state_nbytes, c.kept_nbytes) for c in side] for side in variant
        ]
        return [sum(run.layers * x for run, x in zip(runs, column)) for side in columns for column in zip(*side)]

    scores = {option: totals(variant) for option, variant in variants.items()}
    kept: list[Option] = []
    for option, score in scores.items():
        if not any(all(a <= b * (1 + _WORTH_KEEPING) for a, b in zip(scores[other], score)) for other in kept):
            kept = [other for other in kept if not all(b <= a for a, b in zip(scores[other], score))] + [option]
    return kept


def _transfers_s(space: Space, outline: Decisions, float_dtype: str, chunks: int) -> list[list[float]]:
    graph, stages, sharding = space.graph, outline.degree("pp"), outline.chunks[0].sharding
    if stages == 1:
        return [[0.0]]
    loads = [tuple(tensor for _, tensor in crossing) for crossing in crossing_tensors(graph)]
    sizes = {
        load: [nbytes_of(held_value(t, sharding, float_dtype), outline.geometry) for t in load] for load in set(loads)
    }
    rows, stride = [[0.0]], outline.mesh.stride("pp")
    for chunk in range(1, chunks):
        ends = sorted(stride * (index % stages) for index in (chunk - 1, chunk))
        link = Group(((2, ends[1] - ends[0]),), ends[0])
        time_s = {
            load: sum(collective_seconds(space.cluster, Collective("send_recv", n, link)) for n in sizes[load])
            for load in sizes
        }
        allowed = (
            [space.bounds[chunk]]
            if space.bounds
            else [p for p, layer in enumerate(graph.layers) if layer.block.role != "loss"]
        )
        rows.append([inf] * len(loads))
        for position in allowed:
            rows[-1][position] = time_s[loads[position]]
    return rows
