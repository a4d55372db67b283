"""The time of a block's program on a stage, whether the stage's sizes are numbers or columns of them."""

from collections.abc import Callable
from dataclasses import replace

from costmodel.columns import Number, larger
from costmodel.timeline import EXCHANGING, Load, Pricer, Seconds, TaskCost, total
from planner.graph.caching import cached_on_owner
from planner.pricing.trainer_habits import gathered_logits
from planner.pricing.work import Place, task_work, turn_works
from planner.program.tasks import MICRO_BATCH_PHASES, BlockProgram, Loop, Phase, Role, Task

BlockSeconds = dict[Phase, Seconds]

_SHARE_OF_A_PAIR = {Phase.FORWARD: 1 / 3, Phase.BACKWARD: 2 / 3}
_FETCHING_HOOKS = {Phase.FORWARD: 1, Phase.BACKWARD: 2}  # the backward pass fetches a weight, and reduces its gradient


class BlockPricer:
    """Prices block programs at one place. The tasks that programs share are priced once."""

    def __init__(self, place: Place, pricer: Pricer) -> None:
        self.place, self.pricer = place, pricer
        self._costs: dict[object, TaskCost] = {}

    @cached_on_owner
    def seconds(self, block: BlockProgram) -> BlockSeconds:
        return elapsed(self.loads(block))

    @cached_on_owner
    def paired_saving_s(self, block: BlockProgram) -> Number:
        """Return how much longer a micro-batch takes if its tokens have no other one's compute to travel beside."""
        if not any(task.exchange and task.overlapped for task in block.tasks(Phase.FORWARD)):
            return 0.0
        alone = block.with_tasks(
            {phase: [replace(t, overlapped=False) if t.exchange else t for t in block.tasks(phase)] for phase in Phase}
        )
        alone_s, paired_s = (
            sum(total((x, 1) for x in own.values()).values()) for own in map(self.seconds, (alone, block))
        )
        return larger(0.0, alone_s - paired_s)

    def loads(self, block: BlockProgram, counts: Callable[[Task], bool] = lambda task: True) -> dict[Phase, Load]:
        """Add up, for each phase, the tasks that count."""
        gathered = gathered_logits(block, self.place) if self.pricer.engine.gathers_logits else None
        loads = {}
        for phase in Phase:
            tasks = list(filter(counts, block.tasks(phase)))
            if gathered and phase in (Phase.FORWARD, Phase.BACKWARD):
                costs = [self.pricer.cost(gathered.widened(task_work(task, self.place))) for task in tasks]
            else:
                costs = [self._cost(task) for task in tasks]
            loads[phase] = Load.of(zip(map(_cause, tasks), costs))
        if fetch_s := self.pricer.engine.fetch_s * len([flow for flow in block.flows if flow.transient]):
            for phase, hooks in _FETCHING_HOOKS.items():
                loads[phase] = loads[phase].plus(Load({}, hooks * fetch_s))
        if gathered and counts(gathered.loss):
            loads[Phase.FORWARD] = loads[Phase.FORWARD].plus(Load.of([("compute", self.pricer.cost(gathered.work))]))
        return loads

    def _cost(self, task: Task) -> TaskCost:
        if task.call:
            key: object = task.call, task.single_kernel, task.graphed
        else:
            key = task.kind, task.inputs, task.outputs, task.overlapped, task.graphed
        if (cost := self._costs.get(key)) is None:
            cost = self._loop_cost(task.loop) if task.loop else self.pricer.cost(task_work(task, self.place))
            self._costs[key] = cost
        return cost

    def _loop_cost(self, loop: Loop) -> TaskCost:
        turns = loop.turns(self.place.shape_env)
        costs = [self.pricer.cost(work) for work in turn_works(loop, self.place)]
        return TaskCost(
            kernels_s=turns * sum([cost.kernels_s for cost in costs]),
            traffic_s=turns * sum([cost.traffic_s for cost in costs]),
            traffic_cause=next((cost.traffic_cause for cost in costs if cost.traffic_cause), ""),
            launching_s=turns * sum([cost.launching_s for cost in costs]),
            waiting_s=turns * sum([cost.waiting_s for cost in costs]),
        )


def elapsed(loads: dict[Phase, Load]) -> BlockSeconds:
    if EXCHANGING in loads[Phase.FORWARD].seconds:
        # A forward pass is paired with a backward pass, and the tokens of each travel beside the other's compute.
        both_s = sum([loads[phase].seconds.get(EXCHANGING, 0.0) for phase in _SHARE_OF_A_PAIR])
        loads = loads | {
            phase: loads[phase]._replace(seconds=loads[phase].seconds | {EXCHANGING: share * both_s})
            for phase, share in _SHARE_OF_A_PAIR.items()
        }
    return {
        phase: load.elapsed("launch" if phase in MICRO_BATCH_PHASES else "optimizer") for phase, load in loads.items()
    }


def _cause(task: Task) -> str:
    if task.role is Role.OPTIMIZE:
        return "optimizer"
    return "recompute" if task.recomputed else "compute"
