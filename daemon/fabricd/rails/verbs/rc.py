"""The `rc` rail: decides which peers have a queue pair, and when."""

import asyncio
import time
from collections import Counter
from typing import Any, Final

import msgspec

from fabric_core.config import RailConfig
from fabric_core.datagram.packet import printable
from fabric_core.native.memory import Memory
from fabric_core.rc.constants import BUSY
from fabric_core.rc.demand import Demand, prefer_pairs
from fabricd.rails.base import IDLE, Call, ConnectionManager
from fabricd.rails.verbs.connection import Accept, Close, Connection, Open, send_signal
from fabricd.rails.verbs.memlock import depth_scale
from fabricd.rails.verbs.rail import VerbsRail, shared_poster
from fabricd.rails.verbs.rc_pairs import Pairs

SWEEP: Final = 1.0  # seconds between checks of the pairs and registrations, while there are any
LULL: Final = 2 * SWEEP  # a pair that has not been busy for this long may be closed to make room
FIRST_PAUSE: Final = 0.05
LONGEST_PAUSE: Final = 1.0
CROSSED: Final = "replaced by a newer attempt"

End = tuple[str, str]  # a peer, and its rail


class RcRail(VerbsRail):
    """Opens a pair when a peer is busy, closes it when idle, and rebuilds one that has failed."""

    kind = "rc"
    on_demand = True
    pairs: Pairs  # set while the rail is open

    def __init__(self, config: RailConfig, manager: ConnectionManager) -> None:
        super().__init__(config, manager)
        self._node = manager.node
        self._connections: dict[End, Connection] = {}
        self._failures: Counter[End] = Counter()  # failures in a row, for each pair that is to be rebuilt
        self._demands: dict[str, Demand] = {}
        self._retries: dict[End, asyncio.TimerHandle] = {}
        self._sweeper: asyncio.TimerHandle | None = None
        self._read_bytes = 0  # read by links that have ended
        manager.notes.on(f"rc {self.name}", self._note_arrived)

    def start(self) -> dict[str, int]:
        self.pairs = Pairs(self.device, self.manager.pump, shared_poster(), depth_scale(), self.config)
        return {}

    def close(self) -> None:
        for connection in self._connections.values():
            connection.end(f"rail {self.name} is down: {self.failure}")
        for peer in list(self._demands):
            self._unwatch(peer)
        super().close()

    def peer_ready(self, peer: str) -> None:
        if peer not in self._demands:
            configured = self.manager.config.rails
            # With no `ud` rail, open a pair at the first message: nothing else would carry it over RDMA.
            threshold = BUSY if self.config.found or any(rail.kind == "ud" for rail in configured) else 1
            loop = asyncio.get_running_loop()
            self._demands[peer] = Demand(
                self.config.priority, threshold, lambda: loop.call_soon(self._want, peer)
            )
            self._node.peers[peer].trunk.scheduler.meters.append(self._demands[peer])
        for end in [end for end in self._failures if end[0] == peer and end not in self._retries]:
            self._rebuild(end)

    def peer_lost(self, peer: str) -> None:
        self._unwatch(peer)
        for end, connection in self._connections.items():
            if end[0] == peer:
                connection.end("the peer is lost")

    def forget(self, memory: Memory) -> None:
        if self.is_open:
            self.pairs.pins.forget(memory)

    def report(self) -> dict[str, Any]:
        if not self.is_open:
            return super().report()
        links = [connection.link for connection in self._connections.values() if connection.link]
        pins = self.pairs.pins
        return super().report() | {
            "pairs": len(self._connections),
            "max_pairs": self.pairs.most,
            "shared_receives": self.pairs.shared is not None,
            "memlock_needed": self.pairs.locked,
            "read_bytes": self._read_bytes + sum(link.read_bytes for link in links),
            "registrations": pins.count,
            "registered_bytes": pins.size,
            "registrations_made": pins.made,
            "registrations_refused": pins.refused,
        }

    # For its connections.

    def _joined(self, connection: Connection) -> None:
        self._failures.pop((connection.peer, connection.their_rail), None)
        prefer_pairs(self._node.peers[connection.peer].trunk.links)

    def _ended(self, connection: Connection, reason: str) -> None:
        peer, their_rail = end = connection.peer, connection.their_rail
        send_signal(self.manager.notes, peer, their_rail, Close(self.name, connection.attempt, reason))
        if connection.link is not None:
            self._read_bytes += connection.link.read_bytes
            prefer_pairs(self._node.peers[peer].trunk.links)
        if self._connections.get(end) is not connection:
            return
        del self._connections[end]
        if connection.link is None and (call := self._call(end)):
            self.manager.call_failed(self, call, reason)
        if reason == IDLE:
            self._failures.pop(end, None)
        elif end not in self._retries:
            pause = min(FIRST_PAUSE * 2 ** min(self._failures[end], 8), LONGEST_PAUSE)
            self._failures[end] += 1
            self._retries[end] = asyncio.get_running_loop().call_later(pause, self._rebuild, end)

    # Opening.

    def _unwatch(self, peer: str) -> None:
        demand = self._demands.pop(peer, None)
        meters = self._node.peers[peer].trunk.scheduler.meters if peer in self._node.peers else []
        if demand is not None and demand in meters:
            meters.remove(demand)

    def _calls(self, peer: str) -> list[Call]:
        return self.manager.calls(self, peer) if peer in self._demands else []

    def _call(self, end: End) -> Call | None:
        return next((call for call in self._calls(end[0]) if call.target.name == end[1]), None)

    def _want(self, peer: str) -> None:
        for call in self._calls(peer):
            if (peer, call.target.name) not in self._retries:
                self._dial(call)

    def _rebuild(self, end: End) -> None:
        self._retries.pop(end, None)
        if end in self._failures and (call := self._call(end)):
            self._dial(call)

    def _dial(self, call: Call) -> None:
        end = call.greeting.to, call.target.name
        if end in self._connections:
            return
        if self._make_room():
            self._add(end).dial(call)
        else:
            self._failures.pop(end, None)
            self.manager.call_failed(self, call, IDLE)

    def _add(self, end: End) -> Connection:
        connection = self._connections[end] = Connection(self, self.pairs, *end, self._joined, self._ended)
        if self._sweeper is None:
            self._sweep()
        return connection

    def _note_arrived(self, peer: str, body: object) -> None:
        try:
            signal = msgspec.convert(body, Open | Accept | Close)
        except msgspec.ValidationError:
            self.manager.reject(self, f"node {peer}", "a malformed note")
            return
        connection = self._connections.get((peer, signal.rail))
        if isinstance(signal, Open):
            self._answer(peer, signal, connection)
        elif connection is None or connection.attempt != signal.attempt:
            return
        elif isinstance(signal, Close):
            reason = printable(signal.reason.encode())
            connection.end(IDLE if reason == IDLE else f"closed by the peer: {reason}")
        elif isinstance(signal, Accept) and connection.answer is not None and not connection.answer.done():
            connection.answer.set_result(signal)

    def _answer(self, peer: str, request: Open, rival: Connection | None) -> None:
        if rival is not None and not rival.ended:
            if rival.answer is not None and not rival.answer.done() and self._node.name < peer:
                return  # both dialled at once, and the peer will drop its attempt for ours
            rival.end(CROSSED)
        if self.is_open and self._make_room():
            self._add((peer, request.rail)).accept(request)
        else:
            reason = IDLE if self.is_open else f"rail {self.name} is down"
            send_signal(self.manager.notes, peer, request.rail, Close(self.name, request.attempt, reason))

    # Closing.

    def _make_room(self) -> bool:
        live = [connection for connection in self._connections.values() if not connection.ended]
        if len(live) < self.pairs.most:
            return True
        lull = time.monotonic() - LULL
        quiet = [
            connection for connection in live if connection.busy_at < lull and self._is_spare(connection)
        ]
        if quiet:
            min(quiet, key=lambda connection: connection.used_at).end(IDLE)
        return bool(quiet)

    def _is_spare(self, connection: Connection) -> bool:
        """Whether another link would be left to carry the notes that open this one again."""
        links = self._node.peers[connection.peer].trunk.links if connection.link else []
        return any(link is not connection.link and not link.suspect for link in links)

    def _sweep(self) -> None:
        self._sweeper = None
        if not self.is_open:
            return
        now = time.monotonic()
        for connection in self._connections.values():
            load = connection.link.load if connection.link else 0
            if load > connection.load:
                connection.used_at = now
            if load - connection.load >= BUSY:
                connection.busy_at = now
            connection.load = load
            if now - connection.used_at >= self.config.idle_timeout and self._is_spare(connection):
                connection.end(IDLE)
        pins = self.pairs.pins
        pins.sweep()
        if pins.refused:
            self.notice = f"rail {self.name} has had to copy: raise memlock, or its max_registered"
        if self._connections or pins.count:
            self._sweeper = asyncio.get_running_loop().call_later(SWEEP, self._sweep)
