"""Passes that keep a parameter's state, or the activations that a layer saves, in the host's memory."""

from dataclasses import replace

from planner.program.passes.modules import beyond_offloaded_modules
from planner.program.passes.parameters import each_flow
from planner.program.passes.recomputation import redo_when_needed
from planner.program.passes.settings import Settings
from planner.program.tasks import BlockProgram, Flow, Kind, Phase, Role, Task, Value


def offload_state(program: BlockProgram, settings: Settings) -> BlockProgram:
    """The host updates the weights that it keeps. Parameters that it keeps cross its link in each pass."""
    parameters, optimizer = "parameters" in settings.offload, "optimizer" in settings.offload

    def change(flow: Flow) -> Flow:
        accumulator = flow.accumulator
        if not (optimizer if accumulator else parameters):
            return flow._replace(transient=flow.transient or parameters)
        stored = replace(flow.stored, on_host=True)
        # A gradient that ZeRO shards leaves the device with each micro-batch. A whole one waits for the step's end.
        if accumulator and (parameters or settings.zero >= 2) and not flow.deferred:
            accumulator = replace(accumulator, dtype=stored.dtype, on_host=True)
        return flow._replace(stored=stored, accumulator=accumulator, transient=flow.transient or parameters)

    return each_flow(program, change) if parameters or optimizer else program


def offload_activations(program: BlockProgram, settings: Settings) -> BlockProgram:
    """What a layer saves goes to the host after its forward pass, and comes back before its backward pass.

    A trainer whose copies block does that only for the layers that it recomputes, which save just their inputs.
    """
    overlapped = settings.overlaps_activation_offload
    if (
        "activations" not in settings.offload
        or not program.is_layer
        or not (overlapped or settings.recompute == "full")
    ):
        return program
    program = redo_when_needed(program, lambda task: task.is_view)  # or the same bytes would travel twice
    forward, live = program.tasks(Phase.FORWARD), program.liveness.live_after[Phase.FORWARD]
    known = dict.fromkeys((*program.inputs, *(value for task in forward for value in task.outputs)))
    if settings.offloads_by_module:
        live -= {value for task in beyond_offloaded_modules(forward) for value in task.inputs}
    saved = {
        value: replace(value, on_host=True)
        for value in known
        if value in live and value.kind is Kind.VALUE and value.tensor.kind == "activation"
    }

    def copy(source: Value, target: Value, role: Role) -> Task:
        return Task("copy", role, (source,), (target,), overlapped=overlapped)

    return program.with_tasks(
        {
            Phase.FORWARD: (*forward, *(copy(value, away, Role.FORWARD) for value, away in saved.items())),
            Phase.BACKWARD: (
                *(copy(away, value, Role.BACKWARD) for value, away in saved.items()),
                *program.tasks(Phase.BACKWARD),
            ),
        }
    )
