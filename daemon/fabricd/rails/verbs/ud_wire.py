# compile: cython
"""One UD queue pair, as the wire under the datagram layer."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Final

from fabric_core.datagram.buffers import Buffer, Pool
from fabric_core.datagram.hub import Hub
from fabric_core.datagram.wire import Destination, Wire
from fabric_core.native.fifo import Fifo
from fabricd.pump import Pump
from fabricd.rails.verbs import library, memlock
from fabricd.rails.verbs.ports import GRH
from fabricd.rails.verbs.queues import RECEIVE, SEND, Completions, Handler, Poster, ReceiveBuffers, Work
from fabricd.rails.verbs.rail import describe_failure

if TYPE_CHECKING:
    from fabric_core.crypto.keyring import Keyring
    from fabric_core.datagram.handshake import Host
    from fabricd.rails.verbs.device import Device
    from fabricd.rails.verbs.ports import Hop

QKEY: Final = 0x4E464142  # only keeps other programs' datagrams out; the tokens authenticate
BUFFERS: Final = 128
RECEIVES: Final = 2 * BUFFERS  # a link may fill half of its sender's buffers, so this serves four links
# A datagram larger than its receive buffer breaks the queue pair, so these fit any MTU.
RECEIVE_SIZE: Final = 4096 + 64
SIGNAL_EVERY: Final = 8  # sends; one completion also covers the unsignalled sends before it
SMALLEST_MTU: Final = 256


class Neighbour:
    """A remote port. Its address handle is None until it is resolved, and is freed with its last user."""

    def __init__(self) -> None:
        self.handle: Any = None


class UdDestination(Destination):
    def __init__(self, hop: Hop, neighbour: Neighbour, number: int, mtu: int) -> None:
        # A datagram too large for any port on the way vanishes without an error, so even `mtu` is probed.
        super().__init__(f"{hop}, queue pair {number}", SMALLEST_MTU, mtu)
        self.neighbour = neighbour
        self.number = number


class UdWire(Wire):
    """Sends from the pool's registered buffers, and gives each back to it once the NIC has finished."""

    def __init__(
        self,
        device: Device,
        pump: Pump,
        poster: Poster,
        scale: int,
        neighbour_at: Callable[[Hop], Neighbour | None],
    ) -> None:
        verbs = device.verbs
        mtu = device.source.mtu
        block = device.block(scale * BUFFERS * mtu)
        self.hub: Hub | None = None
        self._device = device
        self._pump = pump
        self._poster = poster
        self._neighbour_at = neighbour_at
        self._key: int = block.key
        self._depth: int = 2 * scale * BUFFERS  # inline sends take a queue slot but no buffer
        self._works: Fifo[Work] = Fifo()
        self._sending: Fifo[tuple[int, Any]] = Fifo()  # a buffer's index, or -1, and the handle in use
        self._unsignalled = 0
        self._arrival: Any = None
        receives = scale * RECEIVES
        self._receives = ReceiveBuffers(device.block(receives * RECEIVE_SIZE), 0, RECEIVE_SIZE, device.fail)
        device.cleanup.callback(self._receives.close)
        self._completions = Completions(device, pump, self._depth + receives, _Events(self))
        pair, inline = device.queue_pair(verbs.IBV_QPT_UD, self._completions.queue, self._depth, receives)
        queues = memlock.of_queues(self._depth + receives, self._depth, receives)
        self.locked: int = block.memory.size + receives * RECEIVE_SIZE + queues
        device.cleanup.callback(device.destroy, pair)
        self._pair: Any = pair
        self.number: int = pair.qp_num
        super().__init__("ud", Pool(block.memory, mtu), inline, receives * mtu // 4)
        attributes = device.attributes()
        attributes.qkey = QKEY
        pair.to_rts(attributes)
        self._receives.fill(pair)

    def serve(self, keyring: Keyring, host: Host, priority: int) -> Hub:
        self.hub = Hub(self, keyring, host, priority)
        return self.hub

    def time(self) -> int:
        return self._pump.now()

    def wake_by(self, deadline: int) -> None:
        self._pump.call_at(self._completions, deadline)

    def origin(self) -> Destination | None:
        arrival = self._arrival
        header = None
        if arrival.wc_flags & self._device.verbs.IBV_WC_GRH:
            header = self._receives.memory.read((arrival.wr_id - RECEIVE) * RECEIVE_SIZE, GRH)
        hop = self._device.source.hop_back(header, arrival.slid)
        neighbour = self._neighbour_at(hop)
        return None if neighbour is None else UdDestination(hop, neighbour, arrival.src_qp, self.pool.size)

    def post(self, destination: Destination, buffer: Buffer, inline: bool) -> None:
        way: UdDestination = destination  # type: ignore[assignment]
        handle = way.neighbour.handle
        if handle is None or self._sending.count == self._depth or self._device.failure:
            if not inline:
                self.pool.complete(buffer.index)
            return
        work = Work(SEND, self.pool.memory.address() + buffer.start, buffer.length, self._key)
        self._unsignalled = (self._unsignalled + 1) % SIGNAL_EVERY
        work.signalled = not self._unsignalled
        work.inline = inline
        work.handle = handle
        work.remote = way.number
        work.remote_key = QKEY
        self._works.push(work)
        self._sending.push((-1 if inline else buffer.index, handle))

    def flush(self) -> None:
        try:
            self._poster.post(self._pair, self._works)
        except Exception as error:
            self._works.drain()
            self._device.fail(f"the UD queue pair takes no sends: {library.explain(error)}")

    def complete(self, completion: Any) -> None:
        slot: int = completion.wr_id - RECEIVE
        if completion.status:
            self._device.fail(f"the UD queue pair has failed: {describe_failure(completion)}")
        elif slot < 0:
            for _ in range(SIGNAL_EVERY):
                index: int = self._sending.pop()[0]
                if index >= 0:
                    self.pool.complete(index)
        elif self.hub is not None:
            self._arrival = completion
            self.hub.receive(self._receives.memory, slot * RECEIVE_SIZE + GRH, completion.byte_len - GRH)
            self._receives.recycle(slot)


class _Events(Handler):
    def __init__(self, wire: UdWire) -> None:
        self._wire = wire

    def complete(self, completion: Any) -> None:
        self._wire.complete(completion)

    def tick(self) -> None:
        if self._wire.hub is not None:
            self._wire.hub.tick()
