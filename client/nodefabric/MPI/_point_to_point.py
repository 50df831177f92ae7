"""A communicator's sends, receives and probes. The work is done in `_operations`."""

from __future__ import annotations

import warnings
from typing import Any

from fabric_core.native.memory import Memory
from nodefabric.MPI import _shortcuts
from nodefabric.MPI._attributes import Attributed
from nodefabric.MPI._buffered import attachment_of, send_buffered
from nodefabric.MPI._communicator import Communicator
from nodefabric.MPI._constants import ANY_SOURCE, ANY_TAG, PROC_NULL
from nodefabric.MPI._error_classes import ERR_COMM
from nodefabric.MPI._exchange import PICKLE, exchange
from nodefabric.MPI._message import Message
from nodefabric.MPI._operations import (
    STANDARD,
    SYNCHRONOUS,
    Operation,
    Persistent,
    check_destination,
    probe,
    receive,
    receive_object,
    send,
    send_object,
    source_contact,
    transmit,
)
from nodefabric.MPI._pickle import dumped
from nodefabric.MPI._request import Prequest, Request
from nodefabric.MPI._specs import message, receivable, sendable
from nodefabric.MPI._status import Status

BUFFERED = 2


class PointToPoint(Attributed[Communicator]):
    """Upper-case calls move buffers, and lower-case ones pickled objects. A ready send is a standard one."""

    _kind, _error_class = "communicator", ERR_COMM

    @property
    def _communicator(self) -> Communicator:
        return self._live.check()

    Send = Rsend = _shortcuts.Send
    Isend = Irsend = _shortcuts.Isend
    Recv = _shortcuts.Recv
    Irecv = _shortcuts.Irecv

    def Ssend(self, buf: Any, dest: int, tag: int = 0) -> None:
        send(self._live, buf, dest, tag, SYNCHRONOUS).finish(None, False)

    def Bsend(self, buf: Any, dest: int, tag: int = 0) -> None:
        self.Ibsend(buf, dest, tag)

    def Issend(self, buf: Any, dest: int, tag: int = 0) -> Request:
        return Request._of(send(self._live, buf, dest, tag, SYNCHRONOUS))

    def Ibsend(self, buf: Any, dest: int, tag: int = 0) -> Request:
        return Request._of(send_buffered(self._communicator, _copy(buf, dest), dest, tag))

    def Sendrecv(
        self,
        sendbuf: Any,
        dest: int,
        sendtag: int = 0,
        recvbuf: Any = None,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
        status: Status | None = None,
    ) -> None:
        payload = None if dest == PROC_NULL else sendable(sendbuf)
        exchange(self._live, payload, dest, sendtag, recvbuf, source, recvtag).finish(status, False)

    def Sendrecv_replace(
        self,
        buf: Any,
        dest: int,
        sendtag: int = 0,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
        status: Status | None = None,
    ) -> None:
        exchange(self._live, _copy(buf, dest), dest, sendtag, buf, source, recvtag).finish(status, False)

    def Isendrecv(
        self,
        sendbuf: Any,
        dest: int,
        sendtag: int = 0,
        recvbuf: Any = None,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
    ) -> Request:
        payload = None if dest == PROC_NULL else sendable(sendbuf)
        handle = Request()
        handle._state = exchange(self._live, payload, dest, sendtag, recvbuf, source, recvtag).with_request()
        return handle

    def Isendrecv_replace(
        self, buf: Any, dest: int, sendtag: int = 0, source: int = ANY_SOURCE, recvtag: int = ANY_TAG
    ) -> Request:
        handle, payload = Request(), _copy(buf, dest)
        handle._state = exchange(self._live, payload, dest, sendtag, buf, source, recvtag).with_request()
        return handle

    def Send_init(self, buf: Any, dest: int, tag: int = 0) -> Prequest:
        return self._send_init(buf, dest, tag, STANDARD)

    def Ssend_init(self, buf: Any, dest: int, tag: int = 0) -> Prequest:
        return self._send_init(buf, dest, tag, SYNCHRONOUS)

    def Bsend_init(self, buf: Any, dest: int, tag: int = 0) -> Prequest:
        return self._send_init(buf, dest, tag, BUFFERED)

    def _send_init(self, buf: Any, dest: int, tag: int, mode: int) -> Prequest:
        communicator = self._communicator
        check_destination(communicator, dest, tag)
        data = None if dest == PROC_NULL else message(buf, False)

        def start() -> Operation:
            if mode == BUFFERED:
                return send_buffered(communicator, data.copied() if data else None, dest, tag)
            return transmit(communicator, data.packed() if data else None, dest, tag, mode)

        return Prequest._of(Persistent(communicator, start))

    def Recv_init(self, buf: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG) -> Prequest:
        communicator = self._communicator
        if source != PROC_NULL:
            source_contact(communicator, source, tag)
        data = None if source == PROC_NULL else receivable(buf)
        return Prequest._of(Persistent(communicator, lambda: receive(communicator, data, source, tag)))

    Rsend_init = Send_init

    def Probe(self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None) -> bool:
        return probe(self._communicator, source, tag, status, False, True) is not None

    def Iprobe(self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None) -> bool:
        return probe(self._communicator, source, tag, status, False, False) is not None

    def Mprobe(self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None) -> Message:
        return Message.Probe(self, source, tag, status)

    def Improbe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> Message | None:
        return Message.Iprobe(self, source, tag, status)

    def Attach_buffer(self, buf: Any) -> None:
        attachment_of(self._communicator).attach(buf)

    def Detach_buffer(self) -> Any:
        return attachment_of(self._communicator).detach()

    def Flush_buffer(self) -> None:
        attachment_of(self._communicator).flush()

    def send(self, obj: Any, dest: int, tag: int = 0) -> None:
        send_object(self._live, obj, dest, tag, STANDARD).finish(None, False)

    def ssend(self, obj: Any, dest: int, tag: int = 0) -> None:
        send_object(self._live, obj, dest, tag, SYNCHRONOUS).finish(None, False)

    def bsend(self, obj: Any, dest: int, tag: int = 0) -> None:
        self.ibsend(obj, dest, tag)

    def recv(
        self, buf: Any = None, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> Any:
        if buf is not None:
            warnings.warn("recv() needs no buffer and ignores it; did you mean source=?", stacklevel=2)
        return receive_object(self._live, source, tag).finish(status, True)

    def isend(self, obj: Any, dest: int, tag: int = 0) -> Request:
        return Request._of(send_object(self._live, obj, dest, tag, STANDARD))

    def issend(self, obj: Any, dest: int, tag: int = 0) -> Request:
        return Request._of(send_object(self._live, obj, dest, tag, SYNCHRONOUS))

    def ibsend(self, obj: Any, dest: int, tag: int = 0) -> Request:
        return Request._of(
            send_buffered(self._communicator, None if dest == PROC_NULL else dumped(obj), dest, tag)
        )

    def irecv(self, buf: Any = None, source: int = ANY_SOURCE, tag: int = ANY_TAG) -> Request:
        """`buf` is not needed: an object of any size is received."""
        handle = Request()
        handle._state = receive_object(self._live, source, tag)
        return handle

    def sendrecv(
        self,
        sendobj: Any,
        dest: int,
        sendtag: int = 0,
        recvbuf: Any = None,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
        status: Status | None = None,
    ) -> Any:
        payload = None if dest == PROC_NULL else dumped(sendobj)
        return exchange(self._live, payload, dest, sendtag, PICKLE, source, recvtag).finish(status, True)

    probe, iprobe, mprobe, improbe = Probe, Iprobe, Mprobe, Improbe


def _copy(spec: Any, dest: int) -> Memory | None:
    return None if dest == PROC_NULL else message(spec, False).copied()
