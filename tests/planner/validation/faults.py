"""Faults to plant in the product, each with a job that it affects.

A fault is planted through a table (of rules, ops, passes or collectives) or by wrapping a function,
never by editing source. If a name moves, `monkeypatch` raises; if a planted fault has no effect, its test fails.
"""

from collections.abc import Callable
from copy import copy
from dataclasses import replace
from functools import partial, wraps
from typing import NamedTuple

import numpy as np

from planner.executor import collectives, optimizers, ring
from planner.executor.machine import Machine
from planner.ops import OPS
from planner.ops.local_op import LocalOp
from planner.program import differentiation, lowering
from planner.program.passes import Pass
from planner.program.program import Program
from planner.program.tasks import Phase, Task
from spmd_rules.notation import RULES
from spmd_rules.rule import Rule


def job(model, devices=8, **options):
    return {"model": model, "cluster": f"{devices}x1xH100", "global_batch": 64, "seq_len": 2048} | options


JOBS = {
    "dp": job("llama-3-8b", 4),
    "zero-1": job("llama-3-8b", 4, zero=1),
    "zero-3": job("llama-3-8b", 4, zero=3, recompute="full"),
    "tp": job("llama-3-8b", 4, tp=4),
    "sequence parallel": job("llama-3-8b", 4, tp=4, sequence_parallel=True),
    "ring": job("llama-3-8b", 4, cp=4, context_style="ring"),
    "all-gather": job("llama-3-8b", 4, cp=4, context_style="all-gather"),
    "all-to-all": job("llama-3-8b", 4, cp=4, context_style="all-to-all"),
    "window": job("mistral-7b", 2, cp=2, seq_len=32768),
    "pipeline": job("llama-3-8b", 4, pp=4),
    "zero-bubble": job("llama-3-8b", 4, pp=4, schedule="zero-bubble"),
    "interleaved": job("llama-3-8b", 4, pp=4, virtual_stages=2),
    "tied": job("gpt2", 8, tp=4, pp=2, seq_len=1024),
    "dropout": job("gpt2", 4, seq_len=1024, recompute="full"),
    "experts": job("mixtral-8x7b", 4, ep=4),
    "padding": job({"model_type": "llama", "num_hidden_layers": 2, "pad_token_id": 31000}, 4, tp=4),
}


class Fault(NamedTuple):
    """`found` is part of the reason that validation gives, and shows which check caught the fault."""

    plant: Callable
    job: str
    found: str


FAULTS: dict[str, Fault] = {}
NUMBERS, SLOPE = "differs from the unsharded model's", "differs from a finite difference"


def fault(job, found=NUMBERS):
    return lambda plant: FAULTS.setdefault(plant.__name__, Fault(plant, job, found))


def wrap(patch, owner, name, wrapper):
    """`wrapper` is called in place of a function or method, with the original as its first argument."""
    original = getattr(owner, name)
    patch.setattr(owner, name, lambda *args, **keywords: wrapper(original, *args, **keywords))


def rewritten(block, change):
    """`change(task, phase)` gives the tasks that stand in a task's place."""
    return block.with_tasks({p: [new for old in tasks for new in change(old, p)] for p, tasks in block.phases.items()})


def after_differentiation(patch, change):
    wrap(patch, lowering, "block_tasks", lambda original, *args: rewritten(original(*args), change))


def after_pass(patch, name, change):
    recipe = list(lowering.RECIPE)
    position = [entry.rewrite.__name__ for entry in recipe].index(name)
    recipe.insert(position + 1, Pass(lambda block, settings: rewritten(block, change)))
    patch.setattr(lowering, "RECIPE", tuple(recipe))


def change_rule(patch, op, change):
    original = RULES[op]
    patch.setitem(RULES, op, wraps(original)(lambda *args, **attrs: change(original(*args, **attrs))))


def change_kernel(patch, op, wrapper):
    patch.setitem(OPS, op, replace(OPS[op], kernel=partial(wrapper, OPS[op].kernel)))


def change_gradients(patch, op, wrapper):
    original = OPS[op].gradients

    def gradients(node):
        return [gradient._replace(kernel=partial(wrapper, gradient.kernel)) for gradient in original(node)]

    patch.setitem(OPS, op, replace(OPS[op], gradients=gradients))


