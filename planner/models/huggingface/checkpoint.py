"""The safetensors weights of a folder, under the names and shapes that the model has once transformers loads it.

The format is read directly, since the library's numpy interface has no bfloat16, which most checkpoints are in.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property
from math import prod
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cluster_specs.inputs.errors import InputError
from cluster_specs.inputs.files import read_json
from planner.graph.ir import Array
from planner.models.fingerprints import check_unchanged

_MAX_HEADER_BYTES = 100_000_000
_DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_RENAMINGS = {
    r"^(model\.)?language_model\.(model\.)?(?!lm_head|model\.)": "model.",
    r"^language_model\.": "",
    r"^(?=(h|wte|wpe|ln_f|word_embeddings|word_embeddings_layernorm)\.)": "transformer.",
    r"^(?=decoder\.)": "model.",
    r"^backbone\.": "model.",
    r"^model\.embedding\.": "model.embeddings.",
    r"^embed_out\.": "lm_head.",
    r"\.block_sparse_moe\.": ".mlp.",
}
# Files keep each expert's matrices apart: their name -> the stacked parameter, and their place among its rows.
_EXPERT_MATRICES = {
    "gate_proj": ("gate_up_proj", 0),
    "up_proj": ("gate_up_proj", 1),
    "down_proj": ("down_proj", 0),
    "w1": ("gate_up_proj", 0),
    "w3": ("gate_up_proj", 1),
    "w2": ("down_proj", 0),
}
_EXPERT = re.compile(rf"(.*\.experts)\.(\d+)\.({'|'.join(_EXPERT_MATRICES)})\.weight")


class _Stored(NamedTuple):
    file: Path
    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int

    def read(self) -> Array:
        if self.dtype not in _DTYPES:
            raise InputError(f"{self.file}: {self.name} is quantised ({self.dtype}). Give unquantised weights.")
        array = np.fromfile(self.file, _DTYPES[self.dtype], prod(self.shape), offset=self.offset).reshape(self.shape)
        return (array.astype(np.uint32) << 16).view(np.float32) if self.dtype == "BF16" else array


def weight_files(folder: Path) -> list[Path]:
    if (single := folder / "model.safetensors").is_file():
        return [single]
    if not (index := folder / "model.safetensors.index.json").is_file():
        return []
    names = read_json(index).get("weight_map")
    if not isinstance(names, dict) or not all(
        isinstance(name, str) and Path(name).name == name for name in names.values()
    ):
        raise InputError(f"{index}: weight_map must name, for each weight, a file in the same folder.")
    files = sorted({folder / name for name in names.values()})
    # An index without any of its files is what downloading only the JSON files leaves.
    return files if any(file.is_file() for file in files) else []


class Checkpoint(Mapping[str, Array]):
    """Nothing is read until a weight is asked for."""

    def __init__(self, folder: Path, fingerprint: str) -> None:
        self._folder, self._fingerprint = folder, fingerprint

    def __getitem__(self, name: str) -> Array:
        pieces = self._pieces[name]
        if () in pieces:
            return pieces[()].read()
        if len({piece.shape for piece in pieces.values()}) > 1 or len(pieces) % (experts := max(pieces)[0] + 1):
            raise InputError(f"{self._folder}: some experts of {name} are missing, or differ in shape.")
        stacked = np.stack([pieces[place].read() for place in sorted(pieces)])
        return stacked.reshape(experts, -1, stacked.shape[-1])

    def __contains__(self, name: object) -> bool:
        return name in self._pieces

    def __iter__(self) -> Iterator[str]:
        return iter(self._pieces)

    def __len__(self) -> int:
        return len(self._pieces)

    @cached_property
    def _pieces(self) -> dict[str, dict[tuple[int, ...], _Stored]]:
        files = weight_files(self._folder)
        check_unchanged(self._folder, files, self._fingerprint)
        pieces: dict[str, dict[tuple[int, ...], _Stored]] = defaultdict(dict)
        contents = [stored for file in files for stored in _contents(file)]
        names = {stored.name for stored in contents}
        for stored in contents:
            name = stored.name
            for pattern, replacement in _RENAMINGS.items():
                name = re.sub(pattern, replacement, name)
            if expert := _EXPERT.fullmatch(name):
                parameter, place = _EXPERT_MATRICES[expert[3]]
                if expert[3] == "up_proj" and stored.name.replace("up_proj", "gate_proj") not in names:
                    parameter, place = "up_proj", 0
                pieces[f"{expert[1]}.{parameter}"][int(expert[2]), place] = stored
            else:
                pieces[name][()] = stored
        return dict(pieces)


def _contents(file: Path) -> list[_Stored]:
    """List a file's tensors. It holds the length of its header, the header in JSON, and then the tensors' bytes."""
    try:
        with file.open("rb") as stream:
            length = int.from_bytes(stream.read(8), "little")
            header = json.loads(stream.read(length if length <= _MAX_HEADER_BYTES else 0))
        header.pop("__metadata__", None)
        found = []
        for name, entry in header.items():
            start, end = (8 + length + int(offset) for offset in entry["data_offsets"])
            stored = _Stored(file, name, str(entry["dtype"]), tuple(map(int, entry["shape"])), start)
            nbytes = prod(stored.shape) * np.dtype(_DTYPES.get(stored.dtype, "V0")).itemsize
            if not 0 <= start <= start + nbytes <= end <= file.stat().st_size or min(stored.shape, default=0) < 0:
                raise ValueError(name)
            found.append(stored)
        return found
    except OSError as error:
        raise InputError(f"{file}: cannot be read: {error.strerror}.") from None
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
        raise InputError(f"{file}: truncated, or not a safetensors file. Download it again.") from None
