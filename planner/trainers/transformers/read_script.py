"""The settings of a training script in Python: the keywords of the calls that make its model and its Trainer."""

import ast
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from planner.trainers.reading.documents import Document, Unknown
from planner.trainers.reading.python_files import calls_in, constant, constants_in, parse_python

CHECKPOINTING = "model.gradient_checkpointing_enable()"
KBIT_TRAINING = "prepare_model_for_kbit_training()"

_ARGUMENTS = re.compile(r"(Seq2Seq)?TrainingArguments|(SFT|DPO|ORPO|KTO|GRPO|RLOO|Reward)Config")
_MODEL = re.compile(r"(AutoModel\w*|\w+ForCausalLM|FastLanguageModel)\.from_pretrained")
_ADAPTERS = re.compile(r"LoraConfig|FastLanguageModel\.get_peft_model")
_OTHERS = re.compile(r"BitsAndBytesConfig|(SFT|DPO)Trainer")
_PEFT_RANK = 8


class _Call(NamedTuple):
    """`name` is without its module, and `constants` are the names whose values are known where it stands."""

    name: str
    node: ast.Call
    constants: Mapping[str, Any]
    is_in_branch: bool


def script_document(path: str, text: str) -> Document | None:
    """Return None unless the script itself writes out some of the Trainer's arguments."""
    calls = list(_calls(parse_python(text, path).body, {}, is_in_branch=False))
    arguments = [call for call in calls if _ARGUMENTS.fullmatch(call.name)]
    if not any(keyword.arg for call in arguments for keyword in call.node.keywords):
        return None
    settings: dict[str, Any] = {}
    for call in calls:
        branch = Unknown(f"the branch around line {call.node.lineno}")
        for name, value in _settings_of(call).items():
            # The arguments are taken to be used, even if they are made in a branch.
            is_doubtful = call.is_in_branch and call not in arguments and name != "model_name_or_path"
            settings[name] = branch if is_doubtful or settings.get(name, value) != value else value
    return Document.of(path, "python", settings, words=tuple(call.name for call in arguments), trainer="transformers")


def _calls(statements: list[ast.stmt], known: Mapping[str, Any], is_in_branch: bool) -> Iterator[_Call]:
    constants = constants_in(statements, known)
    for statement in statements:
        if isinstance(statement, ast.FunctionDef):
            parameters = {node.arg for node in ast.walk(statement.args) if isinstance(node, ast.arg)}
            outer = {name: value for name, value in constants.items() if name not in parameters}
            yield from _calls(statement.body, outer, is_in_branch)
        elif isinstance(statement, ast.If):
            is_main = "__name__" in ast.unparse(statement.test)
            yield from _calls(statement.body, constants, is_in_branch or not is_main)
            yield from _calls(statement.orelse, constants, is_in_branch=True)
        else:
            for name, node in calls_in(statement):
                yield _Call(re.sub(r"^(transformers|trl|peft)\.", "", name), node, constants, is_in_branch)


def _settings_of(call: _Call) -> dict[str, Any]:
    if call.name.endswith(".gradient_checkpointing_enable"):
        return {CHECKPOINTING: True}
    if not (call.name == "prepare_model_for_kbit_training" or _takes_settings(call.name)):
        return {}
    given = {each.arg: _value(each.value, call.constants) for each in call.node.keywords if each.arg}
    if call.name == "prepare_model_for_kbit_training":
        return {KBIT_TRAINING: True} | ({CHECKPOINTING: True} if given.get("use_gradient_checkpointing", True) else {})
    if _ADAPTERS.fullmatch(call.name):
        return {"use_peft": True, "r": _PEFT_RANK} | given
    if _MODEL.fullmatch(call.name):
        name = _value(call.node.args[0], call.constants) if call.node.args else given.pop("model_name", None)
        name = given.pop("pretrained_model_name_or_path", name)
        return {"model_name_or_path": name, "use_unsloth": call.name.startswith("Fast")} | given
    if isinstance(model := given.pop("model", None), str):  # TRL's trainers also take the model by its name
        given["model_name_or_path"] = model
    return given


def _takes_settings(name: str) -> bool:
    return any(pattern.fullmatch(name[:200]) for pattern in (_ARGUMENTS, _MODEL, _ADAPTERS, _OTHERS))


def _value(node: ast.expr, constants: Mapping[str, Any]) -> Any:
    match node:
        case ast.Attribute(ast.Name("torch"), dtype):
            return dtype
        case ast.Dict(keys, values):
            pairs = zip(keys, values)
            return {key.value: _value(value, constants) for key, value in pairs if isinstance(key, ast.Constant)}
    return constant(node, constants)
