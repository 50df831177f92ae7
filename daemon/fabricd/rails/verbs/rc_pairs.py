# compile: cython
"""The RC queue pairs of one rail. They share one receive queue if the device can do that."""

from __future__ import annotations

import asyncio
import secrets
import time
from typing import TYPE_CHECKING, Any, Final

from fabric_core.config import RailConfig
from fabric_core.errors import ProtocolError
from fabric_core.native.fifo import Fifo
from fabric_core.native.memory import Memory
from fabric_core.rc.constants import GREETING, MAX_LOANS, PAIR_MEMORY, SEND_SIZE, SENDS, WORD
from fabric_core.rc.link import RcLink
from fabric_core.rc.pair import Pair
from fabric_core.rc.pins import Pin, Pins, Registrar
from fabricd.pump import Pump
from fabricd.rails.base import RailDown
from fabricd.rails.verbs import library, memlock
from fabricd.rails.verbs.device import Block
from fabricd.rails.verbs.ports import MTUS
from fabricd.rails.verbs.queues import READ, RECEIVE, SEND, Completions, Handler, Poster, ReceiveBuffers, Work
from fabricd.rails.verbs.rail import describe_failure

if TYPE_CHECKING:
    from fabricd.rails.verbs.device import Device
    from fabricd.rails.verbs.ports import Address, Hop

DEPTH: Final = SENDS + MAX_LOANS
RECEIVES: Final = 128  # the depth of the shared queue, before `depth_scale`
OWN_RECEIVES: Final = 64  # without a shared queue: the peer's SENDS, plus a group that is not reposted yet
ACK_TIMEOUT: Final = 14  # 4.096 us * 2**14 = 67 ms
RETRIES: Final = 6  # Soft-RoCE takes 7 to mean for ever
FOR_EVER: Final = 7  # as `rnr_retry`, while the peer has no receive buffer; the trunk notices a stuck peer
RNR_PAUSE: Final = 12  # 0.64 ms
FLUSH_WAIT: Final = 0.05  # seconds
# Seconds for which a stopped pair is kept. A receive buffer that it had half filled comes back only as a
# completion, which destroying the pair would discard.
LINGER: Final = 0.25


class PairOwner:
    """What a queue pair tells the connection that it belongs to."""

    def heard(self, greeting: bytes) -> None:
        """Take bytes of the handshake. Raises `ProtocolError`."""

    def end(self, reason: str) -> None:
        """Fail the link, if there is one yet, and stop the pair."""


class Domain(Registrar):
    """Registers clients' memory. No registration ever lets a peer write."""

    def __init__(self, device: Device) -> None:
        self._device = device

    def register(self, pin: Pin) -> bool:
        verbs = self._device.verbs
        access = verbs.IBV_ACCESS_REMOTE_READ if pin.lent else verbs.IBV_ACCESS_LOCAL_WRITE
        try:
            region = self._device.register(pin.memory.address() + pin.start, pin.end - pin.start, access)
        except Exception:
            return False
        pin.handle = region
        pin.key = region.rkey if pin.lent else region.lkey
        return True

    def deregister(self, pin: Pin) -> None:
        self._device.destroy(pin.handle)


