"""Opening a user's files, and the further files that they name. Each becomes one document or several."""

import os
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from cluster_specs.inputs.errors import InputError
from cluster_specs.inputs.files import PathLike, parse_json, plain_lines, read_ends, unfenced
from cluster_specs.inputs.yaml_files import parse_yaml
from planner.trainers import readers
from planner.trainers.reading.commands import commands_of
from planner.trainers.reading.documents import Document, Form, Unknown
from planner.trainers.reading.launchers import LAUNCHERS
from planner.trainers.reading.logs import OutOfMemory, out_of_memory, was_killed

LOG_END_BYTES = 4 * 2**20
_LONGEST_SETTINGS = 2**20
_MOST_FILES = 64
_STEPS_OF_A_RECOVERY = 3
_NO_BREAK = "\N{NO-BREAK SPACE}"  # which pasting from a web page leaves
_SCRIPTS = (".sh", ".bash", ".sbatch", ".slurm", ".sub", ".pbs", ".env")
_FORMS: dict[str, Form] = {".json": "json", ".yaml": "yaml", ".yml": "yaml", ".toml": "toml", ".py": "python"}
_SETTINGS = (".json", ".yaml", ".yml", ".toml")
# DeepSpeed's launcher prints its command, and so does `set -x`.
_PRINTED_COMMAND = re.compile(rf"(?m)(?:\bcmd = |^\+{{1,4}} )(?=.* --\w)(.*\b(?:{LAUNCHERS})\b.*)$")


def is_recognised(document: Document) -> bool:
    return any(reader.recognises(document) for reader in readers().values())


class Files:
    """The documents in a user's files. `idle` lists the files that the user named, but in which nothing was found.

    `model_config` is the path of a model's own config.json, if one was among the files.
    """

    def __init__(self, paths: Sequence[PathLike], variables: Mapping[str, str]) -> None:
        self.documents: list[Document] = []
        self.out_of_memory: OutOfMemory | None = None
        self.was_killed = False
        self.model_config: str | None = None
        self.notes: list[str] = []
        self._variables = variables
        self._written: dict[str, str] = {}  # the files that scripts write, by name
        self._opened: set[str] = set()
        self._referred_to: set[str] = set()
        self._given = [str(file) for path in paths for file in _files_in(os.fspath(path))]
        named = {os.fspath(path) for path in paths}
        idle = [path for path in self._given if not self._open_file(path) and path in named]
        for document in self.documents:  # it grows meanwhile
            self._follow_references(document)
        self.idle = [path for path in idle if os.path.realpath(path) not in self._referred_to]

    def _open_file(self, path: str, role: str = "") -> bool:
        """Add the file's documents, and tell whether it has any."""
        if (real := os.path.realpath(path)) in self._opened:
            return True
        self._opened.add(real)
        text, is_whole = read_ends(path, LOG_END_BYTES)
        if not text.strip():
            raise InputError(f"{path}: the file is empty.")
        if not is_whole:
            self.notes.append(f"{path}: only its first and last {LOG_END_BYTES // 2**20} MiB were read")
        try:
            return self._open_text(path, text, role)
        except RecursionError:
            raise InputError(f"{path}: nested too deeply.") from None

    def _open_text(self, path: str, text: str, role: str) -> bool:
        suffix, count = Path(path).suffix.lower(), len(self.documents)
        is_script = suffix in _SCRIPTS or text.startswith("#!")
        if (is_script or suffix in _FORMS) and len(text) > _LONGEST_SETTINGS:
            raise InputError(f"{path}: above the limit of {_LONGEST_SETTINGS:,} characters for a file of settings.")
        if suffix in _FORMS:
            return self._add_settings(_settings(path, text, _FORMS[suffix]), role)
        if not is_script and self._add_log(
            path, "\n".join(plain_lines(re.sub("\n+", "\n", text.replace(_NO_BREAK, " "))))
        ):
            return True
        if len(text) > _LONGEST_SETTINGS:
            return False
        # What was pasted into a file of any name may be of any form.
        for form in () if is_script else ("json", "toml", "yaml"):
            with suppress(InputError):
                if self._add_settings(_settings(path, text, form), role):
                    return True
        self._add_command(path, text)
        return len(self.documents) > count

    def _add_settings(self, document: Document, role: str) -> bool:
        if document.form == "json" and document.has_any("model_type") and not is_recognised(document):
            self.model_config = document.path
            return True
        document = replace(document, role=role)
        # A file of flavors or FSDP's own JSON is known only by the setting that names it.
        self.documents.append(document)
        if not is_recognised(document) and Path(document.path).suffix.lower() not in _FORMS:
            self.documents.pop()
        return is_recognised(document)

    def _add_log(self, path: str, text: str) -> bool:
        found = [
            Document.of(path, "log", logged.values, trainer=trainer, logged=logged)
            for trainer, reader in readers().items()
            if (logged := reader.scan(text)).values or logged.steps
        ]
        failure = out_of_memory(text)
        # Steps that follow show that the job was started again, or went on with a smaller batch.
        steps = [step for each in found if each.logged for step in each.logged.steps]
        if failure and len([step for step in steps if step.position > failure.position]) < _STEPS_OF_A_RECOVERY:
            self.out_of_memory = failure
        killed = was_killed(text)
        self.was_killed |= killed
        self.documents += found
        count = len(self.documents)
        if printed := _PRINTED_COMMAND.findall(text)[:20]:
            with suppress(InputError):
                self._add_command(path, "\n".join(dict.fromkeys(printed)))
        return bool(found or failure or killed or len(self.documents) > count)

    def _add_command(self, path: str, text: str) -> None:
        """Of a script's commands, the one that trains is taken to be the one with the most flags."""
        commands, written = commands_of(path, text, self._variables, lambda name: self._script(path, name))
        self._written |= written
        known = [each for each in commands if is_recognised(each)]
        if not (candidates := known or [each for each in commands if each.starts(LAUNCHERS) or _named_files(each)]):
            return
        chosen = max(candidates, key=lambda each: len(each.values))
        if any(len(each.values) > len(chosen.values) / 2 and each.values != chosen.values for each in known):
            self.notes.append(f"{path}: it may start several different jobs, and the one with the most flags was read")
        if known or _named_files(chosen) or chosen.values:
            self.documents.append(chosen)

    def _script(self, beside: str, name: str) -> str | None:
        """Give the text of a script that another one starts. Those of the system say nothing of the job."""
        if not name.endswith(_SCRIPTS) or not (path := self._find(beside, name.lstrip("/~"))):
            return None
        self._referred_to.add(os.path.realpath(path))
        text, _ = read_ends(path, _LONGEST_SETTINGS)
        return text[:_LONGEST_SETTINGS]

    def _find(self, beside: str, name: str) -> str | None:
        """Look among the given files, then as the trainer would, and then near the file that names it."""
        base, folder = os.path.basename(name), Path(beside).parent
        places = [*(path for path in self._given if os.path.basename(path) == base), name]
        places += [str(parent / name.lstrip("/")) for parent in (folder, *folder.parents)] + [str(folder / base)]
        return next((place for place in places if os.path.isfile(place)), None)

    def _follow_references(self, document: Document) -> None:
        for role, name in _named_files(document).items():
            path, base = self._find(document.path, name), os.path.basename(name)
            if len(self._opened) > _MOST_FILES:
                return
            if base in self._written and base not in map(os.path.basename, self._given):
                self._open_text(f"{document.path}: {base}", self._written.pop(base), role)
            elif path:
                self._open_file(path, role)
                self._referred_to.add(os.path.realpath(path))
                self.documents[:] = [replace(each, role=role) if each.path == path else each for each in self.documents]
            else:
                self.notes.append(f"{document.path} names {name}, which was not found. Give that file too")


