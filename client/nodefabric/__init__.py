"""Ordered, tagged messages between the processes of a cluster.

    async with nodefabric.open("sink") as ep:
        await ep.send("b/source", b"hello", tag=7)
        message = await ep.recv(tag=8)

`nodefabric.sync` is the same without `await`.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from nodefabric import sync
from nodefabric._errors import (
    BadObject,
    Cancelled,
    DaemonUnavailable,
    FabricError,
    LimitExceeded,
    NameInUse,
    PeerLost,
    Truncated,
)
from nodefabric._libnf.core import Envelope, Message

__all__ = [
    "BadObject",
    "Cancelled",
    "DaemonUnavailable",
    "Endpoint",
    "Envelope",
    "FabricError",
    "JoinedEndpoint",
    "LimitExceeded",
    "Message",
    "NameInUse",
    "PeerLost",
    "Request",
    "Truncated",
    "join",
    "open",
    "sync",
]

# These names are imported on first use, because importing asyncio would double the start-up time of a rank
# that uses only `nodefabric.sync`.
_LAZY = {
    "Endpoint": "_endpoint.asynchronous",
    "Request": "_endpoint.asynchronous",
    "JoinedEndpoint": "_job.asynchronous",
    "join": "_opening",
    "open": "_opening",
}

if TYPE_CHECKING:
    from nodefabric._endpoint.asynchronous import Endpoint, Request
    from nodefabric._job.asynchronous import JoinedEndpoint
    from nodefabric._opening import join, open
else:

    def __getattr__(name):
        if name not in _LAZY:
            raise AttributeError(f"module 'nodefabric' has no attribute {name!r}")
        value = globals()[name] = getattr(_import_module(f"nodefabric.{_LAZY[name]}"), name)
        return value
