"""What each trainer can express. The search and `estimate` keep within it, and `export` relies on it."""

from dataclasses import dataclass, replace


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    per_op_layouts: bool = False
    schedules: tuple[str, ...] = ("gpipe", "1f1b", "interleaved", "zero-bubble")
    zero_stages: tuple[int, ...] = (0, 1, 2, 3)
    pipelined_zero_stages: tuple[int, ...] = (0, 1, 2, 3)
    recompute_modes: tuple[str, ...] = ("none", "selective", "full")
    context_styles: tuple[str, ...] = ("ring", "all-to-all", "all-gather")
    sequence_parallel: tuple[bool, ...] = (False, True)
    expert_parallel: bool = True
    uneven_pieces: bool = True  # heads and widths need not divide by tp
    uneven_stages: bool = True
    partial_recompute: bool = True  # some of a stage's layers, rather than all or none


_MEGATRON = Capabilities(schedules=("1f1b", "interleaved"), zero_stages=(0, 1), uneven_pieces=False)

CAPABILITIES = {
    "torch": Capabilities(per_op_layouts=True),
    "megatron": _MEGATRON,
    "nemo": _MEGATRON,
    "torchtitan": Capabilities(zero_stages=(0, 2, 3), uneven_pieces=False, partial_recompute=False),
    "deepspeed": replace(_MEGATRON, schedules=("1f1b",), zero_stages=(0, 1, 2, 3), pipelined_zero_stages=(0, 1)),
    "nanotron": replace(_MEGATRON, schedules=("gpipe", "1f1b")),
    "aa-scaling": replace(_MEGATRON, schedules=("1f1b",)),
}
"""By engine name. An engine that is not here can run any standard layout."""
