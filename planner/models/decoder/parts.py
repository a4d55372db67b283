"""The small parts of a decoder, as its spec has them."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import islice

from planner.graph.ir import Graph
from planner.models.build.builder import GraphBuilder
from planner.models.build.names import block_names
from planner.models.build.tracer import Init, Ref, Shape
from planner.models.decoder.spec import Decoder

_DEFAULT_SEQ_LEN = 4096
_QUICK_GELU_SLOPE = 1.702


class DecoderBuilder(GraphBuilder):
    def __init__(self, name: str, spec: Decoder) -> None:
        super().__init__(name, {"seq": min(spec.max_positions, _DEFAULT_SEQ_LEN)})
        self.spec = spec
        self._frozen = False
        self.routing: tuple[Ref, ...] = ()  # the choices and the scores of the router that was written last

    @contextmanager
    def part(self, spec: Decoder | None = None, frozen: bool = False) -> Iterator[None]:
        """Write a part of the model that has a spec of its own, or whose weights are not trained."""
        before = self.spec, self._frozen
        self.spec, self._frozen = spec or self.spec, frozen or self._frozen
        try:
            yield
        finally:
            self.spec, self._frozen = before

    def scope(self, prefix: str) -> AbstractContextManager[None]:
        return self._prefixed(prefix)

    def add_to_loss(self, *terms: Ref) -> None:
        """Add the mean of each term to the model's loss."""
        self._loss_terms += terms

    def split_apart(self, x: Ref, widths: Sequence[int], axis: int = 0) -> tuple[Ref, ...]:
        """Split a tensor into parts that can each be sharded in their own way."""
        return self.ops("split", x, sections=widths, axis=axis, apart=True)

    def parameter(
        self, name: str, shape: Shape, init: Init = "normal", trainable: bool = True, buffer: bool = False
    ) -> Ref:
        return super().parameter(name, shape, init, trainable and not self._frozen, buffer)

    def unread_parameters(self, graph: Graph) -> dict[str, tuple[int, ...]]:
        """Return the shapes of those that were written, but that the finished graph has left out."""
        weights = (tensor for tensor in self._draft.tensors.values() if tensor.kind == "parameter")
        return {tensor.name: self._ref(tensor).shape for tensor in weights if tensor.name not in graph.tensors}

    def names_for_layers(self, count: int) -> list[tuple[str, str]]:
        """Name so many blocks of the spec's layers, each with what its labels have before their numbers."""
        taken = {block.name for block in self._draft.blocks}
        return list(islice(block_names(f"{self.spec.names.layers}.", taken), count))

    def further_losses(self, x: Ref, table: Ref, head: Ref) -> list[Ref]:
        """Write what else is trained on the last layer's result, and return the terms that it adds to the loss."""
        return []

    def activated(self, x: Ref, activation: str) -> Ref:
        if activation == "relu_squared":
            return self.square(self.relu(x))
        return x * self.sigmoid(x * _QUICK_GELU_SLOPE) if activation == "quick_gelu" else self.op(activation, x)

    def project(self, x: Ref, features: int, name: str, bias: bool = False) -> Ref:
        return self.linear(x, features, name, bias, self.spec.transposed_weights)

    def project_each(self, x: Ref, widths: Sequence[int], names: Sequence[str], bias: bool) -> tuple[Ref, ...]:
        """Project to each width, with a weight for each or with one fused weight."""
        if len(names) == len(widths):
            return tuple(self.project(x, width, name, bias) for width, name in zip(widths, names))
        return self.split(self.project(x, sum(widths), names[0], bias), widths, axis=-1)

    def normed(self, x: Ref, name: str, eps: float | None = None) -> Ref:
        """Apply the norm of this name. An empty name says that the family has no norm in this place."""
        spec = self.spec
        if name and spec.norm_offset:
            scale = self.parameter(f"{name}.weight", x.shape[-1:], "zeros")
            bias = [self.parameter(f"{name}.bias", x.shape[-1:], "zeros")] if spec.norm == "layer" else []
            return self.op(f"{spec.norm}_norm", x, scale, *bias, eps=spec.norm_eps, offset=spec.norm_offset, name=name)
        return self.norm(x, spec.norm, name, eps=eps or spec.norm_eps) if name else x

    def dropped(self, x: Ref, rate: float) -> Ref:
        return self.dropout(x, rate=rate) if rate else x

    def per_token(self, x: Ref, *shape: int, name: str | None = None) -> Ref:
        """Reshape each token's features."""
        return self.reshape(x, shape=(*x.shape[:2], *shape), name=name)
