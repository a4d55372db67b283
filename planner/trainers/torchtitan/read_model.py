"""The model that torchtitan trains: one of its flavors, or the shape that a recipe or a module of flavors gives."""

import ast
import re
from collections.abc import Mapping, Sequence
from typing import Any

from cluster_specs.inputs.errors import InputError
from planner.models.huggingface.presets import preset_named
from planner.models.huggingface.reading import read_decoder
from planner.trainers.reading.documents import Document, Unknown
from planner.trainers.reading.python_files import calls_in, constant, constants_in, keywords_of, parse_python
from planner.trainers.reading.reading import MODEL, Reading

_FAMILIES = {"llama3": "llama-3.1", "llama2": "llama-2", "llama": "llama-2", "qwen3": "qwen3", "gpt_oss": "gpt-oss"}
_FLAVORS = {
    "deepseek_v3 16b": "deepseek-v2-lite",
    "deepseek_v3 236b": "deepseek-v2",
    "deepseek_v3 671b": "deepseek-v3",
    "llama4 17bx16e": "llama-4-scout-17b-16e",
    "llama4 17bx128e": "llama-4-maverick-17b-128e",
}
# The keys of a config.json, for the arguments that torchtitan's releases give a model's shape by.
_KEYS = {
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "hidden_dim": "intermediate_size",
    "inter_dim": "intermediate_size",
    "moe_inter_dim": "moe_intermediate_size",
    "enable_weight_tying": "tie_word_embeddings",
    "top_k": "num_experts_per_tok",
    "num_shared_experts": "n_shared_experts",
    "n_dense_layers": "first_k_dense_replace",
    "route_norm": "norm_topk_prob",
    "route_scale": "routed_scaling_factor",
    "num_expert_groups": "n_group",
    "num_limited_groups": "topk_group",
    "max_seq_len": "max_position_embeddings",
    "max_context_length": "max_position_embeddings",
    **{key: key for key in ("vocab_size", "head_dim", "q_lora_rank", "kv_lora_rank", "v_head_dim")},
    **{key: key for key in ("qk_nope_head_dim", "qk_rope_head_dim")},
}
_WIDTHS = {"make_routed_experts_config": "moe_inter_dim", "make_shared_expert_ffn_config": "shared_dim"}


def read_model(reading: Reading, sources: Sequence[Document], recipe: str | None) -> None:
    for source in sources:
        if "vocab_size" in (arguments := _arguments(parse_python(source.text, source.path))):
            try:
                reading.model = read_decoder(_config(arguments), source.path)
            except InputError as error:
                reading.unknown[MODEL] = str(error).rstrip(".")
            reading.sources[MODEL] = source.path
            return
    name, flavor = reading.text("model.name", MODEL), reading.text("model.flavor", MODEL).partition("_")[0]
    if name and flavor:
        reading.model, reading.sources[MODEL] = _preset(name, flavor), reading.source_of("model.name", "model.flavor")
        if not reading.model:
            reading.unknown[MODEL] = f"{reading.sources[MODEL]} is none of the presets"
    elif named := re.match(r"(\w+?)_([0-9]+b)(?:_|$)", recipe or ""):  # torchtitan's own recipes, such as llama3_8b
        reading.model, reading.sources[MODEL] = _preset(*named.groups()), f"the name of the recipe {recipe}"


def _preset(name: str, flavor: str) -> str | None:
    return _FLAVORS.get(f"{name} {flavor}") or preset_named(f"{_FAMILIES.get(name, name)}-{flavor}")


def _arguments(module: ast.Module) -> dict[str, Any]:
    """Collect the arguments of all calls. In a recipe, the layers are lists made over a `range`."""
    names, found, counts = constants_in(module.body, {}), dict[str, Any](), []
    for called, call in calls_in(module):
        given = keywords_of(call, names)
        if called in _WIDTHS:
            given = {_WIDTHS[called]: given.get("hidden_dim")}
        if called.endswith("RoPE.Config"):
            continue  # its `dim` is a head's
        found = {key: value for key, value in given.items() if value is not None} | found
    for node in ast.walk(module):
        match node:
            case ast.ListComp(ast.Call(ast.Name("layer")) as layer, [ast.comprehension(iter=ast.Call(_, [count]))]):
                counts.append(("moe" in ast.unparse(layer), constant(count, names)))
    if counts and all(isinstance(count, int) for _, count in counts):
        found["n_layers"] = sum(count for _, count in counts)
        found["n_dense_layers"] = sum(count for is_routed, count in counts if not is_routed)
    return found


def _config(arguments: Mapping[str, Any]) -> dict[str, Any]:
    sizes = {name: value for name, value in arguments.items() if isinstance(value, int | float)}
    if unknown := [name for name in ("dim", "n_layers", "n_heads", "vocab_size") if name not in sizes]:
        raise InputError(f"the model's {unknown[0]} is not known without running the file.")
    config: dict[str, Any] = {_KEYS[name]: value for name, value in sizes.items() if name in _KEYS}
    if multiple := sizes.get("multiple_of"):  # Llama's MLP is two thirds of four times as wide, and is then rounded up
        width = int(sizes.get("ffn_dim_multiplier", 1) * int(8 * sizes["dim"] / 3))
        config["intermediate_size"] = multiple * -(-width // multiple)
    if sizes.get("shared_dim") and sizes.get("moe_inter_dim"):
        config["n_shared_experts"] = sizes["shared_dim"] // sizes["moe_inter_dim"]
    if "kv_lora_rank" in sizes:
        defaults = {"n_group": 1, "topk_group": 1, "n_shared_experts": 0, "n_routed_experts": sizes.get("num_experts")}
        return defaults | config | {"model_type": "deepseek_v3", "q_lora_rank": sizes.get("q_lora_rank") or None}
    has_norms = arguments.get("qk_norm") is True or isinstance(arguments.get("qk_norm"), Unknown)
    if experts := sizes.get("num_experts"):
        return (
            config
            | {"model_type": "qwen3_moe" if has_norms else "mixtral", "num_local_experts": experts}
            | ({} if has_norms else {"intermediate_size": sizes.get("moe_inter_dim")})
        )
    return config | {"model_type": "qwen3" if has_norms else "llama"}
