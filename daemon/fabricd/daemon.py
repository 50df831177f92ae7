"""Builds the daemon's parts, and starts and stops them in order."""

from __future__ import annotations

import asyncio
import logging
import os
import secrets
from typing import TYPE_CHECKING, Final

from fabric_core.config import Config
from fabric_core.control import Body
from fabric_core.limits import SECOND
from fabric_core.native.memory import Memory
from fabric_core.node.node import Node
from fabric_core.node.observer import Observer
from fabric_core.node.state import Settings
from fabric_core.release import VERSION
from fabricd import pump
from fabricd.clients import Clients
from fabricd.commands import bench, examine, locate, ping, rail, why
from fabricd.errors import StartupError
from fabricd.keys import load_key
from fabricd.listener import SocketFile
from fabricd.metrics import Exporter
from fabricd.network import Network
from fabricd.notes import Notes
from fabricd.restart import command as restart
from fabricd.restart.handover import Handover
from fabricd.server import Caller, Server

if TYPE_CHECKING:
    from fabric_core.trunk.link import Link

log = logging.getLogger(__name__)

STATUS_SCHEMA: Final = 1
LAST_WORDS: Final = 1.0  # seconds that a stopping daemon gives its links to deliver what they hold


class Daemon(Observer):
    """Builds its state, then receives from peers, and only then answers clients."""

    def __init__(self, config: Config, name: str, socket_file: SocketFile, handover: Handover | None) -> None:
        self.config = config
        self.socket_file = socket_file
        self.key = load_key(config)
        self.stopping = asyncio.Event()
        self.restarts = handover.restarts if handover else 0
        first_seq = int(os.environ.get("FABRICD_FIRST_SEQ", 0))
        settings = Settings(config.eager_limit, int(config.peer_timeout * SECOND), first_seq)
        self.node = (
            handover.restore_node(settings) if handover else Node(name, secrets.randbits(63) | 1, settings)
        )
        self.node.observer = self
        self.pump = pump.Pump(self.node, config.spin_us)
        self.notes = Notes(self.node)
        self.server = Server()
        self.clients = Clients(self)
        self.network = Network(self)
        self._loop = asyncio.get_running_loop()
        self._exporter = self._bind_metrics()
        self._inherited = handover.restore_callers(self) if handover else []
        if handover:
            self.network.restore(handover.network)

    def _bind_metrics(self) -> Exporter | None:
        try:
            return Exporter(self, self.config.metrics) if self.config.metrics else None
        except StartupError as error:
            if not self.restarts:
                raise
            log.error("%s", error)  # the port was free at the check, and running jobs matter more
            return None

    async def start(self) -> None:
        self.server.command("status", self._status)
        ping.install(self)
        locate.install(self)
        why.install(self)
        bench.install(self)
        rail.install(self)
        examine.install(self)
        restart.install(self)
        await self.network.start()
        while self._inherited:
            self.server.adopt(self._inherited.pop())
        if self._exporter is not None:
            await self._exporter.start()
        self.server.start(self.socket_file.listen())

    async def stop(self) -> None:
        if self._exporter is not None:
            self._exporter.stop()
        await self.server.stop()
        deadline = self._loop.time() + LAST_WORDS
        while self.node.delivering() and self._loop.time() < deadline:
            await asyncio.sleep(0.002)
        self.node.say_goodbye()
        self.pump.flush()
        await self.network.stop()
        self.pump.stop()

    def describe(self) -> Body:
        """The part of the status that any user may see."""
        return {
            "schema": STATUS_SCHEMA,
            "node": self.node.name,
            "pid": os.getpid(),
            "version": VERSION,
            "compiled": not pump.__file__.endswith(".py"),
            "restarts": self.restarts,
            **self.network.report(),
        }

    async def _status(self, caller: Caller, request: Body) -> Body:
        return self.describe() | {"endpoints": self.clients.report(caller)}

    # The node calls these in the middle of its work, so whatever may call it back is put off.

    def wanted(self, peer_name: str) -> None:
        self._loop.call_soon(self.network.wanted, peer_name)

    def link_lost(self, peer_name: str, link: Link) -> None:
        self.network.link_lost(peer_name)

    def peer_lost(self, peer_name: str, reason: str) -> None:
        self.network.peer_lost(peer_name, reason)

    def freed(self, memory: Memory) -> None:
        self.network.forget(memory)
        self._loop.call_soon(self.clients.close_freed)

    def note(self, peer_name: str, payload: bytes) -> None:
        self._loop.call_soon(self.notes.dispatch, peer_name, payload)
