"""The three messages that authenticate a link and agree on what it belongs to.

    dialler                       listener
      hello (greeting)      ->
                            <-    welcome (greeting, proof)
      proof                 ->

Each proof is an HMAC, under the cluster key, of both greetings and the prover's role. A greeting holds
a fresh nonce, so a recorded proof is worthless. A refusal takes the place of a welcome or a proof.
Messages are self-delimiting, so streams and datagrams carry them alike.
"""

import hmac
import struct
from collections.abc import Callable
from typing import Annotated, Final, TypeVar

import msgspec

from fabric_core.errors import ProtocolError
from fabric_core.limits import MAX_HANDSHAKE_MESSAGE, MAX_NAME, OLDEST_WIRE_VERSION, WIRE_VERSION

MAGIC: Final = b"NFAB"
PREFIX: Final = struct.Struct("<4sHHI")  # magic, oldest version, newest version, length of the body
NONCE_SIZE: Final = 16

Name = Annotated[str, msgspec.Meta(pattern=rf"\A[A-Za-z0-9._-]{{1,{MAX_NAME}}}\Z")]
Count = Annotated[int, msgspec.Meta(ge=0, le=(1 << 63) - 1)]
Epoch = Annotated[int, msgspec.Meta(ge=0, le=1 << 60)]
T = TypeVar("T")


class Advert(msgspec.Struct, frozen=True, omit_defaults=True):
    """One rail, as a node describes it to its peers."""

    name: str
    kind: str
    address: str = ""
    port: int = 0
    links: int = 1
    found: bool = False  # not configured, so joined by reachability rather than by name
    prefix: int = 0  # length of the address's network prefix
    detail: dict[str, int | str] = {}  # what only this kind of rail understands


class Standing(msgspec.Struct, frozen=True):
    """Which life of a daemon speaks, and what it remembers of the other."""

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


class Agreement(msgspec.Struct, frozen=True):
    """What a finished handshake has proved."""

    ours: Greeting
    theirs: Greeting
    dialled: bool
    version: int
    secret: bytes  # known to these two ends alone, for the tokens of datagrams


class _Body(msgspec.Struct, omit_defaults=True):
    greeting: bytes = b""
    proof: bytes = b""
    refusal: str = ""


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


def _decode(data: bytes, kind: type[T]) -> T:
    try:
        return msgspec.msgpack.decode(data, type=kind)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise Refused("a malformed handshake message") from error


def _unpack(message: bytes) -> tuple[int, _Body]:
    """The version that both sides speak, and the body."""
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
        # Unauthenticated text on its way to a log.
        raise Refused(f"refused by the other side: {ascii(body.refusal[:300])[1:-1]}", tell=False)
    return version, body


class _Transcript:
    """Both greetings, and all that the key derives from them."""

    def __init__(self, key: bytes, version: int, hello: bytes, welcome: bytes) -> None:
        self._key = key
        self._text = struct.pack("<HI", version, len(hello)) + hello + welcome

    def sign(self, role: bytes) -> bytes:
        return hmac.digest(self._key, role + b":" + self._text, "sha256")

    def verify(self, role: bytes, proof: bytes) -> None:
        if not hmac.compare_digest(proof, self.sign(role)):
            raise Refused("the cluster keys differ. Give every node the same key_file")


class Dialler:
    """The side that speaks first: send `hello`, then pass the answer to `finish`."""

    def __init__(self, key: bytes, greeting: Greeting) -> None:
        self._key = key
        self._greeting = greeting
        self._encoded = msgspec.msgpack.encode(greeting)
        self.hello = _pack(_Body(greeting=self._encoded))

    def finish(self, welcome: bytes) -> tuple[Agreement, bytes]:
        """The agreement, and the proof to send. Raises `Refused`."""
        version, body = _unpack(welcome)
        transcript = _Transcript(self._key, version, self._encoded, body.greeting)
        transcript.verify(b"listener", body.proof)
        theirs = _decode(body.greeting, Greeting)
        if theirs.standing.node != self._greeting.to:
            raise Refused(f'node "{theirs.standing.node}" answered in place of "{self._greeting.to}"')
        agreement = Agreement(self._greeting, theirs, True, version, transcript.sign(b"secret"))
        return agreement, _pack(_Body(proof=transcript.sign(b"dialler")))


class Listener:
    """The side that answers a hello: send `welcome`, then pass the proof to `finish`.

    `greet` makes our greeting from theirs. Theirs is not yet proved, so it must change no state.
    """

    def __init__(self, key: bytes, hello: bytes, greet: Callable[[Greeting], Greeting]) -> None:
        self._version, body = _unpack(hello)
        self._theirs = _decode(body.greeting, Greeting)
        self._ours = greet(self._theirs)
        name = self._ours.standing.node
        if self._theirs.to != name:
            raise Refused(f'this address belongs to node "{name}"')
        if self._theirs.standing.node == name:
            raise Refused(f'both nodes are named "{name}". Give each its own name')
        encoded = msgspec.msgpack.encode(self._ours)
        self._transcript = _Transcript(key, self._version, body.greeting, encoded)
        self.welcome = _pack(_Body(greeting=encoded, proof=self._transcript.sign(b"listener")))

    def finish(self, proof: bytes) -> Agreement:
        """Raises `Refused`."""
        self._transcript.verify(b"dialler", _unpack(proof)[1].proof)
        return Agreement(self._ours, self._theirs, False, self._version, self._transcript.sign(b"secret"))


def agreed_epoch(one: Standing, other: Standing) -> int:
    """The epoch of a link. A side that remembers another life of its peer must leave its own."""
    return max(
        one.epoch + (one.known not in (0, other.incarnation)),
        other.epoch + (other.known not in (0, one.incarnation)),
    )
