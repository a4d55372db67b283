"""Following a script from statement to statement, and collecting the commands that it would start."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from cluster_specs.inputs.errors import InputError
from planner.trainers.reading.shell.conditions import Truth, all_hold, any_holds, holds, negated, tested
from planner.trainers.reading.shell.slurm import command_variables, header_variables
from planner.trainers.reading.shell.unknowns import Value, cause_in, either, known_part, unknown
from planner.trainers.reading.shell.words import Words, matches, source_of

MOST_STEPS = 20_000
_MOST_TURNS, _DEEPEST = 64, 12
_WORDS_A_STEP = 25  # copying this many words or variables counts as one step
_SHELLS = ("bash", "sh", "zsh")
_ASSIGNMENT = re.compile(r"\s*([A-Za-z_]\w*)\s*([-+*/]?)=(?!=)(.*)", re.DOTALL)
_FLAGS_ASSIGNED = re.compile(r"(?m)^[ \t]*(?:export )?([A-Za-z_]\w*)\+?=[\"'(][\s\\]{0,80}--")
_SILENT = ("printf", "mkdir", "cd", "cp", "rm", "mv", "ln", "tee", "module", "conda", "pip", "sleep", "trap")


class Command(NamedTuple):
    words: list[str]
    variables: dict[str, str]
    line: int


@lru_cache(maxsize=64)
def _parsed(source: str) -> Node:
    return Parser(Language(tree_sitter_bash.language())).parse(source.encode(errors="replace")).root_node


class Script:
    """A script as it is being followed. It collects `commands`, and the here-documents that are `written` to files.

    `variables` are those that it is started with. `text_of` gives another script's text by its name, or None.
    """

    def __init__(self, variables: Mapping[str, Value], text_of: Callable[[str], str | None]) -> None:
        self.words, self.text_of = Words(dict(variables), self._output_of), text_of
        self.commands: list[Command] = []
        self.written: dict[str, str] = {}
        self.doubts: list[str] = []
        self._given = {name: value for name, value in variables.items() if not cause_in("".join(value))}
        self._functions: dict[str, Node] = {}
        self.steps = self._depth = 0
        self._has_left = False  # by exit, return, break or continue

    def follow(self, source: str, arguments: Value | None = None) -> None:
        root = _parsed(source)
        if root.has_error:
            self.doubts.append(f"line {_first_error(root)} could not be parsed as bash, and was passed over")
        for name, count in header_variables(source).items():
            self.words.variables.setdefault(name, [count])
        self.words.lists_of_flags.update(_FLAGS_ASSIGNED.findall(source))
        self._nested(lambda: self._block(root.named_children), arguments)

    def _nested(self, action: Callable[[], object], arguments: Value | None = None) -> None:
        if self._depth >= _DEEPEST:
            raise InputError(f"scripts and functions call each other more than {_DEEPEST} deep.")
        before, self._depth = self.words.variables.get("@", []), self._depth + 1
        self.words.variables["@"] = before if arguments is None else arguments
        action()
        if arguments is not None:
            self.words.variables["@"] = before
        self._depth, self._has_left = self._depth - 1, False

    def _block(self, nodes: Sequence[Node]) -> Truth:
        truth: Truth = True
        for node in nodes:
            if node.type != "comment" and not self._has_left:
                truth = self._statement(node)
        return truth

    def _count(self, words: int = 0) -> None:
        self.steps += 1 + words // _WORDS_A_STEP
        if self.steps > MOST_STEPS:
            raise InputError(f"it takes more than {MOST_STEPS:,} steps to follow. Paste the command that it runs.")

    def _statement(self, node: Node) -> Truth:
        self._count()
        match node.type:
            case "command":
                return self._command(node)
            case "redirected_statement":
                return self._redirected(node)
            case "test_command" | "compound_statement" if source_of(node).startswith("(("):
                return self._calculate(self.words.expression(node))
            case "test_command":
                return tested(node, self.words)
            case "negated_command":
                return negated(self._block(node.named_children))
            case "list":
                return self._list(node)
            case "variable_assignment":
                self._assign(node)
            case "if_statement":
                self._if([node, *(each for each in node.children if each.type in ("elif_clause", "else_clause"))])
            case "case_statement":
                subject = self.words.text(node.child_by_field_name("value"), in_test=True)
                self._case(node, subject, [child for child in node.children if child.type == "case_item"])
            case "for_statement":
                self._for(node)
            case "while_statement" | "c_style_for_statement":
                self._while(node)
            case "function_definition":
                self._functions[source_of(node.child_by_field_name("name"))] = node.named_children[-1]
            case "unset_command":
                for name in node.named_children:
                    self.words.variables.pop(source_of(name), None)
            case _:
                truth = self._block(node.named_children)
                return None if node.type == "pipeline" else truth
        return True

    def _assign(self, node: Node) -> None:
        name, given = source_of(node.child_by_field_name("name")), node.child_by_field_name("value")
        before = self.words.variables.get(name, []) if any(child.type == "+=" for child in node.children) else []
        if given and given.type == "array":
            items = [item for item in given.named_children if item.type != "comment"]
            self.words.assign(name, before + [word for item in items for word in self.words.fields(item)])
        elif "[" in name:
            self.words.assign(name.partition("[")[0], [unknown(source_of(node))])
        else:
            self.words.assign(name, ["".join(before[:1]) + self._assigned_text(name, given), *before[1:]])

    def _assigned_text(self, name: str, node: Node | None) -> str:
        """The user may give the value of a variable that holds a command's output, so it is asked for by that name."""
        text = self.words.text(node)
        if not (cause := cause_in(text)) or known_part(text):
            return text
        if name in self._given:
            return " ".join(self._given[name])
        return unknown(f"${name}") if cause.startswith(("$(", "<")) else text

    def _calculate(self, expression: str) -> Truth:
        expression = re.sub(r"^\s*(\w+)\s*([-+])\2\s*$", r"\1 \2= 1", expression)
        if match := _ASSIGNMENT.fullmatch(expression):
            name, sign, rest = match.groups()
            self.words.assign(name, [self.words.number(f"{name} {sign} ({rest})" if sign else rest)])
            return True
        return holds([self.words.number(expression), "-ne", "0"], self.words)

    def _branch(self, truth: Truth, test: Node, then: Callable[[], object], otherwise: Callable[[], object]) -> None:
        """If it is not known which way the script goes, follow both. A branch that exits is not the one that trains."""
        self._count(len(self.words.variables) // 4)
        before, outcomes = self.words.variables, []
        cause = self._cause_of(test) if truth is None else ""
        for action in {True: [then], False: [otherwise], None: [then, otherwise]}[truth]:
            self.words.variables, self._has_left = dict(before), False
            action()
            outcomes.append((self._has_left, self.words.variables))
        staying = [variables for has_left, variables in outcomes if not has_left] or [outcomes[0][1]]
        first, last = staying[0], staying[-1]
        self.words.variables = {
            name: value if first.get(name) == last.get(name) else either(first.get(name), last.get(name), cause)
            for name, value in (first | last).items()
        }
        self._has_left = False  # most exits are checks of arguments, which a real run passes

    def _cause_of(self, test: Node) -> str:
        """Say why the outcome of a test is not known: by the variable that it compares, or else by its line."""
        first_line = source_of(test).partition("\n")[0][:200]
        if not re.search(r"[\s!]-[defrswxL]\s", first_line):  # no variable tells whether a file is there
            for name in re.findall(r"\$\{?(\w+)", first_line):
                if cause := cause_in("".join(self.words.lookup(name) or ())):
                    return cause
        return f"the test on line {test.start_point.row + 1}"

    def _list(self, node: Node) -> Truth:
        first, *_, last = node.named_children
        needs_both, truths = any(child.type == "&&" for child in node.children), [self._statement(first)]
        # A command before `&&` is taken to succeed, unless it is a test.
        if truths[0] is None and needs_both and "test_command" not in str(first):
            truths[0] = True
        goes_on = truths[0] if needs_both else negated(truths[0])
        self._branch(goes_on, first, lambda: truths.append(self._statement(last)), lambda: None)
        return all_hold(truths) if needs_both else any_holds(truths)

    def _if(self, clauses: list[Node]) -> None:
        if not clauses:
            return
        clause, *others = clauses
        parts = [child for child in clause.children if child.type not in ("elif_clause", "else_clause")]
        then = next((at for at, child in enumerate(parts) if child.type == "then"), 0)
        condition, body = ([child for child in side if child.is_named] for side in (parts[:then], parts[then:]))
        self._branch(self._block(condition), clause, lambda: self._block(body), lambda: self._if(others))

    def _case(self, node: Node, subject: str, items: list[Node]) -> None:
        if not items:
            return
        patterns = items[0].children_by_field_name("value")
        texts = [self.words.text(pattern) for pattern in patterns]
        truth = "*" in texts or (None if cause_in(subject) else any(matches(subject, text) for text in texts))
        body = [child for child in items[0].named_children if child not in patterns]
        self._branch(truth, node, lambda: self._block(body), lambda: self._case(node, subject, items[1:]))

    def _for(self, node: Node) -> None:
        given = node.children_by_field_name("value")
        values = [word for each in given for word in self.words.fields(each)] if given else self.words.lookup("@")
        for value in (values or [])[:_MOST_TURNS]:
            is_pattern = re.search(r"[*?]|\{.*(,|\.\.).*\}", value[:200])
            self.words.assign(
                source_of(node.child_by_field_name("variable")), [unknown(value) if is_pattern else value]
            )
            self._branch(True, node, lambda: self._block(node.named_children[-1:]), lambda: None)

    def _while(self, node: Node) -> None:
        """A loop whose end is not known may run or not, so that what it sets is not known either."""
        *condition, body = node.named_children
        for turn in range(_MOST_TURNS + 1):
            truth = self._block(condition) if node.children[0].type == "while" and turn < _MOST_TURNS else None
            self._branch(truth, node, lambda: self._block([body]), lambda: None)
            if not truth:
                return

    def _redirected(self, node: Node) -> Truth:
        body = node.child_by_field_name("body")
        redirects = [child for child in node.named_children if child != body]
        redirects += [inner for each in redirects for inner in each.named_children if inner.type == "file_redirect"]
        targets = [each.children_by_field_name("destination") for each in redirects if each.type == "file_redirect"]
        if not body or body.type != "command":
            return self._block([body] if body else [])
        if (text := self._here_document(node)) is not None:
            words = self._words_of(body)
            if words[:1] == ["read"]:
                self.words.assign(words[-1], [text.strip()])
            elif words[:1] == ["cat"] and targets and targets[0]:
                self.written[os.path.basename(self.words.text(targets[0][0]))] = text
            elif words[:1] and words[0] in (*_SHELLS, "sbatch"):
                self.follow(text)
            return True
        return self._command(body, [word for target in targets for word in target[1:]])

    def _here_document(self, node: Node) -> str | None:
        parts = {
            part.type: part for each in node.children if each.type == "heredoc_redirect" for part in each.named_children
        }
        if "heredoc_body" not in parts:
            return None
        is_literal = re.search(r"[\"'\\]", source_of(parts.get("heredoc_start")))
        return source_of(parts["heredoc_body"]) if is_literal else self.words.interpolated(parts["heredoc_body"])

    def _words_of(self, node: Node, more: Sequence[Node] = ()) -> list[str]:
        parts = [*node.children_by_field_name("name"), *node.children_by_field_name("argument"), *more]
        return [word for part in parts for word in self.words.fields(part)]

    def _command(self, node: Node, more: Sequence[Node] = ()) -> Truth:
        words = self._words_of(node, more)
        self._block([child for child in node.children if child.type == "variable_assignment"])
        name, *arguments = words or [":"]
        if name in self._functions:
            self._nested(lambda: self._statement(self._functions[name]), arguments)
            return None
        if (truth := self._builtin(name, arguments)) is not None:
            return truth
        if name == "test":
            return holds(arguments, self.words)
        self._count(len(words) + len(self.words.variables))
        if name == "sbatch":
            self.words.variables.update({key: [count] for key, count in command_variables(words).items()})
        if not self._follows_other_script(words):
            variables = {key: " ".join(value) for key, value in self.words.variables.items()} | command_variables(words)
            self.commands.append(Command(words, variables, node.start_point.row + 1))
        return None

    def _builtin(self, name: str, arguments: list[str]) -> Truth:
        """The result is None for any other command."""
        given = self.words.variables.get("@", [])
        if name in ("exit", "return", "break", "continue"):
            self._has_left = True
        elif name == "shift":
            count = arguments[0] if arguments else "1"
            self.words.assign("@", given[int(count) if re.fullmatch("[0-9]{1,3}", count) else 1 :])
        elif name == "set" and arguments[:1] == ["--"]:
            self.words.assign("@", arguments[1:])
        elif name == "let":
            for expression in arguments:
                self._calculate(expression)
        elif name == "eval":
            self.follow(" ".join(arguments))
        elif name == "read":
            for variable in filter(str.isidentifier, arguments):
                self.words.assign(variable, [unknown(f"read {variable}")])
        elif name == "false" or (name == "getopts" and not given):
            return False
        elif name not in ("true", ":", "set", "echo", *_SILENT):
            return None
        return True

    def _follows_other_script(self, words: list[str]) -> bool:
        """Follow `bash -c TEXT`, `source FILE` and `bash FILE`, also behind a launcher such as `srun`."""
        for at, word in enumerate(words[:-1]):
            if re.fullmatch("-[a-z]*c", word) and os.path.basename(_program_before(words, at)) in _SHELLS:
                self.follow(words[at + 1], words[at + 3 :])
                return True
        for at, word in enumerate(words):
            is_sourced = at == 1 and words[0] in ("source", ".")
            is_started = word.endswith((".sh", ".sbatch", ".slurm"))
            if (is_sourced or is_started) and (text := self.text_of(known_part(word))) is not None:
                self.follow(text, words[at + 1 :] or (None if is_sourced else []))
                return True
        return False

    def _output_of(self, node: Node) -> str:
        """Give what `$(...)` prints, for the few commands whose output follows from their arguments."""
        inner = node.named_children[0] if len(node.named_children) == 1 else node
        if (text := self._here_document(inner)) is not None and source_of(inner).startswith("cat"):
            return text.rstrip("\n")
        stages = inner.named_children if inner.type == "pipeline" else [inner]
        match [self._words_of(stage) if stage.type == "command" else [] for stage in stages]:
            case [["expr", *terms]] | [["echo", *terms], ["bc"]]:
                return self.words.number(" ".join(terms))
            case [["echo", *terms]] if not "".join(terms).startswith("-e"):
                return " ".join(terms)
            case [["seq", first, last]] if re.fullmatch("[0-9]{1,4} [0-9]{1,4}", f"{first} {last}"):
                return " ".join(map(str, range(int(first), int(last) + 1)))
        return unknown(f"$({source_of(inner)})" if inner is not node else source_of(node))


def _program_before(words: Sequence[str], at: int) -> str:
    """Find the last word before this place that is no option."""
    return next((word for word in reversed(words[max(0, at - 5) : at]) if not word.startswith("-")), "")


def _first_error(node: Node) -> int:
    while faulty := next((child for child in node.children if child.has_error), None):
        node = faulty
    return node.start_point.row + 1
