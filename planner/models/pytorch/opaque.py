"""What can be known of an op that has no row in the table."""

import json
from collections.abc import Mapping, Sequence
from math import copysign, isfinite, isinf
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import FlopCounterMode

from planner.models.capture import Value
from planner.models.capture.flat import HUGE
from planner.ops.torch_calls import admit

_DTYPES = {"float": torch.float32, "int64": torch.int64, "bool": torch.bool}
# Ops of a batch and then weights, which treat each sample by itself.
_PER_SAMPLE = ("conv", "upsample", "pool", "_pad", "pixel_", "im2col", "col2im", "prelu", "one_hot")
# Ops that work along `dim` alone. That an op has such an argument does not show it: `unique` has one.
_ALONG_DIM = """all any argmax argmin argsort cummax cummin cumprod flip glu kthvalue logcumsumexp logsumexp max median
min mode prod roll scatter scatter_add scatter_reduce sort topk linalg_vector_norm unfold"""
_ALSO_POINTWISE = ("floor_divide", "bucketize", "rand_like", "randn_like", "__and__", "__or__", "__xor__")
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")


def describe(
    operator: Any, arguments: Mapping[str, Any], inputs: Sequence[Value], shapes: Sequence[Any]
) -> dict[str, Any]:
    """Make the attributes of the op "opaque". `arguments` are by name, and `inputs` are the tensors among them."""
    attrs = {"rowwise": _rowwise(operator, arguments, inputs, shapes), "flops": _flops(operator, arguments)}
    random = torch.Tag.nondeterministic_seeded in operator.tags
    if operator.overloadpacket.__name__ in _RECURRENT and operator._overloadname == "input":
        attrs |= _recurrent_rows(arguments, inputs, len(shapes))
        random = arguments["train"] and arguments["dropout"] > 0
    plain = tree_map_only(Value, lambda value: {"input": inputs.index(value)}, dict(arguments))
    plain = tree_map_only(float, lambda number: copysign(HUGE, number) if isinf(number) else number, plain)
    if random or not _is_json(plain) or not admit(operator, plain):
        return attrs
    return attrs | {"call": [str(operator), json.loads(json.dumps(plain))]}


def _recurrent_rows(arguments: Mapping[str, Any], inputs: Sequence[Value], results: int) -> dict[str, Any]:
    """States have the batch second, and so has the sequence unless it is `batch_first`."""
    axis, rowwise = 0 if arguments["batch_first"] else 1, [arguments["input"], *tree_leaves(arguments["hx"])]
    return {
        "rowwise": sorted({inputs.index(value) for value in rowwise}),
        "row_axes": [axis, *[1] * (len(inputs) - 1), axis, *[1] * (results - 1)],
    }


def _is_json(item: Any) -> bool:
    if isinstance(item, dict | list | tuple):
        return all(map(_is_json, item.values() if isinstance(item, dict) else item))
    return item is None or isinstance(item, str | int) or (isinstance(item, float) and isfinite(item))


def _rowwise(operator: Any, arguments: Mapping[str, Any], inputs: Sequence[Value], shapes: Sequence[Any]) -> list[int]:
    """Find the inputs that can be sharded along their first dimension, together with the results."""
    name, rank, rows = operator.overloadpacket.__name__, len(shapes[0]), shapes[0][:1]
    if not inputs or not rows or any(shape[:1] != rows for shape in shapes):
        return []
    if torch.Tag.pointwise in operator.tags or name in _ALSO_POINTWISE:
        return [at for at, value in enumerate(inputs) if len(value.shape) == rank and value.shape[:1] == rows]
    if operator.namespace != "aten" or inputs[0].shape[:1] != rows:
        return []
    if name in _ALONG_DIM.split():
        default = next((a.default_value for a in operator._schema.arguments if a.name in ("dim", "dims")), None)
        dim = arguments.get("dim", arguments.get("dims", arguments.get("dimension", default)))
        dims = [dim] if isinstance(dim, int) else dim
        apart = dims and all(axis % len(inputs[0].shape) for axis in dims)
        return list(range(len(inputs))) if apart and all(value.shape[:1] == rows for value in inputs) else []
    if name == "searchsorted":  # each row of the values is looked up in its own sorted row
        return list(range(len(inputs))) if len(inputs[0].shape) > 1 else []
    if name == "pad":
        return [0] if len(arguments["pad"]) < 2 * rank else []
    spatial = next((int(name[at - 1]) for at in range(1, len(name)) if name[at] == "d" and name[at - 1].isdigit()), 0)
    needed = {"pixel_shuffle": 4, "pixel_unshuffle": 4, "im2col": 4, "col2im": 3}.get(
        name, spatial + 2 if spatial else 1
    )
    return [0] if any(part in name for part in _PER_SAMPLE) and len(inputs[0].shape) >= needed else []


def stand_in(value: Value) -> torch.Tensor:
    return torch.empty(value.shape, dtype=_DTYPES[value.dtype], device="meta")


def _flops(operator: Any, arguments: Mapping[str, Any]) -> int:
    if "grouped_mm" in str(operator):  # each row of the tokens meets one expert's matrix
        tokens, experts = list(arguments.values())[:2]
        return int(2 * tokens.shape[0] * experts.shape[-2] * experts.shape[-1])
    try:
        with FlopCounterMode(display=False) as counter:
            operator(**tree_map_only(Value, stand_in, dict(arguments)))
    except (RuntimeError, NotImplementedError):
        return 0
    return int(counter.get_total_flops())
