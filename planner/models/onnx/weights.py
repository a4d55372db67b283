"""The weights of an ONNX file, read when they are first needed."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from planner.graph.ir import Array
from planner.models.fingerprints import check_unchanged

if TYPE_CHECKING:
    from planner.models.onnx.stored import StoredTensors


class OnnxWeights(Mapping[str, Array]):
    def __init__(self, origin: Mapping[str, Any]) -> None:
        self._path, self._hash = Path(str(origin.get("path"))), str(origin.get("hash"))

    def __getitem__(self, name: str) -> Array:
        return self.stored.read(name)

    def __contains__(self, name: object) -> bool:
        return name in self.stored.parameters

    def __iter__(self) -> Iterator[str]:
        return iter(self.stored.parameters)

    def __len__(self) -> int:
        return len(self.stored.parameters)

    @cached_property
    def stored(self) -> "StoredTensors":
        from planner.models.onnx.files import files_of, read_onnx
        from planner.models.onnx.stored import StoredTensors

        model = read_onnx(self._path)
        check_unchanged(self._path, files_of(model, self._path), self._hash)
        return StoredTensors(model, self._path)
