"""The addresses at which this node or others have met the cluster's nodes. They are only hints."""

from collections.abc import Collection, Iterable
from typing import Annotated, Any, Final

import msgspec

from fabric_core.config import IP_KINDS
from fabric_core.limits import MAX_KNOWN_NODES
from fabric_core.wire.handshake import Advert, Count, Name
from fabricd.rails.base import INNER

MAX_LOCATORS: Final = 6

Locator = tuple[  # the kind of a rail, its IP address and its port
    Annotated[str, msgspec.Meta(max_length=8)],
    Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f.:]{2,45}\Z")],
    Annotated[int, msgspec.Meta(ge=1, le=65535)],
]
Locators = Annotated[tuple[Locator, ...], msgspec.Meta(max_length=MAX_LOCATORS)]


class Entry(msgspec.Struct, frozen=True, array_like=True, order=True):
    """One node, as another node has met it. Of two entries for the same node, the greater wins."""

    node: Name
    stamp: Count  # the time of the meeting in milliseconds, or 1 above the previous entry's
    incarnation: Count
    own: Locators  # the addresses that the node itself lists
    sighted: Locators  # other addresses that it has answered or called from, as behind NAT


def locators_of(adverts: Iterable[Advert]) -> tuple[Locator, ...]:
    """The addresses at which a node can be asked for its rails, the likeliest first."""
    usable = [advert for advert in adverts if advert.kind in IP_KINDS and advert.address and advert.port]
    usable.sort(key=lambda advert: (advert.address.startswith(("127.", "::1")), INNER in advert.detail))
    return tuple((advert.kind, advert.address, advert.port) for advert in usable)


class AddressBook:
    def __init__(self, own_name: str) -> None:
        self.entries: dict[str, Entry] = {}  # the most recently changed is last
        self._own_name = own_name

    def locators(self, name: str) -> tuple[Locator, ...]:
        entry = self.entries.get(name)
        return entry.sighted + entry.own if entry else ()

    def owners(self, addresses: Collection[str]) -> list[str]:
        """The nodes that list any of these addresses."""
        entries = self.entries.values()
        return [entry.node for entry in entries if any(host in addresses for _, host, _ in entry.own)]

    def merge(self, entry: Entry) -> bool:
        """Keep the entry if it is newer than the one in the book. Returns whether it was."""
        held = self.entries.get(entry.node)
        if entry.node == self._own_name or (held is not None and held >= entry):
            return False
        self.entries.pop(entry.node, None)
        self.entries[entry.node] = entry
        if len(self.entries) > MAX_KNOWN_NODES:
            del self.entries[next(iter(self.entries))]
        return True

    def note_meeting(self, name: str, incarnation: int, own: Locators, sighted: Locators, now: int) -> bool:
        """Note a meeting with a node, and return whether the book has changed.

        An unchanged node gets no new entry. Otherwise every new link would be gossiped to the whole cluster.
        """
        own, sighted, held = own[:MAX_LOCATORS], sighted[:MAX_LOCATORS], self.entries.get(name)
        if held and (held.incarnation, held.own) == (incarnation, own) and (held.sighted or not sighted):
            return False
        stamp = max(now, held.stamp + 1 if held else 0)
        # `convert` validates the entry, as every node that receives it will.
        return self.merge(msgspec.convert((name, stamp, incarnation, own, sighted), Entry))

    def restore(self, entries: Any) -> None:
        for entry in msgspec.convert(entries, list[Entry]):
            self.merge(entry)
