"""Asks the kernel about interfaces, addresses and routes.

It uses rtnetlink because /sys may show another network namespace, and cannot look up a route.
"""

import errno
import functools
import ipaddress
import os
import socket
import struct
from typing import Final, NamedTuple

MESSAGE: Final = struct.Struct("=IHHII")  # nlmsghdr
ATTRIBUTE: Final = struct.Struct("=HH")
LINK: Final = struct.Struct("=BxHiII")  # ifinfomsg
ADDRESS: Final = struct.Struct("=BBBBI")  # ifaddrmsg
ROUTE: Final = struct.Struct("=8BI")  # rtmsg
NEIGHBOUR: Final = struct.Struct("=B3xi4x")  # ndmsg
INDEX: Final = struct.Struct("=i")

SOL_NETLINK, NETLINK_NO_ENOBUFS = 270, 5
NLMSG_ERROR, NLMSG_DONE, RTM_GETLINK, RTM_GETADDR, RTM_NEWROUTE, RTM_GETROUTE = 2, 3, 18, 22, 24, 26
NLM_F_REQUEST, NLM_F_DUMP_INTR, NLM_F_DUMP = 0x1, 0x10, 0x300
IFLA_IFNAME, IFLA_MTU, IFLA_MASTER, IFLA_LINKINFO, IFLA_LINK_NETNSID, IFLA_INFO_KIND = 3, 4, 10, 18, 37, 1
IFF_UP, IFF_LOOPBACK, IFF_RUNNING = 0x1, 0x8, 0x40
IFA_ADDRESS, IFA_LOCAL = 1, 2
IFA_F_TEMPORARY, IFA_F_DEPRECATED, IFA_F_TENTATIVE = 0x1, 0x20, 0x40
RTA_DST, RTA_SRC, RTA_OIF, RTM_F_FIB_MATCH, RTN_UNICAST = 1, 2, 4, 0x2000, 1
RTM_GETNEIGH, NDA_DST, NDA_LLADDR = 30, 1, 2
# RTMGRP_LINK, and the groups for addresses, routes and rules.
GROUPS: Final = 0x1 | 0x10 | 0x100 | 0x40 | 0x400 | 0x80 | 0x40000
REFUSED: Final = (errno.EPERM, errno.EACCES, errno.EAFNOSUPPORT, errno.EPROTONOSUPPORT)  # by a sandbox

Ip = ipaddress.IPv4Interface | ipaddress.IPv6Interface


class Interface(NamedTuple):
    name: str
    kind: str  # of a virtual interface, as `ip link add` names it; or "loopback"
    mtu: int
    up: bool
    running: bool
    master: int  # the bridge or bond that it is a port of
    crosses: bool  # it leads to another namespace


class Address(NamedTuple):
    interface: int
    ip: Ip
    passing: bool  # temporary or deprecated, and so about to go


class Route(NamedTuple):
    interface: int  # 0 if it has several next hops
    prefix: int
    local: bool


@functools.cache
def _socket() -> socket.socket:
    """The socket for queries. It stays open, so that a daemon that is out of descriptors can still ask."""
    return socket.socket(socket.AF_NETLINK, socket.SOCK_RAW)


def _ask(kind: int, flags: int, body: bytes) -> list[bytes]:
    _socket().send(MESSAGE.pack(MESSAGE.size + len(body), kind, NLM_F_REQUEST | flags, 0, 0) + body)
    answers: list[bytes] = []
    torn = 0
    while True:
        data, at = _socket().recv(1 << 16), 0
        while at < len(data):
            length, reply, its_flags, _, _ = MESSAGE.unpack_from(data, at)
            torn |= its_flags & NLM_F_DUMP_INTR
            if reply == NLMSG_ERROR:
                code = -INDEX.unpack_from(data, at + MESSAGE.size)[0]
                raise OSError(code, os.strerror(code))
            if reply == NLMSG_DONE:
                return _ask(kind, flags, body) if torn else answers
            answers.append(data[at + MESSAGE.size : at + length])
            at += length + 3 & -4
        if not flags:
            return answers


def _attributes(data: bytes, at: int = 0) -> dict[int, bytes]:
    found = {}
    while at < len(data):
        length, kind = ATTRIBUTE.unpack_from(data, at)
        found[kind & 0x3FFF] = data[at + ATTRIBUTE.size : at + length]
        at += length + 3 & -4
    return found


