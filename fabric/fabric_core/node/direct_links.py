"""Lends direct links to pairs of endpoints on two nodes, and takes them back.

This module decides, and a `Lender` holds the sockets. docs/internals/states.md has the states of a loan, and
`client/libnf/direct_link/direct_link.h` has the clients' half of the protocol.
"""

import contextlib
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial
from typing import Final

from fabric_core.errors import ProtocolError
from fabric_core.limits import MAX_PAIR_LINKS, MILLISECOND, NEVER, SECOND
from fabric_core.native.memory import Memory, borrow
from fabric_core.node.bounce_buffers import Account
from fabric_core.node.channel import Channel
from fabric_core.node.mailbox import Mailbox, Registry
from fabric_core.node.pair import Pair
from fabric_core.node.states import PairState
from fabric_core.ring.layout import LOG_SENT, LOG_SENT_BYTES, LOG_SLOT
from fabric_core.ring.log import Log
from fabric_core.ring.records import FAILED, LINKS, MARK, ONCE, REPLAY, RETRACT, STIR, UNLINK
from fabric_core.ring.ring import Record
from fabric_core.trunk.link import Link
from fabric_core.trunk.trunk import Progress
from fabric_core.wire.frames import Frame
from fabric_core.wire.header import DOUBT, Verb

# Sent to the client with each socket: the round trip, whether the link is encrypted, and its two keys.
TERMS: Final = struct.Struct("<qq32s32s")
LOOK: Final = 40 * MILLISECOND  # between checks of the links that are in use
REVIEW: Final = 1 * SECOND  # between checks of all links
# A record that stays in a log for this long is replayed on the trunk. That happens when either process is
# stopped.
STUCK: Final = 200 * MILLISECOND
DIAL_TIME: Final = 10 * SECOND
STEADY: Final = 1 * SECOND  # after a loan that lasted this long, the pause before the next is shortest
SHORTEST_PAUSE: Final = 20 * MILLISECOND
LONGEST_PAUSE: Final = 10 * SECOND

_ON_LOAN: Final = PairState.LENT, PairState.RECALLED
_PLANNED: Final = PairState.PROPOSED, PairState.DIALLING


class Flow(IntEnum):
    """What a pair's sockets are doing, from the best to the worst."""

    QUIET = 0
    BUSY = 1
    LATE = 2  # the peer's kernel is late with an ack, so the trunk should probe its own links
    STALLED = 3


class Lender:
    """The interface to whatever holds the sockets. This base class lends none."""

    def can_lend(self, pair: Pair, rails: list[Link]) -> bool:
        """Whether the pair may have a direct link beside each of the trunk's links in `rails`."""
        return False

    def dial(self, pair: Pair) -> None:
        """Dial a socket beside each trunk link that this node dialled.

        Call `DirectLinks.lend` once all of the pair's sockets are connected.
        """

    def hand_over(self, pair: Pair) -> bool:
        """Pass the client its sockets, their `terms`, and the memory of its logs. False if that fails."""
        return False

    def inspect(self, pair: Pair, now: int) -> Flow:
        """Return the state of the pair's sockets.

        The answer may date from the previous call. The lender then calls `DirectLinks.heed` when it knows
        more.
        """
        return Flow.QUIET

    def shut(self, pair: Pair, reason: str) -> None:
        """Cancel the pair's dials and close its sockets. A `reason` that is not empty is worth logging."""

    def forged(self, pair: Pair, rail: Link) -> None:
        """Count a record that failed authentication at the client."""


def terms(rail: Link, keys: tuple[bytes, bytes] | None) -> bytes:
    return TERMS.pack(rail.gauge.floor if rail.gauge.rtt else 0, keys is not None, *(keys or (b"", b"")))


def _candidates(channel: Channel) -> set[Link]:
    """The links that the trunk would use now, or none unless a direct link can run beside each."""
    live = [link for link in channel.egress.trunk.links if not link.suspect and not link.drained]
    best = min((link.priority for link in live), default=0)
    chosen = {link for link in live if link.priority == best}
    return chosen if all(link.lends for link in chosen) else set()


def _name(link: Link) -> str:
    return f"{link.rail}#{link.index}"


@dataclass
class Borrower:
    """The pairs of one endpoint."""

    account: Account
    logs: Memory | None = None  # None until the endpoint's first loan
    pairs: dict[int, Pair] = field(default_factory=dict)  # by handle


