"""Ring attention: keys and values go round the context devices, and their gradients travel with them."""

from collections.abc import Callable
from dataclasses import replace

from planner.executor.shards import Pieces, devices_of, groups_of
from planner.ops import OPS
from planner.ops.attention import merge_attention
from planner.ops.site import Geometry, Moment, Site
from planner.program.tasks import Call
from spmd_rules import Mesh

_TRAVELLING = (1, 2)  # the keys and the values, among the op's inputs
_VISITOR = "visitor"  # an extra mesh axis, which says whose keys a device holds just now


def run_ring(
    call: Call, inputs: list[Pieces], geometry: Geometry, moment: Moment, count_sent: Callable[[int, Pieces], None]
) -> list[Pieces]:
    """`count_sent` is told of each hop, with the position among the op's inputs of what was sent."""
    mesh, op = geometry.mesh, OPS[call.node.op]
    hops, devices = mesh.size(call.ring), devices_of(mesh)
    wider = replace(geometry, mesh=Mesh((*mesh.shape, hops), (*mesh.names, _VISITOR), mesh.groups))
    strategy = (*call.strategy, (_VISITOR, call.node.labels(op.rotates or "")[0]))
    previous = {group[i]: group[i - 1] for group in groups_of(mesh, call.ring) for i in range(hops)}

    def passed_on(position: int, pieces: Pieces) -> Pieces:
        count_sent(position, pieces)
        return [pieces[previous[rank]] for rank in range(len(pieces))]

    inputs, offset = list(inputs), int(call.gradient is not None)
    totals: list[Pieces] = []
    for hop in range(hops):
        places = [device | {_VISITOR: (mesh.index(call.ring, device) - hop) % hops} for device in devices]
        sites = [Site(call.node, strategy, wider, place, moment) for place in places]
        kernel = call.gradient.kernel if call.gradient else op.kernel
        results = [kernel(site, *operands) for site, *operands in zip(sites, *inputs)]
        if totals and call.gradient:
            results = [[a + b for a, b in zip(old, new)] for old, new in zip(zip(*totals), results)]
        elif totals:
            results = [merge_attention(site, old, new) for site, old, new in zip(sites, zip(*totals), results)]
        totals = [list(pieces) for pieces in zip(*results)]
        for position in _TRAVELLING:
            if hop + 1 < hops:
                inputs[offset + position] = passed_on(position, inputs[offset + position])
            if call.gradient:
                totals[position] = passed_on(position, totals[position])
    return totals
