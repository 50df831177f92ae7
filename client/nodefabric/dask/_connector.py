"""The connecting side of a new comm.

The client sends the listener a connect request, with its own port and a random even tag. The answer comes
from the listening process's shared endpoint. It is empty, or gives the reason for a refusal. From then on
the client receives on that tag, and the server on the tag after it.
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
from nodefabric.dask._comm import FabricComm
from nodefabric.dask._shared import ANSWERS, CONNECTS, SharedEndpoint, shared_endpoint
from nodefabric.dask._stream import CommStream

CONNECT_REQUEST: Final = struct.Struct("<qq")
DEFAULT_PORT: Final = 8786


class FabricConnector(Connector):
    async def connect(self, address: str, deserialize: bool = True, **options: Any) -> FabricComm:
        refuse_encryption(address, options)
        host, port = split(address)
        if not port:
            raise ValueError(f"{PREFIX + address!r} has no port; a scheduler's is {DEFAULT_PORT} by default")
        try:
            shared = shared_endpoint()
            shared.watch_doorbell()
            node = shared.nodes.get(host) or await asyncio.to_thread(shared.locate, host)
            stream = await _connect(shared, shared.core.contact(f"{node}/{endpoint_name(port)}"), port)
        except DaemonUnavailable as error:
            raise FatalCommClosedError(f"cannot connect to {PREFIX}{address}: {error}") from error
        except FabricError as error:
            raise CommClosedError(f"cannot connect to {PREFIX}{address}: {error}") from error
        return FabricComm(stream, join(shared.node, shared.port), join(node, port), deserialize)


async def _connect(shared: SharedEndpoint, listener: Contact, port: int) -> CommStream:
    core = shared.core
    tag = secrets.randbits(61) << 1
    answer = core.receive(None, tag, ANSWERS)
    answer.label = f"the answer of {join(shared.node_of(listener), port)}"
    gone = core.begin(WATCH, listener)  # before the send, so that it cannot watch a later life
    request = shared.send(listener, CONNECT_REQUEST.pack(shared.port, tag), port, CONNECTS)
    waker = Waker(asyncio.get_running_loop())
    core.on_done(answer, waker)
    core.on_done(gone, waker)

    def abort_late_answer(_: Request) -> None:
        with contextlib.suppress(FabricError):
            _open(shared, answer).abort()

    try:
        await waker.future
    except asyncio.CancelledError:
        if core.cancel(request) and core.cancel(gone):
            core.cancel(answer)
        else:  # the listener may yet answer, and would then wait for ever
            core.on_done(gone, lambda _: core.cancel(answer))
            core.on_done(answer, lambda _: core.cancel(gone))
            core.on_done(answer, abort_late_answer)
        raise
    core.cancel(request)
    core.cancel(gone)
    if core.cancel(answer):
        raise gone.error or listener.lost(core.ending(listener))
    return _open(shared, answer)


def _open(shared: SharedEndpoint, answer: Request) -> CommStream:
    if answer.contact is None:
        raise answer.error or FabricError("the connect was given up")
    if answer.size:
        raise FabricError(str(answer.data, "utf-8"))
    return CommStream(shared, answer.contact, answer.tag, answer.tag + 1)
