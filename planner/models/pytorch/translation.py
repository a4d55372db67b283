"""From an fx graph of ATen ops to a capture."""

import inspect
import operator
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch.fx import GraphModule, Node, map_arg
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves, tree_map_only

from cluster_specs.inputs.errors import InputError
from planner.graph.ir import FLOAT
from planner.models.capture import Capture, Value
from planner.models.capture.no_rule import NoRuleError
from planner.models.pytorch.aten import ATEN, Call
from planner.models.pytorch.complex_numbers import COMPLEX_ROWS, MOVEMENTS, Complex
from planner.models.pytorch.mutations import writes_through_views
from planner.models.pytorch.opaque import describe, stand_in

_PLACEMENT = ("dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking")
_LONGEST_DECOMPOSITION = 100  # ops; a recurrent layer would be unrolled into thousands


def size_of(size: Any) -> Any:
    """A dynamic size has the value that it had in the example."""
    if not isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool):
        return size
    if size.node.hint is None:
        raise InputError("a shape or a number in it depends on the data. Rewrite that part with masks")
    return size.node.hint


def described(tensor: torch.Tensor) -> tuple[tuple[int, ...], str]:
    """Return a tensor's shape and dtype. Every float has the job's precision."""
    if tensor.is_complex():
        raise InputError("an input or a parameter of it is complex. Give it as a pair of real tensors")
    dtype = FLOAT if tensor.is_floating_point() else "bool" if tensor.dtype == torch.bool else "int64"
    return tuple(int(size_of(size)) for size in tensor.shape), dtype


def to_numpy(tensor: torch.Tensor) -> Any:
    tensor = tensor.detach().cpu()
    return (tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor).numpy()


def constant_of(capture: Capture, tensor: torch.Tensor) -> Value | Complex:
    if tensor.is_complex():
        return Complex.constant(capture, tensor.detach().cpu().resolve_conj().numpy())
    return capture.constant(to_numpy(tensor))


def _functional(target: Any) -> Any:
    """Return the out-of-place version of an op. If anything reads the old value, the program was functionalised."""
    name = target.overloadpacket.__name__
    if target.namespace != "aten" or not name.endswith("_") or not target._schema.is_mutable:
        return target
    if name == "normal_":  # the first argument of `normal` is the mean
        return torch.ops.aten.normal_functional.default
    twin = getattr(torch.ops.aten, name.replace("__i", "__") if name.startswith("__i") else name[:-1], None)
    return getattr(twin, target._overloadname or "default", None) or getattr(twin, "p", target)  # bernoulli_'s is p


def _needed(module: GraphModule, wanted: int | None, skip: int) -> Iterator[Node]:
    nodes = list(module.graph.nodes)
    live = {node for node in tree_leaves(nodes[-1].args[0])[skip:][:wanted] if isinstance(node, Node)}
    for node in reversed(nodes):
        if node in live:
            live.update(node.all_input_nodes)
    return (node for node in nodes if node in live)


