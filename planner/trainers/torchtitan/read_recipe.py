"""The settings of a recipe, which is a Python function that returns torchtitan's config.

Before release 0.4, a recipe had mostly the sections of a job file, so those recipes are given a job file's names.
"""

import ast
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from cluster_specs.inputs.errors import InputError
from planner.trainers.reading.documents import Document, Unknown
from planner.trainers.reading.python_files import calls_in, constant, constants_in, keywords_of, parse_python

IS_WHOLE = "trainer.config"
"""This setting is on if the config is made in the file, rather than by a recipe that the file imports."""

_CONFIG = "Trainer.Config"
_DEEPEST = 8
# These settings hold objects, which are known by the start of their class's name. They map to the tables' own values.
_OBJECTS: dict[str, dict[str, dict[str, Any]]] = {
    "loss": {
        "ChunkedLossWrapper": {"loss": "ChunkedLossWrapper.Config(loss_fn=cross_entropy)"},
        "": {"loss": "cross_entropy"},
    },
    "activation_remat": {
        "Full": {"activation_remat": "FullActivationRematConfig()"},
        "Default": {"activation_remat": "DefaultActivationRematConfig()"},
        "None": {"activation_remat": False},
    },
    "activation_checkpoint": {
        "Full": {"activation_checkpoint.mode": "full"},
        "Selective": {"activation_checkpoint.mode": "selective"},
        "None": {"activation_checkpoint.mode": False},
        "MemoryBudget": {"activation_checkpoint.mode": "memory_budget"},
    },
}
# A recipe that calls one of these, in any place, has these settings.
_CALLS: dict[str, dict[str, Any]] = {
    "AsyncTensorParallelTransform": {"async_tensor_parallel": True},
    "MXFP8LinearConverter.Config": {"converters": "MXFP8"},
    "NVFP4LinearConverter.Config": {"converters": "NVFP4"},
    "Float8LinearConverter.Config": {"model.converters": ["float8"]},
    "LoRATransform": {"unread.LoRATransform": True},
}
_FLAVOR_CALLS = ("model_registry", "build_model_config")
# A section that is not known leaves at least these open.
_MAIN_SETTINGS = {
    "training": ("max_context_length", "num_tokens_per_microbatch_per_dp_rank"),
    "parallelism": tuple(f"{kind}_parallel_degree" for kind in ("tensor", "pipeline", "context", "expert")),
}


def recipe_document(source: Document, function: str | None) -> Document | None:
    """Return the settings of the named recipe, or of the file's only one. A file with none gives None."""
    module = parse_python(source.text, source.path)
    functions = {node.name: node for node in module.body if isinstance(node, ast.FunctionDef)}
    recipes = [name for name, node in functions.items() if _is_recipe(node)]
    if function not in functions:
        if len(recipes) > 1:
            raise InputError(
                f"{source.path}: it has several recipes, such as {recipes[0]} and {recipes[1]}. "
                "Also give a file with the launch line, whose --config names one."
            )
        function = next(iter(recipes), None)
    if not function:
        return None
    names = constants_in(module.body, {})
    settings = _settings_of(functions[function], {name: functions[name] for name in recipes}, names, 0)
    for called, call in calls_in(module) if len(recipes) == 1 else ():
        if called.endswith("Model.Config") or "attention_config" in called:
            given = keywords_of(call, names)
            backend, regions = given.get("backend", given.get("attn_backend")), given.get("local_compile_regions")
            settings |= {"attention": "varlen"} if backend else {}  # FlexAttention stores no scores either
            settings |= {"model.local_compile_regions": regions} if regions is not None else {}
    if "model.flavor" in settings:
        settings["model.name"] = _family(source)
    doubts = () if settings.get(IS_WHOLE) else (f"{function} starts from a recipe in another file, which is not read",)
    document = Document.of(source.path, "python", settings, doubts=doubts, prefix="config.")
    # The source has values only if it was edited.
    return replace(
        document, values={**document.values, **source.values}, written={**source.written, **document.written}
    )


