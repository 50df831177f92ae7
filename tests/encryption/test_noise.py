"""Our handshake and records, against an independent implementation of Noise."""

import os

import msgspec
import pytest
from noise.connection import NoiseConnection

from fabric_core.crypto.cipher import Session
from fabric_core.crypto.constants import TAG
from fabric_core.crypto.keyring import Keyring, fingerprint
from fabric_core.crypto.noise import PROTOCOL, Handshake
from fabric_core.errors import NotAuthentic
from fabric_core.native.memory import allocate, borrow
from fabric_core.wire.handshake import MAGIC, PREFIX, Greeting, Listener, Standing
from fabric_core.wire.proofs import PROLOGUE

PSK = bytes(range(32))


def independent(initiator, prologue, psk=PSK):
    noise = NoiseConnection.from_name(PROTOCOL)
    noise.set_as_initiator() if initiator else noise.set_as_responder()
    noise.set_psks(psk)
    noise.set_prologue(prologue)
    noise.start_handshake()
    return noise


@pytest.mark.parametrize("initiator", [True, False])
def test_handshake_records_and_rekeying_agree_with_another_library(initiator):
    ours, theirs = Handshake(initiator, b"prologue", os.urandom(32)), independent(not initiator, b"prologue")
    if initiator:
        assert theirs.read_message(ours.write_first()) == b""
        assert ours.read_second(PSK, bytes(theirs.write_message(b"payload"))) == b"payload"
    else:
        ours.read_first(bytes(theirs.write_message()))
        assert theirs.read_message(ours.write_second(PSK, b"payload")) == b"payload"
    split = ours.split()
    assert split.handshake_hash == theirs.get_handshake_hash()

    session = Session(split.sending, split.receiving, Keyring([], os.urandom, lifetime=100))
    for counter in range(300):
        if counter in (100, 200):
            theirs.rekey_inbound_cipher()
            theirs.rekey_outbound_cipher()
        text, out = os.urandom(counter), allocate(counter + TAG)
        session.seal(out, 0, borrow(text), 0, counter, None)
        assert theirs.decrypt(bytes(out)) == text
        assert session.open(counter, out, 0, borrow(theirs.encrypt(text)), 0, counter + TAG, None)
        assert out.read(0, counter) == text


def test_dialler_made_with_another_library_is_admitted():
    def message(**body):
        data = msgspec.msgpack.encode(body)
        return PREFIX.pack(MAGIC, 1, 2, len(data)) + data

    def greeting(node, to):
        return Greeting(Standing(node, 1, 0, 0), to, "r0", 0, b"nonce", (), "", "required", 2, (name,))

    keyring, name = Keyring([b"a cluster key"], os.urandom), fingerprint(b"a cluster key")
    hello = msgspec.msgpack.encode(greeting("a", "b"))
    theirs = independent(True, PROLOGUE + hello, keyring.psk(name))
    first = message(greeting=hello, noise=theirs.write_message())
    listener = Listener(keyring, first, lambda _: greeting("b", "a"))
    welcome = theirs.read_message(msgspec.msgpack.decode(listener.welcome[PREFIX.size :])["noise"])
    assert msgspec.msgpack.decode(welcome, type=Greeting) == greeting("b", "a")
    assert listener.finish(message(proof=theirs.encrypt(b""))).session is not None


def test_another_key_or_a_degenerate_point_is_refused():
    ours, theirs = Handshake(True, b"", os.urandom(32)), independent(False, b"", psk=bytes(32))
    theirs.read_message(ours.write_first())
    with pytest.raises(NotAuthentic):
        ours.read_second(PSK, bytes(theirs.write_message()))
    with pytest.raises(NotAuthentic, match="invalid ephemeral"):
        Handshake(True, b"", os.urandom(32)).read_second(PSK, bytes(32 + TAG))
