"""What a program is made of: typed values, tasks, and a block's task list for each phase."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, StrEnum
from functools import cached_property
from typing import Any, NamedTuple

from costmodel.columns import Number
from costmodel.records import Exchange
from planner.graph.ir import SEQ, Node, Tensor
from planner.ops import OPS
from planner.ops.local_op import ShapeEnv
from planner.ops.op import Gradient
from spmd_rules import Mesh
from spmd_rules.layout import Layout
from spmd_rules.mesh import Axes
from spmd_rules.resharding import COLLECTIVES, Step, reshard_path
from spmd_rules.rule import Strategy


class Kind(Enum):
    VALUE = "value"
    LABEL = "label"
    PARAMETER = "parameter"
    GRADIENT = "gradient"
    OPTIMIZER_BUFFER = "optimizer buffer"


class Role(StrEnum):
    FORWARD = "forward"
    LOSS = "loss"
    BACKWARD = "backward"
    OPTIMIZE = "optimize"


class Phase(StrEnum):
    """In the order of a step. Forward, backward and weight run for each micro-batch; the others run once."""

    REFRESH = "refresh"  # make the weights that the ops read from those that the optimizer keeps
    FORWARD = "forward"
    BACKWARD = "backward"
    WEIGHT = "weight"  # the weights' gradients, where a schedule takes them apart from the rest
    REDUCE = "reduce"  # sum the gradients over devices
    TIE = "tie"  # and over the stages that share a weight
    NORM = "norm"
    UPDATE = "update"


MICRO_BATCH_PHASES = (Phase.FORWARD, Phase.BACKWARD, Phase.WEIGHT)
_PHASES_BACKWARDS = tuple(reversed(Phase))
STEP_PHASES = tuple(phase for phase in Phase if phase not in MICRO_BATCH_PHASES)


# Values and tasks are never changed. They are not frozen only because that makes them three times as slow to build.
@dataclass(eq=False, slots=True)
class Value:
    """A tensor, or its gradient, in one layout and dtype. Recomputing it defines the same value again.

    With a `slot`, it is part of a parameter's lasting state, and tasks write into it. The slot `gradient` is a view
    of the slot `accumulator`. A value `on_host` takes the host's memory, and only the host computes with it.
    """

    tensor: Tensor
    kind: Kind
    layout: Layout
    dtype: str
    slot: str = ""
    on_host: bool = False

    def like(self, layout: Layout | None = None, dtype: str | None = None, slot: str = "") -> "Value":
        return Value(self.tensor, self.kind, layout or self.layout, dtype or self.dtype, slot)

    def __repr__(self) -> str:
        what, where = self.slot or self.kind.value, " on the host" if self.on_host else ""
        layout = self.layout.notation([len(dim) for dim in self.tensor.dims])
        return f"{what} of {self.tensor.name} {layout} {self.dtype}{where}"


class Call(NamedTuple):
    """A node under a strategy: its forward kernel, or one of its gradients."""

    node: Node
    strategy: Strategy
    ring: Axes = ()
    gradient: Gradient | None = None


class Loop(NamedTuple):
    """A `body` that runs forward and at once backward, on one stretch of a device's tokens after another.

    It yields the body's outputs and then its inputs' gradients, each weighted by the stretch's share of the tokens.
    Those that have tokens are put side by side, and the others are added up. `axes` cut the sequence throughout.
    """

    body: "BlockProgram"
    axes: Axes
    most_turns: int

    @property
    def results(self) -> list[Value]:
        return self.body.results(Phase.FORWARD) + self.body.results(Phase.BACKWARD)

    def length(self, shape_env: ShapeEnv) -> Number:
        """Return the tokens of one sequence that a device takes in each turn but the last."""
        return -(-shape_env.local_size(SEQ, self.axes) // self.most_turns)

    def turns(self, shape_env: ShapeEnv) -> Number:
        """Count the turns. A last one that is shorter counts for its share."""
        return shape_env.local_size(SEQ, self.axes) / self.length(shape_env)

    def stretches(self, shape_env: ShapeEnv) -> list[range]:
        tokens, length = range(int(shape_env.local_size(SEQ, self.axes))), int(self.length(shape_env))
        return [tokens[start : start + length] for start in tokens[::length]]

    def narrowed(self, shape_env: ShapeEnv, length: Number) -> ShapeEnv:
        """Return the geometry of a turn."""
        sizes: Any = {**shape_env.sizes, SEQ: length * shape_env.mesh.size(self.axes)}
        return replace(shape_env, sizes=sizes, zigzag=False)


def stretch_index(value: Value, stretch: range) -> tuple[Any, ...]:
    """Return the index of a view of some tokens, in a piece that has an axis for each factor."""
    tokens = slice(stretch.start, stretch.stop)
    return (*(tokens if factor == SEQ else slice(None) for factor in value.tensor.factors), ...)


@dataclass(eq=False, slots=True)
class Task:
    """`kind` is a row of the verifier's table of signatures. A `fused` task runs its `parts` as one launch.

    If it `reuses` an input, its first output takes over that input's memory. An `overlapped` collective runs beside
    the compute. With `single_kernel`, an op that PyTorch makes up of several primitives has a kernel of its own.
    An `exchange` carries tokens to their experts or back. A `graphed` task is replayed from a CUDA graph.
    An `orthogonal` update is Muon's, which one of the devices that share a matrix makes for the whole of it.
    """

    kind: str
    role: Role
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    call: Call | None = None
    step: Step | None = None
    parts: tuple["Task", ...] = ()
    reuses: Value | None = None
    recomputed: bool = False
    overlapped: bool = False
    single_kernel: bool = False
    loop: Loop | None = None
    exchange: Exchange | None = None
    graphed: bool = False
    orthogonal: bool = False

    @property
    def is_view(self) -> bool:
        if self.call:
            return self.call.gradient.view if self.call.gradient else OPS[self.call.node.op].view
        return self.kind == "read"

    @property
    def is_collective(self) -> bool:
        return self.step is not None and self.step.kind in COLLECTIVES

    @property
    def is_elementwise(self) -> bool:
        return OPS[self.call.node.op].elementwise if self.call else self.kind == "add"

    @property
    def is_product(self) -> bool:
        return self.call is not None and self.call.node.op in ("matmul", "einsum")

    @property
    def is_norm(self) -> bool:
        return self.call is not None and self.call.node.op in ("rms_norm", "layer_norm")

    @property
    def is_routed(self) -> bool:
        """Whether it touches the tokens that lie with their experts."""
        return any(value.tensor.density < 1 for value in self.inputs + self.outputs)

    @property
    def shares(self) -> Value | None:
        """The input whose memory the outputs are."""
        return self.inputs[0] if self.is_view else self.reuses

    def leaves(self) -> Iterator["Task"]:
        if not self.parts:
            yield self
        for part in self.parts:
            yield from part.leaves()

    def innermost(self) -> Iterator["Task"]:
        """Yield its leaves, or those of its loop's body."""
        if self.loop:
            yield from (leaf for tasks in self.loop.body.phases.values() for task in tasks for leaf in task.leaves())
        else:
            yield from self.leaves()

    def __repr__(self) -> str:
        if self.parts:
            return f"fused({'; '.join(map(repr, self.parts))})"
        name = self.kind
        if self.call:
            name = f"{self.call.node.op} gradient" if self.call.gradient else self.call.node.op
        elif self.step:
            name = f"{self.step.kind}({', '.join(self.step.axes)})"
        return f"{name}: {', '.join(map(repr, self.inputs))} -> {', '.join(map(repr, self.outputs))}"


