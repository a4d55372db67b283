"""Finding the stretches of a model that repeat with weights of their own."""

import heapq
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from planner.graph.ir import INDEX
from planner.models.capture.flat import Step, Value
from planner.models.capture.flow import Flow

VARYING = {"attention": ("window", "scale"), "rotary": ("frequencies", "gain")}
"""The attributes that may differ from one repeat to the next."""

_MOST_ALIKE = 12  # heavy steps of one shape in one layer


class Stretch(NamedTuple):
    """Two stretches do the same if their `structure` is equal. `reads` come from outside."""

    steps: list[Step]
    reads: list[Value]
    structure: list[Any]

    @property
    def made(self) -> list[Value]:
        return [value for step in self.steps for value in step.outputs]


@dataclass(frozen=True)
class Fold:
    """`parameters` and `carries` are keyed by what the first repeat reads: its name with `{i}`, and what it becomes.

    `aliases` leads from the name of a parameter that had to be renamed to its new one.
    """

    start: int
    stop: int
    name: str
    labels: list[str]
    stretches: list[Stretch]
    parameters: dict[Value, str]
    carries: dict[Value, Value]

    def template(self, names: Sequence[str]) -> str | None:
        """Find the name with `{i}` for what has these names in the repeats that were captured."""
        if len(names) > 1:
            return template(names, self.labels)
        first = f"{self.name.replace(INDEX, self.labels[0])}."
        return f"{self.name}.{names[0].removeprefix(first)}" if names[0].startswith(first) else None

    @property
    def aliases(self) -> dict[str, str]:
        return {
            value.name: name
            for stretch, label in zip(self.stretches, self.labels)
            for first, value in zip(self.stretches[0].reads, stretch.reads)
            if first in self.parameters and (name := self.parameters[first].replace(INDEX, label)) != value.name
        }


def template(names: Sequence[str], labels: Sequence[str]) -> str | None:
    """Find the name with `{i}` that gives each of these names for its label."""
    for found in re.finditer(f"(?={re.escape(labels[0])})", names[0]):
        before, after = names[0][: found.start()], names[0][found.start() + len(labels[0]) :]
        if all(name == before + label + after for name, label in zip(names, labels)):
            return before + INDEX + after
    return None


def find_folds(flow: Flow, rename: bool, known: Sequence[Fold] = ()) -> list[Fold]:
    """Find those beside the `known`.

    The longest go first, and of equals the one that starts last, which leaves an activation with its layer.
    """
    stretch = cache(lambda start, period: _stretch(flow, start, start + period))

    def fold_of(start: int, period: int, count: int) -> Fold | None:
        return _fold(flow, start, period, [stretch(start + period * i, period) for i in range(count)], rename)

    queue = sorted((-count * period, period, -start) for start, period, count in _candidates(flow))
    taken, folds = np.zeros(len(flow.main), dtype=bool), list[Fold]()
    for other in known:
        taken[other.start : other.stop] = True
    while queue:
        minus_length, period, minus_start = heapq.heappop(queue)
        start, count = -minus_start, -minus_length // period
        if taken[start : start + 2 * period].any() or not fold_of(start, period, 2):
            continue
        fold = None if taken[start : start + count * period].any() else fold_of(start, period, count)
        if not fold:
            heapq.heappush(queue, (minus_length + period, period, minus_start))
        elif fold := _named_apart(fold, {other.name for other in (*known, *folds)}):
            taken[fold.start : fold.stop] = True
            folds.append(fold)
    return sorted(folds, key=lambda fold: fold.start)


def _token(step: Step) -> str:
    attrs = {key: value for key, value in step.attrs.items() if key not in VARYING.get(step.op, ())}
    return repr((step.op, attrs, [(value.shape, value.dtype) for value in step.inputs]))


