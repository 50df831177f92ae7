"""Runs of a fixed shape. Each takes a seed, and returns its world's digest."""

from fabric_core.client.requests import PROBING
from fabric_core.limits import KIB, MILLISECOND, SECOND
from fabric_core.wire.frames import HEADER
from simulation.cluster import Cluster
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
    limit = (64, 56 + HEADER + 64)[seed % 2]  # the second lies among the datagrams of the messages below
    conditions = Conditions(rails=("ud",), mtu=4 * KIB, inline_limit=limit, lateness=3000, jitter=100)
    cluster = Cluster(World(seed, conditions, trace), 6)
    programs = [cluster.open(machine, "rank") for machine in cluster.machines]
    sends = [send for size in (63, 64, 65, 66) for send in _everyone_sends(programs, lambda *_, n=size: n)]
    cluster.finish()
    _all_succeed(send.taker for send in sends)
    return cluster.world.digest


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
        receiver.do(receiver.begin, PROBING, send.program.address)
        for send in sends
        for receiver in programs
        if receiver.address == send.address
    ]
    cluster.finish()
    require([probe.message for probe in probes] == sends, "a probe did not find its message")
    require(any(machine.daemon.rails[0].hub.strays for machine in cluster.machines), "no stray was counted")
    return world.digest


def crowd(seed, trace=None, nodes=64, endpoints=96):
    """All nodes start, and all endpoints open, send and receive, in the same instant.

    Each endpoint sends to one other, and between them those of a node reach every node.
    """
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
