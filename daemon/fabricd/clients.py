"""Opens endpoints for callers, gives them shared memory within each user's limits, and closes them."""

from __future__ import annotations

import contextlib
import fcntl
import logging
import mmap
import os
import secrets
import socket
from collections.abc import Iterator
from functools import partial
from typing import Final

import msgspec

from fabric_core.addresses import check_name
from fabric_core.config import Config
from fabric_core.control import Body
from fabric_core.limits import MAX_ENDPOINTS, MAX_ENDPOINTS_PER_USER, MAX_MESSAGE, MAX_REGIONS, RING_VERSION
from fabric_core.native.memory import Memory, borrow
from fabric_core.node.bounce_buffers import least_charge
from fabric_core.node.mailbox import Mailbox
from fabric_core.node.node import Node
from fabric_core.node.states import OPEN
from fabric_core.release import VERSION
from fabric_core.ring.layout import LOG_SLOT, LOGS_REGION, POOL_REGION, POOL_SIZE
from fabricd.accounting import Ledger, Membership
from fabricd.errors import Refusal, die
from fabricd.lingering import without_lingering
from fabricd.pump import Pump
from fabricd.quota import DescriptorQuota
from fabricd.rings import ClientRings
from fabricd.sandbox import REFUSED, remedy
from fabricd.server import Caller

log = logging.getLogger(__name__)

# With these, a client cannot shrink the memory under the daemon and so kill it with SIGBUS.
SEALS: Final = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL
# A client asks for a direct ring or link after this many sends to one endpoint, weighted by size.
DIRECT_AFTER: Final = 16
DOORBELLS: Final = 3
REGION_FDS: Final = 2  # `mmap` keeps a copy of the descriptor


