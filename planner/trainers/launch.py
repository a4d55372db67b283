"""What every trainer's export has: its files, the line that launches it, and notes."""

import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from planner.graph.ir import Graph
from planner.printable import printable
from planner.program.decisions import Decisions
from planner.program.limits import Obstacles
from planner.program.parallelism import parallelism_of, recomputed_layers
from planner.program.switches import SWITCHES
from planner.trainers.flag_table import FlagTable


class Setup(NamedTuple):
    """`notes` say what the user must still do, and where the trainer will depart from the plan."""

    files: dict[Path, str]
    launch: str
    notes: list[str]


@dataclass(frozen=True)
class Exporter:
    """The export for one release, whose name ends in its version.

    `set_up` makes the files for a plan that the release can run, given the path of the main one. `obstacles` lists
    what the trainer's limits allow and this release does not. A switch in `fixed` has only that value in this release,
    so a plan is given it and priced again. So is one whose engine differs from the release's own `traits`, which are
    fields of `Engine`. If the user asks for this release and it cannot run the plan, it is given the `nearest` plan
    that trains alike. The newest release lists the `older` ones.
    """

    release: str
    flags: FlagTable
    set_up: Callable[[Decisions, Path], Setup]
    file_name: str = "settings"  # what to call the main file, in a command that we suggest
    obstacles: Callable[[Decisions], Obstacles] | None = None
    fixed: Mapping[str, Any] = field(default_factory=dict)
    forced: Callable[[Decisions], Mapping[str, Any]] | None = None  # as `fixed`, but only beside some layouts
    nearest: Callable[[Any], Any] = lambda plan: plan
    traits: Mapping[str, Any] = field(default_factory=dict)
    builds: Callable[[Graph], bool] = lambda graph: True  # whether what it writes can set this model up
    writes_folder: bool = False  # the path is then that of the folder
    older: tuple["Exporter", ...] = ()

    @property
    def version(self) -> str:
        return self.release.split()[-1].removeprefix("core_v")

    @property
    def releases(self) -> tuple["Exporter", ...]:
        return (self, *self.older)

    def changes(self, plan: Decisions) -> dict[str, Any]:
        """Return the switches that this release must give other values than the plan's."""
        values = {**self.fixed, **(self.forced(plan) if self.forced else {})}
        return {key: value for key, value in values.items() if plan.job.value(key) != value}

    def why_unsupported(self, plan: Decisions) -> str | None:
        lacking = {key: value for key, value in self.flags.unspellable(plan.job).items() if key not in self.fixed}
        reasons = [SWITCHES[key].refusal_of(value) for key, value in lacking.items()]
        if not self.builds(plan.graph):
            reasons.append(f"{plan.graph.name} from an export, since the exported files cannot build that model")
        if self.obstacles:
            reasons += [what for what, applies in self.obstacles(plan).items() if applies]
        return f"{self.release} cannot run {reasons[0]}" if reasons else None


def torchrun(plan: Decisions) -> str:
    """Node ranks are given, not negotiated, because the plan has placed each group on the network."""
    cluster = plan.cluster
    alike = len({group.devices_per_node for group in cluster.node_groups}) == 1
    line = f"torchrun --nnodes {cluster.nodes} --nproc-per-node {cluster.devices_per_node if alike else 'gpu'}"
    where = ' --node-rank "${NODE_RANK:?}" --master-addr "${MASTER_ADDR:?}" --master-port "${MASTER_PORT:-29500}"'
    return line + where if cluster.nodes > 1 else line


def shell_path(path: Path) -> str:
    return shlex.quote(str(path))


def header(plan: Decisions, release: str, *lines: str) -> str:
    """Write comment lines for a script or a TOML file. No text can end one of them early.

    Python looks for a file's encoding in its first two lines, so users' text starts on the third.
    """
    title = f"{plan.graph.name} on {plan.cluster.name}: {parallelism_of(plan)}"
    return "".join(
        f"# {printable(line)}".rstrip() + "\n" for line in (f"Written by plan-model for {release}.", "", title, *lines)
    )


def recompute_of(plan: Decisions) -> tuple[str, int]:
    """Return the one mode of all chunks, and the most layers that any of them recomputes."""
    counts = [again for again, _ in recomputed_layers(plan)]
    return (plan.chunks[counts.index(max(counts))].recompute if any(counts) else "none"), max(counts)
