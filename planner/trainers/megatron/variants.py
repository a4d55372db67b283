"""Megatron-LM's flags for the layers of hybrids, and for the other parts that only its newest release is given."""

from collections.abc import Sequence
from itertools import accumulate, groupby, pairwise

from planner.models.decoder import Decoder
from planner.models.decoder.spec import LayerKind
from planner.trainers.decoder_traits import Trait
from planner.trainers.flag_table import Flags

VARIANTS = frozenset(
    {Trait.ONE_PART_LAYERS, Trait.DELTA_RULE, Trait.SPARSE_ATTENTION, Trait.UNROTATED_LAYERS, Trait.ATTENTION_GATE}
    | {Trait.OFFSET_NORM, Trait.SQUARED_RELU, Trait.SHARED_GATE, Trait.LATENT_EXPERTS}
    | {Trait.YARN, Trait.SINKS, Trait.CLAMPED_EXPERTS}
)
HYBRID_LETTERS = {
    LayerKind("mamba", "none"): "M",
    LayerKind("attention", "none"): "*",
    LayerKind("none", "dense"): "-",
    LayerKind("none", "routed"): "E",
}


def pattern(by_layer: Sequence[bool]) -> str:
    return "+".join(f"[{value:d}]*{len([*run])}" for value, run in groupby(by_layer))


def variant_flags(spec: Decoder) -> Flags:
    unrotated, experts = [kind.mixer == "unrotated attention" for kind in spec.kinds], spec.experts
    return (
        _attention_variant(spec)
        | _clamped_experts(spec)
        | {
            "softmax-type": bool(spec.names.sinks) and "learnable",
            "apply-layernorm-1p": bool(spec.norm_offset),
            "squared-relu": spec.activation == "relu_squared",
            "attention-output-gate": spec.attention_gate,
            "no-rope-freq": any(unrotated) and pattern(unrotated),
            "moe-shared-expert-gate": bool(experts and experts.shared_width and spec.names.shared_gate),
            "moe-latent-size": experts.latent_width if experts else None,
        }
    )


def _clamped_experts(spec: Decoder) -> Flags:
    if not (spec.experts and spec.experts.clamp):
        return {}
    limit, _ = spec.experts.clamp
    activation = {"swiglu": False, "quick-geglu": True, "glu-linear-offset": 1.0, "activation-func-clamp-value": limit}
    return activation | {"disable-bias-linear": False, "add-qkv-bias": False, "no-bias-dropout-fusion": True}


def _attention_variant(spec: Decoder) -> Flags:
    if spec.latent and (indexer := spec.latent.indexer):
        return {
            "experimental-attention-variant": "dsa",
            "dsa-indexer-n-heads": indexer.heads,
            "dsa-indexer-head-dim": indexer.head_size,
            "dsa-indexer-topk": indexer.keys,
            "dsa-indexer-loss-coeff": 0.0,
            "no-rope-fusion": True,
        }
    linear = [kind.mixer == "delta rule" for kind in spec.kinds]
    if not (any(linear) and (sizes := spec.delta_net)):
        return {}
    return {
        "experimental-attention-variant": "gdn",
        "linear-attention-freq": pattern(linear),
        "linear-num-key-heads": sizes.key_heads,
        "linear-num-value-heads": sizes.value_heads,
        "linear-key-head-dim": sizes.key_size,
        "linear-value-head-dim": sizes.value_size,
        "linear-conv-kernel-dim": sizes.conv_size,
    }


def hybrid_flags(spec: Decoder, counts: Sequence[int], mtp_layers: int) -> Flags:
    """These are for pretrain_hybrid.py. Its pattern also says, by bars, how many layers each chunk has.

    After a slash, it gives each prediction layer, which is like the model's last.
    """
    assert spec.mamba
    letters = "".join(HYBRID_LETTERS[kind] for kind in spec.kinds)
    chunks = "|".join(letters[a:b] for a, b in pairwise(accumulate(counts, initial=0)))
    return {
        "hybrid-layer-pattern": chunks + f"/{letters[-1]}" * mtp_layers,
        "spec": ("megatron.core.models.hybrid.hybrid_layer_specs", "hybrid_stack_spec"),
        "mamba-num-heads": spec.mamba.heads,
        "mamba-head-dim": spec.mamba.head_size,
        "mamba-num-groups": spec.mamba.groups,
        "mamba-state-dim": spec.mamba.state_size,
    }