class QueuePair(Pair):
    def __init__(self, pairs: Pairs, block: Block, owner: PairOwner) -> None:
        device = pairs.device
        queue = pairs.completions.queue
        self.raw: Any = None
        self.raw, inline = device.queue_pair(
            device.verbs.IBV_QPT_RC, queue, DEPTH, pairs.own_receives, pairs.shared
        )
        super().__init__(block.memory, block.key, inline)
        self.receives: ReceiveBuffers = pairs.receives or ReceiveBuffers(
            block, PAIR_MEMORY, SEND_SIZE, owner.end
        )
        self.block: Any = block
        self.number: int = self.raw.qp_num
        self.first_psn: int = secrets.randbits(24)  # so that packets of an earlier pair are rejected
        self.link: RcLink | None = None
        self.stopped = False
        self.touched = False
        self._pairs = pairs
        self._owner = owner
        self._works: Fifo[Work] = Fifo()
        self._reads = 0

    def connect(self, hop: Hop, theirs: Address, number: int, first_psn: int) -> None:
        device = self._pairs.device
        attributes = device.attributes()
        attributes.qp_access_flags = device.verbs.IBV_ACCESS_REMOTE_READ
        attributes.ah_attr = device.vector(hop)
        attributes.path_mtu = len([mtu for mtu in MTUS if mtu <= min(theirs.mtu, device.source.mtu)])
        attributes.dest_qp_num = number
        attributes.rq_psn = first_psn
        attributes.sq_psn = self.first_psn
        attributes.max_dest_rd_atomic = device.reads
        attributes.max_rd_atomic = min(device.reads, theirs.reads)
        attributes.timeout = ACK_TIMEOUT
        attributes.retry_cnt = RETRIES
        attributes.rnr_retry = FOR_EVER
        attributes.min_rnr_timer = RNR_PAUSE
        self.raw.to_init(attributes)
        if self._pairs.shared is None:
            self.receives.fill(self.raw)  # after INIT, and before the peer can send
        self.raw.to_rts(attributes)

    def send(self, address: int, length: int, inline: bool, signalled: bool) -> None:
        work = Work(SEND, address, length, self.key)
        work.inline = inline
        work.signalled = signalled
        self._works.push(work)

    def read(self, address: int, length: int, key: int, remote_address: int, remote_key: int) -> None:
        work = Work(READ, address, length, key)
        work.remote = remote_address
        work.remote_key = remote_key
        self._works.push(work)
        self._reads += 1

    def push(self) -> None:
        if self._works.count and not self.stopped:
            try:
                self._pairs.poster.post(self.raw, self._works)
            except Exception as error:
                self._owner.end(f"the queue pair takes no work: {library.explain(error)}")

    def stop(self) -> None:
        if self.stopped:
            return
        self.stopped = True
        work: Work
        for work in self._works.drain():
            self._reads -= work.ticket == READ
        verbs = self._pairs.device.verbs
        try:
            self.raw.modify(verbs.QPAttr(qp_state=verbs.IBV_QPS_ERR), verbs.IBV_QP_STATE)
            quiet = self._await_flush()
        except Exception:
            quiet = False
        if not quiet:
            self._pairs.device.destroy(self.raw)
        self._pairs.retire(self)
        self._owner.end("")

    def _await_flush(self) -> bool:
        """Wait for the outstanding READs, which can still write on a pair in error. False on a time-out."""
        completions = self._pairs.completions
        deadline = time.monotonic() + FLUSH_WAIT
        while self._reads:
            if self._reads == len(
                [c for c in completions.taken.items() if c.qp_num == self.number and c.wr_id == READ]
            ):
                break
            if time.monotonic() > deadline:
                return False
            completions.take()
        return True

    def complete(self, completion: Any, ticket: int) -> None:
        self._reads -= ticket == READ
        if completion.status:
            self._owner.end(f"the queue pair has failed: {describe_failure(completion)}")
            return
        link = self.link
        buffers = self.receives.memory
        try:
            if ticket == SEND:
                self.send_queue.completed()
            elif link is None:
                self._hear(buffers, (ticket - RECEIVE) * SEND_SIZE, completion.byte_len)
            elif ticket == READ:
                link.fetched()
            else:
                link.receive(buffers, (ticket - RECEIVE) * SEND_SIZE, completion.byte_len)
        except ProtocolError as error:
            self._owner.end(f"the peer broke the protocol: {error}")

    def _hear(self, buffers: Memory, start: int, length: int) -> None:
        if length <= WORD or buffers.get(start) != GREETING:
            raise ProtocolError("frames before the handshake")
        self._owner.heard(buffers.read(start + WORD, length - WORD))