class Translator:
    """Each op is looked up in the table, or computed now if it is constant, or decomposed. What is left is opaque."""

    def __init__(self, capture: Capture, decomposing: bool = False) -> None:
        self._capture, self._decomposing = capture, decomposing

    def run(self, module: GraphModule, operands: Sequence[Any], wanted: int | None = None, skip: int = 0) -> list[Any]:
        """Return the `wanted` outputs after the first `skip`. An operand that is a function is called if needed."""
        given = dict(zip((node for node in module.graph.nodes if node.op == "placeholder"), operands))
        values: dict[Node, Any] = {}
        needed = dict.fromkeys(_needed(module, wanted, skip))
        for node in needed:
            if node.op == "placeholder":
                values[node] = given[node]() if callable(given[node]) else given[node]
            elif node.op == "get_attr":
                found = operator.attrgetter(str(node.target))(module)
                values[node] = constant_of(self._capture, found) if isinstance(found, torch.Tensor) else found
            else:
                if stack := node.meta.get("nn_module_stack"):
                    self._capture.scope = list(stack.values())[-1][0]
                read: list[Any] = [u.args[1] for u in node.users if u in needed and u.target is operator.getitem]
                args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = self._call(node, args, dict(kwargs), 1 + max(read, default=0))
        outputs = tree_leaves(module.graph.output_node().args[0])[skip:][:wanted]
        return [values[output] if isinstance(output, Node) else output for output in outputs]

    def _call(self, node: Node, args: Any, kwargs: dict[str, Any], results_read: int) -> Any:
        target, example = node.target, node.meta.get("val")
        if target is operator.getitem:
            return args[0][args[1]]
        if isinstance(target, torch._ops.HigherOrderOperator):
            return self._region(target.__name__, args)
        examples = [leaf for leaf in tree_leaves(example) if isinstance(leaf, torch.Tensor)]
        if not examples:
            return size_of(example)
        if isinstance(example, torch.Tensor) and 0 in (shape := [size_of(size) for size in example.shape]):
            return self._capture.constant(np.zeros(shape))  # such a part is joined to others, which leaves it out
        target, operands = _functional(target), tree_leaves((args, kwargs))
        if any(tensor.is_complex() for tensor in examples) or any(isinstance(x, Complex) for x in operands):
            return self._complex(target, args, kwargs, example)
        found = self._real(target, args, kwargs, examples, results_read)
        return found[0] if isinstance(example, torch.Tensor) else found

    def _complex(self, target: Any, args: Any, kwargs: dict[str, Any], example: Any) -> Any:
        name, real = target.overloadpacket.__name__, tree_map_only(torch.Tensor, _real_like, example)
        parts = [tree_map_only(Complex, operator.attrgetter(part), (args, kwargs)) for part in ("real", "imag")]
        if all(value.static for value in _tensors(parts, {})) and torch.Tag.nondeterministic_seeded not in target.tags:
            args, kwargs = tree_map_only((Value, Complex), _known_tensor, (args, kwargs))
            return tree_map_only(torch.Tensor, partial(constant_of, self._capture), target(*args, **_on_cpu(kwargs)))
        if name in COMPLEX_ROWS and not kwargs:
            operands = tree_map_only(complex, partial(Complex.constant, self._capture), args)
            return COMPLEX_ROWS[name](Call(self._capture, *described(real), 0.0), *operands)
        if name in MOVEMENTS and example.is_complex() and all(isinstance(x, Complex) for x in tree_leaves(args[0])):
            return Complex(*(self._real(target, given, named, [real], 1)[0] for given, named in parts))
        raise InputError(f"{target.overloadpacket} of complex numbers has no rule. Write it with pairs of real ones")

    def _real(
        self, target: Any, args: Any, kwargs: dict[str, Any], examples: list[Any], results_read: int
    ) -> list[Any]:
        results = [described(tensor) for tensor in examples]
        precise = torch.float64 if examples[0].dtype == torch.float64 else torch.float32
        call = Call(self._capture, *results[0], torch.finfo(precise).eps)
        for attempt in (self._from_table, self._computed, self._decomposed):
            with suppress(NoRuleError):
                found = tree_leaves(attempt(call, target, args, kwargs))
                if len(found) >= results_read and all(v.shape == shape for v, (shape, _) in zip(found, results)):
                    return [call.cast(value, dtype) for value, (_, dtype) in zip(found, results)]
        return list(self._opaque(target, args, kwargs, results))

    def _region(self, kind: str, args: Sequence[Any]) -> list[Any]:
        """Translate what ran under `no_grad` or `autocast`."""
        if kind not in ("wrap_with_set_grad_enabled", "wrap_with_autocast"):
            raise InputError(f"it has control flow ({kind}), which cannot be planned. Use torch.where")
        at = next(at for at, argument in enumerate(args) if isinstance(argument, GraphModule))
        results = self.run(args[at], args[at + 1 :])
        if kind == "wrap_with_autocast" or args[0]:
            return results
        call = Call(self._capture, (), FLOAT, 0.0)
        return [ATEN["detach"](call, result) if isinstance(result, Value) else result for result in results]

    def _from_table(self, call: Call, target: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        row = ATEN.get(target.overloadpacket.__name__) if target.namespace in ("aten", "plan_model") else None
        options = {key: value for key, value in kwargs.items() if key not in _PLACEMENT}
        if row is None or 0 in call.shape:
            raise NoRuleError
        try:
            _signature(row).bind(call, *args, **options)
        except TypeError:  # another overload
            raise NoRuleError from None
        try:
            return row(call, *args, **options)
        except InputError:
            raise NoRuleError from None

    def _computed(self, call: Call, target: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if torch.Tag.nondeterministic_seeded in target.tags or not all(
            value.static for value in _tensors(args, kwargs)
        ):
            raise NoRuleError
        args, kwargs = tree_map_only(Value, _known_tensor, (args, kwargs))
        try:
            results = target(*args, **_on_cpu(kwargs))
        except RuntimeError:
            raise NoRuleError from None
        return tree_map_only(torch.Tensor, lambda tensor: self._capture.constant(to_numpy(tensor)), results)

    def _decomposed(self, call: Call, target: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Translate PyTorch's own decomposition of the op, if the table has every op in that."""
        inputs = _tensors(args, kwargs)
        if self._decomposing or not inputs:
            raise NoRuleError

        def function(*tensors: torch.Tensor) -> Any:
            filled = tree_map_only(Value, lambda value: tensors[inputs.index(value)], (args, kwargs))
            return target(*filled[0], **filled[1])

        try:
            module = make_fx(torch.func.functionalize(function), _decompositions(), tracing_mode="fake")(
                *map(stand_in, inputs)
            )
        except Exception:  # tracing fails in many ways, and then the op is opaque
            raise NoRuleError from None
        if len(module.graph.nodes) > _LONGEST_DECOMPOSITION or any(n.op == "get_attr" for n in module.graph.nodes):
            raise NoRuleError
        if writes_through_views(module):  # decomposing comes after functionalising, and may bring such writes back
            raise NoRuleError
        return Translator(self._capture, decomposing=True).run(module, inputs)

    def _opaque(self, target: Any, args: Any, kwargs: dict[str, Any], results: list[Any]) -> Sequence[Value]:
        if self._decomposing:
            raise NoRuleError
        arguments = {argument.name: given for argument, given in zip(target._schema.arguments, args)} | kwargs
        inputs = _tensors(args, kwargs)
        kept = [(shape, dtype) for shape, dtype in results if 0 not in shape]
        if kept != results[: len(kept)] or not kept or any(0 in value.shape for value in inputs):
            raise InputError(f"{target.overloadpacket} works on an empty tensor. Leave that part out")
        attrs = describe(target, arguments, inputs, [shape for shape, _ in kept])
        return self._capture.opaque(str(target.overloadpacket), inputs, kept, **attrs)


def _tensors(args: Any, kwargs: dict[str, Any]) -> list[Value]:
    return list(dict.fromkeys(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Value)))


def _known_tensor(value: Value | Complex) -> torch.Tensor:
    array = value.real.array + 1j * value.imag.array if isinstance(value, Complex) else value.array
    return torch.from_numpy(np.array(array))


def _real_like(example: torch.Tensor) -> torch.Tensor:
    return torch.empty([size_of(size) for size in example.shape], dtype=example.dtype.to_real(), device="meta")


def _on_cpu(kwargs: dict[str, Any]) -> dict[str, Any]:
    return kwargs | ({"device": "cpu"} if "device" in kwargs else {})


_signature = cache(inspect.signature)


@cache
def _decompositions() -> dict[Any, Any]:
    from torch._decomp import decomposition_table

    return {op: rule for op, rule in decomposition_table.items() if str(op).split(".")[-2:][0] not in ATEN}
