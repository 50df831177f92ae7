"""What fabricd does around a node: passes, doorbells, dialling, and stopping and starting."""

from fabric_core.crypto.policy import OFF, REQUIRED
from fabric_core.limits import MILLISECOND, NEVER
from fabric_core.node.driver import Observer, Settings
from fabric_core.node.node import Node
from fabric_core.node.states import DETACHED
from fabric_core.ring.layout import LOGS_REGION, POOL_REGION
from fabric_core.snapshot import restore, snapshot
from fabric_core.trunk.constants import ACK_PAUSE
from fabric_core.wire.handshake import Greeting
from simulation import invariants
from simulation.datagrams import DatagramRail
from simulation.lending import Lending
from simulation.streams import Connection, StreamRail
from simulation.world import Violation, require

FIRST_REDIAL = 2 * MILLISECOND
LAST_REDIAL = 150 * MILLISECOND


class Machine:
    """What outlasts a daemon's process: its name, its programs, and what they wait to ask of it."""

    def __init__(self, world, ledger, name):
        self.world = world
        self.ledger = ledger
        self.name = name
        self.programs = {}  # by life
        self.neighbours = {}  # the nodes to dial, as an ordered set
        self.daemon = None
        self.auditing = set()  # lives
        self.short_until = 0
        self._requests = []
        world.machines[name] = self

    def settings(self):
        conditions = self.world.conditions
        limits = conditions.memory_per_user, conditions.sweep_slice
        return Settings(
            conditions.eager_limit,
            conditions.peer_timeout,
            conditions.first_seq,
            *limits,
            conditions.direct_rings,
            conditions.direct_links,
        )

    def run_short_of_memory(self, time):
        self.world.log("{} is short of memory", self.name)
        self.short_until = self.world.now + time
        self.ask(lambda node: node.short_of_memory())

    def boot(self):
        if self.world.conditions.listed:
            self.neighbours = dict.fromkeys(name for name in self.world.machines if name != self.name)
        self._run(Node(self.name, self.world.random.getrandbits(62) | 1, self.settings()))

    def _run(self, node):
        self.world.log("{} starts", self.name)
        self.daemon = Daemon(self, node)
        requests, self._requests = self._requests, []
        for request in requests:
            request(node)

    def ask(self, request):
        """Call `request(node)` as the control socket would: now, or once a daemon runs again."""
        if self.daemon.enter():
            request(self.daemon.node)
        else:
            self._requests.append(request)

    def expect_receipts(self, life):
        """A client signals no doorbell for receipts, so a daemon collects them later, on a timer."""
        if life not in self.auditing:
            self.auditing.add(life)
            self.world.after(
                self.world.up_to(2 * MILLISECOND), self.ask, lambda node: self._audit(node, life)
            )

    def _audit(self, node, life):
        self.auditing.remove(life)
        if life in self.programs:
            node.audit(node.mailboxes.by_life[life])
            self.daemon.ring(life)

    def crash(self, downtime, goodbye=False):
        """The daemon dies, or is stopped, and another is started anew."""
        daemon = self.daemon
        if not daemon.enter():
            return
        self.world.log("{} goes down", self.name)
        self.ledger.node_down(self.name)
        if goodbye:
            daemon.node.say_goodbye()
            daemon.node.flush()
        daemon.exit()
        programs, self.programs = self.programs, {}
        for program in programs.values():
            program.lose_daemon()
        self.world.after(downtime, self.boot)

    def restart(self, downtime):
        """The daemon is replaced in place."""
        daemon = self.daemon
        if daemon.enter():
            self.world.log("{} is saved", self.name)
            data = snapshot(daemon.node)
            daemon.exit()
            self.world.after(downtime, self._resume, daemon.node, data)

    def _resume(self, old, data):
        arenas = [mailbox.arena for mailbox in old.mailboxes.by_life.values()]
        memories = {arena.life: {0: arena.memory, **arena.regions} for arena in arenas}
        for pool in old.direct.pools.values():
            for life in pool.members:
                memories[life][POOL_REGION] = pool.memory
        for life, borrower in old.links.borrowers.items():
            memories[life] |= {LOGS_REGION: borrower.logs} if borrower.logs else {}
        node = restore(data, self.settings(), memories, self.world.now)
        self.world.on_restore(old, node, data)
        self._run(node)


