"""Context parallelism for decoders of transformers: each rank has some of the tokens, and only attention joins them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Shard
from torch.nn.attention.bias import causal_lower_right

from cluster_specs.inputs.errors import InputError
from planner.native.batches import MicroBatch, next_tokens
from planner.native.patching import replaced
from planner.native.ring import flash_takes, ring_attention
from planner.runtime.kernels.plain import IGNORED

_IMPLEMENTATION = "plan_model_context"
_HEADS, _TOKENS = 1, 2
_KEYS = {"input_ids", "attention_mask", "position_ids", "token_type_ids", "labels", "shift_labels"}


class Tokens:
    """The whole sequences of a micro-batch. `real` is None unless padding must be masked, and `documents` unless
    several are packed into one.
    """

    def __init__(
        self, mesh: DeviceMesh, style: str, length: int, real: torch.Tensor | None, documents: torch.Tensor | None
    ) -> None:
        self.mesh, self.style, self.length, self.real, self.documents = mesh, style, length, real, documents

    def stretches(self, rank: int) -> list[slice]:
        """A rank has an early and a late stretch, which evens out causal attention, unless it gets whole heads."""
        ranks, size = self.mesh.size(), self.length // (2 * self.mesh.size())
        places = (2 * rank, 2 * rank + 1) if self.style == "all-to-all" else (rank, 2 * ranks - 1 - rank)
        return [slice(place * size, (place + 1) * size) for place in places]

    def is_plain(self, window: int | None) -> bool:
        return self.real is None and self.documents is None and (window or self.length) >= self.length

    def mask(self, queries: slice, window: int | None, device: torch.device) -> torch.Tensor:
        """Say which of the keys up to the last of these queries each one sees."""
        keys = torch.arange(queries.stop, device=device)
        own = keys[queries, None]
        seen = ((keys <= own) & (keys > own - (window or self.length)))[None]
        if self.real is not None:
            seen = seen & (self.real[:, None, : queries.stop] | (keys == own))
        if self.documents is not None:
            seen = seen & (self.documents[:, queries, None] == self.documents[:, None, : queries.stop])
        return seen[:, None]


class ContextParallel:
    def __init__(self, root: Any, mesh: DeviceMesh, style: str) -> None:
        from transformers import AttentionInterface

        if not getattr(root, "_supports_attention_backend", False):
            raise InputError(f"{type(root).__name__} does not let its attention be replaced. Plan with --cp 1.")
        AttentionInterface.register(_IMPLEMENTATION, _attention)
        self._config, self._mesh, self._style = root.config, mesh, style

    @contextmanager
    def attention(self) -> Iterator[None]:
        """Outside this, as in `generate`, each rank takes the whole sequence."""
        with replaced(vars(self._config), "_attn_implementation_internal", _IMPLEMENTATION):
            yield

    def own_part(self, whole: MicroBatch) -> MicroBatch:
        given = {key: x for key, x in whole.kwargs.items() if isinstance(x, torch.Tensor)}
        if (
            whole.args
            or not {"input_ids", "labels"} <= given.keys() <= _KEYS
            or any(x.ndim != 2 for x in given.values())
        ):
            raise InputError(
                f"under cp, a batch has input_ids and labels, and no other keys than these: {sorted(_KEYS)}."
            )
        ids, mask, targets = given["input_ids"], given.get("attention_mask"), next_tokens(given)
        positions = given.get("position_ids", torch.arange(ids.shape[1], device=ids.device)).expand_as(ids)
        real = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask.bool()
        # As in transformers, positions that start again begin a new document, if there is no mask.
        documents = (positions.diff(prepend=positions[:, :1] - 1) != 1).cumsum(1)
        is_packed = mask is None and bool(documents.any())
        # Padding at the end is hidden from every real token already.
        hides_padding = bool((real[:, 1:] > real[:, :-1]).any() or (targets[~real] != IGNORED).any())
        padding = -ids.shape[1] % (2 * self._mesh.size())
        real, documents = F.pad(real, (0, padding)), F.pad(documents, (0, padding))
        masks = real if hides_padding else None, documents if is_packed else None
        tokens = Tokens(self._mesh, self._style, ids.shape[1] + padding, *masks)

        def own(x: torch.Tensor, filling: int = 0) -> torch.Tensor:
            x = F.pad(x, (0, tokens.length - x.shape[1]), value=filling)
            return torch.cat([x[:, stretch] for stretch in tokens.stretches(self._mesh.get_local_rank())], 1)

        labels = own(targets, IGNORED)
        count = int((labels != IGNORED).sum())
        labels = labels if count else torch.zeros_like(labels)
        kwargs = whole.kwargs | {key: own(x) for key, x in given.items()}
        kwargs |= {
            "attention_mask": own(real),
            "position_ids": own(positions),
            "labels": labels,
            "shift_labels": labels,
        }
        weight = whole.weight * count / int((targets != IGNORED).sum())
        return whole._replace(kwargs=kwargs | {"context_tokens": tokens}, weight=weight)


def _attention(
    _: Any,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *__: Any,
    context_tokens: Tokens | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **___: Any,
) -> tuple[torch.Tensor, None]:
    if context_tokens is None:
        raise InputError("the module does not pass its keyword arguments on to its attention. Plan with --cp 1.")
    tokens, options = context_tokens, {"dropout_p": dropout, "scale": scaling}
    if tokens.style == "all-to-all":
        mixed = _by_heads(tokens, sliding_window, q, k, v, options)
    elif tokens.style == "ring" and tokens.is_plain(sliding_window) and not dropout and flash_takes(q, k, v):
        mixed = ring_attention(tokens.mesh, q, k, v, scaling)
    else:  # PyTorch's ring takes no mask, and has only the flash kernel
        mixed = _with_all_keys(tokens, sliding_window, q, k, v, options)
    return mixed.transpose(_HEADS, _TOKENS).contiguous(), None


def _by_heads(tokens: Tokens, window: int | None, q: Any, k: Any, v: Any, options: dict[str, Any]) -> torch.Tensor:
    def moved(x: torch.Tensor, source: int, target: int) -> torch.Tensor:
        cut = DTensor.from_local(x.contiguous(), tokens.mesh, [Shard(source)], run_check=False)
        return cut.redistribute(placements=[Shard(target)]).to_local()

    if k.shape[_HEADS] % tokens.mesh.size():
        k, v = _per_query_head(q, k, v)
    mask = None if tokens.is_plain(window) else tokens.mask(slice(0, tokens.length), window, q.device)
    q, k, v = (moved(x, _TOKENS, _HEADS) for x in (q, k, v))
    k, v = _for_a_fused_kernel(q, k, v, has_mask=mask is not None)
    mixed = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=True, **options)
    return moved(mixed, _HEADS, _TOKENS)


def _with_all_keys(tokens: Tokens, window: int | None, q: Any, k: Any, v: Any, options: dict[str, Any]) -> torch.Tensor:
    mesh = tokens.mesh
    starts = [stretch.start for rank in range(mesh.size()) for stretch in tokens.stretches(rank)]
    order = torch.tensor(starts, device=q.device).argsort()

    def gathered(x: torch.Tensor) -> torch.Tensor:
        cut = DTensor.from_local(x.contiguous(), mesh, [Shard(_TOKENS)], run_check=False)
        stretches = cut.full_tensor(grad_placements=[Partial()]).unflatten(_TOKENS, (len(starts), -1))
        return torch.index_select(stretches, _TOKENS, order).flatten(_TOKENS, _TOKENS + 1)

    k, v = _for_a_fused_kernel(q, gathered(k), gathered(v), has_mask=not tokens.is_plain(window))
    parts = []
    for own, stretch in zip(q.chunk(2, _TOKENS), tokens.stretches(mesh.get_local_rank())):
        causal = causal_lower_right(own.shape[_TOKENS], stretch.stop)
        mask = causal if tokens.is_plain(window) else tokens.mask(stretch, window, q.device)
        keys, values = (x[:, :, : stretch.stop] for x in (k, v))
        parts.append(F.scaled_dot_product_attention(own, keys, values, mask, enable_gqa=True, **options))
    return torch.cat(parts, _TOKENS)


def _for_a_fused_kernel(q: Any, k: Any, v: Any, has_mask: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """Only the flash kernel takes grouped heads, and it takes no mask. PyTorch would otherwise store the scores."""
    return _per_query_head(q, k, v) if has_mask or not flash_takes(q, k, v) else (k, v)


def _per_query_head(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    groups = q.shape[_HEADS] // k.shape[_HEADS]
    return (k, v) if groups == 1 else (k.repeat_interleave(groups, _HEADS), v.repeat_interleave(groups, _HEADS))
