"""The endpoint that all the comms of a process share, whichever event loops they run on."""

from __future__ import annotations

import asyncio
import contextlib
import os
import random
import threading
import weakref
from collections.abc import Callable
from queue import SimpleQueue
from typing import Final

from nodefabric import DaemonUnavailable, FabricError, NameInUse, sync
from nodefabric._daemon.control import request
from nodefabric._endpoint.base import core_of
from nodefabric._endpoint.loop import answer_doorbell
from nodefabric._job.joining import find_or_start_daemon
from nodefabric._libnf.core import Contact, Core, Request
from nodefabric.dask._addresses import ENDPOINT_NUMBERS, SLOTS, endpoint_name

# Matching contexts. A connect request's tag is the port. Every other tag is one direction of one comm.
CONNECTS: Final = 64
ANSWERS: Final = 65
HEADS: Final = 66
BODIES: Final = 67

CONNECT_TIMEOUT: Final = 10.0  # of one attempt; Dask tries again until its own time is up
LOCATE_TIMEOUT: Final = 30.0
OWN_HOSTS: Final = ("", "0.0.0.0", "::", "localhost", "127.0.0.1", "::1")

_random = random.SystemRandom()  # not the module's generator, which programs seed and forks copy


def receive_each(
    core: Core, post: Callable[[], Request | None], take: Callable[[Request], bool], label: str
) -> None:
    """Keep one receive posted, for as long as `post` gives one and `take` returns true."""

    def resume(finished: Request | None) -> None:
        while finished is None or take(finished):
            if (finished := post()) is None:
                return
            if not finished.finished:
                finished.label = label
                core.on_done(finished, resume)
                return

    resume(None)


def _forget_error(send: Request) -> None:
    send.seen = True  # otherwise the endpoint would keep it for a `flush` that never comes


class SharedEndpoint:
    """Every loop with a comm watches this endpoint's doorbell. The first to wake makes progress for all."""

    def __init__(self) -> None:
        socket = find_or_start_daemon()
        self._private = socket is not None
        while True:
            self.port: int = _random.choice(ENDPOINT_NUMBERS) * SLOTS
            with contextlib.suppress(NameInUse):
                self._endpoint = sync.open(
                    endpoint_name(self.port), socket=socket, connect_timeout=CONNECT_TIMEOUT
                )
                break
        self.core: Core = core_of(self._endpoint)
        self.node = self._endpoint.address.partition("/")[0]
        self.nodes = dict.fromkeys((*OWN_HOSTS, self.node), self.node)  # by host
        self.listeners: dict[int, Callable[[Contact, int, int], None]] = {}  # by port
        self.lock = threading.Lock()
        self._loops: weakref.WeakSet[asyncio.AbstractEventLoop] = weakref.WeakSet()
        self._deferred: SimpleQueue[Callable[[], object]] = SimpleQueue()
        threading.Thread(target=self._run_deferred, name="nodefabric dask", daemon=True).start()

    def locate(self, host: str) -> str:
        """The node that a node name, a host name or an IP address stands for. Only the first call blocks."""
        if host not in self.nodes:
            try:
                answer = request("locate", socket=self.core.socket, timeout=LOCATE_TIMEOUT, host=host)
            except FabricError as error:
                self._require_other_nodes(host)
                raise OSError(
                    f"cannot tell which node {host!r} is; use a name that `fabricctl status` shows"
                ) from error
            if answer["node"] != self.node:
                self._require_other_nodes(host)
            self.nodes[host] = answer["node"]
        return self.nodes[host]

    def _require_other_nodes(self, host: str) -> None:
        if self._private:
            raise DaemonUnavailable(
                f"no daemon runs here, and a private one cannot reach {host!r}. "
                "Start `fabricd`, or name its socket in $FABRIC_SOCKET"
            )

    def node_of(self, contact: Contact) -> str:
        node = contact.address.partition("/")[0]
        self.nodes[node] = node
        return node

    def send(self, contact: Contact, data: object, tag: int, context: int) -> Request:
        self.core.take_discard(contact)  # an earlier loss concerned comms that are closed by now
        send = self.core.send(contact, data, tag, context)
        self.core.on_done(send, _forget_error)
        return send

    def watch_doorbell(self) -> None:
        """Have the running loop watch the doorbell and make progress from now on."""
        loop = asyncio.get_running_loop()
        if loop not in self._loops and self.core.failure is None:
            loop.add_reader(self.core.loop_doorbell(), answer_doorbell, self.core, lambda: True)
            self._loops.add(loop)
            answer_doorbell(self.core, lambda: True)

    def defer(self, call: Callable[[], object]) -> None:
        """Run `call` on a helper thread, for a finalizer that runs inside the core or without a loop."""
        self._deferred.put(call)

    def _run_deferred(self) -> None:
        while True:
            self._deferred.get()()


class _Registry:
    """The shared endpoint for each value of $FABRIC_SOCKET. An endpoint whose daemon died is replaced."""

    def __init__(self) -> None:
        self.reset()
        os.register_at_fork(after_in_child=self.reset)

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._open: dict[str, SharedEndpoint] = {}

    def get(self) -> SharedEndpoint:
        socket = os.environ.get("FABRIC_SOCKET", "")
        with self._lock:
            if socket not in self._open or self._open[socket].core.failure is not None:
                self._open[socket] = SharedEndpoint()
            return self._open[socket]


shared_endpoint = _Registry().get
