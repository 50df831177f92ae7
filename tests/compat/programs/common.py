"""These programs run on either release, so they use only the released API."""

import contextlib
import random

KIB, MIB = 1 << 10, 1 << 20
PATIENCE = 60
SPREAD = 65521  # so many messages in a row differ in content
_CONTENT = memoryview(random.Random(0).randbytes(16 * MIB + SPREAD))


def content(number, size):
    start = number * 251 % SPREAD
    return _CONTENT[start : start + size]


def shared(ep, data):
    """A copy in `alloc()` memory."""
    memory = ep.alloc(len(data))
    memory[:] = data
    return memory


def check(message, number, size, room=None):
    """The message, received into `room` if given, has this number as its tag and in its content."""
    assert (message.tag, message.size) == (number, size), f"{message} came for {number}, of {size} bytes"
    data = message.data if room is None else memoryview(room)[:size]
    assert bytes(data) == bytes(content(number, size)), f"message {number} of {size} bytes is corrupt"


@contextlib.contextmanager
def raises(kind):
    try:
        yield
    except kind:
        return
    raise AssertionError(f"expected {kind.__name__}")
