"""Runs the handshake over datagrams, which may be lost, repeated, or delayed past a restart.

Only the dialler repeats itself: first its hello and then its proof, until each is answered. The answer to a
proof is the first datagram of the new link, so the dialler never uses a link that the listener lacks.
"""

from collections.abc import Callable
from typing import Final, Protocol

from fabric_core.crypto.keyring import Keyring
from fabric_core.datagram.constants import FORGOTTEN, HELLO, PROOF, WELCOME
from fabric_core.datagram.fragments import Fragment, Reassembler, cut
from fabric_core.datagram.link import DatagramLink, LinkTable
from fabric_core.datagram.packet import reverse
from fabric_core.datagram.wire import Destination, Wire
from fabric_core.limits import MAX_PENDING_HANDSHAKES, MILLISECOND, NEVER, SECOND
from fabric_core.trunk.link import Link
from fabric_core.wire.handshake import Agreement, Dialler, Greeting, Listener, Refused

FIRST_REPEAT: Final = 20 * MILLISECOND
LAST_REPEAT: Final = 160 * MILLISECOND
TIMEOUT: Final = 3 * SECOND
GRACE: Final = 500 * MILLISECOND  # a younger handshake is not pushed out to make room for a new one

Done = Callable[[str], None]
Needed = Callable[[], bool]


class Host(Protocol):
    """The node, as a hub sees it."""

    def greet(self, theirs: Greeting, /) -> Greeting:
        """Return our greeting, with a fresh nonce. `theirs` is not proved yet. May raise `Refused`."""

    def generation(self) -> int:
        """Read when a handshake starts, and handed back to `admit`."""

    def admit(self, agreement: Agreement, link: Link, generation: int, /) -> str:
        """Attach the link and return "", or fail it and return why. May set its `rail` and `priority`."""

    def refused(self, destination: Destination, reason: str, /) -> None:
        """Called when a handshake that another node began has failed."""


def _word(data: bytes) -> int:
    return int.from_bytes(data[:8], "little", signed=True)


def _token(agreement: Agreement) -> int:
    """The token that this end puts in its datagrams."""
    token = _word(agreement.secret)
    return token if agreement.dialled else reverse(token)


def _send(wire: Wire, destination: Destination, kind: int, call: int, answer: int, message: bytes) -> None:
    for body in cut(message, answer, min(destination.floor, wire.pool.size)):
        wire.send_plain(destination, kind, call, body)


class HandshakeContext:
    """What the handshakes of one wire share."""

    def __init__(self, table: LinkTable, keyring: Keyring, host: Host, priority: int) -> None:
        self.wire = table.wire
        self.keyring = keyring
        self.host = host
        self._table = table
        self._priority = priority

    def open(self, agreement: Agreement, destination: Destination) -> DatagramLink:
        ours, token = agreement.ours, _token(agreement)
        return DatagramLink(
            self._table, destination, token, ours.rail, ours.index, self._priority, agreement.session
        )


class Call:
    """One attempt to dial. `done` is called once, with the reason for failure or with "" on success."""

    def __init__(
        self, calls: "Calls", destination: Destination, greeting: Greeting, done: Done, needed: Needed | None
    ) -> None:
        self.name = _word(greeting.nonce)
        self.due = 0
        self._calls = calls
        self._context = context = calls.context
        self._destination = destination
        self._done = done
        self._needed = needed
        self._generation = context.host.generation()
        self._dialler = Dialler(context.keyring, greeting)
        self._welcome = Reassembler()
        self._agreement: Agreement | None = None
        self._deadline = context.wire.time() + TIMEOUT
        calls.named[self.name] = self
        self._say(HELLO, 0, self._dialler.hello)

    def cancel(self) -> None:
        """Stop without calling `done`."""
        self._calls.named.pop(self.name, None)
        if self._agreement is not None:
            self._calls.proved.pop(reverse(_token(self._agreement)), None)

    def finish(self, reason: str) -> None:
        if self.name in self._calls.named:
            self.cancel()
            self._done(reason)

    def tick(self, now: int) -> None:
        if now >= self._deadline:
            self.finish(f"no answer for {TIMEOUT // SECOND} s")
        elif now >= self.due:
            self._repeat(now)

    def welcomed(self, fragment: Fragment) -> None:
        if self._agreement is not None or (welcome := self._welcome.add(fragment)) is None:
            return
        if not self._is_needed():
            self.finish("")
            return
        try:
            self._agreement, proof = self._dialler.finish(welcome)
        except Refused as refusal:
            if refusal.reply:
                self._say(PROOF, fragment.answer, refusal.reply)
            self.finish(str(refusal))
        else:
            self._calls.proved[reverse(_token(self._agreement))] = self
            self._say(PROOF, fragment.answer, proof)

    def forgotten(self, fragment: Fragment) -> None:
        if self._agreement is not None and fragment.answer == self._answer:
            self.finish("the other side restarted, or gave up, during the handshake")

    def confirmed(self, closed: bool) -> None:
        """Finish, because the link's first datagram has arrived. `closed` says that it is a CLOSE."""
        if closed and not self._is_needed():
            self.finish("")  # admitting it could displace the link that the listener preferred
        elif self._agreement is not None:
            self.cancel()
            link = self._context.open(self._agreement, self._destination)
            self._done(self._context.host.admit(self._agreement, link, self._generation))

    def _is_needed(self) -> bool:
        return self._needed is None or self._needed()

    def _say(self, kind: int, answer: int, message: bytes) -> None:
        self._kind, self._answer, self._message = kind, answer, message
        self._pause = FIRST_REPEAT
        self._repeat(self._context.wire.time())

    def _repeat(self, now: int) -> None:
        _send(self._context.wire, self._destination, self._kind, self.name, self._answer, self._message)
        self.due = now + self._pause
        self._pause = min(2 * self._pause, LAST_REPEAT)
        self._context.wire.wake_by(self.due)


