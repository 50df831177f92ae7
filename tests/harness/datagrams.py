"""Hubs and trunks of the real datagram layer on virtual time, joined by a network that misbehaves."""

import heapq
import itertools
import random
from dataclasses import dataclass

from fabric_core.crypto.keyring import Keyring
from fabric_core.crypto.policy import OFF, REQUIRED
from fabric_core.datagram.buffers import Pool
from fabric_core.datagram.hub import Hub
from fabric_core.datagram.wire import Destination, Wire
from fabric_core.limits import MIB, NEVER, SECOND
from fabric_core.native.memory import allocate, borrow
from fabric_core.trunk.constants import ACK_PAUSE
from fabric_core.trunk.scheduler import Lane
from fabric_core.trunk.trunk import Progress, Sink, Trunk
from fabric_core.wire.frames import Owner, new_frame
from fabric_core.wire.handshake import Advert, Greeting, Standing
from fabric_core.wire.header import NOTE

KEY = b"k" * 32
FLOOR = 548


@dataclass
class Weather:
    """What happens to datagrams. Times are microseconds."""

    loss: float = 0
    repeats: float = 0
    delay: int = 50
    jitter: int = 0
    mtu: int = 1472
    rate: float = 0  # bytes per microsecond out of each station; 0 is no limit
    queue: int = NEVER  # how long a datagram may wait for that rate
    turn: int = 0  # a busy station reads its datagrams only this often
    batches: bool = False  # a station reads all the datagrams of one instant before it answers any
    lateness: int = 0  # up to how long a NIC waits before it reads a buffer


class Net:
    def __init__(self, seed=0, encrypted=False, **weather):
        self.random = random.Random(seed)
        self.encrypted = encrypted
        self.weather = Weather(**weather)
        self.now = SECOND
        self.stations = {}
        self.intercept = lambda source, target, data: False  # true swallows the datagram
        self.waits = []  # of each datagram, in the queue
        self._events = []
        self._order = itertools.count()

    def start(self, name, **options):
        """A station, or a new life of one."""
        self.stations[name] = Station(self, name, **options)
        return self.stations[name]

    def joined_pair(self, **options):
        a, b = self.start("a", **options), self.start("b", **options)
        a.dial("b")
        self.run_until(lambda: a.links("b") and b.links("a"))
        return a, b

    def at(self, when, action, *arguments):
        heapq.heappush(self._events, (max(when, self.now), next(self._order), action, arguments))

    def run_until(self, condition, within=20 * SECOND):
        deadline = self.now + within
        while not condition():
            assert self._events, "nothing is left to happen"
            assert self.now <= deadline, "it took too long"
            self.now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)

    def run_for(self, time):
        over = []
        self.at(self.now + time, over.append, True)
        self.run_until(lambda: over, within=time)

    def carry(self, source, target, data):
        weather = self.weather
        if self.intercept(source.name, target, data) or len(data) > weather.mtu:
            return
        wait = max(source.busy_until - self.now, 0)
        if wait > weather.queue:
            return
        self.waits.append(wait)
        source.busy_until = self.now + wait + (len(data) / weather.rate if weather.rate else 0)
        if self.random.random() < weather.loss:
            return
        for _ in range(1 + (self.random.random() < weather.repeats)):
            when = int(source.busy_until) + weather.delay + self.random.randint(0, weather.jitter)
            read_at = when + -when % (weather.turn or 1)
            self.at(read_at, self.deliver, source.name, target, data, read_at - when)

    def deliver(self, source, target, data, waited=0):
        if target in self.stations:
            self.stations[target].nic.waited = waited
            self.stations[target].receive(source, data)


