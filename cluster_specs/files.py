"""The one place that reads and writes users' files."""

import codecs
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, get_args

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from cluster_specs.errors import InputError, did_you_mean, quoted

MAX_TEXT_BYTES = 64 * 2**20
MAX_YAML_BYTES = 2**20
MAX_LINE_LENGTH = 4000
MAX_NESTING = 64
MAX_YAML_VALUES = 100_000  # with every alias expanded
MAX_PROBLEMS_SHOWN = 5

PathLike = str | os.PathLike[str]
_Model = TypeVar("_Model", bound=BaseModel)

_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_text(path: PathLike, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """The text of a file in UTF-8, UTF-16, UTF-32 or Windows-1252, with plain newlines and no byte-order mark."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            raw = file.read(max_bytes + 1)
    except FileNotFoundError:
        raise InputError(f"{path}: no such file.{_similar_file(Path(path))}") from None
    except IsADirectoryError:
        raise InputError(f"{path}: this is a folder. Give a file.") from None
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: cannot be read: {getattr(error, 'strerror', error)}.") from None
    if len(raw) > max_bytes:
        raise InputError(f"{path}: larger than the limit of {max_bytes:,} bytes. Is it the right file?")
    for encoding in _likely_encodings(raw):
        with suppress(UnicodeDecodeError):
            if "\0" not in (text := raw.decode(encoding)):
                # Ctrl-Z is the end-of-file mark that some Windows tools leave.
                return text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")
    raise InputError(f"{path}: not a text file. Save it as UTF-8.")


def _likely_encodings(raw: bytes) -> list[str]:
    if marked := [encoding for mark, encoding in _BYTE_ORDER_MARKS.items() if raw.startswith(mark)]:
        return marked[:1]
    head = raw[:200]
    for encoding, high_bytes in (("utf-16-le", head[1::2]), ("utf-16-be", head[::2])):
        if high_bytes.count(0) > len(head) / 4:
            return [encoding]
    return ["utf-8", "cp1252"]


def _similar_file(path: Path) -> str:
    with suppress(OSError):
        hint = did_you_mean(path.name, (other.name for other in path.parent.glob(f"*{path.suffix}")))
        if hint.endswith("?"):
            return hint
    return " Check the path."


def plain_lines(text: str) -> list[str]:
    """The lines of a program's output, without terminal escape codes, and none so long that it slows a pattern."""
    # Pasting often loses the escape character and leaves the rest.
    return [re.sub(r"(?:\x1b|\^\[)?\[[0-9;]{1,20}m", "", line[:MAX_LINE_LENGTH]) for line in text.split("\n")]


def check_writable(path: PathLike) -> None:
    """Refuse early what `write_atomic` would refuse after long work. It leaves nothing behind."""
    given = Path(os.path.expanduser(path))
    if os.path.isdir(given):
        raise InputError(f"{os.fspath(path) or quoted('')}: cannot be written: it is a folder. Give a file's name.")
    if os.path.exists(given) and not os.path.isfile(given):
        return
    folder = next(parent for parent in Path(os.path.realpath(given)).parents if os.path.exists(parent))
    if not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
        raise InputError(f"{path}: cannot be written: {folder} is not a folder that you may write to.")


def write_atomic(path: PathLike, content: str | bytes) -> None:
    """Replace the file in one step, so that a failed write leaves the old one whole."""
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    try:
        given = Path(path).expanduser()
        if given.exists() and not given.is_file():  # a pipe or a device must not be replaced, and a folder raises
            given.write_bytes(data)
            return
        target = Path(os.path.realpath(given))
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch = target.with_name(f".{os.urandom(8).hex()}.tmp")
        try:
            with scratch.open("xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, scratch)
            os.replace(scratch, target)
        finally:
            scratch.unlink(missing_ok=True)
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: cannot be written: {getattr(error, 'strerror', error)}.") from None


def read_json(path: PathLike, max_bytes: int = MAX_TEXT_BYTES) -> dict[str, Any]:
    text = unfenced(read_text(path, max_bytes))
    if not text.strip():
        raise InputError(f"{path}: the file is empty.")
    try:
        data = json.loads(text, object_pairs_hook=_without_duplicates)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not valid JSON: {_json_fault(text, error)}.") from None
    except RecursionError:
        raise InputError(f"{path}: nested too deeply.") from None
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None
    if not isinstance(data, dict):
        raise InputError(f"{path}: expected a JSON object, but found {quoted(data)}.")
    return data


def unfenced(text: str) -> str:
    """Without the Markdown fences that get pasted along with an example."""
    return re.sub(r"(?m)^```\w*$", "", text)


def _json_fault(text: str, error: json.JSONDecodeError) -> str:
    before, rest = text[: error.pos].rstrip(), text[error.pos :]
    if rest.startswith(("//", "/*", "#")):
        return "it allows no comments. Remove this one"
    if before.endswith(",") and rest.startswith(("}", "]")):
        return "it allows no comma before a closing bracket. Remove that comma"
    if not rest.strip() or error.msg.startswith("Unterminated"):
        return "the file ends too early, as if it was cut off"
    return error.msg.removesuffix(" at")


def _without_duplicates(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise InputError(f"duplicate key {quoted(key)}. Keep one.")
        mapping[key] = value
    return mapping


def fold_keys(mapping: Mapping[Any, Any]) -> dict[str, Any]:
    """The mapping with keys such as `Devices-Per-Node` spelt as `devices_per_node`."""
    return _without_duplicates((re.sub(r"[\s-]+", "_", str(k).strip().lower()), v) for k, v in mapping.items())


class _Loader(yaml.SafeLoader):
    """YAML without the traps of version 1.1, where `no` is false, `010` is eight and `1:30` is ninety."""


_Loader.yaml_implicit_resolvers = {}
for _tag, _pattern in {
    "null": "~|null|Null|NULL|",
    "bool": "true|True|TRUE|false|False|FALSE",
    "int": "-?(0|[1-9][0-9]{0,30})",
    "float": r"-?[0-9]+\.[0-9]+([eE][-+]?[0-9]+)?",
    "merge": "<<",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"(?:{_pattern})$"), None)

_TYPOGRAPHY = str.maketrans("\u00a0\u202f\u201c\u201d\u2018\u2019", "  \"\"''", "\u200b\ufeff")


def read_yaml(path: PathLike) -> dict[str, Any]:
    """The file's top-level mapping, with its keys folded. A `Schema` folds the keys of the mappings inside it."""
    text = unfenced(read_text(path, MAX_YAML_BYTES)).translate(_TYPOGRAPHY)
    if not re.search(r"(?m)^ *\t", text):
        return _parse_yaml(text.replace("\t", " "), path)
    # YAML forbids tabs as indentation. They are accepted where every usual width that makes sense means the same.
    readings, errors = [], []
    for width in (2, 4, 8):
        try:
            readings.append(_parse_yaml(text.expandtabs(width), path))
        except InputError as error:
            errors.append(error)
    if not readings:
        raise InputError(f"{errors[0]} The file is indented with tabs; try spaces.")
    if any(reading != readings[0] for reading in readings):
        raise InputError(f"{path}: indented with both tabs and spaces, in a way that is ambiguous. Use spaces.")
    return readings[0]


def _parse_yaml(text: str, path: PathLike) -> dict[str, Any]:
    try:
        _check_yaml_events(yaml.parse(text, _Loader))
        documents = [document for document in yaml.load_all(text, _Loader) if document is not None]
        if len(documents) != 1:
            raise InputError("holds several YAML documents. Keep one." if documents else "the file is empty.")
        if not isinstance(documents[0], dict):
            raise InputError(f"expected lines of 'key: value', but found {quoted(documents[0])}.")
        return fold_keys(documents[0])
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        start = f" ({error.context} from line {error.context_mark.line + 1})" if error.context_mark else ""
        raise InputError(f"{path}{line}: not valid YAML: {error.problem}{start}.") from None
    except yaml.reader.ReaderError as error:
        line_number = text.count("\n", 0, error.position) + 1
        raise InputError(f"{path}, line {line_number}: holds a control character. Remove it.") from None
    except (ValueError, OverflowError) as error:
        raise InputError(f"{path}: {error}") from None


def _check_yaml_events(events: Iterator[yaml.Event]) -> None:
    """Refuse duplicate keys, tags, deep nesting and exploding aliases, before any value is built."""
    values = 0
    anchor_sizes: dict[str | None, int] = {}
    unclosed: list[tuple[yaml.CollectionStartEvent, int, list[yaml.NodeEvent]]] = []

    def refuse(event: yaml.Event, problem: str) -> yaml.MarkedYAMLError:
        return yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)  # type: ignore[arg-type]

    for event in events:
        if isinstance(event, yaml.CollectionEndEvent):
            start, values_before, children = unclosed.pop()
            anchor_sizes[start.anchor] = values - values_before + 1
            seen = set()
            for key in children[::2] if isinstance(start, yaml.MappingStartEvent) else ():
                if isinstance(key, yaml.ScalarEvent):
                    if key.value in seen:
                        raise refuse(key, f"duplicate key {quoted(key.value)}. Keep one")
                    seen.add(key.value)
        elif isinstance(event, yaml.NodeEvent):
            if getattr(event, "tag", None) not in (None, "tag:yaml.org,2002:str"):
                raise refuse(event, "tags ('!...') are not supported")
            if isinstance(event, yaml.AliasEvent) and any(start.anchor == event.anchor for start, _, _ in unclosed):
                raise refuse(event, "an alias refers to the value that holds it")
            values += anchor_sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
            if values > MAX_YAML_VALUES:
                raise refuse(event, f"above the limit of {MAX_YAML_VALUES:,} values, with aliases expanded")
            if unclosed:
                unclosed[-1][2].append(event)
            if isinstance(event, yaml.CollectionStartEvent):
                unclosed.append((event, values, []))
                if len(unclosed) > MAX_NESTING:
                    raise refuse(event, f"nested deeper than the limit of {MAX_NESTING} levels")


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
