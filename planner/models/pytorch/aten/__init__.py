"""ATen's ops in the planner's terms. Importing a module enters its rows."""

from planner.models.pytorch.aten import arithmetic, indexing, layers, losses, movement
from planner.models.pytorch.aten.table import ATEN, Call

__all__ = ["ATEN", "Call", "arithmetic", "indexing", "layers", "losses", "movement"]
