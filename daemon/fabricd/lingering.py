"""Keeps the event loop from blocking on a socket that a client has sent to the daemon.

The kernel closes the descriptors in a Unix socket's queue when the daemon reads past them, or closes that
socket. If one is a TCP socket with `SO_LINGER`, the call blocks for as long as the client has chosen, or
until a signal comes. So such calls run under a timer that sends SIGALRM.
"""

import contextlib
import signal
from collections.abc import Iterator
from typing import Final

LONGEST: Final = 0.001  # seconds


def handle_alarms() -> None:
    """Give SIGALRM a handler, because an ignored signal interrupts no system call."""
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])


@contextlib.contextmanager
def without_lingering() -> Iterator[None]:
    _interrupt_every(LONGEST)
    try:
        yield
    finally:
        _interrupt_every(0)


def _interrupt_every(seconds: float) -> None:
    with contextlib.suppress(signal.ItimerError):  # a sandbox refuses it
        signal.setitimer(signal.ITIMER_REAL, seconds, seconds)
