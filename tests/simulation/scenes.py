"""Runs of a fixed shape. Each takes a seed, and returns its world's digest."""

import ctypes

from fabric_core.crypto.constants import DATAGRAM_TRAILER
from fabric_core.limits import KIB, MILLISECOND, NEVER, SECOND
from fabric_core.wire.header import HEADER
from nodefabric._libnf.core import ANY, PROBE
from simulation.cluster import Cluster
from simulation.collectives import collectives as collectives
from simulation.direct import make_unreadable
from simulation.direct import neighbours as neighbours
from simulation.linked import linked as linked
from simulation.story import Story
from simulation.world import Conditions, World, require


def story(seed, trace=None):
    return Story(seed, trace).play()


def _everyone_sends(programs, size):
    return [
        sender.do(sender.send, receiver.address, size(sender, receiver))
        for sender in programs
        for receiver in programs
        if receiver is not sender
    ]


def _all_succeed(calls):
    for call in calls:
        require(call.succeeded(), "{} failed: {}", call, call.request.error)


def crossing_connects(seed, trace=None):
    """Every pair of nodes dials at once, on NICs that read late whatever is too long to go inline."""
    limit = (64, 56 + HEADER + 64 + DATAGRAM_TRAILER)[
        seed % 2
    ]  # the second lies among the datagrams of the messages below
    conditions = Conditions(rails=("ud",), mtu=4 * KIB, inline_limit=limit, lateness=3000, jitter=100)
    cluster = Cluster(World(seed, conditions, trace), 6)
    programs = [cluster.open(machine, "rank") for machine in cluster.machines]
    sends = [send for size in (63, 64, 65, 66) for send in _everyone_sends(programs, lambda *_, n=size: n)]
    cluster.finish()
    _all_succeed(send.taker for send in sends)
    return cluster.world.digest


def late_acks(seed, trace=None):
    """Acks are held up until the frames go out again on another link, whose NIC is slow to read them."""
    world = World(seed, Conditions(rails=("tcp", "tcp"), encrypted=False, lateness=60 * MILLISECOND), trace)
    cluster = Cluster(world, 2)
    sender, receiver = (cluster.open(machine, "rank") for machine in cluster.machines)
    for turn in range(8):
        world.cut("n1", "n0", turn % 2, world.random.randrange(150 * MILLISECOND, 350 * MILLISECOND))
        receive = receiver.do(receiver.receive)
        cluster.settle([sender.do(sender.send, receiver.address, 20 * KIB), receive])
        world.run_for(200 * MILLISECOND)
    cluster.finish()
    return world.digest


def stray_hellos(seed, trace=None):
    """Hellos are lost, repeated, unroutable, and late by a time-out or a life. Probes then find all."""
    conditions = Conditions(rails=("ud",), mtu=4 * KIB, loss=0.2, repeats=0.5, stragglers=0.3, bounces=0.1)
    conditions.peer_timeout = conditions.connect_timeout = 20 * SECOND
    world = World(seed, conditions, trace)
    cluster = Cluster(world, 4)
    for machine in cluster.machines:
        world.run_for(world.up_to(200 * MILLISECOND))
        machine.crash(world.up_to(50 * MILLISECOND))
    world.run_for(4 * SECOND)
    world.calm = True  # but the stragglers are still on their way
    cluster.settle()
    programs = [cluster.open(machine, "rank") for machine in cluster.machines]
    sends = _everyone_sends(programs, lambda *_: world.up_to(10 * KIB))
    world.run_for(5 * SECOND)
    probes = [
        receiver.do(receiver.begin, PROBE, send.program.address)
        for send in sends
        for receiver in programs
        if receiver.address == send.address
    ]
    cluster.finish()
    require([probe.message for probe in probes] == sends, "a probe did not find its message")
    require(any(machine.daemon.rails[0].hub.strays for machine in cluster.machines), "no stray was counted")
    return world.digest


def late_proof(seed, trace=None):
    """A daemon's last handshake is held up until its successor has joined."""
    world = World(seed, Conditions(rails=("tcp", "tcp"), delay=500), trace)
    cluster = Cluster(world, 2)
    world.run_for(2500)
    world.cut("n1", "n0", 1, 500 * MILLISECOND)
    world.run_for(2000)
    cluster.machines[1].crash(MILLISECOND)
    world.run_for(200 * MILLISECOND)
    cluster.ledger.forget_excuses()
    _everyone_sends([cluster.open(machine, "rank") for machine in cluster.machines], lambda *_: 1)
    world.run_for(SECOND)
    cluster.finish()
    return world.digest


