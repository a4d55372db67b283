import math
import random
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest

from cluster_specs import InputError, load_cluster
from costmodel import collective_time
from costmodel.algorithms import ALGORITHMS, Route, curves
from costmodel.collectives import collective_seconds
from costmodel.records import Collective, Group
from costmodel.topology import place, ranks_of

ROOT = Path(__file__).parents[2]
SCORER = ROOT.parent / "shared/tools/score_collectives.py"
EXAMPLES = [load_cluster(path) for path in sorted((ROOT / "configs/clusters").glob("*.yaml"))]
HUGE = 1e15  # so large that only bandwidth counts
NIC = 25e9


def ideal(nodes=4, devices_per_node=8, nics=8, **more):
    """Links that reach their nominal rate, and memory that costs next to nothing."""
    return load_cluster(
        {
            "nodes": nodes,
            "devices_per_node": devices_per_node,
            "device": {"preset": "A100", "memory_bandwidth": "40 TB/s"},
            "intra_node": {"bandwidth": "300 GB/s", "efficiency": 1},
            "inter_node": {"bandwidth": "200 Gb/s", "nics_per_node": nics, "efficiency": 1},
        }
        | more
    )


def rate(cluster, kind, ranks):
    return pytest.approx(HUGE / collective_time(cluster, kind, HUGE, ranks), rel=0.02)


def shared_rate(cluster, kind, *axes, first=0):
    return pytest.approx(HUGE / collective_seconds(cluster, Collective(kind, HUGE, Group(axes, first))), rel=0.02)


def winner(cluster, kind, nbytes):
    choices = curves(kind, Route(place(cluster, range(cluster.devices), shared=False), cluster.latencies))
    return min(choices, key=lambda name: choices[name].seconds(nbytes))


@pytest.mark.parametrize(
    ("kind", "traffic"),
    [("all_reduce", 14 / 8), ("all_gather", 7 / 8), ("reduce_scatter", 7 / 8), ("all_to_all", 7 / 8), ("broadcast", 1)],
)
def test_textbook_traffic_inside_a_node(kind, traffic):
    assert rate(ideal(), kind, range(8)) == 300e9 / traffic


def test_nics_are_summed_and_shared():
    assert rate(ideal(), "broadcast", range(32)) == 8 * NIC
    assert rate(ideal(), "broadcast", range(0, 32, 8)) == NIC
    few = ideal(nics=2)
    assert rate(few, "broadcast", range(0, 32, 8)) == NIC
    assert shared_rate(few, "broadcast", (4, 8)) == NIC / 4
    assert shared_rate(few, "broadcast", (4, 1), (4, 8)) == NIC
    assert shared_rate(few, "send_recv", (2, 8)) == rate(few, "send_recv", [0, 8]).expected / 4


def test_all_to_all_sends_most_of_its_bytes_through_the_nics():
    assert rate(ideal(4), "all_to_all", range(32)) == rate(ideal(2), "all_to_all", range(16)).expected * (1 / 2) / (
        3 / 4
    )


def test_the_slowest_sibling_sets_the_time():
    assert shared_rate(ideal(1), "broadcast", (4, 1)) == 300e9
    assert shared_rate(ideal(3), "broadcast", (6, 1)) == 2 * NIC  # ranks 6 to 11 have two in the first node
    across = rate(ideal(), "send_recv", [0, 8]).expected
    assert shared_rate(ideal(), "send_recv", (2, 6)) == across  # 0 sends to 6, but 5 sends to 11
    assert shared_rate(ideal(), "send_recv", (2, 2), first=2) == 300e9


def test_a_ring_of_sends_takes_the_network_only_if_it_leaves_the_node():
    assert shared_rate(ideal(), "send_recv", (8, 1)) == shared_rate(ideal(), "send_recv", (4, 2)) == 300e9
    across = rate(ideal(), "send_recv", [0, 8]).expected
    assert shared_rate(ideal(), "send_recv", (8, 2)) == shared_rate(ideal(3), "send_recv", (6, 1)) == across


def test_a_few_siblings_stand_for_the_whole_mesh():
    """Against brute force: every group of the mesh, placed one by one."""
    rng = random.Random(0)
    for _ in range(150):
        sizes = [rng.choice([1, 2, 2, 4, 8]) for _ in range(3)]
        strides = [1, sizes[0], sizes[0] * sizes[1]]
        chosen = rng.sample(range(3), rng.choice([1, 2]))
        cluster = ideal(
            math.ceil(math.prod(sizes) / 8), nics=rng.choice([1, 8]), racks={"nodes": 4, "oversubscription": 9}
        )
        axes, others = (
            tuple((sizes[i], strides[i]) for i in range(3) if (i in chosen) == side) for side in (True, False)
        )
        kind = rng.choice(["all_reduce", "all_gather", "all_to_all"])
        placements = {place(cluster, ranks_of(Group(axes, first)), shared=True) for first in ranks_of(Group(others))}
        routes = [Route(placement, cluster.latencies) for placement in placements]
        slowest = max(min(curve.seconds(1e8) for curve in curves(kind, route).values()) for route in routes)
        assert collective_seconds(cluster, Collective(kind, 1e8, Group(axes))) == pytest.approx(slowest)


