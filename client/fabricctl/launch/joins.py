"""Follows the ranks through `join()`, so that a job ends if they wait there for a rank that has exited."""

import asyncio
import os
import secrets
import socket
from collections import Counter
from collections.abc import Callable

from fabricctl.launch.pmi_sockets import receive_with_sender


class Joins:
    """The launcher's count of each rank's joins. A rank may join many times, each time with all others."""

    def __init__(self) -> None:
        self._completed: Counter[int] = Counter()
        self._waiting: set[int] = set()
        # The fewest joins that an exited rank completed, and its name.
        self._earliest_exit: tuple[int, str] | None = None

    def note(self, rank: int, event: str) -> None:
        self._completed[rank] += event == "joined"
        (self._waiting.add if event == "waiting" else self._waiting.discard)(rank)

    def exited(self, rank: int, name: str) -> None:
        self._waiting.discard(rank)
        if self._earliest_exit is None or self._completed[rank] < self._earliest_exit[0]:
            self._earliest_exit = self._completed[rank], name

    def missing(self) -> str:
        """The name of a rank that has exited before a join in which another rank waits, or ""."""
        if self._earliest_exit is None:
            return ""
        completed, name = self._earliest_exit
        return name if any(self._completed[rank] >= completed for rank in self._waiting) else ""


class RankSocket:
    """The agent's socket for the events that ranks send with `nodefabric._job.launcher`."""

    def __init__(self, job: str, handle: Callable[[int, str, int], None]) -> None:
        self.name = f"{job}.{secrets.token_hex(4)}"
        self._handle = handle
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        self._socket.bind(f"\0{self.name}")
        asyncio.get_running_loop().add_reader(self._socket, self.read)

    def read(self) -> None:
        # More than the kernel queues, but bounded, so that another user's flood cannot keep the agent here.
        for _ in range(4096):
            try:
                data, sender = receive_with_sender(self._socket, 64)
            except BlockingIOError:
                return
            match data.decode("ascii", "replace").split():
                # Any user can write to an abstract socket, so check the sender.
                case [rank, event, number] if (
                    sender and sender.uid == os.getuid() and (rank + number).isdecimal()
                ):
                    self._handle(int(rank), event, int(number))
