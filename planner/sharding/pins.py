"""Layouts that the user gives to tensors, by name."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple

from cluster_specs.inputs.errors import InputError, did_you_mean
from planner.graph.ir import BATCH, Graph, Sizes, Tensor
from planner.ops.analysis import whole_factors
from spmd_rules import Mesh, ShardingError, TensorSpec
from spmd_rules.layout import Layout, WrittenLayout, parse_layout
from spmd_rules.mesh import Axes

GivenLayout = str | tuple[int | tuple[int, ...], ...] | TensorSpec
"""In the notation, as a dims_mapping, or as a spec."""


class Pin(NamedTuple):
    pattern: str
    layout: Layout


def pinned_tensors(graph: Graph, pattern: str) -> list[Tensor]:
    """Find a pattern's tensors. The repeats of a block share one layout, so naming one names all."""
    names = {name: tensor for tensor in graph.tensors.values() for name in (tensor.name, *graph.names_of(tensor))}
    names |= {alias: names[name] for alias, name in graph.aliases.items() if name in names}
    found = [tensor for name, tensor in names.items() if name == pattern or fnmatchcase(name, pattern)]
    if not found:
        raise InputError(f"the pin {pattern!r} matches no tensor of {graph.name}.{did_you_mean(pattern, names)}")
    return list(dict.fromkeys(found))


def resolve_pins(graph: Graph, mesh: Mesh, sizes: Sizes, pins: Mapping[str, GivenLayout]) -> dict[Tensor, Pin]:
    resolved: dict[Tensor, Pin] = {}
    for pattern, given in pins.items():
        for tensor in pinned_tensors(graph, pattern):
            try:
                layout = _on_factors(graph, tensor, _written(given, tensor.shape(sizes), mesh), mesh, sizes)
            except ShardingError as error:
                raise InputError(f"the pin {pattern}={given} on {tensor.name}: {error}") from None
            earlier = resolved.setdefault(graph.anchor.get(tensor, tensor), Pin(pattern, layout))
            if earlier.layout != layout:
                raise InputError(
                    f"the pins {earlier.pattern}={pins[earlier.pattern]} and {pattern}={given} contradict each other "
                    f"on {tensor.name}."
                )
    return resolved


def _written(given: GivenLayout, shape: tuple[int, ...], mesh: Mesh) -> WrittenLayout:
    if isinstance(given, str):
        return parse_layout(given, mesh)
    layout = (given if isinstance(given, TensorSpec) else TensorSpec(shape, given)).layout(mesh)
    return WrittenLayout(tuple((axes,) for axes in layout.cuts), layout.partial, layout.partial_op)


def _on_factors(graph: Graph, tensor: Tensor, written: WrittenLayout, mesh: Mesh, sizes: Sizes) -> Layout:
    if len(written.dims) != len(tensor.dims):
        raise ShardingError(f"it has {len(written.dims)} dimensions, but the tensor has {len(tensor.dims)}")
    if written.partial and (tensor not in graph.producer or not tensor.is_float or written.partial_op != "sum"):
        raise ShardingError("only a computed tensor of floats can be held as partial, and only as a sum")
    cuts: list[Axes] = []
    for factors, entries in zip(tensor.dims, written.dims):
        if len(entries) not in (1, len(factors)):
            raise ShardingError(f"a dimension has {len(factors)} factors, not {len(entries)}")
        dealt = list(entries) if len(entries) == len(factors) else _dealt(graph, factors, entries[0], mesh, sizes)
        for factor, axes in zip(factors, dealt):
            if mesh.size(axes) > sizes[factor] and (factor != BATCH or graph.example_batch):
                raise ShardingError(f"a size of {sizes[factor]} cannot be cut into {mesh.size(axes)} pieces")
        cuts += dealt
    return Layout(tuple(cuts), written.partial, written.partial_op)


def _dealt(graph: Graph, factors: tuple[str, ...], axes: Axes, mesh: Mesh, sizes: Sizes) -> list[Axes]:
    """Give each axis that cuts a dimension to the factor that suits the ops, such as the heads of a fused QKV."""
    if axes and not factors:
        raise ShardingError("a dimension of size 1 cannot be cut")
    cuts: list[Axes] = [()] * len(factors)
    for axis in axes:
        parts = [mesh.size((*cut, axis)) for cut in cuts]
        faults = [
            (f != BATCH and n > sizes[f], f in whole_factors(graph), f != BATCH and sizes[f] % n > 0)
            for f, n in zip(factors, parts)
        ]
        cuts[faults.index(min(faults))] += (axis,)
    return cuts
