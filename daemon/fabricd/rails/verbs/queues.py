# compile: cython
"""Posts work in batches, keeps a receive queue full, and hands completions to their rail."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Final

from fabric_core.native.fifo import Fifo
from fabric_core.native.memory import Memory
from fabricd.pump import Pump, Source
from fabricd.rails.verbs import library

if TYPE_CHECKING:
    from fabricd.rails.verbs.device import Block, Device

BATCH: Final = 32
GROUP: Final = 16  # receive buffers that are posted together

# The ticket (wr_id) of a work request says what it was, since the opcode of a failed one is undefined.
SEND: Final = 0
READ: Final = 1
RECEIVE: Final = 2  # plus the number of the buffer


class Work:
    """One send or READ. A datagram has a `handle`, and its `remote` is then a queue pair's number."""

    def __init__(self, ticket: int, address: int, length: int, key: int) -> None:
        self.ticket = ticket
        self.address = address
        self.length = length
        self.key = key
        self.inline = False
        self.signalled = True
        self.handle: Any = None
        self.remote = 0
        self.remote_key = 0


class Poster:
    """Posts up to `BATCH` work requests in one call. The whole process shares one poster.

    pyverbs cannot unlink a request, so the requests form one fixed chain, and a batch uses the chain's tail.
    """

    def __init__(self) -> None:
        verbs = library.load()
        self._opcodes: list[int] = [int(verbs.IBV_WR_SEND), int(verbs.IBV_WR_RDMA_READ)]
        self._inline: int = verbs.IBV_SEND_INLINE
        self._signalled: int = verbs.IBV_SEND_SIGNALED
        self._chain: list[tuple[Any, Any]] = []  # each leads to the one before it
        for _ in range(BATCH):
            self._chain.append(library.send_request(self._chain[-1][0] if self._chain else None))

    def post(self, queue_pair: Any, works: Fifo[Work]) -> None:
        """Empty `works` into a send queue that has room for them."""
        while works.count:
            count: int = min(works.count, BATCH)
            position: int
            for position in range(count - 1, -1, -1):
                work: Work = works.pop()
                request, element = self._chain[position]
                element.addr = work.address
                element.length = work.length
                element.lkey = work.key
                request.wr_id = work.ticket
                request.opcode = self._opcodes[work.ticket]
                request.send_flags = self._inline * work.inline | self._signalled * work.signalled
                if work.handle is not None:
                    request.set_wr_ud(work.handle, work.remote, work.remote_key)
                elif work.ticket == READ:
                    request.set_wr_rdma(work.remote_key, work.remote)
            queue_pair.post_send(self._chain[count - 1][0])


class ReceiveBuffers:
    """The buffers of a receive queue. Each group is posted again once all of its buffers are recycled."""

    def __init__(self, block: Block, start: int, size: int, fail: Callable[[str], None]) -> None:
        """The buffers fill `block` from `start`. `fail` is called if the queue stops taking them."""
        count: int = (block.memory.size - start) // size
        self.memory: Memory = block.memory.part(start, count * size)
        self.size = size
        self._fail = fail
        self._queue: Any = None
        self._requests: list[Any] = []
        self._used: list[int] = [0] * (count // GROUP)
        for slot in range(count):
            following = self._requests[-1] if slot % GROUP else None
            address = self.memory.address() + slot * size
            self._requests.append(
                library.receive_request(RECEIVE + slot, address, size, block.key, following)
            )

    def fill(self, queue: Any) -> None:
        self._queue = queue
        for group in range(len(self._used)):
            self._post(group)

    def recycle(self, slot: int) -> None:
        group = slot // GROUP
        used: int = self._used[group]
        self._used[group] = (used + 1) % GROUP
        if used + 1 == GROUP:
            try:
                self._post(group)
            except Exception as error:
                self._fail(f"the receive queue takes no buffers: {library.explain(error)}")

    def close(self) -> None:
        while self._requests:
            self._requests.pop().close()

    def _post(self, group: int) -> None:
        self._queue.post_recv(self._requests[group * GROUP + GROUP - 1])


class Handler:
    """Takes a rail's completions."""

    def complete(self, completion: Any) -> None:
        raise NotImplementedError

    def settle(self) -> None:
        """Called after each batch of completions."""

    def tick(self) -> None:
        """Called when the time given to `Pump.call_at` for the rail's `Completions` has come."""


class Completions(Source):
    """A completion queue. The pump polls it while it spins, and its channel wakes the pump from sleep."""

    def __init__(self, device: Device, pump: Pump, size: int, handler: Handler) -> None:
        super().__init__()
        verbs = device.verbs
        self.taken: Fifo[Any] = Fifo()  # completions that are polled but not yet handled
        self._device = device
        self._pump = pump
        self._handler = handler
        self._open = True
        self._armed = True
        self._channel: Any = None
        self._channel, fd = library.with_event_fd(lambda: verbs.CompChannel(device.context))
        self.queue: Any = verbs.CQ(device.context, size, None, self._channel)
        self.queue.req_notify()
        pump.watch(fd, self, False)
        device.cleanup.callback(self._close, fd)

    def ready(self, readable: bool, writable: bool) -> None:
        try:
            self._channel.get_cq_event(self.queue)
            self.queue.ack_events(1)
        except Exception as error:
            self._fail(error)
        self._armed = False  # it stays unarmed while the pump spins, which saves an interrupt per batch
        self._pump.activate(self)
        self.poll()

    def poll(self) -> bool:
        if not self._open:
            return False
        self.take()
        if not self.taken.count:
            return False
        while self.taken.count:
            self._handler.complete(self.taken.pop())
        self._handler.settle()
        return True

    def rest(self) -> bool:
        if not self._open or self._device.failure:
            return True
        if not self._armed:
            self._armed = True
            try:
                self.queue.req_notify()
            except Exception as error:
                self._fail(error)
        self.take()  # a completion that came before `req_notify` raises no event
        return not self.taken.count

    def tick(self, now: int) -> None:
        self.poll()  # first, so that an ack that has arrived is not timed out
        if self._open:
            self._handler.tick()

    def take(self) -> bool:
        """Move a batch to `taken`, for the next poll. Returns whether there was any."""
        count: int
        try:
            count, batch = self.queue.poll(2 * BATCH)
        except Exception as error:
            self._fail(error)
            count, batch = 0, ()
        for completion in batch:
            self.taken.push(completion)
        if count:
            self._pump.activate(self)
        return bool(count)

    def finish(self, number: int) -> None:
        """Handle a queue pair's last completions now, before destroying it discards them and frees its
        number.
        """
        while self.take():
            pass
        for completion in self.taken.drain():
            if completion.qp_num == number:
                self._handler.complete(completion)
            else:
                self.taken.push(completion)

    def _fail(self, error: Exception) -> None:
        self._device.fail(f"the completion queue has failed: {library.explain(error)}")

    def _close(self, fd: int) -> None:
        self._open = False
        self._pump.unwatch(fd)
