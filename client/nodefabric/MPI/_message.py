"""`Message`: a message that a matched probe has set aside for its caller."""

from __future__ import annotations

from typing import Any, Self

from nodefabric.MPI._communicator import Communicator
from nodefabric.MPI._constants import ANY_SOURCE, ANY_TAG
from nodefabric.MPI._error_classes import ERR_REQUEST
from nodefabric.MPI._handles import Handle
from nodefabric.MPI._operations import Operation, Receive, buffer_receive, probe
from nodefabric.MPI._request import Request
from nodefabric.MPI._specs import receivable
from nodefabric.MPI._status import Status

_FROM_NOBODY = Receive(Communicator(""), None)


class Message(Handle[Receive]):
    """No other receive can take the message. The handle becomes null when the message is received."""

    _kind, _error_class = "message", ERR_REQUEST

    @classmethod
    def Probe(
        cls,
        comm: Handle[Communicator],
        source: int = ANY_SOURCE,
        tag: int = ANY_TAG,
        status: Status | None = None,
    ) -> Self:
        return cls._of(None)._hold(probe(comm._live, source, tag, status, True, True))

    @classmethod
    def Iprobe(
        cls,
        comm: Handle[Communicator],
        source: int = ANY_SOURCE,
        tag: int = ANY_TAG,
        status: Status | None = None,
    ) -> Self | None:
        return cls._of(None)._hold(probe(comm._live, source, tag, status, True, False)) or None

    def _hold(self, claim: Receive | None) -> Self:
        """The handle is made before the probe, since a `MemoryError` after it would lose the message."""
        self._state = _FROM_NOBODY if claim is not None and claim.request is None else claim
        return self

    def Recv(self, buf: Any, status: Status | None = None) -> None:
        self._take(buf, False).finish(status, False)

    def Irecv(self, buf: Any) -> Request:
        handle = Request()
        handle._state = self._take(buf, False)
        return handle

    def recv(self, status: Status | None = None) -> Any:
        return self._take(None, True).finish(status, True)

    def irecv(self) -> Request:
        handle = Request()
        handle._state = self._take(None, True)
        return handle

    def _take(self, spec: Any, pickled: bool) -> Operation:
        """After a `MemoryError`, either the handle is unchanged or the message is queued again."""
        probed = self._live
        if probed.request is None:
            self._let_go()
            return probed
        communicator = probed.communicator
        into_buffer = None if pickled else buffer_receive(communicator, receivable(spec))
        operation = into_buffer or Receive(communicator, None)
        self._let_go()
        try:
            buffer = into_buffer.buffer if into_buffer else None
            operation.request = communicator.core.receive_claimed(probed.request, buffer)
        except MemoryError:
            probed.abandon()
            raise
        return operation

    probe, iprobe = Probe, Iprobe


MESSAGE_NULL = Message._define("MESSAGE_NULL", None)
MESSAGE_NO_PROC = Message._define("MESSAGE_NO_PROC", _FROM_NOBODY)
