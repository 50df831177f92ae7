"""One random run. A seed picks the conditions, a few kinds of call and of fault, and then their timing.

Leaving most kinds out of a run lets the rest go deep; all of them at once would end every life early.
"""

from fabric_core.limits import FREE_PAYLOAD, KIB, MAX_INLINE, MIB, MILLISECOND, NEVER, SECOND
from nodefabric._libnf.core import ANY, CLAIM, FLUSH, PROBE, SEND, WATCH
from simulation.cluster import Cluster
from simulation.world import Conditions, World

TAGS = (0, 1, 2**63 - 1)
CONTEXTS = (0, 0, 0, 2**63 - 1)
LARGEST = 320 * KIB
SHORT_FAULTS_END = 1700 * MILLISECOND  # within `peer_timeout` of the start, so they excuse no loss


def random_conditions(chance):
    pick = chance.choice
    encrypted, forgeries = pick(((False, 0), (False, 0), (True, 0), (True, 0), (True, 0.01)))
    return Conditions(
        rails=tuple(pick(("tcp", "tcp", "rc", "ud")) for _ in range(pick((1, 1, 2, 2, 3)))),
        encrypted=encrypted,
        forgeries=forgeries,
        listed=pick((True, False)),
        eager_limit=pick((0, 56, 2000, 16 * KIB, 64 * KIB, 64 * KIB, 200 * KIB)),
        arena_size=pick((1 * MIB, 1 * MIB, 1 * MIB, 4 * MIB)),
        direct_rings=pick((0, 1, 32, 32)),
        first_seq=pick((0, 2**16 - 5, 2**32 - 5)),
        delay=pick((5, 50, 500)),
        jitter=pick((0, 100, 3000)),
        rate=pick((100, 1000, 10000)),
        loss=pick((0, 0, 0.02, 0.2)),
        repeats=pick((0, 0.1)),
        stragglers=pick((0, 0, 0.05)),
        bounces=pick((0, 0, 0.02)),
        mtu=pick((4 * KIB, 32 * KIB, 60 * KIB)),
        inline_limit=pick((0, 64, 200)),
        lateness=pick((0, 0, 300, 5000, 60_000)),
        sloth=pick((0, 20, 1000)),
        memory_per_user=pick((NEVER, NEVER, 0, 3 * MIB)),
        sweep_slice=pick((1, 3, 1024)),
    )


