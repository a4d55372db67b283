"""YAML 1.2 as people type it, within limits on its size. Import this where it is used: its library is slow to load."""

import io
import re
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.constructor import DuplicateKeyError, SafeConstructor
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode
from ruamel.yaml.reader import ReaderError
from ruamel.yaml.resolver import VersionedResolver

from cluster_specs.inputs.checking import fold_keys
from cluster_specs.inputs.errors import InputError, quoted
from cluster_specs.inputs.files import MAX_NESTING, PathLike, read_text, unfenced

MAX_YAML_BYTES = 2**20
MAX_YAML_VALUES = 100_000  # with every alias expanded

_STANDARD = "tag:yaml.org,2002:"
# Any other value stays as it was typed, for its field to read: `010`, `1e3` and `2024-01-02` may be names.
_TYPED = {
    "null": "~|null|Null|NULL|",
    "bool": "true|True|TRUE|false|False|FALSE",
    "int": "-?(0|[1-9][0-9]{0,30})",
    "float": r"-?[0-9]+\.[0-9]+([eE][-+]?[0-9]+)?",
    "merge": "<<",
}
_PATTERNS = [(_STANDARD + name, re.compile(f"(?:{pattern})$")) for name, pattern in _TYPED.items()]
_TAGS = {_STANDARD + name for name in (*_TYPED, "str", "seq", "map")}
_TYPOGRAPHY = str.maketrans("\u00a0\u202f\u201c\u201d\u2018\u2019\x85\u2028\u2029", "  \"\"''\n\n\n", "\u200b\ufeff")


class _Resolver(VersionedResolver):
    @property
    def versioned_resolver(self) -> Any:
        return {None: _PATTERNS}


class _Constructor(SafeConstructor):
    def flatten_mapping(self, node: Any) -> None:
        """The library looks for duplicates only in a mapping without `<<`, so it is shown one's own keys first."""
        own = [(key, value) for key, value in node.value if key.tag != _STANDARD + "merge"]
        if len(own) < len(node.value):
            self.construct_mapping(MappingNode(node.tag, own, node.start_mark))
        super().flatten_mapping(node)


def yaml_text(data: dict[str, Any], version: tuple[int, int] | None = None) -> str:
    """Write block style in ASCII, with the keys in their order. A `version` is declared, and sets what is quoted."""
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.default_flow_style = yaml.allow_unicode = yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.version = version
    yaml.dump(data, text)
    return text.getvalue()


def read_yaml(path: PathLike) -> dict[str, Any]:
    """Read a file's top-level mapping, and fold its keys. A `Schema` folds the keys of the mappings inside it."""
    return parse_yaml(read_text(path, MAX_YAML_BYTES), path)


def parse_yaml(text: str, path: PathLike) -> dict[str, Any]:
    text = unfenced(text).translate(_TYPOGRAPHY)
    if not re.search(r"(?m)^ *\t", text):
        return _parse_yaml(text.replace("\t", " "), path)
    # YAML forbids tabs as indentation. They are accepted where every usual width that makes sense means the same.
    readings, errors = [], []
    for width in (2, 4, 8):
        try:
            readings.append(_parse_yaml(text.expandtabs(width), path))
        except InputError as error:
            errors.append(error)
    if not readings:
        raise InputError(f"{errors[0]} The file is indented with tabs; try spaces.")
    if any(reading != readings[0] for reading in readings):
        raise InputError(f"{path}: indented with both tabs and spaces, in a way that is ambiguous. Use spaces.")
    return readings[0]


def _parse_yaml(text: str, path: PathLike) -> dict[str, Any]:
    try:
        documents = [document for document in _documents(text) if document is not None]
        if len(documents) != 1:
            raise InputError("holds several YAML documents. Keep one." if documents else "the file is empty.")
        if not isinstance(documents[0], dict):
            raise InputError(f"expected lines of 'key: value', but found {quoted(documents[0])}.")
        return fold_keys(documents[0])
    except MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line}: not valid YAML: {_cause(error)}.") from None
    except ReaderError as error:
        line_number = text.count("\n", 0, error.position) + 1
        raise InputError(f"{path}, line {line_number}: holds a control character. Remove it.") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (ValueError, OverflowError, LookupError, TypeError, AssertionError) as error:
        raise InputError(f"{path}: not valid YAML: {quoted(' '.join(str(error).split()))}.") from None


def _documents(text: str) -> list[Any]:
    yaml = YAML(typ="safe", pure=True)
    yaml.Resolver, yaml.Constructor, yaml.max_depth = _Resolver, _Constructor, MAX_NESTING + 1
    yaml.composer.warn_double_anchors = False  # in YAML 1.2 the later one holds
    roots = list(yaml.compose_all(text))
    _check_nodes(roots)
    return [yaml.constructor.construct_document(root) for root in roots]


def _check_nodes(roots: list[Node]) -> None:
    """Refuse tags and exploding aliases, before any value is built."""
    nodes = list(roots)
    for node in nodes:  # it grows meanwhile
        if node.tag not in _TAGS:
            raise MarkedYAMLError(problem="tags ('!...') are not supported", problem_mark=node.start_mark)
        if isinstance(node, MappingNode):
            nodes += [part for pair in node.value for part in pair]
        elif isinstance(node, SequenceNode):
            nodes += node.value
        if len(nodes) > MAX_YAML_VALUES:
            raise InputError(f"above the limit of {MAX_YAML_VALUES:,} values, with aliases expanded.")


def _cause(error: MarkedYAMLError) -> str:
    """Word a fault for users. For two faults, the library's own message advises switching the check off."""
    if isinstance(error, DuplicateKeyError):
        key = error.problem.split('"')[1]
        return f"duplicate key {quoted(key)}. Keep one"
    if isinstance(error, MaxDepthExceededError):
        return f"nested deeper than the limit of {MAX_NESTING} levels"
    start = f" ({error.context} from line {error.context_mark.line + 1})" if error.context_mark else ""
    return f"{error.problem}{start}"
