import pytest

from fabric_core.limits import KIB
from harness.rdma import PATIENCE, Site, await_links, counting, links, rails, share, until, verbs_rails
from harness.streams import CheckedStream
from nodefabric._daemon.control import request

SIZES = (0, 8, 200, 4096, 9000, 64 * KIB + 1, 300 * KIB)


@pytest.mark.long
def test_ud_and_rc_carry_an_encrypted_stream_and_nothing_is_read_in_place(tmp_path):
    def carries(name):
        with counting(a, b) as carried:
            stream.advance(20)
        return share(carried, name) > 0.9

    with Site(tmp_path) as site:
        a = site.add("a", verbs_rails(0, rails=1), ["b"], encryption="required")
        b = site.add("b", verbs_rails(1, rails=1), ["a"], encryption="required")
        site.start(a, b)
        with CheckedStream(a, b, SIZES, window=4, timeout=PATIENCE) as stream:
            await_links(a, b, tcp="up", ud0="up", rc0="up")
            assert all(link["encrypted"] for link in links(a, b).values())
            until(lambda: carries("rc0"), lambda: links(a, b))
            request("drain", socket=a.socket, timeout=PATIENCE, rail="rc0", on=True)
            until(lambda: carries("ud0"), lambda: links(a, b))
        assert rails(b)["rc0"]["read_bytes"] == rails(a)["rc0"]["registrations_made"] == 0
        assert not any(rail["auth_failures"] for daemon in (a, b) for rail in rails(daemon).values())