def _files_in(path: str) -> Iterator[str]:
    """A folder, such as that of an export, stands for the settings and scripts in it."""
    if not os.path.isdir(path):
        yield os.path.expanduser(path)
        return
    found = [file for file in sorted(Path(path).iterdir()) if file.suffix.lower() in (*_SETTINGS, *_SCRIPTS)]
    small = [file for file in found if file.is_file() and 0 < file.stat().st_size <= _LONGEST_SETTINGS]
    if not 0 < len(small) <= _MOST_FILES:
        raise InputError(f"{path}: this folder has {len(small)} files of settings. Name those of one job.")
    yield from map(str, small)


def _settings(path: str, text: str, form: Form) -> Document:
    if form == "python":
        source = unfenced(text).replace(_NO_BREAK, " ")
        scripts = (reader.read_python(path, source) for reader in readers().values())
        return next(filter(None, scripts), None) or Document.of(path, form, {}, text=source)
    if form != "toml":
        return Document.of(path, form, (parse_json if form == "json" else parse_yaml)(text, path))
    try:
        return Document.of(path, form, tomllib.loads(unfenced(text).replace(_NO_BREAK, " ")))
    except ValueError as error:
        raise InputError(f"{path}: not valid TOML: {error}.") from None


def _named_files(document: Document) -> dict[str, str]:
    """Return the files that a document names, each by the setting that does so."""
    settings = {**document.values, **{f"${name}": value for name, value in document.variables.items()}}
    found = {f"word {at}": word for at, word in enumerate(document.words) if word.endswith(_SETTINGS)}
    for role in (role for reader in readers().values() for role in reader.references):
        value = settings.get(role.removesuffix(".py"))
        name = value.known if isinstance(value, Unknown) else value[0] if isinstance(value, list) and value else value
        if isinstance(name, str) and "\0" not in name and (name.endswith(_SETTINGS) or role.endswith(".py")):
            found[role] = f"{name}.py" if role.endswith(".py") else name
    return found
