"""The three messages that authenticate a link and agree on what it belongs to.

    dialler                       listener
      hello (greeting)      ->
                            <-    welcome (greeting, proof)
      proof                 ->

Each proof covers both greetings. A greeting holds a fresh nonce, so a recorded proof is worthless. It also
holds all that is negotiated (version, keys, encryption), so nobody on the path can sway the choice. For an
encrypted link the hello and the welcome carry a Noise handshake. A refusal may replace a welcome or a proof.
Messages are self-delimiting, so streams and datagrams carry them alike.
"""

import contextlib
import hmac
import struct
from collections.abc import Callable
from typing import Annotated, Final, TypeVar

import msgspec

from fabric_core.crypto.cipher import Session
from fabric_core.crypto.keyring import Keyring
from fabric_core.crypto.policy import OFF, REQUIRED, Policy, compatible, encrypts
from fabric_core.errors import NotAuthentic, ProtocolError
from fabric_core.limits import MAX_HANDSHAKE_MESSAGE, MAX_KEYS, MAX_NAME, OLDEST_WIRE_VERSION, WIRE_VERSION
from fabric_core.wire.proofs import NoiseProofs, PlainProofs, start_noise

MAGIC: Final = b"NFAB"
PREFIX: Final = struct.Struct("<4sHHI")  # magic, oldest version, newest version, length of the body
NONCE_SIZE: Final = 16
KEYS_DIFFER: Final = "the cluster keys differ. Give every node the same key_file"
MISDIALLED: Final = "this address belongs to node"
NAMESAKES: Final = "both nodes are named"
RENAME: Final = "To end the clash, set `node` on each, or list their full host names under [peers]"
ALTERED: Final = "the handshake fails authentication: something on the path has altered it"

Name = Annotated[str, msgspec.Meta(pattern=rf"\A[A-Za-z0-9._-]{{1,{MAX_NAME}}}\Z")]
Count = Annotated[int, msgspec.Meta(ge=0, le=(1 << 63) - 1)]
Epoch = Annotated[int, msgspec.Meta(ge=0, le=1 << 60)]
Fingerprint = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{16}\Z")]
T = TypeVar("T")


class Advert(msgspec.Struct, frozen=True, omit_defaults=True):
    """One rail, as a node describes it to its peers."""

    name: str
    kind: str
    address: str = ""
    port: int = 0
    links: int = 1
    found: bool = False  # discovered rather than configured, so it is paired by address and not by name
    prefix: int = 0  # length of the address's network prefix
    detail: dict[str, int | str] = {}  # what only this kind of rail understands
    encryption: Policy = OFF


class Standing(msgspec.Struct, frozen=True):
    """Which incarnation of which daemon is speaking, and what it remembers of the other daemon."""

    node: Name
    incarnation: Count
    epoch: Epoch
    known: Count  # the other's incarnation in this epoch, or 0


class Greeting(msgspec.Struct, frozen=True):
    standing: Standing
    to: str  # the node that the dialler expects, or that the listener answers
    rail: str  # the speaker's own rail
    index: Count  # which of that rail's links
    nonce: bytes
    rails: tuple[Advert, ...] = ()
    release: str = ""  # the speaker's software version, for diagnosis only
    encryption: Policy = OFF
    version: Count = 0  # the newest that the speaker knows; the handshake fills in `version` and `keys`
    keys: Annotated[tuple[Fingerprint, ...], msgspec.Meta(max_length=MAX_KEYS)] = ()  # the preferred first
    lends: bool = False  # the speaker takes part in lending direct links on this rail
    # Set if the connection is a direct link: the dialler's life, the other life, and the loan's number.
    loan: tuple[Count, Count, Count] | None = None


class Agreement(msgspec.Struct, frozen=True):
    """What a finished handshake has proved."""

    ours: Greeting
    theirs: Greeting
    dialled: bool
    version: int
    key: str  # the fingerprint of the cluster key that both sides proved
    secret: bytes  # for the tokens of datagrams, and for nothing else
    session: Session | None  # if the link is encrypted
    # The sending and receiving keys for a client that is lent this link. They differ from `session`'s.
    lent_keys: tuple[bytes, bytes] | None


