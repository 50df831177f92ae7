"""How a trunk judges its links, on a clock of the test's own."""

from fabric_core.limits import MILLISECOND, SECOND
from fabric_core.trunk.constants import SUSPECT_AFTER
from fabric_core.trunk.link import Link
from fabric_core.trunk.trunk import Progress, Sink, Trunk
from fabric_core.wire.frames import new_frame
from fabric_core.wire.header import ACK, DOUBT, PING


class Answering(Link):
    """Its peer acknowledges everything, when told to."""

    def __init__(self, rail):
        super().__init__(rail, "tcp", 0, 0)
        self.count = 0

    def write(self, frame):
        self.count += 1

    def answer(self):
        frame = new_frame(ACK, 0, 0)
        frame.ack = self.count
        self.deliver(frame)


def trunk_of_two_links():
    progress = Progress()
    trunk = Trunk(progress, Sink(), 10 * SECOND, 0)
    links = Answering("r0"), Answering("r1")
    for link in links:
        trunk.attach(link)
    return progress, trunk, *links


def test_a_link_that_has_had_an_outage_is_suspected_as_soon_in_the_next():
    progress, trunk, flapping, steady = trunk_of_two_links()
    progress.time += MILLISECOND
    flapping.answer()
    for silence in (SECOND, SUSPECT_AFTER + 30 * MILLISECOND):
        steady.answer()
        flapping.signal(PING, progress.now())
        progress.time += silence
        trunk.tick()
        assert flapping.suspect
        flapping.answer()


def test_a_peer_s_doubt_on_one_link_finds_another_that_is_dead_before_anything_is_sent_on_it():
    progress, trunk, dead, live = trunk_of_two_links()
    dead.answer()
    live.answer()
    doubt = new_frame(PING, 0, 0)
    doubt.flags, doubt.ack = DOUBT, live.count
    live.deliver(doubt)
    live.answer()
    progress.time += SUSPECT_AFTER + 30 * MILLISECOND
    trunk.tick()
    assert dead.suspect and not live.suspect
