"""Snapshots on their own. The stories restart daemons from them at any moment, too."""

from enum import Enum
from pathlib import Path

import pytest

from fabric_core.limits import MIB, MILLISECOND, NEVER, SECOND, STATE_VERSION
from fabric_core.native.fifo import Fifo
from fabric_core.native.memory import Memory, zeroed
from fabric_core.node.driver import Settings
from fabric_core.node.pending import PendingTable
from fabric_core.node.states import OPEN, OVER
from fabric_core.snapshot import HEADER, MAGIC, SnapshotError, restore, snapshot
from fabric_core.snapshot.capture import header_of
from fabric_core.trunk.link import Link
from fabric_core.wire.frames import Frame
from fabric_core.wire.header import ENDED, MESSAGE
from nodefabric._libnf.core import FLUSH
from simulation.cluster import Cluster
from simulation.linked import LinkedStory
from simulation.story import Story
from simulation.world import Conditions, World

# It was written once, from `busy_node`. Never write it again: it stands for daemons that are running.
SAMPLE = Path(__file__).with_name("version-2.snapshot")

# What a snapshot leaves out on purpose, by class. Payloads are left to the stories' checks.
UNSAVED = {
    "Node": "progress doorbells releases reaper accounts _headroom _observer",
    "Peer": "heard_at give_up_at failure observer _progress _headroom _reaper _recent",
    "Directory": "failure due _reaper",
    "Trunk": "_deferral _listed links due _progress _unflushed _ack_requested",
    "Scheduler": "retransmits meters _links _small_link _bulk_senders _bulk_at _short_until",
    "DirectLinks": "lender due _accounts _progress _watched _review_at",
    "Borrower": "logs",
    "Pair": "channel loan rails candidates since pause not_before oldest "
    "_backlog _backlog_size _unread _ring_tail",
    "Mailbox": "stalled unread_answers _recent _reaper",
    "Channel": "on_end",
    "Arena": "written _doorbells",
    "Inbox": "releases",
    "Outbox": "starved",
    "Flushes": "oldest",
    "Batch": "number",
    "Egress": "_withdrawals",
    "RingReader": "_record",
    "RingWriter": "_record _head",
    "Block": "start end",
    "Frame": "start ack context offset count tag credit",
    "Sender": "pushable",
    "Outgoing": "start",
    "Incoming": "start",
    "Stride": "start",
    "Segment": "offset length",
}
# What it keeps in another form.
ESSENCE = {
    ("Flushes", "batches"): lambda batches: list(batches.values()),
    ("BounceBuffers", "free"): sorted,
    ("Sender", "pulled"): lambda queue: {each.message for each in queue.items() if each.served < each.wanted},
    ("Receiver", "accepted"): lambda queue: {each.ticket for each in queue.items() if each.state is not OVER},
}


def compare(old, new, seen, path="node"):
    if isinstance(old, Fifo):
        old, new = old.items(), new.items()
    if isinstance(old, PendingTable):
        old, new = bytes(old.dump()), bytes(new.dump())
    if isinstance(old, dict):
        assert old.keys() == new.keys(), path
        old, new = list(old.values()), [new[key] for key in old]
    assert type(old) is type(new), path
    if isinstance(old, list | tuple):
        for one, other in zip(old, new, strict=True):
            compare(one, other, seen, f"{path}[]")
    elif isinstance(old, int | str | bytes | set | Enum | Settings | None):
        assert old == new, f"{path} is not saved"
    elif id(old) in seen:
        assert seen[id(old)][1] is new, f"{path} has been split in two"
    elif not isinstance(old, Memory):
        seen[id(old)] = old, new
        kind = type(old).__name__
        names = set(dir(old)) - set(UNSAVED.get(kind, "").split())
        names = {name for name in names if not name.startswith("__") and not callable(getattr(old, name))}
        if isinstance(old, Frame):
            assert old.acknowledged or header_of(old)[16:] == header_of(new)[16:], path
            names = {"acknowledged"} if old.acknowledged else names - (set() if new.owner else {"owner"})
        for name in sorted(names):
            essence = ESSENCE.get((kind, name), lambda value: value)
            compare(essence(getattr(old, name)), essence(getattr(new, name)), seen, f"{path}.{name}")


@pytest.mark.slow
def test_snapshot_holds_every_attribute_of_a_node():
    kinds = set()

    def check(old, new, data):
        seen = {}
        compare(old, new, seen)
        kinds.update(type(thing).__name__ for thing, _ in seen.values())

    for seed in range(160):
        story = (LinkedStory if seed % 4 == 3 else Story)(seed)
        story.world.on_restore = check
        story.play(faults=[story.restart, story.restart, story.kill])
    assert kinds >= {
        "Batch",
        "Frame",
        "Incoming",
        "Lookup",
        "Outgoing",
        "Segment",
        "Stride",
        "DirectRing",
        "Log",
    }


