"""A job with nothing left open: what is trained, by which trainer, and with which of its switches."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

from planner.graph.caching import cached_on_owner
from planner.graph.ir import BATCH, SEQ, Graph
from planner.program.engine import Engine
from planner.program.request import Request
from planner.program.switches import ON_OFF, SWITCHES, Scope, switches_in
from planner.sharding.sharding import Sharding

if TYPE_CHECKING:
    from planner.program.decisions import Decisions

OPTIMIZER_BUFFERS = {"adamw": 2, "adam": 2, "sgd": 1, "muon": 2}  # Muon has only one for the matrices that it updates


@dataclass(frozen=True)
class Job:
    """Make one with `Job.of`. `switches` has a value for each switch of `Scope.TRAINER` that the trainer has.

    `trainer` is the declaration, and `configured_engine` is what the job makes of it. `passes` are those that the user
    switched by name. `defaulted` names the keys that the user did not give.
    """

    global_batch: int
    seq_len: int | None
    trainer: Engine = field(hash=False, repr=False)
    switches: tuple[tuple[str, Any], ...]
    passes: tuple[tuple[str, bool], ...] = ()
    defaulted: tuple[str, ...] = field(default=(), compare=False)
    headroom: float = SWITCHES["headroom"].default
    tolerance: float = SWITCHES["tolerance"].default

    @classmethod
    def of(
        cls,
        trainer: Engine,
        global_batch: int,
        seq_len: int | None,
        passes: Mapping[str, bool] | None = None,
        **values: Any,
    ) -> "Job":
        """Make a job with the given values of switches, and the trainer's defaults for the others."""
        variant = trainer
        for given in values.items():
            variant = replace(variant, **trainer.variants[given]) if given in trainer.variants else variant
        defaults = {row.key: variant.default(row.key) for row in switches_in(Scope.TRAINER) if trainer.has(row.key)}
        switches = tuple((defaults | values).items())
        return cls(global_batch, seq_len, trainer, switches, tuple(sorted((passes or {}).items())))

    def with_values(self, **values: Any) -> "Job":
        return replace(self, switches=tuple((self._values | values).items()))

    def value(self, key: str) -> Any:
        """Return the value of a switch of `Scope.TRAINER`, whether or not the trainer lets users set it."""
        return self._values[key] if key in self._values else self.trainer.default(key)

    @cached_property
    def _values(self) -> dict[str, Any]:
        return dict(self.switches)

    @property
    def engine(self) -> str:
        """The trainer's name."""
        return self.trainer.name

    @cached_property
    def precision(self) -> str:
        return str(self.value("precision"))

    @cached_property
    def optimizer(self) -> str:
        return str(self.value("optimizer"))

    @cached_property
    def configured_engine(self) -> Engine:
        """The trainer as the job's switches make it, and then with the passes that the job names itself."""
        return _configured(self.trainer, self.switches, self.passes)

    def engine_for(self, sharding: Sharding, plan: "Decisions | None" = None) -> Engine:
        """Return the configured engine with the host's cost of a plan, or else the least of any with this sharding."""
        engine = self.configured_engine
        extra_s = engine.extra_launch_s(self, sharding, plan) if engine.extra_launch_s else 0.0
        return _slower_to_launch(engine, extra_s) if extra_s else engine

    def sizes(self, graph: Graph, samples: int) -> dict[str, int]:
        """Return the graph's sizes for a batch of this many samples."""
        bound = {BATCH: samples, SEQ: self.seq_len}
        return {name: size if name in graph.fixed else bound.get(name) or size for name, size in graph.sizes.items()}

    def safe_nbytes(self, device_nbytes: float) -> float:
        """Return how much of a device's memory a plan may need, and still leave the headroom."""
        return device_nbytes * (1 - self.headroom)

    def changed_switches(self) -> list[str]:
        """Name the switches that a search may choose, and that are not at the trainer's default."""
        return [
            SWITCHES[key].label_of(value)
            for key, value in self.switches
            if SWITCHES[key].searchable and value != self.trainer.default(key)
        ]

    def labels(self) -> list[str]:
        """Name the precision and the optimizer, and each other switch that differs from the trainer's default."""
        return [
            SWITCHES[key].label_of(value)
            for key, value in self.switches
            if SWITCHES[key].always_named or value != self.trainer.default(key)
        ]

    def to_dict(self) -> dict[str, Any]:
        """Return the keys of a job file that give this job."""
        margins = {"headroom": self.headroom, "tolerance": self.tolerance}
        sizes = {"global_batch": self.global_batch, "seq_len": self.seq_len}
        return sizes | dict(self.switches) | {"engine": self.engine, "passes": dict(self.passes)} | margins


@lru_cache(maxsize=256)
def _configured(trainer: Engine, switches: tuple[tuple[str, Any], ...], named: tuple[tuple[str, bool], ...]) -> Engine:
    """Jobs that agree share one object, so that caches of prices can compare it by identity."""
    engine = trainer
    controlled: set[str] = set()
    turned_on: set[str] = set()
    for key, value in switches:
        engine = replace(engine, **trainer.variants.get((key, value), {}))
        if SWITCHES[key].is_constant and value is not None:
            engine = replace(engine, **{key: value})
        if SWITCHES[key].values is ON_OFF:
            controlled.update(*SWITCHES[key].turns_on.values())
        turned_on.update(SWITCHES[key].turns_on.get(value, ()))
    states = dict.fromkeys((engine.passes - controlled) | turned_on, True) | dict(named)
    engine = replace(
        engine,
        passes=frozenset(name for name, on in states.items() if on),
        zero_stages_of_passes={
            name: at for name, at in engine.zero_stages_of_passes.items() if name not in dict(named)
        },
    )
    return trainer if engine == trainer else engine


@cached_on_owner
def _slower_to_launch(engine: Engine, extra_s: float) -> Engine:
    return replace(engine, launch_s=engine.launch_s + extra_s)


def job_variants(job: Job, request: Request) -> list[Job]:
    """List `job` itself, and then the jobs that differ from it in one searchable switch that the request leaves open.

    A switch whose value is a tuple gains or loses one member, or several that the trainer has only together. A trainer
    may refuse a job for some model, which `why_job_unsupported` tells.
    """

    def is_worth_trying(key: str, now: Any, value: Any) -> bool:
        is_one_change = value != now
        if is_one_change and isinstance(now, tuple):
            changes = [{*now} ^ {*other} for other in job.trainer.values(key) if other != now]
            is_one_change = not any(change < {*now} ^ {*value} for change in changes)
        is_inferior = SWITCHES[key].inferior.get(value) in job.trainer.values(key)
        return is_one_change and (value == job.trainer.default(key) or not is_inferior)

    changes = [
        {key: value}
        for key, now in job.switches
        if SWITCHES[key].searchable and getattr(request, key) is None
        for value in job.configured_engine.searched.get(key, job.trainer.values(key))
        if is_worth_trying(key, now, value)
    ]
    return [job, *(job.with_values(**change) for change in changes)]
