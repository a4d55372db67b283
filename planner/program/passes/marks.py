"""Passes that change no values, but say how tasks run."""

from collections.abc import Callable
from dataclasses import replace

from planner.ops import OPS
from planner.program.passes.settings import Settings
from planner.program.tasks import MICRO_BATCH_PHASES, BlockProgram, Task


def _each_task(program: BlockProgram, change: Callable[[Task], Task]) -> BlockProgram:
    return program.with_tasks({phase: map(change, tasks) for phase, tasks in program.phases.items()})


def overlap(program: BlockProgram, settings: Settings) -> BlockProgram:
    """The collectives of parameters and their gradients run beside the compute, as do their copies to the host.

    Those copies ride on the collectives' stream, so a device that shards with no other waits for them.
    """

    def marked(task: Task) -> Task:
        moves = program.mesh.axes("zero") if task.kind == "copy" else next(task.leaves()).is_collective
        return replace(task, overlapped=True) if moves and task.inputs[0].tensor.kind == "parameter" else task

    return _each_task(program, marked)


def fuse_norms(program: BlockProgram, settings: Settings) -> BlockProgram:
    """Norms, rotary positions and attention's softmax are one kernel each, not chains of PyTorch's primitives."""
    return _each_task(
        program,
        lambda task: replace(task, single_kernel=True) if task.call and OPS[task.call.node.op].unfused else task,
    )


def fuse_loss(program: BlockProgram, settings: Settings) -> BlockProgram:
    """A fused cross-entropy makes no copy of the logits but their gradient. A chunked one is fused in each turn."""

    def marked(task: Task) -> Task:
        if task.loop:
            return replace(task, loop=task.loop._replace(body=_each_task(task.loop.body, marked)))
        return replace(task, single_kernel=True) if task.call and task.call.node.op == "softmax_terms" else task

    return program if settings.loss_kernel == "plain" else _each_task(program, marked)


def capture_graphs(program: BlockProgram, settings: Settings) -> BlockProgram:
    """The passes over a micro-batch are replayed: all of them, those of the layers, or those but for the experts."""
    scope = settings.cuda_graphs
    if scope == "none" or not (scope == "full" or program.is_layer):
        return program

    def marked(task: Task) -> Task:
        return task if scope == "partial" and task.is_routed else replace(task, graphed=True)

    return program.with_tasks({phase: map(marked, program.tasks(phase)) for phase in MICRO_BATCH_PHASES})
