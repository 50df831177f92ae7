"""A process with one endpoint: it drives the real client library, on the world's clock and with no thread.

A call that blocks in the SDK is a generator here, and yields each request that it waits for.
"""

import itertools
from types import SimpleNamespace

from fabric_core.limits import NEVER
from fabric_core.native.memory import allocate, borrow, zeroed
from fabric_core.ring.layout import (
    ASLEEP,
    COMPLETION_WORDS,
    DIRECT_SLOT,
    HEAD,
    POOL_SIZE,
    RECEIPTS,
    SUBMISSION_WORDS,
    TAIL,
)
from harness.memory import unreserved
from nodefabric import DaemonUnavailable
from nodefabric._libnf.core import ANY, CLAIM, PROBE, REACH, RECEIVE, SEND, SYNC, Core
from simulation.ledger import Call
from simulation.lending import Loans

UID = 1000
MARGIN = 48  # a buffer in shared memory does not begin where its region does


class Program:
    def __init__(self, machine, name, uid=UID):
        self.machine = machine
        self.world = machine.world
        self.ledger = machine.ledger
        self.name = name
        self.uid = uid
        self.corrupt = False  # a scene has spoilt a direct ring of its own
        self.address = f"{machine.name}/{name}"
        self.life = 0
        self.core = self.arena = self.loans = None
        self.ends = []  # of direct links
        self.failing = SimpleNamespace()  # a scene may put the share of allocations that fail here
        self._clock = zeroed(8)
        self._alarm = NEVER
        self._callbacks = []  # those that are due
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
        return self.machine.daemon.node.mailboxes.by_life[self.life]

    def pending(self):
        return [call for call in self.calls if not call.finished]

    def _attach(self, node):
        if self.gone or node.holder(self.uid, self.name):
            return
        conditions = self.world.conditions
        arena = self.arena = zeroed(conditions.arena_size)
        self.life = node.open(self.uid, 1, self.name, arena).life
        welcome = {"node": node.name, "eager_limit": conditions.eager_limit, "spin_us": 0}
        pool = None
        if conditions.direct_rings:
            memory = unreserved(POOL_SIZE) if self.life % 2 else zeroed(8 * DIRECT_SLOT)
            node.join_pool(node.mailboxes.by_life[self.life], memory)
            pool = node.direct.pools[self.uid].memory
            welcome["direct_after"] = self.world.random.choice((1, 1, 3))
        if conditions.direct_links:
            self.loans = Loans(conditions.direct_links)
            welcome["link_after"] = self.world.random.choice((1, 1, 3))
        lender = self.loans.theirs.fileno() if self.loans else -1
        self.core = Core(arena, welcome, conditions.connect_timeout, self._clock, pool, lender)
        self.open = True
        self.machine.programs[self.life] = self
        self.machine.daemon.ring(self.life)
        self.ledger.opened(self)
        self.core.listen(True)

    # Making progress.

    def busy(self):
        unread = self.arena.get(COMPLETION_WORDS + TAIL) != self.arena.get(COMPLETION_WORDS + HEAD)
        works = not self.stopped and not self.gone and (unread or self._scheduled or self.core.due != NEVER)
        return works or any(end.busy() for end in self.ends)

    def ring(self):
        if not self._scheduled:
            self._scheduled = True
            self.world.after(self.world.up_to(self.world.conditions.sloth), self.do, self._wake)

    def do(self, action, *arguments):
        """Act now, or when the process is continued. Returns the result of what it did now."""
        result = None
        if self.stopped:
            self._when_continued.append((action, arguments))
        elif self.core is not None and not self.gone:
            self._clock.put(0, self.world.now)
            result = action(*arguments)
            self._leave()
        return result

    def _wake(self):
        self._scheduled = False
        self.failing.value = 0 if self.world.calm else 50
        quiet = self.core.listen(True)
        self.failing.value = 0
        if not quiet:
            self.ring()

    def _leave(self):
        while self._callbacks and not self.gone:
            self._callbacks.pop(0)()
        for end in self.ends[:]:
            end.move()
        tail = self.arena.get(SUBMISSION_WORDS + TAIL)
        if not self.arena.get(SUBMISSION_WORDS + ASLEEP):  # whoever clears it signals the doorbell
            self.machine.daemon.ring(self.life)
        elif tail != self._told or self.arena.get(RECEIPTS):
            self.machine.expect_receipts(self.life)
        self._told = tail
        if not self.core.due:
            self.ring()
        elif self.core.due != self._alarm:
            self._alarm = self.core.due
            if self._alarm != NEVER:
                self.world.at(max(self._alarm, self.world.now), self.ring)

    def _after(self, request, callback):
        self.core.on_done(request, lambda _: self._callbacks.append(callback))

    def run(self, task):
        """Advance a blocking call, now and whenever what it waits for has finished."""
        for request in task:
            if not request.finished:
                self._after(request, lambda: self.run(task))
                break

    # Calls.

    def send(self, address, size, tag=0, context=0, in_place=False, synchronous=False, timed=True):
        call = self.ledger.new_send(self, address, context, tag, size)
        call.timed, call.synchronous = timed, synchronous
        self._lend(call, call.size, in_place).copy(0, borrow(call.payload), 0, call.size)
        contact = self.core.contact(address)
        self._start(call, self.core.send(contact, call.buffer, tag, context, synchronous, timed))
        call.bound = self.core.begin(REACH, contact) if call.request is self.core.sent else call.request
        return call

    def receive(self, address=None, tag=ANY, context=0, room=None, in_place=False, claim=None, unseen=False):
        call = Call(self, RECEIVE, address, context, tag, claim=claim, unseen=unseen)
        if room is not None:
            self._lend(call, room, in_place)
            self.ledger.mark(call)
        if claim is not None:
            return self._start(call, self.core.receive_claimed(claim.request, call.buffer))
        receive = self.core.receive_into if unseen and room is not None else self.core.receive
        return self._start(call, receive(self._contact(address), tag, context, call.buffer))

    def begin(self, kind, address=None, tag=ANY, context=0):
        """A probe, a claim, a watch or a flush."""
        call, contact = Call(self, kind, address, context, tag), self._contact(address)
        if kind in (PROBE, CLAIM):
            return self._start(call, self.core.probe(contact, tag, context, kind == CLAIM))
        return self._start(call, self.core.begin(kind, contact))

    def _contact(self, address):
        return address and self.core.contact(address)

    def _lend(self, call, size, in_place):
        if in_place and self.machine.daemon.alive:
            regions = self.mailbox().arena.regions
            call.region = next(number for number in itertools.count(1) if number not in regions)
            self.mailbox().arena.add_region(call.region, allocate(MARGIN + size))
            self.core.set_region(call.region, regions[call.region])
            call.buffer = regions[call.region].part(MARGIN, size)
        else:
            call.buffer = allocate(size)
        return call.buffer

    def _start(self, call, request):
        call.request = request
        self.calls.append(call)
        self.ledger.started(call)
        self._after(request, lambda: call.unseen or self._finish(call))
        return call

    def _finish(self, call):
        if call.finished:
            return
        call.request.seen = True
        self.ledger.finished(call)
        if call.region and self.world.chance(0.5):
            self.core.set_region(call.region, None)
        if call.kind == CLAIM and call.succeeded() and self.open:
            self.world.after(self.world.up_to(2000), self.do, self._receive_claimed, call)

    def _receive_claimed(self, claim):
        if self.open:
            self.receive(claim.message.program.address, claim.message.tag, claim.context, claim=claim)

    # Giving up.

    def cancel(self, call):
        self.ledger.giving_up(call, False)
        self.core.cancel(call.request, 0)
        yield self.core.begin(SYNC)

    def time_out(self, call):
        """A receive that finishes meanwhile is put back, as when its task is cancelled."""
        if call.finished or call.timed_out:
            return
        self.ledger.giving_up(call, True)
        call.unseen = call.kind == RECEIVE
        self.core.retract(call.request)
        yield call.request
        self._finish(call)

    # Ending.

    def close(self, abort=False):
        if not self.open:
            return
        self.open = False
        self.ledger.ending(self, "closes")
        for call in self.pending():
            if call.unseen:
                self.run(self.time_out(call))
            elif abort or call.kind != SEND:
                self.ledger.giving_up(call, True)
        yield self.core.close(abort)
        self.kill()

    def die_after(self, call):
        yield call.request
        self._finish(call)  # or the ledger would never learn that it had returned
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
            node.close(self.mailbox(), "its process ended", not self.corrupt)
            self._free_descriptors()

    def _free_descriptors(self):
        if self.loans:
            self.core.stop()
            self.loans.close()

    def free(self):
        """End the requests of a killed program. libnf holds them, and they hold the whole world."""
        if self.core is not None:
            self.core.fail(DaemonUnavailable("the run is over"))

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
            self.core.fail(DaemonUnavailable("the daemon is gone"))
            self.ledger.check_all_failed(self)
        self._free_descriptors()
