"""The cluster keys, and the values that are derived from them."""

import hmac
from collections.abc import Callable, Iterable

from fabric_core.crypto.constants import KEY_LIFETIME


def derive(key: bytes, purpose: bytes) -> bytes:
    """A value that tells nothing of the key, or of the value for any other purpose."""
    return hmac.digest(key, purpose, "sha256")


def fingerprint(key: bytes) -> str:
    """A key's public name."""
    return derive(key, b"fingerprint")[:8].hex()


class Keyring:
    """What one rail proves its links with, and its count of what has failed to prove itself."""

    def __init__(
        self, keys: Iterable[bytes], entropy: Callable[[int], bytes], lifetime: int = KEY_LIFETIME
    ) -> None:
        self.keys = {fingerprint(key): key for key in keys}  # the preferred one first
        self.entropy = entropy
        self.lifetime = lifetime  # of a link's key, in records
        self.failures = 0  # handshakes, records and datagrams

    def psk(self, name: str) -> bytes:
        """Noise wants exactly 32 bytes, and a key file may hold any text."""
        return derive(self.keys[name], b"noise psk")