class Flow(NamedTuple):
    """How a parameter gets from the optimizer to the ops that read it (`used`), and its gradient (`produced`) back.

    Micro-batches add into `accumulator`. A `transient` parameter is gathered anew for each pass, and with `cast_once`
    from a lasting copy of its shard in the ops' dtype. If another layer on the stage has the same parameter, only one
    is its `owner`; `tied` says that another stage has it too. With `deferred`, the accumulator stays whole although
    ZeRO shards the gradient, which then has a buffer of its own.
    """

    used: Value
    produced: Value | None
    stored: Value
    accumulator: Value | None
    reduce_dtype: str
    transient: bool = False
    cast_once: bool = False
    owner: bool = True
    tied: bool = False
    deferred: bool = False


@dataclass(frozen=True, eq=False)
class BlockProgram:
    """The tasks of one block on one stage. Every device of the stage runs the same ones, in the same order.

    `inputs` and `outputs` are the activations that cross its border, and `gradients` pairs those with theirs.
    It `is_layer` unless it is an embedding, a head or the loss. Trainers wrap each layer, whether or not it repeats.
    """

    name: str
    mesh: Mesh
    phases: Mapping[Phase, tuple[Task, ...]]
    inputs: tuple[Value, ...] = ()
    outputs: tuple[Value, ...] = ()
    gradients: Mapping[Value, Value] = field(default_factory=dict)
    flows: tuple[Flow, ...] = ()
    state: tuple[Value, ...] = ()
    is_layer: bool = False
    preference_logits: frozenset[Tensor] = frozenset()  # under DPO, those of the model and of its reference

    def tasks(self, phase: Phase) -> tuple[Task, ...]:
        return self.phases.get(phase, ())

    def with_tasks(self, changed: Mapping[Phase, Iterable[Task]]) -> "BlockProgram":
        phases = {**self.phases, **{phase: tuple(tasks) for phase, tasks in changed.items()}}
        return self if phases == self.phases else replace(self, phases=phases)  # which keeps its liveness

    def results(self, phase: Phase) -> list[Value]:
        """What a phase hands to other blocks."""
        if phase is Phase.FORWARD:
            return list(self.outputs)
        return [self.gradients[value] for value in self.inputs if value in self.gradients and phase is Phase.BACKWARD]

    @cached_property
    def liveness(self) -> "Liveness":
        dead_after, live_after = {}, {}
        live: set[Value] = set()
        for phase in _PHASES_BACKWARDS:
            live_after[phase] = frozenset(live)
            live.update(self.results(phase))
            dead = []
            for task in reversed(self.tasks(phase)):
                dead.append([v for v in dict.fromkeys(task.inputs + task.outputs) if v not in live and not v.slot])
                live.difference_update(task.outputs)
                live.update(task.inputs)
            dead_after[phase] = dead[::-1]
        return Liveness(dead_after, live_after)