class _Body(msgspec.Struct, omit_defaults=True):
    greeting: bytes = b""
    proof: bytes = b""
    refusal: str = ""
    noise: bytes = b""
    key: str = ""  # the fingerprint of the cluster key that the listener has chosen for Noise
    padding: bytes = b""  # ignored, and not covered by any proof


class Refused(ProtocolError):
    """The handshake failed. `reply`, unless it is empty, tells the other side why."""

    def __init__(self, reason: str, *, tell: bool = True) -> None:
        super().__init__(reason)
        self.reply = _pack(_Body(refusal=reason)) if tell else b""


def body_length(prefix: bytes) -> int:
    """How many bytes follow the `PREFIX.size` bytes that start a message."""
    if len(prefix) < PREFIX.size or not prefix.startswith(MAGIC):
        raise Refused("the other side does not speak the nodefabric protocol", tell=False)
    length: int = PREFIX.unpack_from(prefix)[3]
    if length > MAX_HANDSHAKE_MESSAGE:
        raise Refused(f"a handshake message of {length} bytes is over the limit of {MAX_HANDSHAKE_MESSAGE}")
    return length


def _pack(body: _Body) -> bytes:
    data = msgspec.msgpack.encode(body)
    return PREFIX.pack(MAGIC, OLDEST_WIRE_VERSION, WIRE_VERSION, len(data)) + data


def padded(message: bytes, size: int) -> bytes:
    """Pad a handshake message to a little over `size` bytes, to test the path's MTU."""
    body = _decode(message[PREFIX.size :], _Body)
    body.padding = bytes(max(size - len(message), 0))
    return _pack(body)


def _decode(data: bytes, kind: type[T]) -> T:
    try:
        return msgspec.msgpack.decode(data, type=kind)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise Refused("a malformed handshake message") from error


def _unpack(message: bytes) -> tuple[int, _Body]:
    """Return the newest version that both sides speak, and the message's body."""
    if body_length(message) != len(message) - PREFIX.size:
        raise Refused("a handshake message of the wrong length")
    _, oldest, newest, _ = PREFIX.unpack_from(message)
    version = min(newest, WIRE_VERSION)
    if version < max(oldest, OLDEST_WIRE_VERSION):
        raise Refused(
            f"no common protocol version: one node speaks {oldest} to {newest}, "
            f"the other {OLDEST_WIRE_VERSION} to {WIRE_VERSION}. Upgrade the older one"
        )
    body = _decode(message[PREFIX.size :], _Body)
    if body.refusal:
        # The text is not authenticated and will be logged, so cut and escape it.
        raise Refused(f"refused by the other side: {ascii(body.refusal[:300])[1:-1]}", tell=False)
    return version, body


def _sign_on(greeting: Greeting, keyring: Keyring) -> Greeting:
    return msgspec.structs.replace(greeting, version=WIRE_VERSION, keys=tuple(keyring.keys))


def _unproved(keyring: Keyring, reason: str) -> Refused:
    keyring.failures += 1
    return Refused(reason)


def _negotiate(keyring: Keyring, version: int, ours: Greeting, theirs: Greeting) -> bool:
    """Decide whether the link is encrypted. Only the greetings count, because the proofs cover them."""
    if version != min(ours.version, theirs.version):
        raise _unproved(keyring, ALTERED)
    if not compatible(ours.encryption, theirs.encryption):
        strict, plain = (ours, theirs) if ours.encryption == REQUIRED else (theirs, ours)
        raise Refused(
            f'node "{strict.standing.node}" requires encryption, and node "{plain.standing.node}" has '
            'encryption = "off", the default on loopback. Turn it on there'
        )
    return encrypts(ours.encryption, theirs.encryption)


