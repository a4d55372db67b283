"""Exporting a module, whether its weights are real or on the meta device."""

import inspect
import logging
import os
import re
import traceback
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stderr, suppress
from dataclasses import replace
from functools import lru_cache
from io import StringIO
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils._pytree import tree_leaves, tree_map_only

from cluster_specs.inputs.errors import InputError, InputWarning
from planner.graph.ir import BATCH, SEQ, Graph, Tensor
from planner.models.pytorch.distinct_layers import first_of_each_kind, stacks_of
from planner.models.pytorch.experts import plannable_experts
from planner.models.pytorch.mixers import plannable_mixers
from planner.models.pytorch.programs import State, graph_of, state_of
from planner.ops.analysis import sequence_length

_DATA_DEPENDENT = (GuardOnDataDependentSymNode, DataDependentOutputException, DynamicOutputShapeException)
_LONGEST_EXPORT = 8192  # tokens; masks are looked at in full


def graph_of_module(
    module: torch.nn.Module,
    example: Any,
    name: str,
    loss: str | None,
    outputs: int | None = None,
    keep_batch: bool = True,
    origin: Mapping[str, Any] | None = None,
    holds_unused: bool = False,
) -> Graph:
    """`example` is a tensor, a tuple of arguments or a dict of keywords. With `keep_batch` it is the default batch."""
    given = ((), dict(example)) if isinstance(example, Mapping) else (_as_tuple(example), {})
    tensors = [leaf for leaf in tree_leaves(given) if isinstance(leaf, torch.Tensor)]
    if not tensors or not tensors[0].shape or any(0 in tensor.shape for tensor in tensors):
        raise InputError(f"{name}: example_inputs must hold tensors that are not empty, with the batch first.")
    shapes = [tuple(tensor.shape) for tensor in tensors]
    # A dimension of size 1 cannot be followed, so a single sample is exported as two.
    if (samples := shapes[0][0]) == 1:
        shapes = [(2, *shape[1:]) if shape[:1] == (1,) else shape for shape in shapes]

    stacks = stacks_of(module)

    def translated(shapes: list[tuple[int, ...]]) -> Graph:
        if stacks:
            with suppress(InputError):  # exporting it whole either succeeds, or says what is wrong with the model
                with first_of_each_kind(module, stacks):
                    program, state = _export(module, given, shapes, name)
                return graph_of(program, state, name, loss, outputs, holds_unused)
            stacks.clear()
        return graph_of(*_export(module, given, shapes, name), name, loss, outputs, holds_unused)

    def exported(shapes: list[tuple[int, ...]]) -> Graph:
        with torch.device("cpu"):  # the caller may still be inside `torch.device("meta")`
            graph = _with_length(translated(shapes))
        is_given = any(_token_axes(x, graph) for x in graph.inputs) and sequence_length(graph) == graph.sizes[SEQ]
        batch, length = shapes[0][0], graph.sizes[SEQ] if is_given else None
        return replace(
            graph,
            example_batch=batch if BATCH in graph.fixed else samples if keep_batch else None,
            origin=origin or {"kind": "module"},
            at_length=(lambda length: again(batch, length)) if length else None,
            at_batch=(lambda batch: again(batch, length)) if BATCH in graph.fixed else None,
        )

    @lru_cache(maxsize=8)
    def again(batch: int, length: int | None) -> Graph:
        shown = length if not length or SEQ in first.fixed else max(2, min(length, _LONGEST_EXPORT))
        resized = [_at_length(tensor, first, shown) for tensor in first.inputs]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", InputWarning)  # they were given the first time
            graph = exported([(batch, *shape[1:]) if shape[:1] == shapes[0][:1] else shape for shape in resized])
        if not length or (shown == length and graph.sizes.get(SEQ, length) == length):
            return graph
        if graph.sizes.get(SEQ) != shown or SEQ in graph.fixed:
            raise InputError(f"seq_len: {name} does not keep a sequence of {length} tokens. Try another length.")
        return replace(graph, sizes={**graph.sizes, SEQ: length})

    first = exported(shapes)
    return first


def _with_length(graph: Graph) -> Graph:
    """Give a language model a length even if it regroups its tokens. No tensor has that factor, so none is sharded."""
    ids, scores = graph.inputs[0].shape(graph.sizes), graph.outputs[0].shape(graph.sizes)
    scores_tokens = graph.inputs[0].dtype == "int64" and len(ids) == 2 and scores[:-1] == ids
    if SEQ in graph.sizes or not scores_tokens or graph.loss_name != "cross_entropy":
        return graph
    return replace(graph, sizes={**graph.sizes, SEQ: ids[1]}, fixed=graph.fixed | {SEQ})


def _token_axes(tensor: Tensor, graph: Graph) -> list[int]:
    """Find an input's axes of tokens. Ids as long as the sequence count even if they are only read shifted."""
    alike = SEQ in graph.sizes and tensor.dtype == "int64" and tensor.shape(graph.sizes)[1:] == (graph.sizes[SEQ],)
    return [1] if alike else [axis for axis, dim in enumerate(tensor.dims) if SEQ in dim]


def _at_length(tensor: Tensor, graph: Graph, length: int | None) -> tuple[int, ...]:
    axes, shape = _token_axes(tensor, graph), tensor.shape(graph.sizes)
    return tuple(
        size // graph.sizes[SEQ] * length if length and axis in axes else size for axis, size in enumerate(shape)
    )


def _as_tuple(example: Any) -> tuple[Any, ...]:
    return tuple(example) if isinstance(example, list | tuple) else (example,)


