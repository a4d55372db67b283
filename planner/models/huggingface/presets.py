"""The configs of well-known models, by name."""

import re
import tomllib
from functools import cache
from importlib.resources import files
from typing import Any

PUBLISHERS = frozenset(
    [
        "allenai",
        "bigscience",
        "deepseek-ai",
        "eleutherai",
        "facebook",
        "google",
        "huggingfacetb",
        "ibm-granite",
        "meta-llama",
        "microsoft",
        "mistralai",
        "moonshotai",
        "nvidia",
        "openai",
        "openai-community",
        "qwen",
        "tiiuae",
        "zai-org",
    ]
)
"""The owners on the hub who made the presets' models, in lower case."""

# What a name on the hub has around the model's own. None of it changes a size.
_HUB_AFFIXES = re.compile(
    r"^(meta|nvidia)-|(-(instruct|chat|it|pt|base|thinking|hf|exp|bf16|2507|0924|8k|v0\.1))+$", re.IGNORECASE
)
_ACTIVE_SIZE = re.compile(r"-(a[\d.]+b|17b-\d+e)$")


@cache
def presets() -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {}
    for name, keys in tomllib.loads(files(__package__).joinpath("presets.toml").read_text(encoding="utf-8")).items():
        keys |= dict.fromkeys(keys.pop("null", ()))
        found[name] = found[keys.pop("like")] | keys if "like" in keys else keys
    return {name: _nested(keys) if "whole" in keys else keys for name, keys in found.items()}


def _nested(keys: dict[str, Any]) -> dict[str, Any]:
    text = {key: value for key, value in keys.items() if key not in ("whole", "vision_config")}
    return {"model_type": keys["whole"], "text_config": text, "vision_config": keys["vision_config"]}


def preset_named(text: str) -> str | None:
    """Find a preset, whatever the letter case and separators. `qwen3-235b` may also stand for `qwen3-235b-a22b`."""
    wanted = _folded(text)
    return next((name for name in presets() if wanted in (_folded(name), _folded(_ACTIVE_SIZE.sub("", name)))), None)


def preset_of_hub_model(name: str) -> str | None:
    """Find the preset for a hub id's name without its owner, such as `Meta-Llama-3-8B-Instruct`."""
    return preset_named(_HUB_AFFIXES.sub("", name))


def _folded(name: str) -> list[str]:
    return re.findall(r"[\d.]+|[^\s_-]", name.lower())
