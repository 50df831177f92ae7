"""Keeps the address books of a cluster alike, so that one seed is enough to reach any node.

A node *follows* the first few of its listed peers that are joined or, if there is none, of its other peers. A
follower and the node that it follows exchange their books, and from then on every change. Other links carry
no gossip, so its cost does not grow with the number of links.
"""

import asyncio
import time
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any, Final

import msgspec

from fabric_core.config import Config
from fabric_core.node.node import Node
from fabricd.network.book import AddressBook, Entry, Locators
from fabricd.notes import Notes

TOPIC: Final = "nodes"
FOLLOWED: Final = 4
ENTRIES_PER_NOTE: Final = 64
LEAST_DELAY: Final = 0.01  # seconds that a change waits, so that several share a note
DELAY_PER_PARTNER: Final = 0.002  # so a seed sends at most 500 notes a second, however many nodes join


class _Note(msgspec.Struct, omit_defaults=True):
    entries: list[Entry] = []
    follow: bool | None = None


class Gossip:
    """Calls `on_news` with the name of each node whose entry a peer has changed."""

    def __init__(
        self, config: Config, node: Node, notes: Notes, book: AddressBook, on_news: Callable[[str], None]
    ) -> None:
        self._listed = config.peers
        self._node = node
        self._notes = notes
        self._book = book
        self._on_news = on_news
        self._followed: set[str] = set()
        self._followers: set[str] = set()
        self._news: dict[str, str] = {}  # for each changed entry, the peer that already has it
        self._timer: asyncio.TimerHandle | None = None

    def start(self) -> None:
        self._notes.on(TOPIC, self._hear)

    def linked(self, name: str) -> None:
        if name in self._followed:  # it may have restarted, and forgotten its followers
            self._notes.send(name, TOPIC, _Note(follow=True))
        self._choose()

    def lost(self, name: str) -> None:
        self._followers.discard(name)
        self._followed.discard(name)
        asyncio.get_running_loop().call_soon(self._choose)  # the node is in the middle of its work

    def met(self, name: str, own: Locators, sighted: Locators) -> None:
        if self._book.note_meeting(
            name, self._node.peers[name].incarnation, own, sighted, int(time.time() * 1e3)
        ):
            self._spread(name, name)

    def _choose(self) -> None:
        chosen = self._first_joined(self._listed) or self._first_joined(self._node.peers)
        for name in chosen ^ self._followed:
            self._notes.send(name, TOPIC, _Note(follow=name in chosen))
            if name in chosen:
                self._send(name, self._book.entries.values())
        self._followed = chosen

    def _first_joined(self, names: Iterable[str]) -> set[str]:
        peers, own = self._node.peers, self._node.name
        joined = (name for name in names if name != own and name in peers and peers[name].joined)
        return set(islice(joined, FOLLOWED))

    def _hear(self, peer: str, body: Any) -> None:
        note = msgspec.convert(body, _Note)
        if note.follow and peer not in self._followers:
            self._followers.add(peer)
            self._send(peer, self._book.entries.values())
        elif note.follow is False:
            self._followers.discard(peer)
        for entry in note.entries:
            if self._book.merge(entry):
                self._spread(entry.node, peer)
                self._on_news(entry.node)

    def _spread(self, name: str, source: str) -> None:
        self._news[name] = source
        if self._timer is None:
            delay = max(LEAST_DELAY, len(self._followers) * DELAY_PER_PARTNER)
            self._timer = asyncio.get_running_loop().call_later(delay, self._flush)

    def _flush(self) -> None:
        entries, news = self._book.entries, self._news
        self._news, self._timer = {}, None
        for peer in self._followed | self._followers:
            self._send(peer, [entries[name] for name in news if news[name] != peer and name in entries])

    def _send(self, peer: str, entries: Iterable[Entry]) -> None:
        others = (entry for entry in entries if entry.node != peer)
        while batch := list(islice(others, ENTRIES_PER_NOTE)):
            self._notes.send(peer, TOPIC, _Note(batch))
