"""The kernels and collectives of each task, at its local shapes."""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from costmodel.records import DTYPE_BYTES, ROUTED, STATE, Collective, Kernel
from costmodel.timeline import Work
from planner.graph.ir import Node, Tensor
from planner.ops import OPS
from planner.ops.op import Gradient
from planner.ops.site import Geometry, Site
from planner.program.lowering import group_of
from planner.program.tasks import Call, Role, Task, Value
from spmd_rules import Mesh
from spmd_rules.mesh import Axes
from spmd_rules.resharding import COLLECTIVES, Step
from spmd_rules.rule import Strategy

# An unfused optimizer goes over a parameter's state once for each term of its formula.
_UNFUSED_UPDATE_KERNELS_A_BUFFER, _UNFUSED_UPDATE_PASSES = 4, 2.5


class Place(NamedTuple):
    """A stage on the network: the plan's mesh, and the stage's first rank."""

    geometry: Geometry
    mesh: Mesh
    first: int = 0


def nbytes_of(value: Value, geometry: Geometry) -> float:
    return geometry.elements(value.tensor, value.layout) * DTYPE_BYTES[value.dtype]


def step_work(step: Step, tensor: Tensor, dtype: str, place: Place, cause: str = "compute") -> Work:
    geometry = place.geometry
    if step.kind not in COLLECTIVES:
        return Work(
            cause, (Kernel("memory", 0.0, 2 * geometry.elements(tensor, step.target) * DTYPE_BYTES[dtype], dtype),)
        )
    elements = step.buffer_elements([geometry.sizes[factor] for factor in tensor.factors], geometry.mesh)
    collective = Collective(
        step.kind, elements * tensor.density * DTYPE_BYTES[dtype], group_of(place.mesh, step.axes, place.first)
    )
    return Work(cause, (), (collective,), _traffic_cause(step, tensor, geometry.mesh))


@lru_cache(maxsize=1 << 16)
def call_work(call: Call, place: Place) -> Work:
    piece = _piece(call.node, call.strategy, call.ring, place.geometry)
    kernels = _kernels(piece, call.gradient)
    if not call.ring:
        return Work("compute", kernels)
    hops = place.geometry.mesh.size(call.ring)
    hop = Collective("send_recv", sum(piece.site.input_nbytes[1:3]), group_of(place.mesh, call.ring, place.first))
    return Work("compute", kernels * hops, (hop,) * (2 * hops - 1 if call.gradient else hops - 1), "context")


@dataclass(frozen=True)
class _Piece:
    """A site, equal to every other at which the op does the same work."""

    key: tuple[object, ...]
    site: Site = field(compare=False)
    name: str


@lru_cache(maxsize=1 << 12)
def _piece(node: Node, strategy: Strategy, ring: Axes, geometry: Geometry) -> _Piece:
    op, site = OPS[node.op], Site(node, strategy, geometry)
    if ring:
        travelling = node.labels(op.rotates or "")[0]
        site.local[travelling] = -(-site.local[travelling] // geometry.mesh.size(ring))
    # Routed tokens lie expert by expert, and devices that hold different experts get uneven shares of them.
    routed = all(tensor.density < 1 for tensor in node.inputs[:1] + node.outputs)
    name = ROUTED if routed and node.rule.output_labels[0][0] in site.cuts else op.name
    # Attention's work also depends on where its piece lies in the sequence.
    context = (geometry, strategy) if op.rotates else geometry.precision
    return _Piece((node, *site.local.values(), context), site, name)


@lru_cache(maxsize=1 << 16)
def _kernels(piece: _Piece, gradient: Gradient | None) -> tuple[Kernel, ...]:
    op = OPS[piece.site.node.op]
    launched = op.backward_kernels(piece.site, gradient) if gradient else op.forward_kernels(piece.site)
    return tuple([Kernel(*kernel[:5], piece.name) for kernel in launched])


def task_work(task: Task, place: Place) -> Work:
    cause = "optimizer" if task.role is Role.OPTIMIZE else "recompute" if task.recomputed else "compute"
    if task.call:
        work = call_work(task.call, place)
        return work if cause == work.cause else Work(cause, *work[1:])
    if task.step:
        return step_work(task.step, task.inputs[0].tensor, task.inputs[0].dtype, place, cause)
    if task.kind in ("load", "read", "seed", "tie"):
        return Work(cause)
    if task.parts and task.parts[0].is_collective:
        works = [task_work(part, place) for part in task.parts]
        nbytes = sum(work.collectives[0].nbytes for work in works)
        return works[0]._replace(collectives=(works[0].collectives[0]._replace(nbytes=nbytes),))
    traffic = sum([nbytes_of(value, place.geometry) for value in task.inputs + task.outputs])
    if task.parts and (call := task.parts[0].call) and not OPS[call.node.op].elementwise:
        return Work(cause, tuple(kernel._replace(nbytes=traffic) for kernel in call_work(call, place).kernels))
    first = (task.inputs + task.outputs)[0]
    dtype, name = first.dtype, STATE if first.tensor.kind == "parameter" else ""
    if task.kind == "update":
        count = 1 + _UNFUSED_UPDATE_KERNELS_A_BUFFER * (len(task.outputs) - 1)
        return Work(cause, (Kernel("memory", 0.0, _UNFUSED_UPDATE_PASSES * traffic / count, dtype, (), name),) * count)
    return Work(cause, (Kernel("memory", 0.0, traffic, dtype, (), name),))


def _traffic_cause(step: Step, tensor: Tensor, mesh: Mesh) -> str:
    if tensor.kind == "parameter":
        return "data"
    if tensor.density < 1:
        return "expert" if step.kind == "all_to_all" else "tensor"
    return "context" if set(step.axes) <= set(mesh.groups.get("cp", ())) else "tensor"
