"""A report's figures as lines and tables of text. The terminal, Markdown and the page all show these."""

from collections.abc import Callable, Sequence

from planner.plans.files import SearchRecord
from planner.plans.plan import Plan
from planner.pricing.op_table import OpRow
from planner.report import wording
from planner.report.cluster_summary import cluster_line, hardware_facts, with_name
from planner.report.figures import Report
from planner.report.particulars import particulars
from planner.report.placement import ROLES, device_groups
from planner.report.tables import Table
from planner.report.validation_summary import validation_line
from planner.report.why import main_difference

_LOOSEST_GAP_QUOTED = 0.5  # a larger one rests on the arithmetic alone, and says nothing of what can be had

PASSES_NOTE = (
    "The plan priced with the pass and without it. For a pass that is off, this is what it would save, "
    "if the trainer had it. A negative saving is a cost."
)
BUDGET_NOTE = "Days and cost leave out start-up, evaluation, checkpoints and failures."


def title(plan: Plan) -> str:
    return f"{plan.graph.name} on {with_name(plan.cluster, cluster_line(plan.cluster))}"


def job_line(plan: Plan) -> str:
    job = plan.job
    return (
        f"{wording.amount(plan.graph.parameter_count())} parameters; {wording.batch(job.global_batch, job.seq_len)} "
        f"a step; {', '.join(job.labels())}, engine {job.engine}"
    )


def defaults_line(plan: Plan) -> str:
    names = ", ".join(key.replace("_", "-") for key in plan.job.defaulted)
    return names and f"Left at their defaults: {names}"


def unit(plan: Plan) -> str:
    return "tokens" if plan.job.seq_len else "samples"


def speed_line(plan: Plan) -> str:
    estimate = plan.estimate
    return (
        f"{wording.seconds(estimate.step_time_s)} a step, {wording.amount(estimate.tokens_per_s)} {unit(plan)}/s, "
        f"{wording.share(estimate.mfu)} MFU"
    )


def safety(plan: Plan) -> str:
    if plan.estimate.safe:
        return "safe"
    return "tight" if plan.estimate.fits else "too large"


def margin(plan: Plan) -> str:
    """Say what is left, or missing. Near the limit it is a size, since the rounded totals may look alike."""
    estimate = plan.estimate
    spare_gib = estimate.memory_limit_gib - estimate.peak_memory_gib
    if estimate.headroom >= max(0.01, plan.job.headroom):
        return f", with {estimate.headroom:.0%} to spare"
    return f", with only {wording.gib(spare_gib)} to spare" if spare_gib >= 0 else f", {wording.gib(-spare_gib)} over"


def memory_line(plan: Plan) -> str:
    estimate = plan.estimate
    sizes = f"{wording.gib(estimate.peak_memory_gib)} of {wording.gib(estimate.memory_limit_gib)}{margin(plan)}"
    if estimate.host_memory_gib:
        host = f"{wording.gib(estimate.host_memory_gib)} of {wording.gib(estimate.host_memory_limit_gib)}"
        sizes += f", and {host} on the host"
    if estimate.safe:
        return f"safe: fits in {sizes}"
    if estimate.fits:
        return f"TIGHT: fits in {sizes}, so it may run out of memory"
    return f"too large, so it DOES NOT FIT: needs {sizes}"


def fastest_line(report: Report) -> str:
    if not (fastest := report.fastest):
        return ""
    gain = wording.share(1 - fastest.estimate.step_time_s / report.plan.estimate.step_time_s)
    return (
        f"This is the simplest plan within {report.plan.job.tolerance * 100:g}% of the fastest, which would save "
        f"{gain} of the step: {fastest.layout}. Use --tolerance 0 for that one."
    )


def training_line(report: Report) -> str:
    run, money, words = report.training, report.budget.money, []
    if run and run.tokens and run.days and run.device_hours:
        words.append(
            f"{wording.tidy(wording.amount(run.tokens))} {unit(report.plan)} take {wording.days(run.days)} "
            f"and {wording.amount(run.device_hours)} GPU-hours"
        )
    if run and run.price and run.cost_per_billion_tokens:
        cost = money(run.cost) if run.cost else f"{money(run.cost_per_billion_tokens)} for 1B {unit(report.plan)}"
        words.append(f"{'at a cost of' if words else 'Costs'} {cost} ({money(run.price)} a GPU-hour)")
    return ", ".join(words)