def _candidates(flow: Flow) -> Iterator[tuple[int, int, int]]:
    """Yield the start, period and count of each run of like ops, starting where the fewest values cross."""
    numbers: dict[str, int] = {}
    tokens = np.array([numbers.setdefault(_token(step), len(numbers)) for step in flow.main])
    places = defaultdict(list)
    for at, step in enumerate(flow.main):
        if flow.is_heavy(step):
            places[tokens[at]].append(at)
    periods = {
        b - a for alike in places.values() for i, a in enumerate(alike) for b in alike[i + 1 : i + 1 + _MOST_ALIKE]
    }
    for period in periods:
        breaks = np.flatnonzero(np.append(tokens[:-period] != tokens[period:], True))
        starts = np.arange(len(tokens) - period)
        counts = (breaks[np.searchsorted(breaks, starts)] - starts) // period + 1
        for start in np.flatnonzero(counts > 1).tolist():
            if flow.live[start] <= flow.live[start + 1 : start + period + 1].min():
                yield start, period, int(counts[start])


def _stretch(flow: Flow, start: int, stop: int) -> Stretch:
    steps = flow.own_steps(start, stop)
    made = {value: at for at, value in enumerate(value for step in steps for value in step.outputs)}
    reads = list(dict.fromkeys(value for step in steps for value in step.inputs if value not in made))
    place = made | {value: -1 - at for at, value in enumerate(reads)}
    return Stretch(steps, reads, [(_token(step), [place[value] for value in step.inputs]) for step in steps])


def _fold(flow: Flow, start: int, period: int, stretches: list[Stretch], rename: bool) -> Fold | None:
    if any(stretch.structure != stretches[0].structure for stretch in stretches):
        return None
    made, stop = [stretch.made for stretch in stretches], start + period * len(stretches)
    ends = range(start + period, stop + 1, period)
    own, carries, handed_on = [], {}, set()
    for column in zip(*(stretch.reads for stretch in stretches)):
        if len(set(column)) == 1:
            continue
        if all(
            value.kind == "parameter"
            and value.traits == column[0].traits
            and flow.is_needed_only_within(value, end - period, end)
            for value, end in zip(column, ends)
        ):
            own.append(column)
        elif column[0] in flow.made_at and column[1] in made[0]:
            at = made[0].index(column[1])
            if any(value is not values[at] for value, values in zip(column[1:], made)):
                return None
            carries[column[0]] = column[1]
            handed_on.add(at)
        else:
            return None
    # Nothing outlives its repeat, but for what the next one takes over and what the last one hands on.
    for values, end in zip(made, ends):
        for at, value in enumerate(values):
            limit = end if at not in handed_on else end + period if end < stop else len(flow.main) + 1
            if flow.last_use(value) >= limit:
                return None
    if not own or not carries:
        return None
    labels, found = _numbering([[value.name for value in column] for column in own])
    if not all(found):
        if not rename:
            return None
        if sum(map(bool, found)) < 2:
            labels, found = list(map(str, range(len(stretches)))), [None] * len(own)
    name = next((one.partition(INDEX)[0] + INDEX for one in found if one), f"layers_from_{start}.{INDEX}")
    names = {column[0]: one or f"{name}.parameter{at}" for at, (column, one) in enumerate(zip(own, found))}
    return Fold(start, stop, name, labels, stretches, names, carries)


def _numbering(columns: list[list[str]]) -> tuple[list[str], list[str | None]]:
    """Find the numbers that tell most parameters' repeats apart, and write each parameter's name with `{i}`."""
    candidates = (numbers for names in columns for numbers in zip(*(re.findall(r"\d+", name) for name in names)))
    tried = [
        (list(labels), [template(names, labels) for names in columns])
        for labels in dict.fromkeys(candidates)
        if len(set(labels)) == len(labels)
    ]
    if not tried:
        return [], [None] * len(columns)
    return max(tried, key=lambda pair: sum(map(bool, pair[1])))


def _named_apart(fold: Fold, taken: set[str]) -> Fold | None:
    """Rename a fold whose name is taken. A second `model.layers.{i}` is `model.{i}`, with labels like `layers.3`."""
    while fold.name in taken:
        last = re.search(r"[^./]*.$", fold.name.removesuffix(INDEX))
        if not last or not all(last[0] + INDEX in name for name in fold.parameters.values()):
            return None
        fold = replace(
            fold,
            name=fold.name.replace(last[0] + INDEX, INDEX),
            labels=[last[0] + label for label in fold.labels],
            parameters={value: name.replace(last[0] + INDEX, INDEX) for value, name in fold.parameters.items()},
        )
    return fold
