"""The calling side of a new comm.

The caller greets the listener's endpoint with its own port and a random even tag. The answer comes from
the listening process's shared endpoint, and is empty or a refusal. From then on the caller receives on
that tag, and the listener on the next.
"""

from __future__ import annotations

import asyncio
import contextlib
import secrets
import struct
from typing import Any, Final

from distributed.comm.core import CommClosedError, Connector, FatalCommClosedError

from nodefabric import DaemonUnavailable, FabricError
from nodefabric._endpoint.loop import Waker
from nodefabric._libnf.core import WATCH, Contact, Request
from nodefabric.dask._addresses import PREFIX, endpoint_name, join, refuse_encryption, split
from nodefabric.dask._channel import Channel
from nodefabric.dask._comm import FabricComm
from nodefabric.dask._station import ANSWERS, GREETINGS, Station, get_station

GREETING: Final = struct.Struct("<qq")
DEFAULT_PORT: Final = 8786


class FabricConnector(Connector):
    async def connect(self, address: str, deserialize: bool = True, **options: Any) -> FabricComm:
        refuse_encryption(address, options)
        host, port = split(address)
        if not port:
            raise ValueError(f"{PREFIX + address!r} has no port; a scheduler's is {DEFAULT_PORT} by default")
        try:
            station = get_station()
            station.attend()
            node = station.nodes.get(host) or await asyncio.to_thread(station.locate, host)
            channel = await _call(station, station.core.contact(f"{node}/{endpoint_name(port)}"), port)
        except DaemonUnavailable as error:
            raise FatalCommClosedError(f"cannot connect to {PREFIX}{address}: {error}") from error
        except FabricError as error:
            raise CommClosedError(f"cannot connect to {PREFIX}{address}: {error}") from error
        return FabricComm(channel, join(station.node, station.port), join(node, port), deserialize)


async def _call(station: Station, door: Contact, port: int) -> Channel:
    core = station.core
    tag = secrets.randbits(61) << 1
    answer = core.receive(None, tag, ANSWERS)
    answer.label = f"the answer of {join(station.node_of(door), port)}"
    gone = core.begin(WATCH, door)  # first, so that it watches no later life than the one greeted
    greeting = station.send(door, GREETING.pack(station.port, tag), port, GREETINGS)
    waker = Waker(asyncio.get_running_loop())
    core.on_done(answer, waker)
    core.on_done(gone, waker)

    def hang_up(_: Request) -> None:
        with contextlib.suppress(FabricError):
            _open(station, answer).abort()

    try:
        await waker.future
    except asyncio.CancelledError:
        if core.cancel(greeting) and core.cancel(gone):
            core.cancel(answer)
        else:  # the listener may yet answer, and would then wait for ever
            core.on_done(gone, lambda _: core.cancel(answer))
            core.on_done(answer, lambda _: core.cancel(gone))
            core.on_done(answer, hang_up)
        raise
    core.cancel(greeting)
    core.cancel(gone)
    if core.cancel(answer):
        raise gone.error or door.lost(core.ending(door))
    return _open(station, answer)


def _open(station: Station, answer: Request) -> Channel:
    if answer.contact is None:
        raise answer.error or FabricError("the call was given up")
    if answer.size:
        raise FabricError(str(answer.data, "utf-8"))
    return Channel(station, answer.contact, answer.tag, answer.tag + 1)
