"""Machines and programs in one world, and the ending that every run shares."""

from fabric_core.limits import KIB, MIB
from nodefabric._libnf.core import FLUSH, SEND
from simulation import invariants
from simulation.audit import audit
from simulation.daemons import Machine
from simulation.ledger import Ledger
from simulation.programs import Program
from simulation.world import require

GREETINGS = 1  # the context of the last exchange


class Cluster:
    def __init__(self, world, nodes):
        self.world = world
        self.ledger = Ledger(world)
        self.machines = [Machine(world, self.ledger, f"n{number}") for number in range(nodes)]
        self.programs = []
        for machine in self.machines:
            machine.boot()

    def open(self, machine, name, **options):
        self.programs.append(Program(machine, name, **options))
        return self.programs[-1]

    def living(self):
        return [program for program in self.programs if program.open]

    def settle(self, calls=()):
        """Run until these calls have finished and the cluster is at rest."""
        waiting = list(calls)

        def obstacle():
            while waiting and waiting[-1].finished:
                waiting.pop()
            return waiting[-1] if waiting else invariants.busy(self.world)

        self.world.run_until(obstacle)

    def discard(self, *contexts):
        """Receive the messages of which the ledger knows nothing."""
        self.settle()
        for program in self.living():
            for source, tag, context in program.core.unexpected():
                if context in contexts:
                    program.do(program.core.receive, program.core.contact(source), tag, context)

    def finish(self):
        """With the faults over, check all that has happened, and that nothing is left behind."""
        self.world.log("the faults are over")
        self.world.calm = True
        self.settle()
        self._exchange([program for program in self.living() if not program.stopped][:4])
        for program in self.programs:
            program.resume()
        self.settle()
        self._check_buffering()
        self._drain()
        # A close may wait for an absent name, and only its end tells senders what it has discarded.
        self.world.run_until(
            lambda: next((p for p in self.programs if p.life and not p.open and not p.gone), None)
        )
        self.settle()
        self._flush()
        audit(self.ledger)
        for program in self.living():
            invariants.check_idle(program)
            program.do(program.run, program.close())
        self.world.run_until(lambda: next((p for p in self.programs if p.life and not p.gone), None))
        self.world.run_for(self.world.conditions.sloth)
        self.settle()
        for machine in self.machines:
            invariants.check_empty(machine.daemon)
        invariants.check_pools(self.world)
        for program in self.programs:
            program.free()

    def _exchange(self, programs):
        """Neither backlogs, stopped programs nor past losses may keep the living from each other."""
        for sender, receiver in zip(programs, programs[1:] + programs[:1], strict=True):
            receive = receiver.do(receiver.receive, None, 0, GREETINGS)
            for _ in range(2):  # the first may report an earlier loss
                send = sender.do(sender.send, receiver.address, 20 * KIB, 0, GREETINGS, False, True)
                self.world.run_until(lambda send=send: not send.finished and f"promise 6: {send}")
                if send.succeeded():
                    break
            require(send.succeeded(), "{} failed between the living: {}", send, send.request.error)
            self.world.run_until(lambda receive=receive: not receive.finished and f"promise 6: {receive}")

    def _check_buffering(self):
        """Nothing small waits for its receive, unless its sender has much unreceived."""
        for program in self.living():
            sends = [call for call in program.calls if call.kind == SEND]
            if sum(send.size for send in sends if send.taker is None and send.succeeded()) < 1 * MIB:
                for send in sends:
                    small = send.size <= self.world.conditions.eager_limit and not send.region
                    waits = not send.finished and send.life and not send.synchronous
                    require(not (small and waits), "{} waits for its receive", send)

    def _drain(self):
        """Receive everything. All that may wait after that is a receive or a watch for one who lives."""
        for program in self.living():
            for call in program.pending():
                if call.unseen:
                    program.do(program.run, program.time_out(call))
        while True:
            self.world.run_for(2000)  # for the receives of claimed messages
            self.settle()
            if not [program for program in self.living() if self._receive_queued(program)]:
                break
        waiting = [call for program in self.living() for call in program.pending()]
        self.settle(call for call in waiting if not self._may_wait(call))
        for call in waiting:
            call.program.do(call.program.run, call.program.cancel(call))
        self.settle(waiting)

    def _receive_queued(self, program):
        queued = program.core.unexpected()
        for _, _, context in queued:
            program.do(program.receive, None, -1, context)
        return queued

    def _may_wait(self, call):
        if call.kind in (SEND, FLUSH):
            return False
        return call.address is None or any(life.open for life in self.ledger.lives[call.address])

    def _flush(self):
        """Each flush reports the losses at one address."""
        programs = self.living()
        while programs:
            for program in programs:
                program.do(program.begin, FLUSH)
            self.settle(program.calls[-1] for program in programs)
            programs = [program for program in programs if not program.calls[-1].succeeded()]
