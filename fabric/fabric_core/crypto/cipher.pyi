from typing import final

from fabric_core.crypto.keyring import Keyring
from fabric_core.native.memory import Memory

def load() -> None:
    """Raises `OSError`, which says what to install, if libcrypto cannot be loaded."""

@final
class Session:
    """The two directions of an encrypted link: Noise's transport ciphers, rekeyed at fixed counts.

    Its keys end with the link: a frame that moves to another link is sealed again.
    """

    def __init__(self, sending: bytes, receiving: bytes, keyring: Keyring) -> None: ...
    def counter(self) -> int:
        """The counter of the next message to seal. Only sealing changes it, so no nonce is used twice."""
    def seal(self, out: Memory, at: int, data: Memory, start: int, length: int, header: Memory | None) -> int:
        """Write `length + TAG` bytes. The tag also covers `header`."""
    def open(
        self, counter: int, out: Memory, at: int, data: Memory, start: int, length: int, header: Memory | None
    ) -> bool:
        """Write `length - TAG` bytes, and say whether they are authentic. If not, they are wiped."""
    def seal_record(self, out: Memory, at: int, data: Memory, start: int, length: int) -> int:
        """Write the next record of a stream, behind its length. Returns the number of bytes."""
    def open_record(self, out: Memory, at: int, data: Memory, start: int, length: int) -> bool:
        """Like `open`, for a stream's next record without its length."""
    def count_failure(self) -> int: ...
