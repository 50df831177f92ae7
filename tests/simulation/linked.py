"""A story among nodes whose endpoints are lent direct links at once, and lose them at any byte."""

from dataclasses import replace

from fabric_core.limits import KIB
from simulation.story import LARGEST, Story


class LinkedStory(Story):
    def setting(self, conditions):
        rails = ("tcp",) * len(conditions.rails)
        return replace(conditions, rails=rails, direct_links=self.pick((1, 3, 64, 64))), self.pick(
            (2, 2, 2, 3)
        )

    def play(self, faults=None):
        """Half of the stories begin with links in use."""
        for _ in range(self.pick((0, 3))):
            self.world.run_for(10_000)
            for program in self.cluster.living():
                for address in self.addresses:
                    program.do(self.send, program, address, 8)
        return super().play(faults)

    def transfer(self, program):
        """Half of them are an episode with a linked peer, of a kind that chance alone seldom brings about."""
        if not program.ends or self.world.chance(0.5):
            super().transfer(program)
            return
        peer = self.pick(program.ends).far.program
        if peer.open and not peer.stopped:
            self.pick((self.weave, self.weave, self.cut_short, self.cut_short, self.die_unheard))(
                program, peer
            )

    def weave(self, program, peer):
        """A large send with a time limit takes the daemon, between two that take the links."""
        for size in 8, self.world.conditions.eager_limit + 1, 8:
            program.send(peer.address, size)

    def cut_short(self, program, peer):
        self.pick(program.ends).silent_after = self.world.up_to(LARGEST // 2)
        program.send(peer.address, LARGEST, 1, timed=False)
        peer.do(peer.receive, program.address, 1)

    def die_unheard(self, program, peer):
        for end in program.ends:
            end.silent_after = 0
        program.run(program.die_after(program.send(peer.address, 8)))

    def fault_kinds(self):
        return *super().fault_kinds(), self.recall, self.silence, self.recall, self.silence, self.drain

    def recall(self):
        daemon = self.pick(self.cluster.machines).daemon
        if daemon.enter() and (pairs := list(daemon.node.links.pairs())):
            daemon.node.links.recall(self.pick(pairs), "a whim")

    def silence(self):
        """One connection, in one direction, in the middle of whatever it carries next."""
        if ends := self._victim().ends:
            self.pick(ends).silent_after = self.world.up_to(self.pick((200, 100 * KIB)))

    def drain(self):
        daemon = self.pick(self.cluster.machines).daemon
        if daemon.enter() and daemon.links():
            link = self.pick(daemon.links())
            link.drained = not link.drained


def linked(seed, trace=None):
    return LinkedStory(seed, trace).play()
