"""The pattern of a short causal convolution, as it is written with `Conv1d`."""

import numpy as np

from planner.models.capture.flat import Capture, Value
from planner.models.capture.matching import either_way, swapped


def padded_and_trimmed(c: Capture, y: Value) -> Value | None:
    """Recognise `conv1d(x, padding=k - 1, groups=channels)[..., :tokens]`."""
    if len(y.shape) != 3 or [y.attrs[key] for key in ("starts", "steps")] != [[0], [1]]:
        return None
    conv, bias = next(((a, b) for a, b in either_way(y.inputs[0], "add") if a.op == "conv"), (y.inputs[0], None))
    if conv.op != "conv" or (bias and bias.shape != (y.shape[1], 1)):
        return None
    (x, weight), attrs = conv.inputs, conv.attrs
    dilation, padding = (int(np.ravel(attrs.get(key, usual))[0]) for key, usual in (("dilation", 1), ("padding", 0)))
    depthwise = x.shape == y.shape and attrs.get("groups") == x.shape[1] and attrs.get("stride") == [1]
    if not depthwise or padding != dilation * (weight.shape[-1] - 1):
        return None
    biases = [c.op("reshape", bias, shape=[-1])] if bias else []
    return swapped(c, c.op("causal_conv", swapped(c, x, 1, 2), weight, *biases, dilation=dilation), 1, 2)
