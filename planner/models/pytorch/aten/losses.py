"""Losses that a module computes itself."""

from planner.models.capture import Value
from planner.models.capture.no_rule import require
from planner.models.pytorch.aten.table import Call, row

_NONE, _MEAN = 0, 1  # ATen's numbers for its reductions


@row("cross_entropy_loss")
def _cross_entropy(
    t: Call,
    logits: Value,
    labels: Value,
    weight: Value | None = None,
    reduction: int = _MEAN,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Value:
    """Write it as the planner's own loss is written: in fp32, and so that the classes can be sharded."""
    require(weight is None and labels.dtype == "int64" and len(logits.shape) > 1)
    logits = t.op("cast", logits, to="fp32")
    largest = t.op("detached_max", logits, axes=[1])
    total, picked = t.capture.ops("softmax_terms", logits, labels, largest, axis=1, ignore_index=ignore_index)
    if label_smoothing:
        uniform = t.op("sub", t.op("mean", logits, axes=[1]), largest)
        picked = t.op("add", t.op("mul", picked, 1 - label_smoothing), t.op("mul", uniform, label_smoothing))
    counted = t.op("cast", t.op("not_equal", labels, ignore_index), to="fp32")
    losses = t.op("mul", t.op("sub", t.op("log", total), picked), counted)
    if reduction == _MEAN:
        return t.op("div", t.op("mean", losses), t.op("mean", counted))
    return losses if reduction == _NONE else t.op("sum", losses)
