"""A model of an RDMA card, behind the part of pyverbs that the daemon uses, for daemons outside the guest.

It has the quirks of real cards that Soft-RoCE lacks, and refuses what the verbs forbid. Its packets go
through Unix sockets in one folder. As in a pyverbs built by Cython 3.1, constants are only in their enums.
"""

import collections
import contextlib
import ctypes
import enum
import errno
import importlib.machinery
import itertools
import json
import os
import pickle
import queue
import socket
import sys
import threading
from pathlib import Path
from types import ModuleType, SimpleNamespace

TRAITS = {
    "state": "4: ACTIVE",
    "link_layer": "InfiniBand",
    "gids": ["fe80::1"],
    "shares_receives": True,
    "inline": 512,  # the most that it grants, with no error if more is asked
    "import_error": "",
}
ENUMS = {
    "ibv_access_flags": {"IBV_ACCESS_LOCAL_WRITE": 1, "IBV_ACCESS_REMOTE_READ": 4},
    "ibv_qp_type": {"IBV_QPT_RC": 2, "IBV_QPT_UD": 4},
    "ibv_qp_state": {"IBV_QPS_ERR": 6},
    "ibv_qp_attr_mask": {"IBV_QP_STATE": 1},
    "ibv_wr_opcode": {"IBV_WR_SEND": 2, "IBV_WR_RDMA_READ": 4},
    "ibv_send_flags": {"IBV_SEND_SIGNALED": 2, "IBV_SEND_INLINE": 8},
    "ibv_wc_flags": {"IBV_WC_GRH": 1},
    "ibv_event_type": {
        "IBV_EVENT_CQ_ERR": 0,
        "IBV_EVENT_COMM_EST": 4,
        "IBV_EVENT_DEVICE_FATAL": 8,
        "IBV_EVENT_PORT_ERR": 10,
        "IBV_EVENT_SRQ_ERR": 14,
        "IBV_EVENT_QP_LAST_WQE_REACHED": 16,
    },
}
K = SimpleNamespace(**{name: value for members in ENUMS.values() for name, value in members.items()})
FLUSHED, NO_ACCESS = 5, 10
PACKET = 64 << 10


class Card:
    """The test's side: one node's card, with one port."""

    def __init__(self, folder, lid, **traits):
        self.folder = folder / f"card{lid}"
        self._port = self.folder / "sysfs/model0/ports/1"
        (self._port / "pkeys").mkdir(parents=True)
        (self._port / "pkeys/0").write_text("0xffff\n")
        (self._port.parents[1] / "node_type").write_text("1: CA\n")
        self._traits = TRAITS | {"lid": lid}
        self.change(**traits)
        (self.folder / "sitecustomize.py").write_text(
            f"import {__name__} as model; model.install({str(self.folder)!r})"
        )
        self.prefix = "env", f"PYTHONPATH={self.folder}:{Path(__file__).parents[1]}"

    def change(self, **traits):
        self._traits |= traits
        self._write(self.folder / "traits", json.dumps(self._traits))
        for name in ("state", "link_layer"):
            self._write(self._port / name, self._traits[name])

    def fail(self, verb, number=None):
        """Have a verb fail with an errno, or else in a way that pyverbs does not document."""
        self._write(self.folder / f"fail-{verb}", json.dumps(number))

    def mend(self, verb):
        (self.folder / f"fail-{verb}").unlink()

    def report(self, event):
        for path in self.folder.glob("context*"):
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as out, contextlib.suppress(OSError):
                out.sendto(pickle.dumps((0, getattr(K, event))), str(path))

    def _write(self, path, text):
        (draft := self.folder / "draft").write_text(text)
        draft.rename(path)


# The daemon's side.

home = Path()
event_fds = set()
lock = threading.RLock()
numbers = itertools.count(2)


def install(folder):
    global home
    home = Path(folder)
    sys.meta_path.insert(0, Importer())
    from fabricd.rails.verbs import library, ports

    ports.SYSFS = home / "sysfs"
    library._event_fds = event_fds.copy


def trait(name):
    return json.loads((home / "traits").read_text())[name]


class Importer:
    def find_spec(self, name, *_):
        if name.partition(".")[0] == "pyverbs":
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return ModuleType(spec.name)

    def exec_module(self, module):
        if error := trait("import_error"):
            exec(error)
        if module.__name__.endswith("enums"):
            vars(module).update({name: enum.IntFlag(name, members) for name, members in ENUMS.items()})
        else:
            vars(module).update(EXPORTS)


class PyverbsError(Exception):
    def __init__(self, verb, number=errno.EINVAL):
        super().__init__(f"Failed to {verb}. Errno: {number}, {os.strerror(number)}")
        self.error_code = number


def attempt(verb, allowed=True):
    with contextlib.suppress(FileNotFoundError):
        number = json.loads((home / f"fail-{verb}").read_text())
        raise PyverbsError(verb, number) if number else AttributeError(f"a fault in {verb}")
    if not allowed:
        raise PyverbsError(verb)


