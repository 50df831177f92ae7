"""What the blocking and the asyncio endpoint have in common: checking arguments, and making results."""

from __future__ import annotations

from collections.abc import Iterable
from operator import index
from typing import TYPE_CHECKING, Any, SupportsIndex

from fabric_core.client.contacts import Contact
from fabric_core.client.requests import PROBING, RECEIVING, Request
from fabric_core.limits import MAX_TAG
from fabric_core.matching import ANY
from nodefabric._engine import Engine
from nodefabric._messages import Envelope, Message

if TYPE_CHECKING:
    from nodefabric._attachment import Attachment

Tag = int  # stays a Python object when compiled, so that one out of range gets our error
Address = str | int  # in a job, also a rank


def check_tag(tag: Tag) -> int:
    try:
        value: int = tag if type(tag) is int else index(tag)
    except OverflowError:
        value = -1
    except TypeError:
        raise TypeError(f"a tag is an integer, not {type(tag).__name__}") from None
    if value < 0:
        raise ValueError(f"a tag is from 0 to {MAX_TAG}, not {tag}")
    return value


def outcome(request: Request, cancelled: type[BaseException]) -> Any:
    """The result of a finished request, or its error."""
    if request.cancelled:
        raise cancelled("the request was cancelled, or its endpoint closed")
    if request.error is not None:
        request.seen = True
        raise request.error.with_traceback(None)
    if request.kind not in (RECEIVING, PROBING) or request.contact is None:
        return None
    envelope: Envelope
    if request.memory is None:
        envelope = Envelope()
    else:
        message = Message()
        message._memory = request.memory
        envelope = message
    envelope.source = request.contact.address
    envelope._rank = request.contact.rank
    envelope.tag = request.tag
    envelope.size = request.size
    return envelope


class Handle:
    """A started operation. It holds its buffer, and completes even if it is dropped."""

    _engine: Engine
    _request: Request

    def done(self) -> bool:
        """Whether it has completed, failed or been cancelled."""
        if not self._request.finished:
            self._engine.poll()
        return self._request.finished

    def cancel(self) -> bool:
        """Cancel it, unless it has been matched. Returns whether it is cancelled."""
        return self._engine.cancel(self._request)

    def __repr__(self) -> str:
        request = self._request
        return f"<Request {'cancelled' if request.cancelled else 'done' if request.finished else 'pending'}>"


class Face:
    """An endpoint, apart from how it waits."""

    __weakref__: object

    def __init__(self, attachment: Attachment) -> None:
        self._attachment = attachment
        self._engine: Engine = attachment.engine
        self._ranks: list[Contact] = []
        self._recent: Contact | None = None
        self._spelling: object = None  # the very string that named it

    @property
    def address(self) -> str:
        """`node/name`."""
        return self._attachment.address

    def alloc(self, size: SupportsIndex) -> memoryview:
        """Shared memory that is sent and received without a copy, and freed once nothing refers to it."""
        return self._attachment.alloc(index(size))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.address}>"

    def _contact(self, address: Address) -> Contact:
        if address is self._spelling and self._recent is not None:
            return self._recent
        return self._look_up(address)

    def _look_up(self, address: Address) -> Contact:
        if isinstance(address, str):
            contact = self._engine.contact(address)
            self._recent = contact
            self._spelling = address
            return contact
        if not self._ranks or not hasattr(address, "__index__"):
            raise TypeError(f'an address is a str such as "node/name", not {type(address).__name__}')
        if not 0 <= address < len(self._ranks):
            raise ValueError(f"there is no rank {address} in a job of {len(self._ranks)}")
        return self._ranks[address]

    def _source(self, source: Address | None) -> Contact | None:
        return None if source is None else self._contact(source)

    def _filter(self, tag: Tag | None) -> int:
        return ANY if tag is None else check_tag(tag)

    def _send(self, to: Address, data: object, tag: Tag) -> Request:
        return self._engine.send(self._contact(to), data, check_tag(tag), 0, False)

    def _receive(self, source: Address | None, tag: Tag | None) -> Request:
        return self._engine.receive(self._source(source), self._filter(tag), 0, None)

    def _receive_into(self, buffer: object, source: Address | None, tag: Tag | None) -> Request:
        if buffer is None:
            raise TypeError("a writable buffer is required, not None")
        return self._engine.receive(self._source(source), self._filter(tag), 0, buffer)

    def _probe(self, source: Address | None, tag: Tag | None, wait: bool) -> Request | None:
        if wait:
            return self._engine.probe(self._source(source), self._filter(tag), 0, False)
        return self._engine.peek(self._source(source), self._filter(tag), 0, False)

    def _handle(self, handle: Handle, request: Request) -> Any:
        handle._engine = self._engine
        handle._request = request
        return handle

    def _requests(self, handles: Iterable[Handle]) -> list[Request]:
        requests: list[Request] = []
        for item in handles:
            if not isinstance(item, Handle):
                raise TypeError(f"expected a Request, not {type(item).__name__}")
            handle: Handle = item
            if handle._engine is not self._engine:
                raise ValueError("a request of another endpoint")
            requests.append(handle._request)
        return requests

    def _has_died(self, source: Address | None) -> bool:
        contact = self._source(source)
        return contact is not None and contact.life is None and contact.ending != ""
