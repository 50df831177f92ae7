import pytest

from harness.daemons import until
from harness.namespaces import links_of
from harness.streams import CheckedStream

pytestmark = pytest.mark.slow


def test_drain_at_the_receiver_empties_the_rail_until_it_is_resumed(cluster, fabricctl):
    a, b = cluster.start("a", "b", rails=2)

    def sent(rail):
        return links_of(a, rail=rail)[0]["tx_bytes"]

    drained = fabricctl(b, "rail", "drain", "r0")
    assert (drained.returncode, drained.stderr) == (0, "")
    until(lambda: links_of(a, rail="r0", drained=True))
    with CheckedStream(a, b) as stream:
        stream.advance(200)
        assert sent("r0") < 20_000 and sent("r1") > 1_000_000
        last = fabricctl(b, "rail", "drain", "r1")
        assert last.returncode == 0 and "still carries the traffic of a" in last.stderr
        stream.advance()
        assert fabricctl(b, "rail", "resume", "r0").returncode == 0
        until(lambda: sent("r0") > 1_000_000)

    unknown = fabricctl(b, "rail", "drain", "r9")
    assert unknown.returncode == 1 and "This node has r0, r1" in unknown.stderr


def test_resuming_a_rail_that_is_down_says_so(cluster, fabricctl):
    (node,) = cluster.make("a")
    node.configure(node.config_text + '[[rail]]\nname = "unplugged"\ninterface = "no-such-nic"\n')
    node.start()
    assert "but it is down" in fabricctl(node, "rail", "resume", "unplugged").stdout
    assert "is in use" in fabricctl(node, "rail", "resume", "r0").stdout
