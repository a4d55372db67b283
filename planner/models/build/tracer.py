"""Recording ops, one call at a time, into a draft graph."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any, Literal

import numpy as np

from cluster_specs.inputs.errors import InputError, did_you_mean
from planner.graph.factors import Dim
from planner.graph.ir import FLOAT, INDEX, Tensor
from planner.models.build.draft import Draft, DraftBlock, DraftNode
from planner.ops import OPS
from spmd_rules import ShardingError
from spmd_rules.notation import rule_for

# A named dimension is traced at a large prime, so that no op can split it or mistake it for another.
_PLACEHOLDERS = (1_000_003, 1_000_033, 1_000_037, 1_000_039, 1_000_081, 1_000_099)
_DTYPES = {"float": FLOAT, "fp32": "fp32", "int": "int64", "int64": "int64", "bool": "bool"}

Shape = Sequence[int | str]
Init = Literal["normal", "ones", "zeros"]


@dataclass(frozen=True)
class Ref:
    """A tensor of a graph that is being written. Arithmetic on it adds ops."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    tracer: "Tracer" = field(repr=False)

    def __add__(self, other: "Ref | float") -> "Ref":
        return self.tracer.op("add", self, other) if isinstance(other, Ref) else self.tracer.op("shift", self, by=other)

    def __mul__(self, other: "Ref | float") -> "Ref":
        return self.tracer.op("mul", self, other) if isinstance(other, Ref) else self.tracer.op("scale", self, by=other)

    def __sub__(self, other: "Ref | float") -> "Ref":
        return self.tracer.op("sub", self, other) if isinstance(other, Ref) else self + -other

    def __truediv__(self, other: "Ref | float") -> "Ref":
        return self.tracer.op("div", self, other) if isinstance(other, Ref) else self * (1 / other)

    def __matmul__(self, other: "Ref") -> "Ref":
        return self.tracer.op("matmul", self, other)

    def __neg__(self) -> "Ref":
        return self.tracer.op("neg", self)

    def __rsub__(self, other: float) -> "Ref":
        return -self + other

    def __rtruediv__(self, other: float) -> "Ref":
        return self.tracer.op("reciprocal", self) * other

    __radd__, __rmul__ = __add__, __mul__


