"""The SDK without `await`. Blocking calls take `timeout=` seconds, release the GIL and answer Ctrl-C."""

from nodefabric._attachment import Attachment as _Attachment
from nodefabric._blocking import Endpoint, Request
from nodefabric._control import SocketPath as _SocketPath
from nodefabric._job import find_place as _find_place
from nodefabric._job import gather_addresses as _gather_addresses
from nodefabric._joined import JoinedEndpoint

__all__ = ["Endpoint", "JoinedEndpoint", "Request", "join", "open"]


def open(
    name: str | None = None, *, socket: _SocketPath = None, connect_timeout: float | None = 30.0
) -> Endpoint:
    """Open an endpoint, under a unique name if none is given.

    A call that names an endpoint not yet open waits `connect_timeout` seconds for it.
    """
    return Endpoint(_Attachment(name, socket, connect_timeout))


def join(*, socket: _SocketPath = None, connect_timeout: float | None = 30.0) -> JoinedEndpoint:
    """Open this rank's endpoint, and wait for the other ranks of its job."""
    place = _find_place()
    attachment = _Attachment(place.name, socket, connect_timeout)
    try:
        addresses = _gather_addresses(attachment.core, place, connect_timeout)
    except BaseException:
        attachment.detach()
        raise
    return JoinedEndpoint(attachment, place.rank, addresses)
