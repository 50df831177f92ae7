"""Configures private daemons, and waits for them to start.

A private daemon listens only on loopback, with a key and ports of its own, so it never meets a daemon that
somebody has set up. All its files are in one folder.

The caller runs each daemon's `command`, and so decides how long the daemon lives: `on_demand.py` hands it to
a supervisor, and `fabricctl` keeps it as a child that ends with the job.
"""

import contextlib
import errno
import os
import socket
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import tomli_w

from fabric_core.config import VERBS_KINDS
from nodefabric._daemon.control import request
from nodefabric._errors import DaemonUnavailable

LOOPBACK = "127.0.0.1"
START_TIME = 60.0
POLL_INTERVAL = 0.01


class PrivateDaemon(NamedTuple):
    """One daemon's name, and the paths of its files."""

    node: str
    folder: str
    stem: str  # of its files' names

    @property
    def config(self) -> str:
        return f"{self.folder}/{self.stem}.toml"

    @property
    def socket(self) -> str:
        return f"{self.folder}/{self.stem}.sock"

    @property
    def log(self) -> str:
        """Where the caller must send the daemon's stderr."""
        return f"{self.folder}/{self.stem}.log"

    @property
    def key_file(self) -> str:
        return f"{self.folder}/key"

    @property
    def command(self) -> list[str]:
        return [sys.executable, "-P", "-m", "fabricd", "--config", self.config]

    def last_log_line(self) -> str:
        with open(self.log, errors="replace") as log:
            return log.read().rstrip().rpartition("\n")[2]


class DaemonFailed(Exception):
    """A private daemon has exited as it started, or is not ready in time."""

    def __init__(self, daemon: PrivateDaemon, what: str) -> None:
        self.last_log_line = daemon.last_log_line()
        super().__init__(f"the private daemon {daemon.node} {what}: {self.last_log_line}")


def configs(
    daemons: Sequence[PrivateDaemon], settings: Mapping[str, Any], new_port: Callable[[], int]
) -> list[str]:
    """Each daemon's config: the user's `settings`, with the names, addresses and key replaced by ours."""
    rails = settings.get("rail", [])
    if not isinstance(rails, list) or not all(isinstance(rail, dict) for rail in rails):
        raise ValueError("each rail is a table that starts with [[rail]], in double brackets")
    if all(map(_is_verbs, rails)):  # the daemons need an IP rail to find each other
        rails = [*rails, {"name": "lo"}]

    def on_loopback(number: int, rail: dict[str, Any]) -> dict[str, Any]:
        named = {"name": f"r{number}"} | rail
        if _is_verbs(rail):
            return named
        kept = {key: value for key, value in named.items() if key not in ("interface", "subnet")}
        return kept | {"address": LOOPBACK, "port": new_port()}

    rails_of = {daemon: [on_loopback(*each) for each in enumerate(rails)] for daemon in daemons}
    common = {key: value for key, value in settings.items() if key != "metrics"}  # they cannot share its port
    common["peers"] = {
        daemon.node: [f"{LOOPBACK}:{rail['port']}" for rail in own if not _is_verbs(rail)]
        for daemon, own in rails_of.items()
    }
    return [
        tomli_w.dumps(
            common | {"node": each.node, "socket": each.socket, "key_file": each.key_file, "rail": own}
        )
        for each, own in rails_of.items()
    ]


def _is_verbs(rail: dict[str, Any]) -> bool:
    return str(rail.get("kind")).lower() in VERBS_KINDS


def configure(
    daemons: Sequence[PrivateDaemon], settings: Mapping[str, Any], ports: contextlib.ExitStack
) -> None:
    """Write a new key and each daemon's config into their common folder.

    Their ports stay reserved until `ports` is closed, which must not be before the daemons are ready.
    """
    _write(daemons[0].key_file, os.urandom(32).hex())
    for daemon, text in zip(daemons, configs(daemons, settings, lambda: _reserve_port(ports)), strict=True):
        _write(daemon.config, text)


def _write(path: str, text: str) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.write(text.encode())


def _reserve_port(ports: contextlib.ExitStack) -> int:
    """A port that is free for both TCP and UDP.

    A socket stays bound to it without listening. The kernel then gives the port to nobody else, while
    SO_REUSEADDR still lets the daemon bind it.
    """
    while True:
        holder = ports.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((LOOPBACK, 0))
        port: int = holder.getsockname()[1]
        if not _is_taken_for_udp(port):
            return port


def _is_taken_for_udp(port: int) -> bool:
    try:
        with socket.socket(type=socket.SOCK_DGRAM) as trial:
            trial.bind((LOOPBACK, port))
    except OSError as error:
        return error.errno == errno.EADDRINUSE  # a sandbox may forbid UDP altogether
    return False


def pauses_until_ready(
    daemons: Sequence[PrivateDaemon], has_exited: Callable[[PrivateDaemon], bool]
) -> Iterator[float]:
    """Yield the seconds to sleep, until every daemon answers and has joined the others.

    The caller does the sleeping, with or without asyncio. Raises `DaemonFailed`.
    """
    deadline = time.monotonic() + START_TIME
    for daemon in daemons:
        while not _is_ready(daemon, peers=len(daemons) - 1):
            if exited := next(filter(has_exited, daemons), None):
                raise DaemonFailed(exited, "did not start")
            if time.monotonic() > deadline:
                raise DaemonFailed(daemon, "is not ready")
            yield POLL_INTERVAL


def _is_ready(daemon: PrivateDaemon, peers: int) -> bool:
    try:
        status = request("status", socket=daemon.socket)
    except DaemonUnavailable:
        return False
    return sum(peer["state"] == "up" for peer in status["peers"]) == peers