def record(*fields, **defaults):
    """A class with those positional fields, which takes any keyword."""

    def __init__(self, *values, **keywords):
        vars(self).update(defaults | dict(zip(fields, values, strict=False)) | keywords)

    return type("Record", (), {"__init__": __init__, "close": lambda self: None})


class SendWR(record()):
    def set_wr_ud(self, handle, number, qkey):
        self.target = handle.attr.dlid, number

    def set_wr_rdma(self, key, address):
        self.remote = key, address


def chain(request):
    while request is not None:
        yield request
        request = request.next_wr


class Events:
    def __init__(self, context=None):
        self.fd = os.eventfd(0, os.EFD_SEMAPHORE)  # never closed, so that no number comes twice
        event_fds.add(self.fd)

    def get_cq_event(self, queue):
        attempt("get_cq_event")
        os.eventfd_read(self.fd)


class Context:
    """Its two threads are the NIC."""

    def __init__(self, name):
        attempt("open")
        self.lid, self.events, self.happened = trait("lid"), Events(), collections.deque()
        self.regions, self.pairs, self.outgoing = {}, {}, queue.SimpleQueue()
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.socket.bind(str(home / f"context{next(numbers)}"))
        for job in (self._transmit, self._receive):
            threading.Thread(target=job, daemon=True).start()

    def query_device(self):
        return SimpleNamespace(max_qp_rd_atom=16, max_qp_init_rd_atom=16, max_cqe=1 << 20, phys_port_cnt=1)

    def query_port(self, number):
        attempt("query_port")
        return SimpleNamespace(lid=self.lid, active_mtu=5, flags=0, gid_tbl_len=len(trait("gids")))

    def query_gid_table(self, most):
        attempt("query_gid_table", most > 0)
        entries = range(len(trait("gids")))
        return [SimpleNamespace(gid_index=index, gid_type=2, port_num=1, ndev_ifindex=0) for index in entries]

    def query_gid(self, port, index):
        return SimpleNamespace(gid=trait("gids")[index])

    def get_async_event(self):
        os.eventfd_read(self.events.fd)
        return SimpleNamespace(event_type=self.happened.popleft(), ack=lambda: None)

    def close(self):
        with lock:
            self.pairs.clear()
        attempt("close")

    def allows(self, key, address, length, access=0):
        region = self.regions.get(key)
        inside = region and region.address <= address <= region.address + region.length - length
        return inside and region.access & access == access

    def _transmit(self):
        while True:
            (lid, number), *packet = self.outgoing.get()
            with contextlib.suppress(OSError):
                self.socket.sendto(pickle.dumps((number, packet)), f"{home.parent}/card{lid}/pair{number}")

    def _receive(self):
        while True:
            number, packet = pickle.loads(self.socket.recv(2 * PACKET))
            with lock:
                if not number:
                    self.happened.append(packet)
                    os.eventfd_write(self.events.fd, 1)
                elif number in self.pairs and self.pairs[number].state == "RTS":
                    getattr(self.pairs[number], f"on_{packet[0]}")(*packet[1:])


class MR:
    def __init__(self, domain, length, access, address):
        attempt("reg_mr")
        self.regions, self.length, self.access, self.address = domain.context.regions, length, access, address
        self.lkey = self.rkey = next(numbers)
        self.regions[self.lkey] = self

    def close(self):
        with lock:
            del self.regions[self.lkey]


class CQ:
    def __init__(self, context, size, _, channel):
        attempt("create_cq")
        self.size, self.channel, self.armed, self.entries = size, channel, False, collections.deque()

    def add(self, pair, ticket, status=0, **more):
        assert len(self.entries) < self.size, "the completion queue has overrun"
        self.entries.append(
            SimpleNamespace(qp_num=pair.qp_num, wr_id=ticket, status=status, wc_flags=0, **more)
        )
        if self.armed:
            self.armed = False
            os.eventfd_write(self.channel.fd, 1)

    def poll(self, most):
        attempt("poll_cq")
        batch = [self.entries.popleft() for _ in range(min(most, len(self.entries)))]
        return len(batch), batch

    def req_notify(self):
        attempt("req_notify_cq")
        self.armed = True

    def ack_events(self, count):
        pass


class ReceiveQueue:
    def __init__(self, depth):
        self.depth, self.buffers, self.pairs = depth, collections.deque(), []

    def post_recv(self, first):
        requests = list(chain(first))
        with lock:
            attempt("post_recv", len(self.buffers) + len(requests) <= self.depth)
            self.buffers += requests
            for pair in self.pairs:
                pair.deliver()

    def close(self):
        pass


def SRQ(domain, wishes):
    if not trait("shares_receives"):
        raise PyverbsError("create_srq", errno.EOPNOTSUPP)
    return ReceiveQueue(wishes.attr.max_wr)


