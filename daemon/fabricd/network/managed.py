"""A link as the network manages it: dialled again whenever it fails."""

import logging
import time
from collections.abc import Callable
from typing import Final

from fabric_core.control import Body
from fabric_core.trunk.link import Link
from fabric_core.wire.handshake import Advert
from fabricd.network.pairing import by_name
from fabricd.network.remote import RemoteNode
from fabricd.network.retry import Retry
from fabricd.rails.base import IDLE, Call, Finding, LinkPath, Rail, where
from fabricd.rails.lent_socket import LentSocket

STEADY: Final = 1.0  # a link that lasted this long is redialled as if it had never failed
GUESS_PAUSE: Final = 30.0  # seconds between dials of two found rails that have never reached each other
SMALL_PACKET: Final = 512
# A link that delivered no more bytes than this may never have got a large packet through.
TRICKLE: Final = 4096
CHOKED: Final = Finding(
    "links come up, and stall at their first large packet: the path's MTU is too small",
    "Raise the MTU of its switches and tunnels, and see `fabricctl doctor`",
    True,
)

log = logging.getLogger(__name__)


class ManagedLink:
    """Keeps a link between one of our rails and one of a peer's, and knows why there is none."""

    def __init__(
        self, remote: RemoteNode, rail: Rail, theirs: Advert, index: int, on_failure: Callable[[], None]
    ) -> None:
        self.rail = rail
        self.theirs = theirs
        self.index = index
        self.link: Link | None = None
        self.reason = IDLE if rail.on_demand else "dialling"
        self.expected = by_name(rail.advert, theirs)  # if not, the pair is a guess and may fail
        self.path = LinkPath()
        self.lent: set[LentSocket] = set()  # the direct links beside it
        self.retry = Retry(self, self._dial)
        self._remote = remote
        self._on_failure = on_failure
        self._up_since = 0.0
        self._chokes = 0  # links in a row that fell silent at their first large packet
        self._told = False  # a failed dial has been reported since the link was last up
        self._tx_bytes = self._rx_bytes = self._losses = 0

    def __str__(self) -> str:
        number = f" #{self.index}" if self.index else ""
        return f"link to {self._remote.name} on rail {self.rail.name}{number}"

    @property
    def live(self) -> bool:
        return self.link is not None and not self.link.failure

    @property
    def nic(self) -> int | str:
        return self.rail.advert.detail.get("nic", self.rail.name)

    @property
    def drained(self) -> bool:
        return self.rail.name in self._remote.local.drained or self.theirs.name in self._remote.drained

    @property
    def dial_failure(self) -> str:
        return self.reason if self.retry.failures else ""

    def obstacle(self) -> str:
        """Why there is no point in dialling, or ""."""
        peer, ours, theirs = self._remote.name, self.rail.advert, self.theirs
        if self.rail.failure:
            return f"rail {ours.name} is down: {self.rail.failure}"
        if ours.kind != theirs.kind:
            return f"rail {ours.name} is {ours.kind} here and {theirs.kind} on {peer}. Make them alike"
        if not theirs.address:
            return f"rail {theirs.name} is down on {peer}"
        if self.rail.introduces and (":" in ours.address) != (":" in theirs.address):
            return f"rail {ours.name} is IPv4 at one end and IPv6 at the other. Make them alike"
        return ""

    def attach(self, link: Link) -> None:
        if self.link is None:
            log.log(logging.DEBUG if self.reason == IDLE else logging.INFO, "%s is up", self)
        self._count(self.link)
        self.link = link
        link.drained = self.drained
        self.path = self.rail.path_of(link)
        self.expected = True
        self._up_since = time.monotonic()

    def review(self) -> None:
        """Fail the link if its route has changed, so that the next dial takes the best route."""
        if self.link is not None and self.live and self.rail.path_of(self.link).detour != self.path.detour:
            self.link.fail("its route has changed")

    def route_finding(self) -> Finding | None:
        """Why the rail's own NIC does not carry this link."""
        if self.live:
            return self.path.detour
        finding = None if self.obstacle() else self.rail.diagnose(self.theirs.address)
        return finding if finding and (finding.is_problem or self.retry.failures) else None

    def mtu_finding(self) -> Finding | None:
        """A finding if the path loses large packets."""
        if self._chokes >= 2 and self._remote.joined and not self._has_recovered():
            return CHOKED
        if self.live and self.path.mtu:
            cause = f"the path loses large packets, so links on {self.rail.name} keep to MTU {self.path.mtu}"
            return Finding(cause, "Raise the MTU of its switches and tunnels, or lower the NIC's", False)
        return None

    def _has_recovered(self) -> bool:
        link = self.link
        if link is None or link.failure:
            return False
        return link.tx_bytes - link.gauge.in_flight > TRICKLE or time.monotonic() - self._up_since > 5

    def note_failure(self) -> bool:
        """Record the link's failure, if it has failed. Returns whether it had."""
        link = self.link
        if link is None or not link.failure:
            return False
        self._count(link)
        self.link = None
        self.reason = link.failure
        self._told = False
        stuck = link.gauge.in_flight
        choked = link.timed_out and stuck > SMALL_PACKET and link.tx_bytes - stuck <= TRICKLE
        self._chokes = self._chokes + 1 if choked else 0
        if self.reason != IDLE:
            self._losses += 1
            if self._remote.joined:  # otherwise the loss of the peer is logged
                log.warning("%s is down: %s", self, self.reason)
                self._remote.on_link_failure(self._remote.name)
        steady = time.monotonic() - self._up_since >= STEADY
        self.retry.failures = 0 if steady else self.retry.failures + 1
        return True

    def _count(self, link: Link | None) -> None:
        if link is not None:
            self._tx_bytes += link.tx_bytes
            self._rx_bytes += link.rx_bytes

    def returned(self, lent: LentSocket) -> None:
        self.lent.remove(lent)
        sent, received = lent.traffic
        self._tx_bytes += sent
        self._rx_bytes += received

    def call(self) -> Call:
        failures = self.retry.failures
        return self._remote.call(self.rail, self.theirs, self.index, failures, lambda: not self.live)

    async def _dial(self) -> None:
        await self.rail.dial(self.call())

    # The `Goal` of `retry`.

    def needed(self) -> bool:
        return not (self.live or self.rail.on_demand or self.obstacle()) and self._remote.sought

    def urgent(self) -> bool:
        return self.expected and self._remote.at_stake

    def longest_pause(self) -> float:
        return GUESS_PAUSE if self._remote.linked and not self.expected else self._remote.longest_pause()

    def failed(self, reason: str) -> None:
        peer, target = self._remote.name, where(self.theirs)
        self.reason = f'cannot reach node "{peer}" on rail {self.rail.name} ({target}): {reason}'
        if not self._told and not self.index and self.expected and self._remote.joined:
            log.warning("%s", self.reason)
        self._told = True
        self._on_failure()

    def report(self) -> Body:
        link = self.link
        reason = "" if self.live else self.obstacle() or (link.failure if link else self.reason)
        if reason == IDLE and not self._remote.joined:
            reason = "the peer is down"
        traffic = [(self._tx_bytes, self._rx_bytes), *(lent.traffic for lent in self.lent)]
        sent, received = map(sum, zip(*traffic, strict=True))
        return {
            "rail": self.rail.name,
            "kind": self.rail.config.kind,
            "index": self.index,
            "state": "idle" if reason == IDLE else "down" if reason else "up",
            **({"reason": reason} if reason not in ("", IDLE) else {}),
            "peer_rail": self.theirs.name,
            "address": where(self.theirs),
            "priority": self.rail.config.priority,
            "drained": self.drained,
            "encrypted": bool(link and link.encrypted and self.live),
            "suspect": bool(link and link.suspect),
            "tx_bytes": sent + (link.tx_bytes if link else 0),
            "rx_bytes": received + (link.rx_bytes if link else 0),
            "rtt_us": link.gauge.rtt if link else 0,
            "losses": self._losses,
            **({"path_mtu": self.path.mtu} if self.path.mtu and self.live else {}),
        }
