"""From cuts to the stage of each node of an ONNX graph."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from cluster_specs.inputs.errors import InputError, did_you_mean, quoted
from planner.models.onnx.files import onnx, reads, weight_names

Cut = str | Sequence[str]
"""`TENSOR` or `TENSOR@CONSUMER`: a list of them, or a string with commas between them."""


class Dataflow:
    """Nodes are known by their position. A `static` one needs only weights, and is copied to where it is read."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.nodes = list(graph.node)
        self.reads = [reads(node) for node in self.nodes]
        self.producer = {name: at for at, node in enumerate(self.nodes) for name in node.output if name}
        self.outputs = [value.name for value in graph.output]
        weights = weight_names(graph)
        self.inputs = [value.name for value in graph.input if value.name not in weights]
        self.varying = set(self.inputs)
        for node, names in zip(self.nodes, self.reads):
            if self.varying.intersection(names) or node.op_type.startswith("Random"):
                self.varying.update(node.output)
        self.live = sorted(at for at in self.ancestors(self.outputs) if not self.static(at))
        self.readers: dict[str, list[int]] = defaultdict(list)
        for at in self.live:
            for name in self.reads[at]:
                self.readers[name].append(at)

    def static(self, at: int) -> bool:
        return not self.varying.intersection(self.nodes[at].output)

    def ancestors(self, names: Iterable[str]) -> set[int]:
        """Find the nodes that these tensors depend on."""
        found, pending = set(), list(names)
        while pending:
            if (at := self.producer.get(pending.pop())) is not None and at not in found:
                found.add(at)
                pending += self.reads[at]
        return found

    def weights_of(self, at: int) -> set[str]:
        """Find the tensors that do not depend on the inputs and that a node reads, directly or through static nodes."""
        direct = set(self.reads[at]) - self.varying
        return direct.union(*(self.reads[static] for static in self.ancestors(direct)))

    def name(self, at: int) -> str:
        return str(self.nodes[at].name or self.nodes[at].output[0])


def stages_from_cuts(flow: Dataflow, cuts: Sequence[Cut]) -> dict[int, int]:
    """A stage has what its cut's tensors need, and what follows from that without crossing a cut."""
    edges = [_edges(flow, cut) for cut in cuts]
    earliest = dict.fromkeys(flow.live, 0)
    for index, cut in enumerate(edges):
        earliest |= {at: index + 1 for readers in cut.values() for at in readers}
    for at in flow.live:
        earliest[at] = max([earliest[at], *(earliest.get(flow.producer.get(name, -1), 0) for name in flow.reads[at])])

    stage_of: dict[int, int] = {}
    for index, cut in enumerate(edges):
        for tensor in cut:
            if earliest[flow.producer[tensor]] > index:
                raise InputError(
                    f"cut {index + 1}: {quoted(tensor)} depends on a tensor that has already crossed this cut or a "
                    "later one. Give the cuts in order, and within a cut name each tensor's consumers: TENSOR@CONSUMER."
                )
        staying = [at for tensor in cut for at in flow.readers[tensor] if earliest[at] <= index]
        needed = flow.ancestors([*cut, *(name for at in staying for name in flow.nodes[at].output)])
        for at in (at for at in flow.live if at not in stage_of and earliest[at] <= index):
            sources = {stage_of.get(flow.producer[n]) for n in flow.reads[at] if flow.producer.get(n) in earliest}
            if at in needed or (index in sources and None not in sources):
                stage_of[at] = index
    stage_of = dict.fromkeys(flow.live, len(cuts)) | stage_of
    if empty := set(range(len(cuts) + 1)) - set(stage_of.values()):
        raise InputError(f"stage {min(empty)} would be empty. Give each cut once, and none at the model's output.")
    return stage_of


def stages_from_contents(flow: Dataflow, contents: Sequence[tuple[set[str], set[str]]]) -> dict[int, int]:
    """Assign the nodes by the weights that each stage reads and the tensors that it sends, where their names match."""
    stage_of: dict[int, int] = {}
    weight_readers = {at: flow.weights_of(at) for at in flow.live}
    for index, (weights, tensors) in enumerate(contents[:-1]):
        later = {name for names, _ in contents[index + 1 :] for name in names}
        own = [
            name for at, read in weight_readers.items() if read & (weights - later) for name in flow.nodes[at].output
        ]
        needed = flow.ancestors([*own, *tensors])
        stage_of |= {at: index for at in flow.live if at in needed and at not in stage_of}
        if not tensors <= flow.producer.keys():
            free = [at for at in flow.live if at not in stage_of and not weight_readers[at] & (later - weights)]
            stage_of |= dict.fromkeys(_up_to_narrowest(flow, set(stage_of), free), index)
        # Where only a tensor's shape is still needed, that is what is sent.
        for name in [name for at in stage_of for name in flow.nodes[at].output]:
            waiting = [at for at in flow.readers[name] if at not in stage_of]
            if all(flow.nodes[at].op_type == "Shape" for at in waiting):
                stage_of |= dict.fromkeys(waiting, index)
    stage_of = dict.fromkeys(flow.live, len(contents) - 1) | stage_of
    if empty := set(range(len(contents))) - set(stage_of.values()):
        raise InputError(f"stage {min(empty)} of the plan has no node of the ONNX model. Use fewer stages.")
    return stage_of


def _up_to_narrowest(flow: Dataflow, done: set[int], free: list[int]) -> list[int]:
    """List the `free` nodes that can run next, up to where the fewest tensors cross."""

    def crossing() -> int:
        held = flow.varying & {name for at in done for name in (*flow.reads[at], *flow.nodes[at].output)}
        return sum(not done.issuperset(flow.readers[name]) for name in held)

    computed = flow.varying - set(flow.inputs)
    taken, widths = [], [crossing()]
    for at in free:
        if all(flow.producer[name] in done for name in flow.reads[at] if name in computed):
            done.add(at)
            taken.append(at)
            widths.append(crossing())
    return taken[: widths.index(min(widths))]


def _edges(flow: Dataflow, cut: Cut) -> dict[str, set[int]]:
    """Map each tensor of a cut to the nodes that read it on the far side."""
    items = ([cut] if cut in flow.producer else cut.split(",")) if isinstance(cut, str) else cut
    edges: dict[str, set[int]] = defaultdict(set)
    for item in filter(None, (item if item in flow.producer else item.strip() for item in items)):
        tensor, _, consumer = (item, "", "") if item in flow.producer or "@" not in item else item.rpartition("@")
        computed = [name for at in flow.live for name in flow.nodes[at].output]
        if tensor not in computed:
            raise InputError(
                f"cut: {quoted(tensor)} is not a tensor that the model computes from its inputs."
                + did_you_mean(tensor, computed)
            )
        readers = flow.readers[tensor]
        named = [at for at in readers if not consumer or consumer in (flow.nodes[at].name, *flow.nodes[at].output)]
        if consumer and not named:
            hint = did_you_mean("", map(flow.name, readers))
            raise InputError(f"cut: {quoted(consumer)} does not read {quoted(tensor)}.{hint}")
        edges[tensor].update(named)
    if not edges:
        raise InputError("a cut is empty. Give TENSOR or TENSOR@CONSUMER.")
    return edges
