"""What must hold of a node's own state: bounds at any time, and nothing left over at rest."""

from fabric_core.limits import CREDIT_POOL, FREE_PAYLOAD, MAX_GRANT, NEVER, PROMISED_BYTES
from fabric_core.node.bounce_buffers import least_charge
from fabric_core.node.states import PairState
from simulation.datagrams import DatagramRail
from simulation.world import require


def check_bounds(node, mailbox):
    arena, budget = mailbox.arena, mailbox.outbox.budget
    most = max(PROMISED_BYTES, arena.size // 8) + budget.eager_limit
    require(0 <= budget.size <= most, "promise 6: {} has {} bytes buffered", mailbox.name, budget.size)
    for channel in mailbox.channels.values():
        unasked = channel.receiver.untaken_size - FREE_PAYLOAD * channel.receiver.untaken_count
        within = unasked <= channel.egress.grant.size <= MAX_GRANT
        require(within, "promise 6: {} was sent {} bytes beyond its credit", mailbox.name, unasked)
    extra = arena.charge() - least_charge(arena.size)
    within = extra <= node.settings.memory_per_user // 2 + arena.send_pool.buffer_size
    require(not extra or within, "promise 6: {} has {} bytes of bounce buffers to spare", mailbox.name, extra)


def busy(world):
    """What is still under way in the cluster, if anything. Heartbeats do not count."""
    for machine in world.machines.values():
        daemon = machine.daemon
        if not daemon.alive or daemon.signalled or machine.auditing or daemon.node.releases.due != NEVER:
            return f"{machine.name} has work to do"
        stopped = any(program.stopped for program in machine.programs.values())  # and may hold bounce buffers
        if any(channel.unswept() or not stopped for channel in daemon.node.reaper.watched):
            return f"{machine.name} has channels to clear away"
        for pair in daemon.node.links.pairs():
            unsent = pair.state is PairState.LENT and pair.log.oldest() is not None
            if unsent or pair.state in (PairState.PROPOSED, PairState.DIALLING):
                return f"{machine.name} has work to do for {pair.address}"
        for program in machine.programs.values():
            reading = not program.stopped and not program.gone
            if program.busy() or (reading and program.mailbox().arena.completions.overflow):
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
        counted=program.machine.daemon.node.links.unreceived(mailbox),
        logs=[
            pair.address
            for pair in program.machine.daemon.node.links.pairs()
            if pair.mailbox is mailbox and pair.state is PairState.ENDED
        ],
    )
    outbox, pools = mailbox.outbox, (mailbox.arena.send_pool, mailbox.arena.receive_pool)
    _none_left(
        program,
        sends=outbox.unfinished,
        flushes=len(outbox.flushes.batches) - 1,
        loans=outbox.flushes.current.loans,
        buffered=outbox.budget.count or outbox.budget.size,
        bounce_buffers=sum(pool.claims or pool.charged - len(set(pool.free)) for pool in pools),
    )
    for channel in mailbox.channels.values():
        _none_left(
            f"the channel of {program} with {channel.remote.name}",
            ended=channel.remote.ended,
            unsettled=not (channel.sender.settled() and channel.receiver.settled()),
            on_loan=channel.on_loan(),
            direct=channel.receiver.direct,
        )


def check_empty(daemon):
    """Every endpoint in the cluster has closed."""
    node = daemon.node
    _none_left(
        daemon.name,
        mailboxes=node.mailboxes.by_life,
        names=node.mailboxes.by_name,
        credit=CREDIT_POOL - node.credit.left,
        memory=sum(node.footprints().values()),
    )
    _none_left(daemon.name, pools=node.direct.pools, pairs=node.links.borrowers, loans=daemon.lending.loans)
    for peer in node.peers.values():
        directory = peer.directory
        _none_left(
            f"{daemon.name}, of {peer.name},",
            remotes=directory.remotes,
            names=directory.names,
            egresses=directory.egresses,
            lookups=directory.lookups,
            awaited=sorted(directory.awaited),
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
