"""The handshake `Noise_NNpsk2_25519_AESGCM_SHA256`, in the words of revision 34 of the Noise specification.

    -> e
    <- e, ee, psk

The key enters last, so the responder can choose among those that the initiator offers. The second
message proves the responder. Only a transport message proves the initiator.
"""

import hashlib
from typing import Final, NamedTuple

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fabric_core.crypto.constants import KEY_SIZE, NONCE
from fabric_core.errors import NotAuthentic

PROTOCOL: Final = b"Noise_NNpsk2_25519_AESGCM_SHA256"  # exactly as long as a hash, so it is not padded


class Split(NamedTuple):
    """The keys and the hash that one side has after the handshake."""

    sending: bytes
    receiving: bytes
    handshake_hash: bytes


class _SymmetricState:
    def __init__(self, prologue: bytes) -> None:
        self.hash: bytes = PROTOCOL
        self._chaining_key: bytes = PROTOCOL
        self._key = b""
        self.mix_hash(prologue)

    def hkdf(self, material: bytes, outputs: int) -> list[bytes]:
        data = HKDF(SHA256(), outputs * KEY_SIZE, self._chaining_key, None).derive(material)
        return [data[at : at + KEY_SIZE] for at in range(0, len(data), KEY_SIZE)]

    def mix_hash(self, data: bytes) -> None:
        self.hash = hashlib.sha256(self.hash + data).digest()

    def mix_key(self, material: bytes) -> None:
        self._chaining_key, self._key = self.hkdf(material, 2)

    def mix_key_and_hash(self, material: bytes) -> None:
        self._chaining_key, extra, self._key = self.hkdf(material, 3)
        self.mix_hash(extra)

    # In this pattern each key covers one payload, so the nonce is always zero.

    def encrypt_and_hash(self, plaintext: bytes) -> bytes:
        ciphertext = AESGCM(self._key).encrypt(bytes(NONCE), plaintext, self.hash)
        self.mix_hash(ciphertext)
        return ciphertext

    def decrypt_and_hash(self, ciphertext: bytes) -> bytes:
        try:
            plaintext = AESGCM(self._key).decrypt(bytes(NONCE), ciphertext, self.hash)
        except InvalidTag:
            raise NotAuthentic("a handshake message that fails authentication") from None
        self.mix_hash(ciphertext)
        return plaintext


class Handshake:
    """One side, for one use. `ephemeral` is 32 random bytes. Reading raises `NotAuthentic`."""

    def __init__(self, initiator: bool, prologue: bytes, ephemeral: bytes) -> None:
        self._initiator = initiator
        self._state = _SymmetricState(prologue)
        self._ours = X25519PrivateKey.from_private_bytes(ephemeral)
        self._theirs = b""

    def write_first(self) -> bytes:
        return self._write_e() + self._state.encrypt_and_hash(b"")

    def read_first(self, message: bytes) -> None:
        self._state.decrypt_and_hash(self._read_e(message))

    def write_second(self, psk: bytes, payload: bytes) -> bytes:
        public = self._write_e()
        self._mix_ee_and_psk(psk)
        return public + self._state.encrypt_and_hash(payload)

    def read_second(self, psk: bytes, message: bytes) -> bytes:
        ciphertext = self._read_e(message)
        self._mix_ee_and_psk(psk)
        return self._state.decrypt_and_hash(ciphertext)

    def split(self) -> Split:
        first, second = self._state.hkdf(b"", 2)
        sending, receiving = (first, second) if self._initiator else (second, first)
        return Split(sending, receiving, self._state.hash)

    def _write_e(self) -> bytes:
        public = self._ours.public_key().public_bytes_raw()
        self._mix_e(public)
        return public

    def _read_e(self, message: bytes) -> bytes:
        """Returns the rest of the message."""
        self._theirs = message[:KEY_SIZE]
        self._mix_e(self._theirs)
        return message[KEY_SIZE:]

    def _mix_e(self, public: bytes) -> None:
        self._state.mix_hash(public)
        self._state.mix_key(public)  # as every pattern with a pre-shared key must

    def _mix_ee_and_psk(self, psk: bytes) -> None:
        try:
            shared = self._ours.exchange(X25519PublicKey.from_public_bytes(self._theirs))
        except ValueError:
            raise NotAuthentic("an invalid ephemeral key") from None
        self._state.mix_key(shared)
        self._state.mix_key_and_hash(psk)