def change_collective(patch, kind, wrapper):
    patch.setitem(collectives._STEPS, kind, partial(wrapper, collectives._STEPS[kind]))


def change_schedule(patch, change):
    """`change(stage, actions)` gives a stage's new row."""
    original = Program.table.fget

    def table(program):
        return tuple(tuple(change(stage, list(row))) for stage, row in enumerate(original(program)))

    patch.setattr(Program, "table", property(table))


def without_attribute(local_op, name):
    changed = copy(local_op)
    changed.attrs = {**local_op.attrs, name: None}
    return changed


def with_local_indices(local_op, label):
    """The local op, if it took its own first element along a label for the first of all."""
    local, wrong = copy(local_op), local_op.node.labels(label)
    local.index = lambda labels: np.arange(local_op.count(labels)) if labels == wrong else local_op.index(labels)
    return local


# Sharding rules


def change_layouts(patch, op_inputs, field):
    """Rules with this many inputs forget that these tensors are partial."""

    def layouts(original, rule, *args):
        found = original(rule, *args)
        if len(rule.inputs) != op_inputs:
            return found
        return found._replace(**{field: tuple(layout.reduced() for layout in getattr(found, field))})

    wrap(patch, Rule, "layouts", layouts)


@fault("tp")
def a_product_over_a_cut_dimension_is_taken_for_complete(patch):
    change_layouts(patch, 2, "outputs")


@fault("dp")
def a_weights_gradient_on_part_of_the_batch_is_taken_for_complete(patch):
    change_layouts(patch, 2, "input_gradients")


@fault("dp")
def the_means_of_devices_are_summed(patch):
    change_rule(patch, "mean", lambda rule: replace(rule, reduction="sum"))


@fault("tp")
def the_sums_of_exponentials_are_averaged(patch):
    change_rule(patch, "softmax_terms", lambda rule: replace(rule, reduction="mean"))


@fault("all-gather")
def attention_may_cut_its_keys(patch):
    change_rule(patch, "attention", lambda rule: replace(rule, whole=rule.whole - {"t"} | {"s"}))


# Kernels that misplace their piece


@fault("window")
def a_sliding_window_counts_local_positions(patch):
    def attention(kernel, local_op, q, k, v):
        distance = np.arange(q.shape[1])[:, None] - np.arange(k.shape[1])
        mask = np.where(abs(distance) < local_op.attr("window"), 0.0, -1e300)
        return kernel(without_attribute(local_op, "window"), q, k, v, mask)

    change_kernel(patch, "attention", attention)


@fault("ring")
def rotary_positions_start_from_zero_on_every_device(patch):
    def rotary(kernel, local_op, x):
        return kernel(with_local_indices(local_op, "s"), x)

    change_kernel(patch, "rotary", rotary)
    change_gradients(patch, "rotary", rotary)


@fault("tp")
def the_loss_forgets_its_vocabulary_offset(patch):
    change_kernel(patch, "softmax_terms", lambda kernel, local_op, *x: kernel(with_local_indices(local_op, "v"), *x))


@fault("padding")
def the_padding_id_is_taken_for_a_local_row(patch):
    def gradient(kernel, local_op, dy, ids):
        rows = kernel(without_attribute(local_op, "padding_idx"), dy, ids)
        rows[np.arange(len(rows)) == local_op.attr("padding_idx")] = 0
        return rows

    change_gradients(patch, "embedding", gradient)


@fault("dropout")
def every_device_draws_the_same_dropout_mask(patch):
    wrap(patch, LocalOp, "element_index", lambda original, local_op, labels: np.arange(local_op.count(labels)))


# Gradient kernels, which the plan and the reference share


@fault("dp", SLOPE)
def attentions_dk_is_halved(patch):
    def halved(kernel, *operands):
        dq, dk, dv = kernel(*operands)
        return dq, dk / 2, dv

    change_gradients(patch, "attention", halved)


@fault("dp", SLOPE)
def the_rotary_gradient_turns_forwards(patch):
    change_gradients(patch, "rotary", lambda kernel, local_op, dy: OPS["rotary"].kernel(local_op, dy))


