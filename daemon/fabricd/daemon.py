"""Builds the daemon's parts, and starts and stops them in order."""

from __future__ import annotations

import asyncio
import logging
import mmap
import os
import secrets
from functools import partial
from typing import Final

import psutil

from fabric_core.config import Config
from fabric_core.limits import SECOND
from fabric_core.native.memory import Memory, allocate
from fabric_core.node.driver import Observer, Settings
from fabric_core.node.node import Node
from fabric_core.trunk.link import Link
from fabricd.accounting import Ledger
from fabricd.clients import Clients
from fabricd.commands.bench import Bench
from fabricd.commands.examine import Examination
from fabricd.commands.locate import Locator
from fabricd.commands.ping import ping
from fabricd.commands.rail import drain
from fabricd.commands.status import Status
from fabricd.commands.support import Support
from fabricd.commands.why import Why
from fabricd.errors import StartupError
from fabricd.keys import load_keys
from fabricd.lending import Lending
from fabricd.libcrypto import require_libcrypto
from fabricd.listener import SocketFile
from fabricd.metrics import Exporter
from fabricd.network import Network
from fabricd.notes import Notes
from fabricd.pump import Pump
from fabricd.restart.command import Restart
from fabricd.restart.handover import Handover
from fabricd.server import Server

log = logging.getLogger(__name__)

LINGER: Final = 1.0  # seconds that a stopping daemon gives its links to deliver what they hold


class Daemon(Observer):
    """Builds its state first, then accepts peers, and only then answers clients."""

    def __init__(self, config: Config, name: str, socket_file: SocketFile, handover: Handover | None) -> None:
        keys = load_keys(config)
        require_libcrypto(config)
        first_seq = int(os.environ.get("FABRICD_FIRST_SEQ", 0))
        memory_per_user = config.memory_per_user or psutil.virtual_memory().total // 2
        settings = Settings(
            config.eager_limit,
            int(config.peer_timeout * SECOND),
            first_seq,
            memory_per_user,
            direct_rings=config.direct_rings,
            direct_links=config.direct_links,
        )
        node = handover.restore_node(settings) if handover else Node(name, secrets.randbits(63) | 1, settings)
        node.observe(self)
        self.node = node
        self.stopping = asyncio.Event()
        self.restarts = handover.restarts if handover else 0
        self.pump = Pump(node, config.spin_us)
        self.notes = Notes(node)
        self.server = Server(socket_file)
        self.ledger = Ledger(node.name, config.peer_timeout, handover.accounts if handover else None)
        self.clients = Clients(config, node, self.pump, self.server.descriptors, self.ledger)
        self.network = Network(config, keys, node, self.pump, self.notes)
        self.network.on_link_failure = self._count_link_failure
        self.lending = Lending(self.network, self.clients)
        self._loop = asyncio.get_running_loop()
        status = Status(self.network, self.clients, self.lending, self.restarts)
        self._add_commands(config, status)
        self._exporter = self._bind_metrics(config, status)
        self._inherited = handover.restore_callers(self.server, self.clients) if handover else []
        if handover:
            self.network.restore(handover.network)

    def _add_commands(self, config: Config, status: Status) -> None:
        server, clients, network, notes = self.server, self.clients, self.network, self.notes
        why = Why(notes, clients, network)
        restart = self.restart = Restart(
            config, server, clients, network, self.lending, self.stopping, self.restarts
        )
        server.command("open", clients.open)
        server.command("region", clients.region)
        server.command("status", status.status)
        server.command("ping", partial(ping, self.node))
        server.command("locate", Locator(config, notes, network.book).locate)
        server.command("why", why.why)
        server.command("testify", why.take_answer)  # a client's report; running programs send this name
        server.command("bench", Bench(server, notes).bench)
        server.command("examine", Examination(config, network, status, server.descriptors).examine)
        server.command("support", Support(config).support, privileged=True)
        server.command("drain", partial(drain, network), privileged=True)
        server.command("restart", restart.restart, privileged=True)
        server.command("restarted", restart.restarted, privileged=True)

    def _bind_metrics(self, config: Config, status: Status) -> Exporter | None:
        if not config.metrics:
            return None
        try:
            return Exporter(config.metrics, status.describe, self.clients, self.lending)
        except StartupError as error:
            if not self.restarts:
                raise
            log.error("%s", error)  # the check found the port free; carry on for the sake of the jobs
            return None

    async def start(self) -> None:
        self.network.start(cold=not self.restarts)
        while self._inherited:
            self.server.adopt(self._inherited.pop())
        if self._exporter is not None:
            await self._exporter.start()
        self.server.start()

    async def stop(self) -> None:
        if self._exporter is not None:
            self._exporter.stop()
        await self.server.stop()
        self.ledger.final_accounts()
        deadline = self._loop.time() + LINGER
        while self.node.delivering() and self._loop.time() < deadline:
            await asyncio.sleep(0.002)
        self.node.say_goodbye()
        self.network.stop()
        self.pump.stop()

    def _count_link_failure(self, peer_name: str) -> None:
        self.ledger.link_failed(peer_name, self.node.peers[peer_name].directory.egresses)

    # The node calls these in the middle of its work, so anything that may call the node is deferred.

    def wanted(self, peer_name: str) -> None:
        self._loop.call_soon(self.network.wanted, peer_name)

    def link_lost(self, peer_name: str, link: Link) -> None:
        self.network.link_lost(peer_name)

    def peer_lost(self, peer_name: str, reason: str) -> None:
        self.network.peer_lost(peer_name, reason)
        self.ledger.peer_lost(peer_name)

    def freed(self, memory: Memory) -> None:
        self.network.forget(memory)
        self._loop.call_soon(self.clients.close_freed)

    def note(self, peer_name: str, payload: bytes) -> None:
        self._loop.call_soon(self.notes.dispatch, peer_name, payload)

    def can_allocate(self, size: int) -> bool:
        """Try a mapping first, which leaves the heap as it was. If that fails, the heap may have room."""
        try:
            mmap.mmap(-1, size, mmap.MAP_PRIVATE).close()
        except OSError:
            try:
                allocate(size)
            except MemoryError:
                return False
        return True
