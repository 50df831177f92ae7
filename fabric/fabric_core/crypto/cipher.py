# compile: cython
"""The two directions of an encrypted link: Noise's transport ciphers, rekeyed at fixed counts."""

from __future__ import annotations

from typing import Any

from fabric_core.crypto.constants import KEY_SIZE, NONCE, TAG
from fabric_core.crypto.keyring import Keyring
from fabric_core.native.memory import Memory


class Key:
    """One key of a chain. It covers the records whose counters are from `first` to just below `end`."""

    def __init__(self, secret: bytes, first: int, lifetime: int) -> None:
        from cryptography.exceptions import InvalidTag
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        aead = AESGCM(secret)
        self.first = first
        self.end: int = first + lifetime
        self.encrypt_into: Any = aead.encrypt_into
        self.decrypt_into: Any = aead.decrypt_into
        self.invalid: Any = InvalidTag
        self._aead: Any = aead
        self._next: Key | None = None

    def successor(self) -> Key:
        """Noise's REKEY. It is one-way, so a key that is stolen opens no earlier record."""
        if self._next is None:
            secret = self._aead.encrypt(bytes(4) + b"\xff" * 8, bytes(KEY_SIZE), None)[:KEY_SIZE]
            self._next = Key(secret, self.end, self.end - self.first)
        return self._next


def _nonce(counter: int) -> bytes:
    return counter.to_bytes(NONCE, "big")


class Session:
    """The keys of one link. They end with it: a frame that moves to another link is sealed again."""

    def __init__(self, sending: bytes, receiving: bytes, keyring: Keyring) -> None:
        self.sealed = 0  # the counter of our next record. Only `seal` changes it, so no nonce comes twice
        self.opened = 0  # one more than the highest counter that was authentic
        self._sending = Key(sending, 0, keyring.lifetime)
        self._receiving = Key(receiving, 0, keyring.lifetime)
        self._previous: Key = self._receiving  # for datagrams that were overtaken
        self._keyring = keyring

    def seal(
        self, out: Memory, at: int, data: Memory, start: int, length: int, header: Memory | None
    ) -> None:
        """Write `length + TAG` bytes. The tag also covers `header`."""
        if self.sealed == self._sending.end:
            self._sending = self._sending.successor()
        nonce = _nonce(self.sealed)
        self.sealed += 1
        self._sending.encrypt_into(nonce, data.part(start, length), header, out.part(at, length + TAG))

    def open(
        self, counter: int, out: Memory, at: int, data: Memory, start: int, length: int, header: Memory | None
    ) -> bool:
        """Write `length - TAG` bytes, and say whether they are authentic. If not, they are rubbish."""
        key: Key = self._receiving
        if counter < key.first:
            key = self._previous
        elif counter >= key.end:
            key = key.successor()
        if length < TAG or not key.first <= counter < key.end:
            return False
        try:
            key.decrypt_into(_nonce(counter), data.part(start, length), header, out.part(at, length - TAG))
        except key.invalid:
            return False
        if key.first > self._receiving.first:
            self._previous = self._receiving
            self._receiving = key
        self.opened = max(self.opened, counter + 1)
        return True

    def count_failure(self) -> None:
        self._keyring.failures += 1
