"""The cluster keys, and the values that are derived from them."""

import hmac
from collections.abc import Callable, Iterable

from fabric_core.crypto.constants import KEY_LIFETIME


def derive(key: bytes, purpose: bytes) -> bytes:
    """Derive a value that reveals nothing about the key, or about the values for other purposes."""
    return hmac.digest(key, purpose, "sha256")


def fingerprint(key: bytes) -> str:
    """A key's public name."""
    return derive(key, b"fingerprint")[:8].hex()


class Keyring:
    """The cluster keys of one rail, and the rail's count of authentication failures."""

    def __init__(
        self, keys: Iterable[bytes], entropy: Callable[[int], bytes], lifetime: int = KEY_LIFETIME
    ) -> None:
        self.keys = {fingerprint(key): key for key in keys}  # the preferred one first
        self.entropy = entropy
        self.lifetime = lifetime  # of a link's key, in records
        self.failures = 0  # handshakes, records and datagrams

    def psk(self, name: str) -> bytes:
        """Derive Noise's pre-shared key, which must have exactly 32 bytes. A key file may hold any text."""
        return derive(self.keys[name], b"noise psk")
