"""Keeps the event loop from waiting for a socket that a client has sent to it.

The kernel closes the descriptors in a Unix socket's queue when the daemon reads past them, or closes that
socket. If one is a TCP socket with `SO_LINGER`, that call waits for as long as the client has chosen, or
until a signal comes.
"""

import contextlib
import signal
from collections.abc import Iterator
from typing import Final

LONGEST: Final = 0.001  # seconds


def handle_alarms() -> None:
    """An ignored signal would interrupt nothing."""
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])


@contextlib.contextmanager
def without_lingering() -> Iterator[None]:
    _ring_every(LONGEST)
    try:
        yield
    finally:
        _ring_every(0)


def _ring_every(seconds: float) -> None:
    with contextlib.suppress(signal.ItimerError):  # a sandbox refuses it
        signal.setitimer(signal.ITIMER_REAL, seconds, seconds)
