"""Daemons on RDMA devices: the guest's (see tools/guest-run), or the cards in $NODEFABRIC_RDMA."""

import contextlib
import itertools
import json
import os
import subprocess
import time

from harness.daemons import Daemon

CARDS = os.environ.get("NODEFABRIC_RDMA", "").split(",")
# For each side, its device on each rail.
SIDES = ([CARDS[0]], [CARDS[-1]]) if CARDS[0] else (["rxe_a0", "rxe_a1"], ["rxe_b0", "rxe_b1"])
PATIENCE = 150  # seconds; everything is fifteen times slower in the guest

_ports = itertools.count(17470)  # below those that the kernel gives to dialling sockets


def until(condition, explain=lambda: ""):
    """Asks seldom, since a `status` is costly in the guest."""
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still waiting after {PATIENCE} s: {explain()}"
        time.sleep(0.1)
    return result


def verbs_rails(side, kinds=("ud", "rc"), rails=2, **keys):
    return [
        {"name": f"{kind}{number}", "kind": kind, "device": device, **keys}
        for number, device in enumerate(SIDES[side][:rails])
        for kind in kinds
    ]


class Site:
    """Daemons that share a key, each with a TCP rail on loopback besides the rails that it is given."""

    def __init__(self, folder):
        self.folder = folder
        self.daemons = []
        self._ports = {}
        self._key = folder / "key"
        self._key.write_text(os.urandom(32).hex())
        self._key.chmod(0o600)

    def add(self, name, rails, peers=(), prefix=(), **settings):
        """A daemon that is not started yet. With `rails=None` it finds its own."""
        settings = {"key_file": str(self._key), "port": self._port(name), **settings}
        settings = {"peer_timeout": 300, "arena_size": "8MiB", "spin_us": 0, **settings}
        settings = {"encryption": "off", **settings}  # only a plain link registers and READs
        tables = [("", settings), ("[peers]", {peer: [f"127.0.0.1:{self._port(peer)}"] for peer in peers})]
        if rails is not None:
            tables += [("[[rail]]", rail) for rail in [*rails, {"name": "tcp", "address": "127.0.0.1"}]]
        lines = []
        for title, keys in tables:
            lines += [title, *(f"{key} = {json.dumps(value)}" for key, value in keys.items())]
        self.daemons.append(Daemon(self.folder, name, "\n".join(lines) + "\n", prefix=prefix))
        return self.daemons[-1]

    def running_first(self, code):
        """A prefix that has a daemon run `code` as it starts. A site has only one."""
        (self.folder / "sitecustomize.py").write_text(code)
        return "env", f"PYTHONPATH={self.folder}:{os.environ.get('PYTHONPATH', self.folder)}"

    def start(self, *daemons):
        for daemon in daemons:
            daemon.start(wait=False)
        until(lambda: all("is ready" in daemon.log() or daemon.process.poll() for daemon in daemons))
        return [daemon.wait_ready() for daemon in daemons]

    def __enter__(self):
        return self

    def __exit__(self, error, *_):
        with contextlib.ExitStack() as stack:
            for daemon in self.daemons:
                if error is None:
                    stack.callback(daemon.stop)
                elif daemon.process is not None:
                    daemon.kill()
                    print(f"--- {daemon.name}\n{daemon.log()}")

    def _port(self, name):
        if name not in self._ports:
            self._ports[name] = next(_ports)
        return self._ports[name]


def links(daemon, peer):
    """By the name of the rail."""
    found = [entry["links"] for entry in daemon.status()["peers"] if entry["node"] == peer.name]
    return {link["rail"]: link for entry in found for link in entry}


def rails(daemon):
    return {rail["name"]: rail for rail in daemon.status()["rails"]}


def await_links(daemon, peer, **states):
    """Wait until each named link is in its state, or in one of a tuple of them."""

    def reached():
        now = links(daemon, peer)
        return all(name in now and now[name]["state"] in wanted for name, wanted in states.items())

    until(reached, lambda: links(daemon, peer))


@contextlib.contextmanager
def counting(daemon, peer, counter="tx_bytes"):
    """Yields a dict that, after the block, has the bytes that each link carried during it."""
    before, carried = links(daemon, peer), {}
    yield carried
    carried.update(
        {
            name: link[counter] - before.get(name, {}).get(counter, 0)
            for name, link in links(daemon, peer).items()
        }
    )


def share(carried, prefix):
    """It is 0 if nothing was carried, as when a late receiver only works through its backlog."""
    total = sum(carried.values())
    return total and sum(count for name, count in carried.items() if name.startswith(prefix)) / total


def shell(command):
    return subprocess.run(command, shell=True, check=True, text=True, stdout=subprocess.PIPE).stdout
