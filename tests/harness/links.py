"""Gets a pair of endpoints its direct links, shows what those carry, and breaks them."""

import contextlib
import os
import signal
import socket
import struct
from pathlib import Path

from harness.daemons import PATIENCE, until
from harness.programs import Program

ROUNDS = 8
GO = 1 << 40
# A program's start: it answers every message until its `Partner` has seen the links in use.
ECHO = f"""
    ep = nodefabric.sync.open()
    say(ep.address)
    while (hello := ep.recv()).tag != {GO}:
        ep.send(hello.source, b"")
    peer = hello.source
    say("linked")
"""


def lent(daemon):
    return daemon.status()["direct"]["links"]


def sent_on_links(daemon):
    """Short messages, ever."""
    return daemon.status()["direct"]["link_messages"]


def repeat_until_linked(daemons, round_trip):
    """Until several in a row have gone by direct links, both ways. Nothing else may be using any."""

    def all_were_direct():
        before = [sent_on_links(daemon) for daemon in daemons]
        for _ in range(ROUNDS):
            round_trip()
        return [sent_on_links(daemon) - ROUNDS for daemon in daemons] == before

    until(all_were_direct)


def ping_pong(one, other, count=1):
    for _ in range(count):
        one.send(other.address, b"", GO)
        other.recv(one.address, GO, timeout=PATIENCE)
        other.send(one.address, b"", GO)
        one.recv(other.address, GO, timeout=PATIENCE)


def link(daemons, one, other):
    repeat_until_linked(daemons, lambda: ping_pong(one, other))


def advance_on_links(stream, daemon, links):
    """Until `daemon`, the stream's source, has so many links, and they carry its messages."""

    def carried():
        before = sent_on_links(daemon)
        stream.advance(20)
        return lent(daemon) == links and sent_on_links(daemon) > before

    until(carried)


class Partner(Program):
    """A program that runs `code` once it has direct links to the endpoint `ep`, which it knows as `peer`."""

    def __init__(self, daemon, code, ep, home, prefix=()):
        super().__init__(daemon, ECHO + code, prefix)
        self._ep, self._daemons = ep, (daemon, home)

    def __enter__(self):
        with contextlib.ExitStack() as undo:
            undo.push(self)
            self.address = self.says()
            self.link()
            self._ep.send(self.address, b"", GO)
            assert self.says() == "linked"
            undo.pop_all()
        return self

    def link(self):
        """It must be echoing."""
        repeat_until_linked(self._daemons, self.round_trip)

    def round_trip(self):
        self._ep.send(self.address, b"")
        self._ep.recv(self.address, timeout=PATIENCE)


@contextlib.contextmanager
def stopped(*processes):
    try:
        for process in processes:
            os.kill(process.pid, signal.SIGSTOP)
            until(lambda process=process: is_stopped(process))
        yield
    finally:
        for process in processes:
            os.kill(process.pid, signal.SIGCONT)


def is_stopped(process):
    return ") T " in Path(f"/proc/{process.pid}/stat").read_text()


def descriptors(pid):
    """What each of a process's descriptors is, by its number."""
    found = {}
    for entry in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            found[int(entry.name)] = os.readlink(entry)
    return found


@contextlib.contextmanager
def borrowed(daemon):
    """Duplicates of the sockets that a daemon has lent to this process."""
    theirs, found = set(descriptors(daemon.pid).values()), []
    with contextlib.ExitStack() as stack:
        for fd, name in descriptors("self").items():
            if name.startswith("socket:") and name in theirs:
                with contextlib.suppress(OSError):  # it has been taken back meanwhile
                    sock = stack.enter_context(socket.socket(fileno=os.dup(fd)))
                    found += [sock] * (sock.family != socket.AF_UNIX)
        yield found


def bytes_received(daemon):
    """By the kernel's count, on the links that this process has from a daemon now."""
    with borrowed(daemon) as sockets:
        infos = [sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136) for sock in sockets]
    return sum(struct.unpack_from("=Q", info, 128)[0] for info in infos)


def sever(daemon):
    """End the connections that a daemon has lent to this process, wherever they are in their streams."""
    with borrowed(daemon) as sockets:
        for sock in sockets:
            with contextlib.suppress(OSError):  # the end of one ends the others
                sock.shutdown(socket.SHUT_RDWR)
        return len(sockets)


def drop_connection(rail, daemon, *names):
    """Silently drop the direct link that this process has on a rail, and nothing else there."""
    with borrowed(daemon) as sockets:
        (sock,) = [sock for sock in sockets if sock.getsockname()[0] == rail.addresses[daemon.name]]
        ports = f"{{ {sock.getsockname()[1]}, {sock.getpeername()[1]} }}"
    rail.filter(f"tcp sport {ports} tcp dport {ports} drop", *names)