def error_range(plan: Plan, value: float, show: Callable[[float], str]) -> str:
    """Give the error range of a figure that is proportional to the step time."""
    low, high = (show(value * time_s / plan.estimate.step_time_s) for time_s in plan.estimate.error_range)
    figure, _, unit = low.partition(" ")
    return f"{figure if high.endswith(f' {unit}') else low} to {high}"


def evidence(report: Report) -> dict[str, str]:
    """Say how far the prediction can be trusted, what the search proved, and what the validation ran."""
    plan, run = report.plan, report.training
    ranges = [f"{error_range(plan, plan.estimate.step_time_s, wording.seconds)} a step"]
    ranges += [error_range(plan, run.days, wording.days)] if run and run.days else []
    ranges += [f"a cost of {error_range(plan, run.cost, report.budget.money)}"] if run and run.cost else []
    lines = {"Error range": " ".join([f"{', '.join(ranges)}.", *plan.estimate.caveats])}
    if search := plan.search:
        lines["Search"] = f"{_proof(search, report)}. Objective: {search.objective}. Space: {search.space}."
    return lines | ({"Validation": validation_line(report.validation)} if report.validation else {})


def _proof(search: SearchRecord, report: Report) -> str:
    took = f", in {wording.seconds(search.seconds)}" if search.seconds else ""
    if search.status == "optimal":
        # A tolerance, the headroom or a held option may each pass over a faster plan.
        others = [*report.plan.runners_up, *(each.plan for each in report.alternatives)]
        own_s = report.plan.estimate.step_time_s * (1 - 1e-9)
        passed_over = any(other.estimate.fits and other.estimate.step_time_s < own_s for other in others)
        return f"{'complete' if passed_over else 'optimal'}{took}"
    if search.was_stopped and search.gap > _LOOSEST_GAP_QUOTED:
        return f"stopped early{took}. A much faster plan may exist"
    ended = "stopped early" if search.was_stopped else "not proved, since the solver reached its limit"
    if wording.share(search.gap) == wording.share(0):
        return f"{ended}{took}. Nothing that was left open looked faster"
    return f"{ended}{took}. What was left open could save up to {wording.share(search.gap)} of the step"


def gain_line(report: Report) -> str:
    if not (standard := report.best_standard):
        return ""
    if not standard.estimate.fits:
        return f"The best standard layout, {standard.layout}, does not fit."
    # A saved plan is priced anew, so it may since have lost its lead.
    gain = standard.estimate.step_time_s / report.plan.estimate.step_time_s - 1
    lead = f"{wording.share(abs(gain))} {'faster' if gain >= 0 else 'slower'}"
    return f"This plan is {lead} than the best standard layout, {standard.layout}."


def differences(plan: Plan, other: Plan, names: tuple[str, str]) -> Table:
    ours, theirs = particulars(plan), particulars(other)
    pairs = {label: (ours.get(label, ""), theirs.get(label, "")) for label in ours | theirs}
    return Table(("", *names), [(label, a or "-", b or "-") for label, (a, b) in pairs.items() if a != b])


def standard_table(report: Report) -> Table:
    if not report.best_standard:
        return Table((), [])
    return differences(report.plan, report.best_standard, ("This plan", "Standard"))


def causes(plan: Plan) -> dict[str, float]:
    """List the causes that take any time."""
    estimate = plan.estimate
    return {cause: s for cause, s in estimate.time_by_cause_s.items() if s > 1e-9 * estimate.step_time_s}


def time_table(plan: Plan) -> Table:
    return Table(
        ("Cause", "Time", "Share"),
        [
            (wording.CAUSES[cause], wording.seconds(time_s), wording.share(time_s / plan.estimate.step_time_s))
            for cause, time_s in causes(plan).items()
        ],
    )


def stage_table(report: Report) -> Table:
    kinds = [wording.capitalized(wording.KINDS[kind]) for kind in report.stages[0].memory_by_kind_gib]
    return Table(
        ("Stage", "Layers", "Recomputed", *kinds, "Peak", "Limit"),
        [
            (
                *map(str, (stage.stage, stage.layers, stage.recomputed_layers)),
                *map(wording.gib, (*stage.memory_by_kind_gib.values(), stage.peak_memory_gib, stage.memory_limit_gib)),
            )
            for stage in report.stages
        ],
    )