class Pairs(Handler):
    """Makes and destroys queue pairs, and passes each completion to its pair."""

    def __init__(self, device: Device, pump: Pump, poster: Poster, scale: int, config: RailConfig) -> None:
        self.device = device
        self.poster = poster
        self.pins = Pins(Domain(device), config.max_registered)
        self.shared: Any = _shared_queue(device, scale * RECEIVES)
        self.receives: ReceiveBuffers | None = None  # the buffers of the shared queue
        self.own_receives: int = OWN_RECEIVES if self.shared is None else 0
        common = 0 if self.shared is None else scale * RECEIVES
        self._pair_memory: int = PAIR_MEMORY + self.own_receives * SEND_SIZE
        pair_locks = self._pair_memory + memlock.of_queues(0, DEPTH, self.own_receives)
        # Every request of every pair may be flushed at once, and as many pairs may linger as are open.
        flushed = 2 * (DEPTH + self.own_receives)
        self.most: int = min(config.max_pairs, (device.limits.max_cqe - common) // flushed)
        if (limit := memlock.limit()) is not None:  # no completion entries for pairs that cannot exist
            self.most = min(self.most, max(limit // pair_locks, 1))
        completions = common + self.most * flushed
        self.locked: int = (
            common * SEND_SIZE + memlock.of_queues(completions, 0, common) + self.most * pair_locks
        )
        self._pairs: dict[int, QueuePair] = {}
        self._lingering: dict[QueuePair, asyncio.TimerHandle] = {}
        self._touched: Fifo[QueuePair] = Fifo()
        if common:
            self.receives = ReceiveBuffers(device.block(common * SEND_SIZE), 0, SEND_SIZE, device.fail)
            device.cleanup.callback(self.receives.close)
            self.receives.fill(self.shared)
        self.completions = Completions(device, pump, completions, self)
        device.cleanup.callback(self._close)

    def make(self, owner: PairOwner) -> QueuePair:
        """Make a queue pair. Raises `RailDown`."""
        if len(self._lingering) >= self.most:
            self._destroy(next(iter(self._lingering)))
        try:
            pair = self._make(owner)
        except RailDown:
            self.pins.shed()  # cached registrations may have used up memlock
            pair = self._make(owner)
        self._pairs[pair.number] = pair
        return pair

    def _make(self, owner: PairOwner) -> QueuePair:
        block = Block(self.device, self._pair_memory)
        try:
            return library.attempt("make a queue pair", QueuePair, self, block, owner)
        except RailDown:
            block.close()
            raise

    def retire(self, pair: QueuePair) -> None:
        self._lingering[pair] = asyncio.get_running_loop().call_later(LINGER, self._destroy, pair)

    def complete(self, completion: Any) -> None:
        ticket: int = completion.wr_id
        pair: QueuePair | None = self._pairs.get(completion.qp_num)
        if pair is not None and not pair.stopped:
            if not pair.touched:
                pair.touched = True
                self._touched.push(pair)
            pair.complete(completion, ticket)
        if ticket < RECEIVE:
            return
        if self.receives is not None:
            self.receives.recycle(ticket - RECEIVE)
        elif pair is not None and not pair.stopped:
            pair.receives.recycle(ticket - RECEIVE)

    def settle(self) -> None:
        while self._touched.count:
            pair: QueuePair = self._touched.pop()
            pair.touched = False
            if pair.link is None:
                pair.push()
            else:
                pair.link.resume()

    def _destroy(self, pair: QueuePair) -> None:
        self._lingering.pop(pair).cancel()
        if self._pairs.get(pair.number) is pair:
            self.completions.finish(pair.number)
            del self._pairs[pair.number]
        self.device.destroy(pair.raw)
        if self.shared is None:
            pair.receives.close()
        pair.block.close()
        pair.link = None

    def _close(self) -> None:
        for pair in list(self._lingering):
            self._destroy(pair)
        self.pins.shed()
        if self.shared is not None:
            self.device.destroy(self.shared)


def _shared_queue(device: Device, depth: int) -> Any:
    """Make a shared receive queue, or return None if the device has none, like irdma or mana.

    Only trying shows what the device's provider can do.
    """
    verbs = device.verbs
    try:
        return verbs.SRQ(device.domain, verbs.SrqInitAttr(verbs.SrqAttr(max_wr=depth)))
    except verbs.PyverbsError:
        return None
