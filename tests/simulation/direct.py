"""What a receiver meets on its own node, besides honest writers of direct rings."""

import ctypes

from fabric_core.limits import KIB, MIB, NEVER
from fabric_core.native.memory import borrow
from fabric_core.ring.layout import DIRECT_HEADER, DIRECT_RING, DIRECT_SLOT, HEAD, TAIL
from nodefabric import PeerLost
from simulation.cluster import Cluster
from simulation.programs import UID
from simulation.world import Conditions, World, require

READABLE = 384  # the word of a ring's header that says whether its writer's memory can be read
SECRET_ADDRESS = 400
ASIDE = 7  # the context of the messages that the ledger is not told of


def neighbours(seed, trace=None):
    """One sender cannot be read from, one dies in mid-write, one corrupts its ring, and one is another
    user. The daemon counts all that waits, and keeps to its limits."""
    cap, memory = ((32, NEVER), (32, NEVER), (2, NEVER), (32, MIB))[seed % 4]
    conditions = Conditions(eager_limit=20 * KIB, direct_rings=cap, memory_per_user=memory, sloth=200)
    world = World(seed, conditions, trace)
    cluster = Cluster(world, 1)
    machine, pick = cluster.machines[0], world.random.choice
    receiver, private, torn, vandal = (cluster.open(machine, name) for name in "abcd")
    stranger = cluster.open(machine, "stranger", uid=UID + 1)
    cluster.settle()

    def traffic():
        for _ in range(25):
            sender = pick((private, torn))
            sender.do(sender.send, receiver.address, pick((8, 8, 3 * KIB, 50 * KIB)))
            vandal.do(_send_aside, vandal, receiver)
            if world.chance(0.7):
                receiver.do(receiver.receive, None, 0, 0, pick((None, 60 * KIB)))
            world.run_for(world.up_to(400))

    traffic()
    cluster.settle()
    _check_accounts(receiver)
    refused = stranger.do(_send_aside, stranger, receiver)
    pool = machine.daemon.node.direct.pools[UID].memory
    offsets = {ring.source: offset for offset, ring in _rings_to(receiver).items()}
    if private.address in offsets:
        pool.put(offsets[private.address] + READABLE, 0)
    if torn.address in offsets:
        torn.do(torn.send, receiver.address, 8)
        _write_half(world, pool, offsets[torn.address])
    torn.kill()
    if vandal.address in offsets:
        vandal.corrupt = True
        pool.put(offsets[vandal.address] + TAIL, world.random.getrandbits(40) + (1 << 40))
        receiver.ring()
        cluster.settle()
    traffic()
    world.run_until(lambda: not refused.finished and "another user's send")
    require(isinstance(refused.error, PeerLost), "another user reached {}", receiver)
    require(vandal.gone == vandal.corrupt, "the writer of a corrupt ring lives on")
    for program in (stranger, vandal):
        program.kill()
    cluster.discard(ASIDE)
    cluster.finish()
    return world.digest


def make_unreadable(sender, receiver):
    """Change the sender's secret, so that the receiver's next read of its memory fails."""
    if sender.gone or not receiver.machine.daemon.alive:
        return
    pool = receiver.machine.daemon.node.direct.pools[UID].memory
    for offset, ring in _rings_to(receiver).items():
        if ring.source == sender.address and (address := pool.get(offset + SECRET_ADDRESS)):
            ctypes.c_int64.from_address(address).value += 2


def _send_aside(sender, receiver):
    return sender.core.send(sender.core.contact(receiver.address), b"aside", 0, ASIDE)


def _rings_to(receiver):
    rings = receiver.machine.daemon.node.direct.pools[UID].rings
    return {offset: ring for offset, ring in rings.items() if ring.reader.mailbox is receiver.mailbox()}


def _write_half(world, pool, offset):
    """Fill the ring's free bytes with noise, and leave its tail where it is."""
    head, tail = pool.get(offset + HEAD), pool.get(offset + TAIL)
    start = tail % DIRECT_RING
    size = min(DIRECT_RING - (tail - head), DIRECT_RING - start)
    pool.copy(offset + DIRECT_HEADER + start, borrow(world.random.randbytes(size)), 0, size)


def _check_accounts(receiver):
    node, conditions = receiver.machine.daemon.node, receiver.world.conditions
    sources = [ring.source for ring in _rings_to(receiver).values()]
    expected = min(3, conditions.direct_rings) if conditions.memory_per_user == NEVER else 0
    require(len(sources) == expected, "the rings are from {}", sources)

    pool, other = node.direct.pools[UID], node.direct.pools[UID + 1]
    require(pool.memory is not other.memory, "two users share a pool")
    arenas = [each.arena.charge() for each in node.mailboxes.by_life.values() if each.uid == UID]
    charged = node.accounts[UID].used - sum(arenas)
    require(charged == len(pool.rings) * DIRECT_SLOT, "the user is charged {} bytes for rings", charged)

    waiting, shown = len(receiver.core.unexpected()), node.unexpected(receiver.mailbox())
    require(waiting == shown, "status shows {} unexpected messages of {}", shown, waiting)
