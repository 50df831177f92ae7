"""What must hold of a node's own state: bounds at any time, and nothing left over at rest."""

from fabric_core.limits import NEVER
from fabric_core.node.credits import FREE_PAYLOAD, MAX_GRANT
from fabric_core.node.state import CREDIT_POOL
from fabric_core.ring.layout import PROMISED_BYTES
from simulation.datagrams import DatagramRail
from simulation.world import require


def check_bounds(mailbox):
    buffered = mailbox.buffered_bytes - mailbox.refunded_bytes
    budget = max(PROMISED_BYTES, mailbox.arena_size // 8) + mailbox.eager_limit
    require(0 <= buffered <= budget, "promise 6: {} has {} bytes buffered", mailbox.name, buffered)
    for channel in mailbox.channels.values():
        unasked = channel.untaken_bytes - FREE_PAYLOAD * channel.untaken_count
        within = unasked <= channel.presence.granted <= MAX_GRANT
        require(within, "promise 6: {} was sent {} bytes beyond its credit", mailbox.name, unasked)


def busy(world):
    """What is still under way in the cluster, if anything. Heartbeats do not count."""
    for machine in world.machines.values():
        daemon = machine.daemon
        if not daemon.alive or daemon.rung or machine.auditing or daemon.node.home.release_at != NEVER:
            return f"{machine.name} has work to do"
        for program in machine.programs.values():
            if program.busy():
                return f"{program} has work to do"
        for peer in daemon.node.peers.values():
            if waiting := _unsettled(daemon.node, peer, world.machines[peer.name].daemon.node):
                return f"{machine.name} {waiting} {peer.name}"
    return ""


def _unsettled(node, peer, other):
    theirs = other.standing(node.name)
    if (peer.incarnation, peer.epoch) != (other.incarnation, theirs.epoch) or not peer.trunk.links:
        return "has not joined"
    if not all(frame.acknowledged and not frame.readers for frame in peer.trunk.scheduler.pending()):
        return "has frames for"
    return ""


def _none_left(subject, **things):
    for name, thing in things.items():
        require(not thing, "leak: {} is left with {} = {}", subject, name, thing)


def check_idle(program):
    """Every request has finished, and every message is received."""
    mailbox = program.mailbox()
    _none_left(
        program,
        requests=program.core.pending(),
        unexpected=program.core.unexpected(),
        outgoing=mailbox.outgoing,
        incoming=mailbox.incoming,
        shelved=mailbox.unpulled.count or mailbox.unaccepted.count,
        batches=mailbox.batches.count,
        loans=mailbox.batch and mailbox.batch.loans,
        buffered_count=mailbox.buffered_count - mailbox.refunded_count,
        buffered_bytes=mailbox.buffered_bytes - mailbox.refunded_bytes,
        send_pieces=mailbox.send_reserve.count - len(set(mailbox.send_reserve.free)),
        receive_pieces=mailbox.receive_reserve.count - len(set(mailbox.receive_reserve.free)),
    )
    for channel in mailbox.channels.values():
        _none_left(
            f"the channel of {program} with {channel.remote.name}",
            ended=channel.remote.ended,
            untaken=channel.untaken_count,
            pieces=channel.inflow.pieces or channel.outflow.pieces,
            direct=channel.inflow.direct,
        )


def check_empty(daemon):
    """Every endpoint in the cluster has closed."""
    home = daemon.node.home
    _none_left(daemon.name, mailboxes=home.mailboxes, names=home.names, credit=CREDIT_POOL - home.credit_pool)
    for peer in home.peers.values():
        _none_left(
            f"{daemon.name}, of {peer.name},",
            remotes=peer.remotes,
            names=peer.names,
            presences=peer.presences,
            lookups=peer.lookups,
            curious=sorted(peer.curious),
            strays=peer.strays,
            early=peer.trunk.ordered.early or peer.trunk.chunks.early,
        )


def check_pools(world):
    """Closes every hub, whose NIC must then give each buffer back once."""
    daemons = [machine.daemon for machine in world.machines.values()]
    rails = [rail for daemon in daemons for rail in daemon.rails if isinstance(rail, DatagramRail)]
    for daemon in daemons:
        daemon.alive = False
    for rail in rails:
        rail.hub.close("the run is over")
    world.run_for(world.conditions.lateness)
    for rail in rails:
        _none_left(rail.daemon.name, buffers=rail.pool.capacity - rail.pool.free)
