"""The `restart` command: in the daemon that leaves, and in the one that answers."""

from __future__ import annotations

import asyncio
import logging
import os
import signal
import subprocess
import sys
import time
from typing import IO, TYPE_CHECKING, Final

import msgspec

from fabric_core.control import Body
from fabric_core.limits import RING_VERSION, STATE_VERSION, WIRE_VERSION
from fabric_core.release import VERSION
from fabricd import systemd
from fabricd.entry import STOP_SIGNALS
from fabricd.errors import Refusal
from fabricd.restart.check import OPTION, Incumbent
from fabricd.restart.handover import capture, execute
from fabricd.server import Caller

if TYPE_CHECKING:
    from fabricd.daemon import Daemon

CHECK_TIMEOUT: Final = 60.0
REJOIN_TIMEOUT: Final = 3.0  # how long the answer waits for the peers to be as they were
POLL: Final = 0.01

log = logging.getLogger(__name__)


def _own_command() -> list[str]:
    """A script is run by its own first line, so an upgrade may bring another interpreter."""
    as_script = sys.orig_argv[1:] == sys.argv and os.access(sys.argv[0], os.X_OK)
    return sys.argv[:] if as_script else [sys.executable, *sys.orig_argv[1:]]


def _scratch() -> IO[bytes]:
    return open(os.memfd_create("nodefabric-check"), "w+b", buffering=0)


def _text(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read().decode(errors="replace")


class _Restart:
    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon
        self._command = _own_command()
        self._alone = asyncio.Lock()  # a request that waits here is served by the next daemon

    async def restart(self, caller: Caller, request: Body) -> None:
        async with self._alone:
            try:
                began = time.monotonic()
                config = await self._check()
                if not request.get("force"):
                    self._check_pause(time.monotonic() - began)
                await self._leave(caller, config)
            except (Refusal, OSError) as cause:
                log.warning("refused to restart: %s", cause)
                raise Refusal(f"the daemon has not restarted, and runs as before: {cause}") from None

    async def restarted(self, caller: Caller, request: Body) -> Body:
        """The request that a `restart` has turned into, by the time that the new daemon sees it."""
        deadline = time.monotonic() + REJOIN_TIMEOUT
        while (late := set(request["peers"]) - set(self._peers_up())) and time.monotonic() < deadline:
            await asyncio.sleep(POLL)
        return {
            "node": self._daemon.node.name,
            "pid": os.getpid(),
            "version": VERSION,
            "previous_version": request["version"],
            "endpoints": len(self._daemon.clients.by_caller),
            "seconds": time.monotonic() - request["since"],
            "late_peers": sorted(late),
        }

    def _peers_up(self) -> list[str]:
        return [peer["node"] for peer in self._daemon.network.report()["peers"] if peer["state"] == "up"]

    def _has_peers(self) -> bool:
        node = self._daemon.node
        return any(peer.joined for peer in node.peers.values() if peer.name != node.name)

    def _incumbent(self) -> Incumbent:
        daemon = self._daemon
        adverts = [rail.advert for rail in daemon.network.local.rails.values() if not rail.failure]
        return Incumbent(
            daemon.node.name,
            daemon.socket_file.path,
            daemon.socket_file.lock is None,
            STATE_VERSION,
            RING_VERSION if daemon.clients.by_caller else None,
            WIRE_VERSION if self._has_peers() else None,
            [(advert.kind, advert.address, advert.port) for advert in adverts],
            daemon.config.metrics.port if daemon.config.metrics else None,
        )

    async def _check(self) -> str:
        """Returns the new config's text. Messages flow meanwhile."""
        with _scratch() as question, _scratch() as answer, _scratch() as errors:
            question.write(msgspec.json.encode(self._incumbent()))
            question.seek(0)
            # Unlike the loop's own way, this does not copy the daemon's page tables.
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
        """The new daemon will take about as long to load as its check has."""
        timeout = self._daemon.config.peer_timeout
        if loading > timeout and self._has_peers() and self._daemon.clients.by_caller:
            raise Refusal(
                f"the new daemon takes {loading:.2f} s to load, so with a peer_timeout of {timeout:g} s its "
                "peers would give it up. Try when the node is less busy, or use --force"
            )

    async def _leave(self, caller: Caller, config: str) -> None:
        daemon = self._daemon
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # one that comes now waits for the new daemon
        try:
            await asyncio.sleep(POLL)  # and one that has just come is heard
            if daemon.stopping.is_set():
                raise Refusal("it is stopping")
            log.info("restarting in place, for uid %d", caller.uid)
            since, peers = time.monotonic(), self._peers_up()
            caller.serving = {"op": "restarted", "version": VERSION, "since": since, "peers": peers}
            systemd.notify("RELOADING=1", f"MONOTONIC_USEC={int(since * 1e6)}", "WATCHDOG=1")
            daemon.pump.flush()
            await daemon.network.stop()
            try:
                execute(self._command, capture(daemon, config))
            finally:  # reached only if that has failed
                await daemon.network.start()
                systemd.notify("READY=1")
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def install(daemon: Daemon) -> None:
    restart = _Restart(daemon)
    daemon.server.command("restart", restart.restart, privileged=True)
    daemon.server.command("restarted", restart.restarted, privileged=True)
