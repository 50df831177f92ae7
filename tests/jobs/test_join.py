"""How ranks find each other, and what they say when they cannot."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import nodefabric.sync
from nodefabric import FabricError, PeerLost
from nodefabric._daemon.control import request
from nodefabric._job.joining import gather_addresses
from nodefabric._job.place import Place


def gather(node, place, timeout=30):
    with nodefabric.sync.open(place.name, socket=node.socket, connect_timeout=timeout) as endpoint:
        return gather_addresses(endpoint._core, place, timeout)


def test_a_job_can_join_again_and_again(shared_nodes):
    def rank(number):
        return [gather(shared_nodes[number % 2], Place("again", number, 4, "a")) for _ in range(5)]

    with ThreadPoolExecutor(4) as pool:
        tables = list(pool.map(rank, range(4)))
    assert tables == [[["a/again.0", "b/again.1", "a/again.2", "b/again.3"]] * 5] * 4


def test_rank_0_names_the_ranks_that_never_came(shared_nodes):
    with pytest.raises(PeerLost, match="missing: 1, 2"):
        gather(shared_nodes[0], Place("lonely", 0, 3, "a"), timeout=0.05)


def test_ranks_that_disagree_on_the_size_all_fail(shared_nodes):
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(gather, shared_nodes[1], Place("odd", 1, 3, "a"))
        with pytest.raises(FabricError, match=r"b/odd\.1 joins as rank 1 of 3"):
            gather(shared_nodes[0], Place("odd", 0, 2, "a"))
        assert isinstance(other.exception(), PeerLost)


@pytest.mark.netns
@pytest.mark.slow
def test_host_is_traced_to_its_node(testbed, tmp_path):
    a, _ = testbed.start("a", "b")
    testbed.add_rail("a", "b")
    (tmp_path / "hosts").write_text("127.0.0.1 localhost\n198.18.1.2 b-mgmt\n198.18.1.9 Far.example\n")
    testbed.host("a").mount(tmp_path / "hosts", "/etc/hosts")
    expected = {"localhost": "a", "198.18.1.1": "a", "B.example": "b", "198.18.0.2": "b", "198.18.1.2": "b"}
    expected |= {"b-mgmt": "b", "198.18.1.9": "Far"}
    assert {host: request("locate", socket=a.socket, host=host)["node"] for host in expected} == expected
    with pytest.raises(FabricError, match="Set FABRIC_ROOT"):
        request("locate", socket=a.socket, host="198.18.1.10")
