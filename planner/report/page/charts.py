"""The geometry of the page's charts. Their size does not grow with the cluster: they show a sample of it."""

from collections import defaultdict
from collections.abc import Callable
from itertools import count, cycle, takewhile
from math import ceil, floor, log10
from typing import NamedTuple

from planner.plans.plan import Plan
from planner.report import wording
from planner.report.figures import Report, Stage
from planner.report.placement import ACROSS_NODES, ROLES, device_groups, node_of
from planner.report.sweep import Sweep
from planner.report.timeline import CLOSING, PHASES, timeline

WIDTH = 1000
MAX_OPS = 400
_MAX_STAGES = 16
_MAX_NODES = 8
_MAX_DEVICES_A_NODE = 128
_SPANS_A_STAGE = 96
_LEFT, _RIGHT = 64, WIDTH - 24
_COLOURS = ("compute", "tensor", "data", "pipeline", "optimizer", "expert", "context", "bubble")  # classes
_LETTER_WIDTH, _LINE_HEIGHT = 6.8, 14


class Tick(NamedTuple):
    at: float
    label: str


def shown_stages(report: Report) -> list[Stage]:
    """Choose stages that are evenly spread, and always the fullest one."""
    last = len(report.stages) - 1
    spread = {round(i * last / (_MAX_STAGES - 1)) for i in range(_MAX_STAGES)}
    return [report.stages[index] for index in sorted({*spread, report.fullest_stage.stage})]


def _round_values(low: float, high: float) -> list[float]:
    power = 10.0 ** floor(log10((high - low) / 6))
    step = next(power * factor for factor in (1, 2, 5, 10) if (high - low) / (power * factor) <= 7)
    return list(takewhile(lambda value: value <= high, (step * i for i in count(ceil(low / step)))))


def _scale(low: float, high: float, start: float, end: float) -> Callable[[float], float]:
    return lambda value: round(start + (end - start) * (value - low) / (high - low), 1)


class Schedule(NamedTuple):
    """`paths` has an outline for each phase, and a second for the odd laps of an interleaved schedule."""

    paths: dict[tuple[str, bool], str]
    rows: list[Tick]
    row_height: int
    ticks: list[Tick]
    micro_batches: int
    phases: dict[str, str]


def schedule(report: Report) -> Schedule:
    step, stages = timeline(report.plan, _SPANS_A_STAGE), shown_stages(report)
    height = 30 if len(stages) <= 4 else 22 if len(stages) <= 8 else 17
    tops = {stage.stage: row * height for row, stage in enumerate(stages)}
    x = _scale(0, step.end_s, _LEFT, _RIGHT)
    paths = defaultdict[tuple[str, bool], str](str)
    for span in step.spans:
        if span.stage in tops:
            width = x(span.end_s) - x(span.start_s)
            width = max(0.4, width - min(1.0, width / 5))
            odd_lap = (span.chunk or 0) // len(report.stages) % 2 == 1
            outline = f"M{x(span.start_s)} {tops[span.stage]}h{width:.1f}v{height - 3}h-{width:.1f}z"
            paths[span.phase.split()[0], odd_lap] += outline
    return Schedule(
        dict(paths),
        [Tick(top, f"stage {stage}") for stage, top in tops.items()],
        height,
        [Tick(x(time_s), wording.tidy(wording.seconds(time_s))) for time_s in _round_values(0, step.end_s)],
        step.micro_batches,
        {phase.split()[0]: phase for phase in (*PHASES, CLOSING) if (phase.split()[0], False) in paths},
    )


class MeshRow(NamedTuple):
    """For each node that is shown, which of its devices are in rank 0's group."""

    role: str
    label: str
    note: str
    nodes: list[list[bool]]


def mesh(plan: Plan) -> tuple[list[int], list[MeshRow]]:
    """Choose the nodes to show, which are the first and last of each group, and give a row for each role."""
    groups, cluster = device_groups(plan), plan.cluster
    touched = [list(dict(node_of(cluster, rank) for rank in group.ranks).items()) for group in groups]
    wanted = [nodes[at] for at in (0, 1, -1, *range(2, _MAX_NODES)) for nodes in touched if at < len(nodes)]
    shown = sorted(list(dict(wanted).items())[:_MAX_NODES], key=lambda node: node[0])
    rows = [
        MeshRow(
            ROLES[group.role].lower(),
            f"{group.role.upper()}{len(group.ranks)}",
            f"across {len(nodes):,} nodes" if group.reach == ACROSS_NODES and len(nodes) > 1 else group.reach,
            [[rank in members for rank in ranks[:_MAX_DEVICES_A_NODE]] for _, ranks in shown],
        )
        for group, nodes in zip(groups, touched)
        for members in [set(group.ranks)]
    ]
    return [number for number, _ in shown], rows


class Point(NamedTuple):
    x: float
    y: float
    kind: str
    description: str
    label: str = ""
    label_x: float = 0
    label_y: float = 0


class Scatter(NamedTuple):
    points: list[Point]
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    limit_x: float | None
    height: int
    off_chart: int = 0
    lines: tuple[tuple[str, str], ...] = ()  # each with its classes and its outline


