"""Dials and accepts direct links, passes them to clients, and holds a duplicate of each."""

import asyncio
import socket
from dataclasses import dataclass, field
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
from fabricd.rails.lent_socket import LentSocket
from fabricd.rails.tcp import TcpRail

DIALS: Final = 8  # at once, so that an all-to-all leaves the daemon time for its messages


@dataclass
class _Loan:
    """By the trunk's link that each runs beside."""

    sockets: dict[Link, tuple[LentSocket, ManagedLink]] = field(default_factory=dict)
    dials: list[asyncio.Task[None]] = field(default_factory=list)


class Lending(Lender):
    def __init__(self, network: Network, clients: Clients) -> None:
        self._network = network
        self._clients = clients
        self._node = network.node
        self._links = network.node.links
        self._loans: dict[Pair, _Loan] = {}
        self._dials = asyncio.Semaphore(DIALS)
        self._log = LimitedLog()
        self._links.lender = network.loans = self

    def can_lend(self, pair: Pair, rails: list[Link]) -> bool:
        """An idle `rc` link opens when the trunk is busy, which it would never be beside direct links."""
        client = self._clients.by_life.get(pair.mailbox.life)
        if (
            client is None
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
        except (OSError, Refused) as error:  # a time-out too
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
            # Other loans may have been planned meanwhile.
            if not self._clients.descriptors.can_spare(pair.mailbox.uid, 1):
                raise Refusal("the daemon is short of descriptors. Raise its `nofile` limit")
            managed = self._network.managing(agreement.theirs.standing.node, beside)
            sockets = self._loans.setdefault(pair, _Loan()).sockets
            sockets[beside] = LentSocket(sock, agreement.lent_keys), managed
            managed.lent.add(sockets[beside][0])
            self._clients.descriptors.held[pair.mailbox.uid] += 1
            if len(sockets) == len(pair.rails):
                self._links.lend(pair, self._clients.logs(self._clients.by_life[pair.mailbox.life]))
        except (OSError, Refusal) as error:
            self._links.recall(pair, str(error))
            sock.close()

    def hand_over(self, pair: Pair) -> bool:
        client = self._clients.by_life[pair.mailbox.life]
        lent = [self._loans[pair].sockets[rail][0] for rail in pair.rails]
        message = b"".join(terms(rail, each.keys) for rail, each in zip(pair.rails, lent, strict=True))
        fds = [client.memfds[LOGS_REGION], *(each.socket.fileno() for each in lent)]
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
        return max(lent.flow(now) for lent, _ in self._loans[pair].sockets.values())

    def forged(self, pair: Pair, rail: Link) -> None:
        if pair in self._loans:
            self._loans[pair].sockets[rail][1].rail.keyring.failures += 1

    def shut(self, pair: Pair, reason: str) -> None:
        loan = self._loans.pop(pair, _Loan())
        if reason:
            self._log.add(
                f'took back the direct link from "{pair.mailbox.name}" to "{pair.address}": {reason}'
            )
        for dial in loan.dials:
            dial.cancel()
        for lent, managed in loan.sockets.values():
            managed.returned(lent)
            lent.close()
        self._clients.descriptors.held[pair.mailbox.uid] -= len(loan.sockets)
