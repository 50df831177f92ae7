"""The `restart` command. The old daemon begins it, and the new daemon answers it."""

import asyncio
import logging
import os
import signal
import subprocess
import sys
import time
from typing import IO, Final

import msgspec

from fabric_core.config import Config
from fabric_core.control import Body
from fabric_core.limits import RING_VERSION, STATE_VERSION
from fabric_core.release import VERSION
from fabricd import systemd
from fabricd.clients import Clients
from fabricd.errors import Refusal
from fabricd.lending import Lending
from fabricd.network import Network
from fabricd.restart.check import OPTION, RunningDaemon
from fabricd.restart.handover import capture, execute
from fabricd.restart.peers import LivePeer
from fabricd.restart.store import deposit
from fabricd.server import Caller, Server
from fabricd.signals import STOP_SIGNALS

CHECK_TIMEOUT: Final = 60.0
REJOIN_TIMEOUT: Final = 3.0  # seconds that the answer waits for the peers to be up again
POLL: Final = 0.01

log = logging.getLogger(__name__)


def _own_command() -> list[str]:
    """The command that starts this program again.

    A script is run through its `#!` line, so that an upgrade may bring another interpreter.
    """
    as_script = sys.orig_argv[1:] == sys.argv and os.access(sys.argv[0], os.X_OK)
    return sys.argv[:] if as_script else [sys.executable, *sys.orig_argv[1:]]


def _scratch() -> IO[bytes]:
    return open(os.memfd_create("nodefabric-check"), "w+b", buffering=0)


def _text(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read().decode(errors="replace")


class Restart:
    def __init__(
        self,
        config: Config,
        server: Server,
        clients: Clients,
        network: Network,
        lending: Lending,
        stopping: asyncio.Event,
        restarts: int,
    ) -> None:
        self._config = config
        self._server = server
        self._clients = clients
        self._network = network
        self._lending = lending
        self._stopping = stopping
        self._restarts = restarts
        self._node = network.node
        self._command = _own_command()
        self._alone = asyncio.Lock()  # a request that waits here is served by the next daemon

    async def restart(self, caller: Caller, request: Body) -> None:
        async with self._alone:
            try:
                began = time.monotonic()
                force = bool(request.get("force"))
                config = await self._check(force)
                if not force:
                    self._check_pause(time.monotonic() - began)
                async with self._lending.suspended():
                    await self._leave(caller, config)
            except (Refusal, OSError) as cause:
                log.warning("refused to restart: %s", cause)
                raise Refusal(f"the daemon has not restarted, and runs as before: {cause}") from None

    async def restarted(self, caller: Caller, request: Body) -> Body:
        """Answer a `restart` in the new daemon. The old daemon has rewritten the request to this one."""
        deadline = time.monotonic() + REJOIN_TIMEOUT
        while (late := set(request["peers"]) - set(self._peers_up())) and time.monotonic() < deadline:
            await asyncio.sleep(POLL)
        return {
            "node": self._node.name,
            "pid": os.getpid(),
            "version": VERSION,
            "previous_version": request["version"],
            "endpoints": len(self._clients.by_caller),
            "seconds": time.monotonic() - request["since"],
            "late_peers": sorted(late),
        }

    def leave_to_successor(self, config: str) -> None:
        """Leave the endpoints with systemd and exit. Returns if there are none, or if that fails."""
        if not self._clients.by_caller or not systemd.manager_address():
            return
        running = self._describe(force=False)
        self._network.stop()
        try:
            handover = capture(config, self._server, self._clients, self._network, self._restarts)
            handover.children = {}  # systemd ends the children with the service
            deposit(handover, running)
        except OSError as error:
            log.error("cannot keep the jobs for the next daemon: %s", error.strerror or error)
            self._network.start(cold=False)
            return
        log.info("stopped, and left its endpoints to the next daemon")
        os._exit(0)

    def _peers_up(self) -> list[str]:
        return [peer["node"] for peer in self._network.report()["peers"] if peer["state"] == "up"]

    def _has_peers(self) -> bool:
        return any(peer.joined for peer in self._node.peers.values() if peer.name != self._node.name)

    def _describe(self, force: bool) -> RunningDaemon:
        rails = [rail for rail in self._network.local.rails.values() if not rail.failure]
        bound = [(rail.advert, each) for rail in rails for each in (rail.advert.address, *rail.aliases)]
        met = [remote for remote in self._network.joined() if remote.keys]
        peers = [
            LivePeer(each.name, each.keys, each.adverts, self._network.cut_pairs(each.name)) for each in met
        ]
        return RunningDaemon(
            self._node.name,
            self._server.socket_file.path,
            self._server.socket_file.lock is None,
            STATE_VERSION,
            RING_VERSION if self._clients.by_caller else None,
            min((remote.version for remote in met), default=None),
            [(advert.kind, address, advert.port) for advert, address in bound],
            self._config.metrics.port if self._config.metrics else None,
            [] if force else peers,
        )

    async def _check(self, force: bool) -> str:
        """Run the check in a child, and return the new config's text. Messages keep flowing meanwhile."""
        with _scratch() as question, _scratch() as answer, _scratch() as errors:
            question.write(msgspec.json.encode(self._describe(force)))
            question.seek(0)
            # Unlike the event loop's subprocesses, `Popen` does not copy the daemon's page tables.
            child = subprocess.Popen([*self._command, OPTION], stdin=question, stdout=answer, stderr=errors)
            try:
                async with asyncio.timeout(CHECK_TIMEOUT):
                    while child.poll() is None:
                        await asyncio.sleep(POLL)
            except TimeoutError:
                raise Refusal(f"the installed daemon took over {CHECK_TIMEOUT:g} s to load") from None
            finally:
                child.kill()
                child.wait()
            if child.returncode == 0:
                return _text(answer)
            last = _text(errors).strip().rpartition("\n")[2] or f"it ended with status {child.returncode}"
            if last.startswith("fabricd: "):
                raise Refusal(last.removeprefix("fabricd: "))
            raise Refusal(f"the installed daemon does not load: {last}")

    def _check_pause(self, loading: float) -> None:
        """Refuse if the peers would time out. The new daemon will load about as slowly as its check did."""
        timeout = self._config.peer_timeout
        if loading > timeout and self._has_peers() and self._clients.by_caller:
            raise Refusal(
                f"the new daemon takes {loading:.2f} s to load, so with a peer_timeout of {timeout:g} s its "
                "peers would give it up. Try when the node is less busy, or use --force"
            )

    async def _leave(self, caller: Caller, config: str) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # from now on they wait for the new daemon
        try:
            await asyncio.sleep(POLL)  # let the loop handle a signal that has just come
            if self._stopping.is_set():
                raise Refusal("it is stopping")
            log.info("restarting in place, for uid %d", caller.uid)
            since, peers = time.monotonic(), self._peers_up()
            caller.serving = {"op": "restarted", "version": VERSION, "since": since, "peers": peers}
            systemd.notify("RELOADING=1", f"MONOTONIC_USEC={int(since * 1e6)}", "WATCHDOG=1")
            self._network.stop()
            try:
                handover = capture(config, self._server, self._clients, self._network, self._restarts)
                execute(self._command, handover)
            finally:  # reached only if the exec has failed
                self._network.start(cold=False)
                systemd.notify("READY=1")
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
