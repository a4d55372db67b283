"""One of a user's files, or one command of a script, as flat settings."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Form = Literal["command", "log", "json", "yaml", "toml", "python"]

_CONSTANTS = {"true": True, "yes": True, "false": False, "no": False, "none": None, "null": None, "": None}
_NUMBER = re.compile(
    r"[-+]?(?:[0-9][0-9_]{0,25}(?<!_)\.?[0-9]{0,25}|\.[0-9]{1,25})(?:e[-+]?[0-9]{1,2})?", re.IGNORECASE
)


@dataclass(frozen=True)
class Unknown:
    """A value that only running the file would tell. `known` is the rest of its text, such as the end of a path."""

    cause: str
    known: str = ""


class Step(NamedTuple):
    """What a line of a log, at this position in it, says of the speed. A trainer prints a time, a rate or both."""

    position: int
    time_s: float | None = None
    tokens_per_device_s: float | None = None
    samples_per_s: float | None = None


class Logged(NamedTuple):
    """What one trainer printed. `memory_gib` is the most of any rank, `allocated` or `reserved` as it says."""

    values: Mapping[str, Any]
    steps: Sequence[Step] = ()
    memory_gib: float | None = None
    memory_kind: str = "allocated"


@dataclass(frozen=True, eq=False)
class Document:
    """A file of settings, a command, or what one trainer printed in a log. Make one with `Document.of`.

    The names in `values` are folded to lower case and underscores, and `written` has them as the file spells them.
    A command also has the `words` that are no flags, and the `variables` that were set for it. `rests_on` names, for
    each setting, the variables whose fallbacks decided it. `doubts` are sentences on what could not be made out.
    """

    path: str
    form: Form
    values: Mapping[str, Any]
    written: Mapping[str, str]
    words: tuple[str, ...] = ()
    variables: Mapping[str, Any] = field(default_factory=dict)
    rests_on: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    doubts: tuple[str, ...] = ()
    role: str = ""  # the setting of another document that names this file
    trainer: str = ""  # of a log or a Python script
    logged: Logged | None = None
    text: str = ""  # of a Python file
    prefix: str = ""  # what goes before a setting's name to assign it in Python

    @classmethod
    def of(cls, path: str, form: Form, settings: Mapping[str, Any], **more: Any) -> "Document":
        flat = flattened(settings)
        values = {folded(name): plain(value) for name, value in flat.items()}
        return cls(path, form, values, {folded(name): name for name in flat}, **more)

    def has_any(self, *names: str) -> bool:
        """Tell whether it has one of these settings. A name that ends in a dot stands for a whole section."""
        sections = tuple(name for name in names if name.endswith("."))
        return any(name in names or name.startswith(sections) for name in self.values)

    def starts(self, pattern: str) -> bool:
        """Tell whether a word of the command, without its folder, is this program."""
        return any(re.fullmatch(pattern, word.rpartition("/")[2][:200]) for word in self.words)


def folded(name: str) -> str:
    return name.strip().lower().replace("-", "_")


def flattened(settings: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in settings.items():
        if isinstance(value, Mapping):
            flat.update(flattened(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def plain(value: Any) -> Any:
    """Make a value the same whether a command line, YAML or a log gave it."""
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, str):
        value = value.strip()
        if value.lower() in _CONSTANTS:
            return _CONSTANTS[value.lower()]
        if _NUMBER.fullmatch(value):
            value = float(value.replace("_", ""))
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def is_same(first: Any, second: Any) -> bool:
    """Compare two values regardless of letter case and the order of a list. None is the same as False."""

    def members(value: Any) -> set[str]:
        items = plain(value if isinstance(value, list | tuple) else [value])
        return {str(item).lower() for item in items if item is not None and item is not False}

    return members(first) == members(second)
