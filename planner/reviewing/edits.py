"""The edits that turn a user's files into those of another plan, in the files' own words."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from planner.plans.plan import Plan
from planner.trainers.flag_table import Flags
from planner.trainers.reading.documents import Document, folded, is_same, plain
from planner.trainers.reading.reading import Reading, in_words


class Phrase(NamedTuple):
    """An edit in words. `place` names the section of the file, if the setting is in one."""

    verb: str
    text: str
    place: str = ""


class Edit(NamedTuple):
    """Give the document's setting of this name a new value. A value of None removes the setting."""

    document: Document
    name: str
    value: Any

    def phrase(self) -> Phrase:
        document, written = self.document, self.document.written.get(folded(self.name), self.name)
        before = document.values.get(folded(self.name))
        if self.name.endswith("()"):
            return Phrase("call" if self.value else "do not call", f"`{self.name}`")
        if document.form == "log":  # the user has the settings that it printed as flags, or in a file
            document, written = replace(document, form="command"), written if "." in written else self.name
        if document.form == "command":
            old, new = (f"`{in_words(document, written, value)}`" for value in (before, self.value))
            if self.value is None:
                return Phrase("remove", old)
            return Phrase("add", new) if before is None or before is False else Phrase("change", f"{old} to {new}")
        if document.form == "python":
            return Phrase("set", f"`{in_words(document, document.prefix + written, self.value)}`")
        section, _, key = written.rpartition(".")
        key = f'"{key}"' if document.form == "json" else key
        place = section and (f" under [{section}]" if document.form == "toml" else f" under {section}")
        if self.value is None:
            return Phrase("remove", f"`{key}`", place)
        return Phrase("set", f"`{in_words(document, key, self.value)}`", place)


class Editor:
    """Finds the edits between two plans by comparing their settings, as the trainer's export would write them."""

    def __init__(self, reading: Reading, plan: Plan) -> None:
        self.reading = reading
        self._before = [speller.spell(plan) for speller in reading.spellers]

    def edits_for(self, other: Plan) -> list[Edit]:
        edits = []
        for speller, before in zip(self.reading.spellers, self._before):
            if before and (after := speller.spell(other)):
                edits += self._differences(speller.document, before, after)
        return list({(edit.document, folded(edit.name)): edit for edit in edits}.values())

    def _differences(self, document: Document, before: Flags, after: Flags) -> list[Edit]:
        """A setting that the user has is edited where it stands. Any other is added to the document."""
        edits = []
        for name in before | after:
            value, own = after.get(name), self.reading.settings.get(folded(name))
            if is_same(before.get(name), value) and (value is None) == (name not in before):
                continue
            if own and own.document.form != "log" and own.value is not None:
                if not is_same(own.value, value):
                    edits.append(Edit(own.document, own.document.written.get(own.name, own.name), value))
            elif value is not None or (own and own.value):
                edits.append(Edit(document, name, value))
        return edits


def edited(documents: Sequence[Document], edits: Sequence[Edit]) -> list[Document]:
    """Return the documents with the edits made.

    An edit may refer to a reader's own copy of a document, so they are matched by their file. An edit of the user's
    code, for which there is no document yet, adds one.
    """

    def with_edits(document: Document) -> Document:
        own = [edit for edit in edits if (edit.document.path, edit.document.form) == (document.path, document.form)]
        values = {folded(edit.name): False if edit.value == "none" else plain(edit.value) for edit in own}
        written = {folded(edit.name): edit.name for edit in own}
        return replace(document, values={**document.values, **values}, written={**written, **document.written})

    known = {(each.path, each.form) for each in documents}
    new = {edit.document for edit in edits if (edit.document.path, edit.document.form) not in known}
    return [with_edits(document) for document in (*documents, *new)]


def in_sentence(edits: Sequence[Edit], names_files: bool) -> str:
    by_file: dict[str, list[Phrase]] = {}
    for edit in edits:
        is_named = (names_files or edit.name.endswith("()")) and edit.document.form != "log"
        by_file.setdefault(f"in {edit.document.path}, " if is_named else "", []).append(edit.phrase())
    return "; ".join(lead + _listed(_clauses(phrases), ", and ") for lead, phrases in by_file.items())


def _clauses(phrases: Sequence[Phrase]) -> list[str]:
    """Say each verb once for each place. Flags that are added or removed make one text, so that it can be pasted."""
    groups: dict[tuple[str, str, bool], list[str]] = {}
    for verb, text, place in phrases:
        groups.setdefault((verb, place, verb != "change" and text.startswith("`--")), []).append(text)
    return [
        f"{verb} {' '.join(texts).replace('` `', ' ') if are_flags else _listed(texts, ' and ')}{place}"
        for (verb, place, are_flags), texts in groups.items()
    ]


def _listed(items: Sequence[str], last_joint: str) -> str:
    *others, last = items
    return f"{', '.join(others)}{last_joint}{last}" if others else last
