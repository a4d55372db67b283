"""The limits of a trainer that depend on the model, or on several choices at once. Plain ones are in `Engine`."""

from typing import TYPE_CHECKING, Any, NamedTuple

from planner.graph.ir import Graph
from spmd_rules import Mesh

if TYPE_CHECKING:
    from planner.program.job import Job

Obstacles = dict[str, object]
"""Each key ends the sentence "The trainer cannot run", and its value is true if that applies."""


class Split(NamedTuple):
    """How devices share one layer."""

    tp: int
    cp: int
    ep: int
    etp: int
    sequence_parallel: bool
    context_style: str


class Limits:
    """This class has no limits. A trainer overrides the methods for which it has some."""

    def __init__(self, graph: Graph, job: "Job") -> None:
        self.graph, self.job = graph, job

    def model(self) -> Obstacles:
        """List what no layout can mend."""
        return {}

    def overruled_switches(self) -> dict[str, str]:
        """Name the switches that the trainer takes, but then turns off, each with the condition for that."""
        return {}

    def usual_switches(self) -> dict[str, Any]:
        """Return what the trainer's users set for such a model, if it pays only in layouts that are made for it."""
        return {}

    def restricting_switches(self) -> tuple[str, ...]:
        """Name the switches that its users turn on for such a model, although they rule some layouts out."""
        return ()

    def split(self, split: Split) -> Obstacles:
        return {}

    def storage(self, mesh: Mesh, zero: int) -> Obstacles:
        return {}

    def recompute(self, modes: set[str]) -> Obstacles:
        """`modes` has the kinds of recompute that some layer has."""
        return {}

    def pipeline(self, pp: int, schedule: str, micro_batches: int) -> Obstacles:
        """This is asked only if pp is above 1."""
        return {}
