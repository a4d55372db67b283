"""Ops that sum over factors: matrix products, reductions and attention."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from spmd_rules.errors import ShardingError
from spmd_rules.notation import Shape, axes_of, declare, dim_labels, register_rule, rule_of, written
from spmd_rules.rule import Rule


@rule_of("matmul")
def matmul(shapes: list[Shape], transpose_a: bool = False, transpose_b: bool = False) -> Rule:
    a_is_matrix, b_is_matrix = len(shapes[0]) > 1, len(shapes[1]) > 1
    a = ("... k m" if transpose_a else "... m k") if a_is_matrix else "k"
    b = ("... n k" if transpose_b else "... k n") if b_is_matrix else "k"
    rows, columns = "m" if a_is_matrix else "", "n" if b_is_matrix else ""
    return declare(f"{a}, {b} -> ... {rows} {columns}", shapes, linear=((0,), (1,)))


@rule_of("einsum")
def einsum(shapes: list[Shape], equation: str) -> Rule:
    operands, arrow, result = equation.replace(" ", "").partition("->")
    if not arrow:
        once = sorted(letter for letter in operands if letter.isalpha() and operands.count(letter) == 1)
        result = ("..." if "..." in operands else "") + "".join(once)
    spaced = " ".join(f"{operands}>{result}").replace(". . .", "...").replace(">", "->")
    notation = f"{spaced} ." if spaced.endswith("->") else spaced
    return declare(notation, shapes, linear=tuple((i,) for i in range(len(shapes))))


def _reduce(
    how: str, shapes: list[Shape], axes: int | Sequence[int] | None = None, keepdims: bool = False, local: bool = False
) -> Rule:
    """A `local` kernel needs all that it reduces on one device."""
    labels, gone = dim_labels(len(shapes[0])), axes_of(axes, len(shapes[0]))
    kept = ["()" if i in gone else label for i, label in enumerate(labels) if keepdims or i not in gone]
    whole, commutes = [labels[i] for i in gone if local], ("max",) if how == "max" else ("sum", "mean")
    notation = f"{written(labels)} -> {written(kept)}"
    return declare(notation, shapes, whole, reduction=how, linear=((0,),), commutes=commutes)


for _how in ("sum", "mean", "max"):
    register_rule(_how, partial(_reduce, _how))


@rule_of("attention")
def attention(
    shapes: list[Shape],
    causal: bool = False,
    layout: str = "bshd",
    knows_positions: bool = False,
    sparse: bool = False,
    **_: Any,
) -> Rule:
    """The inputs are q, k, v and optionally a mask. Causal queries can be cut only if the kernel `knows_positions`.

    In place of a mask, `sparse` attention has the indices of the keys that each query sees.
    """
    if layout not in ("bshd", "bhsd"):
        raise ShardingError(f"layout is 'bshd' or 'bhsd', not {layout!r}")

    def tensor(seq: str, heads: str, size: str) -> list[str]:
        return [{"b": "b", "s": seq, "h": heads, "d": size}[letter] for letter in layout]

    inputs = [tensor("s", "(kv g)", "d"), tensor("t", "kv", "d"), tensor("t", "kv", "e")]
    if sparse:
        inputs.append(["b", "s", "n"])
    elif len(shapes) == 4:
        scores = ["b", "(kv g)", "s", "t"][4 - len(shapes[3]) :]
        inputs.append([label if size > 1 else "()" for label, size in zip(scores, shapes[3])])
    whole = "t d e n s" if causal and not knows_positions else "t d e n"
    return declare(f"{written(*inputs)} -> {written(tensor('s', '(kv g)', 'e'))}", shapes, whole)
