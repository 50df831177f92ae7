"""The life of one RC pair: notes over the trunk connect it, and the handshake then runs on the pair itself.

    dialler                           listener
    note: open (pair, address)  ->
                                <-    note: accept (pair)
    hello, on the pair          ->    ...and so on, so a link is admitted only over a path that works

Either end sends `close` when it stops. Notes name their attempt, so those of an earlier one change nothing.
"""

from __future__ import annotations

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated

import msgspec

from fabric_core.errors import ProtocolError
from fabric_core.native.memory import borrow
from fabric_core.rc.constants import GREETING
from fabric_core.rc.link import RcLink
from fabric_core.wire.handshake import PREFIX, Agreement, Dialler, Listener, Name, Refused, body_length
from fabricd.notes import Notes
from fabricd.rails.base import HANDSHAKE_TIMEOUT, Call
from fabricd.rails.verbs import library
from fabricd.rails.verbs.ports import Address
from fabricd.rails.verbs.rail import VerbsRail, read_detail
from fabricd.rails.verbs.rc_pairs import PairOwner, Pairs, QueuePair

Number = Annotated[int, msgspec.Meta(ge=0, lt=1 << 24)]


class Signal(msgspec.Struct, tag=True):
    rail: Name  # the sender's
    attempt: int


class Open(Signal):
    address: Address
    pair: Number
    first_psn: Number


class Accept(Signal):
    pair: Number
    first_psn: Number


class Close(Signal):
    reason: str


def send_signal(notes: Notes, peer: str, their_rail: str, signal: Signal) -> None:
    notes.send(peer, f"rc {their_rail}", msgspec.to_builtins(signal))


class Connection(PairOwner):
    """One end of a pair, from its first note to its last."""

    def __init__(
        self,
        rail: VerbsRail,
        pairs: Pairs,
        peer: str,
        their_rail: str,
        joined: Callable[[Connection], None],
        ended: Callable[[Connection, str], None],
    ) -> None:
        self.peer = peer
        self.their_rail = their_rail
        self.attempt = 0
        self.answer: asyncio.Future[Accept] | None = None  # if we dialled
        self.link: RcLink | None = None
        self.ended = False
        self.load = 0  # the link's `load` at the last sweep
        self.used_at = self.busy_at = time.monotonic()
        self._rail = rail
        self._pairs = pairs
        self._on_joined = joined
        self._on_ended = ended
        self._manager = rail.manager
        self._generation = self._manager.node.generation
        self._pair: QueuePair | None = None
        self._task: asyncio.Task[None] | None = None
        self._heard = b""
        self._expecting: Callable[[bytes], None] = self._hello
        self._timer = asyncio.get_running_loop().call_later(HANDSHAKE_TIMEOUT, self._time_out)

    def dial(self, call: Call) -> None:
        self.attempt = secrets.randbits(63)
        self.answer = asyncio.get_running_loop().create_future()
        self._generation = call.generation
        self._task = self._rail.spawn(self._run(self._dial, call, self.answer))

    def accept(self, request: Open) -> None:
        self.attempt = request.attempt
        self._task = self._rail.spawn(self._run(self._accept, request))

    def end(self, reason: str) -> None:
        """Stop the pair. This is safe to call anywhere, even in the middle of the node's work."""
        if self.ended:
            return
        self.ended = True
        self._timer.cancel()
        if self._task is not None:
            self._task.cancel()
        if self.link is not None:
            self.link.fail(reason)
            reason = self.link.failure
        elif self._pair is not None:
            self._pair.stop()
        asyncio.get_running_loop().call_soon(self._on_ended, self, reason)

    def heard(self, greeting: bytes) -> None:
        self._heard += greeting
        try:
            if len(self._heard) < PREFIX.size or len(self._heard) < PREFIX.size + body_length(self._heard):
                return
            message, self._heard = self._heard, b""
            self._expecting(message)
        except Refused as refusal:
            self.end(str(refusal))

    def _time_out(self) -> None:
        self.end(f"no answer in {HANDSHAKE_TIMEOUT:g} s")

    async def _run(self, work: Callable[..., Awaitable[None]], *arguments: object) -> None:
        try:
            await work(*arguments)
        except ProtocolError as error:
            self.end(str(error))
        except Exception as error:
            self.end(library.explain(error))

    async def _dial(self, call: Call, answer: asyncio.Future[Accept]) -> None:
        device = self._pairs.device
        theirs = read_detail(call.target.detail, Address)
        hop = device.source.hop_to(theirs)
        await device.neighbours.find(hop)  # first, so that a dead path costs the peer nothing
        pair = self._pair = self._pairs.make(self)
        request = Open(self._rail.name, self.attempt, device.address, pair.number, pair.first_psn)
        send_signal(self._manager.notes, self.peer, self.their_rail, request)
        accepted = await answer
        await device.neighbours.find(hop)  # again, since the answer may have taken seconds
        pair.connect(hop, theirs, accepted.pair, accepted.first_psn)
        dialler = Dialler(self._rail.keyring, call.greeting)

        def welcomed(welcome: bytes) -> None:
            agreement, proof = dialler.finish(welcome)
            self._say(proof)
            self._admit(agreement)

        self._expecting = welcomed
        self._say(dialler.hello)
        pair.push()

    async def _accept(self, request: Open) -> None:
        device = self._pairs.device
        hop = device.source.hop_to(request.address)
        await device.neighbours.find(hop)
        pair = self._pair = self._pairs.make(self)
        pair.connect(hop, request.address, request.pair, request.first_psn)
        answer = Accept(self._rail.name, self.attempt, pair.number, pair.first_psn)
        send_signal(self._manager.notes, self.peer, self.their_rail, answer)

    def _hello(self, hello: bytes) -> None:
        self._generation = self._manager.node.generation
        listener = Listener(self._rail.keyring, hello, partial(self._manager.greet, self._rail))
        self._expecting = lambda proof: self._admit(listener.finish(proof))
        self._say(listener.welcome)

    def _say(self, message: bytes) -> None:
        assert self._pair is not None
        self._pair.send_queue.append(GREETING, borrow(message), 0, len(message))
        self._pair.send_queue.seal()

    def _admit(self, agreement: Agreement) -> None:
        assert self._pair is not None
        if (agreement.theirs.standing.node, agreement.theirs.rail) != (self.peer, self.their_rail):
            raise Refused("another node or rail answered on the pair")
        self._timer.cancel()
        rail = self._rail
        link = self.link = self._pair.link = RcLink(
            self._pair, self._pairs.pins, rail.name, 0, rail.config.priority, agreement.session
        )
        if not self._manager.admit(rail, agreement, link, self._generation):
            self.used_at = self.busy_at = time.monotonic()
            self._on_joined(self)
