"""`Request` and its kinds, with every form of wait and test."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any

from nodefabric.MPI._constants import UNDEFINED
from nodefabric.MPI._error_classes import ERR_IN_STATUS, ERR_REQUEST
from nodefabric.MPI._errors import Error
from nodefabric.MPI._handles import Handle
from nodefabric.MPI._operations import Operation, Persistent, wait_all_fast, wait_fast
from nodefabric.MPI._session import session
from nodefabric.MPI._status import Status

Statuses = list[Status] | None
Conclusion = Callable[["Request", Status | None], Any]


class Request(Handle[Operation]):
    """Lower-case forms also return the object that a lower-case receive brought. Others never unpickle."""

    _kind, _error_class = "request", ERR_REQUEST

    def _active(self) -> Operation | None:
        return None if self._state is None else self._state.current()

    def _conclude(self, status: Status | None, unpickle: bool = False) -> Any:
        """Wait, report, and become null or, if persistent, inactive."""
        if (operation := self._active()) is None:
            self._inspect(status)
            return None
        operation.wait()
        state = self._state
        if operation is state:
            self._state = None
        elif isinstance(state, Persistent):
            state.started = None
        try:
            return operation.conclude(status, unpickle)
        except MemoryError:  # the request keeps its message for the next wait
            self._state = state
            if isinstance(state, Persistent):
                state.started = operation
            raise

    def _unpickle(self, status: Status | None) -> Any:
        return self._conclude(status, True)

    def _inspect(self, status: Status | None) -> None:
        if (operation := self._active()) is not None:
            operation.report(status)
        elif status is not None:
            status._fill()

    def Wait(self, status: Status | None = None) -> bool:
        if status is not None or not wait_fast(self):
            self._conclude(status)
        return True

    def wait(self, status: Status | None = None) -> Any:
        return self._conclude(status, True)

    def Test(self, status: Status | None = None) -> bool:
        return _any([self], status, False, Request._conclude)[1]

    def test(self, status: Status | None = None) -> tuple[bool, Any]:
        return _any([self], status, False, Request._unpickle)[1:]

    def Get_status(self, status: Status | None = None) -> bool:
        return _any([self], status, False, Request._inspect)[1]

    @staticmethod
    def Waitany(requests: Sequence[Request], status: Status | None = None) -> int:
        return _any(requests, status, True, Request._conclude)[0]

    @staticmethod
    def waitany(requests: Sequence[Request], status: Status | None = None) -> tuple[int, Any]:
        return _any(requests, status, True, Request._unpickle)[::2]

    @staticmethod
    def Testany(requests: Sequence[Request], status: Status | None = None) -> tuple[int, bool]:
        return _any(requests, status, False, Request._conclude)[:2]

    @staticmethod
    def testany(requests: Sequence[Request], status: Status | None = None) -> tuple[int, bool, Any]:
        return _any(requests, status, False, Request._unpickle)

    @staticmethod
    def Get_status_any(requests: Sequence[Request], status: Status | None = None) -> tuple[int, bool]:
        return _any(requests, status, False, Request._inspect)[:2]

    @staticmethod
    def Waitall(requests: Sequence[Request], statuses: Statuses = None) -> bool:
        if statuses is not None or not wait_all_fast(requests):
            _each(requests, statuses, Request._conclude)
        return True

    @staticmethod
    def waitall(requests: Sequence[Request], statuses: Statuses = None) -> list[Any]:
        return _each(requests, statuses, Request._unpickle)

    @staticmethod
    def Testall(requests: Sequence[Request], statuses: Statuses = None) -> bool:
        return _all(requests, statuses, Request._conclude)[0]

    @staticmethod
    def testall(requests: Sequence[Request], statuses: Statuses = None) -> tuple[bool, list[Any] | None]:
        return _all(requests, statuses, Request._unpickle)

    @staticmethod
    def Get_status_all(requests: Sequence[Request], statuses: Statuses = None) -> bool:
        return _all(requests, statuses, Request._inspect)[0]

    @staticmethod
    def Waitsome(requests: Sequence[Request], statuses: Statuses = None) -> list[int] | None:
        return _some(requests, statuses, True, Request._conclude)[0]

    @staticmethod
    def waitsome(requests: Sequence[Request], statuses: Statuses = None) -> tuple[list[int] | None, Any]:
        return _some(requests, statuses, True, Request._unpickle)

    @staticmethod
    def Testsome(requests: Sequence[Request], statuses: Statuses = None) -> list[int] | None:
        return _some(requests, statuses, False, Request._conclude)[0]

    @staticmethod
    def testsome(requests: Sequence[Request], statuses: Statuses = None) -> tuple[list[int] | None, Any]:
        return _some(requests, statuses, False, Request._unpickle)

    @staticmethod
    def Get_status_some(requests: Sequence[Request], statuses: Statuses = None) -> list[int] | None:
        return _some(requests, statuses, False, Request._inspect)[0]

    def Cancel(self) -> None:
        if (operation := self._live.current()) is not None:
            operation.cancel()

    def Free(self) -> None:
        """An operation that is under way still completes."""
        operation = self._live.current()
        self._let_go()
        if operation is not None:
            operation.release()

    cancel, get_status = Cancel, Get_status
    get_status_any, get_status_all, get_status_some = Get_status_any, Get_status_all, Get_status_some


class Prequest(Request):
    """A persistent request."""

    @classmethod
    def _admits(cls, state: Operation) -> bool:
        return isinstance(state, Persistent)

    def Start(self) -> None:
        assert isinstance(self._live, Persistent)
        self._live.start()

    @staticmethod
    def Startall(requests: Sequence[Prequest]) -> None:
        for request in requests:
            request.Start()


def _completed(requests: Sequence[Request], wait: bool) -> list[int] | None:
    """The indices of the active requests that are complete, or None if no request is active."""
    active = {index: operation for index, request in enumerate(requests) if (operation := request._active())}
    if not active:
        return None
    session.core.poll()
    session.catch_up()
    while True:
        # Listed first, so that a request which finishes in between is in one list or the other.
        pending = [each.request for each in active.values() if each.request and not each.request.finished]
        if complete := [index for index, operation in active.items() if operation.is_complete()]:
            return complete
        if not wait:
            os.sched_yield()  # the caller will ask again, and the answer may need this core
            return []
        if not pending:
            return list(active)  # all wait for ranks that have gone, so concluding them raises
        session.core.wait_any(pending)


def _any(
    requests: Sequence[Request], status: Status | None, wait: bool, conclude: Conclusion
) -> tuple[int, bool, Any]:
    indices = _completed(requests, wait)
    if indices is None:
        REQUEST_NULL._inspect(status)
        return UNDEFINED, True, None
    if not indices:
        return UNDEFINED, False, None
    return indices[0], True, conclude(requests[indices[0]], status)


def _some(
    requests: Sequence[Request], statuses: Statuses, wait: bool, conclude: Conclusion
) -> tuple[list[int] | None, Any]:
    if (indices := _completed(requests, wait)) is None:
        return None, None
    return indices, _each([requests[index] for index in indices], statuses, conclude)


def _all(
    requests: Sequence[Request], statuses: Statuses, conclude: Conclusion
) -> tuple[bool, list[Any] | None]:
    if len(_completed(requests, False) or ()) < sum(request._active() is not None for request in requests):
        return False, None
    return True, _each(requests, statuses, conclude)


def _each(requests: Sequence[Request], statuses: Statuses, conclude: Conclusion) -> list[Any]:
    """Conclude all, even if some fail: each status then holds its own error."""
    if isinstance(statuses, list):
        statuses += [Status() for _ in range(len(requests) - len(statuses))]
    states = [request._state for request in requests]
    results = []
    failure = None
    for index, request in enumerate(requests):
        status = statuses[index] if statuses and index < len(statuses) else None
        try:
            results.append(conclude(request, status))
        except Error as error:
            failure = failure or error
            if status is not None:
                status.Set_error(error.error_code)
        except MemoryError:  # nothing is returned, so the requests that were concluded become active again
            results.clear()
            for earlier, state in zip(requests, states, strict=True):
                earlier._state = state
            raise
    if failure is not None:
        raise Error(ERR_IN_STATUS, str(failure)) from failure
    return results


REQUEST_NULL = Request._define("REQUEST_NULL", None)
