"""Everything that a plan decides. The program, the estimate and the reports all follow from this."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from cluster_specs import Cluster
from cluster_specs.inputs.errors import InputError
from planner.graph.caching import cached_on_owner
from planner.graph.ir import Graph, Sizes
from planner.ops.analysis import heads_and_routers
from planner.ops.local_op import ShapeEnv
from planner.program.engine import Engine
from planner.program.job import Job
from planner.program.placement import StagePlacement
from planner.program.schedules import SCHEDULES
from planner.sharding.meshes import without_stages
from planner.sharding.sharding import Sharding
from spmd_rules import Mesh


class Chunk(NamedTuple):
    """The layers from `start` up to `stop`, which one stage runs in one go.

    `recompute` applies to its first `recompute_layers` layers, embeddings and heads apart, or to all if that is None.
    """

    start: int
    stop: int
    sharding: Sharding
    zero: int = 0
    recompute: str = "none"
    recompute_layers: int | None = None

    def recompute_modes(self, graph: Graph) -> Iterator[str]:
        """Yield the kind of recompute of each of its layers."""
        left = self.stop - self.start if self.recompute_layers is None else self.recompute_layers
        for layer in graph.layers[self.start : self.stop]:
            if left > 0 and layer.block.role == "layer":
                left -= 1
                yield self.recompute
            else:
                yield "none"


@dataclass(frozen=True, eq=False, repr=False)
class Decisions:
    """The chunks are in the model's order, and the schedule places them on the stages."""

    graph: Graph
    cluster: Cluster
    job: Job
    mesh: Mesh
    micro_batch: int
    schedule: str
    chunks: tuple[Chunk, ...]

    def degree(self, role: str) -> int:
        return self.mesh.size(self.mesh.axes(role))

    @cached_property
    def engine(self) -> Engine:
        return self.job.engine_for(self.chunks[0].sharding, self)

    @property
    def placement(self) -> StagePlacement:
        stages = self.degree("pp")
        return SCHEDULES[self.schedule].placement(stages, len(self.chunks) // stages)

    @property
    def micro_batches(self) -> int:
        return self.job.global_batch // (self.degree("dp") * self.micro_batch)

    @property
    def sizes(self) -> Sizes:
        """Of one micro-batch on all data replicas together."""
        return self.shape_env.sizes

    @cached_property
    def shape_env(self) -> ShapeEnv:
        zigzag = self.degree("cp") > 1 and self.chunks[0].sharding.context_style != "all-to-all"
        return shape_env_of(self.graph, self.job, without_stages(self.mesh), self.micro_batch, zigzag)


def shape_env_of(graph: Graph, job: Job, mesh: Mesh, micro_batch: int, zigzag: bool) -> ShapeEnv:
    sizes = job.sizes(graph, mesh.size(mesh.axes("dp")) * micro_batch)
    return _shared_shape_env(graph, tuple(sizes.items()), mesh, job.precision, zigzag)


@cached_on_owner
def _shared_shape_env(
    graph: Graph, sizes: tuple[tuple[str, int], ...], mesh: Mesh, precision: str, zigzag: bool
) -> ShapeEnv:
    """Plans that agree in these share one object, and with it everything that has been priced for it."""
    return ShapeEnv(dict(sizes), mesh, precision, zigzag, kept_in_bf16=heads_and_routers(graph))


@cached_on_owner
def most_chunks(graph: Graph) -> int:
    """Each layer can have a chunk to itself, and so can the embedding and the head."""
    roles = [layer.block.role for layer in graph.layers]
    layers, has_edges = roles.count("layer"), roles[0] == "edge" and roles[-2:] == ["edge", "loss"]
    return max(1, layers + 2 if has_edges and layers else layers)


@cached_on_owner
def even_bounds(graph: Graph, chunks: int) -> tuple[int, ...]:
    """Equal numbers of layers. The first and last chunk, which also have the embedding and the head, get the fewest."""
    layers = [layer.block.role for layer in graph.layers].count("layer")
    if chunks > most_chunks(graph):
        besides = ", with its embedding and its head" if most_chunks(graph) > max(1, layers) else ""
        raise InputError(f"pp x virtual_stages = {chunks} is more than the {layers} layers of {graph.name}{besides}.")
    longer = sorted(range(chunks), key=lambda index: abs(2 * index - chunks + 1))[: layers % chunks]
    return split_bounds(graph, [layers // chunks + (1 if index in longer else 0) for index in range(chunks)])


def split_bounds(graph: Graph, counts: Sequence[int]) -> tuple[int, ...]:
    """Return the bounds of chunks with so many layers. What comes before and after those goes to the first and last.

    If two chunks follow the last layer, the first of them takes all but the head and the loss.
    """
    starts = [position for position, layer in enumerate(graph.layers) if layer.block.role == "layer"]
    if sum(counts) != len(starts):
        raise InputError(f"layer_split: it adds up to {sum(counts)}, but {graph.name} has {len(starts)} layers.")
    starts.append(starts[-1] + 1 if starts else 0)
    bounds = [0, *(starts[count] for count in accumulate(counts[:-1])), len(graph.layers)]
    if len(counts) > 2 and not any(counts[-2:]):
        bounds[-2] = max(bounds[-2], len(graph.layers) - 2)
    if len(counts) > 1 and (bounds[1] == 0 or graph.layers[bounds[-2]].block.role == "loss"):
        raise InputError(f"layer_split: {graph.name} has nothing to put into a first or last chunk without layers.")
    return tuple(bounds)
