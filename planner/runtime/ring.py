"""Ring attention: keys and values go round the context ranks, and their gradients travel with them."""

from collections.abc import Sequence
from math import prod

import torch
import torch.distributed as dist
from torch import Tensor

from planner.executor.ring import ops_of_hops
from planner.ops.local_op import RngContext
from planner.program.tasks import Call
from planner.runtime.kernels.attention import attend, attend_backward, heads_first, merged
from planner.runtime.pending import Pending
from planner.runtime.ranks import Rank


class Ring:
    """Each hop's keys are sent on while the hop is computed."""

    def __init__(self, call: Call, rank: Rank, rng_context: RngContext) -> None:
        mesh, peers = rank.shape_env.mesh, rank.peers(call.ring)
        hops, here = mesh.size(call.ring), mesh.index(call.ring, rank.place)
        self._local_ops = ops_of_hops(call, rank.shape_env, rank.place, rng_context)
        ranks = {mesh.index(call.ring, place): rank.rank_at(place) for place in peers.places}
        self._group, self._next, self._previous = peers.group, ranks[(here + 1) % hops], ranks[(here - 1) % hops]

    def forward(self, q: Tensor, k: Tensor, v: Tensor, *fourth: Tensor) -> list[Tensor]:
        total: tuple[Tensor, Tensor] | None = None
        for hop, local_op in enumerate(self._local_ops):
            coming = self._pass_on(hop, (k, v)) if local_op is not self._local_ops[-1] else None
            part = attend(local_op, *(heads_first(local_op, x) for x in (q, k, v)), *fourth)
            total = merged(total, part) if total else part
            k, v = coming.result() if coming else (k, v)
        assert total
        return [heads_first(self._local_ops[0], total[0].to(q.dtype)), total[1]]

    def backward(self, dy: Tensor, q: Tensor, k: Tensor, v: Tensor, *saved: Tensor) -> list[Tensor]:
        masks = len(self._local_ops[0].node.inputs) - 3
        y, log_total = saved[masks : masks + 2]
        totals: list[Tensor] = []
        for hop, local_op in enumerate(self._local_ops):
            coming = self._pass_on(hop, (k, v)) if local_op is not self._local_ops[-1] else None
            incoming, result, *inputs = (heads_first(local_op, x) for x in (dy, y, q, k, v))
            parts = attend_backward(local_op, incoming, result, log_total, *inputs, *saved[:masks])
            parts[:3] = [heads_first(local_op, part) for part in parts[:3]]
            totals = [total + part for total, part in zip(totals, parts)] or parts
            k, v = coming.result() if coming else (k, v)
            totals[1:3] = self._pass_on(hop, totals[1:3]).result()
        return totals

    def _pass_on(self, hop: int, pair: Sequence[Tensor]) -> Pending:
        shapes = self._local_ops[(hop + 1) % len(self._local_ops)].input_shapes[1:3]
        sizes = [prod(shape) for shape in shapes]
        outbox, inbox = torch.cat([x.reshape(-1) for x in pair]), pair[0].new_empty(sum(sizes))
        sending = dist.P2POp(dist.isend, outbox, self._next, self._group)
        works = dist.batch_isend_irecv([sending, dist.P2POp(dist.irecv, inbox, self._previous, self._group)])

        def finish() -> list[Tensor]:
            for work in works:
                work.wait()
            return [part.view(shape) for part, shape in zip(inbox.split_with_sizes(sizes), shapes)]

        return Pending(finish)
