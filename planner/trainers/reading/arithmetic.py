"""The value of an expression of literals and arithmetic, from its syntax tree. Nothing is run."""

import ast
import operator
import warnings
from collections.abc import Callable, Mapping
from typing import Any

_LARGEST, _LONGEST = 10**30, 10_000
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: lambda base, exponent: base ** min(exponent, 200),  # which is then refused as too large
    ast.LShift: lambda value, bits: value << min(bits, 200),
    ast.USub: operator.neg,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


class NotConstantError(Exception):
    """The expression needs more than arithmetic on what is known."""


def evaluate(expression: str | ast.expr, names: Mapping[str, Any]) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):  # of Python's parser, about text that is no Python
            tree = ast.parse(expression.strip(), mode="eval").body if isinstance(expression, str) else expression
        return _value(tree, names)
    except (SyntaxError, ValueError, TypeError, LookupError, ArithmeticError, RecursionError, MemoryError):
        raise NotConstantError from None


def _value(node: ast.expr, names: Mapping[str, Any]) -> Any:
    match node:
        case ast.Constant(value=bool() | int() | float() | str() | None):
            return _bounded(node.value)
        case ast.Name():
            return names[node.id]
        case ast.List() | ast.Tuple():
            return _bounded([_value(item, names) for item in node.elts])
        case ast.UnaryOp():
            return _OPERATORS[type(node.op)](_value(node.operand, names))
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            operands = _value(left, names), _value(right, names)
            _check_operands(op, *operands)
            return _bounded(_OPERATORS[type(op)](*operands))
    raise NotConstantError


def _check_operands(op: ast.AST, *operands: Any) -> None:
    """Refuse to repeat or format text, or to repeat a list so often that it would fill the memory."""
    has_list = any(isinstance(each, list) for each in operands)
    is_many = any(isinstance(each, int) and each > _LONGEST for each in operands)
    if (has_list and is_many) or (isinstance(op, ast.Mult | ast.Mod) and str in map(type, operands)):
        raise NotConstantError


def _bounded(value: Any) -> Any:
    if isinstance(value, complex) or (isinstance(value, int | float) and not abs(value) < _LARGEST):
        raise NotConstantError
    if isinstance(value, list | str) and _size(value) > _LONGEST:
        raise NotConstantError
    return value


def _size(value: Any) -> int:
    if not isinstance(value, list):
        return len(value) if isinstance(value, str) else 1
    total = 1
    for item in value:
        if (total := total + _size(item)) > _LONGEST:
            break
    return total
