"""Ring attention: keys and values go round the context devices, and their gradients travel with them."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from planner.executor.shards import Pieces, devices_of, groups_of
from planner.ops import OPS
from planner.ops.attention import merge_attention
from planner.ops.local_op import LocalOp, RngContext, ShapeEnv
from planner.program.tasks import Call, Value
from spmd_rules import Mesh

_TRAVELLING = (1, 2)  # the keys and the values, among the op's inputs
_VISITOR = "visitor"  # an extra mesh axis, which says whose keys a device holds just now


def ops_of_hops(call: Call, shape_env: ShapeEnv, device: dict[str, int], rng_context: RngContext) -> list[LocalOp]:
    """List what a device computes at each hop: its own queries, with the keys of the device so many places before."""
    mesh = shape_env.mesh
    hops, here = mesh.size(call.ring), mesh.index(call.ring, device)
    wider = replace(shape_env, mesh=Mesh((*mesh.shape, hops), (*mesh.names, _VISITOR), mesh.groups))
    strategy = (*call.strategy, (_VISITOR, call.node.labels(OPS[call.node.op].rotates or "")[0]))
    places = [device | {_VISITOR: (here - hop) % hops} for hop in range(hops)]
    return [LocalOp(call.node, strategy, wider, place, rng_context) for place in places]


class Ring:
    """At each hop, every device attends to the keys that it holds, and passes them on to the next."""

    def __init__(self, call: Call, shape_env: ShapeEnv, rng_context: RngContext) -> None:
        mesh, op = shape_env.mesh, OPS[call.node.op]
        hops = mesh.size(call.ring)
        self._local_ops = list(zip(*(ops_of_hops(call, shape_env, device, rng_context) for device in devices_of(mesh))))
        self._previous = {group[i]: group[i - 1] for group in groups_of(mesh, call.ring) for i in range(hops)}
        self._backward = call.gradient is not None
        self._kernel = call.gradient.kernel if call.gradient else op.kernel

    def run(
        self, values: Sequence[Value], inputs: Sequence[Pieces], count_sent: Callable[[Value, Pieces], None]
    ) -> list[Pieces]:
        """`inputs` are the pieces of the task's `values`. `count_sent` is told of each message."""

        def passed_on(value: Value, pieces: Pieces) -> Pieces:
            count_sent(value, pieces)
            return [pieces[self._previous[rank]] for rank in range(len(pieces))]

        held, totals = list(inputs), list[Pieces]()
        for local_ops in self._local_ops:
            results = [self._kernel(local_op, *operands) for local_op, *operands in zip(local_ops, *held)]
            if totals and self._backward:
                results = [[a + b for a, b in zip(old, new)] for old, new in zip(zip(*totals), results)]
            elif totals:
                results = [
                    merge_attention(local_op, old, new) for local_op, old, new in zip(local_ops, zip(*totals), results)
                ]
            totals = [list(pieces) for pieces in zip(*results)]
            for position in _TRAVELLING:
                at = position + 1 if self._backward else position  # the result's gradient comes first
                if local_ops is not self._local_ops[-1]:
                    held[at] = passed_on(values[at], held[at])
                if self._backward:
                    totals[position] = passed_on(values[at], totals[position])
        return totals
