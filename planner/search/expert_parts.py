"""A mixture of experts has too many families to survey each, so its surveys are put together from parts.

Outside the experts, time does not depend on ep and etp, and comes from a stand-in whose experts are whole. Inside, it
depends only on those and the tokens.
"""

from functools import lru_cache
from math import gcd

from planner.graph.ir import BATCH, SEQ, Array
from planner.search.profiles import ADDING, DEVICE, Survey, Weights
from planner.search.space import Family, Space


def stand_in(space: Space, family: Family) -> Family:
    """The family itself, if its survey cannot be put together."""
    separable = space.expert_degrees and space.job.seq_len and not space.graph.fixed & {BATCH, SEQ}
    standard = family.sharding != "searched" and not space.given.pins
    return family._replace(ep=1, etp=1) if separable and standard else family


def experts_alone(family: Family) -> tuple[Family, int]:
    """A small family whose experts are no slower, and among how many devices this one's tokens are divided."""
    tp, cp, ep, etp, sharding, _, recompute = family
    if sharding == "plain" and tp % etp == 0:
        return Family(gcd(tp, ep * etp), 1, ep, etp, "plain", "all-gather", recompute), cp
    # Tokens that tp already replicates need not be gathered for etp.
    etp //= gcd(etp, tp) if sharding == "plain" else 1
    # Tokens travel least where ep and etp come from different dimensions: the batch and the sequence.
    return Family(etp, 1, ep, etp, "sequence", "all-gather", recompute), tp * cp


def least_share(family: Family) -> float:
    """Of a stand-in's activations. Without sequence parallelism, tp holds copies of what the experts then split."""
    return 1 / gcd(family.tp, family.ep * family.etp) if family.sharding == "plain" else 1.0


def put_together(family: Family, base: Survey, alone_s: Array, tokens_ratio: float) -> Survey:
    """`base` is the stand-in's. `alone_s` is the experts' time, and the family has this ratio of its tokens."""
    parts, routed_s = family.ep * family.etp, alone_s.copy()
    routed_s[:, DEVICE] *= tokens_ratio
    routed_s[:, DEVICE, ADDING] = base.routed_s[:, DEVICE, ADDING] / parts
    times_s = base.times_s - base.routed_s + routed_s
    kept, passing = (least_share(family) * nbytes for nbytes in (base.kept_nbytes, base.passing_nbytes))
    return Survey(times_s, routed_s, kept, passing, base.entering_nbytes, _with_experts_split(base.weights, parts))


@lru_cache(maxsize=4096)
def _with_experts_split(weights: Weights, parts: int) -> Weights:
    return tuple((dense, tuple(nbytes / parts for nbytes in experts)) for dense, experts in weights)
