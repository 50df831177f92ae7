"""The `fabricd` command."""

import argparse
import asyncio
import gc
import logging
import os
import resource
import signal
import sys
from pathlib import Path
from typing import Final

import msgspec
import uvloop

from fabric_core.release import VERSION
from fabricd import systemd
from fabricd.daemon import Daemon
from fabricd.environment import SYSTEM_CONFIG, Setup, default_config, load_setup
from fabricd.errors import StartupError
from fabricd.lingering import handle_alarms
from fabricd.listener import SocketFile, claim
from fabricd.logs import start_logging
from fabricd.restart import check, store
from fabricd.restart.handover import Handover, inherit
from fabricd.sandbox import require_system_calls
from fabricd.signals import RESTART_SIGNAL, STOP_SIGNALS

SWITCH_INTERVAL: Final = 0.0002  # seconds, well under a turn of the pump

log = logging.getLogger("fabricd")


def share_the_gil() -> None:
    """Let the other threads run while the pump is busy.

    A thread demands the GIL only after it has been held for a whole switch interval. A busy pump releases the
    GIL for an instant after each turn, so with CPython's default of 5 ms the other threads would wait until
    it sleeps.
    """
    sys.setswitchinterval(SWITCH_INTERVAL)


def _prepare(config_path: Path | None, handover: Handover | None) -> tuple[Setup, SocketFile]:
    if handover is not None:
        return load_setup(config_path, handover.config), handover.socket_file()
    listener = systemd.passed_socket()
    if listener is None:
        setup = load_setup(config_path)
        return setup, claim(setup.socket)
    path = listener.getsockname()
    setup = load_setup(config_path, None, path)
    if os.path.realpath(setup.socket) != os.path.realpath(path):
        raise StartupError(f"`socket` is {setup.socket}, but the socket unit has {path}. Make them alike")
    return setup, SocketFile(path, listener, None)


def _config_after_restart(config_path: Path | None, last: check.RunningDaemon, former: str) -> str:
    """Return the new config's text, or `former` if the new one fails the checks of a restart.

    The last daemon has already exited, so refusing to start would end the jobs.
    """
    try:
        return check.check_takeover(config_path, last)
    except StartupError as error:
        log.error("kept the former config, since jobs are running: %s", error)
        return former


async def serve(config_path: Path | None, last: check.RunningDaemon | None) -> None:
    """Run the daemon. `last` describes the daemon that has left a handover with systemd, if any."""
    handover = inherit()
    if handover is not None and last is not None:
        handover.config = _config_after_restart(config_path, last, handover.config)
    setup, socket_file = _prepare(config_path, handover)
    try:
        daemon = Daemon(setup.config, setup.node, socket_file, handover)
        del handover  # it holds a copy of every queued message
        heard: set[int] = set()

        def hear(number: int) -> None:
            heard.add(number)
            daemon.stopping.set()

        for number in STOP_SIGNALS:
            asyncio.get_running_loop().add_signal_handler(number, hear, number)
        handle_alarms()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        await daemon.start()
        # A full collection stops every message while it runs, and little here is cyclic garbage.
        gc.freeze()
        gc.set_threshold(20_000, 20, 20)
        gc.enable()
        state = f'node "{daemon.node.name}" is ready at {socket_file.path}'
        log.info("%s%s", state, f", restarted as {VERSION}" if daemon.restarts else "")
        systemd.notify("READY=1", f"STATUS={state}")
        systemd.feed_watchdog()
        await daemon.stopping.wait()
        systemd.notify("STOPPING=1")
        if heard == {RESTART_SIGNAL}:
            daemon.restart.leave_to_successor(setup.text)
        await daemon.stop()
    finally:
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        socket_file.remove()
    log.info("stopped")


def main() -> None:
    parser = argparse.ArgumentParser(prog="fabricd", description="Carry this node's messages.")
    parser.add_argument(
        "--config",
        type=Path,
        metavar="FILE",
        help=f"default: {SYSTEM_CONFIG} for root, else ~/.config/fabricd/fabricd.toml, if it exists",
    )
    parser.add_argument("--version", action="version", version=VERSION)
    parser.add_argument(check.OPTION, dest="check", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    path = arguments.config or default_config()
    # Undated, because the running daemon, of whatever release, parses the last line of a check.
    start_logging(dated=not arguments.check)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    try:
        if arguments.check:
            running = msgspec.json.decode(sys.stdin.buffer.read(), type=check.RunningDaemon)
            sys.stdout.buffer.write(check.check_takeover(path, running).encode())
        else:
            last = store.withdraw()
            require_system_calls()
            share_the_gil()
            uvloop.run(serve(path, last))
    except StartupError as error:
        log.error("%s", error)
        sys.exit(1)
