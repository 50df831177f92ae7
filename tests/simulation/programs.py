"""A process with one endpoint: it drives a real `Session` as the SDK's engine does.

A call that blocks in the SDK is a generator here, and yields each request that it waits for.
"""

import itertools

from fabric_core.client.errors import DaemonUnavailable
from fabric_core.client.requests import (
    CLAIMING,
    ECHOING,
    RECEIVING,
    SENDING,
    Clock,
    Request,
)
from fabric_core.client.session import Session
from fabric_core.matching import ANY
from fabric_core.native.memory import allocate, borrow, zeroed
from fabric_core.ring.layout import RECEIPTS
from fabric_core.ring.records import FREE, OFFSET_BITS
from simulation.ledger import Call

UID = 1000
MARGIN = 48  # a buffer in shared memory does not begin where its region does


class WorldClock(Clock):
    def __init__(self, world):
        self.world = world

    def now(self):
        return self.world.now


class Program:
    def __init__(self, machine, name):
        self.machine = machine
        self.world = machine.world
        self.ledger = machine.ledger
        self.name = name
        self.address = f"{machine.name}/{name}"
        self.life = 0
        self.session = None
        self.open = False  # it may start calls
        self.gone = False
        self.stopped = False
        self.calls = []
        self.opened = self.ended = 0  # in the ledger's time
        self._scheduled = False
        self._told = 0
        self._when_continued = []
        machine.ask(self._attach)

    def __str__(self):
        return f"{self.address}#{self.life}"

    def mailbox(self):
        return self.machine.daemon.node.home.mailboxes[self.life]

    def pending(self):
        return [call for call in self.calls if not call.finished]

    def _attach(self, node):
        if self.gone or (UID, self.name) in node.home.names:
            return
        conditions = self.world.conditions
        arena = zeroed(conditions.arena_size)
        self.life = node.open(UID, 1, self.name, arena).life
        self.session = Session(
            arena, WorldClock(self.world), node.name, conditions.eager_limit, conditions.connect_timeout
        )
        self.open = True
        self.machine.programs[self.life] = self
        self.machine.daemon.ring(self.life)
        self.ledger.opened(self)
        self.session.completions.doze()

    # Making progress.

    def busy(self):
        return not self.stopped and (
            self.session.completions.ready() or self.session.desk.writer.overflow.count
        )

    def ring(self):
        if not self._scheduled:
            self._scheduled = True
            self.world.after(self.world.up_to(self.world.conditions.sloth), self.do, self._wake)

    def do(self, action, *arguments):
        """Act now, or when the process is continued. Returns the result of what it did now."""
        result = None
        if self.stopped:
            self._when_continued.append((action, arguments))
        elif self.session is not None and not self.gone:
            result = action(*arguments)
            self._leave()
        return result

    def _wake(self):
        self._scheduled = False
        self.session.step()
        if not self.session.completions.doze():
            self.ring()

    def _leave(self):
        desk = self.session.desk
        while desk.to_notify and not self.gone:
            request = desk.to_notify.pop(0)
            callbacks, request.callbacks = request.callbacks, None
            for callback in callbacks:
                callback(request)
        if desk.writer.tail != desk.writer.heard and desk.writer.take_sleeper():
            self.machine.daemon.ring(self.life)
        elif desk.writer.tail != self._told or desk.arena.acquire(RECEIPTS):
            self.machine.expect_receipts(self.life)
        self._told = desk.writer.tail

    def run(self, task):
        """Advance a blocking call, now and whenever what it waits for has finished."""
        for request in task:
            if not request.finished:
                request.callbacks = [*(request.callbacks or []), lambda _: self.run(task)]
                break

    # Calls.

    def send(self, address, size, tag=0, context=0, in_place=False, synchronous=False):
        call = self.ledger.new_send(self, address, context, tag, size)
        request = self._request(call)
        self._lend(call, call.size, in_place).copy(0, borrow(call.payload), 0, call.size)
        request.size = call.size
        request.synchronous = synchronous
        return self._start(call)

    def receive(self, address=None, tag=ANY, context=0, room=None, in_place=False, claim=None, unseen=False):
        call = Call(self, RECEIVING, address, context, tag, claim=claim, unseen=unseen)
        request = self._request(call)
        if room is not None:
            self._lend(call, room, in_place)
            self.ledger.mark(call)
        if claim is not None:
            request.arrival, claim.request.arrival = claim.request.arrival, None
        return self._start(call)

    def begin(self, kind, address=None, tag=ANY, context=0):
        """A probe, a claim, a watch or a flush."""
        call = Call(self, kind, address, context, tag)
        self._request(call)
        return self._start(call)

    def _request(self, call):
        request = call.request = Request()
        request.kind = call.kind
        request.contact = call.address and self.session.directory.contact(call.address)
        request.source = request.contact.number if call.address else ANY
        request.tag = call.tag
        request.context = call.context
        return request

    def _lend(self, call, size, in_place):
        request = call.request
        if in_place and self.machine.daemon.alive:
            regions = self.mailbox().regions
            call.region = next(number for number in itertools.count(1) if number not in regions)
            regions[call.region] = allocate(MARGIN + size)
            request.place = call.region << OFFSET_BITS | MARGIN
            call.buffer = regions[call.region].part(MARGIN, size)
        else:
            call.buffer = allocate(size)
        request.buffer = request.memory = call.buffer
        return call.buffer

    def _start(self, call):
        self.calls.append(call)
        self.ledger.started(call)
        call.request.callbacks = [lambda _: call.unseen or self._finish(call)]
        self.session.start(call.request)
        return call

    def _finish(self, call):
        call.request.seen = True
        self.ledger.finished(call)
        if call.region and self.world.chance(0.5):
            self.session.desk.writer.start(FREE, 0, 0).place = call.region << OFFSET_BITS
            self.session.desk.writer.put()
        if call.kind == CLAIMING and call.request.arrival is not None and self.open:
            self.world.after(self.world.up_to(2000), self.do, self._receive_claimed, call)

    def _receive_claimed(self, claim):
        if self.open:
            self.receive(claim.message.program.address, claim.message.tag, claim.context, claim=claim)

    # Giving up.

    def cancel(self, call):
        self.ledger.giving_up(call, False)
        if not call.request.finished and self.session.give_up(call.request, False):
            yield self.session.echo()

    def time_out(self, call):
        """A receive that finishes meanwhile is put back, as when its task is cancelled."""
        request = call.request
        if call.finished or call.timed_out:
            return
        self.ledger.giving_up(call, True)
        call.unseen = call.kind == RECEIVING
        while not request.finished and self.session.give_up(request, True):
            yield self.session.echo()
            if call.kind == SENDING:
                yield request
        if call.unseen:
            if not request.cancelled and request.error is None:
                self.session.receiver.put_back(request)
                request.cancelled = True
            request.callbacks = request.callbacks and request.callbacks[1:]
            self._finish(call)

    # Ending.

    def close(self, abort=False):
        if not self.open:
            return
        self.open = False
        self.ledger.ending(self, "closes")
        for call in self.pending():
            if call.kind < ECHOING and (abort or call.kind != SENDING):
                yield from self.time_out(call)
                yield call.request
        yield self.session.close()
        yield from self.session.pending()
        self.kill()

    def die_after(self, call):
        yield call.request
        if not self.world.calm:
            self.kill()

    def kill(self):
        if self.gone:
            return
        self.gone = True
        self.open = False
        if self.life:
            self.ledger.ending(self, "exits")
            self.world.after(self.world.up_to(self.world.conditions.sloth), self.machine.ask, self._detach)

    def _detach(self, node):
        if self.machine.programs.get(self.life) is self:
            del self.machine.programs[self.life]
            node.close(self.mailbox(), "its process ended")

    def stop(self):
        self.world.log("{} is stopped", self)
        self.stopped = True

    def resume(self):
        self.stopped = False
        actions, self._when_continued = self._when_continued, []
        for action, arguments in actions:
            self.do(action, *arguments)

    def lose_daemon(self):
        if not self.gone:
            self.gone = True
            self.open = False
            self.ledger.ending(self, "loses its daemon")
            self.session.fail(DaemonUnavailable("the daemon is gone"))
            self.ledger.check_all_failed(self)
