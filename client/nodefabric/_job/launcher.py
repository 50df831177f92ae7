"""What a rank tells `fabricctl run`: datagrams of `RANK WORD NUMBER`, to the agent on its host.

The agent's socket has an abstract name, since a wrapper may close every descriptor that a rank inherits.
"""

from __future__ import annotations

import os
import socket
from typing import Literal

VARIABLE = "FABRIC_LAUNCHER"  # `JOB.TOKEN`, the name of that socket
PATIENCE = 10.0

Word = Literal["waiting", "joined", "gave-up", "aborted"]


def tell_launcher(endpoint: str, word: Word, number: int = 0) -> bool:
    """`endpoint` is the rank's, `JOB.RANK`. Returns whether that job has such a launcher, within reach."""
    job, _, rank = endpoint.rpartition(".")
    name = os.environ.get(VARIABLE, "")
    if name.rpartition(".")[0] != job:
        return False
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as line:
            line.settimeout(PATIENCE)
            line.connect(f"\0{name}")
            line.send(f"{rank} {word} {number}".encode())
    except OSError:  # the rank is in a container, for one
        return False
    return True
