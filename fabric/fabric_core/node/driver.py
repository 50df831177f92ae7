"""What a node needs of the program that drives it: fabricd, or the simulator."""

from dataclasses import dataclass

from fabric_core.limits import KIB, NEVER, SECOND
from fabric_core.native.memory import Memory
from fabric_core.trunk.link import Link


@dataclass(frozen=True)
class Settings:
    """The part of a node's config that the protocol uses."""

    eager_limit: int = 64 * KIB
    peer_timeout: int = 10 * SECOND
    first_seq: int = 0  # the first sequence number, the same on every node; tests start near a power of two
    memory_per_user: int = NEVER
    sweep_slice: int = 1024  # pending sends of dead channels that one pass may end
    direct_rings: int = 32  # the most that one endpoint may read
    direct_links: int = 64  # the most that one endpoint may have


class Observer:
    """The node's callbacks to its driver. They are called in the middle of the node's work."""

    def wanted(self, peer_name: str) -> None:
        """A client has named a node that is not joined."""

    def link_lost(self, peer_name: str, link: Link) -> None:
        """A link has failed. `link.failure` says why."""

    def peer_lost(self, peer_name: str, reason: str) -> None:
        """An epoch has ended, and with it every life on that node."""

    def freed(self, memory: Memory) -> None:
        """A client has finished with an arena or a region, though chunks under way may still read it."""

    def note(self, peer_name: str, payload: bytes) -> None:
        """The peer's daemon has sent `payload` with `Node.send_note`."""

    def can_allocate(self, size: int) -> bool:
        """Whether the process could grow by `size` bytes now."""
        return True
