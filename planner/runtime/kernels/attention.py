"""Attention and rotary positions.

Attention is `scaled_dot_product_attention` where that can express it without a mask of our own. Windows, shuffled
keys, soft caps, ALiBi and sinks go a tile at a time through `attend` and `attend_backward`, which take the flash
kernels where they can. A ring uses those too, for each row's log-sum-exp and for the gradients through some keys.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from planner.graph.caching import cached_on_owner
from planner.ops.attention import alibi_slopes, score_scale
from planner.ops.local_op import LocalOp
from planner.ops.rotary import axis_of_each, rotary_rates
from planner.runtime.kernels.table import KERNELS, positions, seeded
from planner.runtime.kernels.tiles import Tile, tiles_of

_HIDDEN = -1e30  # a masked score; finite, so that a row with no visible key stays a number
_SHORTEST_SIDE, _LONGEST_SIDE, _TILES_A_SIDE = 64, 1024, 8
_ALL, _CAUSAL = Tile(slice(None), slice(None), "all"), Tile(slice(None), slice(None), "causal")
_aten = torch.ops.aten


def heads_first(local_op: LocalOp, x: Tensor) -> Tensor:
    """Transpose from the op's layout to [b, h, s, d], or back."""
    return x.transpose(1, 2) if local_op.attrs.get("layout", "bshd") == "bshd" else x


@cached_on_owner
def _one_tile(local_op: LocalOp, window: int | None) -> Tile | None:
    """Find the queries and keys that meet at all, unless it takes a mask to say what is visible among them."""
    queries, keys = (local_op.index(local_op.node.labels(label)) for label in "st")
    if window and window < local_op.full_count(local_op.node.labels("t")):
        return None
    if not local_op.attrs.get("causal"):
        return _ALL
    if (np.diff(queries) < 0).any() or (np.diff(keys) < 0).any():
        return None
    if np.array_equal(queries, keys):
        return _CAUSAL
    first, stop = int((queries < keys[0]).sum()), int((keys <= queries[-1]).sum())
    return Tile(slice(first, None), slice(stop), "all") if stop and queries[first] >= keys[stop - 1] else None


def _distances(local_op: LocalOp, tile: Tile, device: torch.device) -> Tensor:
    return positions(local_op, "s", device)[tile.queries, None] - positions(local_op, "t", device)[tile.keys]