def test_records_that_found_the_ring_full_survive_a_restart():
    cluster = Cluster(World(0), 1)
    cluster.world.on_restore = lambda old, new, data: compare(old, new, {})
    (machine,) = cluster.machines
    sender, receiver = cluster.open(machine, "sender"), cluster.open(machine, "receiver")
    receiver.stop()
    cluster.settle([sender.do(sender.send, receiver.address, 4000, tag) for tag in range(65)])
    cluster.settle([sender.do(sender.send, receiver.address, 200, tag) for tag in range(65)])
    assert receiver.mailbox().arena.completions.overflow
    machine.restart(MILLISECOND)
    cluster.finish()


def busy_node():
    """Transfers stalled in both directions, a look-up, a flush, and the last message of a dead sender."""
    world = World(0, Conditions(eager_limit=56))
    cluster = Cluster(world, 2)
    here, there = cluster.machines
    stopped, waiting, dead = (cluster.open(here, name) for name in ("stopped", "waiting", "dead"))
    far = cluster.open(there, "far")
    for program in (stopped, dead):
        program.do(program.send, far.address, 1)
    far.do(far.send, waiting.address, 300, 0, 0, False, False, False)
    cluster.settle()
    stopped.do(stopped.send, far.address, 200, 5)
    stopped.do(stopped.begin, FLUSH)
    stopped.stop()
    far.do(far.receive, None, 5)
    cluster.settle()
    world.cut("n0", "n1", 0, SECOND)
    waiting.do(waiting.receive, None, 0, 0, 300, True)
    waiting.do(waiting.receive, "n1/absent")
    dead.do(dead.send, far.address, 10, 42)
    dead.kill()
    world.run_for(5 * MILLISECOND)
    return here.daemon.node


def memories():
    return {1: {0: zeroed(MIB)}, 2: {0: zeroed(MIB), 1: zeroed(348)}}


class Recorder(Link):
    def __init__(self):
        super().__init__("r0", "tcp", 0, 0)
        self.frames = []

    def write(self, frame):
        self.frames.append((frame.kind, frame.tag, frame.length))

    def flush(self):
        pass


@pytest.mark.parametrize("saved", [SAMPLE.read_bytes, lambda: snapshot(busy_node())], ids=["2", "today"])
def test_restored_node_carries_on(saved):
    node = restore(saved(), Settings(), memories(), 2 * SECOND)
    peer = node.peers["n1"]
    mailboxes = {mailbox.name: mailbox for mailbox in node.mailboxes.by_life.values()}
    assert [name for name, mailbox in mailboxes.items() if mailbox.state is OPEN] == ["stopped", "waiting"]
    outbox = mailboxes["stopped"].outbox
    assert [(each.offset, each.length) for each in outbox.filling.items()] == [(0, 200)]
    assert [batch.loans for batch in outbox.flushes.batches.values()] == [1, 0]
    (channel,) = mailboxes["waiting"].channels.values()
    (incoming,) = channel.receiver.transfers.values()
    assert [(offset, stride.missing) for offset, stride in incoming.strides.items()] == [(0, 300)]
    assert incoming.target is mailboxes["waiting"].arena.regions[1]
    assert list(peer.directory.lookups) == [(1000, "absent")]
    assert 13 * SECOND < peer.give_up_at < 14 * SECOND

    link = Recorder()
    peer.join(link, peer.incarnation, peer.epoch)
    node.flush()
    assert link.frames.index((MESSAGE, 42, 10)) < [kind for kind, *_ in link.frames].index(ENDED)
    assert peer.give_up_at == NEVER


@pytest.mark.parametrize("version", [1, STATE_VERSION + 1])
def test_older_or_newer_version_is_refused_with_both_numbers(version):
    data = HEADER.pack(MAGIC, version, 0) + b"anything"
    with pytest.raises(SnapshotError, match=f"format {version}.*reads formats 2 to {STATE_VERSION}"):
        restore(data, Settings(), {}, 0)


@pytest.mark.parametrize(
    ("spoil", "complaint"), [(lambda data: data[:-1], "checksum"), (lambda data: data[1:], "not a snapshot")]
)
def test_damaged_snapshot_is_refused(spoil, complaint):
    with pytest.raises(SnapshotError, match=complaint):
        restore(spoil(SAMPLE.read_bytes()), Settings(), memories(), 0)


def test_missing_shared_memory_is_named():
    with pytest.raises(SnapshotError, match='region 1 of the endpoint "waiting"'):
        restore(SAMPLE.read_bytes(), Settings(), memories() | {2: {0: zeroed(MIB)}}, 0)