class Tracer:
    def __init__(self, sizes: Mapping[str, int] | None = None) -> None:
        self._draft = Draft()
        self._default_sizes = dict(sizes or {})
        self._placeholders: dict[str, int] = {}
        self._open: DraftBlock | None = None
        self._loose: DraftBlock | None = None
        self._scope = ""

    def input(self, name: str, shape: Shape, dtype: str = "float") -> Ref:
        """Add an input, with the batch first. A dimension may be named, and a job binds "batch" and "seq"."""
        if not shape or shape[0] == 1:
            raise InputError(f"input {name!r}: the first dimension is the batch; write 'batch', or a size of 2 or more")
        earlier = next((tensor for tensor in self._draft.tensors.values() if tensor.kind == "input"), None)
        ref = self._source(name, shape, dtype, "input")
        if earlier and self._ref(earlier).shape[0] == ref.shape[0]:
            self._draft.table.unify(earlier.dims[0], self._draft.tensors[ref.name].dims[0])
        return ref

    def parameter(
        self,
        name: str,
        shape: Shape,
        init: Init = "normal",
        trainable: bool = True,
        buffer: bool = False,
    ) -> Ref:
        """Add a weight. A `buffer` is neither trained nor counted."""
        if init not in (inits := ("normal", "ones", "zeros")):
            raise InputError(f"{name}: there is no init {init!r}.{did_you_mean(init, inits)}")
        traits = {"init": init, "trainable": trainable and not buffer, "buffer": buffer}
        return self._source(self._scoped(name), shape, "float", "parameter", **traits)

    def constant(self, value: Any, name: str | None = None) -> Ref:
        array = np.asarray(value)
        dtype = {"b": "bool", "i": "int64", "u": "int64"}.get(array.dtype.kind, "float")
        ref = self._source(name or self._fresh_name("constant", scope=""), array.shape, dtype, "constant")
        self._draft.constants[ref.name] = array.astype("float64" if dtype == "float" else dtype)
        return ref

    def op(self, op: str, *inputs: Ref, name: str | None = None, **attrs: Any) -> Ref:
        """Add an op with one result."""
        return self.ops(op, *inputs, name=name, **attrs)[0]

    def ops(self, op: str, *inputs: Ref, name: str | Sequence[str] | None = None, **attrs: Any) -> tuple[Ref, ...]:
        """Add an op with any number of results."""
        return self._record(op, inputs, name, attrs)

    def _record(
        self, op: str, inputs: Sequence[Ref], name: str | Sequence[str] | None, attrs: dict[str, Any]
    ) -> tuple[Ref, ...]:
        if op not in OPS:
            raise InputError(f"there is no op {op!r}.{did_you_mean(op, OPS)}")
        if not all(isinstance(ref, Ref) and ref.tracer is self for ref in inputs):
            raise InputError(f"{op}: its inputs must be tensors of this builder; attributes go by keyword")
        definition, table = OPS[op], self._draft.table
        tensors = [self._draft.tensors[ref.name] for ref in inputs]
        if definition.lookup and len(tensors) > 1 and tensors[definition.lookup.indices].dtype != "int64":
            raise InputError(f"{op}: the indices {inputs[definition.lookup.indices].name!r} must have dtype 'int'")
        shapes = [ref.shape for ref in inputs]
        if "shape" in attrs:
            attrs["shape"] = [self._size(size) for size in attrs["shape"]]
        try:
            attrs = definition.prepare(shapes, attrs)
            rule = rule_for(op, shapes, **attrs)
        except ShardingError as error:
            raise InputError(self._with_symbols(f"{name or self._fresh_name(op)}: {error}")) from None

        results, residuals = len(rule.outputs), definition.residuals(rule, attrs)
        dtypes = attrs.get("dtypes") or [definition.dtype([t.dtype for t in tensors], attrs)] * results
        dtypes = [*dtypes, *(dtype for _, dtype in residuals)]
        rule = replace(rule, outputs=rule.outputs + tuple(dims for dims, _ in residuals))
        factors = {label: self._dim(size) for label, size in rule.sizes.items()}
        for tensor, dims in zip(tensors, rule.inputs):
            for actual, declared in zip(tensor.dims, dims):
                table.unify(actual, sum((factors[label] for label in declared), ()))

        names = self._output_names(op, name, results)
        names += [f"{names[0]}.saved{i}" for i in range(len(residuals))]
        density = definition.density([tensor.density for tensor in tensors], rule, attrs)
        refs = tuple(
            self._add(Tensor(key, tuple(sum((factors[x] for x in dim), ()) for dim in dims), dtype, density=density))
            for key, dims, dtype in zip(names, rule.outputs, dtypes)
        )
        node = DraftNode(op, tuple(ref.name for ref in inputs), tuple(names), rule, factors, _plain(attrs))
        self._block_for(node).nodes.append(node)
        return refs[:results]

    @contextmanager
    def block(self, name: str, role: Literal["layer", "edge", "loss"] = "layer") -> Iterator[None]:
        """Keep ops together. Outside any block, each matrix product or lookup with a weight starts a new one."""
        if self._open:
            raise InputError(f"the block {name!r} is inside {self._open.name!r}, but blocks do not nest")
        self._open, self._loose = DraftBlock(name, role), None
        self._draft.blocks.append(self._open)
        try:
            yield
        finally:
            self._open = None

    @contextmanager
    def _prefixed(self, prefix: str) -> Iterator[None]:
        """Put this before the names that are given inside."""
        before, self._scope = self._scope, self._scope + prefix
        try:
            yield
        finally:
            self._scope = before

    def repeat(self, name: str, times: int | Sequence[int | str], body: Callable[..., Any], *carried: Ref) -> Any:
        """Apply `body`, which takes and returns the carried tensors, several times, each with weights of its own.

        Names inside get the prefix `name.0.`, `name.1.` and so on. `times` may also list those numbers.
        """
        labels = tuple(map(str, range(times) if isinstance(times, int) else times))
        if not labels or not carried:
            raise InputError(f"repeat {name!r} needs a count of at least 1 and a tensor to carry")
        prefix = name if INDEX in name else f"{name}.{INDEX}"
        if any(block.name == prefix for block in self._draft.blocks):
            raise InputError(f"there is already a repeated block named {name!r}")
        if sources := [ref for ref in carried if self._draft.tensors[ref.name].kind != "activation"]:
            # What the first repeat starts from must come out of an earlier block.
            with self.block(self._fresh_name(f"{sources[0].name}.identity"), "edge"):
                carried = tuple(
                    self.op("identity", r, name=self._fresh_name(f"{r.name}.identity")) if r in sources else r
                    for r in carried
                )
        with self.block(prefix), self._prefixed(f"{prefix}."):
            block, inner = self._draft.blocks[-1], [self._like(ref, self._fresh_name("input")) for ref in carried]
            returned = body(*inner)
        results = [returned] if isinstance(returned, Ref) else list(returned)
        made = {key for node in block.nodes for key in node.outputs}
        if [ref.shape for ref in results] != [ref.shape for ref in carried] or not made >= {r.name for r in results}:
            raise InputError(f"repeat {name!r}: the body must compute a new tensor of the same shape for each it takes")
        block.labels = labels
        for initial, taken, result in zip(carried, inner, results):
            block.carries.append((initial.name, taken.name, result.name))
            for a, b in zip(self._draft.tensors[taken.name].dims, self._draft.tensors[result.name].dims):
                self._draft.table.unify(a, b)
        return returned

    def _block_for(self, node: DraftNode) -> DraftBlock:
        if self._open:
            return self._open
        if not self._loose or (self._is_heavy(node) and any(map(self._is_heavy, self._loose.nodes))):
            self._loose = DraftBlock(node.outputs[0])
            self._draft.blocks.append(self._loose)
        return self._loose

    def _is_heavy(self, node: DraftNode) -> bool:
        return OPS[node.op].heavy and any(self._draft.tensors[key].kind == "parameter" for key in node.inputs)

    def _output_names(self, op: str, name: str | Sequence[str] | None, count: int) -> list[str]:
        if name is None or isinstance(name, str):
            first = self._scoped(name) if name else self._fresh_name(op)
            return [first] + [f"{first}.{i}" for i in range(1, count)]
        return [self._scoped(one) for one in name]

    def _source(self, name: str, shape: Shape, dtype: str, kind: Any, **more: Any) -> Ref:
        if dtype not in _DTYPES:
            raise InputError(f"{name}: there is no dtype {dtype!r}.{did_you_mean(dtype, _DTYPES)}")
        sizes = [self._size(size) for size in shape]
        if not all(isinstance(size, int | np.integer) and size > 0 for size in sizes):
            raise InputError(f"{name}: a shape holds positive integers or names, not {tuple(shape)}")
        return self._add(Tensor(name, tuple(self._dim(int(size)) for size in sizes), _DTYPES[dtype], kind, **more))

    def _like(self, ref: Ref, name: str) -> Ref:
        return self._add(replace(self._draft.tensors[ref.name], name=name, kind="activation", trainable=False))

    def _add(self, tensor: Tensor) -> Ref:
        if tensor.name in self._draft.tensors:
            raise InputError(f"there is already a tensor named {tensor.name!r}; to share it, use it again")
        self._draft.tensors[tensor.name] = tensor
        return self._ref(tensor)

    def _ref(self, tensor: Tensor) -> Ref:
        shape = tuple(prod(self._draft.table.sizes[factor] for factor in dim) for dim in tensor.dims)
        return Ref(tensor.name, shape, tensor.dtype, self)

    def _size(self, size: int | str) -> int:
        if not isinstance(size, str):
            return size
        if size not in self._placeholders:
            if size not in ("batch", *self._default_sizes) or len(self._placeholders) == len(_PLACEHOLDERS):
                raise InputError(f"the dimension {size!r} needs a size: GraphBuilder(sizes={{{size!r}: 128}})")
            self._placeholders[size] = _PLACEHOLDERS[len(self._placeholders)]
            dim = self._draft.table.new(self._placeholders[size])
            self._draft.symbols[size] = dim, self._default_sizes.get(size, 1)
        return self._placeholders[size]

    def _dim(self, size: int) -> Dim:
        symbol = next((name for name, placeholder in self._placeholders.items() if placeholder == size), None)
        return self._draft.symbols[symbol][0] if symbol else self._draft.table.new(size)

    def _with_symbols(self, message: str) -> str:
        for name, placeholder in self._placeholders.items():
            message = message.replace(str(placeholder), name)
        return message

    def _scoped(self, name: str) -> str:
        return name if INDEX in name else self._scope + name

    def _fresh_name(self, stem: str, scope: str | None = None) -> str:
        stem = (self._scope if scope is None else scope) + stem
        name, count = stem, 0
        while name in self._draft.tensors:
            count += 1
            name = f"{stem}_{count}"
        return name


def _plain(value: Any) -> Any:
    """Convert attributes to JSON's types, so that a graph read from a plan file equals the one that was saved."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range | np.ndarray):
        return [_plain(item) for item in value]
    return value.item() if isinstance(value, np.generic) else value
