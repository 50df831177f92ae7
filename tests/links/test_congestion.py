"""Links within a cluster do without BBR. Other links, and other systems, keep their congestion control."""

import socket

import pytest

from fabricd.rails import tcp_congestion
from harness.links import borrowed


def algorithm(sock):
    return sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16).rstrip(b"\0").decode()


@pytest.fixture
def default():
    with socket.socket() as sock:
        return algorithm(sock)


@pytest.mark.slow
def test_both_ends_of_a_direct_link_do_without_bbr(nodes, pair, default):
    for daemon in nodes:
        with borrowed(daemon) as sockets:
            assert set(map(algorithm, sockets)) == {"reno" if default.startswith("bbr") else default}


def test_a_long_path_gets_the_systems_choice_back(monkeypatch, default):
    if not default.startswith("bbr"):
        pytest.skip("it needs BBR as the system's congestion control")
    monkeypatch.setattr(tcp_congestion, "LONG_PATH", 0)
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.socket() as sock:
        tcp_congestion.start_unpaced(sock)
        sock.connect(listener.getsockname())
        tcp_congestion.restore_on_a_long_path(sock)
        assert algorithm(sock) == default
