"""A sweep as lines and tables of text, which the terminal, Markdown and the page all show."""

from rich.console import Group
from rich.text import Text

from planner.printable import printable
from planner.report import sections, wording
from planner.report.cluster_summary import with_name
from planner.report.sweep import Size, Sweep
from planner.report.tables import Table


def _has_several_kinds(sweep: Sweep) -> bool:
    return len({size.name for size in sweep.sizes}) > 1


def title(sweep: Sweep) -> str:
    if _has_several_kinds(sweep):
        hardware = " or ".join(dict.fromkeys(size.name for size in sweep.sizes))
    else:
        hardware = with_name(sweep.sizes[-1].cluster, sweep.sizes[-1].cluster.summary()["device"])
    return f"{sweep.plans[0].graph.name} on {hardware}, predicted"


def size_name(sweep: Sweep, size: Size) -> str:
    nodes = wording.counted(size.cluster.nodes, "node")
    return f"{nodes} of {size.name}" if _has_several_kinds(sweep) else nodes


def cost_heading(sweep: Sweep) -> str:
    return "Cost" if sweep.sizes[0].budget.tokens else f"1B {sections.unit(sweep.plans[0])}"


def answer(sweep: Sweep) -> list[str]:
    """Say what to rent, and how sure that is."""
    deadline = sweep.deadline_days and wording.tidy(wording.days(sweep.deadline_days))
    in_time = [size for size in sweep.sizes if sweep.is_in_time(size)]
    if not in_time:
        fastest = min((size for size in sweep.sizes if size.days), key=lambda size: size.days or 0)
        return [f"None of these finishes in {deadline}. The fastest is {_described(sweep, fastest)}."]
    if not deadline:
        smallest = min(in_time, key=lambda size: size.cluster.devices)
        cheapest = [f"The cheapest is {_described(sweep, sweep.cheapest)}."] if sweep.cheapest else []
        return [*cheapest, f"Of these, the smallest that fits is {size_name(sweep, smallest)}."]

    def best_of(sizes: list[Size]) -> Size:
        return min(sizes, key=lambda size: size.cost or size.cluster.devices)

    best, quality = best_of(in_time), "cheapest" if sweep.cheapest else "smallest"
    lines = [f"The {quality} that finishes in {deadline} is {_described(sweep, best)}."]
    if sweep.deadline_days and _most_days(best) > sweep.deadline_days:
        lines.append(f"At the slow end of its error range it takes {wording.days(_most_days(best))}, and is late.")
        if surer := [size for size in in_time if _most_days(size) <= sweep.deadline_days]:
            lines.append(f"The {quality} that is in time even then is {_described(sweep, best_of(surer))}.")
    return lines


def _most_days(size: Size) -> float:
    assert size.plan and size.days
    return size.days * size.plan.estimate.error_range[1] / size.plan.estimate.step_time_s


def _described(sweep: Sweep, size: Size) -> str:
    figures = [wording.days(size.days)] if size.days else []
    if size.cost:
        cost = size.budget.money(size.cost)
        figures.append(f"a cost of {cost}" if size.days else f"{cost} for {cost_heading(sweep)}")
    return f"{size_name(sweep, size)}: {', at '.join(figures)}"


def _leading_cells(sweep: Sweep, size: Size) -> dict[str, str]:
    return ({"Cluster": size.name} if _has_several_kinds(sweep) else {}) | {"Nodes": f"{size.cluster.nodes:,}"}


def figures_table(sweep: Sweep) -> Table:
    def cells(size: Size) -> dict[str, str]:
        row = _leading_cells(sweep, size) | {"GPUs": f"{size.cluster.devices:,}"}
        if not size.plan:
            return row
        estimate = size.plan.estimate
        row |= {
            "Step": wording.seconds(estimate.step_time_s),
            "Error range": sections.error_range(size.plan, estimate.step_time_s, wording.seconds),
            f"{sections.unit(size.plan).title()}/s": wording.amount(estimate.tokens_per_s),
            "MFU": wording.share(estimate.mfu),
            "Scaling": f"{size.efficiency:.0%}",
        }
        if size.days:
            row["Training"] = wording.days(size.days)
        if size.cost:
            row[cost_heading(sweep)] = size.budget.money(size.cost)
        if sweep.deadline_days:
            row[""] = "" if sweep.is_in_time(size) else "late"
        return row

    rows = [cells(size) for size in sweep.sizes]
    header = list(next(row for row, size in zip(rows, sweep.sizes) if size.plan))
    return Table(header, [[row.get(key, "") for key in header] for row in rows])


def layouts_table(sweep: Sweep) -> Table:
    return Table(
        (*_leading_cells(sweep, sweep.sizes[0]), "Layout"),
        [
            (*_leading_cells(sweep, size).values(), str(size.plan.layout) if size.plan else "no plan")
            for size in sweep.sizes
        ],
    )


def _price(size: Size) -> str:
    """Clouds list the price of a node, so it is shown too. A user who gave that by mistake will then notice."""
    price, money = size.budget.price or 0, size.budget.money
    return f"{money(price)} on {size.name}, which is {money(price * size.cluster.devices_per_node)} a node"


def notes(sweep: Sweep) -> list[str]:
    lines = []
    for size in sweep.sizes:
        name, plan = size_name(sweep, size), size.plan
        if size.error:
            lines.append(f"{name}: {size.error}".replace("\n", " "))
        if plan and not plan.estimate.safe:
            lines.append(f"{name}: {sections.memory_line(plan)}.")
        if plan and plan.search and plan.search.status != "optimal":
            lines.append(f"{name}: stopped early, so a faster plan may exist.")
    if prices := dict.fromkeys(_price(size) for size in sweep.sizes if size.budget.price):
        lines.append(f"One GPU for one hour costs {'; '.join(prices)}.")
    if sweep.sizes[0].budget.tokens:
        lines.append(sections.BUDGET_NOTE)
    # Each plan's last caveat is the basis of its range, which reads best after all the others.
    caveats = [text for plan in sweep.plans for text in plan.estimate.caveats[:-1]]
    return [*lines, " ".join(dict.fromkeys([*caveats, *(plan.estimate.caveats[-1] for plan in sweep.plans)]))]


def sweep_screen(sweep: Sweep) -> Group:
    job = sections.job_line(sweep.plans[0]), sections.defaults_line(sweep.plans[0])
    return Group(
        Text(printable(title(sweep)), "bold"),
        *map(Text, filter(None, job)),
        "",
        *(Text(printable(line), "bold cyan") for line in answer(sweep)),
        "",
        figures_table(sweep),
        "",
        layouts_table(sweep),
        "",
        *(Text(printable(note)) for note in notes(sweep)),
    )