def _pack(fields: dict[int, bytes]) -> bytes:
    return b"".join(ATTRIBUTE.pack(ATTRIBUTE.size + len(data), kind) + data for kind, data in fields.items())


def _number(data: bytes | None) -> int:
    return int(INDEX.unpack(data)[0]) if data else 0


def _text(data: bytes) -> str:
    return os.fsdecode(data.rstrip(b"\0"))


def interfaces() -> dict[int, Interface]:
    """Every interface, by index. Raises `OSError`."""
    found = {}
    for answer in _ask(RTM_GETLINK, NLM_F_DUMP, bytes(LINK.size)):
        _, _, index, flags, _ = LINK.unpack_from(answer)
        fields = _attributes(answer, LINK.size)
        kind = _text(_attributes(fields.get(IFLA_LINKINFO, b"")).get(IFLA_INFO_KIND, b""))
        found[index] = Interface(
            _text(fields[IFLA_IFNAME]),
            "loopback" if flags & IFF_LOOPBACK else kind,
            _number(fields.get(IFLA_MTU)),
            bool(flags & IFF_UP),
            bool(flags & IFF_RUNNING),
            _number(fields.get(IFLA_MASTER)),
            IFLA_LINK_NETNSID in fields,
        )
    return found


def addresses() -> list[Address]:
    """The addresses that a socket can bind without naming an interface. Raises `OSError`."""
    found = []
    for answer in _ask(RTM_GETADDR, NLM_F_DUMP, bytes(ADDRESS.size)):
        family, prefix, flags, _, index = ADDRESS.unpack_from(answer)
        if family not in (socket.AF_INET, socket.AF_INET6) or flags & IFA_F_TENTATIVE:
            continue
        fields, six = _attributes(answer, ADDRESS.size), family == socket.AF_INET6
        ip = ipaddress.ip_interface((fields.get(IFA_LOCAL) or fields[IFA_ADDRESS], prefix))
        if not (six and ip.is_link_local):
            found.append(Address(index, ip, six and bool(flags & (IFA_F_TEMPORARY | IFA_F_DEPRECATED))))
    return found


def route(target: str, source: str = "", interface: int = 0) -> Route | None:
    """The entry that a packet would take, as `ip route get fibmatch` finds it. Nothing is sent."""
    family, bits = (socket.AF_INET6, 128) if ":" in target else (socket.AF_INET, 32)
    try:
        fields = {RTA_DST: socket.inet_pton(family, target), RTA_OIF: INDEX.pack(interface)}
        if source:
            fields[RTA_SRC] = socket.inet_pton(family, source)
        body = ROUTE.pack(family, bits, bits if source else 0, 0, 0, 0, 0, 0, RTM_F_FIB_MATCH)
        (answer,) = _ask(RTM_GETROUTE, 0, body + _pack(fields))
    except OSError:
        return None
    _, prefix, _, _, _, _, _, kind, _ = ROUTE.unpack_from(answer)
    return Route(_number(_attributes(answer, ROUTE.size).get(RTA_OIF)), prefix, kind != RTN_UNICAST)


def neighbour(address: str, interface: int) -> bytes:
    """The hardware address that ARP has found, if any."""
    try:
        body = NEIGHBOUR.pack(socket.AF_INET, interface) + _pack({NDA_DST: socket.inet_aton(address)})
        (answer,) = _ask(RTM_GETNEIGH, 0, body)
    except OSError:
        return b""
    return _attributes(answer, NEIGHBOUR.size).get(NDA_LLADDR, b"")


def watch() -> socket.socket | None:
    """A socket that is readable when interfaces, addresses or routes change. None if a sandbox forbids it."""
    try:
        sock = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK)
        # libuv stops watching a socket that reports an error, and a full queue already says that something
        # changed.
        sock.setsockopt(SOL_NETLINK, NETLINK_NO_ENOBUFS, 1)
        sock.bind((0, GROUPS))
    except OSError as error:
        if error.errno in REFUSED:
            return None
        raise
    return sock


def concerns_only_routes(watcher: socket.socket) -> bool:
    """Read one announcement from `watch`'s socket, and return whether it is about a route or a rule."""
    try:
        return bool(MESSAGE.unpack(watcher.recv(MESSAGE.size))[1] >= RTM_NEWROUTE)
    except BlockingIOError:
        return False