@fault("dp", SLOPE)
def silus_slope_is_the_sigmoid_alone(patch):
    change_gradients(patch, "silu", lambda kernel, local_op, dy, x: dy / (1 + np.exp(-x)))


@fault("tp", SLOPE)
def a_norms_scale_gets_a_gradient_that_is_a_thousandth_too_large(patch):
    def larger(kernel, *operands):
        dx, d_scale = kernel(*operands)
        return dx, 1.001 * d_scale

    change_gradients(patch, "rms_norm", larger)


@fault("dropout", SLOPE)
def dropouts_gradient_lacks_its_gain(patch):
    change_gradients(patch, "dropout", lambda kernel, local_op, dy, mask: dy * mask)


@fault("experts", SLOPE)
def the_router_gets_no_gradient_from_its_gates(patch):
    def without_gates(kernel, *operands):
        d_results, d_gates = kernel(*operands)
        return d_results, 0 * d_gates

    change_gradients(patch, "combine", without_gates)


@fault("dp", SLOPE)
def a_product_declares_no_gradient_for_its_second_factor(patch):
    original = OPS["mul"]
    patch.setitem(OPS, "mul", replace(original, gradients=lambda node: original.gradients(node)[:1]))


# Differentiation and lowering


@fault("dp")
def a_residuals_second_gradient_is_dropped(patch):
    def change(task, phase):
        drops = task.kind == "add" and task.outputs[0].tensor.name.endswith("middle")
        return [Task("read", task.role, task.inputs[:1], task.outputs) if drops else task]

    after_differentiation(patch, change)


@fault("dp", "lm_head.weight in step 1 is never computed")
def the_head_is_thought_to_need_no_gradient(patch):
    wrap(patch, differentiation, "needs_gradient", lambda original, graph: original(graph) - {graph.parameters[-1]})


@fault("dp")
def micro_batches_are_summed_and_not_averaged(patch):
    patch.setattr(Program, "loss_weight", 1.0)


@fault("tied", "do not all add up")
def stages_do_not_know_that_they_share_a_weight(patch):
    def untied(original, *args):
        return {layer: tuple(use._replace(tied=False) for use in uses) for layer, uses in original(*args).items()}

    wrap(patch, lowering, "shared_uses", untied)


@fault("tp", "does not lead")
def a_reduction_goes_over_no_axis(patch):
    def change(task, phase):
        reduces = task.step and task.step.kind == "all_reduce"
        return [replace(task, step=task.step._replace(axes=())) if reduces else task]

    after_differentiation(patch, change)


# Passes


@fault("dp")
def accumulation_overwrites(patch):
    def change(task, phase):
        return [replace(task, kind="cast", inputs=task.inputs[:1]) if task.kind == "accumulate" else task]

    after_pass(patch, "route_parameters", change)


@fault("dp")
def the_clipping_norm_is_dropped(patch):
    after_pass(patch, "route_parameters", lambda task, phase: [] if phase is Phase.NORM else [task])


@fault("zero-1")
def the_clipping_norm_leaves_out_the_head(patch):
    def change(task, phase):
        return [] if phase is Phase.NORM and "lm_head" in task.inputs[0].tensor.name else [task]

    after_pass(patch, "route_parameters", change)


@fault("dp", "input_layernorm.weight in step 1 is never computed")
def vectors_are_never_updated(patch):
    def change(task, phase):
        return [] if phase is Phase.UPDATE and len(task.inputs[0].tensor.dims) == 1 else [task]

    after_pass(patch, "route_parameters", change)


@fault("zero-1", "step 2")
def updated_weights_are_gathered_only_once(patch):
    def run_once(original, machine, phase):
        if phase is not Phase.REFRESH or machine.steps_done == 0:
            original(machine, phase)

    wrap(patch, Machine, "_once", run_once)


@fault("zero-1")
def gradients_are_never_reduced(patch):
    after_pass(patch, "route_parameters", lambda task, phase: [] if phase is Phase.REDUCE else [task])


@fault("zero-bubble")
def late_weight_gradients_are_added_twice(patch):
    def change(task, phase):
        return [task, task] if phase is Phase.WEIGHT and task.kind == "accumulate" else [task]

    after_pass(patch, "route_parameters", change)