def shared_memory(name: str, size: int) -> int:
    fd = os.memfd_create(name, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    try:
        os.ftruncate(fd, size)
        fcntl.fcntl(fd, fcntl.F_ADD_SEALS, SEALS)
    except OSError:
        os.close(fd)
        raise
    return fd


def map_shared(fd: int) -> Memory:
    return borrow(mmap.mmap(fd, 0), True)


@contextlib.contextmanager
def _resources() -> Iterator[contextlib.ExitStack]:
    """Yield a stack of undo actions, which run unless they are popped. `OSError` becomes `Refusal`."""
    try:
        with contextlib.ExitStack() as undo:
            yield undo
    except OSError as error:
        cause = f"{error.strerror}. {remedy(error)}"
        if error.errno in REFUSED:
            raise Refusal(f"the daemon cannot make shared memory or a doorbell: {cause}") from None
        raise Refusal(f"the daemon is out of resources: {cause}", "LimitExceeded") from None


class Client:
    """One open endpoint's descriptors."""

    def __init__(
        self,
        clients: Clients,
        caller: Caller,
        mailbox: Mailbox,
        doorbells: tuple[int, int, int],
        lender: socket.socket | None,
    ) -> None:
        self.caller = caller
        self.mailbox = mailbox
        self.doorbells = doorbells
        self.lender = lender  # the socket that passes it direct links; None if it may have none
        self.memfds: dict[int, int] = {}  # by region (0 is the arena); kept for a restarted daemon to map
        self._held = clients.descriptors.held
        self._held[caller.uid] += DOORBELLS + (lender is not None)
        self.rings = ClientRings(clients.pump, clients.node, mailbox, doorbells, partial(clients.evict, self))
        caller.on_hangup = partial(
            clients.detach, self, "its process ended, or left without closing it", True
        )

    def keep(self, number: int, memfd: int) -> None:
        self.memfds[number] = memfd
        self._held[self.caller.uid] += REGION_FDS

    def close_freed(self) -> None:
        self.close_regions(
            self.memfds.keys() - self.mailbox.arena.regions.keys() - {0, POOL_REGION, LOGS_REGION}
        )

    def close(self) -> None:
        self.rings.close()
        self.close_regions(set(self.memfds))
        self._held[self.caller.uid] -= DOORBELLS + (self.lender is not None)
        if self.lender is not None:
            self.lender.close()
        with without_lingering():
            for fd in self.doorbells:
                os.close(fd)

    def close_regions(self, numbers: set[int]) -> None:
        self._held[self.caller.uid] -= REGION_FDS * len(numbers)
        for number in numbers:
            os.close(self.memfds.pop(number))


class Clients:
    def __init__(
        self, config: Config, node: Node, pump: Pump, descriptors: DescriptorQuota, ledger: Ledger
    ) -> None:
        self.config = config
        self.node = node
        self.pump = pump
        self.descriptors = descriptors
        self.ledger = ledger
        self.by_caller: dict[Caller, Client] = {}
        self.by_life: dict[int, Client] = {}
        self.evictions = 0

    async def open(self, caller: Caller, request: Body) -> None:
        if request["ring_version"] != RING_VERSION:
            raise Refusal(
                f"the SDK's shared-memory format is {request['ring_version']!r:.20} and the daemon's is "
                f"{RING_VERSION}. Install the same release of nodefabric for both",
                "DaemonUnavailable",
            )
        if "direct" not in request:
            raise Refusal(
                f"this program's nodefabric is from before direct rings, and the daemon's is {VERSION}, "
                "which no longer serves it. Install the same release of nodefabric for both",
                "DaemonUnavailable",
            )
        if caller.on_hangup is not None:
            raise Refusal("this connection has opened an endpoint already")
        name = request["name"]
        name = (
            f"pid{caller.pid}-{secrets.token_hex(6)}" if name is None else check_name(name, "endpoint name")
        )
        membership = msgspec.convert(request.get("job", {}), Membership)
        self._free_name(caller.uid, name)
        self._check_count(caller.uid)
        self._check_memory(caller.uid, least_charge(self.config.arena_size))
        self.descriptors.check(caller.uid, DOORBELLS + 1 + 2 * REGION_FDS)
        with _resources() as undo:
            memfd = shared_memory("nodefabric-arena", self.config.arena_size)
            undo.callback(os.close, memfd)
            doorbell = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
            undo.callback(os.close, doorbell)
            ends = socket.socketpair(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
            own, thread = map(undo.enter_context, ends)
            arena = map_shared(memfd)
            pool = self._pool(caller.uid, undo) if request["direct"] and self.config.direct_rings else None
            lends = request.get("links") and self.config.direct_links and caller.could_dial()
            lending = socket.socketpair(type=socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK) if lends else None
            undo.pop_all()
        doorbells = (own.detach(), doorbell, thread.detach())
        mailbox = self.node.open(caller.uid, caller.pid, name, arena)
        memfds, fds = {0: memfd}, [memfd, *doorbells]
        if pool is not None:
            self.node.join_pool(mailbox, pool[1])
            memfds[POOL_REGION] = pool[0]
            fds.append(pool[0])
        self.ledger.enter(mailbox, membership)
        self.attach(caller, mailbox, doorbells, memfds, lending[0] if lending else None)
        welcome = {"node": self.node.name, "name": name, "eager_limit": self.config.eager_limit}
        welcome |= {"spin_us": self.config.spin_us} | ({"direct_after": DIRECT_AFTER} if pool else {})
        if lending is None:
            caller.tell({"ok": welcome}, fds)
            return
        lending[0].shutdown(socket.SHUT_RD)
        with lending[1] as theirs:
            caller.tell({"ok": welcome | {"link_after": DIRECT_AFTER}}, [*fds, theirs.fileno()])

    def logs(self, client: Client) -> Memory:
        """The memory for a client's logs, which is made anew if no pair has a log. Raises `Refusal`."""
        logs = self.node.links.borrowers[client.mailbox.life].logs
        if logs is not None:
            return logs
        client.close_regions(client.memfds.keys() & {LOGS_REGION})  # its size may be outdated
        with _resources():
            size = self.config.direct_links * LOG_SLOT
            client.keep(LOGS_REGION, shared_memory("nodefabric-logs", size))
            return map_shared(client.memfds[LOGS_REGION])

    def _pool(self, uid: int, undo: contextlib.ExitStack) -> tuple[int, Memory]:
        """Return a new descriptor of the user's pool of direct rings, and its memory.

        Each member has its own descriptor, so the pool is freed when the last member leaves.
        """
        pool = self.node.direct.pools.get(uid)
        if pool is None:
            fd = shared_memory("nodefabric-pool", POOL_SIZE)
        else:
            fd = os.dup(
                next(c.memfds[POOL_REGION] for c in self.by_caller.values() if c.mailbox.life in pool.members)
            )
        undo.callback(os.close, fd)
        return fd, map_shared(fd) if pool is None else pool.memory

    def attach(
        self,
        caller: Caller,
        mailbox: Mailbox,
        doorbells: tuple[int, int, int],
        memfds: dict[int, int],
        lender: socket.socket | None,
    ) -> None:
        client = Client(self, caller, mailbox, doorbells, lender)
        self.by_caller[caller] = self.by_life[mailbox.life] = client
        self.ledger.watch(mailbox)
        for number, memfd in memfds.items():
            client.keep(number, memfd)

    def _free_name(self, uid: int, name: str) -> None:
        """Detach the name's holder if it has died unnoticed. Raises `Refusal` if it is alive."""
        holder = self.node.holder(uid, name)
        if holder is None:
            return
        caller = self.by_life[holder.life].caller
        if not caller.has_hung_up():
            raise Refusal(f'the endpoint "{name}" is already open, in process {holder.pid}', "NameInUse")
        if caller.on_hangup is not None:
            caller.on_hangup()

    def _check_count(self, uid: int) -> None:
        if len(self.by_caller) >= MAX_ENDPOINTS:
            raise Refusal(f"this node has its limit of {MAX_ENDPOINTS} endpoints open", "LimitExceeded")
        if sum(caller.uid == uid for caller in self.by_caller) >= MAX_ENDPOINTS_PER_USER:
            raise Refusal(
                f"this user has the limit of {MAX_ENDPOINTS_PER_USER} endpoints open", "LimitExceeded"
            )

    def _check_memory(self, uid: int, more: int) -> None:
        used, limit = self.node.footprints().get(uid, 0), self.node.settings.memory_per_user
        if used + more > limit:
            raise Refusal(
                f"this user holds {used} bytes in endpoints, alloc() memory and unreceived messages, and "
                f"{more} more would pass the daemon's memory_per_user of {limit}",
                "LimitExceeded",
            )

    async def region(self, caller: Caller, request: Body) -> None:
        client = self.by_caller.get(caller)
        size = request["size"]
        if client is None or type(size) is not int or not 0 < size <= MAX_MESSAGE:
            raise Refusal(f"a region needs an open endpoint, and from 1 to {MAX_MESSAGE} bytes")
        regions = client.mailbox.arena.regions
        if len(regions) >= MAX_REGIONS:
            raise Refusal(
                f"the endpoint's alloc() memory has its limit of {MAX_REGIONS} regions", "LimitExceeded"
            )
        self._check_memory(caller.uid, size)
        client.close_freed()
        self.descriptors.check(caller.uid, REGION_FDS)
        number = next(number for number in range(1, MAX_REGIONS + 1) if number not in regions)
        with _resources() as undo:
            fd = shared_memory("nodefabric-alloc", size)
            undo.callback(os.close, fd)
            client.mailbox.arena.add_region(number, map_shared(fd))
            undo.pop_all()
        client.keep(number, fd)
        caller.tell({"ok": {"number": number}}, [fd])

    def close_freed(self) -> None:
        for client in self.by_caller.values():
            client.close_freed()

    def evict(self, client: Client, reason: str) -> None:
        self.evictions += 1
        if self.evictions <= 10 or self.evictions.bit_count() == 1:
            log.warning(
                'closed the endpoint "%s" of process %d: %s', client.mailbox.name, client.caller.pid, reason
            )
        client.caller.tell({"fatal": reason})
        client.caller.hang_up()
        self.detach(client, reason, False)

    def detach(self, client: Client, reason: str, sound: bool) -> None:
        if self.by_caller.pop(client.caller, None) is None:
            return
        del self.by_life[client.mailbox.life]
        self.ledger.leave(client.mailbox)
        try:
            self.node.close(client.mailbox, reason, sound)
        except Exception as error:
            die(error)
        client.close()

    def collect_receipts(self) -> None:
        """Bring the counts of unreceived messages up to date. Clients signal no doorbell for receipts."""
        for client in list(self.by_caller.values()):
            client.rings.audit()

    def report(self, viewer: Caller) -> list[Body]:
        """The endpoints that `viewer` may see."""
        self.collect_receipts()
        return [
            {
                "name": mailbox.name,
                "pid": mailbox.pid,
                "uid": mailbox.uid,
                "posted": mailbox.posted(),
                "unexpected": self.node.unexpected(mailbox),
                "linked_to": self.node.links.linked_to(mailbox),
            }
            for caller, client in self.by_caller.items()
            if (mailbox := client.mailbox).state is OPEN and viewer.uid in (0, caller.uid)
        ]
