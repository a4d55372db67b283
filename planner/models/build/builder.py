"""Writing a model by hand: layers with weights, and the losses, on top of the plain ops."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from cluster_specs.inputs.errors import InputError, did_you_mean
from planner.graph.ir import Array, Graph
from planner.models.build.tracer import Ref, Tracer
from planner.ops import OPS


class GraphBuilder(Tracer):
    """Every op is a method, such as `b.relu(x)` or `b.softmax(x, axis=-1)`. Weights are named and shaped as in PyTorch.

    `sizes` gives named dimensions the size that they have unless the job says otherwise.
    """

    def __init__(self, name: str = "model", sizes: Mapping[str, int] | None = None) -> None:
        super().__init__(sizes)
        self._name = name
        self._loss_terms: list[Ref] = []  # the mean of each is added to the loss

    def __getattr__(self, op: str) -> Callable[..., Ref]:
        if op not in OPS:
            raise AttributeError(f"GraphBuilder has no method or op {op!r}.{did_you_mean(op, OPS)}")
        return partial(self.op, op)

    def split(self, x: Ref, sections: int | Sequence[int], axis: int = 0, name: Any = None) -> tuple[Ref, ...]:
        return self.ops("split", x, sections=sections, axis=axis, name=name)

    def linear(self, x: Ref, features: int, name: str, bias: bool = True, transposed: bool = False) -> Ref:
        """Add a linear layer. Its weight is [features, inputs], or [inputs, features] if `transposed`, as in GPT-2."""
        shape = (x.shape[-1], features) if transposed else (features, x.shape[-1])
        weight = self.parameter(f"{name}.weight", shape)
        product = self.op("matmul", x, weight, transpose_b=not transposed, name=f"{name}.product" if bias else name)
        return (
            self.op("add", product, self.parameter(f"{name}.bias", (features,), "zeros"), name=name)
            if bias
            else product
        )

    def lookup(self, ids: Ref, rows: int, features: int, name: str, padding_idx: int | None = None) -> Ref:
        """Add an embedding with a table of its own."""
        table = self.parameter(f"{name}.weight", (rows, features))
        return self.op("embedding", ids, table, padding_idx=padding_idx, name=name)

    def convolution(self, x: Ref, channels: int, kernel: int, name: str, bias: bool = True, **attrs: Any) -> Ref:
        """Add a convolution with weights of its own. `attrs` are stride, padding, dilation and groups."""
        space = len(x.shape) - 2
        weight = self.parameter(f"{name}.weight", (channels, x.shape[1] // attrs.get("groups", 1), *[kernel] * space))
        result = self.op("conv", x, weight, name=f"{name}.product" if bias else name, **attrs)
        if not bias:
            return result
        offset = self.parameter(f"{name}.bias", (channels,), "zeros")
        return self.op("add", result, self._per_channel(offset, x), name=name)

    def norm(self, x: Ref, kind: str, name: str, **attrs: Any) -> Ref:
        """Add a `layer`, `rms`, `group` or `batch` norm with weights of its own."""
        if kind not in (kinds := ("layer", "rms", "group", "batch")):
            raise InputError(f"{name}: there is no norm {kind!r}.{did_you_mean(kind, kinds)}")
        shape = x.shape[1:2] if kind in ("group", "batch") else x.shape[attrs.get("axis", -1) :]
        weights = [self.parameter(f"{name}.weight", shape, "ones")]
        if kind != "rms":
            weights.append(self.parameter(f"{name}.bias", shape, "zeros"))
        result: Ref = getattr(self, f"{kind}_norm")(x, *weights, name=name, **attrs)
        return result

    def batch_norm(
        self, x: Ref, *weights: Ref, training: bool = True, eps: float = 1e-5, name: str | None = None
    ) -> Ref:
        """Add a batch norm. `weights` are its scale, bias, running mean and running variance, as far as given.

        It is written as means and elementwise ops, so that cutting the batch synchronises the statistics.
        """
        given = (self._per_channel(weight, x) for weight in weights)
        scale, bias, mean, variance = (next(given, None) for _ in range(4))
        others = [axis for axis in range(len(x.shape)) if axis != 1]
        if training:
            centred = x - self.op("batch_mean", x, axes=others, keepdims=True)
            variance = self.op("batch_mean", self.op("square", centred), axes=others, keepdims=True)
        elif mean and variance:
            centred = x - mean
        else:
            raise InputError("batch_norm: without training it needs scale, bias, running mean and running variance")
        gain = self.op("rsqrt", variance + eps)
        result = self.op("mul", centred, gain * scale if scale else gain, name=None if bias else name)
        return self.op("add", result, bias, name=name) if bias else result

    def cross_entropy(self, logits: Ref, labels: Ref, axis: int = -1, name: str | None = None) -> Ref:
        """Return the loss for each label. It is built from partial results, so that the classes can be sharded."""
        largest = self.op("detached_max", logits, axes=[axis])
        total, picked = self.ops("softmax_terms", logits, labels, largest, axis=axis)
        return self.op("sub", self.op("log", total), picked, name=name)

    def build(
        self,
        outputs: Ref | Sequence[Ref],
        loss: str = "mse",
        weights: Mapping[str, Array] | None = None,
        aliases: Mapping[str, str] | None = None,
    ) -> Graph:
        """Finish the model. The loss is taken on the first output. `aliases` maps further names to tied weights."""
        if loss not in LOSSES:
            raise InputError(f"there is no loss {loss!r}.{did_you_mean(loss, LOSSES)}")
        kinds = [tensor.kind for tensor in self._draft.tensors.values()]
        if "input" not in kinds or "label" in kinds:
            raise InputError(f"{self._name}: a model needs an input, and can be built only once")
        given = [outputs] if isinstance(outputs, Ref) else list(outputs)
        if not given or not all(isinstance(ref, Ref) and ref.tracer is self for ref in given):
            raise InputError(f"{self._name}: the outputs are one or more tensors of this builder")
        refs = [
            ref if self._draft.tensors[ref.name].kind == "activation" else self.op("identity", ref) for ref in given
        ]
        with self.block("loss", "loss"):
            self._scope = "loss."
            value = LOSSES[loss](self, self.op("cast", refs[0], to="fp32"))
            for term in self._loss_terms:
                value += self.op("mean", term)
        names = [ref.name for ref in refs]
        return self._draft.finish(self._name, names, value.name, loss, weights=weights, aliases=dict(aliases or {}))

    def _per_channel(self, vector: Ref, like: Ref) -> Ref:
        space = list(range(1, len(like.shape) - 1))
        return self.op("unsqueeze", vector, axes=space) if space else vector

    def _label(self, shape: Sequence[int], dtype: str) -> Ref:
        return self._source(self._fresh_name("labels", scope=""), shape, dtype, "label")


def _squared_error(b: GraphBuilder, y: Ref) -> Ref:
    return b.square(y - b._label(y.shape, "fp32"))


LOSSES: dict[str, Callable[[GraphBuilder, Ref], Ref]] = {
    "cross_entropy": lambda b, y: b.mean(b.cross_entropy(y, b._label(y.shape[:-1], "int"))),
    "soft_cross_entropy": lambda b, y: b.mean(-b.sum(b.log_softmax(y) * b._label(y.shape, "fp32"), axes=[-1])),
    "mse": lambda b, y: b.mean(_squared_error(b, y)),
    "mse_sum": lambda b, y: b.sum(_squared_error(b, y)),
    "identity": lambda b, y: b.mean(y),
}
