"""Recovering a graph's factors by unifying its ops' rules.

Every dimension starts as one factor. Where a rule says that two dimensions are the same, their factors are merged,
after splitting whichever is coarser. So a reshape into heads, far downstream, splits the weight that feeds it.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from math import gcd

from spmd_rules.rule import Dims, Rule

Dim = tuple[str, ...]


class FactorTable:
    def __init__(self) -> None:
        self.sizes: dict[str, int] = {}
        self.fixed: set[str] = set()
        self._parts: dict[str, Dim] = {}

    def new(self, size: int) -> Dim:
        if size == 1:
            return ()
        self.sizes[name := f"f{len(self.sizes)}"] = size
        return (name,)

    def leaves(self, dim: Iterable[str]) -> Dim:
        found, pending = [], list(dim)[::-1]
        while pending:
            factor = pending.pop()
            if factor in self._parts:
                pending += self._parts[factor][::-1]
            else:
                found.append(factor)
        return tuple(found)

    def unify(self, a: Dim, b: Dim) -> None:
        """Merge two dimensions of one size, from the slow end, for as long as they have a factor in common."""
        while (a := self.leaves(a)) and (b := self.leaves(b)):
            common = gcd(self.sizes[a[0]], self.sizes[b[0]])
            if common == 1:
                return
            if coarse := next((factor for factor in (a[0], b[0]) if self.sizes[factor] > common), None):
                self._parts[coarse] = self.new(common) + self.new(self.sizes[coarse] // common)
                continue
            if a[0] != b[0]:
                older, newer = sorted((a[0], b[0]), key=lambda factor: int(factor[1:]))
                self._parts[newer] = (older,)
            a, b = a[1:], b[1:]

    def refine(self, rule: Rule, factors: dict[str, Dim], inputs: Sequence[Dims]) -> Rule:
        """Rewrite a rule with one label for each final factor: `k` becomes `k__0`, `k__1` and so on."""
        leaves = {label: self.leaves(dim) for label, dim in factors.items()}
        labels = {
            label: [label] if len(dim) == 1 else [f"{label}__{i}" for i in range(len(dim))]
            for label, dim in leaves.items()
        }
        whole = {part for label in rule.whole for part in labels[label]}
        self.fixed.update(factor for label in rule.fixed for factor in leaves[label])

        def spell(dim: Dim) -> Dim:
            return tuple(part for label in dim for part in labels[label])

        def match(dim: Dim, actual: Dim, place: str) -> Dim:
            declared, actual = sum((leaves[label] for label in dim), ()), self.leaves(actual)
            if declared == actual:
                return spell(dim)
            # The two factorisations disagree, as (2, 3) and (3, 2) do. From there on nothing is cut or resized.
            agreed = next(i for i, (x, y) in enumerate(zip(declared, actual)) if x != y)
            own = tuple(f"in{place}_{i}" for i in range(agreed, len(actual)))
            whole.update(own, spell(dim)[agreed:])
            self.fixed.update(declared[agreed:], actual[agreed:])
            return spell(dim)[:agreed] + own

        matched = tuple(
            tuple(match(dim, actual, f"{i}_{j}") for j, (dim, actual) in enumerate(zip(dims, given)))
            for i, (dims, given) in enumerate(zip(rule.inputs, inputs))
        )
        outputs = tuple(tuple(map(spell, dims)) for dims in rule.outputs)
        return replace(rule, inputs=matched, outputs=outputs, whole=frozenset(whole), fixed=frozenset(), sizes={})
