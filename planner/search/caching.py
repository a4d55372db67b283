"""Caches that live no longer than their search."""

from collections.abc import Callable
from functools import cache, cached_property, partial
from typing import Concatenate, ParamSpec, TypeVar, cast

_Self = TypeVar("_Self")
_Result = TypeVar("_Result")
_Arguments = ParamSpec("_Arguments")


def cached_method(
    method: Callable[Concatenate[_Self, _Arguments], _Result],
) -> "cached_property[Callable[_Arguments, _Result]]":
    """Each instance has a cache of its own. `functools.cache` on a method would keep every instance alive."""
    return cached_property(lambda self: cast("Callable[_Arguments, _Result]", cache(partial(method, self))))
