"""From a plan's decisions to its program."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby

from costmodel.collectives import collective_seconds
from costmodel.records import LOW_PRECISION_BYTES, Collective, Group
from planner.graph.caching import cached_on_owner
from planner.graph.ir import FLOAT, Block, Graph, Tensor
from planner.models.finetuning.adapters import first_adapter_matrices, frozen_linear_weights
from planner.ops.analysis import heads_and_routers, hidden_matrices, needs_gradient
from planner.ops.local_op import ShapeEnv
from planner.program.chunked_loss import block_tasks
from planner.program.decisions import Decisions
from planner.program.differentiation import held_value
from planner.program.job import OPTIMIZER_BUFFERS, Job
from planner.program.passes import RECIPE, enabled_passes
from planner.program.passes.settings import Settings, SharedUse, WeightSizes
from planner.program.program import ChunkProgram, Crossing, Program, Segment, Visit
from planner.program.schedules import SCHEDULES
from planner.program.tasks import BlockProgram, Phase, Role, Task, convert
from planner.program.verifier import verify_block
from planner.sharding.sharding import Sharding
from spmd_rules import Mesh
from spmd_rules.mesh import Axes

_BUCKET_EFFICIENCY = 0.95  # a bucket is large enough when it gets this share of the largest message's bandwidth
_BUCKET_CHOICES_NBYTES = [1 << power for power in range(20, 29)]


def lower(plan: Decisions, settings: Settings | None = None, verify: bool = False) -> Program:
    """With `verify`, the verifier runs after each pass."""
    graph, placement, settings = plan.graph, plan.placement, settings or settings_of(plan)
    placed = zip(placement.stage_of, plan.chunks)
    places = [(stage, chunk.zero) for stage, chunk in placed for _ in range(chunk.start, chunk.stop)]
    shared = shared_uses(graph, places)
    chunks = []
    for chunk in plan.chunks:
        layers = zip(range(chunk.start, chunk.stop), chunk.recompute_modes(graph))
        segments = []
        for (block, mode, uses), run in groupby(
            layers, lambda x: (graph.layers[x[0]].block, x[1], shared.get(x[0], ()))
        ):
            positions = [position for position, _ in run]
            own = settings._replace(zero=chunk.zero, recompute=mode, shared=uses)
            segments.append(Segment(lower_block(block, chunk.sharding, own, verify), positions[0], len(positions)))
        # A chunk without layers only passes on what it receives.
        segments = segments or [Segment(BlockProgram("nothing", chunk.sharding.mesh, {}), chunk.start, 0)]
        chunks.append((chunk.sharding, tuple(segments)))
    linked = tuple(link(graph, chunks, settings.float_dtype))
    return Program(
        graph, plan.shape_env, linked, placement, plan.schedule, plan.micro_batches, settings.passes, settings.clips
    )


def settings_of(plan: Decisions) -> Settings:
    splits_backward = SCHEDULES[plan.schedule].splits_backward
    return job_settings(plan.graph, plan.job)._replace(
        bucket_nbytes=_bucket_nbytes(plan), splits_backward=splits_backward
    )


@cached_on_owner
def job_settings(graph: Graph, job: Job) -> Settings:
    """Return the settings that do not depend on the layout."""
    engine, sizes = job.configured_engine, job.sizes(graph, job.global_batch)
    return Settings(
        passes=enabled_passes(engine.passes, dict(job.passes), job.precision),
        float_dtype=ShapeEnv(sizes, Mesh(()), job.precision).dtype(Tensor("", (), FLOAT)),
        weight_sizes=WeightSizes({f: sizes[f] for tensor in graph.parameters for f in tensor.factors}),
        zero_stages_of_passes=tuple(engine.zero_stages_of_passes.items()),
        selective_policy=engine.selective_policy,
        fp32_accumulation=engine.fp32_accumulation,
        fp32_reduction=engine.fp32_reduction,
        optimizer_buffers=OPTIMIZER_BUFFERS[job.optimizer],
        orthogonalized=hidden_matrices(graph) if job.optimizer == "muon" else frozenset(),
        gradient_dtype=job.value("gradient_dtype"),
        moment_dtype=job.value("moment_dtype"),
        adapters=first_adapter_matrices(graph),
        quantized=frozen_linear_weights(graph) if job.value("quantization") else frozenset(),
        quantization=job.value("quantization") or "",
        upcast_frozen=job.value("upcast_frozen") and not engine.casts_module,
        offload=job.value("offload"),
        overlaps_activation_offload=engine.overlaps_activation_offload,
        offloads_by_module=engine.offloads_by_module,
        low_precision=job.precision if job.precision in LOW_PRECISION_BYTES else "",
        kept_in_bf16=heads_and_routers(graph),
        low_precision_weights=job.value("low_precision_weights"),
        dispatcher=job.value("dispatcher") if engine.has("dispatcher") else "",
        ep_overlap=job.value("ep_overlap"),
        cuda_graphs=job.value("cuda_graphs"),
        recompute_modules=job.value("recompute_modules"),
        loss_kernel=job.value("loss_kernel"),
        flash_attention=job.value("flash_attention"),
    )


@cached_on_owner
def lower_block(block: Block, sharding: Sharding, settings: Settings, verify: bool = False) -> BlockProgram:
    program = block_tasks(block, sharding, settings)
    return apply_passes(program, settings, verify)


def apply_passes(program: BlockProgram, settings: Settings, verify: bool = False) -> BlockProgram:
    checked: set[Task] = set()
    if verify:
        verify_block(program, "differentiation", checked)
    for entry in RECIPE:
        if entry.switch is None or settings.applies(entry.switch):
            program = entry.rewrite(program, settings)
            if verify:
                verify_block(program, entry.switch or entry.rewrite.__name__, checked)
    return program


def link(
    graph: Graph, chunks: Sequence[tuple[Sharding, tuple[Segment, ...]]], float_dtype: str
) -> Iterator[ChunkProgram]:
    """Join chunks by what crosses between them. A tensor that skips a chunk is passed along by it."""
    before = chunks[0][0]
    for sharding, segments in chunks:
        names = crossing_tensors(graph)[segments[0].start]
        received, held = ([_crossing(*pair, one, float_dtype) for pair in names] for one in (before, sharding))
        yield ChunkProgram(graph, sharding, segments, tuple(received), _arrival(received, held, sharding.mesh))
        before = sharding


@cached_on_owner
def crossing_tensors(graph: Graph) -> list[list[tuple[str, Tensor]]]:
    """For each position between layers, the activations that are made before it and read after it."""
    crossing: list[list[tuple[str, Tensor]]] = [[] for _ in graph.layers]
    reached: dict[str, int] = {}
    for position, layer in enumerate(graph.layers):
        for tensor in layer.block.reads:
            if tensor.kind == "activation":
                name = graph.resolve(tensor, layer)
                for between in range(reached[name] + 1, position + 1):
                    crossing[between].append((name, tensor))
                reached[name] = position
        reached |= {graph.resolve(tensor, layer): position for tensor in layer.block.produced & graph.exported}
    return crossing


def group_of(mesh: Mesh, axes: Axes, first: int = 0) -> Group:
    return Group(tuple([(mesh.sizes[axis], mesh.stride(axis)) for axis in axes]), first)


def _crossing(name: str, tensor: Tensor, sharding: Sharding, float_dtype: str) -> Crossing:
    gradient = held_value(tensor, sharding, float_dtype, True) if tensor in needs_gradient(sharding.graph) else None
    return Crossing(name, held_value(tensor, sharding, float_dtype), gradient)


def _arrival(received: list[Crossing], held: list[Crossing], mesh: Mesh) -> Visit | None:
    def layouts(crossing: Crossing) -> object:
        return crossing.value.layout, crossing.gradient and crossing.gradient.layout

    pairs = [(a, b) for a, b in zip(received, held) if layouts(a) != layouts(b)]
    if not pairs:
        return None
    forward = [task for a, b in pairs for task in convert(a.value, b.value, mesh, Role.FORWARD)]
    backward = [
        t for a, b in pairs if a.gradient and b.gradient for t in convert(b.gradient, a.gradient, mesh, Role.BACKWARD)
    ]
    program = BlockProgram(
        "arrival",
        mesh,
        {Phase.FORWARD: tuple(forward), Phase.BACKWARD: tuple(backward)},
        inputs=tuple(a.value for a, _ in pairs),
        outputs=tuple(b.value for _, b in pairs),
        gradients={end.value: end.gradient for pair in pairs for end in pair if end.gradient},
    )
    names = tuple(a.name for a, _ in pairs)
    return Visit(program, None, names, names)


def shared_uses(graph: Graph, places: Sequence[tuple[int, int]]) -> dict[int, tuple[SharedUse, ...]]:
    """By layer, given each layer's stage and ZeRO stage. On each stage the first layer to read a parameter owns it."""
    uses = defaultdict[int, tuple[SharedUse, ...]](tuple)
    for tensor in (tensor for tensor in graph.parameters if tensor in graph.shared_parameters):
        blocks = {block for block, _ in graph.blocks if tensor in block.parameters}
        readers = [
            (position, *places[position]) for position, layer in enumerate(graph.layers) if layer.block in blocks
        ]
        owners = {stage: position for position, stage, _ in reversed(readers)}
        for position, stage, _ in readers:
            uses[position] += (SharedUse(tensor, readers[0][2], owners[stage] == position, len(owners) > 1),)
    return uses


@cached_on_owner
def sharing_on_one_stage(graph: Graph) -> dict[Block, tuple[SharedUse, ...]]:
    """For each block, say how its last layer would use shared parameters if the model were not cut."""
    uses = shared_uses(graph, [(0, 0)] * len(graph.layers))
    return {layer.block: uses.get(position, ()) for position, layer in enumerate(graph.layers)}


def _bucket_nbytes(plan: Decisions) -> int:
    group = group_of(plan.mesh, plan.mesh.axes("zero"))
    if group.size == 1:
        return _BUCKET_CHOICES_NBYTES[0]
    rates = [n / collective_seconds(plan.cluster, Collective("all_reduce", n, group)) for n in _BUCKET_CHOICES_NBYTES]
    return next(n for n, rate in zip(_BUCKET_CHOICES_NBYTES, rates) if rate >= _BUCKET_EFFICIENCY * rates[-1])
