"""Answers go to standard output, and everything else to standard error."""

import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from enum import IntEnum
from typing import Any, TextIO

from rich.console import Console, RenderableType
from rich.text import Text

from planner.printable import printable

_WIDEST = 110


class Status(IntEnum):
    DONE = 0
    FAILED = 1
    BAD_INPUT = 2
    NO_PLAN_FITS = 3


class _Stream:
    """A standard stream whose failure loses nothing else.

    A reader that has seen enough, such as `head`, changes neither the files that are written nor the exit status.
    Any other failure is an error if the stream `holds_answers`.
    """

    def __init__(self, stream: TextIO, holds_answers: bool) -> None:
        self._stream, self._holds_answers = stream, holds_answers

    def write(self, text: str) -> int:
        try:
            if text != "":  # Typer probes a stream with empty text, and would swallow the error
                self._stream.write(text)
                self._stream.flush()
        except OSError as error:
            with open(os.devnull, "w") as nowhere:  # what is still buffered would fail again at exit
                os.dup2(nowhere.fileno(), self._stream.fileno())
            if self._holds_answers and not isinstance(error, BrokenPipeError):
                raise ValueError(f"standard output cannot be written: {error.strerror}.") from None
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def guarded_streams() -> Iterator[None]:
    """Guard all that a command prints, Typer's help included. A stream that was closed at the start is None."""
    answers: Any = sys.stdout and _Stream(sys.stdout, holds_answers=True)
    messages: Any = sys.stderr and _Stream(sys.stderr, holds_answers=False)
    with redirect_stdout(answers), redirect_stderr(messages):
        yield


def _console(stderr: bool = False) -> Console:
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    console.width = min(console.width, _WIDEST) if console.is_terminal else _WIDEST
    return console


def answer(as_json: bool, data: Mapping[str, Any], screen: RenderableType) -> None:
    """Print a command's result: `data` for scripts, or `screen` for people."""
    print(json.dumps(data, indent=2) if as_json else _rendered(screen))


def _rendered(screen: RenderableType) -> str:
    console = _console()
    with console.capture() as captured:
        console.print(screen)
    text = "\n".join(line.rstrip() for line in captured.get().splitlines())
    return text.encode(console.encoding, "replace").decode(console.encoding)


def complain(kind: str, message: str) -> None:
    label = (f"{kind}: ", "bold red" if kind == "error" else "yellow")
    _note(Text.assemble(label, "\n".join(map(printable, message.split("\n")))))


def wrote(path: object) -> None:
    _note(Text(f"Wrote {printable(str(path))}", "dim"))


def _note(text: Text) -> None:
    _console(stderr=True).print(text, soft_wrap=True)


@contextmanager
def working(text: str) -> Iterator[Callable[[str], None]]:
    """Show a line of progress on a terminal, and keep what a user's model prints off standard output."""
    console = _console(stderr=True)
    with redirect_stdout(sys.stderr):
        if not console.is_terminal:
            yield lambda text: None
            return
        with console.status(Text(text), refresh_per_second=4) as status:
            yield lambda text: status.update(Text(printable(text)))
