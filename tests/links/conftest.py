import contextlib
import tempfile

import pytest

import nodefabric.sync
from harness.daemons import Cluster, until
from harness.links import lent, link

SETTINGS = {"one plain rail": {"rails": 1}, "two sealed rails": {"rails": 2, "encryption": "required"}}


def pytest_generate_tests(metafunc):
    """Only the files about the bytes on a link need every setting in CI."""
    if "running" in metafunc.fixturenames:
        marks = [] if metafunc.module.__name__.endswith(("order", "giving_up")) else [pytest.mark.long]
        plain, sealed = SETTINGS
        metafunc.parametrize(
            "running", [pytest.param(plain, marks=marks), sealed], indirect=True, scope="module"
        )


@pytest.fixture(scope="module")
def running(request):
    with tempfile.TemporaryDirectory(prefix="nf-") as name:
        made = Cluster(name)
        try:
            yield made.start("a", "b", peer_timeout=60, **SETTINGS[request.param])
        finally:
            made.stop()


@pytest.fixture
def nodes(running):
    """Two daemons that a file's tests share. Each test must leave them with no link lent."""
    yield running
    until(lambda: not any(map(lent, running)))


@pytest.fixture
def opener():
    """Opens an endpoint on a daemon. Ask for it after the daemons, so that it is closed before they stop."""
    with contextlib.ExitStack() as stack:

        def open_on(daemon, name=None):
            endpoint = nodefabric.sync.open(name, socket=daemon.socket)
            stack.callback(endpoint._close, True, None)
            return endpoint

        yield open_on


@pytest.fixture
def pair(nodes, opener):
    """An endpoint on each node, with direct links in use between them."""
    one, other = map(opener, nodes)
    link(nodes, one, other)
    return one, other
