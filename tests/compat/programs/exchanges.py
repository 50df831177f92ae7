"""`exchanges.py ROLE NODE` plays the sender or the receiver of each exchange, with a peer on that node.

It prints the name of each that has held.
"""

import contextlib
import itertools
import os
import signal
import sys

from common import KIB, MIB, PATIENCE, check, content, raises, shared

import nodefabric

CUE = 1 << 62  # a tag


class Exchange:
    def __init__(self, ep, peer):
        self.ep, self.peer = ep, peer

    def meet(self):
        """Returns once the peer has come to its own `meet`, and all that it sent before is here."""
        self.ep.wait_all([self.ep.isend(self.peer, b"", CUE), self.ep.irecv(self.peer, CUE)], PATIENCE)

    def take(self, number, size):
        """It must be the next message."""
        check(self.ep.recv(self.peer, timeout=PATIENCE), number, size)

    def both_kinds(self, number, size):
        return content(number, size), shared(self.ep, content(number, size))


class EverySizeBetweenEveryKindOfMemory(Exchange):
    SIZES = (0, 1, 8, 100, 1500, 9000, 64 * KIB - 1, 64 * KIB, 64 * KIB + 1, MIB + 1, 5 * MIB)

    def rounds(self):
        return itertools.product(["ordinary", "alloc"], ["none", "ordinary", "alloc"], [True, False])

    def sender(self):
        for source, _, posted_first in self.rounds():
            if posted_first:
                self.meet()
            sends = []
            for number, size in enumerate(self.SIZES):
                data = content(number, size)
                sends.append(
                    self.ep.isend(self.peer, shared(self.ep, data) if source == "alloc" else data, number)
                )
            self.ep.wait_all(sends, PATIENCE)
            self.meet()

    def receiver(self):
        for _, target, posted_first in self.rounds():
            if not posted_first:
                last = self.ep.probe(self.peer, len(self.SIZES) - 1, timeout=PATIENCE)
                assert (last.source, last.size) == (self.peer, self.SIZES[-1])
            make = {"none": lambda size: None, "ordinary": bytearray, "alloc": self.ep.alloc}[target]
            rooms = [make(size + 1) for size in self.SIZES]
            receives = [
                self.ep.irecv(tag=number) if room is None else self.ep.irecv_into(room, self.peer, number)
                for number, room in enumerate(rooms)
            ]
            if posted_first:
                self.meet()
            for number, message in enumerate(self.ep.wait_all(receives, PATIENCE)):
                check(message, number, self.SIZES[number], rooms[number])
            self.meet()


class ABurstTravelsInBundlesAndKeepsItsOrder(Exchange):
    """It outruns the sender's budget, so that the rest waits for credit."""

    SIZES = [8, 0, 40, 8, 700, 8, 8, 3000] * 400 + [100_000] + [8] * 1000

    def sender(self):
        sends = [self.ep.isend(self.peer, content(*message), message[0]) for message in enumerate(self.SIZES)]
        with nodefabric.sync.open() as other:
            other.send(self.peer, b"", CUE)
        self.ep.wait_all(sends, PATIENCE)

    def receiver(self):
        self.ep.recv(tag=CUE, timeout=PATIENCE)  # by another endpoint, since the sender's would wait its turn
        for message in enumerate(self.SIZES):
            self.take(*message)


class ABacklogPastTheBudgetKeepsItsOrder(ABurstTravelsInBundlesAndKeepsItsOrder):
    """Its payloads are pushed only where both daemons and the receiver know how."""

    SIZES = [60_000] * 160 + [8, 0, 700] * 100


class AMessageThatDoesNotFitIsConsumed(Exchange):
    def sender(self):
        for data in (*self.both_kinds(0, MIB), content(0, 9)):
            self.ep.send(self.peer, data, timeout=PATIENCE)
        self.ep.send(self.peer, content(1, 8), 1)

    def receiver(self):
        for room in (bytearray(100_000), shared(self.ep, bytes(100_000)), bytearray(8)):
            with raises(nodefabric.Truncated):
                self.ep.recv_into(room, timeout=PATIENCE)
            assert not any(room)
        self.take(1, 8)


