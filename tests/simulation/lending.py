"""Direct links: the client library reads and writes real sockets, whose bytes cross the simulated network."""

import contextlib
import mmap
import os
import socket
from collections import deque

from fabric_core.limits import KIB, MILLISECOND, NEVER
from fabric_core.native.memory import borrow
from fabric_core.node.direct_links import Flow, Lender, terms
from fabric_core.node.states import PairState
from fabric_core.ring.layout import LOG_SLOT

STALL = 120 * MILLISECOND
WINDOW = 300 * KIB  # that may be on its way


class End:
    """One end of a connection. `lent` is the client's socket, and `relay` the network's side of it."""

    def __init__(self, program, rail, keys):
        self.world = program.world
        self.program = program
        self.rail = rail
        self.keys = keys
        self.far = None
        self.lent, self.relay = socket.socketpair(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        for each in self.lent, self.relay:
            each.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, self.world.random.choice((4, 100)) * KIB)
        self.closed = False
        self.silent_after = NEVER  # bytes, after which the network drops this one connection's
        self.stuck_since = 0
        self._travelling = deque()  # what this end has sent, each with its time of arrival; None is its end
        self._size = 0
        self._busy_until = 0
        program.ends.append(self)

    def busy(self):
        return not self.closed and bool(self._travelling) and not self.far.program.stopped

    def flow(self):
        if self.stuck_since and self.world.now - self.stuck_since > STALL:
            return Flow.STALLED
        return Flow.LATE if self.stuck_since else Flow.BUSY if self._travelling else Flow.QUIET

    def move(self):
        """The client may have written or read."""
        world = self.world
        while not self.closed and self._size < WINDOW:
            try:
                data = self.relay.recv(
                    world.random.choice((1 + world.up_to(100), 9 * KIB, 200 * KIB, 200 * KIB))
                )
            except BlockingIOError:
                break
            self._send(world.tamper(data) if self.keys else data)
            self.program.ring()  # its socket has room again
        self.far._deliver()

    def _send(self, data):
        world = self.world
        self._size += len(data or b"")
        self._busy_until = (
            max(self._busy_until, world.now) + len(data or b"") * (1 + self.rail) // world.conditions.rate
        )
        self._travelling.append((self._busy_until + world.delay(self.rail), data))
        world.at(self._travelling[-1][0], self._deliver)

    def _deliver(self):
        world, far = self.world, self.far
        while self._travelling and self._travelling[0][0] <= world.now:
            until = world.cut_until(self.program.machine.name, far.program.machine.name, self.rail)
            if until > world.now or not self.silent_after:
                if not self.stuck_since and self.silent_after:
                    world.at(until, self._resume)
                self.stuck_since = self.stuck_since or world.now
                return
            self.stuck_since = 0
            data = self._travelling[0][1]
            if far.closed or data is None:
                self._travelling.clear()
                self._size = 0
                (self if far.closed else far).hang_up()
                return
            try:
                count = far.relay.send(data[: self.silent_after])
            except BlockingIOError:
                return
            self.silent_after -= count
            self._size -= count
            self._travelling.popleft()
            if count < len(data):
                self._travelling.appendleft((0, data[count:]))
            far.program.ring()
            self.program.ring()

    def _resume(self):
        self.stuck_since = 0
        self._deliver()

    def hang_up(self):
        """As a reset does, it may drop what is on its way."""
        if not self.closed:
            self.closed = True
            self.relay.shutdown(socket.SHUT_RDWR)
            self.relay.close()
            self.program.ends.remove(self)
            self.program.ring()
            while self._travelling and self.world.chance(0.7):
                self._travelling.pop()
            self._send(None)

    def close(self):
        self.hang_up()
        self.lent.close()


class Lending(Lender):
    """A connection appears at the dialler first, and at the other end later, or too late."""

    def __init__(self, daemon):
        self.daemon = daemon
        self.world = daemon.world
        self.links = daemon.node.links
        self.loans = {}  # by pair, and then by the trunk's link
        self.links.lender = self

    def _program(self, pair):
        return self.daemon.machine.programs[pair.mailbox.life]

    def can_lend(self, pair, rails):
        return self.world.conditions.direct_links > 0

    def dial(self, pair):
        for rail in pair.rails:
            if rail.dialled:
                self.world.after(3 * self.world.delay(0), self._connect, pair, pair.loan, rail)

    def _waits(self, pair, loan):
        planned = pair is not None and pair.state in (PairState.PROPOSED, PairState.DIALLING)
        return planned and pair.loan == loan and self.daemon.enter()

    def _connect(self, pair, loan, rail):
        if not self._waits(pair, loan):
            return
        world, remote, number = self.world, pair.channel.remote, int(rail.rail[1:])
        other = world.machines[remote.node].daemon.lending
        peer = other.daemon.node.peers.get(self.daemon.name)
        back = peer and peer.directory.remotes.get(pair.mailbox.life)
        theirs = other.links.find(remote.life, back.handle) if back else None
        beside = [each for each in theirs.rails if each.rail == rail.rail] if theirs else []
        if not other._waits(theirs, loan) or (not world.calm and world.chance(0.05)):
            self.links.recall(pair, "it could not be dialled")
            return
        keys = (
            (world.random.randbytes(32), world.random.randbytes(32)) if world.conditions.encrypted else None
        )
        here, there = (
            End(self._program(pair), number, keys),
            End(other._program(theirs), number, keys and keys[::-1]),
        )
        here.far, there.far = there, here
        world.after(world.delay(number), other._keep, theirs, loan, beside[0], there)
        self._keep(pair, loan, rail, here)

    def _keep(self, pair, loan, rail, end):
        if not self._waits(pair, loan) or rail in self.loans.get(pair, ()):
            end.close()
            return
        self.loans.setdefault(pair, {})[rail] = end
        if len(self.loans[pair]) == len(pair.rails):
            self.world.log("{} is lent links to {}", end.program, pair.address)
            self.links.lend(pair, end.program.loans.logs)

    def hand_over(self, pair):
        ends = [self.loans[pair][rail] for rail in pair.rails]
        message = b"".join(terms(rail, end.keys) for rail, end in zip(pair.rails, ends, strict=True))
        loans = self._program(pair).loans
        socket.send_fds(loans.ours, [message], [loans.memfd.fileno(), *(end.lent.fileno() for end in ends)])
        return True

    def inspect(self, pair, now):
        return max(end.flow() for end in self.loans[pair].values())

    def shut(self, pair, reason):
        if pair in self.loans:
            self.world.log("{} takes back links to {}: {}", self.daemon.name, pair.address, reason)
        for end in self.loans.pop(pair, {}).values():
            end.close()

    def forged(self, pair, rail):
        self.world.log("{} has met a forgery", self._program(pair))


class Loans(contextlib.ExitStack):
    """What a daemon keeps for one client that may borrow."""

    def __init__(self, count):
        super().__init__()
        ends = socket.socketpair(type=socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
        self.ours, self.theirs = map(self.enter_context, ends)
        self.memfd = self.enter_context(open(os.memfd_create("logs"), "r+b"))  # noqa: SIM115
        self.memfd.truncate(count * LOG_SLOT)
        self.logs = borrow(mmap.mmap(self.memfd.fileno(), 0), True)
