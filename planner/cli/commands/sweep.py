from typing import Annotated, Any

import typer

from planner.cli import options as shared
from planner.cli.output import answer, working, wrote

_PRICE_HELP = "The price of one GPU for one hour, such as 2.50. Give one for each cluster, in the same order."
_REPORT_HELP = "Write a report, by its ending: .html, with days against money as a picture, .md or .json."


@shared.with_options(shared.JOB | shared.LAYOUT | shared.TIME_LIMIT)
def sweep(
    model: shared.Model,
    clusters: Annotated[
        list[str], typer.Option("--cluster", metavar="CLUSTER", help=f"{shared.CLUSTER_HELP} May be repeated.")
    ],
    options: dict[str, Any],
    prices: Annotated[list[str] | None, typer.Option("--price", metavar="P", help=_PRICE_HELP)] = None,
    nodes: Annotated[
        str | None, typer.Option(metavar="N,N,...", help="The sizes to try, in nodes. By default, each cluster's own.")
    ] = None,
    tokens: shared.Tokens = None,
    deadline: Annotated[
        str | None, typer.Option(metavar="TIME", help="How long the training may take: 12h, 3d, 2w.")
    ] = None,
    reports: Annotated[list[str] | None, typer.Option("--report", metavar="FILE", help=_REPORT_HELP)] = None,
    as_json: shared.Json = False,
) -> None:
    """Find what to rent: plan one job on several clusters and sizes.

    Every size trains the same global batch, and has the time limit to itself.

    \b
    Examples:
      plan-model sweep llama-3-70b --cluster 8xH100 --nodes 4,8,16 --tokens 1T --price 2.50
      plan-model sweep llama-3-8b --cluster p5.48xlarge --price 6.90 --cluster p4d.24xlarge --price 2.70 \\
        --nodes 1,2,4 --tokens 30B --deadline 3d --report sweep.html
    """
    import planner
    from planner.cli.reporting import check_files
    from planner.report.formats import SWEEP_FORMATS
    from planner.report.sweep_summary import sweep_screen

    for cluster in clusters:
        check_files(reports or (), model, cluster, options.get("job"), formats=SWEEP_FORMATS)
    counts = [] if nodes is None else nodes.replace(",", " ").split() or [nodes]
    with working("Reading the model") as progress:
        result = planner.sweep(
            model, clusters, nodes=counts, prices=prices, tokens=tokens, deadline=deadline, progress=progress, **options
        )
    answer(as_json, result.to_dict(), sweep_screen(result))
    for path in reports or ():
        planner.write_report(result, path)
        wrote(path)