class Dialler:
    """The side that speaks first: send `hello`, then pass the answer to `finish`."""

    def __init__(self, keyring: Keyring, greeting: Greeting) -> None:
        self._keyring = keyring
        self._ours = _sign_on(greeting, keyring)
        self._encoded = msgspec.msgpack.encode(self._ours)
        self._noise = None if greeting.encryption == OFF else start_noise(keyring, True, self._encoded)
        self.hello = _pack(_Body(self._encoded, noise=self._noise.write_first() if self._noise else b""))

    def finish(self, welcome: bytes) -> tuple[Agreement, bytes]:
        """Return the agreement, and the proof to send. Raises `Refused`."""
        version, body = _unpack(welcome)
        key, greeting, proofs = self._verify_noise(body) if body.noise else self._verify_plain(version, body)
        ours, theirs = self._ours, _decode(greeting, Greeting)
        if theirs.standing.node != ours.to:
            raise Refused(f'node "{theirs.standing.node}" answered in place of "{ours.to}"')
        if _negotiate(self._keyring, version, ours, theirs) != (proofs.session is not None):
            raise _unproved(self._keyring, ALTERED)
        agreement = Agreement(
            ours, theirs, True, version, key, proofs.secret, proofs.session, proofs.lent_keys
        )
        return agreement, _pack(_Body(proof=proofs.prove_dialler()))

    def _verify_plain(self, version: int, body: _Body) -> tuple[str, bytes, PlainProofs]:
        for name, key in self._keyring.keys.items():  # a plain welcome does not name its key
            proofs = PlainProofs(key, version, self._encoded, body.greeting)
            if hmac.compare_digest(body.proof, proofs.of_listener):
                return name, body.greeting, proofs
        raise _unproved(self._keyring, KEYS_DIFFER)

    def _verify_noise(self, body: _Body) -> tuple[str, bytes, NoiseProofs]:
        if self._noise is not None and body.key in self._keyring.keys:
            with contextlib.suppress(NotAuthentic):
                greeting = self._noise.read_second(self._keyring.psk(body.key), body.noise)
                return body.key, greeting, NoiseProofs(self._keyring, self._noise)
        raise _unproved(self._keyring, ALTERED)


class Listener:
    """The side that answers a hello: send `welcome`, then pass the proof to `finish`.

    `greet` makes our greeting from the dialler's. That greeting is not proved yet, so `greet` must change no
    state.
    """

    def __init__(self, keyring: Keyring, hello: bytes, greet: Callable[[Greeting], Greeting]) -> None:
        self._keyring = keyring
        self._version, body = _unpack(hello)
        theirs = self._theirs = _decode(body.greeting, Greeting)
        ours = self._ours = _sign_on(greet(theirs), keyring)
        name = ours.standing.node
        if theirs.standing.node == name and theirs.standing.incarnation != ours.standing.incarnation:
            raise Refused(f'{NAMESAKES} "{name}". {RENAME}')
        if theirs.to != name or theirs.standing.node == name:
            raise Refused(f'{MISDIALLED} "{name}". Call it that, or set its `node`')
        shared = [key for key in theirs.keys if key in keyring.keys]
        if not shared:
            raise _unproved(keyring, KEYS_DIFFER)
        self._key = shared[0]
        self._proofs: NoiseProofs | PlainProofs
        if _negotiate(keyring, self._version, ours, theirs):
            self._proofs, welcome = self._answer_noise(body, msgspec.msgpack.encode(ours))
        else:
            self._proofs, welcome = self._answer_plain(body, msgspec.msgpack.encode(ours))
        self.welcome = _pack(welcome)

    def finish(self, proof: bytes) -> Agreement:
        """Check the dialler's proof. Raises `Refused`."""
        proofs = self._proofs
        if not proofs.verify_dialler(_unpack(proof)[1].proof):
            raise _unproved(self._keyring, KEYS_DIFFER)
        return Agreement(
            self._ours,
            self._theirs,
            False,
            self._version,
            self._key,
            proofs.secret,
            proofs.session,
            proofs.lent_keys,
        )

    def _answer_plain(self, hello: _Body, greeting: bytes) -> tuple[PlainProofs, _Body]:
        proofs = PlainProofs(self._keyring.keys[self._key], self._version, hello.greeting, greeting)
        return proofs, _Body(greeting, proofs.of_listener)

    def _answer_noise(self, hello: _Body, greeting: bytes) -> tuple[NoiseProofs, _Body]:
        noise = start_noise(self._keyring, False, hello.greeting)
        try:
            noise.read_first(hello.noise)
            message = noise.write_second(self._keyring.psk(self._key), greeting)
        except NotAuthentic:
            raise _unproved(self._keyring, ALTERED) from None
        return NoiseProofs(self._keyring, noise), _Body(noise=message, key=self._key)


def agreed_epoch(one: Standing, other: Standing) -> int:
    """The epoch of a new link. A side that remembers another incarnation of its peer starts a new epoch."""
    return max(
        one.epoch + (one.known not in (0, other.incarnation)),
        other.epoch + (other.known not in (0, one.incarnation)),
    )
