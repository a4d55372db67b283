"""Programs that change tensors in place."""

import copy
import warnings

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node


@torch.library.custom_op("plan_model::detach", mutates_args=())
def _kept_detach(x: torch.Tensor) -> torch.Tensor:
    """This op stands for `detach` and `no_grad`, both of which functionalising would drop."""
    return x.clone()


_kept_detach.register_fake(torch.empty_like)


def without_hidden_writes(program: ExportedProgram) -> ExportedProgram:
    """Functionalise a program if it writes through views. That is slow, and seldom needed."""
    parts = [part for part in program.graph_module.modules() if isinstance(part, GraphModule)]
    if not any(map(writes_through_views, parts)):
        return program
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        state = (*program.state_dict.values(), *program.constants.values())
        program = copy.deepcopy(program, {id(tensor): tensor for tensor in state})
        for part in program.graph_module.modules():
            if isinstance(part, GraphModule):
                _mark_detached(part)
        functional: ExportedProgram = program.run_decompositions({})
    return functional


def writes_through_views(module: GraphModule) -> bool:
    """Tell whether something is changed in place and then read under another name."""
    place = {node: at for at, node in enumerate(module.graph.nodes)}
    sharing: dict[Node, list[Node]] = {}
    for node in place:
        schema, first = getattr(node.target, "_schema", None), node.args[0] if node.args else None
        alias = schema.arguments[0].alias_info if schema and schema.arguments else None
        shares = alias is not None or getattr(node.target, "__name__", "") == "getitem"
        sharing[node] = sharing[first] if shares and isinstance(first, Node) else []
        if alias and alias.is_write and any(place[user] > place[node] for old in sharing[node] for user in old.users):
            return True
        sharing[node].append(node)
    return False


def _mark_detached(module: GraphModule) -> None:
    marker = torch.ops.plan_model.detach.default
    for node in list(module.graph.nodes):
        if node.target is torch.ops.aten.detach.default:
            node.target = marker
        elif getattr(node.target, "__name__", "") == "wrap_with_set_grad_enabled" and not node.args[0]:
            for result in list(node.users):
                with module.graph.inserting_after(result):
                    detached = module.graph.call_function(marker, (result,))
                detached.meta = dict(result.meta)
                result.replace_all_uses_with(
                    detached, lambda user, own=detached: user is not own and user.op != "output"
                )
    module.recompile()
