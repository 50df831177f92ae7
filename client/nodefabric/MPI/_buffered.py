"""Buffered sends. Each is copied to memory of its own; the attached buffer only says how much is allowed."""

from __future__ import annotations

from collections import deque
from typing import Any

from fabric_core.native.memory import Memory
from nodefabric.MPI._buffer import BUFFER_AUTOMATIC, buffer
from nodefabric.MPI._communicator import Communicator
from nodefabric.MPI._error_classes import ERR_BUFFER
from nodefabric.MPI._errors import Error
from nodefabric.MPI._operations import STANDARD, Operation, StandardSend, transmit

ALWAYS_ALLOWED = 4096  # bytes that other MPIs send with no buffer attached; programs rely on that


class Attachment:
    """The buffer that is attached to a process or a communicator, and the sends that count against it."""

    def __init__(self) -> None:
        self.buffer: Any = None
        self._sends: deque[tuple[Operation, int]] = deque()
        self._used = 0

    def attach(self, buf: Any) -> None:
        attached = BUFFER_AUTOMATIC if buf is None or buf is BUFFER_AUTOMATIC else buffer.frombuffer(buf)
        if self.buffer is not None:
            raise Error(ERR_BUFFER, "a buffer is attached already; detach it first")
        self.buffer = attached

    def detach(self) -> Any:
        self.flush()
        attached, self.buffer = self.buffer, None
        return attached.obj if isinstance(attached, buffer) else attached

    def flush(self) -> None:
        while self._sends:
            self._retire()

    def _retire(self) -> None:
        operation, size = self._sends.popleft()
        self._used -= size
        operation.wait()
        operation.check()

    def send(self, communicator: Communicator, payload: Memory, dest: int, tag: int) -> Operation:
        communicator.core.poll()
        while self._sends and self._sends[0][0].is_complete():
            self._retire()
        free = 0 if self.buffer is None else self.buffer.nbytes - self._used
        if payload.size > max(ALWAYS_ALLOWED, free) and self.buffer is not BUFFER_AUTOMATIC:
            raise communicator.fail(
                ERR_BUFFER,
                f"a buffered send of {payload.size} bytes does not fit in the {free} that are free. "
                "Give Attach_buffer() more, or MPI.BUFFER_AUTOMATIC",
            )
        self._sends.append((transmit(communicator, payload, dest, tag, STANDARD), payload.size))
        self._used += payload.size
        return StandardSend(communicator, None)


_shared = Attachment()


def attachment_of(communicator: Communicator) -> Attachment:
    """The communicator's own attachment, as opposed to the process's."""
    communicator.attached = own = communicator.attached or Attachment()
    return own


def send_buffered(communicator: Communicator, payload: Memory | None, dest: int, tag: int) -> Operation:
    """`payload` is the caller's own copy, or None for `PROC_NULL`."""
    if payload is None:
        return StandardSend(communicator, None)
    own = attachment_of(communicator)
    return (_shared if own.buffer is None else own).send(communicator, payload, dest, tag)


def Attach_buffer(buf: Any) -> None:
    _shared.attach(buf)


def Detach_buffer() -> Any:
    return _shared.detach()


def Flush_buffer() -> None:
    _shared.flush()
