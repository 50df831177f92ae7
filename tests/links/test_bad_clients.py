"""A client that breaks the rules of its direct links is closed, with the cause, and harms nobody else."""

import contextlib
import mmap
import os
import select
import socket
import struct

import pytest

import nodefabric
from fabric_core.limits import RING_VERSION
from fabric_core.native.memory import borrow
from fabric_core.ring import layout, records
from fabric_core.ring.layout import LOG_HEADER, LOG_SIZE
from fabric_core.ring.ring import RingReader, RingWriter
from harness.daemons import PATIENCE, until
from harness.links import lent, ping_pong, stopped
from nodefabric._daemon.control import Connection

pytestmark = pytest.mark.slow


def logged(kind=records.SEND, length=0, number=1, tag=0):
    return struct.pack("<4q", kind | length << 32, number, 0, tag).ljust(
        32 if kind == records.SEND else 64, b"\0"
    )


class RawBorrower(contextlib.ExitStack):
    """Has been lent links to `peer`, and writes its ring, its log and its sockets by hand."""

    def __init__(self, daemon, peer):
        super().__init__()
        self.connection = self.enter_context(contextlib.closing(Connection(daemon.socket, PATIENCE)))
        opening = {"op": "open", "name": None, "ring_version": RING_VERSION, "direct": False, "links": True}
        self.address = f"{daemon.name}/{self.connection.ask(opening)['name']}"
        memfd, _, self._doorbell, _, lender = self.connection.fds
        arena = borrow(mmap.mmap(memfd, 0), True)
        self._writer = RingWriter(arena, layout.SUBMISSION_WORDS, layout.SUBMISSION_RING)
        self._reader = RingReader(arena, layout.COMPLETION_WORDS, layout.COMPLETION_RING)
        self.handle = 0
        self.write(records.BIND, payload=peer.encode())
        self.handle = self.read(records.BOUND).handle
        self.write(records.SEND)
        self.write(records.CONNECT)
        self._place = self.read(records.LINKS).shared_offset
        with socket.socket(fileno=os.dup(lender)) as loans:
            logs, *sockets = socket.recv_fds(loans, 1000, 9)[1]
        self._logs = mmap.mmap(logs, 0)
        os.close(logs)
        self.sockets = [self.enter_context(socket.socket(fileno=fd)) for fd in sockets]

    def write(self, kind, message=0, flags=0, payload=b""):
        record = self._writer.start(kind, self.handle, message)
        record.flags = flags
        record.carry(borrow(payload), 0, len(payload))
        self._writer.put()
        os.eventfd_write(self._doorbell, 1)

    def read(self, kind):
        return until(lambda: (record := self._reader.next()) is not None and record.kind == kind and record)

    def log(self, data, tail=None, head=0):
        self._logs[self._place + LOG_HEADER : self._place + LOG_HEADER + len(data)] = data
        struct.pack_into("<q", self._logs, self._place + layout.HEAD, head)
        struct.pack_into("<q", self._logs, self._place + layout.TAIL, len(data) if tail is None else tail)

    def last_words(self):
        return self.connection.receive()["fatal"]


@pytest.fixture
def raw(nodes, pair):
    """Its peer also has links to an honest endpoint, which must outlast it."""
    honest, peer = pair
    links = lent(nodes[0])
    with RawBorrower(nodes[0], peer.address) as borrower:
        assert peer.recv(timeout=PATIENCE).source == borrower.address
        until(lambda: peer.probe(wait=False) or select.select(borrower.sockets, [], [], 0)[0])  # its greeting
        yield borrower
    peer.lost(borrower.address, PATIENCE)
    assert peer.probe(wait=False) is None
    until(lambda: lent(nodes[0]) == lent(nodes[1]) == links)
    with stopped(*nodes):
        ping_pong(honest, peer)


@pytest.mark.parametrize(
    ("data", "positions"),
    [
        (logged(), {"tail": 2 * LOG_SIZE}),
        (logged(), {"head": 3}),
        (logged(), {"tail": 8}),
        (logged(length=1 << 20), {}),
        (logged(records.CLOSE), {}),
        (logged(number=0), {}),
        (logged(tag=-1), {}),
    ],
    ids=["tail", "head", "torn", "length", "kind", "number", "tag"],
)
def test_a_corrupt_log_closes_only_its_endpoint(raw, data, positions):
    raw.log(data, **positions)
    raw.write(records.REPLAY)
    assert "for a direct link" in raw.last_words()


@pytest.mark.parametrize("then", ["silence", "death"])
def test_a_corrupt_log_is_found_though_its_client_asks_for_no_replay(raw, then):
    raw.log(logged(tag=-1))
    raw.write(records.STIR)
    if then == "silence":
        assert "a corrupt record in the log" in raw.last_words()


@pytest.mark.parametrize("kind", ["UNLINK", "STIR", "REPLAY", "RETRACT", "MARK"])
def test_a_record_about_links_that_it_has_given_back_closes_only_its_endpoint(raw, kind):
    raw.write(records.UNLINK, message=99, flags=records.FAILED)
    raw.write(getattr(records, kind), message=1)
    assert "direct links that it does not have" in raw.last_words()


@pytest.mark.parametrize("kind", ["LINKS", "REPLAYED"])
def test_a_record_that_only_the_daemon_may_write_closes_only_its_endpoint(raw, kind):
    raw.write(getattr(records, kind))
    assert f"kind {getattr(records, kind)}" in raw.last_words()


def test_junk_on_a_link_returns_the_pair_to_the_daemon(raw, pair):
    raw.sockets[0].send(b"\xff" * 100)
    raw.read(records.UNLINK)
    raw.write(records.UNLINK)
    raw.write(records.SEND, payload=b"by the daemon")
    assert pair[1].recv(timeout=PATIENCE).data == b"by the daemon"


def test_nothing_is_seen_behind_a_gap_in_the_numbers_of_a_log(nodes, raw, pair):
    raw.log(logged(number=1, tag=1) + logged(number=3, tag=3))
    raw.write(records.REPLAY)
    until(lambda: nodes[1].endpoint(pair[1].address[2:])["unexpected"] == 3)
    assert pair[1].recv(timeout=PATIENCE).tag == 1 and pair[1].probe(wait=False) is None
    raw.write(records.SEND)
    until(lambda: nodes[1].endpoint(pair[1].address[2:])["unexpected"] == 3)
    raw.write(records.CLOSE)
    with pytest.raises(nodefabric.PeerLost):
        pair[1].recv(raw.address, timeout=PATIENCE)
