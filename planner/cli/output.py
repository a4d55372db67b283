"""Answers go to standard output, and everything else to standard error."""

import json
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from enum import IntEnum
from typing import Any

from rich.console import Console, RenderableType
from rich.text import Text

from planner.report.wording import printable

_WIDEST = 110


class Status(IntEnum):
    DONE = 0
    FAILED = 1
    BAD_INPUT = 2
    NO_PLAN_FITS = 3


def _console(stderr: bool = False) -> Console:
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    console.width = min(console.width, _WIDEST) if console.is_terminal else _WIDEST
    return console


def answer(as_json: bool, data: Mapping[str, Any], screen: RenderableType) -> None:
    """Print a command's result: `data` for scripts, or `screen` for people."""
    if as_json:
        print(json.dumps(data, indent=2))
        return
    console = _console()
    with console.capture() as captured:
        console.print(screen)
    text = "\n".join(line.rstrip() for line in captured.get().splitlines())
    print(text.encode(console.encoding, "replace").decode(console.encoding))


def complain(kind: str, message: str) -> None:
    label = (f"{kind}: ", "bold red" if kind == "error" else "yellow")
    _console(stderr=True).print(Text.assemble(label, "\n".join(map(printable, message.split("\n")))), soft_wrap=True)


def wrote(path: object) -> None:
    _console(stderr=True).print(f"Wrote {printable(str(path))}", style="dim", soft_wrap=True)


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
