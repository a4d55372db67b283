"""Which linear layers the names in `lora_targets` mean."""

from collections.abc import Collection, Sequence

from cluster_specs.inputs.errors import InputError, did_you_mean, quoted, warn

ALL_LINEAR = "all-linear"

_QKV = ("qkv_proj", "c_attn", "query_key_value", "qkv", "Wqkv")
_KV = ("kv_a_proj_with_mqa", "kv_b_proj")

# The endings of the modules' names in the known families, each with the fused matrices that it is a part of.
_ROLES = {
    "q": ("q_proj", "q", "query", "q_lin", "q_a_proj", "q_b_proj", *_QKV),
    "k": ("k_proj", "k", "key", "k_lin", *_KV, *_QKV),
    "v": ("v_proj", "v", "value", "v_lin", *_KV, *_QKV),
    "o": (
        *("o_proj", "o", "out_proj", "out_lin", "attn.c_proj", "attention.output.dense"),
        *("attention.dense", "self_attention.dense", "self_attn.dense"),
    ),
    "gate": ("gate_proj", "wi_0", "gate_up_proj"),
    "up": ("up_proj", "c_fc", "fc1", "lin1", "wi", "wi_1", "dense_h_to_4h", "intermediate.dense", "gate_up_proj"),
    "down": ("down_proj", "mlp.c_proj", "fc2", "lin2", "wo", "dense_4h_to_h", "{i}.output.dense"),
}
_FUSED = {*_QKV, "gate_up_proj"}


def targeted(targets: Sequence[str], modules: Collection[str], inner: Collection[str], model: str) -> set[str]:
    """Pick among a model's linear `modules`. `all-linear` means the `inner` ones, which are no head or router."""
    found = {
        target: set(inner) if target.lower() == ALL_LINEAR else {each for each in modules if _is_meant(each, target)}
        for target in targets
    }
    chosen, missing = set[str]().union(*found.values()), [target for target in targets if not found[target]]
    known = sorted({module.rpartition(".")[2] for module in inner})
    if not known:
        raise InputError(f"lora_rank: {model} has no linear layer before its head, so it cannot take adapters.")
    # A list of the usual names is given for many models, of which some have no gate, say.
    usual = {*_ROLES, *(endings[0] for endings in _ROLES.values())}
    if not chosen or not usual.issuperset(missing):
        name = next((target for target in missing if target not in usual), ",".join(missing))
        roles = [role for role in _ROLES if any(_is_meant(module, role) for module in inner)]
        hint = did_you_mean(name, dict.fromkeys([*known, *roles, ALL_LINEAR]))
        raise InputError(f"lora_targets: {model} has no linear layer {quoted(name)}.{hint}")
    if missing:
        warn(f"lora_targets: {model} has no linear layer for {', '.join(missing)}, so only the others get adapters.")
    return chosen


def _is_meant(module: str, target: str) -> bool:
    """Tell whether a target names this module. As in peft, it matches the end of the name, from a dot on."""
    fused = [each for endings in _ROLES.values() if endings[0] == target for each in endings if each in _FUSED]
    return any(f".{module}".endswith(f".{ending}") for ending in _ROLES.get(target.lower(), (target, *fused)))
