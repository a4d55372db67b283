"""A decoder's MLP, dense or a mixture of experts."""

from planner.models.build.tracer import Ref
from planner.models.decoder.parts import DecoderBuilder
from planner.models.decoder.spec import Experts

_LEAST_GATE_SUM = 1e-20


def dense_mlp(b: DecoderBuilder, x: Ref) -> Ref:
    return _mlp(b, x, b.spec.ffn_hidden, b.spec.names.mlp_in, b.spec.names.mlp_out)


def _mlp(b: DecoderBuilder, x: Ref, width: int, names_in: tuple[str, ...], name_out: str) -> Ref:
    inner = b.project_each(x, [width, width] if b.spec.gated else [width], names_in, b.spec.mlp_bias)
    return b.project(_activated(b, *inner), b.spec.hidden, name_out, b.spec.mlp_bias)


def _activated(b: DecoderBuilder, gate: Ref, value: Ref | None = None) -> Ref:
    active = b.activated(gate, b.spec.activation)
    return active * value if value else active


def expert_mlp(b: DecoderBuilder, x: Ref, experts: Experts) -> Ref:
    names = b.spec.names
    chosen, gates = _route(b, x, experts)
    sent = b.project(x, experts.latent_width, "mixer.fc1_latent_proj", b.spec.mlp_bias) if experts.latent_width else x
    if experts.gate_first:
        sent, gates = sent * b.sum(gates, axes=[-1], keepdims=True), b.cast(chosen, to="float")
    routed = b.dispatch(sent, chosen, k=experts.per_token)
    inner = _project(b, routed, 2 * experts.width if b.spec.gated else experts.width, names.experts_in, experts)
    if experts.clamp:
        active = _clamped_swiglu(b, inner, *experts.clamp)
    else:
        active = _activated(b, *b.split(inner, 2, axis=-1)) if b.spec.gated else _activated(b, inner)
    y = b.combine(_project(b, active, sent.shape[-1], names.experts_out, experts), gates)
    if experts.latent_width:
        y = b.project(y, b.spec.hidden, "mixer.fc2_latent_proj", b.spec.mlp_bias)
    if not experts.shared_width:
        return y
    shared = _mlp(b, x, experts.shared_width, names.shared_in, names.shared_out)
    return y + (shared * b.sigmoid(b.project(x, 1, names.shared_gate)) if names.shared_gate else shared)


def _route(b: DecoderBuilder, x: Ref, experts: Experts) -> tuple[Ref, Ref]:
    """Return which experts each token visits, and with what weight."""
    name = b.spec.names.router
    scores = ranking = b.op(experts.score, b.cast(b.linear(x, experts.count, name, experts.bias), to="fp32"))
    if experts.balanced:
        ranking += b.parameter(f"{name}.e_score_correction_bias", (experts.count,), "zeros", buffer=True)
    grouping = {"groups": experts.groups, "top_groups": experts.top_groups, "ranked_by": experts.ranked_by}
    chosen = b.top_k_mask(ranking, k=experts.per_token, **(grouping if experts.groups > 1 else {}))
    b.routing, gates = (chosen, scores), scores * chosen
    if experts.normalised:
        gates /= b.sum(gates, axes=[-1], keepdims=True) + _LEAST_GATE_SUM
    return chosen, b.cast(gates if experts.gain == 1 else gates * experts.gain, to="float", name="gates")


def _project(b: DecoderBuilder, routed: Ref, features: int, name: str, experts: Experts) -> Ref:
    """Apply each expert's own linear layer."""
    sizes = {"e": experts.count, "i": routed.shape[-1], "o": features}
    order = "eio" if experts.clamp or experts.transposed else "eoi"
    weight = b.parameter(name, [sizes[letter] for letter in order])
    y = b.einsum(routed, weight, equation=f"ebsi,{order}->ebso", name=f"{name}.product")
    if not experts.bias:
        return y
    return y + b.unsqueeze(b.parameter(f"{name}_bias", (experts.count, features), "zeros"), axes=[1, 2])


def _clamped_swiglu(b: DecoderBuilder, inner: Ref, limit: float, slope: float) -> Ref:
    pairs = b.reshape(inner, shape=(inner.shape[0], "batch", "seq", -1, 2))
    gate, value = (b.minimum(b.squeeze(half, axes=[-1]), b.constant(limit)) for half in b.split(pairs, 2, axis=-1))
    return (b.maximum(value, b.constant(-limit)) + 1.0) * gate * b.sigmoid(gate * slope)
