"""The built-in rules. Importing a module enters its ops in the table."""

from spmd_rules.library import contraction, elementwise, indexing, movement, normalization, spatial

__all__ = ["contraction", "elementwise", "indexing", "movement", "normalization", "spatial"]
