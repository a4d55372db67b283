"""Files of version 2 must open in every later release. Never edit them: a new version gets a new folder."""

from pathlib import Path

import pytest

from cluster_specs import load_cluster
from cluster_specs.hardware import Host
from cluster_specs.inputs.yaml_files import read_yaml
from planner import Plan, estimate, validate
from planner.plans.requests import read_request
from planner.program.request import VERSION
from planner.program.switches import SWITCHES

FOLDER = Path(__file__).with_name("version_2")


def test_a_cluster():
    cluster = load_cluster(FOLDER / "cluster.yaml")
    cloud, own = cluster.node_groups
    assert (cluster.devices, cloud.device.name, cloud.nodes_per_domain) == (136, "GB200", 8)
    assert own.host == Host(384 * 2**30, 16e9, 2)
    assert (own.device.architecture, own.device.peak_flops("fp4")) == ("turing", 260e12)
    assert load_cluster(cluster.to_dict()) == cluster


def test_a_job_and_its_plan():
    saved = Plan.load(FOLDER / "plan.json")
    for job in (saved.job, estimate(saved.graph, saved.cluster, job=FOLDER / "job.yaml").job):
        assert (job.engine, job.headroom, job.tolerance) == ("deepspeed", 0.12, 0.05)
        assert [job.value(key) for key in ("flash_attention", "fused_kernels", "loss_kernel")] == [
            True,
            True,
            "chunked",
        ]
    assert saved.search.status == "optimal"
    assert validate(saved).passed


@pytest.mark.parametrize("kind", ["pretraining", "finetuning", "vision"])
def test_a_plan_has_every_key_of_its_job(kind):
    saved, keys = Plan.load(FOLDER / f"{kind}_plan.json"), read_yaml(FOLDER / f"{kind}_job.yaml")
    request = read_request(FOLDER / f"{kind}_job.yaml", {})
    opened = saved.job.to_dict() | saved.layout.to_dict()
    for key in keys.keys() - {"version", "layer_split"}:
        assert opened[key] == getattr(request, key), key
    assert validate(saved).passed


def test_a_new_key_needs_a_new_version():
    frozen = [path for version in range(1, VERSION + 1) for path in FOLDER.with_name(f"version_{version}").iterdir()]
    keys = {key for path in frozen if path.name.endswith("job.yaml") for key in read_yaml(path)}
    assert keys == {"version", *SWITCHES}
