"""The parsers that keep little or no state: handshakes, control messages and snapshots."""

import contextlib
from pathlib import Path

from fabric_core.control import LENGTH, Unpacker, pack
from fabric_core.crypto.keyring import Keyring
from fabric_core.crypto.policy import encrypts
from fabric_core.errors import ProtocolError
from fabric_core.limits import KIB, MIB, WIRE_VERSION
from fabric_core.native.memory import zeroed
from fabric_core.node.driver import Settings
from fabric_core.snapshot import HEADER, SnapshotError, restore, seal, unseal
from fabric_core.wire.handshake import PREFIX, Advert, Dialler, Greeting, Listener, Refused, Standing
from fuzz.mangling import mangle, slices

KEY = b"k" * 32
POLICIES = ("off", "preferred", "preferred", "required")
SAMPLES = [path.read_bytes() for path in sorted(Path(__file__).parents[1].glob("simulation/*.snapshot"))]
MEMORIES = {1: {0: zeroed(MIB)}, 2: {0: zeroed(MIB), 1: zeroed(348)}}


def handshake(chance):
    """Whatever is done to one of the three messages, a side that agrees has the truth, and no less."""

    def greeting(node, to):
        rails = (Advert("r0", "ud", detail={"qp": 17}),)
        return Greeting(
            Standing(node, 5, 1, 0),
            to,
            "r0",
            0,
            chance.randbytes(16),
            rails,
            "",
            chance.choice(POLICIES),
            WIRE_VERSION,
            tuple(keyring.keys),
        )

    def carry(step, message):
        if step != spoilt:
            return message
        if chance.random() < 0.3:
            return mangle(chance, message)
        body = mangle(chance, message[PREFIX.size :])
        return PREFIX.pack(*PREFIX.unpack_from(message)[:3], len(body)) + body

    keyring = Keyring([KEY, KEY.upper()], chance.randbytes)
    spoilt = chance.randrange(3)
    dialling, listening = greeting("a", "b"), greeting("b", "a")
    dialler = Dialler(keyring, dialling)
    with contextlib.suppress(Refused):
        listener = Listener(keyring, carry(0, dialler.hello), lambda _: listening)
        agreement, proof = dialler.finish(carry(1, listener.welcome))
        wanted = WIRE_VERSION, encrypts(dialling.encryption, listening.encryption)
        assert (agreement.theirs, agreement.version, bool(agreement.session)) == (listening, *wanted)
        agreement = listener.finish(carry(2, proof))
        assert (agreement.theirs, agreement.version, bool(agreement.session)) == (dialling, *wanted)


def control(chance):
    """What came before the damage is read whole, and the rest is maps or a `ProtocolError`."""
    good = {"op": "open", "name": "sink", "sizes": [1, 2**63, 0.5, None], "nested": {"bytes": b"\0\xff"}}
    deep = b"\x81\xa1k" + b"\x91" * chance.choice((1, 2000)) + b"\0"
    body = mangle(chance, chance.choice((pack(good)[LENGTH.size :], deep)))
    bad = chance.choice((LENGTH.pack(len(body)) + body, mangle(chance, pack(good))))
    unpacker = Unpacker(4 * KIB)
    read = []
    with contextlib.suppress(ProtocolError):
        for part in slices(chance, pack(good) + bad):
            unpacker.feed(part)
            read.extend(iter(unpacker.next, None))
        assert len(unpacker.buffer) < LENGTH.size + unpacker.limit
    assert read[0] == good and all(isinstance(message, dict) for message in read)


def snapshots(chance):
    """Most are sealed again after the damage, so that the checksum does not hide the reader behind it."""
    sample = chance.choice(SAMPLES)
    version, body = unseal(sample)
    if chance.random() < 0.1:
        data = mangle(chance, sample)
    else:
        data = seal(version, bytearray(HEADER.size) + mangle(chance, body))
    with contextlib.suppress(SnapshotError):
        restore(data, Settings(), MEMORIES, 0)
