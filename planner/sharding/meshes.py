"""A plan's mesh: sub-axes, and the roles that are made of them."""

from functools import lru_cache
from itertools import pairwise

from cluster_specs.inputs.errors import InputError
from costmodel.columns import Number
from spmd_rules import Mesh

DEFAULT_ORDER = ("pp", "dp", "cp", "tp")
"""Slowest first: neighbours along tp are neighbouring devices."""


def role_spans(
    dp: Number, tp: Number, cp: Number, ep: Number, etp: Number, zero_group: Number
) -> dict[str, tuple[Number, Number]]:
    """For each role, give the counts of a stage's devices at which its digits begin and end."""
    return {
        "tp": (1, tp),
        "cp": (tp, tp * cp),
        "dp": (tp * cp, tp * cp * dp),
        "etp": (1, etp),
        "ep": (etp, etp * ep),
        "zero": (tp, tp * zero_group),
    }


@lru_cache(maxsize=4096)
def build_mesh(
    dp: int = 1,
    tp: int = 1,
    pp: int = 1,
    cp: int = 1,
    ep: int = 1,
    etp: int | None = None,
    zero_group: int | None = None,
    breaks: tuple[int, ...] = (),
) -> Mesh:
    """Count a stage's devices with tp fastest, then cp, then dp: each role is a range of that count's digits.

    The experts regroup the same devices into etp and then ep. ZeRO shards over the `zero_group` nearest data
    devices. `breaks` are further counts at which a digit ends, for a model whose heads need them.
    """
    etp = etp or tp
    spans = role_spans(dp, tp, cp, ep, etp, zero_group or cp * dp)
    if (dp * cp * tp) % (ep * etp):
        raise InputError(f"ep x etp = {ep * etp} must divide dp x cp x tp = {dp * cp * tp}.")
    if (dp * cp) % (zero_group or 1):
        raise InputError(f"zero_group = {zero_group} must divide dp x cp = {dp * cp}.")
    marks = sorted({*breaks, *(mark for span in spans.values() for mark in span)})
    if any(high % low for low, high in pairwise(marks)):
        raise InputError(
            f"tp {tp}, cp {cp}, dp {dp} cannot be regrouped into etp {etp}, ep {ep} and ZeRO groups of "
            f"{zero_group or cp * dp}: of any two group sizes, one must divide the other."
        )

    def digits(role: str) -> list[tuple[int, int]]:
        return [(low, high) for low, high in pairwise(marks) if spans[role][0] <= low < spans[role][1]][::-1]

    names = {
        digit: f"{role}{i}" if len(digits(role)) > 1 else role
        for role in ("dp", "cp", "tp")
        for i, digit in enumerate(digits(role))
    }
    sizes = {name: high // low for (low, high), name in names.items()} | {"pp": pp}
    groups = {role: tuple(names[digit] for digit in digits(role)) for role in spans} | {"pp": ("pp",) if pp > 1 else ()}
    axes = [axis for role in DEFAULT_ORDER for axis in groups[role]]
    return Mesh([sizes[axis] for axis in axes], axes, groups)


@lru_cache(maxsize=4096)
def without_stages(mesh: Mesh) -> Mesh:
    """Return the mesh of one stage. Layouts refer to it, and it is the same whatever the order on the network."""
    axes = [axis for role in DEFAULT_ORDER[1:] for axis in mesh.axes(role)]
    return Mesh([mesh.sizes[axis] for axis in axes], axes, mesh.groups | {"pp": ()})
