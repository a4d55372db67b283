"""From a capture to a graph."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from cluster_specs.inputs.errors import InputError, warn
from planner.graph.ir import BATCH, SEQ, Graph
from planner.models.capture import attention, convolutions, losses, norms, rotary, tidying
from planner.models.capture.blocks import divide
from planner.models.capture.constants import ConstantFolder
from planner.models.capture.flat import Capture, Value
from planner.models.capture.flow import Flow
from planner.models.capture.repeats import Fold, find_folds
from planner.models.capture.rewriting import Pattern, Rewriter
from planner.models.capture.stacks import Stack, Unmarker, stacks_between
from planner.models.capture.tokens import token_relabeler
from planner.models.capture.widening import Widener
from planner.models.capture.writing import Writer
from planner.ops import OPS
from planner.ops.analysis import can_cut_context, mixes_samples
from planner.ops.opaque import opaque_warning

# Each pattern with the ops that it is tried on, in this order.
_PATTERNS: list[tuple[Pattern, Sequence[str]]] = [
    (
        tidying.without_effect,
        (*tidying.RESHAPES, "expand", "slice", "concat", "cast", "scale", "shift", "power", "dropout"),
    ),
    (tidying.merged_reshapes, tidying.RESHAPES),
    (tidying.part_of_concat, ("slice",)),
    (tidying.merged_transposes, ("transpose",)),
    (tidying.transposed_weight, ("matmul",)),
    (tidying.late_expansion, [name for name, op in OPS.items() if op.elementwise and name != "dropout"]),
    (tidying.with_number, ("add", "sub", "mul", "div")),
    (tidying.named_power, ("power",)),
    (tidying.self_product, ("mul",)),
    (tidying.inverse_root, ("div", "reciprocal")),
    (tidying.unshifted_softmax, ("softmax",)),
    (norms.rms_norm, ("mul",)),
    (norms.norm_weight, ("mul", "add")),
    (norms.activation, ("mul", "scale")),
    (rotary.rotary_as_sum, ("add",)),
    (rotary.rotary_as_halves, ("concat",)),
    (rotary.rotary_as_pairs, ("concat",)),
    (convolutions.padded_and_trimmed, ("slice",)),
    (losses.sum_over_count, ("scale",)),
    (losses.ratio_of_sums, ("div",)),
    (attention.plain_attention, ("matmul",)),
    (attention.lean_attention, ("attention",)),
]
_PATTERNS_OF = {op: [pattern for pattern, ops in _PATTERNS if op in ops] for op in OPS}


def to_graph(capture: Capture, outputs: Sequence[Value], name: str, loss: str, rename: bool = False) -> Graph:
    """Build the graph, with the loss on the first output.

    Layers that repeat become one block, if their parameters' names differ by a number alone. With `rename` they do so
    in any case, and the names that had to go become aliases.
    """
    if not capture.inputs or not capture.inputs[0].shape or not outputs:
        raise InputError(f"{name}: a model needs an output, and a first input whose first dimension is the batch.")
    samples = capture.inputs[0].shape[0]
    length = next((value.shape[1] for value in capture.inputs if len(value.shape) > 1), 0)
    for rewriter in (Rewriter(_PATTERNS_OF), ConstantFolder(_PATTERNS_OF, samples, length)):
        capture, outputs = rewriter, rewriter.replay(capture, outputs)

    def written(capture: Capture, outputs: Sequence[Value]) -> Graph:
        graph, writer = drafted(capture, outputs)
        if not can_cut_context(graph) and (relabeler := token_relabeler(graph, writer.tensor_of)):
            relabeled, _ = drafted(relabeler, relabeler.replay(capture, outputs), by_attention=True)
            return relabeled if can_cut_context(relabeled) else graph
        return graph

    def drafted(marked: Capture, outputs: Sequence[Value], by_attention: bool = False) -> tuple[Graph, Writer]:
        capture = Unmarker()
        outputs = capture.unmarked(marked, outputs)
        flow = Flow(capture.needed(outputs), capture.inputs, outputs)
        stacks = stacks_between(flow, capture.spans)
        folds = find_folds(flow, rename, [one for stack in stacks for one in stack.folds])
        writer = Writer(name, capture, by_attention)
        repeated: list[Fold | Stack] = [*folds, *stacks]
        for block in divide(flow, sorted(repeated, key=lambda one: one.start)):
            writer.write(block)
        renamed = {old: new for found in folds for old, new in found.aliases.items()}
        graph = writer.build([writer.ref(value) for value in outputs], loss, aliases=renamed)
        interleaved = frozenset(one.name for stack in stacks if stack.interleaved for one in stack.folds)
        # Only tokens are counted anew for another size. Samples would be counted from 0 in each micro-batch.
        counted = {factor for node in graph.nodes if node.op == "positions" for factor in node.outputs[0].factors}
        return replace(graph, fixed=graph.fixed | (counted - {SEQ}), interleaved=interleaved), writer

    graph = _from_one_sample(capture, outputs, name, written) if samples == 1 else written(capture, outputs)
    if message := opaque_warning(graph):
        warn(message)
    return graph


def _from_one_sample(capture: Capture, outputs: Sequence[Value], name: str, written: Callable[..., Graph]) -> Graph:
    try:
        wide = Widener()
        wide_outputs = wide.replay(capture, outputs)
    except InputError as error:
        reason: str | None = str(error)
    else:
        graph = written(wide, wide_outputs)
        if not (reason := mixes_samples(graph)):
            return replace(graph, sizes={**graph.sizes, BATCH: 1}, example_batch=1)
    raise InputError(f"{name}: its batch of 1 cannot be followed ({reason}). Export it with a batch of 2 or more.")
