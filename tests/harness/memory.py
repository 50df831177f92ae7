"""Large stretches of memory, of which a test touches little."""

import mmap

from fabric_core.native.memory import borrow

MAP_NORESERVE = 0x4000


def unreserved(size):
    """Zeroed memory that the kernel does not count as committed.

    Ordinary mappings merge while they wait for the garbage collector, and once one is larger than the
    machine's memory, `fork` fails in every later test of that process.
    """
    return borrow(mmap.mmap(-1, size, mmap.MAP_PRIVATE | MAP_NORESERVE), True)
