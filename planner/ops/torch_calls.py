"""Calling the PyTorch operator of an op without a rule. A plan file may name anything, so what may be called is listed.

A call is the operator's full name and its arguments by name, with `{"input": i}` for each tensor:
`["aten.cummax.default", {"self": {"input": 0}, "dim": 1}]`.
"""

import re
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import Any

from cluster_specs.inputs.errors import InputError, quoted

_FULL_NAME = re.compile(r"\w+\.\w+\.\w+")
# The types in an operator's schema that a call may give a value for. A device or a storage is none of them.
_PLAIN_TYPE = re.compile(r"(Optional\[|List\[)*(Tensor|number|int|float|bool|str)\]*")

# Other libraries' operators that a model which the user gave to this process calls. A file never adds to them.
_users_operators: set[str] = set()


@cache
def pure_aten() -> frozenset[str]:
    text = files(__package__).joinpath("pure_aten.txt").read_text(encoding="utf-8")
    return frozenset(f"aten.{name}" for name in re.sub("#.*", "", text).split())


def admit(operator: Any, arguments: Mapping[str, Any]) -> bool:
    """Tell whether this call, made by the user's own model, can be made again. If so, allow it in this process."""
    if not _is_plain(operator, arguments):
        return False
    if operator.namespace != "aten":
        _users_operators.add(str(operator))
    return _is_allowed(str(operator))


def check_saved_call(call: Any) -> None:
    """Refuse, as a plan is opened, a call that no importer writes.

    A plan with another library's operator opens, since it can be priced and exported without a call.
    """
    name = _name_of(call)
    if name.startswith("aten.") and not _is_allowed(name):
        raise _refusal(name)


def check_allowed(call: Any) -> None:
    if not _is_allowed(name := _name_of(call)):
        raise _refusal(name)


def call_in_torch(attrs: Mapping[str, Any], *tensors: Any) -> list[Any]:
    """Run an opaque op with these attributes. `NotImplementedError` says that it cannot run here."""
    no_kernel = f"the op {attrs.get('name')} has no rule, and no kernel that can run here"
    if "call" not in attrs:
        raise NotImplementedError(no_kernel)
    check_allowed(attrs["call"])
    full_name, arguments = attrs["call"]
    if (operator := _operator(full_name)) is None:
        raise NotImplementedError(no_kernel)
    if not _is_plain(operator, arguments):
        raise _refusal(full_name)

    def filled(argument: Any) -> Any:
        if isinstance(argument, list):
            return [filled(item) for item in argument]
        return tensors[argument["input"]] if isinstance(argument, dict) else argument

    try:
        results = operator(**{key: filled(argument) for key, argument in arguments.items()})
    except (RuntimeError, LookupError, TypeError, ValueError) as error:
        raise NotImplementedError(f"{no_kernel}: {str(error).partition(chr(10))[0]}") from None
    return list(results) if isinstance(results, list | tuple) else [results]


def _name_of(call: Any) -> str:
    match call:
        case [str(name), dict()] if _FULL_NAME.fullmatch(name):
            return name
        case [name, *_]:
            raise _refusal(name)
    raise _refusal(call)


def _is_allowed(full_name: str) -> bool:
    return full_name.rpartition(".")[0] in pure_aten() or full_name in _users_operators


def _refusal(name: object) -> InputError:
    return InputError(
        f"the plan calls {quoted(name)}, which is not among the pure tensor ops that a plan file may call. "
        "If the op is your model's own, give that model to planner.load_model in the same process."
    )


def _operator(full_name: str) -> Any:
    """Find an operator by name. Return None if PyTorch is not installed, or does not have it."""
    try:
        import torch
    except ImportError:
        return None
    namespace, name, overload = full_name.split(".")
    packet = getattr(getattr(torch.ops, namespace), name, None)
    return getattr(packet, overload) if packet is not None and overload in packet.overloads() else None


def _is_plain(operator: Any, arguments: Mapping[str, Any]) -> bool:
    """Tell whether this overload writes to no argument, gives only tensors, and takes only plain values."""
    schema = operator._schema
    given = [each for each in schema.arguments if arguments.get(each.name) is not None]
    return (
        not schema.is_mutable
        and bool(schema.returns)
        and all("Tensor" in str(result.type) for result in schema.returns)
        and all(_PLAIN_TYPE.fullmatch(str(each.real_type)) for each in given)
        and not arguments.get("pin_memory")
    )