def _export(module: torch.nn.Module, given: Any, shapes: list[tuple[int, ...]], name: str) -> tuple[Any, State]:
    sizes = iter(shapes)
    device = next((weight.device for weight in module.parameters() if not weight.is_meta), torch.device("cpu"))
    args, kwargs = tree_map_only(torch.Tensor, lambda x: torch.empty(next(sizes), dtype=x.dtype, device=device), given)
    if hasattr(module, "main_input_name") and "use_cache" in inspect.signature(module.forward).parameters:
        kwargs.setdefault("use_cache", False)  # a model of transformers would return its cache
    try:
        with (
            _off_the_meta_device(module, device) as meta,
            _quietly(),
            torch.enable_grad(),
            plannable_experts(module),
            plannable_mixers(module),
            _without_caches(module),
            patch.object(torch.distributions.Distribution, "_validate_args", False),  # its checks read the data
        ):
            program = torch.export.export(module, args, kwargs, strict=False)
    except Exception as error:  # the model's own code runs, and may raise anything
        raise InputError(f"{name}: {_why_not_exported(error, shapes)}") from error
    return program, {**state_of(program), **meta, **_rebuilt_buffers(module)}


def _why_not_exported(error: Exception, shapes: list[tuple[int, ...]]) -> str:
    """Name the last line of the model's own code that ran."""
    libraries = tuple(f"{Path(file).parent}{os.sep}" for file in (torch.__file__, __file__))
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if frame.line and not frame.filename.startswith(libraries)]
    place = f" at line {own[-1].lineno} of {Path(own[-1].filename).name}, `{own[-1].line}`" if own else ""
    if isinstance(error, _DATA_DEPENDENT):
        return (
            f"a branch or a shape depends on the data{place}, so its cost cannot be known beforehand. "
            "Give a module that does this step with masks or torch.where."
        )
    return f"torch.export failed for inputs of the shapes {shapes}{place}: {first_line(error)} Check these inputs."


@contextmanager
def _quietly() -> Iterator[None]:
    """Silence PyTorch, which warns, prints and logs tracebacks of what we report in one line."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            yield
    finally:
        logging.disable(level)


@contextmanager
def _without_caches(module: torch.nn.Module) -> Iterator[None]:
    """Switch `use_cache` off in the config of each model of transformers, also where it is part of another module."""
    configs = [
        vars(part)["config"] for part in module.modules() if hasattr(part, "main_input_name") and "config" in vars(part)
    ]
    with ExitStack() as patches:
        for config in configs:
            if vars(config).get("use_cache"):
                patches.enter_context(patch.dict(vars(config), use_cache=False))
        yield


def first_line(error: BaseException) -> str:
    """Return an error's type and first line. If that line ends in a colon, the next has the cause and is kept too."""
    line = re.sub(r":\s*\n\s*", ": ", str(error).strip()).partition("\n")[0]
    return f"{type(error).__name__}: {line[:300].rstrip('.')}."


@contextmanager
def _off_the_meta_device(module: torch.nn.Module, device: torch.device) -> Iterator[State]:
    """Replace each meta weight by a broadcast real zero, so that constants made on its device keep their values."""
    places = [
        (f"{path}.{key}" if path else key, holder, key, tensor)
        for path, part in module.named_modules(remove_duplicate=False)
        for holder in (part._parameters, part._buffers, vars(part))
        for key, tensor in holder.items()
        if isinstance(tensor, torch.Tensor) and tensor.is_meta
    ]
    stand_ins: dict[int, Any] = {}
    try:
        for _, holder, key, tensor in places:
            if isinstance(tensor, torch.nn.Parameter):
                zero = torch.zeros((), dtype=tensor.dtype, device=device).expand(tensor.shape)
                stand_in: torch.Tensor = torch.nn.Parameter(zero, tensor.requires_grad)
            else:  # a buffer may be written to
                stand_in = torch.empty_like(tensor, device=device)
            holder[key] = stand_ins.setdefault(id(tensor), stand_in)
        yield {name: tensor for name, _, _, tensor in places}
    finally:
        for _, holder, key, tensor in places:
            holder[key] = tensor


def _rebuilt_buffers(module: torch.nn.Module) -> State:
    """Compute the meta buffers that no checkpoint holds, where a model of transformers knows how to.

    Each is given memory for a while, and the modules that hold it are initialised, which leaves meta weights alone.
    """
    parts = dict(module.named_modules())
    lost = {
        f"{path}.{key}".lstrip("."): (part, key, buffer)
        for path, part in parts.items()
        for key, buffer in part._buffers.items()
        if buffer is not None and buffer.is_meta and key in part._non_persistent_buffers_set
    }
    holders = {".".join(name.split(".")[:depth]) for name in lost for depth in range(name.count(".") + 1)}
    owners = [path for path, part in parts.items() if hasattr(part, "main_input_name")]
    rebuilt = set[str]()
    with ExitStack() as patches:
        for part, key, buffer in lost.values():
            blank = torch.full(buffer.shape, torch.nan if buffer.is_floating_point() else 0, dtype=buffer.dtype)
            patches.enter_context(patch.dict(part._buffers, {key: blank}))
        for path in sorted(holders & parts.keys(), reverse=True):
            above = [at for at in owners if not at or f"{path}.".startswith(f"{at}.")]
            if above and all(weight.is_meta for weight in parts[path].parameters()):
                parts[above[-1]]._init_weights(parts[path])
                rebuilt.add(path)
        found = {
            name: getattr(part, key) for name, (part, key, _) in lost.items() if name.rpartition(".")[0] in rebuilt
        }
    return {name: buffer for name, buffer in found.items() if not buffer.is_meta and not buffer.isnan().any()}
