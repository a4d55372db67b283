"""ONNX ops in the planner's terms. Importing a module enters its rows.

An op that ONNX itself defines by other ops needs no entry.
"""

from planner.models.onnx.translators import arithmetic, indexing, layers, movement
from planner.models.onnx.translators.table import TRANSLATORS

__all__ = ["TRANSLATORS", "arithmetic", "indexing", "layers", "movement"]
