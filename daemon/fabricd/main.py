"""The `fabricd` command."""

import argparse
import asyncio
import gc
import logging
import os
import resource
import signal
import socket
import sys
from importlib.metadata import version
from pathlib import Path

import uvloop

from fabric_core.addresses import check_name
from fabric_core.config import Config, ConfigError, parse_config
from fabric_core.control import SYSTEM_SOCKET, user_socket
from fabricd.daemon import Daemon
from fabricd.errors import StartupError
from fabricd.listener import SocketFile

log = logging.getLogger("fabricd")

SYSTEM_CONFIG = Path("/etc/fabricd/fabricd.toml")


def load_config(path: Path | None) -> Config:
    if path is None:
        return Config()
    try:
        return parse_config(path.read_text(encoding="utf-8"))
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    except (ConfigError, UnicodeDecodeError) as error:
        raise StartupError(f"{path}: {error}") from None


def node_name(config: Config) -> str:
    try:
        return config.node or check_name(socket.gethostname().partition(".")[0], "host name")
    except ValueError as error:
        raise StartupError(f"{error}. Set `node` in the config") from None


def socket_path(config: Config, config_path: Path | None) -> str:
    if config.socket:
        return config.socket
    system = os.geteuid() == 0 or config_path == SYSTEM_CONFIG
    return SYSTEM_SOCKET if system else user_socket(os.environ, os.geteuid())


async def serve(config_path: Path | None, stopping: asyncio.Event) -> None:
    loop = asyncio.get_running_loop()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stopping.set)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM, signal.SIGINT})
    config = load_config(config_path)
    daemon = Daemon(config, node_name(config))
    path = socket_path(config, config_path)
    socket_file = SocketFile(path, private=path == user_socket(os.environ, os.geteuid()))
    try:
        await daemon.start(socket_file)
        # A full collection stops every message for as long as it takes, and little here is cyclic garbage.
        gc.freeze()
        gc.set_threshold(20_000, 20, 20)
        log.info('node "%s" is ready at %s', daemon.node.name, path)
        await stopping.wait()
        await daemon.stop()
    finally:
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGINT})
        socket_file.remove()
    log.info("stopped")


def main() -> None:
    parser = argparse.ArgumentParser(prog="fabricd", description="Carry this node's messages.")
    parser.add_argument(
        "--config", type=Path, metavar="FILE", help=f"for root, the default is {SYSTEM_CONFIG} if it exists"
    )
    parser.add_argument("--version", action="version", version=version("nodefabric"))
    path = parser.parse_args().config
    if path is None and os.geteuid() == 0 and SYSTEM_CONFIG.exists():
        path = SYSTEM_CONFIG
    logging.basicConfig(level=logging.INFO, format="fabricd: %(message)s", force=True)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    try:
        uvloop.run(serve(path, asyncio.Event()))
    except StartupError as error:
        sys.exit(f"fabricd: {error}")
