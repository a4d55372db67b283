"""What the importers share: a flat list of ops with concrete shapes, and the way from there to a graph."""

from planner.models.capture.assembly import to_graph
from planner.models.capture.flat import Capture, Value

__all__ = ["Capture", "Value", "to_graph"]
