"""Tells `fabricctl run` how far a rank has come in joining, or that it aborts.

Each event is a datagram, `RANK EVENT NUMBER`, to the launcher's agent on this host. The agent's socket has an
abstract name, since a wrapper script may close every descriptor that a rank inherits.
"""

from __future__ import annotations

import os
import socket
from typing import Literal

VARIABLE = "FABRIC_LAUNCHER"  # `JOB.TOKEN`, the name of that socket
TIMEOUT = 10.0

RankEvent = Literal["waiting", "joined", "gave-up", "aborted"]


def tell_launcher(endpoint: str, event: RankEvent, number: int = 0) -> bool:
    """Send an event of the rank `endpoint`, named `JOB.RANK`. Returns whether its launcher was reached."""
    job, _, rank = endpoint.rpartition(".")
    name = os.environ.get(VARIABLE, "")
    if name.rpartition(".")[0] != job:
        return False
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as agent:
            agent.settimeout(TIMEOUT)
            agent.connect(f"\0{name}")
            agent.send(f"{rank} {event} {number}".encode())
    except OSError:  # for example, the rank is in a container with its own network namespace
        return False
    return True