def test_islands_meshes_and_domains():
    island = {"devices": 2, "bandwidth": "300 GB/s", "efficiency": 1}
    pairs = ideal(intra_node={"kind": "pcie", "bandwidth": "32 GB/s", "efficiency": 1, "islands": [island]})
    assert [rate(pairs, "broadcast", ranks) for ranks in ([0, 1], [1, 2], range(4))] == [300e9, 32e9, 32e9]
    mesh = ideal(intra_node={"kind": "mesh", "bandwidth": "448 GB/s", "efficiency": 1})
    assert [rate(mesh, "broadcast", range(size)) for size in (2, 8)] == [64e9, 448e9]
    racks = ideal(36, 4, 4, intra_node={"bandwidth": "900 GB/s", "efficiency": 1, "domain_devices": 72})
    assert [rate(racks, "broadcast", ranks) for ranks in (range(72), range(68, 76))] == [900e9, 4 * NIC]


def test_oversubscription_slows_only_what_leaves_the_rack():
    flat, racked = ideal(8), ideal(8, racks={"nodes": 4, "oversubscription": 8})
    assert collective_time(racked, "all_to_all", 1e9, range(32)) == collective_time(flat, "all_to_all", 1e9, range(32))
    assert rate(racked, "broadcast", range(64)) == 4 * 8 * NIC / 8
    assert shared_rate(racked, "broadcast", (2, 32)) == NIC / 8
    assert rate(racked, "broadcast", [0, 32]) == NIC


def test_a_mixed_group_runs_at_its_slowest_link():
    slow = {"nodes": 2, "inter_node": {"bandwidth": "100 Gb/s"}}
    mixed = ideal(node_groups=[{"nodes": 2}, slow])
    assert [rate(mixed, "broadcast", ranks) for ranks in (range(16), range(32))] == [8 * NIC, 4 * NIC]


@pytest.mark.parametrize(
    ("cluster", "nbytes", "expected"),
    [
        ("1x8xA100", 1e9, "ring"),
        ("64x8xA100", 1e5, "tree"),
        ("1x8xH100", 1e9, "in_switch"),
        ("1x2xH100", 1e9, "ring"),
        ("2x8xH100", 1e9, "hierarchical"),
        (
            {"nodes": 8, "devices_per_node": 8, "device": "H100", "inter_node": {"in_switch_reduction": True}},
            1e9,
            "in_switch",
        ),
    ],
)
def test_the_cheapest_algorithm_wins(cluster, nbytes, expected):
    assert winner(load_cluster(cluster), "all_reduce", nbytes) == expected


def test_stated_latencies_add_up():
    ring, tree = (
        {"base": "8 us", "intra": "3 us", "inter": "10 us"},
        {"base": "1 us", "intra": "2 us", "inter": "20 us"},
    )
    cluster = ideal(latency={**{key: {"ring": ring[key], "tree": tree[key]} for key in ring}, "switch": "5 us"})
    assert collective_time(cluster, "all_gather", 0) == pytest.approx((8 + 28 * 3 + 3 * (10 + 5)) * 1e-6)
    assert collective_time(cluster, "all_reduce", 0) == pytest.approx((1 + 2 * (7 * 2 + 2 * (20 + 5))) * 1e-6)


@pytest.mark.parametrize("cluster", EXAMPLES, ids=lambda cluster: cluster.name)
def test_time_and_achieved_bandwidth_rise_with_size(cluster):
    rng = random.Random(0)
    for kind in ALGORITHMS:
        ranks = rng.sample(
            range(cluster.devices), 2 if kind == "send_recv" else rng.randint(2, min(cluster.devices, 40))
        )
        points = [(8**power, collective_time(cluster, kind, 8**power, ranks)) for power in range(12)]
        assert all(0 < t0 < t1 and n0 / t0 < n1 / t1 for (n0, t0), (n1, t1) in pairwise(points))
        assert collective_time(cluster, kind, 1e9, [3]) == 0


@pytest.mark.parametrize(
    ("kind", "nbytes", "ranks", "message"),
    [
        ("allreduce", 1, [0, 1], "Did you mean 'all_reduce'"),
        ("all_reduce", -1, [0, 1], "nbytes"),
        ("all_reduce", math.nan, [0, 1], "nbytes"),
        ("all_reduce", 1, [], "empty"),
        ("all_reduce", 1, [0, 0], "twice"),
        ("all_reduce", 1, [0, 32], "Rank 32"),
        ("all_reduce", 1, 8, "whole numbers"),
        ("send_recv", 1, range(3), "two ranks"),
    ],
)
def test_bad_arguments(kind, nbytes, ranks, message):
    with pytest.raises(InputError, match=message):
        collective_time(ideal(), kind, nbytes, ranks)


def test_a_group_outside_the_cluster_is_refused():
    with pytest.raises(InputError, match="does not lie within"):
        collective_seconds(ideal(), Collective("all_reduce", 1, Group(((8, 1),), first=28)))


def test_a_published_h100_curve():
    """all_reduce on eight H100s, from the nccl-tests example in NVIDIA/dgxc-benchmarking."""
    for nbytes, time_us in ((2**22, 54), (2**26, 325), (2**30, 4029)):
        assert collective_time(load_cluster("1x8xH100"), "all_reduce", nbytes) == pytest.approx(time_us / 1e6, rel=0.1)


@pytest.mark.skipif(not SCORER.exists(), reason="needs the measured collectives")
def test_measured_collectives():
    result = subprocess.run([sys.executable, SCORER], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
