"""A client shares its direct links' sockets with the daemon, and cannot make the daemon wait for one."""

import contextlib
import ctypes
import fcntl
import mmap
import os
import platform
import select
import struct
import threading

import psutil
import pytest

from harness.daemons import PATIENCE, until
from harness.links import borrowed, descriptors, lent, link, ping_pong
from nodefabric import FabricError
from nodefabric._daemon.control import request

pytestmark = pytest.mark.slow

USERFAULTFD = {"x86_64": 323, "aarch64": 282}
UFFDIO_API, UFFDIO_REGISTER = 0xC018AA3F, 0xC020AA00


@contextlib.contextmanager
def sending_a_page_that_does_not_come(sock):
    """As from a mapped file whose server is down. The kernel keeps the socket locked meanwhile."""
    faults = ctypes.CDLL(None).syscall(USERFAULTFD.get(platform.machine(), -1), os.O_CLOEXEC | os.O_NONBLOCK)
    if faults < 0:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs userfaultfd, and so root")
    page = mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE)
    address = ctypes.addressof(ctypes.c_char.from_buffer(page))
    fcntl.ioctl(faults, UFFDIO_API, struct.pack("3Q", 0xAA, 0, 0))
    fcntl.ioctl(faults, UFFDIO_REGISTER, struct.pack("4Q", address, len(page), 1, 0))
    sender = threading.Thread(target=sock.send, args=[page])
    sender.start()
    try:
        assert select.select([faults], [], [], PATIENCE)[0]
        yield
    finally:
        os.close(faults)
        sender.join()


@pytest.fixture
def held(cluster, opener):
    """Two daemons, the name of a socket that the first wants back, and a function that lets go of it."""
    a, b = daemons = cluster.start("a", "b", peer_timeout=60)
    link(daemons, opener(a), far := opener(b))
    with contextlib.ExitStack() as holding:
        (sock,) = holding.enter_context(borrowed(a))
        holding.enter_context(sending_a_page_that_does_not_come(sock))
        far.close()
        until(lambda: lent(a) == 0)
        yield a, b, descriptors("self")[sock.fileno()], holding.close


def test_the_daemon_goes_on_while_a_client_holds_a_socket_locked_and_closes_it_afterwards(held, opener):
    a, b, name, let_go = held
    ping_pong(opener(a), opener(b), 5)
    assert name in descriptors(a.pid).values()
    threads = psutil.Process(a.pid).num_threads()
    let_go()
    until(lambda: name not in descriptors(a.pid).values() and psutil.Process(a.pid).num_threads() < threads)


@pytest.mark.long
def test_a_restart_is_refused_while_a_client_holds_a_socket_locked(held):
    a, _, _, let_go = held
    with pytest.raises(
        FabricError, match=f"uid {os.getuid()} keeps the socket of a direct link from closing"
    ):
        request("restart", socket=a.socket, timeout=PATIENCE, force=True)
    let_go()
    assert request("restart", socket=a.socket, timeout=PATIENCE, force=True)["endpoints"] == 1
