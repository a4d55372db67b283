"""Devices arranged on named axes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import product
from math import prod
from numbers import Integral

from spmd_rules.errors import ShardingError, suggest

Axes = tuple[str, ...]
Coordinates = Mapping[str, int]


class Mesh:
    """A grid of devices, slowest axis first. Axes are named "0", "1", ... unless `names` is given.

    `groups` gives further names to tuples of axes, such as `{"tp": ("tp0", "tp1")}`.
    """

    def __init__(
        self,
        shape: Sequence[int],
        names: Sequence[str] | None = None,
        groups: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        if not isinstance(shape, Iterable) or not all(isinstance(size, Integral) and size > 0 for size in shape):
            raise ShardingError(f"a mesh's shape is a tuple of positive integers, not {shape!r}")
        self.shape = tuple(map(int, shape))
        self.names = tuple(map(str, range(len(shape)) if names is None else names))
        if len(set(self.names)) != len(self.names) or len(self.names) != len(self.shape):
            raise ShardingError(f"a mesh of shape {self.shape} needs one distinct name an axis, not {self.names}")
        self.sizes = dict(zip(self.names, self.shape))
        self.groups = {name: tuple(axes) for name, axes in (groups or {}).items()}
        if strays := {axis for axes in self.groups.values() for axis in axes} - set(self.names):
            raise ShardingError(f"groups name axes that the mesh lacks: {', '.join(sorted(strays))}")
        self._key = (self.shape, self.names, tuple(sorted(self.groups.items())))
        self._hash = hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mesh) and self._key == other._key

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return f"Mesh({self.shape}, names={self.names})"

    def axes(self, name: str) -> Axes:
        """Return the axes that a group's name or an axis's name stands for."""
        if name in self.groups:
            return self.groups[name]
        if name in self.sizes:
            return (name,)
        raise ShardingError(f"the mesh has no axis {name!r}; {suggest(name, {*self.groups, *self.names})}")

    def size(self, axes: Iterable[str]) -> int:
        size = 1
        for axis in axes:  # several times as fast as prod, and the search calls this millions of times
            size *= self.sizes[axis]
        return size

    def stride(self, axis: str) -> int:
        """Return the difference in rank between neighbours along an axis."""
        return prod(self.shape[self.names.index(axis) + 1 :])

    def devices(self) -> Iterator[dict[str, int]]:
        """Yield each device's coordinates, in the order of ranks."""
        return (dict(zip(self.names, point)) for point in product(*map(range, self.shape)))

    def index(self, axes: Iterable[str], device: Coordinates) -> int:
        """Return a device's position among those that differ from it only along `axes`."""
        position = 0
        for axis in axes:
            position = position * self.sizes[axis] + device[axis]
        return position

    def piece(self, size: int, axes: Axes, device: Coordinates) -> range:
        """Return the indices that a device holds of `size` cut over `axes`. Pieces differ in length by at most one."""
        position, parts = self.index(axes, device), self.size(axes)
        return range(position * size // parts, (position + 1) * size // parts)