class ACancelledSendIsNotDelivered(Exchange):
    def sender(self):
        sends = [self.ep.isend(self.peer, data) for data in self.both_kinds(0, MIB)]
        kept = self.ep.isend(self.peer, content(1, MIB), 1)
        self.meet()
        for send in sends:
            assert send.cancel()
            with raises(nodefabric.Cancelled):
                send.wait(PATIENCE)
        self.meet()
        kept.wait(PATIENCE)

    def receiver(self):
        self.meet()
        self.meet()
        self.take(1, MIB)


class ACancelledReceiveTakesNothing(Exchange):
    def sender(self):
        self.meet()
        self.ep.send(self.peer, content(0, MIB), timeout=PATIENCE)

    def receiver(self):
        room = shared(self.ep, bytes(MIB))
        assert self.ep.irecv_into(room, tag=0).cancel()
        self.meet()
        self.take(0, MIB)
        assert not any(room)


class ASendThatTimesOutIsNotDelivered(Exchange):
    def sender(self):
        for data in self.both_kinds(0, MIB):
            with raises(TimeoutError):
                self.ep.send(self.peer, data, timeout=0.02)
        self.meet()
        self.ep.send(self.peer, content(1, MIB), 1, PATIENCE)

    def receiver(self):
        self.meet()
        self.take(1, MIB)


class AReceiveThatTimesOutLosesNothing(Exchange):
    """The first time-outs come in mid-transfer."""

    def sender(self):
        for data in self.both_kinds(0, 16 * MIB):
            self.ep.wait_all(
                [self.ep.isend(self.peer, data), self.ep.isend(self.peer, content(1, 8), 1)], PATIENCE
            )

    def receiver(self):
        for room in (self.ep.alloc(16 * MIB), bytearray(16 * MIB)):
            self.ep.probe(self.peer, 1, timeout=PATIENCE)
            for timeout in (0.0005, 0.001, 0.002, PATIENCE):
                with contextlib.suppress(TimeoutError):
                    check(self.ep.recv_into(room, self.peer, timeout=timeout), 0, 16 * MIB, room)
                    break
            self.take(1, 8)


class FlushWaitsForWhatHasNotLeft(Exchange):
    def sender(self):
        self.ep.send(self.peer, content(0, 8))
        self.ep.flush(PATIENCE)
        large = self.ep.isend(self.peer, content(1, MIB), 1)
        with raises(TimeoutError):
            self.ep.flush(0.05)
        self.meet()
        self.ep.flush(PATIENCE)
        large.wait(PATIENCE)

    def receiver(self):
        self.meet()
        self.take(0, 8)
        self.take(1, MIB)


class ASendToOneThatClosesFails(Exchange):
    def sender(self):
        send = self.ep.isend(self.peer, content(0, MIB))
        with raises(nodefabric.PeerLost):
            send.wait(PATIENCE)
        with raises(nodefabric.PeerLost):
            self.ep.recv(self.peer, timeout=PATIENCE)

    def receiver(self):
        self.ep.probe(self.peer, timeout=PATIENCE)


class AKilledSendersReturnedSendsArrive(Exchange):
    def sender(self):
        for number in range(500):
            self.ep.send(self.peer, content(number, 1000), number)
        self.ep.isend(self.peer, content(500, MIB), 500)
        os.kill(os.getpid(), signal.SIGKILL)

    def receiver(self):
        with raises(nodefabric.PeerLost):
            self.ep.recv(self.peer, CUE, timeout=PATIENCE)
        for number in range(500):
            self.take(number, 1000)
        with raises(nodefabric.PeerLost):
            self.ep.recv(self.peer, timeout=PATIENCE)


role, node = sys.argv[1:]
other = {"sender": "receiver", "receiver": "sender"}[role]
for kind in Exchange.__subclasses__():
    with nodefabric.sync.open(f"{kind.__name__}-{role}") as endpoint:
        exchange = kind(endpoint, f"{node}/{kind.__name__}-{other}")
        exchange.meet()
        getattr(exchange, role)()
    print(kind.__name__, flush=True)
