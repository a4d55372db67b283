"""Refusing a plan that the interpreter cannot run."""

from cluster_specs.inputs.errors import InputError
from costmodel.records import LOW_PRECISION_BYTES
from planner.ops.custom import is_custom
from planner.ops.torch_calls import check_allowed
from planner.plans.plan import Plan
from planner.runtime.experts import origins
from planner.runtime.kernels import KERNELS
from planner.trainers.native_limits import INTERPRETED, idle_switches, unhonoured_switch

# The other passes only order and size tasks, which are run as they stand. These would need kernels of their own.
IDLE_PASSES = frozenset({"fuse_bias", "fuse_elementwise", "fuse_accumulation", "in_place"})
_MISSING = {"fp16": "scales no loss", **{name: f"has no {name} products" for name in LOW_PRECISION_BYTES}}


def check_supported(plan: Plan) -> list[str]:
    """Refuse a plan that cannot be run, and return warnings for one whose estimate will not hold."""
    if missing := _MISSING.get(plan.job.precision):
        raise InputError(
            f"the plan's precision is {plan.job.precision}, but this runtime {missing}. "
            "Plan with --precision bf16 or fp32, or export the plan to another trainer."
        )
    if plan.job.optimizer == "muon":
        raise InputError("parallelize cannot run the optimizer muon, which needs whole matrices. Plan with another.")
    if obstacle := unhonoured_switch(plan.job, INTERPRETED):
        raise InputError(f"parallelize cannot run {obstacle.what}. Plan with {obstacle.flags}.")
    for node in plan.graph.nodes:
        if node.op not in KERNELS or is_custom(node.op) or (node.op == "opaque" and not node.attrs.get("call")):
            raise InputError(
                f"{node.name}: the op {node.attrs.get('name', node.op)} has no torch kernel, so the plan cannot run "
                "on torch.distributed. Write it with the built-in ops."
            )
        if node.op == "opaque":
            check_allowed(node.attrs["call"])
    origins(plan.graph)
    if idle := ", ".join([*idle_switches(plan.job, INTERPRETED), *sorted(plan.program.passes & IDLE_PASSES)]):
        return [f"these parts of the plan have no effect here, so it will be slower than predicted: {idle}."]
    return []
