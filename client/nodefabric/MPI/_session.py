"""This process's part in the job: its endpoint, and the watch that ends all ranks when one fails.

Rank 0 keeps a receive posted from every other rank, and each of them one from rank 0. A rank that ends
in good order says so. If the receive fails instead, that rank has died, and rank 0 tells the rest.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from typing import TYPE_CHECKING, NoReturn

from nodefabric._core import CUSTOM, SEND, deadline_after
from nodefabric._endpoint import core_of
from nodefabric._errors import FabricError, PeerLost
from nodefabric._launcher import tell_launcher
from nodefabric.MPI._raw import Lifetime

if TYPE_CHECKING:
    from nodefabric._core import Contact, Core, Request
    from nodefabric.sync import JoinedEndpoint

WATCH_CONTEXT = 4
FAREWELL = 0  # as a tag; any other names the rank that died, counting from 1
SETTLING = 8  # round trips to the daemon; a transfer of a few pieces takes four
GRACE = 1.0  # seconds for the launcher to see which rank failed first, before the others follow it


class Session(Lifetime):
    """There is one, which is joined once and left once."""

    endpoint: JoinedEndpoint
    core: Core
    contacts: list[Contact]

    def __init__(self) -> None:
        self.rank = -1
        self.initialized = self.finalized = self.left = self.doomed = self.talks_to_self = False
        self.thread_level = self.main_thread = self.pid = 0

    def join(self) -> None:
        from nodefabric.sync import join

        self.endpoint = join()
        self.core, self.rank = core_of(self.endpoint), self.endpoint.rank
        self.contacts = self.core.ranks
        self.initialized, self.main_thread, self.pid = True, threading.get_ident(), os.getpid()
        for contact in self._watched():
            request = self.core.receive(contact, -1, WATCH_CONTEXT)
            request.label = "watch over the job"
            self.core.on_done(request, self._heard)

    def leave(self) -> None:
        """Waits for this rank's own sends, and not for the other ranks."""
        self.finalized = self.left = True
        self._tell(FAREWELL)
        for request in self.core.pending():
            if request.kind == CUSTOM:  # the program will never complete it now
                self.core.finish(request)
        with contextlib.suppress(PeerLost):  # a message that its receiver never asked for
            self.endpoint.close()

    def catch_up(self) -> None:
        """Before a test or probe: programs expect what they have sent themselves to be there at once."""
        if self.talks_to_self:
            self.talks_to_self = False
            for _ in range(SETTLING):
                self.core.synchronise()

    def abort(self, status: int, reason: str) -> NoReturn:
        """End this rank at once, which ends the others. Never with 0, which a launcher takes for success."""
        os._exit(self._announce_failure(status, reason))

    def fail_if_stuck(self, status: int) -> None:
        """The rank is exiting with a failure, so sends that nobody receives must not hold it up."""
        deadline = deadline_after(GRACE)
        sends = [request for request in self.core.pending() if request.kind == SEND]
        if not all(self.core.wait_until(request, deadline) for request in sends):
            self.finalized = self.left = True
            self._announce_failure(status, f"rank {self.rank} exited with status {status}")
            self.endpoint._close(True, GRACE)

    def _announce_failure(self, status: int, reason: str) -> int:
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
        return status

    def _watched(self) -> list[Contact]:
        return self.contacts[:1] if self.rank else self.contacts[1:]

    def _tell(self, tag: int) -> None:
        for contact in self._watched():
            with contextlib.suppress(FabricError):
                self.core.send(contact, b"", tag, WATCH_CONTEXT)

    def _heard(self, request: Request) -> None:
        if (
            self.finalized
            or self.doomed
            or request.cancelled
            or (request.error is None and request.tag == FAREWELL)
        ):
            return
        self.doomed = True
        reason = ""  # rank 0 has said it
        if isinstance(request.error, PeerLost):
            dead = self.endpoint.addresses.index(request.error.address)
            reason = f"rank {dead} ended without finalizing (PeerLost: {request.error})"
            if self.rank == 0:
                self._tell(dead + 1)
        elif request.error is not None:
            reason = f"rank {self.rank} cannot go on: {request.error}"
        threading.Timer(GRACE, self.abort, (1, reason)).start()


session = Session()