class QP:
    def __init__(self, domain, wishes):
        attempt("create_qp")
        wishes.cap.max_inline_data = min(wishes.cap.max_inline_data, trait("inline"))
        self.context, self.wishes, self.queue, self.qp_num = domain.context, wishes, wishes.scq, next(numbers)
        self.state, self.reliable = "RESET", wishes.qp_type == K.IBV_QPT_RC
        self.receives = wishes.srq or ReceiveQueue(wishes.cap.max_recv_wr)
        self.receives.pairs.append(self)
        self.arrived, self.unfinished = collections.deque(), collections.deque()
        self.context.pairs[self.qp_num] = self
        (home / f"pair{self.qp_num}").symlink_to(self.context.socket.getsockname())

    def to_init(self, attributes):
        self.state = "INIT"

    def to_rts(self, attributes):
        attempt("modify_qp")
        self.peer = (attributes.ah_attr.dlid, attributes.dest_qp_num) if self.reliable else None
        self.state = "RTS"

    def modify(self, attributes, mask):
        attempt("modify_qp")
        with lock:
            self._break(FLUSHED)

    def close(self):
        with lock:
            self.context.pairs.pop(self.qp_num, None)
            self.state = "ERR"

    def post_recv(self, first):
        attempt("post_recv", self.state != "RESET" and not self.wishes.srq)
        self.receives.post_recv(first)

    def post_send(self, first):
        with lock:
            for request in chain(first):
                span, inline = request.sg_list, request.send_flags & K.IBV_SEND_INLINE
                room = len(self.unfinished) < self.wishes.cap.max_send_wr
                fits = span.length <= self.wishes.cap.max_inline_data
                known = self.context.allows(span.lkey, span.addr, span.length)
                attempt("post_send", self.state in ("RTS", "ERR") and room and (fits if inline else known))
                self.unfinished.append((request.wr_id, request.send_flags & K.IBV_SEND_SIGNALED))
                if self.state == "ERR":
                    self._break(FLUSHED)
                elif request.opcode == K.IBV_WR_RDMA_READ:
                    self._tell("read", *request.remote, span.length, span.lkey, span.addr)
                elif self.reliable:
                    self._tell("send", ctypes.string_at(span.addr, span.length), {})
                else:
                    data = bytes(40) + ctypes.string_at(span.addr, span.length)
                    origin = {"slid": self.context.lid, "src_qp": self.qp_num}
                    self.context.outgoing.put((request.target, "send", data, origin))
                    self.on_ack()

    def deliver(self):
        """A reliable pair's requests wait their turn, as if the sender repeated them."""
        while self.arrived and self.state == "RTS":
            data, details = self.arrived[0]
            if data is None:
                self._serve_read(*details)
            elif self.receives.buffers:
                request = self.receives.buffers.popleft()
                self._write(request.sg[0].lkey, request.sg[0].addr, data)
                self.queue.add(self, request.wr_id, byte_len=len(data), **details)
                self._tell("ack")
            elif self.reliable:
                return
            self.arrived.popleft()

    def on_send(self, data, origin):
        self.arrived.append((data, origin))
        self.deliver()

    def on_read(self, *request):
        self.on_send(None, request)

    def on_ack(self):
        ticket, signalled = self.unfinished.popleft()
        if signalled:
            self.queue.add(self, ticket)

    def on_data(self, key, address, data):
        self._write(key, address, data)

    def on_refusal(self):
        self._break(NO_ACCESS)

    def _serve_read(self, key, address, length, their_key, target):
        if not self.context.allows(key, address, length, K.IBV_ACCESS_REMOTE_READ):
            return self._tell("refusal")
        for at in range(0, length, PACKET):
            self._tell(
                "data", their_key, target + at, ctypes.string_at(address + at, min(PACKET, length - at))
            )
        self._tell("ack")

    def _write(self, key, address, data):
        assert self.context.allows(key, address, len(data), K.IBV_ACCESS_LOCAL_WRITE)
        ctypes.memmove(address, data, len(data))

    def _tell(self, *packet):
        if self.reliable:
            self.context.outgoing.put((self.peer, *packet))

    def _break(self, status):
        self.state = "ERR"
        while self.unfinished:
            self.queue.add(self, self.unfinished.popleft()[0], status)
        while self.receives.buffers and not self.wishes.srq:
            self.queue.add(self, self.receives.buffers.popleft().wr_id, FLUSHED)


EXPORTS = {
    **{each.__name__: each for each in (PyverbsError, Context, MR, CQ, SRQ, QP, SendWR)},
    **dict.fromkeys(("QPAttr", "QPInitAttr", "AHAttr", "SrqAttr"), record()),
    "CompChannel": Events,
    "PD": record("context"),
    "AH": record("domain"),
    "SrqInitAttr": record("attr"),
    "QPCap": record("max_send_wr", "max_recv_wr", "max_send_sge", "max_recv_sge", "max_inline_data"),
    "SGE": record("addr", "length", "lkey"),
    "RecvWR": record("wr_id", "num_sge", "sg", "next_wr"),
    "cqe_status_to_str": "status {}".format,
}
