"""The cloud instance types that are known by name, from the table in instances.csv."""

from functools import cache

from cluster_specs.inputs.errors import InputError, quoted
from cluster_specs.presets import packaged_rows
from cluster_specs.schema import NodeGroupSpec


@cache
def instances() -> dict[str, NodeGroupSpec]:
    """Return, for each type, what a cluster file would say of one such node."""
    return {row["name"]: _spec(row) for row in packaged_rows("instances.csv")}


def _spec(row: dict[str, str]) -> NodeGroupSpec:
    host = {"memory": f"{row['host_gib']} GiB"}
    if row["host_GBps"]:
        host |= {"bandwidth": f"{row['host_GBps']} GB/s", "devices_per_link": row["devices_per_host_link"]}
    network = {"bandwidth": f"{row['nic_gbps']} Gb/s", "nics_per_node": row["nics"]}
    return NodeGroupSpec.model_validate(
        {"devices_per_node": row["devices"], "device": row["device"], "inter_node": network, "host": host}
    )


def instance_name(name: str) -> str:
    """Spell the name as the table does. Types with similar names differ in their devices, so none is suggested."""
    spelt = name.strip().lower().removeprefix("ml.")
    if spelt not in instances():
        raise InputError(
            f"instance: {quoted(name)} is not a known type. Those are {', '.join(instances())}. "
            "Give any other as nodes x devices a node x preset, like 1x4xA10G, or in a cluster file."
        )
    return spelt
