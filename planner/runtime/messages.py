"""Laying a piece out as a collective's messages, and back, in a number of kernels that does not grow with the peers."""

from collections.abc import Sequence
from math import prod

import numpy as np
import torch

from planner.runtime.pieces import Piece, Ranges, on_device, padded_to


class Parts:
    """The parts of a dense piece that belong to each peer. They lie side by side along one factor.

    A message is a box of the lengths `room`, which a smaller part fills only in its first corner.
    """

    def __init__(
        self, piece: Piece, others: Sequence[Ranges], slot: int, room: list[int], device: torch.device
    ) -> None:
        self._lengths, self._slot, self._room, self._peers = piece.lengths, slot, room, len(others)
        self.width = prod(room)
        self._places: tuple[torch.Tensor, torch.Tensor] | None = None
        if not others:
            return
        parts = [piece.overlap(ranges)[slot] for ranges in others]
        starts, stops = (np.array([getattr(part, end) for part in parts])[:, None] for end in ("start", "stop"))
        padded = starts + np.arange(room[slot])
        is_real = (padded < stops).ravel()
        if not (is_real.all() and np.array_equal(padded.ravel(), np.arange(piece.lengths[slot]))):
            # For each place among the messages, its place in the piece, with a spare one for padding, and the reverse.
            sources = np.where(is_real, padded.ravel(), piece.lengths[slot])
            self._places = on_device(sources, device), on_device(np.argsort(sources)[: piece.lengths[slot]], device)

    def pack(self, x: torch.Tensor, slots: torch.Tensor) -> None:
        """Write the messages into `slots`, which has a row for each."""
        x, lengths = x.reshape(self._lengths), list(self._room)
        if self._peers:
            lengths[self._slot] = self._lengths[self._slot] + (1 if self._places else 0)
        x = padded_to(x, lengths)
        if self._places:
            x = x.index_select(self._slot, self._places[0])
        if self._peers:
            x = x.unflatten(self._slot, (self._peers, self._room[self._slot])).movedim(self._slot, 0)
        slots.view(len(slots), *self._room).copy_(x)

    def unpack(self, slots: torch.Tensor) -> torch.Tensor:
        """Return the piece, in memory of its own, so that the collective's buffer can be freed."""
        x = slots.view(len(slots), *self._room)
        x = x.movedim(0, self._slot) if self._peers else x[0]
        x = x.clone(memory_format=torch.contiguous_format)
        if self._peers:
            x = x.flatten(self._slot, self._slot + 1)
        if self._places:
            x = x.index_select(self._slot, self._places[1])
        return x if list(x.shape) == self._lengths else x[tuple(map(slice, self._lengths))].contiguous()


class Rows:
    """The rows of a routed piece that belong to each peer, which are as many as the routing gives."""

    def __init__(self, piece: Piece, others: Sequence[Ranges]) -> None:
        assert piece.routing is not None
        self._lengths, leading = piece.lengths, piece.routing.mask.ndim
        windows = [piece.overlap(ranges) for ranges in others or [piece.ranges]]
        self._features = [tuple(slice(part.start, part.stop) for part in window[leading:]) for window in windows]
        self._widths = [[len(part) for part in window[leading:]] for window in windows]
        self._rows, self._counts = piece.routing.rows_within(tuple(tuple(window[:leading]) for window in windows))
        self.sizes = [count * prod(widths) for count, widths in zip(self._counts, self._widths)]

    def pack(self, x: torch.Tensor, slots: Sequence[torch.Tensor]) -> None:
        """A slot may be longer than its message."""
        factored = x.reshape(self._lengths)
        for slot, rows, features in zip(slots, self._rows.split_with_sizes(self._counts), self._features):
            message = factored[:, *features][rows]
            slot[: message.numel()].view(message.shape).copy_(message)
            slot[message.numel() :].zero_()

    def unpack(self, slots: Sequence[torch.Tensor]) -> torch.Tensor:
        result = slots[0].new_empty(self._lengths)
        parts = zip(slots, self._rows.split_with_sizes(self._counts), self._features, self._widths, self.sizes)
        for slot, rows, features, widths, size in parts:
            result[:, *features][rows] = slot[:size].view(len(rows), *widths)
        return result

    @property
    def are_whole(self) -> bool:
        """Whether rows are sent whole. Sorted by peer, they are then the messages of an all-to-all as they stand."""
        return all(widths == self._lengths[1:] for widths in self._widths)

    def in_order(self, x: torch.Tensor) -> torch.Tensor:
        return x.reshape(self._lengths).index_select(0, self._rows).view(-1)

    def from_order(self, messages: torch.Tensor) -> torch.Tensor:
        return messages.new_empty(self._lengths).index_copy_(0, self._rows, messages.view(self._lengths))
