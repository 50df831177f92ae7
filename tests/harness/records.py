"""The two ends of an encrypted stream, with no network between them."""

from fabric_core.crypto.cipher import Session
from fabric_core.crypto.constants import WORD
from fabric_core.crypto.keyring import Keyring
from fabric_core.native.memory import borrow, zeroed
from fabric_core.trunk.link import Link, Port
from fabric_core.trunk.records import RecordReader, RecordWriter
from fabric_core.wire.frames import new_frame
from fabric_core.wire.header import CHUNK, NOTE


def sessions(chance, keyring=None):
    """Both ends of one link."""
    keyring = keyring or Keyring([], chance.randbytes, lifetime=7)
    there, back = chance.randbytes(32), chance.randbytes(32)
    return Session(there, back, keyring), Session(back, there, keyring)


def sealed(session, *payloads, kind=NOTE):
    """The records that carry these frames. A chunk's offset is where the one before it ended."""
    writer, data, offset = RecordWriter(session), b"", 0
    for payload in payloads:
        frame = new_frame(kind, 0, 0)
        frame.offset, offset = offset, offset + len(payload)
        frame.carry(borrow(payload), 0, len(payload))
        writer.add(frame)
        writer.finish()
        data += writer.buffer.read(0, writer.end)
        writer.end = 0
    records = []
    while data:
        size = WORD + int.from_bytes(data[:WORD], "little")
        records.append(data[:size])
        data = data[size:]
    return records


class Receiver(Port):
    """Keeps the payload of each frame, and lands chunks in `memory`."""

    def __init__(self, session, size=0):
        self.payloads = []
        self.memory = zeroed(size)
        link = Link("r0", "tcp", 0, 0)
        link.port = self
        self._reader = RecordReader(session, link)

    def feed(self, *parts):
        for part in parts:
            self._reader.feed(borrow(part), 0, len(part))

    def land(self, chunk):
        chunk.carry(self.memory, chunk.offset, chunk.length)
        return True

    def accept(self, frame):
        self.payloads.append(frame.payload())
        if frame.kind == CHUNK:
            self.memory.copy(frame.offset, frame.memory, frame.start, frame.length)

    def time(self):
        return 0

    def request_flush(self):
        pass
