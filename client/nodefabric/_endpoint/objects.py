"""The message of `send_object`: a head, a pickle, and the data of its arrays, sent from where it lies.

The head is `MAGIC`, the number of parts, and the size of each. The first part is the pickle, and the others
its out-of-band buffers (PEP 574). Each is aligned, so that arrays can use the message in place.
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
SMALLEST_APART: Final = 1024  # a shorter buffer is cheaper to copy, and then keeps no message alive


def dump(obj: object) -> list[Buffer]:
    """The buffers that make up the message, in order."""
    import pickle

    apart: list[memoryview] = []

    def is_in_band(buffer: PickleBuffer) -> bool:
        if len(raw := buffer.raw()) < SMALLEST_APART:
            return True
        apart.append(raw)
        return False

    parts: list[Buffer] = [pickle.dumps(obj, 5, buffer_callback=is_in_band), *apart]
    message = [HEAD.pack(MAGIC, len(parts)) + struct.pack(f"<{len(parts)}Q", *map(len, parts))]
    for part in parts:
        if gap := -len(message[-1]) % ALIGNMENT:
            message.append(bytes(gap))
        message.append(part)
    return message


def _parts(data: memoryview) -> list[memoryview]:
    """Nothing if `dump` did not make it."""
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
    """Raises `BadObject`, or `MemoryError`."""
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
