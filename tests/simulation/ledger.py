"""Records what programs asked for and saw, and judges each call as it finishes.

The judges know only the calls and the faults, as a user would. Time here is a count of entries.
"""

import itertools
import random
from collections import defaultdict
from dataclasses import dataclass

from fabric_core.limits import MIB
from fabric_core.native.memory import borrow
from nodefabric import PeerLost, Truncated
from nodefabric._libnf.core import ANY, CLAIM, FLUSH, PROBE, RECEIVE, SEND, WATCH
from simulation.world import require

NOISE = random.Random(0).randbytes(3 * MIB)
MARK = borrow(b"\xa5" * (3 * MIB))
VERBS = {SEND: "send", RECEIVE: "receive", PROBE: "probe", CLAIM: "claim"}
VERBS |= {WATCH: "watch", FLUSH: "flush"}


@dataclass(eq=False, slots=True, repr=False)
class Call:
    program: object
    kind: int
    address: str | None
    context: int
    tag: int
    size: int = 0
    payload: bytes = b""
    request: object = None
    bound: object = None  # a request that is bound to the same life as this send
    timed: bool = False
    synchronous: bool = False
    buffer: object = None
    region: int = 0
    claim: object = None  # the call whose message this one receives
    unseen: bool = False  # its result will be put back, and not looked at
    posted: int = 0
    posted_at: int = 0  # on the world's clock
    finished: int = 0
    given_up: bool = False
    timed_out: bool = False
    message: object = None  # the send that a receive or probe found
    taker: object = None  # the receive that consumed a send

    def __str__(self):
        place = " in place" if self.region else ""
        what = f"{self.address or 'any'}, context {self.context}, tag {self.tag}, {self.size} bytes{place}"
        return f"{VERBS[self.kind]} {self.posted} of {self.program} ({what})"

    @property
    def life(self):
        """The life that a send is for, as its own program knows it."""
        return self.bound.life and (self.program, self.bound.life)

    def succeeded(self):
        return self.finished and self.request.error is None and not self.request.cancelled

    def fits(self, send):
        return (
            RECEIVE <= self.kind <= CLAIM
            and self.context == send.context
            and self.tag in (ANY, send.tag)
            and self.address in (None, send.program.address)
        )


def node_of(address):
    return address.partition("/")[0]


class Ledger:
    def __init__(self, world):
        self.world = world
        self.lives = defaultdict(list)  # by address
        self.sends = {}  # by both addresses, context, tag and size, which no two share
        self.targets = {}  # the program that each of the sends' lives has turned out to be
        self._splits = {}  # when each pair of nodes last lost one another
        self._cannot_go_on = set()  # pairs of nodes that have a reason to
        self._time = itertools.count(1)

    # Nodes.

    def may_lose(self, one, other):
        self._cannot_go_on.add(frozenset((one, other)))

    def forget_excuses(self):
        self._cannot_go_on.clear()

    def is_doomed(self, one, other):
        return frozenset((node_of(one), node_of(other))) in self._cannot_go_on

    def node_down(self, name):
        for other in self.world.machines:
            self.may_lose(name, other)
            self._splits[frozenset((name, other))] = next(self._time)

    def gave_up(self, name, other, reason):
        require(self.is_doomed(name, other), "promise 2: {} gave {} up: {}", name, other, reason)
        self._splits[frozenset((name, other))] = next(self._time)

    def split_since(self, send):
        nodes = frozenset((send.program.machine.name, node_of(send.address)))
        return self._splits.get(nodes, 0) > send.posted

    # Programs.

    def opened(self, program):
        self.world.log("{} opens", program)
        program.opened = next(self._time)
        self.lives[program.address].append(program)

    def ending(self, program, how):
        self.world.log("{} {}", program, how)
        program.ended = program.ended or next(self._time)

    def check_all_failed(self, program):
        for call in program.pending():
            require(call.request.finished, "promise 5: {} outlived its daemon", call)

    # Calls.

    def new_send(self, program, address, context, tag, size):
        """The size grows, if it must, until an envelope tells this message from all others."""
        while (program.address, address, context, tag, size) in self.sends:
            size += 1
        start = self.world.random.randrange(len(NOISE) - size)
        call = Call(program, SEND, address, context, tag, size, NOISE[start : start + size])
        self.sends[program.address, address, context, tag, size] = call
        return call

    def started(self, call):
        call.posted = next(self._time)
        call.posted_at = self.world.now
        self.world.log("start {}", call)

    def giving_up(self, call, timed_out):
        self.world.log("time out {}" if timed_out else "cancel {}", call)
        call.given_up = True
        call.timed_out |= timed_out

    def mark(self, call):
        """Overwrite a buffer, so that a late read spoils a message and a late write shows."""
        call.buffer.copy(0, MARK, 0, call.buffer.size)

    def is_marked(self, call):
        return bytes(call.buffer) == MARK.read(0, call.buffer.size)

    def finished(self, call):
        request = call.request
        call.finished = next(self._time)
        if request.cancelled:
            require(call.given_up, "{} was cancelled unasked", call)
        elif call.kind in (RECEIVE, PROBE, CLAIM) and (request.error is None or request.life):
            self._found(call)
        elif call.kind == WATCH:
            require(self._may_be_lost(call, call.address), "{} saw the end of a life that goes on", call)
        elif call.kind == FLUSH:
            for send in call.program.pending():
                early = send.kind == SEND and send.posted < call.posted and not send.request.finished
                require(not early, "{} returned before {}", call, send)
        self.world.log("end {}: {} {}", call, request.error or request.cancelled * "cancelled", call.message)
        if request.error is not None:
            self._failed(call, request.error)
        if call.buffer is not None:
            self.mark(call)

    def _found(self, call):
        request = call.request
        key = (request.contact.address, call.program.address, call.context, request.tag, request.size)
        send = call.message = self.sends.get(key)
        require(send is not None and call.fits(send), "promise 1: {} found {}, never sent to it", call, key)
        require(send.taker is None, "promise 1: {} was found again, after {}", send, send.taker)
        require(call.claim is None or call.claim.message is send, "{} got {}, not its claim", call, send)
        target = self.targets.setdefault(send.life, call.program)
        stale = target is not call.program or 0 < send.finished < call.program.opened
        require(not stale, "{} reached a later life, {}", send, call.program)
        if call.kind != RECEIVE:
            return
        send.taker = call
        if request.error is None:
            data = request.memory if call.buffer is None else call.buffer
            require(data.read(0, send.size) == send.payload, "promise 1: {} got a corrupt {}", call, send)
            rest = data.read(send.size, data.size - send.size)
            require(rest == MARK.read(0, len(rest)), "promise 4: {} holds bytes of another message", call)

    def _failed(self, call, error):
        if isinstance(error, Truncated):
            require(call.buffer.size < error.size == call.message.size, "{} had room", call)
            require(
                self.is_marked(call),
                "{} was truncated, and its buffer touched",
                call,
            )
            return
        require(isinstance(error, PeerLost), "promise 2: {} raised {!r}", call, error)
        named = call.address or call.message or call.kind == FLUSH
        require(named, "promise 5: the wildcard {} raised {}", call, error)
        withdrawn = call.message is not None and call.message.given_up
        require(withdrawn or self._may_be_lost(call, error.address), "promise 2: {} raised {}", call, error)

    def _may_be_lost(self, call, address):
        lives = self.lives[address]
        if self.is_doomed(call.program.address, address) or any(life.ended for life in lives):
            return True
        patient = self.world.now - call.posted_at >= self.world.conditions.connect_timeout
        return not lives and (patient or call.kind == FLUSH)
