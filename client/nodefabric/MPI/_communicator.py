# compile: cython
"""The state of a communicator: its ranks and its matching context, and how its errors are reported."""

from __future__ import annotations

from typing import Any, Final

from nodefabric._collectives.spans import SizeMismatch
from nodefabric._collectives.team import Plan, Run, Team
from nodefabric._errors import FabricError, LimitExceeded, PeerLost, Truncated
from nodefabric._libnf.core import Contact, Core
from nodefabric.MPI._constants import _LARGEST_TAG
from nodefabric.MPI._errhandler import ERRORS_RETURN
from nodefabric.MPI._error_classes import (
    ERR_COMM,
    ERR_NO_MEM,
    ERR_OTHER,
    ERR_PROC_FAILED,
    ERR_RANK,
    ERR_ROOT,
    ERR_TAG,
    ERR_TRUNCATE,
)
from nodefabric.MPI._errors import Error
from nodefabric.MPI._session import session

DERIVED: Final = 1 << 62  # marks the contexts of communicators that a program makes


class Communicator:
    """The state behind a `Comm` handle. Point-to-point messages use `context`, collectives the next two."""

    core: Core
    team: Team

    def __init__(self, name: str) -> None:
        self.name = name
        self.usable = False
        self.context = 0
        self.rank = 0
        self.size = 0
        self.members: list[int] = []  # each member's rank in `COMM_WORLD`
        self.contacts: list[Contact] = []
        self.ranks: dict[Contact | None, int] = {}
        self.errhandler: Any = ERRORS_RETURN._state
        self.attributes: dict[int, Any] = {}
        self.hints: dict[str, str] = {}
        self.topology: Any = None
        self.inter: Any = None  # the `InterGroups`, if this is an intercommunicator
        self.attached: Any = None  # the `Attachment` for buffered sends on this communicator
        self.subgroups: dict[object, int] = {}  # how often `Create_group` was called, by tag and members
        self.locks: dict[object, Any] = {}
        self.sent: Any = None  # one operation shared by all sends that complete at once

    def open(self, members: list[int], context: int, label: str) -> Communicator:
        self.core, self.context, self.members = session.core, context, members
        self.rank, self.size = members.index(session.rank), len(members)
        self.contacts = [session.contacts[member] for member in members]
        self.ranks = {contact: rank for rank, contact in enumerate(self.contacts)}
        self.team = Team(self.core, self.contacts, self.rank, context + 1, label, False)
        self.usable = True
        return self

    def derive(self, members: list[int], how: str, key: object = None) -> Communicator | None:
        """A new communicator of `members`, or None on a rank that is not among them.

        Its context is a hash of this one's context and `key`, so all members agree on it without a message.
        The default key is the next collective's sequence number, which suits calls that all ranks make.
        """
        from hashlib import blake2b

        if key is None:
            key = self.team.begin(how).tag
        if session.rank not in members:
            return None
        digest = blake2b(repr((self.context, key)).encode(), digest_size=8).digest()
        context: int = DERIVED | int.from_bytes(digest) >> 4 << 2
        child = Communicator("")
        child.errhandler = self.errhandler
        return child.open(members, context, f"{how} {digest[:3].hex()}")

    def twin(self, how: str) -> Communicator:
        twin = self.derive(self.members, how)
        assert twin is not None
        return twin

    def complete(self, name: str, plan: Plan[Any]) -> Run:
        """Run a blocking collective. The finished run has its `result`."""
        run: Run = self.team.begin(name)
        try:
            run.complete(plan(run))
        except (FabricError, SizeMismatch) as error:
            raise self.translate(error) from None
        return run

    def check(self) -> Communicator:
        if self.usable and not session.finalized:
            return self
        if session.finalized or not session.initialized:
            raise Error(
                ERR_OTHER, "MPI is already finalized" if session.finalized else "call MPI.Init() first"
            )
        raise Error(ERR_COMM, "the communicator was freed")

    def contact(self, rank: int) -> Contact:
        if not 0 <= rank < self.size:
            raise self.fail(ERR_RANK, f"there is no rank {rank} among {self.size}")
        return self.contacts[rank]

    def checked_tag(self, tag: int, lowest: int) -> int:
        if not lowest <= tag <= _LARGEST_TAG:
            raise self.fail(ERR_TAG, f"the tag {tag} is not between 0 and {_LARGEST_TAG}")
        return tag

    def is_root(self, root: int) -> bool:
        if not 0 <= root < self.size:
            raise self.fail(ERR_ROOT, f"the root {root} is not among {self.size} ranks")
        return root == self.rank

    def fail(self, code: int, detail: str) -> Error:
        """The exception to raise, once the error handler has seen it."""
        error = Error(code, detail)
        self.errhandler(self, error)
        return error

    def translate(self, error: BaseException) -> BaseException:
        """Turn an exception of the SDK into MPI's. Any other comes from the program, and stays as it is."""
        if isinstance(error, PeerLost):
            rank = session.endpoint.addresses.index(error.address)
            return self.fail(ERR_PROC_FAILED, f"rank {rank} of the job has ended (PeerLost: {error})")
        if isinstance(error, (Truncated, SizeMismatch)):
            return self.fail(ERR_TRUNCATE, str(error))
        if isinstance(error, FabricError):
            return self.fail(ERR_NO_MEM if isinstance(error, LimitExceeded) else ERR_OTHER, str(error))
        return error