def scatter(report: Report) -> Scatter:
    """Plot step time against memory. Far-off plans are left out, since they would squeeze the rest together."""
    plan, bottom = report.plan, 300
    limit_gib = plan.estimate.memory_limit_gib
    entries = [
        ("chosen", "this plan", plan),
        *(("changed", each.change, each.plan) for each in report.alternatives),
        *(("runner", "", other) for other in plan.runners_up),
    ]
    near = [
        (kind, label, other, other.estimate.peak_memory_gib, other.estimate.step_time_s)
        for kind, label, other in entries
        if other.estimate.step_time_s <= 2 * plan.estimate.step_time_s
        and other.estimate.peak_memory_gib <= 2 * max(limit_gib, plan.estimate.peak_memory_gib)
    ]
    sizes, times = [limit_gib, *(entry[3] for entry in near)], [entry[4] for entry in near]
    (x_low, x_high), (y_low, y_high) = _padded(sizes), _padded(times)
    x, y = _scale(x_low, x_high, _LEFT, _RIGHT), _scale(y_low, y_high, bottom, 8)
    points = [
        Point(x(size), y(time_s), kind, f"{other.layout}: {wording.seconds(time_s)}, {wording.gib(size)}", label)
        for kind, label, other, size, time_s in near
    ]
    return Scatter(
        _labelled(points, bottom),
        [Tick(x(size), f"{size:,g} GiB") for size in _round_values(x_low, x_high)],
        [Tick(y(time_s), wording.tidy(wording.seconds(time_s))) for time_s in _round_values(y_low, y_high)],
        x(limit_gib),
        bottom,
        len(entries) - len(near),
    )


def cluster_colours(sweep: Sweep) -> dict[str, str]:
    """Map the class of each colour to the clusters that are drawn in it."""
    names = list(dict.fromkeys(size.name for size in sweep.sizes))
    return {colour: ", ".join(names[at :: len(_COLOURS)]) for at, colour in enumerate(_COLOURS[: len(names)])}


def days_against_money(sweep: Sweep) -> Scatter | None:
    """Draw a line for each cluster, through its sizes. Without days and prices there is nothing to draw."""
    drawn = [(size, size.plan, size.days, size.cost) for size in sweep.sizes if size.plan and size.days and size.cost]
    if not drawn:
        return None
    bottom, money = 340, sweep.sizes[0].budget.money
    ends = [(days * share, cost * share) for _, plan, days, cost in drawn for share in _error_shares(plan)]
    most_days = 1.1 * max(sweep.deadline_days or 0, *(days for days, _ in ends))
    least_cost, most_cost = _padded([cost for _, cost in ends])
    x, y = _scale(0, most_days, _LEFT, _RIGHT), _scale(least_cost, most_cost, bottom, 8)
    colours = dict(zip(dict.fromkeys(size.name for size in sweep.sizes), cycle(_COLOURS)))
    points, lines, through = [], [], defaultdict[str, list[str]](list)
    for size, plan, days, cost in drawn:
        colour, nodes = colours[size.name], wording.counted(size.cluster.nodes, "node")
        kind, label = (f"{colour} chosen", f"{nodes}, the cheapest") if size is sweep.cheapest else (colour, nodes)
        description = f"{nodes} of {size.name}: {wording.days(days)}, {money(cost)}"
        points.append(Point(x(days), y(cost), kind, description, label))
        through[size.name].append(f"{x(days)} {y(cost)}")
        shares = _error_shares(plan)
        lines.append((f"{colour} range", "M" + "L".join(f"{x(days * share)} {y(cost * share)}" for share in shares)))
    lines += [(colours[name], "M" + "L".join(corners)) for name, corners in through.items()]
    per_day, unit = (1, "days") if most_days >= 2 else (24, "hours")
    return Scatter(
        _labelled(points, bottom, above=True),
        [Tick(x(time / per_day), f"{time:,g} {unit}") for time in _round_values(0, most_days * per_day)],
        [Tick(y(cost), wording.tidy(money(cost))) for cost in _round_values(least_cost, most_cost)],
        x(sweep.deadline_days) if sweep.deadline_days else None,
        bottom,
        lines=tuple(lines),
    )


def _error_shares(plan: Plan) -> list[float]:
    return [time_s / plan.estimate.step_time_s for time_s in plan.estimate.error_range]


def _padded(values: list[float]) -> tuple[float, float]:
    margin = 0.1 * max(max(values) - min(values), max(values) / 4)
    return max(0, min(values) - margin), max(values) + margin


def _labelled(points: list[Point], bottom: int, above: bool = False) -> list[Point]:
    """Put each label in the first free place beside its point, starting with the chosen point.

    A label that finds no place is left to the tooltip.
    """
    taken = [(point.x - 8, point.y - 6, point.x + 8, point.y + 6) for point in points]
    placed = [point._replace(label="") for point in points]
    for at, point in sorted(enumerate(points), key=lambda pair: "chosen" not in pair[1].kind):
        width = _LETTER_WIDTH * len(point.label)
        beside = [(dx, dy) for dy in (-7, -18, 4) for dx in (10, -10 - width)]
        centre = max(-width / 2, _LEFT + 4 - point.x)  # a label is moved clear of the axis
        centred = [(centre, -23), (centre, 9)]
        for dx, dy in (*centred, *beside) if above else (*beside[:2], *centred, *beside[2:]):
            left, top, right, low = box = point.x + dx, point.y + dy, point.x + dx + width, point.y + dy + _LINE_HEIGHT
            free = all(right < a or c < left or low < b or d < top for a, b, c, d in taken)
            if free and left > _LEFT and right < WIDTH and top > 0 and low < bottom:
                taken.append(box)
                placed[at] = point._replace(label_x=round(left, 1), label_y=round(low - 3, 1))
                break
    return placed
