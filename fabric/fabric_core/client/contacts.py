"""The other endpoints that a client has named or heard from."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fabric_core.client.errors import PeerLost

if TYPE_CHECKING:
    from fabric_core.client.requests import Request


class Contact:
    """An address, through all of its lives. Receives match on it."""

    def __init__(self, number: int, address: str) -> None:
        self.number = number
        self.address = address
        self.rank = -1
        self.life: Life | None = None
        self.has_lived = False  # it is known to have been open, so if it is absent, it has left
        self.ending = ""  # how its last life ended; empty if none has
        self.unbound: dict[int, Request] = {}  # requests that wait for a life, by order
        self.asked = 0  # while a BIND is unanswered: the order of the last request before it
        self.watchers: dict[int, Request] = {}  # requests that wait for this life to end
        self.posted = 0  # receives and probes that name it
        self.discard: Request | None = None  # a failure that the next send must report

    def lost(self, reason: str) -> PeerLost:
        return PeerLost(f'lost "{self.address}": {reason}', self.address)


class Life:
    """One life of a contact. Sends are bound to it."""

    def __init__(self, contact: Contact, handle: int) -> None:
        self.contact = contact
        self.handle = handle
        self.handed = 0  # sends that returned on the client's own word
        self.ending = ""
