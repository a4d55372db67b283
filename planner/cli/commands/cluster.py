from typing import Annotated

import typer

from planner.cli.options import CLUSTER_HELP, Json, Output
from planner.cli.output import answer, wrote

cluster = typer.Typer(help="Show a cluster, list the presets, or import a topology.", no_args_is_help=True)


@cluster.command()
def show(cluster: Annotated[str, typer.Argument(metavar="CLUSTER", help=CLUSTER_HELP)], as_json: Json = False) -> None:
    """Show a cluster with its preset filled in.

    \b
    Example:
      plan-model cluster show 4x8xH100
    """
    from cluster_specs import load_cluster
    from planner.report.cluster_summary import cluster_screen

    hardware = load_cluster(cluster)
    answer(as_json, hardware.summary(), cluster_screen(hardware))


@cluster.command("list")
def list_presets(as_json: Json = False) -> None:
    """List the devices and cloud instance types that are known by name."""
    from planner.report.cluster_summary import catalogue_screen, instance_figures, preset_figures

    presets, instances = preset_figures(), instance_figures()
    answer(as_json, {"presets": presets, "instances": instances}, catalogue_screen(presets, instances))


@cluster.command("import")
def import_topology(
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="Output of nvidia-smi topo -m, or Paddle's cluster JSON.")
    ],
    output: Output,
    device: Annotated[str | None, typer.Option(metavar="NAME", help="The devices' preset.")] = None,
    nodes: Annotated[int | None, typer.Option(min=1, metavar="N", help="How many such nodes there are.")] = None,
    as_json: Json = False,
) -> None:
    """Write a cluster file from another tool's description.

    \b
    Example:
      nvidia-smi topo -m > topo.txt
      plan-model cluster import topo.txt --device H100 --nodes 4 -o cluster.yaml
    """
    from cluster_specs.importers import import_cluster
    from cluster_specs.inputs.files import write_atomic
    from planner.cli.reporting import check_files
    from planner.report.cluster_summary import cluster_screen

    check_files((), file, output)
    hardware = import_cluster(file, device, nodes)
    write_atomic(output, hardware.to_yaml())
    wrote(output)
    answer(as_json, hardware.summary(), cluster_screen(hardware))