def interrupted(seed, trace=None):
    """Receives into shared memory time out while a NIC writes to them, at sizes from nothing up."""
    world = World(seed, Conditions(rails=("rc", "rc"), encrypted=False, lateness=2000), trace)
    cluster = Cluster(world, 2)
    sender, receiver = (cluster.open(machine, "rank") for machine in cluster.machines)
    for size in (0, 1, 16 * KIB, 16 * KIB + 1, 100 * KIB, 200 * KIB):
        sender.do(sender.send, receiver.address, size, 0, 0, world.chance(0.5), True, False)
        cluster.settle()
        receive = receiver.do(receiver.receive, None, 0, 0, size, True)
        world.run_for(world.random.randrange(3000))
        receiver.do(receiver.run, receiver.time_out(receive))
        cluster.settle([receive])
        if not receive.succeeded():
            cluster.settle([receiver.do(receiver.receive)])
    cluster.finish()
    return world.digest


def stopped_senders(seed, trace=None):
    """Stopped senders claim all of a receiver's bounce buffers. The healthy ones still get through."""
    world = World(seed, Conditions(eager_limit=0, memory_per_user=(NEVER, 0)[seed % 2]), trace)
    cluster = Cluster(world, 2)
    here, there = cluster.machines
    receiver = cluster.open(there, "receiver")
    senders = [cluster.open(here, f"sender{number}") for number in range(26)]
    sends = [sender.do(sender.send, receiver.address, 40 * KIB) for sender in senders]
    cluster.settle()
    for sender in senders[:20]:
        sender.stop()
    receives = [receiver.do(receiver.receive, sender.address) for sender in senders]
    cluster.settle(receives[20:])
    cluster.finish()
    _all_succeed(sends + receives)
    return world.digest


def retries(seed, trace=None):
    """Sends time out and are tried again, while their receiver is stopped or the link is down."""
    world = World(seed, Conditions(eager_limit=16 * KIB), trace)
    cluster = Cluster(world, 2)
    sender, receiver = (cluster.open(machine, "rank") for machine in cluster.machines)
    cluster.settle([sender.do(sender.send, receiver.address, 1), receiver.do(receiver.receive)])
    receiver.stop()
    cluster.settle([sender.do(sender.send, receiver.address, 16_000) for _ in range(16)])
    cluster.settle([sender.do(sender.send, receiver.address, 200) for _ in range(80)])
    overflow = receiver.mailbox().arena.completions.overflow
    (channel,) = sender.mailbox().channels.values()
    before = sum(block.end - block.start for block in overflow)
    require(before, "the ring is not full")
    if seed % 2:
        sender.machine.daemon.enter()
        sender.machine.daemon.links()[0].fail("reset")
        world.cut("n0", "n1", 0, SECOND)
    for _ in range(100):
        sends = [sender.do(sender.send, receiver.address, 17 * KIB) for _ in range(3)]
        world.run_for(world.up_to(500))
        for send in sends:
            sender.do(sender.run, sender.time_out(send))
        world.run_for(500)
        grown = sum(block.end - block.start for block in overflow) - before
        queued = channel.egress.lane.frames.count
        require(not grown and queued < 150, "promise 6: {} bytes and {} frames are kept", grown, queued)
    cluster.finish()
    return world.digest


def _acquainted(world, senders=1):
    """A receiver on one node, and senders on the other that it has heard from."""
    cluster = Cluster(world, 2)
    receiver = cluster.open(cluster.machines[1], "sink")
    programs = [cluster.open(cluster.machines[0], f"source{number}") for number in range(senders)]
    for sender in programs:
        cluster.settle([sender.do(sender.send, receiver.address, 1), receiver.do(receiver.receive)])
    return cluster, receiver, *programs


def taken_back(seed, trace=None):
    """Large sends are cancelled or time out while a window of receives matches them. None notices."""
    world = World(seed, Conditions(eager_limit=KIB, sloth=200), trace)
    cluster, receiver, *senders = _acquainted(world, 2)
    pick = world.random.choice
    receives = [receiver.do(receiver.receive, None, 0, 0, pick((None, 200 * KIB))) for _ in range(20)]
    for _ in range(20):
        sender, timed = pick(senders), world.chance(0.5)
        send = sender.do(
            sender.send, receiver.address, pick((8, 20 * KIB, 150 * KIB)), 0, 0, False, False, timed
        )
        if world.chance(0.5):
            world.after(
                world.up_to(1500), sender.do, sender.run, pick((sender.cancel, sender.time_out))(send)
            )
        world.run_for(world.up_to(300))
    cluster.finish()
    _all_succeed(call for call in receives if not call.given_up)
    return world.digest


