"""The listening side of a new comm."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import inspect
import itertools
import logging
import weakref
from collections.abc import Callable
from typing import Any

from distributed.comm.core import BaseListener, Comm, CommClosedError

from nodefabric import FabricError, NameInUse, sync
from nodefabric._endpoint.base import core_of
from nodefabric._libnf.core import ANY, Contact, Core, Request
from nodefabric.dask._addresses import (
    MAX_FIXED_PORT,
    PREFIX,
    SLOTS,
    endpoint_name,
    join,
    refuse_encryption,
    split,
)
from nodefabric.dask._comm import FabricComm
from nodefabric.dask._connector import CONNECT_REQUEST
from nodefabric.dask._shared import ANSWERS, CONNECTS, SharedEndpoint, receive_each, shared_endpoint
from nodefabric.dask._stream import CommStream

logger = logging.getLogger("distributed.comm.fabric")

_accepting: weakref.WeakSet[SharedEndpoint] = weakref.WeakSet()  # the endpoints that take connect requests
_slots = itertools.cycle(range(1, SLOTS))  # in rotation, so that a closed port is not soon reused


def _take_requests(shared: SharedEndpoint, core: Core) -> None:
    """Hand each connect request that arrives at the endpoint `core` to the listener on its port."""

    def post() -> Request | None:
        with contextlib.suppress(FabricError):
            return core.receive(None, ANY, CONNECTS)
        return None

    def take(request: Request) -> bool:
        if request.contact is None:
            return False
        with contextlib.suppress(FabricError):
            client = shared.core.contact(request.contact.address)
            port, tag = CONNECT_REQUEST.unpack(request.data)
            if accept := shared.listeners.get(request.tag):
                accept(client, port, tag)
            else:
                _refuse(shared, client, tag)
        return True

    receive_each(core, post, take, "watch for new Dask comms")


def _refuse(shared: SharedEndpoint, client: Contact, tag: int) -> None:
    shared.send(client, b"nothing listens there any more", tag, ANSWERS)


class FabricListener(BaseListener):
    """Listens on this node, whatever host it is given: the daemon chooses the NICs."""

    prefix = PREFIX

    def __init__(
        self,
        location: str,
        handler: Callable[[Comm], Any],
        deserialize: bool = True,
        allow_offload: bool = True,
        **options: Any,
    ) -> None:
        super().__init__()
        refuse_encryption(location, options)
        _, self._port = split(location)
        if self._port > MAX_FIXED_PORT:
            raise ValueError(
                f"cannot listen on {PREFIX}{location}: choose a port up to {MAX_FIXED_PORT}, or 0"
            )
        self._handler = handler
        self._deserialize = deserialize
        self._allow_offload = allow_offload
        self._address = ""
        self._listening = False
        self._port_endpoint: sync.Endpoint | None = None  # only for a port that the user chose
        self._tasks: set[asyncio.Task[None]] = set()

    async def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        try:
            shared = self._shared = shared_endpoint()
            if self._port:
                self._port_endpoint = sync.open(endpoint_name(self._port), socket=shared.core.socket)
        except NameInUse:
            raise OSError(errno.EADDRINUSE, f"{join(shared.node, self._port)} is already in use") from None
        except FabricError as error:
            raise OSError(f"cannot listen on {PREFIX}: {error}") from error
        with shared.lock:
            self._port = self._port or self._free_port()
            self._address = join(shared.node, self._port)
            self._listening = True
            shared.listeners[self._port] = self._on_request
            if self._port_endpoint is not None:
                _take_requests(shared, core_of(self._port_endpoint))
            elif shared not in _accepting:
                _accepting.add(shared)
                _take_requests(shared, shared.core)
        shared.watch_doorbell()

    def _free_port(self) -> int:
        for slot in itertools.islice(_slots, SLOTS):
            if self._shared.port + slot not in self._shared.listeners:
                return self._shared.port + slot
        raise OSError(errno.EADDRINUSE, f"this process has {SLOTS - 1} listeners already; stop some")

    def stop(self) -> None:
        if self._listening:
            self._listening = False
            del self._shared.listeners[self._port]
            if self._port_endpoint is not None:
                self._port_endpoint.close()

    def _on_request(self, client: Contact, port: int, tag: int) -> None:
        try:
            self._loop.call_soon_threadsafe(self._accept, client, port, tag)
        except RuntimeError:  # the loop has closed
            _refuse(self._shared, client, tag)

    def _accept(self, client: Contact, port: int, tag: int) -> None:
        shared = self._shared
        with contextlib.suppress(FabricError):  # the daemon is gone, and the client knows
            if not self._listening:
                _refuse(shared, client, tag)
                return
            shared.send(client, b"", tag, ANSWERS)
            stream = CommStream(shared, client, tag + 1, tag)
            comm = FabricComm(stream, self._address, join(shared.node_of(client), port), self._deserialize)
            comm.allow_offload = self._allow_offload
            task = self._loop.create_task(self._serve(comm))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _serve(self, comm: FabricComm) -> None:
        if not self._listening:
            comm.abort()  # too late for `abort_handshaking_comms`
            return
        try:
            await self.on_connection(comm)
        except CommClosedError:
            logger.info("Connection from %s closed before its handshake was over", comm.peer_address)
            return
        if inspect.isawaitable(handling := self._handler(comm)):
            await handling

    def get_host_port(self) -> tuple[str, int]:
        return split(self.listen_address.removeprefix(PREFIX))

    @property
    def listen_address(self) -> str:
        if not self._address:
            raise ValueError("the listener has no address until it is started")
        return self._address

    @property
    def contact_address(self) -> str:
        return self.listen_address
