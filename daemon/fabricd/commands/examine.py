"""`examine`: gathers the facts for `fabricctl doctor`: limits, kernel settings, and the peers' settings."""

import asyncio
import contextlib
import fcntl
import os
import resource
import socket
import stat
import sys
import termios
from pathlib import Path
from typing import Final

import msgspec

from fabric_core.config import Config
from fabric_core.control import Body
from fabric_core.crypto.strength import is_guessable
from fabric_core.limits import MAX_HANDSHAKE_MESSAGE, OLDEST_WIRE_VERSION, WIRE_VERSION
from fabric_core.wire.handshake import MAGIC, PREFIX
from fabricd.commands.rpc import Rpc
from fabricd.commands.status import Status
from fabricd.network import Network
from fabricd.quota import DescriptorQuota
from fabricd.rails.verbs import memlock
from fabricd.server import Caller

TIMEOUT: Final = 1.5  # for a peer's answer, and for each half of a probe
PROBES_PER_RAIL: Final = 8
SYSCTLS: Final = ("net.core.rmem_max", "net.core.wmem_max")


class _Settings(msgspec.Struct):
    """What should agree between two nodes."""

    peer_timeout: float
    mtus: dict[str, int]  # by rail


def _limit(kind: int) -> int | None:
    soft = resource.getrlimit(kind)[0]
    return None if soft == resource.RLIM_INFINITY else soft


def _sysctls() -> dict[str, int]:
    values = {}
    for name in SYSCTLS:
        with contextlib.suppress(OSError):  # a network namespace may hide it
            values[name] = int(Path("/proc/sys", *name.split(".")).read_text())
    return values


def _key(key_file: str, loaded: bytes) -> Body:
    path = os.path.expanduser(key_file)
    try:
        return {"path": path, "mode": stat.S_IMODE(os.stat(path).st_mode), "guessable": is_guessable(loaded)}
    except OSError as error:
        return {"path": path, "error": error.strerror}


def _split(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


async def _swallows_full_packets(ours: str, theirs: str) -> bool:
    """Whether a TCP rail's path carries small packets, but loses packets of full size.

    The probe is an unfinished hello, which the peer reads and silently drops.
    """
    loop = asyncio.get_running_loop()
    family = socket.AF_INET6 if ours.startswith("[") else socket.AF_INET
    probe = PREFIX.pack(MAGIC, OLDEST_WIRE_VERSION, WIRE_VERSION, MAX_HANDSHAKE_MESSAGE)
    try:
        with socket.socket(family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as sock:
            sock.bind((_split(ours)[0], 0))
            async with asyncio.timeout(TIMEOUT):
                await loop.sock_connect(sock, _split(theirs))
            sock.send(probe.ljust(MAX_HANDSHAKE_MESSAGE))
            deadline = loop.time() + TIMEOUT
            while int.from_bytes(fcntl.ioctl(sock, termios.TIOCOUTQ, bytes(4)), sys.byteorder):
                if loop.time() > deadline:
                    return not sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
                await asyncio.sleep(0.01)
    except OSError:
        pass  # a firewall may let only the peer dial
    return False


class Examination:
    def __init__(
        self, config: Config, network: Network, status: Status, descriptors: DescriptorQuota
    ) -> None:
        self._config = config
        self._keys = network.keys
        self._rails = network.local.rails
        self._status = status
        self._descriptors = descriptors
        self._rpc = Rpc(network.notes, "settings", (bool, _Settings), lambda peer, _: self._settings())
        self._survey: asyncio.Task[Body] | None = None

    def _settings(self) -> _Settings:
        mtus = {name: mtu for name, rail in self._rails.items() if (mtu := rail.report().get("mtu"))}
        return _Settings(self._config.peer_timeout, mtus)

    async def examine(self, caller: Caller, request: Body) -> Body:
        # Callers share one survey, so that no user can multiply its traffic.
        if self._survey is None or self._survey.done():
            self._survey = asyncio.create_task(self._survey_peers())
        keys = list(map(_key, self._config.key_file or (), self._keys))
        return {
            **await asyncio.shield(self._survey),
            "uid": os.geteuid(),
            "nofile": _limit(resource.RLIMIT_NOFILE),
            "descriptors": self._descriptors.held.total(),
            "memlock": memlock.limit(),
            "sysctls": _sysctls(),
            "key": keys[0] if keys else None,
            "other_keys": keys[1:],
            "peer_timeout": self._config.peer_timeout,
            "rdma_devices": sorted(path.name for path in Path("/sys/class/infiniband").glob("*")),
        }

    async def _survey_peers(self) -> Body:
        status = self._status.describe()
        peers = [peer for peer in status["peers"] if peer["state"] != "down"]
        answers = asyncio.gather(*(self._rpc.ask(peer["node"], True, TIMEOUT) for peer in peers))
        paths = []
        for rail in status["rails"]:
            of_rail = [
                (peer["node"], rail["name"], rail["address"], link["address"])
                for peer in peers
                for link in peer["links"]
                if (link["rail"], link["kind"], link["index"], link["state"])
                == (rail["name"], "tcp", 0, "up")
            ]
            paths += of_rail[:: len(of_rail) // PROBES_PER_RAIL + 1]
        verdicts = await asyncio.gather(*(_swallows_full_packets(*path[2:]) for path in paths))
        return {
            "status": status,
            "peer_settings": dict(zip((peer["node"] for peer in peers), await answers, strict=True)),
            "black_holes": [path[:2] for path, swallows in zip(paths, verdicts, strict=True) if swallows],
        }
