"""A model as an importer finds it: a flat list of the planner's ops, with concrete shapes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from cluster_specs.inputs.errors import InputError
from planner.graph.ir import FLOAT, Array
from planner.models.capture.evaluation import compact, evaluate
from planner.ops import OPS
from spmd_rules import ShardingError
from spmd_rules.notation import rule_for

HUGE = 1e30
"""Stands for infinity, which JSON lacks and which gives NaN in a masked gradient."""


@dataclass(eq=False)
class Value:
    """A tensor. It is `static` if it depends on no input and no parameter, so that its `array` is known.

    `depth` is the length of the longest chain of steps that leads to it.
    """

    name: str
    shape: tuple[int, ...]
    dtype: str
    kind: Literal["input", "parameter", "constant", "activation"] = "activation"
    step: "Step | None" = field(default=None, repr=False)
    traits: dict[str, Any] = field(default_factory=dict)
    static: bool = False
    depth: int = 0
    _array: Array | None = field(default=None, repr=False)

    @property
    def op(self) -> str | None:
        return self.step.op if self.step else None

    @property
    def inputs(self) -> tuple["Value", ...]:
        return self.step.inputs if self.step else ()

    @property
    def attrs(self) -> dict[str, Any]:
        return self.step.attrs if self.step else {}

    @property
    def array(self) -> Array:
        """The elements of a static value. Along a dimension in which nothing changes they take no memory."""
        if self._array is None and self.step:
            arrays = evaluate(self.step.op, [value.array for value in self.inputs], self.attrs)
            for value, array in zip(self.step.outputs, arrays):
                value._array = np.broadcast_to(compact(array), value.shape)
        assert self._array is not None
        return self._array


@dataclass(eq=False)
class Step:
    op: str
    inputs: tuple[Value, ...]
    attrs: dict[str, Any]
    outputs: tuple[Value, ...] = ()


class Capture:
    """Records ops in the order in which they run. The dtypes are "float", "int64" and "bool".

    The ops are those of `planner.ops`, and `batch_norm` as `GraphBuilder` has it. A result without a name is named
    after `scope`. A name that is taken gets a number.
    """

    def __init__(self) -> None:
        self.inputs: list[Value] = []
        self.steps: list[Step] = []
        self.scope = ""
        self._names: dict[str, int] = {}
        self._constants: dict[tuple[Any, ...], Value] = {}

    def input(self, name: str, shape: Sequence[int], dtype: str = FLOAT) -> Value:
        """Add an input. The first dimension of the first input is the batch."""
        self.inputs.append(Value(self._unused(name), tuple(shape), dtype, "input"))
        return self.inputs[-1]

    def parameter(self, name: str, shape: Sequence[int], **traits: Any) -> Value:
        """Add a weight. `traits` are those of `GraphBuilder.parameter`, such as `init` and `trainable`."""
        self._names.setdefault(name, 0)
        return Value(name, tuple(shape), FLOAT, "parameter", traits=traits)

    def constant(self, value: Any) -> Value:
        """Add a constant. Equal constants become one value."""
        given = np.asarray(value)
        dtype = {"b": "bool", "i": "int64", "u": "int64"}.get(given.dtype.kind, FLOAT)
        small = compact(given)
        small = np.asarray(small.astype("float64").clip(-HUGE, HUGE)) if dtype == FLOAT else small.astype(dtype)
        key = (given.shape, small.shape, dtype, small.tobytes())
        if key not in self._constants:
            array = np.broadcast_to(small, given.shape)
            self._constants[key] = Value("constant", given.shape, dtype, "constant", static=True, _array=array)
        return self._constants[key]

    def op(self, op: str, *inputs: Value, name: str | None = None, **attrs: Any) -> Value:
        """Add an op with one result."""
        return self.record(op, inputs, attrs, [name] if name else [])[0]

    def ops(self, op: str, *inputs: Value, names: Sequence[str] = (), **attrs: Any) -> tuple[Value, ...]:
        """Add an op with any number of results."""
        return self.record(op, inputs, attrs, names)

    def opaque(
        self,
        what: str,
        inputs: Sequence[Value],
        results: Sequence[tuple[Sequence[int], str]],
        names: Sequence[str] = (),
        **attrs: Any,
    ) -> tuple[Value, ...]:
        """Add an op that has no rule, given each result's shape and dtype. `planner.ops.opaque` has the `attrs`."""
        described = {"results": [list(shape) for shape, _ in results], "dtypes": [dtype for _, dtype in results]}
        return self.record("opaque", inputs, {"name": what, **described, **attrs}, names)

    def record(
        self, op: str, inputs: Sequence[Value], attrs: dict[str, Any], names: Sequence[str] = ()
    ) -> tuple[Value, ...]:
        shapes, stem = [value.shape for value in inputs], f"{self.scope}.{op}" if self.scope else op
        try:
            attrs = OPS[op].prepare(shapes, attrs) if op in OPS else attrs
            rule = rule_for(op, shapes, **attrs)
        except ShardingError as error:
            raise InputError(f"{names[0] if names else stem}: {error}") from None
        dtype = OPS[op].dtype([value.dtype for value in inputs], attrs) if op in OPS else FLOAT
        dtypes = attrs.get("dtypes") or [dtype] * len(rule.outputs)
        static = op in OPS and op not in ("opaque", "dropout", "random") and all(value.static for value in inputs)
        step, depth = Step(op, tuple(inputs), attrs), 1 + max((value.depth for value in inputs), default=0)
        step.outputs = tuple(
            Value(self._unused(name), rule.shape(dims), dtype, step=step, static=static, depth=depth)
            for dims, dtype, name in zip(rule.outputs, dtypes, [*names, *[stem] * len(dtypes)])
        )
        self.steps.append(step)
        return step.outputs

    def needed(self, outputs: Iterable[Value]) -> list[Step]:
        """List the steps that these values depend on, in order."""
        wanted, found = set(outputs), []
        for step in reversed(self.steps):
            if wanted.intersection(step.outputs):
                wanted.update(step.inputs)
                found.append(step)
        return found[::-1]

    def _unused(self, name: str) -> str:
        stem = name
        while name in self._names:
            self._names[stem] += 1
            name = f"{stem}_{self._names[stem]}"
        self._names[name] = 0
        return name
