from itertools import permutations, product

import networkx
import pytest

from spmd_rules import Mesh, ShardingError, TensorSpec, reshard
from spmd_rules.layout import Layout, parse_layout
from spmd_rules.resharding import reshard_path


def steps(source, target):
    specs = (TensorSpec((8, 8), *end) for end in (source, target))
    return [(step.kind, *step.axes) for step in reshard(Mesh((2, 4), ("dp", "tp")), *specs)]


def test_flexflows_parallel_ops():
    whole, cut, partial = [(-1, -1)], [(1, -1)], [(-1, -1), [1]]
    assert steps(whole, cut) == [("slice", "tp")]  # repartition
    assert steps(cut, whole) == [("all_gather", "tp")]  # combine
    assert steps(whole, whole) == []  # replicate: an axis that cuts nothing holds copies
    assert steps(partial, whole) == [("all_reduce", "tp")]  # reduction, which is also replicate's gradient


def test_steps_that_do_the_work_of_two():
    assert steps([(-1, -1), [1]], [(-1, 1)]) == [("reduce_scatter", "tp")]
    assert steps([(1, -1)], [(-1, 1)]) == [("all_to_all", "tp")]
    assert steps([((0, 1), -1)], [(-1, -1)]) == [("all_gather", "dp", "tp")]


def test_a_tensor_is_made_small_before_it_is_sent():
    assert steps([(-1, -1), [1]], [(0, -1)]) == [("slice", "dp"), ("all_reduce", "tp")]


def test_the_shape_cannot_change():
    with pytest.raises(ShardingError, match="keeps the shape"):
        reshard(Mesh((2,)), TensorSpec((4,)), TensorSpec((8,)))


def every_layout(mesh, rank):
    found = set()
    for order, places in product(permutations(mesh.names), product(range(rank + 2), repeat=len(mesh.names))):
        groups = [tuple(axis for axis, place in zip(order, places) if place == slot) for slot in range(rank + 1)]
        found.add(Layout(tuple(groups[:rank])).with_partial(groups[rank]))
    return sorted(found)


def sent_by_one_step(a, b, mesh):
    """The share of the tensor that a device sends in a ring, if one collective or local step leads from a to b."""
    grown, shrunk = [], []
    for x, y in zip(a.cuts, b.cuts):
        if x[: len(y)] != y[: len(x)]:
            return None
        grown += [y[len(x) :]] * (len(y) > len(x))
        shrunk += [x[len(y) :]] * (len(x) > len(y))
    summed, piece = set(a.partial) - set(b.partial), 1 / mesh.size(a.cut_axes)
    if len(grown) > 1 or len(shrunk) > 1 or not set(b.partial) <= set(a.partial):
        return None
    if shrunk:
        n = mesh.size(shrunk[0])
        return None if summed else piece * (n - 1) if not grown else piece * (1 - 1 / n) if grown == shrunk else None
    if not summed or (grown and set(grown[0]) != summed):
        return None if summed else 0.0
    return piece * (1 - 1 / mesh.size(summed)) * (1 if grown else 2)


def touches_only_what_differs(layout, source, target):
    """The axes that both ends start a dimension with stay there, and an axis that neither end uses stays unused."""
    for cut, a, b in zip(layout.cuts, source.cuts, target.cuts):
        shared = max(a[:n] for n in range(len(a) + 1) if a[:n] == b[:n])
        if cut[: len(shared)] != shared or a == b != cut:
            return False
    return set(layout.cut_axes) <= {*source.cut_axes, *source.partial, *target.cut_axes}


@pytest.mark.parametrize(("shape", "rank", "stride"), [((2, 4), 2, 1), ((3, 2), 3, 1), ((2, 3, 4), 2, 11)])
def test_paths_are_as_cheap_as_brute_force_finds(shape, rank, stride):
    mesh = Mesh(shape)
    layouts, graph = every_layout(mesh, rank), networkx.DiGraph()
    for a, b in permutations(layouts, 2):
        if (share := sent_by_one_step(a, b, mesh)) is not None:
            graph.add_edge(a, b, weight=share)
    for source, target in list(product(layouts, [layout for layout in layouts if not layout.partial]))[::stride]:
        allowed = graph.subgraph(layout for layout in layouts if touches_only_what_differs(layout, source, target))
        ours = sum(step.sent_share(mesh) for step in reshard_path(source, target, mesh))
        assert ours == pytest.approx(networkx.dijkstra_path_length(allowed, source, target)), (source, target)


def test_a_layout_reads_back_from_its_notation():
    mesh = Mesh((2, 2, 2), ("dp", "cp", "tp"))
    for layout in every_layout(mesh, 3):
        written = parse_layout(str(layout), mesh)
        assert Layout(sum(written.dims, ()), written.partial, written.partial_op) == layout


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[tp, tp]", "used twice"),
        ("[tp] sum(tp)", "used twice"),
        ("[tpp]", "did you mean 'tp'"),
        ("[tp", "cannot read"),
    ],
)
def test_a_bad_layout_is_refused(text, message):
    with pytest.raises(ShardingError, match=message):
        parse_layout(text, Mesh((2,), ("tp",)))