class Liveness(NamedTuple):
    """For each phase: the values that each task is the last to need, and those that later phases need."""

    dead_after: Mapping[Phase, list[list[Value]]]
    live_after: Mapping[Phase, frozenset[Value]]


def convert(value: Value, target: Value, mesh: Mesh, role: Role, wire_dtype: str | None = None) -> list[Task]:
    """Tasks that reshard a value into another, sending it as `wire_dtype`. None are needed only if they are one."""
    if value.on_host or target.on_host:
        return _convert_by_device(value, target, mesh, role, wire_dtype)
    steps = reshard_path(value.layout, target.layout, mesh)
    made: list[tuple[Value, Step | None]] = []
    dtype = (wire_dtype or target.dtype) if any(step.kind in COLLECTIVES for step in steps) else value.dtype
    if dtype != value.dtype:
        made.append((value.like(dtype=dtype), None))
    made += [(value.like(step.target, dtype), step) for step in steps]
    if dtype != target.dtype:
        made.append((target, None))
    if not made:
        return [] if value is target else [Task("read", role, (value,), (target,))]
    values = [value, *(result for result, _ in made[:-1]), target]
    return [
        Task("reshard" if step else "cast", role, (before,), (after,), step=step)
        for (_, step), before, after in zip(made, values, values[1:])
    ]


def _convert_by_device(value: Value, target: Value, mesh: Mesh, role: Role, wire_dtype: str | None) -> list[Task]:
    """What lies on the host is copied to the device, which reshards and casts it, and copied back."""
    if value is target:
        return []
    if value.on_host and target.on_host and value.layout == target.layout:
        return [Task("cast", role, (value,), (target,))]
    if (value.layout, value.dtype) == (target.layout, target.dtype):
        return [Task("copy", role, (value,), (target,))]
    first, last = (end.like() if end.on_host else end for end in (value, target))
    path = ((value, first), (first, last), (last, target))
    return [task for before, after in path for task in convert(before, after, mesh, role, wire_dtype)]
