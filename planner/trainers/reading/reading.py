"""From the settings of some documents to our job keys, with an account of where each came from."""

import re
import shlex
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from cluster_specs.inputs.checking import check
from cluster_specs.inputs.errors import InputError
from cluster_specs.inputs.units import parse_count
from planner.models.decoder import Decoder
from planner.program.decisions import Decisions
from planner.program.request import Request
from planner.program.switches import ON_OFF, SWITCHES, Kind
from planner.trainers.flag_table import Flags, FlagTable
from planner.trainers.reading.documents import Document, Logged, Unknown, folded, is_same, plain

MODEL, DEVICES = "model", "devices"
"""Besides the job keys, these are what a setting can decide."""

_PRECEDENCE = {"log": 0, "command": 2}  # a file of settings lies between them


class Setting(NamedTuple):
    """One setting of a document. `name` is its key in the document's `values`."""

    value: Any
    name: str
    document: Document

    def __str__(self) -> str:
        document, written = self.document, self.document.written[self.name]
        if isinstance(self.value, Unknown) and "/" not in self.value.known:
            return f"--{written}" if document.form == "command" else written
        return in_words(document, written, document.values[self.name])


def in_words(document: Document, name: str, value: Any) -> str:
    """Write a setting as the document would. A name that starts with `$` is a variable of the environment."""
    is_flag = document.form == "command"
    if isinstance(value, Unknown):
        text = value.cause + (value.known if "/" in value.known else "")
    elif isinstance(value, list | tuple):
        text = shlex.join(map(str, value)) if is_flag else str(list(value)).replace("'", '"')
    elif isinstance(value, bool) or value is None:
        text = str(value) if document.form in ("python", "log", "command") else str(value).lower()
    elif isinstance(value, str) and document.form in ("json", "toml", "python") and not value.endswith(")"):
        text = f'"{value}"'
    else:
        text = shlex.quote(str(value)) if is_flag else str(value)
    if name.startswith("$"):
        return f"export {name[1:]}={text}"
    if is_flag:
        return f"--{name}" if value is True else f"--{name} {text}"
    return f"{name} = {text}" if document.form in ("toml", "python", "log") else f"{name}: {text}"


class Sizes(NamedTuple):
    """What some keys follow from, once the cluster or the model is known."""

    dp: int
    cp: int
    devices_per_node: int | None = None
    layers: int | None = None


class Speller(NamedTuple):
    """`spell` writes a plan as the trainer's settings. A setting that no file has yet is to be added to `document`."""

    document: Document
    spell: Callable[[Decisions], Flags]


