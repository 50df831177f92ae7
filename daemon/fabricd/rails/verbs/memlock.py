"""How much memory the daemon may lock, and how much of it a card's queues take."""

import functools
import resource
from pathlib import Path
from typing import Final

from fabric_core.limits import KIB, MIB

AMPLE: Final = 256 * MIB
CAP_IPC_LOCK: Final = 14
EVERY_UID: Final = ["0", "0", str(2**32 - 1)]
# Bytes for each entry of a queue, as on a ConnectX. Its driver locks every queue, like a registration.
COMPLETION_ENTRY: Final = 64
SEND_ENTRY: Final = 320  # with room for an inline send
RECEIVE_ENTRY: Final = 32


def limit() -> int | None:
    """The memlock limit in bytes, or None if there is none or the daemon is exempt."""
    soft = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    return None if soft == resource.RLIM_INFINITY or _is_exempt() else soft


@functools.cache
def _is_exempt() -> bool:
    """Whether the daemon has CAP_IPC_LOCK in the first user namespace. Elsewhere it does not count."""
    fields = dict(line.split(b":", 1) for line in Path("/proc/self/status").read_bytes().splitlines())
    users = Path("/proc/self/uid_map")
    is_first = not users.exists() or users.read_text().split() == EVERY_UID
    return is_first and bool(int(fields[b"CapEff"], 16) >> CAP_IPC_LOCK & 1)


def depth_scale() -> int:
    """The factor by which to deepen the queues. It is 1 under a low memlock, such as systemd's 8 MiB."""
    most = limit()
    return 8 if most is None or most >= AMPLE else 1


def of_queues(completions: int = 0, sends: int = 0, receives: int = 0) -> int:
    """The bytes that queues of these depths lock. Drivers round each up to a power of two."""
    sizes = completions * COMPLETION_ENTRY, sends * SEND_ENTRY, receives * RECEIVE_ENTRY
    return sum(max(1 << (size - 1).bit_length(), 4 * KIB) for size in sizes if size)


def advice() -> str:
    """What to tell the user when a driver has refused an allocation."""
    if (most := limit()) is None:
        return "The device or the machine is out of memory: see `dmesg`"
    return f"The daemon may lock only {most // KIB} KiB. Raise memlock (LimitMEMLOCK=infinity, ulimit -l)"
