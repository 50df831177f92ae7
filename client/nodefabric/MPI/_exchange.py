# compile: cython
"""A send and a receive as one operation."""

from __future__ import annotations

from typing import Any

from fabric_core.native.memory import Memory
from nodefabric._libnf.core import CUSTOM, Request
from nodefabric.MPI._communicator import Communicator
from nodefabric.MPI._operations import (
    STANDARD,
    Operation,
    check_destination,
    receive,
    receive_object,
    transmit,
)
from nodefabric.MPI._status import Status

PICKLE = object()  # in place of a receive buffer


class Exchange(Operation):
    """The operation behind `Sendrecv`. Its status is that of the receive."""

    def __init__(self, incoming: Operation, outgoing: Operation) -> None:
        Operation.__init__(self, incoming.communicator, None)
        self.incoming = incoming
        self.outgoing = outgoing

    def with_request(self) -> Exchange:
        """Add one request that finishes with both halves, so that `Waitany` and the like can wait for it."""
        try:
            self.request = self.communicator.core.begin(CUSTOM, None, "Isendrecv")
            self._follow(None)
        except MemoryError:
            self.abandon()
            raise
        return self

    def _follow(self, finished: Request | None) -> None:
        for request in (self.incoming.request, self.outgoing.request):
            if request is not None and not request.finished:
                self.communicator.core.on_done(request, self._follow)
                return
        assert self.request is not None
        self.communicator.core.finish(self.request)

    def wait(self) -> None:
        self.incoming.wait()
        self.outgoing.wait()

    def report(self, status: Status | None) -> None:
        self.incoming.report(status)
        self.outgoing.check()

    def conclude(self, status: Status | None, unpickle: bool) -> Any:
        self.outgoing.check()
        return self.incoming.conclude(status, unpickle)

    def abandon(self) -> None:
        self.incoming.abandon()
        self.outgoing.abandon()
        if self.request is not None:
            self.communicator.core.finish(self.request)

    def release(self) -> None:
        self.incoming.release()


def exchange(
    communicator: Communicator,
    payload: Memory | None,
    dest: int,
    sendtag: int,
    spec: object,
    source: int,
    recvtag: int,
) -> Exchange:
    # Either both start or neither does.
    check_destination(communicator.check(), dest, sendtag)
    incoming = (
        receive_object(communicator, source, recvtag)
        if spec is PICKLE
        else receive(communicator, spec, source, recvtag)
    )
    try:
        return Exchange(incoming, transmit(communicator, payload, dest, sendtag, STANDARD))
    except MemoryError:
        incoming.abandon()
        raise