class Reading:
    """The settings of all documents of a job, and the job keys that a trainer's reader has made of them.

    `stated` has the keys that the files state, and `assumed` those that they leave to a default. `sources` says where
    each of these came from. `unknown` has the keys that the files do not settle, each with the cause.
    """

    def __init__(self, engine: str | None, documents: Sequence[Document], rename: Callable[[str], str] = str) -> None:
        """`rename` gives the one name by which the reader knows a setting that has several."""
        self.engine, self.documents = engine, sorted(documents, key=lambda each: _PRECEDENCE.get(each.form, 1))
        self.stated: dict[str, Any] = {}
        self.assumed: dict[str, Any] = {}
        self.unknown: dict[str, str] = {}
        self.variables: dict[str, str] = {}  # for a key that is not known, the script's variable that decides it
        self.sources: dict[str, str] = {}
        self.unread: list[str] = [f"{each.path}: {doubt}" for each in documents for doubt in each.doubts]
        self.model: str | Decoder | None = None
        self.accumulation: int | None = None  # how many micro-batches a replica takes in a step
        self.later: list[Callable[[Sizes], dict[str, Any]]] = []  # these give keys once the cluster is known
        self.spellers: list[Speller] = []
        self.fixed: dict[str, Any] = {}  # the keys that the trainer's release has no way to change
        self.used: dict[str, None] = {}  # the names of the settings that were read, in order
        self.settings: dict[str, Setting] = {}
        self.overridden: list[tuple[str, Setting]] = []
        self._in_tables: dict[str, Any] = {}  # the flags of the trainer's tables, each with its default
        for document in self.documents:
            for own_name, value in document.values.items():
                self._add(rename(own_name), Setting(value, own_name, document))

    def _add(self, name: str, setting: Setting) -> None:
        earlier, is_program = self.settings.get(name), setting.document.form == "python"
        # A log tells what a script left open. So does a file of settings for a program in Python that loads it.
        if earlier and isinstance(setting.value, Unknown) and (earlier.document.form == "log" or is_program):
            return
        if earlier and earlier.document is not setting.document:
            self.overridden.append((name, earlier))
        self.settings[name] = setting

    def given(self, name: str) -> Any:
        """Return a setting as it stands, which may be `Unknown`, without counting it as read."""
        return self.settings[name].value if name in self.settings else None

    def get(self, name: str, decides: str, default: Any = None) -> Any:
        """Return a setting. If it is not known, then neither is the key that it `decides`."""
        value = self.given(name)
        self.used[name] = None
        if isinstance(value, Unknown) and decides not in self.unknown:
            self.unknown[decides] = f"{self.source_of(name)} depends on {value.cause}"
            if variable := re.fullmatch(r"\$(\w+)", value.cause):
                self.variables[decides] = variable[1]
        return default if value is None or isinstance(value, Unknown) else value

    def is_on(self, name: str, decides: str, default: bool = False) -> bool:
        return bool(self.get(name, decides, default))

    def text(self, name: str, decides: str, default: str = "") -> str:
        value = self.get(name, decides, default)
        return " ".join(map(str, value if isinstance(value, list) else [value])).lower()

    def count(self, name: str, decides: str) -> int | None:
        """Zero and -1 are how trainers say that a count is not set."""
        value = self.get(name, decides)
        value = value[0] if isinstance(value, list) and value else value
        try:
            return None if value in (None, 0, -1) else parse_count(value)
        except InputError as error:
            raise self.fault(name, str(error)) from None

    def fault(self, name: str, cause: str) -> InputError:
        document, own = self.settings[name].document, self.settings[name].name
        return InputError(f"{document.path}: {document.written.get(own, own)}: {cause}")

    def source_of(self, *names: str) -> str:
        found = [self.settings[name] for name in names if name in self.settings]
        texts = [text if len(text) <= 80 else text[:77] + "..." for text in map(str, found)]
        return ", ".join(dict.fromkeys(texts))

    def state(self, key: str, value: Any, *names: str) -> None:
        """Say what the settings of these names mean. If the files have none of them, it is the trainer's default."""
        if value is None:
            return
        if not any(self.given(name) is not None for name in names):
            self.assume(key, value, "the trainer's default")
            return
        self.stated[key], self.sources[key] = value, self.source_of(*names)
        self.assumed.pop(key, None)
        self.used.update(dict.fromkeys(names))

    def _state_by_absence(self, key: str, value: Any) -> None:
        """Some values are stated by leaving their flags out."""
        if key not in self.stated:
            self.stated[key], self.sources[key] = value, "no setting says otherwise"

    def state_absent_degrees(self) -> None:
        """Where the documents are the whole job, a parallel degree that they do not set is 1."""
        for key in ("tp", "pp", "cp", "ep"):
            if key not in self.unknown:
                self._state_by_absence(key, 1)

    def assume(self, key: str, value: Any, reason: str) -> None:
        if key not in self.stated:
            self.assumed[key], self.sources[key] = value, reason

    def drop(self, key: str) -> None:
        """Forget a key that has nothing to act on."""
        for keys in (self.stated, self.assumed, self.unknown):
            keys.pop(key, None)

    def value(self, key: str, default: Any = None) -> Any:
        return self.stated.get(key, self.assumed.get(key, default))

    def take(
        self, table: FlagTable, defaults: Mapping[str, Any] | None = None, incidental: Collection[str] = ()
    ) -> None:
        """Read a trainer's table of flags backwards.

        With `defaults`, the documents are the whole job, so a flag that they lack has its default or else is off.
        The `incidental` flags are written by an export, but are not needed to tell one value from another.
        """
        for key, row in table.rows.items():
            if isinstance(row, str):
                self._take_flag(key, folded(row), defaults)
            elif row:
                spellings = {
                    value: {folded(name): each for name, each in flags.items() if folded(name) not in incidental}
                    for value, flags in row.items()
                }
                self._take_spelling(key, spellings, defaults)

    def _take_flag(self, key: str, name: str, defaults: Mapping[str, Any] | None) -> None:
        values, default = SWITCHES[key].values, (defaults or {}).get(name)
        value = (self.count(name, key) or default) if values is Kind.COUNT else self.get(name, key, default)
        if value is not None:
            try:
                value = bool(value) if values is ON_OFF else getattr(check(Request, {key: value}, ""), key)
            except InputError as error:
                raise self.fault(name, str(error).removeprefix(f": {key}: ")) from None
            self._state_unless_on(key, value, [name])

    def _take_spelling(self, key: str, spellings: Mapping[Any, Flags], defaults: Mapping[str, Any] | None) -> None:
        names = list(dict.fromkeys(name for flags in spellings.values() for name in flags))
        self._in_tables |= {name: (defaults or {}).get(name) for name in names}
        present = [name for name in names if self.given(name) is not None]
        for name in present:
            if isinstance(self.given(name), Unknown):
                self.get(name, key)

        def holds(name: str, wanted: Any) -> bool:
            if name in present:
                return is_same(self.given(name), wanted)
            return defaults is not None and is_same(defaults.get(name), wanted)

        fitting = [value for value, flags in spellings.items() if all(holds(*pair) for pair in flags.items())]
        if not fitting or (defaults is None and not present):
            return
        value = max(fitting, key=lambda each: len(spellings[each]))
        if spellings[value]:
            self._state_unless_on(key, value, list(spellings[value]))
        elif len(spellings) > 1 and SWITCHES[key].default is not None:
            self._state_by_absence(key, value)

    def _state_unless_on(self, key: str, value: Any, names: Sequence[str]) -> None:
        """If one file turns something on, another that has it off does not undo that."""
        self.used.update(dict.fromkeys(names))
        off = SWITCHES[key].default
        if not (value == off and self.stated.get(key, off) != off and SWITCHES[key].values is not Kind.COUNT):
            self.state(key, value, *names)

    def restate(self, name: str, value: Any, because_of: str) -> None:
        """Give a setting the value that another spelling of it means."""
        if because_of in self.settings and not isinstance(self.given(because_of), Unknown):
            self.used[because_of] = None
            self.settings[name] = self.settings[because_of]._replace(value=plain(value))

    def mark_used(self, *names: str) -> None:
        """Keep these settings from being listed as not modelled."""
        self.used.update(dict.fromkeys(names))

    def restate_negations(self, rename: Callable[[str], str] = str) -> None:
        """Read a flag such as `--no_bf16` or `--compile.no-enable` as turning its setting off."""
        for name in list(self.settings):
            if (positive := re.sub(r"(^|\.)no_", r"\1", name)) != name and self.given(name) is True:
                self.restate(rename(positive), False, name)

    def not_modelled(self, name: str, consequence: str = "") -> None:
        self.used[name] = None
        verb = "may be on, and is" if isinstance(self.given(name), Unknown) else "is"
        self.unread.append(f"{self.source_of(name)} {verb} not modelled" + (consequence and f": {consequence}"))

    def list_the_rest(self, costly: str) -> None:
        """List the settings that are on and have not been read, if a table has them or they match `costly`."""
        for name, setting in self.settings.items():
            if name in self.used or not setting.value or is_same(setting.value, self._in_tables.get(name)):
                continue
            if re.search(costly, name[:200]) or name in self._in_tables:
                self.not_modelled(name)

    def keys_for(self, devices: int | None, given: Mapping[str, Any], **sizes: int | None) -> dict[str, Any]:
        """Return the keys that follow from the number of devices, such as the global batch."""
        keys = self.assumed | self.stated | dict(given)
        tp, pp, cp = (keys.get(key) or 1 for key in ("tp", "pp", "cp"))
        if not devices or devices % (tp * pp * cp) or (self.unknown.keys() - given.keys()) & {"tp", "pp", "cp"}:
            return {}
        dp, found = devices // (tp * pp * cp), {}
        if "global_batch" not in keys and self.accumulation and (micro_batch := keys.get("micro_batch")):
            found["global_batch"] = micro_batch * self.accumulation * dp
        for rule in self.later:
            with suppress(ZeroDivisionError):
                found |= rule(Sizes(dp, cp, **sizes))
        return found


class Reader(NamedTuple):
    """How a trainer's files are read.

    `recognises` tells whether a document is one of the trainer's own, and `read` is given all documents if one is.
    `scan` finds what the trainer printed in a log. `references` are its settings that name a further file.
    `read_python` makes a document of a path and its text, if that is a script which sets the trainer up.
    """

    recognises: Callable[[Document], bool]
    read: Callable[[Sequence[Document]], Reading]
    scan: Callable[[str], Logged]
    references: tuple[str, ...] = ()
    read_python: Callable[[str, str], Document | None] = lambda path, text: None


def names_in(value: Any) -> list[str]:
    """Read a list that may also be one text with commas."""
    items = value if isinstance(value, list) else [] if value is None else [value]
    return [name for item in items for name in re.split(r"[,\s]+", str(item)) if name]