def ahead(seed, trace=None):
    """A sender is far past its budget. The payloads are pushed, across accepts, declines and give-ups."""
    world = World(seed, Conditions(eager_limit=20 * KIB, sloth=200), trace)
    cluster, receiver, remote = _acquainted(world)
    pick = world.random.choice
    sender = pick((remote, cluster.open(receiver.machine, "near")))
    sizes = [20 * KIB] * 60 + [pick((0, 8, 300, 20 * KIB, 20 * KIB)) for _ in range(200)]
    for tag, size in enumerate(sizes):
        sender.do(sender.send, receiver.address, size, tag, 0, False, False, False)
    if world.chance(0.3):
        sender.do(sender.run, sender.close())
    for _ in sizes:
        room, in_place = pick((None, 20 * KIB, 20 * KIB, 100)), world.chance(0.2)
        call = receiver.do(receiver.receive, None, ANY, 0, room, in_place and room is not None)
        if call and world.chance(0.1):
            world.after(world.up_to(200), receiver.do, receiver.run, receiver.time_out(call))
        if world.chance(0.005):
            pick((sender, receiver)).machine.restart(MILLISECOND)
        world.run_for(world.up_to(pick((10, 400))))
    cluster.finish()
    return world.digest


def routes(seed, trace=None):
    """Local senders change between direct rings and the daemon, beside a remote one. One is killed."""
    world = World(seed, Conditions(eager_limit=20 * KIB, direct_rings=32, sloth=300), trace)
    cluster, receiver, remote = _acquainted(world)
    senders = [remote, *(cluster.open(receiver.machine, name) for name in ("near", "dropped"))]
    pick = world.random.choice
    for _ in range(120):
        sender = pick(senders)
        send = sender.do(sender.send, receiver.address, pick((8, 8, 8, 7 * KIB, 10 * KIB, 50 * KIB)))
        if send and world.chance(0.1):
            world.after(world.up_to(500), sender.do, sender.run, sender.time_out(send))
        if world.chance(0.8):
            receiver.do(receiver.receive, None, 0, 0, pick((None, 60 * KIB)))
        if world.chance(0.02):
            pick((senders[-1].kill, lambda: receiver.machine.restart(MILLISECOND)))()
        if world.chance(0.02):
            make_unreadable(sender, receiver)
        world.run_for(world.up_to(400))
    cluster.finish()
    require(receiver.machine.daemon.node.direct.report()["messages"], "no message took a direct ring")
    return world.digest


def new_life(seed, trace=None):
    """A peer, or its whole daemon, is started anew while a program is busy elsewhere and reads no news."""
    world = World(seed, trace=trace)
    cluster, first, busy = _acquainted(world)
    cluster.settle()
    busy.stop()
    first.machine.crash(MILLISECOND) if world.chance(0.5) else first.kill()
    world.run_for(MILLISECOND)
    cluster.settle()
    second = cluster.open(first.machine, first.name)
    busy.stopped = False
    if world.chance(0.5):
        calls = [
            busy.do(busy.send, second.address, world.random.choice((8, 200 * KIB))),
            second.do(second.receive),
        ]
    else:
        calls = [busy.do(busy.receive, second.address), second.do(second.send, busy.address, 8)]
    busy.resume()
    cluster.settle(calls)
    _all_succeed(calls)
    cluster.finish()
    return world.digest


def starved(seed, trace=None):
    """Half of a receiver's allocations fail while messages arrive. It needs the library's test build."""
    world = World(seed, Conditions(eager_limit=20 * KIB), trace)
    cluster, receiver, sender = _acquainted(world)
    library = ctypes.CDLL(None)
    ctypes.c_uint64.in_dll(library, "chance_state").value = seed << 32
    receiver.failing = ctypes.c_int.in_dll(library, "failing_percent")
    sends = []
    for _ in range(40):
        size = world.random.choice((8, 10 * KIB, 100 * KIB))
        sends.append(sender.do(sender.send, receiver.address, size, 0, 0, False, False, False))
        if world.chance(0.5):
            receiver.do(receiver.receive, None, 0, 0, 101 * KIB)
        world.run_for(world.up_to(500))
    cluster.settle()
    cluster.finish()
    _all_succeed([*sends, *(send.taker for send in sends)])
    return world.digest


def crowd(seed, trace=None):
    """All nodes start, and all endpoints open, send and receive, in the same instant.

    Each endpoint sends to one other, and between them those of a node reach every node.
    """
    nodes, endpoints = 64, 96
    conditions = Conditions(rails=(("tcp", "ud")[seed % 2],), mtu=1 * KIB, listed=False, jitter=500)
    conditions.lateness = conditions.sloth = 500
    conditions.peer_timeout = 10 * SECOND
    world = World(seed, conditions, trace)
    cluster = Cluster(world, nodes)
    grid = [
        [cluster.open(machine, f"rank{rank}") for rank in range(endpoints)] for machine in cluster.machines
    ]
    calls = []
    for node, programs in enumerate(grid):
        for rank, sender in enumerate(programs):
            receiver = grid[(node + rank) % nodes][(rank + 1) % endpoints]
            calls.append(sender.do(sender.send, receiver.address, world.up_to(2 * KIB)))
            calls.append(receiver.do(receiver.receive, sender.address))
    cluster.settle(calls)
    _all_succeed(calls)
    cluster.finish()
    return world.digest
