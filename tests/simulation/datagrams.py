"""The real datagram layer, on a NIC that reads late and a network that loses, repeats and reorders."""

from fabric_core.datagram.buffers import Pool
from fabric_core.datagram.constants import HELLO
from fabric_core.datagram.hub import Hub
from fabric_core.datagram.packet import kind_of
from fabric_core.datagram.wire import Destination, Wire
from fabric_core.limits import MIB, NEVER, SECOND
from fabric_core.native.memory import allocate, borrow
from simulation.world import require

BUFFERS = 64  # and as many again for each peer


class DatagramRail(Wire):
    def __init__(self, daemon, number):
        self.daemon = daemon
        self.world = world = daemon.world
        self.number = number
        mtu = world.conditions.mtu
        pool = Pool(allocate(mtu * BUFFERS * len(world.machines)), mtu)
        super().__init__("ud", pool, world.conditions.inline_limit, 1 * MIB)
        self.hub = Hub(self, world.keyring, daemon, 0)
        self._source = None
        self._due = NEVER
        self._read_at = 0

    def dial(self, peer, done):
        self.hub.dial(self._destination(peer), self.daemon.greeting(peer, self.number), done)

    def _destination(self, peer):
        return Destination(peer, self.pool.size, self.pool.size)

    # The wire.

    def time(self):
        return self.world.now

    def wake_by(self, deadline):
        if deadline < self._due:
            self._due = deadline
            self.world.at(deadline, self._tick)

    def origin(self):
        return self._destination(self._source)

    def post(self, destination, buffer, inline):
        world = self.world
        data = self.pool.memory.read(buffer.start, buffer.length)
        if inline:
            self._carry(destination.label, data)
        else:
            self._read_at = max(self._read_at, world.now + world.up_to(world.conditions.lateness))
            world.at(self._read_at, self._read, destination.label, buffer, data)

    def flush(self):
        pass

    # The NIC and the network.

    def _tick(self):
        if self.world.now >= self._due and self.daemon.enter():
            self._due = NEVER
            self.hub.tick()

    def _read(self, target, buffer, posted):
        sound = self.pool.memory.read(buffer.start, len(posted)) == posted
        require(sound, "ownership: a datagram's buffer was reused before its NIC read it")
        self._carry(target, posted)
        self.pool.complete(buffer.index)

    def _carry(self, target, data):
        world = self.world
        conditions = world.conditions
        source = self.daemon.name
        if world.cut_until(source, target, self.number) > world.now:
            return
        delay = world.delay(self.number)
        if kind_of(borrow(data), 0, len(data)) < HELLO:
            data = world.tamper(data)
        if not world.calm:
            if world.chance(conditions.loss):
                return
            if world.chance(conditions.bounces):
                self.hub.bounced(borrow(data), 0, len(data), "its address cannot be resolved")
                return
            if world.chance(conditions.repeats):
                world.after(delay + world.up_to(10 * delay), self._arrive, source, target, data)
            if world.chance(conditions.stragglers):
                delay += world.up_to(5 * SECOND)
        world.after(delay, self._arrive, source, target, data)

    def _arrive(self, source, target, data):
        daemon = self.world.machines[target].daemon
        if daemon.enter():
            rail = daemon.rails[self.number]
            rail._source = source
            rail.hub.receive(borrow(data), 0, len(data))
