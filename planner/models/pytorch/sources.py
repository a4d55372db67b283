"""The loaders that `load_model` calls. They import torch, or say how to get it."""

import logging
import runpy
import sys
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import redirect_stdout
from dataclasses import replace
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

from cluster_specs.inputs.errors import InputError, did_you_mean
from planner.graph.ir import Array, Graph
from planner.models.fingerprints import check_unchanged, fingerprint


def need(package: str, source: str) -> Any:
    try:
        return import_module(package)
    except ImportError:
        raise InputError(f"{source}: reading it needs {package}: pip install 'plan-model[torch]'") from None


def from_module(module: Any, example_inputs: Any = None, loss: str | None = None, name: str = "") -> Graph:
    from planner.models.pytorch.modules import graph_of_module

    name = name or type(module).__name__
    if example_inputs is None:
        raise InputError(f"{name}: a module needs a batch to follow: load_model(module, example_inputs=(x,)).")
    return graph_of_module(module, example_inputs, name, loss)


def from_program(program: Any, loss: str | None = None, name: str = "model") -> Graph:
    from planner.models.pytorch.programs import graph_of, state_of

    return graph_of(program, state_of(program), name, loss)


def from_function(text: str, loss: str | None = None) -> Graph:
    """Load `file.py:function`. The file is run as a script would be, but without its `__main__` part."""
    path, _, name = text.rpartition(":") if ".py:" in text else (text, "", "")
    if not Path(path).is_file():
        raise InputError(f"{path}: no such file. Check the path.")
    if not name:
        raise InputError(f"{path}: name the function that returns (module, example_inputs), as in {path}:build.")
    torch = need("torch", text)
    from planner.models.pytorch.modules import first_line

    def run(function: Callable[[], Any]) -> Any:
        try:
            return function()
        except (Exception, SystemExit) as error:  # the user's code may raise anything
            raise InputError(f"{text} failed: {first_line(error)}") from error

    sys.path.insert(0, folder := str(Path(path).resolve().parent))
    try:
        with redirect_stdout(sys.stderr):  # standard output may be for JSON alone
            found = run(lambda: runpy.run_path(path, run_name=Path(path).stem))
            if not callable(found.get(name)):
                functions = [key for key, item in found.items() if callable(item)]
                raise InputError(f"{path} has no function {name!r}.{did_you_mean(name, functions)}")
            result = run(found[name])
            if not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[0], torch.nn.Module)):
                raise InputError(f"{text} must return (module, example_inputs), not {type(result).__name__}.")
            return from_module(result[0], result[1], loss)
    finally:
        sys.path.remove(folder)


def from_archive(path: str, loss: str | None = None) -> Graph:
    """Load a `.pt2` file that the user named. That unpickles it, so the user must trust it."""
    graph, file = from_program(_read_archive(path), loss, Path(path).stem), Path(path).resolve()
    origin = {"kind": "pt2", "path": str(file), "hash": fingerprint([file])}
    return graph if graph.weights is None else replace(graph, origin=origin)


def _read_archive(path: str) -> Any:
    if not Path(path).is_file():
        raise InputError(f"{path}: no such file. Check the path.")
    unreadable = f"{path}: truncated, or not a file that torch.export.save wrote"
    if not zipfile.is_zipfile(path):
        raise InputError(f"{unreadable}. Export the model again.")
    torch, log = need("torch", path), logging.getLogger("torch.export")
    from planner.models.pytorch.modules import first_line

    log.disabled = True  # it would print a traceback
    try:
        return torch.export.load(path)
    except Exception as error:  # the reader's errors share no base class
        raise InputError(f"{unreadable} ({first_line(error)}) Export the model again, with this PyTorch.") from None
    finally:
        log.disabled = False


class LazyWeights(Mapping[str, Array]):
    """Nothing is read until a weight is asked for."""

    def __init__(self, read: Callable[[], Mapping[str, Any]]) -> None:
        self._read = read

    @cached_property
    def _weights(self) -> Mapping[str, Array]:
        state = self._read()
        from planner.models.pytorch.programs import Weights

        return Weights(state)

    def __getitem__(self, name: str) -> Array:
        return self._weights[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._weights)

    def __len__(self) -> int:
        return len(self._weights)


def archive_weights(origin: Mapping[str, Any]) -> Mapping[str, Array]:
    def read() -> Any:
        path = Path(str(origin.get("path")))
        check_unchanged(path, [path], str(origin.get("hash")))
        need("torch", str(path))
        from planner.models.pytorch.archives import stored_state

        return stored_state(path)

    return LazyWeights(read)
