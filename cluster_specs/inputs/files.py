"""The one place that reads and writes users' files."""

import json
import os
import re
import shutil
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from cluster_specs.inputs.errors import InputError, did_you_mean, quoted

MAX_TEXT_BYTES = 64 * 2**20
MAX_LINE_LENGTH = 4000
MAX_NESTING = 64
_WRITE_BITS = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH

PathLike = str | os.PathLike[str]


def read_text(path: PathLike, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """Read a file in UTF-8, UTF-16, UTF-32 or Windows-1252, with plain newlines and no byte-order mark.

    The encoding is not guessed from statistics: such detectors misread short files, and logs with escape codes.
    """
    with _opened(path) as file:
        raw = file.read(max_bytes + 1)
    if len(raw) > max_bytes:
        raise InputError(f"{path}: larger than the limit of {max_bytes:,} bytes. Is it the right file?")
    return _decoded(raw, path)


def read_ends(path: PathLike, nbytes: int) -> tuple[str, bool]:
    """Return the text of a log, and whether it is whole. Of a long one, only `nbytes` at each end are read."""
    with _opened(path) as file:
        head, tail = file.read(nbytes), file.read(nbytes + 1)
        is_whole = len(tail) <= nbytes
        if not is_whole:
            file.seek(max(nbytes, file.seek(0, os.SEEK_END) - nbytes) // 4 * 4)  # where a character of UTF-32 starts
            tail = file.read(nbytes)
    # A job that is killed on a network file system leaves zero bytes in its log.
    return _decoded(re.sub(rb"\0{8,}", b"", head + tail), path, most_zeros=0.002), is_whole


@contextmanager
def _opened(path: PathLike) -> Iterator[BinaryIO]:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            yield file
    except FileNotFoundError:
        raise InputError(f"{path}: no such file.{_similar_file(Path(path))}") from None
    except IsADirectoryError:
        raise InputError(f"{path}: this is a folder. Give a file.") from None
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: cannot be read: {getattr(error, 'strerror', error)}.") from None


def _decoded(raw: bytes, path: PathLike, most_zeros: float = 0.0) -> str:
    """Text has no more than this share of zero bytes, which are dropped. Compressed data has twice as many."""
    try:
        text = raw.decode(json.detect_encoding(raw))  # it tells the forms of Unicode apart, for any text
    except UnicodeDecodeError:
        text = raw.decode("cp1252", errors="replace")
    if text.count("\0") > most_zeros * len(text):
        raise InputError(f"{path}: not a text file. Save it as UTF-8.")
    # Ctrl-Z is the end-of-file mark that some Windows tools leave.
    return text.replace("\0", "").lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def _similar_file(path: Path) -> str:
    with suppress(OSError):
        hint = did_you_mean(path.name, (other.name for other in path.parent.glob(f"*{path.suffix}")))
        if hint.endswith("?"):
            return hint
    return " Check the path."


def plain_lines(text: str) -> list[str]:
    """Split a program's output into lines, without terminal escape codes, and none so long that it slows a pattern."""
    # Pasting often loses the escape character and leaves the rest.
    return [re.sub(r"(?:\x1b|\^\[)?\[[0-9;]{1,20}m", "", line[:MAX_LINE_LENGTH]) for line in text.split("\n")]


def check_writable(path: PathLike) -> None:
    """Refuse early what `write_atomic` would refuse after long work. It leaves nothing behind."""
    given = Path(os.path.expanduser(path))
    if os.path.isdir(given):
        raise InputError(f"{os.fspath(path) or quoted('')}: cannot be written: it is a folder. Give a file's name.")
    _check_not_read_only(path)
    if os.path.exists(given) and not os.path.isfile(given):
        return
    folder = next(parent for parent in Path(os.path.realpath(given)).parents if os.path.exists(parent))
    if not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
        raise InputError(f"{path}: cannot be written: {folder} is not a folder that you may write to.")


def _check_not_read_only(path: PathLike) -> None:
    """Refuse a read-only file, which a rename would replace. Its mode is checked too, since root may write to any."""
    given = os.path.expanduser(path)
    if os.path.isfile(given) and not (os.access(given, os.W_OK) and os.stat(given).st_mode & _WRITE_BITS):
        raise InputError(f"{path}: cannot be written: it is read-only. Choose another name, or make it writable.")


def write_atomic(path: PathLike, content: str | bytes) -> None:
    """Replace the file in one step, so that a failed write leaves the old one whole."""
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    _check_not_read_only(path)
    try:
        given = Path(path).expanduser()
        if given.exists() and not given.is_file():  # a pipe or a device must not be replaced, and a folder raises
            with suppress(BrokenPipeError):  # its reader has seen enough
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
    return parse_json(read_text(path, max_bytes), path)


def parse_json(text: str, path: PathLike) -> dict[str, Any]:
    text = unfenced(text)
    if not text.strip():
        raise InputError(f"{path}: the file is empty.")
    try:
        data = json.loads(text, object_pairs_hook=without_duplicates)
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
    """Remove the Markdown fences that get pasted along with an example."""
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


def without_duplicates(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise InputError(f"duplicate key {quoted(key)}. Keep one.")
        mapping[key] = value
    return mapping
