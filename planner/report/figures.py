"""The one set of figures that every format shows."""

from dataclasses import asdict, dataclass
from typing import Any

from planner.plans.plan import Plan
from planner.validation.validator import Validation


@dataclass(frozen=True)
class Report:
    plan: Plan
    validation: Validation | None = None

    def to_dict(self) -> dict[str, Any]:
        plan = self.plan
        return {
            "model": {"name": plan.graph.name, "parameters": plan.graph.parameter_count()},
            "cluster": plan.cluster.summary(),
            "job": asdict(plan.job) | {"passes": dict(plan.job.passes)},
            **headline(plan),
            "search": plan.search and asdict(plan.search),
            "validation": self.validation and self.validation.to_dict(),
            "runners_up": [headline(other) for other in plan.runners_up],
        }


def headline(plan: Plan) -> dict[str, Any]:
    return {"layout": plan.layout.to_dict(), "estimate": plan.estimate.to_dict()}
