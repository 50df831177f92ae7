"""A story among nodes whose endpoints are lent direct links at once, and lose them at any byte."""

from dataclasses import replace

from fabric_core.limits import KIB
from simulation.story import Story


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
