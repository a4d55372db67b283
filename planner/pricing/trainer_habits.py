"""What a trainer's own code does and holds beyond the program's tasks and buffers."""

from collections.abc import Callable
from typing import NamedTuple

from costmodel.columns import Number, larger, smaller
from costmodel.memory import MemoryUse, in_sequence
from costmodel.records import DTYPE_BYTES, LOW_PRECISION_BYTES, Collective
from costmodel.timeline import Work
from planner.ops import OPS
from planner.ops.local_op import ShapeEnv
from planner.pricing.work import Place, nbytes_of
from planner.program.engine import Engine
from planner.program.tasks import MICRO_BATCH_PHASES, BlockProgram, Phase, Task, Value
from spmd_rules.mesh import Axes

_LOSS_OP = "softmax_terms"
_TILE_OF_LOGITS = 4096 * 32768  # tokens by words, as in TRL
_NIBBLE_NBYTES = 1 / 2
_LOGIT_COPIES = 2  # that the program itself holds at the loss's peak: the fp32 logits and their gradient


class KernelMemory(NamedTuple):
    """What an op's kernels save for the backward pass, and need as workspace in each direction."""

    saved_nbytes: Number = 0.0
    forward_nbytes: Number = 0.0
    backward_nbytes: Number = 0.0


def _loss_memory(task: Task, block: BlockProgram, shape_env: ShapeEnv, engine: Engine) -> KernelMemory | None:
    if engine.tiles_preference_logits and block.preference_logits:
        return None
    parts = shape_env.mesh.size(_vocabulary_axes(task)) if engine.gathers_logits else 1
    plain_copies = engine.loss_copies + (engine.split_loss_copies if _vocabulary_axes(task) else 0)
    copies = (_LOGIT_COPIES + (0 if task.single_kernel else plain_copies)) * parts - _LOGIT_COPIES
    return KernelMemory(backward_nbytes=copies * nbytes_of(task.inputs[0], shape_env))


def reserved_logits_nbytes(block: BlockProgram, shape_env: ShapeEnv, engine: Engine) -> Number:
    losses = [task for task in block.tasks(Phase.FORWARD) if task.call and task.call.node.op == _LOSS_OP]
    return engine.reserved_loss_copies * sum([nbytes_of(t.inputs[0], shape_env) for t in losses if not t.single_kernel])


def _attention_memory(task: Task, block: BlockProgram, shape_env: ShapeEnv, engine: Engine) -> KernelMemory:
    assert task.call
    if not task.call.node.attrs.get("flash", True):
        # Besides those saved, there are the raw scores, and then the gradients of those and of the softmax.
        scores_nbytes = nbytes_of(task.outputs[2], shape_env) * (2 if engine.keeps_fp32 else 1)
        return KernelMemory(scores_nbytes if engine.keeps_fp32 else 0.0, scores_nbytes, 2 * scores_nbytes)
    if task.single_kernel or task.call.ring:
        return KernelMemory()
    # Eager code repeats shared keys and values for each query head, and saves those.
    query_nbytes, key_nbytes = (nbytes_of(value, shape_env) for value in task.inputs[:2])
    return KernelMemory(2 * larger(0.0, query_nbytes - key_nbytes))


def _combine_memory(task: Task, block: BlockProgram, shape_env: ShapeEnv, engine: Engine) -> KernelMemory | None:
    """If the gates scale the experts' activations, their results are not saved. Offloaded ones are gone anyway."""
    saved = block.liveness.live_after[Phase.FORWARD]
    if not engine.gates_before_product or any(value.on_host and value.tensor.density < 1 for value in saved):
        return None
    return KernelMemory(-nbytes_of(task.inputs[0], shape_env))


def _unfused_memory(task: Task, block: BlockProgram, shape_env: ShapeEnv, engine: Engine) -> KernelMemory | None:
    assert task.call
    if task.single_kernel or not (unfused := OPS[task.call.node.op].unfused):
        return None
    elements = shape_env.elements(task.inputs[0].tensor, task.inputs[0].layout)
    saved_nbytes = elements * (unfused.saved_nbytes * (2 if engine.keeps_fp32 else 1))
    if task.is_norm and not any(value.tensor.trainable for value in task.inputs):
        saved_nbytes = saved_nbytes - nbytes_of(task.inputs[0], shape_env)  # only its weight needs the normed tensor
    return KernelMemory(saved_nbytes, backward_nbytes=elements * unfused.backward_nbytes)


_KERNEL_MEMORY: dict[str, Callable[[Task, BlockProgram, ShapeEnv, Engine], KernelMemory | None]] = {
    _LOSS_OP: _loss_memory,
    "attention": _attention_memory,
    "combine": _combine_memory,
}
"""For each op whose kernels are special, a function of its forward task."""


