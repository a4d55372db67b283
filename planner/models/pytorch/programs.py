"""From an exported program to a graph."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node

from cluster_specs.inputs.errors import InputError, warn
from planner.graph.ir import FLOAT, Array, Graph
from planner.models.build.unused import holding
from planner.models.capture import Capture, Value, to_graph
from planner.models.capture.losses import own_loss
from planner.models.pytorch.complex_numbers import Complex
from planner.models.pytorch.mutations import without_hidden_writes
from planner.models.pytorch.translation import Translator, constant_of, described, size_of, to_numpy

State = Mapping[str, torch.Tensor]
"""A model's parameters, buffers and constants by name. One on the meta device has no values."""

_ROTARY_BASE = 10_000.0
_LOOKUPS = (torch.ops.aten.index.Tensor, torch.ops.aten.gather.default, torch.ops.aten.index_select.default)


class Weights(Mapping[str, Array]):
    """Tensors, as arrays when they are asked for."""

    def __init__(self, tensors: State) -> None:
        self._tensors = tensors

    def __getitem__(self, name: str) -> Array:
        return to_numpy(self._tensors[name])  # type: ignore[no-any-return]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


def state_of(program: ExportedProgram) -> State:
    return {key: x for key, x in {**program.state_dict, **program.constants}.items() if isinstance(x, torch.Tensor)}


def graph_of(
    program: ExportedProgram,
    state: State,
    name: str,
    loss: str | None,
    outputs: int | None = None,
    holds_unused: bool = False,
) -> Graph:
    """Build a program's graph, with only its first `outputs` if given. Unused weights are left out or held."""
    program = without_hidden_writes(program)
    signature, capture = program.graph_signature, Capture()
    sources = _Sources(capture, state, program)
    operands: list[Any] = []
    try:
        for spec, node in zip(signature.input_specs, program.graph.nodes):
            example = node.meta.get("val")
            if spec.kind != InputKind.USER_INPUT:
                operands.append(partial(sources.value, spec.target))
            elif isinstance(example, torch.Tensor):
                operands.append(capture.input(node.name, *described(example)))
            else:
                operands.append(size_of(example))
        mutations = sum(spec.kind != OutputKind.USER_OUTPUT for spec in signature.output_specs)
        results = Translator(capture).run(program.graph_module, operands, outputs, mutations)
    except InputError as error:
        raise InputError(f"{name}{f', in {capture.scope}' if capture.scope else ''}: {error}.") from None
    if any(isinstance(result, Complex) for result in results):
        raise InputError(f"{name}: an output of it is complex. Return it as a pair of real tensors.")
    tensors = list(dict.fromkeys(result for result in results if isinstance(result, Value)))
    if loss in (None, "identity") and (own := own_loss(capture, tensors, _named_losses(program, results))):
        tensors, loss = list(dict.fromkeys([own, *tensors])), "identity"
    graph = to_graph(capture, tensors, name, loss or _usual_loss(capture, tensors))

    used = dict.fromkeys(key for tensor in graph.parameters for key in graph.names_of(tensor))
    if idle := [key for key in map(str, signature.parameters) if sources.first_name[key] not in used]:
        count = sum(state[key].numel() for key in idle if sources.first_name[key] == key)
        fate = "held but not trained" if holds_unused else "left out"
        warn(f"{name}: no output depends on {count:,} parameters, so they are {fate}. The first is {idle[0]}.")
        if holds_unused:
            shapes = {sources.first_name[key]: tuple(state[key].shape) for key in idle}
            graph, used = holding(graph, shapes), used | dict.fromkeys(shapes)
    if sources.guessed:
        warn(
            f"{name}: {sources.guessed[0]} has no values on the meta device, so stand-ins are used. The costs hold; "
            "to train, plan a model whose buffers are real."
        )
    real = not any(state[key].is_meta for key in used)
    return replace(
        graph,
        weights=Weights({key: state[key].detach().clone() for key in used}) if real else None,
        aliases={key: first for key, first in sources.first_name.items() if key != first and first in used},
    )


