"""The table of torch kernels, and what they have in common."""

import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from planner.graph.caching import cached_on_owner
from planner.graph.ir import INDEX
from planner.ops import OPS
from planner.ops.local_op import LocalOp

KERNELS: dict[str, Callable[..., Any]] = {}
"""By op: `kernel(local_op, *inputs)`, on one rank's pieces. Autograd differentiates it, so it needs no residuals."""

Dtypes = Mapping[str, torch.dtype]
"""The torch dtype for each of the program's."""

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32, "int64": torch.int64, "bool": torch.bool}


def run_kernel(local_op: LocalOp, dtypes: Dtypes, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """An op that yields floats computes in the dtype of its result. Indices and conditions stay as they are."""
    node = local_op.node
    declared = [dtypes[local_op.shape_env.dtype(tensor)] for tensor in node.outputs]
    if declared[0].is_floating_point:
        selects = OPS[node.op].lookup or node.op in ("where", "opaque", "rotary") or node.attrs.get("sparse")
        inputs = tuple(x if selects and not x.is_floating_point() else x.to(declared[0]) for x in inputs)
    try:
        results = KERNELS[node.op](local_op, *inputs)
    except NotImplementedError:  # PyTorch has no bf16 kernel for some ops, such as linear algebra and 3-D pooling
        if all(x.dtype != torch.bfloat16 for x in inputs):
            raise
        results = KERNELS[node.op](local_op, *(x.float() if x.dtype == torch.bfloat16 else x for x in inputs))
    return tuple(y.to(dtype) for y, dtype in zip(results if isinstance(results, tuple) else [results], declared))


@cached_on_owner
def positions(local_op: LocalOp, label: str, device: torch.device) -> torch.Tensor:
    """Return the global index of each local position along a label of the op's declaration."""
    return torch.tensor(local_op.index(local_op.node.labels(label)), device=device)


@contextmanager
def seeded(local_op: LocalOp, device: torch.device, block: int = 0) -> Iterator[None]:
    """Make random draws agree between ranks that hold copies, and when the op is run again."""
    rng_context, mesh = local_op.rng_context, local_op.shape_env.mesh
    axes = [axis for label, cut in local_op.cuts.items() if label in local_op.local for axis in cut]
    name, piece = local_op.node.name.replace(INDEX, rng_context.layer), mesh.index(axes, local_op.device or {})
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    state = generator.get_state()
    generator.manual_seed(
        zlib.crc32(f"{rng_context.seed} {rng_context.step} {rng_context.first_sample} {name} {piece} {block}".encode())
    )
    try:
        yield
    finally:
        generator.set_state(state)