class Story:
    def __init__(self, seed, trace=None):
        self.world = world = World(seed, trace=trace)
        self.pick = world.random.choice
        world.conditions, nodes = self.setting(random_conditions(world.random))
        world.log("{}", world.conditions)
        self.cluster = Cluster(world, nodes)
        self.slots = {}  # the latest program of each address
        self.addresses = []
        self._ends_at = world.now + SHORT_FAULTS_END
        self._healed_at = world.now
        for number in range(self.pick((2, 2, 3, 4))):
            machine = self.cluster.machines[number % len(self.cluster.machines)]
            self.addresses.append(f"{machine.name}/e{number}")
            if number == 0 or world.chance(0.85):
                self._open(self.addresses[-1])

    def setting(self, conditions):
        """The conditions, and how many nodes there are."""
        return conditions, self.pick((1, 1, 2, 2, 2, 2, 3))

    def fault_kinds(self):
        programs = self.kill, self.close, self.stop
        return *programs, self.reset, self.cut, self.restart, self.crash, self.partition, self.shortage

    def play(self, faults=None):
        world = self.world
        calls = [self.send, self.receive, self.transfer] * 2
        extras = (self.probe, self.flush, self.watch, self.cancel, self.time_out, self.flood, self.brief_call)
        extras += (self.last_words, self.burst)
        calls += [call for call in extras if world.chance(0.5)]
        faults = faults or [fault for fault in self.fault_kinds() if world.chance(0.3)]
        pace = self.pick((100, 1000, 5000, 30_000))
        world.run_for(self.pick((0, 5000, 5000)))
        for _ in range(self.pick((15, 30, 60))):
            if faults and world.chance(0.15) and world.now < self._ends_at:
                self.pick(faults)()
            else:
                program = self.slots.get(address := self.pick(self.addresses))
                if program is None or program.gone or not program.life:
                    self._open(address)
                elif program.open and not program.stopped:
                    program.do(self.pick(calls), program)
            world.run_for(world.up_to(pace))
        world.run_for(max(self._healed_at - world.now, 0))
        self.cluster.finish()
        return world.digest

    def _open(self, address):
        node, name = address.split("/")
        if (waiting := self.slots.get(address)) is not None and not waiting.life:
            waiting.kill()
        self.slots[address] = self.cluster.open(self.world.machines[node], name)

    def _later(self, program, action, *arguments):
        self.world.after(self.world.up_to(3000), program.do, action, *arguments)

    # Calls.

    def _size(self):
        world = self.world
        edges = (1, FREE_PAYLOAD, max(world.conditions.eager_limit, 1), 16 * KIB, MAX_INLINE)
        if world.chance(0.4):
            return self.pick(edges) + self.pick((-1, 0, 1))
        return world.up_to(self.pick((100, 5000, LARGEST)))

    def _pattern(self):
        return self.pick((None, self.pick(self.addresses))), self.pick((ANY, ANY, *TAGS)), self.pick(CONTEXTS)

    def send(self, program, to=None, size=None):
        chance = self.world.chance
        envelope = (self._size() if size is None else size, self.pick(TAGS), self.pick(CONTEXTS))
        return program.send(to or self.pick(self.addresses), *envelope, chance(0.3), chance(0.1), chance(0.5))

    def receive(self, program, pattern=None, room=None):
        room = self.pick((None, room or self.pick((LARGEST + KIB, self._size()))))
        return program.receive(*(pattern or self._pattern()), room, self.world.chance(0.6), None, False)

    def transfer(self, program):
        """A large message that is sure to be matched, and that either side may give up half-way."""
        send = self.send(program, size=self.world.random.randrange(16 * KIB, LARGEST))
        calls = [send]
        receiver = self.slots.get(send.address)
        if receiver is not None and receiver.open and not receiver.stopped:
            calls.append(receiver.do(self.receive, receiver, (None, send.tag, send.context), send.size))
        if self.world.chance(0.3):
            call = self.pick(calls)
            self._later(call.program, call.program.run, call.program.time_out(call))

    def brief_call(self, program):
        """A receive whose task is cancelled, perhaps after its message has come."""
        room = self.pick((None, KIB, LARGEST + KIB))
        call = program.receive(*self._pattern(), room, self.world.chance(0.5), None, True)
        self._later(program, program.run, program.time_out(call))

    def flood(self, program):
        """Enough to fill a ring, the credit and the budget."""
        if self.world.chance(0.3):
            to = self.pick(self.addresses)
            for _ in range(20):
                program.send(to, self.world.random.randrange(50 * KIB, MAX_INLINE))
            if (receiver := self.slots.get(to)) is not None and self.world.chance(0.5):
                self._later(receiver, lambda: [receiver.receive() for _ in range(20 * receiver.open)])

    def burst(self, program):
        """Short messages, which queue up in the daemon and so share frames."""
        for _ in range(self.pick((3, 12))):
            self.send(program, size=self.world.up_to(FREE_PAYLOAD + 1))

    def last_words(self, program):
        """The process is killed the instant that its latest send returns."""
        sends = [call for call in program.pending() if call.kind == SEND]
        if self.world.chance(0.4):
            program.run(program.die_after(sends[-1] if sends else self.send(program)))

    def probe(self, program):
        program.begin(self.pick((PROBE, CLAIM)), *self._pattern())

    def flush(self, program):
        program.begin(FLUSH)

    def watch(self, program):
        program.begin(WATCH, self.pick(self.addresses))

    def cancel(self, program):
        if calls := [call for call in program.pending() if not call.unseen]:
            program.run(program.cancel(self.pick(calls)))

    def time_out(self, program):
        if calls := program.pending():
            program.run(program.time_out(self.pick(calls)))

    # Faults.

    def _victim(self):
        return self.pick(list(self.slots.values()))

    def _short(self):
        """A time that ends before any peer may be given up."""
        time = min(
            self.world.up_to(self.pick((10 * MILLISECOND, 400 * MILLISECOND, 3 * SECOND))), self._left()
        )
        self._healed_at = max(self._healed_at, self.world.now + time)
        return time

    def _left(self):
        return self._ends_at - self.world.now

    def _pair(self):
        return self.pick(self.cluster.machines).name, self.pick(self.cluster.machines).name

    def kill(self):
        self._victim().kill()

    def close(self):
        program = self._victim()
        program.do(program.run, program.close(abort=self.world.chance(0.3)))

    def stop(self):
        program = self._victim()
        program.stop()
        if self.world.chance(0.7):
            self.world.after(self._short(), program.resume)

    def reset(self):
        daemon = self.pick(self.cluster.machines).daemon
        if daemon.enter() and daemon.links():
            self.pick(daemon.links()).fail("reset")

    def cut(self):
        """One rail or all, in one direction or both."""
        one, other = self._pair()
        rails = range(len(self.world.conditions.rails))
        time = self._short()
        for rail in self.pick((rails, [self.pick(rails)])):
            self.world.cut(one, other, rail, time)
            if self.world.chance(0.5):
                self.world.cut(other, one, rail, time)

    def restart(self):
        self.pick(self.cluster.machines).restart(self._short())

    def crash(self):
        self.pick(self.cluster.machines).crash(self._short(), goodbye=self.world.chance(0.3))

    def shortage(self):
        self.pick(self.cluster.machines).run_short_of_memory(self._short())

    def partition(self):
        """About as long as `peer_timeout`, so that neither side, one or both give up."""
        world = self.world
        one, other = self._pair()
        if one == other:
            return
        self.cluster.ledger.may_lose(one, other)
        time = world.random.randrange(world.conditions.peer_timeout, 7 * world.conditions.peer_timeout // 4)
        self._healed_at = max(self._healed_at, world.now + time)
        for rail in range(len(world.conditions.rails)):
            world.cut(one, other, rail, time)
            world.cut(other, one, rail, time)
        if world.chance(0.5):
            self._ends_at = world.now  # a later fault could make an outage too long for another pair
            world.run_for(time - world.up_to(world.conditions.peer_timeout // 2))
