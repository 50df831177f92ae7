"""Finds the life behind an address, and keeps the requests that wait for one."""

from __future__ import annotations

from typing import final

from fabric_core.addresses import split_address
from fabric_core.client.contacts import Contact, Life
from fabric_core.client.errors import LimitExceeded
from fabric_core.client.requests import Desk, Request
from fabric_core.limits import MAX_LOOKUPS, NEVER
from fabric_core.ring.records import BIND, ONCE


@final
class Directory:
    def __init__(self, desk: Desk, node: str, connect_timeout: int) -> None:
        self.contacts: dict[str, Contact] = {}  # under every spelling that was used
        self.lives: dict[int, Life] = {}  # by handle
        self._desk = desk
        self._node = node
        self._connect_timeout = connect_timeout
        self._asking = 0
        self._recent: Life | None = None

    def life(self, handle: int) -> Life:
        life: Life | None = self._recent
        if life is None or life.handle != handle:
            life = self._recent = self.lives[handle]
        return life

    def contact(self, address: str) -> Contact:
        contact: Contact | None = self.contacts.get(address)
        if contact is None:
            full = "/".join(split_address(address, self._node))
            contact = self.contacts.setdefault(full, Contact(len(self.contacts), full))
            self.contacts[address] = contact
        return contact

    def await_life(self, contact: Contact, request: Request) -> bool:
        """Keep a request until the contact has a life. False if it was refused, and is finished."""
        if not contact.asked and self._asking >= MAX_LOOKUPS:
            self._desk.finish(request, LimitExceeded(f"the endpoint waits for {MAX_LOOKUPS} absent names"))
            return False
        # A name whose life has ended is asked for once: nothing waits for the dead.
        patience: int = 0 if contact.ending else self._connect_timeout
        request.deadline = min(self._desk.clock.now() + patience, NEVER)
        contact.unbound[request.order] = request
        if not contact.asked:
            self._ask(contact, patience)
        return True

    def _ask(self, contact: Contact, patience: int) -> None:
        self._asking += 1
        contact.asked = self._desk.serial
        record = self._desk.writer.start(BIND, 0, 0)
        record.size = patience
        record.flags = ONCE if contact.has_lived else 0
        self._desk.writer.put_text(contact.address)

    def _answered(self, contact: Contact) -> None:
        self._asking -= contact.asked != 0
        contact.asked = 0

    def bound(self, address: str, handle: int) -> list[Request]:
        """Returns the requests that waited, in order."""
        contact = self.contact(address)
        contact.life = self._recent = self.lives[handle] = Life(contact, handle)
        self._answered(contact)
        waiting = list(contact.unbound.values())
        contact.unbound.clear()
        return waiting

    def absent(self, contact: Contact) -> list[Request]:
        """Returns the requests whose time is up. For the others the daemon is asked again."""
        now = self._desk.clock.now()
        expired: list[Request] = []
        earliest: int = NEVER
        request: Request
        for request in list(contact.unbound.values()):
            if request.order <= contact.asked and (contact.has_lived or request.deadline <= now):
                del contact.unbound[request.order]
                expired.append(request)
            else:
                earliest = min(earliest, request.deadline)
        self._answered(contact)
        if contact.unbound:
            self._ask(contact, max(earliest - now, 0))
        return expired
