"""Ops that look elements up by integer indices."""

from spmd_rules.errors import ShardingError
from spmd_rules.notation import Shape, axis_of, declare, dim_labels, rule_of, written
from spmd_rules.rule import Rule


@rule_of("embedding")
def embedding(
    shapes: list[Shape], padding_idx: int | None = None, sparse: bool = False, vocab_parallel: bool = True
) -> Rule:
    """The inputs are ids and a table. If its rows are cut, a device gives zeros for those that it does not hold.

    Rows stay whole for a kernel that cannot do that (`vocab_parallel=False`), and for a `sparse` gradient, whose
    row numbers are global.
    """
    rule = declare(
        "..., v h -> ... h", shapes, "v" if sparse or not vocab_parallel else "", linear=((1,),), no_gradient=(0,)
    )
    if padding_idx is not None and not -shapes[1][0] <= padding_idx < shapes[1][0]:
        raise ShardingError(f"padding_idx {padding_idx} is outside a table of {shapes[1][0]} rows")
    return rule


@rule_of("gather")
def gather(shapes: list[Shape], axis: int = 0) -> Rule:
    """The inputs are x and indices, as in `numpy.take`."""
    labels, indices = dim_labels(len(shapes[0])), dim_labels(len(shapes[1]), "i")
    at = axis_of(axis, len(labels))
    notation = f"{written(labels, indices)} -> {written([*labels[:at], *indices, *labels[at + 1 :]])}"
    return declare(notation, shapes, [labels[at]], [labels[at]], linear=((0,),), no_gradient=(1,))


@rule_of("take_along_axis")
def take_along_axis(shapes: list[Shape], axis: int) -> Rule:
    """The inputs are x and indices of the same rank, as in `numpy.take_along_axis` and `torch.gather`."""
    labels = dim_labels(len(shapes[0]))
    at = axis_of(axis, len(labels))
    indices = [*labels[:at], "i", *labels[at + 1 :]]
    notation = f"{written(labels, indices)} -> {written(indices)}"
    return declare(notation, shapes, [labels[at]], [labels[at]], linear=((0,),), no_gradient=(1,))
