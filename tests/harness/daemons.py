"""Real daemon processes, and clusters of them on loopback."""

import asyncio
import itertools
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from nodefabric import DaemonUnavailable
from nodefabric._daemon.control import request

PATIENCE = 120 if os.environ.get("GUEST_RUN") else 30
KEY = "5d1c8e07b94fa2367ec0d85b13f9a64c27e08bd5419f6a3cb72e5d80c4196fa3"

_subnets = itertools.count()


def _attempts(condition, timeout):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s: {condition}"
        yield None
    yield result


def until(condition, timeout=PATIENCE):
    """Wait for `condition()` to be true, and return it."""
    for result in _attempts(condition, timeout):
        if result:
            return result
        time.sleep(0.005)


async def eventually(condition, timeout=PATIENCE):
    """`until`, with the event loop running."""
    for result in _attempts(condition, timeout):
        if result:
            return result
        await asyncio.sleep(0.005)


def toml(values):
    return "".join(
        f"{json.dumps(key) if '.' in key else key} = {json.dumps(value)}\n" for key, value in values.items()
    )


class Daemon:
    """One `fabricd`. `node` and `socket` go in front of `config_text`, and `prefix` before the command."""

    def __init__(self, folder, name, config_text="", prefix=(), env=None, named=True):
        self.name = name
        self._identity = {"node": name} if named else {}
        self.socket = str(Path(folder, f"{name}.sock"))
        self.config = Path(folder, f"{name}.toml")
        self.prefix = list(prefix)
        self.env = env or {}
        self.process = None
        self._log = Path(folder, f"{name}.log")
        self.configure(config_text)

    def configure(self, config_text):
        self.config_text = config_text
        self.config.write_text(toml(self._identity | {"socket": self.socket}) + config_text)

    @property
    def pid(self):
        return self.process.pid

    def start(self, wait=True):
        command = [*self.prefix, sys.executable, "-m", "fabricd", "--config", str(self.config)]
        with self._log.open("a") as log:
            self.process = subprocess.Popen(command, stderr=log, env=os.environ | self.env)
        return self.wait_ready() if wait else self

    def wait_ready(self):
        def answers():
            assert self.process.poll() is None, self.log()
            try:
                return self.status()
            except DaemonUnavailable:
                return None

        until(answers)
        return self

    def status(self):
        return request("status", socket=self.socket, timeout=PATIENCE)

    def peer(self, name):
        return next((peer for peer in self.status()["peers"] if peer["node"] == name), None)

    def endpoint(self, name):
        return next((entry for entry in self.status()["endpoints"] if entry["name"] == name), None)

    def log(self):
        return self._log.read_text()

    def stop(self):
        """Stop it cleanly if it runs, and check that it never met an exception."""
        if self.process is None:
            return
        if self.process.poll() is None:
            self.process.terminate()
            self.process.send_signal(signal.SIGCONT)
            try:
                assert self.process.wait(PATIENCE) == 0, self.log()
            finally:
                self.kill()
        assert "Traceback" not in self.log(), self.log()

    def kill(self):
        if self.process is not None:
            self.process.kill()
            self.process.wait()


class Cluster:
    """Daemons on loopback addresses that no other test process uses."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.daemons = []
        self.key_file = self.folder / "key"
        self.key_file.touch(0o600)
        self.key_file.write_text(KEY)
        pid = os.getpid()
        self._prefix = f"127.{1 + pid // 250 % 250}.{pid % 250}"
        self.port = 10000 + next(_subnets) % 2000 * 10

    def address(self, node, rail=0):
        """Rails of one node differ by port, and nodes by address."""
        return f"{self._prefix}.{node + 1}", self.port + rail

    def make(self, *names, rails=1, kind="tcp", links=1, env=None, **config):
        """Daemons that all list each other, not yet started. `kind` may be a list, with one entry a rail."""
        kinds = [kind] * rails if isinstance(kind, str) else kind
        peers = {name: ["{}:{}".format(*self.address(node))] for node, name in enumerate(names)}
        made = []
        for node, name in enumerate(names):
            text = toml({"key_file": str(self.key_file), **config})
            for rail, its_kind in enumerate(kinds):
                address, port = self.address(node, rail)
                keys = {"name": f"r{rail}", "kind": its_kind, "address": address, "port": port}
                text += "[[rail]]\n" + toml(keys | ({"links": links} if its_kind == "tcp" else {}))
            made.append(Daemon(self.folder, name, text + "[peers]\n" + toml(peers), env=env))
        self.daemons += made
        return made

    def start(self, *names, **options):
        """Returns once every link is up."""
        return self.join(self.make(*names, **options))

    def join(self, daemons):
        """Start those that `make` has made."""
        for daemon in daemons:
            daemon.start(wait=False)
        for daemon in daemons:
            daemon.wait_ready()
        for daemon in daemons:
            until(
                lambda d=daemon: (
                    sum(peer["state"] == "up" for peer in d.status()["peers"]) == len(daemons) - 1
                )
            )
        return daemons

    def stop(self):
        try:
            for daemon in self.daemons:
                daemon.stop()
        finally:
            for daemon in self.daemons:
                daemon.kill()
