"""Telling whether a model's files are still those that a plan was made from."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

from cluster_specs.inputs.errors import InputError

_SAMPLES, _SAMPLE_BYTES = 1024, 4096


def fingerprint(files: Sequence[Path]) -> str:
    """Hash each file's size and 4 MiB spread evenly over it, since reading terabytes would take hours."""
    digest = hashlib.sha256()
    for file in files:
        if os.path.exists(file) and not os.path.isfile(file):  # opening a pipe would wait for ever
            raise InputError(f"{file}: not a plain file, so it cannot hold a model's weights.")
        try:
            size = file.stat().st_size
            with file.open("rb") as stream:
                for offset in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                    stream.seek(offset)
                    digest.update(stream.read(_SAMPLE_BYTES))
        except OSError:
            size = -1  # whoever reads the file says what is wrong with it
        digest.update(str(size).encode())
    return digest.hexdigest()


def check_unchanged(path: Path, files: Sequence[Path], expected: str) -> None:
    if fingerprint(files) != expected:
        raise InputError(
            f"{path}: the weights have moved or changed since the plan was made. Put them back, or plan again."
        )
