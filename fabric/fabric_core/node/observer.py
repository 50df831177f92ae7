"""What a node tells the program around it."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fabric_core.native.memory import Memory
    from fabric_core.trunk.link import Link


class Observer:
    """Does nothing; a daemon overrides what it needs. Calls come from inside the node's own work."""

    def wanted(self, peer_name: str) -> None:
        """A client names a node that is not joined."""

    def link_lost(self, peer_name: str, link: Link) -> None:
        """`link.failure` says why."""

    def peer_lost(self, peer_name: str, reason: str) -> None:
        """An epoch has ended, and with it every life on that node."""

    def freed(self, memory: Memory) -> None:
        """A client has finished with an arena or a region, though chunks under way may still read it."""

    def note(self, peer_name: str, payload: bytes) -> None:
        """The peer's daemon called `send_note`."""
