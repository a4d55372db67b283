"""Folding what depends on no input and no weight, without tying the batch or the sequence to a constant's shape."""

from collections.abc import Mapping, Sequence
from math import prod

import numpy as np

from planner.graph.ir import Array
from planner.models.capture.evaluation import compact
from planner.models.capture.flat import Step, Value
from planner.models.capture.rewriting import Pattern, Rewriter

_WORTH_LOOKING_AT = 2**20  # elements


class ConstantFolder(Rewriter):
    """What is computed from the positions of a sequence of this `length` stays as ops, and so suits any length."""

    def __init__(self, patterns: Mapping[str, Sequence[Pattern]], samples: int, length: int) -> None:
        super().__init__(patterns)
        self._samples, self._length = samples, length
        self._positional: set[Value] = set()

    def copy_step(self, step: Step) -> Sequence[Value]:
        if not step.outputs[0].static:
            return super().copy_step(step)
        if step.op == "positions" or self._positional.intersection(step.inputs):
            self._positional.update(value for value in step.outputs if self._length in value.shape)
        return ()

    def copy(self, value: Value) -> Value:
        if value.static and value not in self._copies:
            self._copies[value] = self._folded(value)
        return super().copy(value)

    def _folded(self, value: Value) -> Value:
        result = None
        if value not in self._positional or prod(value.shape) <= _WORTH_LOOKING_AT:
            array = compact(value.array)
            if array.size == self._length > 1 and self._length in array.shape and (np.diff(array.ravel()) == 1).all():
                result, first = self.op("positions", shape=[self._length]), array.flat[0].item()
                result = self.op("shift", result, by=first) if first or value.dtype != "int64" else result
                result = self.op("reshape", result, shape=array.shape) if array.ndim > 1 else result
            elif value not in self._positional or self._length not in array.shape:
                result = self._once_for_all_samples(array)
        if result:
            return result if result.shape == value.shape else self.op("expand", result, shape=value.shape)
        assert value.step
        return super().copy_step(value.step)[value.step.outputs.index(value)]

    def _once_for_all_samples(self, array: Array) -> Value:
        """Store a constant once if it repeats for each sample, as the masks of an image's windows do."""
        if array.ndim and 1 < self._samples < len(array) and len(array) % self._samples == 0:
            tiles = array.reshape(self._samples, -1, *array.shape[1:])
            if (tiles == tiles[:1]).all():
                tiled = self.op("expand", self.constant(tiles[:1]), shape=tiles.shape)
                return self.op("reshape", tiled, shape=array.shape)
        return self.constant(array)