def extra_memory(block: BlockProgram, shape_env: ShapeEnv, engine: Engine) -> dict[Task, MemoryUse]:
    """Find the tasks whose kernels need a workspace, or save more for backward than the program says."""
    calls = [(task, task.call) for phase in MICRO_BATCH_PHASES for task in block.tasks(phase) if task.call]
    # Of an op that is recomputed, only the later run saves anything.
    saving = {call.node: task for task, call in calls if not call.gradient}
    differentiated = {call.node for _, call in calls if call.gradient}
    needs = {
        node: _KERNEL_MEMORY.get(node.op, _unfused_memory)(task, block, shape_env, engine)
        for node, task in saving.items()
    }
    extras = {}
    for task, call in calls:
        if (need := needs.get(call.node)) is None:
            continue
        if call.gradient:
            extras[task] = MemoryUse(need.backward_nbytes, -need.saved_nbytes)
        else:
            saves = task is saving[call.node] and call.node in differentiated
            extras[task] = MemoryUse(need.forward_nbytes + need.saved_nbytes, need.saved_nbytes if saves else 0.0)
    backward = block.tasks(Phase.BACKWARD)

    def hold(nbytes: Number, first: Task, last: Task) -> None:
        for task, change in ((first, nbytes), (last, -nbytes)):
            extras[task] = in_sequence([extras.get(task, MemoryUse()), MemoryUse(change, change)])

    if block.is_layer and len(backward) > 1 and any(flow.transient for flow in block.flows):
        # Under ZeRO-3, the gradients of the layer after this one are still being reduced.
        hold(gathered_nbytes(block, shape_env, only_trained=True), backward[0], backward[-1])
    if block.is_layer and _has_fp32_stream(block) and backward and backward[0].recomputed:
        hold(sum([nbytes_of(value, shape_env) for value in block.inputs]), block.tasks(Phase.FORWARD)[0], backward[-1])
    return extras


def _has_fp32_stream(block: BlockProgram) -> bool:
    """Where autocast meets fp32 norms, what passes between the layers is in fp32, and a checkpoint saves that."""
    casts = {task.outputs[0]: task.inputs[0] for task in block.tasks(Phase.FORWARD) if task.kind == "cast"}
    weights = (value for task in block.tasks(Phase.FORWARD) if task.is_norm for value in task.inputs[1:])
    used = {flow.used for flow in block.flows}
    return any(casts.get(weight) in used and casts[weight].dtype == "fp32" for weight in weights)


def gathered_nbytes(block: BlockProgram, shape_env: ShapeEnv, only_trained: bool = False) -> Number:
    """Return the size of the weights that are gathered anew for each pass."""
    flows = [
        flow
        for flow in block.flows
        if flow.owner and flow.transient and (flow.stored.layout != flow.used.layout or flow.stored.on_host)
    ]
    return sum([nbytes_of(flow.used, shape_env) for flow in flows if flow.accumulator or not only_trained])


def cached_copies_nbytes(block: BlockProgram, shape_env: ShapeEnv) -> Number:
    """Return the size of the quantised weights and their transposes, as far as the program has no state for them."""
    if (precision := shape_env.precision) not in LOW_PRECISION_BYTES:
        return 0.0
    products = [task for task in block.tasks(Phase.FORWARD) if task.call and task.is_product]
    read = {
        value
        for task in products
        if task.call and task.call.node not in shape_env.kept_in_bf16
        for value in task.inputs
    }
    weights = [flow.used for flow in block.flows if flow.owner and not flow.transient and flow.used in read]
    copies = [(weight.like(dtype=precision), 1 if weight.dtype == precision else 2) for weight in weights]
    return sum([count * nbytes_of(copy, shape_env) for copy, count in copies])


def held_nbytes(value: Value, block: BlockProgram, shape_env: ShapeEnv, engine: Engine | None) -> Number:
    """Return how much of a value exists at once."""
    nbytes = nbytes_of(value, shape_env)
    if engine and engine.tiles_preference_logits and value.tensor in block.preference_logits:
        return smaller(nbytes, _TILE_OF_LOGITS * DTYPE_BYTES[value.dtype])
    return nbytes


def unsharded_scales_nbytes(block: BlockProgram, shape_env: ShapeEnv) -> Number:
    """The scales of nf4 weights are no parameters, so they stay whole on each device when the weights do not."""
    nbytes = 0.0
    for flow in block.flows:
        if flow.owner and flow.stored.dtype.startswith("nf4"):
            whole, own = (shape_env.elements(value.tensor, value.layout) for value in (flow.used, flow.stored))
            missing = whole if flow.stored.on_host else whole - own
            nbytes = nbytes + missing * (DTYPE_BYTES[flow.stored.dtype] - _NIBBLE_NBYTES)
    return nbytes


def bucket_nbytes(block: BlockProgram, shape_env: ShapeEnv) -> Number:
    """Return the size of a copy, in the weights' dtype, of the whole gradients that replicas add up."""
    replicas = {*shape_env.mesh.axes("dp"), *shape_env.mesh.axes("cp")}
    flows = [
        f for f in block.flows if f.owner and f.accumulator and replicas.intersection(f.accumulator.layout.partial)
    ]
    return sum([nbytes_of(flow.used, shape_env) for flow in flows if not flow.deferred])


class GatheredLogits(NamedTuple):
    """A loss that gathers the `parts` of the logits, by `work`, and then goes over all of them on every device."""

    loss: Task
    parts: Number
    work: Work

    def widened(self, work: Work) -> Work:
        kernels = [k._replace(nbytes=k.nbytes * self.parts) if k.kind == "memory" else k for k in work.kernels]
        return work._replace(kernels=tuple(kernels))


def gathered_logits(block: BlockProgram, place: Place) -> GatheredLogits | None:
    loss = next((task for task in block.tasks(Phase.FORWARD) if task.call and task.call.node.op == _LOSS_OP), None)
    if not (loss and (axes := _vocabulary_axes(loss))):
        return None
    parts = place.mesh.size(axes)
    gather = Collective("all_gather", parts * nbytes_of(block.inputs[0], place.shape_env), place.group(axes))
    return GatheredLogits(loss, parts, Work(collectives=(gather,)))


def _vocabulary_axes(loss: Task) -> Axes:
    assert loss.call
    return tuple(axis for axis, label in loss.call.strategy if label in loss.call.node.labels("v"))
