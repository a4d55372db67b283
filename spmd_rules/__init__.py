"""SPMD sharding rules: which layouts an op accepts and yields, and how to get from one layout to another."""

from spmd_rules import library as _library  # noqa: F401  (fills the table of rules)
from spmd_rules.errors import ShardingError
from spmd_rules.infer import infer_forward, infer_grad, infer_reverse
from spmd_rules.mesh import Mesh
from spmd_rules.notation import declare, register_rule
from spmd_rules.resharding import reshard
from spmd_rules.spec import TensorSpec

__all__ = [
    "Mesh",
    "ShardingError",
    "TensorSpec",
    "declare",
    "infer_forward",
    "infer_grad",
    "infer_reverse",
    "register_rule",
    "reshard",
]
