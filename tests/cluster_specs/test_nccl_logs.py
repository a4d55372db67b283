import random
from pathlib import Path

import pytest

from cluster_specs import InputError
from cluster_specs.nccl_logs import NcclRun, parse_nccl_log, read_nccl_log

LOGS = Path(__file__).parents[3] / "shared/data/cluster_logs"

DEVICES = "".join(
    f"[1,0]<stdout>:#  Rank  {rank} Group  0 Pid  7 on host{rank // 2} device  0 [0x53] NVIDIA H200\n"
    for rank in range(4)
)
LOG = f"""# nThread 1 nGpus 1
{DEVICES}host0:7:7 [0] NCCL INFO Channel 00 : 0 1 2 3
#                                      out-of-place                       in-place
 0:        0       0  float  sum  -1   0.3   0.00   0.00  0   0.3  0.00  0.00  0
 0:  1000000  250000  float  sum  -1[1,0]<stdout>:   100.0  10.00  15.00  0[1,0]<stdout>:  90.0  11.11  16.67  0
# Out of bounds values : 0 OK
"""


def test_a_log_with_launcher_noise():
    assert parse_nccl_log(LOG, "log") == [NcclRun("all_reduce", 4, (2, 2), "NVIDIA H200", ((10**6, 1e-4),), False)]


def test_logs_one_after_another():
    runs = parse_nccl_log(LOG + LOG.replace("0 OK", "1 FAILED") + LOG.replace("15.00  0", "15.00  7"), "log")
    assert [run.failed for run in runs] == [False, True, True]


def test_a_cut_list_of_ranks_is_not_believed():
    (run,) = parse_nccl_log(LOG.replace("Rank  3", ""), "log")
    assert (run.ranks, run.ranks_per_host) == (4, ())


@pytest.mark.parametrize(
    ("row", "name", "kind"),
    [
        ("4096 256 float none -1 9.0 8.00 6.00 0 9.0 8.00 6.00 0", "log", "all_gather"),
        ("4096 256 float 9.0 8.00 6.00 0e+00 9.0 8.00 6.00 0e+00", "log", "all_gather"),
        ("4096 256 float none -1 9.0 8.00 6.00 0 9.0 8.00 6.00 N/A", "log", "all_to_all"),
        ("4096 256 float none -1 9.0 8.00 6.00 N/A 9.0 8.00 6.00 N/A", "alltoall.txt", "all_to_all"),
        ("4096 512 half sum -1 9.0 8.00 6.00 0 9.0 8.00 6.00 0", "log", "reduce_scatter"),
        ("4096 1024 float sum 9.0 8.00 12.00 5e-07 9.0 8.00 12.00 5e-07", "log", "all_reduce"),
        ("4096 1024 float none 0 9.0 8.00 8.00 0 9.0 8.00 8.00 0", "log", "broadcast"),
        ("4096 1024 float sum -1 9.0 8.00 8.00 0 9.0 8.00 8.00 N/A", "log", "send_recv"),
    ],
)
def test_the_columns_tell_the_collective(row, name, kind):
    (run,) = parse_nccl_log(DEVICES + row, name)
    assert (run.kind, run.ranks, run.failed) == (kind, 4, False)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Segmentation fault", "no table"),
        ("4096 256 float none -1 9.0 8.00 6.00 N/A 9.0 8.00 6.00 N/A", "file's name"),
        (DEVICES + "4096 1024 float sum 0 9.0 8.00 8.00 0 9.0 8.00 8.00 0", "not modelled"),
        ("4096 1024 float none 0 9.0 8.00 8.00 0 9.0 8.00 8.00 0", "number of ranks"),
        ("4096 1024 float sum -1 9.0 8.00 0.00 0 9.0 8.00 0.00 0", "one rank"),
    ],
    ids=lambda value: value[:15],
)
def test_bad_logs(text, message):
    with pytest.raises(InputError, match=f"^log: .*{message}"):
        parse_nccl_log(text, "log")


def test_fuzzed_logs_parse_or_are_refused():
    rng, words, accepted = random.Random(0), LOG.split(" "), 0
    odd = ["0", "0.00", "-1", "1e99", "1e-99", "9" * 5000, "N/A", "nan", "\n", "none", "half", "\u0663", "999999.99"]
    for _ in range(1000):
        text = " ".join(rng.choice(odd) if word and rng.random() < 0.05 else word for word in words)
        try:
            runs = parse_nccl_log(text, "log")
        except InputError:
            continue
        assert all(run.ranks > 1 and min(map(min, run.points)) > 0 for run in runs)
        accepted += 1
    assert 100 < accepted < 1000


@pytest.mark.skipif(not LOGS.exists(), reason="needs the collected nccl-tests output")
@pytest.mark.parametrize(
    ("name", "kind", "ranks", "hosts", "points", "largest_gib", "bus_gb_per_s"),
    [
        ("all_reduce_h100_1node", "all_reduce", 8, 1, 32, 16, 479.90),
        ("reduce_scatter_h100_4gpu_v2.18", "reduce_scatter", 4, 1, 28, 8, 350.89),
        ("all_reduce_p4d_2node_2021_mpirun", "all_reduce", 16, 2, 30, 4, 43.81),
        ("all_reduce_p5_2node_tags_inside_rows", "all_reduce", 16, 2, 32, 16, 487.90),
        ("all_reduce_p5_2node_truncated", "all_reduce", 16, 0, 6, 2, 437.79),
        ("all_gather_a3mega_2node_table_only", "all_gather", 16, 0, 26, 8, 188.73),
        ("alltoall_dgx_a100_2node", "all_to_all", 16, 2, 25, 1, 39.85),
        ("all_reduce_gh200_8node_srun", "all_reduce", 32, 8, 30, 4, 92.12),
    ],
)
def test_real_logs(name, kind, ranks, hosts, points, largest_gib, bus_gb_per_s):
    (run,) = read_nccl_log(LOGS / f"nccl_{name}.txt")
    nbytes, time_s = run.points[-1]
    assert (run.kind, run.ranks, len(run.ranks_per_host), len(run.points)) == (kind, ranks, hosts, points)
    assert (nbytes, run.failed) == (largest_gib * 2**30, "gh200" in name)
    passes = 2 if kind == "all_reduce" else 1
    assert passes * (ranks - 1) / ranks * nbytes / time_s / 1e9 == pytest.approx(bus_gb_per_s, rel=1e-3)
