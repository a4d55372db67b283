"""Megatron-LM's flags for a decoder's shape, attention, positions and experts."""

from math import ceil

from planner.models.decoder import Decoder, Experts
from planner.models.huggingface.rope import Scaling
from planner.program.decisions import Decisions
from planner.trainers.flag_table import Flags
from planner.trainers.megatron.flags import FLAGS
from planner.trainers.megatron.variants import pattern, variant_flags

_VOCAB_MULTIPLE = 128  # Megatron's default, for each tensor-parallel rank


def model_flags(plan: Decisions, spec: Decoder, scaling: Scaling | None) -> Flags:
    return _shape(plan, spec) | _attention(spec) | _positions(spec, scaling) | variant_flags(spec)


def _shape(plan: Decisions, spec: Decoder) -> Flags:
    return {
        "num-layers": spec.layers,
        "hidden-size": spec.hidden,
        "ffn-hidden-size": spec.ffn_hidden,
        "vocab-size": spec.vocab,
        "padded-vocab-size": padded_vocab(plan, spec),
        "max-position-embeddings": max(spec.max_positions, plan.job.seq_len or 1),
        "untie-embeddings-and-output-weights": not spec.tied_embeddings,
        "normalization": "RMSNorm" if spec.norm == "rms" else "LayerNorm",
        "norm-epsilon": spec.norm_eps,
        "swiglu": spec.gated,
        "no-bias-gelu-fusion": spec.activation == "gelu",  # the fused kernel is the tanh approximation
        "disable-bias-linear": not spec.mlp_bias,
        "add-qkv-bias": spec.qkv_bias and not spec.mlp_bias,
        "hidden-dropout": spec.residual_dropout,
    }


def padded_vocab(plan: Decisions, spec: Decoder) -> int:
    multiple = _VOCAB_MULTIPLE * plan.degree("tp")
    return multiple * ceil(spec.vocab / multiple)


def _attention(spec: Decoder) -> Flags:
    flags: Flags = {"num-attention-heads": spec.heads, "attention-dropout": spec.attention_dropout}
    if latent := spec.latent:
        return flags | {
            "multi-latent-attention": True,
            "q-lora-rank": latent.query_rank,
            "kv-lora-rank": latent.key_value_rank,
            "qk-head-dim": spec.head_size - latent.rotary_size,
            "qk-pos-emb-head-dim": latent.rotary_size,
            "v-head-dim": latent.value_size,
            "qk-layernorm": True,
        }
    flags |= {"kv-channels": spec.head_size, "qk-layernorm": spec.qk_norm == "head"}
    if spec.kv_heads < spec.heads:
        flags |= {"group-query-attention": True, "num-query-groups": spec.kv_heads}
    if window := next(filter(None, spec.windows), None):
        flags["window-size"] = f"{window - 1},0"  # keys to the left and right of the query's own
        flags["window-attn-skip-freq"] = None if all(spec.windows) else pattern([*map(bool, spec.windows)])
    return flags


def _positions(spec: Decoder, scaling: Scaling | None) -> Flags:
    if not spec.rope or not scaling:
        return {"position-embedding-type": "learned_absolute" if spec.names.positions else "none"}
    flags: Flags = {"position-embedding-type": "rope", "rotary-base": int(scaling.rope_theta)}
    if scaling.kind == "yarn" and not spec.latent:
        flags |= {
            "position-embedding-type": "yarn",
            "rotary-scaling-factor": scaling.factor,
            "yarn-original-max-position-embeddings": scaling.original_max_position_embeddings,
            "yarn-beta-fast": scaling.beta_fast,
            "yarn-beta-slow": scaling.beta_slow,
            "no-yarn-correction-range-round-to-int": not scaling.truncate,
            "no-rope-fusion": True,
        }
    elif scaling.kind == "yarn":
        stretch = {"rotary-scaling-factor": scaling.factor, "mscale": scaling.mscale, "mscale-all-dim": scaling.mscale}
        return flags | {"rope-type": "yarn", **stretch}
    if spec.latent:
        return flags | {"rope-type": "rope", "no-rope-fusion": True}
    if scaling.kind == "llama3":
        flags |= {"use-rope-scaling": True, "rope-scaling-factor": scaling.factor}
    share = 2 * len(spec.rope.frequencies) / spec.head_size
    return flags | {"rotary-percent": share < 1 and share, "rotary-interleaved": spec.rope.interleaved}


def expert_flags(plan: Decisions, spec: Decoder, experts: Experts) -> Flags:
    devices = plan.cluster.device_kinds(0, plan.cluster.devices)
    routed = [kind.mlp == "routed" for kind in spec.kinds]
    return {
        "num-experts": experts.count,
        "moe-router-topk": experts.per_token,
        "moe-ffn-hidden-size": experts.width,
        "moe-shared-expert-intermediate-size": experts.shared_width or None,
        "moe-layer-freq": None if all(routed) or spec.mamba else pattern(routed),
        "moe-router-score-function": experts.score,
        "moe-router-pre-softmax": experts.score == "softmax" and not experts.normalised,
        "moe-router-topk-scaling-factor": experts.gain != 1 and experts.gain,
        "moe-router-enable-expert-bias": experts.balanced,
        "moe-router-num-groups": experts.groups > 1 and experts.groups,
        "moe-router-group-topk": experts.groups > 1 and experts.top_groups,
        "moe-router-load-balancing-type": bool(spec.balancing_loss) and "seq_aux_loss",
        "moe-aux-loss-coeff": spec.balancing_loss or None,
        "moe-router-dtype": "fp32",
        "moe-grouped-gemm": all(device.supports("bf16") for device in devices),
        "moe-permute-fusion": True,
        **FLAGS.spell(ep=plan.degree("ep"), etp=plan.degree("etp")),
    }
