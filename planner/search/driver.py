"""The search, from top to bottom: the standard layouts, the solvers on the best meshes, and then the simplest plan."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from math import inf
from time import monotonic

from cluster_specs.inputs.errors import InputError
from planner.plans.alternatives import alternatives
from planner.plans.checks import why_unsupported
from planner.plans.files import SearchRecord
from planner.plans.plan import Plan
from planner.pricing.estimates import least_step_time_s
from planner.program.job import Job
from planner.search.cp_sat import Budget
from planner.search.errors import OutOfTimeError
from planner.search.findings import Findings, time_s
from planner.search.job_switches import (
    ever_leaner_plans,
    may_gain,
    one_switch_at_a_time,
    starting_spaces,
    under,
    with_other_switches,
    without_idle_switches,
)
from planner.search.pool import Pool
from planner.search.ranking import rank
from planner.search.refinement import other_orders, refine
from planner.search.shortfall import leanest_plan
from planner.search.simplicity import Complexity, has_trainer, unpriced_complexity
from planner.search.space import Space
from planner.search.table.candidates import SPLIT, Candidates, with_columns, with_splits_of
from planner.search.table.cost_table import CostTable
from planner.search.widening import plainest_first

DEFAULT_TOP = 5
OBJECTIVE = "additive step time"

_SOLVES, _SOLVES_A_MESH, _SOLVES_UNTIL_A_FIT, _SOLVES_FOR_SIMPLICITY = 8, 2, 30, 2
_EARLY_TRIES, _EARLY_GAIN = 4, 0.03  # of a group's best meshes, for a time with which to prune the next groups
_TRIES_A_RUNNER_UP, _TRIES_FOR_SIMPLICITY = 3, 60
_FRUITLESS_SOLVES = 3  # in a row, after which the estimates that promised a gain are no longer trusted
_OP_LAYOUT_GAIN = 0.1  # the most that layouts chosen op by op are expected to gain on a mesh
_SPLITS_A_SWITCH = 2
_HOST_OVERFLOWS = 100  # after which a job is given up, since the bounds know nothing of the host's memory
_WAIT_FOR_A_PLAN_S = 0.5
_NEGLIGIBLE = 0.001  # as a share of the step


class Search:
    """One search. `pool` has its candidates, and `findings` the plans that came of them."""

    def __init__(self, space: Space, progress: Callable[[str], None] | None = None, started_s: float = 0.0) -> None:
        self.space, self.progress, self.started_s = space, progress, started_s or monotonic()
        self.top, self.pool, self.findings = space.given.top or DEFAULT_TOP, Pool(), Findings(space)
        self.budget = Budget(deadline_s=self.started_s + (space.given.time_limit or inf))
        self.solved: list[int] = []
        self.all_ranked = self.stopped = False
        self.against_pins: set[tuple[int, ...]] = set()  # splits whose standard layouts disobey a pin
        self.unproved_s = inf

    def run(self, known: Plan | None = None) -> Plan | None:
        """Return the answer, if a safe plan is found in time. `known` is one that has been found before."""
        try:
            if not (known and self.findings.consider(known)) and self.space.given.time_limit:
                self._find_any_plan(self.space)
            self.fastest_standard_plan()
            self._solve_promising_meshes()
            if self.findings.plans:
                self._improve_fastest()
                self._find_simplest()
                self._find_runners_up()
        except (KeyboardInterrupt, OutOfTimeError) as stop:
            if isinstance(stop, KeyboardInterrupt) and not self.findings.plans:
                raise
            self.stopped = True
        if not self.findings.plans:
            return None
        found = (self.findings.answer(), *self.findings.runners_up(self.top - 1))
        answer, *others = (without_idle_switches(self.space, plan) for plan in found)
        return answer.as_found(self._record(), tuple(others))

    def find_leanest(self) -> Plan | None:
        """After a run that found nothing, find the standard plan that needs the least memory, if there is time."""
        seen = self.findings.leanest
        try:
            self._tick()
            space = self.space.with_job(seen.job) if seen else self.space
            return leanest_plan(space, self.findings.note_refusal, self._tick)
        except OutOfTimeError:
            self.stopped = True
            return seen

    def any_layout_fits(self) -> bool:
        """Raise `OutOfTimeError` if the time limit comes before the answer."""
        if monotonic() > self.budget.deadline_s:
            raise OutOfTimeError
        space = self._find_any_plan(self.space)
        return bool(self.findings.plans) or any(
            any(map(self._simulate, self.pool.by_bound())) for _ in self._rank_group_by_group(space, space.meshes())
        )

    def fastest_standard_plan(self) -> Plan | None:
        self._search_standard_layouts()
        if self.findings.plans:
            self._search_other_switches()
        return next(iter(self.findings.plans), None)

    def _tick(self) -> None:
        """Show the progress, and stop the search if its time is up. For a first safe plan it waits a little longer."""
        findings = self.findings
        if self.progress:
            best = f", best {findings.fastest_s:.3g} s a step" if findings.plans else ""
            self.progress(f"{findings.priced} layouts priced, {len(self.solved)} solved{best}")
        overtime_s = monotonic() - self.budget.deadline_s
        if overtime_s > (0 if findings.plans else _WAIT_FOR_A_PLAN_S) and (findings.priced or self.pool.spaces):
            raise OutOfTimeError

    def _find_any_plan(self, space: Space) -> Space:
        """Try usual layouts until one is safe. Return the space with the switches of that, or else of the leanest."""
        safe = next(filter(self.findings.consider, ever_leaner_plans(space, self._tick)), self.findings.leanest)
        return space.with_job(safe.job) if safe else space

    def _search_standard_layouts(self) -> None:
        """Search all meshes with the fastest switches, and again with leaner ones if nothing is safe with those."""
        first, *others = starts = starting_spaces(self.space, self._tick)
        self._search(first, first.meshes() if others else self.space.meshes())
        for other in others:
            self._search(other, self.space.meshes(), self.findings.tolerated_s)
        if not any(plan.job == start.job for plan in self.findings.plans for start in starts):
            self._search(self._find_any_plan(starts[-1]), self.space.meshes())
        self.all_ranked = True

    def _search_other_switches(self) -> None:
        """A switch that is faster or leaner on the best layout may let another win, so the best splits are searched."""
        findings, pool = self.findings, self.pool
        best = pool.ranked.rows[pool.leaders(SPLIT)[:_SPLITS_A_SWITCH]]
        rows = with_splits_of(self.space.meshes(), best)

        def incumbent() -> Plan:
            jobs = [pool.space(position).job for position in pool.leaders(["job"])]
            plans = (under(findings.plans[0], job) for job in jobs)
            return next((plan for plan in plans if not why_unsupported(plan)), findings.plans[0])

        for other in one_switch_at_a_time(self.space, incumbent, self._tick):
            known = incumbent(), under(findings.plans[0], pool.spaces[0].job)
            is_worth_searching = all(may_gain(other, plan) for plan in known)
            findings.consider(other)
            if is_worth_searching:
                self._search(self.space.with_job(other.job), rows, findings.tolerated_s)

    def _search(self, space: Space, rows: Candidates, below_s: float = inf) -> None:
        """Find the best standard layout of these meshes, unless the space's job has been searched."""
        if any(space.job == other.job for other in self.pool.spaces):
            return
        for _ in self._rank_group_by_group(space, rows, below_s):
            self._try_the_best_meshes()
        for position in self.pool.by_bound():
            if self.pool.bound_s(position) >= self.findings.fastest_s:
                return
            self._simulate(position)

    def _rank_group_by_group(self, space: Space, rows: Candidates, below_s: float = inf) -> Iterator[None]:
        table = CostTable(space, with_columns(rows, job=len(self.pool.spaces)), self._tick)
        self.pool.spaces.append(space)
        for positions in plainest_first(table, self.pool):
            self.pool.add(rank(table, positions, min(below_s, self._of_interest_s())))
            yield

    def _of_interest_s(self) -> float:
        """A candidate is kept if it might be the answer, or among the runners-up."""
        by_mesh = {self.pool.mesh(at): self.pool.bound_s(at) for at in self.pool.best_of_each_mesh()}
        times_s = sorted((by_mesh | self.findings.standard_times_s()).values())
        return max(self.findings.tolerated_s, times_s[self.top - 1] if len(times_s) >= self.top else inf)

    def _try_the_best_meshes(self) -> None:
        for position in self.pool.best_of_each_mesh()[:_EARLY_TRIES]:
            if self.pool.bound_s(position) < self.findings.fastest_s * (1 - _EARLY_GAIN):
                self._simulate(position)

    def _solve_promising_meshes(self) -> None:
        """The best mesh goes to the solvers in any case, and so does the best one with tp, for its op layouts."""
        solves, wants_tp = Counter[tuple[int, ...]](), self.space.engine.per_op_layouts
        fruitless = 0
        for position in self.pool.by_estimate():
            estimate_s, fastest_s = self.pool.estimate_s(position), self.findings.fastest_s
            if len(self.solved) >= _SOLVES_UNTIL_A_FIT or (
                self.solved and estimate_s * (1 - _OP_LAYOUT_GAIN) > fastest_s
            ):
                return
            mesh, has_tp = self.pool.mesh(position), self.pool.degree(position, "tp") > 1
            promising = estimate_s < fastest_s * (1 - _NEGLIGIBLE) or not self.solved
            has_patience = len(self.solved) < _SOLVES and fruitless < _FRUITLESS_SOLVES
            affordable = solves[mesh] < _SOLVES_A_MESH and (has_patience or fastest_s == inf)
            if ((promising and affordable) or (has_tp and wants_tp)) and self._solve(position):
                solves[mesh] += 1
                wants_tp = wants_tp and not has_tp
                fruitless = 0 if self.findings.fastest_s < fastest_s else fruitless + 1

    def _improve_fastest(self) -> None:
        """Try the fastest plan in the other rank orders, and with each single change that a report would show."""
        findings, tried = self.findings, None
        if self.space.engine.any_mesh_order and self.space.cluster.nodes > 1:
            self._consider_all(other_orders(findings.plans[0]))
        self._consider_all(one_switch_at_a_time(self.space, lambda: findings.plans[0], self._tick))
        # Within a tolerance, such small gains change nothing, and the report is about the simplest plan instead.
        while tried is not findings.plans[0] and not self.space.job.tolerance:
            tried = findings.plans[0]
            self._consider_changes(tried)

    def _find_simplest(self) -> None:
        """Look for a simpler plan within the tolerance: a standard one, or one that recomputes only some layers."""
        findings, pool = self.findings, self.pool
        self._consider_all(one_switch_at_a_time(self.space, findings.answer, self._tick))
        plain = findings.answer().job  # which lacks the switches that gain little

        def least(position: int) -> Complexity:
            return min(pool.least_complexity(position), pool.least_complexity(position, plain))

        near = sorted(pool.by_bound(findings.tolerated_s, simulated_too=True), key=least)
        simpler = (at for at in near if findings.might_win(least(at), pool.bound_s(at)))
        for position in islice(simpler, _TRIES_FOR_SIMPLICITY):
            self._tick()
            for plan in self._ways_to_launch(position, plain):
                if findings.might_win(unpriced_complexity(plan), pool.bound_s(position)):
                    findings.consider(plan)

        unstaged = [at for at in pool.by_estimate(findings.tolerated_s) if pool.degree(at, "pp") == 1]
        unsolved = sorted((at for at in unstaged if at not in self.solved), key=pool.least_complexity)
        for position in unsolved[:_SOLVES_FOR_SIMPLICITY]:
            if findings.might_win(pool.least_complexity(position), pool.estimate_s(position)):
                self._solve(position, op_layouts=False)
        self._consider_all(one_switch_at_a_time(self.space, findings.answer, self._tick))
        if self.space.job.tolerance:
            self._consider_changes(findings.answer())

    def _ways_to_launch(self, position: int, plain: Job) -> list[Plan]:
        """List a candidate with plain switches and with its own. A trainer may take its layout only with others."""
        if not (plan := self._plan_at(position)):
            return []
        launchable = list(filter(has_trainer, dict.fromkeys([under(plan, plain), plan])))
        return launchable or list(filter(has_trainer, with_other_switches(self.space, plan))) or [plan]

    def _find_runners_up(self) -> None:
        """Find the best standard layouts of the next meshes, as far as a few tries on each do."""
        tries = Counter[tuple[int, ...]]()
        by_mesh = self.findings.standard_times_s()
        for position in self.pool.by_bound():
            bound_s, mesh, times_s = (
                self.pool.bound_s(position),
                self.pool.mesh(position),
                sorted(by_mesh.values()),
            )
            if len(times_s) >= self.top and bound_s >= times_s[self.top - 1]:
                return
            may_be_best = bound_s < min(times_s, default=inf)
            has_tries = tries[mesh] < _TRIES_A_RUNNER_UP and tries.total() < _TRIES_A_RUNNER_UP * self.top
            if may_be_best or (bound_s < by_mesh.get(mesh, inf) and has_tries):
                tries[mesh] += 1
                self._simulate(position)
                by_mesh = self.findings.standard_times_s()

    def _plan_at(self, position: int) -> Plan | None:
        try:
            return self.pool.plan(position)
        except InputError:
            self.findings.note_refusal(self.pool.ranked.rows[position])
            return None

    def _simulate(self, position: int) -> bool:
        self._tick()
        split = tuple(self.pool.degree(position, key) for key in ("dp", *SPLIT))
        overflows = self.findings.host_overflows[self.pool.space(position).job]
        plan = None if split in self.against_pins or overflows > _HOST_OVERFLOWS else self._plan_at(position)
        found = plan is not None and self.findings.consider(plan)
        if plan is not None and not found and not self.findings.obeys_pins(plan):
            self.against_pins.add(split)
        self.pool.simulated[position] = True
        return found

    def _consider_all(self, plans: Iterable[Plan]) -> None:
        for plan in plans:
            self._tick()
            self.findings.consider(plan)

    def _consider_changes(self, plan: Plan) -> None:
        self._consider_all(each.plan for each in alternatives(plan, self._tick) if self.space.holds(each.plan))

    def _solve(self, position: int, op_layouts: bool = True) -> bool:
        """Give a candidate's mesh to the solvers, and tell whether they could take it."""
        self._tick()
        if not (start := self._plan_at(position)):
            return False
        undecided = self.budget.undecided
        try:
            refined = refine(
                self.pool.space(position), start, self.findings.tolerated_s, self.budget, self._tick, op_layouts
            )
        except InputError as error:
            self.findings.note_error(start, error)
            return False
        self.solved.append(position)
        if refined and self.findings.consider(refined.plan) and refined.gap:
            self.unproved_s = min(self.unproved_s, time_s(refined.plan) * (1 - refined.gap))
        elif not refined and self.budget.undecided > undecided:
            self.unproved_s = min(self.unproved_s, self.pool.estimate_s(position))
        return True

    def _record(self) -> SearchRecord:
        open_s = self.unproved_s
        if self.stopped and self.all_ranked:
            untried_s = min(map(self.pool.bound_s, self.pool.by_bound()[:1]), default=inf)
            open_s = min(open_s, untried_s, *map(self.pool.estimate_s, self.pool.by_estimate()[:1]))
        elif self.stopped:
            open_s = least_step_time_s(self.findings.plans[0])
        gap = round(max(0.0, 1 - float(open_s) / self.findings.fastest_s), 6)
        freedoms = f"{'per-op layouts, ' if self.space.engine.per_op_layouts else ''}stages, ZeRO and recompute"
        meshes = f"{len(self.solved)} most promising" if len(self.solved) > 1 else "most promising"
        space = f"{'some' if self.stopped else 'all'} standard layouts; {freedoms} on the {meshes}"
        if self.stopped or gap > _NEGLIGIBLE:
            return SearchRecord("feasible", gap, OBJECTIVE, space, monotonic() - self.started_s)
        return SearchRecord("optimal", 0.0, OBJECTIVE, space, monotonic() - self.started_s)
