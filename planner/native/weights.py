"""Giving a module its weights a submodule at a time, so that no rank ever holds more than that in whole."""

import copy
import warnings
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from cluster_specs.inputs.errors import InputError, InputWarning, warn
from cluster_specs.inputs.files import PathLike
from planner.graph.ir import Array, Graph
from planner.models import load_model
from planner.models.huggingface.checkpoint import weight_files
from planner.native.model import is_from_transformers, tied_names, unwrapped
from planner.runtime.parameters import checksum
from planner.runtime.same_model import named_tensors
from planner.trainers.native_modules import is_within, parent_of, plain_name

Stored = Mapping[str, Array | torch.Tensor]
"""A checkpoint's weights, by name."""

_UNSET_BYTE = 0xA5  # marks a tensor of integers or booleans that nothing has set, as NaN marks one of floats


def stored_weights(module: nn.Module, graph: Graph, source: PathLike | None) -> Stored:
    """Open a checkpoint, which is a folder or a hub id, or else the one that the plan was made from."""
    if source is None:
        return graph.weights if graph.weights is not None and "path" in graph.origin else {}
    folder = Path(source).expanduser()
    if not folder.is_dir():
        from huggingface_hub import snapshot_download

        try:
            folder = Path(snapshot_download(str(source), allow_patterns=["config.json", "model*.safetensors*"]))
        except Exception as error:  # the client's errors share no base class
            raise InputError(
                f"weights: {source} is not a folder, and the Hugging Face hub does not have it."
            ) from error
    if not (files := weight_files(folder)):
        raise InputError(f"weights: {source} has no model.safetensors. Give a folder that save_pretrained wrote.")
    if not is_from_transformers(unwrapped(module)):  # there is no config, and the names are the module's own
        from safetensors import SafetensorError
        from safetensors.torch import load_file

        try:
            return {name: x for file in files for name, x in load_file(file).items()}
        except (OSError, SafetensorError) as error:
            raise InputError(f"weights: {source} cannot be read: {error}.") from None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", InputWarning)  # they are about planning
        return load_model(folder).weights or {}


def skeleton_of(module: nn.Module) -> nn.Module:
    """Copy a module onto the meta device. The copy shares the module's configs."""
    memo: dict[int, Any] = {id(part.config): part.config for part in module.modules() if is_from_transformers(part)}
    for x in named_tensors(module).values():
        empty = torch.empty_like(x, device="meta")
        memo[id(x)] = nn.Parameter(empty, x.requires_grad) if isinstance(x, nn.Parameter) else empty
    return copy.deepcopy(module, memo)


def agree_on_weights(module: nn.Module, device: torch.device) -> int:
    """Take rank 0's values where the ranks differ, as in a new head, and return its seed."""
    tensors = [x for x in (*module.parameters(), *module.buffers()) if not x.is_meta and x.numel()]
    own = torch.tensor([torch.initial_seed() % 2**48, *map(checksum, tensors)], device=device)
    dist.broadcast(first := own.clone(), 0)
    dist.all_reduce(differs := (first != own).int())
    for x, count in zip(tensors, differs[1:].tolist()):
        if count:
            dist.broadcast(taken := x.detach().to(device).contiguous(), 0)
            x.detach().copy_(taken)
    return int(first[0])


