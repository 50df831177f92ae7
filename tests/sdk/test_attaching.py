"""Finding the daemon and opening an endpoint, also when a stand-in for the daemon answers oddly."""

import contextlib
import ctypes
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from fabric_core.control import SYSTEM_SOCKET, Unpacker, pack, user_socket
from fabric_core.limits import MAX_CONTROL_REQUEST, RING_VERSION
from harness.daemons import PATIENCE, until
from harness.programs import Program
from nodefabric import DaemonUnavailable, sync
from nodefabric._daemon.control import request
from nodefabric._libnf.attaching import Connection, find_socket


@pytest.fixture
def server(folder):
    with socket.create_server(str(folder / "mock.sock"), family=socket.AF_UNIX, backlog=0) as server:
        server.settimeout(PATIENCE)
        yield server


def question_from(caller):
    unpacker = Unpacker(MAX_CONTROL_REQUEST)
    while (question := unpacker.next()) is None:
        unpacker.feed(caller.recv(1 << 16))
    return question


@pytest.mark.parametrize("direct", [False, True])
def test_the_socket_that_lends_links_comes_last_and_is_held_until_close(shared_nodes, server, direct):
    ours, lender = socket.socketpair()
    daemon = Connection(shared_nodes[0].socket, PATIENCE)
    with ours, contextlib.closing(daemon), ThreadPoolExecutor(1) as pool:
        opening = pool.submit(sync.open, socket=server.getsockname())
        with server.accept()[0] as caller:
            question = question_from(caller)
            assert question.pop("job").keys() == {"name", "size", "batch", "command"}
            assert question == {
                "op": "open",
                "name": None,
                "ring_version": RING_VERSION,
                "direct": True,
                "links": True,
            }
            welcome = daemon.ask(question | {"links": False}) | {"link_after": 7}
            fds = list(daemon.fds)
            if not direct:
                del welcome["direct_after"], fds[4]
            with lender:
                socket.send_fds(caller, [pack({"ok": welcome})], [*fds, lender.fileno()])
            with opening.result() as ep:
                ep.send(ep.address, b"hello")
                assert ep.recv().data == b"hello"
                assert ours.send(b"!") == 1
        with pytest.raises(BrokenPipeError):
            ours.send(b"!")


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (b"", "it has stopped"),
        (pack({"ok": {}})[:-1], "it has stopped"),
        (pack({"ok": {"node": 7}}), "makes no sense"),
        (b"\x01\0\0\0\xc1", "makes no sense"),
        (b"HTTP/1.1 400\r\n", "Message too long"),
    ],
)
def test_an_answer_that_is_no_welcome_is_an_unavailable_daemon(server, answer, cause):
    with ThreadPoolExecutor(1) as pool:
        opening = pool.submit(sync.open, socket=server.getsockname())
        with server.accept()[0] as caller:
            question_from(caller)
            caller.sendall(answer)
        with pytest.raises(DaemonUnavailable, match=cause):
            opening.result()


@contextlib.contextmanager
def signals(handler):
    before = signal.signal(signal.SIGALRM, handler)
    timer = signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, before)


def test_signals_do_not_put_off_a_time_out(server):
    for step in "is unavailable", "no daemon answers":  # the first call fills the backlog
        with signals(lambda *_: None), pytest.raises(DaemonUnavailable, match=f"{step}.*it does not answer"):
            request("status", socket=server.getsockname(), timeout=0.05)


def test_ctrl_c_interrupts_the_waits_for_an_answer_and_for_room_in_the_backlog(server):
    def interrupt(_, frame):
        if frame.f_code.co_name == "request" and armed and armed.pop():
            raise KeyboardInterrupt

    before = os.listdir("/proc/self/fd")
    for _ in range(2):
        armed = [True]
        with signals(interrupt), pytest.raises(KeyboardInterrupt):
            request("status", socket=server.getsockname(), timeout=None)
    assert len(os.listdir("/proc/self/fd")) <= len(before)


def test_the_users_own_daemon_is_found_while_it_runs_however_busy(folder, monkeypatch):
    monkeypatch.delenv("FABRIC_SOCKET", raising=False)
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(folder))
    own = user_socket(os.environ, os.geteuid())
    os.mkdir(os.path.dirname(own))
    with socket.create_server(own, family=socket.AF_UNIX, backlog=0):
        assert [find_socket() for _ in range(3)] == [own] * 3
    assert find_socket() == SYSTEM_SOCKET


@pytest.mark.parametrize("fork", ["fork", pytest.param("_Fork", marks=pytest.mark.slow)])
def test_a_child_that_c_code_forked_does_not_keep_a_killed_process_alive(shared_nodes, fork):
    """`_Fork` runs no handlers."""
    if not hasattr(ctypes.CDLL(None), fork):
        pytest.skip(f"this C library has no {fork}")
    a, _ = shared_nodes
    code = f"""
        import ctypes
        ep, libc = nodefabric.sync.open("forker"), ctypes.PyDLL(None)
        if not libc.{fork}():
            libc.getchar(), libc._exit(0)
        say("forked")
        hang()
    """
    with Program(a, code) as parent:
        assert parent.says() == "forked"
        parent.kill()
        until(lambda: not a.endpoint("forker"))