def _is_recipe(function: ast.FunctionDef) -> bool:
    returns = ast.unparse(function.returns) if function.returns else ""
    return returns == _CONFIG or any(called == _CONFIG for called, _ in calls_in(function))


def _family(source: Document) -> str:
    """Name the family whose flavors the file imports. torchtitan's own registries lie in their family's folder."""
    imported = re.search(r"from torchtitan\.models\.(?!common)(\w+)[\w.]* import", source.text)
    return imported[1] if imported and "from . import" not in source.text else Path(source.path).absolute().parent.name


def _settings_of(
    function: ast.FunctionDef, recipes: Mapping[str, ast.FunctionDef], known: Mapping[str, Any], depth: int
) -> dict[str, Any]:
    """Follow the function's own statements, and the recipe of the same file that it starts from."""
    settings, names, objects = dict[str, Any](), constants_in(function.body, known), dict[str, ast.expr]()
    for statement in function.body:
        for called, call in calls_in(statement):
            if called == _CONFIG:
                settings |= _flat("", call, names, objects) | {IS_WHOLE: True}
            elif called in recipes and depth < _DEEPEST:
                others = {name: recipe for name, recipe in recipes.items() if name != called}
                settings, recipes = settings | _settings_of(recipes[called], others, known, depth + 1), {}
            else:
                settings |= _settings_of_call(called, call, names)
        for node in ast.walk(statement):
            match node:
                case ast.Assign([ast.Name(name)], ast.Call() as made) if node is statement:
                    objects[name] = made
                case ast.Assign([ast.Attribute() as target], value):
                    holder, _, path = ast.unparse(target).partition(".")
                    path = f"{holder}.{path}" if holder in _MAIN_SETTINGS else path
                    assigned = _flat(path, value, names, objects)
                    branch = Unknown(f"the branch around line {node.lineno}")
                    settings |= assigned if node is statement else dict.fromkeys(assigned, branch)
    return settings


def _settings_of_call(called: str, call: ast.Call, names: Mapping[str, Any]) -> dict[str, Any]:
    settings, given = dict(_CALLS.get(called, {})), keywords_of(call, names)
    if called == "TokenDispatcherTransform":
        chosen = [ast.unparse(each.value) for each in call.keywords if each.arg == "dispatcher"]
        settings["token_dispatcher"] = next(iter(chosen), None)
    elif called == "Float8LinearConverter.Config":
        settings |= {f"float8.{key}": value for key, value in given.items()}
    elif called in _FLAVOR_CALLS and call.args:
        settings["model.flavor"] = constant(call.args[0], names)
    elif (optimizer := called.removesuffix(".Config")) in ("Adam", "AdamW", "DistMuon"):
        settings |= {f"optimizer.{key}": value for key, value in {"name": optimizer, **given}.items()}
    return settings


def _flat(path: str, node: ast.expr, names: Mapping[str, Any], objects: Mapping[str, ast.expr]) -> dict[str, Any]:
    """Give the settings that an expression makes at this path. `objects` are the calls that local names stand for."""
    node = objects.get(node.id, node) if isinstance(node, ast.Name) else node
    text = ast.unparse(node)
    if known := next((own for start, own in _OBJECTS.get(path, {}).items() if text.startswith(start)), None):
        return dict(known)
    if not (isinstance(node, ast.Call) and ast.unparse(node.func).endswith("Config")) or path.count(".") > 1:
        value = constant(node, names)
        return {path: value} | {f"{path}.{name}": value for name in _MAIN_SETTINGS.get(path, ())}
    flat: dict[str, Any] = {}
    for keyword in node.keywords:
        flat |= _flat(f"{path}.{keyword.arg}".lstrip("."), keyword.value, names, objects) if keyword.arg else {}
    return flat
