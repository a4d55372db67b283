"""The public view of a sharded tensor: dimensions rather than factors, axis numbers rather than names."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral

from spmd_rules.errors import ShardingError
from spmd_rules.layout import PARTIAL_OPS, Layout, check_axes_once
from spmd_rules.mesh import Mesh

Entry = int | tuple[int, ...]


def _axes_of(entry: int | Sequence[int]) -> tuple[int, ...]:
    axes = tuple(entry) if isinstance(entry, list | tuple) else () if entry == -1 else (entry,)
    if not all(isinstance(axis, Integral) and int(axis) >= 0 for axis in axes):
        raise ShardingError(f"a dims_mapping entry is a mesh axis, -1 or a tuple of axes, not {entry!r}")
    return tuple(map(int, axes))


@dataclass(frozen=True, init=False)
class TensorSpec:
    """A shape, the mesh axes that cut each dimension (slowest first), and those over which the value is partial."""

    shape: tuple[int, ...]
    dims_mapping: tuple[Entry, ...]
    partial: tuple[int, ...]
    partial_op: str | None

    def __init__(
        self,
        shape: Sequence[int],
        dims_mapping: Sequence[int | Sequence[int]] | None = None,
        partial: Sequence[int] = (),
        partial_op: str | None = None,
    ) -> None:
        if not isinstance(shape, Iterable) or not all(isinstance(size, Integral) and size > 0 for size in shape):
            raise ShardingError(f"a shape is a tuple of positive integers, not {shape!r}")
        if not isinstance(dims_mapping, Iterable | None) or not isinstance(partial, Iterable):
            raise ShardingError(f"dims_mapping and partial are tuples, not {dims_mapping!r} and {partial!r}")
        cuts = [()] * len(shape) if dims_mapping is None else [_axes_of(entry) for entry in dims_mapping]
        if len(cuts) != len(shape):
            raise ShardingError(f"dims_mapping {dims_mapping} needs one entry for each dimension of {tuple(shape)}")
        if partial_op not in (None, *PARTIAL_OPS):
            raise ShardingError(f"partial_op is one of {', '.join(PARTIAL_OPS)}, not {partial_op!r}")
        pending = tuple(sorted(_axes_of(tuple(partial))))
        check_axes_once([*sum(cuts, ()), *pending], f"dims_mapping {dims_mapping} with partial {pending}")
        mapping = tuple(axes if len(axes) > 1 else axes[0] if axes else -1 for axes in cuts)
        object.__setattr__(self, "shape", tuple(map(int, shape)))
        object.__setattr__(self, "dims_mapping", mapping)
        object.__setattr__(self, "partial", pending)
        object.__setattr__(self, "partial_op", (partial_op or "sum") if pending else None)

    @classmethod
    def of(cls, shape: Sequence[int], layout: Layout, factors_per_dim: Sequence[int], mesh: Mesh) -> "TensorSpec":
        cuts = iter(layout.cuts)
        mapping = [[mesh.names.index(axis) for _ in range(count) for axis in next(cuts)] for count in factors_per_dim]
        return cls(shape, mapping, [mesh.names.index(axis) for axis in layout.partial], layout.partial_op)

    def layout(self, mesh: Mesh) -> Layout:
        """Return the layout with one factor for each dimension."""

        def names(entry: Entry) -> tuple[str, ...]:
            if any(axis >= len(mesh.shape) for axis in _axes_of(entry)):
                raise ShardingError(f"{self} names an axis that a mesh of shape {mesh.shape} lacks")
            return tuple(mesh.names[axis] for axis in _axes_of(entry))

        return Layout(tuple(map(names, self.dims_mapping))).with_partial(names(self.partial), self.partial_op or "sum")

    def piece(self, mesh: Mesh, device: Sequence[int]) -> tuple[range, ...]:
        """Return the indices that the device at these coordinates holds, as one range for each dimension."""
        if len(device) != len(mesh.shape) or not all(0 <= at < size for at, size in zip(device, mesh.shape)):
            raise ShardingError(f"a mesh of shape {mesh.shape} has no device {tuple(device)}")
        coordinates = dict(zip(mesh.names, device))
        return tuple(mesh.piece(size, axes, coordinates) for size, axes in zip(self.shape, self.layout(mesh).cuts))
