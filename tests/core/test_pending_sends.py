"""A node with very many pending sends, driven by bare records: no event may deal with them all at once."""

import gc

import pytest

from fabric_core.errors import ProtocolError
from fabric_core.limits import MIB, MILLISECOND
from fabric_core.native.memory import zeroed
from fabric_core.node.driver import Settings
from fabric_core.node.node import Node
from fabric_core.ring import layout
from fabric_core.ring import records as r
from fabric_core.ring.ring import RingReader, RingWriter
from fabric_core.snapshot import restore, snapshot

COUNT = 3000
SETTINGS = Settings(sweep_slice=100)


class Client:
    def __init__(self, node, name):
        self.node = node
        self.memory = zeroed(MIB)
        self.life = node.open(1000, 1, name, self.memory).life
        self.mailbox.arena.add_region(1, zeroed(MIB))
        self.writer = RingWriter(self.memory, layout.SUBMISSION_WORDS, layout.SUBMISSION_RING)
        self.reader = RingReader(self.memory, layout.COMPLETION_WORDS, layout.COMPLETION_RING)

    @property
    def mailbox(self):
        return self.node.mailboxes.by_life[self.life]

    def tell(self, kind, handle=0, message=0, text="", **fields):
        record = self.writer.start(kind, handle, message)
        for name, value in fields.items():
            setattr(record, name, value)
        self.writer.put_text(text)
        self.node.serve(self.mailbox)
        self.node.flush()

    def hear(self):
        heard = []
        while (record := self.reader.next()) is not None:
            heard.append((record.kind, record.message, record.flags, record.handle))
            if self.reader.release():
                self.tell(r.ROOM)
        return heard


@pytest.fixture
def pair():
    """A sender with COUNT offers, and a receiver that has read them."""
    node = Node("a", 1, SETTINGS)
    sender, receiver = Client(node, "sender"), Client(node, "receiver")
    sender.tell(r.BIND, text="receiver")
    ((*_, sender.handle),) = sender.hear()
    for message in range(2, 2 * COUNT + 1, 2):
        sender.tell(r.OFFER, sender.handle, message, size=100_000, flags=r.TIMED * (message == 2))
    (*_, receiver.handle), *receiver.offers = receiver.hear()
    return sender, receiver


def pass_time(node):
    node.progress.time += MILLISECOND
    node.tick()
    node.flush()


@pytest.mark.parametrize("ending", ["dies", "closes and dies"])
@pytest.mark.parametrize("who", ["sender", "receiver"])
def test_death_is_cleared_up_in_slices_and_the_survivor_hears_of_every_send(pair, who, ending):
    dead, survivor = pair if who == "sender" else reversed(pair)
    if ending != "dies":
        dead.tell(r.CLOSE)
    dead.node.close(dead.mailbox, "it died")
    ended = []
    for _ in range(2 * COUNT // SETTINGS.sweep_slice + 5):
        pass_time(dead.node)
        news = [(message, flags) for kind, message, flags, _ in survivor.hear() if kind != r.ENDED]
        assert len(news) <= 3 * SETTINGS.sweep_slice
        ended += news
    assert len(ended) == COUNT and ended == sorted(ended) and all(flags & r.FAILED for _, flags in ended)
    assert not survivor.mailbox.channels and list(dead.node.mailboxes.by_life) == [survivor.life]


def test_flush_cancel_free_and_restart_make_no_object_for_each_send(pair):
    sender, receiver = pair
    gc.collect()
    before = len(gc.get_objects())
    sender.tell(r.FLUSH, message=7)
    sender.tell(r.WITHDRAW, sender.handle, COUNT)
    sender.tell(r.FREE, shared_offset=1 << r.OFFSET_BITS)
    memories = {client.life: {0: client.memory, **client.mailbox.arena.regions} for client in pair}
    sender.node = receiver.node = restore(snapshot(sender.node), SETTINGS, memories, 0)
    assert len(gc.get_objects()) - before < COUNT // 4

    sender.tell(r.OFFER, sender.handle, 4 * COUNT, size=100_000)  # the flush does not wait for this one
    for _, ticket, *_ in reversed(receiver.offers):
        assert r.ECHO not in [kind for kind, *_ in sender.hear()]
        receiver.tell(r.DECLINE, receiver.handle, ticket)
    assert [heard[:2] for heard in sender.hear()] == [(r.SENT, 2), (r.ECHO, 7)]


def test_answer_that_names_no_handle_is_an_error_and_not_ignored(pair):
    _, receiver = pair
    with pytest.raises(ProtocolError, match="no handle"):
        receiver.tell(r.ACCEPT, 0, receiver.offers[0][1])


def test_time_limit_of_a_send_reaches_its_receiver(pair):
    assert [flags for _, _, flags, _ in pair[1].offers[:2]] == [r.TIMED, 0]


@pytest.mark.parametrize("filled", [0, 1])
@pytest.mark.parametrize("redirected", [False, True])
def test_withdrawal_says_whether_the_shared_buffer_was_written(pair, filled, redirected):
    sender, receiver = pair
    ticket = receiver.offers[0][1]
    receiver.tell(r.ACCEPT, receiver.handle, ticket, flags=r.SHARED, shared_offset=1 << r.OFFSET_BITS)
    for _ in range(filled):
        sender.tell(r.FILLED)
    if redirected:
        receiver.tell(r.REDIRECT, receiver.handle, ticket)
    sender.tell(r.WITHDRAW, sender.handle, 2)
    assert receiver.hear() == [(r.WITHDRAW, ticket, r.REFUSED | r.TOUCHED * filled, 0)]