class DirectLinks:
    def __init__(
        self, name: str, most: int, registry: Registry, accounts: dict[int, Account], progress: Progress
    ) -> None:
        self.lender = Lender()
        self.borrowers: dict[int, Borrower] = {}  # by life
        self.past = (0, 0)  # the messages and bytes that ended pairs have carried
        self.due = NEVER
        self._name = name
        self._most = most  # links that one endpoint may have
        self._registry = registry
        self._accounts = accounts
        self._progress = progress
        self._watched: dict[Pair, None] = {}
        self._review_at = 0

    def pairs(self) -> Iterator[Pair]:
        for borrower in list(self.borrowers.values()):
            yield from list(borrower.pairs.values())

    def find(self, life: int, handle: int) -> Pair | None:
        return self.borrowers[life].pairs.get(handle) if life in self.borrowers else None

    def _held_by(self, mailbox: Mailbox) -> list[Pair]:
        borrower = self.borrowers.get(mailbox.life)
        return list(borrower.pairs.values()) if borrower else []

    def add(self, pair: Pair) -> Borrower:
        mailbox = pair.mailbox
        borrower = self.borrowers.setdefault(mailbox.life, Borrower(self._accounts[mailbox.uid]))
        borrower.pairs[pair.handle] = pair
        borrower.account.used += LOG_SLOT * (pair.log is not None)
        if pair.state is not PairState.ENDED:
            pair.channel.on_end = partial(self._ended, pair)
        if pair.state is PairState.RECALLED:
            self._watch(pair)
        return borrower

    def _pair_of(self, channel: Channel) -> Pair:
        remote, mailbox = channel.remote, self._registry.by_life[channel.egress.life]
        pair = self.find(mailbox.life, remote.handle)
        if pair is None:
            self.add(pair := Pair(mailbox, remote.handle, f"{remote.node}/{remote.name}"))
        return pair

    # Lending. Of two nodes, the one with the lower name proposes.

    def wanted(self, channel: Channel) -> None:
        """Start a loan, because one of the two clients has asked for it.

        If a limit forbids the loan, the client gets no answer and asks again later.
        """
        if not self._most or not (candidates := _candidates(channel)):
            return
        pair, now = self._pair_of(channel), self._progress.now()
        rails = sorted(candidates, key=lambda link: (link.index, link.gauge.floor, link.rail))
        del rails[min(self._most, MAX_PAIR_LINKS) :]
        if pair.state is not PairState.IDLE or now < pair.not_before or not self._has_room(pair, rails):
            return
        if self._name > channel.remote.node:
            pair.frame(Verb.ASK)
            return
        self._plan(pair, PairState.PROPOSED, self._registry.next_serial(), rails)
        names = borrow(" ".join(map(_name, rails)).encode())
        pair.frame(Verb.PROPOSE, pair.loan).carry(names, 0, names.size)

    def _has_room(self, pair: Pair, rails: list[Link]) -> bool:
        borrower = self.borrowers[pair.mailbox.life]
        pairs = borrower.pairs.values()
        if sum(len(each.rails) for each in pairs) + len(rails) > self._most:
            return False
        slots = self._most if borrower.logs is None else borrower.logs.size // LOG_SLOT
        has_log = pair.log is not None or (
            sum(each.log is not None or bool(each.rails) for each in pairs) < slots
            and borrower.account.can_spare()
        )
        return has_log and self.lender.can_lend(pair, rails)

    def _plan(self, pair: Pair, state: PairState, loan: int, rails: list[Link]) -> None:
        pair.state, pair.loan, pair.since, pair.peer_returned = state, loan, self._progress.now(), False
        pair.rails, pair.candidates = rails, _candidates(pair.channel)
        self._look_by(self._review_at)

    def _proposed(self, pair: Pair, frame: Frame) -> None:
        named = {_name(link): link for link in _candidates(pair.channel)}
        names = frame.payload().decode(errors="replace").split()
        rails = [named.pop(name) for name in names if name in named]
        if 0 < len(rails) == len(names) <= MAX_PAIR_LINKS and self._has_room(pair, rails):
            self._plan(pair, PairState.DIALLING, frame.message, rails)
            pair.frame(Verb.AGREE)
            self.lender.dial(pair)
        else:
            pair.say_returned(Verb.RETURN)

    def lend(self, pair: Pair, logs: Memory) -> None:
        """Give the client its links, now that all are connected. `logs` holds all of the client's logs."""
        borrower = self.borrowers[pair.mailbox.life]
        if not self.lender.hand_over(pair):
            self.recall(pair, "its client could not be given it")
            return
        if pair.log is None:
            borrower.logs = logs
            taken = {each.log.offset for each in borrower.pairs.values() if each.log}
            pair.log = Log(logs, next(at for at in range(0, logs.size, LOG_SLOT) if at not in taken))
            pair.log.clear()
            borrower.account.used += LOG_SLOT
        pair.state = PairState.LENT
        pair.tell(LINKS, pair.log.offset)
        self._watch(pair)

    # Taking back.

    def recall(self, pair: Pair, reason: str) -> None:
        if pair.state in _PLANNED:
            self._give_back(pair, reason)
        elif pair.state is PairState.LENT:
            self.lender.shut(pair, reason)
            pair.state = PairState.RECALLED
            pair.tell(UNLINK)
            self._replay(pair)
            self._watch(pair)  # the client may log more records before it reads the UNLINK

    def recall_all(self) -> None:
        for pair in self.pairs():
            self.recall(pair, "")

    def _replay(self, pair: Pair) -> None:
        """Replay a log when the client has not asked for it.

        No caller could handle a `ProtocolError` here, so a corrupt log marks the client for eviction.
        """
        try:
            pair.replay()
        except ProtocolError as error:
            pair.mailbox.violation = str(error)
            pair.mailbox.arena.writer()

    def _give_back(self, pair: Pair, reason: str) -> None:
        """End this node's part of a loan. The client has no links by now, and its log is empty."""
        self.lender.shut(pair, reason)
        pair.say_returned(Verb.RETURN)
        now = self._progress.now()
        steady = pair.state in _ON_LOAN and now - pair.since >= STEADY
        pair.pause = SHORTEST_PAUSE if steady else min(max(2 * pair.pause, SHORTEST_PAUSE), LONGEST_PAUSE)
        pair.not_before = now + pair.pause
        pair.state = PairState.IDLE if pair.peer_returned else PairState.RETURNED
        pair.rails, pair.candidates = [], set()

    def _ended(self, pair: Pair) -> None:
        """Handle the end of the remote life. The client keeps the log until it has received all messages."""
        self.lender.shut(pair, "")
        self._count(pair)
        pair.state, pair.rails, pair.candidates = PairState.ENDED, [], set()
        if pair.log is None:
            self._forget(pair)

    def closed(self, mailbox: Mailbox) -> None:
        """End the pairs of a local life that is over. Call this before the peers are told of the end."""
        for pair in self._held_by(mailbox):
            if pair.state is not PairState.ENDED:
                self.lender.shut(pair, "")
                self._count(pair)
                if pair.state in _ON_LOAN:
                    with contextlib.suppress(ProtocolError):
                        pair.replay()
                if pair.log is not None:
                    pair.say_returned(Verb.ABANDON)
                pair.channel.on_end = None
                pair.state = PairState.ENDED
            self._forget(pair)

    def _count(self, pair: Pair) -> None:
        self.past = _plus(self.past, pair)

    def _forget(self, pair: Pair) -> None:
        borrower = self.borrowers[pair.mailbox.life]
        borrower.account.used -= LOG_SLOT * (pair.log is not None)
        del borrower.pairs[pair.handle]
        if not borrower.pairs:
            del self.borrowers[pair.mailbox.life]

    # Records and frames.

    def obey(self, mailbox: Mailbox, record: Record) -> None:
        """Handle a client's record about its links. Raises `ProtocolError`.

        The client may have written the record before it learned that either life had ended.
        """
        pair = self.find(mailbox.life, record.handle)
        if (
            pair is not None
            and pair.state is PairState.ENDED
            and record.kind == UNLINK
            and record.flags & ONCE
        ):
            self._forget(pair)
        if pair is None or pair.state is PairState.ENDED:
            return
        if pair.state not in _ON_LOAN:
            raise ProtocolError("a record about direct links that it does not have")
        if record.kind == MARK:
            pair.mark(record.message)
        elif record.kind == RETRACT:
            pair.retract(record.message)
        elif record.kind == STIR:
            self._watch(pair)
        elif record.kind == REPLAY:
            pair.replay()
        else:
            pair.replay()
            if record.flags & FAILED and record.message < len(pair.rails):
                self.lender.forged(pair, pair.rails[record.message])
            self._give_back(pair, "a record on it was not authentic" if record.flags & FAILED else "")

    def take(self, channel: Channel, frame: Frame) -> bool:
        """Handle a PAIR frame from the other daemon. Returns False if the frame is invalid."""
        pair, verb = self._pair_of(channel), frame.flags
        leads = self._name < channel.remote.node
        if verb == Verb.ASK and leads:
            self.wanted(channel)
        elif verb == Verb.PROPOSE and not leads and pair.state is PairState.IDLE:
            self._proposed(pair, frame)
        elif verb == Verb.AGREE and leads:
            if pair.state is PairState.PROPOSED:
                pair.state = PairState.DIALLING
                self.lender.dial(pair)
        elif verb in (Verb.RETURN, Verb.ABANDON):
            pair.peer_returned = True
            pair.pass_on(frame)
            self.recall(pair, "")
            if pair.state is PairState.RETURNED:
                pair.state = PairState.IDLE
        else:
            return pair.pass_on(frame)
        return True

    # Watching.

    def _watch(self, pair: Pair) -> None:
        self._watched[pair] = None
        self._look_by(self._progress.now() + LOOK)

    def _look_by(self, deadline: int) -> None:
        self.due = min(self.due, deadline)
        self._progress.wake_by(deadline)

    def tick(self, now: int) -> None:
        self.due = NEVER
        reviews = now >= self._review_at
        if reviews:
            self._review_at = now + REVIEW
        candidates: dict[str, set[Link]] = {}  # by node
        for pair in list(self.pairs() if reviews else self._watched):
            if pair.state in (*_PLANNED, PairState.LENT):
                node = pair.channel.remote.node
                if node not in candidates:
                    candidates[node] = _candidates(pair.channel)
                if candidates[node] != pair.candidates:
                    self.recall(pair, "")
                elif pair.state in _PLANNED and now - pair.since > DIAL_TIME:
                    self.recall(pair, "it was not set up in time")
        for pair in list(self._watched):
            if not self._look_at(pair, now):
                del self._watched[pair]
        if self._watched or self.borrowers:
            self._look_by(now + LOOK if self._watched else self._review_at)

    def _look_at(self, pair: Pair, now: int) -> bool:
        """Check a pair's log and sockets. Returns whether the pair must be checked again."""
        log = pair.log
        if log is None or pair.state not in _ON_LOAN:
            return False
        if pair.state is PairState.RECALLED:
            self._replay(pair)
            return True
        was_asleep, oldest, flow = log.is_asleep(), log.oldest(), self.lender.inspect(pair, now)
        if oldest != pair.oldest[0]:
            pair.oldest = oldest, now
        elif oldest is not None and now - pair.oldest[1] >= STUCK:
            self._replay(pair)
        self.heed(pair, flow)
        if flow is Flow.QUIET and oldest is None:
            log.mark_asleep()
            return not was_asleep
        return True

    def heed(self, pair: Pair, flow: Flow) -> None:
        """Act on the state of a pair's sockets, while they are on loan."""
        if flow is Flow.STALLED:
            self.recall(pair, "it stalled")
        elif flow is Flow.LATE:
            # Make the peer probe too. Its daemon may have nothing in flight, and so would not notice the dead
            # rail before it answered on it.
            pair.channel.egress.trunk.probe(DOUBT, LOOK)

    # For reports.

    def unreceived(self, mailbox: Mailbox) -> dict[str, int]:
        """Count the unreceived messages on this mailbox's links, by sender's address."""
        counts: dict[str, int] = {}
        for pair in self._held_by(mailbox):
            if count := pair.unreceived():
                counts[pair.address] = counts.get(pair.address, 0) + count
        return counts

    def linked_to(self, mailbox: Mailbox) -> list[str]:
        """The addresses to which this mailbox has direct links now."""
        return sorted(pair.address for pair in self._held_by(mailbox) if pair.state is PairState.LENT)

    def report(self) -> dict[str, int]:
        """The number of links now, and the totals of the short messages that this node has sent on any."""
        total, links = self.past, 0
        for pair in self.pairs():
            total = total if pair.state is PairState.ENDED else _plus(total, pair)
            links += len(pair.rails) * (pair.state is PairState.LENT)
        return {"links": links, "link_messages": total[0], "link_bytes": total[1]}


def _plus(total: tuple[int, int], pair: Pair) -> tuple[int, int]:
    """Add a pair's counters to a total. Clients write them, so the sums wrap to fit in a reply."""
    if pair.log is None:
        return total
    return (total[0] + pair.log.word(LOG_SENT)) % NEVER, (total[1] + pair.log.word(LOG_SENT_BYTES)) % NEVER
