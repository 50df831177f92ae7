import contextlib
import functools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from harness.bare import BareMachine
from harness.daemons import Cluster
from harness.namespaces import Testbed


@functools.cache
def _namespaces_lack():
    if os.geteuid():
        return "root"
    absent = [program for program in ("ip", "nft", "tc", "unshare") if not shutil.which(program)]
    if absent:
        return ", ".join(absent)
    return "the right to make network namespaces" * bool(subprocess.call(["unshare", "--net", "true"]))


def pytest_collection_modifyitems(config, items):
    """The long tests run only when `-m` names them."""
    if "long" not in config.option.markexpr:
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("long")])
        items[:] = [item for item in items if not item.get_closest_marker("long")]


def pytest_runtest_setup(item):
    if (item.get_closest_marker("netns") or "testbed" in item.fixturenames) and (lack := _namespaces_lack()):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"it needs {lack}")


@pytest.fixture
def folder():
    """Like `tmp_path`, but short enough to hold a Unix socket."""
    with tempfile.TemporaryDirectory(prefix="nf-") as name:
        yield Path(name)


@pytest.fixture
def cluster(folder):
    made = Cluster(folder)
    yield made
    made.stop()


@pytest.fixture
def two_nodes(cluster):
    return cluster.start("a", "b")


@pytest.fixture(scope="module")
def shared_nodes():
    """Two daemons with two rails, for tests that do them no harm. No file meets another's endpoints."""
    with tempfile.TemporaryDirectory(prefix="nf-") as name:
        made = Cluster(name)
        try:
            yield made.start("a", "b", rails=2)
        finally:
            made.stop()


@pytest.fixture
def testbed(folder):
    with Testbed(folder) as bed:
        yield bed


@pytest.fixture
def bare(testbed, folder):
    """A machine with no daemon. The test fails if it leaves a process or a daemon's folder there."""
    with contextlib.closing(BareMachine(testbed.host("bare"), folder)) as machine:
        yield machine