class Calls:
    """The handshakes that we began."""

    def __init__(self, context: HandshakeContext) -> None:
        self.context = context
        self.named: dict[int, Call] = {}
        self.proved: dict[int, Call] = {}  # by the token that the listener will send

    def receive(self, kind: int, name: int, fragment: Fragment) -> bool:
        """Pass a fragment to its call. Returns False if there is no such call."""
        if (call := self.named.get(name)) is None:
            return False
        if kind == WELCOME:
            call.welcomed(fragment)
        else:
            call.forgotten(fragment)
        return True

    def tick(self, now: int) -> None:
        for call in list(self.named.values()):
            if call.name in self.named:
                call.tick(now)
        if self.named:
            self.context.wire.wake_by(min(call.due for call in self.named.values()))


class _Answer:
    """What a listener remembers of one call."""

    def __init__(self, destination: Destination, began: int) -> None:
        self.destination = destination
        self.began = began
        self.reassembler = Reassembler()
        self.listener: Listener | None = None
        self.name = 0
        self.generation = 0
        self.link: DatagramLink | None = None


class Answers:
    """The handshakes that others began. Those not yet proved are bounded in number, size and time."""

    def __init__(self, context: HandshakeContext) -> None:
        self.pending: dict[int, _Answer] = {}  # by call, oldest first
        self._proved: dict[int, _Answer] = {}  # kept while their diallers may still repeat the proof
        self._context = context

    def receive(self, kind: int, call: int, fragment: Fragment) -> bool:
        """Take a fragment of a hello or a proof. Returns False if it belongs to no handshake."""
        if (answer := self._proved.get(call)) is not None:
            if kind == PROOF and answer.link is not None and answer.link.failure:
                answer.link.send_close()
            return True
        answer = self.pending.get(call)
        if kind == HELLO and (answer := answer or self._begin(call)):
            self._hello(answer, call, fragment)
            return True
        if kind == PROOF and answer and answer.listener and answer.name == fragment.answer:
            self._proof(answer, answer.listener, call, fragment)
            return True
        if kind == PROOF and (destination := self._context.wire.origin()) is not None:
            _send(self._context.wire, destination, FORGOTTEN, call, fragment.answer, b"")
        return False

    def tick(self, now: int) -> None:
        due = NEVER
        for answers in (self.pending, self._proved):
            while answers:
                call, answer = next(iter(answers.items()))
                if now < answer.began + TIMEOUT:
                    due = min(due, answer.began + TIMEOUT)
                    break
                del answers[call]
        if due != NEVER:
            self._context.wire.wake_by(due)

    def _begin(self, call: int) -> _Answer | None:
        wire = self._context.wire
        if len(self.pending) >= MAX_PENDING_HANDSHAKES:
            oldest = next(iter(self.pending))
            if wire.time() - self.pending[oldest].began < GRACE:
                return None
            del self.pending[oldest]
        if (destination := wire.origin()) is None:
            return None
        answer = self.pending[call] = _Answer(destination, wire.time())
        wire.wake_by(answer.began + TIMEOUT)
        return answer

    def _hello(self, answer: _Answer, call: int, fragment: Fragment) -> None:
        context = self._context

        def greet(theirs: Greeting) -> Greeting:
            ours = context.host.greet(theirs)
            answer.name = _word(ours.nonce)
            return ours

        if answer.listener is None:
            if (hello := answer.reassembler.add(fragment)) is None:
                return
            answer.generation = context.host.generation()
            try:
                answer.listener = Listener(context.keyring, hello, greet)
            except Refused as refusal:
                del self.pending[call]
                if refusal.reply:
                    _send(context.wire, answer.destination, WELCOME, call, 0, refusal.reply)
                context.host.refused(answer.destination, str(refusal))
                return
        elif fragment.number:
            return  # one welcome for each repeat of the hello, not for each fragment of it
        _send(context.wire, answer.destination, WELCOME, call, answer.name, answer.listener.welcome)

    def _proof(self, answer: _Answer, listener: Listener, call: int, fragment: Fragment) -> None:
        if (proof := answer.reassembler.add(fragment)) is None:
            return
        context = self._context
        del self.pending[call]
        try:
            agreement = listener.finish(proof)
        except Refused as refusal:
            context.host.refused(answer.destination, str(refusal))
            return
        answer.listener = None
        answer.began = context.wire.time()
        answer.link = context.open(agreement, answer.destination)
        self._proved[call] = answer
        context.host.admit(agreement, answer.link, answer.generation)
