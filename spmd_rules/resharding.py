"""From one layout to another, by the steps that send the fewest bytes."""

import heapq
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import combinations
from math import prod
from typing import NamedTuple

from spmd_rules.errors import ShardingError
from spmd_rules.layout import Layout
from spmd_rules.mesh import Axes, Mesh
from spmd_rules.spec import TensorSpec

COLLECTIVES = ("all_gather", "reduce_scatter", "all_reduce", "all_to_all")

# Among paths that send the same bytes, prefer fewer collectives and then fewer local steps.
_COLLECTIVE_TIE_BREAK, _LOCAL_TIE_BREAK = 1e-9, 1e-12


class Step(NamedTuple):
    """A collective over `axes`, or a local step that sends nothing.

    `slice` drops what the device no longer holds. `keep_once` turns copies into a partial value, and `pad` turns
    pieces into one, by filling up with zeros.
    """

    kind: str
    axes: Axes
    source: Layout
    target: Layout

    def buffer_elements(self, sizes: Sequence[int], mesh: Mesh) -> int:
        """Count the collective's whole buffer, with uneven pieces padded to the largest. A local step has none."""
        if self.kind not in COLLECTIVES:
            return 0
        piece = prod(map(min, self.source.local_sizes(sizes, mesh), self.target.local_sizes(sizes, mesh)))
        return piece if self.kind == "all_reduce" else piece * mesh.size(self.axes)

    def sent_share(self, mesh: Mesh) -> float:
        """Return what one device sends, as a share of the whole tensor."""
        if self.kind not in COLLECTIVES:
            return 0.0
        held = 1 / mesh.size((self.target if self.kind == "all_gather" else self.source).cut_axes)
        return held * (1 - 1 / mesh.size(self.axes)) * (2 if self.kind == "all_reduce" else 1)


def reshard(mesh: Mesh, source: TensorSpec, target: TensorSpec) -> tuple[Step, ...]:
    """Find the steps between two layouts that send the fewest bytes, among those that touch only what differs."""
    if source.shape != target.shape:
        raise ShardingError(f"resharding keeps the shape, but {source.shape} is not {target.shape}")
    return reshard_path(source.layout(mesh), target.layout(mesh), mesh)


@lru_cache(maxsize=1 << 16)
def reshard_path(source: Layout, target: Layout, mesh: Mesh) -> tuple[Step, ...]:
    """Only factors whose cut changes are touched, and of those only the axes that change."""
    if source == target:
        return ()
    slots = [slot for slot, (a, b) in enumerate(zip(source.cuts, target.cuts)) if a != b]
    kept = [_common_prefix(source.cuts[slot], target.cuts[slot]) for slot in slots]

    def strip(layout: Layout) -> Layout:
        return layout._replace(cuts=tuple([layout.cuts[slot][len(axes) :] for slot, axes in zip(slots, kept)]))

    def restore(layout: Layout) -> Layout:
        cuts = list(source.cuts)
        for slot, outer, inner in zip(slots, kept, layout.cuts):
            cuts[slot] = outer + inner
        return Layout(tuple(cuts), layout.partial, layout.partial_op)

    start, goal = strip(source), strip(target)
    involved = {*start.cut_axes, *start.partial, *goal.cut_axes, *goal.partial}
    steps = _search(start, goal, tuple([pair for pair in mesh.sizes.items() if pair[0] in involved]))
    return tuple([Step(step.kind, step.axes, restore(step.source), restore(step.target)) for step in steps])


def is_legal(step: Step, mesh: Mesh) -> bool:
    """Tell whether a step's kind and axes really lead from its source to its target."""
    moves = _moves(step.source, step.target, mesh.names)
    return (step.kind, step.axes, step.target) in moves


def _common_prefix(a: Axes, b: Axes) -> Axes:
    return a[: next((i for i, (x, y) in enumerate(zip(a, b)) if x != y), min(len(a), len(b)))]


@lru_cache(maxsize=1 << 16)
def _search(start: Layout, goal: Layout, sizes: tuple[tuple[str, int], ...]) -> tuple[Step, ...]:
    mesh = Mesh([size for _, size in sizes], [name for name, _ in sizes])
    frontier: list[tuple[float, Layout, tuple[Step, ...]]] = [(0.0, start, ())]
    settled, cheapest = set(), {start: 0.0}
    while True:
        cost, layout, path = heapq.heappop(frontier)
        if layout == goal:
            return path
        if layout not in settled:
            settled.add(layout)
            for kind, axes, after in _moves(layout, goal, mesh.names):
                if after not in settled:
                    step = Step(kind, axes, layout, after)
                    tie_break = _COLLECTIVE_TIE_BREAK if kind in COLLECTIVES else _LOCAL_TIE_BREAK
                    total = cost + step.sent_share(mesh) + tie_break
                    if total <= min(cheapest.get(after, total), cheapest.get(goal, total)):
                        cheapest[after] = total
                        heapq.heappush(frontier, (total, after, (*path, step)))


def _moves(now: Layout, goal: Layout, names: Axes) -> Iterator[tuple[str, Axes, Layout]]:
    used = now.cut_axes + now.partial
    copies = [axis for axis in names if axis not in used]
    may_add_partial = not now.partial or now.partial_op == goal.partial_op

    def reduced(layout: Layout, axes: Axes) -> Layout:
        return layout.with_partial([axis for axis in now.partial if axis not in axes], now.partial_op)

    def made_partial(layout: Layout, axes: Axes) -> Layout:
        return layout.with_partial(now.partial + axes, goal.partial_op)

    for count in range(1, len(now.partial) + 1):
        for axes in combinations(now.partial, count):
            yield "all_reduce", axes, reduced(now, axes)
    if may_add_partial and (axes := tuple(axis for axis in goal.partial if axis in copies)):
        yield "keep_once", axes, made_partial(now, axes)
    for slot, cut in enumerate(now.cuts):
        wanted = goal.cuts[slot]
        runs = [wanted[i:j] for i in range(len(wanted)) for j in range(i + 2, len(wanted) + 1)]
        for axes in [(axis,) for axis in names] + runs:
            if all(axis in copies for axis in axes):
                yield "slice", axes, now.with_cut(slot, cut + axes)
            elif all(axis in now.partial for axis in axes):
                yield "reduce_scatter", axes, reduced(now.with_cut(slot, cut + axes), axes)
        for keep in range(len(cut)):
            axes, joined = cut[keep:], now.with_cut(slot, cut[:keep])
            yield "all_gather", axes, joined
            if may_add_partial and goal.partial_op == "sum" and all(axis in goal.partial for axis in axes):
                yield "pad", axes, made_partial(joined, axes)
            for other in range(len(now.cuts)):
                if other != slot:
                    yield "all_to_all", axes, joined.with_cut(other, now.cuts[other] + axes)
