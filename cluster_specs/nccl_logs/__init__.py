"""Reading the results of nccl-tests and rccl-tests: what they print, or the JSON file that `-J` writes."""

from pathlib import Path

from cluster_specs.inputs.errors import InputError, warn
from cluster_specs.inputs.files import PathLike, read_json, read_text
from cluster_specs.nccl_logs.json_report import json_table
from cluster_specs.nccl_logs.printed import printed_tables
from cluster_specs.nccl_logs.tables import NcclRun, Table, run_of

__all__ = ["NcclRun", "parse_nccl_log", "read_nccl_log"]


def read_nccl_log(path: PathLike) -> list[NcclRun]:
    text = read_text(path)
    if text.lstrip().startswith("{"):
        return _runs([json_table(read_json(path), str(path))], str(path))
    return parse_nccl_log(text, str(path))


def parse_nccl_log(text: str, source: str) -> list[NcclRun]:
    return _runs(printed_tables(text), source)


def _runs(tables: list[Table], source: str) -> list[NcclRun]:
    """Keep the tables that can be used. Whatever is left out draws a warning, or an error if nothing else remains."""
    runs, refusals = [], []
    for table in tables:
        name = f"{source}: {table.program}" if table.program and len(tables) > 1 else source
        if table.unread_rows:
            warn(f"{name}: rows that are cut short or damaged are left out: {table.unread_rows} of them.")
        if table.stopped:
            warn(f"{name}: the test stopped with an error, so its largest sizes may be missing.")
        try:
            runs.append(run_of(table, Path(source).name))
        except InputError as error:
            refusals.append(f"{name}: {error}")
    if not runs:
        raise InputError(refusals[0])
    for refusal in refusals:
        warn(f"{refusal} That table is left out.")
    return runs
