"""Checking a file's mappings against a pydantic model, with messages that name the field and the remedy."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from cluster_specs.inputs.errors import InputError, did_you_mean, quoted
from cluster_specs.inputs.files import without_duplicates

MAX_PROBLEMS_SHOWN = 5

_Model = TypeVar("_Model", bound=BaseModel)


def fold_keys(mapping: Mapping[Any, Any]) -> dict[str, Any]:
    """Return the mapping with keys such as `Devices-Per-Node` spelt as `devices_per_node`."""
    return without_duplicates((re.sub(r"[\s-]+", "_", str(k).strip().lower()), v) for k, v in mapping.items())


class Schema(BaseModel):
    """Base of a file's mappings: unknown keys are refused, letter case is forgiven, an empty value is left out."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _fold(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return data
        return {k: v for k, v in fold_keys(data).items() if v is not None or k not in cls.model_fields}


def check(model: type[_Model], data: object, source: str) -> _Model:
    """Validate `data`, and report what is wrong with it in one message that starts with `source`."""
    try:
        return model.model_validate(data)
    except ValidationError as error:
        # A misspelt key comes first, since it explains a missing one.
        found = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        problems = [_describe(model, problem) for problem in found[:MAX_PROBLEMS_SHOWN]]
        raise InputError(f"{source}: " + "\n  ".join(problems)) from None


def _describe(model: type[BaseModel], problem: Mapping[str, Any]) -> str:
    location, kind = problem["loc"], problem["type"]
    if kind == "extra_forbidden":
        *location, key = location
        cause = f"unknown key {quoted(key)}.{did_you_mean(key, _keys_at(model, location))}"
    elif kind == "missing":
        cause = "is missing. Add it."
    elif kind == "value_error":
        cause = str(problem["ctx"]["error"])
    elif kind == "literal_error":
        options = [text or number for text, number in re.findall(r"'([^']*)'|(\d+)", problem["ctx"]["expected"])]
        cause = f"{quoted(problem['input'])} is not known.{did_you_mean(str(problem['input']), options)}"
    elif kind in ("model_type", "dict_type"):
        hint = did_you_mean("", _keys_at(model, location)) if kind == "model_type" else ""
        cause = f"expected a mapping of 'key: value', but found {quoted(problem['input'])}.{hint}"
    else:
        cause = f"{problem['msg']}, but is {quoted(problem['input'])}.".removeprefix("Input ")
    field = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location).lstrip(".")
    return f"{field}: {cause}" if field else cause


def _keys_at(model: type[BaseModel], location: Iterable[str | int]) -> list[str]:
    def models_in(annotation: Any) -> list[type[BaseModel]]:
        if not get_args(annotation) and isinstance(annotation, type) and issubclass(annotation, BaseModel):
            return [annotation]
        return [found for argument in get_args(annotation) for found in models_in(argument)]

    for part in location:
        if isinstance(part, str) and part in model.model_fields:
            model = next(iter(models_in(model.model_fields[part].annotation)), model)
    return [field.alias or name for name, field in model.model_fields.items()]