def _named_losses(program: ExportedProgram, results: list[Any]) -> list[Value]:
    """Find what is returned under the key `loss`, or as an attribute of that name."""
    places = program.call_spec.out_spec.unflatten(range(program.call_spec.out_spec.num_leaves))
    at = places.get("loss") if isinstance(places, Mapping) else getattr(places, "loss", None)
    return [result for place, result in enumerate(results) if place == at and isinstance(result, Value)]


def _is_table(node: Node) -> bool:
    """Tell whether rows are looked up in this tensor, or in one that is computed from it alone."""
    return any(
        user.args[0] is node if user.target in _LOOKUPS else len(user.all_input_nodes) == 1 and _is_table(user)
        for user in node.users
    )


class _Sources:
    """Parameters, buffers and constants. Tied ones are one value, under the first of their names."""

    def __init__(self, capture: Capture, state: State, program: ExportedProgram) -> None:
        self._capture, self._state, specs = capture, state, program.graph_signature.input_specs
        self._nodes = {spec.target: node for spec, node in zip(specs, program.graph.nodes)}
        self._specs = {str(spec.target): spec for spec in specs if spec.target in state}
        first: dict[Any, str] = {}
        self.first_name = {key: first.setdefault(_identity(state[key]), key) for key in self._specs}
        self.guessed: list[str] = []
        self._made = cache(self._make)

    def value(self, name: str | None) -> Value | Complex:
        if name not in self._specs:
            raise InputError(f"{name} is no tensor, so it cannot be planned")
        return self._made(self.first_name[name])

    def _complex_buffer(self, name: str, tensor: torch.Tensor) -> Value | Complex:
        """A complex buffer without values is taken for a table of rotary positions, of tokens by frequencies."""
        if not tensor.is_meta:
            return constant_of(self._capture, tensor)
        self.guessed.append(name)
        count = tensor.shape[-1] if tensor.shape else 1
        angles = np.outer(range(tensor.numel() // count), _usual_frequencies(count))
        return Complex.constant(self._capture, np.exp(1j * angles).reshape(tensor.shape))

    def _make(self, name: str) -> Value | Complex:
        tensor, spec = self._state[name], self._specs[name]
        if tensor.is_complex() and spec.kind != InputKind.PARAMETER:
            return self._complex_buffer(name, tensor)
        shape, dtype = described(tensor)
        init = "normal" if len(shape) > 1 else "zeros" if name.endswith(("bias", "mean")) else "ones"
        if spec.kind == InputKind.PARAMETER:
            if dtype != FLOAT:
                raise InputError(f"the parameter {name} is quantised. Give the model in floats")
            return self._capture.parameter(name, shape, init=init, trainable=tensor.requires_grad)
        # Statistics are state that a checkpoint may replace. Masks, positions and a noise schedule are constants.
        of_a_layer = any(part.isdigit() for part in name.split("."))
        is_state = spec.persistent and len(shape) < 2 and (of_a_layer or not _is_table(self._nodes[name]))
        frequencies = name.endswith("inv_freq") and len(shape) == 1
        if dtype == FLOAT and not frequencies and (tensor.is_meta or is_state):
            return self._capture.parameter(name, shape, init=init, buffer=True)
        if not tensor.is_meta:
            return self._capture.constant(to_numpy(tensor))
        self.guessed.append(name)
        if frequencies:
            return self._capture.constant(_usual_frequencies(shape[0]))
        return self._capture.constant(np.broadcast_to(np.zeros((), dtype), shape))


def _usual_frequencies(count: int) -> Any:
    return _ROTARY_BASE ** -np.linspace(0, 1, count, endpoint=False)


def _identity(tensor: torch.Tensor) -> Any:
    return tensor.untyped_storage()._cdata, tensor.storage_offset(), tensor.shape, tensor.stride()


def _usual_loss(capture: Capture, outputs: list[Value]) -> str:
    """Choose cross-entropy if the model scores each row of its embedding for each token, and otherwise mse."""
    lookups = [step.inputs for step in capture.steps if step.op == "embedding"]
    scores = [(*ids.shape, table.shape[0]) for ids, table in lookups if not ids.static]
    return "cross_entropy" if outputs and outputs[0].shape in scores else "mse"
