"""The answering side of a new comm."""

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
from nodefabric.dask._channel import Channel
from nodefabric.dask._comm import FabricComm
from nodefabric.dask._connector import GREETING
from nodefabric.dask._station import ANSWERS, GREETINGS, Station, get_station, receive_each

logger = logging.getLogger("distributed.comm.fabric")

_greeted: weakref.WeakSet[Station] = weakref.WeakSet()
_slots = itertools.cycle(range(1, SLOTS))  # in turn, so that a closed listener's port rests


def _take_greetings(station: Station, door: Core) -> None:
    """Hand each greeting that comes through `door` to the listener on its port."""

    def post() -> Request | None:
        with contextlib.suppress(FabricError):
            return door.receive(None, ANY, GREETINGS)
        return None

    def take(greeting: Request) -> bool:
        if greeting.contact is None:
            return False
        with contextlib.suppress(FabricError):
            caller = station.core.contact(greeting.contact.address)
            port, tag = GREETING.unpack(greeting.data)
            if accept := station.listeners.get(greeting.tag):
                accept(caller, port, tag)
            else:
                _refuse(station, caller, tag)
        return True

    receive_each(door, post, take, "watch for new Dask comms")


def _refuse(station: Station, caller: Contact, tag: int) -> None:
    station.send(caller, b"nothing listens there any more", tag, ANSWERS)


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
        self._doorway: sync.Endpoint | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    async def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        try:
            station = self._station = get_station()
            if self._port:
                self._doorway = sync.open(endpoint_name(self._port), socket=station.core.socket)
        except NameInUse:
            raise OSError(errno.EADDRINUSE, f"{join(station.node, self._port)} is already in use") from None
        except FabricError as error:
            raise OSError(f"cannot listen on {PREFIX}: {error}") from error
        with station.lock:
            self._port = self._port or self._free_port()
            self._address = join(station.node, self._port)
            self._listening = True
            station.listeners[self._port] = self._greeted
            if self._doorway is not None:
                _take_greetings(station, core_of(self._doorway))
            elif station not in _greeted:
                _greeted.add(station)
                _take_greetings(station, station.core)
        station.attend()

    def _free_port(self) -> int:
        for slot in itertools.islice(_slots, SLOTS):
            if self._station.port + slot not in self._station.listeners:
                return self._station.port + slot
        raise OSError(errno.EADDRINUSE, f"this process has {SLOTS - 1} listeners already; stop some")

    def stop(self) -> None:
        if self._listening:
            self._listening = False
            del self._station.listeners[self._port]
            if self._doorway is not None:
                self._doorway.close()

    def _greeted(self, caller: Contact, port: int, tag: int) -> None:
        try:
            self._loop.call_soon_threadsafe(self._accept, caller, port, tag)
        except RuntimeError:  # the loop has closed
            _refuse(self._station, caller, tag)

    def _accept(self, caller: Contact, port: int, tag: int) -> None:
        station = self._station
        with contextlib.suppress(FabricError):  # the daemon is gone, and the caller knows
            if not self._listening:
                _refuse(station, caller, tag)
                return
            station.send(caller, b"", tag, ANSWERS)
            channel = Channel(station, caller, tag + 1, tag)
            comm = FabricComm(channel, self._address, join(station.node_of(caller), port), self._deserialize)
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