class Daemon(Observer):
    """One process. It sleeps as soon as it may, so a wake-up that the core forgets is a hang."""

    def __init__(self, machine, node):
        self.machine = machine
        self.world = world = machine.world
        self.name = machine.name
        self.node = node
        self.alive = True
        self.rails = [
            DatagramRail(self, number) if kind == "ud" else StreamRail(self, number, kind)
            for number, kind in enumerate(world.conditions.rails)
        ]
        self.signalled = dict.fromkeys(machine.programs)  # lives whose submit rings want a look
        self.scheduled = False
        self._alarm = NEVER
        self._dialling = set()
        self.lending = Lending(self)
        node.progress.defers_acks = True
        node.observe(self)
        self.enter()
        for life in machine.programs:
            node.mailboxes.by_life[life].arena.writer()
        for peer in machine.neighbours:
            self._connect(peer)

    def enter(self):
        """Whoever touches the node calls this first. False if the process is gone."""
        if self.alive:
            self.node.progress.time = self.world.now
            if not self.scheduled:
                self.scheduled = True
                self.world.after(self.world.up_to(self.world.conditions.sloth), self._pass)
        return self.alive

    def exit(self):
        self.alive = False
        for pair in list(self.lending.loans):
            self.lending.shut(pair, "the daemon is gone")
        for link in self.links():
            if isinstance(link, Connection):
                link.socket.close()

    def links(self):
        peers = self.node.peers.values()
        return [link for peer in peers if peer.name != self.name for link in peer.trunk.links]

    def ring(self, life):
        self.signalled[life] = None
        self.enter()

    def _pass(self):
        if not self.alive:
            return
        node = self.node
        now = node.progress.time = self.world.now
        signalled, self.signalled = self.signalled, {}
        for life in signalled:
            self._serve(life)
        if node.progress.due <= now:
            node.tick()
        node.progress.send_acks(now - ACK_PAUSE)
        node.flush()
        while life := node.doorbells.next():
            mailbox = node.mailboxes.by_life[life]
            invariants.check_bounds(node, mailbox)
            if mailbox.violation:
                require(self.machine.programs[life].corrupt, "an honest client sent {}", mailbox.violation)
                self.machine.programs[life].kill()
            elif mailbox.arena.completions.take_sleeper():
                self.machine.programs[mailbox.life].ring()
        self.scheduled = False
        if self.signalled:
            self.enter()
        due = min(node.progress.due, node.progress.deferred_at + ACK_PAUSE)
        if due < self._alarm:
            self._alarm = due
            self.world.at(self._alarm, self._wake)

    def _serve(self, life):
        mailbox = self.node.mailboxes.by_life.get(life)
        if mailbox is not None and mailbox.state is not DETACHED:
            self.node.serve(mailbox)
            if mailbox.stalled:
                self.machine.expect_receipts(life)
            elif not mailbox.arena.submissions.mark_asleep():
                self.signalled[life] = None

    def _wake(self):
        if self.world.now >= self._alarm:
            self._alarm = NEVER
            self.enter()

    # Dialling.

    def _connect(self, peer):
        for rail in self.rails:
            if (peer, rail.number) not in self._dialling:
                self._dialling.add((peer, rail.number))
                self.world.after(self.world.up_to(FIRST_REDIAL), self._dial, peer, rail, FIRST_REDIAL)

    def _dial(self, peer, rail, pause):
        if not self.alive:
            return
        if any(link.rail == f"r{rail.number}" for link in self.node.peer(peer).trunk.links):
            self._dialling.remove((peer, rail.number))
            return
        self.enter()
        wait = pause // 2 + self.world.up_to(pause // 2)
        rail.dial(peer, lambda _: self.world.after(wait, self._dial, peer, rail, min(4 * pause, LAST_REDIAL)))

    def greeting(self, peer, rail):
        standing = self.node.standing(peer)
        policy = REQUIRED if self.world.conditions.encrypted else OFF
        return Greeting(standing, peer, f"r{rail}", 0, self.world.random.randbytes(16), encryption=policy)

    # As the host of a handshake.

    def greet(self, theirs):
        return self.greeting(theirs.standing.node, int(theirs.rail[1:]))

    def generation(self):
        return self.node.generation

    def admit(self, agreement, link, generation):
        link.lends = link.kind == "tcp"
        refusal = self.node.admit(agreement, link, generation)
        self.world.log(
            "{} admits {} on {}: {}", self.name, agreement.theirs.standing, link.rail, refusal or "yes"
        )
        return refusal

    def refused(self, destination, reason):
        raise Violation(f"{self.name} refused an honest handshake: {reason}")

    # As the node's observer.

    def wanted(self, peer_name):
        self.machine.neighbours[peer_name] = None
        self._connect(peer_name)

    def link_lost(self, peer_name, link):
        self.world.log("{} loses {} on {}: {}", self.name, peer_name, link.rail, link.failure)
        require("broke the protocol" not in link.failure, "an honest peer was accused: {}", link.failure)
        self.wanted(peer_name)

    def can_allocate(self, size):
        return self.world.now >= self.machine.short_until

    def peer_lost(self, peer_name, reason):
        self.world.log("{} gives {} up: {}", self.name, peer_name, reason)
        self.machine.ledger.gave_up(self.name, peer_name, reason)
