"""A command's `--help`, with its options under headings, so that a newcomer need read only the first few."""

from typing import Any

from typer.core import TyperCommand

from planner.program.switches import SWITCHES, Scope

_FEW = 8  # up to this many options are listed without headings
_MAIN = "Main options"
_BUDGET = "Days and money"
_OUTPUT = "Output"
_FINE_TUNING = "Fine-tuning"
_TRAINING = "Precision and training"
_SPEED = "Speed and memory"
_LAYOUT = "Layout"
_SEARCH = "Safety and search"
_HEADINGS = (_MAIN, _BUDGET, _OUTPUT, _FINE_TUNING, _TRAINING, _SPEED, _LAYOUT, _SEARCH)

_FINE_TUNING_KEYS = ("lora_rank", "lora_targets", "quantization", "upcast_frozen", "objective")
_USUAL_MAIN = ("cluster", "global_batch", "seq_len", "engine", "job", "output")
_OWN_MAIN = {
    "sweep": ("clusters", "prices", "nodes", "tokens", "deadline", "global_batch"),
    "review": ("model", "cluster", "variables", "seq_len", "output", "as_json"),
}


def _heading(command: str, name: str) -> str:
    """Choose an option's heading. That of a job key follows from its row in the table of switches."""
    if name in _OWN_MAIN.get(command, _USUAL_MAIN):
        return _MAIN
    if name in ("tokens", "price"):
        return _BUDGET
    if name in _FINE_TUNING_KEYS:
        return _FINE_TUNING
    if name in ("seq_len", "global_batch", "engine", "job"):
        return _TRAINING
    if not (switch := SWITCHES.get(name)):
        return _OUTPUT
    if switch.scope is Scope.TRAINER:
        return _SPEED if switch.searchable else _TRAINING
    return _LAYOUT if switch.scope is Scope.LAYOUT else _SEARCH


class GroupedHelp(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        records = [(each, record) for each in self.get_params(ctx) if (record := each.get_help_record(ctx))]
        if len(records) <= _FEW or not any(each.name == "global_batch" for each, _ in records):
            super().format_options(ctx, formatter)
            return
        sections: dict[str, list[tuple[str, str]]] = {heading: [] for heading in ("Arguments", *_HEADINGS)}
        for each, record in records:
            is_argument = each.param_type_name == "argument"
            sections["Arguments" if is_argument else _heading(self.name or "", each.name or "")].append(record)
        for heading, rows in sections.items():
            if rows:
                with formatter.section(heading):
                    formatter.write_dl(rows)
