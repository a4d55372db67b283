"""Clusters from the descriptions that other tools write."""

from cluster_specs.hardware import Cluster
from cluster_specs.importers import nvidia_smi, paddle
from cluster_specs.inputs.errors import InputError
from cluster_specs.inputs.files import PathLike, read_text
from cluster_specs.loading import cluster_from_data
from cluster_specs.presets import find_preset


def import_cluster(path: PathLike, device: str | None = None, nodes: int | None = None) -> Cluster:
    """Read a cluster from the output of `nvidia-smi topo -m`, or from Paddle's cluster JSON.

    `device` names a preset, and `nodes` resizes the result. What has to be assumed draws an InputWarning.
    """
    text = read_text(path)
    preset = None if device is None else find_preset(device)
    if text.lstrip().startswith("{"):
        data = paddle.cluster_data(path, preset)
    else:
        try:
            data = nvidia_smi.cluster_data(text, preset)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
    cluster = cluster_from_data(data, str(path))
    return cluster if nodes is None else cluster.with_nodes(nodes)
