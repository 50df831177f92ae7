# compile: cython
"""What the blocking and the asyncio endpoint have in common: everything but how they wait."""

from __future__ import annotations

from collections.abc import Iterable
from operator import index
from typing import Any, SupportsIndex

from nodefabric._endpoint.attachment import Attachment
from nodefabric._endpoint.objects import dump, load
from nodefabric._errors import BadObject
from nodefabric._libnf.core import Contact, Core, Request, check_tag

Tag = int  # an alias, so that Cython keeps it a Python object and a tag out of range gets our own error
Address = str | int  # `node/name`, a name on this node or, in a job, a rank


class BaseRequest:
    """A started operation. It holds its buffer, and completes even if it is dropped."""

    _endpoint: BaseEndpoint
    _request: Request

    def done(self) -> bool:
        """Whether it has completed, failed or been cancelled."""
        if not self._request.finished:
            self._endpoint._core.poll()
        return self._request.finished

    def cancel(self) -> bool:
        """Cancel the request, unless it has been matched. Returns whether it is now cancelled."""
        return self._endpoint._core.cancel(self._request, self._endpoint._daemon_timeout)

    def __repr__(self) -> str:
        request = self._request
        return f"<Request {'cancelled' if request.cancelled else 'done' if request.finished else 'pending'}>"


class BaseEndpoint:
    """Checks the arguments of a call, and starts its request. Subclasses wait for the request."""

    __weakref__: object

    def __init__(self, attachment: Attachment, daemon_timeout: float | None = None) -> None:
        self._attachment = attachment
        self._core: Core = attachment.core
        self._daemon_timeout = daemon_timeout  # for `alloc` and `cancel`, in seconds; None is for ever

    @property
    def address(self) -> str:
        """The endpoint's address, `node/name`."""
        return self._attachment.address

    def alloc(self, size: SupportsIndex) -> memoryview:
        """Shared memory that is sent and received without a copy, and freed once nothing refers to it."""
        return self._attachment.alloc(index(size), self._daemon_timeout)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.address}>"

    def _source(self, source: Address | None) -> Contact | None:
        return None if source is None else self._core.resolve(source)

    def _filter(self, tag: Tag | None) -> int:
        return -1 if tag is None else check_tag(tag)

    def _send(self, to: Address, data: object, tag: Tag, timed: bool) -> Request:
        return self._core.send(self._core.resolve(to), data, check_tag(tag), 0, False, timed)

    def _send_object(self, to: Address, obj: object, tag: Tag, timed: bool) -> Request:
        return self._core.send_parts(self._core.resolve(to), dump(obj), check_tag(tag), timed)

    def _object_in(self, message: Any, request: Request) -> Any:
        try:
            return load(message)
        except BadObject:
            raise
        except BaseException:  # interrupted or out of memory, so leave the message for the next receive
            self._core.retract(request)
            raise

    def _receive(self, source: Address | None, tag: Tag | None) -> Request:
        return self._core.receive(self._source(source), self._filter(tag), 0, None)

    def _receive_into(
        self, buffer: object, source: Address | None, tag: Tag | None, awaited: bool
    ) -> Request:
        if buffer is None:
            raise TypeError("a writable buffer is required, not None")
        if awaited:
            return self._core.receive_into(self._source(source), self._filter(tag), 0, buffer)
        return self._core.receive(self._source(source), self._filter(tag), 0, buffer)

    def _started(self, handle: BaseRequest, request: Request) -> Any:
        handle._endpoint = self
        handle._request = request
        return handle

    def _requests(self, handles: Iterable[BaseRequest]) -> list[Request]:
        requests: list[Request] = []
        for item in handles:
            if not isinstance(item, BaseRequest):
                raise TypeError(f"expected a Request, not {type(item).__name__}")
            handle: BaseRequest = item
            if handle._endpoint is not self:
                raise ValueError("a request of another endpoint")
            requests.append(handle._request)
        return requests

    def _has_died(self, contact: Contact | None) -> bool:
        return contact is not None and self._core.ending(contact) != ""


def core_of(endpoint: BaseEndpoint) -> Core:
    """The endpoint's `Core`, for MPI, Dask and torch, which need contexts, claims and callbacks."""
    return endpoint._core
