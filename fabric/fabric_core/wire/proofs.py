"""The two ways in which the ends of a handshake prove that they hold the same cluster key."""

import hmac
import struct
from typing import TYPE_CHECKING, Final

from fabric_core.crypto.cipher import Session
from fabric_core.crypto.constants import KEY_SIZE, TAG
from fabric_core.crypto.keyring import Keyring, derive
from fabric_core.native.memory import allocate, borrow

if TYPE_CHECKING:
    from fabric_core.crypto.noise import Handshake

PROLOGUE: Final = b"nodefabric link:"
LENT: Final = b"direct link"


class PlainProofs:
    """For a link that is not encrypted: HMACs of both greetings and the prover's role."""

    session = None
    lent_keys = None

    def __init__(self, key: bytes, version: int, hello: bytes, welcome: bytes) -> None:
        text = struct.pack("<HI", version, len(hello)) + hello + welcome
        self.of_listener = derive(key, b"listener:" + text)
        self.secret = derive(key, b"secret:" + text)
        self._of_dialler = derive(key, b"dialler:" + text)

    def prove_dialler(self) -> bytes:
        return self._of_dialler

    def verify_dialler(self, proof: bytes) -> bool:
        return hmac.compare_digest(proof, self._of_dialler)


def start_noise(keyring: Keyring, dialling: bool, hello: bytes) -> "Handshake":
    """Start Noise with the dialler's greeting as its prologue.

    The listener's greeting will be a payload, so the handshake hash covers both.
    """
    from fabric_core.crypto.noise import Handshake

    return Handshake(dialling, PROLOGUE + hello, keyring.entropy(KEY_SIZE))


class NoiseProofs:
    """For an encrypted link, after Noise's two messages. The dialler's proof is an empty first record."""

    def __init__(self, keyring: Keyring, handshake: "Handshake") -> None:
        split = handshake.split()
        self.session = Session(split.sending, split.receiving, keyring)
        self.lent_keys = derive(split.sending, LENT), derive(split.receiving, LENT)
        self.secret = derive(split.handshake_hash, b"token")

    def prove_dialler(self) -> bytes:
        proof = allocate(TAG)
        self.session.seal(proof, 0, allocate(0), 0, 0, None)
        return proof.read(0, TAG)

    def verify_dialler(self, proof: bytes) -> bool:
        return len(proof) == TAG and self.session.open_record(allocate(0), 0, borrow(proof), 0, TAG)