def _against(plan: Plan, title: str, others: Sequence[tuple[str, Plan]]) -> Table:
    rows = []
    for name, other in others:
        estimate, (cause, added_s) = other.estimate, main_difference(plan, other)
        change = wording.change(estimate.step_time_s, plan.estimate.step_time_s)
        main = f"{wording.signed(added_s, wording.seconds)} {wording.CAUSES[cause]}" if change != "same" else ""
        if not estimate.safe:
            main = "tight" if estimate.fits else "does not fit"
        figures = wording.seconds(estimate.step_time_s), change, wording.gib(estimate.peak_memory_gib)
        rows.append((name, *figures, main))
    return Table((title, "Step", "Change", "Memory", "Mainly"), rows)


def runners_up_table(plan: Plan) -> Table:
    named = [(str(other.layout), other) for other in plan.runners_up]
    return _against(plan, "Runners-up", named)


def alternatives_table(report: Report) -> Table:
    return _against(report.plan, "One change", [(each.change, each.plan) for each in report.alternatives])


def passes_table(report: Report) -> Table:
    step_s = report.plan.estimate.step_time_s
    return Table(
        ("Pass", "In this plan", "Saves time", "Of the step", "Saves memory"),
        [
            (
                each.name,
                "on" if each.enabled else "off",
                *((wording.seconds(each.saved_s), wording.share(each.saved_s / step_s)) if noticeable else ("", "")),
                wording.gib(each.saved_gib) if abs(each.saved_gib) > 1e-9 else "",
            )
            for each in report.passes
            for noticeable in [abs(each.saved_s) > 1e-9 * step_s]
        ],
    )


def groups_table(plan: Plan) -> Table:
    return Table(
        ("Group", "Devices", "Placed"),
        [(ROLES[group.role], f"{len(group.ranks):,}", group.reach) for group in device_groups(plan)],
    )


def main_block(plan: Plan) -> tuple[str, list[OpRow]]:
    """Give the name and the ops of the block that takes the most time."""
    graph = plan.graph
    blocks: dict[str, dict[str, OpRow]] = {}
    for row in sorted(plan.ops(), key=lambda row: -row.layers):
        blocks.setdefault(graph.home[graph.tensors[row.name]].name, {}).setdefault(row.name, row)
    name = max(blocks, key=lambda name: sum(r.layers * (r.forward_s + r.backward_s) for r in blocks[name].values()))
    return name, list(blocks[name].values())


def ops_heading(block: str) -> str:
    """The layers of a bare `Sequential` have no name but their number."""
    return f"Ops of {wording.pattern(block) if block != '{i}' else 'each layer'}"


def ops_table(block: str, rows: Sequence[OpRow]) -> Table:
    return Table(
        ("Result", "Op", "Reads", "Writes", "Local shape", "Forward", "Backward", "Collectives", "Traffic"),
        [
            (
                wording.pattern(row.name.removeprefix(f"{block}.")),
                row.op,
                _unbroken(row.input_layouts),
                _unbroken(row.output_layouts),
                " ".join(map(wording.shape, row.output_shapes)),
                *(wording.seconds(time_s) if time_s else "" for time_s in (row.forward_s, row.backward_s)),
                _unbroken(row.collectives),
                wording.seconds(row.communication_s) if row.collectives else "",
            )
            for row in rows
        ],
    )


def _unbroken(items: Sequence[str]) -> str:
    """Join a list so that it wraps only between its items."""
    return ", ".join(item.replace(" ", "\N{NO-BREAK SPACE}") for item in items)


def assumptions(report: Report) -> list[str]:
    plan = report.plan
    lines = [
        "Times and memory are not measured: they are predicted by simulating the plan's program.",
        *(
            "{Hardware}, each with {Memory}. In a node: {In a node}. Between nodes: {Between nodes}.".format_map(facts)
            for facts in map(hardware_facts, plan.cluster.node_groups)
        ),
        f"What overlaps, what is fused and the memory overhead are those of the engine {plan.job.engine}.",
        "MFU counts three times the forward matrix products, with nothing for masked attention or recompute.",
    ]
    if report.training:
        lines.append(BUDGET_NOTE)
    return lines
