"""The format of `send_object`: a header, a pickle, and the data of its arrays, which is not copied.

The header is `MAGIC`, the number of parts, and the size of each. The first part is the pickle, and the others
are its out-of-band buffers (PEP 574). Each part is aligned, so that received arrays can be views of the
message.
"""

from __future__ import annotations

import struct
from typing import TYPE_CHECKING, Any, Final

from nodefabric._errors import BadObject

if TYPE_CHECKING:
    from pickle import PickleBuffer

    from nodefabric._libnf.core import Message
    from nodefabric._types import Buffer

MAGIC: Final = b"\x93nfobj\x00\x01"
HEAD: Final = struct.Struct("<8sQ")
ALIGNMENT: Final = 16
# A shorter buffer is cheaper to copy into the pickle, and its array then keeps no message alive.
MIN_OUT_OF_BAND: Final = 1024


def dump(obj: object) -> list[Buffer]:
    """The buffers that make up the message, in order."""
    import pickle

    out_of_band: list[memoryview] = []

    def is_in_band(buffer: PickleBuffer) -> bool:
        if len(raw := buffer.raw()) < MIN_OUT_OF_BAND:
            return True
        out_of_band.append(raw)
        return False

    parts: list[Buffer] = [pickle.dumps(obj, 5, buffer_callback=is_in_band), *out_of_band]
    message = [HEAD.pack(MAGIC, len(parts)) + struct.pack(f"<{len(parts)}Q", *map(len, parts))]
    for part in parts:
        if gap := -len(message[-1]) % ALIGNMENT:
            message.append(bytes(gap))
        message.append(part)
    return message


def _parts(data: memoryview) -> list[memoryview]:
    """The parts of a message, or an empty list if `dump` did not make the message."""
    magic, count = HEAD.unpack_from(data) if len(data) >= HEAD.size else (b"", 0)
    end = HEAD.size + 8 * count
    if magic != MAGIC or end > len(data):
        return []
    parts = []
    for size in struct.unpack_from(f"<{count}Q", data, HEAD.size):
        start = end + -end % ALIGNMENT
        end = start + size
        parts.append(data[start:end])
    return parts if end == len(data) else []


def load(message: Message) -> Any:
    """The object in a message. Raises `BadObject` or `MemoryError`."""
    import pickle

    if not (parts := _parts(message.data)):
        raise _bad(message, "was not sent by send_object()")
    try:
        return pickle.loads(parts[0], buffers=parts[1:])
    except MemoryError:
        raise
    except Exception as error:
        raise _bad(message, f"cannot be unpickled here: {type(error).__name__}: {error}") from error


def _bad(message: Message, fault: str) -> BadObject:
    error = BadObject(
        f'the message of {message.size} bytes from "{message.source}" with tag {message.tag} {fault}'
    )
    error.message = message
    return error
