"""What the rails on the datagram layer share."""

import asyncio

from fabric_core.datagram.hub import Hub
from fabric_core.datagram.wire import Destination
from fabric_core.rc.demand import prefer_pairs
from fabric_core.trunk.link import Link
from fabric_core.wire.handshake import Agreement, Greeting
from fabricd.rails.base import Call, Rail, is_introduction


class HubHost:
    """Passes a hub's handshakes to its rail's connection manager."""

    def __init__(self, rail: Rail) -> None:
        self._rail = rail
        self._manager = rail.manager

    def greet(self, theirs: Greeting) -> Greeting:
        return self._manager.greet(self._rail, theirs)

    def generation(self) -> int:
        return self._manager.node.generation

    def admit(self, agreement: Agreement, link: Link, generation: int) -> str:
        objection = self._manager.admit(self._rail, agreement, link, generation)
        if not objection and link.kind == "ud":
            prefer_pairs(self._manager.node.peers[agreement.theirs.standing.node].trunk.links)
        return "" if is_introduction(agreement.ours) else objection

    def refused(self, destination: Destination, reason: str) -> None:
        self._manager.reject(self._rail, destination.label, reason)


async def dial(hub: Hub, destination: Destination, call: Call) -> None:
    """Run a handshake with `destination`. Raises `OSError` with the reason if that fails."""
    outcome: asyncio.Future[str] = asyncio.get_running_loop().create_future()

    def done(reason: str) -> None:
        if not outcome.cancelled():
            outcome.set_result(reason)

    attempt = hub.dial(destination, call.greeting, done, call.needed)
    try:
        if reason := await outcome:
            raise OSError(reason)
    finally:
        attempt.cancel()
