"""The one set of figures that every format shows. The dear ones are worked out when they are first asked for."""

from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

from planner.plans.alternatives import Alternative, PassSaving, alternatives, pass_savings
from planner.plans.plan import Plan
from planner.pricing.estimates import GIB
from planner.program.parallelism import recomputed_layers
from planner.program.switches import SWITCHES
from planner.program.tasks import Kind
from planner.report.advice import advice
from planner.report.budget import Budget, Training
from planner.report.launching import Launch, launch_of
from planner.report.particulars import layer_count, particulars, recomputed_count, stage_chunks
from planner.report.why import why
from planner.sharding.standard import expert_factors
from planner.validation.validator import Validation


@dataclass(frozen=True)
class Stage:
    """One of a stage's devices, at its peak."""

    stage: int
    layers: int
    recomputed_layers: int
    memory_by_kind_gib: dict[str, float]
    peak_memory_gib: float
    memory_limit_gib: float


@dataclass(frozen=True)
class Report:
    plan: Plan
    validation: Validation | None = None
    budget: Budget = field(default_factory=Budget)
    plan_path: str | None = None  # where the plan is saved, if it is

    @cached_property
    def training(self) -> Training | None:
        return self.budget.training(self.plan)

    @cached_property
    def stages(self) -> list[Stage]:
        plan, stages = self.plan, []
        for index, (chunks, memory) in enumerate(zip(stage_chunks(plan), plan.estimate.simulation.stages)):
            nbytes = memory.nbytes | {"overhead": memory.required_nbytes - memory.allocated_nbytes}
            by_kind = {kind: size / GIB for kind, size in nbytes.items()}
            counts = layer_count(plan, chunks), recomputed_count(plan, chunks)
            stages.append(Stage(index, *counts, by_kind, memory.required_nbytes / GIB, memory.limit_nbytes / GIB))
        return stages

    @cached_property
    def fullest_stage(self) -> Stage:
        return max(self.stages, key=lambda stage: stage.peak_memory_gib - stage.memory_limit_gib)

    @cached_property
    def best_standard(self) -> Plan | None:
        """The best plan that `estimate` could have made, if the search found a better one."""
        if not self.plan.runners_up or self.plan.is_standard:
            return None
        return next((other for other in self.plan.runners_up if other.is_standard), None)

    @cached_property
    def fastest(self) -> Plan | None:
        """The fastest plan that the search found, if it chose a simpler one."""
        safe = [other for other in self.plan.runners_up if other.estimate.safe == self.plan.estimate.safe]
        fastest = min([self.plan, *safe], key=lambda plan: plan.estimate.step_time_s)
        return fastest if fastest is not self.plan and self.plan.job.tolerance else None

    @cached_property
    def advice(self) -> str:
        return advice(self.plan)

    @cached_property
    def launch(self) -> Launch:
        return launch_of(self.plan, self.plan_path)

    @cached_property
    def alternatives(self) -> list[Alternative]:
        """They are left out if the search was just stopped, since the user then does not want to wait."""
        search = self.plan.search
        return [] if search and search.seconds and search.was_stopped else alternatives(self.plan)

    @cached_property
    def passes(self) -> list[PassSaving]:
        return pass_savings(self.plan)

    @cached_property
    def why(self) -> list[str]:
        return why(self.plan, self.alternatives)

    def to_dict(self, in_full: bool = False) -> dict[str, Any]:
        """`in_full` adds what needs the plan to be priced again."""
        plan = self.plan
        figures = {
            "model": {"name": plan.graph.name, "parameters": plan.graph.parameter_count()},
            "cluster": plan.cluster.summary(),
            "job": settled_keys(plan) | {"defaulted": plan.job.defaulted},
            **headline(plan),
            "stages": [asdict(stage) for stage in self.stages],
            "training": self.training and asdict(self.training),
            "search": plan.search and asdict(plan.search),
            "validation": self.validation and self.validation.to_dict(),
            "runners_up": [headline(other) for other in plan.runners_up],
            "best_standard": self.best_standard and headline(self.best_standard),
            "fastest": self.fastest and headline(self.fastest),
            "advice": self.advice or None,
            "launch": self.launch._asdict(),
        }
        if not in_full:
            return figures
        return figures | {
            "particulars": particulars(plan),
            "why": self.why,
            "alternatives": [{"change": each.change, **headline(each.plan)} for each in self.alternatives],
            "passes": [saving._asdict() for saving in self.passes],
            "ops": [asdict(row) for row in plan.ops()],
        }


def settled_keys(plan: Plan) -> dict[str, Any]:
    """Give every job key as it was settled.

    It is None if the engine lacks it, if it has nothing to act on, or if it only steers a search. So is a number
    format where the trainer uses two, as FSDP does when it reduces gradients in 16 bits and adds them up in fp32.
    """
    first, job = plan.chunks[0], plan.job
    keys = dict.fromkeys(SWITCHES) | job.to_dict() | plan.layout.to_dict()
    keys["context_style"] = first.sharding.context_style if plan.layout.cp > 1 else None
    if len({(chunk.recompute, chunk.recompute_layers) for chunk in plan.chunks}) == 1:
        keys |= {"recompute": first.recompute, "recompute_layers": first.recompute_layers}
    if len(plan.chunks) > 1:
        keys["layer_split"] = [layers for _, layers in recomputed_layers(plan)]
    if job.precision == "fp8" and job.trainer.has("fp8_recipe"):
        keys["fp8_recipe"] = plan.engine.fp8_recipe
    if expert_factors(plan.graph) and job.trainer.has("expert_imbalance"):
        keys["expert_imbalance"] = plan.engine.expert_imbalance
    return keys | {key: dtype for key, dtype in _number_formats(plan).items() if not keys[key] and job.trainer.has(key)}


def _number_formats(plan: Plan) -> dict[str, str]:
    """Find the formats that the trainer chose for the gradients and the moments, where it chose one for all of them."""
    blocks = plan.program.block_programs()
    flows = [flow for block in blocks for flow in block.flows]
    found = {
        "gradient_dtype": {
            dtype for flow in flows if flow.accumulator for dtype in (flow.accumulator.dtype, flow.reduce_dtype)
        },
        "moment_dtype": {
            value.dtype for block in blocks for value in block.state if value.kind is Kind.OPTIMIZER_BUFFER
        },
    }
    return {key: min(dtypes) for key, dtypes in found.items() if len(dtypes) == 1}


def headline(plan: Plan) -> dict[str, Any]:
    return {"label": str(plan.layout), "layout": plan.layout.to_dict(), "estimate": plan.estimate.to_dict()}
