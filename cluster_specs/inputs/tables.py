"""Tables of comma-separated values, as spreadsheets and people save them."""

import csv
import io
import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from cluster_specs.inputs.errors import InputError, did_you_mean, quoted, warn
from cluster_specs.inputs.files import MAX_LINE_LENGTH, PathLike, read_text, unfenced

MAX_ROWS = 100_000
_DELIMITERS = ",;\t|"
_TITLE_ROWS = 50  # the header is looked for this far down
_TITLE = re.compile(rf'[^"{_DELIMITERS}]+')
_PADDED = re.compile(r"\t*([,;|])\t*")  # such tabs only align the columns
_BLANKS = {"", "-", "n/a", "na", "#n/a", "null"}
_EITHER = re.compile(r"[1-9]\d{0,2}([.,])\d{3}(?:\1\d{3})*")  # the mark may group thousands
_DECIMALS = re.compile(r"([.,])\d+(?:[eE][-+]?\d+)?$")


class Row(NamedTuple):
    """`cells` has the known columns that are filled in. A row with a `fault` could not be matched to the header."""

    line: int
    cells: dict[str, str]
    fault: str = ""


def read_table(path: PathLike, columns: Mapping[str, type], required: Collection[str]) -> list[Row]:
    """Read the rows under the header, which is the first line that names the most of `columns`.

    The cells of `int` and `float` columns come with a decimal point, whichever mark the table uses.
    """
    text = unfenced(read_text(path))
    lines = text.split("\n", _TITLE_ROWS)[:_TITLE_ROWS]
    named = [len(set(map(_folded, _TITLE.findall(line))).intersection(columns)) for line in lines]
    at = named.index(max(named))
    delimiter = _delimiter(lines[at])
    records = [(line, cells) for line, cells in _records(text, delimiter, path) if line > at] if named[at] else []
    if not records:
        raise InputError(f"{path}: no header row was found. One line must name the columns {', '.join(required)}.")
    (line, titles), *records = records
    header = [_folded(title) for title in titles]
    _check_header(header, columns, required, f"{path}, line {line}")
    records = [(line, cells) for line, cells in records if [_folded(cell) for cell in cells[:3]] != header[:3]]
    if not records:
        raise InputError(f"{path}: there is no row under the header. Add one.")
    if len(records) > MAX_ROWS:
        raise InputError(f"{path}: above the limit of {MAX_ROWS:,} rows. Split the table.")
    rows = [_row(line, header, cells, columns) for line, cells in records]
    numbers = [cell for row in rows for name, cell in row.cells.items() if columns[name] is not str]
    marks = {match[1] for cell in numbers if not _EITHER.fullmatch(cell) and (match := _DECIMALS.search(cell))}
    mark = marks.pop() if len(marks) == 1 else None
    return [_with_decimal_points(row, columns, mark, delimiter) for row in rows]


def _delimiter(header: str) -> str:
    sniffer = csv.Sniffer()
    sniffer.preferred = []  # or else one comma in a title would outweigh all semicolons
    try:
        return sniffer.sniff(_PADDED.sub(r"\1", header[:MAX_LINE_LENGTH]), _DELIMITERS).delimiter
    except csv.Error:  # a single title
        return ","


def _records(text: str, delimiter: str, path: PathLike) -> list[tuple[int, list[str]]]:
    """List the rows with their line numbers, leaving out empty rows and comments."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=delimiter != "\t")
    try:
        records = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}. Look for a quote that is not closed.") from None
    return [(line, cells) for line, cells in records if any(cells) and (cells[0][:1] != "#" or any(cells[1:2]))]


def _folded(title: str) -> str:
    return re.sub(r"[\s-]+", "_", title.strip("\ufeff\u200b#").strip().lower())


def _check_header(header: list[str], columns: Collection[str], required: Collection[str], where: str) -> None:
    unknown = [name for name in header if name and name not in columns]
    for name in columns:
        if header.count(name) > 1:
            raise InputError(f"{where}: there are two columns {quoted(name)}. Keep one.")
        if name in required and name not in header:
            hint = did_you_mean(name, unknown)
            near = f" Is it {hint.removeprefix(' Did you mean ')}" if hint.endswith("?") else ""
            raise InputError(f"{where}: the column {quoted(name)} is missing. Add it.{near}")
    for name in unknown:
        hint = did_you_mean(name, set(columns).difference(header))
        warn(f"{where}: the column {quoted(name)} is not known, and is not read.{hint if hint.endswith('?') else ''}")


def _row(line: int, header: list[str], cells: list[str], columns: Collection[str]) -> Row:
    named = {name: cell for name, cell in zip(header, cells) if name in columns and cell.lower() not in _BLANKS}
    if any(cells[len(header) :]):
        return Row(line, named, "it has more cells than the header. Put a cell that holds the separator in quotes.")
    return Row(line, named)


def _with_decimal_points(row: Row, columns: Mapping[str, type], mark: str | None, delimiter: str) -> Row:
    """`mark` is the decimal mark that the table's other numbers show, if they show one."""
    for name, cell in row.cells.items():
        if columns[name] is str:
            continue
        own = mark
        if mark is None and (match := _EITHER.fullmatch(cell)):
            if columns[name] is float and match[1] == "," and delimiter != ";":
                whole, fraction = cell.replace(",", ""), cell.replace(",", ".")
                return row._replace(fault=f"{name}: {quoted(cell)} is ambiguous. Write {whole} or {fraction}.")
            own = "," if delimiter == ";" and (columns[name] is float) == (match[1] == ",") else "."
        if own == ",":
            row.cells[name] = cell.replace(".", "").replace(",", ".")
    return row
