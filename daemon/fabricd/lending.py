"""Dials and accepts direct links, passes them to clients, and holds a duplicate of each."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from functools import partial
from typing import Final

import msgspec

from fabric_core.node.direct_links import Flow, Lender, terms
from fabric_core.node.pair import Pair
from fabric_core.node.states import PairState
from fabric_core.ring.layout import LOGS_REGION
from fabric_core.trunk.link import Link
from fabric_core.wire.handshake import Agreement, Greeting, Refused
from fabricd.clients import Clients
from fabricd.errors import Refusal
from fabricd.network import Network
from fabricd.network.limited_log import LimitedLog
from fabricd.network.managed import ManagedLink
from fabricd.network.pairing import link_name
from fabricd.rails.base import HANDSHAKE_TIMEOUT, Rail
from fabricd.rails.lent_socket import LentSocket, Watcher
from fabricd.rails.tcp import TcpRail

DIALS: Final = 8  # at once, so that an all-to-all leaves the daemon time for its messages
REPORT_PATIENCE: Final = 1.0  # seconds that a report waits for a socket that a client has blocked
RESTART_PATIENCE: Final = 5.0


@dataclass
class _Loan:
    """The sockets of one pair, by the trunk's link that each runs beside."""

    sockets: dict[Link, tuple[LentSocket, ManagedLink]] = field(default_factory=dict)
    dials: list[asyncio.Task[None]] = field(default_factory=list)


