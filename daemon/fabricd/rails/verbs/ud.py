"""The `ud` rail: one queue pair for all peers, with handshakes and reliability from the datagram layer."""

import time
from typing import Annotated, Any, Final

import msgspec

from fabric_core.datagram.handshake import TIMEOUT
from fabric_core.limits import MAX_PENDING_HANDSHAKES, SECOND
from fabricd.rails import datagrams
from fabricd.rails.base import Call
from fabricd.rails.verbs import library
from fabricd.rails.verbs.memlock import depth_scale
from fabricd.rails.verbs.ports import Address, Hop
from fabricd.rails.verbs.rail import VerbsRail, read_detail, shared_poster
from fabricd.rails.verbs.ud_wire import Neighbour, UdDestination, UdWire

# Seconds to keep a caller's address handle, whose Ethernet address may change.
FRESH: Final = TIMEOUT / SECOND


class _UdAddress(Address, frozen=True, kw_only=True):
    qpn: Annotated[int, msgspec.Meta(ge=0, lt=1 << 24)]


class UdRail(VerbsRail):
    """Its advert holds its queue pair's number, so peers learn of a new queue pair over an IP link."""

    kind = "ud"

    def start(self) -> dict[str, int]:
        self._callers: dict[Hop, tuple[Neighbour, float]] = {}  # the oldest first
        self._wire = UdWire(
            self.device, self.manager.pump, shared_poster(), depth_scale(), self._neighbour_at
        )
        self._hub = self._wire.serve(self.keyring, datagrams.HubHost(self), self.config.priority)
        self.device.cleanup.callback(self._hub.close, f"rail {self.name} is down")
        return {"qpn": self._wire.number}

    async def dial(self, call: Call) -> None:
        theirs = read_detail(call.target.detail, _UdAddress)
        hop = self.device.source.hop_to(theirs)
        neighbour = Neighbour()
        await self._resolve(hop, neighbour)
        if not call.needed():
            return
        destination = UdDestination(hop, neighbour, theirs.qpn, min(theirs.mtu, self.device.source.mtu))
        await datagrams.dial(self._hub, destination, call)

    def report(self) -> dict[str, Any]:
        if not self.is_open:
            return super().report()
        return super().report() | {
            "inline": self._wire.inline_limit,
            "memlock_needed": self._wire.locked,
            "handshakes": len(self._hub.answers.pending),
            "stray_datagrams": self._hub.strays,
        }

    # Address handles.

    def _neighbour_at(self, hop: Hop) -> Neighbour | None:
        """The port that a datagram came from.

        Answers are dropped until its address is resolved. That is safe, because a dialler repeats itself.
        """
        now = time.monotonic()
        while self._callers and self._callers[oldest := next(iter(self._callers))][1] < now - FRESH:
            del self._callers[oldest]
        if hop not in self._callers:
            if len(self._callers) >= MAX_PENDING_HANDSHAKES:
                return None
            neighbour = Neighbour()
            self._callers[hop] = neighbour, now
            self.spawn(self._resolve_caller(hop, neighbour))
        return self._callers[hop][0]

    async def _resolve_caller(self, hop: Hop, neighbour: Neighbour) -> None:
        try:
            await self._resolve(hop, neighbour)
        except OSError as error:
            self._callers.pop(hop, None)
            self.manager.reject(self, str(hop), str(error))

    async def _resolve(self, hop: Hop, neighbour: Neighbour) -> None:
        device = self.device
        await device.neighbours.find(hop)
        try:
            neighbour.handle = device.verbs.AH(device.domain, attr=device.vector(hop))
        except Exception as error:
            raise OSError(f"cannot make an address handle for {hop}: {library.explain(error)}") from error
