"""Cores and namespaces for a measurement."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.kit.report import Unavailable
from harness.namespaces import Testbed

MBIT = 1e6 / 8  # bytes per second


def cores() -> list[int]:
    """A core for each of two nodes."""
    allowed = sorted(os.sched_getaffinity(0))
    if len(allowed) < 2:
        raise Unavailable("it needs two cores")
    return allowed[:2]


@contextlib.contextmanager
def testbed(pinned: bool = False) -> Iterator[Testbed]:
    """With `pinned`, whatever is started on the hosts "a" and "b" runs on that host's one core."""
    if os.geteuid():
        raise Unavailable("it needs root, to make network namespaces")
    with tempfile.TemporaryDirectory() as folder, Testbed(Path(folder)) as bed:
        if pinned:
            for name, core in zip("ab", cores(), strict=True):
                bed.host(name).prefix += ("taskset", "--cpu-list", str(core))
        yield bed
