"""Carries a handover through systemd's descriptor store, from a daemon that exits to the next one.

The store gets a single socket, with all the descriptors in its queue. So the store needs only one slot, and
holds either all of them or none. The next daemon gives each descriptor its old number, as after an `exec`.
"""

import fcntl
import logging
import os
import socket
from typing import Final

import msgspec

from fabricd import systemd
from fabricd.errors import StartupError
from fabricd.restart.check import RunningDaemon, check_formats
from fabricd.restart.handover import VARIABLE, Handover, recorded

NAME: Final = "handover"
BATCH: Final = 253  # the most descriptors that Linux takes in one message

log = logging.getLogger(__name__)


class Label(msgspec.Struct):
    """The contents of the first descriptor. Any later release reads it, so a new field needs a default."""

    numbers: list[int]  # the numbers that the other descriptors had
    record: int
    listener: int
    running: RunningDaemon


def deposit(handover: Handover, running: RunningDaemon) -> None:
    """Store the handover. The process must then exit without changing anything. Raises `OSError`."""
    sender, queue = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
    with sender, queue, recorded(handover) as record:
        numbers = sorted({record.fileno(), *handover.descriptors()})
        with recorded(Label(numbers, record.fileno(), handover.listener, running)) as label:
            fds = [label.fileno(), *numbers]
            for start in range(0, len(fds), BATCH):
                socket.send_fds(sender, [b"."], fds[start : start + BATCH])
        systemd.store(NAME, queue.fileno())


def withdraw() -> RunningDaemon | None:
    """Fetch the last daemon's handover for `inherit`, and return that daemon's description, or None.

    Call it before anything opens a descriptor, whose number may be needed. Raises `StartupError`.
    """
    if not (fds := _unpack()):
        return None
    try:
        with open(fds.pop(0), "rb") as file:
            label = msgspec.msgpack.decode(file.read(), type=Label)
        check_formats(label.running)
        fds_by_number = dict(zip(label.numbers, fds, strict=True))
    except (StartupError, ValueError, msgspec.DecodeError) as error:
        log.error("the last daemon's jobs have ended, as it cannot be taken over: %s", error)
        for fd in fds:
            os.close(fd)
        return None
    if listener := systemd.passed_socket():  # the socket unit may have been restarted too
        os.close(fds_by_number[label.listener])
        fds_by_number[label.listener] = listener.detach()
    _renumber(fds_by_number)
    os.environ[VARIABLE] = str(label.record)
    return label.running


def _unpack() -> list[int]:
    fds: list[int] = []
    if (stored := systemd.take_stored(NAME)) is not None:
        with socket.socket(fileno=stored) as queue:
            while batch := socket.recv_fds(queue, 1, BATCH)[1]:
                fds += batch
    return fds


def _renumber(fds_by_number: dict[int, int]) -> None:
    """Move each descriptor to the number that is its key.

    All are first moved out of the way, because one may have the number that another needs.
    """
    above = max(fds_by_number) + 1
    try:
        aside = {number: _move(fd, above) for number, fd in fds_by_number.items()}
        taken = [number for number, fd in aside.items() if _move(fd, number) != number]
    except OSError as error:
        raise StartupError(f"cannot take over from the last daemon: {error.strerror}") from None
    if taken:
        raise StartupError(f"cannot take over from the last daemon: descriptor {taken[0]} is in use")


def _move(fd: int, lowest: int) -> int:
    moved = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, lowest)
    os.close(fd)
    return moved
