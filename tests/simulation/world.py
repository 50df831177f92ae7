"""Virtual time, chance, and the state of the network. Nothing else in a run may vary."""

import heapq
import itertools
import random
import zlib
from dataclasses import dataclass

from fabric_core.crypto.keyring import Keyring
from fabric_core.limits import KIB, MIB, MILLISECOND, NEVER, SECOND

KEY = b"the key of a simulated cluster.."
KEY_LIFETIME = 200  # records: so short that most runs change keys


class Violation(AssertionError):
    """The core has broken a promise."""


def require(condition, text, *subjects):
    if not condition:
        raise Violation(text.format(*subjects))


@dataclass
class Conditions:
    """How a cluster is set up, and what its network does. Times are microseconds."""

    rails: tuple = ("tcp",)  # kinds: tcp, rc or ud
    encrypted: bool = True
    listed: bool = True  # peers are dialled at start, and not only once they are named
    eager_limit: int = 64 * KIB
    arena_size: int = 1 * MIB
    first_seq: int = 0
    direct_rings: int = 0  # that one endpoint reads
    direct_links: int = 0
    peer_timeout: int = 2 * SECOND
    connect_timeout: int = 8 * SECOND
    delay: int = 50  # of the fastest rail
    jitter: int = 0
    rate: int = 1000  # bytes per microsecond, of a stream
    forgeries: float = 0  # of what an encrypted link sends, this share has a bit flipped
    loss: float = 0  # this and the next three happen to datagrams
    repeats: float = 0
    stragglers: float = 0  # arrive seconds late
    bounces: float = 0  # their address cannot be resolved
    mtu: int = 32 * KIB
    inline_limit: int = 64
    lateness: int = 0  # up to how long a NIC waits before it touches a buffer
    sloth: int = 20  # up to how long a process takes to wake
    memory_per_user: int = NEVER
    sweep_slice: int = 1024


class World:
    def __init__(self, seed, conditions=None, trace=None):
        self.random = random.Random(seed)
        self.keyring = Keyring([KEY], random.Random(f"keys {seed}").randbytes, KEY_LIFETIME)
        self.conditions = conditions or Conditions()
        self.now = SECOND
        self.calm = False  # datagrams are no longer lost
        self.machines = {}
        self.digest = 0  # of all that was logged, and when
        self.on_restore = lambda old, new, data: None
        self._trace = trace
        self._outages = {}  # when each ends, by source, target and rail
        self._events = []
        self._order = itertools.count()

    def log(self, text, *subjects):
        self.digest = zlib.crc32(text.encode(), self.digest ^ self.now & 0xFFFFFFFF)
        if self._trace:
            self._trace(f"{(self.now - SECOND) / MILLISECOND:10.3f} ms  {text.format(*subjects)}")

    # Chance.

    def chance(self, probability):
        return self.random.random() < probability

    def up_to(self, limit):
        """Mostly little, and sometimes nearly `limit`."""
        return int(self.random.random() ** 3 * limit)

    # Time.

    def at(self, when, action, *arguments):
        heapq.heappush(self._events, (max(when, self.now), next(self._order), action, arguments))

    def after(self, delay, action, *arguments):
        heapq.heappush(self._events, (self.now + delay, next(self._order), action, arguments))

    def run_for(self, time):
        end = self.now + time
        events = self._events
        while events and events[0][0] <= end:
            self.now, _, action, arguments = heapq.heappop(events)
            action(*arguments)
        self.now = end

    def run_until(self, obstacle, within=30 * SECOND):
        """Run while `obstacle()` names something that is still to happen."""
        began = self.now
        while waiting := obstacle():
            require(self.now - began < within, "hang: {}", waiting)
            self.run_for(MILLISECOND + (self.now - began) // 2)

    # The network.

    def cut(self, source, target, rail, time):
        """Nothing passes in this one direction, for a time."""
        self.log("cut {} -> {} on rail {} for {} us", source, target, rail, time)
        self._outages[source, target, rail] = max(self.cut_until(source, target, rail), self.now + time)

    def cut_until(self, source, target, rail):
        return self._outages.get((source, target, rail), 0)

    def tamper(self, data):
        """Sealed bytes as they arrive."""
        if self.calm or not self.conditions.forgeries or not self.chance(self.conditions.forgeries):
            return data
        at = self.random.randrange(len(data))
        return data[:at] + bytes([data[at] ^ 1 << self.random.randrange(8)]) + data[at + 1 :]

    def delay(self, rail):
        return self.conditions.delay * (1 + rail) + self.up_to(self.conditions.jitter)
