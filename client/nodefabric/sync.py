"""The SDK without `await`. Blocking calls take `timeout=` seconds, release the GIL and answer Ctrl-C."""

from nodefabric._daemon.control import SocketPath as _SocketPath
from nodefabric._endpoint.attachment import Attachment as _Attachment
from nodefabric._endpoint.blocking import Endpoint, Request
from nodefabric._job.blocking import JoinedEndpoint
from nodefabric._job.joining import CONNECT_TIMEOUT as _CONNECT_TIMEOUT
from nodefabric._job.joining import attach_rank as _attach_rank
from nodefabric._job.joining import meet as _meet

__all__ = ["Endpoint", "JoinedEndpoint", "Request", "join", "open"]


def open(
    name: str | None = None, *, socket: _SocketPath = None, connect_timeout: float | None = 30.0
) -> Endpoint:
    """Open an endpoint, under a unique name if none is given.

    A later call that names an endpoint which is not yet open waits `connect_timeout` seconds for it.
    """
    return Endpoint(_Attachment(name, socket, connect_timeout))


def join(*, socket: _SocketPath = None, connect_timeout: float | None = _CONNECT_TIMEOUT) -> JoinedEndpoint:
    """Open this rank's endpoint, and wait for the other ranks of its job.

    If no daemon is set up, a job on one machine gets a private one. Unless `connect_timeout` is given, a late
    rank is waited for as long as `fabricctl run` sees it alive. Ctrl-C closes the endpoint again.
    """
    attachment, place = _attach_rank(socket, connect_timeout)
    try:
        addresses = _meet(attachment.core, place, connect_timeout)
    except BaseException:
        attachment.detach()
        raise
    return JoinedEndpoint(attachment, place.rank, addresses)
