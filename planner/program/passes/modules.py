"""The modules that `recompute_modules` names. Each is found by its place in a layer's flow of data, not by name."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from planner.ops import OPS
from planner.program.tasks import Task


class Module(NamedTuple):
    """`find` picks a module's tasks of a layer's forward pass.

    A `whole` module runs again from end to end, as under a checkpoint. Of the others, only what a gradient reads does.
    """

    find: Callable[[Sequence[Task]], set[Task]]
    whole: bool = False


def _after(forward: Sequence[Task], sources: Iterable[Task], passes: Callable[[Task], bool]) -> set[Task]:
    """Find what the sources lead to, by way of the tasks that `passes` allows."""
    values, found = {value for task in sources for value in task.outputs}, set()
    for task in forward:
        if not values.isdisjoint(task.inputs) and passes(task):
            values.update(task.outputs)
            found.add(task)
    return found


def _before(forward: Sequence[Task], sinks: Iterable[Task], passes: Callable[[Task], bool]) -> set[Task]:
    values, found = {value for task in sinks for value in task.inputs}, set()
    for task in reversed(forward):
        if not values.isdisjoint(task.outputs) and task.kind != "load" and passes(task):
            values.update(task.inputs)
            found.add(task)
    return found


def _residual_stream(forward: Sequence[Task]) -> set[Task]:
    """Find the tasks that the layer's input reaches without passing a norm or a product."""
    made, found = {value for task in forward for value in task.outputs}, set()
    stream = {value for task in forward for value in task.inputs if value.tensor.kind == "activation"} - made
    for task in forward:
        if not stream.isdisjoint(task.inputs):
            found.add(task)
            stream.update(() if task.is_norm or task.is_product else task.outputs)
    return found


def _branch_norms(forward: Sequence[Task]) -> list[Task]:
    stream = _residual_stream(forward)
    return [task for task in forward if task.is_norm and task in stream]


def attention_core(forward: Sequence[Task]) -> set[Task]:
    return {task for task in forward if task.call and OPS[task.call.node.op].selective}


def _norms(forward: Sequence[Task]) -> set[Task]:
    norms = _branch_norms(forward)
    return {*norms, *_after(forward, norms, lambda task: not task.call and not task.is_routed)}


def _expert_activation(forward: Sequence[Task]) -> set[Task]:
    products = [task for task in forward if task.is_product and task.is_routed]
    return _before(forward, products[1:], lambda task: task.is_routed and not task.is_product)


def _latent_expansion(forward: Sequence[Task]) -> set[Task]:
    """From the low-rank queries, keys and values up to attention."""
    norms = _norms(forward)
    down = {task for task in forward if task.is_product and _before(forward, [task], norms.__contains__)}
    return _before(forward, attention_core(forward), lambda task: not task.is_norm and task not in down)


def _last_branch(forward: Sequence[Task]) -> set[Task]:
    stream = _residual_stream(forward)
    branch = _after(forward, _branch_norms(forward)[-1:], lambda task: task not in stream)
    return branch if branch.isdisjoint(attention_core(forward)) else set()


def _mlp(forward: Sequence[Task]) -> set[Task]:
    return set() if any(task.is_routed for task in forward) else _last_branch(forward)


def _moe(forward: Sequence[Task]) -> set[Task]:
    return _last_branch(forward) - _mlp(forward)


def _shared_experts(forward: Sequence[Task]) -> set[Task]:
    routed = [task for task in forward if task.is_routed]
    return _moe(forward) - _before(forward, routed, bool) - _after(forward, routed, bool) - set(routed)


MODULES = {
    "attention": Module(attention_core),
    "norm": Module(_norms),
    "activation": Module(_expert_activation),
    "mla-up": Module(_latent_expansion),
    "mlp": Module(_mlp, whole=True),
    "moe": Module(_moe, whole=True),
    "shared-experts": Module(_shared_experts, whole=True),
}


def beyond_offloaded_modules(forward: Sequence[Task]) -> set[Task]:
    """Find the tasks whose inputs stay on the device if a trainer offloads only those of attention and the experts.

    They are a dense MLP, shared experts, the experts' last product, and any mixer other than attention.
    """
    routed = [task for task in forward if task.is_routed]
    dense = _mlp(forward) | _shared_experts(forward) if attention_core(forward) else set(forward).difference(routed)
    return dense.union([task for task in routed if task.is_product][-1:])
