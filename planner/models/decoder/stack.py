"""A whole decoder: embedding, layers and head."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from itertools import chain, groupby, repeat
from weakref import WeakValueDictionary

from planner.graph.ir import Graph
from planner.models.build.tracer import Ref
from planner.models.decoder.attention import attention
from planner.models.decoder.balancing import balancing_loss, empty_sums, with_this_layer
from planner.models.decoder.mixers import delta_net, mamba
from planner.models.decoder.mlp import dense_mlp, expert_mlp
from planner.models.decoder.parts import DecoderBuilder
from planner.models.decoder.spec import Decoder, LayerKind

_in_use: WeakValueDictionary[tuple[str, Decoder, str], Graph] = WeakValueDictionary()


def build_decoder(name: str, spec: Decoder, loss: str | None = None) -> Graph:
    """Build a decoder. Equal arguments give the same object while it is in use, so that its caches are reused."""
    key = name, spec, loss or "cross_entropy"
    if (graph := _in_use.get(key)) is None:
        graph = _in_use[key] = _build(*key)
    return graph


def _build(name: str, spec: Decoder, loss: str) -> Graph:
    b = DecoderBuilder(name, spec)
    return decoder_graph(b, b.input("input_ids", ("batch", "seq"), "int"), loss)


def decoder_graph(b: DecoderBuilder, ids: Ref, loss: str, images: Sequence[Ref] = ()) -> Graph:
    """The first of the `images` replaces the embeddings of the first tokens. Each other is added after a layer."""
    spec, names = b.spec, b.spec.names
    table = b.parameter(f"{names.embedding}.weight", (spec.vocab, spec.hidden))
    with b.block("embedding", "edge"):
        x = _embedding(b, ids, table)
        x = b.overlay(x, images[0]) if images else x
        sums = empty_sums(b, ids)
    (x, *totals), interleaved = _layers(b, (x, *sums), images[1:])
    head = table if spec.tied_embeddings else b.parameter(f"{names.head}.weight", (spec.vocab, spec.hidden))
    b.add_to_loss(*b.further_losses(x, table, head))
    with b.block("head", "edge"):
        if totals:
            b.add_to_loss(balancing_loss(b, *totals))
        cap, x = spec.logit_softcap, b.normed(x, names.final_norm)
        x = x if spec.logit_gain == 1 else x * spec.logit_gain  # cheaper than scaling the logits, and the same
        logits = b.matmul(x, head, transpose_b=True, name=names.head if cap else "logits")
        if cap:
            logits = b.scale(b.tanh(logits / cap), by=cap, name="logits")
    aliases = {f"{names.head}.weight": table.name} if spec.tied_embeddings else {}
    return replace(b.build(logits, loss, aliases=aliases), origin={"decoder": asdict(spec)}, interleaved=interleaved)


def _embedding(b: DecoderBuilder, ids: Ref, table: Ref) -> Ref:
    spec, names = b.spec, b.spec.names
    x = b.embedding(ids, table, padding_idx=spec.padding_idx, name=names.embedding)
    if spec.embedding_gain != 1:
        x *= spec.embedding_gain
    if names.positions:
        end = spec.first_position + spec.max_positions
        rows = b.parameter(f"{names.positions}.weight", (end, spec.hidden))
        if spec.first_position:
            rows = b.slice(rows, axes=[0], starts=[spec.first_position], ends=[end])
        x += b.embedding(b.positions(shape=["seq"]), rows, name=names.positions)
    return b.dropped(b.normed(x, names.embedding_norm), spec.embedding_dropout)


def _layers(b: DecoderBuilder, carried: Sequence[Ref], images: Sequence[Ref]) -> tuple[Sequence[Ref], frozenset[str]]:
    """Write one block for each kind of layer. Return the results, and the names of the blocks if they take turns."""
    kinds = list(zip(b.spec.kinds, chain(images, repeat(None))))
    numbers: dict[tuple[LayerKind, Ref | None], list[int]] = defaultdict(list)
    for at, kind in enumerate(kinds):
        numbers[kind].append(at)
    interleaved = len(list(groupby(kinds))) > len(numbers)
    names, results = b.names_for_layers(len(numbers))[::-1], {}
    for (kind, layers), (name, stem) in zip(numbers.items(), names, strict=True):
        results[kind] = b.repeat(
            name, [f"{stem}{at}" for at in layers], partial(_with_image, b, layers, *kind), *carried
        )
        carried = carried if interleaved else results[kind]
    return results[kinds[-1]], frozenset(name for name, _ in names if interleaved)


def _with_image(
    b: DecoderBuilder, layers: Sequence[int], kind: LayerKind, image: Ref | None, x: Ref, *sums: Ref
) -> list[Ref]:
    y = layer(b, layers, kind, x)
    return [b.overlay(y, image, add=True) if image else y, *with_this_layer(b, sums, kind.mlp == "routed")]


def layer(b: DecoderBuilder, layers: Sequence[int], kind: LayerKind, x: Ref, grid: Ref | None = None) -> Ref:
    spec, names = b.spec, b.spec.names

    def branch(y: Ref, norm: str) -> Ref:
        y = b.dropped(b.normed(y, norm), spec.residual_dropout)
        return y if spec.residual_gain == 1 else y * spec.residual_gain

    def mlp(x: Ref) -> Ref:
        y = expert_mlp(b, x, spec.experts) if spec.experts and kind.mlp == "routed" else dense_mlp(b, x)
        return branch(y, names.mlp_out_norm)

    if kind.mixer != "none":
        normed = b.normed(x, names.attention_norm)
        mixed = branch(_mixer(b, normed, layers, kind, grid), names.attention_out_norm)
        if spec.parallel:
            return b.add(x, mixed + mlp(b.normed(x, names.mlp_norm) if names.mlp_norm else normed), name="output")
        x = b.add(x, mixed, name="output" if kind.mlp == "none" else "middle")
    return x if kind.mlp == "none" else b.add(x, mlp(b.normed(x, names.mlp_norm)), name="output")


def _mixer(b: DecoderBuilder, x: Ref, layers: Sequence[int], kind: LayerKind, grid: Ref | None) -> Ref:
    if kind.mixer == "mamba" and b.spec.mamba:
        return mamba(b, x, b.spec.mamba)
    if kind.mixer == "delta rule" and b.spec.delta_net:
        return delta_net(b, x, b.spec.delta_net)
    return attention(b, x, layers, kind.mixer == "attention", grid)
