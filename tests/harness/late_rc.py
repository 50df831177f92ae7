"""Two trunks joined by `rc` links on a model NIC that touches memory as late as the verbs allow.

Soft-RoCE reads a small buffer at once, which hides one that is reused too early. This NIC does not.
"""

import collections
import ctypes
import itertools
import random

from fabric_core.native.memory import borrow
from fabric_core.rc.constants import MAX_LOANS, PAIR_MEMORY, SENDS
from fabric_core.rc.link import RcLink
from fabric_core.rc.pair import Pair
from fabric_core.rc.pins import Pins, Registrar
from fabric_core.trunk.scheduler import Lane
from fabric_core.trunk.trunk import Progress, Sink, Trunk
from fabric_core.wire.frames import Owner, new_frame
from fabric_core.wire.header import CHUNK, MESSAGE
from harness.records import sessions

SCRIBBLE = 0xEE


class Domain(Registrar):
    def __init__(self, memlock=1 << 40):
        self.memlock = memlock
        self.keys = {}
        self._numbers = itertools.count(1)

    def register(self, pin):
        if sum(other.end - other.start for other in [pin, *self.keys.values()]) > self.memlock:
            return False
        pin.key = next(self._numbers)
        self.keys[pin.key] = pin
        return True

    def deregister(self, pin):
        del self.keys[pin.key]

    def allows(self, key, address, length, lent):
        pin = self.keys.get(key)
        if pin is None or pin.lent != lent:
            return False
        return pin.start <= address - pin.memory.address() <= pin.end - length


class LatePair(Pair):
    def __init__(self, domain, inline_limit):
        super().__init__(borrow(bytearray(PAIR_MEMORY), True), 0, inline_limit)
        self.domain = domain
        self.link = self.other = None
        self.stopped = False
        self.stalled_until = 0
        self._queued = []
        self._posted = collections.deque()
        self._unreported = 0

    def send(self, address, length, inline, signalled):
        assert not inline or length <= self.inline_limit
        self._queued.append(["send", address, length, inline, signalled])

    def read(self, *request):
        self._queued.append(["read", *request])

    def push(self):
        for kind, *work in self._queued:
            if kind == "send":
                address, length, inline, signalled = work
                self._unreported += 1
                taken = ctypes.string_at(address, length) if inline else None
                self._posted.append(self._send(address, length, taken, signalled))
            else:
                self._posted.append(self._read(*work))
        self._queued.clear()
        assert self._unreported <= SENDS and len(self._posted) <= SENDS + MAX_LOANS

    def stop(self):
        self.stopped = True

    def step(self):
        """Take the oldest request one step further."""
        if self._posted and not self.stopped and not self.other.stopped:
            if next(self._posted[0], "done") == "done":
                self._posted.popleft()
            for end in (self, self.other):
                if not end.stopped:
                    end.link.resume()

    def _send(self, address, length, taken, signalled):
        self.other.link.receive(borrow(taken or ctypes.string_at(address, length)), 0, length)
        if signalled:
            yield  # the peer may answer before the completion is seen
            self._unreported -= 8
            self.send_queue.completed()

    def _read(self, address, length, key, remote_address, remote_key):
        for start, end in itertools.pairwise((0, length // 2, length)):
            assert key == self.key or self.domain.allows(key, address, length, lent=False)
            assert self.other.domain.allows(remote_key, remote_address, length, lent=True)
            ctypes.memmove(address + start, remote_address + start, end - start)
            yield
        self.link.fetched()


class Scribbler(Owner):
    """Reuses a payload the moment that it is free."""

    def __init__(self, payload):
        super().__init__()
        self.payload = payload

    def freed(self):
        self.payload[:] = bytes([SCRIBBLE]) * len(self.payload)


class End(Sink):
    """One node. A transfer is overwritten as soon as it is whole, so that a late READ shows."""

    def __init__(self, progress, memlock):
        self.trunk = Trunk(progress, self, 10_000_000, 0)
        self.domain = Domain(memlock)
        self.pins = Pins(self.domain, 1 << 40)
        self.messages = []
        self.transfers = {}
        self.handed_over = []
        self.awaited = {}  # by number: the destination, as bytes and as memory, and the bytes missing
        self.lane = Lane()

    def send(self, kind, number, content):
        payload = bytearray(content)
        frame = new_frame(kind, 0, 0)
        frame.message = number
        frame.carry(borrow(payload, True), 0, len(payload))
        Scribbler(payload).lend(frame)
        self.trunk.send(self.lane, frame)

    def dispatch(self, frame):
        self.messages.append(frame.payload())

    def land(self, chunk):
        if chunk.message in self.awaited:
            chunk.carry(self.awaited[chunk.message][1], chunk.offset, chunk.length)
        return chunk.message in self.awaited

    def landed(self, chunk):
        transfer = self.awaited[chunk.message]
        transfer[2] -= chunk.length
        if not transfer[2]:
            self.transfers[chunk.message] = bytes(transfer[0])
            self.hand_over(chunk.message)

    def hand_over(self, number):
        buffer = self.awaited.pop(number)[0]
        Scribbler(buffer).freed()
        self.handed_over.append(buffer)

    def link_lost(self, link):
        pass


class Bench:
    def __init__(self, seed=0, links=1, inline_limit=220, memlocks=(1 << 40, 1 << 40), encrypted=False):
        self.encrypted = encrypted
        self.random = random.Random(seed)
        self.progress = Progress()
        self.a, self.b = self.ends = [End(self.progress, memlock) for memlock in memlocks]
        self.inline_limit = inline_limit
        self.cables = [self._connect(index) for index in range(links)]
        self._numbers = itertools.count()

    def message(self, source, size):
        content = self.random.randbytes(size)
        source.send(MESSAGE, 0, content)
        return content

    def transfer(self, source, target, size):
        number, content, buffer = next(self._numbers), self.random.randbytes(size), bytearray(size)
        target.awaited[number] = [buffer, borrow(buffer, True), size]
        source.send(CHUNK, number, content)
        return number, content

    def step(self, microseconds=50):
        self.progress.time += microseconds
        for index, cable in enumerate(self.cables):
            if any(pair.stopped for pair in cable):
                for pair in cable:
                    pair.link.fail("closed by the peer")
                self.cables[index] = self._connect(index)
            for pair in cable:
                for _ in range(self.random.choice((0, 0, 1, 3, 20))):
                    if self.progress.now() >= pair.stalled_until:
                        pair.step()
        for end in self.ends:
            end.trunk.tick()
        while self.progress.unflushed.count:
            self.progress.unflushed.pop().flush()

    def run(self, done):
        for _ in range(100_000):
            if done():
                return
            self.step(500)
        raise AssertionError("the links are stuck")

    def _connect(self, index):
        one, other = cable = [LatePair(end.domain, self.inline_limit) for end in self.ends]
        one.other, other.other = other, one
        keys = sessions(self.random) if self.encrypted else (None, None)
        for end, pair, session in zip(self.ends, cable, keys, strict=True):
            pair.link = RcLink(pair, end.pins, "r", index, 0, session)
            end.trunk.attach(pair.link)
        return cable