class Nic(Wire):
    """Reads a buffer as late as the weather allows, and checks that nothing has written to it meanwhile."""

    def __init__(self, station, size, buffers, inline_limit):
        super().__init__("test", Pool(allocate(size * buffers), size), inline_limit, 4 * MIB)
        self.station = station
        self.net = station.net
        self.source = None
        self.waited = 0
        self._due = NEVER
        self._read_at = 0

    def destination(self, name):
        return Destination(name, min(FLOOR, self.pool.size), self.pool.size)

    def time(self):
        return self.net.now

    def wake_by(self, deadline):
        if deadline < self._due:
            self._due = deadline
            self.net.at(deadline, self._tick)

    def arrival(self):
        return self.net.now - self.waited

    def origin(self):
        return self.destination(self.source)

    def post(self, destination, buffer, inline):
        data = self.pool.memory.read(buffer.start, buffer.length)
        if inline:
            self.net.carry(self.station, destination.label, data)
        else:
            late = self.net.random.randint(0, self.net.weather.lateness)
            self._read_at = max(self._read_at, self.net.now + late)
            self.net.at(self._read_at, self._read, destination, buffer, data)

    def flush(self):
        pass

    def _read(self, destination, buffer, posted):
        assert self.pool.memory.read(buffer.start, len(posted)) == posted, "reused before the NIC had read it"
        self.net.carry(self.station, destination.label, posted)
        self.pool.complete(buffer.index)

    def _tick(self):
        if self.net.now >= self._due and self.station.is_alive():
            self._due = NEVER
            self.station.progress.time = self.net.now
            self.station.hub.tick()
            self.station.run()


class Contact(Sink):
    """A trunk to one peer, and what came of it."""

    def __init__(self, progress):
        super().__init__()
        self.trunk = Trunk(progress, self, 60 * SECOND, 0)
        self.lane = Lane()
        self.received = []
        self.failures = []

    def dispatch(self, frame):
        self.received.append(frame.payload())

    def link_lost(self, link):
        self.failures.append(link.failure)


class Station:
    """As little of a node as a hub needs. Its trunks outlive their links."""

    def __init__(self, net, name, key=KEY, size=1472, buffers=1024, inline_limit=0, rails=0, lifetime=1000):
        self.net = net
        self.name = name
        self.nic = Nic(self, size, buffers, inline_limit)
        self.keyring = Keyring([key], net.random.randbytes, lifetime)
        self.hub = Hub(self.nic, self.keyring, self, 0)
        self.progress = Progress()
        self.progress.defers_acks = True
        self.owner = Owner()
        self.contacts = {}
        self.outcomes = []  # of dials
        self.refusals = []
        self.admitted = []
        self.busy_until = 0
        self._rails = tuple(Advert(f"rail{i}", "udp", f"198.18.{i}.1", 7470) for i in range(rails))
        self._incarnation = net.random.getrandbits(62) + 1
        self._tick_at = NEVER

    def is_alive(self):
        return self.net.stations.get(self.name) is self

    def contact(self, peer):
        if peer not in self.contacts:
            self.contacts[peer] = Contact(self.progress)
        return self.contacts[peer]

    def links(self, peer):
        return self.contact(peer).trunk.links

    def dial(self, peer, needed=None):
        return self.hub.dial(self.nic.destination(peer), self._greeting(peer), self.outcomes.append, needed)

    def send(self, peer, payloads):
        contact = self.contact(peer)
        for payload in payloads:
            frame = new_frame(NOTE, 0, 0)
            frame.carry(borrow(payload), 0, len(payload))
            self.owner.lend(frame)
            contact.trunk.send(contact.lane, frame)
        self.run()

    def receive(self, source, data):
        self.progress.time = self.net.now
        self.nic.source = source
        self.hub.receive(borrow(data), 0, len(data))
        if self.net.weather.batches:
            self.net.at(self.net.now, self.run)
        else:
            self.run()

    def run(self):
        self.progress.time = self.net.now
        self.progress.send_acks(self.net.now - ACK_PAUSE)
        while self.progress.unflushed.count:
            self.progress.unflushed.pop().flush()
        due = min(self.progress.due, self.progress.deferred_at + ACK_PAUSE)
        if due < self._tick_at:
            self._tick_at = due
            self.net.at(self._tick_at, self._tick)

    def _tick(self):
        if self.net.now >= self._tick_at and self.is_alive():
            self.progress.time = self.net.now
            self.progress.due = self._tick_at = NEVER
            for contact in self.contacts.values():
                contact.trunk.tick()
            self.run()

    def _greeting(self, peer):
        standing = Standing(self.name, self._incarnation, 0, 0)
        policy = REQUIRED if self.net.encrypted else OFF
        return Greeting(standing, peer, "r0", 0, self.net.random.randbytes(16), self._rails, "", policy)

    # The hub's host.

    def greet(self, theirs):
        return self._greeting(theirs.standing.node)

    def generation(self):
        return 0

    def admit(self, agreement, link, generation):
        self.admitted.append(link)
        self.contact(agreement.theirs.standing.node).trunk.attach(link)
        return ""

    def refused(self, destination, reason):
        self.refusals.append(reason)
