"""Daemons that serve one job, joined by loopback links, under a key of their own."""

import asyncio
import contextlib
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import time
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tomli_w

from fabric_core.config import VERBS_KINDS
from fabricctl.launch.children import Child, Children
from fabricctl.launch.messages import Private
from nodefabric import DaemonUnavailable
from nodefabric._daemon.control import request

LOOPBACK = "127.0.0.1"
START_TIME = 60.0
STOP_TIME = 5.0


class DaemonFailed(Exception):
    pass


def configs(plan: Private, new_port: Callable[[], int]) -> dict[str, str]:
    """Each node's config: the user's settings, with names, addresses and key replaced by ours."""
    settings = tomllib.loads(plan.settings)
    rails = settings.pop("rail", [])
    if not isinstance(rails, list) or not all(isinstance(rail, dict) for rail in rails):
        raise ValueError("each rail is a table that starts with [[rail]], in double brackets")
    if all(map(_is_verbs, rails)):
        rails.append({"name": "lo"})
    settings.pop("metrics", None)  # several daemons cannot share its port

    def placed(number: int, rail: dict[str, Any]) -> dict[str, Any]:
        named = {"name": f"r{number}"} | rail
        if _is_verbs(rail):
            return named
        kept = {key: value for key, value in named.items() if key not in ("interface", "subnet")}
        return kept | {"address": LOOPBACK, "port": new_port()}

    nodes = {f"node{n}": [placed(*each) for each in enumerate(rails)] for n in range(plan.count)}
    peers = {
        node: [f"{LOOPBACK}:{rail['port']}" for rail in own if not _is_verbs(rail)]
        for node, own in nodes.items()
    }
    shared = settings | {"key_file": f"{plan.folder}/key", "peers": peers}
    return {
        node: tomli_w.dumps(shared | {"node": node, "socket": f"{plan.folder}/{node}.sock", "rail": own})
        for node, own in nodes.items()
    }


def _is_verbs(rail: dict[str, Any]) -> bool:
    return str(rail.get("kind")).lower() in VERBS_KINDS


class PrivateDaemons:
    def __init__(self, plan: Private, children: Children) -> None:
        self.sockets: dict[str, str] = {}
        self.processes: dict[str, Child] = {}
        self._plan = plan
        self._folder = Path(plan.folder)
        self._children = children
        self._held = contextlib.ExitStack()

    async def start(self) -> None:
        """Returns once every daemon answers, with all its links up."""
        self._folder.mkdir(mode=0o700)
        self._held.callback(shutil.rmtree, self._folder, ignore_errors=True)
        (self._folder / "key").touch(mode=0o600)
        (self._folder / "key").write_text(secrets.token_hex(32))
        env = {name: value for name, value in os.environ.items() if name != "NOTIFY_SOCKET"}
        for node, text in configs(self._plan, self._reserve_port).items():
            config = self._folder / f"{node}.toml"
            config.write_text(text)
            with config.with_suffix(".log").open("wb") as log:
                command = [sys.executable, "-P", "-m", "fabricd", "--config", str(config)]
                self.processes[node] = self._children.start(
                    command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=env
                )
            self.sockets[node] = str(config.with_suffix(".sock"))
        deadline = time.monotonic() + START_TIME
        for node in self.sockets:
            while not self._is_joined(node):
                for name, child in self.processes.items():
                    if child.exited.done():
                        raise DaemonFailed(
                            f"the private daemon {name} did not start: {self.last_log_line(name)}"
                        )
                if time.monotonic() > deadline:
                    raise DaemonFailed(f"the private daemon {node} is not ready: {self.last_log_line(node)}")
                await asyncio.sleep(0.02)

    async def stop(self) -> None:
        for child in self.processes.values():
            child.signal(signal.SIGTERM)
            child.signal(signal.SIGCONT)
        if self.processes:
            await asyncio.wait([child.exited for child in self.processes.values()], timeout=STOP_TIME)
        self._held.close()

    def last_log_line(self, node: str) -> str:
        return (self._folder / f"{node}.log").read_text(errors="replace").rstrip().rpartition("\n")[2]

    def _is_joined(self, node: str) -> bool:
        try:
            peers = request("status", socket=self.sockets[node])["peers"]
        except DaemonUnavailable:
            return False
        return sum(peer["state"] == "up" for peer in peers) == len(self.sockets) - 1

    def _reserve_port(self) -> int:
        """Bound but never listening, the port is given to nobody else, yet the daemon may bind it too."""
        while True:
            holder = self._held.enter_context(socket.socket())
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind((LOOPBACK, 0))
            with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as trial:
                trial.bind(holder.getsockname())
                return int(holder.getsockname()[1])
