"""The weights of a `.pt2` file that a plan points to.

`torch.export.load` unpickles parts of the file, and so runs whatever they name. Plain weights are stored as raw bytes
beside a JSON table of their shapes, and are read from there.
"""

import io
import json
import zipfile
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from torch._export.serde.serialize import deserialize_scalar_type
from torch.serialization import get_unsafe_globals_in_checkpoint

from cluster_specs.inputs.errors import InputError, quoted

_TABLE = "data/weights/model_weights_config.json"


def stored_state(path: Path) -> dict[str, torch.Tensor]:
    try:
        with zipfile.ZipFile(path) as archive:
            # All members lie in one folder, which has the name that the file had when it was saved.
            members = {name.partition("/")[2]: name for name in archive.namelist()}
            if pickled := next((key for key, name in members.items() if _holds_objects(archive, name)), None):
                raise InputError(
                    f"{path}: {quoted(pickled)} holds pickled objects, which can run code, and a file that a plan "
                    "points to is never unpickled. If you trust it, name it yourself: planner.load_model(FILE) has "
                    "its weights."
                )
            return {
                name: _tensor(archive.read(members[f"data/weights/{entry['path_name']}"]), entry["tensor_meta"])
                for name, entry in json.loads(archive.read(members[_TABLE]))["config"].items()
            }
    except InputError:
        raise
    except (OSError, zipfile.BadZipFile, LookupError, ValueError, TypeError, AttributeError, RuntimeError):
        raise InputError(f"{path}: truncated, or not a file that torch.export.save wrote. Export it again.") from None


def _holds_objects(archive: zipfile.ZipFile, name: str) -> bool:
    """Tell whether a member is, or lists, a pickle of more than tensors. The pickle is scanned, and not loaded."""
    if name.endswith(("_weights_config.json", "_constants_config.json")):
        return any(entry["use_pickle"] for entry in json.loads(archive.read(name))["config"].values())
    if not name.endswith(".pt") or not archive.getinfo(name).file_size:
        return False
    try:
        return bool(get_unsafe_globals_in_checkpoint(io.BytesIO(archive.read(name))))
    except (ValueError, UnpicklingError):  # not as torch.save writes tensors
        return True


def _tensor(raw: bytes, meta: dict[str, Any]) -> torch.Tensor:
    sizes, strides = ([each["as_int"] for each in meta[key]] for key in ("sizes", "strides"))
    dtype = deserialize_scalar_type(meta["dtype"])
    if not raw:
        return torch.zeros(sizes, dtype=dtype)
    return torch.frombuffer(bytearray(raw), dtype=dtype).as_strided(sizes, strides, meta["storage_offset"]["as_int"])