@fault("zero-3", "still needed")
def an_add_overwrites_a_value_that_is_still_needed(patch):
    def change(task, phase):
        adds = phase is Phase.FORWARD and task.call and task.call.node.op == "add"
        return [replace(task, reuses=task.inputs[0]) if adds else task]

    after_pass(patch, "in_place", change)


@fault("dropout")
def recompute_drops_out_at_another_rate(patch):
    def change(task, phase):
        if not (task.recomputed and task.call and task.call.node.op == "dropout"):
            return [task]
        node = task.call.node
        again = replace(node, attrs={**node.attrs, "rate": 1.5 * node.attrs["rate"]})
        return [replace(task, call=task.call._replace(node=again))]

    after_pass(patch, "recompute", change)


# Schedules and the order of a step


@fault("dp")
def micro_batch_k_reads_the_data_of_k_modulo_2(patch):
    wrap(patch, Machine, "_feed", lambda original, machine, stage, index: original(machine, stage, index % 2))


@fault("pipeline", "never runs")
def the_last_backward_is_left_out(patch):
    change_schedule(patch, lambda stage, actions: actions[:-1])


@fault("pipeline", "deadlock")
def the_last_stage_waits_for_all_forwards(patch):
    change_schedule(patch, lambda stage, actions: sorted(actions) if stage == 3 else actions)


@fault("zero-bubble", "out of turn")
def a_weight_gradient_comes_before_its_backward(patch):
    change_schedule(patch, lambda stage, actions: [actions[-1], *actions[:-1]])


@fault("interleaved", "deadlock")
def an_interleaved_stage_starts_with_its_later_chunk(patch):
    change_schedule(patch, lambda stage, actions: [actions[4], *actions[:4], *actions[5:]])


@fault("dp", "step 2")
def accumulators_are_not_cleared_between_steps(patch):
    def begin(original, machine, batch):
        sums = [
            x
            for stage in machine.stages
            for (_, slot), s in stage.state.items()
            if slot == "accumulator"
            for x in s.pieces
        ]
        before = [x.copy() for x in sums]
        original(machine, batch)
        for x, old in zip(sums, before):
            x[...] = old

    wrap(patch, Machine, "begin", begin)


@fault("dp", "step 2")
def adam_never_counts_past_its_first_step(patch):
    wrap(patch, optimizers.Adam, "apply", lambda original, adam, step, *arrays: original(adam, 1, *arrays))


# Collectives


@fault("dp")
def only_the_first_and_the_last_rank_are_reduced(patch):
    def ends(original, step, pieces, *rest):
        return original(step, [x if at in (0, len(pieces) - 1) else 0 * x for at, x in enumerate(pieces)], *rest)

    change_collective(patch, "all_reduce", ends)


@fault("ring")
def the_ring_passes_the_wrong_way(patch):
    wrap(patch, ring, "groups_of", lambda original, *args: [group[::-1] for group in original(*args)])


@fault("ring")
def the_ring_averages_its_hops(patch):
    wrap(
        patch,
        ring,
        "merge_attention",
        lambda original, local_op, a, b: ((a[0] + b[0]) / 2, original(local_op, a, b)[1]),
    )


@fault("zero-3")
def an_all_gather_swaps_its_last_two_pieces(patch):
    def swapped(original, step, pieces, *rest):
        return original(step, [pieces[0], *pieces[:0:-1]], *rest)

    change_collective(patch, "all_gather", swapped)


@fault("sequence parallel")
def a_reduce_scatter_gives_each_rank_its_neighbours_piece(patch):
    def rotated(original, *args):
        pieces, elements = original(*args)
        return [*pieces[1:], pieces[0]], elements

    change_collective(patch, "reduce_scatter", rotated)


@fault("all-to-all")
def an_all_to_all_swaps_its_last_two_senders(patch):
    def swapped(original, step, pieces, *rest):
        return original(step, [pieces[0], *pieces[:0:-1]], *rest)

    change_collective(patch, "all_to_all", swapped)


@fault("zero-1", "were priced")
def an_all_gather_sends_twice_what_was_priced(patch):
    def doubled(original, *args):
        pieces, elements = original(*args)
        return pieces, 2 * elements

    change_collective(patch, "all_gather", doubled)
