"""A table of text, which the terminal, Markdown and the page each lay out in their own way."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from rich import table
from rich.console import Console, RenderableType
from rich.text import Text

from planner.printable import printable

_FIGURE = re.compile(r"([-+]?[$€£¥₹]?\d[\d,.e+-]*([%MBT]| [a-zA-Z/]+)?|same|)")


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]

    @property
    def numeric(self) -> list[bool]:
        """Tell for each column whether it holds figures, which are set flush right."""
        return [all(_FIGURE.fullmatch(row[at]) for row in self.rows) for at in range(len(self.header))]

    def __rich__(self) -> table.Table:
        drawn = table.Table(box=None, pad_edge=False, show_header=any(self.header))
        for title, numeric in zip(self.header, self.numeric):
            drawn.add_column(Text(printable(title)), justify="right" if numeric else "left", overflow="fold")
        for row in self.rows:
            drawn.add_row(*(Text(printable(cell)) for cell in row))
        return drawn


def facts(pairs: dict[str, str]) -> table.Table:
    """Lay out labelled lines for the terminal."""
    grid = table.Table.grid(padding=(0, 2))
    grid.add_column(style="bold", no_wrap=True)
    grid.add_column(overflow="fold")
    for label, text in pairs.items():
        grid.add_row(Text(label), Text(printable(text)))
    return grid


def as_text(screen: RenderableType) -> str:
    """Lay a screen out as a command would for a pipe."""
    console = Console(width=110, color_system=None, markup=False, emoji=False, highlight=False, force_jupyter=False)
    with console.capture() as captured:
        console.print(screen)
    return "\n".join(line.rstrip() for line in captured.get().splitlines())
