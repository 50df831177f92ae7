"""An open port: its protection domain, its registrations and its asynchronous events."""

import asyncio
import contextlib
import mmap
import socket
from collections.abc import Callable
from ipaddress import IPv6Address
from typing import Any, Final

from fabric_core.config import RailConfig
from fabric_core.limits import KIB
from fabric_core.native.memory import Memory, borrow
from fabricd.rails.base import RailDown
from fabricd.rails.verbs import library, memlock, ports
from fabricd.rails.verbs.neighbours import Neighbours
from fabricd.rails.verbs.ports import HOP_LIMIT, MTUS, Address, Gid, Hop, Port, SourcePort, Survey

GRH_REQUIRED: Final = 1  # IBV_QPF_GRH_REQUIRED, in a port's flags
INLINE_SIZES: Final = (220, 96, 64, 0)  # no verb tells a device's limit, so these are tried in turn
MAX_READS: Final = 16
NO_ACCESS: Final = (
    "Install the card's provider (ibverbs-providers), and let the daemon use /dev/infiniband: "
    "load ib_uverbs, and give a container the device"
)


class Block:
    """Registered memory of the rail's own, which no peer can reach. Raises `RailDown`."""

    def __init__(self, device: "Device", size: int) -> None:
        with library.trying(f"register {size // KIB} KiB of buffers", memlock.advice()):
            self._pages = mmap.mmap(-1, size)
            self.memory: Memory = borrow(self._pages, True)
            self._region = device.register(self.memory.address(), size, device.verbs.IBV_ACCESS_LOCAL_WRITE)
        self._device = device
        self.key: int = self._region.lkey

    def close(self) -> None:
        self._device.destroy(self._region)
        self._pages.madvise(mmap.MADV_REMOVE)  # frees the pages now; the garbage collector unmaps them


class Device:
    """One port, opened for one rail. Raises `RailDown`. `close` runs the callbacks in `cleanup`."""

    def __init__(self, config: RailConfig, port: Port, changed: Callable[[], None]) -> None:
        self.verbs = verbs = library.load()
        self.failure = ""
        self._config = config
        self._changed = changed
        self._event_seen = False
        with contextlib.ExitStack() as cleanup, library.trying(f"open {port}", NO_ACCESS):
            self.context, events = library.with_event_fd(lambda: verbs.Context(name=port.device))
            cleanup.callback(self.destroy, self.context)
            self.limits = self.context.query_device()
            self.reads: int = min(self.limits.max_qp_rd_atom, self.limits.max_qp_init_rd_atom, MAX_READS)
            self.source = self._locate(port)
            self.domain = verbs.PD(self.context)
            self.neighbours = Neighbours(self.source)
            cleanup.callback(self.neighbours.close)
            loop = asyncio.get_running_loop()
            loop.add_reader(events, self._take_event)
            cleanup.callback(loop.remove_reader, events)
            self.cleanup = cleanup.pop_all()
        source = self.source
        self.address = Address(source.gid.value.packed, source.lid, source.mtu, source.pkey, self.reads)

    def close(self) -> None:
        self.cleanup.close()

    def destroy(self, thing: Any) -> None:
        # A device that has been unplugged refuses; the kernel has destroyed everything already.
        with contextlib.suppress(Exception):
            thing.close()

    def fail(self, reason: str) -> None:
        """Have the rail closed, and opened anew."""
        if not self.failure:
            self.failure = reason
            self._changed()

    def check(self) -> None:
        """Raises `RailDown` if the port no longer works as it did when it was opened."""
        if self._event_seen:
            self._event_seen = False
            port = self.source.port
            ours = [other for other in ports.list_ports() if other[:2] == port[:2]]
            if not ours:
                raise RailDown(f"{port} has gone")
            with library.trying(f"query {port}"):
                if self._locate(ports.candidates(self._config, ours)[0]) != self.source:
                    raise RailDown(f"the address, partition or MTU of {port} has changed")
        if self.failure:
            raise RailDown(self.failure)

    def register(self, address: int, length: int, access: int) -> Any:
        return self.verbs.MR(self.domain, length, access, address=address)

    def block(self, size: int) -> Block:
        """A block that lasts as long as the device is open."""
        block = Block(self, size)
        self.cleanup.callback(block.close)
        return block

    def queue_pair(
        self, kind: int, queue: Any, sends: int, receives: int = 0, shared: Any = None
    ) -> tuple[Any, int]:
        """Make a queue pair in RESET, and return it with its inline limit, which hns may have lowered."""
        verbs = self.verbs
        for inline in INLINE_SIZES:
            room = verbs.QPCap(sends, receives, 1, 1, inline)
            wishes = verbs.QPInitAttr(qp_type=kind, scq=queue, rcq=queue, srq=shared, cap=room, sq_sig_all=0)
            try:
                return verbs.QP(self.domain, wishes), min(inline, wishes.cap.max_inline_data)
            except verbs.PyverbsError:
                if not inline:
                    raise
        raise AssertionError

    def attributes(self) -> Any:
        """The attributes that every queue pair of this port has."""
        attributes = self.verbs.QPAttr()
        attributes.port_num = self.source.port.number
        attributes.pkey_index = self.source.pkey_index
        return attributes

    def vector(self, hop: Hop) -> Any:
        """The address vector for a handle or a connection."""
        verbs, source = self.verbs, self.source
        route = None
        if hop.gid:
            route = verbs.GlobalRoute(
                dgid=verbs.GID(IPv6Address(hop.gid).exploded),
                sgid_index=source.gid.table_index,
                hop_limit=HOP_LIMIT,
                traffic_class=source.traffic_class,
            )
        return verbs.AHAttr(
            dlid=hop.lid,
            sl=source.service_level,
            is_global=bool(hop.gid),
            port_num=source.port.number,
            gr=route,
        )

    def _locate(self, port: Port) -> SourcePort:
        facts = self.context.query_port(port.number)
        interfaces = dict(socket.if_nameindex())
        room = facts.gid_tbl_len * self.limits.phys_port_cnt  # the kernel refuses a query for none
        gids = [
            Gid(
                entry.gid_index,
                IPv6Address(self.context.query_gid(port.number, entry.gid_index).gid),
                int(entry.gid_type),
                interfaces.get(entry.ndev_ifindex, ""),
            )
            for entry in (self.context.query_gid_table(room) if room else ())
            if entry.port_num == port.number
        ]
        mtu = MTUS[int(facts.active_mtu) - 1]
        survey = Survey(facts.lid, mtu, bool(facts.flags & GRH_REQUIRED), gids, port.read_pkeys())
        return ports.settle(self._config, port, survey)

    def _take_event(self) -> None:
        verbs = self.verbs
        try:
            event = self.context.get_async_event()
            event.ack()  # first, because destroying the event's object would wait for the ack
            kind = event.event_type
        except Exception as error:
            self.fail(f"{self.source.port.device} has stopped answering: {library.explain(error)}")
            return
        if kind in (verbs.IBV_EVENT_DEVICE_FATAL, verbs.IBV_EVENT_CQ_ERR, verbs.IBV_EVENT_SRQ_ERR):
            self.fail(f"{self.source.port.device} reported a fatal error (event {int(kind)})")
        elif kind not in (verbs.IBV_EVENT_QP_LAST_WQE_REACHED, verbs.IBV_EVENT_COMM_EST):
            # pyverbs does not say which port an event is about, so check ours again.
            self._event_seen = True
            self._changed()
