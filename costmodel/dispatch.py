"""The time that tokens take to reach their experts, or to come back. docs/cost-model.md explains it."""

from collections.abc import Callable
from functools import lru_cache
from math import comb, prod
from typing import NamedTuple

from costmodel.algorithms import Curve, Route, curves
from costmodel.records import Exchange, Routing


class Dispatcher(NamedTuple):
    """A library that sends a token once to each scale-up domain, and from there once to each device."""

    network_efficiency: float  # the share of a NIC's rate that it reaches
    bytes_per_s: float  # the most that the cores which it is given send within a domain
    sorts: bool  # what arrives is copied once more, to lie expert by expert
    # The room in its own buffers, in tokens, given those of one device, the devices, and the domains that they span.
    buffered_tokens: Callable[[float, int, int], float]


def _deepep_queues(tokens: float, devices: int, domains: int) -> float:
    """Each of its 10 channels has a queue for each device of the node, and one each way for each node."""
    if domains == 1:
        return 10 * min(devices, 8) * 256
    return 10 * (8 * 288 + 2 * domains * 128)


def _hybridep_worst_case(tokens: float, devices: int, domains: int) -> float:
    """All tokens of all devices might choose one expert. Those from other domains pass through a buffer more."""
    return tokens * (devices + domains - 1)


# From their authors' measurements, of DeepEP with 24 cores and of HybridEP with 16.
DISPATCHERS = {
    "deepep": Dispatcher(0.87, 440e9, sorts=True, buffered_tokens=_deepep_queues),
    "hybridep": Dispatcher(0.7, 460e9, sorts=False, buffered_tokens=_hybridep_worst_case),
}


def sorts_arrivals(dispatcher: str) -> bool:
    return DISPATCHERS[dispatcher].sorts if dispatcher in DISPATCHERS else True


@lru_cache(maxsize=4096)
def places_visited(routing: Routing, places: int) -> float:
    """Return how many places a token goes to on average, if they hold equal runs of the experts."""
    experts, per_token, groups, top_groups = routing
    eligible, held = experts // groups * top_groups, experts / places

    def missed(own: float) -> float:
        """The chance that a token visits none of so many eligible experts."""
        return prod(max(0.0, (eligible - own - drawn) / (eligible - drawn)) for drawn in range(per_token))

    own_groups = max(1, round(groups / places))
    chances = {
        chosen: comb(own_groups, chosen) * comb(groups - own_groups, top_groups - chosen) / comb(groups, top_groups)
        for chosen in range(min(own_groups, top_groups) + 1)
    }
    return places * (1 - sum(chance * missed(held * chosen / own_groups) for chosen, chance in chances.items()))


def exchange_curve(route: Route, exchange: Exchange) -> Curve:
    """Give the time against the size of the buffer, which has a copy of a token for each of its experts."""
    routing, size = exchange.routing, route.placement.size
    if exchange.dispatcher == "all-gather":
        (ring,) = curves("all_gather", route).values()
        return ring._replace(s_per_byte=ring.s_per_byte * size / routing.per_token)
    (direct,) = curves("all_to_all", route).values()
    if size == 1 or exchange.dispatcher not in DISPATCHERS:
        return direct
    library, inside = DISPATCHERS[exchange.dispatcher], [tier for tier in route.tiers if tier.depth < 0]
    domains = 1 + sum(tier.hops for tier in route.tiers if tier.depth >= 0)
    to_devices, to_domains = (places_visited(routing, places) / routing.per_token for places in (size, domains))
    # A device also forwards, within its domain, what its counterparts in the other domains send.
    within = [
        to_devices
        * domains
        / size
        * max(tier.exchange_s_per_byte / route.efficiency(tier), tier.peers / library.bytes_per_s)
        for tier in inside
    ]
    between = [
        to_domains / size * tier.exchange_s_per_byte / (route.efficiency(tier) * library.network_efficiency)
        for tier in route.tiers
        if tier.depth >= 0
    ]
    return Curve(route.base_s() + max(map(route.hop_s, route.tiers)), max(within + between), 0.0)