class Lending(Lender):
    def __init__(self, network: Network, clients: Clients) -> None:
        self._network = network
        self._clients = clients
        self._node = network.node
        self._links = network.node.links
        self._loans: dict[Pair, _Loan] = {}
        self._watchers: dict[int, Watcher] = {}  # by uid
        self._suspended = False
        self._dials = asyncio.Semaphore(DIALS)
        self._log = LimitedLog()
        self._links.lender = network.loans = self

    def can_lend(self, pair: Pair, rails: list[Link]) -> bool:
        """Lend nothing while an `rc` link is idle.

        That link opens when the trunk gets busy, and direct links would keep the trunk from ever being busy.
        """
        client = self._clients.by_life.get(pair.mailbox.life)
        if (
            self._suspended
            or client is None
            or client.lender is None
            or not self._clients.descriptors.can_spare(client.caller.uid, len(rails))
        ):
            return False
        return not self._network.has_idle_link(pair.channel.remote.node, rails[0].priority)

    # Making the links.

    def dial(self, pair: Pair) -> None:
        loan = self._loans.setdefault(pair, _Loan())
        loan.dials = [asyncio.create_task(self._dial(pair, rail)) for rail in pair.rails if rail.dialled]

    async def _dial(self, pair: Pair, beside: Link) -> None:
        try:
            async with self._dials, asyncio.timeout(HANDSHAKE_TIMEOUT):
                remote = pair.channel.remote
                managed = self._network.managing(remote.node, beside)
                assert isinstance(managed.rail, TcpRail)
                call = managed.call()
                greeting = msgspec.structs.replace(
                    call.greeting, loan=(pair.mailbox.life, remote.life, pair.loan)
                )
                sock, agreement = await managed.rail.dial_beside(beside, call.target, greeting)
        except (OSError, Refused) as error:  # includes a time-out
            self._links.recall(pair, f"it could not be dialled: {str(error) or 'no answer'}")
        else:
            self._keep(pair, beside, sock, agreement)

    def expected(self, rail: Rail, theirs: Greeting) -> tuple[Pair, Link]:
        assert theirs.loan is not None
        source, target, number = theirs.loan
        peer = self._node.peers.get(theirs.standing.node)
        known = peer is not None and peer.incarnation == theirs.standing.incarnation
        remote = peer.directory.remotes.get(source) if peer and known else None
        pair = self._links.find(target, remote.handle) if remote else None
        if (
            pair is not None
            and pair.loan == number
            and pair.state in (PairState.PROPOSED, PairState.DIALLING)
        ):
            name = link_name(rail.name, theirs.rail, self._node.name < theirs.standing.node)
            made = self._loans[pair].sockets if pair in self._loans else {}
            for beside in pair.rails:
                if (beside.rail, beside.index) == (name, theirs.index) and beside not in made:
                    return pair, beside
        raise Refused("no such direct link is expected any more")

    def accept(self, rail: Rail, sock: socket.socket, agreement: Agreement) -> None:
        try:
            pair, beside = self.expected(rail, agreement.theirs)
        except Refused:
            sock.close()
        else:
            self._keep(pair, beside, sock, agreement)

    def _keep(self, pair: Pair, beside: Link, sock: socket.socket, agreement: Agreement) -> None:
        try:
            # Check again, because other loans may have taken descriptors since `can_lend`.
            if not self._clients.descriptors.can_spare(pair.mailbox.uid, 1):
                raise Refusal("the daemon is short of descriptors. Raise its `nofile` limit")
            managed = self._network.managing(agreement.theirs.standing.node, beside)
            sockets = self._loans.setdefault(pair, _Loan()).sockets
            watcher = self._watcher_for(pair.mailbox.uid)
            lent = LentSocket(sock, agreement.lent_keys)
            sockets[beside] = lent, managed
            watcher.sockets[lent] = partial(self._links.heed, pair)
            managed.lent.add(lent)
            self._clients.descriptors.held[pair.mailbox.uid] += 1
            if len(sockets) == len(pair.rails):
                self._links.lend(pair, self._clients.logs(self._clients.by_life[pair.mailbox.life]))
        except (OSError, Refusal) as error:
            self._links.recall(pair, str(error))
            sock.close()

    def _watcher_for(self, uid: int) -> Watcher:
        if uid not in self._watchers:
            try:
                self._watchers[uid] = Watcher()
            except RuntimeError:
                raise Refusal("the daemon cannot start a thread. Raise its limit on tasks") from None
        return self._watchers[uid]

    def hand_over(self, pair: Pair) -> bool:
        client = self._clients.by_life[pair.mailbox.life]
        lent = [self._loans[pair].sockets[rail][0] for rail in pair.rails]
        message = b"".join(terms(rail, each.keys) for rail, each in zip(pair.rails, lent, strict=True))
        fds = [client.memfds[LOGS_REGION], *(each.fd for each in lent)]
        for each in lent:
            each.keys = None
        try:
            assert client.lender is not None
            socket.send_fds(client.lender, [message], fds)
        except OSError:
            return False
        return True

    # Watching them, and ending them.

    def inspect(self, pair: Pair, now: int) -> Flow:
        watcher = self._watchers[pair.mailbox.uid]
        quiet = [watcher.is_quiet(lent) for lent, _ in self._loans[pair].sockets.values()]
        return Flow.QUIET if all(quiet) else Flow.BUSY

    async def catch_up(self, patience: float = REPORT_PATIENCE) -> None:
        """Bring the links' counts of bytes up to date."""
        await asyncio.gather(*(watcher.catch_up(patience) for watcher in self._watchers.values()))

    def forged(self, pair: Pair, rail: Link) -> None:
        if pair in self._loans:
            self._loans[pair].sockets[rail][1].rail.keyring.failures += 1

    def shut(self, pair: Pair, reason: str) -> None:
        loan, uid = self._loans.pop(pair, _Loan()), pair.mailbox.uid
        if reason:
            self._log.add(
                f'took back the direct link from "{pair.mailbox.name}" to "{pair.address}": {reason}'
            )
        for dial in loan.dials:
            dial.cancel()
        for lent, managed in loan.sockets.values():
            self._watchers[uid].close(lent, partial(self._closed, uid, lent, managed))

    def _closed(self, uid: int, lent: LentSocket, managed: ManagedLink) -> None:
        managed.returned(lent)
        self._clients.descriptors.held[uid] -= 1
        if not self._watchers[uid].sockets:
            self._watchers.pop(uid).stop()

    @contextlib.asynccontextmanager
    async def suspended(self) -> AsyncIterator[None]:
        """Take back every lent socket, and lend none within the block. Raises `Refusal`.

        A restart needs this, because `exec` would wait for a socket that a client has blocked.
        """
        self._suspended = True
        try:
            self._links.recall_all()
            await self.catch_up(RESTART_PATIENCE)
            if self._watchers:
                raise Refusal(
                    f"a program of uid {min(self._watchers)} keeps the socket of a direct link from closing, "
                    "as it does while it waits for a file server. Try again, or end that program"
                )
            yield
        finally:
            self._suspended = False
