"""What the passes need to know of the plan, for one block."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from planner.graph.ir import Node, Tensor
from planner.program.tasks import Value


class SharedUse(NamedTuple):
    """A parameter that other layers read too. All must store it alike, so it has a ZeRO stage of its own."""

    tensor: Tensor
    zero: int
    owner: bool
    tied: bool


@dataclass(frozen=True, eq=False)
class WeightSizes:
    """The size of each factor of the weights. It is compared by identity, since a model may have thousands."""

    of: Mapping[str, int]


class Settings(NamedTuple):
    passes: frozenset[str]
    float_dtype: str
    weight_sizes: WeightSizes
    zero_stages_of_passes: tuple[tuple[str, tuple[int, ...]], ...] = ()
    selective_policy: str = "attention core"
    fp32_accumulation: bool = True
    fp32_reduction: bool = True
    bucket_nbytes: float = 0
    optimizer_buffers: int = 2
    orthogonalized: frozenset[Tensor] = frozenset()  # by Muon
    gradient_dtype: str | None = None
    moment_dtype: str | None = None
    adapters: frozenset[Tensor] = frozenset()  # the first matrix of each
    quantized: frozenset[Tensor] = frozenset()
    quantization: str = ""
    upcast_frozen: bool = False
    offload: tuple[str, ...] = ()
    overlaps_activation_offload: bool = True
    offloads_by_module: bool = False
    low_precision: str = ""  # the format of the products that are not `kept_in_bf16`
    kept_in_bf16: frozenset[Node] = frozenset()
    low_precision_weights: bool = False
    dispatcher: str = ""  # if the trainer has any
    ep_overlap: bool = False
    cuda_graphs: str = "none"
    recompute_modules: tuple[str, ...] = ()
    flash_attention: bool = True
    loss_kernel: str = "plain"
    clips: bool = True
    splits_backward: bool = False
    zero: int = 0
    recompute: str = "none"
    shared: tuple[SharedUse, ...] = ()

    def applies(self, name: str) -> bool:
        """Tell whether a pass runs on this block. A trainer may have one only at some ZeRO stages."""
        return name in self.passes and all(self.zero in at for each, at in self.zero_stages_of_passes if each == name)

    def stored_dtype(self, weight: Value) -> str:
        """Return the format in which a weight is kept between steps."""
        if weight.tensor in self.quantized:
            return self.quantization
        in_fp32 = self.applies("mixed_precision") if weight.tensor.trainable else self.upcast_frozen
        return "fp32" if in_fp32 else weight.dtype
