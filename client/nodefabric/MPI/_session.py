"""This process's part in the job: its endpoint, and the watch that ends all ranks when one fails.

Rank 0 keeps a receive posted from every other rank, and each of those keeps one posted from rank 0. A rank
that finalizes sends a *farewell*, which completes the receive. If a receive fails instead, the watched rank
has died, and rank 0 tells the rest.

Rank 0 may finish first. So every other rank also watches its neighbour, the next rank that still runs. If the
neighbour dies and rank 0 has finished, the watching rank tells the rest.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

from nodefabric._endpoint.base import core_of
from nodefabric._errors import FabricError, PeerLost
from nodefabric._job.launcher import tell_launcher
from nodefabric._libnf.core import ANY, CUSTOM, SEND, deadline_after
from nodefabric.MPI._raw import SessionBase

if TYPE_CHECKING:
    from nodefabric._libnf.core import Contact, Core, Request
    from nodefabric.sync import JoinedEndpoint

WATCH_CONTEXT = 4
FAREWELL = 0  # a tag; any other tag N reports that rank N - 1 has died
CATCH_UP_TRIPS = 8  # round trips to the daemon; a transfer through a few bounce buffers takes four
GRACE = 1.0  # seconds for the launcher to see which rank failed first, before the others follow it


class Session(SessionBase):
    """This process as a rank. There is one session, which joins the job once and leaves it once."""

    endpoint: JoinedEndpoint
    core: Core
    contacts: list[Contact]
    _watch_on_rank_0: Request

    def __init__(self) -> None:
        self.rank = -1
        self.initialized = self.finalized = self.left = self.aborting = self.talks_to_self = False
        self.thread_level = self.main_thread = self.pid = 0

    def join(self) -> None:
        from nodefabric.sync import join

        self.endpoint = join()
        self.core, self.rank = core_of(self.endpoint), self.endpoint.rank
        self.contacts = self.core.ranks
        self.initialized, self.main_thread, self.pid = True, threading.get_ident(), os.getpid()
        if self.rank == 0:
            for contact in self.contacts[1:]:
                self._listen(contact, ANY, self._heard)
        else:
            self._watch_on_rank_0 = self._listen(self.contacts[0], ANY, self._heard_rank_0)
            self._watch_next_after(self.rank)

    def leave(self) -> None:
        """Close the endpoint. This waits for the rank's own sends, and not for the other ranks."""
        self._stop_working()
        self._tell(self._watchers(), FAREWELL)
        with contextlib.suppress(PeerLost):  # a message that its receiver never asked for
            self.endpoint.close()

    def leave_at_exit(self) -> None:
        """As `leave`, but if the exit status is a failure, unreceived sends get only `GRACE` to complete."""
        self._stop_working()
        deadline = deadline_after(GRACE)
        sends = [request for request in self.core.pending() if request.kind == SEND]
        if not all(self.core.wait_until(send, deadline) for send in sends):
            from nodefabric.MPI._late_close import close_unless_exit_fails

            if close_unless_exit_fails(self.endpoint, self._watchers(), WATCH_CONTEXT, FAREWELL):
                return
        self.leave()

    def _stop_working(self) -> None:
        self.finalized = self.left = True
        for request in self.core.pending():
            if request.kind == CUSTOM:  # the program will never complete it now
                self.core.finish(request)

    def catch_up(self) -> None:
        """Let messages to this rank from itself arrive. Programs expect a test or probe to find them."""
        if self.talks_to_self:
            self.talks_to_self = False
            for _ in range(CATCH_UP_TRIPS):
                self.core.synchronise()

    def abort(self, status: int, reason: str) -> NoReturn:
        """End this rank at once, which ends the others. A status of 0 becomes 1, so launchers notice."""
        status = status % 256 or 1
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(AttributeError, OSError, ValueError):
                stream.flush()
        if reason:
            with contextlib.suppress(OSError):
                notice = f"nodefabric.MPI: {reason}; ending the job with MPI_Abort\n"
                os.write(2, notice.encode(errors="replace"))
        if self.pid == os.getpid():  # a wrapper may hide the exit status from the launcher
            tell_launcher(self.endpoint.address.partition("/")[2], "aborted", status)
        os._exit(status)

    def _watchers(self) -> list[Contact]:
        """The ranks that wait for this one's farewell."""
        return self.contacts[:1] if self.rank else self.contacts[1:]

    def _listen(self, contact: Contact | None, tag: int, callback: Callable[[Request], None]) -> Request:
        request = self.core.receive(contact, tag, WATCH_CONTEXT)
        request.label = "watch over the job"
        self.core.on_done(request, callback)
        return request

    def _tell(self, contacts: list[Contact], tag: int) -> None:
        for contact in contacts:
            with contextlib.suppress(FabricError):
                self.core.send(contact, b"", tag, WATCH_CONTEXT)

    def _report(self, dead: int) -> None:
        others = [contact for contact in self.contacts[1:] if contact.rank not in (self.rank, dead)]
        self._tell(others, dead + 1)

    def _heard_rank_0(self, request: Request) -> None:
        self._heard(request)
        if _is_farewell(request) and not self.finalized:
            self._listen(None, ANY, self._heard)

    def _watch_next_after(self, rank: int) -> None:
        """The neighbour sends this rank nothing. The receive is there to fail when its endpoint ends."""
        following = rank % (len(self.contacts) - 1) + 1
        if following != self.rank and not self.finalized:
            self._listen(self.contacts[following], FAREWELL, self._neighbour_ended)

    def _neighbour_ended(self, request: Request) -> None:
        neighbour = request.contact
        if neighbour is None or not isinstance(request.error, PeerLost):
            return
        if neighbour.died:  # rank 0 reports deaths for as long as it runs
            self.core.on_done(self._watch_on_rank_0, lambda _: self._heard(request))
        else:
            self._watch_next_after(self.contacts.index(neighbour))

    def _heard(self, request: Request) -> None:
        if self.finalized or self.aborting or request.cancelled or _is_farewell(request):
            return
        self.aborting = True
        reason = ""  # if another rank reported the death, that rank prints the reason
        if isinstance(request.error, PeerLost):
            dead = self.endpoint.addresses.index(request.error.address)
            reason = f"rank {dead} ended without finalizing (PeerLost: {request.error})"
            if dead != 0:  # every rank sees the death of rank 0 for itself
                self._report(dead)
        elif request.error is not None:
            reason = f"rank {self.rank} cannot go on: {request.error}"
        threading.Timer(GRACE, self.abort, (1, reason)).start()


def _is_farewell(request: Request) -> bool:
    return request.finished and request.succeeded and not request.cancelled and request.tag == FAREWELL


session = Session()
