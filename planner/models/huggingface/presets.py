"""The configs of well-known models, by name."""

import re
import tomllib
from functools import cache
from importlib.resources import files
from typing import Any


@cache
def presets() -> dict[str, dict[str, Any]]:
    return tomllib.loads(files(__package__).joinpath("presets.toml").read_text(encoding="utf-8"))


def preset_named(text: str) -> str | None:
    """Letter case and separators are forgiven: `Llama3_8B` is `llama-3-8b`."""

    def folded(name: str) -> list[str]:
        return re.findall(r"[\d.]+|[^\s_-]", name.lower())

    return next((name for name in presets() if folded(name) == folded(text)), None)
