"""Finds out at the start whether a sandbox refuses a system call that every endpoint needs."""

import errno
import fcntl
import os
import socket
from typing import Final

from fabricd.errors import StartupError

REFUSED: Final = (errno.EPERM, errno.EACCES, errno.ENOSYS)


def remedy(error: OSError) -> str:
    """What to tell the user when a call for a descriptor or for memory has failed."""
    if error.errno in REFUSED:
        return "The call is refused, as by a sandbox: allow it in the daemon's policy"
    return "Raise the daemon's `nofile` or memory limit"


def require_system_calls() -> None:
    """Raise `StartupError` if a needed call is refused, so that the first client does not find out."""
    opened: list[int] = []
    try:
        call = "memfd_create"
        opened.append(os.memfd_create("nodefabric-trial", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING))
        call = "ftruncate"
        os.ftruncate(opened[0], 0)
        call = "fcntl(F_ADD_SEALS)"
        fcntl.fcntl(opened[0], fcntl.F_ADD_SEALS, fcntl.F_SEAL_SEAL)
        call = "eventfd"
        opened.append(os.eventfd(0))
        call = "socketpair"
        opened += [end.detach() for end in socket.socketpair()]
    except OSError as error:
        if error.errno in REFUSED:
            raise StartupError(
                f"the system call {call} is refused ({error.strerror}), and no endpoint can work without it. "
                "Allow it in the sandbox's policy"
            ) from None
    finally:
        for fd in opened:
            os.close(fd)
