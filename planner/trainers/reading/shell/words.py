"""From the words of a script to text: quotes, variables, arithmetic and word splitting, as bash has them."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import pairwise

from tree_sitter import Node

from cluster_specs.inputs.errors import InputError
from planner.trainers.reading.arithmetic import NotConstantError, evaluate
from planner.trainers.reading.shell.unknowns import Value, cause_in, unknown

_LONGEST_TEXT = 100_000
_LONGEST_TRIMMED = 500
_EXPANSIONS = ("simple_expansion", "expansion", "command_substitution", "arithmetic_expansion")
_NAME = re.compile(r"(?<![\w.])[A-Za-z_]\w*")


def source_of(node: Node | None) -> str:
    return (node.text or b"").decode(errors="replace") if node else ""


def _between(node: Node, start: int, stop: int) -> str:
    return (node.text or b"")[start - node.start_byte : stop - node.start_byte].decode(errors="replace")


@dataclass
class Words:
    """`variables` also holds the script's arguments, as `@`. `output_of` gives what a `$(...)` prints.

    `taken_as_unset` collects the variables whose fallback was used, or that a test found empty, since the
    environment might have set them. `lists_of_flags` names the variables in which the script collects flags. One of
    those that no branch has set is empty.
    """

    variables: dict[str, Value]
    output_of: Callable[[Node], str]
    taken_as_unset: dict[str, None] = field(default_factory=dict)
    lists_of_flags: set[str] = field(default_factory=set)

    def lookup(self, name: str) -> Value | None:
        arguments = self.variables.get("@", [])
        if name in ("#", "*", "@"):
            return [str(len(arguments))] if name == "#" else arguments
        if re.fullmatch(r"[1-9]\d?", name):
            return arguments[int(name) - 1 : int(name)] or None
        if name not in self.variables and name.startswith("SLURM_"):
            return [unknown(f"${name}")]  # Slurm will set it, so no fallback applies
        return self.variables.get(name)

    def assign(self, name: str, value: Value) -> None:
        if len(value) + sum(map(len, value)) > _LONGEST_TEXT:
            raise InputError(f"the variable {name[:40]} grows beyond {_LONGEST_TEXT:,} characters.")
        self.variables[name] = value

    def fields(self, node: Node) -> list[str]:
        """Expand a word of a command. What an expansion without quotes gives is split at white space."""
        fields, is_open = list[str](), False
        for text, splits in self._pieces(node, quoted=False):
            for part in re.split(r"(\s+)", text) if splits else [text]:
                if splits and part.isspace():
                    is_open = False
                elif part or not splits:
                    fields.append(fields.pop() + part if is_open else part)
                    is_open = True
        return fields

    def text(self, node: Node | None, in_test: bool = False) -> str:
        """Expand a word that is not split. A test takes a variable that was never set to be empty."""
        text = "".join(text for text, _ in self._pieces(node, quoted=False)) if node else ""
        name = re.fullmatch(r'"?\$\{?(\w+)\}?"?', source_of(node).strip()) if in_test else None
        if name and self.lookup(name[1]) is None:
            self.taken_as_unset[name[1]] = None
            return ""
        return text

    def interpolated(self, node: Node) -> str:
        """Expand the body of a here-document."""
        return "".join(text for text, _ in self._inside_quotes(node, node.start_byte, node.end_byte))

    def number(self, expression: str, depth: int = 0) -> str:
        """Work out integer arithmetic whose variables have no `$`."""

        def value(match: re.Match[str]) -> str:
            text = " ".join(self.lookup(match[0]) or [unknown(f"${match[0]}")])
            return text if cause_in(text) or depth > 2 or len(text) > 100 else f"({self.number(text, depth + 1)})"

        text = expression if cause_in(expression) else _NAME.sub(value, expression[:1000])
        try:
            return unknown(cause) if (cause := cause_in(text)) else str(int(evaluate(text.replace("/", "//"), {})))
        except (NotConstantError, TypeError, ValueError):
            return unknown(f"$(({expression}))")

    def _pieces(self, node: Node, quoted: bool) -> Iterator[tuple[str, bool]]:
        """Yield each piece of a word, and whether it is split."""
        source = source_of(node)
        if node.type == "string":
            yield from self._inside_quotes(node, node.start_byte + source.find('"') + 1, node.end_byte - 1)
        elif node.type in ("raw_string", "ansi_c_string"):
            yield source.partition("'")[2][:-1], False
        elif node.type in ("concatenation", "command_name", "translated_string"):
            for child in node.children:
                yield from self._pieces(child, quoted)
        elif node.type in _EXPANSIONS:
            elements = self._expanded(node)
            if sum(map(len, elements)) > _LONGEST_TEXT:
                raise InputError(f"a word grows beyond {_LONGEST_TEXT:,} characters.")
            # In `${name:-"a b"}`, the fallback's own quotes keep it whole.
            fallbacks = [child for child in node.children if child.type in ("string", "raw_string")]
            quoted = quoted or (node.type == "expansion" and [source_of(each)[1:-1] for each in fallbacks] == elements)
            for index, element in enumerate(elements):
                yield from [(" ", True)] if index else []
                yield element, not quoted
        else:
            yield re.sub(r"\\(.)", r"\1", source.replace("\\\n", "")), False

    def _inside_quotes(self, node: Node, start: int, stop: int) -> Iterator[tuple[str, bool]]:
        def literal(text: str) -> tuple[str, bool]:
            return re.sub(r'\\(?:\n|([$`"\\]))', r"\1", text), False

        expansions = [child for child in node.children if child.type in _EXPANSIONS]
        for child in expansions:
            # The parser counts the space before an expansion as a part of it.
            own_start = child.end_byte - len((child.text or b"").lstrip())
            yield from [literal(_between(node, start, own_start))] if own_start > start else []
            yield from self._pieces(child, quoted=True)
            start = child.end_byte
        if stop > start or not expansions:
            yield literal(_between(node, start, stop))

    def _expanded(self, node: Node) -> Value:
        source = source_of(node).strip()
        if node.type == "command_substitution" and not source.startswith("$(("):
            return [self.output_of(node)]
        if node.type in ("arithmetic_expansion", "command_substitution"):
            return [self.number(self.expression(node))]
        if node.type == "simple_expansion":
            value = self.lookup(source[1:])
            return self._unset(source[1:]) if value is None else value if source == "$@" else [" ".join(value[:1])]
        return self._braced(node, source)

    def _unset(self, name: str) -> Value:
        return [] if name in self.lists_of_flags else [unknown(f"${name}")]

    def expression(self, node: Node) -> str:
        """Give the inside of `$((...))`, `$[...]` or `((...))` as text for `number`."""
        return " ".join(map(self._term, node.children[1:-1]))

    def _term(self, node: Node) -> str:
        """Expand a part of an expression. The logical operators are worked out here, since Python's differ."""
        if node.type in _EXPANSIONS:
            return " ".join(self._expanded(node))
        if not node.children:
            return source_of(node)
        terms = [self._term(child) for child in node.children]
        match terms:
            case [test, "?", then, ":", otherwise]:
                pass
            case [test, "&&", other]:
                then, otherwise = f"({other}) != 0", "0"
            case [test, "||", other]:
                then, otherwise = "1", f"({other}) != 0"
            case ["!", test]:
                then, otherwise = "0", "1"
            case _:
                return " ".join(terms)
        truth = self.number(test)
        return truth if cause_in(truth) else f"({otherwise if truth == '0' else then})"

    def _braced(self, node: Node, source: str) -> Value:
        parts = node.children[1:-1]
        counts = len(parts) == 2 and source_of(parts[0]) == "#"
        target, *rest = parts[1:] if counts else parts or [node]
        name, _, index = source_of(target).removesuffix("]").partition("[")
        value = self.lookup(name)
        if value is not None and index not in ("@", "*") and name != "@":
            position = self.number(index.replace("$", "") or "0")
            value = (value[int(position) :][:1] or None) if position.isdecimal() else [position]
        if counts:
            count = len(value or ()) if index else len("".join(value or ()))
            return [unknown(source) if cause_in("".join(value or ())) and not index else str(count)]
        operator = source_of(rest[0]) if rest else ""
        if operator.lstrip(":") in ("-", "=", "+"):
            return self._with_fallback(name, value, operator, rest[1:])
        if value is None:
            return [] if index in ("@", "*") else self._unset(name)
        if operator.lstrip(":") in ("", "?") and operator != ":":
            return [" ".join(value)] if index == "*" else value
        return [_edited(text, operator, [self.text(part) for part in rest[1:]]) or unknown(source) for text in value]

    def _with_fallback(self, name: str, value: Value | None, operator: str, parts: list[Node]) -> Value:
        if value is None:
            self.taken_as_unset[name] = None
        is_set = any(value or ()) if operator.startswith(":") else value is not None
        if is_set != operator.endswith("+"):
            return value if is_set and value else [""]
        gaps = [" " if after.start_byte > before.end_byte else "" for before, after in pairwise(parts)]
        text = "".join(gap + self.text(part) for gap, part in zip(["", *gaps], parts))
        if operator.endswith("="):
            self.assign(name, [text])
        return [text]


def _edited(text: str, operator: str, operands: list[str]) -> str | None:
    """Apply an operator such as that of `${name%suffix}`. The result is None for those that are not known here."""
    if cause_in("".join([text, *operands])) or len(text) > _LONGEST_TRIMMED:
        return None
    if operator in (",,", "^^"):
        return text.lower() if operator == ",," else text.upper()
    pattern, cuts = "".join(operands), range(len(text) + 1)
    if operator in ("#", "##"):
        return next(
            (text[at:] for at in (cuts if operator == "#" else cuts[::-1]) if matches(text[:at], pattern)), text
        )
    if operator in ("%", "%%"):
        return next(
            (text[:at] for at in (cuts[::-1] if operator == "%" else cuts) if matches(text[at:], pattern)), text
        )
    if operator in ("/", "//") and operands and not re.search(r"[*?\[]", operands[0]):
        return text.replace(operands[0], "".join(operands[2:]), 1 if operator == "/" else -1)
    return None


def matches(text: str, pattern: str) -> bool:
    return fnmatchcase(text, pattern[:200])
