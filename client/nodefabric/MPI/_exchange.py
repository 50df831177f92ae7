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

    incoming: Operation
    outgoing: Operation

    def with_request(self) -> Exchange:
        """Add one request that finishes with both halves, so that `Waitany` and the like can wait for it."""
        try:
            self.request = self.communicator.core.begin(CUSTOM, None, "Isendrecv")
            self._follow(self.incoming.request)
            self._follow(self.outgoing.request)
            self._finish_if_both_have(None)
        except MemoryError:
            self.abandon()
            raise
        return self

    def _follow(self, half: Request | None) -> None:
        if half is not None:
            self.communicator.core.on_done(half, self._finish_if_both_have)

    def _finish_if_both_have(self, finished: Request | None) -> None:
        """This allocates nothing, since no caller could be told of a `MemoryError` in a callback."""
        if self.request is not None and _has_finished(self.incoming) and _has_finished(self.outgoing):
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


def _has_finished(half: Operation) -> bool:
    return half.request is None or half.request.finished


def exchange(
    communicator: Communicator,
    payload: Memory | None,
    dest: int,
    sendtag: int,
    spec: object,
    source: int,
    recvtag: int,
) -> Exchange:
    check_destination(communicator.check(), dest, sendtag)  # a bad argument must not leave the receive posted
    both = Exchange(communicator, None)
    both.incoming = (
        receive_object(communicator, source, recvtag)
        if spec is PICKLE
        else receive(communicator, spec, source, recvtag)
    )
    try:
        both.outgoing = transmit(communicator, payload, dest, sendtag, STANDARD)
    except MemoryError:
        both.incoming.abandon()
        raise
    return both
