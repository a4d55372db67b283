"""The table of ops. Importing a module enters its ops."""

from planner.ops import (
    attention,
    contraction,
    elementwise,
    indexer,
    indexing,
    mixers,
    movement,
    normalization,
    opaque,
    random_numbers,
    reduction,
    rotary,
    routing,
    spatial,
)
from planner.ops.op import OPS

__all__ = [
    "OPS",
    "attention",
    "contraction",
    "elementwise",
    "indexer",
    "indexing",
    "mixers",
    "movement",
    "normalization",
    "opaque",
    "random_numbers",
    "reduction",
    "rotary",
    "routing",
    "spatial",
]
