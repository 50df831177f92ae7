"""Follows the ranks through `join()`, where they wait for each other for as long as all are alive."""

import asyncio
import os
import secrets
import socket
from collections import Counter
from collections.abc import Callable

from fabricctl.launch.pmi_sockets import receive_with_sender


class Joins:
    """The launcher's view. A rank may join again and again, each time with all the others."""

    def __init__(self) -> None:
        self._completed: Counter[int] = Counter()
        self._waiting: set[int] = set()
        self._earliest_exit: tuple[int, str] | None = None  # after how many joins, and who

    def note(self, rank: int, word: str) -> None:
        self._completed[rank] += word == "joined"
        (self._waiting.add if word == "waiting" else self._waiting.discard)(rank)

    def exited(self, rank: int, name: str) -> None:
        self._waiting.discard(rank)
        if self._earliest_exit is None or self._completed[rank] < self._earliest_exit[0]:
            self._earliest_exit = self._completed[rank], name

    def missing(self) -> str:
        """A rank that has exited short of a join in which another waits."""
        if self._earliest_exit is None:
            return ""
        completed, name = self._earliest_exit
        return name if any(self._completed[rank] >= completed for rank in self._waiting) else ""


class RankSocket:
    """The agent's end of `nodefabric._job.launcher`."""

    def __init__(self, job: str, hear: Callable[[int, str, int], None]) -> None:
        self.name = f"{job}.{secrets.token_hex(4)}"
        self._hear = hear
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        self._socket.bind(f"\0{self.name}")
        asyncio.get_running_loop().add_reader(self._socket, self.read)

    def read(self) -> None:
        for _ in range(
            4096
        ):  # more than the kernel queues, yet a stranger's flood cannot hold the agent here
            try:
                data, sender = receive_with_sender(self._socket, 64)
            except BlockingIOError:
                return
            match data.decode("ascii", "replace").split():
                # Any user can write to an abstract socket.
                case [rank, word, number] if (
                    sender and sender.uid == os.getuid() and (rank + number).isdecimal()
                ):
                    self._hear(int(rank), word, int(number))
