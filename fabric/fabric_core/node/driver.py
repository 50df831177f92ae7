"""What a node needs of the program that drives it: fabricd, or the simulator."""

from dataclasses import dataclass

from fabric_core.limits import KIB, NEVER, SECOND
from fabric_core.native.memory import Memory
from fabric_core.trunk.link import Link


@dataclass(frozen=True)
class Settings:
    """What a node's configuration means to the protocol."""

    eager_limit: int = 64 * KIB
    peer_timeout: int = 10 * SECOND
    first_seq: int = 0  # the same on every node; tests start near a power of two
    memory_per_user: int = NEVER
    sweep_slice: int = 1024  # pending sends that one pass clears away after a death
    direct_rings: int = 32  # that one endpoint reads
    direct_links: int = 64  # that one endpoint has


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

    def can_allocate(self, size: int) -> bool:
        """Whether the process could grow by `size` bytes now."""
        return True
