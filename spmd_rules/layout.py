"""How one tensor lies on a mesh, and the notation for it.

[dp, -, tp]            dimension 0 is cut by dp, dimension 2 by tp
[dp*tp, -]             two axes on one dimension, slowest first
[-, (-, tp, -)]        a dimension of three factors, of which the second is cut
[dp, -, -] sum(tp)     the pieces are still to be added up over tp
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from spmd_rules.errors import ShardingError
from spmd_rules.mesh import Axes, Mesh

PARTIAL_OPS = ("sum", "mean", "max")


class Layout(NamedTuple):
    """The mesh axes that cut each factor of a tensor, and the (sorted) axes over which its value is partial."""

    cuts: tuple[Axes, ...]
    partial: Axes = ()
    partial_op: str = "sum"

    @property
    def cut_axes(self) -> Axes:
        return sum(self.cuts, ())

    def reduced(self) -> "Layout":
        return Layout(self.cuts)

    def with_cut(self, slot: int, axes: Axes) -> "Layout":
        return Layout((*self.cuts[:slot], axes, *self.cuts[slot + 1 :]), self.partial, self.partial_op)

    def with_partial(self, axes: Sequence[str], op: str = "sum") -> "Layout":
        return Layout(self.cuts, tuple(sorted(axes)), op if axes else "sum")

    def local_sizes(self, sizes: Sequence[int], mesh: Mesh) -> list[int]:
        """Return the size of each factor in the largest piece, which is what every device is charged for."""
        return [-(-size // mesh.size(axes)) if axes else size for size, axes in zip(sizes, self.cuts)]

    def notation(self, factors_per_dim: Sequence[int]) -> str:
        dims, cuts = [], iter(self.cuts)
        for count in factors_per_dim:
            words = ["*".join(next(cuts)) or "-" for _ in range(count)] or ["-"]
            dims.append(words[0] if set(words[1:]) <= {"-"} else f"({', '.join(words)})")
        pending = f" {self.partial_op}({', '.join(self.partial)})" if self.partial else ""
        return f"[{', '.join(dims)}]{pending}"

    def __str__(self) -> str:
        return self.notation([1] * len(self.cuts))


class WrittenLayout(NamedTuple):
    """A parsed layout. Each dimension has one entry, or one for each of its factors if it was written so."""

    dims: tuple[tuple[Axes, ...], ...]
    partial: Axes
    partial_op: str


_WORD = r"(?:-1?|\w+(?:\*\w+)*)"
_DIM = rf"(?:{_WORD}|\({_WORD}(?:,{_WORD})*\))"
_DIMS = rf"(?:{_DIM}(?:,{_DIM})*)?"
_LAYOUT = re.compile(rf"(?:\[({_DIMS})\]|({_DIMS}))(?:(?<=\])(sum|mean|max)\((\w+(?:,\w+)*)\))?", re.ASCII)


def parse_layout(text: str, mesh: Mesh) -> WrittenLayout:
    """Read the notation. The brackets may be left out if nothing is partial."""
    match = _LAYOUT.fullmatch(re.sub(r"\s*([][(),*])\s*", r"\1", text.strip()))
    if not match or not text.strip():
        raise ShardingError(f"cannot read the layout {text!r}; write a mesh axis or - for each dimension, as in [tp,-]")

    def axes(names: Sequence[str]) -> Axes:
        return tuple(axis for name in names if not name.startswith("-") for axis in mesh.axes(name))

    dims = tuple(
        tuple(axes(word.split("*")) for word in dim.strip("()").split(","))
        for dim in re.findall(_DIM, match[1] or match[2] or "")
    )
    partial = axes(match[4].split(",")) if match[4] else ()
    check_axes_once([axis for dim in dims for cut in dim for axis in cut] + list(partial), text)
    return WrittenLayout(dims, tuple(sorted(partial)), match[3] if partial else "sum")


def check_axes_once(axes: Sequence[object], where: object) -> None:
    for position, axis in enumerate(axes):
        if axis in axes[:position]:
            raise ShardingError(f"mesh axis {axis} is used twice in {where}; an axis can cut one dimension only")
