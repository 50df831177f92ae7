"""Decides which of our rails to join to which of a peer's. Both ends compute the same answer alone."""

import ipaddress
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Final

from fabric_core.wire.handshake import Advert
from fabricd.rails.base import INNER
from fabricd.rails.netlink import Ip

MAX_GUESSED: Final = 8  # with no better hint, this many NICs of each node are tried, each with each

Pair = tuple[Advert, Advert]


def ip_of(advert: Advert) -> Ip | None:
    """None for a rail that was never up, or whose address is a GID or a LID."""
    try:
        return ipaddress.ip_interface((advert.address, advert.prefix)) if advert.prefix else None
    except ValueError:
        return None


def by_name(ours: Advert, theirs: Advert) -> bool:
    """Whether these two are joined because both configs say so."""
    return ours.name == theirs.name and not ours.found and not theirs.found


def may_join(ours: Advert, theirs: Advert) -> bool:
    return ours.kind == theirs.kind and (ours.name == theirs.name or ours.found or theirs.found)


def link_name(ours: str, theirs: str, we_are_lower: bool) -> str:
    """What both ends call the links between two rails."""
    return ours if ours == theirs else f"{ours}~{theirs}" if we_are_lower else f"{theirs}~{ours}"


def pair_rails(
    ours: Sequence[Advert], theirs: Sequence[Advert], we_are_lower: bool, every: bool
) -> list[Pair]:
    """The pairs to dial. Of found rails, these are only the likely pairs, unless `every` is set."""
    if not we_are_lower:
        return [(one, other) for other, one in pair_rails(theirs, ours, True, every)]
    named = [pair for pair in product(ours, theirs) if by_name(*pair)]
    if not any(advert.found for advert in (*ours, *theirs)):
        return named
    # A bridge such as docker0 has the same address on every node, so dialling it would reach this node.
    everywhere = {_locator(advert) for advert in ours} & {_locator(advert) for advert in theirs}
    ips = {id(advert): ip_of(advert) for advert in (*ours, *theirs)}
    possible = [
        (one, other)
        for one, other in product(ours, theirs)
        if (one.found or other.found) and one.kind == other.kind and one.address and other.address
        if _alike(ips[id(one)], ips[id(other)])
        if ips[id(one)] is None or not {_locator(one), _locator(other)} & everywhere
    ]
    return named + (possible if every else _likely(possible, ips) or possible)


def _locator(advert: Advert) -> tuple[str, str, int]:
    return advert.kind, advert.address, advert.port


def _alike(one: Ip | None, other: Ip | None) -> bool:
    if one is None or other is None:
        return one is other
    return one.version == other.version and one.ip.is_loopback == other.ip.is_loopback


def _nic(advert: Advert) -> tuple[str, int | str]:
    return advert.kind, advert.detail.get("nic", advert.name)


def _likely(possible: list[Pair], ips: dict[int, Ip | None]) -> list[Pair]:
    """Pair the NICs that share a subnet, then those with the same name, and then any that are left."""
    chosen: dict[object, Pair] = {}
    namesakes = [(one, other) for one, other in possible if one.name == other.name]
    outer = [(one, other) for one, other in possible if INNER not in one.detail | other.detail]
    for tier in (_neighbours(possible, ips), namesakes, outer):
        busy_here = {_nic(one) for one, _ in chosen.values()}
        busy_there = {_nic(other) for _, other in chosen.values()}
        free = [(one, other) for one, other in tier if _nic(one) not in busy_here]
        free = [(one, other) for one, other in free if _nic(other) not in busy_there]
        for one, other in _few(free) if tier is outer else free:
            chosen.setdefault((_nic(one), _nic(other)), (one, other))
    return list(chosen.values())


def _few(pairs: list[Pair]) -> list[Pair]:
    """Keep the pairs among each node's first `MAX_GUESSED` NICs of a kind, which are its likeliest."""

    def first(side: int) -> set[tuple[str, int | str]]:
        nics = list(dict.fromkeys(_nic(pair[side]) for pair in pairs))
        return {nic for kind, _ in nics for nic in [each for each in nics if each[0] == kind][:MAX_GUESSED]}

    here, there = first(0), first(1)
    return [(one, other) for one, other in pairs if _nic(one) in here and _nic(other) in there]


def _neighbours(possible: list[Pair], ips: dict[int, Ip | None]) -> Iterator[Pair]:
    """In each subnet, pair first with first and second with second, until every rail has a partner."""
    subnets: dict[object, tuple[dict[str, Advert], dict[str, Advert]]] = {}
    for one, other in possible:
        here, there = ips[id(one)], ips[id(other)]
        if here is not None and there is not None and there.ip in here.network:
            left, right = subnets.setdefault((one.kind, here.network), ({}, {}))
            left[one.name], right[other.name] = one, other
    for left, right in subnets.values():
        ones, others = [left[name] for name in sorted(left)], [right[name] for name in sorted(right)]
        for turn in range(max(len(ones), len(others))):
            yield ones[turn % len(ones)], others[turn % len(others)]
