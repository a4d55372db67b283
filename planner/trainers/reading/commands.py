"""The commands of a shell script or of a pasted line, each as a document."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from cluster_specs.inputs.errors import InputError
from cluster_specs.inputs.files import parse_json, unfenced
from planner.trainers.reading.documents import Document, Unknown, plain
from planner.trainers.reading.shell.script import MOST_STEPS, Command, Script
from planner.trainers.reading.shell.unknowns import cause_in, known_part, unknown, without_marks

_FLAG = re.compile(r"--?([A-Za-z][\w.-]*)(?:=(.*))?", re.DOTALL)
_OVERRIDE = re.compile(r"([a-z_][\w.]*)=(.*)", re.DOTALL)
_PROGRAM = re.compile(r"(.*/)?(python[\d.]*|torchrun|deepspeed|accelerate|bash|srun|mpirun)|.*\.(py|sh)")
_LIST_OF_FLAGS = re.compile(r"\$\{?\w*(args|opts|options|flags|extra|params)\w*\}?", re.IGNORECASE)
_PROMPT = re.compile(r"(?m)^(?:\([\w.-]{1,40}\) )?(?:\$|\[?[\w.-]{1,40}@[\w.-]{1,80}[: ]\S{0,200}[$#]) ")
# Examples leave blanks such as `DATA=<your path>`, which bash would take for redirections.
_PLACEHOLDER = re.compile(r"(\w[=/]|(?<!\S)--[\w-]{1,60} )(<[A-Za-z][\w ./,-]{0,80}(?<! )>)")
_TYPOGRAPHY = str.maketrans("\u00a0\u201c\u201d\u2018\u2019", " \"\"''", "\u200b")


class Commands(NamedTuple):
    """`written` has the text of the files that the script makes, by their names without a folder."""

    documents: list[Document]
    written: dict[str, str]


def commands_of(
    path: str, text: str, variables: Mapping[str, str], text_of: Callable[[str], str | None] = lambda name: None
) -> Commands:
    """`variables` are what the script is started with. Its arguments are named `1`, `2` and so on."""
    source = _as_pasted(text)

    def followed(more: Mapping[str, str]) -> tuple[Script, list[tuple[int, Document]]]:
        """Return the script with its commands, each of them with its line."""
        environment = _environment({**variables, **more})
        script = Script(environment, lambda name: (other := text_of(name)) and _as_pasted(other))
        try:
            script.follow(source)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        return script, [(command.line, _document(path, command)) for command in _joined(script)]

    script, commands = followed({})
    rests_on: list[dict[str, tuple[str, ...]]] = [{} for _ in commands]
    for name in list(script.words.taken_as_unset)[: 2 * MOST_STEPS // (script.steps + 1)]:
        # A setting rests on a variable if it is no longer known when that variable is not.
        others = dict(followed({name: unknown(f"${name}")})[1])
        for (line, document), found in zip(commands, rests_on):
            for key, value in others.get(line, document).values.items():
                if value != document.values.get(key):
                    found[key] = (*found.get(key, ()), name)
    documents = [
        replace(document, rests_on=found, doubts=(*script.doubts, *document.doubts))
        for (_, document), found in zip(commands, rests_on)
    ]
    return Commands(documents, script.written)


def _as_pasted(text: str) -> str:
    """Drop prompts and the spaces that copying leaves after a backslash, and mark placeholders as not known."""
    text = _PROMPT.sub("", without_marks(unfenced(text)).translate(_TYPOGRAPHY))
    text = _PLACEHOLDER.sub(lambda match: match[1] + unknown(match[2]), text)
    return re.sub(r"(?m)\\[ \t]+$", r"\\", text) + "\n"


def _environment(variables: Mapping[str, str]) -> dict[str, list[str]]:
    last = max((int(name) for name in variables if re.fullmatch("[1-9][0-9]?", name)), default=0)
    arguments = [variables.get(str(at), unknown(f"${at}")) for at in range(1, last + 1)]
    return {name: [value] for name, value in variables.items()} | {"@": arguments}


def _joined(script: Script) -> list[Command]:
    """Flags that are pasted one to a line make one command. In a script, they are a mistake that bash passes over."""
    commands: list[Command] = []
    for command in script.commands:
        if not (command.words[0].startswith("--") and commands):
            commands.append(command)
        elif commands[-1].words[0].startswith("--"):
            commands[-1].words.extend(command.words)
        else:
            script.doubts.append(
                f"{known_part(command.words[0])} on line {command.line}, and the flags after it, never reach the "
                "trainer, since the line before does not end in a backslash or is a comment"
            )
    return commands


def _document(path: str, command: Command) -> Document:
    """Sort a command's words into flags with their values, overrides such as `key=value`, and other words."""
    flags: dict[str, list[Any]] = {}
    words, doubts, values = list[str](), list[str](), None
    for word in command.words:
        cause, known = cause_in(word), known_part(word)
        if match := _FLAG.fullmatch(known):
            values = flags[match[1]] = []
            if cause or match[2] is not None:
                values.append(Unknown(cause, match[2] or "") if cause else match[2])
        elif cause and not known and (_LIST_OF_FLAGS.fullmatch(cause) or _is_complete(values)):
            doubts.append(f"{cause} may hold further flags")
        elif not values and values is not None and not _PROGRAM.fullmatch(known[-200:]):
            values.append(_value(word))
        elif match := _OVERRIDE.fullmatch(word):
            flags[match[1]], values = [_value(match[2])], None
        elif values is None or _PROGRAM.fullmatch(known[-200:]) or known.endswith((".yaml", ".yml")):
            words.append(known)
            values = None
        else:
            values.append(_value(word))
    variables = {name: plain(_value(text)) for name, text in command.variables.items()}
    settings = {name: _setting(path, values) for name, values in flags.items()}
    return Document.of(path, "command", settings, words=tuple(words), variables=variables, doubts=tuple(doubts))


def _is_complete(values: Sequence[Any] | None) -> bool:
    return bool(values) and not isinstance(values and values[0], Unknown)


def _value(word: str) -> str | Unknown:
    return Unknown(cause, known_part(word)) if (cause := cause_in(word)) else word


def _setting(path: str, values: Sequence[Any]) -> Any:
    if len(values) != 1:
        return next((value for value in values[:1] if isinstance(value, Unknown)), list(values) or True)
    if isinstance(values[0], str) and values[0].lstrip().startswith("{"):
        with suppress(InputError):
            return parse_json(values[0], path)
    return values[0]
