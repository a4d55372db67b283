"""`propagate`, and the parallel computation graph that it shows."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from cluster_specs.inputs.errors import InputError
from planner.graph.ir import BATCH, Graph, Node, Sizes, Tensor
from planner.sharding.pins import GivenLayout, resolve_pins
from planner.sharding.propagation import Seed, complete
from planner.sharding.sharding import Sharding
from spmd_rules import Mesh, TensorSpec
from spmd_rules.layout import Layout
from spmd_rules.resharding import reshard_path


class Reshard(NamedTuple):
    """One step in the forward pass. `source` and `target` are in the layout notation."""

    tensor: str
    kind: str
    axes: tuple[str, ...]
    source: str
    target: str


def notation(tensor: Tensor, layout: Layout) -> str:
    return layout.notation([len(dim) for dim in tensor.dims])


@dataclass(frozen=True, repr=False)
class ParallelGraph:
    """`result[name]` is a tensor's `TensorSpec`; printing the result lists every op and reshard in order."""

    _sharding: Sharding
    _sizes: Sizes

    def __getitem__(self, name: str) -> TensorSpec:
        return self.layouts[name]

    @property
    def layouts(self) -> dict[str, TensorSpec]:
        sharding, specs = self._sharding, dict[str, TensorSpec]()
        for tensor in sharding.graph.tensors.values():
            factors = [len(dim) for dim in tensor.dims]
            spec = TensorSpec.of(tensor.shape(self._sizes), sharding.layout(tensor), factors, sharding.mesh)
            specs |= dict.fromkeys(sharding.graph.names_of(tensor), spec)
        return specs

    @property
    def reshards(self) -> list[Reshard]:
        """The reshards of the forward pass. Those of a repeated block are listed once, with `{i}` in their names."""
        return [entry for entry in self._walk() if isinstance(entry, Reshard)]

    def __repr__(self) -> str:
        lines = []
        for entry in self._walk():
            if isinstance(entry, Reshard):
                lines.append(
                    f"    {entry.kind}({', '.join(entry.axes)}) {entry.tensor}: {entry.source} -> {entry.target}"
                )
            else:
                layouts = self._sharding.layouts(entry)
                inputs = ", ".join(f"{t.name} {notation(t, x)}" for t, x in zip(entry.inputs, layouts.inputs))
                lines.append(f"{entry.name} {notation(entry.outputs[0], layouts.outputs[0])} = {entry.op}({inputs})")
        return "\n".join(lines)

    def _walk(self) -> Iterator[Node | Reshard]:
        sharding = self._sharding
        reached: set[tuple[Tensor, Layout]] = set()

        def steps(tensor: Tensor, source: Layout, target: Layout) -> Iterator[Reshard]:
            for step in reshard_path(source, target, sharding.mesh):
                if (tensor, step.target) not in reached:
                    reached.add((tensor, step.target))
                    before, after = notation(tensor, step.source), notation(tensor, step.target)
                    yield Reshard(tensor.name, step.kind, step.axes, before, after)

        for node in sharding.graph.nodes:
            layouts = sharding.layouts(node)
            for tensor, needed in zip(node.inputs, layouts.inputs):
                yield from steps(tensor, sharding.layout(tensor), needed)
            yield node
            for tensor, made in zip(node.outputs, layouts.outputs):
                yield from steps(tensor, made, sharding.layout(tensor))


def propagate(model: Graph, mesh: Mesh, pins: Mapping[str, GivenLayout]) -> ParallelGraph:
    """Complete every tensor's layout from the pinned ones. Where pins compete for an op, a weight's wins."""
    if not (isinstance(model, Graph) and isinstance(mesh, Mesh)):
        raise InputError(
            "propagate takes a model from load_model, and a mesh such as Mesh((2, 4), names=('dp', 'tp'))."
        )
    sizes = dict(model.sizes)
    if model.example_batch is None:
        sizes[BATCH] = mesh.size(mesh.names)
    held = {tensor: pin.layout for tensor, pin in resolve_pins(model, mesh, sizes, pins).items()}
    seeds = [
        Seed(tensor, axis, next((slot for slot, axes in enumerate(layout.cuts) if axis in axes), None))
        for tensor, layout in held.items()
        for axis in mesh.names
    ]
    first = [seed for seed in seeds if seed.tensor.kind == "parameter" or seed.slot is None]
    return ParallelGraph(complete(model, mesh, sizes, [first, seeds], held), sizes)
