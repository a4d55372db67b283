"""The limits that trainers share if they have their own code for decoders."""

from planner.graph.ir import Graph
from planner.models.decoder import Decoder
from planner.models.decoder.prediction import prediction_layers
from planner.program.job import Job
from planner.program.limits import Limits, Obstacles, Split
from planner.trainers.decoder_traits import Trait, decoder_of, traits_of
from spmd_rules import Mesh


class DecoderLimits(Limits):
    """Such a trainer builds a decoder from its hyperparameters, and cuts it only between layers."""

    def __init__(self, graph: Graph, job: Job) -> None:
        super().__init__(graph, job)
        self.spec, self.traits = decoder_of(graph), traits_of(graph)
        roles = [layer.block.role for layer in graph.layers]
        self.has_dense_mlps = self.spec and any(kind.mlp == "dense" for kind in self.spec.kinds)
        edges = 2 + prediction_layers(graph)
        self.cut_inside = self.spec and (roles.count("layer"), roles.count("edge")) != (self.spec.layers, edges)

    def building(self, buildable: frozenset[Trait]) -> Obstacles:
        name = self.graph.name
        return {
            f"{name}, since it builds only the decoders of its own code": not self.spec,
            **{f"{name}, since it has {trait.value}": trait not in buildable for trait in self.traits},
            f"the loss {self.graph.loss_name}": self.graph.loss_name != "cross_entropy",
            "cuts inside a layer": self.cut_inside,
        }

    def widths(self, spec: Decoder, split: Split) -> Obstacles:
        experts, dense = spec.experts, self.has_dense_mlps
        groups = spec.mamba.groups if spec.mamba else spec.delta_net.key_heads if spec.delta_net else split.tp
        return {
            f"{groups} groups of linear attention's or Mamba's heads on tp {split.tp}": groups % split.tp,
            f"{spec.heads} heads on tp {split.tp}": spec.heads % split.tp,
            f"an MLP of width {spec.ffn_hidden} on tp {split.tp}": dense and spec.ffn_hidden % split.tp,
            f"experts whose width does not divide by etp {split.etp}": experts and experts.width % split.etp,
            f"shared experts whose width does not divide by tp {split.tp}": experts and experts.shared_width % split.tp,
        }

    def experts_within_group(self, mesh: Mesh, zero: int) -> Obstacles:
        outside = set(mesh.axes("ep") + mesh.axes("etp")) - set(mesh.axes("zero") + mesh.axes("tp"))
        return {"experts that are spread beyond their zero_group": zero and outside}
