"""Memory that a device must have although no tensor of the program is in it. It counts in the peak, as overhead."""

from math import prod

from costmodel.dispatch import DISPATCHERS
from costmodel.memory import required_nbytes
from costmodel.records import DTYPE_BYTES
from planner.graph.caching import cached_on_owner
from planner.pricing.block_cost import BlockPricer
from planner.pricing.buffers import known_block_memory
from planner.pricing.stage_cost import Held, StageMemory, stage_memory
from planner.pricing.trainer_habits import reserved_logits_nbytes
from planner.pricing.work import nbytes_of, task_work
from planner.program.engine import Engine
from planner.program.program import Program
from planner.program.tasks import BlockProgram, Phase


def required_with_reserves(
    program: Program, stage: int, memory: StageMemory, held: Held, pricer: BlockPricer, engine: Engine
) -> float:
    """Return what a stage needs in the hungriest release of its trainer, with the buffers of its dispatcher."""
    needs_nbytes = [memory.required_nbytes]
    if engine.reserved_loss_copies and stage == program.placement.stage_of[-1]:
        logits_nbytes = reserved_logits_nbytes(program.chunks[-1].segments[-1].program, program.shape_env, engine)
        activation_nbytes = memory.nbytes["activations"] + logits_nbytes
        needs_nbytes.append(required_nbytes(memory.allocated_nbytes + logits_nbytes, engine, activation_nbytes))
    if engine.retains_input_gradients and (retained_nbytes := _retaining_nbytes(program, stage, engine)):
        needs_nbytes.append(stage_memory(held, retained_nbytes, engine, memory.limit_nbytes).required_nbytes)
    buffer_nbytes = max(_dispatcher_nbytes(pricer, block) for block, _ in program.stage_blocks(stage))
    return float(max(needs_nbytes) + buffer_nbytes)


@cached_on_owner
def _dispatcher_nbytes(pricer: BlockPricer, block: BlockProgram) -> float:
    """DeepEP and HybridEP allocate one buffer outside PyTorch, which all layers share."""
    task = next((task for task in block.tasks(Phase.FORWARD) if task.exchange), None)
    if not (task and task.exchange and task.exchange.dispatcher in DISPATCHERS):
        return 0.0
    place, sent = pricer.place, task.inputs[0]
    exchange, *sharing = task_work(task, place).collectives
    token_nbytes = sent.tensor.shape(place.shape_env.sizes)[-1] * DTYPE_BYTES[sent.dtype]
    tokens = exchange.nbytes / (token_nbytes * task.exchange.routing.per_token)
    devices = prod(collective.group.size for collective in (exchange, *sharing))
    nodes = pricer.pricer.cluster.node_groups[0]
    domains = min(devices, 1 + exchange.group.reach // nodes.devices_per_domain)
    return float(token_nbytes * DISPATCHERS[task.exchange.dispatcher].buffered_tokens(tokens, devices, domains))


def _retaining_nbytes(program: Program, stage: int, engine: Engine) -> float:
    """Return the activations at the end of a backward pass that keeps each layer's input and its gradient.

    FSDP did that in measured runs of layers with frozen weights. Today's release does not.
    """

    def retains(block: BlockProgram) -> bool:
        offloads = any(value.on_host for value in block.liveness.live_after[Phase.FORWARD])
        return block.is_layer and not offloads and any(f.transient and not f.accumulator for f in block.flows)

    shape_env, layers = program.shape_env, [(b, count) for b, count in program.stage_blocks(stage) if retains(b)]
    retained = sum(2 * count * nbytes_of(value, shape_env) for block, count in layers for value in block.inputs)
    passing = (known_block_memory(shape_env, block, engine).uses[Phase.BACKWARD].peak_nbytes for block, _ in layers)
    return float(retained + max(passing, default=0.0))