def _visible(local_op: LocalOp, tile: Tile, device: torch.device) -> Tensor:
    keys, distances = positions(local_op, "t", device)[tile.keys], _distances(local_op, tile, device)
    visible: Tensor = distances >= 0 if local_op.attrs.get("causal") else torch.ones_like(distances, dtype=torch.bool)
    if not (window := local_op.attr("window")):
        return visible
    if local_op.attrs.get("chunked"):
        return visible & torch.eq((keys + distances) // window, keys // window)
    return visible & torch.lt(distances.abs(), window)


def _mask_of_listed_keys(local_op: LocalOp, listed: Tensor, dtype: torch.dtype) -> Tensor:
    """The index -1, which pads a list, marks a spare column after the last key."""
    columns = local_op.full_count(local_op.node.labels("t")) + 1
    mask = listed.new_full((*listed.shape[:2], columns), _HIDDEN, dtype=dtype).scatter_(-1, listed % columns, 0.0)
    return mask[:, None, :, positions(local_op, "t", listed.device)]


def _top_keys(local_op: LocalOp, q: Tensor, k: Tensor, weights: Tensor) -> Tensor:
    queries, keys = positions(local_op, "s", q.device)[:, None], positions(local_op, "t", q.device)
    with torch.no_grad():
        scores = sum((head @ k.mT).relu() * weight[..., None] for head, weight in zip(q.unbind(2), weights.unbind(2)))
        ranked = torch.where(keys <= queries, scores, -torch.inf)[..., keys.argsort()]
        best = ranked.argsort(dim=-1, descending=True, stable=True)[..., : local_op.size("n")]
    return functional.pad(best.where(best <= queries, -1), (0, local_op.size("n") - best.shape[-1]), value=-1)


def _dropout_rate(local_op: LocalOp) -> float:
    return local_op.attrs.get("dropout") or 0.0 if local_op.rng_context.dropout else 0.0


def _changes_scores(local_op: LocalOp) -> bool:
    return any(local_op.attrs.get(name) for name in ("softcap", "alibi", "sinks"))


def _attention(local_op: LocalOp, q: Tensor, k: Tensor, v: Tensor, *fourth: Tensor) -> Tensor:
    q, k, v = (heads_first(local_op, x) for x in (q, k, v))
    if local_op.attrs.get("sparse"):
        fourth = (_mask_of_listed_keys(local_op, fourth[0], q.dtype),)
    tile, mask = _one_tile(local_op, local_op.attr("window")), fourth[0] if fourth else None
    needs_mask = tile not in (_ALL, _CAUSAL)
    if _changes_scores(local_op) or (needs_mask and not fourth and k.shape[2] > _SHORTEST_SIDE):
        return heads_first(local_op, _Blockwise.apply(local_op, q, k, v, *fourth))  # type: ignore[no-untyped-call]
    if needs_mask or (fourth and tile == _CAUSAL):
        visible = _visible(local_op, _ALL, q.device)
        mask = visible if mask is None else mask.where(visible, -torch.inf)
    if mask is not None:  # the GPU kernels that take a mask take no grouped heads
        mask = mask[(None,) * (4 - mask.ndim)]
        k, v = (_per_query_head(local_op, x) for x in (k, v))
    causal, grouped = mask is None and tile == _CAUSAL, q.shape[1] != k.shape[1]
    with seeded(local_op, q.device):
        y = functional.scaled_dot_product_attention(
            q, k, v, mask, _dropout_rate(local_op), causal, scale=score_scale(local_op), enable_gqa=grouped
        )
    return heads_first(local_op, y)


def _per_query_head(local_op: LocalOp, x: Tensor) -> Tensor:
    return x.repeat_interleave(local_op.size("g"), 1) if local_op.size("g") > 1 else x


class Flash(NamedTuple):
    """A device's fused kernels, as `torch.nn.functional` does not offer them: with the log-sum-exp."""

    takes: Callable[[Tensor], bool]
    forward: Callable[..., Any]
    backward: Callable[..., Any]


def _cuda_backward(dy: Tensor, q: Tensor, k: Tensor, *rest: Any, scale: float) -> Any:
    v, y, log_total, rate, causal = rest
    seed, offset = q.new_zeros(2, dtype=torch.uint64), q.new_zeros((), dtype=torch.uint64)  # read only for dropout
    return _aten._scaled_dot_product_flash_attention_backward(
        dy, q, k, v, y, log_total, None, None, q.shape[2], k.shape[2], rate, causal, seed, offset, scale=scale
    )


FLASH = {
    "cpu": Flash(
        lambda q: True,
        _aten._scaled_dot_product_flash_attention_for_cpu,
        _aten._scaled_dot_product_flash_attention_for_cpu_backward,
    ),
    "cuda": Flash(
        lambda q: q.dtype == torch.bfloat16 and q.shape[3] % 8 == 0 and q.shape[3] <= 256,
        _aten._scaled_dot_product_flash_attention,
        _cuda_backward,
    ),
}


def _tiles(local_op: LocalOp, q: Tensor, k: Tensor, v: Tensor, *fourth: Tensor) -> list[tuple[Tile, bool]]:
    """List the tiles, each with whether a flash kernel takes it."""
    attrs, window = local_op.attrs, local_op.attr("window")
    changed = attrs.get("softcap") or attrs.get("alibi") or (fourth and not attrs.get("sinks"))
    fused = not (changed or _dropout_rate(local_op)) and q.shape[3] == v.shape[3] and FLASH[q.device.type].takes(q)
    if fused and (tile := _one_tile(local_op, window)):
        return [(tile, True)]
    side = min(_LONGEST_SIDE, max(_SHORTEST_SIDE, k.shape[2] // _TILES_A_SIDE))
    return [(tile, fused and tile.sight != "some") for tile in tiles_of(local_op, window, side, fused)]


def _sinks(local_op: LocalOp, inputs: Sequence[Tensor]) -> Tensor | None:
    """A sink is a further score of each row, which goes with the first key so that it counts once."""
    has_sinks = local_op.attrs.get("sinks") and 0 in local_op.index(local_op.node.labels("t"))
    return inputs[3].squeeze(-1) if has_sinks else None


def attend(local_op: LocalOp, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Return the result over the keys given, and each row's log-sum-exp. Heads come first."""
    q, _, v = inputs[:3]
    log_total = q.new_full(q.shape[:3], _HIDDEN, dtype=torch.promote_types(q.dtype, torch.float32))
    y = log_total.new_zeros((*q.shape[:3], v.shape[3]))
    if (sinks := _sinks(local_op, inputs)) is not None:
        log_total[:] = sinks
    for tile, is_fused in _tiles(local_op, *inputs):
        rows, operands = tile.queries, _within(local_op, tile, inputs)
        if is_fused:
            contiguous, causal = (x.contiguous() for x in operands), tile.sight == "causal"
            part = FLASH[q.device.type].forward(*contiguous, 0.0, causal, scale=score_scale(local_op))[:2]
        else:
            scores = _scores(local_op, tile, *operands)
            own_total = scores.logsumexp(-1)
            part = _weighted(local_op, tile, (scores - own_total[..., None]).exp(), operands[2]), own_total
        y[:, :, rows], log_total[:, :, rows] = merged((y[:, :, rows], log_total[:, :, rows]), part)
    return y.to(q.dtype), log_total


def merged(a: tuple[Tensor, Tensor], b: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Merge the results and the log-sum-exps over two sets of keys."""
    log_total = torch.logaddexp(a[1], b[1])
    return a[0] * (a[1] - log_total).exp()[..., None] + b[0] * (b[1] - log_total).exp()[..., None], log_total


def attend_backward(local_op: LocalOp, dy: Tensor, y: Tensor, log_total: Tensor, *inputs: Tensor) -> list[Tensor]:
    """Return the inputs' gradients through the keys given. `y` and `log_total` are over all keys."""
    tiles = _tiles(local_op, *inputs)
    gradients = [torch.zeros_like(x, dtype=log_total.dtype if len(tiles) > 1 else None) for x in inputs]
    if (sinks := _sinks(local_op, inputs)) is not None:
        shares = (sinks - log_total).exp() * (dy * y).sum(-1)
        gradients[3] -= shares[..., None].sum_to_size(gradients[3].shape)
    for tile, is_fused in tiles:
        operands = _within(local_op, tile, inputs)
        own_dy, own_y, own_total = (x[:, :, tile.queries] for x in (dy, y, log_total))
        if is_fused:
            contiguous, causal = (x.contiguous() for x in (own_dy, *operands, own_y, own_total)), tile.sight == "causal"
            found = FLASH[dy.device.type].backward(*contiguous, 0.0, causal, scale=score_scale(local_op))
        else:
            leaves = [x.detach().requires_grad_() for x in operands]
            with torch.enable_grad():
                weights = (_scores(local_op, tile, *leaves) - own_total[..., None]).exp()
                # With the total held fixed, the second term makes up for the softmax's normalisation.
                share = _weighted(local_op, tile, weights, leaves[2]) - own_y * weights.sum(-1, keepdim=True)
            found = torch.autograd.grad(share, leaves, own_dy.to(share.dtype))
        for gradient, values in zip(_within(local_op, tile, gradients), found):
            gradient += values
    return [gradient.to(x.dtype) for gradient, x in zip(gradients, inputs)]


def _within(local_op: LocalOp, tile: Tile, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Return views of a tile's queries, keys and values, and of its part of a mask that was given."""
    views = [x[:, :, part] for x, part in zip(inputs, (tile.queries, tile.keys, tile.keys))]
    if len(inputs) > 3 and not local_op.attrs.get("sinks"):
        mask = torch.atleast_2d(inputs[3])
        parts = (part if size > 1 else slice(None) for part, size in zip((tile.queries, tile.keys), mask.shape[-2:]))
        views.append(mask[..., *parts])
    return views


def _scores(local_op: LocalOp, tile: Tile, q: Tensor, k: Tensor, v: Tensor, *mask: Tensor) -> Tensor:
    products = q @ _per_query_head(local_op, k).mT
    scores = products.to(torch.promote_types(q.dtype, torch.float32)) * score_scale(local_op)
    if cap := local_op.attrs.get("softcap"):
        scores = cap * (scores / cap).tanh()
    if mask:
        scores = (scores + mask[0]).clamp(min=_HIDDEN)
    if local_op.attrs.get("alibi"):
        slopes = scores.new_tensor(alibi_slopes(local_op))[:, None, None]
        scores = scores - slopes * _distances(local_op, tile, q.device)
    return scores if tile.sight == "all" else scores.where(_visible(local_op, tile, q.device), _HIDDEN)


def _weighted(local_op: LocalOp, tile: Tile, weights: Tensor, v: Tensor) -> Tensor:
    kept = weights.to(v.dtype)
    if rate := _dropout_rate(local_op):
        with seeded(local_op, v.device, tile.queries.start * local_op.size("t") + tile.keys.start):
            kept = functional.dropout(kept, rate)
    return kept @ _per_query_head(local_op, v)


class _Blockwise(torch.autograd.Function):
    """This attention saves what a flash kernel saves, and no scores."""

    @staticmethod
    def forward(ctx: Any, local_op: LocalOp, *inputs: Tensor) -> Tensor:
        y, log_total = attend(local_op, *inputs)
        ctx.local_op = local_op
        ctx.save_for_backward(y, log_total, *inputs)
        return y

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        return None, *attend_backward(ctx.local_op, incoming[0], *ctx.saved_tensors)


@cached_on_owner
def _turns(
    local_op: LocalOp, frequencies: Sequence[float], gain: float, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Compute the cosines and the sines in float64, once for all layers."""
    angles = local_op.index(local_op.node.labels("s"))[:, None, None] * np.array(frequencies)
    return torch.tensor(gain * np.stack([np.cos(angles), np.sin(angles)]), dtype=dtype, device=device)


def _rotary(local_op: LocalOp, x: Tensor, grid: Tensor | None = None) -> Tensor:
    rates, gain = rotary_rates(local_op), local_op.attr("gain", 1.0)
    if grid is None:
        cos, sin = _turns(local_op, tuple(rates), gain, x.dtype, x.device)
    else:
        angles = grid[:, None, axis_of_each(len(rates), grid.shape[1]).tolist()] * torch.tensor(rates, device=x.device)
        cos, sin = ((gain * part).to(x.dtype) for part in (angles.cos(), angles.sin()))
    start, count = local_op.attrs.get("start", 0), cos.shape[-1]
    before, turning, after = x.split_with_sizes([start, 2 * count, x.shape[-1] - start - 2 * count], -1)
    shape, axis = ((count, 2), -1) if local_op.attrs.get("interleaved") else ((2, count), -2)
    a, b = turning.unflatten(-1, shape).unbind(axis)
    turned = torch.stack([a * cos - b * sin, b * cos + a * sin], axis).flatten(-2)
    return turned if turned.shape == x.shape else torch.cat([before, turned, after], -1)


KERNELS |= {"attention": _attention, "rotary": _rotary, "top_keys": _top_keys}
