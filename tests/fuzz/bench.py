"""One node with honest endpoints, for a bad peer or client to be set against."""

from fabric_core.limits import CREDIT_POOL, KIB, MIB, MILLISECOND, SECOND
from fabric_core.native.memory import borrow, zeroed
from fabric_core.node.driver import Settings
from fabric_core.node.node import Node
from nodefabric._libnf.core import ANY, RECEIVE, SEND, Core

UID = 1000
SIZES = (0, 5, 300, 2000, 20 * KIB, 70 * KIB)
REGION = 128 * KIB
PAYLOAD = bytes(range(251)) * 300


class Honest:
    """A correct client. If the node accuses it, or it raises, the bad input has spread."""

    def __init__(self, node, name, patience=SECOND):
        self.mailbox = node.open(UID, 1, name, zeroed(1 * MIB))
        self.region = zeroed(REGION)
        self.mailbox.arena.add_region(1, self.region)
        self.clock = zeroed(8)
        welcome = {"node": node.name, "eager_limit": node.settings.eager_limit, "spin_us": 0}
        self.core = Core(self.mailbox.arena.memory, welcome, patience, clock=self.clock)
        self.core.set_region(1, self.region)

    def start(self, kind, address, memory=None, context=0):
        contact = address and self.core.contact(address)
        if kind == SEND:
            return self.core.send(contact, memory, 0, context)
        return self.core.receive(contact, ANY, context, memory)

    def engage(self, chance, address):
        """Start or give up something with the bad one."""
        match chance.randrange(5):
            case 0 | 1:
                self.start(SEND, address, chance.choice((self.region, *map(zeroed, SIZES))))
            case 2 | 3:
                self.start(
                    RECEIVE, chance.choice((address, None)), chance.choice((self.region, zeroed(REGION)))
                )
            case _ if pending := self.core.pending():
                self.core.cancel(chance.choice(pending), 0)


class Bench:
    def __init__(self, patience=SECOND):
        self.node = Node("a", 1, Settings(eager_limit=4 * KIB, direct_links=2))
        self.victim = Honest(self.node, "victim", patience)
        self.bystander = Honest(self.node, "bystander")

    def run(self, passes=1):
        node = self.node
        for _ in range(passes):
            node.progress.time += MILLISECOND
            for client in (self.victim, self.bystander):
                node.audit(client.mailbox)
            if node.progress.due <= node.progress.now():
                node.tick()
            node.flush()
            for client in (self.victim, self.bystander):
                client.clock.put(0, node.progress.time)
                client.core.poll()

    def check_unharmed(self):
        """With the bad one gone, the others still talk, and then leave nothing behind."""
        for sender, receiver in ((self.victim, self.bystander), (self.bystander, self.victim)):
            sender.start(SEND, receiver.mailbox.name, borrow(PAYLOAD), context=99)
            receive = receiver.start(RECEIVE, sender.mailbox.name, context=99)
            self.run(8)
            assert receive.finished and receive.data == PAYLOAD
        for client in (self.victim, self.bystander):
            for pool in (client.mailbox.arena.send_pool, client.mailbox.arena.receive_pool):
                assert len(set(pool.free)) == len(pool.free) == pool.charged and not pool.claims
            self.node.close(client.mailbox, "it is over")
        for _ in range(3):
            self.node.flush()
            self.node.progress.time += MILLISECOND
            self.node.tick()
        assert not self.node.mailboxes.by_life and self.node.credit.left == CREDIT_POOL
        assert not any(self.node.footprints().values())
