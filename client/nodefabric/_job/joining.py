"""How the ranks of a job find each other."""

from __future__ import annotations

import contextlib
import math
import os
import time
import zlib
from itertools import islice

from nodefabric._daemon.control import SocketPath, find_socket, is_served, named_socket, needing_fds, request
from nodefabric._daemon.on_demand import start_private_daemon
from nodefabric._endpoint.attachment import Attachment
from nodefabric._errors import FabricError, PeerLost
from nodefabric._job.claim import claim_place
from nodefabric._job.launcher import tell_launcher
from nodefabric._job.place import Place, needs_other_nodes
from nodefabric._libnf.core import ANY, Contact, Core, Request

CONTEXT = 1
LATE_RANK_TIMEOUT = 300.0  # seconds, under a launcher that cannot tell us whether a late rank is alive


class _Default(float):
    """The type of the default `connect_timeout`, to tell it from the same number given by the caller."""


CONNECT_TIMEOUT = _Default(30.0)


def find_or_start_daemon(socket: SocketPath = None) -> SocketPath:
    """The socket to use: `socket`, or a private daemon's if none is named or runs and the job is local."""
    with needing_fds():
        if named_socket(socket) or is_served(find_socket()) or needs_other_nodes():
            return socket
    return start_private_daemon()


def attach_rank(socket: SocketPath, connect_timeout: float | None) -> tuple[Attachment, Place]:
    """Open this rank's endpoint. The process holds its place in the job until the endpoint closes."""
    with contextlib.ExitStack() as claim:
        place = claim.enter_context(claim_place())
        attachment = Attachment(
            place.name, find_or_start_daemon(socket), connect_timeout, place.job, place.size
        )
        attachment.hold(claim.pop_all())
    return attachment, place


def meet(core: Core, place: Place, timeout: float | None) -> list[str]:
    """`gather_addresses`, waiting for late ranks for as long as the caller and the launcher allow."""
    rank_timeout = timeout
    if timeout is None or timeout is CONNECT_TIMEOUT:
        if tell_launcher(place.name, "waiting"):  # `fabricctl run` ends the job if a missing rank has exited
            rank_timeout = math.inf
        elif timeout is not None and "FABRIC_RANK" not in os.environ:
            rank_timeout = LATE_RANK_TIMEOUT
    try:
        addresses = gather_addresses(core, place, timeout, rank_timeout)
    except BaseException:
        tell_launcher(place.name, "gave-up")
        raise
    tell_launcher(place.name, "joined")
    return addresses


def gather_addresses(
    core: Core, place: Place, timeout: float | None = None, rank_timeout: float | None = None
) -> list[str]:
    """Every rank's address. Each rank sends to rank 0, which answers once it has heard from all.

    Raises `PeerLost` if rank 0's node is out of reach after `timeout` seconds, or if no missing rank turns up
    for `rank_timeout` seconds, which by default is the same.
    """
    timeout = math.inf if timeout is None else timeout
    rank_timeout = timeout if rank_timeout is None else rank_timeout
    root = place.root
    if place.root_is_host and place.size > 1:
        root = request("locate", socket=core.socket, timeout=60, host=root)["node"]
    if place.rank:
        return _announce(core, place, root, timeout, rank_timeout)
    own = core.contact(place.name)
    node = own.address.partition("/")[0]
    if place.size > 1 and root not in ("", node):
        raise FabricError(
            f'rank 0 is on node "{node}", but the other ranks will look for it on "{root}". '
            f"Give every rank FABRIC_ROOT={node}"
        )
    others = _await_ranks(core, place, None if rank_timeout == math.inf else rank_timeout)
    addresses = [own.address, *(contact.address for contact in others)]
    table = zlib.compress(" ".join(addresses).encode())
    for sent in [core.send(contact, table, 0, CONTEXT) for contact in others]:
        _finish(core, sent, "join(): answering a rank")
    return addresses


def _announce(core: Core, place: Place, node: str, timeout: float, rank_timeout: float) -> list[str]:
    """Announce this rank to rank 0, on `node`, and return the addresses that rank 0 sends back."""
    root, began = core.contact(f"{node}/{place.name_of(0)}" if node else place.name_of(0)), time.monotonic()
    while True:
        hello = core.send(root, b"%d" % place.size, place.rank, CONTEXT, synchronous=True)
        try:
            _finish(core, hello, "join(): waiting for rank 0")
            break
        except PeerLost:
            # Try again: if the job has joined before, the lost endpoint may be rank 0's previous one.
            waited = time.monotonic() - began
            if waited >= rank_timeout or (waited >= timeout and not _is_in_reach(core, node)):
                raise
            time.sleep(0.02)
    table = _finish(core, core.receive(root, 0, CONTEXT), "join(): waiting for rank 0 to hear from all")
    return zlib.decompress(table.data).decode().split()


def _is_in_reach(core: Core, node: str) -> bool:
    status = request("status", socket=core.socket, timeout=60)
    return node in (
        "",
        status["node"],
        *(peer["node"] for peer in status["peers"] if peer["state"] != "down"),
    )


def _await_ranks(core: Core, place: Place, timeout: float | None) -> list[Contact]:
    """Wait for every other rank to announce itself. Returns their contacts, in the order of rank."""
    heard: dict[int, Contact] = {}
    while len(heard) < place.size - 1:
        hello = core.receive(None, ANY, CONTEXT)
        label = hello.label = f"join(): {len(heard) + 1} of {place.size} ranks are here"
        if not core.wait(hello, timeout) and core.cancel(hello):
            missing = list(islice((rank for rank in range(1, place.size) if rank not in heard), 8))
            raise PeerLost(
                f"only {len(heard) + 1} of the {place.size} ranks of job {place.job} have joined, and "
                f"no more came in {timeout} s. Among the missing: {', '.join(map(str, missing))}",
                place.name_of(missing[0]),
            )
        size = bytes(_finish(core, hello, label).data).decode(errors="replace")
        assert hello.contact is not None
        if size != str(place.size) or hello.tag in heard or not 0 < hello.tag < place.size:
            raise FabricError(
                f"{hello.contact.address} joins as rank {hello.tag} of {size:.20}, which does not fit "
                f"this job of {place.size} ranks. Do two jobs have the name {place.job}?"
            )
        heard[hello.tag] = hello.contact
    return [heard[rank] for rank in range(1, place.size)]


def _finish(core: Core, started: Request, label: str) -> Request:
    started.label = label
    core.wait(started)
    if started.error is not None:
        raise started.error
    return started
