import os
from types import SimpleNamespace

import pytest

from harness.rdma import Site, await_links, verbs_rails

UDP = {"name": "udp", "kind": "udp", "address": "127.0.0.1", "priority": 2}
# Two things would pass for a leak: garbage between collections, and the kernel filling out huge pages.
STEADY_MEMORY = """
import ctypes, gc
gc.set_threshold(1000, 2, 2)
gc.set_threshold = lambda *_: None
ctypes.CDLL(None).prctl(41, *map(ctypes.c_ulong, (1, 0, 0, 0)))  # PR_SET_THP_DISABLE
"""


@pytest.fixture(scope="session")
def trunk(tmp_path_factory):
    """Daemons `a` and `b`, joined by every kind of link. Shared, since each takes seconds to start."""
    with Site(tmp_path_factory.mktemp("trunk")) as site:
        prefix = site.running_first(STEADY_MEMORY)
        a = site.add("a", [*verbs_rails(0, idle_timeout=3), UDP], ["b"], prefix)
        b = site.add("b", [*verbs_rails(1, idle_timeout=3), UDP], ["a"], prefix)
        site.start(a, b)
        await_links(a, b, tcp="up", udp="up", ud0="up")
        yield SimpleNamespace(a=a, b=b)


@pytest.fixture
def guest_only():
    if not os.environ.get("GUEST_RUN"):
        pytest.skip("it changes the network, so it runs only under tools/guest-run")
