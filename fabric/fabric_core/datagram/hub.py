# compile: cython
"""Passes each datagram that arrives on a wire to its link or its handshake."""

from __future__ import annotations

from typing import Final

from fabric_core.crypto.keyring import Keyring
from fabric_core.datagram import fragments
from fabric_core.datagram.constants import CLOSE, HELLO, PREFIX, PROOF, STREAM
from fabric_core.datagram.handshake import Answers, Call, Calls, Done, HandshakeContext, Host, Needed
from fabric_core.datagram.link import DatagramLink, LinkTable
from fabric_core.datagram.packet import kind_of, reverse, token_of
from fabric_core.datagram.wire import Destination, Wire
from fabric_core.errors import ProtocolError
from fabric_core.limits import MILLISECOND
from fabric_core.native.memory import Memory
from fabric_core.wire.handshake import Greeting

# The least average time between answers to datagrams of unknown links.
RESET_INTERVAL: Final = 1 * MILLISECOND
RESET_BURST: Final = 64


class Hub:
    """All the links and handshakes of one wire. Any datagram is legal in any state."""

    def __init__(self, wire: Wire, keyring: Keyring, host: Host, priority: int) -> None:
        self.strays = 0  # datagrams that belonged to nothing
        self.table = LinkTable(wire)
        self._wire = wire
        context = HandshakeContext(self.table, keyring, host, priority)
        self.calls = Calls(context)
        self.answers = Answers(context)
        self._bounces: dict[int, str] = {}
        self._recent: DatagramLink | None = None
        self._reset_until = 0
        self._closed = False

    def dial(
        self, destination: Destination, greeting: Greeting, done: Done, needed: Needed | None = None
    ) -> Call:
        """Set up a link. `done` is called once, with the reason for failure or with "" on success.

        If `needed` returns False when the welcome arrives, no proof is sent, and `done` gets "".
        """
        call = Call(self.calls, destination, greeting, done, needed)
        self._wire.push()
        return call

    def receive(self, data: Memory, start: int, length: int) -> None:
        """Take a datagram, which is valid only during the call. Its ack leaves when the trunk is flushed."""
        kind = kind_of(data, start, length)
        if not kind or self._closed:
            self.strays += 1
            return
        token = token_of(data, start)
        if kind >= HELLO:
            self._handshake(kind, token, data.read(start + PREFIX, length - PREFIX))
            return
        link: DatagramLink | None = self._recent
        if link is None or reverse(link.token) != token or link.port is None:
            link = self._recent = self.table.links.get(token)
        if link is not None:
            link.receive(kind, data, start, length)
        elif token not in self.calls.proved:
            self._send_reset(kind, token)
        else:
            self.calls.proved[token].confirmed(kind == CLOSE)
            self.receive(data, start, length)

    def bounced(self, data: Memory, start: int, length: int, reason: str) -> None:
        """Fail the link or call of an undeliverable datagram at the next tick.

        `data` may be only its start.
        """
        kind = kind_of(data, start, length)
        if kind in (STREAM, HELLO, PROOF):
            token = token_of(data, start)
            if token in self.calls.named or reverse(token) in self.table.links:
                self._bounces[token] = reason
                self._wire.wake_by(self._wire.time())

    def tick(self) -> None:
        now = self._wire.time()
        while self._bounces:
            token, reason = self._bounces.popitem()
            if token in self.calls.named:
                self.calls.named[token].finish(reason)
            elif reverse(token) in self.table.links:
                self.table.links[reverse(token)].reported_gone(reason)
        self.calls.tick(now)
        self.answers.tick(now)
        self.table.tick(now)
        self._wire.push()

    def close(self, reason: str) -> None:
        """Fail every link and call, and take no more datagrams."""
        self._closed = True
        for call in list(self.calls.named.values()):
            call.finish(reason)
        for link in list(self.table.links.values()):
            link.fail(reason)

    def _handshake(self, kind: int, name: int, body: bytes) -> None:
        side = self.answers if kind in (HELLO, PROOF) else self.calls
        try:
            if not side.receive(kind, name, fragments.parse(body)):
                self.strays += 1
        except ProtocolError:
            self.strays += 1
        self._wire.push()

    def _send_reset(self, kind: int, token: int) -> None:
        """Tell a peer that its link is unknown here, so that it learns of a restart in one round trip."""
        self.strays += 1
        now = self._wire.time()
        if kind != STREAM or self._reset_until > now + RESET_BURST * RESET_INTERVAL:
            return
        self._reset_until = max(self._reset_until, now) + RESET_INTERVAL
        destination = self._wire.origin()
        if destination is not None:
            self._wire.send_plain(destination, CLOSE, reverse(token), b"")
            self._wire.push()