class Materializer:
    """Fills what is on the meta device: from a checkpoint, or as the module initialises it, the same under any plan."""

    def __init__(self, root: nn.Module, stored: Stored, seed: int) -> None:
        self._root, self._stored, self._seed = root, stored, seed
        self._filled: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # tied weights, with what they replace
        self._aliases = {name: first for first, *others in tied_names(named_tensors(root).items()) for name in others}
        self._saved_names, self._missing = set(root.state_dict()), list[str]()

    def fill(self, path: str) -> None:
        """Give values, in the host's memory, to the tensors of this submodule that have none."""
        empty = {name: x for name, x in named_tensors(self._root).items() if x.is_meta and is_within(name, path)}
        fresh = {}
        for name, x in empty.items():
            if id(x) in self._filled:
                self._set(name, self._filled[id(x)][1])
                continue
            value = _unset_like(x)
            fresh[name] = nn.Parameter(value, x.requires_grad) if isinstance(x, nn.Parameter) else value
            self._set(name, fresh[name])
            if name in self._aliases or name in self._aliases.values():
                self._filled[id(x)] = x, fresh[name]
        unstored = [name for name in fresh if self._stored_name(name) is None]
        self._initialise(path, unstored)
        for name in fresh:
            if key := self._stored_name(name):
                self._load(name, key)
        for name in unstored:
            if _is_unset(self._get(name)):
                raise InputError(
                    f"{name} is on the meta device, and its module has no reset_parameters that sets it. "
                    "Build the module on the CPU, or pass weights=."
                )
            if self._stored and name in self._saved_names and "lora_" not in name:
                self._missing.append(name)

    def warn_of_missing(self) -> None:
        if self._missing:
            count, first = len(self._missing), self._missing[0]
            warn(f"the checkpoint lacks {count} weights, such as {first}. They are initialised instead.")

    def _stored_name(self, name: str) -> str | None:
        names = (plain_name(name), plain_name(self._aliases.get(name, name)))
        return next((key for key in names if key in self._stored), None)

    def _load(self, name: str, key: str) -> None:
        x, stored = self._get(name), self._stored[key]
        stored = stored if isinstance(stored, torch.Tensor) else torch.tensor(stored)
        if stored.shape != x.shape:
            raise InputError(f"weights: {key} has the shape {tuple(stored.shape)}, and the module's {tuple(x.shape)}.")
        x.detach().copy_(stored)

    def _initialise(self, path: str, names: Iterable[str]) -> None:
        """Run the initialisers of the modules above these tensors, from the innermost, and keep all other tensors."""
        names = set(names)
        above = {name[:at] for name in names for at, letter in enumerate(name) if letter == "."} | {""} if names else ()
        for at in sorted((at for at in above if is_within(at, path)), key=lambda at: (-len(at), at)):
            part = self._root.get_submodule(at)
            others = {name: x for name, x in named_tensors(self._root).items() if is_within(name, at)}
            kept = {id(self._get(name)) for name in names}
            others = {name: x for name, x in others.items() if id(x) not in kept}
            for name, x in others.items():
                stand_in = torch.empty(x.shape, dtype=x.dtype, device="meta")
                self._set(name, nn.Parameter(stand_in, x.requires_grad) if isinstance(x, nn.Parameter) else stand_in)
            with torch.random.fork_rng(devices=[]), torch.no_grad(), torch.device("cpu"):
                torch.default_generator.manual_seed(self._seed + zlib.crc32(at.encode()))
                self._reset(at, part)
            for name, x in others.items():
                self._set(name, x)

    def _reset(self, path: str, part: Any) -> None:
        if hasattr(part, "reset_lora_parameters"):
            for adapter in part.lora_A:
                part.reset_lora_parameters(adapter, True)
        elif reset := getattr(part, "reset_parameters", None) or getattr(part, "_reset_parameters", None):
            reset()
        while path and not is_from_transformers(self._root.get_submodule(path)):
            path = parent_of(path)
        if is_from_transformers(owner := self._root.get_submodule(path)):
            model: Any = owner
            model._init_weights(part)

    def _get(self, name: str) -> torch.Tensor:
        x: torch.Tensor = getattr(self._root.get_submodule(parent_of(name)), name.rpartition(".")[2])
        return x

    def _set(self, name: str, x: torch.Tensor) -> None:
        setattr(self._root.get_submodule(parent_of(name)), name.rpartition(".")[2], x)


def _unset_like(x: torch.Tensor) -> torch.Tensor:
    value = torch.empty(x.shape, dtype=x.dtype, device="cpu")
    if x.is_floating_point() or x.is_complex():
        return value.fill_(torch.nan)
    value.view(-1).view(torch.uint8).fill_(_UNSET_BYTE)
    return value


def _is_unset(x: torch.Tensor) -> bool:
    if x.is_floating_point() or x.is_complex():
        return bool(x.isnan().any())
    return x.numel() > 0 and bool((x.reshape(-1).view(torch.uint8) == _UNSET_BYTE).all())
