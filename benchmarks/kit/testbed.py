"""Namespaces for a measurement."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.kit.report import Unavailable
from harness.namespaces import Testbed

MBIT = 1e6 / 8  # bytes per second


@contextlib.contextmanager
def testbed() -> Iterator[Testbed]:
    if os.geteuid():
        raise Unavailable("needs root, to make network namespaces")
    with tempfile.TemporaryDirectory() as folder, Testbed(Path(folder)) as bed:
        yield bed
