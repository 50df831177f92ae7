"""Whether the kernel lets a NIC carry its own packets, and what to change where it does not."""

import functools
from pathlib import Path
from typing import Final, NamedTuple

from fabricd.rails import netlink, nics
from fabricd.rails.base import Finding
from fabricd.rails.nics import Nic

# These have no cable, so their packets are meant to travel by another interface.
UNCABLED_KINDS: Final = frozenset(
    ("loopback", "dummy", "tun", "wireguard", "ipip", "sit", "gre", "vti", "xfrm", "vxlan", "geneve")
)
ARP_FIX: Final = "Set net.ipv4.conf.all.arp_ignore=1 and arp_announce=2"


class Way(NamedTuple):
    """How packets from a NIC's address get to one target."""

    own: bool  # the NIC has a route there, as specific as any other
    exit: int | None  # the interface that routing alone picks instead; 0 for any of several

    @property
    def needs_pin(self) -> bool:
        """Whether a socket must be bound to the NIC to take the NIC's own route."""
        return self.own and self.exit is not None


@functools.lru_cache(1 << 14)
def _way(number: int, source: str, target: str) -> Way:
    best = netlink.route(target, source)
    if best is None or best.local:
        return Way(False, None)
    if best.interface == number:
        return Way(True, None)
    # Give IPv6 no source: with one, it treats the interface as a mere preference.
    own = netlink.route(target, "" if ":" in target else source, number)
    return Way(own is not None and own.prefix >= best.prefix, best.interface)


def way_of(nic: Nic, target: str) -> Way:
    return _way(nic.number, nic.address, target)


def forget() -> None:
    """Clear the caches, because the kernel has announced a change to interfaces, addresses or routes."""
    nics.list_nics.cache_clear()
    _way.cache_clear()


def arp_may_mislead(nic: Nic) -> bool:
    """Whether another NIC answers ARP for this NIC's address, which is Linux's default."""
    return nic.ip.version == 4 and nics.shares_subnet(nic) and not _setting(nic, "arp_ignore")


def detour(nic: Nic, target: str) -> Finding | None:
    """Why a link whose socket is not bound to `nic` uses another NIC."""
    way = way_of(nic, target)
    if (other := _rival(nic, way)) is None:
        return None
    if not way.own:
        cause = f"links on {nic.name} leave by {other} and would fail with it, for want of a route"
        return Finding(cause, _route_fix(nic), True)
    cause = f"links on {nic.name} use {other} and would fail with it"
    if arp_may_mislead(nic):
        return Finding(f"{cause}, since ARP mixes up the NICs of {nic.ip.network}", ARP_FIX, True)
    fix = f"Have the routers send {nic.address} to {nic.name}"
    return Finding(f"{cause}, since their packets arrive by another NIC", fix, True)


def diagnose(nic: Nic, target: str) -> Finding | None:
    """What on this machine may explain why `nic` gets no answer from `target`."""
    way = way_of(nic, target)
    if (other := _rival(nic, way)) is None:
        return None
    if not way.own:  # only a notice: it may be a private network that is not meant to lead there
        return Finding(f"{nic.name} carries no link, for want of a route", _route_fix(nic), False)
    if nic.ip.version == 4 and way.exit and _setting(nic, "rp_filter") == 1:
        cause = f"rp_filter drops what arrives on {nic.name}, since the best route back is by {other}"
        return Finding(cause, f"Set net.ipv4.conf.{nic.name.replace('.', '/')}.rp_filter=2", True)
    return None


def _rival(nic: Nic, way: Way) -> str | None:
    """The name of the NIC that routing prefers to `nic`."""
    if way.exit is None or not _has_cable(nic):
        return None
    other = next((each for each in nics.list_nics() if each.number == way.exit), None)
    return "another NIC" if other is None else other.name if _has_cable(other) else None


def _has_cable(nic: Nic) -> bool:
    return not nic.inner and nic.kind not in UNCABLED_KINDS


def _route_fix(nic: Nic) -> str:
    command = f"ip route add NETWORK via GATEWAY dev {nic.name} metric 2000"
    return f"Give it one as specific as the other NIC's (`{command}`), or leave it out with [[rail]]"


def _setting(nic: Nic, key: str) -> int:
    """A NIC's sysctl. The kernel uses the greater of the NIC's own value and that of "all"."""
    try:
        return max(int(Path("/proc/sys/net/ipv4/conf", name, key).read_text()) for name in ("all", nic.name))
    except OSError:
        return 0
