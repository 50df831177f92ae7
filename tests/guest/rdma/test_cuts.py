import pytest

from fabric_core.limits import KIB
from harness.rdma import PATIENCE, await_links, counting, links, share, shell, until
from harness.streams import CheckedStream
from nodefabric._daemon.control import request

pytestmark = pytest.mark.usefixtures("guest_only")

# How to cut rail {0}, and how to mend it.
CUTS = {
    "dropping packets": (
        "nft 'add table inet cut{0}; add chain inet cut{0} c {{ type filter hook input priority 0; }};"
        " add rule inet cut{0} c iifname {{ a{0}, b{0} }} udp dport 4791 drop'",
        "nft delete table inet cut{0}",
    ),
    "downing the sender": ("ip link set a{0} down", "ip link set a{0} up"),
    "downing the receiver": ("ip link set b{0} down", "ip link set b{0} up"),
}
SIZES = (0, 8, 200, 4096, 9000, 64 * KIB + 1, 200 * KIB)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("dropping packets", "downing the sender"),
        pytest.param("downing the sender", "downing the receiver", marks=pytest.mark.long),
        pytest.param("downing the receiver", "dropping packets", marks=pytest.mark.long),
    ],
)
def test_a_stream_loses_nothing_while_one_rail_is_cut_then_both_and_both_return(trunk, first, second):
    a, b = trunk.a, trunk.b
    cuts, mends = zip(CUTS[first], CUTS[second], strict=True)

    def moves_to(prefix):
        def moved():
            with counting(a, b) as carried:
                stream.advance(40)
            return share(carried, prefix) > 0.9

        until(moved, lambda: links(a, b))

    with CheckedStream(a, b, SIZES) as stream:
        await_links(a, b, rc0="up", rc1="up")
        moves_to("rc")
        try:
            shell(cuts[0].format(0))
            await_links(a, b, rc0="down")
            moves_to("rc1")
            shell(cuts[1].format(1))
            moves_to("tcp")
            await_links(a, b, rc0="down", rc1="down", ud0="down", ud1="down")
            assert all(link["reason"] for link in links(a, b).values() if link["state"] == "down")
        finally:
            shell(f"{mends[0].format(0)}; {mends[1].format(1)}; true")
        await_links(a, b, rc0="up", rc1="up", ud0="up", ud1="up")
        moves_to("rc")
    assert a.peer("b")["state"] == "up"


def test_a_stream_on_rc_loses_nothing_when_the_receiving_daemon_restarts_in_place(trunk):
    a, b = trunk.a, trunk.b
    with CheckedStream(a, b, SIZES, timeout=PATIENCE) as stream:
        await_links(a, b, rc0="up", rc1="up")
        stream.advance(40)
        request("restart", socket=b.socket, timeout=PATIENCE, force=False)
        await_links(b, a, rc0="up", rc1="up", ud0="up", ud1="up")
        stream.advance(40)
