"""How the ranks of a new group find each other.

Rank 0 puts its address and a random context in torch's store. The others report to it over the fabric,
and it sends them every address. So a group that has formed is known to work, and the store carries one
key. A store outlives a job that torchrun restarts, so the key may be stale, and ranks poll it.
"""

from __future__ import annotations

import secrets
from time import monotonic, sleep
from typing import Final, NamedTuple

from torch.distributed import DistBackendError, Store

from nodefabric._endpoint.wording import describe
from nodefabric._libnf.core import ANY, Core, Request

KEY: Final = "nodefabric"
LABEL: Final = "the forming of a torch group"
FIRST_POLL: Final = 0.01  # seconds between polls of the store, doubling up to `LAST_POLL`
LAST_POLL: Final = 1.0
MOST_NAMED: Final = 8  # missing ranks in an error message


class Roster(NamedTuple):
    addresses: list[str]
    context: int  # the first of three that the group may use; forming it uses the one before


def form_group(core: Core, address: str, store: Store, rank: int, size: int, timeout: float) -> Roster:
    if rank:
        return _report(core, store, rank, timeout)
    # Above the contexts of the SDK, below those of MPI, and never that of an earlier group.
    context = 1 << 61 | secrets.randbits(59) << 2
    store.set(KEY, f"{address} {context}")
    try:
        addresses = [address, *_hear_from_all(core, context, size, timeout)]
    finally:
        store.set(KEY, "")
    roster = " ".join(addresses).encode()
    for send in [core.send(core.contact(other), roster, 0, context) for other in addresses[1:]]:
        if not core.wait(send, timeout) or send.error is not None:
            raise DistBackendError(f"cannot form the group: {send.error or describe(send) + ' timed out'}")
    return Roster(addresses, context + 1)


def _hear_from_all(core: Core, context: int, size: int, timeout: float) -> list[str]:
    deadline = monotonic() + timeout
    heard: dict[int, str] = {}
    while len(heard) < size - 1:
        report = core.receive(None, ANY, context)
        report.label = LABEL
        if not core.wait(report, max(deadline - monotonic(), 0.0)) and core.cancel(report):
            missing = [str(rank) for rank in range(1, size) if rank not in heard]
            named = ", ".join(missing[:MOST_NAMED]) + ", ..." * (len(missing) > MOST_NAMED)
            raise DistBackendError(
                f"cannot form the group: no word from rank {named} in {timeout:g} s. "
                "Has each started, and does `fabricctl status` show its node?"
            )
        if report.contact is None:
            raise DistBackendError(f"cannot form the group: {report.error}") from report.error
        heard[report.tag] = report.contact.address
    return [heard[rank] for rank in range(1, size)]


def _report(core: Core, store: Store, rank: int, timeout: float) -> Roster:
    deadline = monotonic() + timeout
    pause = FIRST_POLL
    notice = b""
    failure: BaseException | None = None
    pending: list[Request] = []  # the report, and the receive of its answer
    try:
        while monotonic() < deadline:
            if (latest := store.get(KEY)) and latest != notice:
                _cancel(core, pending)
                notice, pause = latest, FIRST_POLL
                root, context = core.contact(notice.split()[0].decode()), int(notice.split()[1])
                pending = [core.send(root, b"", rank, context), core.receive(root, 0, context)]
                pending[-1].label = LABEL
            if not pending:
                sleep(pause)
            elif core.wait(answer := pending[-1], pause):
                if answer.error is None:
                    return Roster(str(answer.data, "ascii").split(), answer.context + 1)
                core.check()
                failure = answer.error  # the key may have named the rank 0 of an earlier run
                _cancel(core, pending)
            pause = min(2 * pause, LAST_POLL)
    finally:
        _cancel(core, pending)
    raise DistBackendError(
        f"cannot form the group: no answer from its rank 0 in {timeout:g} s. "
        f"{failure or 'Has every rank started, and does `fabricctl status` show their nodes?'}"
    ) from failure


def _cancel(core: Core, requests: list[Request]) -> None:
    while requests:
        core.abandon(requests.pop())
